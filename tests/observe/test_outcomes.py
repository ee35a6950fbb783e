"""Each way that a request can end has exactly its record."""

import re
from datetime import UTC, datetime

import pytest

from tests.approval.rig import Browser, Desktop, Host
from tests.observe.rig import ADA, LEGACY, SERVER, calling
from tests.support import (
    MODERN,
    Child,
    call,
    legacy,
    request,
    serving_http,
    text_of,
    wait_until,
)
from tests.support.fleet import TASKS

FIELDS = [
    "format",
    "time",
    "id",
    "principal",
    "client",
    "method",
    "name",
    "server",
    "outcome",
    "seconds",
    "confirmed",
]
ALLOWED_CALLS = 30


def summary(record, *fields):
    return tuple(record.get(field) for field in fields or ("method", "name", "outcome"))


@pytest.mark.parametrize(
    ("transport", "revision", "upstream", "backend"),
    [
        ("stdio", MODERN, "", "asyncio"),
        ("stdio", LEGACY, "", "trio"),
        ("http", MODERN, "", "trio"),
        ("http", LEGACY, "", "asyncio"),
        ("stdio", MODERN, MODERN, "trio"),
        ("stdio", LEGACY, LEGACY, "asyncio"),
        ("http", MODERN, LEGACY, "asyncio"),
        ("http", LEGACY, MODERN, "trio"),
    ],
)
def test_every_outcome(audit, transport, revision, upstream, backend):
    mount = "up" if upstream else None
    prefix = "up_" if upstream else ""
    principal = "ada" if transport == "http" else None
    ids = set()

    def expect(method, name, *outcomes, server=mount, confirmed=False):
        records = audit.new(len(outcomes))
        assert [summary(one) for one in records] == [
            (method, name, outcome) for outcome in outcomes
        ]
        for record in records:
            assert list(record) == FIELDS + ["detail"] * (name == "wipe")
            assert summary(record, "format", "principal", "client", "server") == (
                1,
                principal,
                "test",
                server,
            )
            age = datetime.now(UTC) - datetime.fromisoformat(record["time"])
            assert 0 <= age.total_seconds() < 60 and 0 <= record["seconds"] < 60
        assert records[-1]["confirmed"] is confirmed
        (id,) = {record["id"] for record in records}
        assert id not in ids
        ids.add(id)
        return records[-1]

    def tool(name, arguments, *outcomes, action=None, **expected):
        caller.call(prefix + name, arguments, action)
        return expect("tools/call", prefix + name, *outcomes, **expected)

    with calling(
        transport,
        revision,
        UPSTREAM=upstream,
        MCP_BACKEND=backend,
        MCP_AUDIT_LOG=audit.path,
        MCP_CALLS_PER_MINUTE=ALLOWED_CALLS,
        MCP_CALL_TIMEOUT=2,
    ) as caller:
        caller.ask("tools/list", {})  # It has no record.
        tool("add", {"a": 1}, "ok")
        for how in "tool", "result", "crash":
            tool("fail", {"how": how}, "error")
        tool("add", {"a": "many"}, "invalid")
        tool("add", [1], "invalid")
        tool("nothing", {}, "unknown", server=None)
        tool("fail", {"how": "policy"}, "denied")

        asked = ["asked"] if revision == MODERN else []
        order = {"order": "A-17"}
        # Behind a gateway it is the other server that asks, and that knows why.
        tool("refund", order, *asked, "ok", action="accept", confirmed=not upstream)
        tool("refund", order, *asked, "declined", action="decline")

        assert tool("endless", {}, "timeout")["seconds"] > 1.9
        caller.cancel_once_begun(prefix + "endless")
        expect("tools/call", prefix + "endless", "cancelled")

        for uri, outcome in {"order://1": "ok", "order://0": "unknown"}.items():
            caller.ask("resources/read", {"uri": uri})
            expect("resources/read", uri, outcome)
        caller.ask("prompts/get", {"name": prefix + "greet"})
        expect("prompts/get", prefix + "greet", "ok")
        caller.ask("prompts/get", {"name": "nothing"})
        expect("prompts/get", "nothing", "unknown", server=None)
        caller.ask("no/such", {})
        expect("no/such", None, "unknown", server=None)

        if transport == "http":
            if not upstream:
                tool("wipe", {}, "denied")
            stranger = caller.headers | {"Authorization": "Bearer wrong"}
            caller.web.ask(caller.message("tools/call", {"name": "add"}), stranger)
            (record,) = audit.new()
            named = ("tools/call", "add") if caller.is_modern else ("http", "POST /mcp")
            assert summary(record) == (*named, "unauthenticated")
            assert summary(record, "principal", "address") == (None, "127.0.0.1")

        for _ in range(ALLOWED_CALLS):
            if "error" in caller.call(prefix + "add", {"a": 1}):
                break
            expect("tools/call", prefix + "add", "ok")
        expect("tools/call", prefix + "add", "limited")
    assert audit.new() == []


def test_a_refusal_says_why(audit, backend):
    env = {"MCP_AUDIT_LOG": audit.path, "MCP_BACKEND": backend}
    with serving_http(SERVER, env=env) as web:
        for name, arguments, outcome, why in [
            ("wipe", {}, "denied", "scopes: admin"),
            ("refund", {"order": "A-17"}, "denied", "cannot ask its user"),
            ("ask", {}, "invalid", "lacks a capability"),
            ("fetch", {}, "error", "answered 403"),
        ]:
            reply = web.ask(call(name, arguments), ADA)
            (record,) = audit.new(1)
            assert record["outcome"] == outcome and why in record["detail"]
            # The user is told of the way out.
            assert ("through Login" in reply.text) == (name in ("refund", "ask"))
        web.ask(call("add"), {"Authorization": "Bearer a-key-that-was-removed"})
        assert "not valid" in audit.new(1)[0]["detail"]
    assert not re.search("A-17|was-removed", audit.path.read_text())


def test_a_task_that_goes_on_after_a_shutdown_says_so(audit, tmp_path):
    env = {"MCP_STORE_URL": f"sqlite:///{tmp_path}/store.db", "MCP_GRACE_PERIOD": 0.1}
    with Child(SERVER, env=env | {"MCP_AUDIT_LOG": audit.path}) as child:
        child.ask(call("archive", capabilities=TASKS))
        child.rest()
    _, stopped = audit.new(2)
    assert stopped["outcome"] == "cancelled" and "goes on" in stopped["detail"]


def test_what_is_no_call_at_all(audit):
    with Child(SERVER, env={"MCP_AUDIT_LOG": audit.path}) as child:
        child.ask(b"{broken\n")
        child.ask(legacy("tools/call", {"name": "add"}))  # Before any handshake.
        child.ask(request("tools/call", {"name": 5}))
        child.ask(legacy("tools/call", {"name": "add", "_meta": 5}))
    assert [summary(record) for record in audit.new()] == [
        (None, None, "invalid"),
        ("tools/call", "add", "invalid"),
        ("tools/call", None, "invalid"),
        ("tools/call", "add", "invalid"),
    ]


def test_each_member_of_a_batch_has_its_own(audit):
    with calling("stdio", "2025-03-26", MCP_AUDIT_LOG=audit.path) as caller:
        add = {"name": "add", "arguments": {"a": 1}}
        caller.child.ask([legacy("tools/call", add, id=id) for id in (7, 8)])
    assert [summary(one) for one in audit.new()] == [("tools/call", "add", "ok")] * 2


def test_routes_and_what_http_turns_away(audit):
    env = {"MCP_AUDIT_LOG": audit.path, "MCP_MAX_BODY_BYTES": 1000}
    with serving_http(SERVER, env=env) as web:
        web.headers.update(ADA)
        for path in "/orders/1", "/orders/0", "/orders/x", "/admin", "/no", "/readyz":
            web.get(path)
        web.post("/orders/1")
        web.post("/mcp", content=b" " * 2000)
        web.post("/mcp", headers={"Origin": "https://elsewhere.example"})
        records = audit.new(8)
    assert [
        summary(one, "method", "name", "outcome", "principal") for one in records
    ] == [
        ("route", "GET /orders/{number}", "ok", "ada"),
        ("route", "GET /orders/{number}", "unknown", "ada"),
        ("route", "GET /orders/{number}", "invalid", "ada"),
        ("route", "GET /admin", "denied", "ada"),
        ("http", "GET /no", "unknown", None),
        ("http", "POST /orders/1", "invalid", "ada"),
        ("http", "POST /mcp", "invalid", "ada"),
        ("http", "POST /mcp", "denied", None),
    ]


def test_the_end_of_a_task_has_the_id_of_its_call(audit, backend):
    env = {"MCP_AUDIT_LOG": audit.path, "MCP_BACKEND": backend}
    with Child(SERVER, env=env) as child:
        child.ask(call("export", capabilities=TASKS))
        done = audit.new(2)
        task = child.ask(call("export", {"forever": True}, capabilities=TASKS))[
            "result"
        ]
        cancel = request("tasks/cancel", {"taskId": task["taskId"]}, capabilities=TASKS)
        child.ask(cancel)
        cancelled = audit.new(2)
    for records, outcome in (done, "ok"), (cancelled, "cancelled"):
        assert sorted(summary(one, "task", "name", "outcome") for one in records) == [
            ("ended", "export", outcome),
            ("started", "export", "ok"),
        ]
        assert records[0]["id"] == records[1]["id"]
    assert done[0]["id"] != cancelled[0]["id"]


def test_a_round_keeps_its_id_in_another_process_and_when_refused(audit):
    env = {"MCP_AUDIT_LOG": audit.path, "MCP_STATE_KEY": "k" * 32}
    params = {"name": "refund", "arguments": {"order": "A-17"}}
    with calling("stdio", **env) as caller:
        asked = caller.child.ask(caller.message("tools/call", params))["result"]
    params["requestState"] = asked["requestState"]
    with calling("stdio", MCP_CALLS_PER_MINUTE=1, **env) as caller:
        caller.child.ask(caller.message("tools/call", params))
        caller.child.ask(caller.message("tools/call", params))
    records = audit.new()
    assert [one["outcome"] for one in records] == ["asked", "asked", "limited"]
    assert len({one["id"] for one in records}) == 1


@pytest.mark.parametrize("revision", [MODERN, LEGACY])
def test_a_call_that_waits_for_its_task_has_one_outcome(audit, revision):
    env = {"MCP_AUDIT_LOG": audit.path, "MCP_GRACE_PERIOD": 0.1}
    with calling("stdio", revision, **env) as caller:
        caller.call("export")
        assert [summary(one, "task", "outcome") for one in audit.new()] == [
            ("ended", "ok")
        ]

        caller.call("purge", action="accept")
        *rounds, end = records = audit.new()
        assert [one["outcome"] for one in rounds] == ["asked"] * caller.is_modern
        assert summary(end, "outcome", "confirmed") == ("ok", True)
        assert len({one["id"] for one in records}) == 1

    with calling("stdio", revision, MCP_TASK_WAIT=0.05, **env) as caller:
        assert "still running" in text_of(caller.call("export", {"forever": True}))
        caller.child.rest()
    handed_over, end = audit.new()
    assert summary(handed_over, "task", "outcome") == ("started", "ok")
    assert summary(end, "task", "outcome") == ("ended", "cancelled")
    assert handed_over["id"] == end["id"]


def test_a_repeat_of_a_once_call_says_that_it_did_not_run(audit, tmp_path):
    store = f"sqlite:///{tmp_path}/store.db"
    with calling("stdio", MCP_AUDIT_LOG=audit.path, MCP_STORE_URL=store) as caller:
        caller.call("pay")
        caller.call("pay")
    first, repeat = audit.new()
    assert summary(first, "outcome", "detail") == ("ok", None)
    assert "did not run again" in repeat["detail"] and repeat["id"] != first["id"]


@pytest.mark.parametrize(
    ("button", "outcome"), [("approve", "ok"), ("deny", "declined")]
)
def test_an_answer_on_the_approval_page(audit, tmp_path, button, outcome):
    desktop = Desktop(tmp_path)
    env = {"MCP_AUDIT_LOG": audit.path, "MCP_TASK_WAIT": 0.05}
    with Host(desktop, SERVER, **env) as host, Browser() as browser:
        host.call("refund", order="A-17")
        browser.press(button, desktop.next_page())
        host.collect("refund", order="A-17")
    records = audit.new()
    (end,) = [one for one in records if one["outcome"] != "asked"]
    assert summary(end, "outcome", "confirmed") == (outcome, button == "approve")
    assert len(records) > 1 and len({one["id"] for one in records}) == 1


DURABLE = """
import os, anyio
from arbormcp import Server

server = Server("jobs")

@server.tool(durable=True)
async def job() -> None:
    await anyio.sleep(float(os.environ["JOB_SECONDS"]))

server.run()
"""


@pytest.mark.parametrize("outcome", ["ok", "cancelled"])
def test_a_task_that_outlasts_a_deploy_ends_once(audit, tmp_path, outcome):
    env = {"MCP_AUDIT_LOG": audit.path, "MCP_GRACE_PERIOD": 0.1, "JOB_SECONDS": "inf"}
    env["MCP_STORE_URL"] = f"sqlite:///{tmp_path}/store.db"
    with Child("-c", DURABLE, env=env) as child:
        task = {
            "taskId": child.ask(call("job", capabilities=TASKS))["result"]["taskId"]
        }
        child.rest()
    if outcome == "cancelled":  # By a process that leaves durable tasks to others.
        with Child("-c", DURABLE.replace("durable", "task"), env=env) as child:
            child.ask(request("tasks/cancel", task, capabilities=TASKS))
            child.rest()
    with Child("-c", DURABLE, env=env | {"JOB_SECONDS": 0}) as child:
        poll = request("tasks/get", task, capabilities=TASKS)
        wait_until(lambda: child.ask(poll)["result"]["status"] != "working")
        child.rest()
    records = audit.new()
    stages = [one["task"] for one in records]
    assert (stages[:2], stages.count("ended")) == (["started", "paused"], 1)
    assert summary(records[-1], "task", "outcome") == ("ended", outcome)
    assert len({one["id"] for one in records}) == 1
