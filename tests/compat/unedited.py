"""A server on the official SDK, which the tests also run with `--compat`."""

import enum
from dataclasses import dataclass
from typing import Annotated, Any

from mcp import MCPError, types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, Resolve
from mcp.server.mcpserver.exceptions import ResourceNotFoundError
from mcp.server.mcpserver.prompts import base
from mcp.types import CallToolResult, SamplingMessage, TextContent, ToolAnnotations
from pydantic import BaseModel, Field

mcp = MCPServer("unedited", "A title", instructions="Use it.")


class Size(enum.Enum):
    SMALL = "small"


class Order(BaseModel):
    size: Size
    item_count: int = Field(1, alias="itemCount")


@dataclass
class Point:
    x: int
    y: int = 0


class Sure(BaseModel):
    sure: bool


@mcp.tool(title="Place", annotations=ToolAnnotations(destructive_hint=True))
def place(order: Order, schema: str, note=None) -> Order | None:
    """Place an order."""
    return order


@mcp.tool()
def point(x: Annotated[int, Field(ge=5)]) -> Point:
    return Point(x)


@mcp.tool()
def table() -> dict[str, Any]:
    return {"ratio": 0.5, "note": None}


@mcp.tool()
def nothing() -> list[int]:
    return []


@mcp.tool()
def wrong() -> int:
    return "text"


@mcp.tool()
def whole() -> CallToolResult:
    return CallToolResult(
        content=[TextContent(text="no")], is_error=True, _meta={"a": 1}
    )


@mcp.tool()
def protocol():
    raise MCPError(code=-32602, message="Not now.", data={"retry": True})


@mcp.tool()
async def notices(ctx: Context) -> str:
    await ctx.warning("first")
    params = types.LoggingMessageNotificationParams(level="info", data={"step": 2})
    await ctx.session.send_notification(types.LoggingMessageNotification(params=params))
    answer = await ctx.elicit_url("Pay", "https://example.com/pay", "payment")
    await ctx.session.send_elicit_complete("payment")
    return answer.action


def ask(name: str):
    return Elicit(f"Delete {name}?", Sure)


@mcp.tool()
async def delete(name: str, answer: Annotated[Sure, Resolve(ask)], ctx: Context) -> str:
    message = SamplingMessage(role="user", content=TextContent(text=name))
    reply = await ctx.session.create_message([message], max_tokens=5)
    return f"{answer.sure} {isinstance(reply.content, TextContent)}"


@mcp.resource("notes://all", mime_type="application/json")
def notes():
    return {"notes": []}


@mcp.resource("notes://{id}")
def note(id: int) -> str:
    raise ResourceNotFoundError(f"No note {id}.")


@mcp.prompt(title="Review")
def review(code: str, style: str = Field("brief", description="How")):
    return [base.UserMessage(code), base.AssistantMessage(style)]


if __name__ == "__main__":
    mcp.run()
