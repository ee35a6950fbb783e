"""Task groups that raise bare exceptions, and context managers held by a task."""

import math
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import copy_context
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

from arbormcp._wire.errors import Error

from .current import running_asyncio

T = TypeVar("T")

# How long a cleanup that has been cancelled gets to unwind.
UNWIND_SECONDS = 0.25

_tasks: set[object] = set()  # asyncio holds its tasks only weakly


@asynccontextmanager
async def background() -> AsyncIterator[TaskGroup]:
    """A task group that ends with its block, and raises a lone exception bare."""
    lone = None
    try:
        async with anyio.create_task_group() as group:
            yield group
            group.cancel_scope.cancel()
    except BaseExceptionGroup as errors:
        # trio adds a cancellation to a failure, and repeats it at the next wait.
        _, failures = errors.split(anyio.get_cancelled_exc_class())
        if failures is None or len(failures.exceptions) > 1:
            raise
        lone = failures.exceptions[0]
    if lone is not None:
        raise lone


class ContextTask(Generic[T]):
    """Keeps a context manager open in a task of its own, which any task may close.

    A cancel scope must be left by the task that entered it, yet pytest's fixtures and
    web frameworks' hooks open a client in one task and close it in another. A task of
    its own also lets a manager hold task groups, and lets its cleanup be timed out.

    The task starts at once, in `group` or else with no parent. Whoever makes it must
    close it. A failure after the manager was entered goes to `on_failure`, or else is
    raised by `close`.
    """

    _value: T

    def __init__(
        self,
        manager: AbstractAsyncContextManager[T],
        *,
        group: TaskGroup | None = None,
        name: str | None = None,
        on_failure: Callable[[BaseException], None] | None = None,
    ) -> None:
        self.finished = anyio.Event()
        self._manager = manager
        self._on_failure = on_failure
        self._was_entered = False
        self._failure: BaseException | None = None
        self._starting = anyio.CancelScope()
        self._cleanup = anyio.CancelScope()
        self._settled = anyio.Event()  # The manager was entered, or never will be.
        self._released = anyio.Event()
        if group is None:
            _spawn(self._hold)
        else:
            group.start_soon(self._hold, name=name)

    @property
    def is_closing(self) -> bool:
        return self._released.is_set()

    async def opened(self) -> T:
        """The manager's value, or its failure to start. Any task may wait for it."""
        await self._settled.wait()
        if self._failure is not None:
            raise self._failure
        if not self._was_entered:
            raise Error("It was cancelled.")
        return self._value

    async def close(self, timeout: float = math.inf) -> bool:
        """Leave the manager, or interrupt its start. Waits even when cancelled.

        Returns False if the cleanup was cancelled for taking over `timeout` seconds.
        """
        if not self._settled.is_set():
            self._starting.cancel()
        self._cleanup.deadline = anyio.current_time() + timeout
        self._released.set()
        with anyio.move_on_after(timeout + UNWIND_SECONDS, shield=True):
            await self.finished.wait()
        if self._failure is not None and self._was_entered:
            raise self._failure
        return self.finished.is_set() and not self._cleanup.cancelled_caught

    async def _hold(self) -> None:
        try:
            with self._starting, self._cleanup:
                async with self._manager as self._value:
                    self._was_entered = True
                    # `close` may have come just too late to interrupt the start. Its
                    # cancellation must not then fall on the manager's cleanup.
                    self._cleanup.shield = self._starting.cancel_called
                    self._settled.set()
                    await self._released.wait()
            if self._on_failure and self._was_entered and not self.is_closing:
                raise Error("A cancel scope or task group that it holds was cancelled.")
        except BaseException as error:
            if self._on_failure is None and isinstance(
                error, anyio.get_cancelled_exc_class()
            ):
                raise  # The event loop is ending.
            if self._on_failure is not None and self._was_entered:
                self._on_failure(error)
            else:
                self._failure = error
        finally:
            self._settled.set()
            self.finished.set()


def _spawn(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    if running_asyncio():
        import asyncio

        task = asyncio.create_task(function())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
    else:
        import trio

        trio.lowlevel.spawn_system_task(function, context=copy_context())
