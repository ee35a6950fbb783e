"""One HTTP request and its response."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import lru_cache
from typing import Any

import anyio

from arbormcp._core.call.peer import Peer
from arbormcp._core.methods.extension import HTTPRoute, Receive, Scope, Send
from arbormcp._native import event
from arbormcp._support.tuning import LARGE_MESSAGE_BYTES, keep_large_blocks
from arbormcp._wire.errors import INVALID_REQUEST, RPCError
from arbormcp._wire.headers import Headers
from arbormcp._wire.messages import failure

__all__ = [
    "BufferedExchange",
    "Disconnected",
    "Fields",
    "HTTPExchange",
    "Receive",
    "Rejection",
    "Scope",
    "Send",
]

Fields = list[tuple[bytes, bytes]]

KEEP_ALIVE_SECONDS = 15.0
# How long the rest of a refused body is read, so that the client sees the refusal.
LINGER_SECONDS = 2.0

JSON_TYPE = (b"content-type", b"application/json")
_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Rejection(Exception):
    """The request is turned away before it reaches the engine."""

    def __init__(self, status: int, message: str, *fields: tuple[bytes, bytes]) -> None:
        super().__init__(message)
        self.status = status
        self.fields = fields


class Disconnected(Exception):
    """The client left before its request was whole."""


class HeaderView(Mapping[str, str]):
    """Headers in any letter case. Its repr shows no value."""

    def __init__(self, headers: Headers) -> None:
        self._headers = {
            name.decode("latin-1"): value.decode("latin-1")
            for name, value in headers.items()
        }

    def __getitem__(self, name: str) -> str:
        return self._headers[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def __len__(self) -> int:
        return len(self._headers)

    def __repr__(self) -> str:
        return f"<headers {', '.join(self._headers)}>"


@lru_cache(maxsize=64)
def _accepted_types(accept: bytes) -> tuple[bool, bool]:
    """Whether the client takes JSON, and an event stream. By default it gets JSON."""
    types = set()
    for item in accept.lower().replace(b" ", b"").split(b","):
        media, *options = item.split(b";")
        is_refused = any(option.rstrip(b".0") == b"q=" for option in options)
        if not is_refused:
            types.add(media)
    stream = not types.isdisjoint((b"text/event-stream", b"text/*", b"*/*"))
    json = not types.isdisjoint((b"application/json", b"application/*", b"*/*"))
    return json or not stream, stream


class HTTPExchange(Peer):
    """A request, and the JSON body or event stream that answers it."""

    remote = True
    is_buffered = False
    raw_headers: Headers
    _body_ended = False
    _streaming = False
    _finished = False
    _sending: anyio.Lock | None = None
    _watching: anyio.CancelScope | None = None

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self._receive = receive
        self._send = send
        self.fields: Fields = []  # for the response, whatever it turns out to be
        headers = self.raw_headers = dict(scope["headers"])
        if len(headers) != len(scope["headers"]):
            # Joined, so that a repeat matches nothing: a gateway may read either.
            repeats: dict[bytes, list[bytes]] = {}
            for name, value in scope["headers"]:
                repeats.setdefault(name, []).append(value)
            for name, values in repeats.items():
                # HTTP/2 sends each cookie in a field of its own.
                separator = b"; " if name == b"cookie" else b", "
                headers[name] = separator.join(values)
        self._takes_json, self.streams = _accepted_types(headers.get(b"accept", b"*/*"))

    @property
    def headers(self) -> Mapping[str, str]:
        return HeaderView(self.raw_headers)

    def whole_body(self) -> bytes | None:
        """In place of `next_chunk`, if the HTTP server can tell that all has come."""
        return None

    async def next_chunk(self) -> tuple[bytes, bool]:
        message = await self._receive()
        self._body_ended = not message.get("more_body")
        if message["type"] != "http.request":
            raise Disconnected
        return message.get("body", b""), self._body_ended

    async def send(self, message: bytes) -> None:
        if self.tap is not None:
            self.tap("out", message)
        await self._stream(event(message))

    async def open_stream(self) -> None:
        await self._stream(b": open\n\n")

    async def finish(self, status: int, reply: bytes | None) -> None:
        """The status line is held back until now, unless something was streamed."""
        if self._watching is not None:
            self._watching.cancel()
        if reply and len(reply) > LARGE_MESSAGE_BYTES:
            keep_large_blocks(len(reply))
        fits_json = reply and self._takes_json
        if self._streaming or (status == 200 and not fits_json):
            await self._stream(event(reply) if reply else b"", last=True)
        else:
            await self.answer(status, reply or b"")

    def lend_task(self) -> bool:
        """Give the request's task to its call, if the HTTP server can do without it.

        Whoever is told so must see to it that `finish_apart` is called.
        """
        return False

    def finish_apart(self, status: int, reply: bytes | None) -> None:
        """`finish` without the request's task, which may be stuck, or have ended."""
        raise NotImplementedError

    async def delegate_to(self, route: HTTPRoute, body: bytes) -> None:
        """Let another application answer. It sees the body that has been read."""
        unread = [{"type": "http.request", "body": body, "more_body": False}]

        async def receive() -> MutableMapping[str, Any]:
            if unread:
                return unread.pop()
            return await self._receive()

        async def send(message: MutableMapping[str, Any]) -> None:
            if message["type"] == "http.response.start":
                headers = [*message.get("headers", ()), *self.fields]
                message = {**message, "headers": headers}
            await self._send(message)

        self.streams = False  # The response is not ours to write notifications into.
        scope = {**self.scope, "headers": list(self.raw_headers.items())}
        await route.serve(self, scope, receive, send)

    async def answer(self, status: int, body: bytes) -> None:
        self._finished = True
        if body:
            self.fields.append(JSON_TYPE)
        if status != 204:
            self.fields.append((b"content-length", b"%d" % len(body)))
        await self._send(
            {"type": "http.response.start", "status": status, "headers": self.fields}
        )
        await self._send(
            {
                "type": "http.response.body",
                "body": body,
                "more_body": not self._body_ended,
            }
        )
        if not self._body_ended:
            await self._finish_after_request_body()

    async def reject(self, rejection: Rejection) -> None:
        self.fields += rejection.fields
        code = INVALID_REQUEST
        if rejection.status in (401, 403, 429, 503):
            code = rejection.status
        # With `"id": null`, or the official Python client drops the message.
        await self.finish(
            rejection.status,
            failure(None, RPCError(code, str(rejection)), null_id=True),
        )

    async def watch(self, on_disconnect: Callable[[], object]) -> None:
        """Notice the client leaving, and keep proxies from closing a quiet stream."""
        with anyio.CancelScope() as self._watching:
            while not self._finished:
                with anyio.move_on_after(KEEP_ALIVE_SECONDS):
                    while (await self._receive())["type"] != "http.disconnect":
                        pass
                    if not self._finished:
                        self.departed = True
                        on_disconnect()
                    return
                if self.streams:
                    await self._stream(b": keep-alive\n\n")

    async def _stream(self, data: bytes, *, last: bool = False) -> None:
        # Notifications, keep-alives and the reply come from different tasks. The lock
        # keeps the response's head first, and lets nothing follow the last piece.
        self._sending = self._sending or anyio.Lock(fast_acquire=True)
        async with self._sending:
            if self._finished or (self.departed and not last):
                return
            self._finished = last
            try:
                if not self._streaming:
                    self._streaming = True
                    with anyio.CancelScope(shield=True):
                        await self._send(
                            {
                                "type": "http.response.start",
                                "status": 200,
                                "headers": self.fields + _STREAM,
                            }
                        )
                await self._send(
                    {"type": "http.response.body", "body": data, "more_body": not last}
                )
            except OSError:  # how some hosts report that the client has left
                self.departed = True

    async def _finish_after_request_body(self) -> None:
        """End a response that came before the request's body was read.

        Closing with unread input resets the connection, and the client would lose the
        response. So the rest is read and dropped, for a while.
        """
        with anyio.move_on_after(LINGER_SECONDS):
            await self._discard_body()
        # hypercorn's last send blocks while its queue of unread chunks is full.
        async with anyio.create_task_group() as group:
            group.start_soon(self._discard_body)
            await self._send({"type": "http.response.body"})
            group.cancel_scope.cancel()

    async def _discard_body(self) -> None:
        while not self._body_ended:
            self._body_ended = not (await self._receive()).get("more_body")


class BufferedExchange(HTTPExchange):
    """Under a host that sends nothing until the response is whole."""

    is_buffered = True

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope, receive, send)
        self.streams = False
