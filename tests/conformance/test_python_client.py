"""One confirm-before-delete tool, with the official Python client."""

import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

from tests.support import KEY, serving_http

pytestmark = pytest.mark.anyio

SERVER = Path(__file__).with_name("confirm_server.py")
ASKED = ["Delete b.txt?", "Delete a.txt?"]
RESULTS = [[True, "The user declined."], [False, "trash: a.txt (old). Left: b.txt"]]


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


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize(
    ("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")]
)
async def test_confirm_before_delete(anyio_backend, transport, mode, version):
    asked = []

    async def answer(context, params):
        asked.append(params.message)
        if "a.txt" in params.message:
            return ElicitResult(action="accept", content={"reason": "old"})
        return ElicitResult(action="decline")

    async with connect(
        SERVER, transport, anyio_backend, mode=mode, elicitation_callback=answer
    ) as client:
        assert client.protocol_version == version
        results = [
            await client.call_tool("delete", {"name": name})
            for name in ("b.txt", "a.txt")
        ]
    assert asked == ASKED
    assert [[result.is_error, result.content[0].text] for result in results] == RESULTS
