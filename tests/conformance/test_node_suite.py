"""The official conformance suite, with no failure expected and no warning allowed."""

import json
import re

import pytest

from tests.conformance.scenarios import HEADERS, HERE, SUITE, TASKS, scored_scenarios
from tests.support import serving_http

pytestmark = pytest.mark.timeout(300)


@pytest.mark.parametrize(
    ("revision", "count", "unscored", "without_checks"),
    [
        # The suite skips this one for every server.
        (
            "2026-07-28",
            37,
            {"json-schema-2020-12", *HEADERS, *TASKS},
            "tasks-status-notifications",
        ),
        # Resumable streams are optional, and arbormcp has none.
        (
            "2025-11-25",
            30,
            {"json-schema-2020-12", "server-session-lifecycle"},
            "server-sse-polling",
        ),
    ],
    ids=["2026-07-28", "2025-11-25"],
)
def test_every_scenario_passes(
    node, backend, tmp_path, revision, count, unscored, without_checks
):
    settings = {"MCP_BACKEND": backend, "MCP_API_KEY": "", "MCP_AUTH_DISABLED": "true"}
    with serving_http("-m", "arbormcp", "run", HERE / "server.py", env=settings) as web:
        options = "--url", web.url, "--requirements", revision, "--output-dir", tmp_path
        node(SUITE / "dist" / "index.js", "server", *options)
        assert "Traceback" not in web.child.stderr

    checks = {
        re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.+", path.parent.name)[
            1
        ]: json.loads(path.read_bytes())
        for path in tmp_path.glob("*/checks.json")
    }
    faults = [
        (scenario, check["id"], check["status"], check.get("errorMessage"))
        for scenario in checks
        for check in checks[scenario]
        if check["status"] not in ("SUCCESS", "INFO")
        and (scenario, check["status"]) != (without_checks, "SKIPPED")
    ]
    assert faults == []
    scored = scored_scenarios(revision)
    assert len(scored) == count
    assert checks.keys() == scored | unscored | {without_checks}
    passed = {
        name
        for name in checks
        if any(check["status"] == "SUCCESS" for check in checks[name])
    }
    assert passed >= scored | unscored
