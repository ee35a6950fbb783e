"""The official suite's scenarios for skills."""

import json
from collections import Counter
from pathlib import Path

from tests.support import serving_http

HERE = Path(__file__).parent
SUITE = HERE / "node_modules/@modelcontextprotocol/conformance/dist/index.js"

# Counted, because the suite skips a server that does not declare skills, and exits 0.
CHECKS = {"enumeration": 32, "manifest": 6, "directory": 7}


def test_every_check_runs_and_passes(node, tmp_path):
    settings = {"MCP_API_KEY": "", "MCP_AUTH_DISABLED": "true"}
    with serving_http(HERE / "skills_server.py", env=settings) as web:
        for name, count in CHECKS.items():
            scenario = "--scenario", f"sep-2640-skills-{name}"
            output = "--output-dir", tmp_path / name
            node(SUITE, "server", "--url", web.url, *scenario, *output)
            [report] = (tmp_path / name).glob("*/checks.json")
            checks = json.loads(report.read_bytes())
            statuses = Counter(check["status"] for check in checks)
            assert statuses == {"SUCCESS": count}, checks
