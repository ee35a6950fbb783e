"""One run of a server: its engine, its supervisor and its transports, put together."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from arbormcp._core.call.used_states import remove_folder_of_workers
from arbormcp._core.engine.engine import Engine, Transport
from arbormcp._core.methods.extension import Extension
from arbormcp._lifecycle.parts import Part, Run, Use, in_starting_order
from arbormcp._lifecycle.signals import LastResort, reload_on_hangup, stop_on_signals
from arbormcp._lifecycle.supervisor import Supervisor
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import holding_secrets
from arbormcp._log.sink import flush
from arbormcp._loops.current import current_loop
from arbormcp._loops.process import run_process
from arbormcp._support.settings import is_set, setting
from arbormcp._support.signing import random_id
from arbormcp._support.tracebacks import from_users_code
from arbormcp._transport.stdio import pipes
from arbormcp._transport.stdio.stderr_spool import spooled_stderr
from arbormcp._transport.stdio.stdio import serve_stdio
from arbormcp._wire.errors import Error, StartupError

from .advice import (
    warn_if_empty,
    warn_of_foreign_workers,
    warn_of_gaps,
    warn_of_misspellings,
)
from .assembly import Blueprint, check_definitions
from .extensions import greeting, may_have_accounts

if TYPE_CHECKING:
    from arbormcp._auth.keys import APIKey
    from arbormcp._transport.asgi.app import App
    from arbormcp._transport.config import HTTPConfig
    from arbormcp._transport.http_servers.workers import Parent
    from arbormcp._transport.memory import Connection

# Once all cleanup has run or timed out, how long the event loop gets to wind up.
WIND_UP = 1.0

log = get_logger("arbormcp")

# Workers repeat the command line, whose paths are relative to this, before any `chdir`.
_directory = None
with suppress(OSError):
    _directory = os.getcwd()


class Plan(Struct, frozen=True):
    """What to serve."""

    stdio: bool
    http: "HTTPConfig | None"
    announce: bool


class Reloading(Protocol):
    """What carries out the reloads of one run."""

    def request(self, handed: bytes | None) -> None:
        """`handed` is what another worker has read, in place of the files on disk."""

    async def keep_until(self, stopping: Callable[[], Awaitable[None]]) -> None: ...


class ConfigFiles(Protocol):
    """The files that SIGHUP reads again. `reloading.py` has the class."""

    are_whole_server: bool

    def api_keys(self) -> "list[APIKey]": ...

    def descriptions(self) -> bytes:
        """What they say, as one worker hands it to the next."""

    def reloader(
        self, engine: Engine, app: "App | None", parent: "Parent | None"
    ) -> Reloading: ...


class Launcher:
    """Runs one server, in each of the ways that there are, once at a time."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.engine: Engine | None = None  # While started.
        self.supervisor: Supervisor | None = None  # While busy.
        self.embedder: Connection | None = None  # The caller of `Server.handle`.
        self.busy = False
        self.files: ConfigFiles | None = None
        self._node = blueprint.node
        self._unstarted: Engine | None = None
        self._parent: Parent | None = None  # In a worker.
        # Of a hosted app, whose host may run the lifespan anew for each request.
        self._hosted_key: str | None = None
        self._checks: list[Callable[[Engine], None]] = []  # A transport's, at start.

    def build_engine(self, workers: int = 1) -> Engine:
        """Reads the settings, and starts nothing."""
        if self._parent is None:
            return self.blueprint.build(workers, self._hosted_key)
        engine = self.blueprint.build(workers, self._parent.state_key)
        engine.sole_worker = self._parent.sole_worker
        return engine

    @asynccontextmanager
    async def running(self, *, is_hosted: bool = False) -> AsyncIterator[Engine]:
        engine = self.build_engine()
        engine.transport = "http" if is_hosted else None
        async with self._supervised(engine, self._supervisor(engine, [])):
            yield engine

    async def serve(self, plan: Plan, last_resort: LastResort | None = None) -> None:
        """With `last_resort`, the process is ours."""
        if self._parent is None:
            warn_of_misspellings()
        self.blueprint.is_serverless = plan.http is not None and _is_on_lambda()
        engine = self.build_engine(plan.http.workers if plan.http else 1)
        engine.transport = "http" if plan.http else "stdio"
        transports: list[Transport] = []
        supervisor = self._supervisor(engine, transports)
        loop = current_loop()

        name, pid = self.blueprint.options.name, os.getpid()
        is_asked_to_stop = False  # A host's closing stdin is too usual to be logged.

        def stop() -> None:
            nonlocal is_asked_to_stop
            if not is_asked_to_stop:
                log.info("Stopping %s", name, pid=pid)
            is_asked_to_stop = True
            supervisor.stop()

        def stop_from_outside() -> None:
            loop.call_from_thread(stop)
            if last_resort is not None:  # A handler may be blocking the loop.
                last_resort.arm(self._longest_shutdown(engine), 1)

        def stopped(failure: Error | None) -> None:
            if is_asked_to_stop:
                log.info("%s has stopped", name, pid=pid)
            if last_resort is not None:
                last_resort.arm(WIND_UP, 1 if failure else 0)

        supervisor.on_stopped = stopped
        with _cause_withheld(), ExitStack() as stack:
            app = None
            if plan.http is not None:
                app, transport = self._http_transport(plan.http, stack)
                transports.append(transport)
            self._checks.append(check := lambda _: self._check_accounts(app))
            stack.callback(self._checks.remove, check)
            if plan.stdio:
                if not pipes.is_claimed():
                    stack.callback(pipes.release)
                greet = greeting if plan.announce else None
                stdio = partial(serve_stdio, pipes.claim(), greet, supervisor.stop)
                transports.append(stdio)
            own_process = last_resort is not None
            stack.enter_context(
                stop_on_signals(stop_from_outside, own_process=own_process)
            )
            reloader = None
            if self.files is not None:
                reloader = self.files.reloader(engine, app, self._parent)

            reload = _reload_or_else(reloader, plan, stop_from_outside)
            if self._parent is not None:
                retire = partial(loop.call_from_thread, partial(self._retire, app))
                self._parent.listen(reload, retire, stop_from_outside)
            elif plan.http is not None:
                warn_of_gaps(engine, has_keys=self._has_keys())
            if own_process or reloader is not None:
                # A worker that is signalled with its group leaves that to its parent.
                hung_up = (
                    partial(reload, None) if self._parent is None else lambda: None
                )
                stack.enter_context(
                    reload_on_hangup(
                        hung_up, stop_from_outside, own_process=own_process
                    )
                )
            async with self._supervised(engine, supervisor):
                if self._parent is not None and supervisor.started:
                    self._parent.answer(
                        self.files.descriptions() if self.files else b""
                    )
                if reloader is None:
                    await supervisor.stop_requested()
                elif supervisor.started:
                    await reloader.keep_until(supervisor.stop_requested)

    def run(self, plan: Plan, backend: str) -> None:
        uvloop = setting("MCP_UVLOOP")
        if plan.http is not None:
            from arbormcp._transport.http_servers.servers import choose_http_server

            server = choose_http_server(plan.http)
            # hypercorn's connections are tended through asyncio's own transports.
            uvloop = uvloop and server != "hypercorn"
        if plan.http is not None and plan.http.workers > 1:
            from arbormcp._transport.http_servers.workers import find_parent

            self._parent = find_parent()
            if self._parent is None:
                return self._run_workers(plan.http)
        last_resort = LastResort()
        with ExitStack() as stack:
            stack.callback(flush, WIND_UP)
            stack.callback(last_resort.disarm)
            if plan.stdio:
                stack.enter_context(spooled_stderr())
            run_process(partial(self.serve, plan, last_resort), backend, uvloop=uvloop)

    def hosted_app(self, config: "HTTPConfig") -> "App":
        """The application for someone else's host."""
        warn_of_misspellings()
        self._hosted_key = self._hosted_key or random_id(32)
        self.blueprint.is_serverless = _is_on_lambda()
        engine = self.build_engine()  # A bad setting fails here, not at a request.
        engine.transport = "http"
        # It cannot know its bind, so without auth it assumes the only safe one.
        app = self.http_app(config, loopback=config.auth_disabled)
        if not self._parts(engine):  # Its host may then run no lifespan.
            check_definitions(engine)
            app._check_routes(engine)
        warn_of_foreign_workers(engine, has_keys=self._has_keys())
        return app

    def http_app(self, config: "HTTPConfig", *, loopback: bool) -> "App":
        from arbormcp._transport.asgi.app import App

        is_serverless = self.blueprint.is_serverless
        if is_serverless and not self._has_keys():
            # No other instance would take its session ids.
            config = replace(config, sessions=False)

        @asynccontextmanager
        async def running() -> AsyncIterator[None]:
            with _cause_withheld(), ExitStack() as stack:
                if is_serverless:  # The log's thread is about to be frozen.
                    stack.callback(flush, WIND_UP)
                async with self.running(is_hosted=True):
                    self._check_accounts(app)
                    yield

        app = App(
            config,
            loopback=loopback,
            engine=self._engine_for_http,
            running=running,
            file_keys=self.files.api_keys() if self.files else (),
            streams=not is_serverless,
        )
        has_store = self.blueprint.given_store() is not None
        app._authenticator.check_start(
            has_state_key=self._has_keys(),
            lacks_store=(config.workers > 1 or is_serverless) and not has_store,
        )
        self._check_accounts(app)
        return app

    def _check_accounts(self, app: "App | None") -> None:
        """Asked early, and again once the plugins have registered their tools."""
        if may_have_accounts():
            from arbormcp._accounts.declared import check_start

            has_login = app is not None and app._authenticator.has_login
            has_store = self.blueprint.given_store() is not None
            check_start(self._node, has_login=has_login, has_store=has_store)

    def _parts(self, engine: Engine) -> list[Part | Use]:
        """What must be started before the server can serve, in order."""
        return [*in_starting_order(self._node), *parts_of(engine.catalog.extensions)]

    def _has_keys(self) -> bool:
        return self.blueprint.given_keys() is not None

    def _run_workers(self, config: "HTTPConfig") -> None:
        from arbormcp._transport.http_servers.listener import listen, url
        from arbormcp._transport.http_servers.workers import (
            Launch,
            Workers,
            check_workers,
        )

        # A bad setting should fail once, here.
        check_workers()
        warn_of_misspellings()
        engine = self.build_engine(config.workers)
        path = self.http_app(config, loopback=True)._paths.endpoint
        random_key = random_id(32)
        try:
            with listen(config) as listener, _metrics_of_workers():
                address = url(config, listener, path)
                log.info("Starting %d workers at %s", config.workers, address)
                warn_of_gaps(engine, has_keys=self._has_keys())
                Workers(
                    Launch(listener, random_key, _directory),
                    self.files.descriptions() if self.files else None,
                    in_place=bool(self.files and self.files.are_whole_server),
                    patience=2 * engine.limits.startup_timeout,
                ).keep(config.workers)
        finally:
            remove_folder_of_workers(engine.keys[0] if self._has_keys() else random_key)
            flush(WIND_UP)

    def _retire(self, app: "App | None") -> None:
        """Have this worker's clients move to the others, before it drains."""
        assert self._parent is not None and app is not None
        self._parent.stop_accepting()
        app._is_retiring = True

    def _longest_shutdown(self, engine: Engine) -> float:
        """A plugin stops in two steps, its tasks and its hook. The store takes one."""
        steps = 2 * len(self._parts(engine)) + 1
        return engine.longest_stop + steps * (engine.limits.cleanup_timeout + WIND_UP)

    def _http_transport(
        self, config: "HTTPConfig", stack: ExitStack
    ) -> "tuple[App, Transport]":
        from arbormcp._support.urls import is_loopback
        from arbormcp._transport.http_servers.listener import listen
        from arbormcp._transport.http_servers.servers import (
            choose_http_server,
            serve_http,
        )

        choose_http_server(config)
        app = self.http_app(config, loopback=is_loopback(config._bind_host))
        listener = listen(config) if self._parent is None else self._parent.listener
        self._checks.append(app._check_routes)
        stack.callback(self._checks.remove, app._check_routes)
        return app, partial(serve_http, app, config, stack.enter_context(listener))

    def _engine_for_http(self) -> Engine | None:
        """Under a host that runs no lifespan, a server with no parts still works."""
        if self.busy:
            return self.engine
        if self._unstarted is None and not in_starting_order(self._node):
            engine = self.build_engine()
            tools = engine.registry.tools.values()
            has_tasks = any(tool.runs_as_task for tool in tools)
            if not (engine.store.shared or has_tasks or self._parts(engine)):
                engine.is_declaring = False
                engine.attach()
                self._unstarted = engine
        return self._unstarted

    def _supervisor(
        self, engine: Engine, transports: Sequence[Transport]
    ) -> Supervisor:
        @asynccontextmanager
        async def serving(run: Run) -> AsyncIterator[None]:
            check_definitions(engine)
            if engine.transport is not None:
                warn_if_empty(engine)
            for check in self._checks:
                check(engine)
            with ExitStack() as stack:
                if debugging:
                    from arbormcp._core.engine.blocking import watching_the_loop

                    stack.enter_context(watching_the_loop())
                async with engine.serving(transports):
                    self.engine = engine
                    yield

        debugging = setting("MCP_DEBUG")
        parts = self._parts(engine)
        if engine.store.shared:
            store = Part("The store", lambda run: engine.broadcasts.connected())
            parts.insert(0, store)
        last = Part("The server", serving, engine.longest_stop)
        run = Run(engine.threads, engine.services.state)
        return Supervisor(parts, last, run, engine.limits)

    @asynccontextmanager
    async def _supervised(
        self, engine: Engine, supervisor: Supervisor
    ) -> AsyncIterator[None]:
        self._check_free()
        if self._unstarted is not None:
            self._unstarted.detach()
            self._unstarted.threads.close()
            self._unstarted = None
        state = engine.services.state
        self.busy, self.supervisor, state.launcher = True, supervisor, self
        for node in self._node.family():
            state.add(node)
        engine.attach()
        try:
            with holding_secrets(engine.keys):
                async with supervisor.running():
                    yield
        finally:
            engine.detach()
            for node in tuple(state.nodes):
                state.remove(node)
            self.busy, self.engine, self.embedder = False, None, None
            self.supervisor = None

    def _check_free(self) -> None:
        """Two runs can share a mounted server, but not a plugin, which holds state."""
        name = self.blueprint.options.name
        if self.busy:
            raise StartupError(f"The server {name!r} is already running.")
        for part in in_starting_order(self._node):
            if isinstance(part, Use) and part.node.runs:
                raise StartupError(
                    f"The server {name!r} cannot start: its plugin {part.name!r} is "
                    "running in another server. Give each a child of its own."
                )


def _reload_or_else(
    reloader: Reloading | None, plan: Plan, stop: Callable[[], None]
) -> Callable[[bytes | None], None]:
    """What a request to reload does. A signal handler or a thread may call it."""
    loop = current_loop()
    advice = (
        "SIGHUP changes nothing here. To load new code with no pause, run two or more "
        "workers (MCP_WORKERS). Otherwise, restart the server"
    )

    def reload(handed: bytes | None) -> None:
        if reloader is not None:
            loop.call_from_thread(partial(reloader.request, handed))
        elif plan.stdio:  # Some hosts stop a server with this signal.
            stop()
        else:
            loop.call_from_thread(partial(log.warning, advice))

    return reload


def _is_on_lambda() -> bool:
    return is_set("AWS_LAMBDA_FUNCTION_NAME")


def _metrics_of_workers() -> AbstractContextManager[None]:
    if not setting("MCP_METRICS"):
        return nullcontext()
    from arbormcp._observe.shared_metrics import folder_for_workers

    return folder_for_workers()


def parts_of(extensions: Sequence[Extension]) -> list[Part]:
    """One for each that has a life of its own."""
    return [
        _part_of(extension)
        for extension in extensions
        if type(extension).running is not Extension.running
    ]


def _part_of(extension: Extension) -> Part:
    return Part(extension.name, lambda run: extension.running(), extension.stop_timeout)


@contextmanager
def _cause_withheld() -> Iterator[None]:
    """Python and ASGI hosts would print a cause unredacted, so it goes to the log.

    The frames between here and the cause are all ours, and would only bury it.
    """
    try:
        yield
    except Error as error:
        cause = error.__cause__
        is_ours = isinstance(cause, StartupError)
        if isinstance(error, StartupError) and cause is not None and not is_ours:
            log.error("Start-up failed", exc_info=from_users_code(cause))
        raise error.with_traceback(None) from None
