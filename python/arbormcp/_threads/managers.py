"""Enters and leaves users' context managers, the plain ones on worker threads."""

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

from arbormcp._loops.current import name_loop

from .job import Abandoned
from .pool import Threads


@asynccontextmanager
async def entered(threads: Threads, value: Any) -> AsyncIterator[Any]:
    """Enter a context manager of either kind; anything else is yielded as it is."""
    if isinstance(value, AbstractAsyncContextManager):
        async with value as inner:
            yield inner
    elif isinstance(value, AbstractContextManager):
        # Shared, so that `__exit__` can reset what `__enter__` set.
        context = copy_context()
        context.run(name_loop, None)

        def leave(*exception: Any) -> None:
            context.run(value.__exit__, *exception)

        inner = await _enter(threads, lambda: context.run(value.__enter__), leave)
        try:
            yield inner
        except BaseException as error:
            await threads.call(leave, type(error), error, error.__traceback__)
            raise
        await threads.call(leave, None, None, None)
    else:
        yield value


async def _enter(
    threads: Threads, enter: Callable[[], Any], leave: Callable[..., Any]
) -> Any:
    """Call `enter` on a thread. If the caller is cancelled meanwhile, undo it."""
    # The cancellation and the end of `enter` race. Each takes a number, atomically, and
    # whichever comes second calls `leave`, so that is called exactly once.
    arrivals = count()
    undo = partial(leave, Abandoned, Abandoned(), None)

    def enter_or_undo() -> Any:
        inner = enter()
        if next(arrivals):
            undo()
        return inner

    try:
        return await threads.run(enter_or_undo, urgent=True)
    except anyio.get_cancelled_exc_class():
        if next(arrivals):
            threads.submit(threads.new_job(undo), urgent=True)
        raise
