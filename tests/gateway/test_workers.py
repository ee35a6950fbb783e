"""Several workers do not split what a mounted server keeps between calls."""

import json
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.config.rig import bearer, key_table
from tests.support import Web, call, serving_http, suspend, text_of, wait_until
from tests.support.commands import RUN, write
from tests.support.fleet import HOSTS, posix_only
from tests.support.workers import on_each_worker

pytestmark = posix_only

COUNTING = Path(__file__).with_name("counting_server.py")
COMMAND = [sys.executable, str(COUNTING)]
OLD = 'revision = "2025-11-25"\n'
TABLE = (
    f"[servers.a]\ncommand = {json.dumps(sys.executable)}\n"
    f"args = [{json.dumps(str(COUNTING))}]\n"
)
WORKERS = 3
ALONE = f"One worker serves in place of {WORKERS}"
RELOADED = r"Re(?:loaded|placed) \d workers|The reload failed|A new worker failed"
PROGRAM = f"""
import os
from arbormcp import Remote, Server
server = Server("own")
server.tool(os.getpid, name="pid", description="Which worker.")
@server.tool(description="Mount it.")
async def mount() -> None:
    server.mount(Remote({COMMAND!r}), "a")
"""
MOUNTED = f"server.mount(Remote({COMMAND!r}), 'a')\n"


@contextmanager
def serving(path, text, **env):
    """Each request has a connection of its own, and so may reach any worker."""
    write(path, text)
    with serving_http(*RUN, path, env={"MCP_WORKERS": WORKERS, **env}) as web:
        web.headers["Connection"] = "close"
        web.get("/healthz")

        def reload(text):
            write(path, text)
            before = len(re.findall(RELOADED, web.child.stderr))
            web.child.process.send_signal(signal.SIGHUP)
            ends = wait_until(lambda: re.findall(RELOADED, web.child.stderr)[before:])
            return ends[0]

        web.reload = reload
        yield web
        web.child.process.terminate()
        assert web.child.wait() == 0
        assert "Traceback" not in web.child.stderr


def numbers(web, headers=None, calls=24):
    """Of calls that are made at once, so that every worker gets some."""

    def ask(_):
        with Web(web.child, web.port) as own:
            return int(text_of(own.ask(call("a_number"), headers).json()))

    with ThreadPoolExecutor(8) as pool:
        return sorted(pool.map(ask, range(calls)))


def workers_of(web, count):
    parent = psutil.Process(web.child.process.pid)
    return wait_until(
        lambda: len(found := parent.children()) == count and found, f"{count} workers"
    )


def wait_until_served(web, times):
    wait_until(lambda: web.child.stderr.count(" at http://") == 1 + times, "workers")


FROM_ONE = list(range(1, 25))


@pytest.mark.parametrize("host", HOSTS)
def test_each_caller_has_one_copy_of_an_older_child(tmp_path, host):
    text = TABLE + OLD + key_table("ann") + key_table("bob")
    with serving(tmp_path / "door.toml", text, **HOSTS[host]) as web:
        assert numbers(web, bearer("ann")) == FROM_ONE
        assert numbers(web, bearer("bob")) == FROM_ONE
        [worker] = workers_of(web, 1)
        assert len(worker.children()) == 2
        assert web.child.stderr.count(ALONE) == 1
        assert web.child.stderr.count("Serving gateway") == 1


@pytest.mark.parametrize(
    "lines", ["", OLD + "shared = true", "env.WHO = '${caller:id}'"]
)
def test_so_is_it_with_any_other_child(tmp_path, lines):
    with serving(tmp_path / "door.toml", TABLE + lines) as web:
        assert numbers(web) == FROM_ONE


def url_table(web):
    return f"[servers.a]\nurl = '{web.url}'\nauth = '${{MCP_API_KEY}}'\n"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_caller_has_one_session_at_a_url(tmp_path, backend):
    with (
        serving_http(COUNTING) as remote,
        serving(
            tmp_path / "door.toml", url_table(remote) + OLD, MCP_BACKEND=backend
        ) as web,
    ):
        assert numbers(web) == FROM_ONE
        workers_of(web, 1)


def test_also_if_only_a_caller_can_open_it(tmp_path):
    with serving_http(COUNTING) as remote:
        text = url_table(remote) + OLD + "headers.Who = '${caller:id}'"
        with serving(tmp_path / "door.toml", text) as web:
            wait_until_served(web, WORKERS)
            assert numbers(web, calls=1) == [1]
            workers_of(web, 1)
            assert numbers(web) == [one + 1 for one in FROM_ONE]
        with serving(tmp_path / "door.toml", text) as web:
            assert numbers(web, calls=1) == [1]  # So the count is the session's.


@pytest.mark.parametrize(
    ("lines", "sessions"), [("", True), (OLD, False), (OLD + "stateless = true", True)]
)
def test_other_urls_are_called_by_every_worker(tmp_path, lines, sessions):
    with (
        serving_http(COUNTING, env={"SESSIONS": sessions}) as remote,
        serving(tmp_path / "door.toml", url_table(remote) + lines) as web,
    ):
        wait_until(lambda: web.child.stderr.count("a is connected") == WORKERS)
        assert ALONE not in web.child.stderr


def test_a_stateless_child_runs_in_every_worker(tmp_path):
    with serving(tmp_path / "door.toml", TABLE + OLD + "stateless = true") as web:
        wait_until(lambda: web.child.stderr.count("a is connected") == WORKERS)
        assert all(len(one.children()) == 1 for one in workers_of(web, WORKERS))
        assert ALONE not in web.child.stderr


def test_the_only_worker_is_replaced_by_one(tmp_path):
    with serving(tmp_path / "door.toml", TABLE + OLD) as web:
        assert numbers(web) == FROM_ONE
        [worker] = workers_of(web, 1)
        worker.kill()
        wait_until(lambda: f"{worker.pid} ended" in web.child.stderr)
        assert numbers(web) == FROM_ONE
        assert "Going back" not in web.child.stderr


def test_reloads_of_a_file_take_workers_away_and_bring_them_back(tmp_path):
    broken = "[servers.a]\ncommand = 'no-such-program'\nrequired = true\n"
    with serving(tmp_path / "door.toml", key_table("k")) as web:
        wait_until_served(web, WORKERS)
        before = set(workers_of(web, WORKERS))
        assert web.reload(broken) == "The reload failed"
        assert web.reload(key_table("k")) == f"Reloaded {WORKERS} workers"
        assert set(workers_of(web, WORKERS)) == before

        assert web.reload(TABLE + OLD) == "Reloaded 1 workers"
        workers_of(web, 1)
        assert numbers(web) == FROM_ONE
        assert web.reload(TABLE + OLD + key_table("k")) == "Reloaded 1 workers"
        assert numbers(web, calls=1) == [25]

        assert web.reload(key_table("k")) == "Reloaded 1 workers"
        wait_until_served(web, 2 * WORKERS - 1)
        workers_of(web, WORKERS)


def test_so_do_reloads_of_a_program(tmp_path):
    with serving(tmp_path / "own.py", PROGRAM) as web:
        for _ in "mounts it", "keeps it":
            assert web.reload(PROGRAM + MOUNTED) == "Replaced 1 workers"
            workers_of(web, 1)
            assert numbers(web) == FROM_ONE
        assert web.reload("this is no Python") == "A new worker failed"
        assert numbers(web, calls=1) == [25]
        assert web.reload(PROGRAM) == "Replaced 1 workers"
        wait_until(lambda: "Going back" in web.child.stderr)
        with on_each_worker(web, WORKERS):
            workers_of(web, WORKERS)


def test_the_worker_that_mounts_a_child_is_the_one_that_stays(tmp_path):
    with (
        serving(tmp_path / "own.py", PROGRAM) as web,
        on_each_worker(web, WORKERS) as clients,
    ):
        pid = int(text_of(clients[1].ask(call("pid")).json()))
        clients[1].ask(call("mount"))
        assert [one.pid for one in workers_of(web, 1)] == [pid]
        assert numbers(web) == FROM_ONE


def test_a_second_worker_that_mounts_it_starts_no_copy(tmp_path):
    with (
        serving(tmp_path / "own.py", PROGRAM) as web,
        on_each_worker(web, WORKERS) as (first, second, _),
    ):
        parent = psutil.Process(web.child.process.pid)
        suspend(parent.pid)  # Or it might retire the second too soon.
        try:
            first.ask(call("mount"))
            second.ask(call("mount"))
            assert "The call did not run" in second.ask(call("a_number")).text
            assert text_of(first.ask(call("a_number")).json()) == "1"
        finally:
            parent.resume()
