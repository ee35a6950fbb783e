"""`task` and `once` hold for every source of tools, by its definition alone."""

import anyio
import pytest

from arbormcp import Limits, Server
from arbormcp.auth import Principal
from arbormcp.testing import Client
from tests.support import until

pytestmark = pytest.mark.anyio
both_eras = pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])

REFUND = {"order": "A-17", "amount": 5}


def in_front_of(shop, **options):
    server = Server("front", limits=Limits(task_wait=0.02))
    server.mount(shop(), tools={"refund": options})
    return server


@both_eras
async def test_a_call_runs_once_for_each_principal(shop, refunds, revision):
    server = in_front_of(shop, once=True)
    async with (
        Client(server, revision=revision, principal=Principal("ada")) as ada,
        Client(server, revision=revision, principal=Principal("bob")) as bob,
    ):
        first, again = [await ada.call_tool("refund", REFUND) for _ in range(2)]
        assert refunds() == ["A-17 5"]
        assert "did not run again" in again.text
        assert again.structured_content == first.structured_content
        assert "did not run again" not in (await bob.call_tool("refund", REFUND)).text
    assert refunds() == ["A-17 5"] * 2


@both_eras
async def test_a_long_call_is_handed_over_and_joined(shop, refunds, revision):
    server, go, seen = in_front_of(shop, task=True), anyio.Event(), []

    @server.middleware
    async def slowly(ctx, call_next):
        seen.append(ctx.name)
        if len(seen) == 1:  # The retry passes this hook too, on its way to join.
            await go.wait()
        return await call_next()

    params = {"name": "refund", "arguments": REFUND}
    async with Client(server, revision=revision) as client:
        assert "wait_for_task" in [tool.name for tool in await client.list_tools()]
        first = await client.request("tools/call", params)
        await until(lambda: seen)  # The hand-over may come before its task has begun.
        retry = await client.request("tools/call", params)
        task = first["_meta"]["arbormcp/task"]
        assert retry["_meta"]["arbormcp/task"] == task
        go.set()
        assert "Refunded A-17." in (await client.call_tool("wait_for_task", task)).text
    assert refunds() == ["A-17 5"]
