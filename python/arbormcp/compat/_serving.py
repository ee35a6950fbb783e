"""Running a ported server: the frameworks' `run` methods and HTTP applications."""

import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import anyio

from arbormcp import HTTPConfig, Server

from . import _http as web
from ._calling import Calling
from ._errors import log
from ._refusals import SSE, unsupported
from ._settings import Settings, configure_logging, settings

_RENAMED = {"path": "streamable_http_path", "stateless": "stateless_http"}
# Options about the frameworks' own output, sessions and streams.
_WITHOUT_EFFECT = frozenset(
    [
        "show_banner",
        "retry_interval",
        "session_idle_timeout",
        "max_sessions",
        "json_cancel_on_disconnect",
        "host_origin_protection",
    ]
)
_HTTP_BUILDERS = ("http_app", "streamable_http_app")


@dataclass
class CommandLine:
    """How `arbormcp run --compat` steers a program that runs its own server."""

    transport: str | None = None
    address: dict[str, Any] = field(default_factory=dict)
    announce: bool = False
    on_start: Callable[[Server, HTTPConfig | None], None] | None = None


command_line = CommandLine()


class Serving(Calling):
    """arbormcp's transports serve it, unless it needs Starlette around them."""

    settings: Settings
    _http_config: HTTPConfig | None = None
    _asgi_middleware: Sequence[Any] = ()
    _uvicorn_options: dict[str, Any] | None = None
    _custom_routes: Sequence[Any] = ()
    _announced = False
    _built_app: Any = None

    def custom_route(
        self,
        path: str,
        methods: Sequence[str],
        name: str | None = None,
        include_in_schema: bool = True,
    ) -> Callable[[Any], Any]:
        """Declare a Starlette endpoint. As before, it needs no authentication."""

        def decorate(function: Any) -> Any:
            options = {
                "methods": methods,
                "name": name,
                "include_in_schema": include_in_schema,
            }
            self._custom_routes = [*self._custom_routes, (path, function, options)]
            return function

        return decorate

    def run(self, transport: str | None = None, *unused: Any, **options: Any) -> None:
        """Serve until stopped. Takes the framework's options, and `Server.run`'s."""
        native = {
            key: options.pop(key) for key in ("backend", "announce") if key in options
        }
        transport = self._transport(transport)
        runners = (
            "run_async",
            "run_stdio_async",
            "run_http_async",
            "run_streamable_http_async",
        )
        if any(self._overrides(name, Serving) for name in runners):
            anyio.run(partial(self.run_async, transport, **options))
            return
        self._configure(options)
        if transport != "stdio" and self._needs_starlette():
            anyio.run(self._serve_http)
            return
        if command_line.announce:
            native["announce"] = True
        config = self._start(http=transport != "stdio")
        Server.run(self, transport, http=config, **native)

    async def run_async(
        self, transport: str | None = None, *unused: Any, **options: Any
    ) -> None:
        """`run`, inside the caller's event loop."""
        if self._transport(transport) == "stdio":
            self._configure(options)
            await self.run_stdio_async()
        elif self._dialect.is_sdk:
            await self.run_streamable_http_async(**options)
        else:
            await self.run_http_async(**options)

    async def run_stdio_async(self, *unused: Any, **options: Any) -> None:
        """Serve stdio on the caller's event loop."""
        await self._serve("stdio", options)

    async def run_http_async(self, *unused: Any, **options: Any) -> None:
        """Serve HTTP on the caller's event loop. It needs authentication."""
        await self._serve(options.pop("transport", "http"), options)

    run_streamable_http_async = run_http_async

    async def run_sse_async(self, *unused: Any, **options: Any) -> None:
        """Refused: the SSE transport is not offered."""
        await self._serve("sse", options)

    def http_app(  # type: ignore[override]
        self,
        path: str | HTTPConfig | None = None,
        middleware: Sequence[Any] | None = None,
        json_response: bool | None = None,
        stateless_http: bool | None = None,
        transport: str = "http",
        event_store: Any = None,
        retry_interval: int | None = None,
        host_origin_protection: Any = None,
        **options: Any,
    ) -> Any:
        """A Starlette application. Without authentication, it fails to start."""
        if transport == "sse":
            self.sse_app()
        if isinstance(path, HTTPConfig):
            path, options["http"] = None, path
        options.update(
            path=path, stateless_http=stateless_http, event_store=event_store
        )
        self._configure(options)
        return self._app(middleware or ())

    def streamable_http_app(self, **options: Any) -> Any:
        """As `http_app`."""
        middleware = options.pop("middleware", None)
        self._configure(options)
        return self._app(middleware or ())

    def sse_app(self, *args: Any, **options: Any) -> NoReturn:
        """Refused: the SSE transport is not offered."""
        raise unsupported("The SSE transport", SSE)

    @property
    def session_manager(self) -> Any:
        """For a host's lifespan: `async with mcp.session_manager.run():`."""
        return SimpleNamespace(run=self._hosted)

    def _check(self) -> None:
        """Refuse whatever has been done to the server that cannot be honoured."""

    def _transport(self, asked: str | None) -> str:
        chosen = command_line.transport or asked or os.environ.get("MCP_TRANSPORT")
        if not chosen and not self._dialect.is_sdk:
            chosen = settings.transport
        chosen = getattr(chosen, "value", chosen) or "stdio"  # it may be an Enum
        if chosen.strip().lower() == "sse":
            self._refuse("The SSE transport", SSE)
            return "http"
        return str(chosen).strip().lower()

    def _configure(self, options: dict[str, Any]) -> None:
        """Take in the options that the frameworks accept in one place or another."""
        for option, value in options.items():
            option = _RENAMED.get(option, option)
            if value is None or option in _WITHOUT_EFFECT:
                continue
            if option == "http":
                self._http_config = value
            elif option == "middleware":
                self._asgi_middleware = value
            elif option == "uvicorn_config":
                self._uvicorn_options = value
            elif option in ("allowed_hosts", "allowed_origins"):
                security = self.settings.transport_security or SimpleNamespace()
                setattr(security, option, value)
                self.settings.transport_security = security
            elif hasattr(self.settings, option):
                setattr(self.settings, option, value)
            else:
                self._refuse(f"The option {option}=", "Leave it out")

    def _needs_starlette(self) -> bool:
        return bool(
            self._routes()
            or self._asgi_middleware
            or self._uvicorn_options
            or self.settings.streamable_http_path.rstrip("/") != web.PATH
            or any(self._overrides(name, Serving) for name in _HTTP_BUILDERS)
        )

    def _routes(self) -> list[Any]:
        members = [one for one in self._family() if isinstance(one, Serving)]
        return [route for member in members for route in member._custom_routes]

    def _config(self) -> HTTPConfig:
        if self.settings.event_store is not None:
            self._refuse("event_store=", "Drop it, and give long tools task=True")
        config = web.config_of(self.settings, self._http_config)
        if command_line.address:
            return replace(config, **command_line.address)
        return config

    def _start(self, *, http: bool) -> HTTPConfig | None:
        """The last checks, and the line that says what differs."""
        config = self._config() if http else None
        self._check()
        if command_line.on_start is not None:
            command_line.on_start(self, config)
        if not self._announced:
            self._announced = True
            configure_logging(self.settings.log_level)
            log.info(
                "%s runs on arbormcp as it did on %s, except that HTTP needs "
                "authentication (MCP_API_KEY, or MCP_AUTH_DISABLED=true), logs are "
                "redacted (arbormcp.logging) and calls time out (MCP_CALL_TIMEOUT)",
                self.name,
                self._dialect,
            )
        return config

    async def _serve(self, transport: str, options: dict[str, Any]) -> None:
        transport = self._transport(transport)
        self._configure(options)
        if transport != "stdio" and self._needs_starlette():
            await self._serve_http()
        else:
            config = self._start(http=transport != "stdio")
            await self.serve(transport, http=config, announce=command_line.announce)

    async def _serve_http(self) -> None:
        """Through the method that a server overrides to guard its application."""
        config = self._start(http=True)
        assert config is not None
        if self._dialect.is_sdk:
            app = self.streamable_http_app()
        else:
            path = self.settings.streamable_http_path
            app = self.http_app(path=path, middleware=list(self._asgi_middleware))
        self._native_app()  # so that a bad setting is our error, and not uvicorn's
        await web.host(app, config, self._uvicorn_options or {})

    def _app(self, middleware: Sequence[Any]) -> Any:
        self._check()
        return web.starlette_app(
            self._native_app,
            path=self.settings.streamable_http_path,
            routes=self._routes(),
            middleware=middleware,
            lifespan=self._hosted,
        )

    @asynccontextmanager
    async def _hosted(self, app: Any = None) -> AsyncIterator[None]:
        self._start(http=True)
        async with self._native_app().lifespan():
            yield

    def _native_app(self) -> Any:
        """Built late, since servers build their application even to run on stdio."""
        if self._built_app is None:
            self._built_app = Server.http_app(self, self._config())
        return self._built_app
