"""arbormcp beside its peers. A missed target is reported; a wrong reply fails."""

import shutil
from functools import partial
from time import perf_counter

import anyio
import msgspec
import pytest

from benches.drivers import HTTPLoad, StdioLoad
from benches.report import Target
from benches.servers import NEWEST, launch, listen, megabytes
from benches.workloads import (
    ADD,
    ADD_SYNC,
    FETCH,
    LEGACY,
    MEGABYTE,
    MODERN,
    READ_FIXED,
    READ_TEMPLATE,
    SEARCH,
    added_by,
    listing,
    sleep,
)

RATE = "calls a second"
PEERS = ["official", "fastmcp", "typescript", "rmcp", "go"]
ON_NEWEST = f"ours-{NEWEST}"
OURS = ["ours", ON_NEWEST, "ours-trio"]
EVERYONE = ["ours", "bare", *PEERS]


def times(peer, factor):
    return Target("ours", peer, at_least=factor)


@pytest.fixture
def stdio(stack, available):
    def loads(peers, calls, in_flight, era=MODERN, **settings):
        processes = {
            peer: stack.enter_context(launch(peer, **settings))
            for peer in available(peers)
        }
        ready = {
            peer: StdioLoad(process, calls, 1, era)
            for peer, process in processes.items()
        }
        for load in ready.values():
            load(0)  # start-up is over before anything is timed
            load.in_flight = in_flight
        return ready

    return loads


@pytest.mark.parametrize("in_flight", [64, 256])
def test_stdio_upstream(compare, stdio, stack, in_flight):
    """With 64, the wait itself allows no more than 12,800 calls a second."""
    _, port = stack.enter_context(listen("upstream", core=0))
    # rmcp has no HTTP client for tools to use.
    peers = [*OURS, "official", "fastmcp", "typescript", "go"]
    loads = stdio(peers, FETCH, in_flight, BENCH_UPSTREAM=f"http://127.0.0.1:{port}")
    targets = [times("typescript", 2), times("official", 6)]
    title = f"stdio, {in_flight} in flight, a 5 ms upstream"
    compare(title, RATE, loads, targets, rounds=9, seconds=1, chart=in_flight == 64)


def test_stdio_waits_once(compare, stdio):
    loads = stdio([*OURS, *PEERS], [sleep(0.001)], 256)
    title = "stdio, 256 in flight, waits 1 ms"
    compare(title, RATE, loads, [times("typescript", 2)], chart=True)


def test_stdio_add(compare, stdio):
    targets = [times("typescript", 2), Target(ON_NEWEST, "typescript", 4)]
    loads = stdio([*OURS, "bare", *PEERS], ADD, 64)
    title = "stdio, 64 in flight, async add"
    compare(title, RATE, loads, targets, seconds=0.6, chart=True)


def test_stdio_sync(compare, stdio):
    loads = stdio([*OURS, "bare", *PEERS], ADD_SYNC, 64)
    title = "stdio, 64 in flight, plain def add"
    compare(title, RATE, loads, [times("typescript", 1.5)], chart=True)


def test_stdio_one_at_a_time(compare, stdio):
    loads = stdio([*OURS, "bare", *PEERS], ADD, 1)
    title = "stdio, one at a time"
    compare(title, RATE, loads, [times("rmcp", 1)], rounds=11, chart=True)


def test_stdio_dependencies(compare, stdio):
    tools = {
        "none": "add",
        "a function": "add_with_function",
        "a generator": "add_with_generator",
    }
    loads = {
        name: stdio(["ours"], added_by(tool), 64, BENCH_DEPENDENCIES=1)["ours"]
        for name, tool in tools.items()
    }
    targets = [Target("none", name, at_most=1.5) for name in [*tools][1:]]
    compare(
        "stdio, 64 in flight, one async dependency", RATE, loads, targets, rounds=11
    )


def test_stdio_plain_dependency(compare, stdio):
    tools = {"none": "add_sync", "a generator": "add_sync_with_generator"}
    loads = {
        name: stdio(["ours"], added_by(tool), 64, BENCH_DEPENDENCIES=1)["ours"]
        for name, tool in tools.items()
    }
    target = Target("none", "a generator", at_most=2.2)
    title = "stdio, 64 in flight, plain def, one plain dependency"
    compare(title, RATE, loads, [target], rounds=11)


def test_stdio_resources(compare, stdio):
    requests = {"a tool": ADD, "a fixed URI": READ_FIXED, "a template": READ_TEMPLATE}
    loads = {
        name: stdio(["ours"], calls, 64, BENCH_RESOURCES=1)["ours"]
        for name, calls in requests.items()
    }
    targets = [Target("a tool", name, at_most=1.5) for name in [*requests][1:]]
    compare("stdio, 64 in flight, resources/read", RATE, loads, targets, rounds=11)


def test_stdio_search(compare, stdio):
    loads = stdio(EVERYONE, SEARCH, 64)
    compare("stdio, 64 in flight, search", RATE, loads, [times("rmcp", 1.2)])


def test_stdio_legacy(compare, stdio):
    loads = stdio(["ours", *PEERS], ADD, 64, LEGACY)
    compare(f"stdio, 64 in flight, async add, {LEGACY}", RATE, loads, rounds=3)


def test_stdio_megabyte(compare, stdio):
    loads = stdio(EVERYONE, [MEGABYTE], 1)
    compare("stdio, 1 MB of text out", RATE, loads, [times("rmcp", 0.8)], warm_up=0.3)


def test_stdio_listing(compare, stdio):
    loads = stdio(["ours", *PEERS], [listing(1000)], 1, BENCH_TOOLS=1000)
    compare("stdio, tools/list of 1,000 tools", RATE, loads, rounds=3, warm_up=0.3)


def test_stdio_sleepers(compare, stdio, quick):
    count = 500 if quick else 5000

    def milliseconds(load, seconds):
        """One burst. A longer `seconds` is a warm-up, with as many as fit."""
        until = perf_counter() + seconds
        while True:
            rate = load(0)
            if perf_counter() >= until:
                return 1000 * count / rate

    loads = stdio([*OURS, *PEERS], [sleep(0.1)], count)
    compare(
        f"stdio, {count:,} calls at once that each sleep 100 ms",
        "ms for all",
        {peer: partial(milliseconds, load) for peer, load in loads.items()},
        [Target("ours", "typescript", at_most=1), Target("ours", "rmcp", at_most=1.25)],
        rounds=3,
        seconds=0,
        warm_up=0.01,
    )


@pytest.mark.skipif(not shutil.which("wrk"), reason="wrk is not installed")
def test_http(compare, stack, available):
    def load(peer, era):
        _, port = stack.enter_context(listen(peer))
        return HTTPLoad(port, ADD, 32, era)

    peers = ["ours", "ours-hypercorn", "ours-trio", "bare", "bare-hypercorn", *PEERS]
    loads = {peer: load(peer, MODERN) for peer in available(peers)}
    for peer in available(["ours", "ours-hypercorn", "rmcp", "go"]):
        loads[f"{peer} {LEGACY}"] = load(peer, LEGACY)
    targets = [
        Target("ours", "rmcp", 0.8),
        Target(f"ours {LEGACY}", f"rmcp {LEGACY}", 0.8),
        Target("ours-trio", "official", 1.5),
        Target(f"ours {LEGACY}", "ours", 0.9),
    ]
    compare("HTTP, 32 connections", RATE, loads, targets, rounds=7, seconds=1)


def test_start(compare, stack, available):
    def milliseconds(peer, _):
        start = perf_counter()
        with launch(peer) as process:
            StdioLoad(process, ADD, 1)(0)
            return 1000 * (perf_counter() - start)

    measures = {
        peer: partial(milliseconds, peer)
        for peer in available(["ours", "ours-trio", "bare", *PEERS])
    }
    target = Target("official", "ours", at_least=7)
    compare("Start to first reply", "ms", measures, [target], rounds=15, chart=True)


def test_memory(compare, stack, available):
    def resident(process, load, seconds):
        load(seconds)
        return megabytes(process)

    processes = {
        peer: stack.enter_context(launch(peer)) for peer in available(EVERYONE)
    }
    measures = {
        peer: partial(resident, child, StdioLoad(child, ADD, 64))
        for peer, child in processes.items()
    }
    target = Target("ours", "official", at_most=0.45)
    compare(
        "Resident memory under stdio load",
        "MB",
        measures,
        [target],
        rounds=3,
        seconds=0.2,
        warm_up=0.2,
    )


async def rate(call, seconds):
    count, start = 0, perf_counter()
    while (elapsed := perf_counter() - start) < seconds or not count:
        for number in range(len(ADD)):
            await call(number)
        count += len(ADD)
    return count / elapsed


def test_in_process_client(compare, available):
    import mcp

    from arbormcp.testing import Client
    from benches.peers import ours, sdk

    async def measure(peer, seconds):
        async def call(number):
            result = await client.call_tool("add", ADD[number].arguments)
            assert result.structured_content in (
                ADD[number].expected,
                {"result": ADD[number].expected},
            )

        async with (
            Client(ours.server)
            if peer == "ours"
            else mcp.Client(sdk.official()[0]) as client
        ):
            return await rate(call, seconds)

    measures = {
        peer: partial(anyio.run, measure, peer)
        for peer in available(["ours", "official"])
    }
    compare("Test client in process", RATE, measures, [times("official", 10)])


def test_handle(compare, available):
    from benches.peers import bare, ours

    requests = [call.template() % number for number, call in enumerate(ADD)]

    async def measure(handle, seconds):
        async def call(number):
            assert await handle(requests[number]) == verified[number]

        async with ours.server.running():
            verified = [await handle(request) for request in requests]
            for expected, reply in zip(ADD, verified, strict=True):
                expected.check(msgspec.json.decode(reply)["result"])
            return await rate(call, seconds)

    handles = {"ours": ours.server.handle, "bare": bare.handle}
    measures = {
        peer: partial(anyio.run, measure, handles[peer]) for peer in available(handles)
    }
    compare("server.handle()", RATE, measures)
