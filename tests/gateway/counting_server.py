"""A server that keeps state: over stdio in its process, and over HTTP by session."""

import os
from collections import Counter

from arbormcp import Context, HTTPConfig, Server

server = Server("counting")
calls = Counter()


@server.tool
async def number(ctx: Context) -> int:
    """How often this has been called."""
    session = ctx.headers.get("mcp-session-id")
    calls[session] += 1
    return calls[session]


if __name__ == "__main__":
    if os.environ.get("SESSIONS") == "False":
        server.run(http=HTTPConfig(sessions=False))
    else:
        server.run()
