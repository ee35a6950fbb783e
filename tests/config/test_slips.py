"""Slips in a config file that leave it valid."""

import json

import pytest

from arbormcp import StartupError
from arbormcp._config.config_file import read_config
from arbormcp._server.from_config import server_from
from arbormcp.auth import Principal
from arbormcp.testing import Client
from tests.config.rig import backend_table, key_table
from tests.support.commands import write


@pytest.fixture
def read(tmp_path):
    return lambda text: read_config(write(tmp_path / "door.toml", text))


@pytest.mark.parametrize(
    ("needed", "held", "warned"),
    [
        (["finanse"], ["finance"], True),
        (["finance", "finanse"], ["finance"], True),
        (["eng"], ["eng", "egn"], True),
        (["eng"], ["Eng"], True),
        (["orders:read"], ["order:read"], True),
        ([], ["statsu"], True),
        (["eng"], ["eng", "status", "metrics"], False),
        (["orders:read"], ["orders:write"], False),
        (["team1"], ["team2"], False),
        (["dev", "dex"], ["dev", "dex"], False),
    ],
)
@pytest.mark.parametrize("place", ["scopes", "tools.wipe.scopes"])
def test_scopes_that_nearly_match(read, place, needed, held, warned):
    text = backend_table("a", f"{place} = {needed}") + key_table(
        "k", f"scopes = {held}"
    )
    warnings = read(text).warnings
    assert [one.partition(":")[0] for one in warnings] == ["keys.k.scopes"] * warned


def test_a_value_that_no_key_has(read, monkeypatch):
    text = backend_table("a", "env.A = '${caller:ID}'") + key_table("k")
    [warning] = read(text).warnings
    assert warning.startswith("servers.a: ") and "${caller:ID}" in warning
    monkeypatch.setenv("MCP_LOGIN_PROVIDER", "github")
    assert read(text).warnings == []


@pytest.mark.parametrize("program", ["no-such-program", "bin/no-such-program"])
def test_a_missing_program_that_only_a_caller_would_start(read, program):
    own = "env.A = '${caller:id}'"
    [warning] = read(f"[servers.a]\ncommand = '{program}'\n{own}").warnings
    assert warning.startswith("servers.a.command: ") and program in warning
    assert read(backend_table("a", own)).warnings == []


@pytest.mark.parametrize(
    "typed", ["{caller:id}", "$caller:id", "$(caller:id)", "{{caller.id}}"]
)
def test_a_mistyped_callers_value_does_not_give_all_one_file(read, tmp_path, typed):
    with pytest.raises(StartupError, match=r"servers\.a\.env\.A.*\$\{caller:NAME\}"):
        read(backend_table("a", f"env.A = 'notes/{typed}.jsonl'"))
    hosts = {"mcpServers": {"a": {"command": "a", "args": [f"notes/{typed}"]}}}
    with pytest.raises(StartupError, match=r"\$\{caller:NAME\}"):
        read_config(write(tmp_path / "mcp.json", json.dumps(hosts)))


def test_a_variable_without_braces_is_not_sent_as_written(read, monkeypatch):
    text = "[servers.a]\nurl = 'http://127.0.0.1:9'\nheaders.A = 'Bearer $OF_A'"
    assert read(text).servers["a"].target.headers == {"A": "Bearer $OF_A"}
    monkeypatch.setenv("OF_A", "a-token")
    with pytest.raises(StartupError, match=r"headers\.A.*\$\{NAME\}"):
        read(text)


def test_an_unset_variable_names_the_env_file(read, tmp_path):
    write(tmp_path / "keys.env", "")
    with pytest.raises(StartupError, match=r"Set it in keys\.env"):
        read("env_file = 'keys.env'\nkeys.a.secrets = '${UNSET_VARIABLE}'")


@pytest.mark.anyio
async def test_a_key_without_a_value_is_denied_and_logged_once(tmp_path, caplog):
    text = backend_table("a", "env.A = '${caller:A}'", "exclude = ['hold']")
    text += key_table("ann", "values.A = 'of-ann'") + key_table("bob")
    server, records = server_from(write(tmp_path / "door.toml", text)), []
    server.on_audit(lambda record: records.append(record))
    async with Client(server, principal=Principal("bob")) as client:
        for _ in range(3):
            assert await client.list_tools() == []
        assert (await client.call_tool("a_wipe")).is_error
    assert caplog.text.count("a is left out for a caller") == 1
    [record] = records
    assert record.outcome == "denied" and "has no A" in record.detail

    async with Client(server, principal=Principal("ann")) as client:
        listed = await client.list_tools()
        assert server.status()["servers"]["a"]["tools"] == len(listed) == 2
