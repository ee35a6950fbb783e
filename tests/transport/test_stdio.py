"""The stdio transport, on real processes."""

import json
import os
import random
import signal
import subprocess
import sys

import pytest

from tests.support import (
    PATIENCE,
    SAMPLE,
    Child,
    call,
    initialize,
    legacy,
    notification,
    request,
    text_of,
)

posix_only = pytest.mark.skipif(
    os.name != "posix", reason="needs POSIX signals and pipes"
)


@pytest.fixture
def start(backend):
    return lambda env=None, **options: Child(
        SAMPLE, env={"MCP_BACKEND": backend, **(env or {})}, **options
    )


@pytest.fixture
def child(start):
    with start() as child:
        yield child


def line(message):
    return json.dumps(message).encode()


def cancel(id):
    return notification("notifications/cancelled", {"requestId": id})


def test_a_bad_frame_costs_one_error(child):
    deep = (
        b'{"jsonrpc":"2.0","id":7,"method":"ping","params":{"a":'
        + b"[" * 10_000
        + b"]" * 10_000
        + b"}}\n"
    )
    huge = (
        b'{"jsonrpc":"2.0","method":"ping","params":{"a":"'
        + b"x" * 20_000_000
        + b'"},"id":8}\n'
    )
    for frame, code, id in [
        (b"\xff\xfe\n", -32700, None),
        (b"{not json\n", -32700, None),
        (b'{"jsonrpc":"2.0","id":null,"method":"ping"}\n', -32600, None),
        (b'{"jsonrpc":"1.0","id":6,"method":"ping"}\n', -32600, 6),
        (b'{"jsonrpc":"2.0","id":5,"method":"ping","params":[1]}\n', -32602, 5),
        (b"[]\n", -32600, None),
        (deep, -32600, 7),
        (huge, -32600, 8),
    ]:
        child.send(frame, call("add", {"a": 1, "b": 2}, id="next"))
        error, answer = child.receive(), child.receive()
        assert (error["error"]["code"], error.get("id")) == (code, id)
        assert (answer["id"], text_of(answer)) == ("next", "3")
    assert "MCP_MAX_BODY_BYTES" in error["error"]["message"]
    assert child.rest() == []


def test_frames_as_clients_really_send_them(child):
    ping = line(legacy("ping", id="x"))
    for frame in (
        b"\xef\xbb\xbf" + ping + b"\r\n",
        b"\n\n" + ping + b"\n",
        b"Content-Length: %d\r\n\r\n%b" % (len(ping), ping),
    ):
        assert child.ask(frame) == {"jsonrpc": "2.0", "id": "x", "result": {}}
    for id in (0, "", -1, 2**70, "é\n"):
        assert child.ask(legacy("ping", id=id))["id"] == id
    child.send(ping)
    assert [reply["id"] for reply in child.rest()] == ["x"]


def test_line_separators_are_escaped(child):
    text = "a\u2028b\u2029c\u0085d\ne"
    child.send(call("echo", {"text": text}))
    raw = child.lines.get(timeout=PATIENCE).decode()
    assert len(raw.splitlines()) == 1
    assert text_of(json.loads(raw)) == text


def test_stdout_holds_protocol_only(child):
    assert text_of(child.ask(call("noisy"))) == "child ended with 0"
    assert child.rest() == []
    for printed in ("from print", "from write", "from child ''", "from exit"):
        assert printed in child.stderr


def test_failures_are_masked_and_the_server_lives(child):
    polite = child.ask(call("fail", {"how": "politely"}))
    assert (polite["result"]["isError"], text_of(polite)) == (True, "Out of stock.")
    for how in ("hunter2", "exit"):
        masked = child.ask(call("fail", {"how": how}))
        assert masked["result"]["isError"]
        assert "postgres" not in text_of(masked)
        child.logged("Incident " + text_of(masked).split("incident ")[1][:12])
    assert text_of(child.ask(call("add", {"a": 1, "b": 1}))) == "2"
    child.rest()
    assert "RuntimeError" in child.stderr
    assert "hunter2" not in child.stderr


def test_a_slow_call_blocks_no_other_and_can_be_cancelled(child):
    child.send(
        call("sleep", {"seconds": 60}, id="slow"),
        call("add", {"a": 1, "b": 2}, id="quick"),
    )
    assert child.receive()["id"] == "quick"
    child.send(cancel("unknown"), cancel(None), cancel("slow"))
    child.logged("<sleep cancelled>")
    assert child.rest() == []


def test_waiting_and_quick_calls_in_any_mix_are_each_answered_once(child):
    chance = random.Random(7)
    waits = [
        wait
        for _ in range(60)
        for wait in [chance.random() < 0.5] * chance.randrange(1, 90)
    ]
    child.send(
        *(
            call("swap", {"value": str(id), "wait": wait}, id=id)
            for id, wait in enumerate(waits)
        )
    )
    replies = [child.receive() for _ in waits]
    assert sorted((reply["id"], text_of(reply)) for reply in replies) == [
        (id, f"unset {id}") for id in range(len(waits))
    ]
    assert child.rest() == []


def test_blocking_calls_run_side_by_side(child):
    child.send(call("meet", id=1), call("meet", id=2))
    assert [text_of(child.receive()) for _ in range(2)] == ["met", "met"]


def test_context_variables_never_leak(child):
    child.send(
        *(
            call("swap", {"value": f"v{id}", "wait": id % 3 == 0}, id=id)
            for id in range(60)
        )
    )
    replies = {reply["id"]: text_of(reply) for reply in child.rest()}
    assert replies == {id: f"unset v{id}" for id in range(60)}


def test_a_cancel_that_races_completion_gives_at_most_one_reply(child):
    for id in range(300):
        child.send(
            call("sleep", {"seconds": id % 3 / 2000}, id=id),
            *([cancel(id - id % 4)] if id % 2 else []),
        )
    ids = [reply["id"] for reply in child.rest()]
    assert len(ids) == len(set(ids))
    assert {id for id in range(300) if id % 4} <= set(ids)


def test_past_the_cap_calls_are_refused_and_cancellations_still_read(start):
    with start({"MCP_MAX_IN_FLIGHT": 2}) as child:
        refused = child.ask(
            b"".join(
                line(call("sleep", {"seconds": 60}, id=id)) + b"\n" for id in range(3)
            )
        )
        assert refused["id"] == 2
        assert "MCP_MAX_IN_FLIGHT" in refused["error"]["message"]
        child.send(cancel(0))
        child.logged("<sleep cancelled>")
        assert text_of(child.ask(call("add", {"a": 1, "b": 2}))) == "3"


def test_calls_go_on_when_nobody_reads_stderr(start):
    with start(read_stderr=False) as child:
        assert text_of(child.ask(call("chatter", {"records": 1_000}))) == "logged"
        assert text_of(child.ask(call("babble", {"lines": 5_000}))) == "printed"
        assert text_of(child.ask(call("add", {"a": 1, "b": 2}))) == "3"


# On a busy machine, a live reader can pause for long enough to count as stuck.
PATIENT = f"""
import runpy
from arbormcp._transport.stdio import stderr_spool
stderr_spool.PATIENCE = {PATIENCE}
runpy.run_path({str(SAMPLE)!r}, run_name="__main__")
"""


def test_nothing_printed_is_lost_when_stderr_is_read(backend):
    with Child("-c", PATIENT, env={"MCP_BACKEND": backend}) as child:
        child.ask(call("babble", {"lines": 5_000}))
        child.rest()
    assert child.stderr.count("word " * 200 + "\n") == 10_000


@pytest.mark.parametrize(
    ("backend", "how"),
    [("asyncio", "cancel"), ("asyncio", "cancel wait")]
    + [
        (backend, how)
        for backend in ("asyncio", "trio")
        for how in ("leak", "leak wait")
    ],
)
def test_a_handler_that_derails_its_task_takes_no_other_call_with_it(start, how):
    with start() as child:
        child.send(
            call("sleep", {"seconds": 0.3}, id="other"), call("derail", {"how": how})
        )
        replies = child.replies(2)
        derailed = text_of(replies[1])
        assert "incident" in derailed if how == "cancel wait" else derailed == "done"
        assert text_of(replies["other"]) == "sleep"
        for _ in range(2):
            assert text_of(child.ask(call("sleep", {"seconds": 0.01}))) == "sleep"
        assert (child.rest(), child.wait(), child.stderr.count("<cleanup>")) == (
            [],
            0,
            1,
        )
        assert "Incident" in child.stderr


@posix_only
def test_a_forked_child_can_be_terminated_and_the_server_lives(child):
    assert text_of(child.ask(call("fork"))) == str(-signal.SIGTERM)
    assert text_of(child.ask(call("add", {"a": 1, "b": 2}))) == "3"


@posix_only
def test_one_signal_ends_a_server_whose_loop_is_blocked(start):
    with start({"MCP_GRACE_PERIOD": 0.1, "MCP_CLEANUP_TIMEOUT": 0.1}) as child:
        child.send(call("freeze"))
        child.logged("<freeze began>")
        child.process.terminate()
        assert child.wait() == 1


def test_end_of_input_during_a_call(child):
    child.send(call("sleep", {"seconds": 0.3}))
    assert [text_of(reply) for reply in child.rest()] == ["sleep"]
    assert (child.wait(), child.stderr.count("<cleanup>")) == (0, 1)


@posix_only
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_a_call(child, number):
    child.send(call("sleep", {"seconds": 0.5}))
    child.logged("<sleep began>")
    child.process.send_signal(number)
    assert child.wait() == 0
    assert text_of(child.receive()) == "sleep"
    assert child.stderr.count("<cleanup>") == 1
    assert child.stderr.index("<sleep ended>") < child.stderr.index("<cleanup>")


@posix_only
def test_while_draining_calls_are_refused_and_a_second_signal_exits_at_once(start):
    with start({"MCP_GRACE_PERIOD": 600}) as child:
        child.send(call("sleep", {"seconds": 600}))
        child.logged("<sleep began>")
        child.process.terminate()
        while "error" not in (reply := child.ask(call("add", {"a": 1, "b": 2}, id=2))):
            pass
        assert "shutting down" in reply["error"]["message"]
        child.process.terminate()
        assert child.wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("tool", "arguments"), [("sleep", {"seconds": 600}), ("block", {"seconds": 600})]
)
def test_a_call_that_outlasts_the_grace_period_is_told_so(start, tool, arguments):
    with start({"MCP_GRACE_PERIOD": 0.2}) as child:
        child.send(call(tool, arguments))
        [reply] = child.rest()
        assert "shut down" in reply["error"]["message"]
        assert (child.wait(), child.stderr.count("<cleanup>")) == (0, 1)


def test_a_call_that_ignores_cancellation_cannot_hold_cleanup_or_exit(start):
    with start({"MCP_GRACE_PERIOD": 0.2}) as child:
        child.send(call("stubborn"))
        child.rest()
        assert child.stderr.count("<cleanup>") == 1


@posix_only
def test_the_client_dies_while_a_sync_tool_blocks(start):
    with start({"MCP_GRACE_PERIOD": 600}, read_stdout=False) as child:
        child.send(call("block", {"seconds": 600}))
        child.logged("<block began>")
        child.process.stdin.close()
        child.process.stdout.close()
        assert (child.wait(), child.stderr.count("<cleanup>")) == (0, 1)


@posix_only
@pytest.mark.parametrize("ending", ["signal", "end of input"])
def test_a_client_that_never_reads_slows_intake_and_cannot_hold_shutdown(start, ending):
    with start({"MCP_GRACE_PERIOD": 0.3}, read_stdout=False) as child:
        large = [
            call("echo", {"text": "x", "times": 500_000}, id=id) for id in range(20)
        ]
        child.send(
            call("sleep", {"seconds": 0, "label": "first"}),
            *large,
            call("sleep", {"seconds": 0, "label": "last"}),
        )
        child.logged("<first ended>")
        child.process.terminate() if ending == "signal" else child.process.stdin.close()
        assert (child.wait(), child.stderr.count("<cleanup>")) == (0, 1)
        assert "<last began>" not in child.stderr


def test_large_replies_arrive_whole_and_in_full(child):
    child.send(
        *(
            call("echo", {"text": str(id % 10), "times": 700_000}, id=id)
            for id in range(30)
        )
    )
    assert {reply["id"]: text_of(reply) for reply in child.rest()} == {
        id: str(id % 10) * 700_000 for id in range(30)
    }


def test_files_work_as_input_and_output(backend, tmp_path):
    (tmp_path / "in").write_bytes(
        b"\n".join(
            map(line, [initialize(), legacy("tools/call", {"name": "picture"}, id=2)])
        )
    )
    with open(tmp_path / "in") as source, open(tmp_path / "out", "w") as sink:
        env = {**os.environ, "MCP_BACKEND": backend}
        subprocess.run(
            [sys.executable, SAMPLE],
            stdin=source,
            stdout=sink,
            env=env,
            check=True,
            timeout=PATIENCE,
        )
    assert [
        json.loads(reply)["id"] for reply in (tmp_path / "out").read_text().splitlines()
    ] == [1, 2]


def test_both_eras_share_a_pipe(child):
    assert child.ask(legacy("tools/list"))["error"]["code"] == -32602
    assert (
        child.ask(request("server/discover"))["result"]["instructions"] == "For tests."
    )
    assert (
        child.ask(initialize("2025-06-18"))["result"]["protocolVersion"] == "2025-06-18"
    )
    old = child.ask(
        legacy("tools/call", {"name": "add", "arguments": {"a": 1, "b": 2}})
    )["result"]
    new = child.ask(call("add", {"a": 1, "b": 2}))["result"]
    assert (old["structuredContent"], new["structuredContent"]) == ({"result": 3}, 3)
    assert ("resultType" in old, new["resultType"]) == (False, "complete")


def test_a_stdio_server_imports_only_what_it_uses(backend, tmp_path):
    script = tmp_path / "lean.py"
    script.write_text(
        "import sys\nfrom arbormcp import Server\nserver = Server('lean')\n"
        "@server.tool\nasync def modules() -> list[str]: return list(sys.modules)\n"
        "server.run()\n"
    )
    with Child(script, env={"MCP_BACKEND": backend}) as child:
        loaded = set(child.ask(call("modules"))["result"]["structuredContent"])
    unused = {
        "httpx",
        "hypercorn",
        "uvicorn",
        "jwt",
        "cryptography",
        "coredis",
        "pydantic",
        "jsonschema_rs",
    }
    unused |= {
        "opentelemetry",
        "arbormcp._transport.asgi.app",
        "arbormcp._core.call.asking",
        "arbormcp._core.methods.confirmation",
        "arbormcp._extensions.listers",
        "arbormcp._core.methods.selection",
        "trio" if backend == "asyncio" else "anyio._backends._asyncio",
    }
    if backend == "asyncio":  # trio loads this itself
        unused.add("hmac")
    assert loaded & unused == set()
