"""A tool's former names stay callable, under all the rules of its present one."""

import pytest

from arbormcp import Declined, DefinitionError, RPCError, Server
from arbormcp.auth import Principal
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio


def shop(**options):
    server = Server("shop")

    @server.tool(aliases=["pay_back"], **options)
    def refund(order: str) -> str:
        return f"Refunded {order}."

    @server.tool
    def find() -> str:
        return "A-17"

    return server


async def test_an_alias_is_called_and_not_listed():
    front, seen = Server("front"), []
    front.mount(shop(), "shop")

    @front.middleware
    async def record(ctx, call_next):
        seen.append(ctx.name)
        return await call_next()

    async with Client(front) as client:
        listed = [tool.name for tool in await client.list_tools()]
        assert listed == ["shop_refund", "shop_find"]
        result = await client.call_tool("shop_pay_back", {"order": "A-17"})
        assert result.text == "Refunded A-17."
        assert seen == ["shop_refund"]
        front.remove_tool("shop_refund")
        with pytest.raises(RPCError, match="Unknown tool"):
            await client.call_tool("shop_pay_back", {"order": "A-17"})


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
async def test_scopes_and_confirmation_hold_for_it(revision):
    server = shop(scopes=["billing"], confirm=True)
    async with Client(server, principal=Principal("guest")) as guest:
        with pytest.raises(RPCError, match="billing"):
            await guest.call_tool("pay_back", {"order": "A-17"})
    async with Client(server, revision=revision, answers=[Declined(), True]) as client:
        assert (await client.call_tool("pay_back", {"order": "A-17"})).is_error
        assert not (await client.call_tool("pay_back", {"order": "A-17"})).is_error


@pytest.mark.parametrize("patterns", ["-refund", "-pay_back", "find"])
async def test_either_name_switches_off_both(patterns, monkeypatch):
    monkeypatch.setenv("MCP_TOOLS", patterns)
    async with Client(shop()) as client:
        for name in "refund", "pay_back":
            with pytest.raises(RPCError, match="Unknown tool"):
                await client.call_tool(name, {"order": "A-17"})


@pytest.mark.parametrize(
    "options", [{"name": "pay_back"}, {"aliases": ["find"]}, {"aliases": "pay_back"}]
)
def test_a_name_belongs_to_one_tool(options):
    def other() -> None: ...

    with pytest.raises(DefinitionError, match=r"'(pay_back|find)' is already declared"):
        shop().tool(other, **options)
