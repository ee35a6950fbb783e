"""Cancelling `serve()` leaves nothing behind."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import PATIENCE, ROOT, call, events, request, serving_http


@pytest.mark.skipif(
    not os.path.isdir("/dev/fd"), reason="counts descriptors in /dev/fd"
)
@pytest.mark.parametrize(
    ("backend", "how", "host"),
    [
        ("asyncio", "scope", "hypercorn"),
        ("asyncio", "native", "hypercorn"),
        ("asyncio", "native", "uvicorn"),
        ("trio", "scope", "hypercorn"),
        ("trio", "scope", "uvicorn"),
    ],
)
def test_cancelling_serve_ends_both_transports_and_all_calls(backend, how, host):
    env = {
        "MCP_TRANSPORT": "stdio,http",
        "MCP_GRACE_PERIOD": 0.2,
        "MCP_HTTP_SERVER": host,
        "MCP_UVLOOP": "false",  # libuv opens one pipe for the life of the process.
        "PYTHONPATH": ROOT,
    }
    listen = request("subscriptions/listen", {"notifications": {}})
    with (
        serving_http("-m", "tests.lifecycle.cancelled", backend, how, env=env) as web,
        ThreadPoolExecutor(1) as pool,
        web.streamed(listen) as stream,
        socket.create_connection(("127.0.0.1", web.port)),
    ):
        child = web.child
        assert "result" in child.ask(call("picture"))  # starts a worker thread
        child.send(call("sleep", {"seconds": 600, "label": "pipe"}, id="pipe"))
        over_http = pool.submit(
            web.ask, call("sleep", {"seconds": 600, "label": "http"})
        )
        child.logged("<http began>")
        child.ask(call("quit"))

        assert "shut down" in child.receive()["error"]["message"]
        assert "shut down" in over_http.result(PATIENCE).json()["error"]["message"]
        assert "result" in list(events(stream))[-1]
        counts = child.receive()
        assert counts["after"] == counts["before"], "tasks, threads, descriptors"
        assert child.wait() == 0
        assert [
            child.stderr.count(f"<{event}>")
            for event in ("pipe cancelled", "http cancelled", "cleanup")
        ] == [1, 1, 1]
