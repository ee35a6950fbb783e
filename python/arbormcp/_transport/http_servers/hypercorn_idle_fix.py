"""Ends hypercorn's idle wait on connections that their clients have closed.

hypercorn would hold a descriptor for over a minute for each passing client. It offers
no hook, so its idle waits are found among the tasks and cancelled. If a later hypercorn
names them otherwise, closed connections wait for its time-out, and all else works.
"""

import gc
from collections.abc import Callable
from typing import Any

import anyio

from arbormcp._log.logger import get_logger

INTERVAL = 0.1
# With many tasks the search is slow, and is spaced out to take this share of the time.
MAX_SHARE = 0.02

_IDLE_WAIT = "TCPServer._idle_timeout"


async def keep_ending_idle_waits(search: Callable[[], None]) -> None:
    while True:
        started = anyio.current_time()
        try:
            search()
        except (AttributeError, LookupError) as error:
            get_logger("arbormcp").warning(
                "arbormcp does not know this version of hypercorn, so closed "
                "connections are kept until their time-out. Upgrade arbormcp",
                cause=error,
            )
            return
        await anyio.sleep(max(INTERVAL, (anyio.current_time() - started) / MAX_SHARE))


def end_idle_waits_on_asyncio(config: object) -> None:
    import asyncio

    for task in asyncio.all_tasks():
        waiting: Any = task.get_coro()
        if getattr(waiting, "__qualname__", "") == _IDLE_WAIT:
            connection = waiting.cr_frame.f_locals["self"]
            is_closed = connection.reader.at_eof() or connection.writer.is_closing()
            if connection.config is config and is_closed:
                task.cancel()


def end_idle_waits_on_trio(task: Any) -> None:
    """Below `task`, which is or holds hypercorn's."""
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            if not child.name.endswith(_IDLE_WAIT):
                end_idle_waits_on_trio(child)
            elif _has_stopped_reading(task):
                child.coro.cr_frame.f_locals["cancel_scope"].cancel()


def _has_stopped_reading(task: Any) -> bool:
    """All that is left of `TCPServer.run` is to leave its task group."""
    # A plain wrapper hides the coroutine.
    wrapped = gc.get_referents(task.coro.cr_await)
    awaited = [getattr(run, "cr_await", None) for run in wrapped]
    return any(getattr(step, "__name__", "") == "__aexit__" for step in awaited)
