"""The same tools, with both official TypeScript clients."""

import json
import sys

import pytest

from tests.conformance.scenarios import ASKED, RESULTS, SERVER
from tests.support import KEY, serving_http

LONG_CALL = """
import sys
import anyio
from arbormcp import Server

server = Server("long")

@server.tool(task=True)
async def build(seconds: float) -> dict[str, int]:
    with open(sys.argv[1], "a") as runs:
        runs.write("ran")
    await anyio.sleep(seconds)
    return {"rows": 7}

server.run()
"""

pytestmark = pytest.mark.timeout(300)


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize(
    ("mode", "version"),
    [("v1", "2025-11-25"), ("legacy", "2025-11-25"), ("auto", "2026-07-28")],
)
def test_confirm_before_delete(node, backend, transport, mode, version):
    env = {"MCP_BACKEND": backend}
    if transport == "stdio":
        output = node("confirm_client.mjs", mode, sys.executable, SERVER, env=env)
    else:
        with serving_http(SERVER, env=env) as web:
            output = node("confirm_client.mjs", mode, web.url, KEY)
    assert json.loads(output) == {
        "version": version,
        "asked": ASKED,
        "results": RESULTS,
        "errors": [],
    }


@pytest.mark.parametrize("mode", ["v1", "legacy", "auto"])
def test_work_that_outlasts_the_time_out_finishes_once(node, tmp_path, mode):
    runs = tmp_path / "runs"
    server = sys.executable, "-c", LONG_CALL, runs
    output = node("long_call_client.mjs", mode, *server, env={"MCP_TASK_WAIT": "0.3"})
    assert json.loads(output) == {"result": {"rows": 7}, "waited": True}
    assert runs.read_text() == "ran"
