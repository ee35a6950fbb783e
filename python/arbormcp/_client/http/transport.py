"""Carries a connection's messages over Streamable HTTP, in both eras."""

import math
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial

import anyio

from arbormcp._client.errors import ConnectionFailed, SessionExpired, not_mcp
from arbormcp._client.inbox import CANCELLED, Frame, Inbox
from arbormcp._client.messages import MAX_MESSAGE_BYTES, TOO_LARGE
from arbormcp._client.pending_request import PendingRequest
from arbormcp._client.remote import Remote
from arbormcp._http.headers import secrets_in
from arbormcp._http.media_types import essence
from arbormcp._http.reply import Stream
from arbormcp._log.redaction import touch_secrets
from arbormcp._loops.current import current_loop
from arbormcp._native import BATCH, ERROR, FAULT, RESULT, parse
from arbormcp._support.signing import random_id
from arbormcp._wire.headers import wrap
from arbormcp._wire.messages import notification, request

from .endpoint import MAX_REQUESTS, Endpoint, is_event_stream, media_type
from .events import Events, Heartbeat
from .refusals import acknowledged, error_reply, finish, read_error

END_SESSION_SECONDS = 2.0
# Some servers send the headers of a stream only with its first event.
STREAM_OPEN_SECONDS = 1.0
MAX_FRUITLESS_RESUMPTIONS = 3

_POST = {
    "accept": "application/json, text/event-stream",
    "content-type": "application/json",
}
# The member of the params that goes in `Mcp-Name`.
_SUBJECTS = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}


class HTTPTransport:
    """Each request is read in its caller's task, so a slow caller slows only itself."""

    has_headers = True
    may_stay_silent = False

    _inbox: Inbox

    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self.label = remote._label
        self._endpoint = Endpoint(remote)
        self._slots = anyio.Semaphore(MAX_REQUESTS, fast_acquire=True)
        self._session_id: str | None = None
        self._stream: _StandingStream | None = None
        self._stream_broke = False  # It is opened again after the next reply.
        self._cancellations = 0
        touch_secrets(secrets_in(remote.headers.items()))

    @property
    def has_session(self) -> bool:
        return self._session_id is not None

    @asynccontextmanager
    async def connected(self, inbox: Inbox) -> AsyncIterator[None]:
        self._inbox = inbox
        self._loop = current_loop()
        async with self._endpoint.origin:
            try:
                yield
            finally:
                self._drop_stream()
                with anyio.move_on_after(END_SESSION_SECONDS, shield=True):
                    await self._end_session()

    def round_trip(self, pending: PendingRequest) -> Awaitable[Frame]:
        # A cancel scope would be a tenth of a forwarded call. But an `httpx.Auth` may
        # have a shield, as around saving new tokens.
        scope = self._loop.new_interrupter() if self.remote.auth is None else None
        return pending.interruptibly(partial(self._post, pending), scope)

    async def _post(self, pending: PendingRequest) -> Frame:
        headers = self._headers_for(pending)
        read = partial(self._read, pending, headers)
        try:
            await self._slots.acquire()
            try:
                # It may have failed as "did not run" just as the slot came free.
                if pending.failure is not None:
                    raise pending.failure
                pending.sent = True
                reply = await self._endpoint.send(
                    "POST", headers, pending.message, read, pending
                )
                if isinstance(reply, Events):
                    reply = await self._resume(pending, reply)
            finally:
                self._slots.release()
        except ConnectionFailed:
            pending.is_cut_off = True
            raise
        except BaseException:
            # Without a session, the closed connection is the cancellation.
            in_session = "mcp-session-id" in headers
            if in_session and pending.sent and not pending.answered:
                self._cancellations += 1
                self._inbox.group.start_soon(self._cancel, pending.id)
            raise
        if self._stream_broke:  # The server is there again.
            self._start_stream()
        return reply

    async def send(self, message: bytes) -> None:
        headers = _POST | self._session_headers()
        if self._inbox.revision.stateless:
            headers["mcp-method"] = wrap(parse(message, MAX_MESSAGE_BYTES)[2])
        await self._endpoint.notify(headers, message, acknowledged)

    async def open_stream(self) -> bool:
        stream = self._start_stream()
        with anyio.move_on_after(STREAM_OPEN_SECONDS + stream.pause):
            await stream.settled.wait()
        if stream.failure is not None:
            raise ConnectionFailed(str(stream.failure), status=stream.failure.status)
        return stream.is_offered

    def kill(self) -> None:
        """There is no process to end."""

    def _start_stream(self) -> "_StandingStream":
        self._stream_broke = False
        if self._stream is None:
            self._stream = _StandingStream()
            self._inbox.group.start_soon(self._keep_stream, self._stream)
        return self._stream

    def _session_headers(self) -> dict[str, str]:
        headers = {"mcp-protocol-version": self._inbox.revision.version}
        if self._session_id is not None:
            headers["mcp-session-id"] = self._session_id
            touch_secrets([self._session_id])
        return headers

    def _headers_for(self, pending: PendingRequest) -> dict[str, str]:
        if pending.method == "initialize":
            return _POST
        revision = self._inbox.revision
        if not revision.stateless:
            return _POST | self._session_headers()
        subject = pending.params.get(_SUBJECTS.get(pending.method, ""))
        if not isinstance(subject, str):
            subject = None
        headers = _stateless_headers(revision.version, pending.method, subject)
        for name, text in pending.header_params:
            header = f"mcp-param-{name.lower()}"
            headers = headers | {header: wrap(text)}
            touch_secrets(secrets_in([(header, headers[header])]))
        return headers

    async def _read(
        self, pending: PendingRequest, headers: dict[str, str], stream: Stream
    ) -> Frame | Events:
        """The reply; or, if its stream ended first, where that left off."""
        if stream.status >= 300:
            return await self._read_refusal(pending, headers, stream)
        if pending.method == "initialize":
            self._drop_stream()
            self._session_id = _session_id_of(stream)
        kind = media_type(stream)
        if kind == "text/event-stream":
            events = Events()
            return await self._read_events(pending, events, stream) or events
        if kind != "application/json":
            kind = essence(stream.headers.get("content-type", "no content"))
            raise ConnectionFailed(
                f"The server answered with {kind}, not MCP. "
                "MCP is usually at the path /mcp.",
                may_have_run=True,
                status=stream.status,
            )
        body = await stream.read(MAX_MESSAGE_BYTES)
        if body is None:
            raise not_mcp(TOO_LARGE)
        frame = parse(body, MAX_MESSAGE_BYTES)
        reply = await self._take(frame, pending)
        if reply is None and frame[0] == FAULT:
            raise not_mcp(frame[2])
        if reply is None:
            raise not_mcp("it is no reply to the request")
        return reply

    async def _read_refusal(
        self, pending: PendingRequest, headers: dict[str, str], stream: Stream
    ) -> Frame:
        """Raises `SessionExpired` only when sure, since the request is then resent.

        The specification's sign is a 404. Many servers answer 400 instead, and some
        give a tool's own error either status. So in doubt, a ping settles it.
        """
        status = stream.status
        frame = await read_error(stream)
        if status in (400, 404) and "mcp-session-id" in headers:
            is_certain = status == 404 and frame[1] != pending.id
            if is_certain or await self._refuses_a_ping(headers):
                raise SessionExpired(
                    f"The server answered {status}. It has ended the session.",
                    status=status,
                )
        return error_reply(stream, frame, at_initialize=pending.method == "initialize")

    async def _refuses_a_ping(self, headers: dict[str, str]) -> bool:
        async def read(stream: Stream) -> bool:
            await finish(stream)
            return stream.status in (400, 404)

        # With an id of its own, since each may be used once in a session.
        ping = request(f"ping-{random_id(4)}", "ping", {})
        with suppress(ConnectionFailed):
            return await self._endpoint.send("POST", headers, ping, read)
        return False

    async def _read_events(
        self, pending: PendingRequest | None, events: Events, stream: Stream
    ) -> Frame | None:
        events.restart()
        # Not for a call, which has a time-out, and whose server may be merely busy.
        is_subscription = pending is None or pending.method == "subscriptions/listen"
        heartbeat = Heartbeat(anyio.current_time()) if is_subscription else None
        with anyio.CancelScope() as silence:
            async for chunk in stream.chunks:
                silence.deadline = math.inf  # A slow handler is no silent server.
                for message in events.feed(chunk):
                    reply = await self._take(parse(message, MAX_MESSAGE_BYTES), pending)
                    if reply is not None:
                        await finish(stream)
                        return reply
                if heartbeat is not None:
                    now = anyio.current_time()
                    silence.deadline = heartbeat.deadline(events.comments, now)
                await anyio.lowlevel.checkpoint()  # A flood must let other tasks run.
            return None
        raise ConnectionFailed(f"{self.label} has gone silent.", may_have_run=True)

    async def _take(self, frame: Frame, pending: PendingRequest | None) -> Frame | None:
        """The frame, if it is the reply to `pending`. Others go to the inbox."""
        kind, id, _, body = frame
        if kind == BATCH:
            replies = [await self._take(member, pending) for member in body]
            return next(filter(None, replies), None)
        if kind not in (RESULT, ERROR, FAULT):
            hearing = self._inbox.receive(frame, pending)
            await (hearing if pending is None else pending.run_callback(hearing))
            return None
        if pending is None:
            return None
        # A request that the server cannot read is refused without its id.
        if id == pending.id or (id is None and kind == ERROR):
            pending.answered = True
            return frame
        return None

    async def _resume(self, pending: PendingRequest, events: Events) -> Frame:
        """A server with sessions may close a stream early, for the client to poll."""

        async def read(stream: Stream) -> Frame | None:
            if stream.status != 200:
                return None
            return await self._read_events(pending, events, stream)

        can_resume = events.last_id and not self._inbox.revision.stateless
        fruitless = 0
        while can_resume and fruitless < MAX_FRUITLESS_RESUMPTIONS:
            await anyio.sleep(events.retry)
            resumed_at = events.last_id
            with suppress(ConnectionFailed):
                headers = self._stream_headers(events)
                reply = await self._endpoint.send("GET", headers, b"", read, pending)
                if reply is not None:
                    return reply
            fruitless += 1
            if events.last_id != resumed_at:
                fruitless = 0
        raise pending.lost(f"{self.label} ended the stream before it answered.")

    def _stream_headers(self, events: Events) -> dict[str, str]:
        headers = {"accept": "text/event-stream", **self._session_headers()}
        if events.last_id:
            headers["last-event-id"] = events.last_id.strip()
        return headers

    async def _keep_stream(self, standing: "_StandingStream") -> None:
        events = Events()

        async def read(stream: Stream) -> bool:
            """Whether the server offers the stream."""
            if stream.status == 405:
                standing.is_offered = False
                return False
            if stream.status != 200 or not is_event_stream(stream):
                raise ConnectionFailed(
                    f"{self.label} answered {stream.status} to a request for changes.",
                    status=stream.status,
                )
            standing.settled.set()
            await self._read_events(None, events, stream)
            if not events.last_id:
                # The server cannot replay what it says before the next request. A
                # listener that comes meanwhile must wait for that, too.
                standing.settled = anyio.Event()
                reason = f"{self.label} ended its stream of changes."
                self._inbox.stream_lost(ConnectionFailed(reason))
            return True

        with standing.scope:
            try:
                send = partial(self._endpoint.send, "GET")
                while await send(self._stream_headers(events), b"", read):
                    standing.pause = max(events.retry, 0.1)
                    await anyio.sleep(standing.pause)
            except Exception as error:  # A user's auth= can raise anything.
                status = getattr(error, "status", None)
                standing.failure = ConnectionFailed(str(error), status=status)
                self._stream = None
                self._stream_broke = status is None or status >= 500
                self._inbox.stream_lost(standing.failure)
        standing.settled.set()

    def _drop_stream(self) -> None:
        if self._stream is not None:
            self._stream.scope.cancel()
            self._stream = None

    async def _cancel(self, id: int) -> None:
        try:
            with suppress(Exception):
                await self.send(notification(CANCELLED, {"requestId": id}))
        finally:
            self._cancellations -= 1

    async def _end_session(self) -> None:
        """First waits for the cancellations of the calls that were just failed."""
        while self._inbox.open or self._cancellations:
            await anyio.sleep(0.001)
        if self._session_id is not None:
            with suppress(Exception):
                headers = self._session_headers()
                await self._endpoint.send("DELETE", headers, b"", acknowledged)


class _StandingStream:
    """The GET request on which a session's server speaks between requests."""

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.settled = anyio.Event()  # It is open, is not offered, or has failed.
        self.is_offered = True
        self.pause = 0.0  # The seconds between its end and the next request for it.
        self.failure: ConnectionFailed | None = None


@lru_cache(maxsize=256)
def _stateless_headers(version: str, method: str, name: str | None) -> dict[str, str]:
    """Requests share the result, so none may change it."""
    headers = _POST | {"mcp-protocol-version": version, "mcp-method": wrap(method)}
    if name is not None:
        headers["mcp-name"] = wrap(name)
    return headers


def _session_id_of(stream: Stream) -> str | None:
    id = stream.headers.get("mcp-session-id")
    if id is not None and not (id.isascii() and id.isprintable()):
        raise not_mcp("its session id is not printable ASCII")
    return id or None
