"""`Connection`: requests to one server, with params and results left untouched."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from copy import deepcopy
from functools import partial
from itertools import count

import anyio
import msgspec
from anyio.abc import TaskStatus
from msgspec import Raw

from arbormcp._loops.current import current_loop
from arbormcp._loops.tasks import background
from arbormcp._loops.waiting import DeadlineTimer
from arbormcp._native import ERROR, RESULT
from arbormcp._support.settings import MIB
from arbormcp._wire.ambient import Tap, around_requests
from arbormcp._wire.errors import HEADER_MISMATCH, RPCError
from arbormcp._wire.messages import Json, notification, request
from arbormcp._wire.params import PREFIX
from arbormcp._wire.revisions import NEWEST, NEWEST_LEGACY, Revision

from .errors import ConnectionFailed, SessionExpired, SignInFailed, TimedOut, not_mcp
from .header_params import HeaderParams, header_params_of, header_values
from .inbox import Frame, Inbox
from .messages import (
    MAX_MESSAGE_BYTES,
    NO_HANDLERS,
    Failure,
    Handlers,
    complete,
    convert,
    decode,
)
from .negotiation import Handshake, Negotiation, ProbeWasFatal, stateless_meta
from .pending_request import Caller, PendingRequest
from .remote import Remote
from .subscriptions import Subscriptions
from .tapped import TappedInbox, TappedTransport
from .transport import Transport, fallback_for, transport_for

MAX_PAGES = 10_000
MAX_OPEN = 10_000

_CALLS = frozenset(["tools/call", "resources/read", "prompts/get"])
_TOKEN = "progressToken"
_CAPABILITIES = PREFIX + "clientCapabilities"
_LOG_LEVEL = PREFIX + "logLevel"


@asynccontextmanager
async def connect(
    remote: Remote,
    *,
    capabilities: Json | None = None,
    handlers: Handlers = NO_HANDLERS,
    timeout: float = math.inf,
    transport: Transport | None = None,
    name: str | None = None,
    tap: Tap | None = None,
) -> AsyncIterator["Connection"]:
    """Start or reach `remote`, which logs and spans call `name`.

    See `connect_through`.
    """
    async with connect_through(
        transport or transport_for(remote, name),
        revision=remote.revision,
        capabilities=capabilities,
        handlers=handlers,
        timeout=timeout,
        concurrency=remote.concurrency,
        tap=tap,
    ) as connection:
        connection.name = name or connection.name
        yield connection


@asynccontextmanager
async def connect_through(
    transport: Transport,
    *,
    revision: str | None = None,
    known: Callable[[], Handshake | None] | None = None,
    capabilities: Json | None = None,
    handlers: Handlers = NO_HANDLERS,
    timeout: float = math.inf,
    concurrency: int | None = None,
    tap: Tap | None = None,
) -> AsyncIterator["Connection"]:
    """A connection whose revision is settled. Raises `ConnectionFailed` or `RPCError`.

    `handlers` hear what belongs to no single request. `timeout` is for each step
    of the handshake, which is left out if a stateless server is `known` already.
    Leaving fails the open requests and stops a child, even when cancelled.
    """

    @asynccontextmanager
    async def attempt(
        transport: Transport, revision: str | None
    ) -> AsyncIterator[Connection]:
        async with background() as group:
            if tap is None:
                inbox = Inbox(handlers, group, transport.send)
            else:
                transport = TappedTransport(transport, tap)
                inbox = TappedInbox(handlers, group, transport)
            connection = Connection(
                transport, inbox, capabilities or {}, handlers, concurrency
            )
            async with transport.connected(inbox):
                try:
                    handshake = known and known()
                    if handshake is None:
                        await connection.open(revision, timeout)
                    else:
                        connection.adopt(handshake)
                    yield connection
                finally:
                    connection.close()

    async with AsyncExitStack() as stack:
        enter, legacy = stack.enter_async_context, revision or NEWEST_LEGACY.version
        try:
            connection = await enter(attempt(transport, revision))
        except ProbeWasFatal:
            connection = await enter(attempt(transport, legacy))
        except ConnectionFailed as error:
            older = fallback_for(transport, error)
            if older is None:
                raise
            connection = await enter(attempt(older, legacy))
        yield connection


class Connection:
    """Requests to one server, any number at once. It answers no question by itself.

    `handshake` holds what the server said of itself. Tasks that are started in
    `group` end with the connection.
    """

    def __init__(
        self,
        transport: Transport,
        inbox: Inbox,
        capabilities: Json,
        handlers: Handlers,
        concurrency: int | None,
    ) -> None:
        self.transport = transport
        self.name = transport.label
        self.group = inbox.group
        self.handshake = Handshake(NEWEST)
        self.has_tasks = False
        self._inbox = inbox
        self._offered = capabilities
        self._handlers = handlers
        self._ids = count(1)
        self._header_params: HeaderParams = {}
        self._subscriptions = Subscriptions(self.request, inbox, transport)
        self._session_number = 0  # Counts the handshakes.
        self._has_log_level = True  # Without a session, each request says so itself.
        self._renewing = anyio.Lock()
        self._turns = None
        if concurrency is not None:
            self._turns = anyio.Semaphore(concurrency, fast_acquire=True)
        self._encode_plain_meta(capabilities)
        self._timer = DeadlineTimer(current_loop(), self._time_out_requests)
        self.now = self._timer.loop.now  # `anyio.current_time`, but much quicker

    @property
    def exit_status(self) -> int | None:
        """That of its child process, if that has ended the connection."""
        return self._inbox.exit_status

    @property
    def heard(self) -> int:
        """How many notifications and requests the server has sent."""
        return self._inbox.heard

    @property
    def revision(self) -> Revision:
        return self._inbox.revision

    @property
    def failure(self) -> ConnectionFailed | None:
        """Why no more requests can be made. Over HTTP, each request fails alone."""
        return self._inbox.failure

    async def wait_ended(self) -> ConnectionFailed:
        """Wait until the child has died, or the connection was closed."""
        await self._inbox.ended.wait()
        assert self._inbox.failure is not None
        return self._inbox.failure

    async def wait_question_withheld(self) -> None:
        """Wait until a question is refused because of another's cancelled call."""
        await self._inbox.question_withheld.wait()

    async def request(
        self,
        method: str,
        params: Json | None = None,
        handlers: Handlers = NO_HANDLERS,
        *,
        capabilities: Json | None = None,
        timeout: float = math.inf,
        user: str | None = None,
        client: str | None = None,
    ) -> bytes:
        """The JSON of the result, which may be `input_required` or a task.

        Values in `params` may be `msgspec.Raw`. Its `_meta` is kept, except for the
        progress token. `capabilities` replace the connection's, where each request
        declares its own. An exception in a handler cancels the request and is raised.
        A gateway names the `user` and `client` of each call, as in `Caller`. The
        handlers then hear nothing that may be about another's.

        Raises `RPCError` as the server gave it, `ConnectionFailed` or `TimedOut`. If
        cancelled, it tells the server. It resends only what the server has not run.
        """
        params = params or {}
        session_number, known = self._session_number, self._header_params
        if handlers.on_log is not None and not self._has_log_level:
            await self._set_log_level(handlers.log_level, timeout)
        send: Callable[..., Awaitable[bytes]] = self._send_once
        if around := around_requests.get():
            send = partial(around, self.name, send)
        caller = None if user is None else Caller(user, client)
        try:
            return await send(method, params, handlers, capabilities, timeout, caller)
        except SessionExpired as error:
            if error.may_have_run:  # Not ours: a callback's own request raised it.
                raise
            await self._within(timeout, method, self._renew_session(session_number))
        except SignInFailed as error:  # Its one line says all that there is.
            raise error.with_traceback(None) from None
        except RPCError as error:
            # A server may want `Mcp-Param-*` headers that only its listing names.
            if error.code != HEADER_MISMATCH or method != "tools/call":
                raise
            if not self.transport.has_headers:
                raise
            await self._within(timeout, method, self.list_all("tools/list", "tools"))
            # With the headers right, the error was the tool's own, and it has run.
            if header_values(params, known) == header_values(
                params, self._header_params
            ):
                raise
        return await send(method, params, handlers, capabilities, timeout, caller)

    async def notify(self, method: str, params: Json | None = None) -> None:
        """Send a notification. Raises `ConnectionFailed`."""
        await self.transport.send(notification(method, params))

    async def pages(
        self,
        method: str,
        *,
        timeout: float = math.inf,
        max_bytes: int = MAX_MESSAGE_BYTES,
    ) -> list[Json]:
        """Every page of a listing, by following its cursors.

        `timeout` is for each page, and `max_bytes` for them all.
        """
        pages: list[Json] = []
        params: Json = {}
        seen = set()
        size = 0
        while len(pages) < MAX_PAGES:
            body = await self.request(method, params, timeout=timeout)
            size += len(body)
            if size > max_bytes:
                raise not_mcp(f"{method} is larger than {max_bytes // MIB} MiB")
            pages.append(complete(decode(body, dict)))
            cursor = pages[-1].get("nextCursor")
            # Only 2026-07-28 makes "" a cursor. Older servers end their lists with it.
            if cursor is None or (cursor == "" and not self.revision.stateless):
                return pages
            if convert(cursor, str) in seen:
                raise not_mcp(f"the pages of {method} go round in a circle")
            seen.add(cursor)
            params = {"cursor": cursor}
        raise not_mcp(f"{method} had not ended after {MAX_PAGES:,} pages")

    async def list_all(
        self, method: str, member: str, *, timeout: float = math.inf
    ) -> list[Json]:
        """The usable entries of every page."""
        entries: list[Json] = []
        for page in await self.pages(method, timeout=timeout):
            entries += convert(page.get(member), list[Json])
        return self.usable(method, entries)

    def usable(self, method: str, entries: list[Json]) -> list[Json]:
        """A whole listing, less the tools that a client on HTTP must drop."""
        if method != "tools/list":
            return entries
        if not (self.transport.has_headers and self.revision.stateless):
            return entries
        valid, self._header_params = header_params_of(entries)
        return valid

    async def listen(
        self,
        interests: Json,
        on_notice: Callable[[str, Json], Awaitable[None]],
        *,
        task_status: TaskStatus[Json] = anyio.TASK_STATUS_IGNORED,
    ) -> None:
        """Hear of changes until cancelled, or until the server ends the subscription.

        `interests` are the `notifications` of `subscriptions/listen`, in either era.
        Starts with those that were granted. Raises `ConnectionFailed` once changes
        may have been missed.
        """
        offered = self.handshake.capabilities
        await self._subscriptions.run(interests, on_notice, offered, task_status)

    async def open(self, revision: str | None, timeout: float = math.inf) -> None:
        """Settle the revision. With none given, it is the newest in common."""
        negotiation = Negotiation(
            partial(self._send_once, timeout=timeout), self._offered
        )
        if revision is not None:
            self.adopt(await negotiation.insist_on(revision))
        elif self.transport.may_stay_silent:
            self.adopt(await negotiation.over_stdio())
        else:
            self.adopt(await negotiation.over_http())
        if not self.revision.stateless:
            await self._finish_initialization(timeout)
        self._session_number += 1

    def close(self) -> None:
        """Fail the open requests, and any later one."""
        self._inbox.end(f"The connection to {self.transport.label} was closed.")
        self._timer.clear()

    def adopt(self, handshake: Handshake) -> None:
        self.handshake = handshake
        self.has_tasks = handshake.has_tasks
        self._inbox.revision = handshake.revision

    async def _finish_initialization(self, timeout: float) -> None:
        """Finish a session's handshake, and ask for what the handlers want to hear."""
        await self.notify("notifications/initialized")
        handlers = self._handlers
        self._has_log_level = False
        if handlers.on_log is not None:
            await self._set_log_level(handlers.log_level, timeout)
        if handlers != NO_HANDLERS:
            with suppress(ConnectionFailed):  # Calls work without it.
                await self.transport.open_stream()

    async def _set_log_level(self, level: str, timeout: float) -> None:
        """A session has one level for all its requests: the first that is wanted."""
        if "logging" in self.handshake.capabilities:
            with suppress(RPCError, SessionExpired):
                await self._send_once(
                    "logging/setLevel", {"level": level}, timeout=timeout
                )
        self._has_log_level = True

    async def _renew_session(self, expired_number: int) -> None:
        async with self._renewing:
            # Of the requests that were refused together, only the first begins one.
            if self._session_number != expired_number:
                return
            self._inbox.stream_lost(ConnectionFailed("The server ended the session."))
            try:
                await self.open(self.revision.version)
            except ConnectionFailed as error:
                error.may_have_run = False  # The caller's request has not.
                raise

    async def _within(
        self, timeout: float, method: str, preparation: Awaitable[object]
    ) -> None:
        """Await what must come before `method` is sent again."""
        with anyio.move_on_after(timeout):
            await preparation
            return
        raise self._timed_out(method, timeout)

    def _time_out_requests(self, now: float) -> float:
        """Fails the requests that are due. Returns the next deadline."""
        earliest = math.inf
        for pending in self._inbox.open.values():
            if pending.deadline <= now:
                pending.fail(self._timed_out(pending.method, pending.timeout))
            else:
                earliest = min(earliest, pending.deadline)
        return earliest

    def _timed_out(self, method: str, seconds: float) -> TimedOut:
        label = self.transport.label
        return TimedOut(f"{label} had not answered {method} after {seconds:.3g} s.")

    async def _send_once(
        self,
        method: str,
        params: Json,
        handlers: Handlers = NO_HANDLERS,
        capabilities: Json | None = None,
        timeout: float = math.inf,
        caller: Caller | None = None,
    ) -> bytes:
        inbox = self._inbox
        if inbox.failure is not None:
            raise ConnectionFailed(str(inbox.failure))
        if len(inbox.open) >= MAX_OPEN:
            raise ConnectionFailed(f"{MAX_OPEN:,} requests are open already.")
        id = next(self._ids)
        if method != "initialize":
            params = self._with_meta(id, params, handlers, capabilities)
        pending = PendingRequest(
            id, method, params, request(id, method, params), handlers
        )
        if caller is not None:
            inbox.note_caller(pending, caller)
        if self._header_params and method == "tools/call":
            pending.header_params = header_values(params, self._header_params)
        if timeout != math.inf:
            pending.start_clock(self._timer, timeout)
        inbox.open[id] = pending
        try:
            if self._turns is None or method not in _CALLS:
                return _outcome(await self.transport.round_trip(pending))
            return _outcome(await self._in_turn(pending, self._turns))
        finally:
            inbox.finish(pending)

    async def _in_turn(self, pending: PendingRequest, turns: anyio.Semaphore) -> Frame:
        async def take_turn() -> None:
            await turns.acquire()
            pending.queued = False

        pending.queued = True
        try:
            await pending.interruptibly(take_turn)
            return await self.transport.round_trip(pending)
        finally:
            # Not `async with`: a turn may be taken in the moment that the wait fails.
            if not pending.queued:
                turns.release()

    def _with_meta(
        self, id: int, params: Json, handlers: Handlers, capabilities: Json | None
    ) -> Json:
        stateless = self._inbox.revision.stateless
        given = params.get("_meta")
        wants_nothing = handlers.on_progress is None and handlers.on_log is None
        if wants_nothing and given is None:
            if not stateless:
                return params
            if capabilities is None:
                capabilities = self._offered
            # Callers declare the same again and again, so it is encoded once.
            if capabilities != self._plain_capabilities:
                self._encode_plain_meta(capabilities)
            return {**params, "_meta": self._plain_meta}
        meta: Json = {}
        if stateless:
            meta = stateless_meta(self._offered)
            if capabilities is not None:
                meta[_CAPABILITIES] = capabilities
            if handlers.on_log is not None:
                meta[_LOG_LEVEL] = handlers.log_level
        if isinstance(given, Raw):
            given = msgspec.json.decode(given)
        meta.update(given or ())
        # Someone else's token could be the id of another request on this connection.
        meta.pop(_TOKEN, None)
        if handlers.on_progress is not None:
            meta[_TOKEN] = id
        return {**params, "_meta": meta}

    def _encode_plain_meta(self, capabilities: Json) -> None:
        self._plain_capabilities = deepcopy(capabilities)
        self._plain_meta = Raw(msgspec.json.encode(stateless_meta(capabilities)))


def _outcome(reply: Frame) -> bytes:
    kind, _, reason, body = reply
    if kind == ERROR:
        error = decode(body, Failure)
        raise RPCError(error.code, error.message, error.data)
    if kind != RESULT:
        raise not_mcp(reason)
    if not body.startswith(b"{"):
        raise not_mcp("its result is not an object")
    result: bytes = body
    return result
