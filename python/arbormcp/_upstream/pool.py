"""Connections to one origin.

httpx's own pool compares every waiting request with every connection whenever either changes, so it slows
as callers are added. Here each transport has one connection and one request, and a semaphore does the
queueing. Using transports without an `AsyncClient` also leaves out its cookie jar and its log of full URLs.
"""

import ssl
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.request import getproxies, proxy_bypass

import anyio
import httpx


class _OneConnection:
    """Takes the place of a transport's pool, whose upkeep is a fifth of a request even with one member."""

    def __init__(self, pool: Any) -> None:
        self._connect = pool.create_connection
        self._connection: Any = None

    async def handle_async_request(self, request: Any) -> Any:
        if (
            self._connection is None
            or self._connection.is_closed()
            or self._connection.has_expired()
        ):
            await self.aclose()
            self._connection = self._connect(request.url.origin)
        return await self._connection.handle_async_request(request)

    async def aclose(self) -> None:
        if self._connection is not None:
            await self._connection.aclose()


class Pool:
    def __init__(
        self, origin: str, size: int, verify: ssl.SSLContext | bool, max_bytes: int
    ) -> None:
        scheme, _, host = origin.partition("://")
        proxies = getproxies()
        proxy = proxies.get(scheme) or proxies.get("all")
        self._proxy = None
        if proxy and not proxy_bypass(host):
            self._proxy = proxy if "://" in proxy else f"http://{proxy}"
        # Loading certificates is slow, so it is done once, and not at all for plain HTTP.
        self._tls = httpx.create_ssl_context(verify=scheme == "https" and verify)
        self._max_bytes = max_bytes
        self._slots = anyio.Semaphore(size, fast_acquire=True)
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._closed = False

    async def send(self, request: httpx.Request) -> tuple[httpx.Response, bytes | None]:
        """The response and its body, which is `None` if it is over the size limit."""
        async with self._slots:
            transport = self._idle.pop() if self._idle else self._new_transport()
            body = None
            try:
                response = await transport.handle_async_request(request)
                body = await self._read(response, transport)
                return response, body
            finally:
                if (
                    body is None or self._closed
                ):  # a connection left in mid-exchange is of no more use
                    with anyio.CancelScope(shield=True):
                        await transport.aclose()
                else:
                    self._idle.append(transport)

    @asynccontextmanager
    async def stream(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        async with self._slots:
            transport = self._idle.pop() if self._idle else self._new_transport()
            try:
                yield await transport.handle_async_request(request)
            finally:
                with anyio.CancelScope(shield=True):
                    await transport.aclose()

    async def aclose(self) -> None:
        self._closed = True
        with anyio.CancelScope(shield=True):
            while self._idle:
                await self._idle.pop().aclose()

    def _new_transport(self) -> httpx.AsyncHTTPTransport:
        transport = httpx.AsyncHTTPTransport(self._tls, proxy=self._proxy)
        transport._pool = _OneConnection(transport._pool)  # type: ignore[assignment]
        return transport

    async def _read(
        self, response: httpx.Response, transport: httpx.AsyncHTTPTransport
    ) -> bytes | None:
        received = bytearray()
        try:
            async for chunk in response.aiter_raw():
                received += chunk
                if len(received) > self._max_bytes:
                    # Breaking out would strand httpx's nested generators. A failed read unwinds them.
                    await transport.aclose()
        except httpx.TransportError:
            if len(received) <= self._max_bytes:
                raise
        if len(received) > self._max_bytes:
            return None
        if (
            response.headers.get("content-encoding", "").lower()
            not in ("gzip", "deflate")
            or not received
        ):
            return bytes(received)
        # httpx would inflate without limit, and a kilobyte can hold a megabyte.
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        body = inflater.decompress(received, self._max_bytes + 1)
        if len(body) > self._max_bytes:
            return None
        if not inflater.eof or inflater.unused_data.startswith(b"\x1f\x8b"):
            raise zlib.error("the compressed body is cut short, or is in several parts")
        return body
