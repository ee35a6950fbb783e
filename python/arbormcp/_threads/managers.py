"""Users' context managers, of which the plain ones are entered and left on worker threads."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
)
from contextvars import copy_context
from functools import partial
from itertools import count
from typing import Any

import anyio

from .job import Abandoned, Job, block_on, stop_if_abandoned
from .pool import Threads


def can_run_within(threads: Threads, value: object) -> bool:
    plain = isinstance(value, AbstractContextManager) and not isinstance(
        value, AbstractAsyncContextManager
    )
    return plain and threads.size > 0


async def run_within(
    threads: Threads, manager: AbstractContextManager[Any], function: Callable[[], Any]
) -> Any:
    """As one job, so that nothing that has been entered waits for a thread, or is closed while in use."""

    def within() -> Any:
        manager.__enter__()
        try:
            stop_if_abandoned()
            value = function()
            value = block_on(value) if inspect.iscoroutine(value) else value
        except BaseException as error:
            manager.__exit__(type(error), error, error.__traceback__)
            raise
        manager.__exit__(None, None, None)
        return value

    return await threads.run(within)


@asynccontextmanager
async def entered(
    threads: Threads, value: Any, *, urgent: bool = True
) -> AsyncIterator[Any]:
    """Enter a context manager of either kind; anything else is yielded as it is."""
    if isinstance(value, AbstractAsyncContextManager):
        async with value as inner:
            yield inner
    elif isinstance(value, AbstractContextManager):
        context = (
            copy_context()
        )  # shared, so that `__exit__` can reset what `__enter__` set

        def leave(*exception: Any) -> None:
            context.run(value.__exit__, *exception)

        inner = await _enter(
            threads, lambda: context.run(value.__enter__), leave, urgent
        )
        try:
            yield inner
        except BaseException as error:
            await threads.call(leave, type(error), error, error.__traceback__)
            raise
        await threads.call(leave, None, None, None)
    else:
        yield value


async def _enter(
    threads: Threads, enter: Callable[[], Any], leave: Callable[..., Any], urgent: bool
) -> Any:
    """If the caller is cancelled and `enter` succeeds, whichever of the two comes second leaves."""
    arrivals = count()
    undo = partial(leave, Abandoned, Abandoned(), None)

    def enter_or_undo() -> Any:
        inner = enter()
        return undo() if next(arrivals) else inner

    try:
        return await threads.run(enter_or_undo, urgent=urgent)
    except anyio.get_cancelled_exc_class():
        if next(arrivals):
            threads.submit(Job(undo), urgent=True)
        raise
