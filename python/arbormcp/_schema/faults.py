"""What is wrong with a value and where, in bounded text that never repeats the value."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

MAX_LINES = 50
MAX_LINE_LENGTH = 400
MAX_KEY_LENGTH = 64
MAX_PER_COLLECTION = 10  # so that one long list cannot crowd out the other arguments

Fault = tuple[
    tuple[str | int, ...], object
]  # a path, and something whose str() is the message


class Faults(Exception):
    """Each container that this passes through on its way up puts its own step in front of the paths."""

    def __init__(self, found: list[Fault]) -> None:
        self.found = found

    def under(self, step: str | int) -> list[Fault]:
        return [
            ((step, *path), message) for path, message in self.found[: MAX_LINES + 1]
        ]

    def text(self, heading: str) -> str:
        lines = [
            "- "
            + ": ".join(
                _clip(part, MAX_LINE_LENGTH)
                for part in (spell_path(path), str(message))
                if part
            )
            for path, message in self.found[:MAX_LINES]
        ]
        more = ["- and more"] if len(self.found) > MAX_LINES else []
        return (
            "\n".join([f"{heading}:", *lines, *more])
            .encode(errors="backslashreplace")
            .decode()
        )


def fault(message: str) -> Faults:
    return Faults([((), message)])


class UnknownKey(NamedTuple):
    """Worded only if it is reported: a union drops most faults, and a suggestion is slow to find."""

    key: str
    known: Collection[str]

    def __str__(self) -> str:
        from difflib import get_close_matches

        def fold(name: str) -> str:
            return name[:MAX_KEY_LENGTH].lower().replace("_", "").replace("-", "")

        folded = {fold(name): name for name in self.known}
        if close := get_close_matches(fold(self.key), folded, n=1):
            return f"unknown key; did you mean '{folded[close[0]]}'?"
        return (
            f"unknown key; the keys are {', '.join(self.known)}"
            if self.known
            else "unknown key"
        )


def without_values(message: str, value: Any) -> str:
    """A validator's own message, less any of the input that it quotes."""
    shown = message[: 4 * MAX_LINE_LENGTH]
    for text in _leaves(value):
        if len(text) >= 4 and text[:16] in shown:
            # A value that was cut short or escaped has no known end, so the message stops at its start.
            shown = (
                shown.replace(text, "...")
                if text in shown
                else shown.partition(text[:16])[0] + "..."
            )
    return shown


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif isinstance(value, str) or type(value) is int:
        yield str(value)


def spell_path(path: tuple[str | int, ...]) -> str:
    def step(key: str | int) -> str:
        if isinstance(key, int):
            return f"[{key}]"
        short = _clip(key, MAX_KEY_LENGTH)
        return f".{short}" if short.replace("-", "_").isidentifier() else f"[{short!r}]"

    return "".join(map(step, path)).removeprefix(".")


def _clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
