"""Plugins, what they can do to their server, and their background tasks."""

import threading
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, ClassVar

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct

from arbormcp._declare.apps_and_skills import FileDeclarations
from arbormcp._declare.builders import build_list, build_method
from arbormcp._declare.decorators import Decorators, Mark
from arbormcp._declare.definitions import Definition
from arbormcp._declare.node import Middleware, RunState, ServerNode
from arbormcp._declare.services import definitions_of
from arbormcp._log.logger import Logger, get_logger
from arbormcp._loops.current import being_cancelled, current_loop, name_loop
from arbormcp._support.callables import Function, is_async, label
from arbormcp._support.retry import Backoff
from arbormcp._wire.errors import DefinitionError, Error

# A task that ran for this long was healthy, so its next crash counts as the first.
HEALTHY_AFTER = 600.0

log = get_logger("arbormcp")


class BackgroundTask(Struct, frozen=True):
    """What `PluginContext.spawn` was asked to run."""

    name: str
    run: Callable[[], Awaitable[object]]
    restart: Backoff | None


class Plugin:
    """Subclass this, and give an instance to `Server.use`.

    Every hook is optional, and may be `async def` or a plain `def`, which runs on a
    worker thread. A hook that raises or times out at start-up stops the start.
    """

    name: str = ""
    """Defaults to the class's name."""
    schema: ClassVar[Any] = None
    """The config's type: a dataclass, TypedDict, msgspec Struct or pydantic model."""

    def setup(self, ctx: "PluginContext", config: Any) -> Awaitable[None] | None:
        """Acquire what the plugin needs.

        Once this returns, `on_shutdown` will run, in the same task.
        """

    def on_init(self, ctx: "PluginContext") -> Awaitable[None] | None:
        """Register tools, resources, prompts, methods, lists and middleware."""

    def on_ready(self, ctx: "PluginContext") -> Awaitable[None] | None:
        """Every plugin has registered, and nothing is served yet."""

    def on_shutdown(self) -> Awaitable[None] | None:
        """Release what `setup` acquired.

        Calls have drained, and the plugin's tasks have been cancelled. It is cancelled
        itself after `MCP_CLEANUP_TIMEOUT`.
        """


class PluginContext(Decorators, FileDeclarations):
    """One plugin's view of its server, for one run.

    What it registers is removed when the run ends. Registering outside `on_init`
    raises `DefinitionError`.
    """

    def __init__(
        self,
        name: str,
        node: ServerNode,
        state: RunState,
        run: Callable[[BackgroundTask], Awaitable[None]],
    ) -> None:
        self.log: Logger = get_logger(name)
        self._name = name
        self._node = node
        self._state = state
        self._run = run
        self._phase = "setup"
        self._group: TaskGroup | None = None
        self._thread = threading.current_thread()
        self._loop = current_loop()
        # A task that is spawned during a call must not keep that call's variables.
        self._context = copy_context()
        self._context.run(name_loop, self._loop.name)
        self._definitions: list[Definition] = []
        self._middleware: list[Middleware] = []

    @property
    def state(self) -> Any:
        """The value that the server's lifespan yielded."""
        return self._state.states.get(self._node)

    def add(self, source: object) -> None:
        """Register a decorated function, or an object's decorated methods."""
        self._check_phase()
        self._register(*definitions_of(source))

    def add_method(
        self, name: str, function: Function, *, scopes: Collection[str] = ()
    ) -> None:
        """Register a JSON-RPC method. Its params are the function's arguments."""
        self._register(build_method(name, function, scopes))

    def add_list(
        self,
        id: str,
        items: Sequence[Any],
        *,
        title: str | None = None,
        scopes: Collection[str] = (),
    ) -> None:
        """Register a list for `lists.list`, `lists.get` and the URI `list://<id>`."""
        self._register(build_list(id, items, title, scopes))

    def add_middleware(self, hook: Middleware, *, listings: bool = False) -> None:
        """Wrap every call of the server, as `Server.middleware` does."""
        self._check_phase()
        self._node.add_middleware(hook, listings=listings)
        self._middleware.append(hook)

    def spawn(
        self,
        function: Callable[..., Awaitable[object]],
        *args: Any,
        restart: Backoff | None = None,
    ) -> None:
        """Run a task until shutdown, which cancels it.

        A crash stops the server, unless `restart` has retries left. Raises `Error` once
        the plugin has stopped.
        """
        if not is_async(function):
            raise DefinitionError(
                f"{label(function)}: spawn() takes an `async def` function, "
                "not yet called."
            )
        if self._group is None:
            raise Error(f"Plugin {self._name!r} has stopped, and cannot spawn tasks.")
        job = BackgroundTask(
            f"{self._name}: {label(function)}", partial(function, *args), restart
        )
        start = partial(self._start, job)
        if threading.current_thread() is self._thread:
            start()
        else:
            self._loop.call_from_thread(start)

    async def notify_resource_updated(self, uri: str) -> None:
        """Tell the clients that subscribe to `uri`."""
        await self._node.resource_updated(uri)

    def _start(self, job: BackgroundTask) -> None:
        if self._group is not None:
            start: Any = self._group.start_soon
            self._context.copy().run(start, self._run, job, name=job.name)

    def _declare(self, function: Function, mark: Mark) -> None:
        self._register(mark(function, None))

    def _register(self, *definitions: Definition) -> None:
        self._check_phase()
        self._node.registry.add(*definitions)
        self._definitions += definitions

    def _check_phase(self) -> None:
        if self._phase != "on_init":
            raise DefinitionError(
                f"Plugin {self._name!r} registers in {self._phase}. "
                "Register in on_init instead."
            )

    def _withdraw(self) -> None:
        self._node.registry.discard(*self._definitions)
        for hook in self._middleware:
            self._node.remove_middleware(hook)


async def keep_running(
    job: BackgroundTask, on_crash: Callable[[str, BaseException], None]
) -> None:
    """Run a task, and restart it as its backoff allows. Then report its crash."""
    retries = 0
    while True:
        started = anyio.current_time()
        try:
            await job.run()
            return
        except (Exception, SystemExit, anyio.get_cancelled_exc_class()) as error:
            if not isinstance(error, Exception | SystemExit) and being_cancelled():
                raise
            if anyio.current_time() - started > HEALTHY_AFTER:
                retries = 0
            if job.restart is None or retries >= job.restart.max_retries:
                return on_crash(f"The task {job.name}", error)
            delay = job.restart.delay(retries)
            log.warning(
                "The task %s crashed; restarting in %.1f s",
                job.name,
                delay,
                exc_info=error,
            )
        retries += 1
        await anyio.sleep(delay)
