"""The client scenarios of the official conformance suite, with no warning allowed."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(300)

HERE = Path(__file__).parent
SUITE = HERE / "node_modules" / "@modelcontextprotocol" / "conformance"
EXTENSIONS = [
    "auth/client-credentials-basic",
    "auth/client-credentials-jwt",
    "auth/enterprise-managed-authorization",
]


def scored_scenarios(revision):
    requirements = (SUITE / "requirements" / f"{revision}.yaml").read_text("utf-8")
    listed = re.search(r"^client:\n((?:  - .+\n)+)", requirements, re.M)[1]
    return listed.replace("  - ", "").split()


@pytest.mark.parametrize(
    ("revision", "count", "backend"),
    [("2026-07-28", 32, "asyncio"), ("2025-11-25", 18, "trio")],
)
def test_every_scored_scenario_passes(node, tmp_path, revision, count, backend):
    # It starts every scenario at once. The clients take turns, or they would starve
    # one another and the tests that run beside this one.
    driver = ["flock", tmp_path / "turn", sys.executable, HERE / "client_driver.py"]
    command = shlex.join(map(str, driver))
    node(
        *("--require", HERE / "loopback.cjs", SUITE / "dist" / "index.js", "client"),
        *("--command", command, "--requirements", revision),
        *("--timeout", 200_000, "--output-dir", tmp_path),
        env={"MCP_BACKEND": backend, "NO_PROXY": "localhost,127.0.0.1"},
    )

    checks = {}
    for path in tmp_path.rglob("checks.json"):
        folder = path.parent.relative_to(tmp_path).as_posix()
        scenario = re.fullmatch(r"(.+)-\d{4}-\d\d-\d\dT.+", folder)[1]
        checks[scenario] = json.loads(path.read_bytes())
    scored = scored_scenarios(revision)
    assert len(scored) == count
    for scenario in [*scored, *EXTENSIONS]:
        statuses = {check["status"] for check in checks[scenario]}
        assert "SUCCESS" in statuses, scenario
        assert statuses <= {"SUCCESS", "INFO", "SKIPPED"}, checks[scenario]
