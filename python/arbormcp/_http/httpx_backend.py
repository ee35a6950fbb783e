"""The backend that needs no extra and runs on both backends.

httpx's own pool compares every waiting request with every connection whenever either
changes, so it slows as callers are added. Here each transport has one connection and
one request, and a semaphore does the queueing. Using transports without an
`AsyncClient` also leaves out its cookie jar and its log of full URLs.
"""

from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio
import httpx

from arbormcp._support.failures import is_retryable

from .backend import (
    CONNECT_SECONDS,
    IDLE_SECONDS,
    ConnectionOptions,
    NetworkFailure,
    Request,
    inflate,
)
from .reply import Reply, Stream

_LIMITS = httpx.Limits(keepalive_expiry=IDLE_SECONDS)
_NO_CONNECTION = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


class HttpxBackend:
    """Connections to one origin, the most recently used first."""

    def __init__(self, options: ConnectionOptions) -> None:
        self._options = options
        self._slots = anyio.Semaphore(options.max_connections, fast_acquire=True)
        self._idle: deque[_Line] = deque()

    async def send(self, request: Request, seconds: float) -> Reply:
        max_bytes = self._options.max_bytes
        with anyio.fail_after(seconds):
            async with self._exchange(request) as (response, chunks):
                received = bytearray()
                async for chunk in chunks:
                    received += chunk
                    if len(received) > max_bytes:
                        break
        body = None
        if len(received) <= max_bytes:
            encoding = response.headers.get("content-encoding", "")
            body = inflate(bytes(received), encoding, max_bytes)
        return Reply(request.url, response.status_code, response.headers.raw, body)

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[Stream]:
        async with self._exchange(request) as (response, chunks):
            yield Stream(response.status_code, response.headers, chunks)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    @asynccontextmanager
    async def _exchange(
        self, request: Request
    ) -> AsyncIterator[tuple[httpx.Response, "_Chunks"]]:
        async with self._slots:
            line = await self._take_line()
            chunks = None
            try:
                with _network_failures():
                    response = await line.send(request)
                chunks = _Chunks(response)
                yield response, chunks
            finally:
                if chunks and chunks.ended and not line.has_stray_bytes():
                    self._idle.append(line)
                else:
                    with anyio.CancelScope(shield=True):
                        await line.aclose()
                        if chunks:
                            await chunks.unwind()

    async def _take_line(self) -> "_Line":
        # Connections die oldest first, so the search can stop at a live one.
        while self._idle and self._idle[0].is_dead():
            with anyio.CancelScope(shield=True):
                await self._idle.popleft().aclose()
        if self._idle:
            return self._idle.pop()
        return _Line(self._options)


class _Line:
    """A transport with one connection. It stands in for that transport's pool."""

    def __init__(self, options: ConnectionOptions) -> None:
        self._transport = httpx.AsyncHTTPTransport(
            options.tls, proxy=options.proxy, limits=_LIMITS
        )
        self._connect = self._transport._pool.create_connection
        self._connection: Any = None
        # A pool's upkeep is a fifth of a request, even with one member.
        self._transport._pool = self  # type: ignore[assignment]

    async def send(self, request: Request) -> httpx.Response:
        outgoing = httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            content=request.body,
            extensions={"timeout": {"connect": CONNECT_SECONDS}},
        )
        return await self._transport.handle_async_request(outgoing)

    async def handle_async_request(self, request: Any) -> Any:
        """What the transport calls on its pool."""
        if self.is_dead():
            await self.aclose()
            self._connection = self._connect(request.url.origin)
        return await self._connection.handle_async_request(request)

    def is_dead(self) -> bool:
        if self._connection is None or self._connection.is_closed():
            return True
        return bool(self._connection.has_expired())

    def has_stray_bytes(self) -> bool:
        """Whether more came than the answer, which would pass for the next one."""
        layer = self._connection
        while layer is not None:
            if hasattr(layer, "_h11_state"):
                return bool(layer._h11_state.trailing_data[0])
            layer = getattr(layer, "_connection", None)
        return False

    async def aclose(self) -> None:
        if self._connection is not None:
            await self._connection.aclose()


class _Chunks:
    """A response's body, as it arrives."""

    def __init__(self, response: httpx.Response) -> None:
        self._chunks = response.aiter_raw()
        self.ended = False

    def __aiter__(self) -> "_Chunks":
        return self

    async def __anext__(self) -> bytes:
        with _network_failures():
            chunk = await anext(self._chunks, None)
        if chunk is None:
            self.ended = True
            raise StopAsyncIteration
        return chunk

    async def unwind(self) -> None:
        """Ends httpx's nested generators, by reading on from a closed connection."""
        with suppress(NetworkFailure):
            async for _ in self:
                pass


@contextmanager
def _network_failures() -> Iterator[None]:
    try:
        yield
    except (httpx.TransportError, OSError) as error:  # some TLS errors come bare
        raise NetworkFailure(
            was_connected=not isinstance(error, _NO_CONNECTION),
            retryable=is_retryable(error),
        ) from error
