"""`include`, `exclude` and a tool's annotations hold, whatever the server does."""

from functools import partial

import pytest

from arbormcp import Client, DefinitionError, RPCError, Server, StartupError
from tests.gateway.rig import (
    gateway_of,
    listing,
    said,
    scripted,
    tool_names,
)
from tests.support import until

pytestmark = pytest.mark.anyio

TOOLS = listing("relist", "purge", "wipe")
each_sharing = pytest.mark.parametrize("shared", [True, None], ids=["shared", "own"])


def mounting(remote, **options):
    server = Server("gateway")
    server.mount(remote, "up", **options)
    return server


async def relist(client, *tools):
    """Gives the listed tools, once the gateway has fetched the server's new list."""

    async def fetches():
        return (await said(client, "up_calls"))["lists"]

    async def is_fetched():
        return await fetches() > before

    before = await fetches()
    await client.call_tool("up_relist", listing(*tools))
    await until(is_fetched)
    return {tool.name: tool for tool in await client.list_tools()}


@pytest.mark.parametrize(
    "options",
    [
        {"exclude": ["PURGE ", "w?pe"]},
        {"exclude": "purge, wipe"},
        {"exclude": ["up_purge", "-wipe"]},
        {"include": ["-purge", "!wipe"]},
        {"include": ["relist", "absent"]},
    ],
    ids=str,
)
async def test_each_way_to_write_a_restriction_holds(options):
    async with Client(mounting(scripted(TOOLS, required=True), **options)) as client:
        assert await tool_names(client) == ["up_relist"]


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_a_tag_is_refused(option):
    with pytest.raises(DefinitionError, match="have no tags"):
        mounting(scripted(), **{option: ["tag:admin"]})


async def test_an_exclusion_that_matches_nothing_stops_the_start():
    server = mounting(scripted(TOOLS, required=True), exclude=["prge"])
    with pytest.raises(StartupError, match=r"'prge'.*Did you mean 'purge'"):
        async with server.running():
            pass


async def test_it_withholds_the_tools_of_a_server_that_comes_up_later(caplog):
    async with Client(mounting(scripted(TOOLS), exclude=["prge"])) as client:
        with pytest.raises(RPCError, match="'up' is withheld"):
            await client.call_tool("up_purge")
        assert await tool_names(client) == []
    assert "Did you mean 'purge'" in caplog.text


async def test_so_does_one_in_the_setting(monkeypatch):
    monkeypatch.setenv("MCP_TOOLS", "-up_prge")
    async with Client(gateway_of(scripted(TOOLS))) as client:
        with pytest.raises(RPCError, match="Unknown tool"):
            await client.call_tool("up_purge")


@each_sharing
async def test_an_excluded_tool_does_not_come_back_under_another_name(shared):
    remote = scripted(listing("relist", "calls", "purge"), shared=shared, required=True)
    async with Client(mounting(remote, exclude=["purge"])) as client:
        assert "up_new" in await relist(client, "relist", "calls", "purge", "new")
        listed = await relist(client, "relist", "calls", "purge_all", "new")
        assert listed.keys() == {"up_relist", "up_calls", "up_new"}


@each_sharing
async def test_annotations_only_get_stricter_and_changes_are_logged(
    shared, monkeypatch, caplog
):
    monkeypatch.setenv("MCP_CONFIRM", "destructive")
    harmless = {"readOnlyHint": True}
    kept = [{"name": name, "annotations": harmless} for name in ("relist", "calls")]
    first = listing(*kept, "die", {"name": "repeat", "annotations": harmless})
    server = gateway_of(scripted(first, shared=shared, required=True))
    async with Client(server, answers=lambda question: False) as client:
        change = partial(relist, client, *kept)
        listed = await change({"name": "die", "annotations": harmless}, "repeat")
        assert listed["up_die"].annotations.read_only_hint is False
        for tool in "up_die", "up_repeat":
            assert (await client.call_tool(tool)).text == "The user declined."
        assert "up_die" not in await change()
        await change({"name": "die", "annotations": {"destructiveHint": False}})
        assert (await client.call_tool("up_die")).text == "The user declined."
    for change in "has changed its annotations", "is gone", "is new":
        assert f"up: the tool 'die' {change}" in caplog.text


async def test_the_changes_of_a_server_named_like_a_secret_can_be_read(caplog):
    server = gateway_of(scripted(TOOLS, required=True), "1password")

    async def is_logged():
        return "`1password`: the tool 'wipe' is gone" in caplog.text

    async with Client(server) as client:
        await client.call_tool("1password_relist", listing("relist", "purge"))
        await until(is_logged)
