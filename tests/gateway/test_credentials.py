"""Each caller's own headers, key, environment and arguments."""

import json
import shlex

import pytest

from arbormcp import Client, Remote, RPCError, Server, ToolError
from arbormcp._support.caller_values import NotConnected
from arbormcp.logging import redact
from tests.gateway.rig import (
    LEGACY,
    MODERN,
    client_of,
    gateway_of,
    listing,
    pid_of,
    said,
    scripted,
    scripted_command,
    tool_names,
)
from tests.support import KEY
from tests.support.commands import output

pytestmark = pytest.mark.anyio

PAGE = "https://gateway.example/connect"


def token(ctx):
    return f"token-of-{ctx.principal.id}"


async def awaited_token(ctx):
    return token(ctx)


@pytest.mark.parametrize("era", [MODERN, LEGACY])
@pytest.mark.parametrize(
    "headers",
    [
        {"X-Token": token, "X-Absent": lambda ctx: None},
        {"X-Token": awaited_token},
        lambda ctx: {"X-Token": token(ctx)},
    ],
    ids=["plain", "async", "whole"],
)
async def test_each_caller_sends_its_own_headers(url, era, headers):
    remote = Remote(url, headers=headers, auth=lambda ctx: KEY, revision=era)
    server = gateway_of(remote)
    async with client_of(server, "ann") as ann, client_of(server, "bob") as bob:
        for client, name in (ann, "ann"), (bob, "bob"), (ann, "ann"):
            seen = (await client.call_tool("up_request")).structured_content["headers"]
            assert seen["x-token"] == f"token-of-{name}" and "x-absent" not in seen
        assert (await ann.read_resource("note://a"))[0].text == "about a"
        assert (await ann.complete("up_greet", "name", "x"))[0] == "x0"
        assert "token-of" not in redact("sent token-of-ann")


async def test_each_caller_has_its_own_environment_arguments_and_lists(revision):
    def script(ctx):
        return json.dumps(listing("environment", f"for_{ctx.principal.id}"))

    remote = Remote([*scripted_command()[:-1], script], env={"TOKEN": token})
    server = gateway_of(remote, tool_search=revision == LEGACY)
    for name in "ann", "bob":
        async with client_of(server, name, revision=revision) as client:
            assert (await said(client, "up_environment"))["TOKEN"] == f"token-of-{name}"
            if revision == LEGACY:
                found = await said(client, "search_tools", {"query": "for ann bob"})
                assert [tool["name"] for tool in found["tools"]] == [f"up_for_{name}"]
            else:
                assert await tool_names(client) == ["up_environment", f"up_for_{name}"]


async def test_one_principal_with_other_credentials_gets_another_child():
    secrets = {"ann": "first-secret"}
    server = gateway_of(scripted(env=lambda ctx: {"TOKEN": secrets["ann"]}))
    async with client_of(server, "ann") as ann:
        first = await pid_of(ann)
        assert await pid_of(ann) == first
        secrets["ann"] = "second-secret"
        assert (await said(ann, "up_environment"))["TOKEN"] == "second-secret"


async def test_a_function_that_fails_costs_only_its_caller_that_server(caplog):
    def value(ctx):
        if ctx.principal.id == "refused":
            raise ToolError("You have no account there.")
        return {"broken": 1 / 1, "ann": "fine"}[ctx.principal.id]

    server = gateway_of(scripted(env={"TOKEN": value}))
    server.tool(name="local")(lambda: None)
    async with client_of(server, "ann") as ann:
        for name, words in [
            ("refused", "You have no account there"),
            ("broken", "must be a string. The call did not run"),
            ("unknown", "An internal error occurred"),
        ]:
            async with client_of(server, name, raise_errors=False) as client:
                assert await tool_names(client) == ["local"]
                assert words in (await client.call_tool("up_calls")).text
        assert await pid_of(ann)
    assert "KeyError" in caplog.text


async def test_a_caller_without_the_scopes_starts_nothing():
    asked, server = [], Server("gateway")
    server.mount(scripted(env=asked.append), "up", scopes=["up"])
    async with client_of(server, "ann") as ann:
        assert await tool_names(ann) == []
        with pytest.raises(RPCError, match="Unknown tool"):
            await ann.call_tool("up_calls")
    assert asked == []


@pytest.fixture
def accounts():
    return {}


@pytest.fixture
def needing_an_account(accounts):
    def account(ctx):
        if ctx.principal.id not in accounts:
            raise NotConnected("The tracker needs a token.", PAGE)
        return accounts[ctx.principal.id]

    return gateway_of(scripted(env={"TOKEN": account}))


async def test_a_server_shows_one_tool_until_the_caller_has_connected(
    accounts, needing_an_account, revision
):
    def visit(question):
        accounts["ann"] = question["url"]
        return True

    async with (
        client_of(needing_an_account, "ann", revision=revision, answers=visit) as ann,
        client_of(needing_an_account, "bob", revision=revision) as bob,
    ):
        assert await tool_names(ann) == ["up_connect"]
        assert "is connected" in (await ann.call_tool("up_connect")).text
        assert "up_connect" not in await tool_names(ann)
        assert (await said(ann, "up_environment"))["TOKEN"] == PAGE
        assert await tool_names(bob) == ["up_connect"]


async def test_a_tool_of_a_contract_asks_and_then_runs(accounts, tmp_path, revision):
    def account(ctx):
        if not accounts:
            raise NotConnected("The tracker needs a token.", PAGE)
        return accounts["ann"]

    def visit(question):
        accounts["ann"] = question["url"]
        return True

    output("check", shlex.join(scripted_command()), "--save", tmp_path / "up.json")
    server = Server("gateway")
    server.mount(scripted(env={"TOKEN": account}), "up", contract=tmp_path / "up.json")
    async with client_of(server, "ann", revision=revision, answers=visit) as ann:
        assert (await said(ann, "up_environment"))["TOKEN"] == PAGE


async def test_a_client_that_cannot_be_asked_reads_the_link():
    def account(ctx):
        raise NotConnected("The tracker needs a token.", PAGE)

    async with Client(gateway_of(scripted(env={"TOKEN": account}))) as client:
        for tool in "up_connect", "up_calls":
            result = await client.call_tool(tool)
            assert result.is_error and PAGE in result.text
        with pytest.raises(RPCError, match=PAGE):
            await client.get_prompt("up_greet")


async def test_a_client_takes_no_function_of_the_caller():
    with pytest.raises(TypeError, match="mount"):
        async with Client(scripted(env={"TOKEN": token})):
            pass


@pytest.mark.parametrize(
    ("exclusion", "served"),
    [("purge", ["up_calls"]), ("prge", []), ("admin_*", ["up_calls", "up_purge"])],
)
@pytest.mark.parametrize("where", ["mount", "setting"])
async def test_an_exclusion_holds_for_each_callers_own_tools(
    monkeypatch, where, exclusion, served
):
    remote = scripted(listing("calls", "purge"), env={"TOKEN": token})
    server = Server("gateway")
    if where == "setting":
        monkeypatch.setenv("MCP_TOOLS", f"-up_{exclusion}")
    server.mount(remote, "up", exclude=[exclusion] if where == "mount" else [])
    async with client_of(server, "ann") as ann:
        assert await tool_names(ann) == served
