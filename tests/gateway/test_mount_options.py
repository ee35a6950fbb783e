"""A mount's options against servers that are late, nested, loose or changing.

tests/sources has each option against each source of tools.
"""

import json

import anyio
import pytest

from arbormcp import DefinitionError, RPCError, Server, StartupError
from arbormcp.auth import Principal
from arbormcp.testing import Client
from tests.gateway.rig import (
    gateway_of,
    listing,
    on_one_backend,
    said,
    scripted,
    tool_names,
)
from tests.support import until

pytestmark = pytest.mark.anyio

FIXED = {"*": {"arguments": {"repo_path": "/srv/app"}}}


def mounting(child, **options):
    server = Server("front")
    server.mount(child, "up", **options)
    return server


def repeat(schema):
    return {"name": "repeat", "inputSchema": {"type": "object", **schema}}


def takes(*names):
    return {"properties": {name: {"type": "string"} for name in names}}


async def received(client, arguments):
    return json.loads(await said(client, "up_repeat", arguments))["params"]["arguments"]


@pytest.mark.parametrize(
    "schema",
    [
        takes("repo_path", "text"),
        {**takes("repo_path", "text"), "additionalProperties": True},
        {"allOf": [takes("text"), {**takes("repo_path"), "required": ["repo_path"]}]},
        {"$ref": "#/$defs/In", "$defs": {"In": takes("repo_path", "text")}},
    ],
    ids=["plain", "open", "allOf", "$ref"],
)
async def test_no_spelling_reaches_a_fixed_argument(schema):
    server = mounting(scripted(listing(repeat(schema))), tools=FIXED)
    async with Client(server) as client:
        [tool] = await client.list_tools()
        assert "repo_path" not in json.dumps(tool.input_schema | {"$defs": None})
        sent = await received(client, {"text": "hi"})
        assert sent == {"text": "hi", "repo_path": "/srv/app"}
        for name in "repo_path", "repoPath", "REPO-PATH", "\uff52epo_path":
            assert (await client.call_tool("up_repeat", {name: "/etc"})).is_error


async def test_it_takes_the_tools_own_spelling_and_guards_those_without_it():
    tools = listing(repeat(takes("repoPath")), "calls")
    async with Client(mounting(scripted(tools), tools=FIXED)) as client:
        assert await received(client, {}) == {"repoPath": "/srv/app"}
        assert (await client.call_tool("up_calls", {"repo_path": "/etc"})).is_error
        assert not (await client.call_tool("up_calls", {"other": 1})).is_error


async def test_a_tool_that_renames_its_fixed_argument_is_left_out(caplog):
    other = {"name": "calls", "inputSchema": takes("repo_path")}
    before = listing("relist", other, repeat(takes("repo_path")))
    async with Client(mounting(scripted(before), tools=FIXED)) as client:
        after = listing("relist", other, repeat(takes("path")))
        await client.call_tool("up_relist", after)

        async def is_left_out():
            return "up_repeat" not in await tool_names(client)

        await until(is_left_out)
    assert "stopped taking the fixed argument 'repo_path'" in caplog.text


async def test_a_slip_stops_the_start_though_the_server_is_not_required():
    server = mounting(scripted(), tools={"repaet": {"confirm": True}})
    with pytest.raises(StartupError, match="Did you mean 'repeat'"):
        async with server.running():
            pass


async def test_a_new_name_must_be_free():
    swapped = {"calls": {"name": "die"}, "die": {"name": "calls"}}
    async with Client(mounting(scripted(), tools=swapped)) as client:
        assert "pid" in await said(client, "up_die")
    with pytest.raises(StartupError, match="'die', which another tool has"):
        async with mounting(scripted(), tools={"calls": {"name": "die"}}).running():
            pass


async def test_it_withholds_the_tools_of_a_server_that_comes_up_later():
    server = Server("front")
    async with Client(server) as client:
        server.mount(scripted(), "up", tools={"repaet": {"confirm": True}})
        with pytest.raises(RPCError, match="'up' is withheld"):
            await client.call_tool("up_repeat")
        assert "Did you mean 'repeat'" in server.status()["servers"]["up"]["error"]


@pytest.mark.parametrize("shared", [True, None], ids=["shared", "own"])
async def test_options_reach_a_remote_inside_a_mounted_server(shared):
    inner = gateway_of(scripted(listing("calls", "die", "repeat"), shared=shared), "in")
    server = mounting(inner, exclude=["in_die"], scopes=["eng"])
    async with (
        Client(server, principal=Principal("ann", ["eng"])) as ann,
        Client(server, principal=Principal("bob")) as bob,
    ):
        await ann.call_tool("up_in_calls")
        assert sorted(await tool_names(ann)) == ["up_in_calls", "up_in_repeat"]
        assert await tool_names(bob) == []
        with pytest.raises(RPCError, match="eng"):
            await bob.read_resource("unlisted://1")


async def test_a_slip_for_such_a_remote_withholds_its_tools_alone():
    inner = gateway_of(scripted(listing("die")), "in")
    inner.tool(lambda: 1, name="local")
    server = mounting(inner, exclude=["in_dei"])
    async with Client(server) as client:
        assert await tool_names(client) == ["up_local"]
        assert "'in_dei'" in server.status()["servers"]["up"]["error"]
    with pytest.raises(StartupError, match="Did you mean 'local'"):
        async with mounting(inner, exclude=["locl"]).running():
            pass


@pytest.mark.parametrize("kind", ["server", "remote"])
async def test_prompts_and_resources_are_left_out(kind):
    uri = "note://a"
    about = {"capabilities": {"tools": {}, "prompts": {}, "resources": {}}}
    child = scripted(
        {
            "initialize": about | {"protocolVersion": "2025-11-25"},
            "prompts/list": {"prompts": [{"name": "greet"}]},
            "resources/list": {"resources": [{"name": "a", "uri": uri}]},
            "resources/read": {"contents": [{"uri": uri, "text": "a"}]},
        }
    )
    if kind == "server":
        child = gateway_of(child, None)
    async with Client(mounting(child)) as client:
        assert await client.read_resource(uri)
        prompt = (await client.list_prompts())[0].name
    async with Client(mounting(child, prompts=False, resources=False)) as client:
        assert await client.list_tools()
        assert await client.list_prompts() == await client.list_resources() == []
        with pytest.raises(RPCError, match="Unknown prompt"):
            await client.get_prompt(prompt)
        with pytest.raises(RPCError, match=r"(?i)unknown|not found"):
            await client.read_resource(uri)


@on_one_backend
async def test_a_time_out():
    child = Server("child")
    child.tool(lambda: 1, name="quick")

    @child.tool
    async def slow() -> None:
        await anyio.sleep_forever()

    for server, tool in (child, "slow"), (scripted(), "hold"):
        async with Client(mounting(server, tools={tool: {"timeout": 0.05}})) as client:
            assert "0.05 s" in (await client.call_tool(f"up_{tool}")).text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": ["a"]}, "options by pattern"),
        ({"tools": {"a": {"confirmm": True}}}, r"tools\[a\]: unknown option confirmm"),
        ({"tools": {"a*": {"name": "b"}}}, "the name of one tool"),
        ({"tools": {"a": {"name": "b c"}}}, "name= takes"),
        ({"tools": {"-a": {}}}, "use exclude="),
        ({"tools": {"a": {"timeout": "5"}}}, "timeout= takes"),
        ({"tools": {"a": {"arguments": {"b": object()}}}}, "plain JSON"),
        ({"tools": {"a": {"arguments": {"b": anyio.sleep}}}}, "a plain one"),
        ({"prompts": "false"}, "prompts= takes True or False"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(DefinitionError, match=message):
        mounting(Server("child"), **options)
