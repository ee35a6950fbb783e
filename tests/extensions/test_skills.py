"""Skills: what is served, what stays out, and what is refused at start."""

import base64
import hashlib
import os
import subprocess
import sys

import pytest

from arbormcp import DefinitionError, Error, RPCError, Server
from arbormcp.auth import Principal
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio

EXTENSION = "io.modelcontextprotocol/skills"
REFUNDS = "skill://refunds/SKILL.md"


def manifest(name, more=""):
    return f"---\nname: {name}\ndescription: About {name}.\n{more}---\n\nSteps.\n"


def write(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def serving(folder, **options):
    server = Server("skilled")
    server.skills(folder, **options)
    return server


@pytest.fixture
def folder(tmp_path):
    files = {
        "README.md": "Part of no skill.",
        "refunds/SKILL.md": manifest("refunds"),
        "refunds/references/a {b} é#.md": "\ufeffOne\r\nTwo\r\n",
        "refunds/logo.png": b"\x89PNG\x00\xff",
        "refunds/empty": "",
        "refunds/partial/SKILL.md": manifest("partial"),
        "refunds/.env": "SECRET=1",
        "refunds/.git/config": "secret",
        "refunds/__pycache__/a.pyc": "left over",
        "billing/invoices/SKILL.md": manifest("invoices"),
    }
    write(tmp_path, {"outside/secret.md": "secret"})
    return write(tmp_path / "skills", files)


async def skills_of(client):
    listed = await client.request("skills/list")
    return {skill["uri"]: skill for skill in listed["skills"]}


async def refusal(client, method, **params):
    with pytest.raises(RPCError) as caught:
        await client.request(method, params)
    return caught.value.code


async def test_every_listed_file_reads_back_as_its_digest(folder):
    async with Client(serving(folder)) as client:
        skills = await skills_of(client)
        assert list(skills) == [
            "skill://billing/invoices/SKILL.md",
            REFUNDS,
            "skill://refunds/partial/SKILL.md",
        ]
        got = await client.request("skills/get", {"uri": REFUNDS})
        assert got["skill"] == skills[REFUNDS]
        types = {}
        for file in got["skill"]["resources"]:
            read = await client.request("resources/read", {"uri": file["uri"]})
            [content] = read["contents"]
            data = content.get("text", "").encode()
            data += base64.b64decode(content.get("blob", ""))
            assert file["digest"] == "sha256:" + hashlib.sha256(data).hexdigest()
            assert file["size"] == len(data)
            types[file["uri"].removeprefix("skill://refunds/")] = content["mimeType"]
    assert types == {
        "SKILL.md": "text/markdown",
        "empty": "text/plain",
        "logo.png": "image/png",
        "partial/SKILL.md": "text/markdown",
        "references/a%20%7Bb%7D%20%C3%A9%23.md": "text/markdown",
    }


async def test_a_directory_gives_its_direct_children(folder):
    async with Client(serving(folder)) as client:
        method = "resources/directory/read"
        read = await client.request(method, {"uri": "skill://refunds"})
        assert [(one["uri"], one["mimeType"]) for one in read["resources"]] == [
            (REFUNDS, "text/markdown"),
            ("skill://refunds/empty", "text/plain"),
            ("skill://refunds/logo.png", "image/png"),
            ("skill://refunds/partial", "inode/directory"),
            ("skill://refunds/references", "inode/directory"),
        ]
        for uri in (REFUNDS, "skill://refund", "skill://refunds/..", "skill:/", ""):
            assert await refusal(client, method, uri=uri) == -32602
        for uri in ("skill://refunds/logo.png", "skill://nothing/SKILL.md"):
            assert await refusal(client, "skills/get", uri=uri) == -32602


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
async def test_no_uri_reads_what_is_not_in_a_skill(folder, revision):
    async with Client(serving(folder), revision=revision) as client:
        for path in (
            "README.md",
            "refunds/.env",
            "refunds/.git/config",
            "refunds/../../outside/secret.md",
            "refunds/%2e%2e/%2e%2e/outside/secret.md",
            str(folder.parent / "outside/secret.md"),
        ):
            with pytest.raises(RPCError, match="not found"):
                await client.read_resource("skill://" + path)


async def test_what_changes_on_disk_later_is_not_served(folder):
    server = serving(folder)
    (folder / "refunds/SKILL.md").unlink()
    (folder / "refunds/SKILL.md").symlink_to(folder.parent / "outside/secret.md")
    async with Client(server) as client:
        [content] = await client.read_resource(REFUNDS)
    assert content.text == manifest("refunds")


@pytest.mark.parametrize(
    ("link", "target", "fault"),
    [
        ("refunds/link", "../../outside/secret.md", "outside"),
        ("refunds/link", "../../outside", "outside"),
        ("link", "../outside", "outside"),
        ("billing/SKILL.md", "../../outside/secret.md", "outside"),
        ("refunds/link", ".env", "hidden"),
        ("refunds/link", ".git", "hidden"),
        ("refunds/link", "..", "contains it"),
        ("refunds/link", "link", "no ordinary file"),
        ("refunds/link", "missing", "no ordinary file"),
        ("link", "missing", "links to nothing"),
    ],
)
def test_a_link_that_may_not_be_served_is_named(folder, link, target, fault):
    (folder / link).symlink_to(target)
    with pytest.raises(DefinitionError, match=f"{link}: .*{fault}"):
        serving(folder)


def test_a_pipe_is_refused_without_waiting(folder):
    os.mkfifo(folder / "refunds/pipe")
    with pytest.raises(DefinitionError, match="pipe: it is no ordinary file"):
        serving(folder)


async def test_links_that_stay_inside_are_followed(folder):
    (folder / "refunds/about.md").symlink_to("../README.md")
    (folder.parent / "current").symlink_to(folder)
    async with Client(serving(folder.parent / "current")) as client:
        [content] = await client.read_resource("skill://refunds/about.md")
    assert content.text == "Part of no skill."


async def test_the_folder_can_be_one_skill(folder, monkeypatch):
    monkeypatch.chdir(folder / "billing/invoices")
    async with Client(serving(".")) as client:
        assert list(await skills_of(client)) == ["skill://invoices/SKILL.md"]


async def test_frontmatter_is_read_as_yaml_1_2_however_it_was_saved(tmp_path):
    more = "values: [no, 010, 2026-01-05, 1_000, 1.5, true, ~, '7',"
    more += " 0o17, 0x1F, -, 1e3, <<]\n"
    saved = "\ufeff" + manifest("a", more).replace("\n", "\r\n")
    async with Client(serving(write(tmp_path, {"a/SKILL.md": saved}))) as client:
        [skill] = (await skills_of(client)).values()
    assert skill["frontmatter"] == {
        "name": "a",
        "description": "About a.",
        "values": [
            "no",
            10,
            "2026-01-05",
            "1_000",
            1.5,
            True,
            None,
            "7",
            15,
            31,
            "-",
            1000.0,
            "<<",
        ],
    }


ALIASES = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(12))
MALFORMED = {
    "must start with YAML": "# No frontmatter",
    "between two lines": "---\nname: a\n",
    "needs 'name:'": "---\n---\n",
    "needs a name": "---\ndescription: A.\n---\n",
    "needs a description": "---\nname: a\n---\n",
    "must be its folder's": manifest("b"),
    "lowercase": manifest("A"),
    "limit is 1,024": f"---\nname: a\ndescription: {'x' * 1025}\n---\n",
    "line 3": "---\nname: a\ndescription: Use when: asked\n---\n",
    "given twice": manifest("a", "name: a\n"),
    "not valid YAML": manifest("a", "x: !!python/name:os.getcwd\n"),
    "as JSON": manifest("a", "x: .inf\n"),
    "too large": manifest("a", "k0: &k0 some text to repeat\n" + ALIASES),
    "UTF-8": manifest("a").encode("utf-16"),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_skill_is_named(tmp_path, fault):
    write(tmp_path, {"a/SKILL.md": MALFORMED[fault]})
    with pytest.raises(DefinitionError, match=f"(?s)a/SKILL.md: .*{fault}"):
        serving(tmp_path)


def test_a_folder_without_skills_is_refused(tmp_path):
    with pytest.raises(DefinitionError, match=r"cannot read .*missing"):
        serving(tmp_path / "missing")
    with pytest.raises(DefinitionError, match="no folder in"):
        serving(tmp_path)
    with pytest.raises(DefinitionError, match=r"skill\.md: name it SKILL\.md"):
        serving(write(tmp_path, {"a/skill.md": manifest("a")}))


def test_the_limits_of_a_skill_are_exact(tmp_path):
    write(tmp_path, {"a/SKILL.md": manifest("a")})
    serving(write(tmp_path, {f"a/{n}": "" for n in range(511)}))
    os.truncate(tmp_path / "a/0", 16 * 2**20 - len(manifest("a")))
    serving(tmp_path)
    with pytest.raises(DefinitionError, match="a: a skill may have 16 MiB"):
        serving(write(tmp_path, {"a/1": "x"}))
    with pytest.raises(DefinitionError, match="a: a skill may have 512 files"):
        serving(write(tmp_path, {"a/1": "", "a/511": ""}))


async def test_a_file_too_large_to_send_stops_the_start(folder, monkeypatch):
    monkeypatch.setenv("MCP_MAX_RESULT_BYTES", "8192")
    write(folder, {"refunds/scan.png": bytes(5900)})
    async with Client(serving(folder)) as client:
        await client.request("resources/read", {"uri": "skill://refunds/scan.png"})
    write(folder, {"refunds/scan.png": bytes(6100)})
    with pytest.raises(Error, match=r"scan.png .* MCP_MAX_RESULT_BYTES"):
        async with serving(folder).running():
            pass


async def test_scopes_hold_through_a_mount(folder, tmp_path):
    server = Server("outer", cache_scope="public", cache_ttl=60)
    server.skills(write(tmp_path / "open", {"tour/SKILL.md": manifest("tour")}))
    server.mount(serving(folder, scopes=["staff"]), "inner")
    async with Client(server, principal=Principal("guest")) as client:
        assert list(await skills_of(client)) == ["skill://tour/SKILL.md"]
        assert (await client.request("skills/list"))["cacheScope"] == "private"
        assert await refusal(client, "resources/read", uri=REFUNDS) == 403
        assert await refusal(client, "skills/get", uri=REFUNDS) == 403
        method = "resources/directory/read"
        assert await refusal(client, method, uri="skill://refunds") == -32602
    async with Client(server, principal=Principal("ann", ["staff"])) as client:
        assert len(await skills_of(client)) == 4


async def test_a_long_listing_is_paged(tmp_path, monkeypatch):
    monkeypatch.setenv("MCP_MAX_RESULT_BYTES", "4000")
    names = [f"s{n:02}" for n in range(40)]
    write(tmp_path, {f"{name}/SKILL.md": manifest(name) for name in names})
    async with Client(serving(tmp_path)) as client:
        pages = [await client.request("skills/list")]
        while "nextCursor" in pages[-1]:
            cursor = {"cursor": pages[-1]["nextCursor"]}
            pages.append(await client.request("skills/list", cursor))
        assert await refusal(client, "skills/list", cursor="nonsense") == -32602
    assert len(pages) > 1
    skills = [skill for page in pages for skill in page["skills"]]
    assert [skill["frontmatter"]["name"] for skill in skills] == names


async def test_the_extension_exists_only_with_skills_and_the_new_revision(folder):
    async with Client(Server("plain")) as client:
        found = await client.request("server/discover")
        assert EXTENSION not in found["capabilities"]["extensions"]
        assert await refusal(client, "skills/list") == -32601
    async with Client(serving(folder)) as client:
        found = await client.request("server/discover")
        assert found["capabilities"]["extensions"][EXTENSION] == {"directoryRead": True}
    async with Client(serving(folder), revision="2025-11-25") as client:
        assert await refusal(client, "skills/list") == -32601
        listed = {one.uri: one for one in await client.list_resources()}
    assert listed[REFUNDS].name == "refunds"
    assert listed[REFUNDS].description == "About refunds."


def test_the_missing_extra_names_itself():
    code = (
        "import sys; sys.modules['yaml'] = None\n"
        "import arbormcp; arbormcp.Server('s').skills('.')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs the 'skills' extra" in done.stderr
