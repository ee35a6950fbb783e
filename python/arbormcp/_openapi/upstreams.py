"""The HTTP clients that reach an API, over the network or in this process."""

import re
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import urljoin

from arbormcp._http.session import HTTPSession
from arbormcp._wire.errors import DefinitionError

from .loading import is_url
from .parts import Json, Unusable, list_at, object_at, text_at

MAX_SERVERS = 64

NO_SERVER = "the document gives no full URL for it. Give base_url (--base-url)"


class Upstreams:
    """One client for each base URL. Raises `DefinitionError` for a bad option.

    With an `app` or a `base_url` there is only one, whatever the document says.
    """

    def __init__(
        self, address: str, app: Any, base_url: str | None, options: Mapping[str, Any]
    ) -> None:
        self._address = address
        self._app = app
        self._options = options
        self._lifespan = None
        if app is not None:
            self._lifespan = SharedLifespan.of(app)
        self._clients: dict[str, HTTPSession] = {}
        self._only: HTTPSession | None = None
        try:
            # Also when the document is to choose, since this checks the options.
            client = self._client(base_url or "http://localhost")
        except (TypeError, ValueError) as error:
            raise DefinitionError(f"from_openapi: {error}") from None
        if app is not None or base_url:
            self._only = self._clients[""] = client

    def client_for(self, servers: list[Any]) -> HTTPSession:
        """The client for an operation with these servers. Raises `Unusable`."""
        if self._only is not None:
            return self._only
        urls = [self._url(one) for one in servers or [{}] if isinstance(one, dict)]
        url = next(filter(None, urls), None)
        if url is None:
            raise Unusable(NO_SERVER)
        if url not in self._clients:
            if len(self._clients) >= MAX_SERVERS:
                raise Unusable(f"the document names over {MAX_SERVERS} servers")
            try:
                self._clients[url] = self._client(url)
            except ValueError:
                raise Unusable(NO_SERVER) from None
        return self._clients[url]

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Holds the clients open, and the application started."""
        async with AsyncExitStack() as stack:
            if self._lifespan is not None:
                await stack.enter_async_context(self._lifespan(self._app))
            for client in self._clients.values():
                await stack.enter_async_context(client)
            yield

    def _client(self, url: str) -> HTTPSession:
        if self._lifespan is None:
            return HTTPSession(url, **self._options)
        return HTTPSession.for_app(
            self._app, state=self._lifespan.state, base_url=url, **self._options
        )

    def _url(self, server: Json) -> str | None:
        variables = object_at(server, "variables")

        def default(match: re.Match[str]) -> str:
            variable = object_at(variables, match[1])
            choices = [text_at(variable, "default"), *list_at(variable, "enum")]
            if "default" in variable:
                return str(choices[0])
            return str(next(filter(None, choices), match[0]))

        url = re.sub(r"\{([^{}]*)\}", default, text_at(server, "url") or "/")
        if is_url(self._address):
            try:
                url = urljoin(self._address, url)
            except ValueError:  # Such as a placeholder in square brackets.
                return None
        elif url.startswith("//"):
            url = f"https:{url}"
        if not is_url(url) or "{" in url:
            return None
        return url.rstrip("/")


def slashed_parameters(app: Any) -> set[tuple[str, str]]:
    """The path and the name of each `{name:path}`, which the document leaves out."""
    routes = getattr(app, "routes", ())
    # Newer versions of FastAPI keep included routers nested.
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    found = set()
    for route in flatten(routes):
        for name in re.findall(r"\{(\w+):path\}", getattr(route, "path", None) or ""):
            found.add((route.path_format, name))
    return found


class SharedLifespan:
    """Takes the place of an application's lifespan, so that it runs only once.

    A web server or another MCP server may start the same application, and the
    application's lifespan may be what starts this server. Whoever is first stops it.
    """

    def __init__(self, lifespan: Callable[[Any], AbstractAsyncContextManager[Any]]):
        self._lifespan = lifespan
        self._is_running = False
        self.state: dict[str, Any] = {}
        """What the lifespan yielded."""

    @classmethod
    def of(cls, app: Any) -> "SharedLifespan":
        current = app.router.lifespan_context
        if not isinstance(current, cls):
            current = app.router.lifespan_context = cls(current)
        return current

    @asynccontextmanager
    async def __call__(self, app: Any) -> AsyncIterator[dict[str, Any] | None]:
        if self._is_running:
            yield self.state or None
            return
        self._is_running = True
        try:
            async with self._lifespan(app) as yielded:
                self.state.update(yielded or {})
                yield yielded
        finally:
            self._is_running = False
            self.state.clear()
