"""Tasks in one process."""

import sys
import time
from contextlib import suppress

import anyio
import pytest

from arbormcp import Context, Depends, Error, RPCError, Server, testing
from tests.support import call, request, serving_http, text_of, wait_until
from tests.support.fleet import SERVER, TASKS, about_task, accept, start_task, task_when

TWO_USERS = """
from arbormcp import HTTPConfig
from arbormcp.auth import APIKey
from tests.support.fleet_server import server
server.run(http=HTTPConfig(auth=APIKey("other", "other-key-0123456789abcdef")))
"""


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def web(request):
    env = {"MCP_BACKEND": request.param, "PYTHONPATH": SERVER.parents[2]}
    with serving_http("-c", TWO_USERS, env=env) as web:
        yield web


def test_a_task_is_polled_to_its_result(web, tmp_path):
    id = start_task(web, label="polled", until=str(tmp_path / "go"))
    assert "result" not in task_when(web, id, "working")
    (tmp_path / "go").touch()
    done = task_when(web, id, "completed")
    assert text_of(done) == "polled"
    assert done["lastUpdatedAt"] > done["createdAt"]
    about_task(web, "cancel", id)
    assert about_task(web, "get", id).json()["result"] == done


def test_polls_of_a_working_task_slow_down_as_it_ages(web):
    began = time.time()
    id = start_task(web, label="aging", seconds=100)

    def interval():
        return about_task(web, "get", id).json()["result"]["pollIntervalMs"]

    assert 10 <= interval() <= max(10, 1000 * (time.time() - began))
    wait_until(lambda: interval() == 500, "the longest interval")
    about_task(web, "cancel", id)


def test_cancelling_stops_the_handler(web):
    id = start_task(web, label="doomed", seconds=100)
    web.child.logged("<doomed began>")
    assert about_task(web, "cancel", id).json()["result"]["resultType"] == "complete"
    web.child.logged("<doomed cancelled>")
    assert not {"result", "error"} & task_when(web, id, "cancelled").keys()


def test_answers_may_be_partial_and_a_stale_one_fits_nothing(web):
    id = start_task(web, "survey")
    assert task_when(web, id, "input_required")["inputRequests"].keys() == {
        "first",
        "last",
    }
    about_task(
        web,
        "update",
        id,
        inputResponses={"first": accept("Ada"), "unasked": accept("?")},
    )
    assert task_when(web, id, "input_required")["inputRequests"].keys() == {"last"}
    about_task(web, "update", id, inputResponses={"last": accept("Byron")})
    (again,) = task_when(web, id, "input_required")["inputRequests"]
    about_task(web, "update", id, inputResponses={"first": accept("stale")})
    about_task(web, "update", id, inputResponses={again: accept("fresh")})
    answers = task_when(web, id, "completed")["result"]["structuredContent"]
    assert answers == {"first": "Ada", "last": "Byron", "again": "fresh"}


def test_a_task_that_waits_for_an_answer_can_be_cancelled(web):
    id = start_task(web, "greet")
    task_when(web, id, "input_required")
    about_task(web, "cancel", id)
    assert "inputRequests" not in task_when(web, id, "cancelled")


@pytest.mark.parametrize("capabilities", [TASKS, {"elicitation": {}}])
def test_detaching_after_a_question(web, capabilities):
    message = call("ask_then_detach", capabilities=capabilities)
    asked = web.ask(message).json()["result"]
    message["params"] |= {
        "requestState": asked["requestState"],
        "inputResponses": {"name": accept("Ada")},
    }
    reply = web.ask(message).json()
    if capabilities is TASKS:
        reply = task_when(web, reply["result"]["taskId"], "completed")
    assert text_of(reply) == "Later, Ada"


def test_a_client_without_the_extension(web):
    assert text_of(web.ask(call("work")).json()) == "work"
    assert web.ask(call("fail", {"how": "rpc"})).json()["error"]["code"] == -32021
    assert (
        web.ask(request("tasks/get", {"taskId": start_task(web)})).json()["error"][
            "code"
        ]
        == -32021
    )


def test_only_an_rpc_error_is_a_failure(web):
    failed = task_when(web, start_task(web, "fail", how="rpc"), "failed")
    assert failed["error"] == {
        "code": 4711,
        "message": "No stock.",
        "data": {"left": 0},
    }
    assert task_when(web, start_task(web, "fail", how="tool"), "completed")["result"][
        "isError"
    ]
    assert web.ask(call("fail", capabilities=TASKS)).json()["result"]["isError"]


@pytest.mark.parametrize("verb", ["get", "update", "cancel"])
def test_to_another_principal_a_task_is_unknown(web, verb):
    id = start_task(web, "greet")
    task_when(web, id, "input_required")
    params = {"taskId": id, "inputResponses": {"name": accept("Eve")}}
    other = {"Authorization": "Bearer other-key-0123456789abcdef"}
    refused = web.ask(
        request(f"tasks/{verb}", params, capabilities=TASKS), other
    ).json()["error"]
    assert refused == about_task(web, verb, "none").json()["error"]
    assert refused["code"] == -32602
    assert about_task(web, "get", id).json()["result"]["status"] == "input_required"


def test_tasks_expire_finished_or_not(backend):
    with serving_http(SERVER, env={"MCP_BACKEND": backend, "MCP_TASK_TTL": 0.5}) as web:
        ids = start_task(web, label="quick"), start_task(web, label="slow", seconds=100)
        web.child.logged("<slow cancelled>")
        wait_until(
            lambda: all("error" in about_task(web, "get", id).json() for id in ids),
            "expiry",
        )


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_draining_server_answers_for_its_tasks_and_starts_no_more(backend):
    with serving_http(
        SERVER, env={"MCP_BACKEND": backend, "MCP_GRACE_PERIOD": 60}
    ) as web:
        id = start_task(web, "greet")
        task_when(web, id, "input_required")
        web.child.process.terminate()
        wait_until(lambda: web.get("/readyz").status_code == 503, "the drain")
        assert web.ask(call("work", capabilities=TASKS)).status_code == 503
        task_when(web, id, "input_required")
        about_task(web, "update", id, inputResponses={"name": accept("Ada")})
        assert web.child.wait() == 0


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("moment", "status", "saved"),
    [("running", "cancelled", []), ("committing", "completed", ["payment"])],
)
@pytest.mark.parametrize("is_plain", [False, True])
async def test_a_cancelled_task_has_saved_nothing(moment, status, saved, is_plain):
    server, rows = Server("t"), []
    reached, cancelled, closed = anyio.Event(), anyio.Event(), anyio.Event()

    async def wait_if(now):
        if now == moment:
            reached.set()
            await cancelled.wait()

    async def transaction():
        try:
            yield
            await wait_if("committing")
            rows.append("payment")
        finally:
            closed.set()

    async def pay(_: None = Depends(transaction)) -> None:
        await wait_if("running")

    async def close():
        closed.set()

    def plain_transaction(ctx: Context):
        try:
            yield
            ctx.block_on(wait_if("committing"))
            rows.append("payment")
        finally:
            ctx.block_on(close())

    def pay_plainly(ctx: Context, _: None = Depends(plain_transaction)) -> None:
        ctx.block_on(wait_if("running"))

    server.tool(name="pay", task=True)(pay_plainly if is_plain else pay)
    async with testing.Client(server) as client:
        task = await client.start_task("pay")
        await reached.wait()
        await task.cancel()
        cancelled.set()
        await closed.wait()
        with suppress(Error):
            await task.result()
        assert (await task.status(), rows) == (status, saved)


@pytest.mark.anyio
async def test_a_full_store_refuses_a_task_unrun_and_loses_no_result():
    server, runs = Server("t"), []
    text = "x" * 2**23

    @server.tool(task=True)
    async def report() -> str:
        runs.append(True)
        return text

    async with testing.Client(server) as client:
        tasks = []
        with pytest.raises(RPCError, match="store is full"):
            for _ in range(40):
                tasks.append(await client.start_task("report"))
                await anyio.wait_all_tasks_blocked()
        assert len(runs) == len(tasks)
        assert (await tasks[0].result()).text == text  # Collected, it makes room.
        tasks[0] = await client.start_task("report")
        assert (await tasks[0].result()).text == text
        assert (await tasks[-1].result()).text == text
