"""What holds for local tools holds for remote ones."""

import json

import pytest
from msgspec.structs import replace

from arbormcp import (
    Client,
    DefinitionError,
    Limits,
    RPCError,
    Server,
    StartupError,
    ToolError,
    testing,
)
from arbormcp.auth import Principal
from arbormcp.content import Text
from tests.gateway.rig import (
    each_pairing,
    gateway_of,
    listing,
    raw,
    said,
    scripted,
    tool_names,
)
from tests.support import call

pytestmark = pytest.mark.anyio


async def test_scopes_guard_everything_of_a_mount(modern):
    server = Server("gateway")
    server.mount(modern, "up", scopes=["up"])
    async with (
        testing.Client(server, principal=Principal("ann", ["up"])) as ann,
        testing.Client(server, principal=Principal("bob")) as bob,
    ):
        assert (await ann.call_tool("up_echo", {"text": "hi"})).text == "hi"
        assert await bob.list_tools() == await bob.list_prompts() == []
        for method, *arguments in [
            (bob.call_tool, "up_echo"),
            (bob.get_prompt, "up_greet"),
            (bob.read_resource, "note://a"),
            (bob.read_resource, "unlisted://a"),
        ]:
            with pytest.raises(RPCError, match="needs the scopes: up"):
                await method(*arguments)
        with pytest.raises(RPCError, match="Unknown prompt"):
            await bob.complete("up_greet", "name")


async def test_what_is_not_selected_cannot_be_called(modern, monkeypatch):
    monkeypatch.setenv("MCP_TOOLS", "-up_wait")
    server = Server("gateway")
    server.mount(modern, "up", include=["E*", " w* ", "pid"], exclude="work")
    async with Client(server) as client:
        assert await tool_names(client) == ["up_echo", "up_pid"]
        for name in "up_work", "up_wait", "up_fail", "echo":
            with pytest.raises(RPCError, match="Unknown tool"):
                await client.call_tool(name)
    monkeypatch.setenv("MCP_READ_ONLY", "true")
    async with Client(server) as client:
        assert await tool_names(client) == ["up_echo"]


async def test_a_declined_call_never_reaches_the_server(monkeypatch):
    monkeypatch.setenv("MCP_CONFIRM", "destructive")
    async with Client(gateway_of(scripted()), answers=[False, True]) as client:
        assert (await client.call_tool("up_die")).text == "The user declined."
        assert (await said(client, "up_calls"))["calls"] == []


async def test_budgets_and_limits_hold(modern):
    server = gateway_of(modern, max_tokens=50, limits=Limits(calls_per_minute=1))
    async with Client(server) as client:
        result = await client.call_tool("up_numbers", {"count": 1000})
        assert 0 < len(result.structured_content) < 100
        assert "Cut to fit" in result.text
        with pytest.raises(RPCError, match="1 calls a minute"):
            await client.call_tool("up_pid")


async def test_middleware_changes_arguments_and_results(modern, revision):
    inner, server = gateway_of(modern), Server("outer")
    server.mount(inner, "in")

    @inner.middleware
    async def guard(ctx, call_next):
        if ctx.name == "in_up_pid" or ctx.uri == "unlisted://a":
            raise ToolError("Not here.")
        if ctx.name != "in_up_echo":
            return await call_next()
        ctx.arguments["text"] += "!"
        result = await call_next()
        return replace(result, content=[*result.content, Text("seen")])

    async with Client(server, revision=revision) as client:
        assert (await client.call_tool("in_up_pid")).text == "Not here."
        assert (await client.call_tool("in_up_echo", {"text": "a"})).text == "a!\nseen"
        assert (await client.call_tool("in_up_media")).meta["example.com/cost"] == 3
        assert (await client.read_resource("note://a"))[0].text == "about a"
        with pytest.raises(RPCError, match="Not here"):
            await client.read_resource("unlisted://a")


async def test_the_server_reads_what_middleware_saw_of_a_repeated_key():
    request = json.dumps(call("up_repeat", {"a": "seen"}))
    request = request.replace('{"a":', '{"a": "hidden", "a":')
    async with gateway_of(scripted()).running() as server:
        reply = await server.handle(request.encode())
        assert b"seen" in reply and b"hidden" not in reply


async def test_a_clash_is_won_by_the_local_one_and_then_the_first_mount():
    def resources(text):
        return {
            "resources/list": {
                "resources": [{"name": "r", "uri": uri} for uri in ("a://1", "b://1")]
            },
            "resources/read": {"contents": [{"uri": "a://1", "text": text}]},
        }

    server = Server("gateway")
    server.tool(name="die")(lambda: "local")
    server.resource("b://{id}", name="b")(lambda id: "local")
    slow = {**resources("first"), **listing("calls", "die", "z"), "delay": 0.2}
    server.mount(scripted(slow, required=True))
    server.mount(
        scripted({**resources("second"), **listing("a", "calls")}, required=True)
    )
    async with Client(server) as client:
        assert await tool_names(client) == ["die", "calls", "z", "a"]
        assert (await client.call_tool("die")).text == "local"
        assert (await client.read_resource("a://1"))[0].text == "first"
        assert (await client.read_resource("b://1"))[0].text == "local"


async def test_a_removed_tool_stays_removed(modern):
    server = gateway_of(modern)
    async with Client(server) as client:
        server.remove_tool("up_pid")
        await client.call_tool("up_add_tool", {"name": "added_here"})
        try:
            while "up_added_here" not in await tool_names(client):
                await client.call_tool("up_wait", {"label": "", "seconds": 0.02})
        finally:
            await client.call_tool("up_remove_tool", {"name": "added_here"})
        assert "up_pid" not in await tool_names(client)


async def test_a_remote_runs_in_one_server_at_a_time():
    child, one, other = gateway_of(scripted()), Server("one"), Server("other")
    one.mount(child)
    other.mount(child)
    async with one.running():
        with pytest.raises(StartupError, match="running in another server"):
            async with other.running():
                pass
        assert "result" in await raw(one, call("up_calls"))


@pytest.mark.parametrize(
    ("child", "options", "words"),
    [
        ("http://127.0.0.1/mcp", {}, "or a Remote for a URL"),
        (scripted(), {"namespace": "a b"}, "letters, digits"),
        (scripted(), {"include": [1]}, "include= takes"),
        (scripted(), {"scopes": ['a"b']}, "printable ASCII"),
        (Server("child"), {"contract": "a.json"}, "goes with a Remote"),
    ],
    ids=["url", "namespace", "include", "scopes", "server"],
)
def test_a_wrong_mount_is_refused(child, options, words):
    with pytest.raises(DefinitionError, match=words):
        Server("gateway").mount(child, **options)


@each_pairing
async def test_tool_search_finds_and_runs_a_remote_tool(remote, revision):
    server = gateway_of(remote, tool_search=True)
    answers = ["Ann", "hello", ["file:///work"]]
    async with Client(server, revision=revision, answers=answers) as client:
        assert "up_echo" not in await tool_names(client)
        found = await said(client, "search_tools", {"query": "repeat words"})
        assert found["tools"][0]["name"] == "up_echo"
        result = await client.call_tool("call_tool", {"name": "up_interview"})
        assert result.text == "Ann hello file:///work"
