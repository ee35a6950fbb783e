"""Which URLs may name an issuer, a resource or an endpoint."""

from urllib.parse import SplitResult, urlsplit

from arbormcp._support.urls import is_loopback


def web_address(text: str) -> SplitResult | None:
    """The parts of an HTTP or HTTPS URL that has no credentials and no fragment."""
    # A browser reads a backslash as a slash, and so would see another host than we do.
    if not text.isprintable() or any(character in text for character in " #\\"):
        return None
    try:
        url = urlsplit(text)
        port = url.port
    except ValueError:
        return None
    if url.scheme not in ("http", "https") or not url.hostname:
        return None
    if port == 0 or "@" in url.netloc:
        return None
    return url


def is_secure(text: str) -> bool:
    """Whether it is an HTTPS URL, or an HTTP one that stays on this machine."""
    url = web_address(text)
    if url is None:
        return False
    return url.scheme == "https" or is_loopback(url.hostname or "")


def application_url(resource: str, root_path: str) -> str:
    """The public URL below which an application mounted at `root_path` answers."""
    url = urlsplit(resource)
    path = url.path.rstrip("/")
    if path.endswith(root_path + "/mcp"):
        path = path.removesuffix("/mcp")
    elif not path.endswith(root_path):  # if it does, the mount is itself the endpoint
        path = root_path
    return f"{url.scheme}://{url.netloc}{path}"
