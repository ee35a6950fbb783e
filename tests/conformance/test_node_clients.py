"""The same tool, with both official TypeScript clients."""

import json
import sys

import pytest

from tests.conformance.test_python_client import ASKED, RESULTS, SERVER
from tests.support import KEY, serving_http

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
