"""One function run on a worker thread, for a task that waits for it.

The function can have that task await things on its behalf, by `block_on`.
"""

import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio

from arbormcp._loops.current import name_loop
from arbormcp._loops.loop import Loop
from arbormcp._wire.errors import Error

T = TypeVar("T")

# A value, or the exception that came in its place.
Outcome = tuple[Any, BaseException | None]

_running = threading.local()


class Abandoned(BaseException):
    """Raised in a thread that turns to a call which has timed out or been cancelled."""


def on_worker_thread() -> bool:
    """Whether this is a user's plain function, with a task waiting for it."""
    return getattr(_running, "job", None) is not None


def block_on(awaitable: Awaitable[T]) -> T:
    """From a worker thread: have the task that waits for it await something."""
    job: Job | None = getattr(_running, "job", None)
    if job is None:
        raise Error(
            "block_on is for plain `def` handlers on a worker thread. "
            "In `async def`, use await."
        )
    return job.delegate(awaitable)  # type: ignore[no-any-return]


class Job:
    """A function, its context and, in the end, its outcome."""

    outcome: Outcome | None = None
    abandoned = False
    _delegated: Awaitable[Any] | None = None
    _replies: SimpleQueue[Outcome] | None = None  # Few jobs call `block_on`.

    def __init__(self, function: Callable[[], Any], loop: Loop) -> None:
        self.context = copy_context()
        self._function = function
        self._loop = loop
        self._waiter = loop.new_waiter()

    def run(self) -> None:
        """On the worker thread."""
        _running.job = self
        self.context.run(name_loop, None)
        try:
            self.outcome = self.context.run(self._function), None
        except BaseException as error:
            self.outcome = None, error
        _running.job = None

    def report(self) -> None:
        """On the worker thread: wake the task, for the outcome or for `delegate`."""
        self._loop.call_from_thread(self._wake)

    def delegate(self, awaitable: Awaitable[Any]) -> Any:
        """On the worker thread: wait until the task has awaited this."""
        # Made before the check, so that `abandon` sees the queue or is seen here.
        replies = self._replies = SimpleQueue()
        try:
            if self.abandoned:
                raise Abandoned
            self._delegated = awaitable
            self.report()
            return _unpack(*replies.get())
        except Abandoned:
            if isinstance(awaitable, Coroutine):
                awaitable.close()
            raise

    async def result(self) -> Any:
        """Await what the function delegates, until it has an outcome."""
        while True:
            await self._waiter
            if self.outcome is not None:
                return _unpack(*self.outcome)
            assert self._delegated is not None and self._replies is not None
            self._waiter = self._loop.new_waiter()
            try:
                self._replies.put((await self._delegated, None))
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                self._replies.put((None, error))

    def abandon(self) -> None:
        """Nobody waits any more, so `block_on` fails."""
        self.abandoned = True
        if self._replies is not None:
            self._replies.put((None, Abandoned()))

    def _wake(self) -> None:
        self._loop.wake(self._waiter)


class Sequel(Job):
    """A job whose thread first runs another, with no wait between, in one context.

    Submit this one alone. Each is waited for, and abandoned, by itself.
    """

    def __init__(self, first: Job, function: Callable[[], Any]) -> None:
        super().__init__(function, first._loop)
        self.context = first.context
        self._first = first

    def run(self) -> None:
        self._first.run()
        self._first.report()
        super().run()


def _unpack(value: Any, error: BaseException | None) -> Any:
    if error is not None:
        raise error
    return value
