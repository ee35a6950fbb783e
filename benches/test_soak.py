"""Long mixed runs: no reply is lost, doubled or misdelivered, and memory stays flat.

With an audit log, each call also has exactly one record.
"""

import os
import socket
from collections import Counter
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
FAILURES = {UNKNOWN.tool: "unknown", CRASH.tool: "error"}
TEMPLATES = [call.template() for call in MIX]


def check(reply):
    call = MIX[reply.id % len(MIX)]
    if call is UNKNOWN:
        assert reply.error["code"] == -32602
    elif call is REFUSED or call is CRASH:
        assert msgspec.json.decode(reply.result)["isError"]
    else:
        call.check(msgspec.json.decode(reply.result))


class Record(msgspec.Struct, gc=False):
    id: str
    name: str | None
    outcome: str


class Audit:
    """A server's audit log, held against the calls that it was sent."""

    def __init__(self, path):
        self.path = path
        self.settings = {"MCP_AUDIT_LOG": path, "MCP_METRICS": "true"} if path else {}

    def check(self, sent, *, broken_lines=0, dropped_connections=False):
        """A request whose connection was dropped may never have become a call."""
        if not self.path:
            return
        with self.path.open("rb") as lines:
            records = [*map(msgspec.json.Decoder(Record).decode, lines)]
        self.path.unlink()
        assert len({record.id for record in records}) == len(records)
        found = Counter((record.name, record.outcome) for record in records)
        expected, given_up = Counter({(None, "invalid"): broken_lines}), 0
        for call in (MIX[id % len(MIX)] for id in range(sent)):
            if call is ABANDONED or call is RACED:
                given_up += 1
            elif call is REFUSED:
                expected[call.tool, "invalid"] += 1
            else:
                expected[call.tool, FAILURES.get(call.tool, "ok")] += 1
        assert not expected - found
        rest = found - expected
        assert rest.keys() <= {(RACED.tool, "ok"), (RACED.tool, "cancelled")}
        assert rest.total() == given_up or (
            dropped_connections and rest.total() < given_up
        )


@pytest.fixture(params=["", "audited"], ids=["plain", "audited"])
def audit(request, tmp_path):
    return Audit(request.param and tmp_path / "audit.jsonl")


@pytest.fixture
def soak(note, quick, audit):
    def run(title, process, calls, send):
        """Gives the number of calls. The first fifth is the warm-up."""
        calls //= 20 if quick else 1
        title += ", audited" if audit.path else ""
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
        return calls

    return run


@pytest.mark.parametrize("peer", ["ours", "ours-trio"])
def test_soak_stdio(stack, soak, audit, peer):
    process = stack.enter_context(launch(peer, **audit.settings))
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

    sent = soak(f"stdio, {peer}", process, 1_000_000, send)
    process.stdin.close()
    assert (
        process.wait(5) == 0
    )  # an abandoned call still running would take the whole grace period
    for reply in decode_replies(pipe.unread + process.stdout.read()):
        may_reply.remove(reply.id)
    audit.check(sent, broken_lines=sent // BATCH)


@pytest.mark.parametrize("peer", ["ours", "ours-trio", "ours-hypercorn"])
def test_soak_http(stack, soak, audit, peer):
    process, port = stack.enter_context(listen(peer, **audit.settings))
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

    sent = soak(
        f"HTTP, {peer}",
        process,
        100_000,
        lambda ids: [*clients.map(client, (ids[n::8] for n in range(8)))],
    )
    assert len(os.listdir(f"/proc/{process.pid}/fd")) < 64
    process.terminate()
    assert process.wait(5) == 0
    audit.check(sent, dropped_connections=True)
