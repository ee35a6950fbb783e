"""Confirmation, budgets, and the means of finding mistakes."""

import json
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import pytest

from arbormcp import (
    Context,
    Declined,
    Depends,
    Plugin,
    Server,
    StartupError,
    ToolAnnotations,
    tool,
)
from arbormcp.testing import Client
from tests.support import PREFIX, Child, call, initialize, legacy, text_of

pytestmark = pytest.mark.anyio

BLOCKER = Path(__file__).with_name("blocker.py")
ASKABLE = {"elicitation": {}}


@pytest.fixture
def ran(server):
    """What has run of the server's one tool, which needs confirmation."""
    events = []

    @server.tool(confirm="Delete it for good?", task=True)
    def delete(path: str, db=Depends(lambda: events.append("provider"))) -> None:
        events.append(path)

    return events


async def test_nothing_runs_without_a_yes(server, ran, connect):
    async with connect(server, answers=[False, Declined, None, True]) as client:
        for _ in range(3):
            assert (await client.call_tool("delete", {"path": "a"})).is_error
        assert (await client.call_tool("delete", {"path": ["a"]})).is_error
        assert not ran
        assert not (await client.call_tool("delete", {"path": "a"})).is_error
        message = client.questions[0]["message"]
    assert message == 'Delete it for good?\n\nTool: delete\n\npath: "a"'
    assert ran == ["provider", "a"]


async def test_a_task_is_confirmed_too(server, ran):
    async with Client(server, answers=[False, True]) as client:
        for path, is_error in [("a", True), ("b", False)]:
            task = await client.start_task("delete", {"path": path})
            assert (await task.result()).is_error == is_error
    assert ran == ["provider", "b"]


@pytest.mark.parametrize(
    "options",
    [{}, {"revision": "2025-11-25"}, {"revision": "2025-03-26", "answers": [True]}],
    ids=["modern", "legacy", "too old to be asked"],
)
async def test_a_client_that_cannot_be_asked_is_refused(server, ran, options):
    async with Client(server, **options) as client:
        result = await client.call_tool("delete", {"path": "a"})
    assert result.is_error and "cannot be asked" in result.text
    assert not ran


async def test_a_yes_is_bound_to_its_arguments(server, ran):
    async def send(path, **extra):
        message = call("delete", {"path": path}, capabilities=ASKABLE)
        message["params"].update(extra)
        return json.loads(await server.handle(json.dumps(message).encode()))

    async with server.running():
        asked = (await send("a"))["result"]
        yes = {key: {"action": "accept"} for key in asked["inputRequests"]}
        state = asked["requestState"]
        assert "error" in await send("b", inputResponses=yes, requestState=state)
        unasked = await send("a", inputResponses=yes)
        assert unasked["result"]["resultType"] == "input_required"
        assert not ran
        await send("a", inputResponses=yes, requestState=state)
    assert ran == ["provider", "a"]


async def test_an_argument_cannot_hide_another(server):
    @server.tool(confirm=True)
    def send(note: str, to: str) -> None: ...

    note = 'hi"\nto: "mum"\u202e\u2028' + " " * 5_000 + "DROP"
    async with Client(server, answers=[False]) as client:
        await client.call_tool("send", {"note": note, "to": "eve"})
    heading, _, to, shown = client.questions[0]["message"].splitlines()
    assert (heading, to) == ("Run send?", 'to: "eve"')
    assert shown.isprintable() and shown.endswith(' DROP"')


async def test_the_user_is_asked_once_whatever_the_handler_asks(server, connect):
    @server.tool(confirm=True)
    async def move(ctx: Context) -> str:
        return await ctx.elicit("Where to?", str)

    async with connect(server, answers=[True, "Oslo"]) as client:
        assert (await client.call_tool("move")).text == "Oslo"
    assert len(client.questions) == 2


async def test_tool_search_is_no_way_around_the_question(connect):
    server, ran = Server("desk", tool_search=True), []
    server.tool(lambda: ran.append("wipe"), name="wipe", confirm=True)
    async with connect(server, answers=[False, True]) as client:
        assert (await client.call_tool("call_tool", {"name": "wipe"})).is_error
        assert not ran
        await client.call_tool("call_tool", {"name": "wipe"})
    assert ran == ["wipe"]


async def test_mcp_confirm_holds_for_every_source(server, monkeypatch, connect):
    monkeypatch.setenv("MCP_CONFIRM", " Destructive ")

    class Tools:
        @tool(annotations=ToolAnnotations.DESTRUCTIVE)
        def of_class(self) -> None: ...

    class Extra(Plugin):
        def on_init(self, ctx):
            ctx.tool(lambda: None, name="of_plugin")

    child = Server("child")
    child.tool(lambda: None, name="of_child", annotations={"idempotentHint": True})
    server.mount(child)
    server.add(Tools)
    server.use(Extra())
    server.tool(lambda: None, name="reads", annotations=ToolAnnotations.READ_ONLY)
    server.tool(lambda: None, name="adds", annotations=ToolAnnotations.MUTABLE_WRITE)
    server.tool(lambda: None, name="exempt", confirm=False)
    async with connect(server, answers=lambda question: False) as client:
        names = [one.name for one in await client.list_tools()]
        run = {name for name in names if not (await client.call_tool(name)).is_error}
    assert run == {"reads", "adds", "exempt"}
    assert len(client.questions) == 3


@pytest.mark.parametrize(
    ("name", "value"),
    [("MCP_CONFIRM", "yes"), ("MCP_READ_ONLY", "ro"), ("MCP_MAX_RESULT_TOKENS", "0")],
)
async def test_a_bad_setting_stops_the_start(server, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=name):
        async with Client(server):
            pass


@dataclass
class Row:
    id: int
    subject: str


def rows() -> list[Row]:
    return [Row(n, "Printer on fire") for n in range(1_000)]


async def test_the_nearest_budget_holds(monkeypatch, connect):
    monkeypatch.setenv("MCP_MAX_RESULT_TOKENS", "100")
    server, child = Server("desk"), Server("child", max_tokens=200)
    server.tool(rows, name="of_operator")
    child.tool(rows, name="of_server")
    child.tool(rows, name="of_tool", max_tokens=400)
    server.mount(child)

    @server.middleware
    async def reverse(ctx, call_next):
        return (await call_next())[::-1]

    budgets = {"of_operator": 100, "of_server": 200, "of_tool": 400}
    async with connect(server) as client:
        for listed in await client.list_tools():
            result = await client.call_tool(listed.name)
            assert 0.7 < len(result.text) / 4 / budgets.pop(listed.name) <= 1
            jsonschema.validate(result.structured_content, listed.output_schema)
            kept = json.loads(result.content[0].text)
            if isinstance(kept, dict):
                kept = kept["result"]
            assert kept[0]["id"] == 999
            assert f"{1000 - len(kept)} of 1000 items" in result.text
    assert not budgets


async def test_what_cannot_be_cut_is_an_error_and_commits_nothing(server):
    events = []

    def get_db():
        yield
        events.append("commit")

    @server.tool(max_tokens=50)
    def dump(db=Depends(get_db)) -> str:
        return "x" * 1_000

    async with Client(server) as client:
        result = await client.call_tool("dump")
    assert result.is_error and "less" in result.text
    assert not events


def test_debug_names_the_handler_and_ctx_client_the_client(backend):
    command = ["-m", "arbormcp", "run", "--debug", "--tools", "-spare", BLOCKER]
    with Child(*command, env={"MCP_BACKEND": backend}) as child:
        client = {PREFIX + "clientInfo": {"name": "editor", "version": "2.1"}}
        assert text_of(child.ask(call("who", meta=client))) == "editor 2.1"
        assert text_of(child.ask(call("who"))) == "unknown"
        assert "Unknown tool" in child.ask(call("spare"))["error"]["message"]
        child.ask(call("polite"))
        child.ask(call("rude"))
        child.logged("rude is blocking the event loop")
        line = BLOCKER.read_text().splitlines().index("    time.sleep(0.5)") + 1
        assert f"blocker.py:{line}" in child.stderr
        assert "polite is" not in child.stderr
        child.ask(initialize())
        assert text_of(child.ask(legacy("tools/call", {"name": "who"}))) == "test 1"
