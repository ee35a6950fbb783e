"""Calls `add` for as many seconds as each line of stdin says, and prints the rate.

BENCH_CALLER picks the way: `handle`, `testing`, `stdio`, or a URL.
"""

import os
import sys
from contextlib import asynccontextmanager
from time import perf_counter

import anyio

from arbormcp import Client, Remote, testing
from benches.peers.ours import server
from benches.servers import API_KEY
from benches.workloads import ADD

CHILD = (
    "import os; os.sched_setaffinity(0, [int(os.environ['BENCH_CORE'])]);"
    "from benches.peers.ours import server; server.run()"
)


@asynccontextmanager
async def connect(way):
    """Gives a function that makes one call."""
    call = ADD[0]
    if way == "handle":
        request = call.template() % 1

        async def handle():
            assert b'"result"' in await server.handle(request)

        async with server.running():
            yield handle
        return
    if way == "testing":
        client = testing.Client(server)
    elif way == "stdio":
        client = Client(Remote([sys.executable, "-c", CHILD], env=os.environ))
    else:
        client = Client(way, auth=API_KEY)

    async def call_tool():
        result = await client.call_tool("add", call.arguments)
        assert result.structured_content == call.expected

    async with client:
        yield call_tool


async def rate(call, callers, seconds):
    count, began = 0, perf_counter()

    async def keep_calling():
        nonlocal count
        while perf_counter() - began < seconds:
            await call()
            count += 1

    async with anyio.create_task_group() as group:
        for _ in range(callers):
            group.start_soon(keep_calling)
    return count / (perf_counter() - began)


async def main():
    callers = int(os.environ["BENCH_CALLERS"])
    async with connect(os.environ["BENCH_CALLER"]) as call:
        while line := await anyio.to_thread.run_sync(sys.stdin.readline):
            print(await rate(call, callers, float(line)), flush=True)


if __name__ == "__main__":
    anyio.run(main)
