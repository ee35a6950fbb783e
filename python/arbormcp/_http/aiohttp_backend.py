"""The backend of the `fast` extra, for asyncio.

It uses aiohttp's connector, requests and responses without a `ClientSession`. What that
adds is either `HTTPSession`'s job or unwanted, such as sending a PUT or DELETE again
when its connection drops. It is also a quarter of the cost of a request.
"""

import asyncio
import io
import math
import socket
from functools import partial
from typing import TypeVar

import aiohttp
from aiohttp import ClientRequest, ClientResponse
from aiohttp.client_proto import ResponseHandler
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
    read_reply,
)
from .reply import Reader, Reply, Stream

T = TypeVar("T")

_MAX_HEADER_BYTES = 100 * 1024  # as in httpx
_LARGE_BODY_BYTES = 2**20  # aiohttp wants more than this as a file
_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
# Without a threshold, aiohttp rounds a long time-out up to a whole second.
_CONNECTING = aiohttp.ClientTimeout(
    sock_connect=CONNECT_SECONDS, ceil_threshold=math.inf
)


def has_known_steps() -> bool:
    """Whether aiohttp has the undocumented methods that `_start` calls."""
    return (
        hasattr(ResponseHandler, "set_response_params")
        and hasattr(ClientRequest, "send")
        and hasattr(ClientResponse, "start")
    )


class AiohttpBackend:
    """Connections to one origin, in aiohttp's pool."""

    def __init__(self, options: ConnectionOptions) -> None:
        self._max_bytes = options.max_bytes
        self._proxy = URL(options.proxy) if options.proxy else None
        self._loop = asyncio.get_running_loop()
        self._connector = aiohttp.TCPConnector(
            ssl=options.tls,
            limit=options.max_connections,
            keepalive_timeout=IDLE_SECONDS,
            resolver=aiohttp.ThreadedResolver(),
            socket_factory=_new_socket,
        )

    async def send(self, request: Request, seconds: float) -> Reply:
        read = partial(read_reply, request, self._max_bytes)
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            return await self.stream(request, read)

    async def stream(self, request: Request, read: Reader[T]) -> T:
        response = await self._start(request)
        try:
            headers = response.headers
            stream = Stream(
                response.status,
                response.raw_headers,
                headers.get("content-type", ""),
                headers.get("content-encoding", ""),
                _body_of(response),
            )
            return await read(stream)
        finally:
            response.release()  # closes the connection unless the body has ended

    async def aclose(self) -> None:
        await self._connector.close()

    async def _start(self, request: Request) -> ClientResponse:
        """Sends the request, once, and gives the head of its answer."""
        connection = response = None
        try:
            outgoing = self._outgoing(request)
            connection, protocol = await self._connect(outgoing)
            protocol.set_response_params(
                skip_payload=request.method == "HEAD",
                read_until_eof=True,
                auto_decompress=False,
                max_line_size=_MAX_HEADER_BYTES,
                max_field_size=_MAX_HEADER_BYTES,
            )
            response = await outgoing.send(connection)
            return await response.start(connection)
        except BaseException as error:
            if response is not None:
                response.close()  # stops writing the request's body
            if connection is not None:
                connection.close()
            if isinstance(error, _FAILURES):
                raise _failure(error, was_connected=connection is not None) from error
            raise

    async def _connect(
        self, outgoing: ClientRequest
    ) -> tuple[Connection, ResponseHandler]:
        """One that has got no bytes while idle, which would pass for the answer."""
        while True:
            try:
                connection = await self._connector.connect(outgoing, [], _CONNECTING)
            except TimeoutError:  # It has no text.
                raise ConnectionError("Connecting timed out") from None
            protocol = connection.protocol
            if protocol is not None and not protocol.should_close:
                return connection, protocol
            connection.close()

    def _outgoing(self, request: Request) -> ClientRequest:
        body: bytes | io.BytesIO | None = request.body or None
        if len(request.body) > _LARGE_BODY_BYTES:
            body = io.BytesIO(request.body)
        unwanted = None
        if (request.method != "GET" or body) and "content-type" not in request.headers:
            unwanted = ("content-type",)  # none is made up for a body that has none
        return ClientRequest(
            request.method,
            URL(request.url, encoded=True),
            headers=request.headers,
            skip_auto_headers=unwanted,
            data=body,
            loop=self._loop,
            proxy=self._proxy,
        )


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
            raise _failure(error, was_connected=True) from error
        if not chunk:
            raise StopAsyncIteration
        return chunk


def _body_of(response: ClientResponse) -> bytes | _Chunks:
    content = response.content
    if content.is_eof() and not content.exception():  # It came with the head.
        return content.read_nowait()
    return _Chunks(content)


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    family, kind, protocol, *_ = address
    connection = socket.socket(family, kind, protocol)
    for option in SOCKET_OPTIONS:
        connection.setsockopt(*option)
    return connection


def _failure(error: BaseException, *, was_connected: bool) -> NetworkFailure:
    if was_connected and isinstance(error, aiohttp.ClientResponseError):
        return Unreadable(was_connected=True)
    return NetworkFailure(was_connected=was_connected)
