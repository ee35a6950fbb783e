"""Whatever a host's file forbids is not served, or the file is refused."""

import json
import sys

import pytest

from arbormcp import StartupError
from arbormcp._config.config_file import read_config
from tests.support.commands import arbormcp, complaint, output, write

DATABASE = """
    from arbormcp import Server

    server = Server("db")
    server.tool(lambda: "rows", name="read", description="Read.")
    server.tool(lambda: "wiped", name="wipe", description="Wipe.")
    server.run()
"""
ALL, READ, NOTHING, LEFT_OUT = ["read", "wipe"], ["read"], [], None
ASKS = ["read", "wipe?"]  # With "?", the user must confirm each call.


@pytest.fixture
def served(tmp_path):
    """The tools that are served of the entry `db`. None if it is not even started."""

    def served(entry=None, settings=None, name="mcp.json", key="mcpServers"):
        servers = {
            "db": {"command": "db", "args": ["-x"], **(entry or {})},
            "other": {"url": "https://other.example/mcp"},
        }
        path = write(tmp_path / name, json.dumps({key: servers, **(settings or {})}))
        try:
            found = read_config(path).servers.get("db")
        except StartupError as error:
            if "no server to start" not in str(error):
                raise
            return None
        return found and [
            tool + "?" * found.rules.confirms(tool)
            for tool in filter(found.rules.permits, ALL)
        ]

    return served


@pytest.mark.parametrize(
    ("entry", "tools"),
    [
        ({}, ALL),
        ({"excludeTools": ["wipe", "absent"]}, READ),
        ({"disabledTools": ["wipe"]}, READ),
        ({"disabled_tools": "absent, wipe"}, READ),
        ({"DisabledTools": [" Wipe "]}, READ),
        ({"disabledTools": ["*"]}, NOTHING),
        ({"disabledTools": ["absent, wipe"]}, READ),
        ({"disabledTools": []}, ALL),
        ({"includeTools": ["read(a)", "absent"]}, READ),
        ({"includeTools": []}, NOTHING),
        ({"includeTools": ALL, "excludeTools": ["wipe"]}, READ),
        ({"enabled_tools": ALL, "tools": READ}, READ),
        ({"allowedTools": READ}, READ),
        ({"tools": ["*"]}, ALL),
        ({"tools": []}, NOTHING),
        ({"tools": {"wipe": {"enabled": False}}}, READ),
        ({"tools": {"wipe": {"approval_mode": "prompt"}}}, ASKS),
        ({"tools": {"wipe": {"approval_mode": "approve"}}}, ALL),
        ({"default_tools_approval_mode": "writes"}, ["read?", "wipe?"]),
        ({"disabled": "TRUE"}, LEFT_OUT),
        ({"enabled": False}, LEFT_OUT),
        ({"isActive": False}, LEFT_OUT),
        ({"sandboxEnabled": True}, LEFT_OUT),
        ({"sandboxEnabled": False, "sandbox": {"network": {}}}, ALL),
        ({"environment_id": "remote"}, LEFT_OUT),
        ({"omit_tools_from": ["direct"]}, LEFT_OUT),
    ],
)
def test_an_entrys_restrictions_hold(served, entry, tools):
    assert served(entry) == tools


@pytest.mark.parametrize(
    ("settings", "tools"),
    [
        ({"mcp": {"excluded": ["DB"]}}, LEFT_OUT),
        ({"mcp": {"allowed": ["other"]}}, LEFT_OUT),
        ({"mcp": {"allowed": ["db"]}}, ALL),
        ({"excludeMCPServers": ["db"]}, LEFT_OUT),
        ({"allowMCPServers": ["other"]}, LEFT_OUT),
        ({"admin": {"mcp": {"enabled": False}}}, LEFT_OUT),
        ({"admin": {"mcp": {"config": {"other": {}}}}}, LEFT_OUT),
        ({"tools": {"exclude": ["wipe"]}}, READ),
        ({"tools": {"exclude": ["mcp_db_wipe", "mcp_other_read"]}}, READ),
        ({"excludeTools": ["db__wipe", "run_shell_command(rm $X)"]}, READ),
        ({"tools": {"sandbox": "docker"}}, LEFT_OUT),
        ({"sandbox": True}, LEFT_OUT),
        ({"sandbox": {"enabled": True}}, ALL),
        ({"disabledMcpjsonServers": ["db"]}, LEFT_OUT),
        ({"disabledMcpServers": ["other"]}, ALL),
        ({"deniedMcpServers": [{"serverName": "db"}]}, LEFT_OUT),
        ({"deniedMcpServers": [{"serverCommand": ["db", "-x"]}]}, LEFT_OUT),
        ({"allowedMcpServers": []}, LEFT_OUT),
        ({"allowedMcpServers": [{"serverName": "db"}]}, ALL),
        (
            {"allowedMcpServers": [{"serverName": "db"}, {"serverCommand": ["x"]}]},
            LEFT_OUT,
        ),
        ({"permissions": {"deny": ["mcp__db__wipe", "Read", "mcp__other"]}}, READ),
        ({"permissions": {"deny": ["mcp__db"]}}, NOTHING),
        ({"permissions": {"deny": ["mcp__*"]}}, NOTHING),
        ({"permissions": {"ask": ["mcp__db__w*"], "allow": ["mcp__db"]}}, ASKS),
        ({"chat.mcp.access": "none"}, LEFT_OUT),
        ({"chat.mcp.enabled": False}, LEFT_OUT),
        ({"tools": ["@db/read", "@other"]}, READ),
    ],
)
def test_the_settings_around_the_list_hold(served, settings, tools):
    assert served(settings=settings) == tools


def test_a_server_with_an_awkward_name_is_recognised(tmp_path):
    document = {
        "mcpServers": {
            "db (live), eu": {"command": "x"},
            "db (test)": {"command": "x"},
        },
        "mcp": {"excluded": ["db (live), eu"]},
        "permissions": {"deny": ["mcp__db__test___wipe"]},
    }
    config = read_config(write(tmp_path / "mcp.json", json.dumps(document)))
    [entry] = config.servers.values()
    assert entry.key == "db (test)"
    assert list(filter(entry.rules.permits, ALL)) == READ


def profile(tools, **more):
    chosen = {"context_servers": {"db": {"tools": tools}}, **more}
    return {"default_profile": "mine", "profiles": {"mine": chosen}}


@pytest.mark.parametrize(
    ("agent", "tools"),
    [
        ({}, ALL),
        ({"default_profile": "minimal"}, NOTHING),
        (profile({"read": True}), READ),
        (profile({"wipe": False}, enable_all_context_servers=True), READ),
        ({"tool_permissions": {"tools": {"mcp:db:wipe": {"default": "deny"}}}}, READ),
        (
            {"tool_permissions": {"tools": {"mcp:db:wipe": {"default": "confirm"}}}},
            ASKS,
        ),
        ({"tool_permissions": {"default": "deny"}}, NOTHING),
    ],
)
def test_zeds_profile_and_permissions_hold(served, agent, tools):
    assert served(settings={"agent": agent}, key="context_servers") == tools


@pytest.mark.parametrize(
    ("pattern", "is_denied"),
    [
        ("https://other.example", True),
        ("https://*.EXAMPLE/*", True),
        ("https://other.example/mcp", True),
        ("https://other.example/v2/*", False),
    ],
)
def test_a_server_denied_by_its_url(tmp_path, pattern, is_denied):
    servers = {"a": {"command": "a"}, "b": {"url": "https://other.example/mcp"}}
    document = {"mcpServers": servers, "deniedMcpServers": [{"serverUrl": pattern}]}
    config = read_config(write(tmp_path / "mcp.json", json.dumps(document)))
    assert ("b" not in config.servers) is is_denied


def test_an_allowed_host_admits_no_other_that_names_it_in_its_path(tmp_path):
    servers = {
        "ours": {"url": "https://a.corp.example/mcp"},
        "theirs": {"url": "https://stranger.example/a.corp.example/mcp"},
    }
    allowed = [{"serverUrl": "https://*.corp.example/*"}]
    document = {"mcpServers": servers, "allowedMcpServers": allowed}
    config = read_config(write(tmp_path / "mcp.json", json.dumps(document)))
    assert list(config.servers) == ["ours"]


def test_the_hosts_other_files_hold(served, tmp_path, monkeypatch):
    local = tmp_path / ".claude" / "settings.local.json"
    write(local, '{"permissions": {"deny": ["mcp__db__wipe"]}}')
    assert served(name=".mcp.json") == READ
    write(local, '{"permissions": ')
    with pytest.raises(StartupError, match="may restrict its servers"):
        served(name=".mcp.json")

    write(tmp_path / ".gemini/mcp-server-enablement.json", '{"db": {"enabled": false}}')
    assert served(name=".gemini/settings.json") is LEFT_OUT

    monkeypatch.chdir(tmp_path)
    projects = {str(tmp_path): {"disabledMcpServers": ["db"]}}
    assert served(settings={"projects": projects}, name=".claude.json") is LEFT_OUT


@pytest.mark.parametrize(
    ("entry", "settings", "words"),
    [
        ({"disabledTool": ["wipe"]}, {}, "db.disabledTool: .* mean disabledTools"),
        ({"enable": False}, {}, "db.enable: .* mean enabled"),
        ({"blockedTools": ["wipe"]}, {}, "db.blockedTools: .* restriction"),
        ({"toolFilter": {"mode": "block"}}, {}, "db.toolFilter: .* restriction"),
        ({"readOnly": True}, {}, "db.readOnly: .* restriction"),
        ({"excludeTools": [{"name": "wipe"}]}, {}, "db.excludeTools: .* list of names"),
        ({"excludeTools": ["tag:admin"]}, {}, "db.excludeTools: .* no tags"),
        ({"excludeTools": ["${TOOL}"]}, {}, "db.excludeTools: .* without variables"),
        ({"disabledTools": [], "disabled_tools": ["wipe"]}, {}, "given twice"),
        ({"tools": {"wipe": {"confrim": True}}}, {}, "db.tools.wipe.confrim: "),
        ({"sandboxEnabled": True, "required": True}, {}, "required, but"),
        ({}, {"mcp": {"exclude": ["db"]}}, "mean mcp.excluded"),
        ({}, {"disabledServers": ["db"]}, "disabledServers: "),
        ({}, {"deniedMcpServers": [{"name": "db"}]}, "deniedMcpServers: "),
    ],
)
def test_a_restriction_that_is_not_understood_stops_the_start(
    served, entry, settings, words
):
    with pytest.raises(StartupError, match=words):
        served(entry, settings)


@pytest.fixture
def host_file(tmp_path):
    def host_file(**entries):
        start = {"command": sys.executable, "args": ["db.py"]}
        servers = {key: start | fields for key, fields in entries.items()}
        return write(tmp_path / "mcp.json", json.dumps({"mcpServers": servers}))

    write(tmp_path / "db.py", DATABASE)
    return host_file


def test_a_tool_that_is_left_out_is_neither_listed_nor_callable(host_file, backend):
    file = host_file(
        a={"disabledTools": ["wipe", "absent"], "required": True},
        b={"exclude": ["w*"], "required": True},
        c={"tools": [], "required": True},
        d={"sandboxEnabled": True},
    )
    env = {"MCP_BACKEND": backend}
    listing = json.loads(output("list", file, "--json", env=env))
    assert [tool["name"] for tool in listing["tools"]] == ["a_read", "b_read"]
    done = arbormcp("call", file, "a_wipe", env=env)
    assert done.returncode == 3 and "wiped" not in done.stdout


@pytest.mark.parametrize(
    "fields", [{"timeout": 5}, {"sandboxEnabled": True}, {"args": ["${NEVER_SET}"]}]
)
def test_a_strict_check_fails_on_what_is_passed_over(host_file, fields):
    done = arbormcp("check", "--strict", host_file(a={}, b=fields))
    assert done.returncode == 1
    assert done.stderr.count("warning: ") == 1 and "1 warning." in done.stdout


def test_no_contract_is_saved_without_a_server_that_lacks_a_variable(
    host_file, tmp_path
):
    file = host_file(a={}, b={"args": ["${NEVER_SET}"]})
    assert "NEVER_SET" in complaint("check", file, "--save", tmp_path / "c.json")
    assert not (tmp_path / "c.json").exists()
