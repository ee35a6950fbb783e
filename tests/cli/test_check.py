"""`check` and `config`."""

import json
import os
import subprocess

import pytest

from tests.support import KEY, PATIENCE, SAMPLE
from tests.support.commands import EXAMPLES, arbormcp, complaint, output, write


def test_check_starts_nothing(tmp_path):
    said = output(
        "check", EXAMPLES / "notes.py", "--strict", cwd=tmp_path, env={"NOTES_DB": ""}
    )
    assert said.startswith("notes 1.0.0: 3 tools, 1 resource, 1 prompt, 0 warnings.\n")
    assert list(tmp_path.iterdir()) == []


def test_check_warns_of_what_hosts_refuse(tmp_path):
    source = """
        from arbormcp import Server
        server = Server("x")
        properties = {"a b": {"type": "array"}, "c": True}
        schema = {"type": "object", "properties": properties, "anyOf": [{}]}

        @server.tool(name="shop.find", input_schema=schema)
        def find(**arguments) -> str: ...

        for number in range(128):
            server.tool(lambda: 1, name=f"t{number}", description="One.")
    """
    file = write(tmp_path / "x.py", source)
    done = arbormcp("check", file)
    assert (done.returncode, arbormcp("check", file, "--strict").returncode) == (0, 1)
    expected = [
        "this name",
        "no description",
        '"anyOf"',
        "name 'a b'",
        '"items"',
        "true or false",
        "128 tools",
    ]
    for words, line in zip(expected, done.stderr.splitlines(), strict=True):
        assert line.startswith("warning: ") and words in line


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ([], {"MCP_CALL_TIMEOUT": "soon"}, "MCP_CALL_TIMEOUT"),
        ([], {"MCP_LOG_FORMAT": "xml"}, "MCP_LOG_FORMAT"),
        (["--transport", "http"], {}, "MCP_API_KEY"),
        (
            ["--transport", "http", "--tls-certfile", "none.pem"],
            {"MCP_API_KEY": KEY},
            "MCP_TLS_CERTFILE",
        ),
    ],
)
def test_check_finds_bad_settings(flags, env, words):
    assert words in complaint("check", SAMPLE, *flags, env=env)


def test_check_finds_a_bad_plugin_config_in_code(tmp_path):
    source = """
        import arbormcp
        class Counted(arbormcp.Plugin):
            schema = dict[str, int]
        server = arbormcp.Server("x")
        server.use(Counted(), {"size": "big"})
    """
    assert "size" in complaint("check", write(tmp_path / "x.py", source))


@pytest.mark.parametrize("target", ["mine.py", "mine:server"])
def test_the_host_entry_works_from_anywhere(tmp_path, target):
    source = (
        "import arbormcp, os\nprint('noise')\n"
        "server = arbormcp.Server(os.environ['TITLE'])"
    )
    home = write(tmp_path / "my project" / "mine.py", source).parent
    entry = json.loads(output("config", target, "--env", "TITLE=a=b", cwd=home))[
        "mcpServers"
    ]["a=b"]
    done = subprocess.run(
        [entry["command"], *entry["args"], "--announce"],
        env={**os.environ, "PATH": "", **entry["env"]},
        cwd=tmp_path,
        input=b"",
        capture_output=True,
        timeout=PATIENCE,
    )
    assert json.loads(done.stdout)["name"] == "a=b"


def test_the_entry_for_vscode():
    layout = json.loads(
        output("config", "glossary.toml", "--vscode", "--name", "words", cwd=EXAMPLES)
    )
    entry = layout["servers"]["words"]
    assert (entry["type"], entry["args"][-1]) == (
        "stdio",
        str(EXAMPLES.resolve() / "glossary.toml"),
    )


SEARCHED = """
    from arbormcp import Server
    server = Server("x", tool_search=True)
    server.tool(lambda: 1, name="mute")
    for number in range(128):
        server.tool(lambda: 1, name=f"t{number}", description="One.")
"""


def test_behind_tool_search_every_tool_is_checked_and_the_listed_count(tmp_path):
    file = write(tmp_path / "x.py", SEARCHED)
    declared = arbormcp("check", file)
    started = arbormcp("check", file, "--save", tmp_path / "contract.json")
    for done in (declared, started):
        [warning] = done.stderr.splitlines()
        assert "'mute': It has no description" in warning
        assert "search_tools" in done.stdout and "t127" not in done.stdout
    assert started.stdout.startswith(declared.stdout)


def test_no_contract_is_saved_without_a_mounted_server(tmp_path):
    servers = {"gone": {"command": str(tmp_path / "none")}}
    file = write(tmp_path / "mcp.json", json.dumps({"mcpServers": servers}))
    done = arbormcp("check", file, "--save", tmp_path / "contract.json")
    assert done.returncode == 1 and "'gone'" in done.stderr.splitlines()[-1]
    assert not (tmp_path / "contract.json").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["list", "python server.py", "--compat"], "--compat"),
        (["check", SAMPLE, "--compat", "--exclude", "x"], "--exclude"),
        (["run", SAMPLE, "--compat", "--exclude", "x"], "--exclude"),
        (["check", SAMPLE, "--declared-only"], "--against"),
        (["list", "--command", "''"], "empty"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(words, said):
    assert said in complaint(*words, status=2)


@pytest.mark.parametrize(
    ("line", "env", "words"),
    [
        ("import warnings; warnings.warn('This is doubtful.')", {}, "doubtful"),
        (
            "arbormcp.logging.get_logger('x').warning('This is doubtful')",
            {},
            "doubtful",
        ),
        ("", {"MCP_READ_ONLY": "true"}, "leave no tool"),
    ],
    ids=["python", "log", "settings"],
)
def test_strict_fails_on_any_warning_that_is_printed(tmp_path, line, env, words):
    source = f"""
        import arbormcp, arbormcp.logging
        server = arbormcp.Server("a")
        server.tool(lambda: 1, name="one", description="One.")
        {line}
    """
    file = write(tmp_path / "server.py", source)
    assert "1 warning." in output("check", file, env=env)
    done = arbormcp("check", "--strict", file, env=env)
    assert done.returncode == 1 and words in done.stderr


def test_a_pattern_that_would_stop_the_start_fails_the_check(tmp_path):
    source = """
        import arbormcp
        server = arbormcp.Server("a")
        server.tool(lambda: 1, name="search")
    """
    file = write(tmp_path / "server.py", source)
    assert "serch" in complaint("check", file, "--tools", "serch")


def test_an_entry_for_a_host_keeps_the_restrictions_set_here():
    env = {"MCP_READ_ONLY": "true", "MCP_LOG_LEVEL": "debug"}
    [entry] = json.loads(output("config", EXAMPLES / "notes.py", env=env))[
        "mcpServers"
    ].values()
    assert entry["env"] == {"MCP_READ_ONLY": "true"}
