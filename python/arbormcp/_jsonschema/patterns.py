"""Matches a `pattern` as Python reads it, and where possible in linear time.

Python's `re` backtracks: `^(\\w+ ?)*$` takes minutes to refuse forty characters. So a
pattern goes to Rust's engine, unless that lacks a feature or would read it otherwise.
Then it goes to `regex`, which unlike `re` has a time limit and lets go of the GIL.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from arbormcp._native import Regex
from arbormcp._wire.errors import ToolError

# For one text that has to be matched by backtracking.
MAX_SECONDS = 1.0

# An escape, a character class or a `$`.
_PART = r"(?s)\\.|\[\^?\]?(?:\\.|[^]\\])*\]|\$"
# Outside a class: `\<`, `\>`, `\Z`, `{,3}`, a possessive repeat, verbose mode.
_DIFFERS = r"\\[<>Z]|\{,|[*+?}]\+|\(\?[a-z]*x"
# Inside one, Rust has nested classes and operations on sets.
_DIFFERS_IN_CLASS = r"\[|&&|--|~~"
_INLINE_FLAGS = {re.IGNORECASE: "(?i)", re.MULTILINE: "(?m)", re.DOTALL: "(?s)"}


def is_read_alike(pattern: str) -> bool:
    """Whether Rust, if it takes the pattern at all, means by it what Python does."""
    for part in re.findall(_PART, pattern):
        inside = re.sub(r"(?s)\\.", "_", part[1:])
        if part.startswith("[") and re.search(_DIFFERS_IN_CLASS, inside):
            return False
    return not re.search(_DIFFERS, re.sub(_PART, _placeholder, pattern))


def _placeholder(part: re.Match[str]) -> str:
    if part[0] in (r"\<", r"\>", r"\Z"):
        return part[0]
    return "_"


@lru_cache(maxsize=1024)
def matcher(pattern: str | re.Pattern[str]) -> Callable[[str], Any]:
    """What tells whether a text has a match anywhere. Raises `re.error`.

    As in JSON Schema, `$` is the very end. Python's also matches before a newline.
    """
    written = re.compile(pattern)
    if is_read_alike(written.pattern) and not written.flags & (re.ASCII | re.VERBOSE):
        flags = [text for flag, text in _INLINE_FLAGS.items() if written.flags & flag]
        try:
            return Regex("".join(flags) + written.pattern).is_match
        except ValueError:
            pass  # It looks around, refers back, or is too large.
    if written.flags & re.MULTILINE:
        return _Backtracking(written.pattern, written.flags)
    strict = re.sub(
        _PART, lambda part: r"\Z" if part[0] == "$" else part[0], written.pattern
    )
    return _Backtracking(strict, written.flags)


def backtracks(pattern: Any) -> bool:
    """Whether a short text can take it long."""
    try:
        return isinstance(matcher(pattern), _Backtracking)
    except (re.error, TypeError):  # Not Python's, so it is pydantic's to match.
        return False


def _literal(pattern: str) -> str:
    """Escapes what only `regex` gives a meaning: `[:alpha:]` in a class, and `{e}`."""

    def escaped(part: re.Match[str]) -> str:
        text = part[0]
        if text == "{":
            return r"\{"
        if text.startswith("["):
            return "[" + re.sub(r"(?s)(\\.)|\[", lambda one: one[1] or r"\[", text[1:])
        return text

    return re.sub(rf"{_PART}|(?<!\\N)\{{(?!\d*,\d*\}}|\d+\}})", escaped, pattern)


class _Backtracking:
    """Raises ToolError past the time limit, so that no further text is tried."""

    def __init__(self, pattern: str, flags: int) -> None:
        import regex

        # The two libraries number their flags differently.
        names = [flag.name for flag in re.RegexFlag(flags)]
        own_flags = sum(getattr(regex, str(name)) for name in names)
        self._search = regex.compile(
            _literal(pattern), own_flags | regex.VERSION0
        ).search

    def __call__(self, text: str) -> Any:
        try:
            return self._search(text, timeout=MAX_SECONDS, concurrent=True)
        except TimeoutError:
            raise ToolError(
                f"A text took over {MAX_SECONDS:g} s to match against its pattern, "
                "and was refused."
            ) from None
