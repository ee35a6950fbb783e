"""Several workers behind one socket."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support import (
    Child,
    call,
    free_port,
    legacy,
    request,
    serving_http,
    suspend,
    text_of,
    wait_until,
)
from tests.support.fleet import (
    SERVER,
    TASKS,
    assert_needs_store,
    posix_only,
    reported,
    start_task,
    task_when,
)

pytestmark = posix_only

# In a process group of its own, as under a terminal; and elsewhere than it was started.
LEADER = f"""
import os, runpy
server = runpy.run_path({os.path.relpath(SERVER)!r})["server"]
if "ARBORMCP_WORKER" not in os.environ:
    os.setpgid(0, 0)
os.chdir("/")
server.run()
"""


@contextmanager
def two_workers(**env):
    with serving_http("-c", LEADER, env={"MCP_WORKERS": 2, **env}) as web:
        wait_until(lambda: len(reported(web.child, "ready")) == 2, "both workers")
        web.headers["Connection"] = "close"
        web.get("/healthz")  # ends the connection that is already open
        yield web


@contextmanager
def frozen(pid):
    suspend(pid)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def ended(pid):
    state = subprocess.run(
        ["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True
    ).stdout
    return state.strip()[:1] in ("", "Z")


def refuses(port):
    with (
        suppress(ConnectionRefusedError),
        socket.create_connection(("127.0.0.1", port)),
    ):
        return False
    return True


def test_workers_share_a_key_and_say_what_needs_a_store():
    with two_workers() as web:
        first, second = reported(web.child, "ready")
        with frozen(first):
            session = web.session(capabilities={"elicitation": {}})
        with frozen(second):
            assert text_of(
                web.ask(legacy("tools/call", {"name": "pid"}), session).json()
            ) == str(first)
        assert text_of(web.ask(call("inheritance")).json()) == "[] []"
        assert_needs_store(web.ask(call("work", capabilities=TASKS)))
        assert_needs_store(
            web.ask(request("subscriptions/listen", {"notifications": {}}))
        )
        assert_needs_store(web.ask(legacy("tools/call", {"name": "greet"}), session))
        assert_needs_store(
            web.ask(legacy("resources/subscribe", {"uri": "a://b"}), session)
        )


@pytest.mark.parametrize("how", ["SIGTERM", "Ctrl-C", "SIGKILL"])
def test_every_worker_drains_when_the_parent_ends(how, tmp_path):
    with (
        two_workers(MCP_BACKEND="trio" if how == "Ctrl-C" else "") as web,
        ThreadPoolExecutor() as pool,
    ):
        slow = pool.submit(web.ask, call("work", {"until": str(tmp_path / "go")}))
        web.child.logged("<work began>")
        if how == "Ctrl-C":
            os.killpg(web.child.process.pid, signal.SIGINT)
        else:
            web.child.process.send_signal(getattr(signal, how))
        wait_until(lambda: refuses(web.port), "the port to close")
        (tmp_path / "go").touch()
        assert text_of(slow.result().json()) == "work"
        assert web.child.wait() == (-signal.SIGKILL if how == "SIGKILL" else 0)
        workers = reported(web.child, "ready")
        wait_until(lambda: all(map(ended, workers)), "the workers to end")
        assert sorted(reported(web.child, "stopped")) == sorted(workers)


def test_a_second_signal_ends_everything_at_once():
    with two_workers(MCP_GRACE_PERIOD=100) as web, ThreadPoolExecutor() as pool:
        blocked = pool.submit(web.ask, call("block"))
        web.child.logged("<block began>")
        web.child.process.terminate()
        web.child.logged("<stopped")
        web.child.process.terminate()
        assert web.child.wait() == 128 + signal.SIGTERM
        assert isinstance(blocked.exception(), httpx.TransportError)


def test_a_dead_worker_is_replaced_with_growing_pauses(tmp_path):
    with two_workers(POISON=tmp_path / "poison") as web:
        first, second = reported(web.child, "ready")
        for one, other in (
            (first, second),
            (second, first),
        ):  # to die before serving would be a failed start
            with frozen(other):
                assert text_of(web.ask(call("pid")).json()) == str(one)
        (tmp_path / "poison").touch()
        os.kill(first, signal.SIGKILL)
        web.child.logged("(status 1); replacing it in 0.5 s")
        assert text_of(web.ask(call("pid")).json()) == str(second)
        (tmp_path / "poison").unlink()
        wait_until(lambda: len(reported(web.child, "ready")) == 3, "a replacement")
        with frozen(second):
            assert text_of(web.ask(call("pid")).json()) == str(
                reported(web.child, "ready")[2]
            )


def test_workers_save_their_unfinished_tasks_as_failed(redis):
    with two_workers(MCP_STORE_URL=redis.url, MCP_GRACE_PERIOD=0.2) as web:
        id = start_task(web, seconds=100)
        web.child.logged("<work in")
        os.kill(reported(web.child, "work in")[0], signal.SIGTERM)
        web.child.logged("<stopped")
        assert "shut down" in task_when(web, id, "failed")["error"]["message"]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"POISON": SERVER}, "A worker failed to start"),
        ({"MCP_AUTH_DISABLED": ""}, "HTTP needs authentication"),
        ({"MCP_CALLS_PER_MINUTE": 5}, "needs MCP_STORE_URL"),
    ],
)
def test_a_failed_first_start_ends_everything(env, message):
    base = {
        "MCP_TRANSPORT": "http",
        "MCP_HTTP_HOST": "127.0.0.1",
        "PORT": free_port(),
        "MCP_WORKERS": 2,
    }
    with Child(SERVER, env={**base, "MCP_AUTH_DISABLED": "true", **env}) as child:
        assert child.wait() == 1
        assert message in child.stderr.splitlines()[-1]
        assert refuses(base["PORT"])
