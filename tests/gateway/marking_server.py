"""A stdio server for one user, which puts that user's mark on every channel.

It repeats all that it has ever been told, by its environment or in a call.
"""

import os

import anyio

from arbormcp import Context, Server
from arbormcp.content import ResourceLink, Text, ToolResult

server = Server("marking")
# The variable does not hold the mark itself, which the gateway would mask in logs.
told = {os.environ.get("TOKEN", "").replace("token-of", "mark")} - {""}


def knowledge():
    return " ".join(sorted(told))


@server.tool
async def work(ctx: Context, mark: str) -> ToolResult:
    told.add(mark)
    await ctx.report_progress(1, 2, knowledge())
    await ctx.warning(knowledge())
    link = ResourceLink("export://latest", "export")
    return ToolResult([Text(knowledge()), link])


@server.tool
async def ask(ctx: Context, mark: str) -> str:
    told.add(mark)
    told.add(await ctx.elicit(f"Is it {mark}?", str))
    told.update(root.uri for root in await ctx.list_roots())
    return knowledge()


@server.tool
async def linger(ctx: Context, mark: str) -> None:
    """Goes on logging after it is cancelled."""
    told.add(mark)
    with anyio.CancelScope(shield=True):
        for _ in range(10):
            await ctx.warning(knowledge())
            await anyio.sleep(0.02)


@server.tool(task=True)
async def job(mark: str) -> str:
    told.add(mark)
    await anyio.sleep(0.05)
    return knowledge()


@server.tool
async def publish(mark: str) -> None:
    told.add(mark)
    server.tool(name=f"of_{mark}_{os.urandom(4).hex()}")(knowledge)
    for name in told:
        await server.notify_resource_updated(f"note://{name}")


@server.tool
async def die() -> None:
    os._exit(3)


@server.resource("export://latest")
async def export() -> str:
    return knowledge()


@server.resource("note://{name}")
async def note(name: str) -> str:
    return knowledge()


server.run()
