"""arbormcp, with every check and default on. The environment picks the transport."""

import os
from typing import Annotated

from arbormcp import Context, Depends, Server
from benches.peers.tools import UPSTREAM, register


async def fetch(item: int, ctx: Context) -> int:
    return (await ctx.state.get(f"/{item}"))["id"]


def upstream(_server):
    from arbormcp.http import Client

    return Client(UPSTREAM)


server = Server("bench", "1.0.0", lifespan=upstream if UPSTREAM else None)
register(server, fetch)


async def offset() -> int:
    return 0


async def transaction():
    yield 0


async def add_with_function(a: int, b: int, c: Annotated[int, Depends(offset)]) -> int:
    return a + b + c


async def add_with_generator(
    a: int, b: int, c: Annotated[int, Depends(transaction)]
) -> int:
    return a + b + c


def connection():
    yield 0


def add_sync_with_generator(
    a: int, b: int, c: Annotated[int, Depends(connection)]
) -> int:
    return a + b + c


async def index() -> str:
    return "all notes"


async def note(id: int) -> str:
    return f"note {id}"


if os.environ.get("BENCH_DEPENDENCIES"):
    server.tool(add_with_function)
    server.tool(add_with_generator)
    server.tool(add_sync_with_generator)
if os.environ.get("BENCH_RESOURCES"):
    server.resource("notes://index")(index)
    server.resource("notes://note/{id}")(note)

if __name__ == "__main__":
    server.run()
