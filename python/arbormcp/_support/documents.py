"""Reading the files that people write by hand."""

import json
from pathlib import Path
from typing import Any

from arbormcp._support.settings import MIB
from arbormcp._wire.errors import StartupError

MAX_BYTES = 16 * MIB
# What comes along from a web page or a chat, and is easy to overlook.
_PASTED = {
    "```": " Remove the Markdown fence.",
    "\N{NO-BREAK SPACE}": " Replace its no-break spaces with plain ones.",
    "\N{LEFT DOUBLE QUOTATION MARK}": " Replace its curly quotes with straight ones.",
}


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """The text of a JSON file, which PowerShell's `>` writes in UTF-16.

    Raises `StartupError`.
    """
    data = read_bytes(path, limit)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise not_utf8(path) from None


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    """Raises `StartupError` if the file is unreadable or too large."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise StartupError(f"{path}: This file may have at most {limit // MIB} MiB.")
    return data


def not_utf8(path: Path) -> StartupError:
    return StartupError(f"{path}: This is not UTF-8 text. Save it as UTF-8.")


def parse_jsonc(text: str) -> Any:
    """JSON, with comments and trailing commas allowed. Raises `ValueError`."""
    import rapidjson

    class Decoder(rapidjson.Decoder):
        def start_object(self) -> list[tuple[str, Any]]:
            return []  # to get the members as pairs, repeats included

        def end_object(self, pairs: Any) -> dict[str, Any]:
            return without_repeats(pairs)

    mode = rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
    try:
        return Decoder(parse_mode=mode)(text)
    except RecursionError:
        raise ValueError("It is nested too deeply.") from None
    except rapidjson.JSONDecodeError as error:
        # Its text is "Parse error at offset 12: Reason."
        place, _, reason = str(error).partition(": ")
        offset = int(place.rpartition(" ")[2])
        data = text.encode()
        line = data.count(b"\n", 0, offset) + 1
        hint = escape_hint(reason) or _paste_hint(data[offset:])
        raise ValueError(
            f"This is not valid JSON. Line {line}: {reason}{hint}"
        ) from None


def _paste_hint(rest: bytes) -> str:
    for start, hint in _PASTED.items():
        if rest.startswith(start.encode()):
            return hint
    return ""


def escape_hint(reason: str) -> str:
    """Advice to add to a parser's complaint, if that may be about a Windows path."""
    if "scape" in reason or "hex" in reason:
        return " A backslash in double quotes is written twice."
    return ""


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The object with these members. Raises `ValueError` if a key is given twice."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"The key {key!r} is given twice in one object. Keep one.")
        table[key] = value
    return table
