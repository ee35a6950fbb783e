"""What whoever is on call reads: the log's lines, and `/readyz`."""

import json
import threading
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest

from arbormcp import DefinitionError, HTTPConfig, Server
from tests.observe.rig import calling
from tests.support import MODERN, events, wait_until
from tests.support.fleet import posix_only


def logged(child, text, count=1):
    def found():
        lines = map(json.loads, child.stderr.splitlines())
        matches = [line for line in lines if text in line["message"]]
        return len(matches) >= count and matches

    return wait_until(found, text)


def test_a_calls_lines_have_its_id_principal_and_process(audit):
    with calling("http", MCP_LOG_FORMAT="json", MCP_AUDIT_LOG=audit.path) as caller:
        caller.call("add", {"a": 1})
        caller.call("refund", {"order": "A-17"}, "accept")
        caller.call("fail", {"how": "crash"})
        lines = [logged(caller.child, one)[0] for one in ("Add", "Refund", "ncident")]
    add, asked, _, crash = audit.new()
    assert [line["id"] for line in lines] == [add["id"], asked["id"], crash["id"]]
    for line in lines:
        assert (line["principal"], line["pid"]) == ("ada", caller.child.process.pid)


def test_ids_differ_with_no_audit_log():
    with calling("stdio", MCP_LOG_FORMAT="json") as caller:
        message = caller.message("tools/call", {"name": "add", "arguments": {"a": 1}})
        caller.child.ask(message)
        caller.child.ask(message)
        first, second = logged(caller.child, "Adding", 2)
    assert first["id"] != second["id"] and "principal" not in first


def test_a_childs_stderr_has_its_mounts_name():
    with calling("stdio", MCP_LOG_FORMAT="json", UPSTREAM=MODERN) as caller:
        caller.call("up_add", {"a": 1})
        assert logged(caller.child, "Adding")[0]["message"].startswith("up: ")


@posix_only
def test_a_shutdown_names_the_calls_that_it_waits_for_and_cuts_off(audit, backend):
    env = {"MCP_LOG_FORMAT": "json", "MCP_GRACE_PERIOD": 0.2, "MCP_BACKEND": backend}
    with calling("http", MCP_AUDIT_LOG=audit.path, **env) as caller:
        message = caller.message(
            "tools/call", {"name": "endless"}, {"progressToken": 1}
        )
        with caller.web.streamed(message, caller.headers) as response:
            incoming = events(response)
            next(incoming)
            caller.child.process.terminate()
            assert "shut down" in next(incoming)["error"]["message"]
        caller.child.wait()
    assert [line["message"] for line in logged(caller.child, "")][-5:] == [
        "Stopping shop",
        "Draining: waiting up to 0.2 s for endless (1)",
        "Cancelling 1 calls that outlasted the grace period",
        "endless is cut off",
        "shop has stopped",
    ]
    (record,), (line,) = audit.new(), logged(caller.child, "cut off")
    assert (record["outcome"], record["id"]) == ("cancelled", line["id"])


@asynccontextmanager
async def probing(server):
    app = server.http_app(HTTPConfig(api_key="a-key-that-no-probe-has"))
    web = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://pod")
    async with app.lifespan(), web:
        yield web


@pytest.mark.anyio
async def test_a_failing_check_fails_readyz_and_tells_only_its_name(caplog):
    state = {"is_up": True, "has_cache": True}

    async def lifespan():
        yield state

    server, child = Server("shop", lifespan=lifespan), Server("child")
    server.mount(child)

    @server.readiness
    async def database(state):
        if not state["is_up"]:
            raise ConnectionError("db-7.internal is away")

    @child.readiness
    def cache():
        return state["has_cache"]

    async with probing(server) as web:
        assert (await web.get("/readyz")).status_code == 200
        state.update(is_up=False, has_cache=False)
        for _ in range(2):
            answer = await web.get("/readyz")
            assert answer.status_code == 503 and "db-7" not in answer.text
            assert "database, cache" in answer.text
        assert caplog.text.count("db-7.internal is away") == 1
        assert (await web.get("/healthz")).status_code == 200
        state.update(is_up=True, has_cache=True)
        assert (await web.get("/readyz")).status_code == 200


@pytest.mark.anyio
async def test_a_stuck_check_runs_once_however_many_ask(monkeypatch):
    monkeypatch.setattr("arbormcp._observe.readiness.PATIENCE", 0.05)
    server, runs, unstuck = Server("shop"), [], threading.Event()

    @server.readiness
    def database():
        runs.append(1)
        unstuck.wait()

    async with probing(server) as web:
        for _ in range(3):
            assert (await web.get("/readyz")).status_code == 503
        unstuck.set()
        await anyio.to_thread.run_sync(wait_until, lambda: runs)
        assert len(runs) == 1
        while (await web.get("/readyz")).status_code != 200:
            pass


def test_a_check_takes_the_state_at_most():
    with pytest.raises(DefinitionError, match=r"check\(state\)"):
        Server("shop").readiness(lambda state, other: True)
