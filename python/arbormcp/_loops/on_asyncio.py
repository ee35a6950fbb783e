"""`Loop` for asyncio and uvloop."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import Context
from functools import partial
from types import coroutine
from typing import Any, TypeVar

import anyio

from .asyncio_cancel import REPEAT_SECONDS, Cancellation, is_derailed
from .loop import Callback, Interrupter, Loop, Shield, Work, log_scope_left_open

T = TypeVar("T")


class AsyncioLoop(Loop):
    """Plain asyncio tasks, with no anyio scope around them."""

    name = "asyncio"

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(loop.call_soon_threadsafe)
        self._loop = loop
        self.now = time.monotonic
        self.current_task = partial(asyncio.current_task, loop)

    def task_tree(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    def start_task(self, work: Work, *args: Any) -> None:
        # A task factory, such as an error tracker's, must see every task.
        if self._loop.get_task_factory() is not None:
            self._loop.create_task(work(*args))
        elif sys.version_info >= (3, 12):
            asyncio.Task(work(*args), loop=self._loop, eager_start=True)
        else:
            asyncio.Task(work(*args), loop=self._loop)

    def cancel(self, task: Any, patience: float, held: Callable[[], bool]) -> None:
        Cancellation(task, patience, held).deliver()

    is_derailed = staticmethod(is_derailed)

    def new_shield(self) -> Shield:
        return _Flag()

    def new_interrupter(self) -> Interrupter:
        return _TaskInterrupter(self._loop)

    def call_soon(self, callback: Callback) -> None:
        self._loop.call_soon(callback)

    def call_later(self, seconds: float, callback: Callback) -> Callback:
        return self._loop.call_later(seconds, callback, context=Context()).cancel

    def watch(self, descriptor: int, callback: Callback) -> Callback:
        self._loop.add_reader(descriptor, callback)
        return partial(self._loop.remove_reader, descriptor)

    def new_waiter(self) -> Awaitable[object]:
        return asyncio.Future(loop=self._loop)

    def wake(self, waiter: Any) -> None:
        if not waiter.done():
            waiter.set_result(None)

    async def within(self, seconds: float, work: Coroutine[Any, Any, T]) -> T:
        # Most work never waits, and then needs no timer.
        try:
            signal = work.send(None)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        async with asyncio.timeout(seconds):
            return await _resume(work, signal)


class ScopedAsyncioLoop(AsyncioLoop):
    """Runs each task in an anyio scope, as on trio: slower, but by public names alone.

    For versions of anyio and asyncio whose tasks `asyncio_cancel` cannot inspect.
    """

    def __init__(self) -> None:
        super().__init__()
        self._scopes: dict[object, anyio.CancelScope] = {}
        self.current_task = lambda: self._scopes[asyncio.current_task()]

    def start_task(self, work: Work, *args: Any) -> None:
        super().start_task(self._run, work, args)

    def cancel(self, task: Any, patience: float, held: Callable[[], bool]) -> None:
        task.cancel()

    @staticmethod
    def is_derailed(task: Any) -> bool:
        return False

    def new_shield(self) -> Shield:
        return anyio.CancelScope()

    async def _run(self, work: Work, args: tuple[Any, ...]) -> None:
        task = asyncio.current_task()
        try:
            with anyio.CancelScope() as self._scopes[task]:
                await work(*args)
        except RuntimeError as error:
            log_scope_left_open(error)
        finally:
            del self._scopes[task]


class _Flag:
    """`Cancellation` asks before it cancels, so a shield has nothing else to do."""

    shield = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: Any) -> None:
        pass


class _TaskInterrupter:
    """Cancels the task, and takes that back on leaving, as `asyncio.timeout` does."""

    _task: asyncio.Task[Any] | None = None  # While it is entered.
    _cancellations = 0

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def __enter__(self) -> None:
        task = self._task = asyncio.current_task(self._loop)
        assert task is not None
        self._earlier = task.cancelling()

    def cancel(self) -> None:
        # Ours would replace the message of one that is on its way. anyio knows its own
        # by that, so it would then get out of the scope that was cancelled.
        if self._task is not None and self._task.cancelling() > self._earlier:
            self._loop.call_later(REPEAT_SECONDS, self._deliver)
        else:
            self._deliver()

    def _deliver(self) -> None:
        if self._task is not None:
            self._cancellations += 1
            self._task.cancel()
            # A library swallows a cancellation that comes together with its own.
            self._loop.call_later(REPEAT_SECONDS, self._deliver)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        task, self._task = self._task, None
        if task is None or not self._cancellations:
            return False
        for _ in range(self._cancellations):
            task.uncancel()
        # Someone else's cancellation may have arrived in the same exception.
        return kind is asyncio.CancelledError and task.cancelling() <= self._earlier


@coroutine
def _resume(work: Coroutine[Any, Any, T], signal: Any) -> Generator[Any, Any, T]:
    """Carry on with a coroutine that has yielded `signal`, as `await` would have."""
    try:
        while True:
            try:
                wakeup = yield signal
            except BaseException as error:
                signal = work.throw(error)
            else:
                signal = work.send(wakeup)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
