"""The backend that needs no extra and runs on both backends.

httpx's own pool compares every waiting request with every connection whenever either
changes, so it slows as callers are added. Here each transport has one connection and
one request, and a semaphore does the queueing. Using transports without an
`AsyncClient` also leaves out its cookie jar and its log of full URLs.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar

import anyio
import httpx
from socksio import SOCKSError

from arbormcp._log.logger import get_logger
from arbormcp._support.failures import is_retryable

from .backend import (
    CONNECT_SECONDS,
    IDLE_SECONDS,
    SOCKET_OPTIONS,
    ConnectionOptions,
    NetworkFailure,
    Request,
    read_reply,
)
from .reply import Reader, Reply, Stream

T = TypeVar("T")

_LIMITS = httpx.Limits(keepalive_expiry=IDLE_SECONDS)
_NO_CONNECTION = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


class HttpxBackend:
    """Connections to one origin, the most recently used first."""

    def __init__(self, options: ConnectionOptions) -> None:
        self._options = options
        self._slots = anyio.Semaphore(options.max_connections, fast_acquire=True)
        self._idle: deque[_Connection] = deque()

    async def send(self, request: Request, seconds: float) -> Reply:
        read = partial(read_reply, request, self._options.max_bytes)
        with anyio.fail_after(seconds):
            return await self.stream(request, read)

    async def stream(self, request: Request, read: Reader[T]) -> T:
        async with self._slots:
            connection = await self._take_connection()
            chunks = None
            try:
                with _network_failures():
                    response = await connection.send(request)
                chunks = _Chunks(response)
                headers = response.headers
                stream = Stream(
                    response.status_code,
                    headers.raw,
                    headers.get("content-type", ""),
                    headers.get("content-encoding", ""),
                    chunks,
                )
                return await read(stream)
            finally:
                if chunks and chunks.ended and connection.is_reusable():
                    self._idle.append(connection)
                else:
                    with anyio.CancelScope(shield=True):
                        await connection.aclose()
                        if chunks:
                            await chunks.unwind()

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def _take_connection(self) -> "_Connection":
        # Connections die oldest first, so the search can stop at a live one.
        while self._idle and self._idle[0].is_dead():
            with anyio.CancelScope(shield=True):
                await self._idle.popleft().aclose()
        if self._idle:
            return self._idle.pop()
        return _Connection(self._options)


class _Connection:
    """A transport with one connection. It stands in for that transport's pool."""

    def __init__(self, options: ConnectionOptions) -> None:
        self._transport = httpx.AsyncHTTPTransport(
            options.tls,
            proxy=options.proxy,
            limits=_LIMITS,
            socket_options=SOCKET_OPTIONS,
        )
        self._connection: Any = None
        transport: Any = self._transport
        try:
            self._connect = transport._pool.create_connection
        except AttributeError:
            return  # The transport keeps its own pool, and this is used only once.
        # A pool's upkeep is a fifth of a request, even with one member.
        transport._pool = self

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

    def is_reusable(self) -> bool:
        """Whether no more came than the answer, which would pass for the next one.

        Only private names tell. Without them no connection is reused, which is safe.
        """
        layer = self._connection
        while layer is not None:
            if hasattr(layer, "_h11_state"):
                return not layer._h11_state.trailing_data[0]
            layer = getattr(layer, "_connection", None)
        _warn_of_no_reuse()
        return False

    async def aclose(self) -> None:
        if self._connection is not None:
            await self._connection.aclose()
        elif getattr(self._transport, "_pool", None) is not self:
            await self._transport.aclose()


@cache
def _warn_of_no_reuse() -> None:
    get_logger("http").warning(
        "arbormcp does not know this version of httpx, so each request opens a "
        "connection of its own. Upgrade arbormcp"
    )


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
    except SOCKSError as error:  # httpx lets this through, if a proxy speaks no SOCKS
        raise NetworkFailure(was_connected=False) from error
