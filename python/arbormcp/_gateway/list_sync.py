"""Keeps a copy of a remote server's four lists up to date."""

import math
from collections.abc import Callable
from typing import Any

import anyio

from arbormcp._client.connection import MAX_PAGES, Connection
from arbormcp._client.errors import ConnectionFailed, not_mcp
from arbormcp._client.messages import Json, convert, decode
from arbormcp._declare.definitions import Kind
from arbormcp._log.logger import get_logger
from arbormcp._loops.tasks import background
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import INTERNAL_ERROR, METHOD_NOT_FOUND, Error, RPCError
from arbormcp._wire.listings import LIST_CAPABILITIES as LISTS
from arbormcp._wire.listings import LISTINGS

from .upstream import STABLE_SECONDS, Upstream, reason

MAX_ENTRIES = 50_000
MAX_BYTES = 64 * MIB
FETCH_SECONDS = 60.0
# How long listings wait for a server: from start-up, and from a change of its lists.
START_PATIENCE = 5.0
CHANGE_PATIENCE = 0.5
LISTEN_PATIENCE = 1.0
# A server at a URL may be replaced by another version without a word.
POLL_SECONDS = 60.0
# After this many fetches in quick succession, there is a pause before each.
BURST = 5
PAUSE_SECONDS = 1.0

# Each kind's capability, and its member in the result.
_NAMES: dict[Kind, tuple[str, str]] = {
    "tool": ("tools", "tools"),
    "prompt": ("prompts", "prompts"),
    "resource": ("resources", "resources"),
    "template": ("resources", "resourceTemplates"),
}

Publish = Callable[[Kind, list[Json]], None]

log = get_logger("arbormcp.gateway")


class Copy:
    """The state of one list."""

    def __init__(self) -> None:
        self.due = anyio.current_time() + START_PATIENCE  # Listings wait until then.
        self.tried = False
        self.fetched = False
        self.streak = 0
        self.stale = anyio.Event()

    def mark_stale(self) -> None:
        self.stale.set()
        if self.tried and self.streak < BURST:
            self.due = anyio.current_time() + CHANGE_PATIENCE


class Lists:
    """Each list is fetched on its own, so that a broken one costs no other."""

    def __init__(self, upstream: Upstream, publish: Publish) -> None:
        self.copies = {kind: Copy() for kind in _NAMES}
        self._upstream = upstream
        self._publish = publish

    def is_starting(self, kind: Kind) -> bool:
        """Whether the first attempt at this list is still under way."""
        return not (self.copies[kind].tried or self._upstream.has_failed)

    def due(self, kind: Kind) -> float:
        """Until when this list is worth waiting for."""
        if self._upstream.connection is None and self._upstream.has_failed:
            return -math.inf
        return self.copies[kind].due

    async def wait_for_first(self) -> None:
        """Raises `Error` if the first attempt brings no list of tools."""
        upstream = self._upstream
        with anyio.move_on_after(START_PATIENCE):
            await upstream.changed.until(lambda: not self.is_starting("tool"))
        if self.is_starting("tool"):
            log.info("Waiting for %s, which is required", upstream.name)
            await upstream.changed.until(lambda: not self.is_starting("tool"))
        if not self.copies["tool"].fetched:
            raise Error(f"{upstream.name!r} is required. {upstream.trouble}")
        with anyio.move_on_after(START_PATIENCE):
            await upstream.changed.until(lambda: not any(map(self.is_starting, _NAMES)))

    async def keep(self, connection: Connection) -> None:
        """Until cancelled. Raises if only a new connection can help."""
        listening = anyio.Event()
        async with background() as group:
            group.start_soon(self._hear_changes, connection, listening)
            with anyio.move_on_after(LISTEN_PATIENCE):
                await listening.wait()
            listening.set()
            for kind in _NAMES:
                group.start_soon(self._keep_one, connection, kind)
            await anyio.sleep_forever()

    async def _keep_one(self, connection: Connection, kind: Kind) -> None:
        upstream, copy = self._upstream, self.copies[kind]
        failures = 0
        worked = False
        while True:
            copy.stale = anyio.Event()
            began = anyio.current_time()
            try:
                entries, lifetime = await _fetch(connection, kind)
            except Error as error:
                if connection.failure is not None:
                    return
                if upstream.needs_a_person(error):
                    raise
                if worked and self._needs_handshake(error):
                    raise
                lifetime = self._give_up(kind, error, failures)
                failures += 1
            else:
                self._publish(kind, entries)
                copy.fetched = worked = True
                failures = 0
            if kind == "tool":
                upstream.connection = connection
            copy.tried = True
            if not copy.stale.is_set():
                copy.due = -math.inf
            upstream.changed.fire()
            await self._rest(copy, lifetime, anyio.current_time() - began)

    def _needs_handshake(self, error: Error) -> bool:
        """Whether the server at the URL may now be one of another era."""
        upstream = self._upstream
        if upstream.mount.remote.url is None or upstream.open_calls:
            return False
        if isinstance(error, ConnectionFailed):
            return error.status in (400, 404, 405)
        if not isinstance(error, RPCError):
            return False
        return error.code < 0 and error.code != INTERNAL_ERROR

    def _give_up(self, kind: Kind, error: Error, failures: int) -> float:
        """The old copy stays. Gives the time until the next try."""
        upstream = self._upstream
        if kind == "tool":
            upstream.trouble = reason(error)
        if not failures:
            log.warning(
                "%s: %s failed. %s", upstream.name, LISTINGS[kind].method, error
            )
        return upstream.backoff.delay(failures)

    async def _rest(self, copy: Copy, lifetime: float, took: float) -> None:
        if self._upstream.mount.remote.url is not None:
            lifetime = min(lifetime, POLL_SECONDS)
        began = anyio.current_time()
        with anyio.move_on_after(lifetime):
            await copy.stale.wait()
        copy.streak += 1
        if anyio.current_time() - began >= PAUSE_SECONDS:
            copy.streak = 0
        if copy.streak > BURST:
            await anyio.sleep(min(PAUSE_SECONDS + 4 * took, POLL_SECONDS))

    async def _hear_changes(
        self, connection: Connection, listening: anyio.Event
    ) -> None:
        """`listening` is set when there is no more reason to put off the fetch."""
        offered = connection.handshake.capabilities
        interests = {f"{name}ListChanged": True for name in LISTS if name in offered}
        failures = 0
        while interests:
            began = anyio.current_time()
            try:
                async with background() as group:
                    await group.start(self._listen, connection, interests)
                    if listening.is_set():  # Changes may have been missed.
                        self._mark_stale(*LISTS)
                    listening.set()
                    await anyio.sleep_forever()
            except Error as error:
                if isinstance(error, RPCError) and error.code == METHOD_NOT_FOUND:
                    break
                if listening.is_set():
                    self._mark_stale(*LISTS)
                listening.set()
            if anyio.current_time() - began >= STABLE_SECONDS:
                failures = 0
            await anyio.sleep(self._upstream.backoff.delay(failures))
            failures += 1
        listening.set()

    async def _listen(
        self, connection: Connection, interests: Json, *, task_status: Any
    ) -> None:
        await connection.listen(interests, self._on_notice, task_status=task_status)
        raise ConnectionFailed("The server ended the subscription.")

    async def _on_notice(self, method: str, params: Json) -> None:
        for name in LISTS:
            if method == f"notifications/{name}/list_changed":
                self._mark_stale(name)

    def _mark_stale(self, *names: str) -> None:
        for kind, (name, _) in _NAMES.items():
            if name in names:
                self.copies[kind].mark_stale()


async def _fetch(connection: Connection, kind: Kind) -> tuple[list[Json], float]:
    """The entries of every page, and for how many seconds they hold."""
    capability, member = _NAMES[kind]
    if capability not in connection.handshake.capabilities:
        return [], math.inf
    method = LISTINGS[kind].method
    deadline = anyio.current_time() + FETCH_SECONDS
    entries: list[Json] = []
    params: Json = {}
    lifetime, size = math.inf, 0
    for _ in range(MAX_PAGES):
        seconds = deadline - anyio.current_time()
        try:
            body = await connection.request(method, params, timeout=seconds)
        except RPCError as error:
            # Many servers with resources lack one of the two lists.
            if error.code == METHOD_NOT_FOUND and capability == "resources":
                return [], math.inf
            raise
        size += len(body)
        if size > MAX_BYTES:
            raise Error(f"The list is larger than {MAX_BYTES // MIB} MiB.")
        page = decode(body, dict)
        listed = convert(page.get(member), list[Any])
        entries += [entry for entry in listed if isinstance(entry, dict)]
        if len(entries) > MAX_ENTRIES:
            raise Error(f"The list has over {MAX_ENTRIES:,} entries.")
        ttl = page.get("ttlMs")
        if isinstance(ttl, int | float) and 0 < ttl < 2**53:
            lifetime = min(lifetime, max(ttl / 1000, PAUSE_SECONDS))
        cursor = page.get("nextCursor")
        if cursor is None:
            return connection.usable(method, entries), lifetime
        if cursor == params.get("cursor"):
            break
        params = {"cursor": cursor}
    raise not_mcp(f"the pages of {method} do not end")
