"""Every call is answered at shutdown, and what still runs gets its time."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.core.call.conftest import SERVER
from tests.support import (
    PATIENCE,
    call,
    events,
    initialize,
    legacy,
    serving_http,
    text_of,
    wait_until,
)
from tests.support.fleet import HOSTS

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def test_shutdown_answers_every_call(start):
    with start(MCP_GRACE_PERIOD=0.1) as child:
        child.send(*(call("sleep", {"seconds": 600}, id=id) for id in range(9_000)))
        assert text_of(child.ask(call("sleep", {"seconds": 0}, id="all in"))) == "awake"
        child.process.terminate()
        assert child.wait() == 0
        replies = [child.receive() for _ in range(child.lines.qsize())]
        assert sorted(reply["id"] for reply in replies) == list(range(9_000))
        assert all("shut down" in reply["error"]["message"] for reply in replies)


@pytest.mark.parametrize("how", ["finally", "thread"])
def test_shutdown_answers_a_call_with_slow_cleanup(start, how):
    with start(MCP_GRACE_PERIOD=0.1) as child:
        child.send(call("slow_cleanup", {"how": how}))
        child.logged("<began>")
        child.process.terminate()
        assert "shut down" in child.receive()["error"]["message"]
        assert child.wait() == 0
        assert child.stderr.index("<unwound>") < child.stderr.index("<cleanup>")


@pytest.mark.parametrize("host", HOSTS)
def test_shutdown_answers_a_call_with_slow_cleanup_over_http(host):
    env = {**HOSTS[host], "MCP_GRACE_PERIOD": 0.1}
    with serving_http(SERVER, env=env) as web, ThreadPoolExecutor(1) as pool:
        response = pool.submit(web.ask, call("slow_cleanup", {"how": "finally"}))
        web.child.logged("<began>")
        web.child.process.terminate()
        assert "shut down" in response.result(PATIENCE).json()["error"]["message"]
        assert web.child.wait() == 0
        assert web.child.stderr.index("<unwound>") < web.child.stderr.index("<cleanup>")


def abandon_a_thread(child, seconds):
    """Calls again if the time ran out before a thread had taken the call."""

    def has_begun():
        assert "timed out" in text_of(child.ask(call("plain", {"seconds": seconds})))
        child.logged("plain timed out")
        return "<plain began>" in child.stderr

    wait_until(has_begun)


@pytest.mark.parametrize("ending", ["signal", "end of input"])
def test_shutdown_waits_for_an_abandoned_thread(start, ending):
    with start() as child:
        abandon_a_thread(child, 1)
        if ending == "signal":
            child.process.terminate()
        else:
            child.process.stdin.close()
        assert child.wait() == 0
        assert child.stderr.rindex("<plain ended>") < child.stderr.index("<cleanup>")


def test_a_thread_that_outlasts_the_grace_period_is_counted(start):
    with start(MCP_GRACE_PERIOD=0.1) as child:
        abandon_a_thread(child, 600)
        child.rest()
        count = child.stderr.count("<plain began>")
        assert f"{count} plain functions outlast the grace period" in child.stderr


def test_replies_survive_a_burst_of_results(start):
    arguments = {"size": 4_000_000, "together": 40}
    with start() as child:
        child.send(*(call("large", arguments, id=id) for id in range(40)))
        assert [len(text_of(child.receive())) for _ in range(40)] == [4_000_000] * 40


@pytest.mark.parametrize("name", ["ask", "ask_in_place"])
def test_an_open_question_is_withdrawn_at_shutdown(start, name):
    with start(MCP_GRACE_PERIOD=0.1) as child:
        child.ask(initialize(capabilities={"elicitation": {}}))
        question = child.ask(legacy("tools/call", {"name": name}))
        child.process.terminate()
        assert child.receive()["params"] == {"requestId": question["id"]}
        assert "shut down" in child.receive()["error"]["message"]


@pytest.mark.parametrize("ending", ["shutdown", "DELETE"])
def test_an_open_question_is_withdrawn_over_http(backend, ending):
    env = {"MCP_BACKEND": backend, "MCP_GRACE_PERIOD": 0.1}
    with serving_http(SERVER, env=env) as web:
        session = web.session(capabilities={"elicitation": {}})
        with web.streamed(legacy("tools/call", {"name": "ask"}), session) as response:
            messages = events(response)
            question = next(messages)
            if ending == "DELETE":
                web.delete("/mcp", headers=session)
            else:
                web.child.process.terminate()
            withdrawal, reply = messages
    assert withdrawal["method"] == "notifications/cancelled"
    assert (withdrawal["params"]["requestId"], reply["id"]) == (question["id"], 1)
