"""The config file of a no-code server.

Whatever has no meaning today is refused, so that a later release can give it one.
"""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from arbormcp._log.redaction import add_secret, redact
from arbormcp._schema.faults import UnknownKey
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import StartupError

MAX_BYTES = 16 * MIB

_VARIABLE = re.compile(r"(?<!\$)(\$++)\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")
_KINDS: dict[type, str] = {
    str: "non-empty text, in quotes",
    list: "a list",
    dict: "a table of keys and values",
}


class PluginEntry(NamedTuple):
    use: str
    config: dict[str, Any] | None = None


class ListEntry(NamedTuple):
    id: str
    items: list[Any]
    title: str | None = None


class Config(NamedTuple):
    name: str
    version: str
    plugins: list[PluginEntry]
    lists: list[ListEntry]


def read_config(path: Path) -> Config:
    """Raises `StartupError`, naming the file, the key and the fix."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"A config file may have at most {MAX_BYTES // MIB} MiB.")
        if path.suffix.lower() == ".json":
            return _config(json.loads(data, object_pairs_hook=_without_repeats))
        # Dates become text, as they would be in JSON.
        return _config(msgspec.to_builtins(tomllib.loads(data.decode("utf-8-sig"))))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise StartupError(
            f"{path}: This is not UTF-8 text. Save it as UTF-8."
        ) from None
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        hint = " A backslash in double quotes is written twice." * bool(
            re.search("scape|hex", str(error))
        )
        raise StartupError(
            f"{path}: This is not valid {path.suffix[1:].upper()}. {error}.{hint}"
        ) from None
    except ValueError as error:
        raise StartupError(f"{path}: {error}") from None
    except RecursionError:
        raise StartupError(f"{path}: It is nested too deeply.") from None


def _config(document: Any) -> Config:
    top = _table(
        _expanded(document, ""),
        "",
        ["name"],
        name=str,
        version=str,
        plugins=list,
        lists=list,
    )
    plugins = [
        PluginEntry(**_table(entry, f"plugins[{index}]", ["use"], use=str, config=dict))
        for index, entry in enumerate(top.get("plugins", ()))
    ]
    lists: dict[str, ListEntry] = {}
    for index, entry in enumerate(top.get("lists", ())):
        found = ListEntry(
            **_table(
                entry, f"lists[{index}]", ["id", "items"], id=str, title=str, items=list
            )
        )
        if lists.setdefault(found.id, found) is not found:
            raise ValueError(
                f"lists[{index}].id: An earlier list has the id {found.id!r}. Rename one."
            )
    return Config(
        top["name"], top.get("version", "0.0.0"), plugins, list(lists.values())
    )


def _table(
    value: Any, where: str, required: list[str], **kinds: type
) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(
            f"{where or 'The whole file'}: Make it a table with the keys {', '.join(kinds)}."
        )
    for key, item in value.items():
        if key not in kinds:
            raise ValueError(f"{_below(where, key)}: {UnknownKey(key, kinds)}")
        if not isinstance(item, kinds[key]) or (
            isinstance(item, str) and not item.strip()
        ):
            hint = f" In TOML, begin each entry with [[{key}]]." * (
                key in ("plugins", "lists")
            )
            raise ValueError(
                f"{_below(where, key)}: Make it {_KINDS[kinds[key]]}.{hint}"
            )
    for key in required:
        if key not in value:
            raise ValueError(
                f"{_below(where, key)}: It is missing. Add it, as {_KINDS[kinds[key]]}."
            )
    return {
        key: item.strip() if isinstance(item, str) else item
        for key, item in value.items()
    }


def _expanded(value: Any, where: str) -> Any:
    """After parsing and in one pass, so that a variable's value is never read as syntax."""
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
    if not (value := os.environ.get(name)):
        raise ValueError(
            f"{where} reads the environment variable {name}, which is unset or empty. Set it."
        )
    probe = {name: "x", where.rpartition(".")[2]: "x"}
    if redact(probe) != probe:  # the variable or the key is named like a secret
        add_secret(value)
    return literal + value


def _below(where: str, key: str) -> str:
    return f"{where}.{key}" if where else key


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"The key {key!r} is given twice in one object. Keep one.")
        table[key] = value
    return table
