"""The servers and keys of our own layout."""

import json
import sys

import pytest

from arbormcp import Server, StartupError
from arbormcp._config.config_file import read_config
from arbormcp._server.from_config import server_from
from arbormcp.auth import Principal
from arbormcp.logging import redact
from arbormcp.testing import Client
from tests.config.rig import BACKEND, backend_table, bearer, key_table
from tests.support import call, serving_http, text_of
from tests.support.commands import RUN, complaint, output, write

SECRET = "hunter2-hunter2-hunter2"
HOSTS_ENTRY = {"command": sys.executable, "args": [str(BACKEND)]}


@pytest.fixture
def file(tmp_path):
    def file(text, **entries):
        if entries:
            write(tmp_path / "mcp.json", json.dumps({"mcpServers": entries}))
            text = f'servers_from = ["mcp.json"]\n{text}'
        return write(tmp_path / "door.toml", text)

    return file


async def started(server, caller, **arguments):
    async with Client(server, principal=caller and Principal(caller)) as client:
        result = await client.call_tool("a_started", arguments)
    return result.text if result.is_error else json.loads(result.text)


def test_an_entry_has_the_same_options_in_either_file(file):
    options = {
        "include": ["s*", "wipe"],
        "exclude": ["wipe"],
        "scopes": ["eng"],
        "contract": "a.json",
        "prompts": False,
        "resources": False,
        "required": True,
        "revision": "2025-11-25",
        "restart": {"max_delay": 5},
        "concurrency": 2,
        "shared": False,
        "idle_timeout": 1.5,
        "max_connections": 3,
        "tools": {"started": {"name": "s", "arguments": {"user": "${caller:id}"}}},
    }
    hosts = read_config(file("", a=HOSTS_ENTRY | options))
    path = file("").with_name("own.json")
    own = {"name": "x", "servers": {"a": HOSTS_ENTRY | options}}
    ours = read_config(write(path, json.dumps(own)))
    assert hosts.warnings == ours.warnings == []
    for name in ("target", *options):
        assert getattr(hosts.servers["a"], name) == getattr(ours.servers["a"], name)
    assert ours.servers["a"].contract == str(path.with_name("a.json"))


def test_a_table_adds_to_a_hosts_entry_and_lifts_no_restriction(file):
    entry = HOSTS_ENTRY | {"disabledTools": ["wipe"], "env": {"GIVEN_A": "1"}}
    entry |= {"exclude": ["hold"], "prompts": False}
    table = """
[servers.a]
exclude = []
prompts = true
env = { GIVEN_B = 2 }
tools.started.name = "facts"
[servers.off]
scopes = ["eng"]
"""
    path = file(table, a=entry, off=HOSTS_ENTRY | {"disabled": True})
    listing = json.loads(output("list", path, "--json"))
    assert [tool["name"] for tool in listing["tools"]] == ["a_facts"]
    assert not listing.get("prompts")
    facts = json.loads(output("call", path, "a_facts"))
    assert (facts["GIVEN_A"], facts["GIVEN_B"]) == ("1", "2")
    assert facts["cwd"] == str(path.parent)


def test_the_hosts_entry_for_this_same_file_is_skipped(file):
    door = {"command": "arbormcp", "args": ["run", "door.toml"]}
    assert list(read_config(file("", a=HOSTS_ENTRY, door=door)).servers) == ["a"]


@pytest.mark.anyio
async def test_a_hosts_demand_for_approval_becomes_a_confirmation(file):
    tools = {name: {"approval_mode": "prompt"} for name in ("wipe", "absent")}
    path = file(
        "servers.a.tools.wipe.confirm = false", a=HOSTS_ENTRY | {"tools": tools}
    )
    asked = []

    def decline(question):
        asked.append(question)
        return False

    async with Client(server_from(path), answers=decline) as client:
        assert not (await client.call_tool("a_started")).is_error and not asked
        assert (await client.call_tool("a_wipe")).is_error and len(asked) == 1


def test_keys_have_only_the_scopes_that_they_name(file, backend):
    path = file(
        backend_table("a", 'scopes = ["eng"]')
        + key_table("eng", 'scopes = ["eng"]', secrets=["old", "new"])
        + key_table("guest")
        + key_table("admin", "unrestricted = true")
    )
    env = {"MCP_API_KEY": "", "MCP_BACKEND": backend}
    with serving_http(*RUN, path, env=env) as web:
        statuses = {
            name: web.ask(call("a_wipe"), bearer(name)).status_code
            for name in ("old", "new", "guest", "admin", "eng")
        }
    assert statuses == {"old": 200, "new": 200, "guest": 403, "admin": 200, "eng": 401}


def test_keys_are_not_passed_over_when_authentication_is_off(file):
    path = file(key_table("eng"))
    assert "has keys" in complaint("run", path, "--transport=http", "--auth-disabled")


def test_mount_all_gives_a_python_server_the_servers_and_keys(file, tmp_path):
    path = file(backend_table("a") + key_table("eng"))
    script = f"""
        from arbormcp import Server
        server = Server("own")
        server.tool(lambda: "mine", name="own", description="Mine.")
        server.mount_all({str(path)!r})
        server.run()
    """
    with serving_http(write(tmp_path / "own.py", script)) as web:
        for tool, text in (("own", "mine"), ("a_wipe", "wiped")):
            assert text_of(web.ask(call(tool), bearer("eng")).json()) == text
    with pytest.raises(StartupError, match="lists: "):
        Server("own").mount_all(file("name = 'x'\nlists = [{id = 'a', items = []}]"))


@pytest.mark.anyio
async def test_each_caller_gets_its_own_values_and_nobody_elses(file, monkeypatch):
    monkeypatch.setenv("TOKEN", "the operator's")
    path = file(
        backend_table(
            "a",
            'env = { GIVEN = "${caller:TOKEN}", GIVEN_ID = "${caller:id}" }',
            'tools.started.arguments = { user = "${caller:id}" }',
        )
        + key_table("build-robot", 'values = { TOKEN = "$${caller:id} of-the-robot" }')
        + key_table("other", 'values = { TOKEN = "of-the-other" }')
        + key_table("bare")
    )
    server = server_from(path)
    facts = await started(server, "build-robot")
    assert facts["GIVEN"] == "${caller:id} of-the-robot"
    assert facts["GIVEN_ID"] == facts["user"] == "build-robot"
    assert redact("build-robot") == "build-robot"
    assert "robot" not in redact(facts["GIVEN"])
    assert (await started(server, "other"))["GIVEN"] == "of-the-other"
    for caller in ("bare", None):
        assert "TOKEN" in await started(server, caller)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("%s", "a b; $(c) /d", "a b; $(c) /d"),
        ("--name=%s", "-x", "--name=-x"),
        ("%s", "--all", None),
        ("/data/%s/notes", "../b:/c", "/data/..%2Fb%3A%2Fc/notes"),
        ("/data/%s", "..", None),
        ("--in=/data/notes of %s", "a/../b", "--in=/data/notes of a%2F..%2Fb"),
        ("Authorization: Bearer %s", "a\nX-Admin: 1", None),
        ("%s/notes", "/etc", "%2Fetc/notes"),
        ("db://app:%s@db/app", "p@other/?é", "db://app:p%40other%2F%3F%C3%A9@db/app"),
        ('{"t": "%s"}', '", "admin": "1', r'{"t": "\", \"admin\": \"1"}'),
    ],
)
async def test_a_callers_value_stays_text(file, text, value, expected):
    path = file(
        backend_table("a", args=[text % "${caller:V}"])
        + key_table("k", f"values.V = {json.dumps(value)}")
    )
    facts = await started(server_from(path), "k")
    if expected is None:
        assert "V cannot be used" in facts and value not in facts
    else:
        assert facts["args"] == [expected]


@pytest.mark.anyio
async def test_a_callers_value_adds_no_header_or_cookie(file, tmp_path):
    app = """
        from fastapi import FastAPI, Request
        app = FastAPI()

        @app.get("/", operation_id="started")
        def started(request: Request):
            return dict(request.headers)
    """
    write(tmp_path / "headers_app.py", app)
    path = file(
        '[servers.a]\nopenapi = "headers_app.py:app"\nauth = "${caller:V}"\n'
        'headers.Cookie = "session=${caller:V}"\n'
        + key_table("plain", 'values.V = "a/b=c"')
        + key_table("lines", r'values.V = "a\r\nX-Admin: 1"')
        + key_table("cookies", 'values.V = "a;admin=1"')
    )
    server = server_from(path)
    sent = await started(server, "plain")
    assert (sent["authorization"], sent["cookie"]) == ("Bearer a/b=c", "session=a/b=c")
    for caller in ("lines", "cookies"):
        refusal = await started(server, caller)
        assert isinstance(refusal, str) and "admin" not in refusal.lower()


def test_secrets_come_from_files_before_the_environment(file, tmp_path, monkeypatch):
    monkeypatch.setenv("ONE", "of-the-environment")
    write(tmp_path / "keys.env", "ONE='with,a,comma'\n")
    (tmp_path / "two").write_bytes(b"\xef\xbb\xbfof-its-own-file\r\n")
    text = """
        env_file = "keys.env"
        keys.a.secrets = "${ONE}"
        keys.b.secrets = ["${file:two}"]
    """
    keys = read_config(file(text)).keys
    assert [key.secrets for key in keys.values()] == [
        ["with,a,comma"],
        ["of-its-own-file"],
    ]


def test_a_setting_in_the_env_file_is_not_passed_over(file, tmp_path):
    write(tmp_path / "keys.env", "MCP_READ_ONLY=true")
    with pytest.raises(StartupError, match="MCP_READ_ONLY has no effect there"):
        read_config(file("env_file = 'keys.env'\nkeys = {}"))


def test_long_instructions_come_from_a_file(file, tmp_path):
    write(tmp_path / "long.md", "Be brief. " * 10_000)
    path = file("name = 'x'\ninstructions = '${file:long.md}'")
    assert (
        json.loads(output("list", path, "--json"))["instructions"].count(".") == 10_000
    )


COMMAND, URL = (
    "[servers.a]\ncommand = 'a'\n",
    "[servers.a]\nurl = 'http://127.0.0.1:9'\n",
)


@pytest.mark.parametrize(
    ("text", "key", "fix"),
    [
        ("format = 2", "format", "Upgrade"),
        ("server.a.command = 'a'", "server", "'servers'"),
        ("[[servers]]\ncommand = 'a'", "servers", "[servers.NAME]"),
        ("[servers]\ncommand = 'a'", "servers.command", "[servers.NAME]"),
        ("servers_from = 'absent.json'", "servers_from: absent.json", "Cannot read"),
        ("servers_from = ['door.toml']", "servers_from: door.toml", "host"),
        ("env_file = 'absent'\nkeys = {}", "env_file", "Cannot read"),
        ("servers.a.scopes = ['x']", "servers.a", "command, url or openapi"),
        (COMMAND + "url = 'http://a'", "servers.a", "Keep one"),
        (COMMAND + "exlude = ['x']", "servers.a.exlude", "'exclude'"),
        (COMMAND + "scope = 'x'", "servers.a.scope", "'scopes'"),
        (COMMAND + "scopes = ['']", "servers.a.scopes", "Remove"),
        (COMMAND + "scopes = ''", "servers.a.scopes", "Remove"),
        (COMMAND + "args = '-y a'", "servers.a.args", "a list"),
        (COMMAND + "env.A = 1.10", "servers.a.env.A", "in quotes"),
        (COMMAND + "env.A = '${UNSET_VARIABLE}'", "servers.a.env.A", "Set it"),
        (COMMAND + "env.A = '${caller.A}'", "servers.a.env.A", "${caller:NAME}"),
        (COMMAND + "headers.A = '%s'", "servers.a.headers", "goes with url"),
        (COMMAND + "concurrency = 0", "servers.a.concurrency", "at least 1"),
        (COMMAND + "revision = 'new'", "servers.a", "Choose from"),
        (COMMAND + "contract = 'absent.json'", "servers.a.contract", "--save"),
        (COMMAND + "tools = ['x']", "servers.a.tools", "a table"),
        (COMMAND + "tools.x.confrim = true", "servers.a.tools.x.confrim", "'confirm'"),
        (COMMAND + "shared = 'nope'", "servers.a.shared", "true or false"),
        (COMMAND + "prompts = 'none'", "servers.a.prompts", "Give it a value"),
        (COMMAND + "enabled = ''", "servers.a.enabled", "Give it a value"),
        (COMMAND + "include = 'None'", "servers.a.include", "Give it a value"),
        (COMMAND + "tools.t.timeout = 'null'", "tools.t.timeout", "Give it a value"),
        (COMMAND + "tools.t.confirm = 'fasle'", "tools.t.confirm", "a question"),
        (COMMAND + "tools.'*'.name = 'x'", "servers.a", "one tool"),
        (URL + "shared = true\nauth = '${caller:A}'", "servers.a", "shared"),
        (COMMAND + "scopes = ['${caller:A}']", "servers.a.scopes[0]", "Put "),
        (COMMAND + "args = ['sh', '-lc', 'x ${caller:A}']", "servers.a.args", "in env"),
        (COMMAND + "[servers.'a ']\ncommand = 'a'", "servers.a ", "Rename"),
        ("servers.a.command = '${caller:A}'", "servers.a.command", "Put "),
        ("servers.a.url = 'http://${caller:A}/'", "servers.a.url", "Put "),
        ("servers.a.url = 'a.example/%s'", "servers.a.url", "https://"),
        (URL + "auth = '%s'", "servers.a.auth", '"caller"'),
        (URL + "auth = 'caller'\nheaders.authorization = '%s'", "servers.a", "either"),
        (URL + "oauth.client_secret = '%s'", "servers.a.oauth", "Set auth"),
        (URL + 'headers.A = "%s\\nB: 1"', "servers.a", "one line"),
        (URL + "headers.A = 'a\xa0${caller:A}'", "servers.a", "printable ASCII"),
        ("servers.a.openapi = 'absent.json'", "servers.a.openapi", "cannot be read"),
        ("servers.a = {openapi = 'a', shared = true}", "servers.a.shared", "Remove"),
        ("keys.a = '%s'", "keys.a", "[keys.NAME]"),
        ("keys.a.secret = '%s'", "keys.a.secret", "'secrets'"),
        ("keys.a.secrets = []", "keys.a.secrets", "at least 1"),
        ("keys.a.secrets = [' ']", "keys.a.secrets[0]", "non-empty"),
        ("keys.a.secrets = ['$KEY']", "keys.a.secrets[0]", "${NAME}"),
        ("keys.a.secrets = ['Bearer %s']", "keys.a.secrets[0]", "one word"),
        ("keys.a.secrets = ['${file:absent}']", "keys.a.secrets[0]", "Cannot read"),
        ("keys.'a#b'.secrets = ['%s']", "keys.a#b", "without '#'"),
        ("keys = {a.secrets = '%s', b.secrets = '%s'}", "keys.b.secrets", "its own"),
        (
            "keys.a = {secrets = '%s', values.id = 'x'}",
            "keys.a.values.id",
            "other than",
        ),
        ("keys.a.secrets = [%s]", "This is not valid TOML", "line 1"),
    ],
)
def test_a_mistake_is_one_line_with_the_key_and_the_fix(file, text, key, fix):
    with pytest.raises(StartupError) as raised:
        server_from(file(text.replace("%s", SECRET)))
    [line] = str(raised.value).splitlines()
    assert key in line and fix in line and "door.toml: " in line
    assert SECRET not in line and redact(line) == line


@pytest.mark.parametrize(
    ("word", "meant"), [("no", False), (" On", True), ("0", False)]
)
def test_a_flag_may_come_from_a_variable(file, monkeypatch, word, meant):
    monkeypatch.setenv("FLAG", word)
    text = COMMAND + "shared = '${FLAG}'\ntools.t.confirm = '${FLAG}'"
    entry = read_config(file(text)).servers["a"]
    assert entry.shared is meant and entry.tools["t"].confirm is meant


def test_a_hosts_entry_takes_no_void_text_for_a_flag_either(file):
    with pytest.raises(StartupError, match=r"a\.resources: Give it a value"):
        read_config(file("", a=HOSTS_ENTRY | {"resources": "none"}))


def test_a_misspelt_name_is_pointed_out(file):
    assert "Did you mean github?" in complaint(
        "check", file("servers.gihub.scopes = ['x']", github=HOSTS_ENTRY)
    )
    text = backend_table("a", "env.A = '${caller:TOKEN}'") + key_table(
        "k", "values.TOKN = 'x'"
    )
    [warning] = read_config(file(text)).warnings
    assert warning.startswith("keys.k.values.TOKN: ")
