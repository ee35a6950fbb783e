"""Plain functions and context managers on worker threads."""

import threading
from contextvars import ContextVar

import anyio
import pytest

from arbormcp import Context, Declined, Server, tool
from arbormcp._threads.pool import Threads
from arbormcp.testing import Client
from tests.support import PATIENCE, until

pytestmark = pytest.mark.anyio


async def all_of(client, name, count):
    results = []

    async def one():
        results.append(await client.call_tool(name))

    async with anyio.create_task_group() as group:
        for _ in range(count):
            group.start_soon(one)
    return results


async def test_every_thread_is_used_and_no_more():
    server, meeting, threads = Server("s", threads=5), threading.Barrier(5), set()

    @server.tool
    def meet() -> None:
        threads.add(threading.current_thread())
        meeting.wait(PATIENCE)

    async with Client(server) as client:
        assert not any(result.is_error for result in await all_of(client, "meet", 50))
    assert len(threads) == 5


async def test_functions_that_timed_out_are_replaced_and_their_threads_end(
    hold_time_outs,
):
    server, release, hung = Server("s", threads=2), threading.Event(), []
    hold_time_outs(until=lambda: len(hung) == 2)

    @server.tool(timeout=0.05)
    def hang() -> None:
        hung.append(threading.current_thread())
        release.wait(PATIENCE)

    server.tool(lambda: "alive", name="probe")
    async with Client(server) as client:
        assert all(
            "timed out" in result.text for result in await all_of(client, "hang", 2)
        )
        assert (await client.call_tool("probe")).text == "alive"
        assert all(thread.is_alive() for thread in hung)
        release.set()
        await until(lambda: not all(thread.is_alive() for thread in hung))


async def test_instances_that_share_a_scarce_resource_do_not_starve_each_other():
    connection, held_by, threads = threading.Lock(), ContextVar("held_by"), set()

    class Session:
        def __enter__(self):
            assert connection.acquire(timeout=PATIENCE)
            threads.add(threading.current_thread())
            self.token = held_by.set(self)

        def __exit__(self, *exception):
            connection.release()
            held_by.reset(self.token)

        @tool
        def plain(self) -> bool:
            return held_by.get() is self

        @tool
        async def waiting(self) -> bool:
            return connection.locked()

    server = Server("s", threads=3)
    server.add(Session, per_request=True)
    async with Client(server) as client:
        assert [result.text for result in await all_of(client, "plain", 30)] == [
            "true"
        ] * 30
        assert len(threads) <= 3
        assert [result.text for result in await all_of(client, "waiting", 30)] == [
            "true"
        ] * 30


@pytest.mark.parametrize("name", ["plain", "waiting"])
async def test_an_instance_that_enters_after_its_call_timed_out_is_exited(
    name, hold_time_outs
):
    entering, release, journal = threading.Event(), threading.Event(), []
    hold_time_outs(until=entering.is_set)

    class Slow:
        def __enter__(self):
            entering.set()
            release.wait(PATIENCE)
            journal.append("enter")

        def __exit__(self, *exception):
            journal.append("exit")

        @tool(timeout=0.05)
        def plain(self) -> None:
            journal.append("ran")

        @tool(timeout=0.05)
        async def waiting(self) -> None:
            journal.append("ran")

    server = Server("s")
    server.add(Slow, per_request=True)
    async with Client(server) as client:
        assert "timed out" in (await client.call_tool(name)).text
        release.set()
        await until(lambda: "exit" in journal)
    assert journal == ["enter", "exit"]


@pytest.mark.parametrize(
    "ask",
    [
        lambda ctx: ctx.elicit("Sure?"),
        lambda ctx: ctx.elicit_url("Sure?", "https://a.example"),
    ],
)
async def test_a_question_without_block_on_is_still_asked(ask):
    server, deleted = Server("s"), []

    @server.tool
    def delete(ctx: Context) -> None:
        ask(ctx)
        deleted.append(True)

    async with Client(server, answers=[Declined()]) as client:
        assert "declined" in (await client.call_tool("delete")).text
    assert not deleted


async def test_a_late_job_still_gets_a_thread_after_closing():
    threads = Threads(2)
    assert await threads.run(lambda: 1) == 1
    threads.close()
    with anyio.fail_after(PATIENCE):
        assert await threads.run(lambda: 2) == 2
