"""A server with a handler that blocks the event loop."""

import time

from arbormcp import Context, Server

server = Server("blocker")


@server.tool
async def rude() -> None:
    time.sleep(0.5)


@server.tool
def polite() -> None:
    time.sleep(0.2)


@server.tool
async def who(ctx: Context) -> str:
    if ctx.client is None:
        return "unknown"
    return f"{ctx.client.name} {ctx.client.version}"


@server.tool
def spare() -> None:
    pass
