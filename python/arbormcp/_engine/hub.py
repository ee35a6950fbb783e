"""Events for every worker, this one included."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec

from ..logging import get_logger
from .signing import random_id
from .store import Store

FORMAT = 1

log = get_logger("arbormcp.store")


class Event(msgspec.Struct):
    format: int
    origin: str
    topic: str
    arguments: list[Any]


class Hub:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.worker = random_id()
        self.handlers: dict[str, Callable[..., object]] = {}
        self.resyncs: list[Callable[[], Awaitable[None]]] = []

    def connected(self) -> AbstractAsyncContextManager[None]:
        return self.store.connected(self._receive, self._resync)

    async def emit(self, topic: str, *arguments: Any, shared: bool = True) -> None:
        """Handle the event here and, unless that settles it by returning True, in the other workers."""
        if self.handlers[topic](*arguments) is not True and shared:
            await self.store.publish(msgspec.json.encode(Event(FORMAT, self.worker, topic, [*arguments])))

    def _receive(self, message: bytes) -> None:
        try:
            event = msgspec.json.decode(message, type=Event)
            if event.origin != self.worker and event.format == FORMAT and event.topic in self.handlers:
                self.handlers[event.topic](*event.arguments)
        except Exception:
            log.exception("Dropped a broadcast that could not be handled")

    async def _resync(self) -> None:
        for resync in self.resyncs:
            await resync()
