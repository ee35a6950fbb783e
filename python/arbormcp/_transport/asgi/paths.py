"""Where the endpoint is, and what a request's path means below a public prefix."""

from collections.abc import Callable
from urllib.parse import unquote, urlsplit

from arbormcp._support.urls import OAUTH_PATH, OPENID_PATH

from .exchange import HTTPExchange

USUAL_PATH = "/mcp"


class Paths:
    """A gateway may keep the public URL's prefix or strip it, so both are understood.

    `chosen` is the operator's setting, and then the only path of the endpoint.
    `resource` is the public URL that sign-in was given.
    """

    def __init__(self, chosen: str | None, resource: str | None) -> None:
        public = USUAL_PATH
        if resource is not None:
            public = unquote(urlsplit(resource).path).rstrip("/") or "/"
        self.endpoint = chosen or public
        self.mounted = chosen or USUAL_PATH  # Below a mount point.
        # `direct` is always the endpoint. A route may have a path of `_shared` too.
        self.direct = {self.mounted}
        self._shared: set[str] = set()
        if chosen is None and public.endswith(USUAL_PATH):
            self.direct.add(public)
        elif chosen is None:
            self._shared = {public, "/"}  # A gateway may strip all of it.
        self._is_chosen = chosen is not None
        prefixes = {
            path.removesuffix(USUAL_PATH).rstrip("/")
            for path in (self.endpoint, public)
        }
        self._prefixes = sorted(prefixes - {""}, key=len, reverse=True)
        # By RFC 8414, an issuer's path comes after the well-known one.
        self._well_known = {
            place + prefix: place
            for place in (OAUTH_PATH, OPENID_PATH)
            for prefix in self._prefixes
        }

    def resolve(
        self,
        exchange: HTTPExchange,
        *,
        is_own: Callable[[str], bool],
        has_route: Callable[[str], bool],
    ) -> str | None:
        """The path with no mount point and no prefix, or None for the endpoint.

        `is_own` knows the paths of probes and sign-in, which come before a route whose
        variables match. A route on the path as it arrived comes before all else.
        """
        root = exchange.scope.get("root_path", "").rstrip("/")
        whole: str = exchange.scope["path"].rstrip("/")
        path = whole.removeprefix(root) or "/"
        if path in self.direct or whole in self.direct:
            return None
        if root and path == "/" and not self._is_chosen:  # It is the mount itself.
            return None
        if path in self._shared or whole in self._shared:
            return path if has_route(path) and not _speaks_mcp(exchange) else None
        if is_own(path):
            return path
        for prefix in self._prefixes:
            if path.startswith(prefix + "/"):
                below = path.removeprefix(prefix)
                if is_own(below) or not has_route(path):
                    return below
        return self._well_known.get(path, path)


def _speaks_mcp(exchange: HTTPExchange) -> bool:
    """Tells a client from a browser or a webhook, where a route shares the path."""
    headers = exchange.raw_headers
    return (
        b"text/event-stream" in headers.get(b"accept", b"")
        or b"mcp-protocol-version" in headers
        or b"mcp-session-id" in headers
    )
