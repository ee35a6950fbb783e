"""Middleware of servers, plugins and mounted servers."""

import anyio
import pytest

from arbormcp import (
    Context,
    DefinitionError,
    Limits,
    Plugin,
    RPCError,
    Server,
    ToolError,
)
from arbormcp.auth import Principal
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio


def shop(name="shop", **options):
    server = Server(name, **options)

    @server.tool
    async def echo(text: str) -> str:
        return text

    @server.tool
    def blocking(text: str) -> str:
        return text

    @server.tool
    async def fail(deliberately: bool) -> str:
        raise ToolError("Out of stock.") if deliberately else KeyError("hunter2")

    @server.tool(timeout=0.01)
    async def hang() -> str:
        await anyio.sleep_forever()

    @server.tool(scopes=["admin"])
    async def purge() -> str:
        return "purged"

    @server.tool
    async def confirm(ctx: Context) -> str:
        await ctx.elicit("Sure?")
        return "confirmed"

    @server.resource(name + "://{text}")
    def item(text: str) -> str:
        return text

    @server.prompt(complete={"text": lambda typed: [typed]})
    def say(text: str) -> str:
        return text

    return server


def recorder(label, seen):
    async def record(ctx, call_next):
        seen.append(label)
        try:
            return await call_next()
        finally:
            seen.append(f"/{label}")

    return record


class Hooked(Plugin):
    def __init__(self, hook):
        self.hook = hook

    def on_init(self, ctx):
        ctx.add_middleware(self.hook)


async def test_order_and_reach():
    seen, parent, child = [], shop(), shop("child")
    parent.middleware(recorder("first", seen))
    parent.use(Hooked(recorder("plugin", seen)))
    parent.middleware(recorder("second", seen))
    child.middleware(recorder("child", seen))
    child.use(Hooked(recorder("child's plugin", seen)))
    parent.mount(child, "child")
    outer = ["first", "second", "plugin"]
    for _ in "a run", "another, in which no plugin's hook is doubled":
        async with Client(parent) as client:
            for tool, labels in (
                ("echo", outer),
                ("child_echo", [*outer, "child", "child's plugin"]),
            ):
                seen.clear()
                await client.call_tool(tool, {"text": "hi"})
                assert seen == labels + [f"/{label}" for label in reversed(labels)]


async def test_every_kind_of_invocation_passes_through():
    seen, server = [], shop()

    class Methods(Plugin):
        def on_init(self, ctx):
            ctx.add_method("shop.count", lambda: 3)

    @server.middleware
    async def record(ctx, call_next):
        seen.append((ctx.method, ctx.name, ctx.arguments, ctx.principal.id))
        return await call_next()

    server.use(Methods())
    async with Client(server, principal=Principal("ada")) as client:
        await client.call_tool("echo", {"text": "a"})
        await client.read_resource("shop://b")
        await client.get_prompt("say", {"text": "c"})
        await client.complete("say", "text", "d")
        await client.request("shop.count")
    assert seen == [
        ("tools/call", "echo", {"text": "a"}, "ada"),
        ("resources/read", "item", {"text": "b"}, "ada"),
        ("prompts/get", "say", {"text": "c"}, "ada"),
        ("completion/complete", "say", {"typed": "d"}, "ada"),
        ("shop.count", "shop.count", {}, "ada"),
    ]


@pytest.mark.parametrize("tool", ["echo", "blocking", "child_echo"])
async def test_changing_arguments_and_results(tool):
    server = shop()
    server.mount(shop("child"), "child")

    @server.middleware
    async def shout(ctx, call_next):
        ctx.arguments["text"] = ctx.arguments["text"].upper()
        return await call_next() + "!"

    async with Client(server) as client:
        assert (await client.call_tool(tool, {"text": "hi"})).text == "HI!"


async def test_each_hook_sees_the_state_of_its_own_server():
    def lifespan(server):
        yield server.name

    seen, parent, child = [], shop(lifespan=lifespan), shop("child", lifespan=lifespan)

    @parent.middleware
    @child.middleware
    async def record(ctx, call_next):
        seen.append(ctx.state)
        return await call_next()

    parent.mount(child, "child")
    async with Client(parent) as client:
        await client.call_tool("child_echo", {"text": "hi"})
    assert seen == ["shop", "child"]


async def test_refusing():
    inner, server = [], shop()

    @server.middleware
    async def refuse(ctx, call_next):
        errors = {
            "soft": ToolError("Closed."),
            "hard": RPCError(4001, "No."),
            "bug": KeyError("hunter2"),
        }
        raise errors[ctx.arguments["text"]]

    server.middleware(recorder("inner", inner))
    async with Client(server) as client:
        soft, bug = [
            await client.call_tool("echo", {"text": text}) for text in ("soft", "bug")
        ]
        assert (soft.is_error, soft.text) == (True, "Closed.")
        assert bug.is_error and "incident" in bug.text and "hunter2" not in bug.text
        with pytest.raises(RPCError) as caught:
            await client.call_tool("echo", {"text": "hard"})
        assert (caught.value.code, caught.value.message) == (4001, "No.")
        with pytest.raises(RPCError, match="Closed"):
            await client.read_resource("shop://soft")
    assert inner == []


async def test_seeing_errors_before_they_are_masked():
    server = shop()

    @server.middleware
    async def recover(ctx, call_next):
        try:
            return await call_next()
        except Exception as error:
            return repr(error)

    async with Client(server, answers=[True]) as client:
        assert (
            await client.call_tool("fail", {"deliberately": False})
        ).text == "KeyError('hunter2')"
        assert (
            await client.call_tool("fail", {"deliberately": True})
        ).text == "ToolError('Out of stock.')"
        # Neither a question nor a time-out is an `Exception`.
        assert (await client.call_tool("confirm")).text == "confirmed"
        assert "timed out" in (await client.call_tool("hang")).text


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
async def test_a_hook_runs_once_a_round_and_may_ask_too(revision):
    seen, server = [], shop()
    server.middleware(recorder("outer", seen))

    @server.middleware
    async def approve(ctx, call_next):
        await ctx.elicit(f"Run {ctx.name}?")
        return await call_next()

    async with Client(server, revision=revision, answers=[True, True, False]) as client:
        assert (await client.call_tool("confirm")).text == "confirmed"
        assert seen == ["outer", "/outer"] * 3
        assert (
            await client.call_tool("echo", {"text": "hi"})
        ).text == "The user declined."


async def test_what_is_refused_earlier_does_not_reach_it():
    seen, server = [], shop(limits=Limits(calls_per_minute=1))
    server.middleware(recorder("hook", seen))
    async with Client(server, principal=Principal("ada")) as client:
        with pytest.raises(RPCError, match="scopes"):
            await client.call_tool("purge")
        assert (await client.call_tool("echo")).is_error
        with pytest.raises(RPCError, match="a minute"):
            await client.call_tool("echo", {"text": "hi"})
    assert seen == []


async def test_scopes_survive_mounting():
    parent = Server("parent")
    parent.mount(shop(), "shop")
    async with Client(parent, principal=Principal("ada")) as client:
        names = [tool.name for tool in await client.list_tools()]
        assert "shop_echo" in names and "shop_purge" not in names
        with pytest.raises(RPCError, match="scopes"):
            await client.call_tool("shop_purge")


def test_a_plain_function_is_turned_down():
    with pytest.raises(DefinitionError, match="async def hook"):
        shop().middleware(lambda ctx, call_next: call_next())
