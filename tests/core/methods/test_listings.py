"""Paging, cache hints and completion."""

import pytest

from arbormcp import Context, Limits, RPCError, Server
from arbormcp._core.methods import listings
from arbormcp.auth import Principal
from arbormcp.testing import Client
from tests.core.methods.server import Tone, build
from tests.core.methods.wire import code_of, send, speak
from tests.support import request

pytestmark = pytest.mark.anyio

LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}


async def page(server, cursor=None):
    result = (await send(server, request("tools/list", {"cursor": cursor})))["result"]
    return [tool["name"] for tool in result["tools"]], result.get("nextCursor")


@pytest.mark.parametrize(("method", "member"), LISTS.items())
async def test_pages_add_up_to_the_list(server, revision, monkeypatch, method, member):
    server.resource("text://other", name="other")(lambda: "")
    whole = (await speak(server, revision, method))["result"]
    assert "nextCursor" not in whole and len(whole[member]) > 1
    monkeypatch.setattr(listings, "PAGE_ENTRIES", 1)
    params = {}
    for entry in whole[member]:
        result = (await speak(server, revision, method, params))["result"]
        assert result[member] == [entry]
        params = {"cursor": result.get("nextCursor")}
    assert "nextCursor" not in result


@pytest.mark.parametrize("removed", [0, 2])
async def test_a_cursor_survives_a_removal(server, monkeypatch, removed):
    names, _ = await page(server)
    monkeypatch.setattr(listings, "PAGE_ENTRIES", 2)
    _, cursor = await page(server)
    server.remove_tool(names[removed])
    assert (await page(server, cursor))[0] == [
        name for name in names[2:] if name != names[removed]
    ][:2]


@pytest.mark.parametrize("with_hook", [False, True])
async def test_no_tool_is_skipped_when_several_change(monkeypatch, with_hook):
    monkeypatch.setattr(listings, "PAGE_BYTES", 4_900)  # Four of these tools.
    server = Server("s")
    for number in range(12):
        server.tool(lambda: None, name=f"t{number}", description="a" * 1_000)
    if with_hook:

        @server.middleware(listings=True)
        async def passes(ctx, call_next):
            return await call_next()

    async with server.running():
        _, cursor = await page(server)
        server.remove_tool("t0")
        server.remove_tool("t4")
        server.tool(lambda: None, name="t4")
        assert (await page(server, cursor))[0] == ["t5", "t6", "t7", "t8"]


async def test_a_long_listing_asks_of_each_tool_about_once():
    server, asked = Server("s"), []
    for number in range(3_500):
        server.tool(
            lambda: None, name=f"t{number}", visible=lambda ctx: not asked.append(1)
        )
    async with Client(server) as client:
        assert len(await client.list_tools()) == 3_500
    assert len(asked) < 3_600


async def test_a_long_listing_goes_through_middleware_once():
    server, listed = Server("s"), []
    for number in range(3_500):
        server.tool(lambda: None, name=f"t{number}")

    @server.middleware(listings=True)
    async def counts(ctx, call_next):
        listed.append(ctx.method)
        return await call_next()

    async with Client(server) as client:
        assert len(await client.list_tools()) == 3_500
    assert listed == ["tools/list"]


async def test_pages_shrink_to_fit_the_result_limit(server):
    async with (
        Client(build(limits=Limits(max_result_bytes=1500))) as small,
        Client(server) as usual,
    ):
        assert "nextCursor" in await small.request("tools/list")
        assert await small.list_tools() == await usual.list_tools()


async def test_a_bad_cursor_is_refused_and_an_empty_one_starts_over(server):
    for cursor in "nonsense", "é", "e30=", 5:
        assert (
            code_of(await send(server, request("tools/list", {"cursor": cursor})))
            == -32602
        )
    assert await page(server, "") == await page(server)


async def hints(server, method, params=None, version="2026-07-28"):
    result = (await speak(server, version, method, params))["result"]
    return result.get("ttlMs"), result.get("cacheScope")


async def test_cache_hints(server):
    async with build(cache_ttl=30, cache_scope="public").running() as cached:
        for method in "server/discover", *LISTS:
            assert await hints(server, method) == (0, "private")
            assert await hints(cached, method) == (30_000, "public")
        assert await hints(cached, "resources/read", {"uri": "text://motd"}) == (
            1500,
            "public",
        )
        assert await hints(cached, "resources/read", {"uri": "note://1"}) == (
            0,
            "private",
        )
        assert await hints(
            cached, "resources/read", {"uri": "text://motd"}, "2025-11-25"
        ) == (None, None)
        assert await hints(cached, "tools/list", None, "2025-11-25") == (None, None)
        cached.tool("secret", scopes=["admin"])(lambda: None)
        assert await hints(cached, "tools/list") == (30_000, "private")


async def test_choices_complete_by_themselves(server, revision):
    async with Client(server, revision=revision) as client:
        assert await client.complete("letter", "tone") == ["formal", "friendly"]
        assert await client.complete("letter", "tone", " FR") == ["friendly"]
        assert await client.complete("letter", "length", "l") == ["long"]
        assert await client.complete("diary://{day}", "day", "mon") == []
        with pytest.raises(RPCError, match="Unknown prompt"):
            await client.complete("missing", "tone")


async def test_a_completer_sees_what_is_typed_and_chosen(server, revision):
    async def cities(typed: str, chosen: dict[str, str], ctx: Context):
        return [f"{ctx.name} {chosen['country']} {typed}", Tone.FORMAL]

    server.prompt("trip", complete={"city": cities})(lambda country, city: "")
    async with Client(server, revision=revision) as client:
        assert await client.complete("trip", "city", "Ly", {"country": "FR"}) == [
            "trip FR Ly",
            "formal",
        ]


async def test_at_most_a_hundred_suggestions(server):
    params = {
        "ref": {"type": "ref/resource", "uri": "note://{id}"},
        "argument": {"name": "id", "value": ""},
    }
    completion = (await send(server, request("completion/complete", params)))["result"][
        "completion"
    ]
    assert completion == {
        "values": [str(id) for id in range(100)],
        "total": 150,
        "hasMore": True,
    }


async def test_completion_reveals_nothing_hidden_or_broken(server):
    server.prompt("payroll", scopes=["admin"], complete={"who": lambda typed: ["ada"]})(
        lambda who: ""
    )
    server.prompt("broken", complete={"who": lambda typed: {}["hunter2"]})(
        lambda who: ""
    )
    async with Client(server, principal=Principal("eve")) as client:
        with pytest.raises(RPCError, match="Unknown prompt"):
            await client.complete("payroll", "who")
        with pytest.raises(RPCError, match="incident") as failure:
            await client.complete("broken", "who")
    assert "hunter2" not in str(failure.value)
