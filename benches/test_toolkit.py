"""The toolkit beside its baselines: `pytest benches/test_toolkit.py`."""

import asyncio
import json
import subprocess
import sys
import time
from functools import partial

import aiohttp
import httpx
import pytest

from arbormcp._log.redaction import touch_secrets
from arbormcp._native import Redactor
from arbormcp.http import Client
from arbormcp.logging import redact
from benches.report import Target
from tests.log import reference

SECRETS = [f"registered-secret-{number}" for number in range(4)]
RECORD = {
    "method": "POST",
    "url": "https://api.example.com/v1/orders?page=3&per_page=100&api_key=0123456789abcdef",
    "headers": {
        "Accept": "application/json",
        "Authorization": "Bearer abc.123",
        "User-Agent": "shop/1.0",
    },
    "body": {
        "customer": {
            "name": "A. Customer",
            "email": "a@example.com",
            "password": "hunter2",
        },
        "lines": [
            {"sku": f"SKU-{n}", "quantity": n, "note": "leave with the neighbour"}
            for n in range(5)
        ],
        "max_tokens": 512,
    },
}
FRAME = (
    '  File "/srv/shop/orders.py", line 120, in place\n'
    "    receipt = await gateway.charge(order, retries=2)\n"
)
INPUTS = {
    "clean line": (
        "Order 81723 was placed for customer 5512 "
        "and sent to the north warehouse in 41 ms"
    ),
    "traceback": (
        "Traceback (most recent call last):\n"
        f"{FRAME * 12}OSError: postgres://app:hunter2@db"
    ),
    "json text": json.dumps(RECORD),
    "structure": RECORD,
}

CALLERS, CALLS_EACH = 200, 5
UPSTREAM = r"""
import asyncio, sys

REPLY = b'HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n'
REPLY += b'content-length: 8\r\n\r\n{"id":1}'

class Slow(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        if self.received.endswith(b"\r\n\r\n"):
            self.received = b""
            asyncio.get_running_loop().call_later(0.005, self.transport.write, REPLY)

async def main():
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Slow, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


@pytest.mark.parametrize("language", ["rust", "python"])
@pytest.mark.parametrize("name", INPUTS)
def test_redaction(benchmark, name, language):
    redactors = {
        "rust": Redactor([], SECRETS, repr),
        "python": reference.Redactor([], SECRETS),
    }
    benchmark.group = f"redact: {name}"
    assert benchmark(redactors[language].redact, INPUTS[name]) == redactors[
        "python"
    ].redact(INPUTS[name])


@pytest.fixture(scope="module")
def upstream():
    """Answers after 5 ms, from a process of its own."""
    with subprocess.Popen(
        [sys.executable, "-c", UPSTREAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


@pytest.mark.parametrize("library", ["arbormcp", "httpx"])
def test_concurrent_requests(benchmark, upstream, library):
    ours = library == "arbormcp"
    client = (
        Client(upstream, retries=0)
        if ours
        else httpx.AsyncClient(base_url=upstream, timeout=60)
    )

    async def caller():
        for _ in range(CALLS_EACH):
            answer = await client.get("/items/1")
            assert (answer if ours else answer.json()) == {"id": 1}

    async def callers():
        await asyncio.gather(*(caller() for _ in range(CALLERS)))

    benchmark.group = f"{CALLERS * CALLS_EACH} requests from {CALLERS} callers"
    benchmark.extra_info["requests"] = CALLERS * CALLS_EACH
    with asyncio.Runner() as runner:
        runner.run(client.__aenter__())
        benchmark.pedantic(lambda: runner.run(callers()), rounds=3, warmup_rounds=1)
        runner.run(client.__aexit__(None, None, None))


def cpu_per_request(runner, get, seconds):
    """Microseconds of this process's time, with 64 callers."""
    count = 0

    async def caller(until):
        nonlocal count
        while time.monotonic() < until:
            assert await get() == {"id": 1}
            count += 1

    async def callers():
        until = time.monotonic() + seconds
        await asyncio.gather(*(caller(until) for _ in range(64)))

    started = time.process_time()
    runner.run(callers())
    return (time.process_time() - started) / count * 1e6


def test_cpu_per_request(compare, upstream, monkeypatch, stack):
    runner = stack.enter_context(asyncio.Runner())

    def opened(make):
        async def enter():
            return await make().__aenter__()

        client = runner.run(enter())
        stack.callback(lambda: runner.run(client.__aexit__(None, None, None)))
        return client

    async def bare_aiohttp():
        async with session.get(f"{upstream}/items/1") as response:
            return await response.json()

    getters = {}
    for name, engine in (("ours", "aiohttp"), ("ours-httpx", "httpx")):
        monkeypatch.setenv("MCP_HTTP_CLIENT", engine)
        getters[name] = partial(opened(lambda: Client(upstream)).get, "/items/1")
    session = opened(aiohttp.ClientSession)
    getters["aiohttp"] = bare_aiohttp
    compare(
        "http.Client, 64 callers on a 5 ms upstream",
        "µs of CPU a request",
        {name: partial(cpu_per_request, runner, get) for name, get in getters.items()},
        [Target("ours", "ours-httpx", at_most=0.25)],
        warm_up=0.3,
    )


def test_cost_of_many_users(compare):
    def cost(users, _seconds):
        tokens = [f"{number:04}.{'t' * 795}" for number in range(users)]
        started = time.process_time()
        for number in range(5000):
            touch_secrets([tokens[number % users]])
            redact(INPUTS["clean line"])
        return (time.process_time() - started) / 5000 * 1e6

    compare(
        "masking a user's token, and one log line",
        "µs of CPU a call",
        {f"{users} users": partial(cost, users) for users in (20, 200, 2000)},
    )
