"""Reads `MCP_STORE_URL`. Needs the redis extra."""

from typing import Any
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit

from coredis import ConnectionPool

from arbormcp._log.redaction import add_secret
from arbormcp._wire.errors import StartupError


def parse(url: str) -> ConnectionPool[Any]:
    """A pool that is never opened, for its settings. Raises `StartupError`."""
    try:
        parts = urlsplit(url)
        options = parse_qs(parts.query)
        for password in (parts.password or "", *options.get("password", ())):
            add_secret(password)
            add_secret(unquote(password))
        if not _is_well_formed(parts):
            raise ValueError
        if parts.scheme == "rediss" and options.get("ssl_cert_reqs") != ["none"]:
            # Left alone, coredis accepts a certificate for any name. An earlier value
            # in the URL wins.
            url += "&" if parts.query else "?"
            url += "ssl_check_hostname=true"
        return ConnectionPool.from_url(url, decode_components=True)
    except OSError as error:
        raise StartupError(
            f"Cannot load the TLS files that MCP_STORE_URL names: {error}"
        ) from None
    except (ValueError, KeyError):  # their text can quote part of the password
        raise StartupError(
            "MCP_STORE_URL must look like redis://host:6379/0, with any "
            "user:password@ percent-encoded before the host."
        ) from None


def _is_well_formed(parts: SplitResult) -> bool:
    """A password with a bare `/`, `?` or `#` spills into the parts after it."""
    if parts.fragment:
        return False
    if parts.scheme == "unix":
        return True
    database = parts.path.strip("/") or "0"
    return bool(parts.hostname) and database.isdecimal() and "@" not in parts.query
