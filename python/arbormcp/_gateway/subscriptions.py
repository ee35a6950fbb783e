"""Subscribes at a remote server to the resources that callers here subscribe to."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup

from arbormcp._client.connection import Connection
from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.messages import Json
from arbormcp._client.subscriptions import UPDATED, URIS
from arbormcp._core.call.sessions import Sessions
from arbormcp._core.methods.subscriptions import MAX_URIS
from arbormcp._loops.tasks import background
from arbormcp._wire.errors import UNAVAILABLE, Error, Refusal

from .pulse import Pulse
from .upstream import STABLE_SECONDS, Upstream

MAX_WATCHED = 10_000  # URIs of one server.
# How long a caller's subscription waits for the remote server to take ours.
ACKNOWLEDGE_SECONDS = 2.0
SWEEP_SECONDS = 60.0

Batch = frozenset[str]


class Watching:
    """However many callers want a URI, the server has one subscription to it."""

    def __init__(self, upstream: Upstream, sessions: Sessions) -> None:
        self._upstream = upstream
        self._sessions = sessions
        self._listeners: Counter[str] = Counter()
        self._of_sessions: set[str] = set()
        self._settled: set[str] = set()  # The server has been asked, and has replied.
        self._missed: set[str] = set()  # For a while, their updates were not heard.
        self._wanted_changed = anyio.Event()
        self._progressed = Pulse()

    @contextmanager
    def wanting(self, uris: Collection[str]) -> Iterator[None]:
        """Raises a `Refusal` past the limit."""
        if len(self._wanted().union(uris)) > MAX_WATCHED:
            raise Refusal(
                UNAVAILABLE,
                f"{MAX_WATCHED:,} resources of {self._upstream.name!r} are subscribed "
                "to already.",
            )
        self._listeners.update(uris)
        self.review()
        try:
            yield
        finally:
            self._listeners -= Counter(uris)
            self.review()

    def want_for_session(self, uri: str) -> None:
        """For as long as any session has a subscription to it."""
        if len(self._of_sessions) < MAX_WATCHED:
            self._of_sessions.add(uri)
            self.review()

    def review(self) -> None:
        self._wanted_changed.set()

    async def acknowledged(self, uris: Collection[str]) -> None:
        """Wait a moment, so that a change right after subscribing is not missed."""
        connection = self._upstream.connection
        if connection is not None and _can_subscribe(connection):
            with anyio.move_on_after(ACKNOWLEDGE_SECONDS):
                await self._progressed.until(lambda: self._settled.issuperset(uris))

    async def keep(self, connection: Connection) -> None:
        """Until cancelled."""
        if not _can_subscribe(connection):
            return
        running: dict[Batch, anyio.CancelScope] = {}
        try:
            async with background() as group:
                while True:
                    self._wanted_changed = anyio.Event()
                    await self._adjust(connection, group, running)
                    with anyio.move_on_after(SWEEP_SECONDS):
                        await self._wanted_changed.wait()
        finally:
            self._missed |= self._settled
            self._settled = set()

    def _wanted(self) -> set[str]:
        return self._of_sessions.union(self._listeners)

    async def _adjust(
        self,
        connection: Connection,
        group: TaskGroup,
        running: dict[Batch, anyio.CancelScope],
    ) -> None:
        if self._of_sessions:
            self._of_sessions &= {uri for _, uri in self._sessions.subscriptions()}
        wanted = self._wanted()
        self._missed &= wanted
        self._settled &= wanted
        batches = _batches(wanted, running, connection.revision.stateless)
        replies = []
        for batch in batches - running.keys():
            running[batch], replied = anyio.CancelScope(), anyio.Event()
            replies.append(replied)
            group.start_soon(self._hold, connection, batch, running[batch], replied)
        # The old ones end only now, so that there is no gap.
        with anyio.move_on_after(ACKNOWLEDGE_SECONDS):
            for replied in replies:
                await replied.wait()
        for batch in running.keys() - batches:
            running.pop(batch).cancel()

    async def _hold(
        self,
        connection: Connection,
        batch: Batch,
        scope: anyio.CancelScope,
        replied: anyio.Event,
    ) -> None:
        failures = 0
        with scope:
            while True:
                began = anyio.current_time()
                with suppress(Error):
                    async with background() as group:
                        await group.start(self._listen, connection, batch)
                        self._settle(batch, replied)
                        await self._make_up_for(batch)
                        await anyio.sleep_forever()
                self._settle(batch, replied)
                self._missed |= batch
                if anyio.current_time() - began >= STABLE_SECONDS:
                    failures = 0
                await anyio.sleep(self._upstream.backoff.delay(failures))
                failures += 1

    async def _listen(
        self, connection: Connection, batch: Batch, *, task_status: Any
    ) -> None:
        uris = tuple(batch)

        async def hear(method: str, params: Json) -> None:
            uri = params.get("uri")
            # An update may name a part of what was subscribed to, but nothing else.
            if method == UPDATED and isinstance(uri, str) and uri.startswith(uris):
                await self._upstream.place.node.resource_updated(uri)

        await connection.listen({URIS: list(uris)}, hear, task_status=task_status)
        raise ConnectionFailed("The server ended the subscription.")

    def _settle(self, batch: Batch, replied: anyio.Event) -> None:
        replied.set()
        self._settled |= batch
        self._progressed.fire()

    async def _make_up_for(self, batch: Batch) -> None:
        """What could not be heard may have changed."""
        for uri in self._missed & batch:
            self._missed.discard(uri)
            await self._upstream.place.node.resource_updated(uri)


def _can_subscribe(connection: Connection) -> bool:
    resources = connection.handshake.capabilities.get("resources")
    return isinstance(resources, dict) and bool(resources.get("subscribe"))


def _batches(
    wanted: set[str], running: Collection[Batch], is_stateless: bool
) -> set[Batch]:
    """A session takes URIs one by one. Without one, each batch holds a request open."""
    if not is_stateless:
        return {frozenset([uri]) for uri in wanted}
    kept = {one for one in running if len(one) == MAX_URIS and one <= wanted}
    rest = sorted(wanted.difference(*kept))
    for start in range(0, len(rest), MAX_URIS):
        kept.add(frozenset(rest[start : start + MAX_URIS]))
    return kept
