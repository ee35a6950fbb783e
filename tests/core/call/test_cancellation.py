"""Cancellation suits both asyncio's and anyio's habits, and never delays the reply."""

import asyncio
import threading
from contextlib import nullcontext

import anyio
import pytest

from arbormcp import Limits, Server
from arbormcp.testing import Client
from tests.support import PATIENCE, until

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


async def time_out(handler, **limits):
    """Returns once the handler has unwound."""
    server = Server("s", limits=Limits(**limits))
    server.tool(handler, name="late", timeout=0.05)
    with anyio.fail_after(PATIENCE):
        async with Client(server) as client:
            assert "timed out" in (await client.call_tool("late")).text


async def cancel_after(began, handler):
    """Returns once the handler has unwound."""
    server = Server("s")
    server.tool(handler, name="work")
    with anyio.fail_after(PATIENCE):
        async with Client(server) as client, anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "work")
            await anyio.to_thread.run_sync(began.wait, PATIENCE)
            group.cancel_scope.cancel()


async def test_the_reply_comes_while_a_thread_hangs():
    server, release = Server("s"), threading.Event()

    @server.tool(timeout=0.05)
    async def hang() -> None:
        await anyio.to_thread.run_sync(release.wait, PATIENCE)

    async with Client(server) as client:
        assert "timed out" in (await client.call_tool("hang")).text
        release.set()


@pytest.mark.parametrize("how", ["plain", "in a scope", "abandoned", "shielded"])
async def test_anyios_threads_can_see_the_cancellation(how):
    journal, began, ended = [], threading.Event(), threading.Event()

    def work():
        began.set()
        try:
            for _ in range(30 if how == "shielded" else 1000):
                anyio.from_thread.check_cancelled()
                ended.wait(0.01)
            journal.append("finished")
        finally:
            ended.set()

    async def handler() -> None:
        scope = nullcontext()
        if how in ("in a scope", "shielded"):
            scope = anyio.fail_after(PATIENCE, shield=how == "shielded")
        with scope:
            await anyio.to_thread.run_sync(work, abandon_on_cancel=how == "abandoned")
        journal.append("carried on")

    await cancel_after(began, handler)
    assert await anyio.to_thread.run_sync(ended.wait, PATIENCE)
    assert journal == (["finished", "carried on"] if how == "shielded" else [])


@on_asyncio
async def test_cleanup_may_wait_after_a_thread_saw_the_cancellation():
    journal, began = [], threading.Event()

    def work():
        began.set()
        for _ in range(1000):
            anyio.from_thread.check_cancelled()
            threading.Event().wait(0.01)

    async def handler() -> None:
        try:
            await anyio.to_thread.run_sync(work)
        finally:
            await asyncio.sleep(0.05)
            journal.append("rollback")

    await cancel_after(began, handler)
    assert journal == ["rollback"]


@on_asyncio
async def test_cleanup_may_wait():
    journal = []

    async def handler() -> None:
        try:
            await asyncio.sleep(PATIENCE)
        finally:
            for step in ("rollback", "close"):
                await asyncio.sleep(0.15)
                journal.append(step)

    await time_out(handler)
    assert journal == ["rollback", "close"]


@on_asyncio
async def test_cleanup_is_cut_off_at_its_limit():
    cut = []

    async def handler() -> None:
        for step in range(4):
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                cut.append(step)

    server = Server("s", limits=Limits(cleanup_timeout=0.2))
    server.tool(handler, timeout=0.05)
    async with Client(server) as client:
        assert "timed out" in (await client.call_tool("handler")).text
        await until(lambda: len(cut) >= 4)
    assert cut == [0, 1, 2, 3]


async def test_a_shield_holds_and_the_next_wait_is_cancelled():
    journal = []

    async def handler() -> None:
        with anyio.CancelScope(shield=True), anyio.move_on_after(PATIENCE):
            for _ in range(3):
                await anyio.sleep(0.08)
                await anyio.sleep(0)
            journal.append("shielded")
        await anyio.sleep(0)
        journal.append("carried on")

    await time_out(handler)
    assert journal == ["shielded"]


async def test_a_loop_of_shielded_steps_is_cancelled_between_them():
    async def handler() -> None:
        while True:
            await anyio.to_thread.run_sync(threading.Event().wait, 0.01)

    await time_out(handler, grace_period=2 * PATIENCE)


@on_asyncio
@pytest.mark.parametrize("wait", ["task group", "condition"])
async def test_waiting_for_cleanup_does_not_spin(wait):
    """Each cancellation that reaches a task is counted by asyncio."""
    counts, condition = [], asyncio.Condition()

    async def child():
        try:
            await asyncio.sleep(PATIENCE)
        finally:
            await asyncio.sleep(0.3)

    async def hold():
        async with condition:
            await asyncio.sleep(0.3)

    async def handler() -> None:
        try:
            if wait == "task group":
                async with asyncio.TaskGroup() as group:
                    group.create_task(child())
            else:
                async with condition:
                    counts.append(asyncio.create_task(hold()))
                    await condition.wait()
        finally:
            counts.append(asyncio.current_task().cancelling())

    await time_out(handler)
    assert counts[-1] == 1


async def test_cancelling_the_caller_waits_for_the_handlers_cleanup():
    server, began, journal = Server("s"), anyio.Event(), []

    @server.tool
    async def wait() -> None:
        began.set()
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.2)
            journal.append("unwound")

    message = (
        b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"wait",'
        b'"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28",'
        b'"io.modelcontextprotocol/clientCapabilities":{}}}}'
    )
    async with server.running():
        async with anyio.create_task_group() as group:
            group.start_soon(server.handle, message)
            await began.wait()
            group.cancel_scope.cancel()
        assert journal == ["unwound"]


async def test_each_call_meets_its_own_deadline():
    server, ended = Server("s"), []

    async def wait() -> None:
        await anyio.sleep_forever()

    async def call(name):
        began = anyio.current_time()
        assert "timed out" in (await client.call_tool(name)).text
        assert anyio.current_time() - began > timeouts[name] - 0.02
        ended.append(name)

    timeouts = {"distant": 600, "first": 0.05, "second": 0.3, "third": 0.6}
    for name, seconds in timeouts.items():
        server.tool(wait, name=name, timeout=seconds)
    async with Client(server) as client, anyio.create_task_group() as group:
        for name in timeouts:
            group.start_soon(call, name)
            await anyio.wait_all_tasks_blocked()
        await until(lambda: len(ended) == 3)
        group.cancel_scope.cancel()
    assert ended == ["first", "second", "third"]
