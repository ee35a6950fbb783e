"""`check --save` and `--against`, costs, and the limits of hosts."""

import json
import shlex
import sys

import pytest

from arbormcp import Error
from arbormcp._contract.changes import changes
from arbormcp._contract.file import read_contract
from arbormcp._contract.host_warnings import host_warnings
from tests.support import KEY, serving_http
from tests.support.commands import (
    RUN,
    SAMPLE_SERVER,
    arbormcp,
    complaint,
    output,
    write,
)

SHOP = '''
    from dataclasses import dataclass
    from arbormcp import Plugin, Server

    server = Server("shop")

    @dataclass
    class Item:
        name: str
        price: int

    @server.tool(annotations={"readOnlyHint": True})
    def find(query: str, limit: float = 5) -> Item:
        """Find an item."""

    @server.tool(scopes=["orders"])
    def order(sku: str) -> str:
        """Order an item."""

    @server.resource("shop://hours")
    def hours() -> str: ...

    @server.resource("item://{sku}")
    def item(sku: str) -> str: ...

    @server.prompt
    def pitch(tone: str = "warm") -> str: ...

    class Late(Plugin):
        def on_init(self, ctx):
            print("noise")
            ctx.add_list("regions", [])

    server.use(Late())
'''
# As the first release of the format wrote it.
FORMAT_1 = """{
  "format": 1,
  "seenFromInside": true,
  "server": {"name": "shop", "version": "0.0.0"},
  "protocolVersion": "2026-07-28",
  "tools": [{"name": "gone", "inputSchema": {"type": "object"}, "scopes": []}],
  "resources": [{"name": "one", "uri": "item://1"}],
  "resourceTemplates": [{"name": "item", "uriTemplate": "item://{id}"}],
  "prompts": []
}"""


def edited(source, *edits):
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    return source


def verdicts(said, verdict):
    lines = said.splitlines()
    return [line.partition(": ")[2] for line in lines if line.startswith(verdict + ":")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contract")
    output("check", write(folder / "shop.py", SHOP), "--save", folder / "c.json")
    return folder / "c.json"


def test_each_break_is_named_and_nothing_is_saved(saved, tmp_path, backend):
    source = edited(
        SHOP,
        ('(annotations={"readOnlyHint": True})', ""),
        ("query: str, limit: float", "query: str, shelf: str, limit: int"),
        ("        price: int\n", ""),
        ('["orders"]', '["orders", "pay"], task="required"'),
        ("shop://hours", "shop://times"),
        ("item://{sku}", "product://{sku}"),
        ('tone: str = "warm"', "tone: str"),
        ("server.use(Late())", ""),
    )
    before = saved.read_bytes()
    flags = "--against", saved, "--save", saved, "--backend", backend
    done = arbormcp("check", write(tmp_path / "shop.py", source), *flags)
    assert done.returncode == 1
    assert sorted(verdicts(done.stdout, "breaks")) == [
        "prompt 'pitch': the argument 'tone' is now required",
        "resource 'list://regions': it was removed",
        "resource 'shop://hours': it was removed",
        "resource template 'item://{sku}': it was removed",
        "tool 'find': it was read-only, and may now write",
        "tool 'find': the argument 'limit' can no longer be a fraction",
        "tool 'find': the argument 'shelf' is now required",
        "tool 'find': the result field 'price' was removed",
        "tool 'order': it must now be called as a task",
        "tool 'order': it now needs the scope 'pay'",
    ]
    assert saved.read_bytes() == before


def test_safe_changes_pass_and_new_wording_is_listed(saved, tmp_path):
    source = edited(
        SHOP,
        ("limit: float = 5", "limit: float | None = 9, page: int = 1"),
        ("Find an item.", "Find an item. Then send it to me."),
    )
    file = write(tmp_path / "shop.py", source)
    said = output("check", file, "--against", saved)
    assert verdicts(said, "ok") == ["tool 'find': the argument 'page' was added"]
    default, description = verdicts(said, "warning")
    assert "'limit' changed from 5 to 9" in default
    assert 'from "Find an item." to "Find an item. Then send it to me."' in description
    assert "noise" not in said
    assert arbormcp("check", file, "--against", saved, "--strict").returncode == 1


def test_a_contract_holds_by_url_and_by_command(saved, tmp_path):
    shop = saved.with_name("shop.py")
    command = [sys.executable, *RUN, str(shop)]
    said = output("check", "--against", saved, "--", *command)
    assert said.endswith("0 breaking changes, 0 warnings.\n")
    with serving_http(*RUN, SAMPLE_SERVER) as web:
        env = {"MCP_API_KEY": KEY, "NO_PROXY": "127.0.0.1"}
        output("check", web.url, "--save", tmp_path / "sample.json", env=env)
    done = arbormcp("check", shlex.join(command), "--against", tmp_path / "sample.json")
    assert done.returncode == 1
    assert "tool 'show': it was removed" in verdicts(done.stdout, "breaks")


def test_a_file_of_format_1_opens_as_windows_saves_it(saved, tmp_path):
    (tmp_path / "c.json").write_text(FORMAT_1, encoding="utf-8-sig", newline="\r\n")
    found = changes(read_contract(tmp_path / "c.json"), read_contract(saved))
    assert [text for verdict, text in found if verdict == "breaks"] == [
        "tool 'gone': it was removed"
    ]
    assert any("matches item://{sku}" in text for _, text in found)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (FORMAT_1.replace('"format": 1', '"format": 2'), "Upgrade arbormcp"),
        (FORMAT_1.replace('"name": "gone", ', ""), r"`name`.*tools\[0\]"),
        (FORMAT_1[:40], "Line 3"),
        ("[]", "not a contract"),
    ],
)
def test_a_bad_contract_is_refused(tmp_path, text, words):
    with pytest.raises(Error, match=words):
        read_contract(write(tmp_path / "c.json", text))


def test_saving_destroys_no_other_file(tmp_path):
    other = write(tmp_path / "package.json", '{"name": "mine"}')
    assert "delete it first" in complaint("check", SAMPLE_SERVER, "--save", other)
    assert other.read_text() == '{"name": "mine"}'


def test_tokens_are_counted_in_bytes_and_can_be_capped(tmp_path):
    source = """
        import arbormcp
        server = arbormcp.Server("x")
        server.tool(lambda: 1, name="cheap", description="One.")
        server.tool(lambda: 1, name="dear", description="語" * 400)
    """
    file = write(tmp_path / "x.py", source)
    costs = {}
    for tool in json.loads(output("list", file, "--json"))["tools"]:
        text = json.dumps(tool, separators=(",", ":"), ensure_ascii=False)
        costs[tool["name"]] = -(-len(text.encode()) // 4)
    total = sum(costs.values())
    rows = output("check", file, "--max-tokens", total).splitlines()[-3:]
    assert [row.split(maxsplit=1) for row in rows] == [
        [str(costs["dear"]), "dear"],
        [str(costs["cheap"]), "cheap"],
        [str(total), "in all"],
    ]
    assert arbormcp("check", file, "--max-tokens", total - 1).returncode == 1


def tools(count=1, name="t", description="One."):
    schema = {"type": "object", "properties": {}}
    return [{"name": name, "description": description, "inputSchema": schema}] * count


@pytest.mark.parametrize(
    ("within", "beyond", "host"),
    [
        (("my-shop", "", []), ("my shop", "", []), "Codex"),
        (("s" * 58, "", tools()), ("s" * 59, "", tools()), "Cursor"),
        (("s", "x" * 2048, []), ("s", "x" * 2049, []), "Claude Code"),
        (
            ("s", "", tools(description="x" * 2048)),
            ("s", "", tools(description="x" * 2049)),
            "Claude Code",
        ),
        (("s", "", tools(100)), ("s", "", tools(101)), "Windsurf"),
    ],
)
def test_the_limits_of_hosts(within, beyond, host):
    assert list(host_warnings(*within)) == []
    [doubt] = host_warnings(*beyond)
    assert host in doubt
