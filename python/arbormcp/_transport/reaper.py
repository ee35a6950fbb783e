"""On asyncio, hypercorn keeps a connection that its client has closed until the idle time-out ends.

That would hold a descriptor for over a minute for each passing client. It offers no hook, so the idle
waits are found among the loop's tasks. If a later hypercorn names them otherwise, nothing is found.
"""

import asyncio

import anyio

INTERVAL = 0.1
# With many tasks the search is slow, and is spaced out to take this share of the time.
MAX_SHARE = 0.02


async def reap_closed_connections(config: object) -> None:
    while True:
        started = anyio.current_time()
        _end_idle_waits(config)
        await anyio.sleep(max(INTERVAL, (anyio.current_time() - started) / MAX_SHARE))


def _end_idle_waits(config: object) -> None:
    for task in asyncio.all_tasks():
        waiting = task.get_coro()
        if getattr(waiting, "__qualname__", "") == "TCPServer._idle_timeout":
            connection = waiting.cr_frame.f_locals["self"]  # type: ignore[union-attr]
            if connection.config is config and (connection.reader.at_eof() or connection.writer.is_closing()):
                task.cancel()
