"""Several requests for one task: who may join it, and whose cancellation counts."""

import anyio
import pytest

from arbormcp import Limits, RPCError, Server, ToolError, testing
from arbormcp._tasks.middleware import WITHHELD
from tests.support import call, notification, text_of, until


@pytest.mark.parametrize("first", [0, 1], ids=["holder", "other worker"])
def test_only_the_last_wait_to_be_cancelled_cancels_the_work(jobs, first):
    jobs.use_store("sqlite")
    workers = jobs.over_stdio(MCP_TASK_WAIT=3), jobs.over_stdio(MCP_BACKEND="trio")
    workers[1].ask(call("wait_for_task", {"id": "none"}))  # It has started.
    result = workers[0].ask(call("report", {"name": "a"}))["result"]
    about = result["_meta"]["arbormcp/task"]
    wait = call("wait_for_task", about, id=9, meta={"progressToken": "p"})
    cancellation = notification("notifications/cancelled", {"requestId": 9})
    for worker in workers[::-1]:
        assert worker.ask(wait)["params"]["message"] == "Reading orders"
    workers[first].send(cancellation)
    # The holder's next wait lasts for as long as a cancellation could take.
    workers[0].send(call("wait_for_task", about, id=10))
    while (reply := workers[0].receive()).get("id") != 10:
        pass
    assert "still running" in text_of(reply)
    if first == 0:
        workers[1].send(cancellation)
        jobs.seen("a stopped")


@pytest.mark.anyio
@pytest.mark.parametrize("option", ["once", "task"])
async def test_middleware_may_refuse_a_call_that_joins(option):
    server = Server("t", limits=Limits(task_wait=0.05))
    banned, runs, results, done = [], [], [], anyio.Event()

    @server.middleware
    async def gate(ctx, call_next):
        if banned:
            raise ToolError(f"No {ctx.arguments['name']} for you.")
        results.append(await call_next())
        return results[-1].upper()

    @server.tool(**{option: True})
    async def work(name: str) -> str:
        runs.append(name)
        if option == "task":
            await done.wait()
        return "secret"

    async with testing.Client(server) as client:
        await client.request("tools/call", {"name": "work", "arguments": {"name": "a"}})
        await until(lambda: runs)
        banned.append(True)
        assert (await client.call_tool("work", {"name": "a"})).text == "No a for you."
        banned.clear()
        done.set()
        assert (await client.call_tool("work", {"name": "a"})).text.startswith("SECRET")
    assert (runs, results) == (["a"], ["secret"])


@pytest.mark.anyio
async def test_the_task_of_a_tool_that_is_hidden_is_unknown():
    server, hidden = Server("t", limits=Limits(task_wait=0.02)), []
    begun = anyio.Event()

    @server.tool(task=True, visible=lambda ctx: not hidden)
    async def work() -> None:
        begun.set()
        await anyio.sleep_forever()

    async with testing.Client(server) as client:
        result = await client.request("tools/call", {"name": "work"})
        about = result["_meta"]["arbormcp/task"]
        await begun.wait()
        hidden.append(True)
        for name in "wait_for_task", "cancel_task":
            assert "Unknown task" in (await client.call_tool(name, about)).text
        hidden.clear()
        assert "is cancelled" in (await client.call_tool("cancel_task", about)).text


@pytest.mark.anyio
@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
async def test_a_repeat_is_not_asked_the_questions_of_middleware_again(revision):
    server = Server("t")

    @server.middleware
    async def ask_first(ctx, call_next):
        await ctx.in_place(lambda ctx: ctx.elicit("Go on?"))
        return await call_next()

    server.tool(lambda: "paid", name="pay", once=True)
    async with testing.Client(server, revision=revision, answers=[True]) as client:
        assert (await client.call_tool("pay")).text == "paid"
        assert "did not run again" in (await client.call_tool("pay")).text


@pytest.mark.anyio
@pytest.mark.parametrize("guarded", ["outer", "inner"])
async def test_middleware_may_refuse_a_wait_and_a_cancellation(guarded):
    servers = {
        name: Server(name, limits=Limits(task_wait=0.02)) for name in ("outer", "inner")
    }
    banned, begun, done = [], anyio.Event(), anyio.Event()

    @servers[guarded].middleware
    async def gate(ctx, call_next):
        if banned:
            raise ToolError(f"No {ctx.name} for you.")
        return (await call_next()) + "!"

    @servers["inner"].tool(task=True)
    async def work() -> str:
        begun.set()
        await done.wait()
        return "secret"

    servers["outer"].mount(servers["inner"], "in")
    async with testing.Client(servers["outer"]) as client:
        result = await client.request("tools/call", {"name": "in_work"})
        about = result["_meta"]["arbormcp/task"]
        await begun.wait()
        banned.append(True)
        done.set()
        for name in "cancel_task", "wait_for_task":
            assert (await client.call_tool(name, about)).text == f"No {name} for you."
        banned.clear()
        assert (await client.call_tool("wait_for_task", about)).text == "secret!"


@pytest.mark.anyio
@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("refuses_by", ["raising", "returning"])
async def test_a_hook_inside_one_that_asks_may_refuse(revision, in_place, refuses_by):
    server, banned = Server("t"), []

    @server.middleware
    async def ask_first(ctx, call_next):
        if in_place:
            await ctx.in_place(lambda ctx: ctx.elicit("Go on?"))
        else:
            await ctx.elicit("Go on?")
        return await call_next()

    @server.middleware
    async def gate(ctx, call_next):
        if banned and refuses_by == "raising":
            raise ToolError("Banned.")
        return "Banned." if banned else await call_next()

    server.tool(lambda: "secret", name="work", once=True)
    async with testing.Client(server, revision=revision, answers=[True]) as client:
        assert (await client.call_tool("work")).text == "secret"
        banned.append(True)
        expected = "Banned." if refuses_by == "raising" else WITHHELD
        assert (await client.call_tool("work")).text == expected
        banned.clear()
        assert (await client.call_tool("work")).text.startswith("secret")


@pytest.mark.anyio
async def test_a_cached_result_does_not_get_past_a_hook_that_asks_and_masks():
    server, cache = Server("t"), []

    @server.middleware
    async def ask_and_mask(ctx, call_next):
        await ctx.elicit("Go on?")
        return (await call_next()).replace("secret", "***")

    @server.middleware
    async def cached(ctx, call_next):
        if not cache:
            cache.append(await call_next())
        return cache[0]

    server.tool(lambda: "a secret", name="work", once=True)
    async with testing.Client(server, answers=[True]) as client:
        assert (await client.call_tool("work")).text == "a ***"
        repeat = await client.call_tool("work")
        assert repeat.is_error and repeat.text == WITHHELD


@pytest.mark.anyio
@pytest.mark.parametrize("refuses_by", ["raising", "returning"])
async def test_a_hook_inside_one_that_asks_may_refuse_a_wait(refuses_by):
    server = Server("t", limits=Limits(task_wait=0.02))
    banned, done = [], anyio.Event()

    @server.middleware
    async def ask_first(ctx, call_next):
        await ctx.elicit("Go on?")
        return await call_next()

    @server.middleware
    async def gate(ctx, call_next):
        if banned and refuses_by == "raising":
            raise ToolError(f"No {ctx.name}.")
        return f"No {ctx.name}." if banned else await call_next()

    @server.tool(task=True)
    async def work() -> str:
        await done.wait()
        return "secret"

    async with testing.Client(server, answers=[True]) as client:
        result = await client.request("tools/call", {"name": "work"})
        about = result["_meta"]["arbormcp/task"]
        banned.append(True)
        for name in "wait_for_task", "cancel_task":
            params = {"name": name, "arguments": about}
            result = await client.request("tools/call", params)
            expected = f"No {name}." if refuses_by == "raising" else WITHHELD
            assert result["content"][0]["text"] == expected
        banned.clear()
        done.set()
        assert (await client.call_tool("wait_for_task", about)).text == "secret"


@pytest.mark.anyio
async def test_a_wait_is_audited_and_counts_towards_the_rate_limit():
    server = Server("t", limits=Limits(task_wait=0.02, calls_per_minute=2))
    records = []
    server.on_audit(records.append)

    @server.tool(task=True)
    async def work() -> None:
        await anyio.sleep_forever()

    async with testing.Client(server) as client:
        result = await client.request("tools/call", {"name": "work"})
        about = result["_meta"]["arbormcp/task"]
        wait = {"name": "wait_for_task", "arguments": about}
        await client.request("tools/call", wait)
        with pytest.raises(RPCError, match="2 calls a minute"):
            await client.request("tools/call", wait)
        assert "is cancelled" in (await client.call_tool("cancel_task", about)).text
    names = [record.name for record in records]
    assert (names.count("wait_for_task"), names.count("cancel_task")) == (2, 1)
