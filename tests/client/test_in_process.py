"""Clients of a server in this process: sharing its run, and leaving from anywhere."""

import asyncio

import anyio
import pytest

from arbormcp import Client, Context, Depends, Error, Plugin, Server, testing
from arbormcp.client import Change
from arbormcp.langchain import to_tools
from tests.support import KEY, MODERN

pytestmark = pytest.mark.anyio
both_eras = pytest.mark.parametrize("revision", [MODERN, "2025-11-25"])


def get_db():
    return "real"


def get_table(db=Depends(get_db)):
    return f"{db} table"


@pytest.fixture
def events():
    return []


@pytest.fixture
def server(events):
    async def lifespan():
        events.append("start")
        await anyio.sleep(0.01)
        yield
        await anyio.sleep(0.01)
        events.append("stop")

    server = Server("lab", lifespan=lifespan)

    @server.tool
    async def table(name: str = Depends(get_table)) -> str:
        return name

    @server.tool(task=True)
    async def pay(ctx: Context) -> str:
        events.append("pay")
        return await ctx.elicit("Who?", str)

    return server


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_clients_entered_together_share_one_run(server, events, anyio_backend):
    first, second = testing.Client(server), testing.Client(server)
    await asyncio.gather(first.__aenter__(), second.__aenter__())
    await first.__aexit__(None, None, None)
    assert (await second.call_tool("table")).text == "real table"
    assert events == ["start"]
    await second.__aexit__(None, None, None)
    assert events == ["start", "stop"]


async def test_a_client_is_left_in_another_task_while_the_next_enters(server, events):
    first, second = testing.Client(server), testing.Client(server)
    async with anyio.create_task_group() as group:
        group.start_soon(first.__aenter__)
    async with anyio.create_task_group() as group:
        group.start_soon(first.__aexit__, None, None, None)
        await anyio.wait_all_tasks_blocked()
        async with second:
            assert (await second.call_tool("table")).text == "real table"
    assert events == ["start", "stop"] * 2


async def test_a_cancelled_start_leaves_nothing_running():
    began = anyio.Event()

    async def lifespan():
        if not began.is_set():
            began.set()
            await anyio.sleep_forever()
        yield

    client = Client(Server("slow", lifespan=lifespan))
    async with anyio.create_task_group() as group:
        group.start_soon(client.__aenter__)
        await began.wait()
        group.cancel_scope.cancel()
    async with client:
        assert await client.list_tools() == []


async def test_a_crash_fails_calls_and_is_raised_on_leaving():
    crash = anyio.Event()

    async def work():
        await crash.wait()
        raise KeyError("gone")

    class Worker(Plugin):
        name = "worker"

        async def on_init(self, ctx):
            ctx.spawn(work)

    server = Server("fragile")
    server.use(Worker())
    with pytest.raises(Error, match="KeyError"):
        async with testing.Client(server) as client:
            crash.set()
            with pytest.raises(Error), anyio.fail_after(30):
                while True:
                    await client.list_tools()
                    await anyio.sleep(0.01)


async def test_overrides_are_each_clients_own(server):
    async with (
        testing.Client(server, overrides={get_db: lambda: "fake"}) as faked,
        testing.Client(server) as plain,
    ):
        assert (await faked.call_tool("table")).text == "fake table"
        assert (await plain.call_tool("table")).text == "real table"
    with pytest.raises(TypeError, match="lambda"):
        testing.Client(server, overrides={get_db: "fake"})


@both_eras
async def test_the_public_client_takes_a_server(server, revision):
    async with Client(server, revision=revision, answers=["Ada"]) as client:
        assert client.server_info["name"] == "lab"
        assert (await client.call_tool("pay")).text == "Ada"
        async with client.listen() as changes:
            server.remove_tool("pay")
            assert await anext(changes) == Change("tools")


async def test_the_test_client_knows_its_server_and_can_start_a_task(server):
    async with testing.Client(server, answers=["Ada"]) as client:
        assert client.server_info["name"] == "lab"
        task = await client.start_task("pay")
        assert task.id and (await task.result()).text == "Ada"


@both_eras
async def test_answers_cannot_ask_through_ctx(server, events, revision):
    front = Server("front")

    @front.tool
    async def relay(ctx: Context) -> str:
        def answer(question):
            return ctx.elicit(question["message"], str)

        async with Client(server, revision=revision, answers=answer) as client:
            try:
                await client.call_tool("pay", on_progress=print)
            except Error as error:
                return str(error)

    async with testing.Client(front, answers=["Ada"]) as client:
        assert "cannot ask through ctx" in (await client.call_tool("relay")).text
    assert events.count("pay") == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_langchain_takes_an_open_client(url, anyio_backend):
    async with Client(url, auth=KEY) as client:
        tools = {tool.name: tool for tool in await to_tools(client)}
        assert await tools["echo"].ainvoke({"text": "a"}) == "a"
        assert await asyncio.to_thread(tools["echo"].invoke, {"text": "b"}) == "b"
        assert await tools["fail"].ainvoke({"code": 77}) == "Refused."
    with pytest.raises(Error, match="async with"):
        await tools["echo"].ainvoke({"text": "a"})
