"""This tree beside an earlier commit, in turns: `--against COMMIT`."""

import compileall
import sys
from functools import partial
from time import perf_counter

import pytest

from benches import servers
from benches.drivers import HTTPLoad, StdioLoad, list_tools
from benches.report import Target
from benches.servers import launch, listen, megabytes
from benches.workloads import (
    ADD,
    ADD_SYNC,
    FETCH,
    MEGABYTE,
    READ_TEMPLATE,
    SEARCH,
    added_by,
    listing,
    sleep,
)
from tests.openapi import corpus
from tests.release.rig import unpack

pytestmark = pytest.mark.skipif(
    "not config.getoption('against')", reason="these run with --against COMMIT"
)

NOISE = 0.05
NO_SLOWER = [Target("today", "before", at_least=1 - NOISE)]
NO_LARGER = [Target("today", "before", at_most=1 + NOISE)]
RATE = "calls a second"
SHORT_TURNS = {"rounds": 9, "seconds": 0.15, "warm_up": 0.2}
UVICORN = {"MCP_HTTP_SERVER": "uvicorn"}
STDIO_ROWS = {
    "async add": ("ours", ADD, 64, {}),
    "async add on trio": ("ours-trio", ADD, 64, {}),
    "one at a time": ("ours", ADD, 1, {}),
    "plain def": ("ours", ADD_SYNC, 64, {}),
    "waits 1 ms": ("ours", [sleep(0.001)], 256, {}),
    "50 records out": ("ours", SEARCH, 64, {}),
    "1 MB out": ("ours", [MEGABYTE], 1, {}),
    "1,000 tools listed": ("ours", [listing(1000)], 1, {"BENCH_TOOLS": 1000}),
    "a generator dependency": (
        "ours",
        added_by("add_with_generator"),
        64,
        {"BENCH_DEPENDENCIES": 1},
    ),
    "a plain generator dependency": (
        "ours",
        added_by("add_sync_with_generator"),
        64,
        {"BENCH_DEPENDENCIES": 1},
    ),
    "a template's resource": ("ours", READ_TEMPLATE, 64, {"BENCH_RESOURCES": 1}),
    "ported add": ("ported", ADD, 64, {"BENCH_DIALECT": "fastmcp 4.2"}),
    "ported search": ("ported", SEARCH, 64, {"BENCH_DIALECT": "mcp 2.4"}),
    "gateway": ("gateway_ours", ADD, 64, {}),
}


@pytest.fixture(scope="module")
def trees(request, tmp_path_factory):
    """The settings with which a child process imports each of the two."""
    before = unpack(request.config.getoption("against"), tmp_path_factory.mktemp("old"))
    paths = {"before": before, "today": servers.ROOT / "python"}
    for path in paths.values():
        compileall.compile_dir(path, quiet=1)
    common = {
        "BENCH_CORE": servers.CORES[0],
        "BENCH_PYTHON": sys.executable,
        "NO_PROXY": "127.0.0.1",
    }
    return {name: {"PYTHONPATH": path, **common} for name, path in paths.items()}


def stdio_loads(stack, trees, peer, calls, in_flight, settings):
    return {
        name: StdioLoad(
            stack.enter_context(launch(peer, **tree, **settings)), calls, in_flight
        )
        for name, tree in trees.items()
    }


@pytest.mark.parametrize("row", STDIO_ROWS)
def test_stdio(compare, stack, trees, row):
    loads = stdio_loads(stack, trees, *STDIO_ROWS[row])
    compare(f"Against: stdio, {row}", RATE, loads, NO_SLOWER, **SHORT_TURNS)


def test_upstream(compare, stack, trees):
    _, port = stack.enter_context(listen("upstream", core=0))
    settings = {"BENCH_UPSTREAM": f"http://127.0.0.1:{port}"}
    loads = stdio_loads(stack, trees, "ours", FETCH, 64, settings)
    compare("Against: a 5 ms upstream", RATE, loads, NO_SLOWER, **SHORT_TURNS)


@pytest.mark.parametrize("peer", ["ours", "gateway_ours"])
def test_http(compare, stack, trees, peer):
    loads = {
        name: HTTPLoad(stack.enter_context(listen(peer, **tree, **UVICORN))[1], ADD, 32)
        for name, tree in trees.items()
    }
    compare(f"Against: uvicorn, {peer}", RATE, loads, NO_SLOWER, warm_up=0)


@pytest.mark.parametrize(
    ("way", "callers"), [("handle", 1), ("testing", 1), ("stdio", 64), ("HTTP", 64)]
)
def test_clients(compare, stack, trees, way, callers):
    def rate(process, seconds):
        process.stdin.write(b"%f\n" % seconds)
        return float(process.stdout.readline())

    settings = {"BENCH_CALLER": way, "BENCH_CALLERS": callers}
    if way == "HTTP":
        _, port = stack.enter_context(listen("ours", core=0, **UVICORN))
        settings["BENCH_CALLER"] = f"http://127.0.0.1:{port}/mcp"
    rates = {
        name: partial(rate, stack.enter_context(launch("caller", **tree, **settings)))
        for name, tree in trees.items()
    }
    compare(f"Against: client, {way}", RATE, rates, NO_SLOWER, **SHORT_TURNS)


def test_start_and_memory(compare, note, stack, trees):
    resident = {}

    def milliseconds(name, _):
        began = perf_counter()
        with launch("ours", **trees[name]) as process:
            StdioLoad(process, ADD, 1)(0)
            elapsed = perf_counter() - began
            resident[name] = megabytes(process)
        return 1000 * elapsed

    measures = {name: partial(milliseconds, name) for name in trees}
    compare("Against: start to first reply", "ms", measures, NO_LARGER, rounds=15)
    note("Against: resident memory after one call", "MB", resident)


def test_openapi_start(compare, stack, trees):
    corpus.fetch()
    document = {
        "BENCH_DOCUMENT": corpus.FOLDER / "github.json",
        "BENCH_UPSTREAM": "http://127.0.0.1:9",  # A listing sends it nothing.
    }

    def milliseconds(tree, _):
        began = perf_counter()
        with launch("openapi", **tree, **document) as process:
            list_tools(process)
            return 1000 * (perf_counter() - began)

    measures = {name: partial(milliseconds, tree) for name, tree in trees.items()}
    compare("Against: GitHub's OpenAPI, start to listing", "ms", measures, NO_LARGER)
