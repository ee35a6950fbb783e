"""Whatever guarded a tool either still does, or stops the start."""

import asyncio
from types import SimpleNamespace

import anyio
import httpx
import pytest

import arbormcp
from arbormcp import DefinitionError, RPCError, StartupError, compat
from arbormcp.auth import Principal
from arbormcp.compat import Context, FastMCP, MCPServer, Middleware, ToolError
from arbormcp.testing import Client
from tests.compat.guarded import AdminsOnly, fastmcp, names

pytestmark = pytest.mark.anyio


def wipe():
    pass


async def test_middleware_guards_a_mounted_server():
    parent, child = FastMCP("parent", dialect="fastmcp 4.2"), fastmcp()
    child.resource("file://{name}", name="file")(lambda name: name)
    parent.add_middleware(AdminsOnly())
    parent.mount(child, namespace="kid")
    async with Client(parent) as client:
        [tool] = await client.list_tools()
        assert (tool.name, tool.description) == ("kid_read", "Checked.")
        assert (await client.call_tool("kid_read", {"path": "/"})).text == "read safe!"
        refused = await client.call_tool("kid_wipe")
        assert (refused.is_error, refused.text) == (True, "Admins only.")
        assert (await client.read_resource("file://kid/open"))[0].text == "open"
        with pytest.raises(RPCError, match="Not for you"):
            await client.read_resource("file://kid/secret")
        with pytest.raises(ToolError, match="Admins only"):
            await child.call_tool("wipe") and await parent.call_tool("kid_wipe")


async def test_state_that_was_dropped_for_room_does_not_read_as_unset(monkeypatch):
    monkeypatch.setattr("arbormcp.compat._state.MAX_VALUES", 2)
    server = FastMCP("state", dialect="fastmcp 3")

    @server.tool
    async def use(ctx: Context, put: str = "", drop: str = "", get: str = "") -> str:
        for key in put:
            await ctx.set_state(key, 1)
        await ctx.delete_state(drop)
        return str([await ctx.get_state(key) for key in get])

    async with Client(server) as client:
        assert (
            "dropped"
            in (await client.call_tool("use", {"put": "abc", "get": "a"})).text
        )
        kept = await client.call_tool("use", {"drop": "a", "get": "acd"})
        assert kept.text == "[None, 1, None]"


async def test_middleware_hands_state_to_the_tool():
    class Tenant(Middleware):
        async def on_request(self, context, call_next):
            await context.fastmcp_context.set_state("tenant", "a", serializable=False)
            return await call_next(context)

    server = FastMCP("state", dialect="fastmcp 3", middleware=[Tenant()])

    @server.tool
    async def count(ctx: Context) -> str:
        await ctx.set_state("calls", (await ctx.get_state("calls") or 0) + 1)
        return f"{await ctx.get_state('tenant')} {await ctx.get_state('calls')}"

    async with Client(server) as client:
        assert [(await client.call_tool("count")).text for _ in "12"] == ["a 1", "a 2"]


@pytest.mark.parametrize(
    "hide",
    [
        lambda server: server.disable(tags={"admin"}),
        lambda server: server.disable(keys={"tool:wipe@"}),
        lambda server: server.disable(keys={server.add_tool(wipe).key}),
        lambda server: server.enable(names={"read"}, only=True),
        lambda server: server.remove_tool("wipe"),
    ],
)
async def test_a_disabled_tool_is_neither_listed_nor_called(hide):
    server = fastmcp()
    hide(server)
    async with Client(server) as client:
        assert await names(client) == ["read"]
        with pytest.raises(RPCError, match="Unknown tool"):
            await client.call_tool("wipe")


async def test_a_parents_rules_reach_what_is_mounted_later():
    parent = FastMCP("parent", dialect="fastmcp 2", exclude_tags={"admin"})
    parent.mount(fastmcp(), prefix="kid")
    async with Client(parent) as client:
        assert await names(client) == ["kid_read"]


@pytest.mark.parametrize("dialect", ["mcp 1", "mcp 2", "fastmcp 4"])
async def test_overridden_public_methods_are_called(dialect):
    class ReadOnly(FastMCP):
        async def list_tools(self):
            return [tool for tool in await super().list_tools() if tool.name != "wipe"]

        async def call_tool(self, name, arguments, *rest):
            if name == "wipe":
                raise ToolError("Read-only.")
            return await super().call_tool(name, arguments, *rest)

    async with Client(fastmcp(ReadOnly, dialect)) as client:
        assert await names(client) == ["read"]
        assert (await client.call_tool("wipe")).text == "Read-only."
        result = await client.call_tool("read", {"path": "a"})
        assert (result.text, result.structured_content) == (
            "read a",
            {"result": "read a"},
        )


async def test_masking_and_time_outs_hold():
    server = FastMCP("masked", dialect="fastmcp 4", mask_error_details=True)

    @server.tool(timeout=0.01)
    async def slow():
        await anyio.sleep_forever()

    async with Client(server) as client:
        assert (await client.call_tool("slow")).text == "Error calling tool 'slow'"


class PrivateHook(FastMCP):
    async def _list_tools_mcp(self):
        return []


class OwnReader(FastMCP):
    async def read_resource(self, uri):
        return []


class AtHandshake(Middleware):
    async def on_initialize(self, context, call_next):
        raise ToolError


async def per_session(ctx: Context):
    await ctx.disable_components(tags={"admin"})


def reaches_inside():
    server = fastmcp()

    @server.tool
    def forget():
        server._resource_manager._resources.clear()


async def reaches_inside_through_a_helper():
    server = fastmcp()

    @server.tool
    def forget():
        return [unregister(name) for name in "ab"]

    def unregister(name):
        server._resource_manager._resources.pop(name)

    await server.run_stdio_async()


async def hides_through_a_helper():
    server = fastmcp()
    server.tool(lambda: per_session(compat.get_context()), name="hide")
    await server.run_stdio_async()


async def hides_above_a_native_server():
    server = fastmcp()
    server.mount(arbormcp.Server("native"))
    server.disable(tags={"admin"})
    await server.run_stdio_async()


def foreign_context():
    from mcp.server.mcpserver import Context

    def tool(ctx: Context):
        pass

    return tool


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: PrivateHook("x"), "_list_tools_mcp.*@mcp.middleware"),
        (lambda: OwnReader("x"), r"read_resource\(\)"),
        (lambda: fastmcp(auth=compat.StaticTokenVerifier(tokens={})), "auth=.*MCP_API"),
        (lambda: MCPServer("x", token_verifier=object()), "token_verifier="),
        (lambda: MCPServer("x", middleware=[lambda *_: None]), "SDK's middleware"),
        (lambda: fastmcp(unheard_of=1), "unheard_of="),
        (lambda: setattr(fastmcp(), "auth", object()), "auth provider"),
        (lambda: getattr(fastmcp(), "_tool_manager", None), "_tool_manager"),
        (reaches_inside, "forget: the private _resource_manager"),
        (lambda: anyio.run(reaches_inside_through_a_helper), "unregister: the private"),
        (lambda: anyio.run(hides_through_a_helper), "per_session: ctx.disable_comp"),
        (lambda: anyio.run(hides_above_a_native_server), "disable.*MCP_TOOLS"),
        (lambda: fastmcp().run("sse"), "SSE.*streamable-http"),
        (lambda: fastmcp().sse_app(), "SSE"),
        (lambda: fastmcp().tool(per_session), "disable_components.*visible="),
        (lambda: fastmcp().tool(lambda: 1, name="a", auth=bool), "auth=.*scopes="),
        (lambda: fastmcp().tool(lambda: 1, name="read", version=2), "versions"),
        (lambda: fastmcp().tool(foreign_context()), "from arbormcp.compat"),
        (lambda: fastmcp().add_middleware(AtHandshake()), "on_initialize"),
        (lambda: fastmcp(middleware=[compat.RateLimitingMiddleware()]), "PER_MINUTE"),
        (lambda: fastmcp().add_transform(compat.VersionFilter()), "VersionFilter"),
        (lambda: compat.create_sse_app(), "streamable-http"),
        (lambda: FastMCP("x", dialect="flask 3"), '"mcp 1"'),
    ],
)
def test_refusals_give_the_arbormcp_way(declare, message):
    with pytest.raises(DefinitionError, match=message):
        declare()


def test_a_programs_own_private_names_pass():
    own = SimpleNamespace(_resource_manager="mine")
    assert fastmcp().tool(lambda: own._resource_manager, name="own")() == "mine"


def test_an_unset_auth_passes():
    assert fastmcp(auth=None).auth is None


@pytest.mark.parametrize("spoil", ["caught", "patched", "listed"])
async def test_a_refusal_cannot_be_slipped_past(spoil):
    server = fastmcp()
    if spoil == "caught":
        with pytest.raises(DefinitionError):
            server.auth = object()
    elif spoil == "patched":
        server._call_tool_mcp = None
    else:
        server.middleware.append(AtHandshake())
    with pytest.raises(StartupError, match="not supported"):
        async with server.running():
            pass


@pytest.mark.parametrize(
    "ask",
    [
        lambda ctx: ctx.elicit("Sure?", bool),
        lambda ctx: ctx.elicit("Sure?", bool) != "decline",
        lambda ctx: ctx.elicit_url("Pay", "https://shop.example"),
        lambda ctx: ctx.sample("Is it safe?"),
        lambda ctx: ctx.list_roots(),
        lambda ctx: ctx.session.elicit("Sure?", {"type": "object"}),
        lambda ctx: ctx.session.elicit_url("Pay", "https://shop.example"),
    ],
)
async def test_a_question_that_is_not_awaited_is_no_yes(ask):
    server = fastmcp()

    @server.tool
    async def careless(ctx: Context) -> str:
        return "wiped" if ask(ctx) else "kept"

    async with Client(server) as client:
        result = await client.call_tool("careless")
    assert result.is_error and "Await it" in result.text


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_question_can_be_given_to_asyncio(anyio_backend):
    server = fastmcp()

    @server.tool
    async def patient(ctx: Context) -> str:
        answer = await asyncio.create_task(ctx.elicit("Name?", str))
        return answer.data

    answers = [{"value": "Ada"}]
    async with Client(server, revision="2025-11-25", answers=answers) as client:
        assert (await client.call_tool("patient")).text == "Ada"


@arbormcp.tool(tags=["admin"])
def drop() -> str:
    return "dropped"


@pytest.mark.parametrize(
    "hide",
    [
        lambda server: server.disable(tags={"admin"}),
        lambda server: server.disable(names={"drop"}),
        lambda server: server.disable(names={"wipe", "drop"}),
        lambda server: server.enable(names={"read"}, only=True),
    ],
)
async def test_a_rule_that_cannot_reach_a_native_tool_stops_the_start(hide):
    server = fastmcp()
    server.add(drop)
    hide(server)
    with pytest.raises(StartupError, match="MCP_TOOLS"):
        async with server.running():
            pass


@pytest.mark.parametrize("kind", ["app", "skills"])
async def test_a_rule_that_cannot_reach_a_page_or_skill_stops_the_start(kind, tmp_path):
    server = fastmcp()
    if kind == "app":
        server.app("ui://chart", "<p>Chart</p>")
    else:
        (tmp_path / "pay").mkdir()
        (tmp_path / "pay/SKILL.md").write_text("---\nname: pay\ndescription: Pay.\n---")
        server.skills(tmp_path)
    server.enable(names={"read"}, only=True)
    with pytest.raises(StartupError, match=kind):
        async with server.running():
            pass


async def test_a_rule_that_names_ported_tools_holds_beside_native_ones():
    server = fastmcp()
    server.add(drop)
    server.disable(names={"wipe"})
    async with Client(server) as client:
        assert sorted(await names(client)) == ["drop", "read"]
        with pytest.raises(DefinitionError, match="MCP_TOOLS"):
            server.disable(tags={"admin"})


async def test_a_native_tool_cannot_join_a_running_server_past_its_rules():
    server = fastmcp(exclude_tags={"admin"})
    async with Client(server) as client:
        with pytest.raises(DefinitionError, match="MCP_TOOLS"):
            server.add(drop)
        assert await names(client) == ["read"]


async def test_run_in_a_running_loop_points_to_serve():
    class Overriding(FastMCP):
        async def run_async(self, *arguments, **options):
            pytest.fail("It has started.")

    for server in FastMCP("plain"), Overriding("own"):
        with pytest.raises(StartupError, match=r"await server\.serve"):
            server.run()


async def test_a_native_tool_cannot_pass_an_overridden_call_tool():
    class Closed(FastMCP):
        async def call_tool(self, *args):
            raise ToolError("Closed.")

    server = fastmcp(Closed)
    server.add(drop)
    with pytest.raises(StartupError, match="call_tool"):
        async with server.running():
            pass


@pytest.mark.parametrize("criteria", [{"keys": {"wipe"}}, {"components": {"tools"}}])
def test_a_rule_that_nothing_could_meet_is_refused(criteria):
    with pytest.raises(DefinitionError, match="tool:wipe@"):
        fastmcp().disable(**criteria)


async def test_the_servers_own_requests_reach_only_what_their_caller_may():
    server = fastmcp()
    server.resource("pay://{who}", name="pay", scopes=["hr"])(lambda who: "a lot")
    server.tool(lambda: "fired", name="fire", scopes=["hr"])

    @server.tool
    async def fetch(ctx: Context) -> str:
        return (await ctx.read_resource("pay://ada")).contents[0].content

    @server.tool
    async def dispatch(name: str) -> str:
        return (await server.call_tool(name)).content[0].text

    for scopes in (["hr"], []):
        async with Client(server, principal=Principal("bob", scopes=scopes)) as client:
            read = await client.call_tool("fetch")
            called = await client.call_tool("dispatch", {"name": "fire"})
        assert (read.text == "a lot", called.text == "fired") == (bool(scopes),) * 2
        assert read.is_error == called.is_error == (not scopes)


async def test_an_own_call_does_not_skip_a_confirmation():
    server, done = fastmcp(), []
    server.tool(lambda: done.append(1), name="purge", confirm=True)

    @server.tool
    async def dispatch() -> None:
        await server.call_tool("purge")

    async with Client(server) as client:
        assert (await client.call_tool("dispatch")).is_error
    assert not done


async def test_an_own_request_has_the_session_state_of_its_caller():
    server = fastmcp()

    @server.resource("cart://mine")
    async def cart(ctx: Context) -> str:
        before = await ctx.get_state("owner")
        await ctx.set_state("owner", "someone")
        return str(before)

    @server.tool
    async def peek(ctx: Context) -> str:
        return (await ctx.read_resource("cart://mine")).contents[0].content

    assert await peek_twice_over_http(server) == ["None", "None"]


async def peek_twice_over_http(server):
    app = server.http_app(arbormcp.HTTPConfig(auth=lambda headers: Principal("ada")))
    transport = httpx.ASGITransport(app)
    web = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
    headers = {"accept": "application/json", "mcp-protocol-version": "2025-06-18"}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
    message["params"] = {"name": "peek"}
    async with app.lifespan(app), web:
        replies = [await web.post("/mcp", json=message, headers=headers) for _ in "ab"]
    return [reply.json()["result"]["content"][0]["text"] for reply in replies]


async def test_state_lasts_for_a_request_that_has_no_session():
    class Tenant(Middleware):
        async def on_call_tool(self, context, call_next):
            before = await context.fastmcp_context.get_state("tenant")
            await context.fastmcp_context.set_state("tenant", [before, "a"])
            return await call_next(context)

    server = fastmcp(middleware=[Tenant()])

    @server.tool
    async def peek(ctx: Context) -> str:
        return str(await ctx.get_state("tenant"))

    assert await peek_twice_over_http(server) == ["[None, 'a']"] * 2
