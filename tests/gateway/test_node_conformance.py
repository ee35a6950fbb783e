"""The official suite's server scenarios, with a gateway before our server."""

import json
import re

import pytest

from tests.conformance.conftest import node as node
from tests.conformance.scenarios import HEADERS, SUITE, TASKS, scored_scenarios
from tests.gateway.rig import LEGACY, MODERN
from tests.support import ROOT, serving_http

pytestmark = pytest.mark.timeout(300)

OPEN = {"MCP_API_KEY": "", "MCP_AUTH_DISABLED": "true"}
SERVER = ROOT / "tests" / "conformance" / "server.py"
GATEWAY = """
import sys
from arbormcp import Remote, Server

url, revision, *exclude = sys.argv[1:]
server = Server("gateway")
server.mount(Remote(url, revision=revision, required=True), exclude=exclude)
server.run()
"""

# The suite skips these for every server of ours.
SKIPPED = {"tasks-status-notifications", "server-sse-polling"}
# These want what a server on 2025-11-25 has no way to say or to hear.
BEYOND_AN_OLD_SERVER = {
    # A question with the key "user_name". Its questions have no keys.
    "input-required-result-basic-elicitation": "sep-2322-elicitation-incomplete",
    "input-required-result-ignore-extra-params": "sep-2322-ignore-unexpected-params",
    # Three questions in one round. It asks the next when it has an answer.
    "input-required-result-multiple-input-requests": (
        "sep-2322-multiple-inputs-incomplete"
    ),
    # Capabilities that change with each request. It has those of its one session.
    "input-required-result-capability-check": "sep-2322-respect-client-capabilities",
    # An anonymous caller's roots. Its one session would keep them for all the others.
    "input-required-result-basic-list-roots": "sep-2322-list-roots-incomplete",
}
# An old server makes no tasks, so the unscored task scenarios would sleep in this.
SLOW_TOOL = "slow_compute"


@pytest.fixture(scope="module")
def behind():
    with serving_http("-m", "arbormcp", "run", SERVER, env=OPEN) as web:
        yield web.url


@pytest.mark.parametrize(
    ("caller", "server", "backend"),
    [
        (MODERN, MODERN, "asyncio"),
        (MODERN, LEGACY, "trio"),
        (LEGACY, MODERN, "trio"),
        (LEGACY, LEGACY, "asyncio"),
    ],
)
def test_the_scenarios_pass(node, behind, tmp_path, caller, server, backend):
    arguments = [behind, server]
    required = scored_scenarios(caller) | {"json-schema-2020-12"}
    expected = {}
    if caller == MODERN:
        required |= HEADERS
    if caller == server == MODERN:
        required |= TASKS
    elif caller == MODERN:
        arguments.append(SLOW_TOOL)
        expected = BEYOND_AN_OLD_SERVER

    settings = {**OPEN, "MCP_BACKEND": backend}
    with serving_http("-c", GATEWAY, *arguments, env=settings) as web:
        options = "--url", web.url, "--requirements", caller, "--output-dir", tmp_path
        try:
            node(SUITE / "dist" / "index.js", "server", *options)
        except AssertionError:  # Its status is 1 after any failure.
            if not expected:
                raise
        assert "Traceback" not in web.child.stderr

    faults, passed = [], set()
    for path in tmp_path.glob("*/checks.json"):
        scenario = re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.+", path.parent.name)[1]
        if scenario in SKIPPED or (expected and scenario in TASKS):
            continue
        for check in json.loads(path.read_bytes()):
            if check["status"] == "SUCCESS":
                passed.add(scenario)
            elif check["status"] != "INFO":
                faults.append((scenario, check["id"]))
    assert sorted(faults) == sorted(expected.items())
    assert passed >= required - expected.keys()
