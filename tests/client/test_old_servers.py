"""Servers from before 2026-07-28: their sessions, their streams, and HTTP+SSE."""

import json
import queue
from contextlib import contextmanager
from itertools import count

import anyio
import pytest

from arbormcp import Client, Error, Remote, RPCError, Server
from arbormcp.client import Change, ConnectionFailed
from tests.client.website import DONE, serving
from tests.support import KEY, PATIENCE, ROOT, serving_http, until

pytestmark = pytest.mark.anyio

INITIALIZED = {
    "protocolVersion": "2025-06-18",
    "capabilities": {"resources": {"subscribe": True}},
}


def event(**message):
    return f"data: {json.dumps({'jsonrpc': '2.0', **message})}\n\n"


def updated(uri):
    return event(method="notifications/resources/updated", params={"uri": uri})


@contextmanager
def with_sessions(on_call=lambda visit: visit.result(DONE), unknown=404):
    """It knows `site.sessions`, and streams what is put in `site.said`."""
    numbers = count()

    def respond(visit):
        if visit.method == "initialize":
            site.sessions.append(str(next(numbers)))
            visit.result(INITIALIZED, Mcp_Session_Id=site.sessions[-1])
        elif visit.headers.get("Mcp-Session-Id") not in site.sessions:
            refusal = {"code": -32000, "message": "Bad Request"}
            visit.answer(unknown, {"jsonrpc": "2.0", "id": None, "error": refusal})
        elif visit.command == "GET":
            visit.stream(site.said)
        elif visit.method == "tools/call":
            site.calls += 1
            on_call(visit)
        elif visit.method == "tools/list":
            visit.result({"tools": [], "nextCursor": ""})
        elif "id" in visit.message:
            visit.result({})
        else:
            visit.answer(202)

    with serving(respond) as site:
        site.sessions, site.calls, site.said = [], 0, queue.Queue()
        try:
            yield site
        finally:
            site.said.put(None)


async def next_of(changes):
    with anyio.fail_after(PATIENCE):
        return await anext(changes)


@pytest.mark.parametrize("unknown", [400, 404])
async def test_a_forgotten_session_is_begun_again_for_a_call_or_a_listener(unknown):
    with with_sessions(unknown=unknown) as site:
        async with Client(site.url) as client:
            site.sessions.clear()
            assert (await client.call_tool("pay")).text == "done"
            site.sessions.clear()
            async with client.listen(["row://1"]) as changes:
                site.said.put(updated("row://1"))
                assert await next_of(changes) == Change("resource", "row://1")
    assert site.calls == 1


@pytest.mark.parametrize("status", [400, 404])
async def test_a_tools_own_error_is_not_taken_for_a_forgotten_session(status):
    with with_sessions(lambda visit: visit.error(-32002, status)) as site:
        async with Client(site.url) as client:
            with pytest.raises(RPCError):
                await client.call_tool("pay")
    assert (site.calls, site.sessions) == (1, ["0"])


async def test_a_question_is_refused_when_its_calls_stream_is_cut():
    """Or the server, to which that is no cancellation, would wait for an answer."""
    said, replies = queue.Queue(), []
    said.put(event(id="q", method="sampling/createMessage", params={}))

    async def ponder(question):
        said.put(None)
        await anyio.sleep_forever()

    with with_sessions(lambda visit: visit.stream(said)) as site:
        respond = site.respond

        def note_replies(visit):
            if visit.message.get("id") != "q":
                return respond(visit)
            replies.append(visit.message)
            visit.answer(202)

        site.respond = note_replies
        async with Client(site.url, answers=ponder) as client:
            with pytest.raises(ConnectionFailed, match="ended the stream"):
                await client.call_tool("pay")
            await until(lambda: replies)
    assert replies[0]["error"]["message"] == "The client has no answer."


async def test_an_empty_cursor_ends_a_list():
    with with_sessions() as site:
        async with Client(site.url) as client:
            assert await client.list_tools() == []


async def test_a_listener_hears_its_resources_and_their_parts_only():
    uris = ["row://10", "row://1/notes", "file:///my%20notes.md", "row://1"]
    with with_sessions() as site:
        async with (
            Client(site.url) as client,
            client.listen(["row://1", "file:///my notes.md"]) as changes,
        ):
            for uri in uris:
                site.said.put(updated(uri))
            assert [(await next_of(changes)).uri for _ in uris[1:]] == uris[1:]


async def test_a_stream_that_cannot_be_resumed_ends_its_listeners():
    with with_sessions() as site:
        async with Client(site.url) as client:
            async with client.listen(["row://1"]) as changes:
                site.said.put("retry: 1\n\n")
                site.said.put(None)
                with pytest.raises(ConnectionFailed, match="ended its stream"):
                    await next_of(changes)
            async with client.listen(["row://1"]) as changes:
                site.said.put(updated("row://1"))
                assert (await next_of(changes)).uri == "row://1"


async def test_a_server_with_no_stream_cannot_be_listened_to():
    with with_sessions() as site:
        respond = site.respond
        site.respond = lambda visit: (
            visit.answer(405) if visit.command == "GET" else respond(visit)
        )
        async with Client(site.url) as client:
            with pytest.raises(Error, match="does not announce changes to row://1"):
                await client.listen(["row://1"]).__aenter__()


async def test_a_stream_whose_heartbeat_stops_ends_its_listeners(monkeypatch):
    monkeypatch.setattr("arbormcp._client.http.events.MIN_HEARTBEAT_SECONDS", 0)
    monkeypatch.setattr("arbormcp._client.http.events.MIN_SILENCE_SECONDS", 0.1)
    with with_sessions() as site:
        async with Client(site.url) as client, client.listen(["row://1"]) as changes:
            site.said.put(": still here\n\n")
            with pytest.raises(ConnectionFailed, match="silent"):
                await next_of(changes)


@contextmanager
def with_http_sse(endpoint="/messages?s=1", refusal=405):
    def respond(visit):
        id, name = visit.message.get("id"), visit.message.get("params", {}).get("name")
        if visit.command == "GET":
            said.put(f"event: endpoint\ndata: {endpoint}\n\n")
            return visit.stream(said)
        if visit.place != "/messages":
            error = {"code": -32000, "message": "No such session."}
            return visit.answer(refusal, {"jsonrpc": "2.0", "id": None, "error": error})
        site.posted.put(visit.message)
        if visit.method == "initialize":
            said.put(event(id=id, result={"protocolVersion": "2024-11-05"}))
        elif name == "ask":
            site.asking = id
            said.put(event(id="q", method="elicitation/create", params={}))
        elif id == "q":
            said.put(event(id=site.asking, result=DONE))
        elif name == "pay":
            progress = {"progressToken": id, "progress": 1}
            said.put(event(method="notifications/progress", params=progress))
            said.put(event(id=id, result=DONE))
        elif name == "die":
            said.put(None)
        return visit.answer(202)

    said = queue.Queue()
    with serving(respond) as site:
        site.posted = queue.Queue()
        try:
            yield site
        finally:
            said.put(None)


@pytest.mark.parametrize("refusal", [400, 404, 405])
async def test_a_server_with_only_http_sse_is_found(refusal):
    heard = []
    with with_http_sse(refusal=refusal) as site:
        async with Client(site.url, auth=KEY, answers=[True]) as client:
            assert client.revision == "2024-11-05"
            result = await client.call_tool("pay", on_progress=heard.append)
            assert (result.text, heard) == ("done", [(1, None, None)])
            assert (await client.call_tool("ask")).text == "done"
    assert {headers["Authorization"] for *_, headers in site.visits} == {
        f"Bearer {KEY}"
    }


async def test_http_sse_cancels_a_call_and_ends_with_its_stream():
    def next_method():
        return site.posted.get(timeout=PATIENCE)["method"]

    with with_http_sse() as site:
        async with Client(site.url) as client:
            async with anyio.create_task_group() as group:
                group.start_soon(client.call_tool, "hold")
                while await anyio.to_thread.run_sync(next_method) != "tools/call":
                    pass
                group.cancel_scope.cancel()
            method = await anyio.to_thread.run_sync(next_method)
            assert method == "notifications/cancelled"
            for name, may_have_run in [("die", True), ("pay", False)]:
                with pytest.raises(ConnectionFailed, match="ended") as failed:
                    await client.call_tool(name)
                assert failed.value.may_have_run == may_have_run


async def test_http_sse_sends_nothing_to_another_origin():
    with (
        serving(lambda visit: visit.answer(202)) as elsewhere,
        with_http_sse(f"{elsewhere.origin}/messages") as site,
        pytest.raises(ConnectionFailed, match="outside its own origin"),
    ):
        await Client(Remote(site.url, auth=KEY)).__aenter__()
    assert elsewhere.visits == []


SDK_ON_SSE = """
import os, uvicorn
from tests.cli.sdk_server import server
uvicorn.run(server.sse_app(), host="127.0.0.1", port=int(os.environ["PORT"]))
"""


@pytest.fixture(scope="module")
def sdk_on_sse():
    with serving_http("-c", SDK_ON_SSE, env={"PYTHONPATH": ROOT}) as web:
        yield f"http://127.0.0.1:{web.port}/sse"


async def test_the_official_sdk_on_http_sse_directly_and_mounted(sdk_on_sse):
    gateway = Server("gateway")
    gateway.mount(Remote(sdk_on_sse, required=True))
    for target in (sdk_on_sse, gateway):
        async with Client(target, answers=["Ada"]) as client:
            assert (await client.call_tool("greet")).text == "Hello, Ada"
