"""Runs the ASGI application on hypercorn or uvicorn, inside the server's task tree."""

import logging
import socket
import ssl
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any
from wsgiref.handlers import format_date_time

import anyio

from arbormcp._core.engine.engine import FLUSH_SECONDS, Engine
from arbormcp._log.logger import get_logger
from arbormcp._loops.current import running_asyncio
from arbormcp._support.tuning import limit_read_size
from arbormcp._transport.asgi.app import App
from arbormcp._transport.asgi.exchange import Fields, Receive, Scope, Send
from arbormcp._transport.config import HTTPConfig
from arbormcp._wire.errors import StartupError, missing_extra

from .hypercorn_idle_fix import (
    end_idle_waits_on_asyncio,
    end_idle_waits_on_trio,
    keep_ending_idle_waits,
)
from .listener import (
    BACKLOG,
    abort_connections,
    skip_tls_close_wait,
    url,
)

# Past the 60 s of common load balancers, which else reuse a connection as it closes.
IDLE_SECONDS = 75

log = get_logger("arbormcp")

Trigger = Callable[[], Awaitable[None]]


def choose_http_server(config: HTTPConfig) -> str:
    """The one that is named, or else the fastest that can serve."""
    if config.server is None:
        # Over TLS a client may ask for HTTP/2, which only hypercorn speaks.
        suits_uvicorn = config.certfile is None and _has_fast_server()
        return "uvicorn" if suits_uvicorn else "hypercorn"
    if config.server == "uvicorn" and find_spec("uvicorn") is None:
        raise StartupError(missing_extra("MCP_HTTP_SERVER=uvicorn", "fast"))
    return config.server


def _has_fast_server() -> bool:
    if not (find_spec("uvicorn") and find_spec("httptools")):
        return False
    import uvicorn

    # One that another package brought may be older than `fast` allows, which is 0.29.
    return hasattr(uvicorn.Server, "capture_signals")


async def serve_http(
    app: App, config: HTTPConfig, listener: socket.socket, engine: Engine
) -> None:
    """Serve until the engine has drained.

    The listener stays open meanwhile, so that /readyz can say so and answers can still
    arrive. A worker closes it at once, which leaves new connections to the others.
    """
    address = listener.getsockname()[:2]
    closing = engine.stopping if config.workers > 1 else engine.drained

    async def abort_after_deadline() -> None:
        await engine.drained.wait()
        await anyio.sleep_until(
            max(engine.deadline, anyio.current_time() + FLUSH_SECONDS)
        )
        abort_connections(address)

    server = choose_http_server(config)
    endpoint = url(config, listener, app._paths.endpoint)
    log.info("Serving %s at %s", engine.options.name, endpoint)
    # Shielded: both servers misbehave when cancelled, and the trigger always comes.
    with anyio.CancelScope(shield=True):
        async with anyio.create_task_group() as group:
            group.start_soon(abort_after_deadline)
            serve = _uvicorn if server == "uvicorn" else _hypercorn
            await serve(app, config, listener, closing.wait, engine)
            group.cancel_scope.cancel()


async def _hypercorn(
    app: App,
    config: HTTPConfig,
    listener: socket.socket,
    trigger: Trigger,
    engine: Engine,
) -> None:
    from hypercorn.config import Config, Sockets

    class Settings(Config):
        def create_sockets(self) -> Sockets:
            if self.ssl_enabled:
                return Sockets([listener], [], [])
            return Sockets([], [listener], [])

        def create_ssl_context(self) -> ssl.SSLContext | None:
            context = super().create_ssl_context()
            return context and skip_tls_close_wait(context)

        def response_headers(self, protocol: str) -> Fields:
            fields = [(b"date", _date(int(time.time())))]
            if engine.draining and protocol == "h11":
                fields.append((b"connection", b"close"))
            return fields

    settings = Settings()
    settings.backlog = BACKLOG
    settings.errorlog = logging.getLogger("hypercorn.error")
    settings.errorlog.setLevel(logging.WARNING)
    settings.graceful_timeout = engine.limits.grace_period + 3 * FLUSH_SECONDS
    # On HTTP/2 the request past this limit would fail.
    settings.keep_alive_max_requests = sys.maxsize
    settings.keep_alive_timeout = IDLE_SECONDS
    if config.certfile is not None:
        settings.certfile = str(config.certfile)
        settings.keyfile = str(config.keyfile or config.certfile)

    requests = 0

    async def without_lifespan(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal requests
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})
            return
        requests += 1
        try:
            await app(scope, receive, send)
        finally:
            requests -= 1

    async def stop_when_quiet(scope: anyio.CancelScope) -> None:
        """On trio, a connection that gets a request as it closes waits for ever."""
        await engine.drained.wait()
        while not scope.cancel_called:
            await anyio.sleep(FLUSH_SECONDS)
            if not requests:
                scope.cancel()

    serve: Any
    async with anyio.create_task_group() as group:
        if running_asyncio():
            from hypercorn.asyncio import serve

            group.start_soon(
                keep_ending_idle_waits, partial(end_idle_waits_on_asyncio, settings)
            )
            listener = limit_read_size(listener)
        else:
            from hypercorn.trio import serve
            from trio.lowlevel import current_task

            group.start_soon(
                keep_ending_idle_waits, partial(end_idle_waits_on_trio, current_task())
            )
            group.start_soon(stop_when_quiet, group.cancel_scope)
        with listener:
            await serve(
                without_lifespan, settings, shutdown_trigger=trigger, mode="asgi"
            )
        group.cancel_scope.cancel()


async def _uvicorn(
    app: App,
    config: HTTPConfig,
    listener: socket.socket,
    trigger: Trigger,
    engine: Engine,
) -> None:
    grace_period = engine.limits.grace_period
    serve = partial(_run_uvicorn, _uvicorn_protocol(), config, listener, grace_period)
    if running_asyncio():
        return await serve(app, trigger)
    from .uvicorn_thread import serve_from_thread

    assert engine.loop is not None
    await serve_from_thread(serve, app, trigger, engine.loop)


def _uvicorn_protocol() -> Any:
    """The fastest that this installation can run."""
    if not find_spec("httptools"):
        return "h11"
    from arbormcp._loops.asyncio_cancel import can_inspect_tasks

    from .uvicorn_protocol import MendedProtocol, has_known_names
    from .uvicorn_requests import LendingProtocol

    if not has_known_names():
        log.warning(
            "arbormcp does not know this version of uvicorn, so HTTP is parsed by the "
            "slower h11. Upgrade arbormcp"
        )
        return "h11"
    # Otherwise a call needs a task that begins with a cancel scope.
    can_lend = running_asyncio() and can_inspect_tasks()
    return LendingProtocol if can_lend else MendedProtocol


async def _run_uvicorn(
    protocol: Any,
    config: HTTPConfig,
    listener: socket.socket,
    grace_period: float,
    app: Any,
    trigger: Callable[[], Awaitable[object]],
) -> None:
    import uvicorn

    class Embedded(uvicorn.Server):
        def capture_signals(self) -> Any:
            return nullcontext()

        async def main_loop(self) -> None:
            async with anyio.create_task_group() as group:
                group.start_soon(super().main_loop)
                # `should_exit` is only polled, and a worker would accept meanwhile.
                await trigger()
                group.cancel_scope.cancel()

    logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
    settings = uvicorn.Config(
        app,
        http=protocol,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=int(grace_period) + 2,
        ssl_certfile=config.certfile,
        ssl_keyfile=config.keyfile,
    )
    settings.load()
    if settings.ssl is not None:
        skip_tls_close_wait(settings.ssl)
    await Embedded(settings).serve([listener])


@lru_cache(maxsize=1)
def _date(second: int) -> bytes:
    return format_date_time(second).encode()
