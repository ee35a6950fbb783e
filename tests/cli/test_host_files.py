"""Reading `mcpServers` files."""

import json
import sys

import pytest

from arbormcp import StartupError
from arbormcp._cli.host_file import read_host_file, recognises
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
          "autoApprove": [],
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


def read(tmp_path, servers, name="mcp.json"):
    return read_host_file(write(tmp_path / name, json.dumps({"servers": servers})))


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")],
)
def test_a_file_as_people_save_it(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setenv("DOCS_TOKEN", 'stapled "battery"')
    path = tmp_path / "MCP.JSON"
    path.write_text(SAVED, encoding=encoding, newline=newline)
    assert recognises(path)
    entries, warnings = read_host_file(path)
    assert entries == {
        "git": (
            ["uvx", "mcp-server-git", "--depth", "5", "a//b"],
            {"env": {"NAME": "café", "FAST": "true"}, "cwd": str(tmp_path / "repo")},
        ),
        "docs": (
            "https://docs.example/mcp",
            {"headers": {"Authorization": 'Bearer stapled "battery"'}},
        ),
    }
    assert warnings == []
    assert "battery" not in redact('sent stapled "battery"')


def test_variables_in_the_spellings_of_hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("ONE", "${TWO}")
    args = ["${ONE}", "${env:ONE}", "${NEVER_SET:-x}", "$${ONE}", "${workspaceFolder}"]
    found = read(tmp_path, {"a": {"command": "x", "args": args}}, ".vscode/mcp.json")
    assert found.entries["a"].target[1:] == [
        *("${TWO}", "${TWO}", "x", "${ONE}"),
        str(tmp_path),
    ]


def test_a_whole_command_line_is_split(tmp_path):
    found = read(tmp_path, {"a": {"command": f"'{sys.executable}' -m 'my server'"}})
    assert found.entries["a"].target == [sys.executable, "-m", "my server"]


def test_what_is_passed_over_is_said(tmp_path):
    servers = {
        "old": {"type": "sse", "url": "https://old.example/sse"},
        "me": {"command": "arbormcp", "args": ["run", str(tmp_path / "mcp.json")]},
        "My Files": {"command": "files", "timeout": 60},
    }
    entries, warnings = read(tmp_path, servers)
    assert list(entries) == ["My-Files"]
    expected = ["'sse' is not supported", "this same file", "timeout", "My-Files_"]
    for words, warning in zip(expected, warnings, strict=True):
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
        ('{"a": {"command": "${input:key}"}}', "Only a host can fill in"),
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
    assert recognises(path)
    with pytest.raises(StartupError, match=f"mcp.json: .*{words}"):
        read_host_file(path)


@pytest.mark.parametrize(
    "document",
    [
        {"openapi": "3.1.0", "servers": [{"url": "/"}]},
        {"name": "x", "plugins": [{"use": "p", "config": {"servers": {}}}]},
    ],
)
def test_other_documents_are_left_alone(tmp_path, document):
    assert not recognises(write(tmp_path / "x.json", json.dumps(document)))
