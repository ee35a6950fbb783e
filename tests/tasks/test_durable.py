"""`durable=True`: a task outlives its process."""

import json
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anyio
import pytest

from arbormcp import (
    Context,
    DefinitionError,
    Error,
    Limits,
    Server,
    StartupError,
    testing,
)
from arbormcp._store.sqlite import SQLiteQueue
from arbormcp.auth import Principal
from tests.approval.rig import Browser, Desktop, visible
from tests.core.methods.wire import ASKABLE, again
from tests.support import (
    Child,
    call,
    initialize,
    legacy,
    request,
    suspend,
    text_of,
    wait_until,
)
from tests.support.fleet import TASKS, about_task, posix_only, task_when
from tests.support.stores import worker

pytestmark = posix_only

BOB = {"Authorization": "Bearer secret-of-bob"}
QUICK_STOP = {"MCP_GRACE_PERIOD": 0.2}


def let_leases_lapse(jobs, lease="%"):
    """Rather than wait ten seconds for that."""
    [path] = jobs.folder.glob("**/*.db")
    with closing(sqlite3.connect(path, timeout=10)) as database, database:
        delete = "DELETE FROM records WHERE CAST(key AS TEXT) LIKE ?"
        database.execute(delete, [f"lease:{lease}"])
        database.execute("UPDATE queue SET hidden_until = hidden_until - 10")


def take_over(jobs, web):
    """Has that server take the one task from a worker that is still running it."""
    [path] = jobs.folder.glob("*.db")
    [task] = [one for one in map(json.loads, values_in(path)) if "lease" in one]

    def is_taken_over():
        let_leases_lapse(jobs, task["lease"])  # And not its next holder's.
        about_task(web, "get", task["id"])
        return f"a in {web.child.process.pid}" in jobs.lines()

    wait_until(is_taken_over)


def start(web, name):
    started = web.ask(call("export", {"name": name}, capabilities=TASKS))
    return started.json()["result"]["taskId"]


def crash(child):
    child.process.kill()
    child.wait()


def deploy(child):
    child.process.terminate()
    assert child.wait() == 0
    assert "Traceback" not in child.stderr


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_another_worker_goes_on_after_a_deploy(jobs, backend, store):
    jobs.use_store(store)
    old = jobs.over_http(MCP_BACKEND=backend, **QUICK_STOP)
    other = jobs.over_http(MCP_BACKEND=backend)
    jobs.release("a.0")
    id = start(old, "a")
    jobs.seen("a did 0")
    wait_until(
        lambda: (
            task_when(other, id, "working").get("statusMessage") == "Exporting (1 of 2)"
        )
    )
    deploy(old.child)
    assert "export is handed back" in old.child.stderr
    jobs.seen("a began at 1")  # Nobody has asked for it.
    jobs.release("a.1")
    done = task_when(other, id, "completed")
    assert done["result"]["structuredContent"] == ["ada", "exports", "sales"]
    assert jobs.lines() == [
        *("a began at None", "a did 0", "a.1 stopped"),
        *("a began at 1", "a did 1"),
    ]
    asked = request("tasks/get", {"taskId": id}, capabilities=TASKS)
    assert "Unknown task" in other.ask(asked, BOB).json()["error"]["message"]


def exporter(url, handler, **options):
    server = Server("s", store_url=url, limits=Limits(grace_period=0.01))
    server.tool(handler, name="export", durable=True, **options)
    return server


async def result_of(server, message):
    return json.loads(await server.handle(json.dumps(message).encode()))["result"]


@pytest.mark.anyio
async def test_a_slow_renewal_does_not_hide_a_task_that_was_handed_back(
    tmp_path, monkeypatch
):
    url = f"sqlite:///{tmp_path}/state.db"
    renew, hand_back = SQLiteQueue.renew, SQLiteQueue.hand_back
    is_renewing, is_renewed = anyio.Event(), anyio.Event()
    is_handed_back = anyio.Event()

    async def slow_renew(queue, receipts):
        is_renewing.set()
        with anyio.move_on_after(0.5):  # It is overtaken, if it can be.
            await is_handed_back.wait()
        lost = await renew(queue, receipts)
        is_renewed.set()
        return lost

    async def slow_hand_back(queue, receipts):
        await hand_back(queue, receipts)
        is_handed_back.set()
        await is_renewed.wait()

    async def export() -> None:
        await anyio.sleep_forever()

    monkeypatch.setattr(SQLiteQueue, "renew", slow_renew)
    monkeypatch.setattr(SQLiteQueue, "hand_back", slow_hand_back)
    server = exporter(url, export)
    async with server.running():
        task = await result_of(server, call("export", capabilities=TASKS))
        await is_renewing.wait()
    async with worker(url) as store:
        with anyio.fail_after(8):  # Hidden again, it would take ten seconds.
            [entry] = await store.work_queue(10).take(1)
    assert entry.item == task["taskId"]


@pytest.mark.anyio
async def test_a_once_task_that_was_resumed_is_kept_as_long_as_any(tmp_path):
    url = f"sqlite:///{tmp_path}/state.db"

    async def endless() -> None:
        await anyio.sleep_forever()

    old, new = exporter(url, endless, once=1), exporter(url, lambda: None, once=1)
    async with old.running():
        task = await result_of(old, call("export", capabilities=TASKS))
    poll = request("tasks/get", {"taskId": task["taskId"]}, capabilities=TASKS)
    async with new.running():
        while (done := await result_of(new, poll))["status"] == "working":
            await anyio.sleep(0.02)
    assert (done["status"], done["ttlMs"]) == ("completed", task["ttlMs"])


def test_no_token_is_stored(jobs, redis):
    web = jobs.over_http(MCP_STORE_URL=redis.url)
    meta = {"authorization": "secret-of-ada"}
    message = call("export", {"name": "a"}, capabilities=TASKS, meta=meta)
    id = web.ask(message).json()["result"]["taskId"]
    stored = redis.command("GET", f"arbormcp:jobs:task:{id}")
    assert '"team":"sales"' in stored
    assert "secret-of" not in stored


def test_a_frozen_worker_loses_its_task_and_writes_nothing(jobs):
    """The one test that waits out a whole lease."""
    jobs.use_store("redis")
    frozen, other = jobs.over_http(), jobs.over_http(MCP_BACKEND="trio")
    id = start(frozen, "a")
    jobs.seen("a began at None")
    suspend(frozen.child.process.pid)
    jobs.seen("a began at None", times=2)
    jobs.release("a.0", "a.1")
    done = task_when(other, id, "completed")
    frozen.child.process.send_signal(signal.SIGCONT)
    assert task_when(frozen, id, "completed") == done
    deploy(frozen.child)
    assert [line for line in jobs.lines() if "did" in line] == ["a did 0", "a did 1"]
    assert task_when(other, id, "completed") == done


def test_three_crashes_fail_a_task_and_deploys_do_not_count(jobs, backend):
    jobs.use_store("sqlite")
    jobs.env["MCP_BACKEND"] = backend
    web = jobs.over_http(**QUICK_STOP)
    id = start(web, "a")
    for run, end in enumerate([crash, deploy, crash, "killed in its grace", crash], 1):
        jobs.seen("a began at None", times=run)
        if callable(end):
            end(web.child)
        else:
            web.child.process.terminate()
            [path] = jobs.folder.glob("*.db")
            wait_until(lambda path=path: is_leaving(path))
            crash(web.child)
        let_leases_lapse(jobs)
        web = jobs.over_http(MCP_GRACE_PERIOD=60 if run == 3 else 0.2)
    assert "crashed 3 times" in task_when(web, id, "failed")["statusMessage"]
    assert jobs.lines().count("a began at None") == 5


def test_a_task_that_crashes_its_process_fails_no_other(jobs):
    jobs.use_store("sqlite")
    web = jobs.over_http()
    ids = {name: start(web, name) for name in "abc"}
    for run in 1, 2:
        for name in ids:
            jobs.seen(f"{name} began at None", times=run)
        crash(web.child)
        let_leases_lapse(jobs)
        web = jobs.over_http()
    culprit = wait_until(lambda: jobs.lines()[6:])[0][0]
    [path] = jobs.folder.glob("*.db")
    wait_until(lambda: sum(b'"crashes":2' in one for one in values_in(path)) == 3)
    crash(web.child)
    let_leases_lapse(jobs)
    jobs.release(*(f"{name}.{step}" for name in ids for step in (0, 1)))
    web = jobs.over_http()
    for name, id in ids.items():
        task_when(web, id, "failed" if name == culprit else "completed")


def test_a_cancellation_reaches_a_worker_that_has_just_taken_over(jobs):
    """It is sent to the worker that had the task, and has yet to learn otherwise."""
    jobs.use_store("sqlite")
    one, other = jobs.over_http(), jobs.over_http()
    message = call("whose", {"name": "a"}, capabilities=TASKS)
    id = one.ask(message).json()["result"]["taskId"]
    jobs.seen(f"a in {one.child.process.pid}")
    take_over(jobs, other)
    about_task(one, "cancel", id)
    jobs.seen(f"a.{other.child.process.pid} stopped")
    task_when(one, id, "cancelled")


def test_a_cancellation_that_is_stored_during_a_takeover_counts(jobs):
    jobs.use_store("sqlite")
    old = jobs.over_http(**QUICK_STOP)
    id = start(old, "a")
    deploy(old.child)
    [path] = jobs.folder.glob("*.db")
    with closing(sqlite3.connect(path, timeout=10)) as database, database:
        database.execute(
            f"""CREATE TRIGGER race AFTER INSERT ON records
            WHEN CAST(new.key AS TEXT) LIKE 'lease:%' BEGIN
            INSERT OR REPLACE INTO records
            VALUES (new.server, CAST('cancel:{id}' AS BLOB), new.expires, new.value);
            END"""
        )
    task_when(jobs.over_http(), id, "cancelled")
    assert len(jobs.lines("a began")) == 1


def test_two_set_ups_with_one_name_share_nothing(jobs, tmp_path, monkeypatch):
    def runs(*arguments, **env):
        before = len(jobs.lines())
        with Child(jobs.script, *arguments, env=jobs.env | env) as child:
            child.ask(call("pay", {"name": "a"}))
        return len(jobs.lines()) > before

    jobs.release("a")
    assert runs(ACCOUNT="ada")
    assert not runs(ACCOUNT="ada", VSCODE_PID=7, TERM_SESSION_ID=8, MCP_TASK_WAIT=9)
    assert not runs(ACCOUNT="ada", RELEASE=2, ANY_TERMINALS_SESSION=3)
    assert runs(ACCOUNT="bob")
    assert runs(ACCOUNT="ada", GITHUB_TOKEN="the token of another account")
    assert runs("--staging", ACCOUNT="ada")
    monkeypatch.chdir(tmp_path)
    assert runs(ACCOUNT="ada")
    assert len(list(jobs.folder.glob("state/arbormcp/*.db"))) == 1


def left_behind(jobs, **env):
    """The id of a task that a stdio server has begun, and handed back."""
    old = jobs.over_stdio(**env, **QUICK_STOP)
    id = old.ask(call("export", {"name": "a"}, capabilities=TASKS))["result"]["taskId"]
    jobs.seen("a began at None")
    deploy(old)
    jobs.release("a.0", "a.1")
    return id


def answered(child, id, way, action):
    """Asks for a task of another set-up, and gives the reply to the user's answer."""
    answer = {"action": action}
    if way == "session":
        child.ask(initialize(capabilities=ASKABLE))
        params = {"name": "wait_for_task", "arguments": {"id": id}}
        question = child.ask(legacy("tools/call", params, id=7))
        assert "other credentials" in question["params"]["message"]
        child.send({"jsonrpc": "2.0", "id": question["id"], "result": answer})
        while (reply := child.receive()).get("id") != 7:
            pass
        return reply
    wait = call("wait_for_task", {"id": id}, capabilities=ASKABLE)
    poll = request("tasks/get", {"taskId": id}, capabilities=TASKS)
    asked = child.ask(wait if way == "wait" else poll)
    [(key, question)] = asked["result"]["inputRequests"].items()
    assert "other credentials" in question["params"]["message"]
    if way == "wait":
        return child.ask(again(wait, asked, **{key: answer}))
    params = {"taskId": id, "inputResponses": {key: answer}}
    return child.ask(request("tasks/update", params, capabilities=TASKS))


each_way = pytest.mark.parametrize("way", ["wait", "session", "poll"])


@each_way
def test_after_a_token_is_rotated_a_task_goes_on_at_the_users_yes(jobs, way):
    id = left_behind(jobs, API_TOKEN="old")
    unasked = jobs.over_stdio(API_TOKEN="new")
    unasked.ask(call("export", {"name": "b", "steps": 0}))
    deploy(unasked)
    assert len(jobs.lines("a began")) == 1
    new = jobs.over_stdio(API_TOKEN="new")
    assert not answered(new, id, way, "accept")["result"].get("isError")
    reply = new.ask(call("wait_for_task", {"id": id}))
    assert reply["result"]["structuredContent"] == []
    assert jobs.lines()[-1] == "a did 1"


@each_way
def test_after_a_no_a_task_is_kept_for_the_account_that_began_it(jobs, backend, way):
    id = left_behind(jobs, API_TOKEN="ada")
    bob = jobs.over_stdio(API_TOKEN="bob", MCP_BACKEND=backend)
    assert "did not agree" in json.dumps(answered(bob, id, way, "decline"))
    deploy(bob)
    assert len(jobs.lines("a began")) == 1
    jobs.over_stdio(API_TOKEN="ada")
    jobs.seen("a did 1")


def test_a_new_account_that_cannot_be_asked_runs_nothing_and_may_cancel(jobs):
    id = left_behind(jobs, API_TOKEN="ada")
    bob = jobs.over_stdio(API_TOKEN="bob")
    assert "cannot ask" in text_of(bob.ask(call("wait_for_task", {"id": id})))
    silent = {"extensions": TASKS["extensions"]}
    poll = request("tasks/get", {"taskId": id}, capabilities=silent)
    assert "cannot ask" in bob.ask(poll)["error"]["message"]
    assert "is cancelled" in text_of(bob.ask(call("cancel_task", {"id": id})))
    assert len(jobs.lines("a began")) == 1


def test_with_nobody_to_ask_a_task_goes_on_if_its_file_is_named(jobs):
    id = left_behind(jobs, API_TOKEN="old")
    [file] = jobs.folder.rglob("tasks-*.db")
    new = jobs.over_stdio(API_TOKEN="new", MCP_STORE_URL=f"sqlite:///{file}")
    reply = new.ask(call("wait_for_task", {"id": id}))
    assert reply["result"]["structuredContent"] == []
    assert jobs.lines()[-1] == "a did 1"


def test_a_page_asks_whether_a_task_is_to_go_on(jobs, tmp_path_factory):
    id = left_behind(jobs, API_TOKEN="old")
    desktop = Desktop(tmp_path_factory.mktemp("desktop"))
    new = jobs.over_stdio(API_TOKEN="new", **desktop.env)
    new.send(call("wait_for_task", {"id": id}))
    with Browser() as browser:
        url = desktop.next_page()
        assert "other credentials" in visible(browser.get(url))
        assert len(jobs.lines("a began")) == 1
        browser.press("approve", url)
    assert new.receive()["result"]["structuredContent"] == []


def test_a_task_that_was_agreed_to_belongs_to_the_new_set_up(jobs):
    id = left_behind(jobs, API_TOKEN="old")
    (jobs.folder / "a.1").unlink()
    new = jobs.over_stdio(API_TOKEN="new", **QUICK_STOP)
    answered(new, id, "poll", "accept")
    jobs.seen("a did 0")
    deploy(new)
    jobs.release("a.1")
    old = jobs.over_stdio(API_TOKEN="old")
    assert "Unknown task" in text_of(old.ask(call("wait_for_task", {"id": id})))
    assert len(jobs.lines("a began")) == 2
    jobs.over_stdio(API_TOKEN="new")
    jobs.seen("a did 1")


def test_another_account_does_not_run_a_task_even_by_its_id(jobs):
    bob = jobs.over_stdio(API_TOKEN="bob")
    bob.ask(call("wait_for_task", {"id": "none"}))  # It has started.
    id = left_behind(jobs, API_TOKEN="ada")
    for child in bob, jobs.over_stdio(API_TOKEN="bob"):
        assert "Unknown task" in text_of(child.ask(call("wait_for_task", {"id": id})))
    assert len(jobs.lines("a began")) == 1
    jobs.over_stdio(API_TOKEN="ada")
    jobs.seen("a did 1")


def test_the_queue_of_a_set_up_that_has_gone_is_emptied(jobs):
    left_behind(jobs, API_TOKEN="old")
    [path] = jobs.folder.glob("state/arbormcp/*.db")
    with closing(sqlite3.connect(path, timeout=10, isolation_level=None)) as database:
        aged = database.execute("UPDATE queue SET hidden_until = hidden_until - 4e7")
        assert aged.rowcount == 1
        jobs.over_stdio(API_TOKEN="new")
        wait_until(lambda: not database.execute("SELECT * FROM queue").fetchall())


def values_in(path):
    with closing(sqlite3.connect(path, timeout=10)) as database:
        return [value for (value,) in database.execute("SELECT value FROM records")]


def is_leaving(path):
    return any(b"is_leaving" in value for value in values_in(path))


@pytest.mark.parametrize(
    ("release", "cause"), [("gone", "Unknown tool 'export'"), ("changed", "region")]
)
def test_a_task_fails_if_its_tool_no_longer_takes_it(jobs, release, cause):
    jobs.use_store("sqlite")
    old = jobs.over_http(**QUICK_STOP)
    id = start(old, "a")
    deploy(old.child)
    failed = task_when(jobs.over_http(JOBS_RELEASE=release), id, "failed")
    assert "The server has changed" in failed["statusMessage"]
    assert cause in failed["statusMessage"]
    assert "a ran changed" not in jobs.lines()


def test_a_task_that_was_cancelled_between_runs_does_not_run_again(jobs):
    jobs.use_store("sqlite")
    old = jobs.over_http(**QUICK_STOP)
    id = start(old, "a")
    deploy(old.child)
    idle = jobs.over_http(JOBS_RELEASE="undurable")  # It takes no work by itself.
    about_task(idle, "cancel", id)
    task_when(jobs.over_http(), id, "cancelled")
    assert jobs.lines() == ["a began at None", "a.0 stopped"]


def test_a_task_outlasts_the_loss_of_the_stores_data(jobs, redis):
    old = jobs.over_http(MCP_STORE_URL=redis.url, **QUICK_STOP)
    id = start(old, "a")
    redis.stop()
    jobs.release("a.0")
    redis.start()
    jobs.seen("a did 0")
    deploy(old.child)
    jobs.release("a.1")
    task_when(jobs.over_http(MCP_STORE_URL=redis.url), id, "completed")
    assert jobs.lines()[-2:] == ["a began at 1", "a did 1"]


@pytest.mark.parametrize("ending", ["end of input", "crash"])
def test_a_stdio_server_needs_no_setting(jobs, backend, ending):
    """Its client has no Tasks, and repeats the call that was cut off."""
    jobs.env["MCP_BACKEND"] = backend
    export = legacy("tools/call", {"name": "export", "arguments": {"name": "a"}}, id=2)
    old = jobs.over_stdio(**QUICK_STOP)
    old.ask(initialize())
    jobs.release("a.0")
    old.send(export)
    jobs.seen("a did 0")
    if ending == "crash":
        crash(old)
        let_leases_lapse(jobs)
    else:
        old.rest()
        assert "Traceback" not in old.stderr
    new = jobs.over_stdio()
    jobs.seen("a began at 1")
    jobs.release("a.1")
    new.ask(initialize())
    assert new.ask(export)["result"]["structuredContent"] == {"result": []}
    assert len(jobs.lines("a began")) == 2
    [path] = jobs.folder.glob("state/arbormcp/*.db")
    assert path.stat().st_mode & 0o077 == 0


def test_two_copies_on_stdio_share_a_task_that_runs_once(jobs, backend):
    """It is a plugin's, and is reached through a tool search."""
    jobs.env |= {"JOBS_RELEASE": "plugin", "MCP_BACKEND": backend}
    old, other = jobs.over_stdio(**QUICK_STOP), jobs.over_stdio()
    message = call("call_tool", {"name": "archive", "arguments": {"name": "a"}})
    old.send(message)
    jobs.seen("a saved")
    other.send(message)
    deploy(old)
    jobs.seen("a began at half")
    jobs.release("a")
    texts = [block["text"] for block in other.receive()["result"]["content"]]
    assert texts[0] == "archived"
    assert "did not run again" in texts[1]
    assert jobs.lines("a began") == ["a began at None", "a began at half"]


def test_a_question_that_is_open_during_a_deploy_is_answered_afterwards(jobs):
    jobs.use_store("sqlite")
    old = jobs.over_http(**QUICK_STOP)
    message = call("confirmed_export", {"name": "a"}, capabilities={"elicitation": {}})
    reply = old.ask(message).json()
    deploy(old.child)
    jobs.release("a")
    new = jobs.over_http()
    while asked := reply["result"].get("inputRequests"):
        message["params"] |= {
            "requestState": reply["result"]["requestState"],
            "inputResponses": {key: {"action": "accept"} for key in asked},
        }
        reply = new.ask(message).json()
    assert text_of(reply) == "done"
    assert text_of(new.ask(message).json()) == "done"  # The same yes runs nothing.
    assert jobs.lines() == ["a began"]


def test_a_host_that_quits_cancels_nothing(jobs, backend):
    """The server finds out when it writes, which is before its shutdown begins."""
    jobs.env["MCP_BACKEND"] = backend
    with Child(jobs.script, env=jobs.env | QUICK_STOP, read_stdout=False) as old:
        old.send(call("export", {"name": "a"}, meta={"progressToken": 1}))
        jobs.seen("a began at None")
        old.process.stdout.close()
        jobs.release("a.0")
        old.wait()
    jobs.over_stdio()
    jobs.seen("a began at 1")


def test_a_waiting_call_gets_the_outcome_of_the_worker_that_took_over(jobs):
    """Its own worker finishes too, having lost the task without knowing."""
    jobs.use_store("sqlite")
    one, other = jobs.over_http(), jobs.over_http()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(one.ask, call("whose", {"name": "a"}))
        jobs.seen(f"a in {one.child.process.pid}")
        take_over(jobs, other)
        jobs.release(f"a.{one.child.process.pid}")
        wait_until(lambda: len(jobs.lines()) == 3)  # It has ended, or was stopped.
        jobs.release(f"a.{other.child.process.pid}")
        assert text_of(waiting.result().json()) == str(other.child.process.pid)


def test_the_user_does_not_confirm_again_after_a_deploy(jobs):
    jobs.use_store("sqlite")
    old = jobs.over_http(**QUICK_STOP)
    message = call("confirmed_export", {"name": "a"}, capabilities=TASKS)
    id = old.ask(message).json()["result"]["taskId"]
    [key] = task_when(old, id, "input_required")["inputRequests"]
    about_task(old, "update", id, inputResponses={key: {"action": "accept"}})
    jobs.seen("a began")
    deploy(old.child)
    jobs.release("a")
    assert text_of(task_when(jobs.over_http(), id, "completed")) == "done"


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"MCP_TRANSPORT": "http", "MCP_HTTP_HOST": "127.0.0.1", "PORT": 0}, "durable"),
        ({"XDG_STATE_HOME": __file__}, "cannot be one"),
    ],
    ids=["http", "unusable state folder"],
)
def test_with_nowhere_to_keep_tasks_the_start_stops(jobs, env, cause):
    child = jobs.over_stdio(**env)
    assert child.wait() == 1
    last_line = child.stderr.splitlines()[-1]
    assert cause in last_line
    assert "MCP_STORE_URL" in last_line


def test_an_application_for_another_host_needs_a_store(monkeypatch):
    monkeypatch.setenv("MCP_AUTH_DISABLED", "true")
    server = Server("t")
    server.tool(lambda: "", name="export", durable=True)
    with pytest.raises(StartupError, match="MCP_STORE_URL"):
        server.http_app()


@pytest.mark.anyio
async def test_the_test_client_needs_no_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    server = Server("t")

    def count(ctx: Context, size: int = 1) -> list:
        before = ctx.checkpoint
        ctx.block_on(ctx.save_checkpoint(("x" * size, 2)))
        return [before, ctx.checkpoint]

    server.tool(count, durable=True)
    server.tool(count, name="undurable", task=True)
    async with testing.Client(server, raise_errors=True) as client:
        assert (await client.call_tool("count")).structured_content == [None, ["x", 2]]
        with pytest.raises(Error, match="MCP_MAX_BODY_BYTES"):
            await client.call_tool("count", {"size": 5_000_000})
        with pytest.raises(Error, match="takes durable=True"):
            await client.call_tool("undurable")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.anyio
async def test_a_principal_that_cannot_be_stored_fails_only_its_own_call():
    server, runs = Server("t"), []
    server.tool(lambda: runs.append(1), name="export", durable=True)
    async with (
        testing.Client(server, principal=Principal("odd", claims={(1, 2): 3})) as odd,
        testing.Client(server, principal=Principal("\ud800")) as broken,
        testing.Client(server) as usual,
    ):
        for client in odd, broken:
            assert (await (await client.start_task("export")).result()).is_error
        assert not (await usual.call_tool("export")).is_error
    assert runs == [1]


@pytest.mark.parametrize(
    "option", [{"durable": "yes"}, {"once": "600"}, {"once": -1}, {"once": 0}]
)
def test_a_mistyped_option_is_named(option):
    with pytest.raises(DefinitionError, match=f"{next(iter(option))}= takes True"):
        Server("t").tool(lambda: "", name="export", **option)
