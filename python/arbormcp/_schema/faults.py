"""What is wrong with a value and where, in bounded text that never repeats it."""

from collections.abc import Collection, Iterator
from typing import Any

from msgspec import Struct

MAX_FAULT_LINES = 50
MAX_FAULT_LINE_LENGTH = 400
MAX_SHOWN_KEY_LENGTH = 64
# So that one long list cannot crowd out the other arguments.
MAX_FAULTS_PER_COLLECTION = 10

# A path, and something whose str() is the message.
Fault = tuple[tuple[str | int, ...], object]


class Faults(Exception):
    """On its way up, each container puts its own step in front of the paths."""

    def __init__(self, found: list[Fault]) -> None:
        self.found = found

    def under(self, step: str | int) -> list[Fault]:
        """The faults, as the container sees them that has this value at `step`."""
        shown = self.found[: MAX_FAULT_LINES + 1]
        return [((step, *path), message) for path, message in shown]

    def text(self, heading: str) -> str:
        """The heading, and a line for each fault."""
        lines = [f"{heading}:"]
        for path, message in self.found[:MAX_FAULT_LINES]:
            parts = filter(None, (spell_path(path), str(message)))
            lines.append(
                "- " + ": ".join(_clip(one, MAX_FAULT_LINE_LENGTH) for one in parts)
            )
        if len(self.found) > MAX_FAULT_LINES:
            lines.append("- and more")
        # A key may hold a lone surrogate, which no reply could carry.
        return "\n".join(lines).encode(errors="backslashreplace").decode()


def fault(message: str) -> Faults:
    """One fault, of the value as a whole."""
    return Faults([((), message)])


class UnknownKey(Struct, frozen=True):
    """Worded only if reported: a union drops most faults, and a suggestion is slow."""

    key: str
    known: Collection[str]

    def __str__(self) -> str:
        from difflib import get_close_matches

        def fold(name: str) -> str:
            return name[:MAX_SHOWN_KEY_LENGTH].lower().replace("_", "").replace("-", "")

        folded = {fold(name): name for name in self.known}
        close = get_close_matches(fold(self.key), folded, n=1)
        if close:
            return f"unknown key; did you mean '{folded[close[0]]}'?"
        if self.known:
            return f"unknown key; the keys are {', '.join(self.known)}"
        return "unknown key"


def without_values(message: str, value: Any) -> str:
    """A validator's own message, less any of the input that it quotes."""
    shown = message[: 4 * MAX_FAULT_LINE_LENGTH]
    for text in _leaves(value):
        if len(text) < 4 or text[:16] not in shown:
            continue
        if text in shown:
            shown = shown.replace(text, "...")
        else:  # It was cut short or escaped, so its end is not known.
            shown = shown.partition(text[:16])[0] + "..."
    return shown


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, str) or type(value) is int:
        yield str(value)


def spell_path(path: tuple[str | int, ...]) -> str:
    """As in `rows[0].name`."""
    return "".join(map(_spell_step, path)).removeprefix(".")


def _spell_step(step: str | int) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    short = _clip(step, MAX_SHOWN_KEY_LENGTH)
    if short.replace("-", "_").isidentifier():
        return f".{short}"
    return f"[{short!r}]"


def _clip(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return text[: length - 3] + "..."
