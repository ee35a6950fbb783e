"""Subscribes at a remote server to the resources that callers here subscribe to.

However many listeners want a URI, a connection has one subscription to it, and an
update reaches only the listeners of that connection.
"""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup, TaskStatus

from arbormcp._client.connection import Connection
from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.messages import OnNotice
from arbormcp._client.subscriptions import UPDATED, URIS, enclosing
from arbormcp._core.call.quotas import SubscriptionQuota, share_of
from arbormcp._core.methods.subscriptions import MAX_KEPT_URI_LENGTH, MAX_URIS
from arbormcp._declare.uris import normalize
from arbormcp._log.logger import get_logger
from arbormcp._loops.tasks import background
from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._support.retry import keep_trying
from arbormcp._wire.errors import UNAVAILABLE, Error, Refusal, RPCError
from arbormcp._wire.messages import Json

from .other_workers import OtherWorkers, SubscribedConnection

MAX_SUBSCRIBED = 10_000  # URIs on one connection.
# How long a caller's subscription waits for the remote server to take ours.
ACKNOWLEDGE_SECONDS = 2.0
REQUEST_SECONDS = 30.0
RETRY_SECONDS = 30.0  # For a URI that the server has refused.

log = get_logger("arbormcp.gateway")


class Listener(NamedTuple):
    """One caller's stream. `tell(uri)` sends it the update."""

    tell: Callable[[str], None]
    uri: str  # As the caller spelled it.


class _Wanted(NamedTuple):
    uri: str  # As the server is told it.
    listeners: set[Listener]
    opener: str  # The principal whose quota it counts against.


class RemoteSubscriptions:
    """The subscriptions of one connection. Its tables are by normalized URI."""

    def __init__(self, pooled: SubscribedConnection, workers: OtherWorkers) -> None:
        self.uris: dict[str, _Wanted] = {}  # What this worker's callers listen to.
        self.is_catching_up = False  # With what other workers listen to.
        self._pooled = pooled
        self._workers = workers
        self._quota = SubscriptionQuota()
        self._changed: set[str] = set()  # The server has yet to be told of these.
        self._being_sent: set[str] = set()
        self._refused: set[str] = set()
        self._missed: set[str] = set()  # For a while, their updates were not heard.
        self._is_subscribing = False
        self._wake = RepeatingEvent()
        self._progressed = RepeatingEvent()

    def add(self, owner: str, listeners: dict[Listener, str]) -> None:
        """Each listener comes with the server's URI. Raises a `Refusal` if full."""
        new = {normalize(uri) for uri in listeners.values()}.difference(self.uris)
        if len(self.uris) + len(new) > MAX_SUBSCRIBED:
            raise Refusal(
                UNAVAILABLE,
                f"{MAX_SUBSCRIBED:,} resources of {self._pooled.name} are "
                "subscribed to already.",
            )
        self._quota.check(owner, share_of(MAX_SUBSCRIBED), len(new))
        self._quota.add(owner, len(new))
        for listener, uri in listeners.items():
            wanted = self.uris.setdefault(normalize(uri), _Wanted(uri, set(), owner))
            wanted.listeners.add(listener)
        self.review(new)

    def remove(self, listeners: dict[Listener, str]) -> None:
        for listener, uri in listeners.items():
            normal = normalize(uri)
            remaining = self.uris[normal].listeners
            remaining.remove(listener)
            if not remaining:
                self._quota.add(self.uris.pop(normal).opener, -1)
                self._missed.discard(normal)
                self.review([normal])

    def listened_to(self) -> list[str]:
        """The URIs, as the server is told them."""
        return [wanted.uri for wanted in self.uris.values()]

    def review(self, uris: Iterable[str]) -> None:
        """Whether these are wanted may have changed."""
        if self._is_subscribing:
            self._changed.update(uris)
            self._wake.fire()

    def follow_other_workers(self, uris: Iterable[str] | None = None) -> None:
        """Subscribe to what they listen to, before the next call can change it."""
        self.review(self._workers.leases_for(self._pooled) if uris is None else uris)
        self.is_catching_up = bool(self._changed or self._being_sent)

    async def caught_up(self) -> None:
        with anyio.move_on_after(ACKNOWLEDGE_SECONDS):
            await self._progressed.until(lambda: not self.is_catching_up)
        self.is_catching_up = False

    async def acknowledged(self, uris: Collection[str]) -> None:
        """Wait a moment, so that a change right after subscribing is not missed."""
        normal = {normalize(uri) for uri in uris}

        def is_sent() -> bool:
            return not (normal & self._changed or normal & self._being_sent)

        with anyio.move_on_after(ACKNOWLEDGE_SECONDS):
            with suppress(ConnectionFailed):
                await self._pooled.ready()
                return await self._progressed.until(is_sent)
        self._missed |= normal & self.uris.keys()  # The stream may have ended.

    async def on_notification(self, method: str, params: Json) -> None:
        uri = params.get("uri")
        if (
            method == UPDATED
            and isinstance(uri, str)
            and len(uri) <= MAX_KEPT_URI_LENGTH
        ):
            await self._updated(uri)

    async def _updated(self, uri: str) -> None:
        self.tell_listeners(uri)
        await self._workers.send_update(self._pooled, uri)

    def tell_listeners(self, uri: str) -> None:
        for normal in enclosing(normalize(uri), MAX_KEPT_URI_LENGTH):
            if normal in self.uris:
                for listener in self.uris[normal].listeners:
                    listener.tell(listener.uri)

    async def keep(
        self, connection: Connection, *, task_status: TaskStatus[None]
    ) -> None:
        """Until cancelled."""
        resources = connection.handshake.capabilities.get("resources")
        if not (isinstance(resources, dict) and resources.get("subscribe")):
            return task_status.started()
        self._is_subscribing = True
        try:
            self.review(self.uris)
            self.follow_other_workers()
            task_status.started()
            await keep_trying(partial(self._attempt, connection), self._pooled.backoff)
        finally:
            self._is_subscribing = False
            self._stop_waiting()

    async def _attempt(self, connection: Connection) -> None:
        """Subscribe to all that is wanted, and follow that until the stream is lost."""
        self.review([*self.uris, *self._workers.leases_for(self._pooled)])
        try:
            async with background() as group:
                subscriber = _subscriber_for(connection, group, self.on_notification)
                while True:
                    with anyio.move_on_after(
                        RETRY_SECONDS if self._refused else math.inf
                    ):
                        await self._wake.until(lambda: self._changed)
                    await self._send_changes(subscriber)
        except Error:
            pass
        finally:
            self._missed.update(self.uris)
            self._stop_waiting()

    async def _send_changes(self, subscriber: "_Subscriber") -> None:
        # Swapped before the first await, so that later changes get their own round.
        changed = self._being_sent = self._changed or set(self._refused)
        self._changed = set()
        leases = self._workers.leases_for(self._pooled)
        wanted = {}
        for normal in changed:
            if found := self.uris.get(normal) or leases.get(normal):
                wanted[normal] = found.uri
        self._pooled.is_used |= bool(wanted)
        refused = await subscriber.change(wanted, changed.difference(wanted))
        if new := refused - self._refused:
            name = self._pooled.name
            log.warning("%s refused to subscribe to %d resources", name, len(new))
        missed = (self._missed & changed) - refused
        self._refused -= changed
        self._refused |= refused
        self._missed -= missed
        self._missed |= refused
        self._being_sent = set()
        self.is_catching_up &= bool(self._changed)
        self._progressed.fire()
        for normal in missed & wanted.keys():  # What went unheard may have changed.
            await self._updated(wanted[normal])

    def _stop_waiting(self) -> None:
        self._changed, self._being_sent = set(), set()
        self.is_catching_up = False
        self._progressed.fire()


async def _listen(
    connection: Connection,
    uris: list[str],
    hear: OnNotice,
    scope: anyio.CancelScope,
    *,
    task_status: Any,
) -> None:
    """Until `scope` is cancelled. Raises once updates may have been missed."""
    with scope:
        await connection.listen({URIS: uris}, hear, task_status=task_status)
        raise ConnectionFailed("The server ended the subscription.")


class _SessionSubscriber:
    """Before 2026-07-28, a session subscribes to one URI at a time."""

    def __init__(
        self, connection: Connection, group: TaskGroup, hear: OnNotice
    ) -> None:
        self._connection = connection
        self._group = group
        self._hear = hear
        self._subscribed: dict[str, str] = {}
        self._has_stream = False

    async def change(self, wanted: dict[str, str], unwanted: set[str]) -> set[str]:
        """Gives those of `wanted` that the server refused."""
        if wanted and not self._has_stream:
            # With no URI it hears nothing, since updates go to the connection's own
            # handler. It is there to raise when the session or its stream is lost.
            scope = anyio.CancelScope()
            await self._group.start(_listen, self._connection, [], self._hear, scope)
            self._has_stream = True
        refused = set()
        for normal in wanted.keys() - self._subscribed.keys():
            if await self._send("resources/subscribe", wanted[normal]):
                self._subscribed[normal] = wanted[normal]
            else:
                refused.add(normal)
        for normal in unwanted:
            if normal in self._subscribed:
                await self._send("resources/unsubscribe", self._subscribed.pop(normal))
        return refused

    async def _send(self, method: str, uri: str) -> bool:
        try:
            await self._connection.request(
                method, {"uri": uri}, timeout=REQUEST_SECONDS
            )
        except RPCError:
            return False
        return True


class _Batch:
    """One open `subscriptions/listen`. `uris` are those of it that are still wanted."""

    def __init__(self, uris: dict[str, str]) -> None:
        self.uris = uris
        self.size = len(uris)
        self.scope = anyio.CancelScope()


class _ListenSubscriber:
    """From 2026-07-28, URIs go in batches, each of which holds a request open.

    A batch cannot be changed, only replaced. So new URIs absorb the batches that are no
    larger than they are, and a batch is replaced once half of it is unwanted. That
    keeps the requests few, and sends each URI a logarithmic number of times.
    """

    def __init__(
        self, connection: Connection, group: TaskGroup, hear: OnNotice
    ) -> None:
        self._connection = connection
        self._group = group
        self._hear = hear
        self._batches: set[_Batch] = set()
        self._batch_of: dict[str, _Batch] = {}

    async def change(self, wanted: dict[str, str], unwanted: set[str]) -> set[str]:
        """Gives those of `wanted` that the server refused."""
        for normal in unwanted:
            if normal in self._batch_of:
                del self._batch_of.pop(normal).uris[normal]
        uris = {key: uri for key, uri in wanted.items() if key not in self._batch_of}
        replaced = []
        for batch in sorted(self._batches, key=lambda one: len(one.uris)):
            left = len(batch.uris)
            if 2 * left <= batch.size or left <= min(len(uris), MAX_URIS // 2):
                uris |= batch.uris
                replaced.append(batch)
        pairs = list(uris.items())
        for start in range(0, len(pairs), MAX_URIS):
            await self._open(_Batch(dict(pairs[start : start + MAX_URIS])))
        # The old ones end only now, so that there is no gap. One whose replacement was
        # refused goes on.
        for batch in replaced:
            batch.uris = {
                key: uri
                for key, uri in batch.uris.items()
                if self._batch_of[key] is batch
            }
            batch.size = len(batch.uris)
            if not batch.uris:
                batch.scope.cancel()
                self._batches.remove(batch)
        return {normal for normal in wanted if normal not in self._batch_of}

    async def _open(self, batch: _Batch) -> None:
        uris = list(batch.uris.values())
        with suppress(RPCError), anyio.move_on_after(REQUEST_SECONDS):
            await self._group.start(
                _listen, self._connection, uris, self._hear, batch.scope
            )
            self._batches.add(batch)
            self._batch_of.update(dict.fromkeys(batch.uris, batch))


_Subscriber = _SessionSubscriber | _ListenSubscriber


def _subscriber_for(
    connection: Connection, group: TaskGroup, hear: OnNotice
) -> _Subscriber:
    if connection.revision.stateless:
        return _ListenSubscriber(connection, group, hear)
    return _SessionSubscriber(connection, group, hear)
