"""HTTP exchanges with one origin, whose failures say whether anything was sent."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Self

import httpx

from arbormcp._client.errors import ConnectionFailed
from arbormcp._http.address import without_keys
from arbormcp._http.backend import cause_of
from arbormcp._http.reply import Stream, Unreachable, UpstreamError
from arbormcp._http.session import HTTPSession
from arbormcp._log.redaction import redact
from arbormcp._support.settings import MIB

MAX_DOCUMENT_BYTES = MIB


class Origin:
    """Keeps connections to the origin of `url`, whose password it also sends."""

    def __init__(self, url: httpx.URL, max_connections: int) -> None:
        self.label = url.netloc.decode()
        root = url.copy_with(raw_path=b"/", fragment=None)
        self._session = HTTPSession(str(root), max_connections=max_connections)

    async def __aenter__(self) -> Self:
        await self._session.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.__aexit__(*exception)

    @asynccontextmanager
    async def open(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> AsyncIterator[Stream]:
        """Raises `ConnectionFailed`, also while the body is read."""
        opening = self._session.stream(method, target, headers=headers, content=body)
        try:
            async with opening as stream:
                yield stream
        except UpstreamError as error:
            raise ConnectionFailed(
                f"The connection to {self.label} failed: {_reason(error)}.",
                may_have_run=not isinstance(error, Unreachable),
            ) from None


def _reason(error: UpstreamError) -> str:
    """aiohttp's errors quote the URL, and a gateway's callers read this."""
    text = without_keys(str(cause_of(error) or "it was cut off"))
    return " ".join(redact(text).split()).removesuffix(".")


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
