"""Runs users' plain functions off the event loop.

anyio's threads cannot be pinned to one, and outlive the server that used them; these can, and do not.
"""

import inspect
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import current_token

from ._declare.definitions import is_async
from ._protocol.errors import Error

T = TypeVar("T")

_running = threading.local()


class Abandoned(BaseException):
    """Raised in a thread that turns to a call which has timed out or been cancelled."""


def loop_caller() -> Callable[[Callable[[], object]], None]:
    """A function with which any thread or signal handler schedules a callback on the current loop."""
    loop: Any = current_token().native_token
    schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon

    def call_soon(callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has ended, so nobody is waiting
            schedule(callback)

    return call_soon


def block_on(awaitable: Awaitable[T]) -> T:
    """From a worker thread: have the task that is waiting for this thread await something."""
    job: _Job | None = getattr(_running, "job", None)
    if job is None:
        raise Error("block_on is for plain `def` handlers on a worker thread. In `async def`, use await.")
    return job.delegate(awaitable)  # type: ignore[no-any-return]


class _Job:
    __slots__ = ("abandoned", "call_soon", "context", "errand", "function", "outcome", "replies", "woken")

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.context = copy_context()
        self.call_soon = loop_caller()
        self.woken = anyio.Event()
        self.replies: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self.errand: Awaitable[Any] | None = None
        self.outcome: tuple[Any, BaseException | None] | None = None
        self.abandoned = False

    def run(self) -> None:
        _running.job = self
        try:
            self.outcome = self.context.run(self.function), None
        except BaseException as error:
            self.outcome = None, error
        _running.job = None

    def delegate(self, awaitable: Awaitable[Any]) -> Any:
        try:
            if self.abandoned:
                raise Abandoned
            self.errand = awaitable
            self.call_soon(self.woken.set)
            return _unpack(*self.replies.get())
        except Abandoned:
            if inspect.iscoroutine(awaitable):
                awaitable.close()
            raise

    async def result(self) -> Any:
        while True:
            await self.woken.wait()
            if self.outcome is not None:
                return _unpack(*self.outcome)
            assert self.errand is not None
            self.woken = anyio.Event()
            try:
                self.replies.put((await self.errand, None))
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                self.replies.put((None, error))


def _unpack(value: Any, error: BaseException | None) -> Any:
    if error is not None:
        raise error
    return value


class Threads:
    """Up to `size` daemon threads, started on demand. With a size of 0, functions run on the loop."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._pending: OrderedDict[_Job, None] = OrderedDict()
        self._idle: dict[threading.Thread, threading.Lock] = {}
        self._started = 0
        self._closed = False

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a hook of either kind. Busy handlers cannot keep it waiting, unless there is one thread."""
        if is_async(function):
            return await function(*args)
        return await self.run(partial(function, *args), urgent=self._size > 1)

    async def run(self, function: Callable[[], Any], *, urgent: bool = False) -> Any:
        """Cancellation frees the caller at once; a function that has begun runs on unheard."""
        if not self._size:
            value = function()
        else:
            job = _Job(function)
            self._submit(job, urgent)
            try:
                value = await job.result()
            finally:
                if job.outcome is None:
                    job.abandoned = True
                    job.replies.put((None, Abandoned()))
                    with self._lock:
                        self._pending.pop(job, None)
        # A plain wrapper around a coroutine function looks plain until it is called.
        return await value if inspect.iscoroutine(value) else value

    @asynccontextmanager
    async def entered(self, value: Any) -> AsyncIterator[Any]:
        """Enter a context manager of either kind; anything else is yielded as it is."""
        if isinstance(value, AbstractAsyncContextManager):
            async with value as inner:
                yield inner
        elif isinstance(value, AbstractContextManager):
            inner = await self.call(value.__enter__)
            try:
                yield inner
            except BaseException as error:
                await self.call(value.__exit__, type(error), error, error.__traceback__)
                raise
            await self.call(value.__exit__, None, None, None)
        else:
            yield value

    def close(self) -> None:
        """End the idle threads now, and the busy ones when their function returns."""
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, {}
        for thread, wake in idle.items():
            wake.release()
            thread.join()

    def _submit(self, job: _Job, urgent: bool) -> None:
        with self._lock:
            self._pending[job] = None
            self._pending.move_to_end(job, last=not urgent)
            if self._idle:
                self._idle.popitem()[1].release()
                return
            if self._started >= self._size and not urgent:
                return
            self._started += 1
        threading.Thread(target=self._work, name="arbormcp worker", daemon=True).start()

    def _work(self) -> None:
        wake = threading.Lock()
        wake.acquire()
        done = None
        while True:
            with self._lock:
                job = self._pending.popitem(last=False)[0] if self._pending else None
                closed = self._closed
                if job is None and not closed:
                    self._idle[threading.current_thread()] = wake
            # Reported only now, so that whoever it wakes finds this thread idle.
            if done is not None:
                done.call_soon(done.woken.set)
            done = job
            if job is not None:
                job.run()
            elif closed:
                return
            else:
                wake.acquire()
