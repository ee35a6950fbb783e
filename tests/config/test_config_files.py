"""No-code servers."""

import json
import sys

import pytest

from arbormcp import StartupError
from arbormcp._config.config_file import read_config
from arbormcp._config.description import Config
from arbormcp._config.layout import ListEntry
from arbormcp._server.from_config import server_from
from arbormcp.logging import redact
from arbormcp.testing import Client
from tests.support import Child
from tests.support.commands import EXAMPLES, RUN, complaint, write

PLUGINS = """
    import datetime
    from dataclasses import dataclass
    from arbormcp import Plugin

    @dataclass
    class Settings:
        size: int
        since: datetime.date | None = None

    class Sized(Plugin):
        schema = Settings
        def setup(self, ctx, config):
            self.config = config
        def on_init(self, ctx):
            ctx.add_list("own", [repr(self.config)])

    class Needy(Plugin):
        def __init__(self, database): ...
"""
TOML = 'name = "café"\n[[lists]]\nid = "a"\nitems = ["""x\ny""", 1]\n'
JSON = '{\n"name": "café",\n"lists": [{"id": "a", "items": ["x\\ny", 1]}]\n}\n'


def load(path):
    return server_from(path)


@pytest.fixture(autouse=True)
def plugins(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path / "sized.py", PLUGINS)
    yield
    for name in [name for name in sys.modules if name.rstrip("_") == "sized"]:
        del sys.modules[name]


@pytest.mark.parametrize(("name", "text"), [("s.toml", TOML), ("S.JSON", JSON)])
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")],
)
def test_files_as_windows_saves_them(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert read_config(tmp_path / name) == Config(
        name="café", lists=[ListEntry("a", ["x\ny", 1])]
    )


def test_stray_spaces_go_from_names_and_stay_in_items(tmp_path):
    write(
        tmp_path / "s.json",
        '{"name": "a ", "lists": [{"id": " b ", "items": [" c "]}]}',
    )
    assert read_config(tmp_path / "s.json") == Config(
        name="a", lists=[ListEntry("b", [" c "])]
    )


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "s.toml").write_text(TOML, encoding="cp1252")
    with pytest.raises(StartupError, match="Save it as UTF-8"):
        read_config(tmp_path / "s.toml")


def test_variables_stay_text(tmp_path, monkeypatch):
    value = '"]\n[[plugins]]\nuse = "${OTHER}\\1'
    monkeypatch.setenv("VALUE", value)
    monkeypatch.setenv("N", "5")
    items = [
        "${VALUE}",
        "${N}",
        "$${N}",
        "$$${N}",
        "$N costs $$",
        {"${N}": "a${N}${N}"},
    ]
    path = write(
        tmp_path / "s.json",
        json.dumps({"name": "x", "lists": [{"id": "a", "items": items}]}),
    )
    assert read_config(path).lists[0].items == [
        value,
        "5",
        "${N}",
        "$5",
        "$N costs $$",
        {"${N}": "a55"},
    ]


def test_a_secret_variable_is_kept_out_of_logs(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "correct-horse")
    monkeypatch.setenv("SHOP_NAME", "corner-shop")
    load(write(tmp_path / "s.toml", 'name = "${SHOP_NAME}"\nversion = "${SHOP_TOKEN}"'))
    said = redact("corner-shop correct-horse")
    assert "corner-shop" in said and "correct-horse" not in said


@pytest.mark.anyio
@pytest.mark.parametrize(
    "use", ["sized.py:Sized", ".\\sized.py:Sized", "sized:Sized", "sizing"]
)
async def test_plugins_load_beside_the_file_and_before_the_lists(
    tmp_path, monkeypatch, use
):
    package = tmp_path / "sizing-1.0.dist-info"
    write(package / "METADATA", "Name: sizing\nVersion: 1.0")
    write(
        package / "entry_points.txt",
        "[arbormcp.plugins]\nsizing = sized:Sized\nunnamed = absent:Plugin",
    )
    if use == "sizing":
        monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SIZE", "3")
    config = f"""
        name = "x"
        lists = [{{id = "fixed", title = "Fixed", items = [2030-01-02]}}]
        plugins = [
            {{use = '{use}', config = {{size = "${{SIZE}}", since = 2030-01-02}}}},
        ]
    """
    async with Client(load(write(tmp_path / "s.toml", config))) as client:
        assert [
            found["id"] for found in (await client.request("lists.list"))["lists"]
        ] == ["own", "fixed"]
        own = await client.request("lists.get", {"id": "own"})
        assert own["items"] == ["Settings(size=3, since=datetime.date(2030, 1, 2))"]
        assert (await client.read_resource("list://fixed"))[0].text == '["2030-01-02"]'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version = 1.0", ["version: ", "in quotes"]),
        ("name = 'again'\n", ["not valid TOML", "line 2"]),
        ('version = "C:\\Users"', ["backslash"]),
        ("plugin = []", ["plugin: ", "did you mean 'plugins'"]),
        ("[plugins]\nuse = 'x'", ["plugins: ", "[[plugins]]"]),
        ("plugins = ['x']", ["plugins[0]: ", "a table"]),
        ("[[plugins]]\nconfig = {}", ["plugins[0].use: ", "missing"]),
        (
            "[[plugins]]\nuse = 'absent'",
            ["plugins[0].use: ", "No plugin 'absent' is installed"],
        ),
        ("[[plugins]]\nuse = 'sized.py'", ["plugins[0].use: ", "sized.py:MyPlugin"]),
        ("[[plugins]]\nuse = 'absent.py:A'", ["plugins[0].use: ", "no file"]),
        (
            "[[plugins]]\nuse = 'sized.py:Settings'",
            ["plugins[0].use: ", "not a subclass"],
        ),
        (
            "[[plugins]]\nuse = 'sized.py:Needy'",
            ["plugins[0].use: ", "without arguments"],
        ),
        (
            "[[plugins]]\nuse = 'sized.py:Sized'\nconfig.sise = 1",
            ["plugins[0].config: ", "mean 'size'"],
        ),
        ("[[lists]]\nid = 'a'", ["lists[0].items: ", "missing"]),
        ("[[lists]]\nid = 'a'\nitems = [nan]", ["lists[0].items: "]),
        (
            "lists = [{id = 'a', items = []}, {id = 'a', items = []}]",
            ["lists[1].id: ", "Rename"],
        ),
        (
            "[[lists]]\nid = 'a'\nitems = ['${NEVER_SET}']",
            ["lists[0].items[0] ", "NEVER_SET"],
        ),
        ("version = '${HOME:-1}'", ["version: ", "${NAME}", "$${"]),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, text, words):
    with pytest.raises(StartupError) as raised:
        load(write(tmp_path / "s.toml", f"name = 'x'\n{text}"))
    for word in ["s.toml: ", *words]:
        assert word in str(raised.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[]", "The whole file"),
        ("{}", "name: It is missing"),
        ('{"name": "a", "name": "b"}', "twice"),
        ('{"name": "a", "version": 1}', "version: "),
        ('{"name" "a"}', "not valid JSON"),
        pytest.param("[" * 100_000, "too deeply", id="deep"),
        pytest.param(" " * (16 * 2**20 + 1), "at most 16 MiB", id="large"),
    ],
)
def test_mistakes_in_json(tmp_path, text, words):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(StartupError, match=words):
        read_config(tmp_path / "s.json")


def test_a_fault_in_a_plugins_config_is_one_line(tmp_path):
    config = (
        "name = 'x'\n[[plugins]]\nuse = 'sized.py:Sized'\n"
        "config = {size = 'hunter2', since = 1}"
    )
    said = complaint("run", write(tmp_path / "s.toml", config))
    assert "size" in said and "since" in said and "hunter2" not in said


def test_a_client_that_wants_a_greeting_and_sends_no_handshake(backend):
    """As mcp-client-general: Content-Length frames with no newline, then SIGTERM."""

    def ask(method, **more):
        body = json.dumps(
            {"jsonrpc": "2.0", "id": 1, "method": method, **more}
        ).encode()
        return child.ask(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))

    with Child(
        *RUN, EXAMPLES / "glossary.toml", "--announce", "--backend", backend
    ) as child:
        greeting = child.receive()
        assert (greeting["name"], greeting["version"]) == ("glossary", "1.0.0")
        assert "tools" in greeting["capabilities"]
        assert greeting["lists"] == ask("lists.list")["result"]["lists"]
        assert ask("lists.get", params={"id": "languages"})["result"]["items"] == ["en"]
        assert ask("glossary.counts")["result"] == {}
        assert ask("scoring.schema")["error"]["code"] == -32601
        child.process.terminate()
        assert child.wait() == 0 or sys.platform == "win32"


def read_command(folder, line):
    """A file whose server is this command, and then a caller's value."""
    command, *args = [*line.split(), "x ${caller:A}"]
    servers = {"a": {"command": command, "args": args}}
    return read_config(write(folder / "mcp.json", json.dumps({"mcpServers": servers})))


@pytest.mark.parametrize(
    "line",
    [
        "bash -euxc",
        "bash -euo pipefail -c",
        "bash +o history -c",
        "python -W ignore -X utf8 -c",
        "node -p",
        "node -r dotenv/config --print",
        "perl -ne",
        "pwsh -ExecutionPolicy Bypass -Command",
        "docker run image sh -o errexit -c",
    ],
)
def test_a_callers_value_is_never_code(tmp_path, line):
    with pytest.raises(StartupError, match="would be run as code"):
        read_command(tmp_path, line)


@pytest.mark.parametrize(
    "line",
    [
        "python -u server.py -c",
        "python -W ignore -m server -e",
        "bash -x start.sh -c",
        "node -r dotenv/config server.js -p",
        "docker run -e",
    ],
)
def test_a_scripts_own_flags_may_take_a_callers_value(tmp_path, line):
    assert list(read_command(tmp_path, line).servers) == ["a"]
