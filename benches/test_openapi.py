"""Tools from GitHub's OpenAPI document, against FastMCP's."""

import json
from time import perf_counter

import msgspec
import pytest

from benches import servers
from benches.drivers import StdioLoad, list_tools
from benches.report import Target
from benches.workloads import Call
from tests.openapi import corpus

GITHUB = corpus.FOLDER / "github.json"
OPERATIONS = 1234
# Each peer's program, and its name for the operation that is called.
PEERS = {
    "ours": ("openapi", "repos_get-all-topics"),
    "ours-httpx": ("openapi", "repos_get-all-topics"),
    "fastmcp": ("openapi_fastmcp", "reposget_all_topics"),
}


@pytest.fixture
def upstream(stack):
    corpus.fetch()
    _, port = stack.enter_context(servers.listen("topics", core=0))
    return f"http://127.0.0.1:{port}"


def time_to_list(program, document, upstream, operations):
    """A measure of the milliseconds from a cold start to the last page of tools."""
    servers.command(program)  # Any installation happens outside the timing.
    settings = {"BENCH_DOCUMENT": document, "BENCH_UPSTREAM": upstream}

    def measure(seconds):
        start = perf_counter()
        with servers.launch(program, **settings) as process:
            assert list_tools(process)[0] == operations
            return (perf_counter() - start) * 1000

    return measure


def test_start(upstream, available, compare):
    measures = {
        peer: time_to_list(PEERS[peer][0], GITHUB, upstream, OPERATIONS)
        for peer in available(["ours", "fastmcp"])
    }
    title = "OpenAPI, GitHub: start to a whole listing"
    targets = [Target("fastmcp", "ours", 10)]
    compare(title, "ms", measures, targets, rounds=3, warm_up=0)


def test_size_memory_and_calls(stack, upstream, available, compare, note):
    settings = {"BENCH_DOCUMENT": GITHUB, "BENCH_UPSTREAM": upstream}
    sizes, peaks, loads = {}, {}, {}
    for peer in available(list(PEERS)):
        program, tool = PEERS[peer]
        # Without the `fast` extra, requests go through httpx.
        settings["MCP_HTTP_CLIENT"] = "httpx" if peer == "ours-httpx" else "auto"
        process = stack.enter_context(servers.launch(program, **settings))
        count, size = list_tools(process)
        assert count == OPERATIONS
        sizes[peer] = size / 1000
        peaks[peer] = servers.megabytes(process, "VmHWM")
        calls = [
            Call(tool, {"owner": "o", "repo": f"r{n}", "page": 2}, {"names": [f"r{n}"]})
            for n in range(67)
        ]
        loads[peer] = StdioLoad(process, calls, in_flight=16)
    note("OpenAPI, GitHub: the listing", "kB", sizes)
    note("OpenAPI, GitHub: peak memory", "MB", peaks)
    title = "OpenAPI, GitHub: calls to a local mock, 16 in flight"
    compare(title, "calls/s", loads, [Target("ours", "fastmcp", 5)])


def test_ten_times_the_operations(upstream, available, compare, tmp_path):
    """Each copy has components of its own, so that nothing is converted only once."""
    available(["ours"])
    text = GITHUB.read_text(encoding="utf-8")

    def measure(copies):
        path = tmp_path / f"{copies}.json"
        path.write_bytes(msgspec.json.encode(repeated(text, copies)))
        return time_to_list("openapi", path, upstream, OPERATIONS * copies)

    compare(
        "OpenAPI: start to a whole listing, by size",
        "ms",
        {"1,234 operations": measure(1), "12,340 operations": measure(10)},
        [Target("12,340 operations", "1,234 operations", at_most=12)],
        rounds=2,
        warm_up=0,
    )


def repeated(text, copies):
    whole = {"openapi": "3.0.3", "paths": {}}
    for copy in range(copies):
        own = text.replace('"#/components/', f'"#/x-{copy}/')
        own = own.replace('"operationId": "', f'"operationId": "v{copy}/')
        document = json.loads(own)
        whole[f"x-{copy}"] = document["components"]
        for path, item in document["paths"].items():
            whole["paths"][f"/v{copy}{path}"] = item
    return whole
