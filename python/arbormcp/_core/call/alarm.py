"""One timer for the deadlines of many calls."""

import math
from collections.abc import Callable

from arbormcp._loops.loop import Callback, Loop

# Each ring looks at every call, so rings are kept this far apart.
SHORTEST_SLEEP = 0.01


class Alarm:
    """Rings at the earliest time asked for. `ring` gives the time for the next."""

    def __init__(self, loop: Loop, ring: Callable[[float], float]) -> None:
        self.loop = loop
        self.time = math.inf
        self._ring = ring
        self._call_off: Callback | None = None

    def ring_by(self, time: float) -> None:
        if time < self.time:
            self.clear()
            self.time = time
            seconds = max(time - self.loop.now(), SHORTEST_SLEEP)
            self._call_off = self.loop.call_later(seconds, self._rang)

    def clear(self) -> None:
        if self._call_off is not None:
            self._call_off()
        self.time, self._call_off = math.inf, None

    def _rang(self) -> None:
        self.time, self._call_off = math.inf, None
        self.ring_by(self._ring(self.loop.now()))
