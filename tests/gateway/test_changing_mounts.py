"""Mounts that come, go and are replaced while the server runs."""

import shlex
import sys

import anyio
import pytest

from arbormcp import DefinitionError, Error, NotFound, Remote, RPCError, Server
from arbormcp._server.mounting import add_mount, make_mount, replace_mounts
from arbormcp.compat import FastMCP
from arbormcp.testing import Client
from tests.gateway.rig import (
    LEGACY,
    MODERN,
    client_of,
    is_running,
    listing,
    pid_of,
    said,
    scripted,
    scripted_command,
    tool_names,
)
from tests.support import until
from tests.support.commands import output

pytestmark = pytest.mark.anyio

ASKING = """
import os
from arbormcp import Context, Server

server = Server("asking")

@server.tool
async def pid(asks: bool, ctx: Context) -> int:
    if asks:
        await ctx.elicit("Sure?")
    return os.getpid()

server.run()
"""


def serving(*mounts):
    server = Server("front")
    for mount in mounts:
        add_mount(server, mount)
    return server


def waiting_server(events):
    """Its tool `wait` returns once `events["go"]` is set."""

    async def lifespan():
        events["log"].append("started")
        yield "state"
        events["log"].append("stopped")

    child = Server("child", lifespan=lifespan)

    @child.tool
    async def wait() -> str:
        events["log"].append("called")
        await events["go"].wait()
        events["log"].append("returned")
        return "done"

    return child


async def test_clients_hear_of_a_first_remote_and_of_its_leaving(revision):
    server, remote = Server("front"), scripted(listing("calls"))
    async with (
        Client(server, revision=revision) as client,
        client.listen() as changes,
    ):
        server.mount(remote, "up")
        pid = await pid_of(client)
        await anext(changes)
        server.unmount(remote)
        assert await tool_names(client) == []
        await anext(changes)
        await until(lambda: not is_running(pid))
        with pytest.raises(NotFound, match="The mounts are: none"):
            server.unmount("up")


async def test_a_plain_tool_can_mount_and_unmount():
    server = Server("front")
    server.tool(lambda: server.mount(scripted(), "up"), name="add")
    server.tool(lambda: server.unmount("up"), name="drop")
    async with Client(server) as client:
        await client.call_tool("add")
        assert await pid_of(client)
        await client.call_tool("drop")
        assert await tool_names(client) == ["add", "drop"]


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_servers_open_call_ends_before_its_lifespan(when):
    events = {"log": [], "go": anyio.Event()}
    server, child = Server("front"), waiting_server(events)
    if when == "before":
        server.mount(child, "up")
    async with Client(server) as client, anyio.create_task_group() as group:
        if when == "after":
            server.mount(child, "up")
            assert server.status()["servers"]["up"]["state"] == "starting"
        group.start_soon(client.call_tool, "up_wait")
        await until(lambda: "called" in events["log"])
        server.unmount("up")
        assert await tool_names(client) == []
        events["go"].set()
        await until(lambda: "stopped" in events["log"])
    assert events["log"] == ["started", "called", "returned", "stopped"]


async def test_a_remotes_open_call_finishes():
    server, asked, answer = Server("front"), anyio.Event(), anyio.Event()
    server.mount(scripted(), "up")

    async def reply(question):
        asked.set()
        await answer.wait()
        return {}

    async def ask():
        assert (await said(client, "up_ask"))["action"] == "accept"

    async with Client(server, revision=LEGACY, answers=reply) as client:
        pid = await pid_of(client)
        async with anyio.create_task_group() as group:
            group.start_soon(ask)
            await asked.wait()
            server.unmount("up")
            assert await tool_names(client) == []
            answer.set()
        await until(lambda: not is_running(pid))


@pytest.mark.parametrize("era", [MODERN, LEGACY])
@pytest.mark.parametrize("change", ["removed", "replaced"])
async def test_a_call_that_waits_for_an_answer_goes_on(era, change):
    def mount():
        return make_mount(Remote([sys.executable, "-c", ASKING], revision=era), "up")

    old = mount()
    server = serving(old)

    async def reply(question):
        await replace_mounts(server, [old], [mount()] * (change == "replaced"))
        return True

    async with Client(server, answers=reply) as client:
        pid = await said(client, "up_pid", {"asks": False})
        assert await said(client, "up_pid", {"asks": True}) == pid
        await until(lambda: not is_running(pid))


async def test_a_server_that_fails_to_start_is_logged_and_left_out(caplog):
    async def lifespan():
        raise OSError("no database")
        yield

    server, child = Server("front"), Server("child", lifespan=lifespan)
    child.tool(lambda: 1, name="one")
    async with Client(server) as client:
        server.mount(child, "up")
        assert await tool_names(client) == []
        assert server.status() == {"servers": {}}
    assert "up was not mounted" in caplog.text
    assert "no database" in caplog.text


async def test_new_options_keep_each_callers_child():
    remote = scripted(listing("calls", "die", "repeat"))
    old = make_mount(remote, "up")
    server = serving(old)
    async with client_of(server, "ann") as ann, client_of(server, "bob") as bob:
        pids = [await pid_of(ann), await pid_of(bob)]
        new = make_mount(remote, "up", exclude=["die"], tools={"calls": {"name": "c"}})
        await replace_mounts(server, [old], [new])
        assert [await pid_of(ann, "up_c"), await pid_of(bob, "up_c")] == pids
        assert await tool_names(bob) == ["up_c", "up_repeat"]


@pytest.mark.parametrize("credentials", [None, lambda ctx: "x"], ids=["none", "own"])
async def test_no_call_is_lost_or_unguarded_while_a_server_is_replaced(credentials):
    def mount():
        env = {"TOKEN": credentials} if credentials else {}
        return make_mount(
            scripted(listing("calls", "die"), env=env), "up", exclude="die"
        )

    current, pids, done = mount(), set(), anyio.Event()
    server = serving(current)

    async def keep_calling():
        while not done.is_set():
            pids.add(await pid_of(client))
            assert await tool_names(client) == ["up_calls"]

    async with client_of(server, "ann") as client:
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(keep_calling)
            for count in range(1, 5):
                await until(lambda count=count: len(pids) == count)
                old, current = current, mount()
                await replace_mounts(server, [old], [current])
            await until(lambda: len(pids) == 5)
            done.set()
        await until(lambda: sum(map(is_running, pids)) == 1)


@pytest.mark.parametrize("mistake", ["option", "new option", "command", "name"])
async def test_a_replacement_that_fails_changes_nothing(mistake):
    events = {"log": [], "go": anyio.Event()}
    remote = scripted(listing("calls"))
    old = make_mount(remote, "up")
    server = serving(old)
    server.tool(lambda: 1, name="taken_wait")
    bad, message = {
        "option": (make_mount(remote, "up", exclude=["cals"]), "Did you mean"),
        "new option": (make_mount(scripted(), "up", exclude=["cals"]), "Did you mean"),
        "command": (make_mount(Remote(["no-such-program"]), "up"), "one that works"),
        "name": (make_mount(waiting_server({"log": []}), "taken"), "already declared"),
    }[mistake]
    async with Client(server) as client:
        pid, status = await pid_of(client), server.status()
        good = make_mount(waiting_server(events), "good")
        with pytest.raises(Error, match=message):
            await replace_mounts(server, [old], [good, bad])
        assert events["log"] == ["started", "stopped"]
        assert await tool_names(client) == ["taken_wait", "up_calls"]
        assert (await pid_of(client), server.status()) == (pid, status)


async def test_a_subscription_moves_to_the_new_server():
    resources = {"resources/list": {"resources": [{"name": "a", "uri": "note://a"}]}}
    old, new = (make_mount(scripted(resources), "up") for _ in range(2))
    server = serving(old)
    async with Client(server) as client, client.listen("note://a"):
        await replace_mounts(server, [old], [new])

        async def is_subscribed():
            calls = (await said(client, "up_calls"))["calls"]
            return "resources/subscribe note://a" in calls

        await until(is_subscribed)


async def test_a_function_that_fails_as_a_subscription_moves_stops_nothing(
    tmp_path, caplog
):
    resources = {"resources/list": {"resources": [{"name": "a", "uri": "note://a"}]}}
    contract = tmp_path / "up.json"
    output("check", shlex.join(scripted_command(resources)), "--save", contract)
    old = make_mount(scripted(resources), "up")
    failing = scripted(resources, env={"TOKEN": lambda ctx: 1 / 0})
    server = serving(old)
    server.mount(scripted(), "other")
    async with Client(server) as client, client.listen("note://a"):
        pid = await pid_of(client, "other_calls")
        new = make_mount(failing, "up", contract=contract)
        await replace_mounts(server, [old], [new])
        await until(lambda: "ZeroDivisionError" in caplog.text)
        assert await pid_of(client, "other_calls") == pid


async def test_a_ported_server_lets_go_of_a_ported_child():
    server, child = (FastMCP(name, dialect="fastmcp 4") for name in "ab")
    child.tool(lambda: 1, name="one")
    for namespace in "first", "second":
        server.mount(child, namespace)
        assert [tool.name for tool in await server.list_tools()] == [f"{namespace}_one"]
        server.unmount(namespace)
        assert not await server.list_tools()


async def test_what_cannot_be_mounted_is_refused_at_once():
    server, child = Server("front"), Server("child")
    server.tool(lambda: 1, name="one")
    child.tool(lambda: 2, name="two")
    child.tool(lambda: 2, name="one")
    async with Client(server) as client:
        with pytest.raises(DefinitionError, match="already declared"):
            server.mount(child)
        with pytest.raises(DefinitionError, match="inside itself"):
            server.mount(server, "again")
        with pytest.raises(RPCError, match="Unknown tool"):
            await client.call_tool("two")
