"""Tool search: what is listed, what is found, and what a call through it may do."""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import anyio
import pytest

from arbormcp import Error, Remote, RPCError, Server, ToolAnnotations
from arbormcp.auth import Principal
from arbormcp.testing import Client
from tests.support import (
    PREFIX,
    call,
    request,
    serving_http,
    text_of,
    wait_until,
)

pytestmark = pytest.mark.anyio

OWN = ["search_tools", "call_read_only_tool", "call_tool"]
READ_ONLY = ToolAnnotations.READ_ONLY
GUEST = Principal("guest")


@pytest.fixture
def deleted():
    return []


@pytest.fixture
def server(deleted):
    server = Server("shop", tool_search=True)

    @server.tool(annotations=READ_ONLY)
    def get_invoice(number: int) -> dict[str, int]:
        """Get an invoice.

        Args:
            number: As printed on the receipt.
        """
        return {"number": number}

    @server.tool
    def deleteInvoice(number: int) -> str:
        deleted.append(number)
        return "Deleted."

    @server.tool(annotations=READ_ONLY, scopes=["payroll"])
    def list_salaries() -> list[int]:
        return [1]

    @server.tool(visible=lambda ctx: ctx.principal is None)
    def dump_memory() -> str:
        return "dumped"

    return server


async def found(client, query, **more):
    result = await client.call_tool("search_tools", {"query": query, **more})
    assert not result.is_error, result.text
    return [tool["name"] for tool in result.structured_content["tools"]]


def through(client, caller, name, **arguments):
    return client.call_tool(caller, {"name": name, "arguments": arguments})


async def listed(client):
    return {tool.name: tool for tool in await client.list_tools()}


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-06-18", "2024-11-05"])
async def test_a_tool_is_found_and_called_and_never_listed(server, revision):
    async with Client(server, revision=revision) as client:
        result = await client.call_tool("search_tools", {"query": "view invoices"})
        assert result.text.index("get_invoice") < result.text.index("deleteInvoice")
        for caller in OWN[1:]:
            result = await through(client, caller, "get_invoice", number=7)
            assert result.text == '{"number":7}'
        assert (await client.call_tool("get_invoice", {"number": 7})) == result
        assert list(await listed(client)) == OWN


async def test_a_search_gives_whole_definitions(server):
    @server.tool(pinned=True, title="Tax", annotations=READ_ONLY)
    def tax(amount: float) -> dict[str, float]:
        """Work out the tax.

        Args:
            amount: In euros.
        """

    async with Client(server) as client:
        definitions = (await client.request("tools/list"))["tools"]
        result = await client.call_tool("search_tools", {"query": "euro"})
    assert result.structured_content["tools"] == definitions[:1]


async def test_a_mounted_server_keeps_its_own_tools_behind_search(server):
    outer = Server("outer")
    outer.tool(lambda: 1, name="status")
    outer.mount(server, "shop")
    async with Client(outer) as client:
        assert list(await listed(client)) == ["status", *OWN]
        assert await found(client, "receipt") == ["shop_get_invoice"]
        result = await through(client, "call_tool", "shop_get_invoice", number=1)
        assert result.text == '{"number":1}'


async def test_what_middleware_keeps_from_a_listing_is_not_found(server):
    @server.middleware(listings=True)
    async def hide(ctx, call_next):
        value = await call_next()
        if ctx.method == "tools/list":
            return [entry for entry in value if entry.name != "get_invoice"]
        return value

    async with Client(server) as client:
        assert await found(client, "invoice") == ["deleteInvoice"]


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("remove an invoice", ["deleteInvoice", "get_invoice"]),
        ("  DELETEINVOICE ", ["deleteInvoice"]),
        ("SALARY", ["list_salaries"]),
        ('"salaries* NOT (words: NEAR', ["list_salaries"]),
        ("zebra", []),
        ("*\0'\";--", []),
        ("", []),
    ],
)
async def test_a_query_is_only_ever_words(server, query, names):
    async with Client(server) as client:
        assert await found(client, query) == names


async def test_other_languages_are_searched(server):
    server.tool(lambda: 1, name="a", description="查询天气预报")
    server.tool(lambda: 1, name="b", description="Réserver un hôtel")
    server.tool(lambda: 1, name="c", description="Прогноз погоды")
    async with Client(server) as client:
        for query, name in {"天气": "a", "hotel": "b", "ПРОГНОЗ": "c"}.items():
            assert await found(client, query) == [name]


async def test_a_search_has_limits(server):
    for number in range(30):
        server.tool(lambda: 1, name=f"report_{number}")
    async with Client(server) as client:
        assert len(await found(client, "report")) == 5
        assert len(await found(client, "report", limit=20)) == 20
        assert (await found(client, "report_17"))[0] == "report_17"
        for more in ({"limit": 0}, {"limit": 51}, {"query": "a" * 2001}):
            result = await client.call_tool("search_tools", {"query": "a", **more})
            assert result.is_error


async def test_the_search_follows_changes(server):
    async with Client(server) as client:
        assert await found(client, "refund") == []
        server.tool(lambda: 1, name="refund", description="Pay back.")
        assert await found(client, "pay") == ["refund"]
        server.remove_tool("refund")
        server.tool(lambda: 1, name="refund", description="Return money.")
        assert await found(client, "pay") == []
        assert await found(client, "money") == ["refund"]


async def test_the_reading_tool_makes_no_write(server, deleted):
    async with Client(server) as client:
        result = await through(client, "call_read_only_tool", "deleteInvoice", number=1)
        assert result.is_error and "call_tool" in result.text
        inner = {"name": "deleteInvoice", "arguments": {"number": 1}}
        for own in OWN[1:]:
            nested = {"name": own, "arguments": inner}
            assert (await client.call_tool("call_read_only_tool", nested)).is_error
        assert deleted == []
        await client.call_tool("call_tool", inner)
        assert deleted == [1]


async def test_the_callers_say_what_lies_behind_them(server):
    async with Client(server) as client:
        tools = await listed(client)
        assert tools["search_tools"].annotations.read_only_hint
        assert tools["call_read_only_tool"].annotations.read_only_hint
        assert not tools["call_tool"].annotations.read_only_hint
        assert tools["call_tool"].annotations.destructive_hint
    server.remove_tool("deleteInvoice")
    async with Client(server, principal=GUEST) as client:
        tools = await listed(client)
        assert tools["call_tool"].annotations.destructive_hint is False


async def test_a_caller_finds_and_calls_only_what_is_theirs(server):
    async with Client(server) as trusted, Client(server, principal=GUEST) as guest:
        query = "salaries memory"
        assert sorted(await found(trusted, query)) == ["dump_memory", "list_salaries"]
        assert await found(guest, query) == []
        with pytest.raises(RPCError, match="needs the scopes: payroll"):
            await through(guest, "call_read_only_tool", "list_salaries")
        for name in ("dump_memory", "dump_memori", "list_salarie"):
            result = await through(guest, "call_tool", name)
            assert result.is_error and "Did you mean" not in result.text
        result = await through(guest, "call_tool", "get_invoic")
        assert "Did you mean 'get_invoice'?" in result.text


@pytest.mark.parametrize(
    "setting", [("MCP_TOOLS", "get_*"), ("MCP_READ_ONLY", "true")], ids=lambda s: s[0]
)
async def test_tool_selection_holds(server, deleted, monkeypatch, setting):
    monkeypatch.setenv(*setting)
    async with Client(server) as client:
        assert await found(client, "invoice") == ["get_invoice"]
        result = await through(client, "call_read_only_tool", "get_invoice", number=1)
        assert not result.is_error
        result = await through(client, "call_tool", "deleteInvoice", number=1)
        assert result.is_error and deleted == []
        can_write = "call_tool" in await listed(client)
        assert can_write == (setting[0] != "MCP_READ_ONLY")


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
async def test_confirmation_is_asked_once_about_the_real_tool(
    server, deleted, monkeypatch, revision
):
    monkeypatch.setenv("MCP_CONFIRM", "destructive")
    async with Client(server, revision=revision, answers=[False, True]) as client:
        await through(client, "call_tool", "get_invoice", number=1)
        assert (await through(client, "call_tool", "deleteInvoice", number=2)).is_error
        await through(client, "call_tool", "deleteInvoice", number=3)
    assert deleted == [3]
    assert ["deleteInvoice" in one["message"] for one in client.questions] == [True] * 2


async def test_middleware_and_rate_limit_see_one_call(server, monkeypatch):
    monkeypatch.setenv("MCP_CALLS_PER_MINUTE", "1")
    seen = []

    @server.middleware
    async def record(ctx, call_next):
        if ctx.method == "tools/call":
            seen.append((ctx.name, dict(ctx.arguments)))
        return await call_next()

    async with Client(server) as client:
        sloppy = {"name": "get_invoice", "arguments": '{"number": "7"}'}
        assert (await client.call_tool("call_tool", sloppy)).text == '{"number":7}'
    assert seen == [("get_invoice", {"number": 7})]


async def test_wrong_arguments_tell_the_model_what_to_fix(server):
    async with Client(server) as client:
        for sent, word in [
            ({}, "name"),
            ({"name": "get_invoice"}, "number"),
            ({"name": "get_invoice", "number": 1}, "arguments"),
            ({"name": "get_invoice", "arguments": [1]}, "arguments"),
        ]:
            result = await client.call_tool("call_tool", sent)
            assert result.is_error and word in result.text


async def test_pinned_tools_and_those_of_apps_stay_listed(server):
    page = server.app("ui://shop/chart.html", "<p>")
    server.tool(lambda: 1, name="status", pinned=True)
    server.tool(lambda: 1, name="chart", app=page)
    server.tool(lambda: 1, name="chart_page", visibility=["app"])
    async with Client(server) as client:
        assert set(await listed(client)) == {*OWN, "status", "chart", "chart_page"}
        assert await found(client, "chart") == ["chart"]
        # The host keeps this one from the model, and cannot see through call_tool.
        assert (await through(client, "call_tool", "chart_page")).is_error
        assert not (await client.call_tool("chart_page")).is_error


async def test_a_tool_may_not_take_one_of_the_three_names(server):
    with pytest.raises(Error, match="call_tool"):
        server.tool(lambda: 1, name="call_tool")
        async with server.running():
            pass


async def test_searches_at_once_get_their_own_results(server):
    async def search(query, name):
        assert await found(client, query) == [name]

    async with Client(server) as client, anyio.create_task_group() as group:
        for _ in range(20):
            group.start_soon(search, "salary", "list_salaries")
            group.start_soon(search, "memory", "dump_memory")


SERVER = """
from arbormcp import Server

server = Server("jobs", tool_search=True)
region = {"type": "string", "x-mcp-header": "Region"}

@server.tool(input_schema={"type": "object", "properties": {"region": region}})
def locate(region: str) -> str:
    return region

@server.tool(task="required")
async def build(target: str) -> str:
    return f"Built {target}."

server.run()
"""


def test_tasks_and_header_arguments_pass_through_over_http(backend):
    tasks = {"extensions": {PREFIX + "tasks": {}}}
    with serving_http("-c", SERVER, env={"MCP_BACKEND": backend}) as web:
        sent = {"name": "locate", "arguments": {"region": "eu"}}
        assert text_of(web.ask(call("call_tool", sent)).json()) == "eu"

        sent = {"name": "build", "arguments": {"target": "docs"}}
        task = web.ask(call("call_tool", sent, capabilities=tasks)).json()["result"]
        poll = request("tasks/get", {"taskId": task["taskId"]}, capabilities=tasks)
        done = wait_until(lambda: web.ask(poll).json()["result"].get("result"))
        assert done["content"][0]["text"] == "Built docs."


@pytest.fixture
def pets():
    asked = []

    class Pets(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.command)
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b'["Rex"]')

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Pets) as api:
        Thread(target=api.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{api.server_port}", asked
        api.shutdown()


async def test_an_openapi_document_is_searched(pets):
    operations = {
        "get": {"operationId": "listPets", "summary": "List pets", "responses": {}},
        "post": {"operationId": "addPet", "summary": "Add a pet", "responses": {}},
    }
    document = {
        "openapi": "3.1.0",
        "info": {"title": "Pets", "version": "1"},
        "paths": {"/pets": operations},
    }
    url, asked = pets
    server = Server.from_openapi(document, base_url=url, tool_search=True)
    async with Client(server) as client:
        assert await found(client, "create a pet") == ["addPet", "listPets"]
        assert "Rex" in (await through(client, "call_read_only_tool", "listPets")).text
        assert (await through(client, "call_read_only_tool", "addPet")).is_error
        assert not (await through(client, "call_tool", "addPet")).is_error
    assert asked == ["GET", "POST"]


UPSTREAM = """
from arbormcp import Context, Server, ToolAnnotations

server = Server("library")
books = ["Emma", "Ulysses"]

@server.tool(annotations=ToolAnnotations.READ_ONLY)
def list_books() -> list[str]:
    return books

@server.tool
def delete_book(title: str) -> None:
    books.remove(title)

@server.tool(annotations=ToolAnnotations.READ_ONLY)
async def greet(ctx: Context) -> str:
    return "Hello, " + await ctx.elicit("Your name?", str)

server.tool(lambda: 1, name="switched_off_book")
server.tool(lambda: 1, name="book_page", visibility=["app"])
server.tool(lambda: 1, name="call_tool")
server.run()
"""


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
async def test_a_remote_server_is_searched_under_the_same_rules(monkeypatch, revision):
    monkeypatch.setenv("MCP_CONFIRM", "destructive")
    monkeypatch.setenv("MCP_TOOLS", "-switched_off_*")
    server = Server("gateway", tool_search=True)
    library = Remote([sys.executable, "-c", UPSTREAM], required=True)
    server.mount(library, scopes=["library"])
    answers = [False, True, "Ann"]
    async with Client(server, revision=revision, answers=answers) as client:
        assert list(await listed(client)) == ["book_page", *OWN]
        assert await found(client, "remove a book") == ["delete_book", "list_books"]
        for name in ("switched_off_book", "book_page"):
            assert (await through(client, "call_tool", name)).is_error
        refused = await through(client, OWN[1], "delete_book", title="Emma")
        assert "not marked read-only" in refused.text
        for title in ("Emma", "Ulysses"):  # The user says no, and then yes.
            await through(client, "call_tool", "delete_book", title=title)
        left = await through(client, "call_read_only_tool", "list_books")
        assert "Emma" in left.text and "Ulysses" not in left.text
        assert (await through(client, OWN[1], "greet")).text == "Hello, Ann"
        async with Client(server, principal=GUEST) as guest:
            assert await found(guest, "book") == []
            with pytest.raises(RPCError, match="needs the scopes: library"):
                await through(guest, "call_tool", "list_books")
