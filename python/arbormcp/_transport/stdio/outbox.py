"""Messages on their way to stdout: written together, and never piled up without limit."""

from collections.abc import Callable

import anyio

from arbormcp._native import lines

from .pipes import Pipes

# Past this much unread output, no more requests are read and notifications wait.
HIGH_WATER = 1024 * 1024
SMALL = 4096


class Outbox:
    def __init__(self, pipes: Pipes, on_broken: Callable[[], None]) -> None:
        self.messages: list[bytes] = []
        self.backlog = bytearray()
        self.written = (
            0  # from the backlog, to tell a slow reader from one that has stopped
        )
        self.broken = False
        self._pipes = pipes
        self._on_broken = on_broken
        self._filled = anyio.Event()
        self._shrunk = anyio.Event()

    def put(self, message: bytes, *, more_coming: bool) -> None:
        """Small messages of the same round of the event loop share one write."""
        self.messages.append(message)
        if more_coming and len(message) < SMALL and not self.backlog:
            self._filled.set()
        else:
            self.flush()

    def flush(self) -> None:
        if not self.messages:
            return
        data = lines(self.messages)
        self.messages.clear()
        try:
            sent = 0 if self.backlog or self.broken else self._pipes.write_now(data)
        except OSError:
            return self.abandon()
        if sent < len(data) and not self.broken:
            self.backlog += memoryview(data)[sent:]
            self._filled.set()

    async def below(self, size: int = HIGH_WATER) -> None:
        while len(self.backlog) > size:
            await self._shrunk.wait()

    async def pump(self) -> None:
        while True:
            await self._filled.wait()
            self._filled = anyio.Event()
            self.flush()
            while self.backlog:
                try:
                    sent = await self._pipes.write(self.backlog)
                except OSError:
                    return self.abandon()
                del self.backlog[:sent]
                self.written += sent
                if len(self.backlog) <= HIGH_WATER:
                    self._shrunk.set()
                    self._shrunk = anyio.Event()

    def abandon(self) -> None:
        self.broken = True
        self.backlog.clear()
        self._shrunk.set()
        self._on_broken()
