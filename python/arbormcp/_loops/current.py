"""Questions about the current task: which event loop runs it, and is it cancelled?"""

import math
import sys

import anyio

from arbormcp._wire.errors import StartupError

from .loop import Loop


def running_asyncio() -> bool:
    """Whether the current task is asyncio's. Imports no asyncio into a trio program."""
    asyncio = sys.modules.get("asyncio")
    if asyncio is None:
        return False
    return anyio.get_cancelled_exc_class() is asyncio.CancelledError


def current_loop() -> Loop:
    """A new `Loop` for the event loop of the current task."""
    if running_asyncio():
        from .asyncio_cancel import can_inspect_tasks
        from .on_asyncio import AsyncioLoop, ScopedAsyncioLoop

        return AsyncioLoop() if can_inspect_tasks() else ScopedAsyncioLoop()
    from .on_trio import TrioLoop

    return TrioLoop()


def refuse_running_loop() -> None:
    """Raise `StartupError` where `run` could not start an event loop of its own."""
    try:
        anyio.get_cancelled_exc_class()
    except RuntimeError:  # There is none.
        return
    raise StartupError(
        "run() starts an event loop, and one is running already, as in `async def` or "
        "a notebook. Write `await server.serve(...)` in its place."
    )


def name_loop(name: str | None) -> None:
    """Tell anyio which loop, if any, runs the current context.

    It asks sniffio, which sees no loop in an asyncio callback, and believes a thread
    with a copy of the loop's context to be the loop's.
    """
    sniffio = sys.modules.get("sniffio")
    if sniffio is not None:
        sniffio.current_async_library_cvar.set(name)


def being_cancelled() -> bool:
    """Whether the current task is really being cancelled.

    Catching a cancellation does not show that: the exception may have outlived its
    scope or, on asyncio, have come from another task.
    """
    if anyio.current_effective_deadline() == -math.inf:
        return True
    return running_asyncio() and bool(
        sys.modules["asyncio"].current_task().cancelling()
    )
