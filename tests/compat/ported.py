"""A server in the frameworks' idioms, for whichever dialect the command line names."""

import sys
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

import anyio.from_thread
from pydantic import BaseModel, Field

import arbormcp
from arbormcp.compat import (
    AcceptedElicitation,
    AssistantMessage,
    Context,
    Depends,
    Elicit,
    FastMCP,
    Image,
    Resolve,
    TextResource,
    ToolError,
    get_context,
)

events = []


@asynccontextmanager
async def lifespan(server):
    yield {"server": server.name}


mcp = FastMCP("shop", instructions="Buy.", lifespan=lifespan, dialect=sys.argv[1])


class Item(BaseModel):
    name: str
    price: float = 1.5


@dataclass
class Yes:
    sure: bool


@mcp.tool()
async def echo(text: str, times: int = Field(1, description="How often")) -> str:
    """Repeat.

    Args:
        text: What to say
    """
    return text * times


@mcp.tool(annotations={"read_only_hint": True})
async def items(like: Item, tags: list[str] | None = None) -> list[Item]:
    return [like, Item(name=repr(tags))]


@mcp.tool()
async def untyped():
    return {"a": "é"}


@mcp.tool()
async def picture() -> Image:
    return Image(data=b"x", format="png")


@mcp.tool()
async def fail(on_purpose: bool):
    raise ToolError("sold out") if on_purpose else ValueError("broken")


@mcp.tool()
def where(ctx: Context) -> str:
    if threading.current_thread() is threading.main_thread():
        return "loop"
    anyio.from_thread.run(ctx.info, "from a thread")
    return "thread"


@mcp.tool()
async def about(native: arbormcp.Context, ctx: Context | None = None) -> str:
    assert get_context() is ctx and ctx.native.request_id == native.request_id
    state = ctx.request_context.lifespan_context
    [item] = getattr(read := await ctx.read_resource("shop://motto"), "contents", read)
    client = ctx.session.client_params.clientInfo.name
    return f"{state['server']} {item.content} {client}"


@mcp.tool()
async def ask(ctx: Context) -> str:
    events.append("acted")
    answers = [await ctx.elicit("Sure?", Yes), await ctx.elicit("Sure?", Yes)]
    match answers[1]:
        case AcceptedElicitation(data=data):
            return f"{data} after {events.pop()}, {len(events)} left"
    return f"{answers[0].action} after {events.pop()}, {len(events)} left"


def confirmed():
    return Elicit("Order?", Yes)


@mcp.tool()
async def order(yes: Annotated[Yes, Resolve(confirmed)]) -> str:
    return f"ordered {yes.sure}"


@asynccontextmanager
async def connection():
    try:
        yield "db"
    except ValueError:
        events.append("rolled back")
        raise


def region():
    return "eu"


@mcp.tool()
async def query(
    sql: str,
    area: Annotated[str, arbormcp.Depends(region)],
    db: str = Depends(connection),
) -> str:
    if sql == "bad":
        raise ValueError
    return f"{db} {area} {events and events.pop()}"


@mcp.resource("/stock/{name}/{count}")
def stock(name: str, count: int):
    return [name, count]


mcp.add_resource(TextResource(uri="shop://motto", text="cheap"))


@mcp.prompt()
def greet(who: str):
    return [f"Hello, {who}", AssistantMessage("Hi")]


@mcp.completion()
async def complete(ref, argument, context):
    return [f"{ref.name} {argument.name} {argument.value}"]


mcp.run()
