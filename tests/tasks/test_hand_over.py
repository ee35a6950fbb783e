"""A long call of a client without Tasks: it waits, is handed over, and is joined."""

import sys

import anyio
import mcp
import pytest

from arbormcp import Client, Limits, Remote, Server, testing
from arbormcp.auth import Principal
from arbormcp.compat import FastMCP
from tests.support import (
    PATIENCE,
    Child,
    call,
    events,
    initialize,
    legacy,
    notification,
    request,
    text_of,
    wait_until,
)
from tests.support.fleet import accept, posix_only

BOB = {"Authorization": "Bearer secret-of-bob"}
SHORT = {"MCP_TASK_WAIT": "0.2", "JOBS_RELEASE": "undurable"}
REPORT = call("report", {"name": "a"})
both_eras = pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])


def handed_over(reply):
    result = reply["result"]
    assert result["isError"]
    assert "structuredContent" not in result
    assert result["_meta"]["arbormcp/task"].keys() == {"id"}
    id = result["_meta"]["arbormcp/task"]["id"]
    assert f'wait_for_task(id="{id}")' in text_of(reply)
    return id


def collected(ask, message):
    def outcome():
        reply = ask(message)
        return "arbormcp/task" not in reply["result"].get("_meta", {}) and reply

    return wait_until(outcome)


def asker(web):
    return lambda message: web.ask(message).json()


def listed(ask):
    return [tool["name"] for tool in ask(request("tools/list"))["result"]["tools"]]


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_any_worker_waits_joins_and_cancels(jobs, store):
    jobs.use_store(store)
    one, other = jobs.over_http(**SHORT), jobs.over_http(MCP_BACKEND="trio", **SHORT)
    first = one.ask(REPORT).json()
    id = handed_over(first)
    assert "Progress: Reading orders (3 of 10)." in text_of(first)
    wait = call("wait_for_task", {"id": id})
    for web in one, other:
        assert text_of(web.ask(wait).json()) == text_of(first)
        assert handed_over(web.ask(REPORT).json()) == id
    assert jobs.lines() == ["a began"]

    for name in "wait_for_task", "cancel_task":
        assert "Unknown task" in text_of(other.ask(call(name, {"id": id}), BOB).json())
    bobs = handed_over(one.ask(REPORT, BOB).json())
    assert "is cancelled" in text_of(
        other.ask(call("cancel_task", {"id": bobs}), BOB).json()
    )
    jobs.seen("a stopped")

    jobs.release("a")
    result = collected(asker(other), wait)["result"]
    assert (result["structuredContent"], result.get("isError")) == ({"name": "a"}, None)
    assert "already ended" in text_of(one.ask(call("cancel_task", {"id": id})).json())
    assert len(jobs.lines("a began")) == 2
    collected(asker(one), REPORT)
    assert len(jobs.lines("a began")) == 3  # Once collected, the same call runs anew.


def test_a_retry_collects_a_result_once(jobs, backend):
    child = jobs.over_stdio(MCP_BACKEND=backend, **SHORT)
    handed_over(child.ask(REPORT))
    jobs.release("a")
    for runs in 1, 2:
        assert text_of(collected(child.ask, REPORT)) == '{"name":"a"}'
        assert len(jobs.lines()) == runs


@pytest.mark.parametrize("moment", ["first wait", "later wait"])
def test_a_cancellation_while_the_client_waits_cancels_the_work(jobs, backend, moment):
    wait = 20 if moment == "first wait" else 3
    child = jobs.over_stdio(MCP_BACKEND=backend, MCP_TASK_WAIT=wait)
    message = call("report", {"name": "a"}, id=9, meta={"progressToken": "p"})
    if moment == "later wait":
        id = handed_over(child.ask(REPORT))
        message = call("wait_for_task", {"id": id}, id=9, meta={"progressToken": "p"})
    assert child.ask(message)["params"]["message"] == "Reading orders"
    child.send(notification("notifications/cancelled", {"requestId": 9}))
    jobs.seen("a stopped")
    jobs.release("a")
    assert text_of(child.ask(REPORT)) == '{"name":"a"}'


def test_a_question_after_the_hand_over_comes_with_the_wait(jobs):
    jobs.use_store("sqlite")
    one, other = jobs.over_http(**SHORT), jobs.over_http(**SHORT)
    can_ask = {"elicitation": {}}
    session = one.session(capabilities=can_ask)
    modern = handed_over(
        one.ask(call("interview", {"name": "a"}, capabilities=can_ask)).json()
    )
    params = {"name": "interview", "arguments": {"name": "b"}}
    older = handed_over(one.ask(legacy("tools/call", params), session).json())
    jobs.release("a", "b")

    wait = call("wait_for_task", {"id": modern}, capabilities=can_ask)
    asked = collected(asker(other), wait)["result"]
    wait["params"] |= {
        "requestState": asked["requestState"],
        "inputResponses": dict.fromkeys(asked["inputRequests"], accept("Ada")),
    }
    assert text_of(collected(asker(other), wait)) == "Hello, Ada"

    params = {"name": "wait_for_task", "arguments": {"id": older}}
    with other.streamed(legacy("tools/call", params), session) as response:
        stream = events(response)
        answer = {"jsonrpc": "2.0", "id": next(stream)["id"], "result": accept("Bo")}
        one.ask(answer, session)
        next(stream)
    reply = collected(
        lambda message: other.ask(message, session).json(), legacy("tools/call", params)
    )
    assert text_of(reply) == "Hello, Bo"


def test_a_task_outlasts_the_stream_that_carried_its_question(jobs, backend):
    audit = jobs.folder / "audit.jsonl"
    web = jobs.over_http(MCP_BACKEND=backend, MCP_AUDIT_LOG=audit, **SHORT)
    session = web.session(capabilities={"elicitation": {}})
    params = {"name": "interview", "arguments": {"name": "a"}}
    id = handed_over(web.ask(legacy("tools/call", params), session).json())
    jobs.release("a")
    wait = legacy("tools/call", {"name": "wait_for_task", "arguments": {"id": id}})
    waits = []

    def is_asked(answer=None):
        with web.streamed(wait, session) as response:
            waits.append(response)
            if "event-stream" not in response.headers["content-type"]:
                assert b"cancelled" not in response.read()
                return False
            stream = events(response)
            question = next(stream)
            if answer:
                web.ask({"jsonrpc": "2.0", "id": question["id"], **answer}, session)
                next(stream)
            return True

    wait_until(is_asked)
    wait_until(lambda: audit.read_text().count('"wait_for_task"') == len(waits))
    assert is_asked({"result": accept("Ada")})
    reply = collected(lambda message: web.ask(message, session).json(), wait)
    assert text_of(reply) == "Hello, Ada"


@posix_only
def test_a_retry_hears_that_the_worker_died(jobs, redis):
    jobs.env["MCP_STORE_URL"] = redis.url
    one, other = jobs.over_http(**SHORT), jobs.over_http(**SHORT)
    handed_over(one.ask(REPORT).json())
    one.child.process.kill()
    one.child.wait()
    redis.command("DEL", *redis.command("KEYS", "*:lease:*").split())
    assert "may have been done" in text_of(other.ask(REPORT).json())
    assert jobs.lines() == ["a began"]


@pytest.mark.parametrize(
    "env",
    [{"MCP_TASK_WAIT": "inf"}, pytest.param({"MCP_WORKERS": 2}, marks=posix_only)],
    ids=["endless wait", "workers with no store"],
)
def test_where_nothing_is_handed_over_the_call_is_served(jobs, env):
    web = jobs.over_http(**SHORT | env)
    assert listed(asker(web)) == ["report", "interview", "pay"]
    message = call("report", {"name": "a"}, meta={"progressToken": 1})
    with web.streamed(message) as response:
        stream = events(response)
        assert next(stream)["params"]["progress"] == 3
        jobs.release("a")
        assert text_of(next(stream)) == '{"name":"a"}'


def test_the_two_tools_are_listed_only_where_they_serve(jobs):
    everything = listed(jobs.over_stdio(**SHORT).ask)
    assert everything[-2:] == ["wait_for_task", "cancel_task"]
    assert listed(jobs.over_stdio(MCP_TOOLS="pay").ask) == ["pay"]


@pytest.mark.parametrize("value", ["25s", "0", "-1"])
def test_a_mistyped_wait_stops_the_start(jobs, value):
    child = jobs.over_stdio(MCP_TASK_WAIT=value)
    assert child.wait() == 1
    assert "MCP_TASK_WAIT must be a positive number of seconds" in child.stderr


def test_a_wait_with_a_wrong_id_is_told_so(jobs):
    child = jobs.over_stdio(**SHORT)
    child.ask(initialize())
    for arguments, text in ({"id": "none"}, "Unknown task"), ({}, "id"):
        params = {"name": "wait_for_task", "arguments": arguments}
        reply = child.ask(legacy("tools/call", params))
        assert reply["result"]["isError"]
        assert text in text_of(reply)


@pytest.mark.anyio
@both_eras
async def test_a_servers_own_tools_keep_their_names(revision):
    server = Server("todo", limits=Limits(task_wait=0.02, max_in_flight=2))
    server.tool(lambda: "mine", name="wait_for_task")
    server.tool(lambda: "mine", name="cancel_task")

    @server.tool(task=True)
    async def sync() -> int:
        await anyio.sleep(0.2)
        return 7

    async with testing.Client(server, revision=revision) as client:
        names = [tool.name for tool in await client.list_tools()]
        assert names[-2:] == ["mcp_wait_for_task", "mcp_cancel_task"]
        assert (await client.call_tool("cancel_task")).text == "mine"
        assert (await client.call_tool("sync")).text == "7"


async def release_after_waits(jobs):
    while not jobs.lines():
        await anyio.sleep(0.02)
    await anyio.sleep(0.7)  # Any time will do. This one takes several waits.
    jobs.release("a")


@pytest.mark.anyio
@both_eras
async def test_our_client_follows_a_hand_over(jobs, revision):
    heard = []
    command = [sys.executable, str(jobs.script)]
    async with (
        Client(Remote(command, env=jobs.env | SHORT, revision=revision)) as client,
        anyio.create_task_group() as group,
    ):
        group.start_soon(release_after_waits, jobs)
        result = await client.call_tool(
            "report", {"name": "a"}, on_progress=heard.append
        )
    assert (result.structured_content, result.is_error) == ({"name": "a"}, False)
    assert heard[0].message == "Reading orders"
    assert jobs.lines() == ["a began"]


@pytest.mark.anyio
async def test_a_ported_server_that_calls_its_own_tool_follows_one(monkeypatch):
    monkeypatch.setenv("MCP_TASK_WAIT", "0.02")
    server = FastMCP("ported", dialect="fastmcp 4")

    @server.tool(task=True)
    async def build() -> str:
        await anyio.sleep(0.2)
        return "built"

    assert (await server.call_tool("build", {})).content[0].text == "built"


def test_the_command_line_follows_one(jobs):
    command = "-m", "arbormcp", "call", jobs.script, "report", "name=a"
    with Child(*command, env=jobs.env | SHORT | {"MCP_TASK_WAIT": 0.001}) as child:
        child.logged("Reading orders")
        jobs.release("a")
        assert child.wait() == 0
        assert child.receive() == {"name": "a"}


@pytest.mark.anyio
@both_eras
@pytest.mark.parametrize("namespace", ["jobs", None])
async def test_a_gateway_follows_one_and_makes_its_own(jobs, revision, namespace):
    front = Server("front", limits=Limits(task_wait=0.5))
    command = [sys.executable, str(jobs.script)]
    child = Remote(command, env=jobs.env | SHORT, revision=revision, required=True)
    front.mount(child, namespace)
    params = {"name": "jobs_report" if namespace else "report"}
    params["arguments"] = {"name": "a"}
    async with testing.Client(front) as client:
        names = [tool.name for tool in await client.list_tools()]
        assert [one for one in names if "task" in one] == [
            "wait_for_task",
            "cancel_task",
        ]
        while "Reading orders" not in str(
            first := await client.request("tools/call", params)
        ):
            pass
        id = handed_over({"result": first})
        assert handed_over({"result": await client.request("tools/call", params)}) == id
        jobs.release("a")
        result = await client.call_tool("wait_for_task", {"id": id})
    assert result.structured_content == {"name": "a"}
    assert jobs.lines() == ["a began"]


@pytest.mark.anyio
async def test_a_gateway_hands_over_a_tool_that_only_one_caller_has(jobs):
    front = Server("front", limits=Limits(task_wait=0.1))
    env = jobs.env | SHORT | {"WHO": lambda ctx: ctx.principal.id}
    front.mount(Remote([sys.executable, str(jobs.script)], env=env), "jobs")
    async with testing.Client(front, principal=Principal("ada")) as client:
        assert "wait_for_task" in [tool.name for tool in await client.list_tools()]
        params = {"name": "jobs_report", "arguments": {"name": "a"}}
        id = handed_over({"result": await client.request("tools/call", params)})
        jobs.release("a")
        result = await client.call_tool("wait_for_task", {"id": id})
    assert result.structured_content == {"name": "a"}


def test_a_store_that_is_down_delays_the_hand_over_and_loses_nothing(jobs, redis):
    child = jobs.over_stdio(MCP_STORE_URL=redis.url, **SHORT | {"MCP_TASK_WAIT": 1})
    child.send(REPORT)
    jobs.seen("a began")
    redis.stop()
    child.logged("is out of reach")
    redis.start()
    id = handed_over(child.receive())
    jobs.release("a")
    reply = collected(child.ask, call("wait_for_task", {"id": id}))
    assert text_of(reply) == '{"name":"a"}'


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_client_finishes_work_that_outlasts_its_time_out(jobs, mode):
    """It does as a model would: it reads the result, and calls what that names."""
    time_out = 2
    child = mcp.StdioServerParameters(
        command=sys.executable, args=[str(jobs.script)], env=jobs.env | SHORT
    )
    with anyio.fail_after(PATIENCE):
        async with mcp.Client(mcp.stdio_client(child), mode=mode) as client:
            began = anyio.current_time()
            name, arguments = "report", {"name": "a"}
            while (
                result := await client.call_tool(
                    name, arguments, read_timeout_seconds=time_out
                )
            ).is_error:
                name, arguments = "wait_for_task", result.meta["arbormcp/task"]
                if anyio.current_time() - began > time_out:
                    jobs.release("a")
    assert result.structured_content == {"name": "a"}
    assert jobs.lines() == ["a began"]
