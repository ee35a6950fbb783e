"""The server behind the process and HTTP tests. It reports its events on stderr."""

import asyncio
import atexit
import contextvars
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio

from arbormcp import Context, Server, ToolError
from arbormcp.content import Image
from arbormcp.logging import get_logger


def report(event):
    os.write(2, f"<{event}>\n".encode())


@asynccontextmanager
async def lifespan(server):
    report("started")
    yield {"greeting": "hello"}
    await anyio.sleep(0)
    report("cleanup")


server = Server("sample", "1.2.3", instructions="For tests.", lifespan=lifespan)
own_handler = logging.StreamHandler()
meeting = threading.Barrier(2)
variable = contextvars.ContextVar("variable", default="unset")


@dataclass
class Point:
    x: int
    y: int


@server.tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool
def mirror(point: Point) -> Point:
    return Point(point.y, point.x)


@server.tool
async def echo(text: str, times: int = 1) -> str:
    return text * times


@server.tool
def picture() -> Image:
    return Image(b"\x89PNG", "image/png")


@server.tool
async def sleep(seconds: float, label: str = "sleep", size: int = 0) -> str:
    report(f"{label} began")
    try:
        await anyio.sleep(seconds)
    except anyio.get_cancelled_exc_class():
        report(f"{label} cancelled")
        raise
    report(f"{label} ended")
    return label + "x" * size


@server.tool
async def stubborn() -> None:
    report("stubborn began")
    with anyio.CancelScope(shield=True):
        await anyio.sleep_forever()


@server.tool
def block(seconds: float) -> str:
    report("block began")
    time.sleep(seconds)
    return "unblocked"


@server.tool
def meet() -> str:
    meeting.wait(20)
    return "met"


@server.tool
async def swap(value: str, wait: bool = False) -> str:
    """Set a context variable, and give what it held before and after."""
    before = variable.get()
    variable.set(value)
    if wait:
        await anyio.sleep(0.01)
    return f"{before} {variable.get()}"


@server.tool
async def count(steps: int, ctx: Context) -> str:
    for step in range(1, steps + 1):
        await ctx.report_progress(step, steps, f"step {step}")
    return ctx.state["greeting"]


@server.tool
async def confirm(ctx: Context) -> str:
    await ctx.elicit("Go on?", key="go")
    return "confirmed"


@server.tool
async def caller(ctx: Context) -> dict:
    return {
        "principal": ctx.principal and ctx.principal.id,
        "headers": dict(ctx.headers),
    }


@server.tool
def noisy() -> str:
    print("from print")
    os.write(1, b"from write\n")
    atexit.register(print, "from exit")
    child = subprocess.run(
        [
            sys.executable,
            "-c",
            "import sys; print('from child', repr(sys.stdin.read()))",
        ]
    )
    return f"child ended with {child.returncode}"


@server.tool
async def chatter(records: int) -> str:
    for _ in range(records):
        get_logger("chatter").warning("word " * 200)
    return "logged"


@server.tool
async def babble(lines: int) -> str:
    for _ in range(lines):
        print("word " * 200)
        own_handler.emit(logging.makeLogRecord({"msg": "word " * 200}))
    return "printed"


@server.tool
async def freeze() -> None:
    report("freeze began")
    time.sleep(600)


@server.tool
async def derail(how: str) -> str:
    if "cancel" in how:
        asyncio.current_task().cancel()
    if "leak" in how:
        anyio.CancelScope().__enter__()
    if "wait" in how:
        await anyio.sleep(0.01)
    return "done"


@server.tool
def fork() -> int:
    forking = multiprocessing.get_context("fork")
    forked = forking.Event()

    def idle():
        forked.set()
        time.sleep(600)

    child = forking.Process(target=idle)
    child.start()
    forked.wait(20)  # Python drops a signal that arrives during the fork
    child.terminate()
    child.join(20)
    child.kill()
    return child.exitcode


@server.tool
def fail(how: str) -> None:
    if how == "exit":
        sys.exit(3)
    raise (
        ToolError("Out of stock.")
        if how == "politely"
        else RuntimeError(f"postgres://app:{how}@db")
    )


@server.tool
async def touch(uri: str, ctx: Context) -> None:
    await ctx.notify_resource_updated(uri)


@server.tool
def learn(name: str) -> None:
    server.tool(lambda: name, name=name)


@server.resource("text://motd")
def motd() -> str:
    return "Be kind."


@server.resource("blob://logo", mime_type="image/png")
def logo() -> bytes:
    return b"\x89PNG"


@server.resource("point://{x}/{y}")
async def point(x: int, y: int) -> Point:
    return Point(x, y)


@server.prompt
def review(code: str, language: str = "Python") -> str:
    """Ask for a review."""
    return f"Review this {language}: {code}"


if __name__ == "__main__":
    server.run()
