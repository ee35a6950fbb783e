"""SIGHUP, on real processes."""

import json
import os
import re
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.config.rig import BACKEND, backend_table, bearer, key_table
from tests.support import (
    Child,
    Web,
    call,
    events,
    free_port,
    initialize,
    legacy,
    notification,
    request,
    serving_http,
    suspend,
    text_of,
    wait_until,
)
from tests.support.commands import RUN, output, write
from tests.support.fleet import HOSTS, posix_only

pytestmark = posix_only

LISTEN = request("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
ONE_WORKER = r"Reloaded /|Not reloaded.*"
WORKERS = r"Re(?:loaded|placed) \d workers|The reload failed|A new worker failed"
REQUIRED = "required = true"
IN_EACH = "stateless = true"  # Or one worker would serve.
MAX_CALLS = 50_000  # Of each caller.


def hang_up(child, outcome=ONE_WORKER):
    """Sends SIGHUP, and gives the line that ends the reload."""
    before = len(re.findall(outcome, child.stderr))
    child.process.send_signal(signal.SIGHUP)
    return wait_until(lambda: re.findall(outcome, child.stderr)[before:], "a reload")[0]


@contextmanager
def serving(path, text, workers=1, **env):
    """Each request has a connection of its own, and so may reach any worker."""
    write(path, text)
    with serving_http(*RUN, path, env={"MCP_WORKERS": workers, **env}) as web:
        wait_until(lambda: web.child.stderr.count("Serving ") >= workers, "the workers")
        web.headers["Connection"] = "close"
        web.get("/healthz")

        def reload(text=None):
            if text is not None:
                write(path, text)
            return hang_up(web.child, ONE_WORKER if workers == 1 else WORKERS)

        web.reload = reload
        yield web


@pytest.fixture
def path(tmp_path):
    return tmp_path / "door.toml"


def tools(web, headers=None):
    listing = web.ask(request("tools/list"), headers).json()["result"]
    return {tool["name"] for tool in listing["tools"]}


def facts(web, server, headers=None):
    return json.loads(text_of(web.ask(call(f"{server}_started"), headers).json()))


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def ask_each_worker(web, ask):
    """What `ask` gives while only that worker runs."""
    workers, answers = psutil.Process(web.child.process.pid).children(), []
    for worker in workers:
        with ExitStack() as stack:
            for other in set(workers) - {worker}:
                suspend(other.pid)
                stack.callback(other.resume)
            answers.append(ask())
    return answers


def test_only_what_differs_is_touched_and_open_calls_finish(path, tmp_path, backend):
    before = "".join(
        backend_table(name, REQUIRED) for name in ("same", "policy", "new", "gone")
    )
    after = (
        backend_table("added", REQUIRED)
        + backend_table("same", REQUIRED)
        + backend_table("policy", REQUIRED, "exclude = ['wipe']")
        + backend_table("new", REQUIRED, args=["2"])
    )
    with (
        serving(path, before, MCP_BACKEND=backend) as web,
        ThreadPoolExecutor() as pool,
    ):
        pids = {
            one: facts(web, one)["pid"] for one in ("same", "policy", "new", "gone")
        }
        held = {
            name: pool.submit(web.ask, call(f"{name}_hold", {"path": f"{path}.{name}"}))
            for name in pids
        }
        wait_until(lambda: len(list(tmp_path.glob("door.toml.*"))) == len(held))
        with web.streamed(LISTEN) as stream:
            heard = events(stream)
            next(heard)
            assert web.reload(after).startswith("Reloaded")
            assert next(heard)["method"] == "notifications/tools/list_changed"
        listed = tools(web)
        assert {"added_wipe", "policy_hold"} <= listed
        assert not {"policy_wipe", "gone_wipe"} & listed
        for name in ("same", "policy"):
            assert facts(web, name)["pid"] == pids[name]
        assert facts(web, "new")["args"] == ["2"]
        for name, reply in held.items():
            os.remove(f"{path}.{name}")
            assert text_of(reply.result().json()) == "released"
        wait_until(lambda: has_ended(pids["new"]) and has_ended(pids["gone"]))


def test_a_key_is_rotated_and_only_the_old_secrets_streams_end(path, tmp_path):
    write(tmp_path / "keys.env", "TOKEN=first-token")
    start = 'env_file = "keys.env"\n' + backend_table("a", "env.GIVEN = '${caller:T}'")
    values = "values.T = '${TOKEN}'"
    with serving(path, start + key_table("k", values, secrets=["old"])) as web:
        assert facts(web, "a", bearer("old"))["GIVEN"] == "first-token"
        opened = web.ask(initialize(), bearer("old"))
        session = {"Mcp-Session-Id": opened.headers["mcp-session-id"]}
        web.reload(start + key_table("k", values, secrets=["old", "new"]))
        with (
            web.streamed(LISTEN, bearer("old")) as old,
            web.stream("GET", "/mcp", headers=session | bearer("old")) as of_session,
            web.streamed(LISTEN, bearer("new")) as new,
        ):
            old, new = events(old), events(new)
            next(old), next(new)
            write(tmp_path / "keys.env", "TOKEN=second-token")
            web.reload(start + key_table("k", values, secrets=["new"]))
            assert all("method" not in event for event in old)
            assert of_session.status_code == 200 and not list(events(of_session))
            assert web.ask(request("tools/list"), bearer("old")).status_code == 401
            assert facts(web, "a", bearer("new"))["GIVEN"] == "second-token"
            web.reload(start + backend_table("b") + key_table("k", secrets=["new"]))
            assert next(new)["method"] == "notifications/tools/list_changed"
        assert web.ask(legacy("ping"), session | bearer("new")).status_code == 200
        assert "-token" not in web.child.stderr and "0123456789" not in web.child.stderr


def test_a_removed_keys_child_finishes_its_call_and_stops(path, tmp_path):
    staying = backend_table("a", "env.GIVEN = '${caller:id}'") + key_table("ann")
    with serving(path, staying + key_table("bob")) as web, ThreadPoolExecutor() as pool:
        ann, bob = (facts(web, "a", bearer(name))["pid"] for name in ("ann", "bob"))
        flag = tmp_path / "flag"
        held = pool.submit(web.ask, call("a_hold", {"path": str(flag)}), bearer("bob"))
        wait_until(flag.exists, "the call")
        web.reload(staying)
        flag.unlink()
        assert text_of(held.result().json()) == "released"
        wait_until(lambda: has_ended(bob), "the child's end")
        assert facts(web, "a", bearer("ann"))["pid"] == ann


def test_a_name_that_changes_hands_does_not_keep_its_child(path, tmp_path):
    start = backend_table("a", "shared = false")
    with (
        serving(path, start + key_table("k", secrets=["one"]), MCP_API_KEY="") as web,
        ThreadPoolExecutor() as pool,
    ):
        first = facts(web, "a", bearer("one"))["pid"]
        for secrets in ["one", "two"], ["two"]:  # A rotation, by the same person.
            web.reload(start + key_table("k", secrets=secrets))
        assert facts(web, "a", bearer("two"))["pid"] == first
        flag = tmp_path / "flag"
        held = pool.submit(web.ask, call("a_hold", {"path": str(flag)}), bearer("two"))
        wait_until(flag.exists, "the call")
        web.reload(start + key_table("k", secrets=["three"]))
        successor = pool.submit(facts, web, "a", bearer("three"))
        refused = web.ask(request("tools/list"), bearer("two"))
        assert "your API key" in refused.text and "MCP_API_KEY" not in refused.text
        flag.unlink()
        assert text_of(held.result().json()) == "released"
        assert successor.result()["pid"] != first and has_ended(first)


def test_a_bad_file_changes_nothing_and_says_why(path):
    good = backend_table("a", REQUIRED) + key_table("k")
    other = key_table("other")
    with serving(path, good) as web:
        pid = facts(web, "a")["pid"]
        for text, reason in [
            (other + "[servers.a", "not valid TOML"),
            ("", "name: It is missing"),
            (other + backend_table("a", "exlude = []"), "servers.a.exlude"),
            (other + backend_table("a", REQUIRED, "exclude = ['wipes']"), "'wipe'?"),
            (other + backend_table("a", "tools.hodl.confirm = true"), "'hodl'"),
            (other + "[servers.a]\ncommand = 'no-such-program'", "no-such-program"),
            (other + "[servers.b]\ncommand = 'false'\n" + REQUIRED, "required"),
            (
                other + "[servers.b]\nurl = 'http://127.0.0.1:9'\nauth = 'caller'",
                "Login",
            ),
            (other + "[[plugins]]\nuse = 'a'", "restart"),
        ]:
            said = web.reload(text)
            assert said.startswith("Not reloaded") and reason in said
            assert facts(web, "a", bearer("k"))["pid"] == pid
            assert web.ask(request("tools/list"), bearer("other")).status_code == 401
        assert web.reload(good + other).startswith("Reloaded")
        assert facts(web, "a", bearer("other"))["pid"] == pid


def test_the_files_that_it_names_count_too(path, tmp_path):
    entry = {"command": sys.executable, "args": [str(BACKEND)], "required": True}
    hosts, contract = tmp_path / "mcp.json", tmp_path / "a.json"
    write(hosts, json.dumps({"mcpServers": {"a": entry}}))
    output("check", BACKEND, "--save", contract)
    text = "servers_from = ['mcp.json']\nservers.a.contract = 'a.json'"
    with serving(path, text) as web:
        pid = facts(web, "a")["pid"]
        write(contract, contract.read_text().replace("Wipe.", "Approved anew."))
        write(hosts, json.dumps({"mcpServers": {"a": entry, "b": entry}}))
        web.reload()
        assert "Approved anew." in web.ask(request("tools/list")).text
        assert "b_wipe" in tools(web) and facts(web, "a")["pid"] == pid


def test_an_api_that_is_down_costs_only_itself_and_joins_later(path):
    port = free_port()
    app = (
        "import fastapi, uvicorn; app = fastapi.FastAPI(); "
        "app.get('/', operation_id='one')(lambda: 1); "
        f"uvicorn.run(app, host='127.0.0.1', port={port})"
    )
    text = f"servers.api.openapi = 'http://127.0.0.1:{port}/openapi.json'\n"
    with serving(path, text, NO_PROXY="127.0.0.1") as web:
        assert "servers.api.openapi: " in web.child.stderr and tools(web) == set()
        status = web.get("/statusz").json()["servers"]["api"]
        assert status["state"] == "down" and "cannot be fetched" in status["error"]
        with Child("-c", app):
            wait_until(lambda: tools(web) == {"api_one"}, "the API's tools")
            servers = web.get("/statusz").json()["servers"]
            assert [one["state"] for one in servers.values()] == ["up"]
            assert text_of(web.ask(call("api_one")).json()) == "1"
        assert web.reload(text + key_table("k")).startswith("Reloaded")
        assert tools(web, bearer("k")) == {"api_one"}


def test_every_worker_gets_the_last_good_file_also_a_later_one(path):
    with serving(path, key_table("old"), workers=2) as web:

        def state():
            refused = web.ask(request("tools/list"), bearer("old")).status_code
            return refused, "a_wipe" in tools(web, bearer("new"))

        table = backend_table("a", REQUIRED, IN_EACH)
        assert "Reloaded" in web.reload(table + key_table("new"))
        assert ask_each_worker(web, state) == [(401, True)] * 2
        assert "failed" in web.reload(key_table("old") + "[servers")
        psutil.Process(web.child.process.pid).children()[0].kill()
        wait_until(
            lambda: web.child.stderr.count("Serving gateway") == 3, "a successor"
        )
        assert ask_each_worker(web, state) == [(401, True)] * 2


def test_a_frozen_worker_holds_up_neither_a_reload_nor_a_successor(path):
    with serving(path, key_table("old"), workers=3) as web:
        workers = psutil.Process(web.child.process.pid).children()
        frozen, doomed, _ = sorted(workers, key=lambda one: one.pid)
        # A worker logs that it serves just before it tells its parent.
        ask_each_worker(web, lambda: web.get("/healthz"))
        suspend(frozen.pid)
        write(path, key_table("new"))
        web.child.process.send_signal(signal.SIGHUP)
        doomed.kill()
        log = wait_until(
            lambda: "Reloaded" in web.child.stderr and web.child.stderr, "the reload"
        )
        assert log.index(f"{doomed.pid} ended") < log.index(f"{frozen.pid} does not")
        wait_until(lambda: web.child.stderr.count("Serving ") == 5, "the successors")

        def refusal():
            return web.ask(request("tools/list"), bearer("old")).status_code

        assert ask_each_worker(web, refusal) == [401] * 3


def test_a_worker_that_waits_for_a_slow_server_is_not_taken_for_frozen(path):
    slow = f'mkdir lock && sleep 11; exec "{sys.executable}" "{BACKEND}"'
    table = f"[servers.a]\ncommand = 'sh'\nargs = ['-c', {json.dumps(slow)}]\n"
    with serving(path, key_table("k"), workers=2) as web:
        write(path, f"{table}{REQUIRED}\n{IN_EACH}\n{key_table('k')}")
        web.child.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "Reloaded 2" in web.child.stderr, "the reload")
        assert "killing" not in web.child.stderr


def test_a_reload_must_leave_each_pattern_of_mcp_tools_a_match(path, tmp_path):
    paths = {"/": {"delete": {"operationId": "drop"}, "get": {"operationId": "see"}}}
    document = {"openapi": "3.1.0", "info": {"title": "t"}, "paths": paths}
    write(tmp_path / "api.json", json.dumps(document))
    api = "[servers.api]\nopenapi = 'api.json'\nbase_url = 'http://127.0.0.1:9'\n"
    a = backend_table("a", REQUIRED)
    with serving(path, a + api, MCP_TOOLS="-a_wipe,-api_drop") as web:
        before, pid = tools(web), facts(web, "a")["pid"]
        for pattern, text in (
            ("-a_wipe", api),
            ("-a_wipe", backend_table("b", REQUIRED) + api),
            ("-a_wipe", a + "tools.wipe.name = 'clear'\n" + api),
            ("-api_drop", a),
            ("-api_drop", a + api.replace("servers.api", "servers.shop")),
        ):
            assert f"MCP_TOOLS: '{pattern}' matches no tool" in web.reload(text)
            assert (tools(web), facts(web, "a")["pid"]) == (before, pid)
        assert "Reloaded" in web.reload(backend_table("a", args=["new"]) + api)
        assert tools(web) == before and facts(web, "a")["pid"] != pid


def test_all_workers_go_back_if_the_second_one_fails(path, tmp_path):
    only_once = json.dumps(f'mkdir lock && exec "{sys.executable}" "{BACKEND}"')
    table = f"[servers.a]\ncommand = 'sh'\nargs = ['-c', {only_once}]\n{REQUIRED}\n"
    with serving(path, key_table("old"), workers=2) as web:
        assert "failed" in web.reload(f"{table}{IN_EACH}\n{key_table('new')}")
        assert (tmp_path / "lock").exists()
        assert ask_each_worker(web, lambda: tools(web, bearer("old"))) == [set()] * 2


@contextmanager
def under_load(web, ask, callers=4):
    """Gives a count of each answer, which grows until the block ends."""
    answers, is_over = Counter(), threading.Event()

    def keep_asking(number):
        with Web(web.child, web.port) as own:
            own.headers["Connection"] = "close" if number % 2 else "keep-alive"
            for turn in range(MAX_CALLS):
                if is_over.is_set():
                    break
                answers[ask(own, number + turn)] += 1

    with ThreadPoolExecutor(callers) as pool:
        running = [pool.submit(keep_asking, number) for number in range(callers)]
        try:
            yield answers
        finally:
            is_over.set()
        for one in running:
            one.result()


def test_fifty_reloads_under_load_on_two_workers_lose_no_call(path):
    def version(number):
        """Each has a new policy and secret, and each fifth a new child too."""
        return (
            backend_table("same", REQUIRED, IN_EACH)
            + backend_table(
                "policy", REQUIRED, IN_EACH, f"tools.wipe.timeout = {100 + number}"
            )
            + backend_table("child", IN_EACH, args=[str(number // 5)])
            + key_table("k", secrets=["k", f"k{number}"])
        )

    def ask(own, turn):
        server = ("same", "policy", "child")[turn % 3]
        reply = own.ask(call(f"{server}_wipe"), bearer("k"))
        return text_of(reply.json()) if "result" in reply.json() else reply.text

    with serving(path, version(0), workers=2) as web:
        kept = ask_each_worker(web, lambda: facts(web, "policy")["pid"])
        with under_load(web, ask) as answers:
            for number in range(1, 51):
                goal = answers.total() + 6
                assert web.reload(version(number)) == "Reloaded 2 workers"
                wait_until(lambda goal=goal: answers.total() > goal, "some calls")
        assert list(answers) == ["wiped"]
        assert ask_each_worker(web, lambda: facts(web, "policy")["pid"]) == kept
        last = ask_each_worker(web, lambda: facts(web, "child", bearer("k50"))["args"])
        assert last == [["10"]] * 2

        def versions():
            below = psutil.Process(web.child.process.pid).children(recursive=True)
            with suppress(psutil.Error):
                commands = [one.cmdline() for one in below]
                return {one[-1] for one in commands if one[-2:-1] == [str(BACKEND)]}

        wait_until(lambda: versions() == {"10"}, "the replaced children to end")
    print(f"{answers.total()} calls")


PYTHON_SERVER = """
    from arbormcp import Server
    server = Server("own")
    server.tool(lambda: "%s", name="version", description="Which.")
"""


@pytest.mark.parametrize("host", HOSTS)
def test_the_workers_of_a_python_server_are_replaced_in_turn(tmp_path, host):
    def ask(own, turn=0):
        reply = own.ask(call("version"))
        return text_of(reply.json()) if "result" in reply.json() else reply.text

    path = tmp_path / "own.py"
    with serving(path, PYTHON_SERVER % "one", 2, **HOSTS[host]) as web:
        parent = psutil.Process(web.child.process.pid)
        with under_load(web, ask) as answers:
            assert "failed" in web.reload("this is no Python")
            assert web.reload(PYTHON_SERVER % "second") == "Replaced 2 workers"
            wait_until(lambda: len(parent.children()) == 2, "the old workers to end")
        assert answers.keys() <= {"one", "second"}
        assert ask_each_worker(web, lambda: ask(web)) == ["second"] * 2
        web.child.process.terminate()
        assert web.child.wait() == 0


def test_new_python_workers_share_one_reading_of_their_file(path, tmp_path):
    code = PYTHON_SERVER % "one" + f"    server.mount_all({str(path)!r})\n"
    write(path, key_table("old"))
    with serving(tmp_path / "own.py", code, workers=2) as web:
        parent = psutil.Process(web.child.process.pid)
        write(path, key_table("new"))
        assert web.reload() == "Replaced 2 workers"
        wait_until(lambda: len(parent.children()) == 2, "the old workers to end")
        write(path, "[keys")
        parent.children()[0].kill()
        wait_until(lambda: web.child.stderr.count("Serving own") == 5, "a successor")
        assert (
            ask_each_worker(web, lambda: tools(web, bearer("new"))) == [{"version"}] * 2
        )


def test_a_server_is_deployed_by_a_change_to_its_entry(path):
    with serving(path, backend_table("a", REQUIRED, "env.GIVEN = 1")) as web:
        web.reload()
        assert "no server is restarted" in web.child.stderr
        web.reload(backend_table("a", REQUIRED, "env.GIVEN = 2"))
        assert json.loads(text_of(web.ask(call("a_started")).json()))["GIVEN"] == "2"
        assert web.child.stderr.count("no server is restarted") == 1


def test_the_audit_log_tells_when_a_rotation_is_over(path, tmp_path):
    def secrets_used(*names):
        for name in names:
            web.ask(call("missing"), bearer(name))
        records = list(map(json.loads, audit.read_text().splitlines()))
        return [one.get("secret") for one in records[-len(names) :]]

    audit = tmp_path / "audit.log"
    text = key_table("k", secrets=["old", "new"]) + key_table("other")
    with serving(path, text, MCP_AUDIT_LOG=audit) as web:
        assert secrets_used("old", "new", "other") == [1, 2, None]
        web.reload(key_table("k", secrets=["new", "newer"]))
        assert secrets_used("new", "newer", "old") == [1, 2, None]


def test_each_reload_is_audited(path, tmp_path):
    audit = tmp_path / "audit.log"
    with serving(path, key_table("old"), MCP_AUDIT_LOG=audit) as web:
        for text in (None, "[keys", key_table("new")):
            web.reload(text)
        wait_until(lambda: audit.read_text().count("\n") == 3, "the records")
    records = list(map(json.loads, audit.read_text().splitlines()))
    assert [one["outcome"] for one in records] == ["ok", "error", "ok"]
    assert records[2]["detail"] == "keys added (new); keys removed (old)"


def test_one_python_worker_says_that_it_cannot_reload(tmp_path):
    with serving(tmp_path / "own.py", PYTHON_SERVER % "one") as web:
        hang_up(web.child, "MCP_WORKERS")
        assert text_of(web.ask(call("version")).json()) == "one"


def test_on_stdio_a_file_is_reloaded_and_any_other_server_stops(path, tmp_path):
    with Child(*RUN, write(path, "servers = {}")) as child:
        child.ask(initialize())
        child.send(notification("notifications/initialized"))
        child.ask(legacy("ping"))
        write(path, backend_table("a", REQUIRED))
        hang_up(child)
        assert child.receive()["method"].endswith("/list_changed")
    with Child(*RUN, write(tmp_path / "own.py", PYTHON_SERVER % "one")) as child:
        child.ask(initialize())
        child.process.send_signal(signal.SIGHUP)
        assert child.wait() == 0


# Leads a session of its own, on the terminal that it is given.
IN_A_TERMINAL = """
import fcntl, os, signal, sys, termios
os.setsid()
fcntl.ioctl(os.open(sys.argv[1], os.O_RDWR), termios.TIOCSCTTY, 0)
signal.signal(signal.SIGHUP, getattr(signal, sys.argv[2]))
os.execv(sys.executable, [sys.executable, *sys.argv[3:]])
"""


@pytest.mark.parametrize(
    ("workers", "handler"), [(1, "SIG_DFL"), (2, "SIG_DFL"), (1, "SIG_IGN")]
)
def test_a_closed_terminal_stops_it_unless_under_nohup(path, workers, handler):
    window, terminal = os.openpty()
    command = "-c", IN_A_TERMINAL, os.ttyname(terminal), handler, *RUN
    write(path, key_table("k"))
    with serving_http(*command, path, env={"MCP_WORKERS": workers}) as web:
        assert "Reloaded" in hang_up(web.child, f"{ONE_WORKER}|{WORKERS}")
        os.close(terminal)
        os.close(window)
        if handler == "SIG_DFL":
            assert web.child.wait() == 0
        else:
            wait_until(lambda: web.child.stderr.count("Reloaded") == 2, "a reload")
            assert tools(web, bearer("k")) == set()
