"""A server that is down, slow, flooding or malformed costs only its own tools."""

import json
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import anyio
import pytest

from arbormcp import Client, Limits, Remote, RPCError, Server, StartupError
from arbormcp.client import BrowserLogin
from arbormcp.retry import Backoff
from tests.client.protected import Provider
from tests.client.website import serving
from tests.gateway.rig import (
    FEATUREFUL_SERVER,
    LEGACY,
    MODERN,
    QUICKLY,
    first_success,
    gateway_of,
    is_running,
    on_one_backend,
    pid_of,
    said,
    scripted,
    scripted_command,
    tool_names,
)
from tests.support import KEY, PATIENCE, free_port, serving_http, suspend, until
from tests.support.fleet import posix_only

pytestmark = pytest.mark.anyio


async def test_a_child_that_dies_is_restarted_and_its_call_is_not():
    async with Client(gateway_of(scripted())) as client:
        first = (await said(client, "up_calls"))["pid"]
        result = await client.call_tool("up_die")
        assert result.is_error
        assert "'up' failed" in result.text and "status 3" in result.text
        assert "may have run, and was not repeated" in result.text
        await first_success(client, "up_calls")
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
        await until(lambda: len(starts.read_text().split()) >= 5)
    times = starts.read_text().split()
    assert float(times[4]) - float(times[3]) >= 0.64


@on_one_backend
async def test_servers_that_are_missing_silent_or_down_cost_no_other(anyio_backend):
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


@on_one_backend
async def test_a_latecomer_announces_its_tools(anyio_backend, tmp_path):
    go = tmp_path / "go"
    async with (
        Client(gateway_of(scripted({"wait for": str(go)}))) as client,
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


EXPIRING = {"tools/list": {"tools": [{"name": "calls"}], "ttlMs": 1000}}


@on_one_backend
async def test_polls_of_an_expired_list_slow_down(anyio_backend):
    began = anyio.current_time()
    async with Client(gateway_of(scripted(EXPIRING))) as client:

        async def was_polled_twice():
            return (await said(client, "up_calls"))["lists"] >= 3

        await until(was_polled_twice)
        assert anyio.current_time() - began >= 1 + 2  # Load can only add to it.


@on_one_backend
async def test_an_expired_list_is_fetched_for_a_listing(anyio_backend, monkeypatch):
    monkeypatch.setattr("arbormcp._gateway.list_sync.POLL_JITTER", 1e12)  # No polls.
    async with Client(gateway_of(scripted(EXPIRING))) as client:

        async def was_fetched_again():
            await client.list_tools()
            return (await said(client, "up_calls"))["lists"] >= 2

        await until(was_fetched_again)


# Unless it waits, a call may reach the old child's pipe. Only POSIX shows it unread.
@pytest.mark.parametrize("waits", [True, pytest.param(False, marks=posix_only)])
async def test_a_child_that_exits_after_each_call_is_started_for_the_next(
    caplog, waits
):
    server, pids = gateway_of(scripted(restart=Backoff(initial_delay=600))), []

    def is_idle():
        return server.status()["servers"]["up"]["state"] == "idle"

    async with Client(server, timeout=PATIENCE) as client:
        for _ in range(4):
            pids.append(await said(client, "up_quit"))
            if waits:
                await until(is_idle)
        await until(lambda: is_idle() and not is_running(pids[-1]))
        assert len({*pids, await pid_of(client)}) == 5
    assert "is down" not in caplog.text


@posix_only
async def test_down_and_back_are_each_logged_once(tmp_path, caplog):
    program, starts = tmp_path / "start", tmp_path / "starts"
    starts.touch()
    script = f'echo >> "{starts}"; test -e "{program}" && exec "$@"; exit 1'
    command = ["sh", "-c", script, "sh", *scripted_command()]
    remote = Remote(command, revision=LEGACY, restart=QUICKLY)
    async with Client(gateway_of(remote)) as client:
        await until(lambda: len(starts.read_text()) > 3)
        program.touch()
        await until(partial(tool_names, client))
        await first_success(client, "up_calls")
    assert (caplog.text.count("up is down"), caplog.text.count("up is back")) == (1, 1)


@on_one_backend
@posix_only
async def test_a_frozen_child_is_replaced_and_one_that_answers_is_not(
    anyio_backend, caplog, hold_time_outs
):
    is_stuck = False
    hold_time_outs(until=lambda: is_stuck)
    server = Server("gateway", limits=Limits(call_timeout=1))
    for name in "frozen", "slow":
        server.mount(scripted(required=True), name)
    async with Client(server) as client:
        frozen = await pid_of(client, "frozen_calls")
        slow = await pid_of(client, "slow_calls")
        suspend(frozen)
        is_stuck = True
        for tool in "slow_hold", "frozen_calls":
            assert "timed out" in (await client.call_tool(tool)).text
        is_stuck = False
        with anyio.fail_after(10 + PATIENCE):
            while is_running(frozen):
                await anyio.sleep(0.1)
        await first_success(client, "frozen_calls")
        assert await pid_of(client, "slow_calls") == slow
    assert caplog.text.count("is down") == caplog.text.count("frozen is back") == 1


async def test_calls_that_wait_for_one_server_leave_room_for_the_others():
    server = Server("gateway", limits=Limits(max_in_flight=10))
    for name in "stuck", "fine":
        server.mount(scripted(required=True), name)
    refusals = []

    async def hold():
        with pytest.raises(RPCError, match="its share of MCP_MAX_IN_FLIGHT") as caught:
            await client.call_tool("stuck_hold")
        refusals.append(caught.value.code)

    async with Client(server) as client, anyio.create_task_group() as group:
        for _ in range(9):
            group.start_soon(hold)
        await until(lambda: len(refusals) == 4)
        assert await pid_of(client, "fine_calls") and set(refusals) == {503}
        group.cancel_scope.cancel()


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


async def test_a_browser_login_is_tried_again_until_it_has_opened_a_window(tmp_path):
    async def says(words):
        with pytest.raises(RPCError) as caught:
            await client.call_tool("up_echo")
        return words in str(caught.value)

    windows, provider = [], Provider()
    provider.metadata = {"code_challenge_methods_supported": []}
    login = BrowserLogin(
        token_file=tmp_path / "tokens.json", open_browser=windows.append, timeout=0.1
    )
    with serving(provider.respond) as site:
        remote = Remote(site.url, auth=login, restart=QUICKLY)
        async with Client(gateway_of(remote)) as client:
            assert await says("does not declare PKCE") and not await says("Restart")
            provider.metadata = {}
            await until(lambda: says("Restart the gateway to sign in again"))
            await anyio.sleep(3 * QUICKLY.max_delay)
    assert len(windows) == 1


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


@on_one_backend
async def test_a_url_that_changes_its_era_is_followed(anyio_backend):

    async def is_listed():
        return await tool_names(client) == [f"up_{web.era}"]

    with ThreadingHTTPServer(("127.0.0.1", 0), OneEra) as web:
        web.era = LEGACY
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        remote = Remote(f"http://127.0.0.1:{web.server_port}/mcp", restart=QUICKLY)
        try:
            async with Client(gateway_of(remote)) as client:
                for web.era in LEGACY, MODERN, LEGACY:
                    await until(is_listed)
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
                    result = await first_success(client, f"{name}_pid")
                    assert int(result.text) == web.child.process.pid
                assert await anext(changes) == ("resource", uri)  # It may have changed.
                await client.call_tool("new_touch", {"uri": uri})
                assert await anext(changes) == ("resource", uri)
