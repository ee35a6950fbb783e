"""A server that asks in every way. What it does goes into the file DESK_LEDGER."""

import json
import os
import sys
import time
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
from msgspec import Meta

from arbormcp import Context, Declined, Remote, Server, ToolError

if clock := os.environ.get("DESK_CLOCK"):  # A file with the seconds to skip.
    real_time = time.time
    time.time = lambda: real_time() + float(Path(clock).read_text() or 0)

server = Server("Desk", "1.0.0", tool_search="DESK_SEARCH" in os.environ)


def note(*what):
    with Path(os.environ["DESK_LEDGER"]).open("a") as ledger:
        ledger.write(json.dumps(what) + "\n")


@server.tool(confirm="Refund this order?")
async def refund(order: str, amount: int = 5) -> str:
    note("refund", order, amount)
    return f"Refunded {order}."


@server.tool(confirm=True, task=True)
async def rebuild() -> str:
    note("rebuild")
    return "Rebuilt."


@server.tool(confirm=True, once=True)
async def charge() -> str:
    note("charge")
    return "Charged."


@server.tool
async def let_an_hour_pass() -> None:
    earlier = time.time
    time.time = lambda: earlier() + 3600


@dataclass
class Booking:
    name: Annotated[str, Meta(title="Your name", description="As in your passport.")]
    code: Annotated[str, Meta(pattern="^[A-Z]{3}$")]
    guests: Annotated[int, Meta(ge=1, le=8)]
    day: date
    room: Literal["single", "double"] = "double"
    extras: list[Literal["parking", "cot", "dinner"]] = field(default_factory=list)
    breakfast: bool = True
    smoker: bool | None = None
    tip: float | None = None
    remark: str = "None."


@server.tool
async def book(hotel: str, ctx: Context) -> dict:
    try:
        booking = await ctx.elicit(f"Book a room at {hotel}?", Booking)
    except Declined:
        return {"declined": True}
    return asdict(booking)


@server.tool
async def ask(ctx: Context, form: dict[str, Any]) -> dict:
    return await ctx.elicit("Fill this in.", form)


@server.tool
async def erase(name: str, ctx: Context) -> str:
    if json.dumps(["erase", name]) in Path(os.environ["DESK_LEDGER"]).read_text():
        raise ToolError("There is no such thing.")
    await ctx.elicit(f"Erase {name}?", key="sure")
    note("erase", name)
    return "Erased."


@server.tool
async def connect(url: str, ctx: Context) -> str:
    await ctx.elicit_url("Connect your account.", url)
    return "Opened."


@server.tool
async def together(ctx: Context) -> dict:
    """Two questions in one round, which need different capabilities."""
    answers = {}

    async def name():
        answers["name"] = await ctx.elicit("Your name?", str, key="name")

    async def visit():
        await ctx.elicit_url("Pay here.", "http://127.0.0.1/pay")

    async with anyio.create_task_group() as group:
        group.start_soon(name)
        group.start_soon(visit)
    return answers


@server.tool
async def pay(ctx: Context) -> str:
    """One question after another, which need different capabilities."""
    await ctx.elicit_url("Pay here.", "http://127.0.0.1/pay")
    return "Paid by " + await ctx.elicit("Your name?", str, key="name")


@server.tool
async def survey(ctx: Context) -> list[str]:
    """Two questions at once, each of which waits in place."""
    answers = []

    async def put(question):
        answers.append(await ctx.in_place(lambda ctx: ctx.elicit(question, str)))

    async with anyio.create_task_group() as group:
        group.start_soon(put, "Who?")
        group.start_soon(put, "Why?")
    return answers


@server.tool
async def idle() -> None:
    note("idle")
    await anyio.sleep_forever()


@server.prompt
async def letter(to: str, ctx: Context) -> str:
    return f"Write to {to} about {await ctx.elicit('About what?', str)}."


@server.tool
async def facts(ctx: Context) -> dict:
    return {"can_ask": ctx.supports("elicitation"), "modules": list(sys.modules)}


if __name__ == "__main__":
    if revision := os.environ.pop("DESK_BEHIND_GATEWAY", None):
        # The child is given all that it would need to open a browser of its own.
        env = {name: os.environ[name] for name in ("DESK_LEDGER", "BROWSER")}
        child = Remote([sys.executable, __file__], env=env, revision=revision)
        server = Server("Front", "1.0.0")
        server.mount(child)
    server.run()
