"""OAuth's well-known paths, and the origins and hosts to which a secret may go."""

from ipaddress import ip_address
from urllib.parse import urlsplit

OAUTH_PATH = "/.well-known/oauth-authorization-server"
OPENID_PATH = "/.well-known/openid-configuration"
RESOURCE_PATH = "/.well-known/oauth-protected-resource"

_DEFAULT_PORTS = {"http": 80, "https": 443}


def origin_of(url: object) -> str:
    """The origin of a URL (RFC 6454), given as text or as an `httpx.URL`.

    It is written as a browser writes it: in lower case, without a default port, and
    without a user or password. Raises `ValueError` for a malformed host, with a text
    that does not quote the URL.
    """
    try:
        parts = urlsplit(str(url).strip())
    except ValueError:
        raise ValueError("This is not a valid URL.") from None
    host = parts.netloc.rpartition("@")[2].lower()
    if parts.scheme in _DEFAULT_PORTS:
        host = host.removesuffix(f":{_DEFAULT_PORTS[parts.scheme]}")
    return f"{parts.scheme}://{host}"


def host_and_port(origin: str) -> tuple[str, int]:
    """Where the server of an `http` or `https` origin listens."""
    parts = urlsplit(origin)
    return parts.hostname or "", parts.port or _DEFAULT_PORTS[parts.scheme]


def is_loopback(host: str) -> bool:
    """Whether a host name or IP address is this machine's own."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
