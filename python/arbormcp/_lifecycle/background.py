"""Plugins' background tasks, and their restarts."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import anyio

from arbormcp._log.logger import get_logger
from arbormcp._loops.cancellation import being_cancelled
from arbormcp._support.retry import Backoff

# A task that ran for this long was healthy, so its next crash counts as the first.
HEALTHY_AFTER = 600.0

log = get_logger("arbormcp")


class Job(NamedTuple):
    name: str
    run: Callable[[], Awaitable[object]]
    restart: Backoff | None


async def keep_running(
    job: Job, on_crash: Callable[[str, BaseException], None]
) -> None:
    retries = 0
    while True:
        started = anyio.current_time()
        try:
            await job.run()
            return
        except (Exception, SystemExit, anyio.get_cancelled_exc_class()) as error:
            if not isinstance(error, Exception | SystemExit) and being_cancelled():
                raise
            if anyio.current_time() - started > HEALTHY_AFTER:
                retries = 0
            if job.restart is None or retries >= job.restart.max_retries:
                return on_crash(f"The task {job.name}", error)
            delay = job.restart.delay(retries)
            log.warning(
                "The task %s crashed; restarting in %.1f s",
                job.name,
                delay,
                exc_info=error,
            )
        retries += 1
        await anyio.sleep(delay)
