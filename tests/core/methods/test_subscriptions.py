"""Change notifications in both eras, on both transports."""

import json
from contextlib import asynccontextmanager

import anyio
import pytest

from arbormcp import RPCError
from arbormcp._core.methods import subscriptions
from arbormcp.auth import Principal
from arbormcp.testing import Client
from tests.core.methods.wire import SERVER, code_of, old_call
from tests.support import (
    PREFIX,
    call,
    events,
    initialize,
    legacy,
    notification,
    request,
    serving_http,
)
from tests.support.official_client import connect

pytestmark = pytest.mark.anyio

ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
UPDATED = "notifications/resources/updated"
CHANGES = [
    ("tool", "extra", "tools"),
    ("prompt", "extra", "prompts"),
    ("resource", "x://extra", "resources"),
]


def listen(id, **interests):
    return request("subscriptions/listen", {"notifications": interests}, id=id)


def tagged(method, id, **params):
    return notification(method, {"_meta": {PREFIX + "subscriptionId": id}, **params})


def caused_by(child, message):
    """The one notification that a request sets off, before or after the reply."""
    [caused] = [one for one in (child.ask(message), child.receive()) if "method" in one]
    return caused


def is_graceful_end(reply, id):
    result = reply["result"]
    return (
        reply["id"],
        result["_meta"][PREFIX + "subscriptionId"],
        result["resultType"],
    ) == (
        id,
        id,
        "complete",
    )


def test_listening_on_stdio(child):
    wanted = {"resourceSubscriptions": ["note://1"]}
    assert child.ask(listen("notes", **wanted)) == tagged(
        ACKNOWLEDGED, "notes", notifications=wanted
    )
    assert child.ask(listen(0, toolsListChanged=True))["method"] == ACKNOWLEDGED

    assert "result" in child.ask(call("touch", {"uri": "note://2"}))
    assert "result" in child.ask(call("change", {"kind": "prompt", "name": "extra"}))
    assert caused_by(child, call("touch", {"uri": "note://1"})) == tagged(
        UPDATED, "notes", uri="note://1"
    )
    changed = caused_by(child, call("change", {"kind": "tool", "name": "extra"}))
    assert changed == tagged("notifications/tools/list_changed", 0)

    child.send(notification("notifications/cancelled", {"requestId": "notes"}))
    assert "result" in child.ask(call("touch", {"uri": "note://1"}))
    [end] = child.rest()
    assert is_graceful_end(end, 0)


def test_subscribing_on_stdio(child):
    child.ask(initialize())
    child.send(notification("notifications/initialized"))
    assert child.ask(legacy("resources/subscribe", {"uri": "note://1"}))["result"] == {}
    assert "result" in child.ask(old_call("touch", {"uri": "note://2"}))
    assert caused_by(child, old_call("touch", {"uri": "note://1"})) == notification(
        UPDATED, {"uri": "note://1"}
    )
    for kind, name, listing in CHANGES:
        changed = caused_by(child, old_call("change", {"kind": kind, "name": name}))
        assert changed == {
            "jsonrpc": "2.0",
            "method": f"notifications/{listing}/list_changed",
        }
    child.ask(legacy("resources/unsubscribe", {"uri": "note://1"}))
    assert "result" in child.ask(old_call("touch", {"uri": "note://1"}))
    assert child.rest() == []


def test_listening_over_http(web):
    wanted = {f"{listing}ListChanged": True for *_, listing in CHANGES} | {
        "resourceSubscriptions": ["note://1"]
    }
    with web.streamed(listen(5, **wanted)) as response:
        assert response.headers["x-accel-buffering"] == "no"
        stream = events(response)
        assert next(stream) == tagged(ACKNOWLEDGED, 5, notifications=wanted)
        for kind, name, listing in CHANGES:
            for remove in False, True:
                web.ask(call("change", {"kind": kind, "name": name, "remove": remove}))
                assert next(stream) == tagged(
                    f"notifications/{listing}/list_changed", 5
                )
                listed = web.ask(request(f"{listing}/list")).json()["result"][listing]
                assert any(name in entry.values() for entry in listed) != remove
        web.ask(call("touch", {"uri": "note://2"}))
        web.ask(call("touch", {"uri": "note://1"}))
        assert next(stream) == tagged(UPDATED, 5, uri="note://1")


def test_the_get_stream_belongs_to_one_session_and_ends_with_it(web):
    mine, other = web.session(), web.session()
    web.ask(legacy("resources/subscribe", {"uri": "note://1"}), mine)
    web.ask(legacy("resources/subscribe", {"uri": "note://2"}), other)
    with (
        web.stream("GET", "/mcp", headers=mine) as replaced,
        web.stream("GET", "/mcp", headers=mine) as response,
    ):
        assert list(events(replaced)) == []
        stream = events(response)
        web.ask(call("touch", {"uri": "note://2"}))
        web.ask(call("touch", {"uri": "note://1"}))
        assert next(stream) == notification(UPDATED, {"uri": "note://1"})

        assert web.delete("/mcp", headers=mine).status_code == 200
        assert list(stream) == []
    assert web.ask(legacy("ping"), mine).status_code == 404
    assert web.get("/mcp", headers=mine).status_code == 404
    assert web.delete("/mcp", headers=mine).status_code == 404
    assert web.ask(legacy("ping"), other).status_code == 200


def test_what_cannot_be_served_is_refused(web):
    assert (web.get("/mcp").status_code, web.delete("/mcp").status_code) == (405, 405)
    assert (
        web.get(
            "/mcp", headers={**web.session(), "Accept": "application/json"}
        ).status_code
        == 406
    )
    assert (
        "session"
        in web.ask(legacy("resources/subscribe", {"uri": "note://1"})).json()["error"][
            "message"
        ]
    )
    assert code_of(web.ask(listen(1), {"Accept": "application/json"}).json()) == -32600
    too_many = [f"note://{id}" for id in range(1001)]
    assert code_of(web.ask(listen(1, resourceSubscriptions=too_many)).json()) == -32602


def test_quiet_streams_are_kept_alive_and_end_in_order_at_shutdown(backend):
    with (
        serving_http(SERVER, env={"MCP_BACKEND": backend, "KEEP_ALIVE": 0.05}) as web,
        web.streamed(listen(5, toolsListChanged=True)) as listening,
        web.stream("GET", "/mcp", headers=web.session()) as standing,
    ):
        streams = listening.iter_lines(), standing.iter_lines()
        assert all(": keep-alive" in lines for lines in streams)
        web.ask(call("terminate"))
        [end], nothing = (
            [json.loads(line[5:]) for line in lines if line[:5] == "data:"]
            for lines in streams
        )
        assert is_graceful_end(end, 5)
        assert (nothing, web.child.wait()) == ([], 0)


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_official_client_sees_a_graceful_end(anyio_backend, transport):
    async with (
        connect(SERVER, transport, anyio_backend) as client,
        client.listen(resource_subscriptions=["note://1"]) as changes,
    ):
        await client.list_tools()
        await client.call_tool("touch", {"uri": "note://1"})
        await client.call_tool("terminate")
        assert [change.uri async for change in changes] == ["note://1"]


@asynccontextmanager
async def listening(client, **interests):
    """Gives what was granted."""
    async with anyio.create_task_group() as group:
        group.start_soon(
            client.request, "subscriptions/listen", {"notifications": interests}
        )
        await anyio.wait_all_tasks_blocked()
        yield client.notifications.pop()["params"]["notifications"]
        group.cancel_scope.cancel()


async def test_a_hidden_resource_cannot_be_watched(server):
    server.resource("vault://key", name="key", scopes=["admin"])(lambda: "secret")
    async with Client(server, principal=Principal("eve")) as client:
        uris = ["vault://key", "note://1", "note://1", "later://maybe"]
        async with listening(
            client, resourceSubscriptions=uris, toolsListChanged=None
        ) as granted:
            assert granted == {"resourceSubscriptions": ["note://1", "later://maybe"]}
    async with Client(
        server, principal=Principal("eve"), revision="2025-11-25"
    ) as client:
        with pytest.raises(RPCError, match="not found"):
            await client.request("resources/subscribe", {"uri": "vault://key"})


async def test_a_resource_that_turns_out_hidden_sends_no_updates(server):
    uris = ["vault://key", "note://1"]
    eve = Principal("eve")
    async with (
        Client(server, principal=eve) as modern,
        Client(server, principal=eve, revision="2025-11-25") as older,
        listening(modern, resourceSubscriptions=uris),
    ):
        for uri in uris:
            await older.request("resources/subscribe", {"uri": uri})
        server.resource("vault://key", name="key", scopes=["admin"])(lambda: "secret")
        for uri in uris:
            await server.notify_resource_updated(uri)
        await anyio.wait_all_tasks_blocked()
    for client in modern, older:
        assert [
            one["params"]["uri"]
            for one in client.notifications
            if one["method"] == UPDATED
        ] == uris[1:]


async def test_a_burst_of_changes_is_one_notification(server):
    async with (
        Client(server) as client,
        listening(client, toolsListChanged=True, resourceSubscriptions=None),
    ):
        for number in range(50):
            server.tool(f"tool_{number}")(lambda: None)
        await anyio.wait_all_tasks_blocked()
        assert [one["method"] for one in client.notifications] == [
            "notifications/tools/list_changed"
        ]


@pytest.mark.parametrize("limit", ["MAX_LISTENERS", "MAX_WATCHED"])
async def test_listeners_are_limited_and_free_their_place(server, monkeypatch, limit):
    monkeypatch.setattr(subscriptions, limit, 1)
    wanted = {"resourceSubscriptions": ["note://1"]}
    async with Client(server) as client:
        for _ in range(2):
            async with listening(client, **wanted):
                with pytest.raises(RPCError) as refusal:
                    await client.request(
                        "subscriptions/listen", {"notifications": wanted}
                    )
                assert refusal.value.code == 503
