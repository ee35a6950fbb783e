"""One function on its way to a worker thread, and its line back to the task that waits for it."""

import inspect
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import current_token

from arbormcp._wire.errors import Error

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


def on_worker_thread() -> bool:
    return getattr(_running, "job", None) is not None


def stop_if_abandoned() -> None:
    if _running.job.abandoned:
        raise Abandoned


def block_on(awaitable: Awaitable[T]) -> T:
    """From a worker thread: have the task that is waiting for this thread await something."""
    job: Job | None = getattr(_running, "job", None)
    if job is None:
        raise Error(
            "block_on is for plain `def` handlers on a worker thread. In `async def`, use await."
        )
    return job.delegate(awaitable)  # type: ignore[no-any-return]


class Job:
    __slots__ = (
        "abandoned",
        "call_soon",
        "context",
        "errand",
        "function",
        "outcome",
        "replies",
        "woken",
    )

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
