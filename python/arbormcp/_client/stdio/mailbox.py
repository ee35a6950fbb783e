"""Holds notifications for the task that hears them, so that the reader never waits."""

from collections import deque

import anyio

from arbormcp._client.inbox import Delivery, Frame
from arbormcp._client.pending_request import PendingRequest
from arbormcp._support.settings import MIB

MAX_COUNT = 10_000
MAX_BYTES = 16 * MIB


class Mailbox:
    """One request's notifications in order, then its reply."""

    _reply: Frame | None = None
    _waiting: deque[tuple[Delivery, int]] | None = None  # most requests need none
    _size = 0

    def __init__(self, filled: anyio.Event) -> None:
        self._filled = filled

    def wake(self) -> None:
        self._filled.set()

    def put(self, delivery: Delivery, size: int) -> bool:
        """False if it was dropped, because the handler is too far behind."""
        if self._waiting is None:
            self._waiting = deque()
        if len(self._waiting) >= MAX_COUNT or self._size >= MAX_BYTES:
            return False
        self._waiting.append((delivery, size))
        self._size += size
        self._filled.set()
        return True

    def put_reply(self, reply: Frame) -> None:
        self._reply = reply
        self._filled.set()

    async def reply_to(self, pending: PendingRequest) -> Frame:
        """Run the request's handlers until its reply has come, or it has failed."""
        while True:
            await self._filled.wait()
            if self._waiting:
                await pending.interruptibly(self._deliver)
            if pending.failure is not None:
                raise pending.failure
            if self._reply is not None:
                return self._reply
            self._filled = anyio.Event()

    async def keep_delivering(self) -> None:
        """For the notifications that belong to no request."""
        while True:
            await self._filled.wait()
            await self._deliver()
            self._filled = anyio.Event()

    async def _deliver(self) -> None:
        while self._waiting:
            delivery, size = self._waiting.popleft()
            self._size -= size
            await delivery.run()
