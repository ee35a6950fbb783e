"""HTTP servers that are absent, moved, forgetful or broken; and the official SDK."""

import json

import anyio
import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arbormcp import Client, Remote, RPCError
from arbormcp._client.connection import connect
from arbormcp._client.http.events import Events
from arbormcp.client import ConnectionFailed
from tests.client.website import serving
from tests.support import KEY, MODERN, PATIENCE, ROOT, free_port, serving_http

pytestmark = pytest.mark.anyio


async def failure_of(target, **options):
    with pytest.raises(ConnectionFailed) as failed:
        async with Client(target, **options) as client:
            await client.call_tool("pay")
    return failed.value


def calls_to(site):
    return [headers for *_, method, headers in site.visits if method == "tools/call"]


async def test_no_server_and_no_key(url):
    refused = await failure_of(f"http://127.0.0.1:{free_port()}/mcp")
    assert "connection to 127.0.0.1" in str(refused) and not refused.may_have_run
    unknown = await failure_of(url, auth="not-the-right-one")
    assert (unknown.status, unknown.may_have_run) == (401, False)
    assert "/mcp" in str(await failure_of(url.removesuffix("mcp"), auth=KEY))


@pytest.mark.parametrize(
    ("mishap", "words", "may_have_run"),
    [
        (lambda visit: setattr(visit, "close_connection", True), "failed", True),
        (lambda visit: visit.answer(502, b"<html>", "text/html"), "502", True),
        (lambda visit: visit.answer(429), "429", False),
        (lambda visit: visit.answer(200, b"<html>", "text/html"), "text/html", True),
        (lambda visit: visit.answer(200, b"{"), "not MCP", True),
        (
            lambda visit: visit.answer(200, b": hi\n\n", "text/event-stream"),
            "ended",
            True,
        ),
    ],
)
async def test_a_failed_call_is_not_sent_again(mishap, words, may_have_run):
    def respond(visit):
        if visit.method == "tools/call":
            mishap(visit)
        else:
            visit.as_modern_server()

    with serving(respond) as site:
        failure = await failure_of(site.url)
    assert words in str(failure) and failure.may_have_run == may_have_run
    assert len(calls_to(site)) == 1


async def test_a_redirect_is_followed_only_within_the_origin():
    def respond(visit):
        if visit.place == "/mcp":
            visit.answer(307, Location="/mcp/?tenant=a%20b")
        elif visit.place == "/away":
            visit.answer(307, Location=elsewhere.url)
        else:
            visit.as_modern_server()

    with serving(respond) as site, serving(respond) as elsewhere:
        async with Client(Remote(site.url, headers={"X-Key": KEY})) as client:
            assert (await client.call_tool("pay")).text == "done"
        failure = await failure_of(f"{site.origin}/away", auth=KEY)
    paths = [path for _, path, *_ in site.visits]
    assert paths == ["/mcp", *["/mcp/?tenant=a%20b"] * 2, "/away"]
    assert calls_to(site)[0]["X-Key"] == KEY
    assert elsewhere.url in str(failure) and elsewhere.visits == []


async def test_a_forgotten_session_is_begun_again_once():
    begun, ran = [], []

    def respond(visit):
        session = visit.headers.get("Mcp-Session-Id")
        if visit.method == "initialize":
            begun.append(str(len(begun)))
            result = {"protocolVersion": "2025-06-18", "capabilities": {}}
            visit.result(result, Mcp_Session_Id=begun[-1])
        elif session is None:
            visit.answer(400, b"No session.", "text/plain")
        elif visit.method != "tools/call":
            visit.answer(202)
        elif session == "0" or visit.message["params"]["name"] == "never":
            visit.answer(404)
        else:
            ran.append(visit.headers["MCP-Protocol-Version"])
            visit.as_modern_server()

    with serving(respond) as site:
        async with Client(site.url) as client:
            async with anyio.create_task_group() as group:
                for _ in range(3):
                    group.start_soon(client.call_tool, "pay")
            assert (begun, ran) == (["0", "1"], ["2025-06-18"] * 3)
            with pytest.raises(ConnectionFailed, match="ended the session"):
                await client.call_tool("never")
    verb, _, _, headers = site.visits[-1]
    assert (verb, headers["Mcp-Session-Id"]) == ("DELETE", "2")


async def test_any_httpx_auth_works():
    class Exchanging(httpx.Auth):
        requires_response_body = True

        def auth_flow(self, request):
            response = yield request
            if response.status_code == 401:
                issued = yield httpx.Request("POST", f"{issuer.origin}/token")
                request.headers["Authorization"] = issued.json()["token"]
                yield request

    def respond(visit):
        if visit.headers["Authorization"] == "issued":
            visit.as_modern_server()
        else:
            visit.answer(401)

    with (
        serving(respond) as site,
        serving(lambda visit: visit.answer(200, {"token": "issued"})) as issuer,
    ):
        remote = Remote(site.url, auth=Exchanging(), headers={"X-Key": KEY})
        async with Client(remote) as client:
            assert (await client.call_tool("pay")).text == "done"
    assert "X-Key" not in issuer.visits[0][-1]


@given(
    messages=st.lists(st.text(max_size=8), max_size=4),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    size=st.integers(1, 40),
)
def test_events_are_the_same_however_they_are_cut(messages, ending, size):
    text = "\ufeff"
    for number, message in enumerate(messages):
        data = json.dumps(message, ensure_ascii=False)
        text += (
            f"data: [\ndata:{data}]\nid: {number}\n\n: hi\nevent: other\ndata: 1\n\n"
        )
    stream = text.replace("\n", ending).encode()
    events = Events()
    found = []
    for start in range(0, len(stream), size):
        found += events.feed(stream[start : start + size])
    assert [json.loads(one) for one in found] == [[one] for one in messages]
    assert events.last_id == (str(len(messages) - 1) if messages else "")


@pytest.fixture(scope="module")
def official():
    with serving_http(ROOT / "tests/cli/sdk_server.py") as web:
        yield web.url


@pytest.mark.parametrize("revision", [None, "2025-11-25"])
async def test_a_server_of_the_official_sdk(official, revision):
    async with Client(official, revision=revision, answers=["Ada"]) as client:
        assert client.revision == (revision or MODERN)
        assert "add" in [tool.name for tool in await client.list_tools()]
        result = await client.call_tool("add", {"a": 1, "b": 2, "label": "x"})
        assert result.text == "'x' 3\u2028end"
        with pytest.raises(RPCError):
            await client.request("no/such")
        if revision:
            assert (await client.call_tool("greet")).text == "Hello, Ada"


@pytest.mark.parametrize(
    "mishap",
    [
        lambda visit: visit.wfile.write(b"SSH-2.0\r\n\r\n"),
        lambda visit: visit.answer(
            301, Location=f"//ann:hunter2@127.0.0.1{visit.path}"
        ),
        lambda visit: visit.answer(302, Location=visit.path + "#hunter2"),
    ],
    ids=["not HTTP", "moved", "moved within"],
)
async def test_a_key_in_the_url_reaches_no_error_and_no_log(mishap, caplog):
    with serving(mishap) as site:
        failure = await failure_of(f"{site.origin}/s/hunter2-0123456789/mcp?k=hunter2")
    logged = [vars(record) for record in caplog.records]
    assert "hunter2" not in f"{failure} {logged}"


async def test_a_listing_has_a_size_limit():
    def respond(visit):
        if visit.method == "tools/list":
            tools = [{"name": "x" * 400, "inputSchema": {}}]
            visit.result({"tools": tools, "nextCursor": str(len(site.visits))})
        else:
            visit.as_modern_server()

    with serving(respond) as site:
        async with connect(Remote(site.url)) as connection:
            with (
                anyio.fail_after(PATIENCE),
                pytest.raises(ConnectionFailed, match="MiB"),
            ):
                await connection.pages("tools/list", max_bytes=1000)
    assert len(site.visits) == 4
