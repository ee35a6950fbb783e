"""Chooses a client's engine, and keeps it until the last exchange has ended."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec

import anyio

from arbormcp._log.logger import get_logger
from arbormcp._support.settings import choice, setting
from arbormcp._wire.errors import StartupError

from .address import without_keys
from .engine import Engine, Request, Route, Unreadable, proxy_for, tls_for
from .httpx_engine import HttpxEngine
from .reply import Reply, Stream

SAFE_METHODS = {"GET", "HEAD", "OPTIONS"}

_log = get_logger("http")


class Connections:
    """An engine over the network: aiohttp where it can serve, and otherwise httpx."""

    def __init__(
        self,
        origin: str,
        verify: ssl.SSLContext | bool,
        max_connections: int,
        max_bytes: int,
    ) -> None:
        tls = tls_for(origin, verify)
        route = Route(tls, proxy_for(origin), max_connections, max_bytes)
        self._httpx = HttpxEngine(route)
        self._aiohttp = _aiohttp_engine(route)
        self._engine: Engine = self._aiohttp or self._httpx
        self._exchanges = 0
        self._is_closing = False

    async def send(self, request: Request, seconds: float) -> Reply:
        self._exchanges += 1
        started = time.monotonic()
        try:
            return await self._engine.send(request, seconds)
        except Unreadable as failure:
            self._leave_aiohttp(failure)
            if request.method not in SAFE_METHODS:
                raise
            spent = time.monotonic() - started
            return await self._engine.send(request, seconds - spent)
        finally:
            self._exchanges -= 1
            if self._is_closing:
                await self.aclose()

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[Stream]:
        self._exchanges += 1
        try:
            async with self._engine.stream(request) as stream:
                yield stream
        except Unreadable as failure:
            self._leave_aiohttp(failure)
            raise
        finally:
            self._exchanges -= 1
            if self._is_closing:
                await self.aclose()

    async def aclose(self) -> None:
        """Closes now, or leaves that to the last exchange that is under way."""
        self._is_closing = True
        if self._exchanges:
            return
        with anyio.CancelScope(shield=True):
            await self._httpx.aclose()
            if self._aiohttp:
                await self._aiohttp.aclose()

    def _leave_aiohttp(self, failure: Unreadable) -> None:
        """An upstream that bends HTTP must not stop working with the extra."""
        if self._engine is not self._httpx:
            self._engine = self._httpx
            _log.warning(
                "aiohttp could not read an answer, so this client now uses httpx",
                cause=without_keys(str(failure.__cause__)),
            )


def _aiohttp_engine(route: Route) -> Engine | None:
    wanted = setting("MCP_HTTP_CLIENT", choice("auto", "httpx", "aiohttp"), "auto")
    if wanted == "httpx":
        return None
    lack = _what_aiohttp_lacks(route)
    if lack and wanted == "aiohttp":
        raise StartupError(f"MCP_HTTP_CLIENT=aiohttp needs {lack}.")
    if lack:
        return None
    from .aiohttp_engine import AiohttpEngine

    return AiohttpEngine(route)


def _what_aiohttp_lacks(route: Route) -> str | None:
    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        return "the asyncio backend"
    if route.proxy and not route.proxy.lower().startswith("http://"):
        return "an http:// proxy, or none"
    # Some other package may have brought an aiohttp that is too old.
    if not find_spec("aiohttp") or _aiohttp_version() < (3, 11):
        return "the 'fast' extra: arbormcp[fast]"
    return None


def _aiohttp_version() -> tuple[int, ...]:
    import aiohttp

    return tuple(map(int, aiohttp.__version__.split(".")[:2]))
