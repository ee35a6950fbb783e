"""Serves a ported server, with the frameworks' options in arbormcp's terms."""

import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from arbormcp import HTTPConfig, Server

from . import _http as web
from ._checks import overrides
from ._errors import log
from ._refusals import SSE
from ._registry import ComponentRegistry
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


@dataclass
class CommandLine:
    """How `arbormcp run --compat` steers a program that runs its own server."""

    transport: str | None = None
    address: dict[str, Any] = field(default_factory=dict)
    announce: bool = False
    on_start: Callable[[Server, HTTPConfig | None], None] | None = None


command_line = CommandLine()


class Runner:
    """Gathers how a server is to be served, from wherever its framework took that.

    arbormcp's transports serve it, unless it needs Starlette around them. `check`
    refuses whatever has been done to the server that cannot be honoured.
    """

    def __init__(self, registry: ComponentRegistry, check: Callable[[], None]) -> None:
        self._registry = registry
        self._server: Any = registry.server
        self._dialect = registry.dialect
        self._check = check
        self._http_config: HTTPConfig | None = None
        self._asgi_middleware: Sequence[Any] = ()
        self._uvicorn_options: dict[str, Any] | None = None
        self._announced = False
        self._built_app: Any = None

    @property
    def settings(self) -> Settings:
        """The server's, which ported code may change or replace until it runs."""
        own: Settings = self._server.settings
        return own

    def transport(self, asked: str | None) -> str:
        """The command line beats the program, which beats the environment."""
        chosen = command_line.transport or asked or os.environ.get("MCP_TRANSPORT")
        if not chosen and not self._dialect.is_sdk:
            chosen = settings.transport
        chosen = getattr(chosen, "value", chosen) or "stdio"  # it may be an Enum
        if chosen.strip().lower() == "sse":
            self._registry.refuse("The SSE transport", SSE)
            return "http"
        return str(chosen).strip().lower()

    def configure(self, options: dict[str, Any]) -> None:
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
                self._registry.refuse(f"The option {option}=", "Leave it out")

    def needs_starlette(self) -> bool:
        """Whether it has routes, middleware or a path that only Starlette can serve."""
        return bool(
            self._routes()
            or self._asgi_middleware
            or self._uvicorn_options
            or self.settings.streamable_http_path.rstrip("/") != web.PATH
            or overrides(self._server, "http_app", "streamable_http_app")
        )

    def start(self, *, http: bool) -> HTTPConfig | None:
        """The last checks, and the line that says what differs."""
        config = self._config() if http else None
        self._check()
        if command_line.on_start is not None:
            command_line.on_start(self._server, config)
        if not self._announced:
            self._announced = True
            configure_logging(self.settings.log_level)
            log.info(
                "%s runs on arbormcp as it did on %s, except that HTTP needs "
                "authentication (MCP_API_KEY, or MCP_AUTH_DISABLED=true), logs are "
                "redacted (arbormcp.logging) and calls time out (MCP_CALL_TIMEOUT)",
                self._server.name,
                self._dialect,
            )
        return config

    async def serve(self, transport: str, options: dict[str, Any]) -> None:
        """Serves on the caller's event loop until it is stopped."""
        transport = self.transport(transport)
        self.configure(options)
        if transport != "stdio" and self.needs_starlette():
            await self.serve_http()
        else:
            config = self.start(http=transport != "stdio")
            await self._server.serve(
                transport, http=config, announce=command_line.announce
            )

    async def serve_http(self) -> None:
        """Through the method that a server overrides to guard its application."""
        config = self.start(http=True)
        assert config is not None
        if self._dialect.is_sdk:
            app = self._server.streamable_http_app()
        else:
            path = self.settings.streamable_http_path
            app = self._server.http_app(
                path=path, middleware=list(self._asgi_middleware)
            )
        self._native_app()  # so that a bad setting is our error, and not uvicorn's
        await web.host(app, config, self._uvicorn_options or {})

    def app(self, middleware: Sequence[Any]) -> Any:
        """The Starlette application, with the custom routes of mounted servers too."""
        self._check()
        return web.starlette_app(
            self._native_app,
            path=self.settings.streamable_http_path,
            routes=self._routes(),
            middleware=middleware,
            lifespan=self.hosted,
        )

    @asynccontextmanager
    async def hosted(self, app: Any = None) -> AsyncIterator[None]:
        """The lifespan of that application."""
        self.start(http=True)
        async with self._native_app().lifespan():
            yield

    def _routes(self) -> list[Any]:
        members = self._registry.family()
        return [route for member in members for route in member.custom_routes]

    def _config(self) -> HTTPConfig:
        if self.settings.event_store is not None:
            self._registry.refuse(
                "event_store=", "Drop it, and give long tools task=True"
            )
        config = web.config_of(self.settings, self._http_config)
        if command_line.address:
            return replace(config, **command_line.address)
        return config

    def _native_app(self) -> Any:
        """Built late, since servers build their application even to run on stdio."""
        if self._built_app is None:
            # Starlette routes to it. No other path may lead past that middleware.
            config = replace(self._config(), path=web.PATH)
            self._built_app = Server.http_app(self._server, config)
        return self._built_app
