"""Whatever runs a user's function passes the same scopes, limits and middleware."""

import asyncio
import logging

import anyio
import pytest

from arbormcp import Context, Declined, Limits, Plugin, RPCError, Server, ToolError
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio


class Lists(Plugin):
    def on_init(self, ctx):
        ctx.add_list("colours", ["red"])


async def test_lists_get_passes_middleware():
    server, refusing = Server("s"), True
    server.use(Lists())

    @server.middleware
    async def guard(ctx, call_next):
        if refusing:
            raise ToolError("Closed.")
        return (await call_next()).replace("red", "blue")

    async with Client(server) as client:
        with pytest.raises(RPCError, match="Closed"):
            await client.request("lists.get", {"id": "colours"})
        refusing = False
        assert (await client.request("lists.get", {"id": "colours"}))["items"] == [
            "blue"
        ]


async def test_lists_get_counts_toward_the_rate_limit():
    server = Server("s", limits=Limits(calls_per_minute=2))
    server.use(Lists())
    async with Client(server) as client:
        for _ in range(2):
            await client.request("lists.get", {"id": "colours"})
        with pytest.raises(RPCError, match="2 calls a minute"):
            await client.request("lists.get", {"id": "colours"})


@pytest.mark.parametrize("name", ["mistyped", "unencodable", "huge", "spoiled"])
async def test_middleware_sees_the_failure_that_the_client_will(name, caplog):
    server, seen = Server("s", limits=Limits(max_result_bytes=1_000)), []

    @server.middleware
    async def transaction(ctx, call_next):
        try:
            value = await call_next()
        except ToolError as error:
            seen.append(str(error))
            raise
        seen.append("commit")
        return value

    @server.middleware
    async def spoil(ctx, call_next):
        value = await call_next()
        if ctx.name == "spoiled":
            value.append("many")
        return value

    @server.tool
    async def mistyped() -> int:
        return "many"

    @server.tool
    async def spoiled() -> list[int]:
        return [1]

    server.tool(lambda: object(), name="unencodable")
    server.tool(lambda: "x" * 2_000, name="huge")
    with caplog.at_level(logging.WARNING):
        async with Client(server) as client:
            result = await client.call_tool(name)
    assert result.is_error
    [failure] = seen
    assert result.text.startswith(failure)
    assert name == "huge" or f"{name} gave an invalid result" in caplog.text


async def test_an_invalid_result_is_logged_without_middleware(caplog):
    server = Server("s")

    @server.resource("a://b")
    def odd():
        return object()

    with caplog.at_level(logging.WARNING):
        async with Client(server) as client:
            with pytest.raises(RPCError):
                await client.read_resource("a://b")
    assert "odd gave an invalid result" in caplog.text


async def test_middleware_gets_an_iterator_unread():
    server = Server("s")

    @server.middleware
    async def shout(ctx, call_next):
        return [word.upper() for word in await call_next()]

    @server.prompt(complete={"word": lambda typed: iter(["ab", "ac"])})
    def spell(word: str) -> str:
        return word

    params = {
        "ref": {"type": "ref/prompt", "name": "spell"},
        "argument": {"name": "word", "value": "a"},
    }
    async with Client(server) as client:
        result = await client.request("completion/complete", params)
    assert result["completion"]["values"] == ["AB", "AC"]


async def test_hooks_of_one_server_share_a_context_with_its_handler():
    server, contexts = Server("s"), []

    async def note(ctx, call_next):
        contexts.append(ctx)
        return await call_next()

    server.middleware(note)
    server.middleware(note)

    @server.tool
    async def handler(ctx: Context) -> None:
        contexts.append(ctx)

    async with Client(server) as client:
        await client.call_tool("handler")
    assert (len(contexts), len(set(contexts))) == (3, 1)


MISTAKES = {
    "tested": lambda ctx: bool(ctx.elicit("Delete everything?", bool)),
    "compared": lambda ctx: ctx.elicit("Delete everything?", str) != "no",
    "printed": lambda ctx: f"{ctx.elicit('Delete everything?', str)}" != "no",
    "in place": lambda ctx: bool(ctx.in_place(lambda ctx: ctx.elicit("Delete?", bool))),
    "sample": lambda ctx: bool(ctx.sample("Is it spam?")),
    "roots": lambda ctx: bool(ctx.list_roots()),
    "dropped": lambda ctx: ctx.elicit("Delete everything?") or True,
    "dropped link": lambda ctx: ctx.elicit_url("Agree", "https://a.example") or True,
}


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("kind", ["async", "plain", "inline", "middleware"])
async def test_a_question_that_is_not_awaited_never_passes_for_a_yes(mistake, kind):
    server, deleted = Server("s", threads=0 if kind == "inline" else 2), []

    def plain(ctx: Context) -> None:
        if MISTAKES[mistake](ctx):
            deleted.append(True)

    async def waiting(ctx: Context, call_next=None) -> None:
        plain(ctx)

    if kind == "middleware":
        server.middleware(waiting)
        server.tool(lambda: None, name="delete")
    else:
        server.tool(waiting if kind == "async" else plain, name="delete")
    refusal = {"tested": False, "compared": "no"}.get(mistake, Declined())
    async with Client(server, answers=[refusal]) as client:
        assert (await client.call_tool("delete")).is_error
    assert not deleted


async def test_a_form_that_is_never_awaited_fails_its_call():
    server = Server("s")

    @server.tool
    async def careless(ctx: Context) -> None:
        ctx.elicit("Why?", str)

    async with Client(server, answers=[], raise_errors=True) as client:
        with pytest.raises(Exception, match="did not await a question"):
            await client.call_tool("careless")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_questions_can_still_be_gathered():
    server, runs = Server("s"), []

    @server.tool
    async def names(ctx: Context) -> list[str]:
        runs.append(True)
        return await asyncio.gather(ctx.elicit("First?", str), ctx.elicit("Last?", str))

    async with Client(server, answers=["Ada", "Byron"]) as client:
        assert (await client.call_tool("names")).structured_content == ["Ada", "Byron"]
    assert len(runs) == 2


async def test_log_messages_are_limited_and_the_client_is_told_so():
    server = Server("s")

    @server.tool
    async def chatter(ctx: Context) -> None:
        for number in range(5_000):
            await ctx.error(number)
        await anyio.sleep(0.05)
        await ctx.error("last")

    async with Client(server) as client:
        await client.call_tool("chatter")
        messages = [message.data for message in client.logs]
    assert messages[:1_000] == list(range(1_000))
    assert len(messages) < 5_000
    assert sum("dropped" in str(message) for message in messages) == 1
    assert messages[-1] == "last"


async def test_a_suggestion_is_found_among_thousands_of_tools():
    server = Server("s")
    for name in [*(f"tool_{n}" for n in range(2_000)), "delete_invoice"]:
        server.tool(lambda: None, name=name)
    async with Client(server) as client:
        for slip in ("xelete_invoice", "delete_invoic", "DELETE-invoice"):
            with pytest.raises(RPCError, match="Did you mean 'delete_invoice'"):
                await client.call_tool(slip)
