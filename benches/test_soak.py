"""Long mixed runs: no reply is lost, doubled or misdelivered, and memory stays flat."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import msgspec
import pytest

from benches.drivers import Pipe, decode_replies, http_headers, post, raw_post
from benches.servers import launch, listen, megabytes
from benches.workloads import ADD, ADD_SYNC, Call, search, sleep

pytestmark = pytest.mark.skipif(
    "not config.getoption('soak')", reason="the soak runs with --soak"
)

BATCH = 1000
CANCEL = (
    b'{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":%d}}\n'
)
UNKNOWN = Call("missing", {}, None)
REFUSED = Call("add", {"a": [], "b": 2}, None)
CRASH = Call("divide", {"a": 1, "b": 0}, None)
ABANDONED, RACED = sleep(600), sleep(0.001)
MIX = [
    *ADD,
    *ADD_SYNC[:20],
    search("desk", 5),
    sleep(0.002),
    UNKNOWN,
    REFUSED,
    CRASH,
    ABANDONED,
    RACED,
]
TEMPLATES = [call.template() for call in MIX]


def check(reply):
    call = MIX[reply.id % len(MIX)]
    if call is UNKNOWN:
        assert reply.error["code"] == -32602
    elif call is REFUSED or call is CRASH:
        assert msgspec.json.decode(reply.result)["isError"]
    else:
        call.check(msgspec.json.decode(reply.result))


@pytest.fixture
def soak(note, quick):
    def run(title, process, calls, send):
        """The first fifth is the warm-up."""
        calls //= 20 if quick else 1
        for first in range(0, calls, BATCH):
            if first == calls // 5:
                warm = megabytes(process)
            send(range(first, first + BATCH))
        growth = megabytes(process) - warm
        note(
            f"Soak of {calls:,} calls, {title}",
            "MB",
            {"after warm-up": warm, "growth since": growth},
        )
        assert quick or growth < 5

    return run


@pytest.mark.parametrize("peer", ["ours", "ours-trio"])
def test_soak_stdio(stack, soak, peer):
    process = stack.enter_context(launch(peer))
    pipe, may_reply = Pipe(process), set()

    def send(ids):
        cancelled = {id for id in ids if MIX[id % len(MIX)] in (ABANDONED, RACED)}
        may_reply.update(id for id in cancelled if MIX[id % len(MIX)] is RACED)
        must_reply = {*ids, None} - cancelled  # None stands for the broken line
        for id in ids:
            pipe.unsent += TEMPLATES[id % len(MIX)] % id + (
                CANCEL % (id - 50) if id - 50 in cancelled else b""
            )
        pipe.unsent += b"".join(CANCEL % id for id in cancelled) + b"{broken\n"
        while must_reply:
            for reply in pipe.exchange():
                (may_reply if reply.id in may_reply else must_reply).remove(reply.id)
                if reply.id is None:
                    assert reply.error["code"] == -32700
                else:
                    check(reply)

    soak(f"stdio, {peer}", process, 1_000_000, send)
    process.stdin.close()
    assert (
        process.wait(5) == 0
    )  # an abandoned call still running would take the whole grace period
    for reply in decode_replies(pipe.unread + process.stdout.read()):
        may_reply.remove(reply.id)


@pytest.mark.parametrize("peer", ["ours", "ours-trio", "ours-uvicorn"])
def test_soak_http(stack, soak, peer):
    process, port = stack.enter_context(listen(peer))
    clients = stack.enter_context(ThreadPoolExecutor(8))

    def client(ids):
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            for id in ids:
                call = MIX[id % len(MIX)]
                if call is ABANDONED or call is RACED:
                    with socket.create_connection(("127.0.0.1", port)) as dropped:
                        dropped.sendall(
                            raw_post(call, id)[: -20 if id % 3 == 0 else None]
                        )
                else:
                    [reply] = decode_replies(
                        post(connection, call.template() % id, http_headers(call))[1]
                    )
                    assert reply.id == id
                    check(reply)

    soak(
        f"HTTP, {peer}",
        process,
        100_000,
        lambda ids: [*clients.map(client, (ids[n::8] for n in range(8)))],
    )
    assert len(os.listdir(f"/proc/{process.pid}/fd")) < 64
    process.terminate()
    assert process.wait(5) == 0
