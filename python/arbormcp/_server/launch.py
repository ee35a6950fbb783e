"""One run of a server: its engine, its supervisor and its transports, put together."""

import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
from msgspec import Struct

from arbormcp._core.call.options import Options
from arbormcp._core.engine.engine import Engine, Transport
from arbormcp._declare.node import ServerNode
from arbormcp._lifecycle.parts import Part, in_starting_order
from arbormcp._lifecycle.signals import LastResort, stop_on_signals
from arbormcp._lifecycle.supervisor import Supervisor
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import add_secret
from arbormcp._log.sink import flush
from arbormcp._store.store import LocalStore, MissingStore, Store
from arbormcp._support.settings import Limits, boolean, setting, state_keys, store_url
from arbormcp._support.signing import random_id
from arbormcp._threads.job import loop_caller
from arbormcp._threads.pool import Threads
from arbormcp._transport.config import HTTPConfig
from arbormcp._transport.stdio import pipes
from arbormcp._transport.stdio.prints import spooled_prints
from arbormcp._transport.stdio.stdio import serve_stdio
from arbormcp._wire.errors import Error, StartupError

if TYPE_CHECKING:
    from arbormcp._transport.asgi.app import App
    from arbormcp._transport.hosts.workers import Parent

# Once all cleanup has run or timed out, how long the event loop gets to wind up.
WIND_UP = 1.0

log = get_logger("arbormcp")

# Workers repeat the command line, whose paths are relative to where the script was before any `chdir`.
_directory = None
with suppress(OSError):
    _directory = os.getcwd()


class Plan(Struct, frozen=True):
    """What to serve."""

    stdio: bool
    http: HTTPConfig | None
    announce: bool


class Launcher:
    def __init__(
        self,
        options: Options,
        node: ServerNode,
        *,
        limits: Limits | None,
        threads: int,
        state_key: str | Sequence[str] | None,
        store_url: str | None,
        telemetry: bool | None,
    ) -> None:
        self.options = options
        self.node = node
        self.limits = limits
        self.engine: Engine | None = None  # while started
        self._threads = threads
        self._state_key = state_key
        self._store_url = store_url
        self._telemetry = telemetry
        self._unstarted: Engine | None = None
        self._parent: Parent | None = None  # in a worker
        self.busy = False

    def build_engine(self, workers: int = 1) -> Engine:
        """Reads the settings, and starts nothing."""
        limits = self.limits or Limits()
        keys = self._given_keys() or (
            (self._parent and self._parent.state_key) or random_id(32),
        )
        for key in keys:
            add_secret(key)
        store: Store = LocalStore() if workers == 1 else MissingStore()
        if url := setting("MCP_STORE_URL", store_url, None, self._store_url):
            from arbormcp._store.redis import RedisStore

            store = RedisStore(url, self.options.name)
        elif workers > 1 and limits.calls_per_minute is not None:
            raise StartupError(
                "With several workers, MCP_CALLS_PER_MINUTE needs MCP_STORE_URL."
            )
        engine = Engine(
            self.options, self.node, limits, Threads(self._threads), store, keys
        )
        if setting("MCP_TELEMETRY", boolean, False, self._telemetry):
            from arbormcp._core.engine.telemetry import traced

            engine.dispatch = traced(engine.dispatch)
        return engine

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Engine]:
        engine = self.build_engine()
        async with self._supervised(engine, self._supervisor(engine, [])):
            yield engine

    async def serve(self, plan: Plan, last_resort: LastResort | None = None) -> None:
        """With `last_resort`, the process is ours."""
        engine = self.build_engine(plan.http.workers if plan.http else 1)
        transports: list[Transport] = []
        supervisor = self._supervisor(engine, transports)
        call_soon = loop_caller()

        def stop_from_outside() -> None:
            call_soon(supervisor.stop)
            if last_resort is not None:  # a handler may be blocking the loop
                last_resort.arm(self._longest_shutdown(engine), 1)

        with _cause_withheld(), ExitStack() as stack:
            if plan.http is not None:
                transports.append(self._http_transport(plan.http, stack))
            if plan.stdio:
                if not pipes.is_claimed():
                    stack.callback(pipes.release)
                transports.append(
                    partial(serve_stdio, pipes.claim(), plan.announce, supervisor.stop)
                )
            if last_resort is not None:
                supervisor.on_stopped = lambda failure: last_resort.arm(
                    WIND_UP, 1 if failure else 0
                )
            stack.enter_context(
                stop_on_signals(stop_from_outside, own_process=last_resort is not None)
            )
            if self._parent is not None:
                self._parent.obey(stop_from_outside)
            elif plan.http is not None:
                self._warn_of_gaps(engine)
            async with self._supervised(engine, supervisor):
                if self._parent is not None and supervisor.started:
                    self._parent.report_started()
                await supervisor.stop_requested()

    def run(self, plan: Plan, backend: str) -> None:
        options = {}
        if plan.http is not None:
            from arbormcp._transport.hosts.hosts import check_host, fast_loop

            check_host(plan.http, asyncio=backend == "asyncio")
            options = fast_loop(plan.http)
            if plan.http.workers > 1:
                from arbormcp._transport.hosts.workers import find_parent

                self._parent = find_parent()
                if self._parent is None:
                    return self._run_workers(plan.http)
        last_resort = LastResort()
        try:
            with spooled_prints() if plan.stdio else nullcontext():
                anyio.run(
                    self.serve,
                    plan,
                    last_resort,
                    backend=backend,
                    backend_options=options,
                )
        finally:
            last_resort.disarm()
            flush(WIND_UP)

    def http_app(self, config: HTTPConfig, *, loopback: bool) -> "App":
        from arbormcp._transport.asgi.app import App

        @asynccontextmanager
        async def running() -> AsyncIterator[None]:
            with _cause_withheld():
                async with self.running():
                    yield

        return App(
            config, loopback=loopback, engine=self._engine_for_http, running=running
        )

    def _run_workers(self, config: HTTPConfig) -> None:
        from arbormcp._transport.hosts.listener import listen, url
        from arbormcp._transport.hosts.workers import check_workers, keep_workers

        # A bad setting should fail once, here.
        check_workers()
        engine = self.build_engine(config.workers)
        self.http_app(config, loopback=True)
        try:
            with listen(config) as listener:
                log.info(
                    "Starting %d workers at %s", config.workers, url(config, listener)
                )
                self._warn_of_gaps(engine)
                keep_workers(config.workers, listener, random_id(32), _directory)
        finally:
            flush(WIND_UP)

    def _given_keys(self) -> tuple[str, ...] | None:
        return setting("MCP_STATE_KEY", state_keys, None, self._state_key)

    def _warn_of_gaps(self, engine: Engine) -> None:
        if isinstance(engine.broadcasts.store, MissingStore):
            log.warning(
                "Without MCP_STORE_URL, workers refuse tasks, subscriptions and questions in sessions"
            )
        elif engine.broadcasts.store.shared and not self._given_keys():
            log.warning(
                "Without MCP_STATE_KEY, other replicas refuse this one's sessions and questions"
            )

    def _longest_shutdown(self, engine: Engine) -> float:
        """A plugin stops in two steps, its tasks and its hook, and the store is a part too."""
        steps = 2 * len(in_starting_order(self.node)) + 1
        return engine.longest_stop + steps * (engine.limits.cleanup_timeout + WIND_UP)

    def _http_transport(self, config: HTTPConfig, stack: ExitStack) -> Transport:
        from arbormcp._transport.asgi.guards import is_loopback
        from arbormcp._transport.hosts.hosts import check_host, on_asyncio, serve_http
        from arbormcp._transport.hosts.listener import listen

        check_host(config, asyncio=on_asyncio())
        app = self.http_app(config, loopback=is_loopback(config._bind_host))
        listener = listen(config) if self._parent is None else self._parent.listener
        return partial(serve_http, app, config, stack.enter_context(listener))

    def _engine_for_http(self) -> Engine | None:
        """Mounted in a host that runs no lifespan, a server with nothing to start works all the same."""
        if self.busy:
            return self.engine
        if self._unstarted is None and not in_starting_order(self.node):
            engine = self.build_engine()
            if not engine.broadcasts.store.shared and not any(
                tool.task for tool in self.node.registry.tools.values()
            ):
                engine.attach()
                self._unstarted = engine
        return self._unstarted

    def _supervisor(
        self, engine: Engine, transports: Sequence[Transport]
    ) -> Supervisor:
        @asynccontextmanager
        async def serving(threads: Threads) -> AsyncIterator[None]:
            async with engine.serving(transports):
                self.engine = engine
                yield

        def connected(threads: Threads) -> AbstractAsyncContextManager[Any]:
            return engine.broadcasts.connected()

        parts = [
            *([Part("The store", connected)] if engine.broadcasts.store.shared else []),
            *in_starting_order(self.node),
        ]
        last = Part("The server", serving, engine.longest_stop)
        return Supervisor(parts, last, engine.threads, engine.limits)

    @asynccontextmanager
    async def _supervised(
        self, engine: Engine, supervisor: Supervisor
    ) -> AsyncIterator[None]:
        if self.busy:
            raise StartupError(f"The server {self.options.name!r} is already running.")
        if self._unstarted is not None:
            self._unstarted.detach()
            self._unstarted.threads.close()
            self._unstarted = None
        self.busy = True
        engine.attach()
        try:
            async with supervisor.running():
                yield
        finally:
            engine.detach()
            self.busy, self.engine = False, None


@contextmanager
def _cause_withheld() -> Iterator[None]:
    """Python and ASGI hosts would print an error's cause without redacting it, so it goes to the log."""
    try:
        yield
    except Error as error:
        if isinstance(error, StartupError) and error.__cause__ is not None:
            log.error("Start-up failed", exc_info=error.__cause__)
        raise error from None
