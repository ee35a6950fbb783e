"""What passes through a gateway, in each pairing of eras."""

import json
from uuid import uuid4

import anyio
import pytest

from arbormcp import Client, Limits, Remote, RPCError, Server, testing
from arbormcp.content import Text
from tests.gateway.rig import (
    LEGACY,
    MODERN,
    client_of,
    each_pairing,
    gateway_of,
    listing,
    said,
    scripted,
    tool_names,
)
from tests.support import KEY, PATIENCE, PREFIX, call, until

pytestmark = pytest.mark.anyio


@each_pairing
async def test_lists_and_results_are_the_servers_own(remote, revision):
    direct = Remote(remote.url, auth=KEY, revision=min(revision, remote.revision))
    async with (
        Client(direct) as theirs,
        Client(gateway_of(remote, None), revision=revision) as ours,
    ):
        listed = {tool.name: tool for tool in await ours.list_tools()}
        for tool in await theirs.list_tools():
            assert tool.name.startswith("added") or listed[tool.name] == tool
        assert await ours.list_prompts() == await theirs.list_prompts()
        templates = await theirs.list_resource_templates()
        assert await ours.list_resource_templates() == templates
        for method, *arguments in [
            ("call_tool", "echo", {"text": "é\n"}),
            ("call_tool", "echo", {"text": []}),
            ("call_tool", "numbers", {"count": 2}),
            ("call_tool", "route", {"region": "north"}),
            ("call_tool", "fail"),
            ("read_resource", "note://a"),
            ("get_prompt", "greet", {"name": "Al"}),
        ]:
            expected = await getattr(theirs, method)(*arguments)
            found = await getattr(ours, method)(*arguments)
            if method == "call_tool":
                expected.meta.clear(), found.meta.clear()
            assert found == expected


@each_pairing
async def test_errors_keep_their_code_and_data(remote, revision):
    async with Client(gateway_of(remote), revision=revision) as client:
        with pytest.raises(RPCError) as caught:
            await client.call_tool("up_fail", {"code": 1234})
        assert caught.value.args == (1234, "Refused.", {"why": [1]})
        with pytest.raises(RPCError) as caught:
            await client.read_resource("note://missing")
        assert caught.value.code == {MODERN: -32602, LEGACY: -32002}[revision]
        with pytest.raises(RPCError, match="'up' refused the gateway") as caught:
            await client.call_tool("up_fail", {"code": 401})
        assert caught.value.code == -32603


@each_pairing
async def test_progress_and_logs_reach_only_their_caller(remote, revision):
    server = gateway_of(remote)
    async with (
        testing.Client(server, revision=revision) as one,
        testing.Client(server, revision=revision) as other,
    ):
        async with anyio.create_task_group() as group:
            group.start_soon(one.call_tool, "up_work", {"label": "a"})
            group.start_soon(other.call_tool, "up_work", {"label": "b"})
        for client, label in (one, "a"), (other, "b"):
            assert client.progress == [(1, 2, label)]
            assert client.logs == [
                ("debug", f"details of {label}"),
                ("warning", f"careful with {label}"),
            ]


@each_pairing
async def test_cancelling_and_timing_out_reach_the_server(
    remote, revision, hold_time_outs
):
    first = uuid4().hex
    async with Client(gateway_of(remote), revision=revision, answers=[]) as client:
        async with anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "up_wait", {"label": first})
            await client.call_tool("up_happened", {"event": f"{first} began"})
            group.cancel_scope.cancel()
        event = {"event": f"{first} cancelled"}
        await client.call_tool("up_happened", event, timeout=PATIENCE)

    async def has_seen(calls):
        return calls in (await client.call_tool("up_calls")).text

    async def time_out_once_held():
        await until(lambda: has_seen('["hold"]'))
        is_held.set()

    is_held = anyio.Event()
    hold_time_outs(until=is_held.is_set)
    server = gateway_of(scripted(), limits=Limits(call_timeout=0.2))
    async with Client(server, revision=revision) as client:
        async with anyio.create_task_group() as group:
            group.start_soon(time_out_once_held)
            assert "timed out" in (await client.call_tool("up_hold")).text
        await until(lambda: has_seen('["hold", "cancelled"]'))


@each_pairing
async def test_meta_passes_both_ways_but_for_each_hops_own(remote, revision):
    meta = {"example.com/tenant": [1], PREFIX + "related-task": "mine"}
    async with Client(gateway_of(remote), revision=revision) as client:
        params = {"name": "up_request", "_meta": meta}
        result = await client.request("tools/call", params)
        seen = result["structuredContent"]["meta"]
        assert seen["example.com/tenant"] == [1]
        assert PREFIX + "related-task" not in seen
        meta = (await client.call_tool("up_media")).meta
        assert meta.pop("example.com/cost") == 3
        assert all(about["name"] == "gateway" for about in meta.values())


@each_pairing
async def test_completions_keep_their_total(remote, revision):
    async with Client(gateway_of(remote), revision=revision) as client:
        argument = {"name": "name", "value": "x"}
        params = {"ref": {"type": "ref/prompt", "name": "up_greet"}}
        params["argument"] = argument
        found = (await client.request("completion/complete", params))["completion"]
        assert (found["values"][0], found["total"], found["hasMore"]) == (
            "x0",
            150,
            True,
        )
        params["ref"] = {"type": "ref/resource", "uri": "note://{name}"}
        found = (await client.request("completion/complete", params))["completion"]
        assert found["values"] == ["x!"]


@each_pairing
async def test_changes_of_lists_and_resources_are_announced(remote, revision):
    name, uri = f"added{uuid4().hex}", f"note://{uuid4().hex}"
    async with (
        Client(gateway_of(remote), revision=revision) as client,
        client.listen([uri]) as changes,
    ):
        with anyio.fail_after(PATIENCE):
            await client.call_tool("up_touch", {"uri": uri})
            while await anext(changes) != ("resource", uri):
                pass
            await client.call_tool("up_add_tool", {"name": name})
            while f"up_{name}" not in await tool_names(client):
                await anext(changes)
            assert (await client.call_tool(f"up_{name}")).text == name
            await client.call_tool("up_remove_tool", {"name": name})
            while f"up_{name}" in await tool_names(client):
                await anext(changes)


async def test_callers_share_a_subscription_until_the_last_has_left(revision):
    server, uri = gateway_of(scripted(required=True)), "odd://a"

    async def has_ended():
        return len((await said(one, "up_calls"))["calls"]) > 1

    async with Client(server, revision=revision) as one, Client(server) as other:
        async with one.listen([uri]):
            async with other.listen([uri]):
                pass
            assert not await has_ended()
        await until(has_ended)
        assert (await said(one, "up_calls"))["calls"] == [
            f"resources/subscribe {uri}",
            f"resources/unsubscribe {uri}",
        ]


async def test_the_oldest_caller_gets_what_it_can_take(modern):
    async with Client(gateway_of(modern), revision="2024-11-05") as client:
        blocks = (await client.call_tool("up_media")).content
        assert [type(block) for block in blocks] == [Text, Text]
        assert "note://a" in blocks[1].text
        result = await client.call_tool("up_numbers", {"count": 2})
        assert (result.text, result.structured_content) == ("[0,1]", None)
        assert not any(tool.output_schema for tool in await client.list_tools())


async def test_a_resource_keeps_its_lifetime_and_stays_private(modern):
    async with Client(gateway_of(modern)) as client:
        result = await client.request("resources/read", {"uri": "note://a"})
        assert (result["ttlMs"], result["cacheScope"]) == (30_000, "private")


async def test_numbers_and_unknown_members_are_not_rewritten():
    written = '{"n":0.10000000000000000001,"e":1E400,"big":123456789012345678901234}'
    request = json.dumps(call("up_repeat", {"x": 0})).replace('{"x": 0}', written)
    result = '{"content":[{"type":"video","n":1.50}],\r"extra":2.50}'
    line = '{"jsonrpc":"2.0","id":ID,"result":' + result + "}"
    async with gateway_of(scripted()).running() as server:
        reply = json.loads(await server.handle(request.encode()))
        assert written in json.loads(reply["result"]["content"][0]["text"])
        reply = await server.handle(json.dumps(call("up_raw", {"line": line})).encode())
        assert result.replace("\r", "")[:-1].encode() in reply


async def test_instructions_are_those_of_the_servers_that_the_caller_may_use(revision):
    def instructing(text):
        about = {"protocolVersion": LEGACY, "capabilities": {}, "instructions": text}
        return scripted({"initialize": about}, required=True)

    server = Server("gateway")
    server.mount(instructing("Search first."), "wiki")
    server.mount(instructing("Ask payroll."), "pay", scopes=["pay"])
    async with client_of(server, "ann", revision=revision) as ann:
        assert ann.instructions == (
            "# wiki (its tools' names begin with wiki_)\n\nSearch first."
        )
    async with Client(
        gateway_of(instructing("Theirs."), instructions="Ours.")
    ) as client:
        assert client.instructions == "Ours."


async def test_a_name_that_is_too_long_with_its_namespaces_is_shortened(monkeypatch):
    names = ["x" * 60 + "_by_region", "x" * 60 + "_by_month"]
    script = {**listing(*names), "tools/call": {"content": []}}
    server = Server("outer")
    server.mount(gateway_of(scripted(script, required=True)), "in")
    async with Client(server) as client:
        listed = await tool_names(client)
        assert len(set(listed)) == 2 and {len(name) for name in listed} == {64}
        assert not (await client.call_tool(listed[0])).is_error
    monkeypatch.setenv("MCP_TOOLS", "-*_by_region")
    server.tool(name="local_by_region")(lambda: None)
    async with Client(server) as client:
        assert await tool_names(client) == listed[1:]
