"""Chooses a session's backend, and keeps it until the last exchange has ended."""

import ssl
import time
from importlib.util import find_spec
from typing import TypeVar

import anyio

from arbormcp._log.logger import get_logger
from arbormcp._loops.current import running_asyncio
from arbormcp._support.settings import setting
from arbormcp._wire.errors import StartupError

from .address import without_keys
from .backend import (
    ConnectionOptions,
    HTTPBackend,
    Request,
    Unreadable,
    proxy_for,
    tls_for,
)
from .httpx_backend import HttpxBackend
from .reply import Reader, Reply

T = TypeVar("T")

SAFE_METHODS = {"GET", "HEAD", "OPTIONS"}

_log = get_logger("http")


class Connections:
    """A backend over the network: aiohttp where it can serve, and otherwise httpx."""

    def __init__(
        self,
        origin: str,
        verify: ssl.SSLContext | bool,
        max_connections: int,
        max_bytes: int,
    ) -> None:
        tls = tls_for(origin, verify)
        options = ConnectionOptions(tls, proxy_for(origin), max_connections, max_bytes)
        self._httpx = HttpxBackend(options)
        self._aiohttp = _aiohttp_backend(options)
        self._backend: HTTPBackend = self._aiohttp or self._httpx
        self._exchanges = 0
        self._is_closing = False

    async def send(self, request: Request, seconds: float) -> Reply:
        self._exchanges += 1
        started = time.monotonic()
        try:
            return await self._backend.send(request, seconds)
        except Unreadable as failure:
            self._leave_aiohttp(failure)
            if request.method not in SAFE_METHODS:
                raise
            spent = time.monotonic() - started
            return await self._backend.send(request, seconds - spent)
        finally:
            self._exchanges -= 1
            if self._is_closing:
                await self.aclose()

    async def stream(self, request: Request, read: Reader[T]) -> T:
        self._exchanges += 1
        try:
            return await self._backend.stream(request, read)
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
        if self._backend is not self._httpx:
            self._backend = self._httpx
            _log.warning(
                "aiohttp could not read an answer, so this client now uses httpx",
                cause=without_keys(str(failure.__cause__)),
            )


def _aiohttp_backend(options: ConnectionOptions) -> HTTPBackend | None:
    wanted = setting("MCP_HTTP_CLIENT")
    if wanted == "httpx":
        return None
    lack = _what_aiohttp_lacks(options)
    if lack and wanted == "aiohttp":
        raise StartupError(f"MCP_HTTP_CLIENT=aiohttp needs {lack}.")
    if lack:
        return None
    from .aiohttp_backend import AiohttpBackend

    return AiohttpBackend(options)


def _what_aiohttp_lacks(options: ConnectionOptions) -> str | None:
    if not running_asyncio():
        return "the asyncio backend"
    if options.proxy and not options.proxy.lower().startswith("http://"):
        return "an http:// proxy, or none"
    if not find_spec("aiohttp") or not _is_known_aiohttp():
        return "the 'fast' extra: arbormcp[fast]"
    return None


def _is_known_aiohttp() -> bool:
    """Some other package may have brought one that is too old, or too new."""
    import aiohttp

    version = tuple(map(int, aiohttp.__version__.split(".")[:2]))
    if not (3, 12) <= version < (4, 0):
        return False
    from .aiohttp_backend import has_known_steps

    return has_known_steps()
