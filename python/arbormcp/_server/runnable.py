"""The ways to run a `Server`: as a process, a task, an application, or by hand."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from arbormcp._log.logger import get_logger
from arbormcp._loops.current import refuse_running_loop
from arbormcp._support.log_setup import configure_default
from arbormcp._support.settings import is_set, setting
from arbormcp._transport.stdio import pipes
from arbormcp._wire.errors import Error, StartupError
from arbormcp._wire.messages import present

from .advice import warn_of_double_import
from .launch import Launcher, Plan

if TYPE_CHECKING:
    from arbormcp._transport.asgi.app import App
    from arbormcp._transport.config import HTTPConfig

log = get_logger("arbormcp")


class Runnable:
    """The half of `Server` that its launcher carries out."""

    _launcher: Launcher

    @property
    def name(self) -> str:
        """What clients know the server by."""
        return self._launcher.blueprint.options.name

    @property
    def version(self) -> str:
        """The server's own version."""
        return self._launcher.blueprint.options.version

    def run(
        self,
        transport: str | None = None,
        *,
        host: str | None = None,
        port: int | None = None,
        http: "HTTPConfig | None" = None,
        backend: str | None = None,
        announce: bool = False,
    ) -> None:
        """Serve until the end of input, SIGTERM or SIGINT, and shut down in order.

        Raises `StartupError`, or `Error` after a crash.
        """
        refuse_running_loop()
        plan = make_plan(transport, host, port, http, announce)
        backend = setting("MCP_BACKEND", backend)
        if plan.stdio:
            pipes.claim()  # For good, so that no print at exit reaches the client.
        configure_default()
        if plan.stdio and os.isatty(pipes.claim().source):
            log.info(
                "Serving %s on stdio; Ctrl-C stops it. "
                "To try it, see `arbormcp call --help`",
                self.name,
            )
        chose_transport = transport is not None or is_set("MCP_TRANSPORT")
        if (host or port) and not chose_transport:
            log.warning(
                'host= and port= are unused on stdio. For HTTP, call run("http", ...)'
            )
        warn_of_double_import(self)
        try:
            self._launcher.run(plan, backend)
        except Error as error:
            # Its message and the log have the cause. Our frames would only bury it.
            raise error.with_traceback(None) from None

    async def serve(
        self,
        transport: str | None = None,
        *,
        host: str | None = None,
        port: int | None = None,
        http: "HTTPConfig | None" = None,
        announce: bool = False,
    ) -> None:
        """`run`, inside the caller's task tree. Raises as `run` does.

        Cancelling it shuts the server down in order.
        """
        plan = make_plan(transport, host, port, http, announce)
        if plan.http is not None and plan.http.workers > 1:
            raise StartupError(
                "Several workers (MCP_WORKERS) need run(), since each is a process."
            )
        await self._launcher.serve(plan)

    def http_app(self, http: "HTTPConfig | None" = None) -> "App":
        """A plain ASGI application, for any host.

        Raises `StartupError` if authentication is neither set up nor opted out of.
        """
        return self._launcher.hosted_app(_http_config(http))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Start the server with no transport, for `handle`. Raises `StartupError`.

        Leaving the block, or cancelling it, shuts the server down in order.
        """
        async with self._launcher.running():
            yield self

    async def handle(self, message: bytes) -> bytes | None:
        """The reply to one JSON-RPC message. Raises `Error` unless the server runs.

        None for a notification, and for a request that the client cancelled. Cancelling
        this cancels the call.
        """
        engine = self._launcher.engine
        if engine is None:
            raise Error(
                "The server is not running. "
                "Call handle inside `async with server.running():`."
            )
        if self._launcher.embedder is None:
            from arbormcp._transport.memory import Connection

            self._launcher.embedder = Connection(engine)
        return await self._launcher.embedder.exchange(message)


def make_plan(
    transport: str | None,
    host: str | None,
    port: int | None,
    http: "HTTPConfig | None",
    announce: bool,
) -> Plan:
    """What to serve, by these arguments and the environment. Raises StartupError."""
    chosen = setting("MCP_TRANSPORT", transport)
    if "http" not in chosen:
        return Plan(True, None, announce)
    config = _http_config(http, **present(host=host, port=port))
    if config.workers > 1 and "stdio" in chosen:
        raise StartupError(
            "Several workers (MCP_WORKERS) cannot share stdio. Set MCP_TRANSPORT=http."
        )
    return Plan("stdio" in chosen, config, announce)


def _http_config(given: "HTTPConfig | None", **address: Any) -> "HTTPConfig":
    from arbormcp._transport.config import HTTPConfig

    if given is None:
        return HTTPConfig(**address)
    return replace(given, **address) if address else given
