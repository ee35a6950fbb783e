"""Host and Origin checks.

They keep web pages from reaching a server through their visitor's browser.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from arbormcp._transport.config import HTTPConfig
from arbormcp._wire.headers import Headers

from .exchange import Fields, Rejection

_LOOPBACK = r"(?:(?:[a-z0-9-]+\.)*localhost|127(?:\.\d{1,3}){3}|\[::1\])"
_ANY_PORT = r"(?::\d+)?"
_ANYTHING = ".*"
_NOTHING = "(?!)"
_HEADER_NAMES = re.compile(rb"[\w, \t-]*")
_EXPOSED = b"Mcp-Session-Id, MCP-Protocol-Version, WWW-Authenticate, Retry-After"
_ALLOWED = (
    b"Authorization, Content-Type, Last-Event-ID, MCP-Protocol-Version, Mcp-Method, "
    b"Mcp-Name, Mcp-Session-Id"
)


class HostAndOriginCheck:
    """Refuses DNS rebinding and foreign origins, and writes the CORS headers.

    `loopback` says that the server listens on this machine only.
    """

    def __init__(self, config: HTTPConfig, *, loopback: bool) -> None:
        default_host, default_origin = _ANYTHING, _NOTHING
        if loopback:
            default_host = _LOOPBACK + _ANY_PORT
            default_origin = "https?://" + default_host
        hosts = [_host_pattern(host) for host in config.allowed_hosts]
        origins = [_origin_pattern(origin) for origin in config.allowed_origins]
        self._cors = bool(origins)
        self._match_host = lru_cache(16)(_either(hosts or [default_host]).fullmatch)
        self._origins = _either(origins or [default_origin])

    def check(self, headers: Headers, *, own_origin: bool = False) -> Fields:
        """Gives the CORS headers for the response, or raises a 403 `Rejection`.

        `own_origin` says that the request comes from one of the server's own pages.
        """
        if not self._match_host(headers.get(b"host", b"")):
            raise Rejection(
                403, "This Host is not allowed. Add it to MCP_ALLOWED_HOSTS."
            )
        origin = headers.get(b"origin")
        if origin is None or own_origin:
            return []
        if not self._origins.fullmatch(origin):
            raise Rejection(
                403, "This Origin is not allowed. Add it to MCP_ALLOWED_ORIGINS."
            )
        if not self._cors:
            return []
        return [
            (b"access-control-allow-origin", origin),
            (b"access-control-expose-headers", _EXPOSED),
            (b"vary", b"Origin"),
        ]

    def preflight(self, headers: Headers) -> Fields:
        """The further headers that answer a CORS preflight which has passed `check`."""
        if not self._cors:
            raise Rejection(
                403,
                "Cross-origin requests are off. Add the Origin to MCP_ALLOWED_ORIGINS.",
            )
        allowed = _ALLOWED
        # Echoed, because `Mcp-Param-*` names depend on the tool.
        asked = headers.get(b"access-control-request-headers", b"").strip()
        if asked and _HEADER_NAMES.fullmatch(asked):
            allowed += b", " + asked
        return [
            (b"access-control-allow-methods", b"GET, POST, DELETE, PUT, PATCH"),
            (b"access-control-allow-headers", allowed),
            (b"access-control-max-age", b"600"),
        ]


def _either(patterns: Sequence[str]) -> re.Pattern[bytes]:
    return re.compile("|".join(patterns).encode(), re.IGNORECASE)


def _authority_pattern(text: str) -> str:
    """`*.example.com` stands for any subdomain, and `:*` for any port."""
    pattern = re.escape(text.removesuffix(":*"))
    pattern = pattern.replace(r"\*\.", r"(?:[a-z0-9_-]+\.)+")
    if text.endswith(":*"):
        return pattern + _ANY_PORT
    return pattern


def _host_pattern(host: str) -> str:
    if host == "*":
        return _ANYTHING
    is_bare_ipv6 = host.count(":") > 1 and not host.startswith("[")
    if is_bare_ipv6:
        host = f"[{host}]"
    if not re.search(r":(\d+|\*)$", host):
        host += ":*"
    return _authority_pattern(host)


def _origin_pattern(origin: str) -> str:
    if origin == "*":
        return r"[!-~]+"
    # Browsers leave the default port out.
    if origin.lower().startswith("https:"):
        return _authority_pattern(origin.removesuffix(":443"))
    return _authority_pattern(origin.removesuffix(":80"))
