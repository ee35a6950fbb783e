"""What one feature promises still holds when another is in use."""

import asyncio
import gc
import json
import threading
import time
import weakref
from dataclasses import dataclass
from decimal import Decimal

import anyio
import httpx
import pytest
from httpx import ASGITransport

from arbormcp import (
    Context,
    HTTPConfig,
    Limits,
    Plugin,
    RPCError,
    Server,
    StartupError,
    ToolError,
    tool,
)
from arbormcp.testing import Client
from tests.support import PATIENCE, Child, call, headers_for, text_of

pytestmark = pytest.mark.anyio


async def retrying(ctx, call_next):
    for _ in range(2):
        try:
            return await call_next()
        except Exception:
            pass
    return await call_next()


@pytest.mark.parametrize(("answer", "runs"), [(True, 3), (False, 0)])
async def test_a_retry_asks_for_no_second_confirmation(server, connect, answer, runs):
    attempts = []
    server.middleware(retrying)

    @server.tool(confirm=True)
    async def wipe() -> str:
        attempts.append(1)
        if len(attempts) < 3:
            raise ToolError("Locked.")
        return "Wiped."

    async with connect(server, answers=[answer] * 3) as client:
        assert (await client.call_tool("wipe")).is_error is not answer
        assert (len(client.questions), len(attempts)) == (1, runs)


@pytest.mark.parametrize("line", ["a line of stderr\n", "é"])
async def test_an_error_is_held_to_the_budget(server, connect, line):
    @server.tool(max_tokens=2_000)
    async def build(repeats: int) -> str:
        raise ToolError("Failed:\n" + line * repeats + "The cause.")

    async with connect(server) as client:
        short = await client.call_tool("build", {"repeats": 2})
        long = await client.call_tool("build", {"repeats": 100_000})
    assert short.text == "Failed:\n" + line * 2 + "The cause."
    assert long.is_error
    assert 7_000 < len(long.text.encode()) <= 8_000
    assert long.text.startswith("Failed:\n") and long.text.endswith("The cause.")
    assert "Cut to fit" in long.text


async def test_listing_middleware_is_held_to_the_calls_in_flight(connect):
    server = Server("desk", limits=Limits(max_in_flight=1))
    entered, may_leave = anyio.Event(), anyio.Event()

    @server.middleware(listings=True)
    async def slow(ctx, call_next):
        if not entered.is_set():
            entered.set()
            await may_leave.wait()
        return await call_next()

    async with connect(server) as client, anyio.create_task_group() as group:
        group.start_soon(client.list_tools)
        await entered.wait()
        try:
            with pytest.raises(RPCError, match="MCP_MAX_IN_FLIGHT"):
                await client.list_prompts()
        finally:
            may_leave.set()


async def test_a_listing_that_runs_your_code_counts_as_one_call(connect):
    server = Server("desk", limits=Limits(calls_per_minute=2))
    server.resource("note://{id}", name="note", list=lambda: ["note://1"])(
        lambda id: id
    )
    server.middleware(retrying, listings=True)
    async with connect(server) as client:
        assert len(await client.list_resources()) == 1
        assert await client.list_tools() == []
        with pytest.raises(RPCError, match="calls a minute"):
            await client.list_tools()


class Lists(Plugin):
    def on_init(self, ctx):
        ctx.add_list("sizes", ["S"])
        ctx.add_list("salaries", [1])
        ctx.add_middleware(self.hide, listings=True)

    async def hide(self, ctx, call_next):
        return [entry for entry in await call_next() if entry.name != "salaries"]


async def test_a_list_that_middleware_hides_is_not_named(server, connect):
    server.use(Lists())
    async with connect(server) as client:
        assert [one.name for one in await client.list_resources()] == ["sizes"]
        named = await client.request("lists.list")
    assert named["lists"] == [{"id": "sizes", "count": 1}]


def test_nor_does_the_greeting_name_it(backend):
    script = (
        f"import arbormcp; from {__name__} import Lists\n"
        "server = arbormcp.Server('s'); server.use(Lists()); server.run(announce=True)"
    )
    with Child("-c", script, env={"MCP_BACKEND": backend}) as child:
        assert child.receive()["lists"] == [{"id": "sizes", "count": 1}]


@pytest.mark.parametrize("name", ["pay", "call_tool"])
async def test_a_number_keeps_its_digits_through_search(name):
    server = Server("bank", tool_search=True)

    @server.tool
    async def pay(amount: Decimal) -> str:
        return str(amount)

    arguments = {"amount": "AMOUNT"}
    if name != "pay":
        arguments = {"name": "pay", "arguments": arguments}
    message = json.dumps(call(name, arguments))
    async with server.running():
        reply = await server.handle(
            message.replace('"AMOUNT"', "12345678901234567.89").encode()
        )
    [block] = json.loads(reply)["result"]["content"]
    assert block["text"] == "12345678901234567.89"


async def test_a_step_in_place_may_use_the_handlers_context(server, connect):
    @server.tool
    async def greet(ctx: Context) -> str:
        return await ctx.in_place(lambda _: ctx.elicit("Name?", str))

    async with connect(server, answers=["Ada"]) as client:
        assert (await client.call_tool("greet")).text == "Ada"


async def test_a_change_is_announced_from_another_thread(server):
    def watch_files():
        time.sleep(0.05)  # Until the server's loop is asleep.
        asyncio.run(server.notify_resource_updated("note://a"))

    async with Client(server) as client, client.listen(["note://a"]) as news:
        watcher = threading.Thread(target=watch_files)
        watcher.start()
        with anyio.fail_after(PATIENCE):
            notice = await anext(news)
        watcher.join()
    assert "note://a" in repr(notice)


async def test_a_config_that_raises_is_a_start_up_error(server):
    @dataclass
    class Config:
        def __post_init__(self):
            raise KeyError("HOME")

    class Configured(Plugin):
        schema = Config

    server.use(Configured())
    with pytest.raises(StartupError, match=r"Configured.*KeyError"):
        async with server.running():
            pass


async def test_an_application_keeps_nothing_of_a_run(server):
    class Pool:
        pass

    pools = weakref.WeakSet()

    class Desk:
        def __init__(self):
            self.pool = Pool()
            pools.add(self.pool)

        @tool
        async def count(self) -> int:
            return len(pools)

    server.add(Desk)
    app = server.http_app(HTTPConfig(auth_disabled=True))
    async with app.lifespan(), httpx.AsyncClient(transport=ASGITransport(app)) as web:
        message = call("count")
        url = "http://127.0.0.1/mcp"
        reply = await web.post(url, json=message, headers=headers_for(message))
        assert text_of(reply.json()) == "1"
    gc.collect()
    assert not pools
