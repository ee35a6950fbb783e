"""HTTP/1.1 on asyncio's own sockets, parsed by httptools, for the `fast` extra.

A general HTTP library spends more on a small exchange than all the rest of a call.
This has no proxy, redirect, cookie, retry or compression.
"""

import asyncio
import socket
import time

import httptools
import httpx
from aiohappyeyeballs import start_connection

from arbormcp._client.errors import ConnectionFailed
from arbormcp._log.redaction import redact
from arbormcp._upstream.engine import CONNECT_SECONDS, Request, tls_for
from arbormcp._upstream.reply import Stream

MAX_HEAD_BYTES = 100 * 1024
# With this much of a body unread, the server has to wait.
MAX_UNREAD_BYTES = 256 * 1024
# uvicorn and Node close an idle connection after five, which a request must not race.
IDLE_SECONDS = 4.0
NEXT_ADDRESS_SECONDS = 0.25


class Pool:
    """The connections to the origin of `url`."""

    def __init__(self, url: httpx.URL, max_connections: int) -> None:
        self.label = url.netloc.decode()
        self.slots = asyncio.Semaphore(max_connections)
        self._host = url.raw_host.decode()
        self._port = url.port or {"http": 80, "https": 443}[url.scheme]
        self._tls = None
        if url.scheme == "https":
            self._tls = tls_for(str(url), True)
        self._idle: list[tuple[_Connection, float]] = []
        self._is_closed = False

    def open(self, request: Request) -> "_Opening":
        """`async with` sends `request`, whose `url` is a path, and gives the response.

        Raises `ConnectionFailed`. Leaving before the body's end closes the connection.
        """
        return _Opening(self, request)

    def close(self) -> None:
        """A connection that is in use is closed when its exchange ends."""
        self._is_closed = True
        while self._idle:
            self._idle.pop()[0].close()

    def take_idle(self) -> "_Connection | None":
        while self._idle:
            connection, since = self._idle.pop()
            if connection.is_reusable and time.monotonic() - since < IDLE_SECONDS:
                return connection
            connection.close()
        return None

    def give_back(self, connection: "_Connection") -> None:
        if connection.is_reusable and not self._is_closed:
            connection.forget_body()
            self._idle.append((connection, time.monotonic()))
        else:
            connection.close()

    async def connect(self) -> "_Connection":
        """Raises `ConnectionFailed`, with nothing sent."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                addresses = await loop.getaddrinfo(
                    self._host, self._port, type=socket.SOCK_STREAM
                )
                connected = await start_connection(
                    addresses, happy_eyeballs_delay=NEXT_ADDRESS_SECONDS
                )
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _, connection = await loop.create_connection(
                    lambda: _Connection(self.label, loop),
                    sock=connected,
                    ssl=self._tls,
                    server_hostname=self._host if self._tls else None,
                )
        except (OSError, UnicodeError) as error:
            reason = str(error) or "it timed out"
            raise _failure(self.label, reason, may_have_run=False) from None
        return connection


class _Opening:
    """Holds a connection for one exchange."""

    _connection: "_Connection | None" = None

    def __init__(self, pool: Pool, request: Request) -> None:
        self._pool = pool
        self._request = request

    async def __aenter__(self) -> Stream:
        pool = self._pool
        await pool.slots.acquire()
        try:
            self._connection = pool.take_idle() or await pool.connect()
            return await self._connection.ask(self._request)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exception: object) -> None:
        self._pool.slots.release()
        if self._connection is not None:
            self._pool.give_back(self._connection)


class _Connection(asyncio.Protocol):
    """One exchange at a time. Iterating over it gives the response's body."""

    _transport: asyncio.Transport

    def __init__(self, label: str, loop: asyncio.AbstractEventLoop) -> None:
        self._label = label
        self._loop = loop
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._broken: str | None = None  # why it can carry no more
        self._status = 0  # until the head is whole
        self._headers: dict[str, str] = {}
        self._unread = bytearray()
        self._bytes_without_body = 0
        self._is_complete = True
        self._keeps_alive = False
        self._is_paused = False

    @property
    def is_reusable(self) -> bool:
        if self._broken or not (self._is_complete and self._keeps_alive):
            return False
        if self._transport.is_closing():
            return False
        # A server may refuse a large request before it has read it.
        return not self._transport.get_write_buffer_size()

    async def ask(self, request: Request) -> Stream:
        lines = [f"{request.method} {request.url} HTTP/1.1"]
        if "host" not in request.headers:
            lines.append(f"host: {self._label}")
        lines += map(": ".join, request.headers.items())
        if request.body or request.method == "POST":
            lines.append(f"content-length: {len(request.body)}")
        lines.append("\r\n")
        self._status = 0
        self._is_complete = False
        if self._broken is None:
            self._transport.write("\r\n".join(lines).encode() + request.body)
        while not self._status:
            await self._more()
        return Stream(self._status, self._headers, self)

    def __aiter__(self) -> "_Connection":
        return self

    async def __anext__(self) -> bytes:
        while not self._unread:
            if self._is_complete:
                raise StopAsyncIteration
            await self._more()
        chunk = bytes(self._unread)
        self.forget_body()
        return chunk

    def forget_body(self) -> None:
        self._unread.clear()
        if self._is_paused and self._broken is None:
            self._is_paused = False
            self._transport.resume_reading()

    def close(self, reason: str = "it was cut off") -> None:
        if self._broken is None:
            self._broken = reason
            self._transport.abort()
        self._wake()

    def _more(self) -> asyncio.Future[None]:
        if self._broken is not None:
            raise _failure(self._label, self._broken, may_have_run=True)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    # asyncio calls these.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._bytes_without_body += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close("its HTTP is malformed. MCP_HTTP_CLIENT=httpx is more lenient")
        if self._bytes_without_body > MAX_HEAD_BYTES:
            self.close(f"its headers are over {MAX_HEAD_BYTES // 1024} KiB")
        if len(self._unread) > MAX_UNREAD_BYTES and self._broken is None:
            self._is_paused = True
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        has_length = self._headers.keys() & {"content-length", "transfer-encoding"}
        if self._status and not (has_length or error or self._broken):
            self._is_complete = True  # This is how such a body ends.
        self._broken = self._broken or str(error or "") or "it was cut off"
        self._wake()

    # The parser calls these.

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise ValueError("Nothing was asked.")
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._status:  # a trailer
            return
        key = name.decode().lower()
        text = value.decode("ascii", "backslashreplace").strip()
        if key in self._headers:
            text = f"{self._headers[key]}, {text}"
        self._headers[key] = text

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:  # Another response follows an informational one.
            self._status = status
            self._keeps_alive = self._parser.should_keep_alive()
            self._bytes_without_body = 0

    def on_body(self, body: bytes) -> None:
        self._unread += body
        self._bytes_without_body = 0

    def on_message_complete(self) -> None:
        self._is_complete = bool(self._status)


def _failure(label: str, reason: str, *, may_have_run: bool) -> ConnectionFailed:
    reason = str(redact(reason)).removesuffix(".")
    text = f"The connection to {label} failed: {reason}."
    return ConnectionFailed(text, may_have_run=may_have_run)
