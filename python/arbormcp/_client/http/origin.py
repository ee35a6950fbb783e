"""HTTP exchanges with one origin, whose failures say whether anything was sent."""

from typing import Self, TypeVar

import httpx

from arbormcp._client.errors import ConnectionFailed, TLSRefused
from arbormcp._http.address import without_keys
from arbormcp._http.backend import NetworkFailure, Request, cause_of
from arbormcp._http.headers import checked, secrets_in
from arbormcp._http.reply import Reader, Stream
from arbormcp._http.session import HTTPSession
from arbormcp._log.redaction import redact, touch_secrets
from arbormcp._support.failures import tls_refusal
from arbormcp._support.settings import MIB

T = TypeVar("T")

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

    def url_of(self, url: httpx.URL) -> str:
        """The path and query of `url` at this origin, as a `Request` takes them."""
        return self._session.address.resolve_encoded(url.raw_path.decode())

    async def exchange(self, request: Request, read: Reader[T]) -> T:
        """`HTTPSession.stream`, which raises `ConnectionFailed`."""
        try:
            return await self._session.stream(request, read)
        except NetworkFailure as failure:
            kind = TLSRefused if tls_refusal(failure) else ConnectionFailed
            raise kind(
                f"The connection to {self.label} failed: {_reason(failure)}.",
                may_have_run=failure.was_connected,
            ) from None

    async def exchange_for_auth(self, given: httpx.Request, read: Reader[T]) -> T:
        """The same for what an `httpx.Auth` has made, whose headers are its own."""
        headers = checked(given.headers)
        for name in ("host", "content-length", "transfer-encoding"):
            headers.pop(name, None)  # The connection writes it for itself.
        touch_secrets(secrets_in(headers.items()))
        url, body = self.url_of(given.url), await given.aread()
        return await self.exchange(Request(given.method, url, headers, body), read)


def _reason(error: NetworkFailure) -> str:
    """aiohttp's errors quote the URL, and a gateway's callers read this."""
    text = without_keys(str(cause_of(error) or "it was cut off"))
    return " ".join(redact(text).split()).removesuffix(".")


async def fetch(request: httpx.Request) -> httpx.Response:
    """One small document from anywhere, with no redirect. Raises `ConnectionFailed`."""
    url = request.url
    if url.scheme not in ("http", "https") or not url.host:
        raise ConnectionFailed("Signing in led to a URL that is not HTTP.")

    async def read(stream: Stream) -> tuple[Stream, bytes | None]:
        return stream, await stream.read(MAX_DOCUMENT_BYTES)

    try:
        async with Origin(url, 1) as origin:
            stream, content = await origin.exchange_for_auth(request, read)
    except ConnectionFailed as error:
        error.may_have_run = False  # This was no request of the caller's.
        raise
    if content is None:
        raise ConnectionFailed(f"{origin.label} sent a document of over 1 MiB.")
    return httpx.Response(
        stream.status, headers=stream.headers, content=content, request=request
    )
