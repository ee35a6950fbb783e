"""Our client beside the official one, against one arbormcp server."""

import asyncio
import os
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import SimpleNamespace

import aiohttp
import httpx2
import mcp
import msgspec
import pytest
from mcp.client.streamable_http import streamable_http_client

from arbormcp import Client, Remote
from benches import servers
from benches.drivers import http_headers
from benches.report import Target
from benches.workloads import ADD, Call

# The server has the last core, and the clients the first.
SERVE = (
    "import os, sys; os.sched_setaffinity(0, [int(sys.argv[1])]);"
    "from benches.peers.ours import server; server.run()"
)
SETTINGS = {"BENCH_TOOLS": "0"}


def stdio_clients():
    words = ["-c", SERVE, str(servers.CORES[-1])]
    place = {"env": SETTINGS, "cwd": servers.ROOT}
    theirs = mcp.StdioServerParameters(command=sys.executable, args=words, **place)
    return Client(Remote([sys.executable, *words], **place)), official_on_stdio(theirs)


def official_on_stdio(parameters):
    return mcp.Client(mcp.stdio_client(parameters, errlog=sys.__stderr__))


@asynccontextmanager
async def official_on_http(url):
    headers = {"Authorization": f"Bearer {servers.API_KEY}"}
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False) as http,
        mcp.Client(streamable_http_client(url, http_client=http)) as client,
    ):
        yield client


class _Text(msgspec.Struct):
    text: str


class _Result(msgspec.Struct):
    content: list[_Text]


class _Reply(msgspec.Struct):
    result: _Result


@asynccontextmanager
async def bare_on_http(url):
    """The ceiling: aiohttp posts the call, with no time-out and no check."""
    decode = msgspec.json.Decoder(_Reply).decode

    async def call_tool(name, arguments):
        body = Call(name, arguments, None).template() % 1
        async with session.post(url, data=body) as response:
            return decode(await response.read()).result

    async with aiohttp.ClientSession(
        headers=http_headers(ADD[0]),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        yield SimpleNamespace(call_tool=call_tool)


async def calls_per_second(client, callers, seconds):
    began = time.perf_counter()
    count = 0

    async def keep_calling():
        nonlocal count
        while time.perf_counter() - began < seconds:
            result = await client.call_tool("add", {"a": count, "b": 0})
            assert result.content[0].text.isdigit()
            count += 1

    await asyncio.gather(*(keep_calling() for _ in range(callers)))
    return count / (time.perf_counter() - began)


async def hold(clients, opened, done):
    """The official client must be left by the task that entered it."""
    async with AsyncExitStack() as stack:
        opened.set_result([await stack.enter_async_context(one) for one in clients])
        await done.wait()


@pytest.mark.parametrize("callers", [1, 64])
@pytest.mark.parametrize("transport", ["stdio", "HTTP"])
def test_calls(compare, stack, monkeypatch, transport, callers):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    if transport == "stdio":
        os.sched_setaffinity(0, servers.CORES[:1])
        clients = stdio_clients()
    else:
        _, port = stack.enter_context(servers.listen("ours"))
        url = f"http://127.0.0.1:{port}/mcp"
        ours = Client(url, auth=servers.API_KEY)
        clients = ours, official_on_http(url), bare_on_http(url)

    loop = stack.enter_context(asyncio.Runner()).get_loop()
    opened, done = loop.create_future(), asyncio.Event()
    holding = loop.create_task(hold(clients, opened, done))
    loop.run_until_complete(
        asyncio.wait([opened, holding], return_when="FIRST_COMPLETED")
    )
    stack.callback(loop.run_until_complete, holding)
    stack.callback(done.set)
    named = zip(["ours", "official", "bare aiohttp"], opened.result(), strict=False)

    def measure(client, seconds):
        return loop.run_until_complete(calls_per_second(client, callers, seconds))

    compare(
        f"Client over {transport}, {callers} at a time",
        "calls/s",
        {name: partial(measure, client) for name, client in named},
        [Target("ours", "official", at_least=10 if transport == "stdio" else 7)],
        warm_up=0.3,
    )
