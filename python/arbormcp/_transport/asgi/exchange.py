"""One HTTP request and its response."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, MutableMapping
from functools import lru_cache
from typing import Any

import anyio

from arbormcp._core.call.call import Peer
from arbormcp._native import event, lines
from arbormcp._wire.errors import INVALID_REQUEST, RPCError
from arbormcp._wire.headers import Headers
from arbormcp._wire.messages import failure

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
Fields = list[tuple[bytes, bytes]]

KEEP_ALIVE_SECONDS = 15.0
# How long the rest of a refused body is read and dropped, so that the client gets to see the refusal.
LINGER_SECONDS = 2.0

_JSON = (b"content-type", b"application/json")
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
    pass


class HeaderView(Mapping[str, str]):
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
    """Whether the client takes JSON, and an event stream. One that names neither gets JSON."""
    ranges = [
        item.split(b";") for item in accept.lower().replace(b" ", b"").split(b",")
    ]
    types = {
        media
        for media, *options in ranges
        if not any(o.rstrip(b".0") == b"q=" for o in options)
    }
    stream = not types.isdisjoint((b"text/event-stream", b"text/*", b"*/*"))
    return not (
        stream and types.isdisjoint((b"application/json", b"application/*", b"*/*"))
    ), stream


class Exchange(Peer):
    remote = True
    raw_headers: Headers
    _body_ended = False
    _streaming = False
    _finished = False
    _sending: anyio.Lock | None = None
    _watching: anyio.CancelScope | None = None

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self.fields: Fields = []  # for the response, whatever it turns out to be
        headers = self.raw_headers = dict(scope["headers"])
        if len(headers) != len(scope["headers"]):
            # Joined, so that a repeated header matches nothing: a gateway might have read the other one.
            repeats: dict[bytes, list[bytes]] = {}
            for name, value in scope["headers"]:
                repeats.setdefault(name, []).append(value)
            headers.update(
                (name, b", ".join(values)) for name, values in repeats.items()
            )
        self._takes_json, self.streams = _accepted_types(headers.get(b"accept", b"*/*"))

    @property
    def headers(self) -> Mapping[str, str]:
        return HeaderView(self.raw_headers)

    async def next_chunk(self) -> tuple[bytes, bool]:
        message = await self._receive()
        self._body_ended = not message.get("more_body")
        if message["type"] != "http.request":
            raise Disconnected
        return message.get("body", b""), self._body_ended

    async def send(self, message: bytes) -> None:
        await self._stream(event(message))

    async def open_stream(self) -> None:
        await self._stream(b": open\n\n")

    async def finish(self, status: int, reply: bytes | None) -> None:
        """The status line is held back until now, unless something was streamed."""
        if self._watching is not None:
            self._watching.cancel()
        if self._streaming or (status == 200 and not (reply and self._takes_json)):
            return await self._stream(event(reply) if reply else b"", last=True)
        await self.answer(status, lines([reply]) if reply else b"")

    async def answer(self, status: int, body: bytes) -> None:
        self._finished = True
        if body:
            self.fields.append(_JSON)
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
            await self._linger()

    async def reject(self, rejection: Rejection) -> None:
        self.fields += rejection.fields
        code = (
            rejection.status
            if rejection.status in (401, 403, 429, 503)
            else INVALID_REQUEST
        )
        # With `"id": null`, or the official Python client drops the message.
        await self.finish(
            rejection.status,
            failure(None, RPCError(code, str(rejection)), null_id=True),
        )

    async def watch(self, on_disconnect: Callable[[], object]) -> None:
        """Notice the client leaving, and keep proxies from closing a quiet connection."""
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

    async def _linger(self) -> None:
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
