"""Requests to an issuer or provider that the operator has named."""

import ssl
from base64 import b64encode
from collections.abc import Mapping
from functools import cache
from typing import TypeVar
from urllib.parse import quote, urlsplit

from arbormcp._wire.errors import UNAVAILABLE, Refusal

TIMEOUT = 5.0
MAX_DOCUMENT_BYTES = 1024 * 1024
RETRY_AFTER = 5

T = TypeVar("T")


async def fetch(
    address: str,
    shape: type[T],
    *,
    form: Mapping[str, str] | None = None,
    authorization: str | None = None,
) -> T:
    """GET a JSON document, or POST `form` for one. Raises `UpstreamError`."""
    from arbormcp._http.client import Client

    url = urlsplit(address)
    method = "GET"
    if form is not None:
        method = "POST"
    headers = {}
    if authorization is not None:
        headers["authorization"] = authorization
    client = Client(
        f"{url.scheme}://{url.netloc}",
        retries=0,
        timeout=TIMEOUT,
        max_response_bytes=MAX_DOCUMENT_BYTES,
        verify=url.scheme != "https" or tls_context(),
        context="auth",
    )
    async with client:
        return await client.request(
            method, f"{url.path}?{url.query}", type=shape, data=form, headers=headers
        )


@cache
def tls_context() -> ssl.SSLContext:
    """Shared, since loading the certificates costs more than a request does.

    Raises `StartupError` if they cannot be loaded, so call it once at start.
    """
    from arbormcp._http.backend import tls_for

    return tls_for("https:", verify=True)


def basic_authorization(client_id: str, secret: str) -> str:
    """The header value by which an OAuth client names itself (RFC 6749, 2.3.1)."""
    pair = f"{quote(client_id, safe='')}:{quote(secret, safe='')}"
    return "Basic " + b64encode(pair.encode()).decode()


def unavailable(problem: str) -> Refusal:
    """A 503, which unlike a 401 does not make the client throw its token away."""
    details = {"retryAfter": RETRY_AFTER}
    return Refusal(UNAVAILABLE, f"{problem} Retry shortly.", details)
