"""Carries a connection's messages over HTTP+SSE, the transport of 2024-11-05.

A GET opens one stream, whose first event names an endpoint. Every message to the server
is a POST to that endpoint, and everything from it comes on the stream. The stream is
the session, so when it ends the connection has ended, as when a child process exits.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from arbormcp._client.dispatch import Dispatcher
from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.inbox import CANCELLED, Frame, Inbox
from arbormcp._client.messages import MAX_MESSAGE_BYTES
from arbormcp._client.pending_request import PendingRequest
from arbormcp._client.remote import Remote
from arbormcp._http.reply import Stream
from arbormcp._log.logger import get_logger
from arbormcp._loops.tasks import background
from arbormcp._native import parse
from arbormcp._wire.messages import notification

from .endpoint import SEND_SECONDS, Endpoint, is_event_stream
from .events import Events, Heartbeat
from .refusals import acknowledged

ENDPOINT_SECONDS = 10.0

_POST = {"content-type": "application/json"}

log = get_logger("client")


class SSETransport:
    """`refusal` is how Streamable HTTP failed. It is raised if this is no better."""

    has_headers = False
    may_stay_silent = False
    has_session = True

    _inbox: Inbox
    _dispatcher: Dispatcher

    def __init__(self, remote: Remote, refusal: ConnectionFailed) -> None:
        self.label = remote._label
        self._refusal = refusal
        self._stream_endpoint = Endpoint(remote)
        self._post_endpoint: Endpoint | None = None
        self._settled = anyio.Event()  # The endpoint is known, or never will be.

    @asynccontextmanager
    async def connected(self, inbox: Inbox) -> AsyncIterator[None]:
        self._inbox = inbox
        self._dispatcher = Dispatcher(inbox, self.label, self._complain)
        async with self._stream_endpoint.origin, background() as self._group:
            self._group.start_soon(self._keep_stream)
            await self._settled.wait()
            if self._post_endpoint is None:
                raise self._refusal
            yield

    async def round_trip(self, pending: PendingRequest) -> Frame:
        mailbox = self._dispatcher.expect(pending)
        # In another task, since some servers answer the POST only after the call.
        posting = anyio.CancelScope()
        self._group.start_soon(self._post_request, pending, posting)
        try:
            return await mailbox.reply_to(pending)
        finally:
            if pending.answered:
                posting.deadline = anyio.current_time() + SEND_SECONDS
            else:
                posting.cancel()
                self._withdraw(pending)

    async def send(self, message: bytes) -> None:
        assert self._post_endpoint is not None
        await self._post_endpoint.notify(_POST, message, acknowledged)

    async def open_stream(self) -> bool:
        return True  # It is open for as long as the connection lasts.

    def kill(self) -> None:
        """There is no process to end."""

    async def _post_request(
        self, pending: PendingRequest, scope: anyio.CancelScope
    ) -> None:
        assert self._post_endpoint is not None
        # Its caller may have been told, before this task began, that it did not run.
        if pending.failure is not None or scope.cancel_called:
            return
        pending.sent = True
        with scope:
            try:
                await self._post_endpoint.send(
                    "POST", _POST, pending.message, acknowledged, pending
                )
            except Exception as error:  # A user's auth= can raise anything.
                pending.fail(error)

    def _withdraw(self, pending: PendingRequest) -> None:
        async def cancel() -> None:
            with suppress(Exception):
                await self.send(notification(CANCELLED, {"requestId": pending.id}))

        self._dispatcher.forget(pending)
        is_open = self._inbox.failure is None
        if is_open and pending.sent and pending.method != "initialize":
            self._group.start_soon(cancel)

    async def _keep_stream(self) -> None:
        reason = f"{self.label} ended its stream."
        headers = {"accept": "text/event-stream"}
        try:
            await self._stream_endpoint.send("GET", headers, b"", self._read)
        except Exception as error:
            reason = str(error)
            if isinstance(error, ConnectionFailed) and error.status in (None, 401, 403):
                self._refusal = error  # It says more than that POST is not allowed.
        self._inbox.end(reason)
        self._settled.set()

    async def _read(self, stream: Stream) -> None:
        if stream.status >= 300:
            await acknowledged(stream)
        if not is_event_stream(stream):
            return
        events, heartbeat = Events(), Heartbeat(anyio.current_time())
        with anyio.move_on_after(ENDPOINT_SECONDS) as silence:
            async for chunk in stream.chunks:
                for message in events.feed(chunk):
                    self._dispatcher.dispatch(parse(message, MAX_MESSAGE_BYTES))
                if self._post_endpoint is None and events.endpoint is not None:
                    self._post_endpoint = self._stream_endpoint.at(events.endpoint)
                    self._settled.set()
                if self._post_endpoint is not None:
                    now = anyio.current_time()
                    silence.deadline = heartbeat.deadline(events.comments, now)
                await anyio.lowlevel.checkpoint()  # A flood must let other tasks run.

    def _complain(self, problem: str) -> None:
        log.debug("%s sent a bad message: %s", self.label, problem)
