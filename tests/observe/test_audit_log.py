"""The audit log and `on_audit` lose nothing, and hold nothing that they should not."""

import json
import os
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest
from pydantic import BaseModel, SecretStr

from arbormcp import (
    AuditRecord,
    DefinitionError,
    Plugin,
    RPCError,
    Server,
    StartupError,
    testing,
)
from arbormcp.auth import Principal
from tests.auth.login.provider import running_provider
from tests.auth.login.rig import REDIRECT, login_at, serving
from tests.observe.rig import ADA, SERVER, Tail, calling, lines_of
from tests.support import (
    Child,
    call,
    serving_http,
    text_of,
    until,
    wait_until,
)
from tests.support.fleet import posix_only

ONCE = {"Connection": "close"}  # So that the next request may reach another worker.


def adder(**options):
    server = Server("shop", **options)

    @server.tool
    async def add(a: int) -> int:
        return a

    return server


@posix_only
def test_workers_share_the_file_while_it_is_rotated(audit):
    env = {"MCP_AUDIT_LOG": audit.path, "MCP_AUDIT_ARGUMENTS": "on", "MCP_WORKERS": 2}
    with serving_http(SERVER, env=env) as web, ThreadPoolExecutor(6) as callers:
        pids = set()
        wait_until(
            lambda: (
                pids.add(text_of(web.ask(call("pid"), ONCE).json())) or len(pids) > 1
            )
        )

        def work(number):
            arguments = {"user": f"{number} " + "x" * 4000, "phrase": "p"}
            web.ask(call("connect", arguments), ADA | ONCE).raise_for_status()
            if number in (100, 200):
                audit.path.rename(audit.path.with_suffix(f".{number}"))

        list(callers.map(work, range(300)))
        web.child.process.terminate()
        assert web.child.wait() == 0
    files = [lines_of(path) for path in audit.path.parent.iterdir()]
    assert len(files) == 3 and all(files)
    users = [one["arguments"].get("user") for file in files for one in file]
    assert sorted(int(user.split()[0]) for user in users if user) == [*range(300)]
    assert audit.path.stat().st_mode & 0o077 == 0


def test_a_restart_appends_and_a_kill_loses_nothing(audit):
    for _ in range(2):
        with calling("stdio", MCP_AUDIT_LOG=audit.path) as caller:
            caller.call("add", {"a": 1})
    first, second = audit.new()
    assert first["id"] != second["id"]


@posix_only
def test_a_line_that_a_full_disk_cut_short_spoils_no_other(audit):
    limited = (
        "import resource, runpy, sys;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100));"
        "runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    env = {"MCP_AUDIT_LOG": audit.path}
    with Child("-B", "-c", limited, SERVER, env=env) as child:
        assert text_of(child.ask(call("add", {"a": 1}))) == "1"
        assert child.ask(call("add", {"a": 2}))["error"]["code"] == 503
        child.rest()
    assert child.stderr.count("did not get this record") == 2
    with Child(SERVER, env=env) as child:
        child.ask(call("add", {"a": 3}))
    part, whole = audit.path.read_text().splitlines()
    assert len(part) == 100 and json.loads(whole)["outcome"] == "ok"


@posix_only
def test_calls_are_refused_while_the_file_cannot_be_written(tmp_path, backend):
    folder, ledger = tmp_path / "logs", tmp_path / "ledger"
    folder.mkdir()
    audit = Tail(folder / "audit.jsonl")
    env = {"MCP_AUDIT_LOG": audit.path, "LEDGER": ledger, "MCP_BACKEND": backend}
    with calling("http", **env) as caller:
        caller.call("add", {"a": 1})
        shutil.rmtree(folder)
        assert "did not run" in caller.call("add", {"a": 2})["error"]["message"]
        assert caller.web.get("/readyz").status_code == 503
        caller.child.logged("MCP_AUDIT_LOG cannot be written")
        assert ledger.read_text() == "add\n"

        folder.mkdir()
        assert caller.web.get("/readyz").status_code == 200
        assert text_of(caller.call("add", {"a": 3})) == "3"
        assert [record["outcome"] for record in audit.new()] == ["limited", "ok"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_no_call_runs_on_a_full_disk_and_the_log_gets_the_records(tmp_path):
    env = {"MCP_AUDIT_LOG": "/dev/full", "LEDGER": tmp_path / "ledger"}
    with Child(SERVER, env=env) as child:
        assert child.ask(call("add", {"a": 1}))["error"]["code"] == 503
        child.rest()
    assert not env["LEDGER"].exists()
    assert json.loads(child.stderr.partition("this record: ")[2])["name"] == "add"


def test_stderr_takes_the_records():
    with Child(SERVER, env={"MCP_AUDIT_LOG": " STDERR "}) as child:
        child.ask(call("add", {"a": 1}))
        assert child.rest() == []
    records = [json.loads(one) for one in child.stderr.splitlines() if one[0] == "{"]
    assert [record["outcome"] for record in records] == ["ok"]


def test_a_stderr_that_nobody_reads_refuses_calls_and_blocks_nothing():
    env = {"MCP_AUDIT_LOG": "stderr", "MCP_AUDIT_ARGUMENTS": "true"}
    options = {str(key): "x" * 4000 for key in range(60)}
    with Child(SERVER, env=env, read_stderr=False) as child:
        for _ in range(30):
            child.ask(call("nothing", options))
        assert "audit log" in child.ask(call("add", {"a": 1}))["error"]["message"]


def test_a_flood_of_strangers_is_summed(audit):
    with serving_http(SERVER, env={"MCP_AUDIT_LOG": audit.path}) as web:
        for number in range(300):
            web.ask(call(f"tool{number}"), {"Authorization": f"Bearer guess-{number}"})
            if number < 50:
                web.get(f"/hooks/{number}")
        web.ask(call("wipe"), ADA)
        web.child.process.terminate()
        web.child.wait()
    records, totals = audit.new(), Counter()
    for record in records:
        totals[record["outcome"]] += record.get("count", 1)
    assert totals == {"unauthenticated": 300, "unknown": 50, "denied": 1}
    assert len(records) < 30 and "guess" not in audit.path.read_text()
    most = max(records, key=lambda record: record.get("count", 1))
    assert (most["name"], most["address"]) == (None, "127.0.0.1")


def test_a_callers_text_stays_text(audit):
    forged = 'a"}\n{"outcome":"ok"}\r\u2028\x85\x1b[2J'
    with calling("stdio", MCP_AUDIT_LOG=audit.path) as caller:
        caller.call(forged)
        caller.call("x" * 100_000)
        caller.ask("resources/read", {"uri": "db://ada:hunter2-pw@host/a"})
    first, second, third = map(json.loads, audit.path.read_text("utf-8").splitlines())
    assert first["name"] == forged and len(second["name"]) < 600
    assert third["name"] == "db://ada:[REDACTED]@host/a"


def test_arguments_are_kept_only_on_request_and_redacted(audit):
    sent = {"user": "ada", "phrase": "open sesame", "options": {"password": "hunter2"}}
    kept = sent | {"phrase": "[REDACTED]", "options": {"password": "[REDACTED]"}}
    with calling("stdio", MCP_AUDIT_LOG=audit.path) as caller:
        caller.call("connect", sent)
    assert "arguments" not in audit.new()[0]

    with calling("stdio", MCP_AUDIT_LOG=audit.path, MCP_AUDIT_ARGUMENTS=1) as caller:
        caller.call("connect", sent)
        caller.call("connect", json.dumps(sent))
        caller.call("connect", {"padding": "x" * 1_000_000} | sent)
    plain, as_text, padded = (record["arguments"] for record in audit.new())
    assert plain == as_text == kept
    assert padded.pop("padding").endswith("bytes cut]") and padded == kept


@pytest.mark.anyio
async def test_secrets_are_masked_however_they_are_wrapped(monkeypatch, tmp_path):
    class Account(BaseModel):
        phrase: SecretStr

    monkeypatch.setenv("MCP_AUDIT_ARGUMENTS", "true")
    for variable in "MCP_AUDIT_LOG", "MCP_TRACE":
        monkeypatch.setenv(variable, str(tmp_path / variable))
    server = Server("shop", tool_search=True)

    @server.tool
    def connect(accounts: list[Account]) -> None: ...

    server.tool(connect, name="guarded", scopes=["admin"])
    accounts = [{"phrase": "open sesame"}]
    async with testing.Client(server, principal=Principal("ada")) as client:
        for sent in accounts, json.dumps(accounts), "[" * 100_000:
            for name in "connect", "guarded":
                direct = {"name": name, "arguments": {"accounts": sent}}
                for params in direct, {"name": "call_tool", "arguments": direct}:
                    with suppress(RPCError):
                        await client.request("tools/call", params)
    assert len(lines_of(tmp_path / "MCP_AUDIT_LOG")) == 12
    for path in tmp_path.iterdir():
        assert "REDACTED" in path.read_text() and "sesame" not in path.read_text()


SECRET = {"my_phrase": "open sesame"}


@pytest.mark.anyio
@pytest.mark.parametrize(
    "arguments",
    [
        "\xa0" + json.dumps({"accounts": [SECRET]}),
        {"accounts": "\xa0" + json.dumps([SECRET])},
        {"accounts": json.dumps([SECRET]) + "\f"},
        {"accounts": SECRET},
        {"accounts": json.dumps(SECRET)},
        {"accounts": [{"myPhrase": "open sesame"}]},
        {"arguments": {"accounts": [SECRET]}},
        {"words": "open sesame"},
        {"Words": ["open sesame"]},
        {"accounts": [SECRET], "other": "[" * 900 + "]" * 900},
    ],
    ids=lambda arguments: ascii(arguments)[:50],
)
async def test_a_misplaced_secret_is_masked(monkeypatch, tmp_path, arguments):
    class Account(BaseModel):
        my_phrase: SecretStr

    monkeypatch.setenv("MCP_AUDIT_ARGUMENTS", "true")
    for variable in "MCP_AUDIT_LOG", "MCP_TRACE":
        monkeypatch.setenv(variable, str(tmp_path / variable))
    server = Server("shop")

    @server.tool
    def connect(
        accounts: list[Account] | None = None, words: list[SecretStr] | None = None
    ) -> None: ...

    async with testing.Client(server) as client:
        await client.request("tools/call", {"name": "connect", "arguments": arguments})
    for name in "MCP_AUDIT_LOG", "MCP_TRACE":
        written = (tmp_path / name).read_text()
        assert "REDACTED" in written and "sesame" not in written


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        ({"MCP_AUDIT_LOG": "true"}, "the path of a file, or stderr"),
        ({"MCP_AUDIT_LOG": "stdout"}, "the path of a file, or stderr"),
        ({"MCP_AUDIT_LOG": "no/such/folder/a.jsonl"}, "No such file"),
        ({"MCP_AUDIT_LOG": "."}, "MCP_AUDIT_LOG must be a file"),
        ({"MCP_AUDITLOG": "a.jsonl"}, "Did you mean MCP_AUDIT_LOG"),
        ({"MCP_AUDIT_LOGS": "a.jsonl"}, "Did you mean MCP_AUDIT_LOG"),
        ({"MCP_AUDIT_ARGUMENTS": "true"}, "needs MCP_AUDIT_LOG"),
        ({"MCP_TRACE": "1"}, "the path of a file, or stderr"),
        ({"MCP_METRICS": "9090"}, "MCP_METRICS must be one of"),
    ],
)
def test_a_mistyped_setting_stops_the_start(monkeypatch, tmp_path, env, complaint):
    async def start():
        async with adder().running():
            pass

    monkeypatch.chdir(tmp_path)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=complaint):
        anyio.run(start)
    assert os.listdir() == []


@pytest.mark.anyio
async def test_hooks_get_the_logs_records_before_the_lifespan_ends(audit, monkeypatch):
    monkeypatch.setenv("MCP_AUDIT_LOG", str(audit.path))
    plain, awaited, wrapped, threads = [], [], [], set()

    async def lifespan():
        yield
        assert len(plain) == len(awaited) == len(wrapped) == 20
        threads.add("closed")

    async def keep(record, records=awaited):
        await anyio.sleep(0.001)
        records.append(record)

    server = adder(lifespan=lifespan)
    server.on_audit(plain.append)
    server.on_audit(keep)
    server.on_audit(lambda record: keep(record, wrapped))
    server.on_audit(lambda record: threads.add(threading.current_thread()))
    async with testing.Client(server, principal=Principal("ada")) as client:
        for number in range(20):
            await client.call_tool("add", {"a": number})
        with pytest.raises(DefinitionError, match="before the server starts"):
            server.on_audit(print)
    assert plain == awaited == wrapped and isinstance(plain[0], AuditRecord)
    assert [record.id for record in plain] == [line["id"] for line in audit.new()]
    assert (plain[0].principal, plain[0].outcome) == ("ada", "ok")
    assert "closed" in threads and threading.current_thread() not in threads


@pytest.mark.anyio
async def test_a_record_that_a_hook_fails_on_is_logged(caplog):
    server, seen = adder(), []

    @server.on_audit
    def keep(record):
        if record.outcome == "invalid":
            raise OSError("The database is away.")
        seen.append(record.outcome)

    async with testing.Client(server) as client:
        for value in 1, "many", 2:
            await client.call_tool("add", {"a": value})
    assert seen == ["ok", "ok"]
    assert "The database is away" in caplog.text
    assert '"outcome":"invalid"' in caplog.text


@pytest.mark.anyio
async def test_a_hook_that_falls_behind_has_calls_refused(monkeypatch):
    monkeypatch.setattr("arbormcp._observe.audit.MAX_WAITING_RECORDS", 3)
    server, seen, may_go_on = adder(), [], anyio.Event()

    @server.on_audit
    async def keep(record):
        await may_go_on.wait()
        seen.append(record.outcome)

    async with testing.Client(server) as client:
        for _ in range(3):
            await client.call_tool("add", {"a": 1})
        with pytest.raises(RPCError, match="fallen behind"):
            await client.call_tool("add", {"a": 1})
        may_go_on.set()
        await until(lambda: len(seen) >= 4)
        await client.call_tool("add", {"a": 1})
    assert seen == ["ok", "ok", "ok", "limited", "ok"]


@pytest.mark.anyio
async def test_mounts_custom_methods_and_the_search_are_named():
    class Stock(Plugin):
        def on_init(self, ctx):
            ctx.add_method("stock/count", lambda: {"count": 1})

    server, child = adder(tool_search=True), adder()
    everything, childs = [], []
    server.on_audit(everything.append)
    child.on_audit(childs.append)
    server.mount(child, "eu")
    server.mount(child, "us")
    server.use(Stock())
    async with testing.Client(server) as client:
        await client.call_tool("add", {"a": 1})
        await client.call_tool("us_add", {"a": 1})
        await client.call_tool("call_tool", {"name": "eu_add", "arguments": {"a": 1}})
        await client.call_tool("call_tool", {"name": "nothing"})
        await client.request("stock/count")
    assert [(one.method, one.name, one.server, one.outcome) for one in everything] == [
        ("tools/call", "add", None, "ok"),
        ("tools/call", "us_add", "us", "ok"),
        ("tools/call", "eu_add", "eu", "ok"),
        ("tools/call", "call_tool", None, "unknown"),
        ("stock/count", "stock/count", None, "ok"),
    ]
    assert childs == everything[1:3]


@pytest.mark.anyio
async def test_a_hook_that_would_be_ignored_is_refused():
    server, child = adder(), Server("child")
    child.on_audit(print)
    async with server.running():
        with pytest.raises(DefinitionError, match="before the server starts"):
            server.mount(child)


def test_a_hook_must_take_a_record():
    with pytest.raises(DefinitionError, match=r"hook\(record\)"):
        adder().on_audit(lambda: None)


@pytest.mark.anyio
async def test_sign_ins_are_recorded(audit, monkeypatch):
    monkeypatch.setenv("MCP_AUDIT_LOG", str(audit.path))
    admitted = [True]
    with running_provider() as provider:
        login = login_at(provider.url, allow=lambda claims: admitted[0])
        async with serving(provider, login) as visitor:
            tokens = await visitor.sign_in()
            await visitor.call(tokens)
            form = {"token": tokens["refresh_token"], "client_id": visitor.client_id}
            await visitor.post("/oauth/revoke", data=form)
            await visitor.refresh(tokens)
            await visitor.consent(decision="deny")
            admitted[0] = False
            await visitor.come_back()
    records = audit.new()
    person = records[0]["principal"]
    assert person and records[0]["name"] == REDIRECT
    assert [(one["method"], one["outcome"], one["principal"]) for one in records] == [
        ("sign-in", "ok", person),
        ("tools/call", "ok", person),
        ("sign-out", "ok", person),
        ("sign-in", "invalid", None),
        ("sign-in", "declined", None),
        ("sign-in", "denied", person),
    ]
    assert tokens["access_token"] not in audit.path.read_text()
