"""The table of settings, and what happens when a variable is misspelt."""

import re
import sys

import pytest

from arbormcp import Client, Server, StartupError
from arbormcp._support.settings import SETTINGS
from tests.support import ROOT
from tests.support.commands import EXAMPLES, arbormcp, complaint

NOTES = EXAMPLES / "notes.py"


def test_the_known_variables_are_the_documented_ones():
    page = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    rows = "\n".join(line for line in page.splitlines() if line.startswith("|"))
    documented = re.findall(r"\b(?:MCP_(?!UPSTREAM_|INPUT_)[A-Z_]*[A-Z]|PORT)\b", rows)
    assert set(documented) == set(SETTINGS)


def test_each_setting_but_a_secret_has_a_flag():
    named = set(re.findall(r"[A-Z_]{4,}", arbormcp("run", "--help").stdout))
    flagged = {variable for variable, one in SETTINGS.items() if not one.secret}
    assert flagged <= named
    for flag in ["--api-key", "--state-key", "--store-url", "--login-client-secret"]:
        assert arbormcp("run", NOTES, flag, "x").returncode == 2


case_matters = pytest.mark.skipif(
    sys.platform == "win32", reason="Windows ignores the case of a variable's name"
)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("typed", "meant", "value"),
    [
        ("MCP_READONLY", "MCP_READ_ONLY", "false"),
        ("MCP_RAED_ONLY", "MCP_READ_ONLY", "false"),
        ("MCP-READ-ONLY", "MCP_READ_ONLY", "false"),
        ("MCP_READ_ONLY ", "MCP_READ_ONLY", "false"),
        ("ARBORMCP_READ_ONLY", "MCP_READ_ONLY", "false"),
        ("MCP_TOOL", "MCP_TOOLS", "*"),
        pytest.param("mcp_confirm", "MCP_CONFIRM", "none", marks=case_matters),
        ("MCP_ALLOWED_HOST", "MCP_ALLOWED_HOSTS", "localhost"),
        ("MCP_OAUTH_SCOPE", "MCP_OAUTH_SCOPES", "read"),
    ],
)
async def test_a_misspelt_restriction_stops_the_start(monkeypatch, typed, meant, value):
    server = Server("shop")
    server.tool(lambda: "gone", name="wipe")
    monkeypatch.setenv(typed, "private")
    monkeypatch.setenv(meant, "")
    with pytest.raises(StartupError, match=f"Did you mean {meant}") as refusal:
        async with server.running():
            pass
    assert "private" not in str(refusal.value)

    monkeypatch.setenv(meant, value)
    async with Client(server) as client:
        assert (await client.call_tool("wipe")).text == "gone"


@pytest.mark.parametrize("command", ["run", "check"])
def test_commands_refuse_a_misspelt_restriction(command):
    line = complaint(command, NOTES, env={"MCP_READONLY": "true"})
    assert "Did you mean MCP_READ_ONLY?" in line


@pytest.mark.parametrize(
    ("words", "status"), [(["run"], 0), (["check", "--strict"], 1)]
)
def test_commands_warn_of_any_other_misspelt_variable(words, status):
    done = arbormcp(*words, NOTES, env={"MCP_LOGLEVEL": "debug"})
    assert done.returncode == status
    assert done.stderr.count("Did you mean MCP_LOG_LEVEL?") == 1


@pytest.mark.parametrize(
    ("words", "status"), [(["run"], 0), (["check", "--strict"], 1)]
)
def test_commands_warn_of_a_guess_at_a_name(words, status):
    guesses = {
        "MCP_PORT": "PORT",
        "MCP_HTTP_PORT": "PORT",
        "ARBORMCP_PORT": "PORT",
        "MCP_HOST": "MCP_HTTP_HOST",
        "MCP_STORE": "MCP_STORE_URL",
        "MCP_REDIS_URL": "MCP_STORE_URL",
        "MCP_KEY": "MCP_API_KEY",
        "MCP_AUDIT": "MCP_AUDIT_LOG",
    }
    done = arbormcp(*words, NOTES, env=dict.fromkeys(guesses, "private"))
    assert done.returncode == status and "private" not in done.stderr
    assert dict(re.findall(r"(\w+) is not a .* mean (\w+)", done.stderr)) == guesses


def test_the_variables_of_other_programs_are_left_alone():
    names = "MCP_TIMEOUT MCP_TOOL_TIMEOUT MCP_CLIENT_SECRET MCP_LOG_FILE MCP"
    env = dict.fromkeys([*names.split(), "GITHUB_MCP_READ_ONLY"], "1")
    env["MCP_PORT"] = "tcp://127.0.0.1:9"  # Kubernetes, for a service named mcp.
    assert arbormcp("check", "--strict", NOTES, env=env).returncode == 0
