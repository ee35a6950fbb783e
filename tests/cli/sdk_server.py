"""A server on the official SDK. At `/mcp?old`, it is from before `server/discover`."""

import os

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel
from starlette.responses import PlainTextResponse

server = MCPServer("official", version="3.0")


class Name(BaseModel):
    name: str


@server.tool()
async def add(a: int, b: int, ctx: Context, label: str | None = None) -> str:
    """Add two numbers."""
    await ctx.report_progress(1, 1, "adding")
    return f"{label!r} {a + b}\u2028end"


@server.tool()
async def greet(ctx: Context) -> str:
    return "Hello, " + (await ctx.elicit("Who are you?", Name)).data.name


inner = server.streamable_http_app()


async def app(scope, receive, send):
    if scope.get("method") == "DELETE":
        os.write(2, b"<session ended>\n")
    is_new = (b"mcp-protocol-version", b"2026-07-28") in scope.get("headers", ())
    if is_new and scope["query_string"] == b"old":
        refusal = PlainTextResponse("Unsupported protocol version", 400)
        return await refusal(scope, receive, send)
    await inner(scope, receive, send)


if __name__ == "__main__":
    uvicorn.run(
        app, host="127.0.0.1", port=int(os.environ["PORT"]), log_level="warning"
    )
