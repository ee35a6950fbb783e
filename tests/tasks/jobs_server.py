"""The server behind the tests of long, durable and `once` calls.

Whatever a handler does is a line in the file `$JOBS/ledger`, and a handler waits until
the test makes a file in that folder. So a test sees what ran, in whichever process.
"""

import os
from pathlib import Path

import anyio
from msgspec import Struct

from arbormcp import Context, HTTPConfig, Plugin, Server, ToolError, tool
from arbormcp.auth import Principal

FOLDER = Path(os.environ["JOBS"])
RELEASE = os.environ.get("JOBS_RELEASE", "")

server = Server("jobs", tool_search=RELEASE == "plugin")


class Report(Struct):
    name: str


def note(line):
    with (FOLDER / "ledger").open("a") as ledger:
        ledger.write(f"{line}\n")


async def gate(name):
    try:
        while not (FOLDER / name).exists():
            await anyio.sleep(0.02)
    except anyio.get_cancelled_exc_class():
        note(f"{name} stopped")
        raise


@server.tool(task=True)
async def report(name: str, ctx: Context) -> Report:
    note(f"{name} began")
    await ctx.report_progress(3, 10, "Reading orders")
    await gate(name)
    return Report(name)


@server.tool(task=True)
async def interview(name: str, ctx: Context) -> str:
    await gate(name)
    return "Hello, " + await ctx.elicit("Name?", str, key="name")


async def export(name: str, ctx: Context, steps: int = 2) -> list[str]:
    """Step N waits for the file `NAME.N`."""
    note(f"{name} began at {ctx.checkpoint}")
    for step in range(ctx.checkpoint or 0, steps):
        await ctx.report_progress(step, steps, "Exporting")
        await gate(f"{name}.{step}")
        await ctx.save_checkpoint(step + 1)
        note(f"{name} did {step}")
    who = ctx.principal
    return [who.id, *sorted(who.scopes), who.claims["team"]] if who else []


async def changed_export(name: str, region: str) -> None:
    note(f"{name} ran changed")


async def confirmed_export(name: str, ctx: Context) -> str:
    note(f"{name} began")
    await gate(name)
    return "done"


async def whose(name: str) -> int:
    note(f"{name} in {os.getpid()}")
    await gate(f"{name}.{os.getpid()}")
    note(f"{name} ended")
    return os.getpid()


if RELEASE not in ("undurable", "plugin"):
    server.tool(whose, durable=True)
    server.tool(confirmed_export, durable=True, confirm=True)
if RELEASE == "changed":
    server.tool(changed_export, name="export", durable=True)
elif not RELEASE:
    server.tool(export, durable=True)


@server.tool(once=True)
async def pay(name: str, amount: float = 1, fails: str = "") -> int:
    note(f"{name} paid")
    await gate(name)
    if fails:
        raise {"tool": ToolError, "bug": KeyError}[fails]("No funds.")
    return 7


async def pay_and_ask(name: str, ctx: Context) -> str:
    """As a ported or mounted tool asks: in the middle of its work."""
    note(f"{name} paid")
    return await ctx.in_place(lambda ctx: ctx.elicit("Which address?", str))


if RELEASE == "asking":
    server.tool(pay_and_ask, once=True)


class Archive(Plugin):
    """Its tool arrives after the store has been chosen, and runs in a thread."""

    async def on_init(self, ctx):
        ctx.add(self)

    @tool(durable=True, once=True)
    def archive(self, name: str, ctx: Context) -> str:
        note(f"{name} began at {ctx.checkpoint}")
        ctx.block_on(ctx.save_checkpoint("half"))
        note(f"{name} saved")
        ctx.block_on(gate(name))
        return "archived"


if RELEASE == "plugin":
    server.use(Archive())


def verify(headers):
    token = headers.get("authorization", "").removeprefix("Bearer ")
    name = token.removeprefix("secret-of-")
    claims = {"team": "sales", "access_token": token}
    return Principal(name, ["exports"], claims) if name != token else None


if __name__ == "__main__":
    server.run(http=HTTPConfig(auth=verify))
