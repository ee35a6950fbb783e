"""Our gateway beside others and a bare relay, each in front of one arbormcp server.

The gateway has the last core. The load and the server behind it share the first.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import msgspec
import pytest

from benches import servers
from benches.drivers import HTTPLoad, Pipe, StdioLoad, http_headers, post
from benches.report import Target
from benches.servers import launch, listen, megabytes
from benches.test_soak import BATCH, CANCEL
from benches.workloads import (
    ADD,
    LEGACY,
    MEGABYTE,
    MODERN,
    SEARCH,
    Call,
    search,
    sleep,
)

PEERS = {
    "ours": "gateway_ours",
    "fastmcp": "gateway_fastmcp",
    "fastmcp, shared": "gateway_fastmcp_shared",
}
TARGETS = [Target("ours", name, at_least=20) for name in PEERS if name != "ours"]
GUARDED = "ours, guarded"
MAX_ADDED_MICROSECONDS = 300
MAX_CONNECTIONS = 64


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


@pytest.fixture
def behind(stack, settings):
    """The settings of a gateway to a server on HTTP."""
    _, port = stack.enter_context(listen("ours", core=0))
    url = f"http://127.0.0.1:{port}/mcp"
    return settings | {"BENCH_BEHIND": url, "BENCH_KEY": servers.API_KEY}


@pytest.fixture
def guards(behind, tmp_path):
    """Named keys, scopes, a contract, the audit log and metrics."""
    contract, audit = tmp_path / "contract.json", tmp_path / "audit.jsonl"
    save = ["check", behind["BENCH_BEHIND"], "--save", contract]
    client = {"MCP_CLIENT_KEY": servers.API_KEY, "NO_PROXY": "127.0.0.1"}
    subprocess.run(
        [sys.executable, "-m", "arbormcp", *save], env=os.environ | client, check=True
    )
    yield {"BENCH_CONTRACT": contract, "MCP_AUDIT_LOG": audit, "MCP_METRICS": "true"}
    assert audit.stat().st_size
    audit.unlink()


def then_idle(load):
    """Lets a gateway finish the calls that were cut off, before the next one's turn."""

    def measure(seconds):
        rate = load(seconds)
        time.sleep(min(32 / rate, 2))
        return rate

    return measure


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


def test_calls_over_http(compare, stack, settings, peers, available):
    loads = {}
    for name, peer in peers.items():
        _, port = stack.enter_context(listen(peer, **settings))
        loads[name] = then_idle(HTTPLoad(port, ADD[:8], 16))
    if "mcp_proxy" in available(["ours", "mcp_proxy"]):
        _, port = stack.enter_context(listen("mcp_proxy", **settings))
        loads["mcp-proxy"] = then_idle(HTTPLoad(port, ADD[:8], 16, LEGACY))
    title = "Gateway, HTTP to stdio, 16 connections"
    compare(title, "calls/s", loads, TARGETS, rounds=3, warm_up=0)


def test_http_to_http(compare, stack, behind, guards, peers, available, tmp_path):
    """Only ours checks its callers. Each peer is called in its faster revision."""

    def load(peer, calls=ADD, era=MODERN, **more):
        _, port = stack.enter_context(listen(peer, **behind, **more))
        return then_idle(HTTPLoad(port, calls[:8], 16, era))

    loads = {"relay": load("relay"), GUARDED: load("gateway_ours", **guards)}
    loads |= {name: load(peer) for name, peer in peers.items()}
    wanted = available(["ours", "mcp_proxy", "contextforge"])
    if "mcp_proxy" in wanted:
        loads["mcp-proxy"] = load("mcp_proxy", era=LEGACY)
    if "contextforge" in wanted:
        # It passes on only the text of a result that is a number.
        calls = [Call("bench-add", one.arguments, str(one.expected)) for one in ADD]
        loads["ContextForge"] = load(
            "contextforge", calls, LEGACY, BENCH_FOLDER=tmp_path
        )
    others = [name for name in loads if name not in ("relay", "ours", GUARDED)]
    targets = [Target("ours", "relay", 0.7), Target(GUARDED, "relay", 0.6)]
    targets += [Target(GUARDED, name, 10) for name in others]
    title = "Gateway, HTTP to HTTP, 16 connections"
    compare(title, "calls/s", loads, targets, seconds=2, warm_up=1)


@pytest.mark.parametrize(
    ("name", "calls"), [("50 records", SEARCH), ("1 MB", [MEGABYTE])]
)
def test_large_results(compare, stack, behind, name, calls):
    loads = {}
    for label, peer in ("ours", "gateway_ours"), ("relay", "relay"):
        _, port = stack.enter_context(listen(peer, **behind))
        loads[label] = then_idle(HTTPLoad(port, calls, 8))
    title = f"Gateway, HTTP to HTTP, 8 connections, {name}"
    compare(title, "calls/s", loads, [Target("ours", "relay", 0.7)], rounds=3)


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


def test_time_added_over_http(compare, note, stack, behind):
    _, direct = stack.enter_context(listen("ours"))
    _, gateway = stack.enter_context(listen("gateway_ours", **behind))
    measures = {
        "direct": time_of_a_call(HTTPLoad(direct, ADD[:8], 1)),
        "through ours": time_of_a_call(HTTPLoad(gateway, ADD[:8], 1)),
    }
    title = "Gateway, HTTP to HTTP, one call"
    row = compare(title, "µs", measures, rounds=3, warm_up=0)
    note_added(note, row)


@pytest.mark.parametrize("transport", ["stdio", "HTTP"])
def test_a_call_on_a_callers_own_connection(compare, stack, settings, transport):
    """With credentials, the caller's function runs for each call too."""
    measures = {}
    for sharing in "shared", "own", "async credentials", "plain credentials":
        given = settings | {"BENCH_SHARING": sharing}
        if transport == "stdio":
            load = StdioLoad(
                stack.enter_context(launch("gateway_ours", **given)), ADD, 1
            )
        else:
            _, port = stack.enter_context(listen("gateway_ours", **given))
            load = HTTPLoad(port, ADD[:8], 1)
        measures[sharing] = time_of_a_call(load)
    title = f"Gateway, {transport} to a child with sessions, one call"
    compare(title, "µs", measures, [Target("own", "shared", at_most=1.1)], warm_up=0.2)


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in tasks for child in path.read_text().split()]


def test_many_principals_pass_through_the_cap(note, stack, settings, quick):
    """Each calls twice, eight at a time. The first fifth is the warm-up."""
    process, port = stack.enter_context(
        listen("gateway_ours", **settings, BENCH_SHARING="many")
    )
    pids, most = set(), 0

    def visit(number):
        user = f"user-{number}"
        call = Call("greet", {"user": user}, None)
        headers = http_headers(call) | {"X-User": user}
        del headers["Authorization"]
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            replies = [post(connection, call.template() % 1, headers) for _ in range(2)]
        first, second = (
            msgspec.json.decode(body)["result"]["structuredContent"]
            for _, body in replies
        )
        assert first == second and first[0] == [user]
        return first[1]

    principals = 100 if quick else 1000
    began = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        for number, pid in enumerate(pool.map(visit, range(principals))):
            pids.add(pid)
            most = max(most, len(children_of(process.pid)))
            if number == principals // 5:
                warm = megabytes(process)
    seconds, growth = time.monotonic() - began, megabytes(process) - warm
    assert len(pids) == principals and most <= MAX_CONNECTIONS
    assert sum(Path(f"/proc/{pid}").exists() for pid in pids) == MAX_CONNECTIONS
    process.terminate()
    process.wait(30)
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)
    title = f"Gateway, {principals:,} principals through a cap of {MAX_CONNECTIONS}"
    note(title, "MB", {"after warm-up": warm, "growth since": growth})
    note(title, "ms", {"for each new principal": seconds / principals * 1000})
    assert quick or growth < 5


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
