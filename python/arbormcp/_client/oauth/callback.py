"""The loopback address to which the browser comes back."""

import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import parse_qsl

import anyio
from anyio.abc import SocketAttribute, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from arbormcp._client.errors import SignInFailed
from arbormcp._loops.tasks import background

MAX_REQUEST_BYTES = 64 * 1024
REQUEST_SECONDS = 10.0
MAX_VISITORS = 64

_GONE = (
    OSError,
    anyio.BrokenResourceError,
    anyio.DelimiterNotFound,
    anyio.IncompleteRead,
)


class Callback:
    """Waits for the one visit that carries our `state`, and turns away the others."""

    def __init__(self, port: int, state: str) -> None:
        self.uri = f"http://127.0.0.1:{port}/callback"
        self._state = state
        self._fields: dict[str, str] = {}
        self._visited = anyio.Event()
        self._visitors = 0

    async def wait(self) -> dict[str, str]:
        """The fields of the visit's query."""
        await self._visited.wait()
        return self._fields

    async def serve(self, stream: SocketStream) -> None:
        is_ours = False
        self._visitors += 1
        async with stream:
            with anyio.move_on_after(REQUEST_SECONDS), suppress(*_GONE):
                if self._visitors <= MAX_VISITORS:
                    head = await BufferedByteReceiveStream(stream).receive_until(
                        b"\r\n\r\n", MAX_REQUEST_BYTES
                    )
                    is_ours = self._take(head)
                    await stream.send(self._page(is_ours))
        self._visitors -= 1
        if is_ours:
            self._visited.set()

    def _take(self, head: bytes) -> bool:
        start = b"GET /callback?"
        if self._fields or not head.startswith(start):
            return False
        query = head.removeprefix(start).partition(b" ")[0]
        fields = dict(parse_qsl(query.decode(errors="replace"), keep_blank_values=True))
        if not hmac.compare_digest(
            fields.get("state", "").encode(), self._state.encode()
        ):
            return False
        self._fields = fields
        return True

    def _page(self, is_ours: bool) -> bytes:
        status, text = "404 Not Found", "This is not the sign-in that is expected."
        if is_ours:
            status = "200 OK"
            text = "You can close this page and return to the program."
            if "error" in self._fields:
                text = "You are not signed in. Return to the program to see why."
        lines = [
            f"HTTP/1.1 {status}",
            "Content-Type: text/plain; charset=utf-8",
            f"Content-Length: {len(text)}",
            "Cache-Control: no-store",
            "Connection: close",
            "",
            text,
        ]
        return "\r\n".join(lines).encode()


@asynccontextmanager
async def listening(port: int, state: str) -> AsyncIterator[Callback]:
    """Port 0 is any that is free."""
    try:
        listener = await anyio.create_tcp_listener(
            local_host="127.0.0.1", local_port=port
        )
    except OSError:
        message = f"Port {port} is not free for the browser to come back to."
        raise SignInFailed(message) from None
    callback = Callback(listener.extra(SocketAttribute.local_port), state)
    async with listener, background() as group:
        group.start_soon(listener.serve, callback.serve)
        yield callback
