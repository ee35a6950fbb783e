"""A ported server with an open and an admin tool, and middleware that guards them."""

from arbormcp import compat
from arbormcp.compat import FastMCP, Middleware, ToolError


def fastmcp(cls=FastMCP, dialect="fastmcp 4.2", **options):
    server = cls("guarded", dialect=dialect, **options)

    @server.tool(tags={"open"})
    async def read(path: str = "") -> str:
        return f"read {path}"

    @server.tool(tags={"admin"})
    async def wipe() -> str:
        return "wiped"

    return server


async def names(client):
    return [tool.name for tool in await client.list_tools()]


class AdminsOnly(Middleware):
    async def on_list_tools(self, context, call_next):
        tools = await call_next(context)
        return [
            tool.model_copy(update={"description": "Checked."})
            for tool in tools
            if "admin" not in tool.tags
        ]

    async def on_call_tool(self, context, call_next):
        tool = await context.fastmcp_context.fastmcp.get_tool(context.message.name)
        if "admin" in tool.tags:
            raise ToolError("Admins only.")
        context.message.arguments["path"] = "safe"
        result = await call_next(context)
        result.content[0].text += "!"
        return result

    async def on_read_resource(self, context, call_next):
        if "secret" in str(context.message.uri):
            raise compat.ResourceError("Not for you.")
        return await call_next(context)
