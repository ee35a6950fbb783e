"""One mounted server in one run: its pool of connections, and which caller gets which.

A server on 2026-07-28 keeps nothing for a caller, so one connection serves all. An
older one was written for one user, and so was any server that is given one caller's
credentials. There, each principal has a connection of its own.

The first connection is opened at start-up, to learn the server's era and lists. If the
server turns out not to be shared, the first principal who calls takes that one over.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple, Protocol

import anyio

from arbormcp._client.connection import Connection
from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.negotiation import Handshake
from arbormcp._client.remote import Remote
from arbormcp._core.call.call import Call
from arbormcp._core.call.context import Context
from arbormcp._declare.definitions import Kind
from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._support.accounts import gathering_terms
from arbormcp._support.signing import random_id
from arbormcp._support.tuning import collect_closed_connections
from arbormcp._wire.ambient import Tap
from arbormcp._wire.errors import UNAVAILABLE, Error, Refusal, ToolError
from arbormcp._wire.messages import Json

from .copies import Copies
from .mounts import Place
from .other_workers import OtherWorkers
from .supervision import Key, PooledConnection, reason

# What open calls have left once their account has gone. One of them may be about to
# say that its sign-in has ended, and where to renew it.
WITHDRAWAL_SECONDS = 1.0
_TAKEN_OVER = "Another worker is taking the mounted server over."


class PoolObserver(Protocol):
    """What a pool needs of the gateway."""

    changed: RepeatingEvent  # Fired when a connection's state or lists have changed.
    workers: OtherWorkers
    copies: Copies

    def start_soon(self, function: Callable[..., Any], *arguments: Any) -> None: ...

    def on_list(
        self,
        upstream: "Upstream",
        pooled: PooledConnection,
        kind: Kind,
        entries: list[Json],
    ) -> None: ...

    def on_close(self, upstream: "Upstream", pooled: PooledConnection) -> None: ...


class NoRoom(Refusal):
    """A 503 for a request that has not been sent."""

    def __init__(self, cause: str) -> None:
        message = f"{cause} The call did not run. Retry shortly."
        super().__init__(UNAVAILABLE, message, {"retryAfter": 1})
        self.cause = cause


class Credentials(NamedTuple):
    """What the functions of a `Remote` gave for one request."""

    key: Key
    remote: Remote


class Upstream:
    """`id` names the mount in links and broadcasts, and is the same in every worker."""

    def __init__(self, place: Place, id: str, observer: PoolObserver) -> None:
        remote = place.mount.remote
        self._settle(place, id)
        self._observer = observer
        self.changed = observer.changed
        self.workers = observer.workers
        self.tap: Tap | None = None
        self.depends_on_caller = remote._depends_on_caller
        self.is_shared = remote.shared is not False and not self.depends_on_caller
        self.handshake: Handshake | None = None  # The latest that is no caller's own.
        self.pool: dict[Key | None, PooledConnection] = {}
        # A child that is being stopped keeps its slot, so processes too are bounded.
        self.slots = anyio.Semaphore(remote.max_connections)
        self._closing: dict[Key | None, PooledConnection] = {}
        self.instance = random_id(8)  # Tells it from the one that replaces it.
        self.viewers = 0  # Requests that are looking through its lists.
        self.restarts = 0
        self.last_error: str | None = None
        # Any child may, whichever revision it speaks. A URL may if it has sessions.
        self._may_keep_state = remote.url is None
        self._is_closed = False
        self._ended = 0  # Connections, since the start.

    def _settle(self, place: Place, id: str) -> None:
        self.place = place
        self.id = id
        self.mount = place.mount
        self.name = place.mount.name
        self.prefixes = tuple(place.prefixes())

    def move_to(self, place: Place, id: str) -> None:
        """Serve a mount of the same `Remote`, with the connections that are open."""
        self._settle(place, id)
        for pooled in self.pool.values():
            pooled.review = None
        if self.handshake is None and not self.pool:  # It may have lost its contract.
            self.start()

    def start(self) -> None:
        """Open the first connection, unless it takes credentials or can wait."""
        can_wait = self.mount.contract is not None and not self.mount.remote.required
        if self._may_run_here() and not (self.depends_on_caller or can_wait):
            self._open(None, self.mount.remote)

    def _may_run_here(self) -> bool:
        """False if another worker has become the only one, for this server's sake."""
        if self._is_closed or not self._may_keep_state:
            return True
        return self._observer.copies.claim(self.instance, self.mount)

    async def prepare_for(self, call: Call) -> Credentials | None:
        """What `acquire` needs, where a contract has made listing unnecessary.

        Raises `ConnectionFailed`, or what `credentials_for` does.
        """
        if self.is_shared and self.mount.remote.shared is None:
            # Until its era is known, it is not known whether callers may share it.
            first = self.acquire(call, None)
            try:
                await first.ready()
            finally:
                first.release()
        return await self.credentials_for(call)

    def check_contract(
        self, pooled: PooledConnection, tool: str, arguments: Collection[str]
    ) -> None:
        """Raises `ToolError` unless this connection's own list keeps the contract."""
        contract = self.mount.contract
        if contract is None:
            return
        if pooled.review is None and "tool" in pooled.listed:
            pooled.review = contract.review("tool", pooled.listed["tool"])
        if pooled.review is None:
            raise ToolError(
                f"The server {self.name!r} has not listed its tools, so its contract "
                f"cannot be checked. {pooled.trouble} The call did not run."
            )
        pooled.review.admit(self.name, tool, arguments)

    async def credentials_for(self, call: Call) -> Credentials | None:
        """None if nothing depends on the caller. Raises what the functions raise."""
        if not self.depends_on_caller:
            return None
        remote = self.mount.remote
        with gathering_terms() as terms:
            settings = await remote._settings_for(Context(call, self.place.node, {}))
        try:
            key = Key(call.peer.owner, settings.identity(), tuple(terms))
            pooled = self.pool.get(key)
            return Credentials(key, pooled.remote if pooled else remote._with(settings))
        except (TypeError, ValueError) as error:
            raise ToolError(
                f"This caller's settings for the server {self.name!r} are not valid. "
                f"{reason(error)} The call did not run."
            ) from None

    def own_connection(self, owner: str) -> PooledConnection | None:
        """That principal's, if it is open and takes no credentials of the caller."""
        if self.is_shared:
            return None
        return self.pool.get(Key(owner))

    def has_connection_for(self, owner: str) -> bool:
        """Whether one is open that is either that principal's or nobody's own."""
        return any(key is None or key.owner == owner for key in self.pool)

    def acquire(
        self,
        call: Call,
        credentials: Credentials | None,
        quota: "CallQuota | None" = None,
    ) -> PooledConnection:
        """The caller's connection, held until `release`. Raises a `Refusal` if full.

        It never waits, so two first calls of one principal cannot both open one.
        """
        key: Key | None = None
        if credentials is not None:
            key = credentials.key
            if key.terms and key.has_ended:  # While this request was on its way.
                raise NoRoom(f"The caller's account for {self.name!r} has changed.")
        elif not self.is_shared:
            key = Key(call.peer.owner)
        pooled = self.pool.get(key) or self._take_over(key)
        if pooled is None:
            pooled = self._open(key, (credentials or self.mount).remote)
        if quota is not None:
            quota.take(pooled)
        pooled.hold()
        return pooled

    def _take_over(self, key: Key | None) -> PooledConnection | None:
        first = self.pool.get(None)
        # It has served others if the server at its URL was once a stateless one.
        if first is None or first.is_used or first.calls or first.subscriptions.uris:
            return None
        self.pool[key] = self.pool.pop(None)
        first.assign(key)
        first.subscriptions.follow_other_workers()
        return first

    def _open(self, key: Key | None, remote: Remote) -> PooledConnection:
        if self._is_closed:
            raise NoRoom(f"The server {self.name!r} has been unmounted.")
        if not self._may_run_here():
            raise NoRoom(_TAKEN_OVER)
        after = self._closing.get(key)  # It may hold a port or a lock file.
        if len(self.pool) >= remote.max_connections:
            self.close(self._least_missed(key))
        pooled = self.pool[key] = PooledConnection(self, remote, key)
        self._observer.start_soon(self._run, pooled, after)
        return pooled

    def _least_missed(self, key: Key | None) -> PooledConnection:
        """The longest idle. A caller whose credentials keep changing pays first."""
        idle = [one for one in self.pool.values() if one.is_idle()]
        if not idle:
            raise NoRoom(
                f"All {len(self.pool)} connections to {self.name!r} are in use "
                "(max_connections)."
            )
        own = [one for one in idle if key and one.key and one.key.owner == key.owner]
        return min(own or idle, key=lambda one: one.last_used)

    async def _run(
        self, pooled: PooledConnection, after: PooledConnection | None
    ) -> None:
        terms = pooled.key.terms if pooled.key else ()
        withdraw = partial(self._observer.start_soon, self._withdraw, pooled)
        for term in terms:
            term.when_ended(withdraw)
        try:
            await pooled.run(after)
        finally:
            for term in terms:
                term.forget(withdraw)
            if self._closing.get(pooled.key) is pooled:
                del self._closing[pooled.key]
            self._ended += 1
            collect_closed_connections(self._ended)

    async def _withdraw(self, pooled: PooledConnection) -> None:
        """Its owner has replaced or removed an account that it was opened with."""
        if not pooled.is_idle():
            await anyio.sleep(WITHDRAWAL_SECONDS)
        self.close(pooled)

    def close(self, pooled: PooledConnection) -> None:
        """It leaves the pool at once, so that no call takes it while it stops."""
        pooled.close()
        self.remove(pooled)

    def remove(self, pooled: PooledConnection) -> None:
        """From the pool. Its successor starts once it has been closed."""
        if self.pool.get(pooled.key) is not pooled:  # It has left, and may have one.
            return
        del self.pool[pooled.key]
        self._closing[pooled.key] = pooled
        self._observer.on_close(self, pooled)

    def close_all(self) -> None:
        """For good."""
        self._is_closed = True
        self._observer.copies.forget(self.instance)
        for pooled in tuple(self.pool.values()):
            self.close(pooled)

    def is_in_use(self) -> bool:
        """Whether a request has it in view, or a call has yet to end there."""
        return self.viewers > 0 or any(
            pooled.open_requests or pooled.expects_retry()
            for pooled in self.pool.values()
        )

    @property
    def state(self) -> str:
        """That of its best connection."""
        states = {pooled.state for pooled in tuple(self.pool.values())}
        return next(
            (one for one in ("up", "starting", "down") if one in states), "idle"
        )

    def report(self) -> Json:
        """Its part of `Server.status`."""
        pool = tuple(self.pool.values())
        return {
            "state": self.state,
            "error": self.last_error,
            "restarts": self.restarts,
            "connections": sum(pooled.connection is not None for pooled in pool),
        }

    def on_list(
        self, pooled: PooledConnection, kind: Kind, entries: list[Json]
    ) -> None:
        pooled.listed[kind] = entries
        if kind == "tool":
            pooled.review = None
        if self.pool.get(pooled.key) is pooled:  # It may have been closed meanwhile.
            self._observer.on_list(self, pooled, kind, entries)

    def note_handshake(self, connection: Connection) -> None:
        """Raises `ConnectionFailed` if this worker may not use it."""
        handshake = connection.handshake
        if connection.transport.has_session and not handshake.revision.stateless:
            self._may_keep_state = True
        if not self._may_run_here():
            raise ConnectionFailed(_TAKEN_OVER)
        if self.depends_on_caller:
            return
        self.handshake = handshake
        if self.mount.remote.shared is None:
            self.is_shared = handshake.revision.stateless

    def names_of_connect_tool(self) -> list[str]:
        """Of the one tool that is listed until the caller has connected an account."""
        name = "connect" if self.mount.prefix else f"connect_{self.id}"
        return [prefix + name for prefix in self.prefixes]

    def may_have(self, capability: str) -> bool:
        """True also while that is not known."""
        if capability == "resources" and not self.place.admits("resource"):
            return False
        return self.handshake is None or capability in self.handshake.capabilities

    def failure(self, error: Error) -> ToolError:
        """What a caller reads when the server gave no answer of its own."""
        may_have_run = getattr(error, "may_have_run", True)
        outcome = "The call did not run."
        if may_have_run:
            outcome = "The call may have run, and was not repeated."
        failure = ToolError(
            f"The server {self.name!r} failed. {reason(error)} {outcome}"
        )
        failure._may_have_run = may_have_run
        return failure


class CallQuota:
    """Keeps the calls that wait for one connection from using up the others' room.

    A connection may have as many calls as there is room left. So one frozen server
    holds at most half of `MCP_MAX_IN_FLIGHT`, and two hold at most three quarters.
    """

    def __init__(self, limit: int) -> None:
        self.has_several_mounts = False
        self._room = limit

    def take(self, pooled: PooledConnection) -> None:
        """Raises a `Refusal`."""
        if pooled.calls >= self._room and self._has_rivals(pooled):
            raise NoRoom(
                f"{pooled.calls:,} calls are waiting for {pooled.upstream.name!r}, "
                "which is its share of MCP_MAX_IN_FLIGHT."
            )
        pooled.calls += 1
        self._room -= 1

    def give_back(self, pooled: PooledConnection) -> None:
        pooled.calls -= 1
        self._room += 1

    def _has_rivals(self, pooled: PooledConnection) -> bool:
        return self.has_several_mounts or bool(pooled.key and pooled.key.owner)
