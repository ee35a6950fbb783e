"""A feature holds for every source of tools. A new feature adds its test here."""

import pytest

from arbormcp import Declined, RPCError, StartupError, ToolError
from arbormcp.auth import Principal
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio

REFUND = {"order": "A-17", "amount": 5}


async def names(client):
    return sorted(tool.name for tool in await client.list_tools())


async def test_the_schema_is_published_and_enforced(shop, refunds):
    async with Client(shop()) as client:
        schemas = {tool.name: tool.input_schema for tool in await client.list_tools()}
        assert schemas["refund"]["properties"]["amount"]["type"] == "integer"
        assert sorted(schemas["refund"]["required"]) == ["amount", "order"]

        for wrong in {"order": "A-17"}, REFUND | {"amount": "many"}:
            result = await client.call_tool("refund", wrong)
            assert result.is_error
            assert "amount" in result.text
        assert refunds() == []

        repaired = await client.call_tool("refund", REFUND | {"amount": "5"})
        assert "Refunded A-17." in repaired.text
        assert refunds() == ["A-17 5"]


@pytest.mark.parametrize("patterns", ["fin?", " 'F*' ", "-refund", "*,-RE*"])
async def test_patterns_select_tools(shop, refunds, monkeypatch, patterns):
    monkeypatch.setenv("MCP_TOOLS", patterns)
    async with Client(shop()) as client:
        assert await names(client) == ["find"]
        with pytest.raises(RPCError, match="Unknown tool"):
            await client.call_tool("refund", REFUND)
    assert refunds() == []


async def test_a_pattern_that_matches_nothing_stops_the_start(shop, monkeypatch):
    monkeypatch.setenv("MCP_TOOLS", "-refnud")
    with pytest.raises(StartupError, match="Did you mean '-refund'"):
        async with Client(shop()):
            pass


async def test_read_only_leaves_out_what_writes(shop, refunds, monkeypatch):
    monkeypatch.setenv("MCP_READ_ONLY", "true")
    async with Client(shop()) as client:
        assert await names(client) == ["find"]
        assert "order 0" in (await client.call_tool("find", {"count": 1})).text
        with pytest.raises(RPCError, match="Unknown tool"):
            await client.call_tool("refund", REFUND)
    assert refunds() == []


async def test_scopes_hide_and_refuse(shop, refunds):
    server = shop(scopes=["billing"])
    async with (
        Client(server, principal=Principal("clerk", ["billing"])) as clerk,
        Client(server, principal=Principal("guest", ["other"])) as guest,
    ):
        assert await names(clerk) == ["find", "refund"]
        assert await names(guest) == []
        with pytest.raises(RPCError, match="billing"):
            await guest.call_tool("refund", REFUND)
        assert refunds() == []
        await clerk.call_tool("refund", REFUND)
    assert refunds() == ["A-17 5"]


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
async def test_a_write_runs_once_after_a_yes(shop, refunds, monkeypatch, revision):
    monkeypatch.setenv("MCP_CONFIRM", "destructive")
    async with Client(shop(), revision=revision, answers=[Declined(), True]) as client:
        assert not (await client.call_tool("find", {"count": 1})).is_error
        assert client.questions == []

        assert (await client.call_tool("refund", REFUND)).is_error
        assert refunds() == []
        assert '"A-17"' in client.questions[0]["message"]

        assert not (await client.call_tool("refund", REFUND)).is_error
        assert refunds() == ["A-17 5"]


async def test_a_budget_cuts_and_says_so(shop, monkeypatch):
    monkeypatch.setenv("MCP_MAX_RESULT_TOKENS", "100")
    async with Client(shop()) as client:
        short = await client.call_tool("find", {"count": 2})
        long = await client.call_tool("find", {"count": 1000})
    assert "order 1" in short.text
    assert "Cut to fit" not in short.text
    assert "order 0" in long.text
    assert "Cut to fit" in long.text
    assert len(long.text.encode()) <= 400
    assert "arbormcp/truncated" not in short.meta
    assert long.meta["arbormcp/truncated"][0]["total"] == 1000


async def test_middleware_sees_changes_and_refuses_calls(shop, refunds):
    server, seen = shop(), []

    @server.middleware
    async def cap(ctx, call_next):
        seen.append((ctx.name, dict(ctx.arguments)))
        if ctx.arguments["amount"] > 100:
            raise ToolError("Too much.")
        ctx.arguments["order"] = "B-2"
        return await call_next()

    too_much = REFUND | {"amount": 101}
    async with Client(server) as client:
        assert (await client.call_tool("refund", too_much)).text == "Too much."
        assert refunds() == []
        assert "Refunded B-2." in (await client.call_tool("refund", REFUND)).text
    assert seen == [("refund", too_much), ("refund", REFUND)]
    assert refunds() == ["B-2 5"]


async def test_each_call_and_refusal_has_its_record(shop, refunds, monkeypatch):
    monkeypatch.setenv("MCP_AUDIT_ARGUMENTS", "true")
    server, records = shop(scopes=["shop"]), []
    server.on_audit(records.append)
    wrong = REFUND | {"amount": "many"}
    async with Client(server, principal=Principal("ada", ["shop"])) as ada:
        await ada.call_tool("refund", REFUND)
        await ada.call_tool("refund", wrong)
        async with Client(server, principal=Principal("bob")) as bob:
            with pytest.raises(RPCError, match="scopes"):
                await bob.call_tool("refund", REFUND)
    assert [(r.principal, r.name, r.outcome, r.arguments) for r in records] == [
        ("ada", "refund", "ok", REFUND),
        ("ada", "refund", "invalid", wrong),
        ("bob", "refund", "denied", REFUND),
    ]
    assert refunds() == ["A-17 5"]
