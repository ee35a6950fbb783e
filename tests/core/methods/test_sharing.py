"""Subscriptions and tasks, among callers who must not reach or crowd out each other."""

import json
from contextlib import AsyncExitStack

import pytest

from arbormcp import RPCError, Server
from arbormcp._core.call import sessions
from arbormcp._core.methods import subscriptions
from arbormcp.auth import Principal
from arbormcp.testing import Client
from tests.support import PREFIX, request, until

pytestmark = pytest.mark.anyio

OLD = "2025-11-25"
TASKS = {PREFIX + "clientCapabilities": {"extensions": {PREFIX + "tasks": {}}}}


async def subscribe(client, uri):
    await client.request("resources/subscribe", {"uri": uri})


async def test_no_session_or_caller_can_fill_the_table(monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SUBSCRIPTIONS", 100)
    server = Server("s")
    async with AsyncExitStack() as stack:

        def connect(name):
            client = Client(server, revision=OLD, principal=Principal(name))
            return stack.enter_async_context(client)

        for _ in range(9):
            client = await connect("greedy")
            for number in range(10):
                await subscribe(client, f"a://{number}")
            with pytest.raises(RPCError, match="One session can hold at most 10 "):
                await subscribe(client, "a://more")
            await client.request("resources/unsubscribe", {"uri": "a://0"})
            await subscribe(client, "a://instead")
        with pytest.raises(RPCError, match="One caller can hold at most 90 "):
            await subscribe(await connect("greedy"), "a://more")
        await subscribe(await connect("other"), "a://mine")


async def test_no_caller_can_fill_the_table_by_listening(monkeypatch):
    monkeypatch.setattr(subscriptions, "MAX_WATCHED", 100)
    uris = {"resourceSubscriptions": [f"a://{number}" for number in range(91)]}
    async with Client(Server("s"), principal=Principal("greedy")) as client:
        with pytest.raises(RPCError, match="One caller can hold at most 90 "):
            await client.request("subscriptions/listen", {"notifications": uris})


async def test_an_update_reaches_every_spelling_as_it_was_spelled():
    server, spelled = Server("s"), "DOCS://menu/caf%c3%a9"
    async with Client(server, revision=OLD) as client:
        await subscribe(client, spelled)
        await server.notify_resource_updated("docs://menu/café")
        await until(lambda: client.notifications)
        assert client.notifications[0]["params"]["uri"] == spelled


async def test_no_spelling_subscribes_to_a_guarded_resource():
    server = Server("s")
    server.resource("docs://payroll", name="payroll", scopes=["hr"])(lambda: "secret")
    async with Client(server, revision=OLD, principal=Principal("guest")) as client:
        with pytest.raises(RPCError, match="not found"):
            await subscribe(client, "docs://payrol%6C")


@pytest.mark.parametrize("verb", ["get", "update", "cancel"])
async def test_the_task_methods_need_the_tools_scopes(verb):
    server = Server("s")
    server.tool(lambda: "salaries", name="report", task=True, scopes=["hr"])
    async with Client(server, principal=Principal("ada", ["hr"])) as before:
        started = await before.request("tools/call", {"name": "report", "_meta": TASKS})
        params = {"taskId": started["taskId"], "_meta": TASKS}
        async with Client(server, principal=Principal("ada")) as after:
            with pytest.raises(RPCError, match="needs the scopes: hr"):
                await after.request(f"tasks/{verb}", params)
        await before.request(f"tasks/{verb}", params)


async def test_listening_to_task_ids_needs_the_capability():
    server = Server("s")
    listen = request("subscriptions/listen", {"notifications": {"taskIds": ["a"]}})
    async with server.running():
        reply = json.loads(await server.handle(json.dumps(listen).encode()))
    assert reply["error"]["code"] == -32021


async def test_open_listen_requests_hold_only_so_much(monkeypatch):
    monkeypatch.setattr(subscriptions, "MAX_LISTEN_BYTES", 10_000)
    padded = {"notifications": {}, "_meta": {"note": "x" * 10_000}}
    async with Client(Server("s")) as client:
        with pytest.raises(RPCError, match="too much memory"):
            await client.request("subscriptions/listen", padded)


async def test_a_hidden_uri_is_subscribed_to_as_an_absent_one_is():
    server, uris = Server("s"), ["docs://hidden", "docs://absent"]
    server.resource(uris[0], name="hidden", visible=lambda ctx: False)(lambda: "")
    async with Client(server, revision=OLD) as client:
        for uri in uris:
            await subscribe(client, uri)
        for uri in uris:
            await server.notify_resource_updated(uri)
        await until(lambda: client.notifications)
    assert [one["params"]["uri"] for one in client.notifications] == uris[1:]
