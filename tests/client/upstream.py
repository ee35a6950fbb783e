"""An arbormcp server with a tool for each thing that a client must handle."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Annotated

import anyio
from msgspec import Meta

from arbormcp import Context, RPCError, Server, ToolError
from arbormcp.content import Image

server = Server("upstream", "3.0", instructions="Be brief.")
events = []

STUBBORN = """
import signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(flush=True)
time.sleep(60)
"""


@dataclass
class Order:
    name: str
    count: int = 1


@server.tool
async def echo(text: str) -> str:
    return text


@server.tool
async def picture() -> Image:
    return Image(b"\x00\xff", "image/png")


@server.tool
async def fail(code: int = 0) -> None:
    if code:
        raise RPCError(code, "Refused.", {"why": [1]})
    raise ToolError("Sorry.")


@server.tool
async def work(ctx: Context, label: str = "") -> str:
    await ctx.report_progress(1, 2, label)
    await ctx.debug(f"details of {label}")
    await ctx.warning(f"careful with {label}")
    await ctx.report_progress(2, 2, label)
    return label


async def wait_for(label, seconds):
    events.append(f"{label} began")
    try:
        await anyio.sleep(seconds)
    except anyio.get_cancelled_exc_class():
        events.append(f"{label} cancelled")
        raise
    return label


@server.tool
async def wait(label: str, seconds: float = 60) -> str:
    return await wait_for(label, seconds)


@server.tool
async def happened(event: str) -> int:
    """How often, once it has."""
    while event not in events:
        await anyio.sleep(0.01)
    return events.count(event)


@server.tool
async def interview(ctx: Context) -> str:
    await ctx.elicit("Ready?")
    order = await ctx.elicit("What?", Order)
    sample = await ctx.sample("Hi")
    roots = await ctx.list_roots()
    return f"{order} {sample.text} {roots[0].uri}"


@server.tool
async def ask(question: str, ctx: Context) -> str:
    return await ctx.elicit(question, str)


@server.tool(task=True)
async def job(label: str, ctx: Context, seconds: float = 0, asks: bool = False) -> str:
    await wait_for(label, seconds)
    if asks:
        return await ctx.elicit("Name?", str)
    return label


@server.tool
async def route(
    region: Annotated[str, Meta(extra_json_schema={"x-mcp-header": "Region"})],
) -> str:
    return region


@server.tool
async def change(uri: str = "") -> None:
    if uri:
        await server.notify_resource_updated(uri)
    else:
        server.prompt(name=f"added{time.monotonic_ns()}")(lambda: "")


@server.tool
async def surroundings() -> dict:
    return {"env": dict(os.environ), "cwd": os.getcwd(), "pid": os.getpid()}


@server.tool
def breed() -> list[int]:
    """Two grandchildren that ignore SIGTERM, of which one leaves our process group."""
    pids = []
    for leaves in (False, True):
        child = subprocess.Popen(
            [sys.executable, "-S", "-c", STUBBORN],
            stdout=subprocess.PIPE,
            start_new_session=leaves,
        )
        child.stdout.readline()
        pids.append(child.pid)
    return [os.getpid(), *pids]


@server.tool
async def die() -> None:
    os.write(2, b"out of luck\n")
    os.kill(os.getpid(), signal.SIGKILL)


@server.resource("note://{name}")
async def note(name: str) -> str:
    return f"about {name}"


@server.prompt
async def greet(name: str) -> str:
    return f"Greet {name}."


if __name__ == "__main__":
    server.run()
