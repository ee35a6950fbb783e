"""A server that is down, slow, flooding or malformed costs only its own tools."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import anyio
import pytest

from arbormcp import Client, Remote, RPCError, Server, StartupError
from arbormcp._gateway import list_sync as lists
from arbormcp.client import BrowserLogin
from arbormcp.retry import Backoff
from tests.gateway.rig import (
    FEATUREFUL_SERVER,
    LEGACY,
    MODERN,
    QUICKLY,
    eventually,
    gateway_of,
    is_running,
    said,
    scripted,
    tool_names,
)
from tests.support import KEY, PATIENCE, free_port, serving_http

pytestmark = pytest.mark.anyio


async def back(client, tool, arguments=None):
    """The first result that is no error."""

    async def works():
        result = await client.call_tool(tool, arguments)
        return not result.is_error and result

    return await eventually(works)


async def test_a_child_that_dies_is_restarted_and_its_call_is_not():
    async with Client(gateway_of(scripted())) as client:
        first = (await said(client, "up_calls"))["pid"]
        result = await client.call_tool("up_die")
        assert result.is_error
        assert "'up' failed" in result.text and "status 3" in result.text
        assert "may have run, and was not repeated" in result.text
        await back(client, "up_calls")
        second = await said(client, "up_calls")
        assert second["pid"] != first and second["calls"] == []
    assert not is_running(second["pid"])


async def test_while_a_child_is_down_its_tools_stay_listed_and_fail_at_once():
    remote = scripted(restart=Backoff(initial_delay=600))
    async with Client(gateway_of(remote), timeout=PATIENCE) as client:
        await client.call_tool("up_die")
        assert "up_calls" in await tool_names(client)
        text = (await client.call_tool("up_calls")).text
        assert "'up' failed" in text and "did not run" in text


async def test_restarts_slow_down(tmp_path):
    starts = tmp_path / "starts"
    starts.touch()
    note = "import sys, time; print(time.time(), file=open(sys.argv[1], 'a'))"
    backoff = Backoff(initial_delay=0.01, multiplier=4, max_retries=1, jitter=0)
    command = [sys.executable, "-S", "-c", note, starts]
    async with gateway_of(Remote(command, revision=LEGACY, restart=backoff)).running():
        with anyio.fail_after(PATIENCE):
            while len(times := starts.read_text().split()) < 5:
                await anyio.sleep(0.02)
    assert float(times[4]) - float(times[3]) >= 0.64


async def test_servers_that_are_missing_silent_or_down_cost_no_other(monkeypatch):
    monkeypatch.setattr(lists, "START_PATIENCE", 0.2)
    server = Server("gateway")
    server.mount(Remote(["no-such-program-anywhere"]), "missing")
    server.mount(scripted({"initialize": "silence"}), "silent")
    server.mount(scripted({"tools/list": {"tools": 3}}), "broken")
    server.mount(Remote(f"http://127.0.0.1:{free_port()}/mcp"), "down")
    server.mount(scripted({"resources/list": "silence"}), "up")
    async with Client(server, timeout=PATIENCE) as client:
        await said(client, "up_calls")
        assert all(name.startswith("up_") for name in await tool_names(client))
        assert await client.list_resources() == []
        for name, words in [
            ("missing", "could not be started"),
            ("broken", "is not MCP"),
            ("down", "127.0.0.1"),
        ]:
            with pytest.raises(RPCError, match=f"'{name}' has not listed.*{words}"):
                await client.call_tool(f"{name}_tool")


async def test_a_latecomer_announces_its_tools(monkeypatch, tmp_path, revision):
    go = tmp_path / "go"
    monkeypatch.setattr(lists, "START_PATIENCE", 0)
    async with (
        Client(
            gateway_of(scripted({"wait for": str(go)})), revision=revision
        ) as client,
        client.listen() as changes,
    ):
        assert await tool_names(client) == []
        go.touch()
        with anyio.fail_after(PATIENCE):
            assert (await anext(changes)).kind == "tools"
        assert "up_calls" in await tool_names(client)


async def test_a_required_server_fails_the_start():
    server = gateway_of(Remote(["no-such-program-anywhere"], required=True))
    with pytest.raises(StartupError, match=r"'up' is required\..*could not be started"):
        async with server.running():
            pass


async def test_a_bad_entry_is_left_out_and_the_rest_stay():
    deep = {}
    for _ in range(60):
        deep = {"properties": {"a": deep}}
    tools = [
        7,
        {"inputSchema": {}},
        {"name": "array", "inputSchema": {"type": "array"}},
        {"name": "required", "inputSchema": {"required": True}},
        {"name": "deep", "inputSchema": deep},
        {"name": "hints", "annotations": {"readOnlyHint": "false"}},
        {"name": "header", "inputSchema": {"x-mcp-header": "a b"}},
        {"name": "x" * 300},
        {"name": "task", "execution": {"taskSupport": "required"}},
        {"name": "calls", "description": None, "icons": [{"src": "javascript:1"}]},
    ]
    async with Client(gateway_of(scripted({"tools/list": {"tools": tools}}))) as client:
        assert (await client.request("tools/list"))["tools"] == [
            {"name": "up_calls", "inputSchema": {"type": "object"}}
        ]


async def test_a_malformed_result_fails_only_its_call(revision):
    async with Client(gateway_of(scripted()), revision=revision) as client:
        for reply in [
            {"result": {}},
            {"result": []},
            {"result": {"content": "text"}},
            {"result": {"content": [1]}},
            {"result": {"content": [], "isError": "no"}},
            {"result": {"content": [], "_meta": 1}},
            {"error": {"code": "bad"}},
        ]:
            result = await client.call_tool("up_answer", reply)
            assert result.is_error, reply
            assert "'up' failed" in result.text and "is not MCP" in result.text
        assert len((await said(client, "up_calls"))["calls"]) == 7


async def test_a_flood_of_changes_is_not_a_flood_of_fetches():
    async with Client(gateway_of(scripted())) as client:
        await said(client, "up_flood")
        await client.list_tools()
        assert (await said(client, "up_calls"))["lists"] < 20


async def test_a_list_with_a_lifetime_is_fetched_again(monkeypatch):
    monkeypatch.setattr(lists, "PAUSE_SECONDS", 0.01)
    listing = {"tools": [{"name": "calls"}], "ttlMs": 10}
    async with Client(gateway_of(scripted({"tools/list": listing}))) as client:

        async def was_fetched_again():
            return (await said(client, "up_calls"))["lists"] > 2

        await eventually(was_fetched_again)


async def test_a_child_gets_only_the_environment_meant_for_it(monkeypatch):
    monkeypatch.setenv("MCP_API_KEY", KEY)
    monkeypatch.setenv("CLOUD_SECRET", "the gateway's own")
    server = Server("gateway")
    server.mount(scripted(env={"ONE": "1"}), "one")
    server.mount(scripted(env={"OTHER": "2"}), "other")
    async with Client(server) as client:
        names = set(await said(client, "one_environment"))
    assert names >= {"ONE", "PATH"}
    assert not names & {"OTHER", "MCP_API_KEY", "CLOUD_SECRET"}


async def test_the_servers_401_is_not_the_callers(url):
    async with Client(gateway_of(Remote(url, auth="a-wrong-key-0123456789"))) as client:
        with pytest.raises(RPCError, match="401 Unauthorized") as caught:
            await client.call_tool("up_echo")
        assert caught.value.code == -32602 and "wrong-key" not in str(caught.value)


async def test_a_failed_browser_login_is_not_tried_again(url, tmp_path):
    attempts = []

    class Counted(BrowserLogin):
        def async_auth_flow(self, request):
            attempts.append(request)
            return super().async_auth_flow(request)

    login = Counted(token_file=tmp_path / "tokens.json")
    async with Client(gateway_of(Remote(url, auth=login, restart=QUICKLY))) as client:
        with pytest.raises(RPCError, match="Restart the gateway to sign in again"):
            await client.call_tool("up_echo")
        await anyio.sleep(3 * QUICKLY.max_delay)
    assert len(attempts) == 1


class OneEra(BaseHTTPRequestHandler):
    """Speaks only its server's `era`, and has one tool, named for that."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        era, about = self.server.era, {"capabilities": {"tools": {}}}
        results = {
            "initialize": {"protocolVersion": era, **about},
            "server/discover": {"supportedVersions": [era], **about},
            "tools/list": {"tools": [{"name": era}], "ttlMs": 10},
        }
        reply = {"error": {"code": -32601, "message": "Method not found"}}
        if message["method"] in results:
            reply = {"result": results[message["method"]]}
        is_ours = self.headers.get("mcp-protocol-version", LEGACY) == era
        body = json.dumps({"jsonrpc": "2.0", "id": message.get("id"), **reply})
        self.send_response(200 if is_ours else 400)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode() if is_ours else b"")


async def test_a_url_that_changes_its_era_is_followed(monkeypatch):
    monkeypatch.setattr(lists, "PAUSE_SECONDS", 0.01)

    async def is_listed():
        return await tool_names(client) == [f"up_{web.era}"]

    with ThreadingHTTPServer(("127.0.0.1", 0), OneEra) as web:
        web.era = LEGACY
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        remote = Remote(f"http://127.0.0.1:{web.server_port}/mcp", restart=QUICKLY)
        try:
            async with Client(gateway_of(remote)) as client:
                for web.era in LEGACY, MODERN, LEGACY:
                    await eventually(is_listed)
        finally:
            web.shutdown()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_server_at_a_url_is_found_again_with_its_subscriptions(anyio_backend):
    port, uri = free_port(), f"note://{uuid4().hex}"
    url, server = f"http://127.0.0.1:{port}/mcp", Server("gateway")
    old = Remote(url, auth=KEY, revision=LEGACY, restart=QUICKLY, required=True)
    server.mount(old, "old")
    server.mount(Remote(url, auth=KEY, restart=QUICKLY, required=True), "new")
    with serving_http(FEATUREFUL_SERVER, port=port) as web:
        async with Client(server) as client, client.listen([uri]) as changes:
            web.child.process.kill()
            web.child.wait()
            for name in "old", "new":
                result = await client.call_tool(f"{name}_pid")
                assert f"'{name}' failed" in result.text
            with (
                serving_http(FEATUREFUL_SERVER, port=port) as web,
                anyio.fail_after(PATIENCE),
            ):
                for name in "old", "new":
                    result = await back(client, f"{name}_pid")
                    assert int(result.text) == web.child.process.pid
                assert await anext(changes) == ("resource", uri)  # It may have changed.
                await client.call_tool("new_touch", {"uri": uri})
                assert await anext(changes) == ("resource", uri)
