"""Starts a server's parts in order, and stops them in reverse, also after a failure."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

import anyio
from msgspec import Struct

from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import redact
from arbormcp._loops.tasks import ContextTask
from arbormcp._support.settings import Limits
from arbormcp._wire.errors import Error, StartupError

from .parts import Part, Run, Use
from .plugin import Plugin, PluginContext, keep_running

log = get_logger("arbormcp")


class _OpenPart(Struct, frozen=True):
    name: str
    task: ContextTask[object]
    cleanup_timeout: float
    source: Part | Use

    async def close(self) -> None:
        if not await self.task.close(self.cleanup_timeout):
            log.error(
                "%s did not stop within %g s (MCP_CLEANUP_TIMEOUT)",
                self.name,
                self.cleanup_timeout,
            )


class Supervisor:
    """One run of a server: starts its parts and then `serving`, and stops them.

    Each part is held open by a task of its own. A crash of any stops them all.
    """

    def __init__(
        self,
        parts: Sequence[Part | Use],
        serving: Part,
        run: Run,
        limits: Limits,
    ) -> None:
        self._parts = parts
        self._serving = serving
        self._threads = run.threads
        self._this_run = run
        self._limits = limits
        self._open_parts: list[_OpenPart] = []
        self._contexts: list[tuple[Use, PluginContext]] = []
        self._failure: Error | None = None
        self._starting = anyio.CancelScope()
        self._settled, self._stopping = anyio.Event(), anyio.Event()
        self.started = False
        # Called once all cleanup has run, or timed out.
        self.on_stopped: Callable[[Error | None], None] | None = None

    def stop(self) -> None:
        """Begin the shutdown, or the rollback if start-up is still under way."""
        self._starting.cancel()
        self._stopping.set()

    async def stop_requested(self) -> None:
        await self._stopping.wait()

    async def add(self, parts: Sequence[Part | Use]) -> None:
        """Start those that are not open, while the server serves.

        Raises `StartupError`, after which `remove` stops what has been started.
        """
        known = {id(one.source) for one in self._open_parts}
        fresh = {id(part): part for part in parts if id(part) not in known}
        await self._start_parts(list(fresh.values()))

    async def remove(self, parts: Sequence[object]) -> None:
        """Stop those that are open, in reverse. Waits even when cancelled."""
        leaving = set(map(id, parts))
        parts_open = [one for one in self._open_parts if id(one.source) in leaving]
        for part in reversed(parts_open):
            await part.close()
            # A shutdown that has begun meanwhile may have taken it already.
            self._open_parts = [one for one in self._open_parts if one is not part]
        for use, context in tuple(self._contexts):
            if id(use) in leaving:
                context._withdraw()
        self._contexts = [one for one in self._contexts if id(one[0]) not in leaving]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A crash cancels the block. Errors come out bare, never in a group."""
        raised: BaseException | None = None
        # The group waits for `_run`, which is shielded, however the block ends.
        async with anyio.create_task_group() as self._tree:
            self._tree.start_soon(self._run, name="arbormcp supervisor")
            try:
                await self._settled.wait()
                if self._failure is None:
                    yield
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                raised = error
            finally:
                self.stop()
        if raised is not None:
            raise raised
        if self._failure is not None:
            raise self._failure

    async def _run(self) -> None:
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as self._group:
                try:
                    with self._starting:
                        await self._start_parts(self._parts)
                        await self._start_part(self._serving)
                        self.started = True
                except StartupError as error:
                    self._failure = self._failure or error
                self._settled.set()
                if self.started:
                    await self._stopping.wait()
                # Taken one by one, since `add` may go on until the serving has ended.
                while self._open_parts:
                    await self._open_parts.pop().close()
                for _, context in self._contexts:
                    context._withdraw()
                if self.on_stopped is not None:
                    self.on_stopped(self._failure)
            self._threads.close()

    async def _start_parts(self, parts: Sequence[Part | Use]) -> None:
        plugins = [part for part in parts if isinstance(part, Use)]
        configs = {id(plugin): plugin.checked_config() for plugin in plugins}
        for part in parts:
            if isinstance(part, Use):
                await self._start_plugin(part, configs[id(part)])
            else:
                await self._start_part(part)
        for use, context in tuple(self._contexts):
            if id(use) in configs:
                await self._phase(use.plugin, context, "on_ready")

    async def _start_part(self, part: Part) -> None:
        with self._step(part.name):
            life = part.life(self._this_run)
            await self._open(part, part.name, life, part.cleanup_timeout)

    async def _start_plugin(self, use: Use, config: Any) -> None:
        name = f"Plugin {use.name!r}"
        run_job = partial(keep_running, on_crash=self._crash)
        context = PluginContext(use.name, use.node, self._this_run.state, run_job)
        self._contexts.append((use, context))
        with self._step(f"{name} (setup)"):
            await self._open(
                use, f"A task of plugin {use.name!r}", _task_group(context)
            )
            # Beneath its task group on the stack, so its tasks end first.
            await self._open(
                use, name, self._plugin_life(use.plugin, context, config), beneath=1
            )
        await self._phase(use.plugin, context, "on_init")

    @asynccontextmanager
    async def _plugin_life(
        self, plugin: Plugin, context: PluginContext, config: Any
    ) -> AsyncIterator[None]:
        await self._hook(plugin, "setup", context, config)
        try:
            yield
        finally:
            await self._hook(plugin, "on_shutdown")

    async def _phase(self, plugin: Plugin, context: PluginContext, hook: str) -> None:
        context._phase = hook
        with self._step(f"Plugin {context._name!r} ({hook})"):
            await self._hook(plugin, hook, context)
        context._phase = "a background task"

    async def _hook(self, plugin: Plugin, name: str, *args: Any) -> None:
        hook = getattr(plugin, name)
        if getattr(hook, "__func__", None) is not getattr(Plugin, name):
            await self._threads.call(hook, *args)

    async def _open(
        self,
        source: Part | Use,
        name: str,
        manager: AbstractAsyncContextManager[object],
        timeout: float | None = None,
        beneath: int = 0,
    ) -> None:
        def failed(error: BaseException) -> None:
            if task.is_closing:
                log.error("%s failed while stopping", name, exc_info=error)
            else:
                self._crash(name, error)

        task = ContextTask(manager, group=self._group, name=name, on_failure=failed)
        part = _OpenPart(name, task, timeout or self._limits.cleanup_timeout, source)
        if self.started:  # The serving scope stays on top, to be stopped first.
            beneath += 1
        # Listed before it has started, so that a rollback also interrupts its start.
        self._open_parts.insert(len(self._open_parts) - beneath, part)
        await task.opened()

    @contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """Times one step of the start-up, and words its failure as a `StartupError`."""
        seconds = self._limits.startup_timeout
        with anyio.move_on_after(seconds) as scope:
            try:
                yield
            except BaseException as error:
                # Once started, it runs in the cancel scopes of `add`'s caller.
                may_be_cancelled = (
                    scope.cancel_called or self._starting.cancel_called or self.started
                )
                is_cancellation = isinstance(error, anyio.get_cancelled_exc_class())
                if may_be_cancelled and is_cancellation:
                    raise
                raise StartupError(
                    f"{name} failed to start: {_summary(error)}"
                ) from error
        if scope.cancelled_caught:
            raise StartupError(
                f"{name} did not start within {seconds:g} s (MCP_STARTUP_TIMEOUT)."
            )

    def _crash(self, name: str, error: BaseException) -> None:
        log.error("%s crashed", name, exc_info=error)
        if not self._stopping.is_set():
            kind = Error if self.started else StartupError
            self._failure = kind(f"{name} crashed: {_summary(error)}")
            self._failure.__cause__ = error
            self.stop()
            self._tree.cancel_scope.cancel()


@asynccontextmanager
async def _task_group(context: PluginContext) -> AsyncIterator[None]:
    async with anyio.create_task_group() as group:
        context._group = group
        try:
            yield
        finally:
            context._group = None
            group.cancel_scope.cancel()


def _summary(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = str(error)
    if not isinstance(error, Error):
        text = f"{type(error).__name__}: {text}"
    return str(redact(text))
