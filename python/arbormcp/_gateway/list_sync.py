"""Fetches the four lists of one connection, and again when they may have changed."""

import math
import random
from collections.abc import Callable
from typing import Any, Protocol, cast

import anyio

from arbormcp._client.connection import Connection
from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.messages import convert
from arbormcp._client.remote import Remote
from arbormcp._declare.definitions import Kind
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import quote_secret_names
from arbormcp._loops.tasks import background
from arbormcp._support.retry import Backoff, keep_trying
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import INTERNAL_ERROR, METHOD_NOT_FOUND, Error, RPCError
from arbormcp._wire.listings import LIST_CAPABILITIES, LISTINGS
from arbormcp._wire.messages import Json

MAX_ENTRIES = 50_000
MAX_LIST_BYTES = 64 * MIB
FETCH_SECONDS = 60.0
# How long listings wait for a server: from its start, and from a change of its lists.
START_PATIENCE = 5.0
CHANGE_PATIENCE = 0.5
# How long the first fetch waits for the subscription to changes.
LISTEN_PATIENCE = 1.0
# A server at a URL may be replaced by another version without a notification.
POLL_SECONDS = 60.0
POLL_JITTER = 0.25
# After this many fetches in quick succession, there is a pause before each.
BURST = 5
PAUSE_SECONDS = 1.0

KINDS = cast(tuple[Kind, ...], tuple(LISTINGS))

log = get_logger("arbormcp.gateway")


class ListedConnection(Protocol):
    """What the lists need of their `PooledConnection`."""

    remote: Remote
    backoff: Backoff
    is_down: bool
    is_wanted: bool
    open_requests: int

    @property
    def name(self) -> str: ...

    def needs_a_person(self, error: BaseException) -> bool: ...

    def note_trouble(self, error: BaseException) -> None: ...

    def announce_change(self) -> None: ...


class ListState:
    """How up to date the copy of one list is."""

    def __init__(self) -> None:
        self.due = anyio.current_time() + START_PATIENCE  # Listings wait until then.
        self.expires = math.inf  # By the server's `ttlMs`.
        self.was_tried = False
        self.was_fetched = False
        self.quick_fetches = 0
        self.polls = 0  # Since anyone last had a reason to fetch it.
        self.stale = anyio.Event()

    def mark_stale(self) -> None:
        self.stale.set()
        self.expires = math.inf
        if self.was_tried and self.quick_fetches < BURST:
            self.due = anyio.current_time() + CHANGE_PATIENCE


class ListSync:
    """Each list is fetched on its own, so that a broken one costs no other.

    `publish` gets the entries of each fetch.
    """

    def __init__(
        self, pooled: ListedConnection, publish: Callable[[Kind, list[Json]], None]
    ) -> None:
        self.states = {kind: ListState() for kind in KINDS}
        self.untried = set(KINDS)  # Since the latest handshake.
        self._pooled = pooled
        self._publish = publish

    def is_starting(self, kind: Kind) -> bool:
        """Whether the very first attempt at this list is still under way."""
        pooled = self._pooled
        return pooled.is_wanted and not (self.states[kind].was_tried or pooled.is_down)

    def due(self, kind: Kind) -> float:
        """Until when this list is worth waiting for."""
        if self._pooled.is_down:
            return -math.inf
        return self.states[kind].due

    def fetch_if_expired(self, kind: Kind) -> None:
        """A caller is about to read this list."""
        if anyio.current_time() >= self.states[kind].expires:
            self.states[kind].mark_stale()

    async def keep(self, connection: Connection) -> None:
        """Until cancelled. Raises if only a new connection can help."""
        listening = anyio.Event()
        async with background() as group:
            # Subscribe first, or a change just after the fetch would be missed.
            group.start_soon(self._hear_changes, connection, listening)
            with anyio.move_on_after(LISTEN_PATIENCE):
                await listening.wait()
            listening.set()
            for kind in KINDS:
                group.start_soon(self._keep_one, connection, kind)
            await anyio.sleep_forever()

    async def _keep_one(self, connection: Connection, kind: Kind) -> None:
        pooled, state = self._pooled, self.states[kind]
        failures = 0
        has_worked = False
        while True:
            # Renewed before the fetch, so that a change during it causes another.
            state.stale = anyio.Event()
            began = anyio.current_time()
            try:
                entries, lifetime = await _fetch(connection, kind)
            except Error as error:
                if connection.failure is not None:
                    return
                if pooled.needs_a_person(error):
                    raise
                if has_worked and self._needs_handshake(error):
                    raise
                if kind == "tool":
                    pooled.note_trouble(error)
                if not failures:  # The old copy stays.
                    method = LISTINGS[kind].method
                    prefix = quote_secret_names(f"{pooled.name}: ")
                    log.warning("%s%s failed. %s", prefix, method, error)
                pause = pooled.backoff.delay(failures)
                failures += 1
            else:
                self._publish(kind, entries)
                state.was_fetched = has_worked = True
                state.expires = anyio.current_time() + lifetime
                pause = self._until_next_poll(state, lifetime)
                failures = 0
            state.was_tried = True
            self.untried.discard(kind)
            if not state.stale.is_set():
                state.due = -math.inf
            pooled.announce_change()
            await _rest(state, pause, anyio.current_time() - began)

    def _until_next_poll(self, state: ListState, lifetime: float) -> float:
        """A `ttlMs` limits caching, and is no polling interval: a listing fetches an
        expired list itself. So polls slow down while nobody asks."""
        pause = max(min(lifetime * 2 ** min(state.polls, 10), POLL_SECONDS), lifetime)
        if self._pooled.remote.url is not None:
            pause = min(pause, POLL_SECONDS)
        return pause * (1 + random.random() * POLL_JITTER)

    def _needs_handshake(self, error: Error) -> bool:
        """Whether the server at the URL may now be one of another era."""
        if self._pooled.remote.url is None or self._pooled.open_requests:
            return False
        if isinstance(error, ConnectionFailed):
            return error.status in (400, 404, 405)
        if not isinstance(error, RPCError):
            return False
        return error.code < 0 and error.code != INTERNAL_ERROR

    async def _hear_changes(
        self, connection: Connection, listening: anyio.Event
    ) -> None:
        """`listening` is set when there is no more reason to put off the fetch."""
        offered = connection.handshake.capabilities
        interests = {
            f"{name}ListChanged": True for name in LIST_CAPABILITIES if name in offered
        }

        def allow_for_a_gap() -> None:
            if listening.is_set():  # The lists were fetched, and changes went unheard.
                self._mark_stale(*LIST_CAPABILITIES)
            listening.set()

        async def listen(*, task_status: Any) -> None:
            await connection.listen(
                interests, self._on_notification, task_status=task_status
            )
            raise ConnectionFailed("The server ended the subscription.")

        async def attempt() -> bool:
            try:
                async with background() as group:
                    await group.start(listen)
                    allow_for_a_gap()
                    await anyio.sleep_forever()
            except Error as error:
                if isinstance(error, RPCError) and error.code == METHOD_NOT_FOUND:
                    return True
                allow_for_a_gap()
            return False

        if interests:
            await keep_trying(attempt, self._pooled.backoff)
        listening.set()

    async def _on_notification(self, method: str, params: Json) -> None:
        for name in LIST_CAPABILITIES:
            if method == f"notifications/{name}/list_changed":
                self._mark_stale(name)

    def _mark_stale(self, *capabilities: str) -> None:
        for kind in KINDS:
            if LISTINGS[kind].capability in capabilities:
                self.states[kind].mark_stale()


async def _rest(state: ListState, pause: float, fetch_took: float) -> None:
    """Wait for the next fetch, and longer if the server floods us with changes."""
    began = anyio.current_time()
    with anyio.move_on_after(pause):
        await state.stale.wait()
    state.polls = 0 if state.stale.is_set() else state.polls + 1
    state.quick_fetches += 1
    if anyio.current_time() - began >= PAUSE_SECONDS:
        state.quick_fetches = 0
    if state.quick_fetches > BURST:
        await anyio.sleep(min(PAUSE_SECONDS + 4 * fetch_took, POLL_SECONDS))


async def _fetch(connection: Connection, kind: Kind) -> tuple[list[Json], float]:
    """The entries of every page, and for how many seconds they hold."""
    listing = LISTINGS[kind]
    if listing.capability not in connection.handshake.capabilities:
        return [], math.inf
    try:
        with anyio.fail_after(FETCH_SECONDS):
            pages = await connection.pages(listing.method, max_bytes=MAX_LIST_BYTES)
    except TimeoutError:
        raise Error(f"The list took over {FETCH_SECONDS:g} s.") from None
    except RPCError as error:
        # Many servers with resources lack one of the two lists.
        if error.code == METHOD_NOT_FOUND and listing.capability == "resources":
            return [], math.inf
        raise
    entries: list[Json] = []
    lifetime = math.inf
    for page in pages:
        listed = convert(page.get(listing.member), list[Any])
        entries += [entry for entry in listed if isinstance(entry, dict)]
        ttl = page.get("ttlMs")
        if isinstance(ttl, int | float) and 0 < ttl < 2**53:
            lifetime = min(lifetime, max(ttl / 1000, PAUSE_SECONDS))
    if len(entries) > MAX_ENTRIES:
        raise Error(f"The list has over {MAX_ENTRIES:,} entries.")
    return connection.usable(listing.method, entries), lifetime
