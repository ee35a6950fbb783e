"""Ways to wait that many can share: one timer, and an event that repeats."""

import math
from collections.abc import Callable

import anyio

from .loop import Callback, Loop

# Each check goes through every deadline, so checks are kept this far apart.
MIN_SECONDS_BETWEEN_CHECKS = 0.01
POLL_SECONDS = 0.1


async def poll_while(condition: Callable[[], object], limit: float) -> None:
    """For a rare wait whose condition must cost the calls that change it nothing."""
    with anyio.move_on_after(limit):
        while condition():
            await anyio.sleep(POLL_SECONDS)


class DeadlineTimer:
    """One timer for many deadlines, since a timer for each would cost half a call.

    `check(now)` deals with what is due, and returns the next deadline or `math.inf`.
    It runs as a callback of the loop, in no task. Times are those of `loop.now()`.
    """

    def __init__(self, loop: Loop, check: Callable[[float], float]) -> None:
        self.loop = loop
        self.time = math.inf
        """When the next check is due."""
        self._check = check
        self._cancel: Callback | None = None

    def check_by(self, time: float) -> None:
        """Have `check` run at `time`, unless it is due sooner."""
        if time < self.time:
            self.clear()
            self.time = time
            seconds = max(time - self.loop.now(), MIN_SECONDS_BETWEEN_CHECKS)
            self._cancel = self.loop.call_later(seconds, self._fire)

    def clear(self) -> None:
        """Cancel the next check. Whoever makes a timer must end with this."""
        if self._cancel is not None:
            self._cancel()
        self.time, self._cancel = math.inf, None

    def _fire(self) -> None:
        # Reset first: `check` may itself ask for a check, which must not be lost.
        self.time, self._cancel = math.inf, None
        self.check_by(self._check(self.loop.now()))


class RepeatingEvent:
    """An event that can fire again and again. It wakes only those who wait already.

    So a waiter tests its condition and then waits, with no `await` between the two,
    as `until` does.
    """

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def fire(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()
