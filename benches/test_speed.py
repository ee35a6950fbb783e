"""arbormcp beside its peers. A missed target is reported in the table; a wrong reply fails the test."""

import shutil
from functools import partial
from time import perf_counter

import anyio
import msgspec
import pytest

from benches.drivers import HTTPLoad, StdioLoad
from benches.report import Target
from benches.servers import launch, listen, megabytes
from benches.workloads import (
    ADD,
    ADD_SYNC,
    FETCH,
    LEGACY,
    MEGABYTE,
    MODERN,
    SEARCH,
    listing,
    sleep,
)

RATE = "calls a second"
PEERS = ["official", "fastmcp", "typescript", "rmcp"]
EVERYONE = ["ours", "bare", *PEERS]


def times_official(factor):
    return Target("ours", "official", at_least=factor)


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


def test_stdio_add(compare, stdio):
    targets = [
        times_official(30),
        Target("ours", "typescript", 2),
        Target("ours-trio", "ours", 0.7),
    ]
    loads = stdio(["ours", "ours-trio", "bare", *PEERS], ADD, 64)
    compare(
        "stdio, 64 in flight, async add",
        RATE,
        loads,
        targets,
        seconds=1,
        warm_up=2,
        chart=True,
    )


def test_stdio_one_at_a_time(compare, stdio):
    loads = stdio(["ours", "ours-trio", "bare", *PEERS], ADD, 1)
    compare("stdio, one at a time", RATE, loads, [times_official(4)], chart=True)


def test_stdio_search(compare, stdio):
    compare(
        "stdio, 64 in flight, search",
        RATE,
        stdio(EVERYONE, SEARCH, 64),
        [times_official(8)],
        chart=True,
    )


def test_stdio_sync(compare, stdio):
    compare(
        "stdio, 64 in flight, sync add",
        RATE,
        stdio(EVERYONE, ADD_SYNC, 64),
        [times_official(6)],
    )


def test_stdio_legacy(compare, stdio):
    compare(
        f"stdio, 64 in flight, async add, {LEGACY}",
        RATE,
        stdio(["ours", *PEERS], ADD, 64, LEGACY),
    )


def test_stdio_megabyte(compare, stdio):
    compare("stdio, 1 MB of text out", RATE, stdio(EVERYONE, [MEGABYTE], 1), rounds=3)


def test_stdio_listing(compare, stdio):
    loads = stdio(["ours", *PEERS], [listing(1000)], 1, BENCH_TOOLS=1000)
    compare("stdio, tools/list of 1,000 tools", RATE, loads, rounds=3)


def test_stdio_upstream(compare, stdio, stack):
    _, port = stack.enter_context(listen("upstream", core=0))
    peers = [
        "ours",
        "official",
        "fastmcp",
        "typescript",
    ]  # rmcp has no HTTP client for tools to use
    loads = stdio(peers, FETCH, 64, BENCH_UPSTREAM=f"http://127.0.0.1:{port}")
    compare("stdio, 64 in flight, a 5 ms upstream", RATE, loads, rounds=3, seconds=1)


def test_stdio_sleepers(compare, stdio, quick):
    count = 500 if quick else 5000
    loads = stdio(["ours", "ours-trio", *PEERS], [sleep(0.1)], count)
    measures = {
        peer: lambda _, load=load: 1000 * count / load(0)
        for peer, load in loads.items()
    }
    compare(
        f"stdio, {count:,} calls at once that each sleep 100 ms",
        "ms for all",
        measures,
        rounds=3,
        warm_up=0,
    )


@pytest.mark.skipif(not shutil.which("wrk"), reason="wrk is not installed")
@pytest.mark.parametrize("era", [MODERN, LEGACY], ids=["modern", "legacy"])
def test_http(compare, stack, available, era):
    modern = era == MODERN
    peers = [
        "ours",
        "ours-uvicorn",
        *(["ours-trio", "bare", "bare-uvicorn"] if modern else []),
        *PEERS,
    ]
    loads = {
        peer: HTTPLoad(stack.enter_context(listen(peer))[1], ADD, 32, era)
        for peer in available(peers)
    }
    targets = [
        Target("ours", "bare", 0.85),
        times_official(1.3),
        Target("ours-uvicorn", "official", 5),
    ]
    compare(
        f"HTTP, 32 connections, {era}",
        RATE,
        loads,
        targets,
        rounds=15 if modern else 3,
        seconds=1,
        chart=modern,
    )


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
    target = Target("ours", "official", at_most=1 / 6)
    compare("Start to first reply", "ms", measures, [target], rounds=21, chart=True)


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
        chart=True,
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
    compare("Test client in process", RATE, measures, [times_official(10)])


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
    compare("server.handle()", RATE, measures, [Target("ours", "bare", 0.5)])
