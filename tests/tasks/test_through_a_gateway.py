"""A mounted server's job outlasts the gateway that follows it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support import call, serving_http, text_of, wait_until
from tests.support.fleet import STATE_KEY, TASKS, about_task, posix_only, task_when

pytestmark = posix_only

GATEWAY = Path(__file__).with_name("jobs_gateway.py")
SETTINGS = {
    "MCP_API_KEY": "",
    "MCP_GRACE_PERIOD": 0.2,
    "MCP_STATE_KEY": STATE_KEY,
    "MCP_TASK_WAIT": 2,
}
REPORT = '{"name":"a"}'


@pytest.fixture
def gateway(jobs, redis, backend):
    """Starts one more gateway, in front of the same server."""
    behind = jobs.over_http(JOBS_RELEASE="undurable")
    env = SETTINGS | {
        "JOBS_URL": behind.url,
        "MCP_BACKEND": backend,
        "MCP_STORE_URL": redis.url,
    }
    return lambda: jobs.stack.enter_context(serving_http(GATEWAY, env=env))


def wait_for_its_record(redis):
    def is_kept():
        keys = redis.command("KEYS", "*:task:*").split()
        return any('"job"' in redis.command("GET", key) for key in keys)

    wait_until(is_kept)


def deploy(web):
    web.child.process.terminate()
    assert web.child.wait() == 0
    assert "Traceback" not in web.child.stderr


def start(web, redis):
    reply = web.ask(call("report", {"name": "a"}, capabilities=TASKS))
    wait_for_its_record(redis)
    return reply.json()["result"]["taskId"]


def test_a_polled_task_outlasts_a_deploy(jobs, redis, gateway):
    old = gateway()
    id = start(old, redis)
    deploy(old)
    new = gateway()
    task_when(new, id, "working")
    jobs.release("a")
    assert text_of(task_when(new, id, "completed")) == REPORT
    assert jobs.lines() == ["a began"]


def test_a_cancellation_between_two_gateways_reaches_the_server(jobs, redis, gateway):
    old = gateway()
    id = start(old, redis)
    deploy(old)
    new = gateway()
    about_task(new, "cancel", id)
    jobs.seen("a stopped")
    task_when(new, id, "cancelled")


def test_a_call_that_is_sent_again_after_a_crash_joins_the_job(jobs, redis, gateway):
    old, message = gateway(), call("report", {"name": "a"})
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(old.ask, message)
        wait_for_its_record(redis)
        old.child.process.kill()
        assert isinstance(first.exception(), httpx.TransportError | None)
    redis.command("DEL", *redis.command("KEYS", "*:lease:*").split())
    new = gateway()
    reply = new.ask(message).json()
    assert "Progress: Reading orders (3 of 10)" in text_of(reply)
    jobs.release("a")
    wait = call("wait_for_task", reply["result"]["_meta"]["arbormcp/task"])
    wait_until(lambda: text_of(new.ask(wait).json()) == REPORT)
    assert jobs.lines() == ["a began"]


def test_a_job_that_was_handed_over_can_be_cancelled_after_a_deploy(
    jobs, redis, gateway
):
    old = gateway()
    reply = old.ask(call("report", {"name": "a"})).json()
    about = reply["result"]["_meta"]["arbormcp/task"]
    wait_for_its_record(redis)
    deploy(old)
    new = gateway()
    assert "still running" in text_of(new.ask(call("wait_for_task", about)).json())
    assert jobs.lines() == ["a began"]
    assert "is cancelled" in text_of(new.ask(call("cancel_task", about)).json())
    jobs.seen("a stopped")


def test_a_childs_durable_job_goes_on_in_the_next_gateways_child(jobs, redis):
    env = jobs.env | SETTINGS | {"MCP_STORE_URL": redis.url}
    jobs.release("a.0")
    with serving_http(GATEWAY, env=env) as old:
        reply = old.ask(call("export", {"name": "a"})).json()
        wait = call("wait_for_task", reply["result"]["_meta"]["arbormcp/task"])
        wait_for_its_record(redis)
        deploy(old)
    jobs.release("a.1")
    with serving_http(GATEWAY, env=env) as new:
        wait_until(lambda: "structuredContent" in new.ask(wait).json()["result"])
    assert jobs.lines("a began") == ["a began at None", "a began at 1"]
