"""Shares the gateway's subscriptions to remote resources among its workers.

Each worker has its own children and sessions, and a caller may listen on one worker
and write through another. So workers tell each other what they listen to, and each
subscribes to that too, on the matching connection if it has one open.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import anyio

from arbormcp._client.connection import Connection
from arbormcp._client.remote import Remote
from arbormcp._client.subscriptions import enclosing
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._core.methods.subscriptions import MAX_KEPT_URI_LENGTH, MAX_URIS
from arbormcp._declare.uris import normalize
from arbormcp._support.retry import Backoff
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import Refusal

MAX_LEASES = 100_000  # URIs that other workers listen to.
RENEW_SECONDS = 30.0  # Workers repeat what they listen to this often.
LEASE_SECONDS = 3 * RENEW_SECONDS


class Subscriptions(Protocol):
    """What the workers need of a connection's `RemoteSubscriptions`."""

    def listened_to(self) -> list[str]: ...

    def review(self, uris: Iterable[str]) -> None: ...

    def follow_other_workers(self, uris: Iterable[str]) -> None: ...

    def tell_listeners(self, uri: str) -> None: ...


class SubscribedConnection(Protocol):
    """What the subscriptions need of their `PooledConnection`."""

    address: str
    remote: Remote
    backoff: Backoff
    connection: Connection | None
    is_used: bool

    @property
    def subscriptions(self) -> Subscriptions: ...

    @property
    def name(self) -> str: ...

    async def ready(self) -> Connection: ...


class _Lease(NamedTuple):
    uri: str
    expires: float


class OtherWorkers:
    """What the other workers listen to, by the address of the connection.

    A lease is never withdrawn, only not renewed, so a worker that dies leaves nothing.
    """

    def __init__(
        self,
        run: ServerRun,
        connections: Callable[[], Iterable[SubscribedConnection]],
    ) -> None:
        self.topics: dict[str, Callable[..., object]] = {
            "remote_listening": self._on_listening,
            "remote_updated": self._on_updated,
            "remote_joined": self._on_joined,
        }
        self._run = run
        self._worker = random_id()
        self._connections = connections
        self._leases: dict[str, dict[str, _Lease]] = {}
        self._count = 0
        self._renew_now = anyio.Event()

    def leases_for(self, pooled: SubscribedConnection) -> dict[str, _Lease]:
        if not self._leases:
            return {}
        return self._leases.get(pooled.address, {})

    async def send_listening(
        self, pooled: SubscribedConnection, uris: list[str]
    ) -> None:
        # A stateless server at a URL tells every worker of every change by itself.
        connection = pooled.connection
        if pooled.remote.url and connection and connection.revision.stateless:
            return
        for start in range(0, len(uris), MAX_URIS):
            some = uris[start : start + MAX_URIS]
            await self._send("remote_listening", pooled.address, some)

    async def send_update(self, pooled: SubscribedConnection, uri: str) -> None:
        leases = self.leases_for(pooled)
        if leases and any(
            normal in leases
            for normal in enclosing(normalize(uri), MAX_KEPT_URI_LENGTH)
        ):
            await self._send("remote_updated", pooled.address, uri)

    async def resync(self) -> None:
        """The store has connected, and broadcasts may have been missed either way."""
        self._renew_now.set()
        await self._send("remote_joined")

    async def keep(self) -> None:
        """Until cancelled."""
        await self._send("remote_joined")
        while self._run.store.shared:
            with anyio.move_on_after(RENEW_SECONDS):
                await self._renew_now.wait()
            self._renew_now = anyio.Event()
            self._expire()
            for pooled in list(self._connections()):
                await self.send_listening(pooled, pooled.subscriptions.listened_to())

    async def _send(self, topic: str, *arguments: Any) -> None:
        """What is lost while the store is down is made up for when it is back."""
        if self._run.store.shared:
            with suppress(Refusal):
                await self._run.broadcast(topic, self._worker, *arguments)

    def _on_listening(self, worker: str, address: str, uris: list[str]) -> None:
        if worker == self._worker:
            return
        leases = self._leases.setdefault(address, {})
        expires, new = anyio.current_time() + LEASE_SECONDS, []
        for uri in uris:
            normal = normalize(uri)
            if normal not in leases:
                if self._count >= MAX_LEASES:
                    continue
                self._count += 1
                new.append(normal)
            leases[normal] = _Lease(uri, expires)
        if new:
            for pooled in self._at(address):
                pooled.subscriptions.follow_other_workers(new)

    def _on_updated(self, worker: str, address: str, uri: str) -> None:
        if worker != self._worker:
            for pooled in self._at(address):
                pooled.subscriptions.tell_listeners(uri)

    def _on_joined(self, worker: str) -> None:
        if worker != self._worker:
            self._renew_now.set()

    def _at(self, address: str) -> list[SubscribedConnection]:
        return [one for one in self._connections() if one.address == address]

    def _expire(self) -> None:
        now = anyio.current_time()
        for address, leases in list(self._leases.items()):
            expired = [normal for normal, one in leases.items() if one.expires <= now]
            for normal in expired:
                del leases[normal]
            self._count -= len(expired)
            if not leases:
                del self._leases[address]
            if expired:
                for pooled in self._at(address):
                    pooled.subscriptions.review(expired)
