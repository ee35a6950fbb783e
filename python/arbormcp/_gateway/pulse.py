"""An event that can happen again and again."""

from collections.abc import Callable

import anyio


class Pulse:
    """Wakes whoever waits now. A waiter looks for itself at what has changed."""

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
