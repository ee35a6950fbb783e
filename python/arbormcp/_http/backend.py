"""What a backend is: the part that makes one exchange with one origin.

Retries, redirects and the wording of errors are the session's, so that they are the
same on every backend.
"""

import socket
import ssl
import zlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from ipaddress import ip_address, ip_network
from typing import Protocol, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx
from msgspec import Struct

from arbormcp._wire.errors import StartupError

from .reply import Listener, Reader, Reply, Stream

T = TypeVar("T")

CONNECT_SECONDS = 10.0  # leaves time to try again; a call's total bounds all the rest
IDLE_SECONDS = 4.0  # uvicorn and Node close at five, which a request must not race

# TCP keep-alive: a connection that died in silence is noticed within two minutes.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 3}
SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _KEEP_ALIVE.items()
    if hasattr(socket, name)
]

# As people write them. httpx has the proxy resolve names, which `socks5h` asks for.
_PROXY_SCHEMES = {"": "http", "http": "http", "https": "https"} | dict.fromkeys(
    ("socks", "socks5", "socks5h"), "socks5"
)

OnChunk = Callable[[str, bytes], Awaitable[None]]


class Request(Struct):
    """A request as it is sent: an escaped URL, and headers with lower-case names.

    `on_chunk` is given a successful answer's content type and each piece of its body,
    as that arrives.
    """

    method: str
    url: str
    headers: dict[str, str]
    body: bytes
    on_chunk: OnChunk | None = None

    def listener(self, status: int, kind: str, encoding: str) -> Listener | None:
        """What to call with each piece of an answer of this content type, if any."""
        if not self.on_chunk or status >= 300 or encoding:
            return None
        return partial(self.on_chunk, kind)


class ConnectionOptions(Struct, frozen=True):
    """How to reach an origin, and how much to take from it."""

    tls: ssl.SSLContext
    proxy: str | None
    max_connections: int
    max_bytes: int


class NetworkFailure(Exception):
    """An exchange broke off. The library's own error is the cause."""

    def __init__(self, *, was_connected: bool, retryable: bool = True) -> None:
        super().__init__()
        self.was_connected = was_connected
        self.retryable = retryable


class Unreadable(NetworkFailure):
    """aiohttp's parser refused an answer, which httpx's may take."""


class HTTPBackend(Protocol):
    """A cancelled exchange closes its connection, and one still queued is not sent."""

    async def send(self, request: Request, seconds: float) -> Reply:
        """Raises `NetworkFailure`, `zlib.error`, or `TimeoutError` after `seconds`."""

    async def stream(self, request: Request, read: Reader[T]) -> T:
        """What `read` makes of the answer, with no limit of time or size.

        Raises `NetworkFailure`. If `read` stops early, the connection is closed.
        """

    async def aclose(self) -> None:
        """Closes every connection. Called once no exchange is under way."""


async def read_reply(request: Request, max_bytes: int, stream: Stream) -> Reply:
    """The whole answer, without its content encoding."""
    encoding = stream.content_encoding
    listener = request.listener(stream.status, stream.content_type, encoding)
    body = await stream.read(max_bytes, listener)
    if body and encoding:
        body = inflate(body, encoding, max_bytes)
    return Reply(request.url, stream.status, stream.raw_headers, body)


def cause_of(error: BaseException) -> BaseException | None:
    """What says why. httpx and trio wrap the reason in errors with no text."""
    cause = error.__cause__
    while cause is not None and not str(cause):
        cause = cause.__cause__ or cause.__context__
    return cause


def proxy_for(origin: str) -> str | None:
    """The proxy that the environment names for this origin. Raises `StartupError`."""
    url = urlsplit(origin)
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.netloc):
        return None
    if _is_in_networks(url.hostname or "", proxies.get("no", "")):
        return None
    scheme, _, address = proxy.strip().rpartition("://")
    if scheme.lower() not in _PROXY_SCHEMES or not _is_address(address):
        raise StartupError(
            f"The proxy in {url.scheme.upper()}_PROXY or ALL_PROXY must be an http, "
            "https or socks5 URL, with any /, ? or # in its password percent-encoded."
        )
    return f"{_PROXY_SCHEMES[scheme.lower()]}://{address}"


def _is_address(address: str) -> bool:
    """A library's error would quote the part of a password that it took for a port."""
    try:
        parts = urlsplit("//" + address)
        is_cut = address.count("@") > parts.netloc.count("@")
        return bool(parts.hostname) and parts.port != 0 and not is_cut
    except ValueError:
        return False


def _is_in_networks(host: str, no_proxy: str) -> bool:
    """Whether NO_PROXY has an entry such as 10.0.0.0/8 or ::1, which urllib misses."""
    for entry in no_proxy.replace(",", " ").split():
        with suppress(ValueError):  # The host or the entry is a name.
            if ip_address(host) in ip_network(entry.strip("[]"), strict=False):
                return True
    return False


def tls_for(origin: str, verify: ssl.SSLContext | bool) -> ssl.SSLContext:
    """One context for all connections, since loading certificates is slow."""
    if not origin.startswith("https:"):
        return httpx.create_ssl_context(verify=False)
    if isinstance(verify, ssl.SSLContext):
        return verify
    try:
        return httpx.create_ssl_context(verify=verify)
    except OSError as error:
        raise StartupError(
            f"Cannot load the certificates to trust ({error.strerror}). "
            "Check SSL_CERT_FILE."
        ) from None


def inflate(body: bytes, encoding: str, max_bytes: int) -> bytes | None:
    """The body without its content encoding, or `None` if that is over the limit."""
    if not body or encoding.lower() not in ("gzip", "deflate"):
        return body
    # The libraries would inflate without limit, and a kilobyte can hold a megabyte.
    inflater = zlib.decompressobj(_window_bits(body, encoding))
    inflated = inflater.decompress(body, max_bytes + 1)
    if len(inflated) > max_bytes:
        return None
    if not inflater.eof or inflater.unused_data.startswith(b"\x1f\x8b"):
        raise zlib.error("the compressed body is cut short, or is in several parts")
    return inflated


def _window_bits(body: bytes, encoding: str) -> int:
    """zlib's word for the wrapper. Some servers send `deflate` with none (RFC 9110)."""
    has_wrapper = body.startswith(b"\x1f\x8b") or (
        body[0] & 0x0F == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0
    )
    if encoding.lower() == "deflate" and not has_wrapper:
        return -zlib.MAX_WBITS
    return zlib.MAX_WBITS | 32
