"""Reads a Redis address from `MCP_STORE_URL`. Needs the redis extra.

With `rediss`, every connection has TLS and checks the host name, to the sentinels too.
"""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit

from coredis import ConnectionPool
from coredis.connection import TCPLocation

from arbormcp._log.redaction import add_secret
from arbormcp._wire.errors import StartupError

SENTINEL_PORT = 26379
REDIS_PORT = 6379

_EXAMPLES = {
    "": "redis://host:6379/0",
    "cluster": "redis+cluster://host1:6379,host2:6379",
    "sentinel": "redis+sentinel://host1:26379,host2:26379/service/0",
}


@dataclass
class Target:
    """Where Redis is, and how to connect to it.

    `pool` is never opened: it holds the first address and the connection options.
    `seeds` are the sentinels that watch `service`, or else the nodes of a cluster.
    """

    pool: ConnectionPool[Any] = field(repr=False)
    seeds: list[TCPLocation]
    service: str | None
    sentinel_login: dict[str, str | None] = field(repr=False)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.pool.connection_kwargs)

    @property
    def database(self) -> int:
        return self.options.get("db") or 0

    def __str__(self) -> str:
        return ",".join(map(str, self.seeds)) or str(self.pool.location)


def parse(url: str) -> Target:
    """Raises `StartupError`."""
    scheme, _, rest = url.partition("://")
    scheme, _, kind = scheme.partition("+")
    try:
        return _target(urlsplit(f"{scheme}://{rest}"), kind)
    except OSError as error:
        raise StartupError(
            f"Cannot load the TLS files that MCP_STORE_URL names: {error}"
        ) from None
    except (ValueError, KeyError):  # their text can quote part of the password
        raise StartupError(
            f"MCP_STORE_URL must look like {_EXAMPLES[kind]}, with any "
            "user:password@ percent-encoded before the host."
        ) from None


def _target(parts: SplitResult, kind: str) -> Target:
    query = {name: values[0] for name, values in parse_qs(parts.query).items()}
    for password in parts.password, *map(query.get, ("password", "sentinel_password")):
        add_secret(password or "")
        add_secret(unquote(password or ""))
    seeds, service = [], None
    if kind:
        login, at, hosts = parts.netloc.rpartition("@")
        addresses = [address.strip() for address in hosts.split(",")]
        port = SENTINEL_PORT if kind == "sentinel" else REDIS_PORT
        seeds = [_location(address, port) for address in addresses]
        parts = parts._replace(netloc=login + at + addresses[0])
    if kind == "sentinel":
        service, _, database = parts.path.strip("/").partition("/")
        if not service or "@" in service:
            raise ValueError
        service, parts = unquote(service), parts._replace(path=f"/{database}")
    if not _is_well_formed(parts):
        raise ValueError
    if parts.scheme == "rediss" and query.get("ssl_cert_reqs") != "none":
        # Left alone, coredis accepts a certificate for any name. An earlier value in
        # the URL wins.
        parts = parts._replace(query=f"{parts.query}&ssl_check_hostname=true")
    url = f"{parts.scheme}://{parts.netloc}{parts.path}?{parts.query}"
    pool: ConnectionPool[Any] = ConnectionPool.from_url(url, decode_components=True)
    # Sentinels have users of their own. Most have no password, or that of Redis's
    # default user, and one that has none accepts any.
    options = pool.connection_kwargs
    is_default_user = options.get("username", "default") == "default"
    sentinel_login = {
        "username": query.get("sentinel_username"),
        "password": query.get(
            "sentinel_password", options.get("password") if is_default_user else None
        ),
    }
    return Target(pool, seeds, service, sentinel_login)


def _location(address: str, default_port: int) -> TCPLocation:
    parts = urlsplit(f"//{address}")
    if not parts.hostname:
        raise ValueError
    return TCPLocation(parts.hostname, parts.port or default_port)


def _is_well_formed(parts: SplitResult) -> bool:
    """A password with a bare `/`, `?` or `#` spills into the parts after it."""
    if parts.fragment:
        return False
    if parts.scheme == "unix":
        return True
    database = parts.path.strip("/") or "0"
    return bool(parts.hostname) and database.isdecimal() and "@" not in parts.query
