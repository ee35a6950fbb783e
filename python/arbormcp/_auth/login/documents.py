"""Fetches clients' metadata documents, and the key sets that those point to.

A stranger picks the URL, so this must never become a way into the server's network.
"""

import re
import socket
import time
from ipaddress import IPv6Address, ip_address, ip_network

import anyio
import httpx

from arbormcp._auth.urls import web_address
from arbormcp._log.logger import get_logger
from arbormcp._oauth.requests import tls_context
from arbormcp._support.tables import BoundedDict

from .web import OAuthError

MAX_DOCUMENT_BYTES = 5 * 1024
MAX_URL_LENGTH = 2048
TIMEOUT = 5.0
CONNECT_TIMEOUT = 2.0  # leaves time for the host's next address
MAX_FETCHES = 32  # under way at once
MAX_CACHED = 1024
KEEP_FOR = 300.0  # unless the document says less

_IPV6_UNICAST = ip_network("2000::/3")
_AZURE_HOST = ip_address("168.63.129.16")  # public in form, but local to every VM

log = get_logger("arbormcp.auth")


class _Unusable(Exception):
    """Why there is no document. Only the log is told: it could map the network."""


class Documents:
    """A cache in front of the fetches. They go through `proxy`, if there is one."""

    def __init__(self, proxy: str | None = None) -> None:
        self._proxy = proxy
        self._cached: BoundedDict[str, tuple[bytes, float]] = BoundedDict(MAX_CACHED)
        self._fetching = 0

    async def get(self, url: str, max_bytes: int = MAX_DOCUMENT_BYTES) -> bytes:
        """Raises `OAuthError` if it cannot be had, or may not be."""
        body, until = self._cached.get(url, (b"", 0.0))
        if time.monotonic() < until:
            return body
        if self._fetching >= MAX_FETCHES:
            problem = "Too many apps are being looked up. Try again shortly."
            raise OAuthError("temporarily_unavailable", problem, 503)
        self._fetching += 1
        try:
            with anyio.fail_after(TIMEOUT):
                body, lifetime = await _fetch(_checked(url), max_bytes, self._proxy)
        except (_Unusable, httpx.HTTPError, OSError, UnicodeError) as error:
            log.info("Cannot get a client's metadata", url=url, reason=repr(error))
            raise OAuthError(
                "invalid_client",
                "The app's metadata document cannot be fetched. It must be at a public "
                f"address, with no redirect, and have at most {max_bytes} bytes.",
            ) from None
        finally:
            self._fetching -= 1
        self._cached[url] = body, time.monotonic() + lifetime
        return body


def is_public(text: str) -> bool:
    """Whether an IP address is one of the public internet."""
    address = ip_address(text)
    # The other kinds of IPv6 address are local, or wrap an IPv4 one that may be.
    if isinstance(address, IPv6Address) and (
        address not in _IPV6_UNICAST or address.sixtofour or address.teredo
    ):
        return False
    return address.is_global and not address.is_multicast and address != _AZURE_HOST


async def resolve(host: str) -> list[str]:
    """The host's addresses, in the order in which to try them."""
    found = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def _checked(text: str) -> httpx.URL:
    url = web_address(text)
    if url is None or len(text) > MAX_URL_LENGTH or not text.isascii():
        raise _Unusable("the URL is malformed")
    if not url.path.strip("/") or {".", ".."} & set(url.path.split("/")):
        raise _Unusable("the URL has no path, or has dots for a segment")
    try:
        return httpx.URL(text)
    except httpx.InvalidURL:
        raise _Unusable("the URL is malformed") from None


async def _fetch(
    url: httpx.URL, max_bytes: int, proxy: str | None
) -> tuple[bytes, float]:
    try:
        addresses = await resolve(url.raw_host.decode())
    except OSError:
        if proxy is None:  # Behind a proxy, often only the proxy can look names up.
            raise
        addresses = []
    if not all(map(is_public, addresses)):
        raise _Unusable("the host has an address that is not public")
    if proxy is not None:
        return await download(url, url.host, max_bytes, proxy)
    for address in addresses:
        try:
            return await download(url, address, max_bytes)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            log.debug("Cannot connect", address=address, reason=repr(error))
    raise _Unusable("no connection could be made, or its certificate is not trusted")


async def download(
    url: httpx.URL, address: str, max_bytes: int, proxy: str | None = None
) -> tuple[bytes, float]:
    """The document and how long to keep it, from the very address that was checked.

    A second look-up of the name could give another. A bare transport takes no proxy
    from the environment, follows no redirect and inflates nothing.
    """
    request = httpx.Request(
        "GET",
        url.copy_with(host=address),
        headers={"host": url.netloc.decode(), "accept": "application/json"},
        extensions={
            "sni_hostname": url.raw_host.decode(),
            "timeout": {"connect": CONNECT_TIMEOUT},
        },
    )
    async with httpx.AsyncHTTPTransport(verify=tls_context(), proxy=proxy) as transport:
        response = await transport.handle_async_request(request)
        if response.status_code != 200:
            raise _Unusable(f"the answer has the status {response.status_code}")
        body = bytearray()
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > max_bytes:
                # Breaking out would strand httpx's nested generators. The next read
                # fails instead, which unwinds them.
                await transport.aclose()
    if len(body) > max_bytes:
        raise _Unusable("the document is too large")
    return bytes(body), _lifetime(response.headers.get("cache-control", "").lower())


def _lifetime(cache_control: str) -> float:
    if "no-store" in cache_control or "no-cache" in cache_control:
        return 0
    stated = re.search(r"max-age=(\d{1,9})", cache_control)
    if stated is None:
        return KEEP_FOR
    return min(int(stated[1]), KEEP_FOR)
