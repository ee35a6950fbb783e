"""Runs the event loop of a process that is the server's own."""

import inspect
from collections.abc import Callable, Coroutine
from contextlib import suppress
from importlib import import_module
from traceback import walk_tb
from typing import Any

import anyio

from arbormcp._log.logger import get_logger
from arbormcp._support.tuning import collector_paused, collector_tuned

Main = Callable[[], Coroutine[Any, Any, None]]

log = get_logger("arbormcp")


def run_process(main: Main, backend: str, *, uvloop: bool) -> None:
    """Run `main` to its end. With `uvloop`, asyncio runs on that if it is installed."""
    with collector_paused():  # These imports are a third of the time to start.
        with suppress(ImportError):  # A private name. anyio imports it later anyway.
            import_module(f"anyio._backends._{backend}")
        loop_factory = uvloop_factory() if uvloop and backend == "asyncio" else None
    with collector_tuned():
        if backend == "asyncio":
            _run_on_asyncio(main, loop_factory)
        else:
            anyio.run(main, backend=backend)


def _run_on_asyncio(main: Main, loop_factory: Any) -> None:
    import asyncio

    with asyncio.Runner(loop_factory=loop_factory) as runner:
        loop = runner.get_loop()
        task = loop.create_task(main(), name="arbormcp")
        while not task.done():
            try:
                loop.run_until_complete(task)
            except SystemExit as error:
                # asyncio stops the whole loop for it. The task has ended all the
                # same, and whoever awaits that gets the exception.
                if task.done() or not _ended_a_task(error):
                    raise
                log.warning("A task called sys.exit. The server carries on")
        task.result()


def uvloop_factory() -> Any:
    """None if uvloop is not installed."""
    try:
        import uvloop
    except ImportError:
        return None
    return uvloop.new_event_loop


def _ended_a_task(error: SystemExit) -> bool:
    frames = walk_tb(error.__traceback__)
    return any(frame.f_code.co_flags & inspect.CO_COROUTINE for frame, _ in frames)
