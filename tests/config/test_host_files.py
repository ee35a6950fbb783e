"""Reading the lists of servers that hosts keep, each by its own manual."""

import json
import os
import random
import sys

import pytest
import tomli_w

from arbormcp import StartupError
from arbormcp._config.config_file import read_config
from arbormcp._config.description import Address, Command, SignIn
from arbormcp.logging import redact
from tests.support.commands import write

SAVED = """
    // My servers
    {
      "mcpServers": {
        "git": {
          "command": "uvx", /* from PATH */
          "args": ["mcp-server-git", "--depth", 5, "a//b",],
          "env": {"NAME": "café", "FAST": true, "UNUSED": null},
          "cwd": "repo",
          "autoApprove": ["log"],
        },
        "docs": {
          "type": "Streamable-HTTP",
          "url": " https://docs.example/mcp ",
          "headers": {"Authorization": "Bearer ${DOCS_TOKEN}"}
        },
        "off": {"command": "${NEVER_SET}", "disabled": true},
      },
    }
    // The end"""


@pytest.fixture
def read(tmp_path):
    def read(servers, name="mcp.json", key="mcpServers", **settings):
        dumps = tomli_w.dumps if name.endswith(".toml") else json.dumps
        return read_config(write(tmp_path / name, dumps({key: servers, **settings})))

    return read


def targets(config):
    return {name: entry.target for name, entry in config.servers.items()}


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")],
)
def test_a_file_as_people_save_it(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setenv("DOCS_TOKEN", 'stapled "battery"')
    path = tmp_path / "MCP.JSON"
    path.write_text(SAVED, encoding=encoding, newline=newline)
    config = read_config(path)
    assert targets(config) == {
        "git": Command(
            ["uvx", "mcp-server-git", "--depth", "5", "a//b"],
            {"NAME": "café", "FAST": "true"},
            str(tmp_path / "repo"),
        ),
        "docs": Address(
            "https://docs.example/mcp", {"Authorization": 'Bearer stapled "battery"'}
        ),
    }
    assert config.warnings == []
    assert 'stapled "battery"' in config.secrets and "battery" not in repr(config)


@pytest.mark.parametrize(
    ("name", "key", "entry"),
    [
        (".mcp.json", "mcpServers", {"type": "stdio"}),
        (".vscode/mcp.json", "servers", {"type": "stdio"}),
        (".cursor/mcp.json", "mcpServers", {}),
        (".gemini/settings.json", "mcpServers", {"trust": True}),
        (".copilot/mcp-config.json", "mcpServers", {"type": "local", "tools": ["*"]}),
        (".kiro/settings/mcp.json", "mcpServers", {"disabled": False}),
        (".zed/settings.json", "context_servers", {"source": "custom"}),
        (".codex/config.toml", "mcp_servers", {"enabled": True}),
    ],
)
def test_each_layout_starts_its_servers_in_the_workspace(
    read, tmp_path, name, key, entry
):
    config = read({"a": {"command": "./start", "args": ["x"], **entry}}, name, key)
    assert targets(config) == {"a": Command(["./start", "x"], {}, str(tmp_path))}
    assert config.warnings == []


@pytest.mark.parametrize(
    "name", [".cursor/mcp.json", ".claude.json", ".config/Code/User/mcp.json"]
)
def test_a_users_own_file_starts_its_servers_in_the_current_directory(
    read, tmp_path, monkeypatch, name
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    project = write(tmp_path / "project" / "README", "").parent
    monkeypatch.chdir(project)
    config = read({"a": {"command": "x", "args": ["${workspaceFolder}"]}}, name)
    assert targets(config) == {"a": Command(["x", str(project)], {}, str(project))}


def test_variables_in_the_spellings_of_hosts(read, tmp_path, monkeypatch):
    monkeypatch.setenv("ONE", "${TWO}")
    write(tmp_path / "key.txt", "from a file\n")
    filled = {
        "${ONE}": "${TWO}",
        "${env:ONE}": "${TWO}",
        "${NEVER_SET:-x}": "x",
        "$${ONE}": "${ONE}",
        "$ONE ${": "$ONE ${",
        "${workspaceFolder}${/}a": f"{tmp_path}{os.sep}a",
        "${workspaceFolderBasename}": tmp_path.name,
        "${file:key.txt}": "from a file",
    }
    config = read({"a": {"command": "x", "args": [*filled]}}, ".vscode/mcp.json")
    assert targets(config)["a"].words[1:] == [*filled.values()]


def test_an_entrys_own_variables_come_first(read, tmp_path, monkeypatch):
    monkeypatch.setenv("REGION", "ours")
    (tmp_path / ".env").write_bytes(
        b'\xef\xbb\xbf# Keys\r\nexport ZONE="a b"\r\nREGION=file\r\nRAW=${HOME}\r\n'
    )
    entry = {
        "command": "x",
        "args": ["${REGION}", "${env:REGION}", "${ZONE}"],
        "env": {"REGION": "north"},
        "envFile": "${workspaceFolder}/.env",
    }
    command = targets(read({"a": entry}, ".vscode/mcp.json", "servers"))["a"]
    assert command.words == ["x", "north", "ours", "a b"]
    assert command.env == {"ZONE": "a b", "REGION": "north", "RAW": "${HOME}"}


@pytest.mark.parametrize("name", [".gemini/settings.json", "mcp-config.json"])
def test_variables_without_braces(read, monkeypatch, name):
    monkeypatch.setenv("REGION", "north")
    servers = {
        "a": {"command": "x", "env": {"A": "$REGION/1", "B": "pa$word"}},
        "b": {"httpUrl": "https://b.example", "headers": {"A": "Bearer $NEVER_SET"}},
    }
    config = read(servers, name)
    assert targets(config)["a"].env == {"A": "north/1", "B": "pa$word"}
    assert "NEVER_SET" in config.unfilled[0] and "b" not in config.servers


def test_gemini_reads_the_projects_env_file(read, tmp_path):
    write(tmp_path / ".env", "ONLY_IN_THE_FILE=1")
    entry = {"command": "x", "env": {"A": "$ONLY_IN_THE_FILE"}}
    assert targets(read({"a": entry}, ".gemini/settings.json"))["a"].env == {"A": "1"}


def test_an_input_comes_from_a_variable_or_its_default(read, monkeypatch):
    inputs = [{"id": "pass-phrase", "password": True}, {"id": "path", "default": "/a"}]
    servers = {
        "a": {"command": "x"},
        "b": {"command": "x", "args": ["${input:pass-phrase}", "${input:path}"]},
    }
    config = read(servers, key="servers", inputs=inputs)
    assert list(config.servers) == ["a"]
    assert "MCP_INPUT_PASS_PHRASE" in redact(config.unfilled[0])

    monkeypatch.setenv("MCP_INPUT_PASS_PHRASE", "seven swans")
    config = read(servers, key="servers", inputs=inputs)
    assert targets(config)["b"].words == ["x", "seven swans", "/a"]
    assert "seven swans" in config.secrets


@pytest.mark.parametrize(
    "lacking",
    [
        {"args": ["${NEVER_SET}"]},
        {"env": {"A": "${command:pick}"}},
        {"envFile": "missing.env"},
        {"envFile": "mcp.json"},
    ],
)
def test_an_entry_that_cannot_be_filled_in_costs_only_itself(read, lacking):
    entry = {"command": "x", **lacking}
    config = read({"a": entry, "b": {"command": "x"}})
    assert list(config.servers) == ["b"]
    assert config.unfilled[0].endswith("a is left out.")
    with pytest.raises(StartupError):
        read({"a": {**entry, "required": True}, "b": {"command": "x"}})


def test_codex_names_its_variables_and_fills_in_none(read, monkeypatch):
    monkeypatch.setenv("ONE", "first")
    servers = {
        "a": {"command": "x", "args": ["${ONE}"], "env_vars": ["ONE", "NEVER_SET"]},
        "b": {
            "url": "https://b.example",
            "bearer_token_env_var": "ONE",
            "http_headers": {"A": "a"},
            "env_http_headers": {"B": "ONE", "C": "NEVER_SET"},
        },
        "c": {"url": "https://c.example", "scopes": ["read"]},
    }
    config = read(servers, "config.toml", "mcp_servers", model="any")
    a, b, c = targets(config).values()
    assert (a.words, a.env) == (["x", "${ONE}"], {"ONE": "first"})
    assert b.headers == {"A": "a", "B": "first", "Authorization": "Bearer first"}
    assert (c.sign_in, config.servers["c"].scopes) == (
        SignIn(False, {"scopes": ["read"]}),
        [],
    )


def test_zed_has_nested_commands_and_extensions(read):
    servers = {
        "a": {"command": {"path": "x", "args": ["y"], "env": {"A": "1"}}},
        "b": {"source": "extension", "settings": {}},
    }
    config = read(servers, "settings.json", "context_servers")
    [command] = targets(config).values()
    assert (command.words, command.env) == (["x", "y"], {"A": "1"})
    assert "extension" in config.warnings[0]


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({}, {}),
        ({"auth": "oauth"}, {}),
        ({"oauth": False}, None),
        ({"oauth": {"enabled": False}}, None),
        ({"headers": {"authorization": "Bearer a"}}, None),
        (
            {"oauth": {"clientId": "app", "callbackPort": 8765, "scopes": "a b"}},
            {"client_id": "app", "port": 8765, "scopes": ["a", "b"]},
        ),
        ({"auth": {"CLIENT_ID": "app"}}, {"client_id": "app"}),
    ],
)
def test_signing_in(read, fields, arguments):
    config = read({"a": {"url": "https://a.example", **fields}})
    assert targets(config)["a"].sign_in == (
        None if arguments is None else SignIn(False, arguments)
    )


def test_a_whole_command_line_is_split(read):
    config = read({"a": {"command": f"'{sys.executable}' -m 'my server'"}})
    assert targets(config)["a"].words == [sys.executable, "-m", "my server"]


def test_what_is_passed_over_is_said(read, tmp_path):
    servers = {
        "old": {"type": "ws", "url": "wss://old.example"},
        "me": {"command": "arbormcp", "args": ["run", "mcp.json"]},
        "My Files": {"command": "files", "timeout": 60},
    }
    config = read(servers)
    assert list(config.servers) == ["My-Files"]
    expected = ["'ws' is not supported", "this same file", "timeout", "My-Files_"]
    for words, warning in zip(expected, config.warnings, strict=True):
        assert words in warning


@pytest.mark.parametrize(
    ("servers", "words"),
    [
        ("[]", 'Write "mcpServers"'),
        ("{}", "no server to start"),
        ('{"a": "npx"}', "a: Make it an object"),
        ('{"a": {"comand": "x"}}', 'a: Give either "command"'),
        ('{"a": {"command": "x", "url": "http://x"}}', "a: Give either"),
        ('{"a": {"url": "example.com"}}', "a.url: "),
        ('{"a": {"command": "x", "args": "-y z"}}', "a.args: Make it a list"),
        ('{"a": {"command": "x", "env": {"K": []}}}', "a.env.K: "),
        ('{"a": {"command": "x", "disabled": "maybe"}}', "a.disabled: "),
        ('{"a": {"command": "${NEVER_SET}"}}', "a.command reads .* NEVER_SET"),
        ('{"a": {"command": "${command:key}"}}', "Only a host can fill in"),
        ('{"a": {"command": "x"}, "a": {"command": "y"}}', "given twice"),
        ('{"a b": {"command": "x"}, "a.b": {"command": "y"}}', "Rename one"),
        ('{"é": {\n"command": "C:\\Users"}}', "Line 2: .* backslash"),
        ('{\n\xa0 "a": {}}', "Line 2: .* no-break spaces"),
        ("{\u201ca\u201d: {}}", "curly quotes"),
        ("```json\n{}\n```", "Markdown fence"),
        pytest.param("[" * 100_000, "too deeply", id="deep"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, servers, words):
    path = write(tmp_path / "mcp.json", f'{{"mcpServers": {servers}}}')
    with pytest.raises(StartupError, match=f"mcp.json: .*{words}"):
        read_config(path)


def test_any_value_under_any_key_is_read_or_refused_in_a_sentence(read):
    keys = """
        command args env envFile env_vars cwd url type headers env_http_headers
        bearer_token_env_var headersHelper oauth auth scopes tools includeTools exclude
        sandbox enabled required concurrency path name default serverUrl serverCommand
        mcp allowed admin config permissions deny allowedMcpServers inputs projects
        agent profiles write tool_permissions default_profile mcp:a:b id a
    """.split()  # noqa: SIM905
    plain = [None, True, False, 0, 1.5, "", " ", "a", "${", "'", "''", "http://a", "*"]
    chance = random.Random(1)

    def value(depth):
        kind, count = chance.randrange(3 if depth else 1), chance.randrange(4)
        if kind == 0:
            return chance.choice(plain)
        return [value(depth - 1) for _ in range(count)] if kind == 1 else table(depth)

    def table(depth):
        return {key: value(depth - 1) for key in chance.sample(keys, 2)}

    outcomes = set()
    for _ in range(500):
        start = chance.choice([{"command": "a"}, {"url": "http://a"}])
        key = chance.choice(["mcpServers", "context_servers", "mcp_servers"])
        settings = {**table(4), "name": "mcp.json"}
        try:
            read({"a": start | table(3)}, key=key, **settings)
            outcomes.add("read")
        except StartupError as error:
            assert str(error).endswith((".", "?"))
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
