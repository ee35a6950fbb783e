"""An arbormcp server with a tool for each thing that a gateway must pass on."""

import os
import subprocess
import sys
from typing import Annotated

import anyio
from msgspec import Meta

from arbormcp import Context, RPCError, Server, ToolAnnotations, ToolError
from arbormcp.content import Audio, ResourceLink, ToolResult

server = Server("upstream")
events = []

STUBBORN = """
import signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(flush=True)
time.sleep(60)
"""


@server.tool(annotations=ToolAnnotations.READ_ONLY)
async def echo(text: str) -> str:
    """Repeat some words."""
    return text


@server.tool
async def numbers(count: int) -> list[int]:
    return list(range(count))


@server.tool
async def media() -> ToolResult:
    blocks = [Audio(b"\x00", "audio/wav"), ResourceLink("note://a", "a")]
    return ToolResult(blocks, meta={"example.com/cost": 3})


@server.tool
async def fail(code: int = 0) -> None:
    if code:
        raise RPCError(code, "Refused.", {"why": [1]})
    raise ToolError("Sorry.")


@server.tool
async def work(ctx: Context, label: str) -> str:
    await ctx.report_progress(1, 2, label)
    await ctx.debug(f"details of {label}")
    await anyio.sleep(0.01)
    await ctx.warning(f"careful with {label}")
    return label


@server.tool
async def request(ctx: Context) -> dict:
    return {"meta": ctx.meta, "headers": dict(ctx.headers)}


@server.tool
async def wait(label: str, seconds: float = 60) -> str:
    events.append(f"{label} began")
    try:
        await anyio.sleep(seconds)
    except anyio.get_cancelled_exc_class():
        events.append(f"{label} cancelled")
        raise
    return label


@server.tool
async def happened(event: str) -> int:
    """How often, once it has."""
    while event not in events:
        await anyio.sleep(0.01)
    return events.count(event)


@server.tool
async def interview(ctx: Context) -> str:
    name = await ctx.elicit("Name?", str)
    sample = await ctx.sample("Hi")
    roots = await ctx.list_roots()
    await ctx.report_progress(1)
    return f"{name} {sample.text} {roots[0].uri}"


@server.tool(task=True)
async def job(ctx: Context, label: str, seconds: float = 0, asks: bool = False) -> str:
    if asks:
        return await ctx.elicit("Name?", str)
    return await wait(label, seconds)


@server.tool
async def route(
    region: Annotated[str, Meta(extra_json_schema={"x-mcp-header": "Region"})],
) -> str:
    return region


@server.tool
async def add_tool(name: str) -> None:
    server.tool(name=name)(lambda: name)


@server.tool
async def remove_tool(name: str) -> None:
    server.remove_tool(name)


@server.tool
async def touch(uri: str) -> None:
    await server.notify_resource_updated(uri)


@server.tool
async def pid() -> int:
    return os.getpid()


@server.tool
def breed() -> list[int]:
    """A grandchild that ignores SIGTERM."""
    child = subprocess.Popen(
        [sys.executable, "-S", "-c", STUBBORN], stdout=subprocess.PIPE
    )
    child.stdout.readline()
    return [os.getpid(), child.pid]


@server.resource("note://{name}", cache_ttl=30, complete={"name": lambda a: [a + "!"]})
async def note(name: str) -> str | None:
    if name == "missing":
        return None
    return f"about {name}"


@server.prompt(complete={"name": lambda typed: [f"{typed}{n}" for n in range(150)]})
async def greet(name: str) -> str:
    return f"Greet {name}."


if __name__ == "__main__":
    server.run()
