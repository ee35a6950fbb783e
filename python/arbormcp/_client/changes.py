"""The changes that a server announces, as something to iterate over."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self, cast

import anyio

from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._wire.errors import Error
from arbormcp._wire.listings import LIST_CAPABILITIES
from arbormcp._wire.messages import Json

from .connection import Connection
from .errors import ConnectionFailed, TimedOut
from .messages import convert
from .results import Change
from .subscriptions import UPDATED, URIS

MAX_UNREAD = 100_000

_LIST_CHANGES = {
    f"notifications/{name}/list_changed": Change(cast(Any, name))
    for name in LIST_CAPABILITIES
}


class Changes:
    """Yields each `Change`. One that repeats before it is read is yielded once.

    It ends when the server ends the subscription, and raises `ConnectionFailed` once
    changes may have been missed. Cancelling a wait for the next one loses nothing.
    """

    def __init__(self) -> None:
        self._unread: dict[Change, None] = {}
        self._woken = RepeatingEvent()
        self._began = anyio.Event()
        self._scope = anyio.CancelScope()
        self._granted: Json | None = None
        self._ended = False
        self._failure: Exception | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Change:
        await anyio.lowlevel.checkpoint()
        while not self._unread:
            if self._failure is not None:
                raise self._failure
            if self._ended:
                raise StopAsyncIteration
            await self._woken.wait()
        change = next(iter(self._unread))
        del self._unread[change]
        return change

    async def _hear(self, method: str, params: Json) -> None:
        change = _LIST_CHANGES.get(method)
        if method == UPDATED:
            change = Change("resource", str(params.get("uri")))
        if change is None:
            return
        if len(self._unread) >= MAX_UNREAD:
            self._failure = ConnectionFailed(f"Over {MAX_UNREAD:,} changes are unread.")
            self._scope.cancel()
            return
        self._unread[change] = None
        self._woken.fire()

    async def _run(self, connection: Connection, interests: Json) -> None:
        try:
            with self._scope:
                await connection.listen(interests, self._hear, task_status=_Start(self))
        except Exception as error:
            self._failure = error
        finally:
            self._ended = True
            self._began.set()
            self._woken.fire()


class _Start:
    """The `TaskStatus` that `Connection.listen` reports its start to."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    def started(self, value: Json | None = None) -> None:
        self._changes._granted = value or {}
        self._changes._began.set()


@asynccontextmanager
async def listening(
    connection: Connection, interests: Json, timeout: float
) -> AsyncIterator[Changes]:
    """Entered once the server is sure to announce what changes from then on."""
    if connection.failure is not None:
        raise ConnectionFailed(str(connection.failure))
    changes = Changes()
    connection.group.start_soon(changes._run, connection, interests)
    try:
        with anyio.move_on_after(timeout):
            await changes._began.wait()
        if changes._granted is None:
            late = TimedOut(f"The subscription had not begun after {timeout:g} s.")
            raise changes._failure or late
        _check_granted(interests.get(URIS, []), changes._granted.get(URIS) or [])
        yield changes
    finally:
        changes._scope.cancel()


def _check_granted(wanted: list[str], granted: object) -> None:
    """A URI that the server left out would never be heard of."""
    granted = convert(granted, list[str])
    if len(granted) >= len(wanted):  # Counted, since a server may respell them.
        return
    missing = sorted(set(wanted).difference(granted))
    raise Error(f"The server does not announce changes to {', '.join(missing[:5])}.")
