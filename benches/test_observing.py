"""What the audit log and the metrics cost a call."""

import pytest

from benches.drivers import HTTPLoad, StdioLoad
from benches.report import Target
from benches.servers import launch, listen
from benches.workloads import ADD

BOTH = "audit and metrics"


@pytest.fixture
def variants(tmp_path):
    yield {
        "neither": {},
        "audit": {"MCP_AUDIT_LOG": tmp_path / "alone.jsonl"},
        BOTH: {"MCP_AUDIT_LOG": tmp_path / "both.jsonl", "MCP_METRICS": "true"},
    }
    for file in tmp_path.glob("*.jsonl"):
        assert file.stat().st_size
        file.unlink()  # Hundreds of megabytes.


def test_http(compare, stack, variants):
    loads = {}
    for name, settings in variants.items():
        _, port = stack.enter_context(listen("ours", **settings))
        loads[name] = HTTPLoad(port, ADD, 32)
    title = "HTTP, 32 connections, observed, ours"
    targets = [Target(BOTH, "neither", 0.8)]
    compare(title, "calls a second", loads, targets, rounds=7, seconds=1)


def test_stdio(compare, stack, variants):
    loads = {
        name: StdioLoad(stack.enter_context(launch("ours", **settings)), ADD, 64)
        for name, settings in variants.items()
    }
    compare("stdio, 64 in flight, observed", "calls a second", loads)
