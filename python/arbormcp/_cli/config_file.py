"""The config file of a no-code server.

Whatever has no meaning today is refused, so that a later release can give it one.
"""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from arbormcp._log.redaction import add_secret, redact
from arbormcp._schema.faults import UnknownKey
from arbormcp._support.documents import naming_file, parse_json, parse_toml, read_text

_VARIABLE = re.compile(r"(?<!\$)(\$++)\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")
_KINDS: dict[type, str] = {
    str: "non-empty text, in quotes",
    list: "a list",
    dict: "a table of keys and values",
}


class PluginEntry(NamedTuple):
    """An item of `plugins`."""

    use: str
    config: dict[str, Any] | None = None


class ListEntry(NamedTuple):
    """An item of `lists`."""

    id: str
    items: list[Any]
    title: str | None = None


class Config(NamedTuple):
    """The whole file, with its variables filled in."""

    name: str
    version: str
    plugins: list[PluginEntry]
    lists: list[ListEntry]


def read_config(path: Path) -> Config:
    """Raises `StartupError`, naming the file, the key and the fix."""
    with naming_file(path):
        text = read_text(path)
        parse = {".json": parse_json, ".toml": parse_toml}.get(path.suffix.lower())
        if parse is None:
            raise ValueError("A config file is TOML or JSON. Name it .toml or .json.")
        return _config(parse(text))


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
    return Config(top["name"], version, plugins, list(lists.values()))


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
    """After parsing and in one pass, so that no variable's value is read as syntax."""
    if isinstance(value, dict):
        return {key: _expanded(item, _below(where, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [
            _expanded(item, f"{where}[{index}]") for index, item in enumerate(value)
        ]
    if isinstance(value, str) and "${" in value:
        return _VARIABLE.sub(lambda found: _substitute(found, where), value)
    return value


def _substitute(found: re.Match[str], where: str) -> str:
    dollars, name = len(found[1]), found[2]
    literal = "$" * (dollars // 2)
    if dollars % 2 == 0:
        return literal + found[0][dollars:]
    if name is None:
        raise ValueError(
            f"{where}: Write a variable as ${{NAME}}, and a literal ${{ as $${{."
        )
    value = os.environ.get(name)
    if not value:
        raise ValueError(
            f"{where} reads the environment variable {name}, "
            "which is unset or empty. Set it."
        )
    probe = {name: "x", where.rpartition(".")[2]: "x"}
    if redact(probe) != probe:  # the variable or the key is named like a secret
        add_secret(value)
    return literal + value


def _below(where: str, key: str) -> str:
    if where:
        return f"{where}.{key}"
    return key
