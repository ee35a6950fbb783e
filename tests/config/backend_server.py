"""A stdio server that tells what it was started with."""

import json
import os
import sys
from pathlib import Path

import anyio

from arbormcp import Server

server = Server("backend")


@server.tool
async def started(user: str = "") -> str:
    """How this process was started."""
    values = {name: os.environ[name] for name in os.environ if name.startswith("GIVEN")}
    facts = {"pid": os.getpid(), "user": user}
    return json.dumps({**facts, "args": sys.argv[1:], "cwd": os.getcwd(), **values})


@server.tool
async def hold(path: str) -> str:
    """Make the file, and wait until it is removed."""
    Path(path).touch()
    while Path(path).exists():
        await anyio.sleep(0.02)
    return "released"


@server.tool
async def wipe() -> str:
    """Wipe."""
    return "wiped"


@server.prompt
def greeting() -> str:
    """Greet."""
    return "hello"


if __name__ == "__main__":
    server.run()
