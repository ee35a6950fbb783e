"""A mount's options hold for every source of tools."""

import json

import pytest

from arbormcp import Declined, RPCError, Server, StartupError, ToolAnnotations
from arbormcp.auth import Principal
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio

REFUND = {"order": "A-17", "amount": 5}


@pytest.fixture
def front(shop):
    """Builds a server that mounts the shop as `shop`, with these options."""

    def build(**options):
        child, server = shop(), Server("front")
        if remotes := child._node.remotes:  # Mount the `Remote` itself.
            child = remotes[0].child
        server.mount(child, "shop", **options)
        return server

    return build


async def listed(client):
    return {tool.name: tool for tool in await client.list_tools()}


async def test_a_tool_is_renamed_and_described(front, refunds, monkeypatch):
    monkeypatch.setenv("MCP_TOOLS", "tag:money")
    options = {
        "name": "repay",
        "aliases": ["refund"],
        "description": "Pay back.",
        "annotations": ToolAnnotations.DESTRUCTIVE,
        "tags": ["money"],
    }
    async with Client(front(tools={"refund": options})) as client:
        [tool] = await client.list_tools()
        assert (tool.name, tool.description) == ("shop_repay", "Pay back.")
        assert tool.annotations.destructive_hint
        for name in "shop_repay", "shop_refund":
            assert "Refunded A-17." in (await client.call_tool(name, REFUND)).text
    assert refunds() == ["A-17 5"] * 2


async def test_a_fixed_argument_leaves_the_schema_and_cannot_be_sent(front, refunds):
    server = front(tools={"*": {"arguments": {"order": "A-17"}}})
    async with Client(server) as client:
        schema = (await listed(client))["shop_refund"].input_schema
        assert (list(schema["properties"]), schema["required"]) == (["amount"],) * 2
        for extra in (
            {"order": "B-2"},
            {"Order": "B-2"},
            {"_order ": "B-2"},
            {"arguments": {"order": "B-2"}},
        ):
            result = await client.call_tool("shop_refund", {"amount": 5, **extra})
            assert result.is_error
            assert "Call again without it" in result.text
        assert refunds() == []
        await client.call_tool("shop_refund", {"amount": "5"})  # It is still repaired.
        assert refunds() == ["A-17 5"]
        # This one takes no order, so it is sent none.
        assert "order 0" in (await client.call_tool("shop_find", {"count": 1})).text


async def test_a_fixed_argument_may_be_the_callers(front, refunds):
    own = {"order": lambda ctx: ctx.principal.id}
    server = front(tools={"refund": {"arguments": own}})
    async with (
        Client(server, principal=Principal("ann")) as ann,
        Client(server, principal=Principal("bob")) as bob,
    ):
        for client in ann, bob:
            await client.call_tool("shop_refund", {"amount": 5})
    assert refunds() == ["ann 5", "bob 5"]


async def test_scopes_add_up(front, refunds):
    server = front(scopes=["shop"], tools={"ref*": {"scopes": ["billing"]}})
    async with (
        Client(server, principal=Principal("a", ["shop", "billing"])) as clerk,
        Client(server, principal=Principal("b", ["shop"])) as viewer,
        Client(server, principal=Principal("c", ["billing"])) as stranger,
    ):
        assert (await listed(clerk)).keys() == {"shop_find", "shop_refund"}
        assert (await listed(viewer)).keys() == {"shop_find"}
        assert await listed(stranger) == {}
        for client in viewer, stranger:
            with pytest.raises(RPCError, match="billing shop"):
                await client.call_tool("shop_refund", REFUND)
    assert refunds() == []


async def test_confirmation_and_a_budget(front, refunds):
    # The tool's own name wins, wherever it stands.
    tools = {"find": {"confirm": False, "max_tokens": 100}, "*": {"confirm": True}}
    async with Client(front(tools=tools), answers=[Declined(), True]) as client:
        long = await client.call_tool("shop_find", {"count": 1000})
        assert "Cut to fit" in long.text
        assert (await client.call_tool("shop_refund", REFUND)).is_error
        assert refunds() == []
        await client.call_tool("shop_refund", REFUND)
    assert refunds() == ["A-17 5"]


async def test_a_task_that_runs_once(front, refunds):
    server = front(tools={"refund": {"task": True, "once": True}})
    async with Client(server) as client:
        for _ in range(2):
            result = await client.call_tool("shop_refund", REFUND)
            assert "Refunded A-17." in result.text
    assert refunds() == ["A-17 5"]


@pytest.mark.parametrize("options", [{"include": ["f*"]}, {"exclude": ["refund"]}])
async def test_tools_are_left_out(front, options):
    async with Client(front(**options)) as client:
        assert (await listed(client)).keys() == {"shop_find"}
        with pytest.raises(RPCError, match="Unknown tool"):
            await client.call_tool("shop_refund", REFUND)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"exclude": ["refnud"]}, "Did you mean 'refund'"),
        ({"tools": {"refnud": {"confirm": True}}}, "Did you mean 'refund'"),
        ({"tools": {"*": {"arguments": {"ordr": "A"}}}}, "Did you mean 'order'"),
        ({"tools": {"*": {"arguments": {"amount": "all"}}}}, "refuses the value"),
    ],
    ids=json.dumps,
)
async def test_a_mistake_stops_the_start(front, options, advice):
    with pytest.raises(StartupError, match=f"The mount of 'shop'.*{advice}"):
        async with front(**options).running():
            pass


async def test_it_is_mounted_and_unmounted_while_the_server_runs(shop, refunds):
    server, child = Server("front"), shop()
    async with Client(server) as client:
        for _ in range(2):
            server.mount(child, "shop", tools={"refund": {"name": "repay"}})
            assert "Refunded" in (await client.call_tool("shop_repay", REFUND)).text
            assert (await listed(client)).keys() == {"shop_find", "shop_repay"}
            server.unmount("shop")
            assert await listed(client) == {}
    assert refunds() == ["A-17 5"] * 2
