"""Times out the requests of a connection, with one timer for them all.

A timer and a cancel scope for each request would be half of what a call costs.
"""

import math
from collections.abc import Callable, Mapping

import anyio

from arbormcp._loops.current import running_asyncio

from .errors import TimedOut
from .pending_request import PendingRequest

# Each look goes through every open request.
MIN_SECONDS_BETWEEN_LOOKS = 0.005


class Deadlines:
    """`run` must be running. `now` is `anyio.current_time`, but much quicker."""

    def __init__(self, label: str, open: Mapping[int, PendingRequest]) -> None:
        self.now = _clock()
        self._label = label
        self._open = open
        self._sleep = anyio.CancelScope()
        self._next_look = math.inf

    def set(self, pending: PendingRequest, seconds: float) -> None:
        pending.deadline = self.now() + seconds
        if pending.deadline < self._next_look:
            self._next_look = self._sleep.deadline = pending.deadline

    def timed_out(self, method: str, seconds: float) -> TimedOut:
        return TimedOut(
            f"{self._label} had not answered {method} after {seconds:.3g} s."
        )

    async def run(self) -> None:
        while True:
            with self._sleep:
                await anyio.sleep_forever()
            now = self.now()
            earliest = math.inf
            for pending in self._open.values():
                if pending.deadline <= now:
                    pending.fail(self.timed_out(pending.method, pending.timeout))
                else:
                    earliest = min(earliest, pending.deadline)
            self._next_look = max(earliest, now + MIN_SECONDS_BETWEEN_LOOKS)
            self._sleep = anyio.CancelScope(deadline=self._next_look)


def _clock() -> Callable[[], float]:
    if running_asyncio():
        import asyncio

        return asyncio.get_running_loop().time
    import trio

    return trio.current_time
