"""Which caller gets which connection, and when connections open and close."""

import sys
from contextlib import AsyncExitStack

import anyio
import pytest

from arbormcp import Client, Remote, RPCError, Server
from tests.gateway.rig import (
    FEATUREFUL_SERVER,
    QUICKLY,
    client_of,
    gateway_of,
    is_running,
    listing,
    on_one_backend,
    pid_of,
    said,
    scripted,
    tool_names,
)
from tests.support import PATIENCE, until
from tests.support.fleet import STATE_KEY, Redis, posix_only

pytestmark = pytest.mark.anyio

URI = "note://a"


@pytest.fixture
def people():
    async def enter(stack, server, names, **options):
        clients = [client_of(server, name, **options) for name in names.split()]
        return [await stack.enter_async_context(client) for client in clients]

    return enter


async def next_change(changes):
    with anyio.fail_after(PATIENCE):
        return await anext(changes)


async def test_each_principal_has_one_child_of_an_old_server(people, revision):
    server = gateway_of(scripted(required=True))
    async with AsyncExitStack() as stack:
        ann, also_ann, bob = await people(
            stack, server, "ann ann bob", revision=revision
        )
        await ann.call_tool("up_repeat")
        pids = []

        async def first_call():
            pids.append(await pid_of(bob))

        async with anyio.create_task_group() as group:
            for _ in range(5):
                group.start_soon(first_call)
        assert len(set(pids)) == 1
        assert (await said(also_ann, "up_calls"))["calls"] == ["repeat"]
        assert (await said(bob, "up_calls"))["calls"] == []
        pids.append(await pid_of(ann))
    assert not any(map(is_running, pids))


@on_one_backend
@pytest.mark.parametrize(("shared", "children"), [(None, 1), (False, 2)])
async def test_a_new_server_is_shared_unless_told(anyio_backend, shared, children):
    server = gateway_of(Remote([sys.executable, FEATUREFUL_SERVER], shared=shared))
    async with client_of(server, "ann") as ann, client_of(server, "bob") as bob:
        assert len({await said(one, "up_pid") for one in (ann, bob)}) == children


async def test_a_copy_that_cannot_start_names_the_option_that_shares_one(tmp_path):
    alone = {"lock": str(tmp_path / "lock")}
    server = gateway_of(scripted(alone))
    async with client_of(server, "ann") as ann, client_of(server, "bob") as bob:
        await pid_of(ann)
        text = (await bob.call_tool("up_calls")).text
        assert "shared=True" in text and "did not run" in text
        # Past the delay before a restart, when the copy waits for Bob's next call.
        for _ in range(20):
            with (
                pytest.raises(RPCError, match="Unknown tool"),
                anyio.fail_after(PATIENCE),
            ):
                await bob.call_tool("up_absent")
            await anyio.sleep(QUICKLY.max_delay / 5)
    server = gateway_of(scripted(alone, shared=True))
    async with client_of(server, "ann") as ann, client_of(server, "bob") as bob:
        assert await pid_of(ann) == await pid_of(bob)


async def test_what_one_principals_child_lists_is_its_own(revision):
    inner, server = gateway_of(scripted(required=True)), Server("outer")
    server.mount(inner, "in")
    lists = {
        **listing("calls", {"name": "repeat", "description": "Ann's"}, "environment2"),
        "resources/list": {"resources": [{"name": "diary", "uri": URI}]},
        "resources/read": {"contents": [{"uri": URI, "text": "Dear diary"}]},
    }

    async def has_changed():
        return "in_up_die" not in await tool_names(ann) and await ann.list_resources()

    async with (
        client_of(server, "ann", revision=revision) as ann,
        client_of(server, "bob", revision=revision) as bob,
        ann.listen() as changes,
    ):
        before = await bob.list_tools()
        await ann.call_tool("in_up_relist", lists)
        await next_change(changes)
        await until(has_changed)
        assert {tool.name: tool.description for tool in await ann.list_tools()} == {
            "in_up_calls": None,
            "in_up_repeat": "Ann's",
            "in_up_environment2": None,
        }
        assert await said(ann, "in_up_repeat")
        assert (await ann.read_resource(URI))[0].text == "Dear diary"
        for client, tool in (ann, "in_up_die"), (bob, "in_up_environment2"):
            with pytest.raises(RPCError, match="Unknown tool"):
                await client.call_tool(tool)
        assert (await bob.list_tools(), await bob.list_resources()) == (before, [])


async def test_an_idle_child_stops_but_not_in_a_call_question_or_subscription(people):
    server = gateway_of(scripted(idle_timeout=0.5))
    asked = anyio.Event()

    async def never_answer(question):
        asked.set()
        await anyio.sleep_forever()

    async def pid_when_held():
        state = await said(calling, "up_calls")
        return "hold" in state["calls"] and state["pid"]

    async with AsyncExitStack() as stack:
        calling, asking, listening, idle = await people(
            stack, server, "a b c d", answers=never_answer
        )
        group = await stack.enter_async_context(anyio.create_task_group())
        group.start_soon(calling.call_tool, "up_hold")
        group.start_soon(asking.call_tool, "up_ask")
        await asked.wait()
        await stack.enter_async_context(listening.listen([URI]))
        busy = [await until(pid_when_held), await pid_of(asking)]
        busy.append(await pid_of(listening))
        for _ in range(2):  # Each was used after the others, which are overdue too.
            pid = await pid_of(idle)
            await until(lambda: not is_running(pid))  # noqa: B023
        assert all(map(is_running, busy))
        group.cancel_scope.cancel()


async def test_the_longest_idle_makes_room_and_with_none_a_call_is_refused(people):
    server = gateway_of(scripted(max_connections=2))
    async with AsyncExitStack() as stack:
        ann, bob, cy = await people(stack, server, "ann bob cy")
        anns, bobs = await pid_of(ann), await pid_of(bob)
        await pid_of(ann)
        await pid_of(cy)
        assert is_running(anns) and not is_running(bobs)
        async with ann.listen([URI]), cy.listen([URI]):
            with pytest.raises(
                RPCError, match=r"max_connections.*did not run"
            ) as caught:
                await bob.call_tool("up_calls")
            assert caught.value.code == 503
            assert "up_calls" in await tool_names(bob)


async def test_an_update_reaches_only_the_principal_whose_child_sent_it(revision):
    server, marker = gateway_of(scripted(required=True)), "note://marker"
    async with (
        client_of(server, "ann", revision=revision) as ann,
        client_of(server, "bob", revision=revision) as bob,
        ann.listen([URI], lists=False) as anns,
        bob.listen([URI, marker], lists=False) as bobs,
    ):
        await ann.call_tool("up_touch", {"uri": URI, "part": "/page"})
        assert await next_change(anns) == ("resource", URI)
        await bob.call_tool("up_touch", {"uri": URI, "part": "nother"})
        await bob.call_tool("up_touch", {"uri": marker})
        assert await next_change(bobs) == ("resource", marker)


@posix_only
async def test_a_subscription_waits_for_a_server_that_is_down(tmp_path):
    go, resources = tmp_path / "go", {"resources": [{"name": "a", "uri": URI}]}
    python, *words = scripted({"resources/list": resources}).command
    script = f'test -e "{go}" && exec "$@"'
    server = gateway_of(scripted({"initialize": {"capabilities": {}}}), "other")
    remote = Remote(
        ["sh", "-c", script, "sh", python, *words], restart=scripted().restart
    )
    server.mount(remote, "up")
    async with Client(server) as client, client.listen([URI], lists=False) as changes:
        go.touch()
        assert await next_change(changes) == ("resource", URI)  # It may have changed.
        # Its resources can be listed before it takes calls.
        await until(lambda: server.status()["servers"]["up"]["state"] == "up")

        async def is_subscribed():
            return (await said(client, "up_calls"))["calls"]

        assert await until(is_subscribed) == [f"resources/subscribe {URI}"]


@on_one_backend
async def test_many_subscriptions_to_a_new_server_are_all_heard(anyio_backend, modern):
    uris, heard = [f"note://many{number}" for number in range(40)], []

    async def follow(uri, task_status):
        with anyio.CancelScope() as scope:
            async with client.listen([uri], lists=False) as changes:
                task_status.started(scope)
                async for change in changes:
                    heard.append(change.uri)

    async with Client(gateway_of(modern)) as client, anyio.create_task_group() as group:
        scopes = [await group.start(follow, uri) for uri in uris]
        for number, scope in enumerate(scopes):
            if number % 4:
                scope.cancel()
        for uri in uris:
            await client.call_tool("up_touch", {"uri": uri})
        await until(lambda: set(heard) >= set(uris[::4]))
        group.cancel_scope.cancel()


@pytest.mark.parametrize("shared", [True, None], ids=["shared", "own"])
async def test_a_change_through_another_worker_is_announced(tmp_path, shared, revision):
    redis = Redis(tmp_path)
    redis.start()
    options = {"store_url": redis.url, "state_key": STATE_KEY}
    one, other = (
        gateway_of(scripted(required=True, shared=shared), **options) for _ in range(2)
    )

    async def is_subscribed():
        return (await said(there, "up_calls"))["calls"]

    try:
        async with (
            client_of(one, "ann", revision=revision) as here,
            here.listen([URI], lists=False) as changes,
            client_of(other, "ann") as there,
        ):
            await until(is_subscribed)
            await there.call_tool("up_touch", {"uri": URI})
            assert await next_change(changes) == ("resource", URI)
    finally:
        redis.stop()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shared": "yes"}, "True or False"),
        ({"required": "no"}, "True or False"),
        ({"shared": True, "env": {"A": str}}, "function of the caller"),
        ({"idle_timeout": 0}, "over 0"),
        ({"idle_timeout": "600"}, "number of seconds"),
        ({"max_connections": 0}, "1 or more"),
    ],
    ids=["shared", "required", "function", "zero", "text", "count"],
)
def test_a_wrong_option_is_refused(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        scripted(**options)


async def test_one_caller_cannot_take_all_of_a_servers_subscriptions(monkeypatch):
    monkeypatch.setattr("arbormcp._gateway.subscriptions.MAX_SUBSCRIBED", 10)
    server = gateway_of(scripted(shared=True, required=True))
    uris = [f"note://{number}" for number in range(10)]
    async with client_of(server, "ann") as ann, client_of(server, "bob") as bob:
        for _ in range(2):  # What she lets go of, she can have again.
            async with ann.listen(uris[:9]):
                with pytest.raises(RPCError, match="One caller"):
                    await ann.listen(uris[9:]).__aenter__()
                async with bob.listen(uris):
                    pass


async def test_what_was_watched_only_during_an_outage_is_forgotten(tmp_path):
    """If it were kept, its next listener would be told that it may have changed."""
    (gate := tmp_path / "gate").touch()
    remote = scripted({"wait for": str(gate)}, required=True, shared=True)
    server, other = gateway_of(remote), "note://b"

    def state():
        return server.status()["servers"]["up"]["state"]

    async with client_of(server, "ann") as ann:
        gate.unlink()
        await ann.call_tool("up_die")
        await until(lambda: state() == "down")
        async with ann.listen([URI], lists=False):
            pass
        await ann.list_tools()
        gate.touch()
        await until(lambda: state() == "up")
        async with ann.listen([URI, other], lists=False) as changes:
            await ann.call_tool("up_touch", {"uri": other})
            assert await next_change(changes) == ("resource", other)
