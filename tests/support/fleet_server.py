"""The server behind the fleet tests. It reports what happens to it on stderr."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import anyio

from arbormcp import Context, Plugin, RPCError, Server, ToolError

server = Server("fleet")


def report(event):
    os.write(2, f"<{event}>\n".encode())


class Life(Plugin):
    async def setup(self, ctx, config):
        if (poison := os.environ.get("POISON")) and Path(poison).exists():
            raise RuntimeError("poisoned")

    async def on_ready(self, ctx):
        report(f"ready {os.getpid()}")

    async def on_shutdown(self):
        report(f"stopped {os.getpid()}")


server.use(Life())


@server.tool
async def pid() -> str:
    return str(os.getpid())


@server.tool(task=True)
async def work(
    label: str = "work", seconds: float = 0, until: str = "", size: int = 0
) -> str:
    """Ends after `seconds`, once the file `until` exists."""
    report(f"{label} began")
    report(f"{label} in {os.getpid()}")
    try:
        await anyio.sleep(seconds)
        while until and not Path(until).exists():
            await anyio.sleep(0.02)
    except anyio.get_cancelled_exc_class():
        report(f"{label} cancelled")
        raise
    report(f"{label} ended")
    return label + "x" * size


@server.tool
async def block() -> None:
    report("block began")
    time.sleep(100)


@server.tool(task=True)
async def greet(ctx: Context) -> str:
    return "Hello, " + await ctx.elicit("Name?", str, key="name")


@server.tool(task=True)
async def survey(ctx: Context) -> dict:
    answers = {}

    async def ask(key):
        answers[key] = await ctx.elicit(f"{key}?", str, key=key)

    async with anyio.create_task_group() as group:
        group.start_soon(ask, "first")
        group.start_soon(ask, "last")
    return {**answers, "again": await ctx.elicit("Once more?", str, key="first")}


@server.tool
async def ask_then_detach(ctx: Context) -> str:
    name = await ctx.elicit("Name?", str, key="name")
    await ctx.detach()
    return f"Later, {name}"


@server.tool(task="required")
async def fail(how: str) -> None:
    raise {
        "rpc": RPCError(4711, "No stock.", {"left": 0}),
        "tool": ToolError("No stock."),
    }[how]


@server.tool
async def chat(ctx: Context) -> None:
    await ctx.debug("small")
    await ctx.error("big")


@server.tool
async def touch(uri: str, ctx: Context) -> None:
    await ctx.notify_resource_updated(uri)


@server.tool
def inheritance() -> str:
    """What a tool's own child process gets from the worker."""
    script = (
        "import os, stat\n"
        "opened = [n for n in range(3, 99) if os.path.exists(f'/dev/fd/{n}')]\n"
        "sockets = [n for n in opened if stat.S_ISSOCK(os.fstat(n).st_mode)]\n"
        "print(sockets, [name for name in os.environ "
        "if 'ARBORMCP_WORKER' in name or 'STATE_KEY' in name])"
    )
    return subprocess.check_output(
        [sys.executable, "-c", script], close_fds=False, text=True
    ).strip()


def break_when_asked():
    """Windows raises Ctrl-Break on a thread too. Sending it would take a console."""
    if os.read(0, 1):
        signal.raise_signal(signal.SIGBREAK)


if __name__ == "__main__":
    if sys.platform == "win32" and os.environ.get("MCP_TRANSPORT") == "http":
        threading.Thread(target=break_when_asked, daemon=True).start()
    server.run()
