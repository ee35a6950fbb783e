"""Our gateway beside FastMCP's proxy, each in front of one arbormcp server.

The gateway has the last core. The load and the server behind it share the first.
"""

import sys

import msgspec
import pytest

from benches import servers
from benches.drivers import HTTPLoad, Pipe, StdioLoad
from benches.report import Target
from benches.servers import launch, listen, megabytes
from benches.test_soak import BATCH, CANCEL
from benches.workloads import ADD, Call, search, sleep

PEERS = {
    "ours": "gateway_ours",
    "fastmcp": "gateway_fastmcp",
    "fastmcp, shared": "gateway_fastmcp_shared",
}
TARGETS = [Target("ours", name, at_least=20) for name in PEERS if name != "ours"]
MAX_ADDED_MICROSECONDS = 300


@pytest.fixture
def settings():
    return {
        "BENCH_CORE": servers.CORES[0],
        "BENCH_PYTHON": sys.executable,
        "NO_PROXY": "127.0.0.1",
    }


@pytest.fixture
def peers(available):
    families = available(["ours", "fastmcp"])
    return {
        name: peer for name, peer in PEERS.items() if name.split(",")[0] in families
    }


def time_of_a_call(load):
    return lambda seconds: 1e6 / load(seconds)


def note_added(note, row):
    """Like a `Target`, a miss is marked in the table."""
    added = row.medians["through ours"] - row.medians["direct"]
    verdict = "met" if added < MAX_ADDED_MICROSECONDS else "MISSED"
    title = f"{row.title}: added, target under {MAX_ADDED_MICROSECONDS} {verdict}"
    note(title, "µs", {"ours": added})


def test_calls_over_stdio(compare, stack, settings, peers):
    processes = {
        name: stack.enter_context(launch(peer, **settings))
        for name, peer in peers.items()
    }
    loads = {name: StdioLoad(one, ADD, 64) for name, one in processes.items()}
    title = "Gateway, stdio to stdio, 64 at a time"
    compare(title, "calls/s", loads, TARGETS, rounds=3, warm_up=0.3)


def test_calls_over_http(compare, stack, settings, peers):
    loads = {}
    for name, peer in peers.items():
        host = {"MCP_HTTP_SERVER": "uvicorn"}
        _, port = stack.enter_context(listen(peer, **settings, **host))
        loads[name] = HTTPLoad(port, ADD[:8], 16)
    title = "Gateway, HTTP to stdio, 16 connections"
    compare(title, "calls/s", loads, TARGETS, rounds=3, warm_up=0)


def test_time_added_over_stdio(compare, note, stack, settings):
    direct = stack.enter_context(launch("ours"))
    gateway = stack.enter_context(launch("gateway_ours", **settings))
    measures = {
        "direct": time_of_a_call(StdioLoad(direct, ADD, 1)),
        "through ours": time_of_a_call(StdioLoad(gateway, ADD, 1)),
    }
    title = "Gateway, stdio to stdio, one call"
    row = compare(title, "µs", measures, seconds=0.2, warm_up=0.2)
    note_added(note, row)


def test_time_added_over_http(compare, note, stack, settings):
    _, direct = stack.enter_context(listen("ours-uvicorn"))
    _, behind = stack.enter_context(listen("ours-uvicorn", core=0))
    settings["BENCH_BEHIND"] = f"http://127.0.0.1:{behind}/mcp"
    settings["BENCH_KEY"] = servers.API_KEY
    _, gateway = stack.enter_context(listen("gateway_ours-uvicorn", **settings))
    measures = {
        "direct": time_of_a_call(HTTPLoad(direct, ADD[:8], 1)),
        "through ours": time_of_a_call(HTTPLoad(gateway, ADD[:8], 1)),
    }
    title = "Gateway, HTTP to HTTP, one call"
    row = compare(title, "µs", measures, rounds=3, warm_up=0)
    note_added(note, row)


@pytest.mark.skipif("not config.getoption('soak')", reason="the soak runs with --soak")
@pytest.mark.parametrize("peer", ["gateway_ours", "gateway_ours-trio"])
def test_soak(note, stack, settings, quick, peer):
    """Results, failures, unknown names and cancellations. A fifth is the warm-up."""
    unknown, refused = Call("missing", {}, None), Call("add", {"a": []}, None)
    abandoned = sleep(600)
    mix = [*ADD, search("desk", 5), sleep(0.002), unknown, refused, abandoned]
    templates = [call.template() for call in mix]
    process = stack.enter_context(launch(peer, **settings))
    pipe = Pipe(process)

    def send(ids):
        cancelled = {id for id in ids if mix[id % len(mix)] is abandoned}
        awaited = set(ids) - cancelled
        pipe.unsent += b"".join(templates[id % len(mix)] % id for id in ids)
        while awaited:
            for reply in pipe.exchange():
                awaited.remove(reply.id)
                call = mix[reply.id % len(mix)]
                if call is unknown:
                    assert reply.error["code"] == -32602
                elif call is refused:
                    assert msgspec.json.decode(reply.result)["isError"]
                else:
                    call.check(msgspec.json.decode(reply.result))
        pipe.unsent += b"".join(CANCEL % id for id in cancelled)

    calls = 50_000 if quick else 1_000_000
    for first in range(0, calls, BATCH):
        if first == calls // 5:
            warm = megabytes(process)
        send(range(first, first + BATCH))
    growth = megabytes(process) - warm
    figures = {"after warm-up": warm, "growth since": growth}
    note(f"Soak of {calls:,} calls, {peer}", "MB", figures)
    assert quick or growth < 5
