"""The official Python client, connected to a server script on either transport."""

import os
import sys
from contextlib import asynccontextmanager

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from tests.support import KEY, serving_http


@asynccontextmanager
async def connect(server, transport, backend, **options):
    if transport == "stdio":
        env = {**os.environ, "MCP_BACKEND": backend}
        command = StdioServerParameters(
            command=sys.executable, args=[str(server)], env=env
        )
        async with Client(
            stdio_client(command, errlog=sys.__stderr__), **options
        ) as client:
            yield client
        return
    with serving_http(server, env={"MCP_BACKEND": backend}) as web:
        async with (
            httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {KEY}"}, trust_env=False
            ) as http,
            Client(
                streamable_http_client(web.url, http_client=http), **options
            ) as client,
        ):
            yield client
