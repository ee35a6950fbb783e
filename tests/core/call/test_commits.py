"""What a caller is told once a call's work is saved, and that it is saved once."""

from typing import Annotated

import anyio
import pytest

from arbormcp import (
    Context,
    Depends,
    Limits,
    RPCError,
    Server,
    ToolAnnotations,
    ToolError,
)
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio

SAVED = "pay did run, and its work was saved."
PERHAPS_SAVED = "did run, and its work may have been saved."


@pytest.fixture
def saved():
    return []


@pytest.fixture
def limits():
    return Limits()


@pytest.fixture
def server(saved, limits):
    server = Server("bank", limits=limits)

    async def transaction():
        rows = []
        yield rows
        saved.extend(rows)

    async def failing_commit():
        yield
        raise ToolError("The ledger is locked.")

    Rows = Annotated[list, Depends(transaction)]
    Ledger = Annotated[None, Depends(failing_commit)]

    @server.tool
    async def pay(rows: Rows, fails: bool = False) -> str:
        rows.append("payment")
        if fails:
            raise ToolError("No funds.")
        return "paid"

    @server.tool
    def pay_directly() -> str:
        saved.append("payment")
        return "paid"

    @server.tool
    async def pay_and_book(ledger: Ledger, rows: Rows) -> None:
        rows.append("payment")

    @server.tool
    async def book_and_pay(rows: Rows, ledger: Ledger) -> None:
        rows.append("payment")

    @server.tool(annotations=ToolAnnotations.READ_ONLY)
    async def balance(rows: Rows) -> str:
        return "5"

    return server


def afterwards(server, step):
    @server.middleware
    async def hook(ctx: Context, call_next):
        result = await call_next()
        await step(ctx)
        return result


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
@pytest.mark.parametrize("name", ["pay", "pay_directly"])
async def test_a_question_afterwards_repeats_no_write(server, saved, revision, name):
    afterwards(server, lambda ctx: ctx.elicit("Show it to the model?"))
    async with Client(server, revision=revision, answers=[True]) as client:
        result = await client.call_tool(name)
        assert result.is_error and "did run" in result.text
        assert "before call_next" in result.text
        assert (await client.call_tool("balance")).text == "5"
    assert saved == ["payment"]


async def test_nor_does_becoming_a_task_afterwards(server, saved):
    afterwards(server, lambda ctx: ctx.detach())
    capabilities = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
    meta = {"io.modelcontextprotocol/clientCapabilities": capabilities}
    async with Client(server) as client:
        result = await client.request("tools/call", {"name": "pay", "_meta": meta})
    assert SAVED in result["content"][0]["text"]
    assert saved == ["payment"]


@pytest.mark.parametrize(
    "error", [ToolError("No receipt."), OSError("secret"), RPCError(429, "Retry.")]
)
async def test_a_hook_that_raises_afterwards_says_what_was_saved(server, error):
    async def fail(ctx):
        raise error

    afterwards(server, fail)
    async with Client(server) as client:
        paid = await client.call_tool("pay")
        assert paid.is_error and paid.text.endswith(SAVED)
        assert "secret" not in paid.text
        assert (await client.call_tool("pay_directly")).text.endswith(PERHAPS_SAVED)
        assert (await client.call_tool("pay", {"fails": True})).text == "No funds."


@pytest.mark.parametrize("limits", [Limits(call_timeout=0.05)])
async def test_a_time_out_afterwards_says_so_too(server, saved, hold_time_outs):
    hold_time_outs(until=lambda: saved)
    afterwards(server, lambda ctx: anyio.sleep_forever())
    async with Client(server) as client:
        result = await client.call_tool("pay")
    assert result.text == f"pay timed out after 0.05 s. {SAVED}"
    assert saved == ["payment"]


async def test_a_commit_that_fails_after_another_says_so(server, saved):
    async with Client(server) as client:
        assert (await client.call_tool("book_and_pay")).text == "The ledger is locked."
        assert not saved
        assert (await client.call_tool("pay_and_book")).text.endswith(PERHAPS_SAVED)
        assert saved == ["payment"]


@pytest.mark.parametrize("value", [float("nan"), "x" * 2_000], ids=["invalid", "large"])
async def test_a_write_whose_result_cannot_be_sent_says_that_it_ran(value):
    server = Server("bank", limits=Limits(max_result_bytes=1_000))
    server.tool(lambda: value, name="pay", annotations=ToolAnnotations.MUTABLE_WRITE)
    server.tool(lambda: value, name="read", annotations=ToolAnnotations.READ_ONLY)
    async with Client(server) as client:
        paid, read = await client.call_tool("pay"), await client.call_tool("read")
    assert paid.is_error and paid.text.endswith(PERHAPS_SAVED)
    assert read.is_error and "did run" not in read.text


@pytest.mark.parametrize("value", ["x" * 5000, object()], ids=["too large", "invalid"])
@pytest.mark.parametrize("provider", ["none", "plain", "closing"])
async def test_an_unmarked_tool_whose_result_is_lost_says_that_it_ran(value, provider):
    server = Server("shop", limits=Limits(max_result_bytes=2000))

    async def plain() -> list[str]:
        return [value]

    async def supplied(key: Annotated[str, Depends(lambda: "key")]) -> list[str]:
        return [value]

    async def connection():
        yield "connection"

    async def closing(api: Annotated[str, Depends(connection)]) -> list[str]:
        return [value]

    tool = {"none": plain, "plain": supplied, "closing": closing}[provider]
    server.tool(tool, name="pay")
    server.tool(tool, name="look", annotations=ToolAnnotations.READ_ONLY)
    async with Client(server) as client:
        assert "pay did run" in (await client.call_tool("pay")).text
        looked = await client.call_tool("look")
        assert looked.is_error and "did run" not in looked.text
