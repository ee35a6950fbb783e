"""Checking one call's arguments does not hold up the others."""

import threading
from functools import partial
from typing import Annotated

import anyio
import pytest
from fastapi import FastAPI, Query
from fastapi.responses import PlainTextResponse
from msgspec import Meta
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


SLOW = r"^(?!x)(a|aa)+$"


def with_slow_pattern(source):
    text = {"type": "string", "pattern": SLOW}
    if source == "openapi":
        api = FastAPI()

        @api.get("/", operation_id="name", response_class=PlainTextResponse)
        def echo(text: Annotated[str, Query(json_schema_extra=text)]):
            return text

        return Server.from_openapi(api)
    server = Server("s")
    if source == "written":
        schema = {"type": "object", "properties": {"text": text}}
        server.tool(lambda text: text, name="name", input_schema=schema)
        return server

    @server.tool
    async def name(text: Annotated[str, Meta(pattern=SLOW)]) -> str:
        return text

    return server


@pytest.mark.parametrize("source", ["type", "written", "openapi"])
async def test_a_pattern_that_backtracks_has_a_time_limit_and_holds_nobody_up(source):
    server = with_slow_pattern(source)
    server.tool(lambda: "pong", name="ping")
    finished = []

    async def use(client, tool, **arguments):
        finished.append((await client.call_tool(tool, arguments)).text)

    async with Client(server) as client:
        await use(client, "name", text="aaa")
        async with anyio.create_task_group() as group:
            group.start_soon(partial(use, client, "name", text="a" * 80 + "!"))
            await anyio.wait_all_tasks_blocked()
            await use(client, "ping")
    assert finished[:2] == ["aaa", "pong"] and "was refused" in finished[2]
