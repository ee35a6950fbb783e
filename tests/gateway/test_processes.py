"""A gateway in a process of its own."""

import json
import subprocess
import sys

import pytest

from tests.gateway.rig import (
    FEATUREFUL_SERVER,
    GATEWAY_SERVER,
    is_running,
    scripted_command,
)
from tests.support import KEY, Child, call, request, serving_http, text_of, wait_until
from tests.support.fleet import posix_only

HOST_FILE = """\ufeff// Saved by an editor.
{"mcpServers": {
  "ours": {"command": %s, "args": [%s], "required": true,},
  "old": {"command": %s, "args": %s, "env": {"GIVEN": "${PASSED}"}, "concurrency": "1"},
  "gone": {"command": "no-such-program-anywhere"},
  "off": {"command": "anything", "disabled": true},
},}
"""

TRACED = """
import runpy, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

provider = TracerProvider()
exporter = ConsoleSpanExporter(
    out=sys.stderr, formatter=lambda span: f"{span.name} {span.context.span_id:016x}\\n"
)
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("ending", "backend"),
    [
        ("input", "asyncio"),
        pytest.param("SIGTERM", "trio", marks=posix_only),
        ("SIGKILL", "asyncio"),
    ],
)
def test_a_hosts_file_is_served_and_nothing_outlives_it(tmp_path, ending, backend):
    python, *words = scripted_command()
    values = map(json.dumps, (python, str(FEATUREFUL_SERVER), python, words))
    path = tmp_path / "mcp.json"
    path.write_text(HOST_FILE % (*values,), encoding="utf-8", newline="\r\n")
    env = {"PASSED": "on", "MCP_BACKEND": backend}
    with Child("-m", "arbormcp", "run", path, env=env) as gateway:
        given = json.loads(text_of(gateway.ask(call("old_environment"))))
        assert given["GIVEN"] == "on" and "PASSED" not in given
        tools = gateway.ask(request("tools/list"))["result"]["tools"]
        names = {tool["name"] for tool in tools} - {"wait_for_task", "cancel_task"}
        assert {name.partition("_")[0] for name in names} == {"ours", "old"}
        gateway.logged("gone is down")
        pids = json.loads(text_of(gateway.ask(call("ours_breed"))))
        pids.append(json.loads(text_of(gateway.ask(call("old_calls"))))["pid"])
        assert all(map(is_running, pids))
        if ending == "input":
            gateway.process.stdin.close()
        elif ending == "SIGKILL":
            gateway.process.kill()
        else:
            gateway.process.terminate()
        if ending == "SIGKILL":
            wait_until(lambda: not any(map(is_running, pids)), "the children to end")
        else:
            assert gateway.wait() == 0
            assert not any(map(is_running, pids))
        assert "Traceback" not in gateway.stderr


def test_nothing_of_the_callers_request_goes_on_but_its_trace(url):
    """The server behind would refuse the caller's key."""
    callers_key, trace_id = "the-callers-own-key-0123456789", "a" * 32
    remote = {"target": url, "auth": KEY, "headers": {"X-Ours": "1"}, "required": True}
    env = {
        "REMOTES": json.dumps({"up": remote}),
        "MCP_API_KEY": callers_key,
        "MCP_TELEMETRY": "true",
    }
    message = call("up_request", meta={"traceparent": f"00-{trace_id}-{'b' * 16}-01"})
    with serving_http("-c", TRACED, GATEWAY_SERVER, env=env) as web:
        assert web.ask(message).status_code == 401
        theirs = {"Authorization": f"Bearer {callers_key}", "Cookie": "a=b", "X-A": "1"}
        seen = web.ask(message, theirs).json()["result"]["structuredContent"]
        assert seen["headers"]["x-ours"] == "1"
        assert not seen["headers"].keys() & {"cookie", "x-a"}
        assert callers_key not in json.dumps(seen)
        _, trace, parent, _ = seen["meta"]["traceparent"].split("-")
        assert trace == trace_id
        web.child.logged(f"tools/call request {parent}")  # The client span.


def test_a_server_with_no_remote_loads_no_gateway():
    code = (
        "import sys, arbormcp;"
        "arbormcp.Server('a').mount(arbormcp.Server('b'));"
        "print([one for one in sys.modules if 'gateway' in one or '._client' in one])"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"[]"
