"""Gateways in this process, and the servers that stand behind them."""

import json
import sys
from pathlib import Path

import psutil
import pytest

from arbormcp import Remote, Server, testing
from arbormcp.auth import Principal
from arbormcp.retry import Backoff
from tests.support import until

HERE = Path(__file__).parent
GATEWAY_SERVER = HERE / "gateway_server.py"
FEATUREFUL_SERVER = HERE / "featureful_server.py"
MODERN, LEGACY = "2026-07-28", "2025-11-25"
QUICKLY = Backoff(initial_delay=0.02, max_delay=0.1)

# Each era, on either side, meets each backend.
each_pairing = pytest.mark.parametrize(
    ("revision", "remote", "anyio_backend"),
    [
        (MODERN, MODERN, "asyncio"),
        (MODERN, LEGACY, "trio"),
        (LEGACY, MODERN, "trio"),
        (LEGACY, LEGACY, "asyncio"),
    ],
    indirect=["remote"],
    ids=["new-to-new", "new-to-old", "old-to-new", "old-to-old"],
)

# For a test that has to wait for one of the gateway's own periods.
on_one_backend = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def scripted_command(results=None):
    return [
        sys.executable,
        "-S",
        str(HERE / "scripted_server.py"),
        json.dumps(results or {}),
    ]


def scripted(results=None, **options):
    return Remote(scripted_command(results), **{"restart": QUICKLY, **options})


def gateway_of(remote, namespace="up", **options):
    server = Server("gateway", **options)
    server.mount(remote, namespace)
    return server


def client_of(server, name, **options):
    return testing.Client(server, principal=Principal(name), **options)


def listing(*tools):
    """A `tools/list` for the scripted server, of names or whole entries."""
    entries = [{"name": one} if isinstance(one, str) else one for one in tools]
    return {"tools/list": {"tools": entries}}


async def pid_of(client, tool="up_calls"):
    return (await said(client, tool))["pid"]


async def said(client, tool, arguments=None):
    """The JSON in the text of a result."""
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.text
    return json.loads(result.text)


async def tool_names(client):
    return [tool.name for tool in await client.list_tools()]


async def first_success(client, tool, arguments=None):
    async def works():
        result = await client.call_tool(tool, arguments)
        return not result.is_error and result

    return await until(works)


async def raw(server, message):
    """The reply of a running server."""
    return json.loads(await server.handle(json.dumps(message).encode()))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
