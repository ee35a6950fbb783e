"""A server with a way to every outcome.

With UPSTREAM set to a revision, it is a gateway to a copy of itself, mounted as `up`.
"""

import os
import sys
from pathlib import Path

import anyio
from pydantic import SecretStr

from arbormcp import Context, NotFound, Remote, RPCError, Server, ToolError
from arbormcp.auth import APIKey
from arbormcp.content import ToolResult
from arbormcp.http import UpstreamError
from arbormcp.logging import get_logger

log = get_logger("shop")
server = Server("shop")


@server.tool
async def add(a: int, b: int = 0) -> int:
    log.info("Adding")
    if ledger := os.environ.get("LEDGER"):
        with Path(ledger).open("a") as file:
            file.write("add\n")
    return a + b


@server.tool
async def fail(how: str):
    if how == "result":
        return ToolResult("No.", is_error=True, meta={"reason": "stock"})
    raise {"tool": ToolError("No."), "policy": RPCError(403, "No.")}.get(
        how, KeyError()
    )


@server.tool(scopes=["admin"])
async def wipe() -> None: ...


@server.tool(confirm=True)
async def refund(order: str) -> str:
    log.info("Refunding")
    return "Refunded."


@server.tool
async def ask(ctx: Context) -> None:
    await ctx.elicit("Really?")


@server.tool
async def fetch() -> None:
    raise UpstreamError("Ada may not see order A-17.", status=403)


@server.tool
async def endless(ctx: Context) -> None:
    await ctx.report_progress(1)
    await anyio.sleep_forever()


@server.tool(task=True)
async def export(forever: bool = False) -> str:
    if forever:
        await anyio.sleep_forever()
    return "Exported."


@server.tool(task=True, confirm=True)
async def purge() -> None: ...


if "MCP_STORE_URL" in os.environ:  # Else its store would be in the user's own folder.

    @server.tool(once=True)
    async def pay() -> None: ...

    @server.tool(durable=True)
    async def archive() -> None:
        await anyio.sleep_forever()


@server.tool
async def connect(
    user: str, phrase: SecretStr, options: dict | None = None
) -> None: ...


@server.tool
async def pid() -> int:
    return os.getpid()


@server.resource("order://{number}")
async def order(number: int) -> str:
    if number == 0:
        raise NotFound
    return "An order."


@server.prompt
async def greet() -> str:
    return "Hello."


@server.route("/orders/{number}")
async def show(number: int) -> dict:
    if number == 0:
        raise NotFound
    return {"number": number}


@server.route("/admin", scopes=["admin"])
async def admin() -> None: ...


@server.route("/hooks/{name}", public=True)
async def hook(name: str) -> None:
    raise NotFound


if revision := os.environ.get("UPSTREAM"):
    server = Server("front")
    child = Remote(
        [sys.executable, __file__],
        revision=revision,
        required=True,
        stateless="MCP_WORKERS" in os.environ,  # Or one worker would serve.
    )
    server.mount(child, "up")

if __name__ == "__main__":
    from arbormcp import HTTPConfig

    keys = [
        APIKey("ada", "the-key-of-ada-0123456789", scopes=["read"]),
        APIKey("prometheus", "the-key-of-prometheus-0123", scopes=["metrics"]),
    ]
    server.run(http=HTTPConfig(auth=keys))
