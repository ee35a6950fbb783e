"""The official Python SDK or FastMCP.

Logs are quiet. Over HTTP they give stateless JSON replies, on uvicorn and uvloop.
"""

import os
import sys

from benches.peers.tools import UPSTREAM, UVICORN, register

if UPSTREAM:
    import httpx2

    api = httpx2.AsyncClient(base_url=UPSTREAM, trust_env=False)


async def fetch(item: int) -> int:
    return (await api.get(f"/{item}")).json()["id"]


def official():
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("bench", log_level="WARNING")
    register(server, fetch, structured_output=False)
    return server, server.run, server.streamable_http_app


def fastmcp():
    from fastmcp import FastMCP

    server = FastMCP("bench")
    register(server, fetch, output_schema=None)
    return (
        server,
        lambda: server.run(show_banner=False, log_level="WARNING"),
        server.http_app,
    )


if __name__ == "__main__":
    _, run_stdio, http_app = {"official": official, "fastmcp": fastmcp}[sys.argv[1]]()
    if "PORT" in os.environ:
        import uvicorn

        app = http_app(stateless_http=True, json_response=True)
        uvicorn.run(
            app,
            port=int(os.environ["PORT"]),
            loop="uvloop",
            http="httptools",
            **UVICORN,
        )
    else:
        run_stdio()
