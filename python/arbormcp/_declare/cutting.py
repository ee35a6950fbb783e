"""Makes a JSON value smaller by dropping the last items of lists and lines of texts."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import msgspec

Path = tuple[str | int, ...]

# Each level measures what lies below it, so the work grows with the depth.
MAX_DEPTH = 12


class Omission(NamedTuple):
    """The list or text at `path` lacks the last `missing` of its `total` units."""

    path: Path
    missing: int
    total: int
    unit: str


def json_size(value: Any) -> int:
    """The bytes that it takes as compact JSON."""
    return len(msgspec.json.encode(value))


def shrink(value: Any, room: int, kept_whole: Collection[Path], path: Path = ()) -> Any:
    """A copy of at most `room` bytes, or one as near to that as cutting gets.

    No list or text is emptied, and none at a path in `kept_whole` is shortened.
    """
    if len(path) > MAX_DEPTH or (room > 0 and json_size(value) <= room):
        return value
    if isinstance(value, dict):
        return _shrink_parts(dict(value), list(value), room, kept_whole, path)
    if isinstance(value, list):
        if path not in kept_whole:
            value = value[: max(1, _count_that_fits(value, room))]
        steps = list(range(len(value)))
        return _shrink_parts(list(value), steps, room, kept_whole, path)
    if isinstance(value, str) and path not in kept_whole:
        # Only the whole text stands in quotes.
        return whole_lines(value, room - 2, lambda line: json_size(line) - 2)
    return value


def _count_that_fits(items: list[Any], room: int) -> int:
    room -= 1  # the opening bracket
    for count, item in enumerate(items):
        room -= json_size(item) + 1
        if room < 0:
            return count
    return len(items)


def _shrink_parts(
    parts: Any, steps: list[Any], room: int, kept_whole: Collection[Path], path: Path
) -> Any:
    """Shares the room evenly. What a small part does not need goes to the others."""
    sizes = {step: json_size(parts[step]) for step in steps}
    room -= json_size(parts) - sum(sizes.values())  # keys and punctuation
    smallest = {
        step: shrink(parts[step], 0, kept_whole, (*path, step)) for step in steps
    }
    least = {step: json_size(smallest[step]) for step in steps}
    spare = room - sum(least.values())
    steps.sort(key=lambda step: sizes[step] - least[step])
    for done, step in enumerate(steps):
        share = spare // (len(steps) - done)
        if share <= 0:
            parts[step] = smallest[step]
            continue
        part = shrink(parts[step], least[step] + share, kept_whole, (*path, step))
        spare -= json_size(part) - least[step]
        parts[step] = part
    return parts


def whole_lines(text: str, room: int, measure: Callable[[str], int]) -> str:
    """The leading lines that fit in `room`, and the first in any case."""
    end = 0
    while end < len(text):
        line_end = text.find("\n", end) + 1 or len(text)
        room -= measure(text[end:line_end])
        if room < 0 and end:
            break
        end = line_end
    return text[:end]


def omissions(whole: Any, cut: Any, path: Path = ()) -> Iterator[Omission]:
    """What `shrink` took from `whole` to make `cut`."""
    if whole is cut:
        return
    if isinstance(whole, dict):
        for key, part in whole.items():
            yield from omissions(part, cut[key], (*path, key))
    elif isinstance(whole, list):
        if len(cut) < len(whole):
            yield Omission(path, len(whole) - len(cut), len(whole), "items")
        for index, part in enumerate(cut):
            yield from omissions(whole[index], part, (*path, index))
    elif isinstance(whole, str) and len(cut) < len(whole):
        total = _line_count(whole)
        yield Omission(path, total - _line_count(cut), total, "lines")


def _line_count(text: str) -> int:
    return text.removesuffix("\n").count("\n") + 1
