"""Child processes: what they are given, how they may misbehave, and how they end."""

import json
import logging
import os
import signal
import sys
from pathlib import Path

import anyio
import psutil
import pytest

from arbormcp import Client, Error, Remote, RPCError, Server
from arbormcp._client.connection import connect
from arbormcp._client.messages import Handlers
from arbormcp._client.stdio import output
from arbormcp.client import ConnectionFailed
from tests.support import MODERN, PATIENCE, Child, wait_until

pytestmark = pytest.mark.anyio
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def misbehaving(manner="old", **options):
    script = Path(__file__).with_name("misbehaving_server.py")
    return Remote([sys.executable, "-S", script, manner], **options)


def is_running(pid):
    return Path(f"/proc/{pid}").exists()


@pytest.fixture(autouse=True)
def every_log_record(caplog):
    caplog.set_level(logging.INFO, "arbormcp")


@pytest.mark.parametrize(
    ("manner", "revision", "starts"),
    [
        ("modern", MODERN, 1),
        ("slow", MODERN, 1),
        ("old", "2024-11-05", 1),
        ("silent", "2024-11-05", 1),
        ("fragile", "2024-11-05", 2),
    ],
)
async def test_the_era_is_found(caplog, manner, revision, starts):
    async with Client(misbehaving(manner)) as client:
        assert client.revision == revision
        assert (await client.call_tool("count")).text == "1"
    assert caplog.text.count("started") == starts


async def test_a_failed_start_is_one_bare_error(caplog, tmp_path):
    with pytest.raises(ConnectionFailed, match="exited with status 1") as failed:
        await Client(misbehaving("broken")).__aenter__()
    assert "no such database" in failed.value.__notes__[0]
    # Only a supervisor can tell that it died before it read `server/discover`.
    assert caplog.text.count("started") == (1 if os.name == "posix" else 2)
    for remote, error, words in [
        (Remote(["no-such-program"]), ConnectionFailed, "no-such-program could not"),
        (misbehaving(cwd=tmp_path / "gone"), ConnectionFailed, "no directory"),
        (misbehaving("future"), RPCError, "Too old"),
        (misbehaving(revision=MODERN), ConnectionFailed, "does not speak"),
    ]:
        with pytest.raises(error, match=words):
            await Client(remote).__aenter__()
    with pytest.raises(TimeoutError):
        await Client(misbehaving("mute"), connect_timeout=0.2).__aenter__()


async def test_noise_is_logged_without_secrets_and_costs_no_call(caplog):
    async with Client(
        misbehaving(env={"SERVICE_PAT": "plain-looking-value"})
    ) as client:
        assert (await client.call_tool("noise")).text == "1"
        pong = json.loads((await client.call_tool("ping")).text)
        assert pong == {"jsonrpc": "2.0", "id": "p", "result": {}}
    assert "wrote to stdout: INFO: password=[REDACTED]" in caplog.text
    assert "key [REDACTED]" in caplog.text
    assert "hunter2" not in caplog.text and "plain-looking" not in caplog.text


@pytest.mark.parametrize("name", ["1password", "auth"])
async def test_a_child_that_is_named_like_a_secret_has_a_log_to_read(caplog, name):
    caplog.set_level(logging.INFO, "client")
    gateway = Server("gateway")
    gateway.mount(misbehaving(), name)
    async with Client(gateway) as client:
        await client.list_tools()
    assert f"`{name}`: started" in caplog.text


async def test_a_flood_is_bounded(caplog):
    heard = []

    async def slow_at_first(progress):
        if not heard:
            await client.call_tool("count")  # Answered only after the flood.
        heard.append(progress)

    async with Client(misbehaving()) as client:
        assert (await client.call_tool("flood", on_progress=slow_at_first)).text == "1"
    assert len(heard) == 10_001
    assert len(caplog.records) < 10_000 and len(caplog.text) < 2_000_000
    assert "were not logged" in caplog.text


async def test_a_malformed_reply_fails_its_call_alone(monkeypatch):
    monkeypatch.setattr(output, "MAX_MESSAGE_BYTES", 100_000)
    replies = [
        '{"jsonrpc":"2.0","id":ID,"result":[]}',
        '{"jsonrpc":"2.0","id":ID,"result":{"content":5}}',
        '{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"smell"}]}}',
        '{"jsonrpc":"2.0","id":ID,"result":{"resultType":"input_required"}}',
        '{"jsonrpc":"2.0","id":ID,"error":"no"}',
        '{"jsonrpc":"2.0","id":ID}',
        '{"result":{"content":NaN],"jsonrpc":"2.0","id":ID}',
        '{"result":{"id":1,"x":"' + "x" * 200_000 + '"},"jsonrpc":"2.0","id":ID}',
        '{"jsonrpc":"2.0","id":ID,"result":{"content":[}}',
        '{"jsonrpc":"2.0","id":ID,"result":' + "[" * 5000 + "]" * 5000 + "}",
    ]
    async with Client(misbehaving(), timeout=10) as client:
        for line in replies:
            with pytest.raises(ConnectionFailed, match="not MCP"):
                await client.call_tool("raw", {"line": line})
        with pytest.raises(ConnectionFailed, match="circle"):
            await client.list_tools()
        assert (await client.call_tool("count")).text == str(len(replies) + 1)


async def test_a_withdrawn_question_is_cancelled():
    withdrawn = anyio.Event()

    async def on_question(method, params):
        try:  # It may be withdrawn before `notify` has returned.
            await connection.notify("asked")
            await anyio.sleep_forever()
        finally:
            withdrawn.set()

    async def go_on():
        await withdrawn.wait()
        await connection.notify("withdrawn")

    async with connect(misbehaving()) as connection:
        connection.group.start_soon(go_on)
        params = {"name": "withdraw", "arguments": {}}
        handlers = Handlers(on_question=on_question)
        result = await connection.request("tools/call", params, handlers)
    assert result == b'{"content": [{"type": "text", "text": "1"}]}'


async def test_a_subscription_that_the_server_cancels_ends_after_its_changes():
    with anyio.fail_after(PATIENCE):
        async with Client(misbehaving("modern")) as client, client.listen() as changes:
            assert [change.kind async for change in changes] == ["tools"]


async def test_a_resource_that_the_server_will_not_announce_is_named():
    async with Client(misbehaving("modern")) as client:
        with pytest.raises(Error, match="changes to row://2"):
            await client.listen(["row://1", "row://2"]).__aenter__()


async def test_calls_past_the_concurrency_wait_unsent():
    async with Client(misbehaving(concurrency=1)) as client:
        async with anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "hold")
            await anyio.wait_all_tasks_blocked()
            with pytest.raises(TimeoutError):
                await client.call_tool("count", timeout=0.1)
            group.cancel_scope.cancel()
        assert (await client.call_tool("count")).text == "2"


@on_linux
async def test_a_child_gets_only_its_own_and_its_death_fails_every_call(
    command, monkeypatch, tmp_path
):
    monkeypatch.setenv("MCP_API_KEY", "the-callers-own-key")
    monkeypatch.setenv("CLOUD_SECRET", "the-callers-own-key")
    failures = []

    async def call(name, arguments):
        with pytest.raises(ConnectionFailed, match="exited with status 137") as failed:
            await client.call_tool(name, arguments)
        failures.append(failed.value.may_have_run)

    async with Client(Remote(command, env={"OWN": "1"}, cwd=tmp_path)) as client:
        seen = (await client.call_tool("surroundings")).structured_content
        assert (seen["cwd"], seen["env"]["OWN"]) == (str(tmp_path), "1")
        assert seen["env"]["PATH"] == os.environ["PATH"]
        assert "the-callers-own-key" not in seen["env"].values()
        assert os.getpgid(seen["pid"]) == seen["pid"]

        async with anyio.create_task_group() as group:
            group.start_soon(call, "wait", {"label": "a"})
            await client.call_tool("happened", {"event": "a began"})
            await call("die", {})
        await call("echo", {"text": "late"})
    assert failures == [True, True, False]


@on_linux
async def test_a_cancelled_client_ends_a_child_that_will_not_go(caplog):
    with anyio.CancelScope() as scope:
        async with Client(misbehaving()) as client:
            pid = int((await client.call_tool("stubborn")).text)
            scope.cancel()
            await anyio.sleep_forever()
    assert not is_running(pid)
    assert "TERM" in caplog.text


@on_linux
async def test_a_frozen_child_can_be_killed_at_once():
    async with connect(misbehaving()) as connection:
        await connection.request("tools/call", {"name": "stubborn", "arguments": {}})
        connection.transport.kill()
        await connection.wait_ended()
        assert connection.exit_status == 128 + signal.SIGKILL


HOLD = """
import sys, anyio
from arbormcp import Client

async def main():
    async with Client(sys.argv[1:]) as client:
        result = await client.call_tool("breed")
        print(result.structured_content, flush=True)
        assert "httpx" not in sys.modules
        await anyio.sleep(60)

anyio.run(main)
"""


@on_linux
def test_no_descendant_outlives_a_killed_client(command):
    with Child("-c", HOLD, *command) as holder:
        pids = holder.receive()
        assert len(pids) == 3 and all(map(is_running, pids))
        assert holder.process.poll() is None
        holder.process.kill()
        wait_until(lambda: not any(map(is_running, pids)), "the family to end")


def test_a_server_loads_no_client():
    check = "import sys, arbormcp; print(int('arbormcp._client' in sys.modules))"
    with Child("-c", check) as child:
        assert child.receive() == 0


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("python server.py", {}, "as a list"),
        ("http://127.0.0.1:99999/mcp", {}, "Write a URL"),
        ([], {}, "empty"),
        (["server", 5], {}, "string or a path"),
        (["server"], {"env": {"PORT": 80}}, "PORT"),
        (["server"], {"auth": "key"}, "env="),
        (["server"], {"concurrency": 0}, "1 or more"),
        (["server"], {"revision": "latest"}, MODERN),
        ("http://127.0.0.1/mcp", {"cwd": "."}, "with a command"),
        ("http://127.0.0.1/mcp", {"auth": " "}, "empty"),
        ("http://127.0.0.1/mcp", {"headers": {"A": "b\r\nC: d"}}, "one line"),
    ],
)
def test_a_wrong_remote_is_refused(target, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Remote(target, **options)


def test_a_repr_holds_no_secret():
    remote = Remote("https://ada:pass@127.0.0.1:9/s3cret?key=k", headers={"Key": "k"})
    assert repr(remote) == "<Remote 127.0.0.1:9>"
    assert repr(Remote(["/bin/serve", "--key=k"], env={"A": "k"})) == "<Remote serve>"


async def test_a_request_with_unreadable_params_is_refused_and_not_left_waiting():
    async with Client(misbehaving()) as client:
        result = await client.call_tool("ping", {"params": [1]}, timeout=10)
    assert json.loads(result.text)["error"]["code"] == -32602


@on_linux
@pytest.mark.parametrize("anyio_backend", [("asyncio", {"use_uvloop": True})])
async def test_only_the_server_holds_its_output_open():
    """Or its exit would go unseen, and the next call be written to nobody."""

    def descriptors(pid):
        return {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}

    before = set(psutil.Process().children())
    async with Client(misbehaving("modern")):
        [supervisor] = set(psutil.Process().children()) - before
        [server] = supervisor.children()
        assert os.readlink(f"/proc/{server.pid}/fd/1") not in descriptors(
            supervisor.pid
        )
