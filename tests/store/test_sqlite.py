"""What is particular to the SQLite store: its file, its key and its processes."""

import os
import signal
import sqlite3
import stat
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import anyio
import pytest

from arbormcp import RPCError, Server, StartupError
from tests.support import Child, call, request, serving_http, text_of, until, wait_until
from tests.support.fleet import (
    SERVER,
    STATE_KEY,
    TASKS,
    accept,
    posix_only,
    start_task,
    task_when,
)
from tests.support.stores import worker

pytestmark = pytest.mark.anyio

# A file of format 1. Never edit it; add the next format beside it.
FORMAT_1 = """
PRAGMA application_id = 1097687920;
PRAGMA user_version = 1;
CREATE TABLE state_key (value TEXT NOT NULL);
CREATE TABLE records (server TEXT NOT NULL, key BLOB NOT NULL, expires REAL NOT NULL,
    value BLOB NOT NULL, PRIMARY KEY (server, key));
CREATE TABLE broadcasts (number INTEGER PRIMARY KEY AUTOINCREMENT,
    server TEXT NOT NULL, expires REAL NOT NULL, message BLOB NOT NULL);
CREATE TABLE queue (receipt INTEGER PRIMARY KEY AUTOINCREMENT,
    server TEXT NOT NULL, hidden_until REAL NOT NULL, item TEXT NOT NULL);
INSERT INTO state_key VALUES ('a state key that the replicas share');
INSERT INTO records VALUES ('s', CAST('k' AS BLOB), 4102444800, CAST('v' AS BLOB));
INSERT INTO queue VALUES (7, 's', 0, 'item');
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def url(file):
    return f"sqlite:///{file}"


async def start(url):
    async with Server("s", store_url=url).running():
        pass


def sql(file, script):
    with closing(sqlite3.connect(file)) as database:
        database.executescript(script)


def rows(file, table):
    with closing(sqlite3.connect(file)) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


async def test_a_file_of_format_1_opens(file, url):
    sql(file, FORMAT_1)
    async with worker(url) as store:
        assert await store.get("k") == b"v"
        assert await store.work_queue(60).take(9) == [("7", "item")]
    with (
        serving_http(SERVER, env={"MCP_STATE_KEY": STATE_KEY}) as given,
        serving_http(SERVER, env={"MCP_STORE_URL": url}) as stored,
    ):
        ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
        assert stored.ask(ping, given.session()).status_code == 200


@posix_only
@pytest.mark.parametrize("before", ["absent", "touched", "in use"])
async def test_only_the_owner_can_read_it(file, url, before):
    with ExitStack() as stack:
        stack.callback(os.umask, os.umask(0))
        if before == "touched":
            file.touch()
        elif before == "in use":
            database = stack.enter_context(closing(sqlite3.connect(file)))
            database.executescript(f"PRAGMA journal_mode = WAL; {FORMAT_1}")
        async with worker(url) as store:
            await store.put("k", b"secret", 60)
            made = list(file.parent.rglob("*"))
            assert {f"store.db{end}" for end in ("", "-wal", "-shm")} < {
                path.name for path in made
            }
            assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in made)


@pytest.mark.parametrize(
    "typed",
    [
        "sqlite:///my data/100%.db",
        "sqlite://my data/100%.db",
        " SQLite:///./my data/100%.db\n",
        "sqlite:///~/my data/100%.db",
        "sqlite://~/my data/100%.db",
        "sqlite:///{here}/my data/100%.db",
        "sqlite://{here}/my data/100%.db",
    ],
)
async def test_a_path_is_taken_as_people_type_it(tmp_path, monkeypatch, typed):
    (tmp_path / "my data").mkdir()
    monkeypatch.chdir(tmp_path / ("my data" if "~" in typed else ""))
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path))
    await start(typed.format(here=tmp_path))
    assert list(tmp_path.rglob("*.db")) == [tmp_path / "my data" / "100%.db"]


@posix_only
async def test_a_path_that_could_mean_two_files_is_refused(file, monkeypatch):
    await start(f"sqlite://{file}")
    monkeypatch.chdir(file.parent)
    file.parent.relative_to("/").mkdir(parents=True)
    with pytest.raises(StartupError, match="could mean two files"):
        await start(f"sqlite://{file}")
    with pytest.raises(StartupError, match="path of Windows"):
        await start(r"sqlite:///C:\data\store.db")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing/store.db", "the folder .*missing does not exist"),
        (".", "it is a folder"),
        ("", "must name a file"),
        (":memory:", "must name a file"),
        ("store.db?mode=ro", "no options"),
    ],
)
async def test_a_wrong_path_stops_the_start(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match=cause):
        await start(f"sqlite:///{name}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "not an SQLite database"),
        ("CREATE TABLE customers (name)", "another program's database"),
        (f"{FORMAT_1} PRAGMA user_version = 2", "has format 2, and this release"),
    ],
    ids=["text", "foreign", "later"],
)
async def test_a_file_that_is_not_ours_is_left_as_it_is(file, url, script, cause):
    if script is None:
        file.write_text("Notes that someone wants to keep.\n" * 20)
    else:
        sql(file, script)
    before = file.read_bytes(), file.stat().st_mode, [file]
    with pytest.raises(StartupError, match=f"store.db .*MCP_STORE_URL.*{cause}"):
        await start(url)
    assert (file.read_bytes(), file.stat().st_mode, [*file.parent.iterdir()]) == before


@pytest.mark.skipif(
    os.name != "posix" or os.geteuid() == 0, reason="root may write anywhere"
)
@pytest.mark.parametrize("what", ["file", "folder", "empty folder"])
async def test_a_read_only_place_stops_the_start(file, url, what):
    if what != "empty folder":
        await start(url)
    (file if what == "file" else file.parent).chmod(0o500)
    try:
        with pytest.raises(StartupError, match=r"read-only|permission|not be written"):
            await start(url)
    finally:
        file.parent.chmod(0o700)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process")
def test_a_full_disk_refuses_writes_and_loses_nothing(url):
    import resource

    with serving_http(SERVER, env={"MCP_STORE_URL": url}) as web:
        kept = start_task(web)
        task_when(web, kept, "completed")
        pid, limit = web.child.process.pid, resource.RLIMIT_FSIZE
        usual = resource.prlimit(pid, limit)
        resource.prlimit(pid, limit, (1, usual[1]))
        refusal = web.ask(call("work", capabilities=TASKS))
        assert refusal.status_code == 503 and "disk is full" in refusal.text
        assert text_of(task_when(web, kept, "completed")) == "work"
        resource.prlimit(pid, limit, usual)
        task_when(web, start_task(web), "completed")


async def test_a_lock_holds_up_neither_the_loop_nor_for_ever(file, url):
    refusals, turns = [], 0

    async def put():
        with pytest.raises(RPCError, match=r"locked|did not answer") as raised:
            await store.put("k", b"new", 60)
        refusals.append(raised.value.code)

    async with worker(url) as store:
        await store.put("k", b"old", 60)
        with closing(sqlite3.connect(file)) as database:
            database.execute("BEGIN IMMEDIATE")
            assert await store.get("k") == b"old"
            async with anyio.create_task_group() as group:
                group.start_soon(put)
                while not refusals:
                    turns += 1
                    await anyio.sleep(0.01)
        assert refusals == [503] and turns > 10
        assert await store.replace("k", b"new", 60)


async def test_expired_rows_are_removed(file, url):
    async with worker(url) as store:
        await store.publish(b"old")
        for number in range(50):
            await store.put(str(number), b"v", 60)
        sql(file, "UPDATE records SET expires = 1; UPDATE broadcasts SET expires = 1")
        await store.put("k", b"v", 60)
    assert (rows(file, "records"), rows(file, "broadcasts")) == (1, 0)
    sql(file, "UPDATE records SET expires = 1")
    async with worker(url):
        await until(lambda: rows(file, "records") == 0)


async def test_a_process_that_has_missed_broadcasts_resyncs(file, url):
    async with worker(url) as store:
        sql(file, "INSERT INTO broadcasts VALUES (1, 's', 0, x'00')")
        await store.publish(b"sweeps the first away")
        await until(lambda: store.resyncs == 2)
        await store.publish(b"next")
        await until(lambda: store.heard == [b"next"])


@posix_only
async def test_broadcasts_arrive_in_a_folder_that_takes_no_pipes(url, monkeypatch):
    def refuse(*_):
        raise PermissionError

    async with worker(url) as one:
        monkeypatch.setattr(os, "mkfifo", refuse)
        async with worker(url) as other:
            for count, store in enumerate([one, other, one], 1):
                await store.publish(b"m")
                await until(lambda n=count: len(one.heard) == len(other.heard) == n)


def greeting(**params):
    message = call("greet", capabilities={"elicitation": {}})
    message["params"] |= params
    return message


def test_copies_that_start_at_once_share_one_key(file, url):
    with ExitStack() as stack:
        copies = [
            stack.enter_context(Child(SERVER, env={"MCP_STORE_URL": url}))
            for _ in range(4)
        ]
        answers = {"name": accept("Ada")}
        for copy in copies[1:]:
            state = copies[0].ask(greeting())["result"]["requestState"]
            answer = greeting(requestState=state, inputResponses=answers)
            assert text_of(copy.ask(answer)) == "Hello, Ada"
        assert [copy.rest() for copy in copies] == [[]] * 4
    assert not list(Path(f"{file}-doorbells").iterdir())


@posix_only
def test_workers_need_no_other_setting(file, url):
    with serving_http(SERVER, env={"MCP_STORE_URL": url, "MCP_WORKERS": 2}) as web:
        session, task = web.session(), start_task(web)
        task_when(web, task, "completed")
        web.child.process.send_signal(signal.SIGTERM)
        assert web.child.wait() == 0
        assert "MCP_ST" not in web.child.stderr
    with serving_http(SERVER, env={"MCP_STORE_URL": url}) as web:
        assert text_of(task_when(web, task, "completed")) == "work"
        assert web.delete("/mcp", headers=session).is_success


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_idle_process_does_not_poll(url):
    def wakings():
        statuses = Path(f"/proc/{child.process.pid}/task").glob("*/status")
        lines = [line for path in statuses for line in path.read_text().splitlines()]
        return sum(int(line.split()[1]) for line in lines if line.startswith("volunt"))

    with Child(SERVER, env={"MCP_STORE_URL": url}) as child:
        assert "result" in child.ask(request("tools/list"))

        def is_quiet():
            before = wakings()
            time.sleep(1)
            return wakings() - before < 4

        wait_until(is_quiet, "a quiet second")  # Its start may still be settling.
