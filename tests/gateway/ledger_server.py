"""A stdio server, `official` or `ours`, that writes down every call that it runs."""

import os
import sys

import anyio

ledger = os.open(os.environ["LEDGER"], os.O_WRONLY | os.O_APPEND)


async def note(id: int) -> str:
    os.write(ledger, b"%d\n" % id)
    await anyio.sleep(0.01)
    return f"{id} {os.getpid()}"


if sys.argv[1] == "official":
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("official", log_level="WARNING")
else:
    from arbormcp import Server

    server = Server("ours")
server.tool()(note)
server.run()
