"""A server to try `call` and `list` on."""

import os
import sys
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from arbormcp import Context, Server

NASTY = "\x1b]0;title\x07\x1b[2J\x9b\u202e\u200b\U000e0041hello"

server = Server("sample", "2.0")


@dataclass
class Order:
    name: str
    count: Annotated[int, Meta(ge=1)]
    size: Literal["small", "large"] = "small"
    gift: bool = False


@server.tool
def show(
    title: str, count: int = 0, order: Order | None = None, tags: tuple[str, ...] = ()
) -> str:
    """Show the arguments.

    This paragraph is not in the table.
    """
    return repr((title, count, order, tags))


@server.tool
def route(
    region: Annotated[str, Meta(extra_json_schema={"x-mcp-header": "Region"})],
) -> str:
    return region


@server.tool
async def order(ctx: Context) -> str:
    await ctx.report_progress(1, 2, "asking")
    return repr(await ctx.elicit("What will it be?", Order))


@server.tool
async def sign_in(ctx: Context) -> str:
    await ctx.elicit_url("Sign in.", "https://example.com/login")
    return "signed in"


@server.tool(description=NASTY)
async def nasty(ctx: Context) -> str:
    print(NASTY, file=sys.stderr)
    await ctx.report_progress(1, message=NASTY)
    await ctx.info(NASTY)
    await ctx.elicit(NASTY)
    return NASTY


@server.tool
def die() -> None:
    os._exit(7)


@server.resource("sample://notes/{name}")
def note(name: str) -> str:
    return f"{name}{NASTY}"


@server.resource("sample://logo", mime_type="image/png")
def logo() -> bytes:
    return b"\x89PNG\r\n\0"
