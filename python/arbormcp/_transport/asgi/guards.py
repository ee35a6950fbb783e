"""Host and Origin checks, which keep web pages from reaching a server through their visitor's browser."""

import re
from collections.abc import Sequence
from ipaddress import ip_address

from arbormcp._transport.config import HTTPConfig
from arbormcp._wire.headers import Headers

from .exchange import Fields, Rejection

_LOOPBACK = r"(?:(?:[a-z0-9-]+\.)*localhost|127(?:\.\d{1,3}){3}|\[::1\])"
_ANY_PORT = r"(?::\d+)?"
_HEADER_NAMES = re.compile(rb"[\w, \t-]*")
_EXPOSED = b"Mcp-Session-Id, MCP-Protocol-Version, WWW-Authenticate, Retry-After"
_ALLOWED = b"Authorization, Content-Type, Last-Event-ID, MCP-Protocol-Version, Mcp-Method, Mcp-Name, Mcp-Session-Id"


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guards:
    def __init__(self, config: HTTPConfig, *, loopback: bool) -> None:
        hosts = [_host_pattern(host) for host in config.allowed_hosts]
        origins = [_origin_pattern(origin) for origin in config.allowed_origins]
        self._cors = bool(origins)
        self._hosts = _either(hosts or [_LOOPBACK + _ANY_PORT if loopback else ".*"])
        self._origins = _either(
            origins or ["https?://" + _LOOPBACK + _ANY_PORT if loopback else "(?!)"]
        )

    def check(self, headers: Headers) -> Fields:
        """Gives the CORS headers for the response."""
        if not self._hosts.fullmatch(headers.get(b"host", b"")):
            raise Rejection(
                403, "This Host is not allowed. Add it to MCP_ALLOWED_HOSTS."
            )
        origin = headers.get(b"origin")
        if origin is None:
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
        if not self._cors:
            raise Rejection(
                403,
                "Cross-origin requests are off. Add the Origin to MCP_ALLOWED_ORIGINS.",
            )
        # Echoed, because `Mcp-Param-*` names depend on the tool.
        asked = headers.get(b"access-control-request-headers", b"").strip()
        allowed = (
            _ALLOWED + b", " + asked
            if asked and _HEADER_NAMES.fullmatch(asked)
            else _ALLOWED
        )
        return [
            (b"access-control-allow-methods", b"GET, POST, DELETE"),
            (b"access-control-allow-headers", allowed),
            (b"access-control-max-age", b"600"),
        ]


def _either(patterns: Sequence[str]) -> re.Pattern[bytes]:
    return re.compile("|".join(patterns).encode(), re.IGNORECASE)


def _authority_pattern(text: str) -> str:
    """`*.example.com` stands for any subdomain, and `:*` for any port."""
    pattern = re.escape(text.removesuffix(":*")).replace(r"\*\.", r"(?:[a-z0-9_-]+\.)+")
    return pattern + _ANY_PORT if text.endswith(":*") else pattern


def _host_pattern(host: str) -> str:
    if host == "*":
        return ".*"
    if host.count(":") > 1 and not host.startswith("["):
        host = f"[{host}]"
    return _authority_pattern(host if re.search(r":(\d+|\*)$", host) else host + ":*")


def _origin_pattern(origin: str) -> str:
    if origin == "*":
        return r"[!-~]+"
    default_port = ":443" if origin.lower().startswith("https:") else ":80"
    return _authority_pattern(origin.removesuffix(default_port))
