"""The backend of the `fast` extra, for asyncio."""

import io
import math
import socket
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from .backend import (
    CONNECT_SECONDS,
    IDLE_SECONDS,
    SOCKET_OPTIONS,
    ConnectionOptions,
    NetworkFailure,
    Request,
    Unreadable,
    inflate,
)
from .reply import Reader, Reply, Stream

T = TypeVar("T")

_MAX_HEADER_BYTES = 100 * 1024  # as in httpx
_LARGE_BODY_BYTES = 2**20  # aiohttp wants more than this as a file
_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError)
_NO_CONNECTION = (
    aiohttp.ClientConnectorError,
    aiohttp.ClientHttpProxyError,
    aiohttp.ConnectionTimeoutError,
)

# Whether the request that the current task is sending has had its connection.
_has_connected = ContextVar("has_connected", default=False)


class AiohttpBackend:
    """An aiohttp session, with all that `HTTPSession` does itself switched off."""

    def __init__(self, options: ConnectionOptions) -> None:
        self._options = options
        connector = _Connector(
            ssl=options.tls,
            limit=options.max_connections,
            keepalive_timeout=IDLE_SECONDS,
            resolver=aiohttp.ThreadedResolver(),
            socket_factory=_new_socket,
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )

    async def send(self, request: Request, seconds: float) -> Reply:
        max_bytes = self._options.max_bytes
        try:
            response = await self._start(request, seconds)
            body = await _read(request, response, max_bytes)
        except _FAILURES as error:
            raise _failure(error) from error
        encoding = response.headers.get("content-encoding")
        if body and encoding:
            body = inflate(body, encoding, max_bytes)
        return Reply(request.url, response.status, response.raw_headers, body)

    async def stream(self, request: Request, read: Reader[T]) -> T:
        try:
            response = await self._start(request, None)
        except _FAILURES as error:
            raise _failure(error) from error
        try:
            content = response.content
            is_whole = content.is_eof() and not content.exception()
            body = content.read_nowait() if is_whole else _Chunks(content)
            kind = response.headers.get("content-type", "")
            return await read(Stream(response.status, response.raw_headers, kind, body))
        finally:
            response.release()

    async def aclose(self) -> None:
        await self._session.close()

    def _start(self, request: Request, seconds: float | None) -> Any:
        """An awaitable that sends the request and gives the head of its answer."""
        body: bytes | io.BytesIO | None = request.body or None
        if len(request.body) > _LARGE_BODY_BYTES:
            body = io.BytesIO(request.body)
        _has_connected.set(False)
        unwanted = None
        if (request.method != "GET" or body) and "content-type" not in request.headers:
            unwanted = ("content-type",)  # none is made up for a body that has none
        return self._session.request(
            request.method,
            URL(request.url, encoded=True),
            headers=request.headers,
            data=body,
            skip_auto_headers=unwanted,
            allow_redirects=False,
            proxy=self._options.proxy,
            timeout=_timeout(seconds),
        )


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        """Gives each request one connection, which has got no bytes while idle."""
        # When a connection drops, aiohttp sends a PUT or DELETE again unasked. It has
        # no public switch for that, but must come here for the second connection.
        if _has_connected.get():
            raise aiohttp.ClientConnectionError("Server disconnected")
        while True:
            connection = await super().connect(*args, **kwargs)
            if not (connection.protocol and connection.protocol.should_close):
                _has_connected.set(True)
                return connection
            connection.close()


class _Chunks:
    """A response's body, as it arrives."""

    def __init__(self, content: aiohttp.StreamReader) -> None:
        self._content = content

    def __aiter__(self) -> "_Chunks":
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk = await self._content.readany()
        except _FAILURES as error:
            raise _failure(error) from error
        if not chunk:
            raise StopAsyncIteration
        return chunk


async def _read(
    request: Request, response: aiohttp.ClientResponse, max_bytes: int
) -> bytes | None:
    """The whole body, or `None` if it is over the limit."""
    content = response.content
    listener = request.listener(response.status, response.headers)
    if content.is_eof() and not listener:  # It came with the head.
        body = content.read_nowait()
    else:
        received = bytearray()
        try:
            while len(received) <= max_bytes and not content.at_eof():
                chunk = await content.readany()
                received += chunk
                if listener and chunk and len(received) <= max_bytes:
                    await listener(chunk)
        finally:
            response.release()  # closes the connection unless the body has ended
        body = bytes(received)
    if len(body) > max_bytes:
        return None
    return body


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    family, kind, protocol, *_ = address
    connection = socket.socket(family, kind, protocol)
    for option in SOCKET_OPTIONS:
        connection.setsockopt(*option)
    return connection


@lru_cache(maxsize=16)
def _timeout(seconds: float | None) -> aiohttp.ClientTimeout:
    if seconds == math.inf:
        seconds = None
    # Without a threshold, aiohttp rounds a long time-out up to a whole second.
    return aiohttp.ClientTimeout(
        total=seconds, sock_connect=CONNECT_SECONDS, ceil_threshold=math.inf
    )


def _failure(error: Exception) -> NetworkFailure:
    if isinstance(error, _NO_CONNECTION):
        return NetworkFailure(was_connected=False)
    if isinstance(error, aiohttp.ClientResponseError):
        return Unreadable(was_connected=True)
    return NetworkFailure(was_connected=True)
