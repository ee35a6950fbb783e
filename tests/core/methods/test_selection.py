"""Tags, `MCP_TOOLS`, `MCP_READ_ONLY`, `visible=` and middleware around listings."""

import sys
from typing import Literal

import anyio
import msgspec
import pytest

from arbormcp import (
    CallNext,
    Context,
    DefinitionError,
    Plugin,
    RPCError,
    Server,
    StartupError,
    ToolAnnotations,
    ToolError,
    tool,
)
from arbormcp.auth import Principal
from arbormcp.client import Remote
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio

READ_ONLY = ToolAnnotations.READ_ONLY
ADA, BOB = Principal("ada"), Principal("bob")


class Billing:
    @tool(tags=["billing", "Admin"])
    def refund(self) -> None: ...


class Audit(Plugin):
    def on_init(self, ctx):
        ctx.tool(lambda: None, name="read_log", tags="admin", annotations=READ_ONLY)


def shop():
    """A tool from each source."""
    server, child = Server("shop"), Server("stock")
    server.tool(lambda: None, name="read_order", tags=["orders"], annotations=READ_ONLY)
    server.tool(lambda: None, name="drop_order", tags=["orders"])
    server.add(Billing)
    server.use(Audit())
    child.tool(lambda: None, name="count", annotations=READ_ONLY)
    server.mount(child, "stock")
    return server


ALL = {"read_order", "drop_order", "refund", "read_log", "stock_count"}


@pytest.fixture
def server():
    """Not yet started, unlike that of this folder."""
    return Server("desk")


async def names(client):
    return {one.name for one in await client.list_tools()}


async def refusal(awaitable):
    with pytest.raises(RPCError) as caught:
        await awaitable
    return caught.value


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("refund", {"refund"}),
        ("read_*,stock_*", {"read_order", "read_log", "stock_count"}),
        ("tag:admin", {"refund", "read_log"}),
        ("-tag:admin", ALL - {"refund", "read_log"}),
        ("-drop_*,tag:orders", {"read_order"}),
        ("tag:orders,-drop_*", {"read_order"}),
        ("tag:*,-re[fa]*", {"drop_order"}),
        (" , ", ALL),
    ],
    ids=range(8),
)
async def test_mcp_tools(monkeypatch, setting, expected):
    monkeypatch.setenv("MCP_TOOLS", setting)
    async with Client(shop()) as client:
        assert await names(client) == expected
        for name in expected:
            assert not (await client.call_tool(name)).is_error
        for name in ALL - expected:
            assert "Unknown tool" in (await refusal(client.call_tool(name))).message


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    "setting",
    [
        " TAG: Orders , - Drop_Order ,\r\n",
        "tag : orders\r\n-drop_order\r\n",
        '"tag:orders,-drop_order"',
        "\ufefftag:orders,\xa0\u2013drop_order",
        "tag:orders,!drop_order",
        '["tag:orders", "-drop_order"]',
    ],
    ids=range(6),
)
async def test_mcp_tools_as_people_type_it(monkeypatch, setting):
    monkeypatch.setenv("MCP_TOOLS", setting)
    async with Client(shop()) as client:
        assert await names(client) == {"read_order"}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("refnd", "matches no tool. Did you mean 'refund'?"),
        ("refund,-drop_ordr", "Did you mean '-drop_order'?"),
        ("-tag:biling", "matches no tag. Did you mean '-tag:billing'?"),
        ("orders", "Did you mean 'tag:orders'?"),
        ("-ADMIN", "Did you mean '-tag:admin'?"),
        ("count", "Did you mean 'stock_count'?"),
        ("read_order refund", "Separate patterns with commas."),
        ("refund;read_log", "Separate patterns with commas."),
        ("zzz*", "Among the tools are: drop_order, read_log"),
        ("-", "matches no tool"),
    ],
)
async def test_a_pattern_that_matches_nothing_stops_the_start(
    monkeypatch, setting, advice
):
    monkeypatch.setenv("MCP_TOOLS", setting)
    with pytest.raises(StartupError) as caught:
        async with Client(shop()):
            pass
    assert advice in str(caught.value)


async def test_read_only(monkeypatch):
    monkeypatch.setenv("MCP_READ_ONLY", " True ")
    monkeypatch.setenv("MCP_TOOLS", "tag:*")
    server = shop()
    async with Client(server) as client:
        server.tool(lambda: None, name="late_write", tags="new")
        server.tool(lambda: None, name="late_read", tags="new", annotations=READ_ONLY)
        assert await names(client) == {"read_order", "read_log", "late_read"}
        await refusal(client.call_tool("late_write"))


def only_ada(ctx):
    return ctx.principal == ADA


@pytest.fixture(params=["visible", "tag"])
def secretive(request, monkeypatch):
    """A server with one of each kind that Bob must not learn of, mounted."""
    hidden = {"visible": only_ada}
    if request.param == "tag":
        hidden = {"tags": ["hr"]}
        monkeypatch.setenv("MCP_TOOLS", "-tag:hr")
    child = Server("hr")

    @child.tool(**hidden)
    def salaries() -> str: ...

    @child.prompt(**hidden)
    def dismissal(tone: Literal["kind", "firm"]) -> str: ...

    @child.resource("docs://hr/pay", **hidden)
    def pay() -> str: ...

    @child.resource("staff://{id}", list=lambda: ["staff://1"], **hidden)
    def staff(id: Literal["1"]) -> str: ...

    @child.resource("docs://{+path}")
    def docs(path: str) -> str:
        return path

    server = Server("desk")
    server.mount(child)
    return server


async def test_what_is_hidden_does_not_exist(secretive, connect, revision):
    async with connect(secretive, principal=BOB) as client:
        assert not await client.list_tools()
        assert not await client.list_prompts()
        assert not await client.list_resources()
        [template] = await client.list_resource_templates()
        assert template.name == "docs"

        for name in ["salaries", "salarie"]:
            error = await refusal(client.call_tool(name))
            assert error.message == f"Unknown tool {name!r}."
        for name in ["dismissal", "dismisal"]:
            error = await refusal(client.get_prompt(name, {"tone": "kind"}))
            assert error.message == f"Unknown prompt {name!r}."
        await refusal(client.complete("dismissal", "tone"))
        await refusal(client.complete("staff://{id}", "id"))
        await refusal(client.complete("staff://1", "id"))

        assert await client.read_resource("docs://menu")
        for uri in ["staff://1", "docs://hr/pay", "docs://HR%2Fpay", "docs://hr//pay/"]:
            assert "not found" in (await refusal(client.read_resource(uri))).message
            if revision != "2026-07-28":
                assert await client.request("resources/subscribe", {"uri": uri}) == {}


async def test_what_is_hidden_tells_of_no_change(secretive):
    uris = ["staff://1", "docs://hr/pay", "docs://HR/pay", "docs://menu"]
    async with (
        Client(secretive, principal=BOB) as client,
        client.listen(uris) as changes,
    ):
        for uri in uris:
            await secretive.notify_resource_updated(uri)
        with anyio.fail_after(30):
            assert (await anext(aiter(changes))).uri == "docs://menu"


async def test_tool_search_neither_finds_nor_calls_what_is_hidden(monkeypatch):
    monkeypatch.setenv("MCP_READ_ONLY", "true")
    server = Server("desk", tool_search=True)
    server.tool(lambda: "ran", name="pay_read", annotations=READ_ONLY)
    server.tool(lambda: "ran", name="pay_write")
    server.tool(lambda: "ran", name="pay_own", annotations=READ_ONLY, visible=only_ada)
    async with Client(server, principal=BOB) as client:
        [search] = [name for name in await names(client) if "search" in name]
        found = (await client.call_tool(search, {"query": "pay"})).text
    assert "pay_read" in found
    assert "pay_write" not in found and "pay_own" not in found


async def test_what_depends_on_the_caller_is_never_cached_as_public():
    server = Server("desk", cache_ttl=60, cache_scope="public")
    server.prompt(lambda: "", name="open")
    server.tool(lambda: "", name="own", visible=only_ada)
    options = {"cache_ttl": 60, "cache_scope": "public", "visible": only_ada}
    server.resource("plan://all", name="plan", **options)(lambda: "")

    async def scope(client, method, **params):
        return (await client.request(method, params))["cacheScope"]

    async with Client(server, principal=ADA) as ada, Client(server) as nobody:
        assert await names(ada) == {"own"}
        assert await scope(ada, "resources/read", uri="plan://all") == "private"
        for client in [ada, nobody]:
            assert await scope(client, "prompts/list") == "public"
            assert await scope(client, "tools/list") == "private"
            assert await scope(client, "resources/list") == "private"


async def test_visible_may_decide_for_each_uri(server, connect):
    def own(ctx):
        return ctx.uri is None or ctx.uri.startswith(f"note://{ctx.principal.id}/")

    uris = ["note://bob/1", "note://ada/1"]

    @server.resource("note://{owner}/{id}", visible=own, list=lambda: uris)
    def note(owner: str, id: int) -> str:
        return owner

    async with connect(server, principal=ADA) as client:
        assert await client.list_resource_templates()
        assert [one.uri for one in await client.list_resources()] == ["note://ada/1"]
        assert (await client.read_resource("NOTE://%61da/1"))[0].text == "ada"
        await refusal(client.read_resource("note://bob/1"))
    async with Client(server, principal=ADA) as client, client.listen(uris) as changes:
        for uri in uris:
            await server.notify_resource_updated(uri)
        with anyio.fail_after(30):
            assert (await anext(aiter(changes))).uri == "note://ada/1"


async def test_visible_knows_its_definition_and_fails_closed(connect):
    def lifespan():
        yield {"beta"}

    server = Server("desk", lifespan=lifespan)

    def enabled(ctx):
        return ctx.tags <= ctx.state and ctx.name != "off" and ctx.uri is None

    for name, tag in [("on", "beta"), ("off", "beta"), ("early", "alpha")]:
        server.tool(lambda: None, name=name, tags=tag, visible=enabled)
    server.tool(lambda: None, name="broken", visible=lambda ctx: 1 / 0)
    server.tool(lambda: None, name="awaited", visible=lambda ctx: anyio.sleep(0))
    async with connect(server) as client:
        assert await names(client) == {"on"}
        await refusal(client.call_tool("broken"))


async def asks_later(ctx): ...


@pytest.mark.parametrize(
    "options",
    [
        {"visible": False},
        {"visible": asks_later},
        {"visible": lambda: True},
        {"visible": lambda self, ctx: True},
        {"tags": ["a,b"]},
        {"tags": [1]},
    ],
    ids=range(6),
)
def test_a_wrong_option_is_refused(server, options):
    with pytest.raises(DefinitionError, match=f"{next(iter(options))}= takes"):
        server.tool(lambda: None, name="act", **options)


async def test_middleware_guards_by_tag_whatever_the_method(server):
    @server.middleware
    async def guard(ctx: Context, call_next: CallNext):
        if "hr" in ctx.tags:
            raise ToolError("Not for you.")
        return await call_next()

    options = {"complete": {"id": lambda typed: ["1"]}, "list": lambda: ["staff://1"]}

    @server.resource("staff://{id}", tags=["hr"], **options)
    def staff(id: str) -> str: ...

    async with Client(server) as client:
        for attempt in [
            client.read_resource("staff://1"),
            client.complete("staff://{id}", "id"),
            client.list_resources(),
        ]:
            assert (await refusal(attempt)).message == "Not for you."


async def test_middleware_filters_listings_only_if_it_asks_to(connect):
    server, child = Server("desk", cache_scope="public"), Server("child")
    seen = []
    for owner, name in [(server, "a"), (server, "secret"), (child, "b")]:
        owner.tool(lambda: "ran", name=name)
        owner.prompt(lambda: "", name=name)
        owner.resource(f"fixed://{name}", name=name)(lambda: "")
    server.resource("row://{id}", name="row", list=lambda: ["row://1", "row://secret"])(
        lambda id: ""
    )
    server.mount(child)

    @server.middleware
    async def released(ctx, call_next):
        seen.append(ctx.method)
        return await call_next()

    @server.middleware(listings=True)
    async def hide(ctx, call_next):
        result = await call_next()
        if ctx.method.endswith("/list") and ctx.uri is None:
            return [entry for entry in result if "secret" not in entry.name]
        return result

    @child.middleware(listings=True)
    async def retitle(ctx, call_next):
        entries = await call_next()
        return [msgspec.structs.replace(one, title="Child's") for one in entries]

    async with connect(server, raise_errors=True) as client:
        tools = await client.list_tools()
        assert [(one.name, one.title) for one in tools] == [
            ("a", None),
            ("b", "Child's"),
        ]
        assert [one.name for one in await client.list_prompts()] == ["a", "b"]
        assert [one.name for one in await client.list_resource_templates()] == ["row"]
        assert not seen
        resources = await client.list_resources()
        assert [one.name for one in resources] == ["a", "b", "row://1"]
        page = await client.request("tools/list")
        assert page.get("cacheScope", "private") == "private"
        assert "secret" not in (await refusal(client.call_tool("secre"))).message


@pytest.mark.parametrize(
    ("outcome", "message"),
    [(lambda: None, "must return a list"), (lambda: 1 / 0, "incident")],
    ids=["forgets to return", "crashes"],
)
async def test_a_plugins_failing_hook_shows_no_listing(server, outcome, message):
    async def hook(ctx, call_next):
        return outcome()

    class Broken(Plugin):
        def on_init(self, ctx):
            ctx.add_middleware(hook, listings=True)

    server.use(Broken())
    async with Client(server) as client:
        assert message in (await refusal(client.list_tools())).message


@pytest.mark.parametrize(
    ("setting", "served"), [("-db_wipe", ["db_read"]), ("-db_wipee", [])]
)
async def test_an_exclusion_holds_for_a_server_that_lists_late(
    monkeypatch, tmp_path, caplog, setting, served
):
    (tmp_path / "db.py").write_text(
        "from arbormcp import Server\n"
        "server = Server('db')\n"
        "server.tool(lambda: 'read', name='read')\n"
        "server.tool(lambda: 'wiped', name='wipe')\n"
        "server.run()\n"
    )
    monkeypatch.setenv("MCP_TOOLS", setting)
    server = Server("gateway")
    server.mount(Remote([sys.executable, str(tmp_path / "db.py")]), "db")
    async with Client(server) as client:
        await refusal(client.call_tool("db_wipe"))  # This waits for the server.
        assert [tool.name for tool in await client.list_tools()] == served
    assert ("No tool is served" in caplog.text) == (not served)
