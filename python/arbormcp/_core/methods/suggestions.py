"""Finds the name that a caller may have meant, in bounded time."""

import difflib
from bisect import bisect
from collections.abc import Callable, Iterable

# A name with one slip keeps its start or its end, so only its neighbours in those two
# orders are compared, unless the names are few.
NEIGHBOURS = 12
FEW = 100
MAX_LENGTH = 128


class Spellings:
    """The names of one kind of definition."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {name.lower(): name for name in names}
        self._forward = sorted(self._names)
        self._backward = sorted(name[::-1] for name in self._names)

    def closest(self, typed: str, allowed: Callable[[str], bool]) -> str | None:
        typed = typed[:MAX_LENGTH].strip().lower()
        candidates = set(self._forward[:FEW])
        if len(self._names) > FEW:
            candidates = set(_around(self._forward, typed))
            candidates.update(one[::-1] for one in _around(self._backward, typed[::-1]))
        shown = [one for one in candidates if allowed(self._names[one])]
        for close in difflib.get_close_matches(typed, shown, n=1):
            return self._names[close]
        return None


def _around(ordered: list[str], text: str) -> list[str]:
    position = bisect(ordered, text)
    return ordered[max(position - NEIGHBOURS, 0) : position + NEIGHBOURS]
