"""A peer that floods or never reads cannot exhaust memory or hold up shutdown."""

import select
import socket
from contextlib import suppress
from time import perf_counter

import pytest

from benches.drivers import HTTPLoad, Pipe, StdioLoad, raw_post
from benches.servers import launch, listen, megabytes
from benches.workloads import ADD, MEGABYTE, sleep

GRACE, SLACK = 1, 2  # seconds
MAX_IN_FLIGHT = 10_000


@pytest.fixture
def endures(note):
    def check(title, process, before, at_most):
        growth, start = megabytes(process, "VmHWM") - before, perf_counter()
        process.terminate()
        process.wait(60)
        shutdown = perf_counter() - start
        note(
            title,
            f"grace period {GRACE} s",
            {"peak growth, MB": growth, "shutdown, s": shutdown},
        )
        assert growth < at_most
        assert shutdown < GRACE + SLACK

    return check


@pytest.fixture(params=["ours", "ours-trio"])
def stdio(request, stack):
    process = stack.enter_context(launch(request.param, MCP_GRACE_PERIOD=GRACE))
    StdioLoad(process, ADD, 1)(0)
    return request.param, process, Pipe(process), megabytes(process)


def test_pressure_of_an_endless_line(stdio, endures):
    peer, process, pipe, before = stdio
    [refusal] = pipe.exchange(
        b'{"method":"m","params":"%s","id":7}\n' % (b"x" * 200_000_000)
    )
    assert (refusal.id, refusal.error["code"]) == (7, -32600)
    StdioLoad(process, ADD, 1)(0)
    endures(f"{peer}: a 200 MB line", process, before, at_most=16)


def test_pressure_of_a_flood_of_slow_calls(stdio, endures, note):
    peer, process, pipe, idle = stdio
    template = sleep(600).template()

    def flood(ids, admitted):
        replies = pipe.exchange(b"".join(template % id for id in ids))
        while len(replies) < len(ids) - admitted:
            replies += pipe.exchange()
        assert [reply.id for reply in replies if reply.error] == [*ids[admitted:]]

    flood(range(MAX_IN_FLIGHT + 1000), admitted=MAX_IN_FLIGHT)
    full = megabytes(process)
    note(f"{peer}: {MAX_IN_FLIGHT:,} calls in flight", "MB", {"growth": full - idle})
    flood(range(20_000, 70_000), admitted=0)
    endures(f"{peer}: 50,000 more, all refused", process, full, at_most=5)


def test_pressure_of_never_reading_stdio(stdio, endures):
    peer, process, pipe, before = stdio
    pipe.unsent += b"".join(MEGABYTE.template() % id for id in range(2000))
    while pipe.unsent and select.select([], [pipe.input], [], 1)[1]:
        pipe.write_some()
    assert pipe.unsent, "the server went on reading"
    endures(
        f"{peer}: 2 GB of results asked for and never read", process, before, at_most=32
    )


@pytest.mark.parametrize("peer", ["ours", "ours-trio", "ours-hypercorn"])
def test_pressure_of_never_reading_http(stack, endures, peer):
    process, port = stack.enter_context(listen(peer, MCP_GRACE_PERIOD=GRACE))
    HTTPLoad(port, ADD, 1)
    before = megabytes(process)
    for _ in range(8):
        connection = stack.enter_context(
            socket.create_connection(("127.0.0.1", port), timeout=1)
        )
        with suppress(TimeoutError):
            connection.sendall(b"".join(raw_post(MEGABYTE, id) for id in range(250)))
    HTTPLoad(port, ADD, 1)  # others are still served
    endures(
        f"{peer}: 2 GB of results asked for over HTTP and never read",
        process,
        before,
        at_most=64,
    )
