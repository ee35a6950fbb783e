"""The toolkit beside its baselines: `pytest benches/test_toolkit.py`. Compare within each group."""

import asyncio
import json
import subprocess
import sys

import httpx
import pytest

from arbormcp._native import Redactor
from arbormcp.http import Client
from tests.toolkit import reference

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
FRAME = '  File "/srv/shop/orders.py", line 120, in place\n    receipt = await gateway.charge(order, retries=2)\n'
INPUTS = {
    "clean line": "Order 81723 was placed for customer 5512 and sent to the north warehouse in 41 ms",
    "traceback": f"Traceback (most recent call last):\n{FRAME * 12}OSError: postgres://app:hunter2@db",
    "json text": json.dumps(RECORD),
    "structure": RECORD,
}

CALLERS, CALLS_EACH = 200, 5
UPSTREAM = r"""
import asyncio, sys

REPLY = b'HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 8\r\n\r\n{"id":1}'

class Slow(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        if self.received.endswith(b"\r\n\r\n"):
            self.received = b""
            asyncio.get_running_loop().call_later(0.005, self.transport.write, REPLY)

async def main():
    server = await asyncio.get_running_loop().create_server(Slow, "127.0.0.1", 0, backlog=1024)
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
