"""The worker of the fault test. It appends what its tools do to the file `HISTORY`."""

import json
import os
import random
from uuid import uuid4

import anyio

from arbormcp import Context, Server, ToolError
from arbormcp._store.redis import RedisStore
from arbormcp._tasks import ledger

# So that a run can hold many lapsed leases.
ledger.LEASE /= 5
ledger.RENEWAL /= 8
ledger.RECOVERY /= 10

if os.environ.get("WITHOUT_FENCING"):
    fenced = RedisStore.replace_if

    def replace_whoever_holds_it(store, key, prefix, value, ttl):
        return fenced(store, key, b"", value, ttl)

    RedisStore.replace_if = replace_whoever_holds_it

server = Server("faults")
history = os.open(os.environ["HISTORY"], os.O_WRONLY | os.O_APPEND)


def note(*event):
    """One write, which is whole or absent whenever the process is killed."""
    os.write(history, json.dumps(event).encode() + b"\n")


@server.tool(durable=True)
async def export(number: int, seconds: float, ctx: Context) -> str:
    """Each run has a result of its own, so that a second outcome shows."""
    run = uuid4().hex
    if ctx.checkpoint is None:
        await anyio.sleep(seconds / 2)
        await ctx.save_checkpoint(number)
    elif ctx.checkpoint != number:
        raise ToolError("The checkpoint is another task's.")
    await anyio.sleep(seconds / 2)
    note("export", number, run)
    return run


@server.tool(once=True)
async def pay(number: int, seconds: float, ctx: Context) -> str:
    await anyio.sleep(seconds / 2)
    if random.random() < 0.1:
        raise ToolError("The bank is busy.")
    note("pay", number, ctx.meta["attempt"])
    await anyio.sleep(seconds / 2)
    return ctx.meta["attempt"]


if __name__ == "__main__":
    server.run()
