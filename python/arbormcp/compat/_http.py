"""A ported server's Starlette application and request, and its HTTP settings."""

import os
import secrets
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import replace
from typing import Any

import arbormcp
from arbormcp import HTTPConfig, StartupError

from ._settings import Settings

PATH = "/mcp"
# How long open streams may delay the end of a server that uvicorn hosts.
GRACE_SECONDS = 3

Lifespan = Callable[[Any], AbstractAsyncContextManager[Any]]

Scope = MutableMapping[str, Any]

# A handler gets only headers from the core, so one of them names the whole request.
_TICKET = "x-arbormcp-compat-request"

_in_flight: dict[str, Scope] = {}


def config_of(settings: Settings, given: HTTPConfig | None) -> HTTPConfig:
    """`PORT` and `MCP_HTTP_HOST` beat the framework's defaults."""
    if given is not None:
        return given
    options: dict[str, Any] = {"sessions": not settings.stateless_http}
    if settings.host != Settings.host or "MCP_HTTP_HOST" not in os.environ:
        options["host"] = settings.host
    if settings.port != Settings.port or "PORT" not in os.environ:
        options["port"] = settings.port
    config = HTTPConfig(**options)

    security = settings.transport_security
    if security is None or not vars(security).get(
        "enable_dns_rebinding_protection", True
    ):
        return config
    hosts = _any_port(vars(security).get("allowed_hosts"))
    origins = _any_port(vars(security).get("allowed_origins"))
    return replace(
        config,
        allowed_hosts=[*config.allowed_hosts, *hosts],
        allowed_origins=[*config.allowed_origins, *origins],
    )


def starlette_app(
    native: Callable[[], Any],
    *,
    path: str,
    routes: Sequence[tuple[str, Any, dict[str, Any]]],
    middleware: Sequence[Any],
    lifespan: Lifespan,
) -> Any:
    """The custom routes, and arbormcp's own application for everything else."""
    from starlette.applications import Starlette
    from starlette.routing import Route

    path = "/" + path.strip("/")
    endpoint = _Endpoint(native)
    own = [Route(path, endpoint)]
    if path != "/":
        own.append(Route(path + "/", endpoint))
    custom = [Route(at, function, **options) for at, function, options in routes]
    app: Any = Starlette(
        routes=[*custom, *own], middleware=middleware, lifespan=lifespan
    )
    app.router.default = _NativeApp(native)  # probes, sign-in and @mcp.route
    app.state.path = path
    app.lifespan = lifespan
    return app


async def host(app: Any, config: HTTPConfig, options: dict[str, Any]) -> None:
    """Serve `app` with uvicorn, as the frameworks do, until a signal stops it."""
    import uvicorn

    if config.workers > 1:
        raise StartupError(
            "MCP_WORKERS cannot be used with custom_route, ASGI middleware or a path "
            "of your own. Use @mcp.route, or give http_app() to a host with workers."
        )
    usual: dict[str, Any] = {
        "host": config.host or "127.0.0.1",
        "port": config.port,
        "lifespan": "on",
        "log_config": None,
        "access_log": False,
        "timeout_graceful_shutdown": GRACE_SECONDS,
        "ssl_certfile": config.certfile,
        "ssl_keyfile": config.keyfile,
    }
    server = uvicorn.Server(uvicorn.Config(app, **usual | options))
    await server.serve()
    if not server.started:
        raise StartupError("The HTTP server did not start. The log says why.")


class _NativeApp:
    """arbormcp's application, for the paths that Starlette has no route for."""

    def __init__(self, native: Callable[[], Any]) -> None:
        self._native = native

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        if path.rstrip("/") == PATH:
            # The endpoint has moved, perhaps behind middleware that guards its path.
            path = "/moved"
        scope = {**scope, "path": path, "root_path": ""}
        await self._native()(scope, receive, send)


class _Endpoint(_NativeApp):
    """arbormcp's endpoint, at whatever path it is routed to."""

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        with remembered(scope) as inner:
            inner.update(path=PATH, raw_path=PATH.encode(), root_path="")
            await self._native()(inner, receive, send)


def _any_port(entries: Sequence[str] | None) -> list[str]:
    return [entry.removesuffix(":*") for entry in entries or ()]


@contextmanager
def remembered(scope: Scope) -> Iterator[Scope]:
    """A scope whose handler can read what ASGI middleware has put in this one."""
    ticket = secrets.token_hex(16)
    name = _TICKET.encode()
    headers = [header for header in scope["headers"] if header[0] != name]
    _in_flight[ticket] = scope
    try:
        yield {**scope, "headers": [*headers, (name, ticket.encode())]}
    finally:
        del _in_flight[ticket]


def headers_of(native: arbormcp.Context) -> dict[str, str]:
    """The headers that the client sent, by lower-case name."""
    headers = {name.lower(): value for name, value in native.headers.items()}
    headers.pop(_TICKET, None)
    return headers


def request_of(native: arbormcp.Context) -> Any:
    """Starlette's `Request` for a call, or None on stdio."""
    if not native.headers:
        return None
    from starlette.requests import Request

    headers = [
        (name.encode("latin-1"), value.encode("latin-1", "replace"))
        for name, value in headers_of(native).items()
    ]
    bare = {"type": "http", "method": "POST", "path": "/mcp"}
    scope = _in_flight.get(native.headers.get(_TICKET, ""), bare)
    return Request({**scope, "headers": headers})
