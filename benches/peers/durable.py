"""Durable tasks on the Redis at `MCP_STORE_URL`: ours, or FastMCP's."""

import os
import sys
from contextlib import asynccontextmanager
from time import perf_counter

import anyio


async def add(a: int, b: int) -> int:
    return a + b


def ours():
    from arbormcp import Context, Server

    @asynccontextmanager
    async def lifespan(_server):
        yield perf_counter()  # The store has connected, and no task is taken yet.

    server, runs = Server("bench", lifespan=lifespan), []
    server.tool(add, durable=True)

    @server.tool(durable=True)
    async def add_after_a_restart(a: int, b: int) -> int:
        if os.environ.get("BENCH_FIRST_START"):
            await anyio.sleep_forever()
        runs.append(perf_counter())
        return a + b

    @server.tool
    async def seconds_to_run(count: int, ctx: Context) -> float:
        while len(runs) < count:
            await anyio.sleep(0.02)
        return runs[-1] - ctx.state

    server.run()


def fastmcp():
    from fastmcp import FastMCP
    from fastmcp_tasks import TasksExtension

    server = FastMCP("bench")
    # By default it runs ten at a time, which is fewer than the load has open.
    server.add_extension(
        TasksExtension(url=os.environ["MCP_STORE_URL"], concurrency=64)
    )
    server.tool(add, task=True)
    server.run(show_banner=False, log_level="WARNING")


if __name__ == "__main__":
    {"ours": ours, "fastmcp": fastmcp}[sys.argv[1]]()
