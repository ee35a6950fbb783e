"""No call can harm another, or the server, through its task."""

import asyncio

import anyio
import pytest
import trio

from arbormcp import Server
from arbormcp.testing import Client
from tests.support import call, text_of

on_asyncio = pytest.mark.parametrize("backend", ["asyncio"])


@on_asyncio
def test_task_state_stays_with_its_call(start, tmp_path):
    with start(DATABASE=f"sqlite+aiosqlite:///{tmp_path}/rows.db") as child:
        child.ask(call("create"))
        child.send(
            call("insert", {"name": "refused"}), call("insert", {"name": "kept"}, id=2)
        )
        replies = child.replies(2)
        assert replies[1]["result"]["isError"]
        assert replies[2]["result"]["structuredContent"] == ["kept"]


@on_asyncio
def test_task_cancel_spares_other_calls(start):
    with start() as child:
        child.send(call("search"), call("sleep", {"seconds": 0.2}, id=2))
        first = child.receive()
        child.send(call("search", id=3))
        replies = {reply["id"]: text_of(reply) for reply in [first, *child.rest()]}
        assert replies == {1: "found", 2: "awake", 3: "found"}


def test_task_open_scope_spares_other_calls(start):
    with start() as child:
        child.send(call("first_number"), call("sleep", {"seconds": 0.3}, id=2))
        replies = child.replies(2)
        assert (text_of(replies[1]), text_of(replies[2])) == ("1", "awake")


@pytest.mark.parametrize(
    ("backend", "how"),
    [("trio", "group"), *(("asyncio", how) for how in ("group", "awaited", "left"))],
)
@pytest.mark.parametrize("uvloop", [True, False])
def test_exit_in_a_task_fails_only_its_call(start, how, uvloop):
    with start(MCP_UVLOOP=uvloop) as child:
        child.send(call("sleep", {"seconds": 0.2}, id="other"))
        child.send(call("exit_in_a_task", {"how": how}))
        replies = child.replies(2)
        assert replies[1]["result"]["isError"]
        assert text_of(replies["other"]) == "awake"
        assert (child.rest(), child.wait()) == ([], 0)


@pytest.mark.anyio
async def test_in_process_calls_have_tasks_of_their_own(anyio_backend):
    current_task = asyncio.current_task
    if anyio_backend == "trio":
        current_task = trio.lowlevel.current_task
    server, tasks = Server("s"), [current_task()]

    @server.tool
    async def note() -> None:
        tasks.append(current_task())

    async with Client(server) as client:
        await client.call_tool("note")
        await client.call_tool("note")
    assert len(set(tasks)) == 3


@pytest.mark.anyio
@pytest.mark.parametrize("run", ["anyio", "trio", "asyncio"])
async def test_a_thread_may_run_a_loop(run):
    server = Server("s")

    async def nap():
        await anyio.sleep(0)
        return "rested"

    @server.tool
    def nested() -> str:
        if run == "asyncio":
            return asyncio.run(nap())
        return anyio.run(nap, backend="trio" if run == "trio" else "asyncio")

    async with Client(server, raise_errors=True) as client:
        assert (await client.call_tool("nested")).text == "rested"


def test_debug_names_the_handler_that_blocks(start):
    with start(MCP_DEBUG=True) as child:
        child.ask(call("blocker"))
        child.logged("blocker is blocking the event loop")
        source = child.process.args[1]
        with open(source) as file:
            line = next(n for n, text in enumerate(file, 1) if "that blocks." in text)
        assert f"{source}:{line}" in child.stderr
