"""Events for every worker, this one included."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec

from arbormcp._log.logger import get_logger
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import Refusal

from .store import FORMAT, Store, read_record

MAX_UNSENT = 10_000

log = get_logger("arbormcp.store")


class Event(msgspec.Struct):
    """A broadcast as it travels. `origin` is the worker that sent it."""

    format: int
    origin: str
    topic: str
    arguments: list[Any]


class Broadcasts:
    """Each topic has one handler in every worker.

    The `resyncs` run whenever the store connects, to make up for events missed.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.worker = random_id()
        self.handlers: dict[str, Callable[..., object]] = {}
        self.resyncs: list[Callable[[], Awaitable[None]]] = []
        self.awaits_first_resync = False
        self._unsent: set[bytes] = set()

    def connected(self) -> AbstractAsyncContextManager[None]:
        """While entered, the other workers' events are handled here."""
        self.awaits_first_resync = self.store.shared
        return self.store.connected(self._receive, self._resync)

    async def emit(
        self, topic: str, *arguments: Any, shared: bool = True, resend: bool = False
    ) -> None:
        """Handle the event here and then in the other workers.

        A handler that returns True has settled it, and the others are not told. Raises
        a `Refusal` if the store cannot carry it; with `resend`, it then goes out once
        the store is back.
        """
        settled = self.handlers[topic](*arguments) is True
        if settled or not shared:
            return
        message = msgspec.json.encode(Event(FORMAT, self.worker, topic, [*arguments]))
        try:
            await self.store.publish(message)
        except Refusal:
            if resend and self.store.shared and len(self._unsent) < MAX_UNSENT:
                self._unsent.add(message)
            raise

    def _receive(self, message: bytes) -> None:
        try:
            event = read_record(message, Event)
            if event.origin != self.worker and event.topic in self.handlers:
                self.handlers[event.topic](*event.arguments)
        except Refusal as error:
            log.warning("Dropped a broadcast. %s", error)
        except Exception:
            log.exception("Dropped a broadcast that could not be handled")

    async def _resync(self) -> None:
        for resync in self.resyncs:
            await resync()
        self.awaits_first_resync = False
        for message in tuple(self._unsent):
            await self.store.publish(message)
            self._unsent.remove(message)
