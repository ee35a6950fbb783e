"""Checking one call's arguments does not hold up the others."""

import threading
from typing import Annotated

import anyio
import pytest
from pydantic import AfterValidator

from arbormcp import Server
from arbormcp.testing import Client
from tests.support import PATIENCE

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("kind", ["tool", "prompt"])
async def test_others_are_served_while_large_arguments_are_checked(kind):
    server = Server("s")
    began, released = threading.Event(), threading.Event()

    def slow(text):
        began.set()
        assert released.wait(PATIENCE)
        return text

    async def measure(text: Annotated[str, AfterValidator(slow)]) -> str:
        return str(len(text))

    getattr(server, kind)(measure)

    @server.tool
    async def release() -> None:
        released.set()

    async def release_once_begun(client):
        await anyio.to_thread.run_sync(began.wait, PATIENCE)
        await client.call_tool("release")

    async with Client(server) as client, anyio.create_task_group() as group:
        group.start_soon(release_once_begun, client)
        use = client.call_tool if kind == "tool" else client.get_prompt
        assert "100000" in repr(await use("measure", {"text": "x" * 100_000}))


async def test_large_arguments_are_repaired_refused_and_detached_as_small_ones():
    server = Server("s")

    @server.tool(task=True)
    async def total(numbers: list[int]) -> int:
        return sum(numbers)

    async with Client(server) as client:
        numbers = ["1"] * 20_000
        assert (await client.call_tool("total", {"numbers": numbers})).text == "20000"
        refused = await client.call_tool("total", {"numbers": [*numbers, "one"]})
    assert refused.is_error and "20000" in refused.text
