"""HTTP exchanges with one origin, whose failures say whether anything was sent."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self

import httpx

from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.groups import running_asyncio
from arbormcp._log.redaction import redact, touch_secrets
from arbormcp._support.settings import MIB, choice, setting
from arbormcp._upstream.client import Client
from arbormcp._upstream.engine import proxy_for
from arbormcp._upstream.headers import checked, secrets_in
from arbormcp._upstream.reply import Stream, Unreachable, UpstreamError

if TYPE_CHECKING:
    from .sockets import Pool

MAX_DOCUMENT_BYTES = MIB


class Origin:
    """Keeps connections to the origin of `url`, whose password it also sends."""

    def __init__(self, url: httpx.URL, max_connections: int) -> None:
        self.label = url.netloc.decode()
        root = url.copy_with(raw_path=b"/", fragment=None)
        self._client = Client(str(root), max_connections=max_connections)
        self._url = url
        self._max_connections = max_connections
        self._pool: Pool | None = None
        # Calls of one tool have the same headers.
        self._checked = lru_cache(maxsize=64)(_with_secrets)

    async def __aenter__(self) -> Self:
        if _can_use_sockets(self._url):
            from .sockets import Pool

            self._pool = Pool(self._url, self._max_connections)
        else:
            await self._client.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._pool is not None:
            self._pool.close()
        await self._client.__aexit__(*exception)

    def open(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> AbstractAsyncContextManager[Stream]:
        """Raises `ConnectionFailed`, also while the body is read."""
        if self._pool is None:
            return self._open_with_library(method, target, headers, body)
        request = self._client._prepare(method, target, {})
        own, secrets = self._checked(tuple(headers.items()))
        touch_secrets(secrets)
        request.headers |= own
        request.body = body
        return self._pool.open(request)

    @asynccontextmanager
    async def _open_with_library(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> AsyncIterator[Stream]:
        opening = self._client._stream(method, target, headers=headers, content=body)
        try:
            async with opening as stream:
                yield stream
        except UpstreamError as error:
            raise ConnectionFailed(
                f"The connection to {self.label} failed: {_reason(error)}.",
                may_have_run=not isinstance(error, Unreachable),
            ) from None


def _can_use_sockets(url: httpx.URL) -> bool:
    wanted = setting("MCP_HTTP_CLIENT", choice("auto", "httpx", "aiohttp"), "auto")
    if wanted != "auto" or not running_asyncio():
        return False
    if proxy_for(f"{url.scheme}://{url.netloc.decode()}"):
        return False
    return bool(find_spec("httptools") and find_spec("aiohappyeyeballs"))


def _with_secrets(
    given: tuple[tuple[str, str], ...],
) -> tuple[dict[str, str], list[str]]:
    """The headers as they are sent, and what in them must be masked in logs."""
    headers = checked(dict(given)) | {"accept-encoding": "identity"}
    for name in ("content-length", "transfer-encoding"):
        headers.pop(name, None)
    return headers, list(secrets_in(headers.items()))


def _reason(error: UpstreamError) -> str:
    cause = error.__cause__
    # httpx and trio wrap the reason in errors with no text.
    while cause is not None and not str(cause):
        cause = cause.__cause__ or cause.__context__
    return str(redact(str(cause or "it was cut off"))).removesuffix(".")


async def read_body(stream: Stream, max_bytes: int) -> bytes | None:
    """`None` if it is over the limit."""
    chunks = []
    size = 0
    async for chunk in stream.chunks:
        size += len(chunk)
        if size > max_bytes:
            return None
        chunks.append(chunk)
    return b"".join(chunks)


def headers_of(request: httpx.Request) -> dict[str, str]:
    """Without those that the connection writes for itself."""
    headers = dict(request.headers)
    for name in ("host", "content-length", "transfer-encoding"):
        headers.pop(name, None)
    return headers


async def fetch(request: httpx.Request) -> httpx.Response:
    """One small document from anywhere, with no redirect. Raises `ConnectionFailed`."""
    url = request.url
    if url.scheme not in ("http", "https") or not url.host:
        raise ConnectionFailed("Signing in led to a URL that is not HTTP.")
    body = await request.aread()
    target = url.raw_path.decode()
    try:
        async with (
            Origin(url, 1) as origin,
            origin.open(request.method, target, headers_of(request), body) as stream,
        ):
            content = await read_body(stream, MAX_DOCUMENT_BYTES)
    except ConnectionFailed as error:
        error.may_have_run = False  # This was no request of the caller's.
        raise
    if content is None:
        raise ConnectionFailed(f"{origin.label} sent a document of over 1 MiB.")
    return httpx.Response(
        stream.status, headers=stream.headers, content=content, request=request
    )
