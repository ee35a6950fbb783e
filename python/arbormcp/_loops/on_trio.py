"""`Loop` for trio."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from contextlib import asynccontextmanager
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from .loop import Callback, Interrupter, Loop, Shield, Work, log_scope_left_open

if TYPE_CHECKING:
    # For PyInstaller to find: trio needs it, and attrs imports it only by name.
    import attr.validators  # noqa: F401

T = TypeVar("T")


class TrioLoop(Loop):
    """Each task runs in a cancel scope of its own."""

    name = "trio"

    def __init__(self) -> None:
        super().__init__(trio.lowlevel.current_trio_token().run_sync_soon)
        self._nursery: trio.Nursery | None = None
        self._scopes: dict[trio.lowlevel.Task, trio.CancelScope] = {}
        self.now = trio.current_time
        self.current_task = self._current_scope

    @asynccontextmanager
    async def task_tree(self) -> AsyncIterator[None]:
        async with trio.open_nursery() as self._nursery:
            try:
                yield
            finally:
                self._nursery.cancel_scope.cancel()
                self._nursery = None

    def start_task(self, work: Work, *args: Any) -> None:
        self._spawn(self._run, work, args)

    def cancel(self, task: Any, patience: float, held: Callable[[], bool]) -> None:
        task.cancel()

    def new_shield(self) -> Shield:
        return trio.CancelScope()

    def new_interrupter(self) -> Interrupter:
        return trio.CancelScope()

    def call_soon(self, callback: Callback) -> None:
        self._spawn(_call, callback)

    def call_later(self, seconds: float, callback: Callback) -> Callback:
        scope = trio.CancelScope()

        async def timer() -> None:
            with scope:
                await trio.sleep(max(seconds, 0))
                callback()

        Context().run(self._spawn, timer)
        return scope.cancel

    def watch(self, descriptor: int, callback: Callback) -> Callback:
        scope = trio.CancelScope()

        async def watcher() -> None:
            with scope:
                while True:
                    await trio.lowlevel.wait_readable(descriptor)
                    if not scope.cancel_called:
                        callback()

        self._spawn(watcher)
        return scope.cancel

    def new_waiter(self) -> Awaitable[object]:
        return _Waiter()

    def wake(self, waiter: Any) -> None:
        waiter.event.set()

    async def within(self, seconds: float, work: Coroutine[Any, Any, T]) -> T:
        with trio.move_on_after(seconds):
            return await work
        raise TimeoutError

    def _spawn(self, work: Work, *args: Any) -> None:
        if self._nursery is None:
            trio.lowlevel.spawn_system_task(work, *args, context=copy_context())
        else:
            self._nursery.start_soon(work, *args)

    def _current_scope(self) -> trio.CancelScope:
        return self._scopes[trio.lowlevel.current_task()]

    async def _run(self, work: Work, args: tuple[Any, ...]) -> None:
        task = trio.lowlevel.current_task()
        try:
            with trio.CancelScope() as self._scopes[task]:
                await work(*args)
        except RuntimeError as error:
            log_scope_left_open(error)
        finally:
            del self._scopes[task]


class _Waiter:
    def __init__(self) -> None:
        self.event = trio.Event()

    def __await__(self) -> Generator[Any, None, object]:
        return self.event.wait().__await__()


async def _call(callback: Callback) -> None:
    callback()
