"""`confirm=` and `MCP_CONFIRM`: when the user is asked, and what a no does."""

import json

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
from tests.support import call

pytestmark = pytest.mark.anyio

ASKABLE = {"elicitation": {}}


@pytest.fixture
def server():
    """Not yet started, unlike that of this folder."""
    return Server("desk")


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
