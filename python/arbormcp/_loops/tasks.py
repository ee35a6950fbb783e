"""Background tasks, in ways that the code around them does not notice."""

import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import copy_context
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

T = TypeVar("T")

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


class Held(Generic[T]):
    """Keeps a context manager open in a task of its own, which any task may end.

    A cancel scope must be left by the task that entered it, yet pytest's fixtures and
    web frameworks' hooks open a client in one task and close it in another. This task
    has no parent, so whoever opens it must close it.
    """

    _value: T

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager
        self._starting = anyio.CancelScope()
        self._started = anyio.Event()
        self._released = anyio.Event()
        self.finished = anyio.Event()
        self._failure: BaseException | None = None
        _spawn(self._hold)

    async def opened(self) -> T:
        """The manager's value, or its failure to start. Any task may wait for it."""
        await self._started.wait()
        if self._failure is not None:
            raise self._failure
        return self._value

    async def close(self) -> None:
        """Leave the manager, or interrupt its start. Waits even when cancelled."""
        if not self._started.is_set():
            self._starting.cancel()
        self._released.set()
        with anyio.CancelScope(shield=True):
            await self.finished.wait()
        if self._failure is not None and hasattr(self, "_value"):
            raise self._failure

    async def _hold(self) -> None:
        try:
            with self._starting:
                async with self._manager as self._value:
                    self._started.set()
                    await self._released.wait()
        except anyio.get_cancelled_exc_class():
            raise  # The event loop is ending.
        except BaseException as error:
            self._failure = error
        finally:
            self._started.set()
            self.finished.set()


def running_asyncio() -> bool:
    """Without importing asyncio into a program that runs on trio."""
    asyncio = sys.modules.get("asyncio")
    if asyncio is None:
        return False
    return anyio.get_cancelled_exc_class() is asyncio.CancelledError


def _spawn(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    if running_asyncio():
        import asyncio

        task = asyncio.create_task(function())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
    else:
        import trio

        trio.lowlevel.spawn_system_task(function, context=copy_context())
