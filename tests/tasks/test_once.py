"""`once=`: the same call takes effect once."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest

from arbormcp import Context, Depends, Limits, RPCError, Server, ToolError, testing
from arbormcp.auth import Principal
from tests.support import call, initialize, legacy, text_of, wait_until
from tests.support.fleet import TASKS, posix_only

BOB = {"Authorization": "Bearer secret-of-bob"}
NOT_RUN = "This call did not run again."
IN_DOUBT = "may have run"


def texts(response):
    return " ".join(block["text"] for block in response.json()["result"]["content"])


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_of_many_equal_calls_to_two_workers_one_runs(jobs, store):
    jobs.use_store(store)
    webs = jobs.over_http(), jobs.over_http(MCP_BACKEND="trio")
    spellings = {"name": "a", "amount": 5}, {"amount": 5.0, "name": "a"}
    with ThreadPoolExecutor(12) as pool:
        calls = [
            pool.submit(webs[n % 2].ask, call("pay", spellings[n // 6]))
            for n in range(12)
        ]
        jobs.seen("a paid")
        jobs.release("a")
        responses = [one.result() for one in calls]
    assert {one.json()["result"]["structuredContent"] for one in responses} == {7}
    assert sum(NOT_RUN in texts(one) for one in responses) == 11
    assert jobs.lines() == ["a paid"]

    params = {"name": "pay", "arguments": spellings[0]}
    older = webs[0].ask(legacy("tools/call", params), webs[0].session())
    assert older.json()["result"]["structuredContent"] == {"result": 7}
    assert older.json()["result"]["_meta"] == {"arbormcp/repeat": True}

    assert NOT_RUN not in texts(webs[0].ask(call("pay", spellings[0]), BOB))
    assert NOT_RUN not in texts(webs[0].ask(call("pay", {"name": "a", "amount": 6})))
    assert jobs.lines() == ["a paid"] * 3


def test_the_call_goes_on_when_its_connection_breaks(jobs, backend):
    web = jobs.over_http(MCP_BACKEND=backend, JOBS_RELEASE="undurable")
    web.child.logged("a deploy may discard")
    message = call("pay", {"name": "a"})
    with web.begin(message):
        jobs.seen("a paid")
    with ThreadPoolExecutor(1) as pool:
        again = pool.submit(web.ask, message)
        jobs.release("a")
        assert NOT_RUN in texts(again.result())
    assert jobs.lines() == ["a paid"]


@posix_only
def test_after_a_crash_it_may_have_run(jobs, redis):
    jobs.env["MCP_STORE_URL"] = redis.url
    old, message = jobs.over_stdio(), call("pay", {"name": "a"})
    old.send(message)
    jobs.seen("a paid")
    old.process.kill()
    old.wait()
    redis.command("DEL", *redis.command("KEYS", "*:lease:*").split())
    new = jobs.over_stdio()
    for _ in range(2):
        reply = new.ask(message)
        assert reply["result"]["isError"]
        assert IN_DOUBT in text_of(reply)
    redis.command("DEL", *redis.command("KEYS", "*:task:*").split())
    assert IN_DOUBT in text_of(new.ask(message))
    assert jobs.lines() == ["a paid"]


@posix_only
def test_so_it_may_if_it_was_asking_in_the_middle_of_its_work(jobs, redis):
    jobs.env |= {"MCP_STORE_URL": redis.url, "JOBS_RELEASE": "asking"}
    params = {"name": "pay_and_ask", "arguments": {"name": "a"}}
    old, new = jobs.over_stdio(), jobs.over_stdio()
    for child in old, new:
        child.ask(initialize(capabilities={"elicitation": {}}))
    assert old.ask(legacy("tools/call", params))["method"] == "elicitation/create"
    old.process.kill()
    old.wait()
    redis.command("DEL", *redis.command("KEYS", "*:lease:*").split())
    assert IN_DOUBT in json.dumps(new.ask(legacy("tools/call", params)))
    assert jobs.lines() == ["a paid"]


def test_a_stdio_server_remembers_across_a_restart(jobs, backend):
    jobs.env |= {"JOBS_RELEASE": "undurable", "MCP_BACKEND": backend}
    jobs.release("a")
    for is_repeat in False, True:
        child = jobs.over_stdio()
        assert (
            NOT_RUN in json.dumps(child.ask(call("pay", {"name": "a"})))
        ) is is_repeat
        child.rest()
        assert "Traceback" not in child.stderr
    assert jobs.lines() == ["a paid"]


@posix_only
def test_workers_with_no_store_share_the_default_file(jobs):
    web = jobs.over_http(MCP_WORKERS=2, JOBS_RELEASE="undurable")
    jobs.release("a")
    apart = {"Connection": "close"}
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(web.ask, [call("pay", {"name": "a"})] * 24, [apart] * 24)
        assert sum(NOT_RUN in texts(one) for one in replies) == 23
    assert jobs.lines() == ["a paid"]


def test_with_the_store_down_it_is_refused_unrun(jobs, redis):
    web = jobs.over_http(MCP_STORE_URL=redis.url)
    jobs.release("a")
    redis.stop()
    assert web.ask(call("pay", {"name": "a"})).status_code == 503
    assert jobs.lines() == []
    redis.start()
    wait_until(lambda: web.ask(call("pay", {"name": "a"})).is_success)
    assert jobs.lines() == ["a paid"]


def test_it_does_not_run_again_when_redis_has_lost_its_data(jobs, redis, backend):
    jobs.env |= {"MCP_STORE_URL": redis.url, "MCP_BACKEND": backend}
    first, other = jobs.over_http(), jobs.over_http()
    first.child.logged("Set appendonly yes")
    jobs.release("a")
    message = call("pay", {"name": "a"})
    first.ask(message)
    first.ask(message)
    redis.stop()
    redis.start()

    def answer():
        response = other.ask(message)
        return response.is_success and texts(response)

    assert IN_DOUBT in wait_until(answer)
    assert jobs.lines() == ["a paid"]


def test_a_redis_that_evicts_is_refused(jobs, redis):
    evicting = "--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru"
    jobs.env["MCP_STORE_URL"] = redis.url
    jobs.release("a")
    redis.stop()
    early = jobs.over_http()  # It cannot know, and so refuses each call later.
    redis.start(*evicting)
    child = jobs.over_stdio()
    assert child.wait() == 1
    assert "allkeys-lru. Set it to noeviction" in child.stderr.splitlines()[-1]
    wait_until(lambda: "noeviction" in early.ask(call("pay", {"name": "a"})).text)
    assert jobs.lines() == []
    assert "result" in jobs.over_stdio(MCP_TOOLS="report").ask(
        call("report", {"name": "a"})
    )


def test_people_who_share_a_key_hear_that_a_result_may_be_anothers(jobs):
    web = jobs.over_http(
        MCP_API_KEY="k" * 32, JOBS_RELEASE="undurable", MCP_TASK_WAIT=0.1
    )
    shared, anothers = {"Authorization": "Bearer " + "k" * 32}, "another person's"
    jobs.release("a")
    for message in call("pay", {"name": "a"}), call("report", {"name": "b"}):
        for headers in shared, BOB:
            assert NOT_RUN not in texts(web.ask(message, headers))
            assert (anothers in texts(web.ask(message, headers))) == (headers is shared)


@pytest.mark.anyio
async def test_a_repeat_that_is_handed_over_says_that_it_is_one():
    server = Server("t", limits=Limits(task_wait=0.02))

    @server.tool(once=True, task=True)
    async def build() -> None:
        await anyio.sleep_forever()

    async with testing.Client(server) as client:
        for is_repeat in False, True:
            result = await client.request("tools/call", {"name": "build"})
            assert (NOT_RUN in result["content"][0]["text"]) is is_repeat
        await client.call_tool("cancel_task", result["_meta"]["arbormcp/task"])


def test_a_client_with_tasks_gets_an_ordinary_result(jobs):
    jobs.release("a")
    reply = jobs.over_stdio().ask(call("pay", {"name": "a"}, capabilities=TASKS))
    assert text_of(reply) == "7"


async def fails_late():
    yield
    raise ToolError("The receipt could not be sent.")


async def commits():
    yield


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("how", "runs_again"),
    [
        ("tool error", True),
        ("rpc error", True),
        ("bug", False),
        ("time-out", False),
        ("bad result", False),
        ("large result", False),
        ("after its commit", False),
    ],
)
async def test_only_a_failure_that_the_tool_reported_is_tried_again(
    how, runs_again, hold_time_outs
):
    server, runs = Server("t", limits=Limits(max_result_bytes=2000)), []
    hold_time_outs(until=lambda: "time-out" in runs)

    async def pay() -> str | int:
        runs.append(how)
        if how == "time-out":
            await anyio.sleep_forever()
        errors = {
            "tool error": ToolError("No funds."),
            "rpc error": RPCError(4711, "No funds."),
            "bug": KeyError(),
        }
        if how in errors:
            raise errors[how]
        return {"bad result": object(), "large result": "x" * 3000}.get(how, 1)

    async def pay_and_commit(
        late: None = Depends(fails_late), first: None = Depends(commits)
    ) -> str | int:
        return await pay()

    handler = pay_and_commit if how == "after its commit" else pay
    server.tool(handler, name="pay", once=True, timeout=0.2)
    async with testing.Client(server) as client:
        for _ in range(2):
            with suppress(RPCError):
                result = await client.call_tool("pay")
                assert result.is_error
        assert len(runs) == 1 + runs_again
        assert runs_again or IN_DOUBT in result.text


@pytest.mark.anyio
async def test_it_runs_again_after_its_seconds():
    server, runs = Server("t"), []
    server.tool(lambda: runs.append(1), name="pay", once=0.3)
    async with testing.Client(server) as client:
        began = anyio.current_time()
        while len(runs) < 2:
            await client.call_tool("pay")
            await anyio.sleep(0.02)
        assert anyio.current_time() - began >= 0.3


@pytest.mark.anyio
@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
async def test_questions_logs_and_progress_reach_the_caller(revision):
    server, runs = Server("t"), []

    @server.tool(once=True, confirm=True)
    async def pay(ctx: Context) -> str:
        account = await ctx.elicit("Which account?", str)
        await ctx.report_progress(1, 2)
        await ctx.info("paying")
        runs.append(account)
        return account

    async with testing.Client(
        server, revision=revision, answers=[False, True, "savings"]
    ) as client:
        assert "declined" in (await client.call_tool("pay")).text
        assert (await client.call_tool("pay")).text == "savings"
        assert NOT_RUN in (await client.call_tool("pay")).text
        assert [one.progress for one in client.progress] == [1]
        assert [one.data for one in client.logs] == ["paying"]
    assert runs == ["savings"]


@pytest.mark.anyio
async def test_a_repeat_needs_the_tools_scopes():
    server = Server("t")
    server.tool(lambda: "paid", name="pay", once=True, scopes=["pay"])
    async with (
        testing.Client(server, principal=Principal("ada", ["pay"])) as allowed,
        testing.Client(server, principal=Principal("ada")) as demoted,
    ):
        await allowed.call_tool("pay")
        with pytest.raises(RPCError, match="scopes"):
            await demoted.call_tool("pay")


@pytest.mark.anyio
async def test_a_repeated_task_is_the_same_task():
    server, go = Server("t"), anyio.Event()

    @server.tool(once=True, task=True)
    async def build() -> str:
        await go.wait()
        return "built"

    async with testing.Client(server) as client:
        first, second = [await client.start_task("build") for _ in range(2)]
        assert first.id == second.id
        go.set()
        assert (await second.result()).text == "built"
        assert NOT_RUN in (await (await client.start_task("build")).result()).text


@pytest.mark.anyio
async def test_a_call_from_before_a_rename_does_not_run_again(tmp_path):
    paid = []
    for name, aliases in ("pay", []), ("settle", ["pay"]):
        server = Server("till", store_url=f"sqlite:///{tmp_path}/state.db")
        server.tool(lambda: paid.append(1), name=name, aliases=aliases, once=True)
        async with server.running():
            reply = await server.handle(json.dumps(call("pay")).encode())
    assert NOT_RUN in reply.decode() and paid == [1]
