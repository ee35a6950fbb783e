"""Reads the files that people write by hand: text, JSON and TOML.

YAML is in `yaml_documents`, since it needs an extra. Every reader here raises
`ValueError` with a sentence for the user, which `naming_file` puts after the path.
`state_folder` is where the files that arbormcp itself writes belong.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from arbormcp._log.redaction import quote_secret_names
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import StartupError

MAX_FILE_BYTES = 16 * MIB
TOO_DEEP = "It is nested too deeply."

# Makes an object from its members, and so decides what a repeated key means.
MakeObject = Callable[[Iterable[tuple[Any, Any]]], dict[str, Any]]

# What comes along from a web page, a chat or Windows, and is easy to overlook.
_CULPRITS = {
    r"```": "Remove the Markdown fence.",
    r"\xa0": "Replace its no-break spaces with plain ones.",
    r"[\u201c\u201d]": "Replace its curly quotes with straight ones.",
    r'(?<!\\)(\\\\)*\\(?![\\"/bfnrt]|u[0-9a-fA-F]{4})': (
        "A backslash in double quotes is written twice."
    ),
}


def state_folder() -> Path:
    """Where arbormcp keeps what belongs to this user. It may not exist yet."""
    folder = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    if sys.platform == "win32":
        folder = os.environ.get("LOCALAPPDATA") or folder
    return Path(folder).expanduser() / "arbormcp"


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Turns a `ValueError` into a `StartupError` that begins with the path.

    Its message must show no value from the file.
    """
    try:
        yield
    except ValueError as error:
        raise StartupError(quote_secret_names(f"{path}: {error}")) from None
    except RecursionError:
        raise StartupError(f"{path}: {TOO_DEEP}") from None


def decode_text(data: bytes) -> str:
    """UTF-8 with or without a BOM, or the UTF-16 that PowerShell's `>` writes."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise ValueError("This is not UTF-8 text. Save it as UTF-8.") from None


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """The text of a file of at most `limit` bytes."""
    return decode_text(read_bytes(path, limit))


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a file of at most `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"Cannot read it: {error.strerror}.") from None
    if len(data) > limit:
        raise ValueError(f"This file may have at most {limit // MIB} MiB.")
    return data


def without_repeats(members: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """The object with these members, none of whose keys may be given twice."""
    table: dict[str, Any] = {}
    for key, value in members:
        if key in table:
            raise ValueError(f"The key {key!r} is given twice in one object. Keep one.")
        table[key] = value
    return table


def parse_json(text: str, make_object: MakeObject = without_repeats) -> Any:
    """JSON, with the comments and trailing commas that editors allow."""
    import rapidjson

    class Decoder(rapidjson.Decoder):
        def start_object(self) -> list[tuple[str, Any]]:
            return []  # to get the members as pairs, repeats included

        def end_object(self, members: Any) -> dict[str, Any]:
            return make_object(members)

    mode = rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
    try:
        return Decoder(parse_mode=mode)(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except rapidjson.JSONDecodeError as error:
        # It has only its text, "Parse error at offset 12: Reason.", and counts bytes.
        place, _, reason = str(error).partition(": ")
        line = text.encode().count(b"\n", 0, int(place.rpartition(" ")[2])) + 1
        raise ValueError(
            f"This is not valid JSON. Line {line}: {reason}{_hint(text, line)}"
        ) from None


def parse_toml(text: str) -> Any:
    """TOML as JSON data, so dates become text."""
    import tomllib

    try:
        return msgspec.to_builtins(tomllib.loads(text))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        hint = _hint(text, int(line[1])) if line else ""
        raise ValueError(f"This is not valid TOML. {error}.{hint}") from None


def _hint(text: str, line_number: int) -> str:
    """Advice to add to a parser's complaint about this line."""
    line = text.split("\n", line_number)[line_number - 1]
    for culprit, advice in _CULPRITS.items():
        if re.search(culprit, line):
            return " " + advice
    return ""
