"""Reads a config file of any layout, and holds the rules of our own.

In ours, whatever has no meaning today is refused, so that a later release can give it
one.
"""

from pathlib import Path
from typing import Any

from arbormcp._schema.faults import UnknownKey
from arbormcp._support.documents import naming_file, parse_json, parse_toml, read_text

from .description import Config, ListEntry, PluginEntry
from .host_file import list_key, read_host_file
from .variables import expand_own

_PARSERS = {".json": parse_json, ".jsonc": parse_json, ".toml": parse_toml}
_KINDS: dict[type, str] = {
    str: "non-empty text, in quotes",
    list: "a list",
    dict: "a table of keys and values",
}


def read_config(path: Path) -> Config:
    """Raises `StartupError`, naming the file, the key and the fix."""
    with naming_file(path):
        text = read_text(path)
        parse = _PARSERS.get(path.suffix.lower())
        if parse is None:
            raise ValueError("A config file is TOML or JSON. Name it .toml or .json.")
        document = parse(text)
        key = list_key(document)
        # No host writes `servers` in TOML.
        if key is None or (key == "servers" and parse is parse_toml):
            return _config(document)
        return read_host_file(path, document, key)


def _config(document: Any) -> Config:
    document = _expanded(document, "")
    top = _table(
        document, "", ["name"], name=str, version=str, plugins=list, lists=list
    )
    plugins = []
    for index, entry in enumerate(top.get("plugins", ())):
        fields = _table(entry, f"plugins[{index}]", ["use"], use=str, config=dict)
        plugins.append(PluginEntry(**fields))
    lists: dict[str, ListEntry] = {}
    for index, entry in enumerate(top.get("lists", ())):
        where = f"lists[{index}]"
        fields = _table(entry, where, ["id", "items"], id=str, title=str, items=list)
        found = ListEntry(**fields)
        if found.id in lists:
            raise ValueError(
                f"{where}.id: An earlier list has the id {found.id!r}. Rename one."
            )
        lists[found.id] = found
    version = top.get("version", "0.0.0")
    return Config(
        name=top["name"], version=version, plugins=plugins, lists=[*lists.values()]
    )


def _table(
    value: Any, where: str, required: list[str], **kinds: type
) -> dict[str, Any]:
    """The value, checked to be a table with keys of these kinds, its texts trimmed."""
    if not isinstance(value, dict):
        place = where or "The whole file"
        raise ValueError(f"{place}: Make it a table with the keys {', '.join(kinds)}.")
    table = {}
    for key, item in value.items():
        if key not in kinds:
            raise ValueError(f"{_below(where, key)}: {UnknownKey(key, kinds)}")
        if isinstance(item, str):
            item = item.strip()
        if item == "" or not isinstance(item, kinds[key]):
            message = f"{_below(where, key)}: Make it {_KINDS[kinds[key]]}."
            if key in ("plugins", "lists"):
                message += f" In TOML, begin each entry with [[{key}]]."
            raise ValueError(message)
        table[key] = item
    for key in required:
        if key not in table:
            raise ValueError(
                f"{_below(where, key)}: It is missing. Add it, as {_KINDS[kinds[key]]}."
            )
    return table


def _expanded(value: Any, where: str) -> Any:
    if isinstance(value, dict):
        return {key: _expanded(item, _below(where, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [
            _expanded(item, f"{where}[{index}]") for index, item in enumerate(value)
        ]
    if isinstance(value, str) and "${" in value:
        return expand_own(value, where)
    return value


def _below(where: str, key: str) -> str:
    if where:
        return f"{where}.{key}"
    return key
