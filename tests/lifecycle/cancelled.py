"""Serves both transports, cancels itself on request, and prints what is left behind."""

import gc
import json
import os
import sys
import threading

import anyio

from tests.support.sample_server import server


def census():
    gc.collect()
    return [
        len(anyio.get_running_tasks()),
        threading.active_count(),
        len(os.listdir("/dev/fd")),
    ]


async def main():
    asked = anyio.Event()

    @server.tool
    async def quit() -> None:
        asked.set()

    before = census()
    if sys.argv[2] == "native":
        import asyncio

        task = asyncio.create_task(server.serve())
        await asked.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
    else:
        async with anyio.create_task_group() as group:
            group.start_soon(server.serve)
            await asked.wait()
            group.cancel_scope.cancel()
    print(json.dumps({"before": before, "after": census()}), flush=True)


anyio.run(main, backend=sys.argv[1])
