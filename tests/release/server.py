"""A server written against the first release. It runs on that and on today's code."""

import os
from dataclasses import dataclass
from typing import Literal

import anyio

from arbormcp import Context, Limits, RPCError, Server, ToolError

# Small results, so that the prompts take several pages.
server = Server("old shop", limits=Limits(max_result_bytes=8_000))


@dataclass
class Delivery:
    street: str
    speed: Literal["slow", "fast"] = "slow"
    parcels: int = 1
    insured: bool | None = None


@server.tool
async def order(item: str, price: float, ctx: Context) -> list[str]:
    """Asks every kind of question."""
    await ctx.elicit(f"Order {item} for {price}?")
    name = await ctx.elicit("Name?", str, key="name")
    delivery = await ctx.elicit("Where to?", Delivery)
    await ctx.elicit_url("Pay here", "https://shop.example/pay")
    roots = await ctx.list_roots()
    greeting = await ctx.sample(f"Greet {name}", system_prompt="Be brief.")
    return [name, repr(delivery), roots[0].uri, greeting.text]


@server.tool(task=True)
async def greet(ctx: Context) -> str:
    return "Hello, " + await ctx.elicit("Name?", str, key="name")


@server.tool(task=True)
async def end(how: str) -> dict[str, str]:
    if how == "rpc error":
        raise RPCError(4711, "No stock.", {"left": 0})
    if how == "tool error":
        raise ToolError("No stock.")
    return {"how": how}


@server.tool(task=True)
async def wait(label: str) -> None:
    os.write(2, f"<{label} began>\n".encode())
    try:
        await anyio.sleep_forever()
    finally:
        os.write(2, f"<{label} ended>\n".encode())


@server.tool
async def chat(ctx: Context) -> list[bool]:
    await ctx.warning("small")
    await ctx.error("big")
    features = "elicitation", "elicitation.url", "sampling", "sampling.tools", "roots"
    return [ctx.supports(feature) for feature in features]


@server.tool
async def touch(uri: str, ctx: Context) -> None:
    await ctx.notify_resource_updated(uri)


@server.tool
async def grow() -> None:
    server.tool(lambda: "new", name="grown")


@server.resource("stock://{item}")
async def stock(item: str) -> str:
    return "3"


for number in range(6):
    server.prompt(lambda: "Hello", name=f"prompt{number}", description="word " * 200)

if __name__ == "__main__":
    server.run()
