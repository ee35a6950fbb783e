"""The HTTP sessions that reach an API, over the network or in this process."""

import re
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    suppress,
)
from functools import partial
from typing import Any
from urllib.parse import urljoin

from arbormcp._core.call.context import Context
from arbormcp._http.session import HTTPSession
from arbormcp._support.urls import origin_of
from arbormcp._wire.errors import DefinitionError, StartupError
from arbormcp._wire.messages import Json

from .credentials import variable_of_api
from .loading import is_url
from .parts import Unusable, list_at, object_at, text_at

MAX_SERVERS = 64

_NO_HOST = "http://localhost"  # What an application in this process takes itself for.
_RELATIVE_PATH = re.compile(r"\.?/(?!/)[^{}?#]*")

NO_SERVER = "the document gives no full URL for it. Give base_url (--base-url)"


class Upstreams:
    """One HTTP session for each base URL. Raises `DefinitionError` for a bad option.

    `address` is the document's own URL. With an `app` or a `base_url`, every request
    goes there, whatever hosts the document names.
    """

    def __init__(
        self,
        title: str,
        address: str,
        app: Any,
        base_url: str | None,
        options: Mapping[str, Any],
    ) -> None:
        self._title = title
        self._address = address
        self._app = app
        self._base_url = base_url
        self._options = options
        self._lifespan = None if app is None else SharedLifespan.of(app)
        self._sessions: dict[str, HTTPSession] = {}
        self._origins: dict[str, set[str]] = {}  # Where each variable's secret goes.
        try:
            # Also when the document is to choose, since this checks the options.
            self._session(self._below_base_url("") or _NO_HOST)
        except (TypeError, ValueError) as error:
            raise DefinitionError(f"from_openapi: {error}") from None

    def session_for(self, servers: list[Any], variables: Iterable[str]) -> HTTPSession:
        """The session for an operation with these servers. Raises `Unusable`.

        `variables` are those of the environment whose secrets the operation sends.
        """
        url = self._url_for(_urls(servers))
        if url not in self._sessions:
            if len(self._sessions) >= MAX_SERVERS:
                raise Unusable(f"the document names over {MAX_SERVERS} servers")
            try:
                self._sessions[url] = self._session(url)
            except ValueError:
                raise Unusable(NO_SERVER) from None
        if self._app is None:
            for variable in variables:
                self._origins.setdefault(variable, set()).add(origin_of(url))
        return self._sessions[url]

    def is_elsewhere(self, servers: list[Any], of_document: list[Any]) -> bool:
        """Whether an operation's server is at another origin than the document's."""
        if of_document and servers != of_document:
            with suppress(Unusable, ValueError):  # Either may be no full URL.
                own, usual = map(self._url_for, map(_urls, (servers, of_document)))
                return origin_of(own) != origin_of(usual)
        return False

    def path_advice(self, servers: list[Any]) -> str:
        """For a 404: the path of the document's server, if `base_url` leaves it out."""
        if self._app is not None or not self._base_url or _path_of(self._base_url):
            return ""
        url = _urls(servers)[0]
        if not is_url(url) or not _path_of(url):
            return ""
        return (
            f"base_url leaves out {_path_of(url)}, the path of the document's server."
        )

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Holds the sessions open, and the application started."""
        async with AsyncExitStack() as stack:
            # Nothing is awaited between these two, so no other import opens between.
            self._refuse_shared_secrets()
            _open_upstreams.append(self)
            stack.callback(_open_upstreams.remove, self)
            if self._lifespan is not None:
                await stack.enter_async_context(self._lifespan(self._app))
            for session in self._sessions.values():
                await stack.enter_async_context(session)
            yield

    def _refuse_shared_secrets(self) -> None:
        """A variable does not say which API it is for, so only one may have it."""
        for other in _open_upstreams:
            for variable, origins in self._origins.items():
                if other._origins.get(variable, origins) != origins:
                    raise StartupError(
                        f"{variable} would be sent both to {other._title!r} and to "
                        f"{self._title!r}, which are at different origins. Rename it "
                        f"to {variable_of_api(variable, other._title)} or "
                        f"{variable_of_api(variable, self._title)}, or give "
                        "credentials=."
                    )

    def _session(self, url: str) -> HTTPSession:
        if self._lifespan is None:
            return HTTPSession(url, **self._options)
        return HTTPSession.for_app(
            partial(_call_as_caller, self._app),
            state=self._lifespan.state,
            base_url=url,
            **self._options,
        )

    def _url_for(self, urls: list[str]) -> str:
        if self._app is not None:
            return self._base_url or _NO_HOST
        if self._base_url:
            return self._below_base_url(urls[0])
        for url in urls:
            with suppress(ValueError):  # Such as a placeholder in square brackets.
                if is_url(self._address):
                    url = urljoin(self._address, url)
                elif url.startswith("//"):
                    url = f"https:{url}"
                if is_url(url) and "{" not in url:
                    return url.rstrip("/")
        raise Unusable(NO_SERVER)

    def _below_base_url(self, server: str) -> str:
        """A `base_url` with no path takes that of a server with no host."""
        base_url = self._base_url or ""
        base, mark, query = base_url.strip().partition("?")
        if _path_of(base) == "/.":  # How to ask for the root itself.
            return base.rstrip("/.") + mark + query
        if not base or _path_of(base) or not _RELATIVE_PATH.fullmatch(server):
            return base_url
        return base.rstrip("/") + server.removeprefix(".").rstrip("/") + mark + query


# Those of every running server of this process, which all read one environment.
_open_upstreams: list[Upstreams] = []


def _urls(servers: list[Any]) -> list[str]:
    """The URL of each server, with its variables at their defaults. Never empty."""
    return [_url(one) for one in servers if isinstance(one, dict)] or ["/"]


def _url(server: Json) -> str:
    variables = object_at(server, "variables")

    def default(match: re.Match[str]) -> str:
        variable = object_at(variables, match[1])
        choices = [text_at(variable, "default"), *list_at(variable, "enum")]
        if "default" in variable:
            return str(choices[0])
        return str(next(filter(None, choices), match[0]))

    return re.sub(r"\{([^{}]*)\}", default, text_at(server, "url") or "/")


def _path_of(url: str) -> str:
    """Without a final slash. Unlike `urlsplit`, it takes a placeholder for a host."""
    rest = url.strip().partition("?")[0].partition("://")[2]
    return "".join(rest.partition("/")[1:]).rstrip("/")


async def _call_as_caller(app: Any, scope: Json, receive: Any, send: Any) -> None:
    """Calls an ASGI application, in which `request.user` is the caller's principal."""
    scope["user"] = Context.current().principal
    await app(scope, receive, send)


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
