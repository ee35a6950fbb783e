"""arbormcp's own features, used from a ported server."""

import sys

import anyio
import httpx
import pytest

import arbormcp
from arbormcp import HTTPConfig, Limits, Remote
from arbormcp.auth import Login
from arbormcp.compat import FastMCP, MCPServer
from arbormcp.testing import Client
from tests.compat.guarded import AdminsOnly, Middleware, fastmcp, names

pytestmark = pytest.mark.anyio

UPSTREAM = """
import arbormcp
server = arbormcp.Server("upstream")
server.tool(lambda: "from afar", name="far")
server.tool(lambda: "secret", name="other")
server.run()
"""


async def test_middleware_visibility_and_native_tools():
    server, seen = MCPServer("mixed", threads=2), []

    @server.middleware
    async def note(ctx, call_next):
        seen.append(ctx.name)
        return await call_next()

    @server.tool(visible=lambda ctx: False)
    async def hidden():
        pass

    @arbormcp.tool
    async def native() -> int:
        return 1

    server.add(native)
    server.add_tool(lambda: "ported", name="ported")
    async with Client(server) as client:
        assert sorted(await names(client)) == ["native", "ported"]
        assert (await client.call_tool("ported")).text == "ported"
    assert seen == ["ported"]


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
@pytest.mark.parametrize("is_one_class", [False, True])
async def test_a_guard_inside_middleware_that_asks_sees_a_repeat(
    revision, is_one_class
):
    banned = []

    class Asking(Middleware):
        async def on_message(self, context, call_next):
            if context.method == "tools/call":
                await context.fastmcp_context.elicit("Go on?", None)
            return await call_next(context)

    class Guard(Asking if is_one_class else Middleware):
        async def on_call_tool(self, context, call_next):
            if banned:
                raise arbormcp.ToolError("Banned.")
            return await call_next(context)

    @arbormcp.tool(once=True)
    async def work() -> str:
        return "secret"

    server = FastMCP("t", middleware=[Guard()] if is_one_class else [Asking(), Guard()])
    server.add(work)
    async with Client(server, revision=revision, answers=[True]) as client:
        assert (await client.call_tool("work")).text == "secret"
        banned.append(True)
        assert (await client.call_tool("work")).text == "Banned."
        banned.clear()
        assert "did not run again" in (await client.call_tool("work")).text


async def test_apps_and_skills(tmp_path):
    (tmp_path / "refunds").mkdir()
    skill = "---\nname: refunds\ndescription: How to refund.\n---\nAsk first."
    (tmp_path / "refunds/SKILL.md").write_text(skill)
    server = fastmcp(middleware=[AdminsOnly()])
    server.skills(tmp_path)
    page = server.app("ui://shop/chart.html", "<!doctype html><p>Chart")
    server.tool(lambda: "drawn", name="chart", app=page)
    async with Client(server) as client:
        *_, chart = await client.list_tools()
        assert chart.meta["ui"] == {"resourceUri": page}
        [html] = await client.read_resource(page)
        assert "Chart" in html.text
        assert html.mime_type == "text/html;profile=mcp-app"
        [text] = await client.read_resource("skill://refunds/SKILL.md")
        assert text.text == skill


async def test_tool_search_goes_through_ported_middleware():
    server = fastmcp(tool_search=True, middleware=[Hiding()])
    async with Client(server) as client:
        assert "read" not in await names(client)
        found = await client.call_tool("search_tools", {"query": "read wipe"})
        assert "read" in found.text and "wipe" not in found.text
        call = {"name": "read", "arguments": {"path": "a"}}
        assert (await client.call_tool("call_tool", call)).text == "read a"
        refused = await client.call_tool("call_tool", {"name": "wipe"})
        assert refused.is_error and "wiped" not in refused.text


class Hiding(AdminsOnly):
    async def on_call_tool(self, context, call_next):
        tool = await context.fastmcp_context.fastmcp.get_tool(context.message.name)
        if "admin" in tool.tags:
            raise arbormcp.ToolError("Admins only.")
        return await call_next(context)


async def test_ported_middleware_guards_a_native_tool_by_its_tags():
    server, native = fastmcp(middleware=[Hiding()]), arbormcp.Server("native")
    native.tool(lambda: "dropped", name="drop", tags=["admin"])
    server.mount(native, "db")
    async with Client(server) as client:
        assert (await client.call_tool("db_drop")).text == "Admins only."


async def test_dependencies_budgets_and_selection(monkeypatch):
    def area():
        return "eu"

    monkeypatch.setenv("MCP_TOOLS", "-tag:admin")
    server = fastmcp()

    @server.tool(max_tokens=200)
    def lines(where: str = arbormcp.Depends(area)) -> str:
        return f"{where}\n" * 5000

    async with Client(server, overrides={area: lambda: "us"}) as client:
        assert await names(client) == ["read", "lines"]
        result = await client.call_tool("lines")
        assert result.text.startswith("us\nus\n") and len(result.text) < 1000


async def test_a_confirmation_comes_first():
    server, done = MCPServer("careful"), []
    server.add_tool(lambda: done.append(1), name="wipe", confirm=True)
    async with Client(server) as client:
        assert (await client.call_tool("wipe")).is_error
    assert not done


async def test_a_tools_time_out_replaces_the_servers():
    server = FastMCP("slow", dialect="fastmcp 4", limits=Limits(call_timeout=0.01))

    @server.tool(timeout=60)
    async def slow() -> str:
        await anyio.sleep(0.1)
        return "done"

    async with Client(server) as client:
        assert (await client.call_tool("slow")).text == "done"


async def test_a_service_class():
    @arbormcp.service(name="shop", version="1.2")
    class Shop:
        @arbormcp.tool
        def stock(self) -> int:
            return 3

    server = MCPServer.from_class(Shop)
    assert (server.version, server.title) == ("1.2", None)
    async with Client(server) as client:
        assert (await client.call_tool("stock")).text == "3"


async def test_a_remote_is_mounted():
    server = fastmcp(middleware=[Hiding()])
    remote = Remote([sys.executable, "-c", UPSTREAM])
    server.mount(remote, namespace="up", include=["far"])
    async with Client(server) as client:
        assert await names(client) == ["read", "up_far"]
        assert (await client.call_tool("up_far")).text == "from afar"


async def test_routes_and_login():
    server = MCPServer("web", state_key="a-key-for-the-tests-of-32-letters")
    server.route("/open", public=True)(lambda: "open")
    server.route("/closed")(lambda: "closed")
    base = "http://127.0.0.1"
    login = Login("github", "id", "dummy", resource=f"{base}/mcp", allow=list)
    app = server.streamable_http_app(http=HTTPConfig(auth=login))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=base)
    async with app.lifespan(app), client:
        assert (await client.get("/open")).json() == "open"
        assert (await client.get("/closed")).status_code == 401
        refused = await client.post("/mcp", json={})
        assert "resource_metadata" in refused.headers["www-authenticate"]
        issuer = await client.get("/.well-known/oauth-authorization-server")
        assert issuer.json()["token_endpoint"].startswith(base)
