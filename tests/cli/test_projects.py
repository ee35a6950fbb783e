"""Projects: where a target imports from, its own arguments, its entry, and `new`."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support import PATIENCE, ROOT, Child, call, text_of
from tests.support.commands import complaint, output, write

SERVER = """
    import sys, arbormcp
    {}
    server = arbormcp.Server(NAME)
    server.tool(lambda a: repr([a, *sys.argv[1:]]), name="argv")
"""


def name_started_by(entry, tmp_path):
    """As a host starts it: from elsewhere, and without our PYTHONPATH."""
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    env = {**os.environ, "PYTHONPATH": "", **entry.get("env", {})}
    command, args = entry["command"], entry["args"]
    cut = args.index("run") + 1
    done = subprocess.run(
        [command, *args[:cut], "--announce", *args[cut:]],
        env=env,
        cwd=elsewhere,
        input=b"",
        capture_output=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["name"]


@pytest.mark.parametrize(
    ("target", "file", "module", "marker", "env"),
    [
        ("src/shop/server.py", "src/shop/db.py", "shop.db", None, {}),
        ("src/shop/server.py", "src/shop/db.py", ".db", None, {}),
        ("src/shop/server.py", "conf/db.py", "conf.db", "src/shop/__init__.py", {}),
        ("bin/server.py", "src/shop/db.py", "shop.db", "pyproject.toml", {}),
        ("app/api/server.py", "app/db.py", "app.db", None, {}),
        ("shop.server", "src/shop/db.py", "shop.db", None, {}),
        ("server.py", "lib/db.py", "db", None, {"PYTHONPATH": "lib"}),
    ],
)
def test_the_entry_imports_what_the_command_did(
    tmp_path, target, file, module, marker, env
):
    root = tmp_path / "my project"
    write(root / file, "NAME = 'found'")
    if marker:
        write(root / marker, "")
    path = target.replace("shop.server", "src/shop/server.py")
    write(root / path, SERVER.format(f"from {module} import NAME"))
    entry = json.loads(output("config", target, cwd=root, env=env))["mcpServers"]
    assert name_started_by(entry["found"], tmp_path) == "found"


def test_a_file_that_its_tools_import_by_its_full_name_runs_once(tmp_path):
    source = "import arbormcp\nserver = arbormcp.Server('x')\nimport shop.tools"
    file = write(tmp_path / "src" / "shop" / "server.py", source)
    tools = "from shop.server import server\nserver.tool(lambda: 1, name='one')"
    write(file.with_name("tools.py"), tools)
    assert ": 1 tool," in output("check", file)


def test_a_missing_module_names_pythonpath(tmp_path):
    assert "PYTHONPATH" in complaint("run", write(tmp_path / "x.py", "import absent"))


def test_what_follows_two_dashes_is_the_targets(tmp_path):
    file = write(tmp_path / "x.py", SERVER.format("NAME = 'x'"))
    said = output("call", file, "argv", "a=x", "--", "--json", "a b", "--", "-h")
    assert said == "['x', '--json', 'a b', '--', '-h']\n"
    assert output("call", "--", file, "argv", "a=x") == "['x']\n"


def test_the_entry_for_codex(tmp_path):
    write(tmp_path / "lib" / "words.py", "import sys\nNAME = sys.argv[2]")
    write(tmp_path / "x.py", SERVER.format("from words import NAME"))
    odd = 'a"b\\c\n[x]😀'
    flags = "--codex", "--env", f"A.B={odd}", "--env", "PYTHONPATH=lib"
    said = output("config", "x.py", *flags, "--", "--name", "Café Shop", cwd=tmp_path)
    entry = tomllib.loads(said)["mcp_servers"]["Cafe-Shop"]
    assert entry["env"]["A.B"] == odd
    assert name_started_by(entry, tmp_path) == "Café Shop"
    assert "Codex" in complaint("config", "x.py", "--codex", "--name", "a b", status=2)


def test_a_new_project_runs_and_passes_its_test(tmp_path):
    quoted = '"My Café"' if os.name == "nt" else "'My Café'"
    assert f"cd {quoted}" in output("new", " My Café ", cwd=tmp_path)
    folder = tmp_path / "My Café"
    assert output("call", "my_cafe/server.py", "greet", "name=Ada", cwd=folder) == (
        "Hello, Ada!\n"
    )
    assert output("check", "my_cafe/server.py", "--strict", cwd=folder).startswith(
        "my-cafe "
    )
    done = subprocess.run(
        [sys.executable, "-P", "-m", "pytest", "-q", "-p", "anyio.pytest_plugin"],
        cwd=folder,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


def project_in(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("typed", "name"),
    [("apps/2FA_tool/", "2fa-tool"), ("店", "server"), ("anyio", "anyio-server")],
)
def test_names_as_people_type_them(tmp_path, typed, name):
    output("new", typed, "--source", ROOT, cwd=tmp_path)
    project = project_in(tmp_path / typed)
    assert project["name"] == name
    assert project["dependencies"] == [f"arbormcp @ {ROOT.resolve().as_uri()}"]


def test_a_new_project_depends_on_where_arbormcp_came_from(tmp_path):
    record = tmp_path / "site" / "arbormcp-1.0.dist-info"
    write(record / "METADATA", "Name: arbormcp\nVersion: 1.0")
    origin = {
        "url": "https://token@git.example/arbormcp.git",
        "vcs_info": {"vcs": "git", "commit_id": "abc123"},
    }
    write(record / "direct_url.json", json.dumps(origin))
    output("new", "shop", cwd=tmp_path, env={"PYTHONPATH": record.parent})
    assert project_in(tmp_path / "shop")["dependencies"] == [
        "arbormcp @ git+https://git.example/arbormcp.git@abc123"
    ]


def test_a_local_git_url_gets_the_host_that_pip_wants(tmp_path):
    output("new", "shop", "--source", "git+file:///src/arbormcp@abc", cwd=tmp_path)
    assert project_in(tmp_path / "shop")["dependencies"] == [
        "arbormcp @ git+file://localhost/src/arbormcp@abc"
    ]


def test_new_never_overwrites(tmp_path):
    ignored = write(tmp_path / ".gitignore", "mine")
    output("new", ".", cwd=tmp_path)
    server = write(tmp_path / "server.py", "mine")
    assert "not empty" in complaint("new", tmp_path)
    assert "already exists" in complaint("new", server)
    assert (ignored.read_text(), server.read_text()) == ("mine", "mine")


def test_a_new_projects_wheel_has_its_package_and_command(tmp_path):
    output("new", "Corner Shop", "--source", ROOT, cwd=tmp_path)
    project = tmp_path / "Corner Shop"
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=project, check=True)
    [wheel] = (project / "dist").iterdir()
    site = tmp_path / "site"
    shutil.unpack_archive(wheel, site, "zip")
    assert sorted(file.name for file in site.iterdir()) == [
        "corner_shop",
        "corner_shop-0.1.0.dist-info",
    ]
    script = (
        f"import sys; sys.path.insert(0, {str(site)!r});"
        "from importlib.metadata import entry_points;"
        "sys.exit(entry_points(group='console_scripts')['corner-shop'].load()())"
    )
    with Child("-c", script) as child:
        assert text_of(child.ask(call("greet", {"name": "Ada"}))) == "Hello, Ada!"
    dockerfile = (project / "Dockerfile").read_text()
    assert '["/app/bin/corner-shop"]' in dockerfile
    assert f'target="/{ROOT.resolve().as_posix().lstrip("/")}"' in dockerfile
    assert f"arbormcp={ROOT.resolve()}" in (project / "README.md").read_text()


@pytest.mark.parametrize("name", ["json", "class", "2fa", "yaml"])
def test_a_new_package_can_be_imported_and_hides_no_other(tmp_path, name):
    printed = output("new", name, "--source", ROOT, cwd=tmp_path)
    _, *words = printed.splitlines()[-1].split()
    assert not words[1].startswith(f"{name}/")
    assert output(*words, cwd=tmp_path / name) == "Hello, Ada!\n"


def test_a_neighbour_may_import_a_packages_server_by_its_short_name(tmp_path):
    write(tmp_path / "shop" / "__init__.py", "")
    app = "import arbormcp\nserver = arbormcp.Server('shop')\nimport prices"
    write(tmp_path / "shop" / "app.py", app)
    prices = "from app import server\nserver.tool(lambda: 3, name='price')"
    write(tmp_path / "shop" / "prices.py", prices)
    assert output("call", "shop/app.py", "price", cwd=tmp_path) == "3\n"


def test_the_entry_for_a_url_refers_to_its_key():
    url, key = "https://mcp.example.com/mcp", {"MCP_CLIENT_KEY": "a-secret-key"}
    assert json.loads(output("config", url, "--name", "shop")) == {
        "mcpServers": {"shop": {"type": "http", "url": url}}
    }
    servers = json.loads(output("config", url, "--vscode", env=key))["servers"]
    headers = {"Authorization": "Bearer ${env:MCP_CLIENT_KEY}"}
    assert [*servers.values()] == [{"type": "http", "url": url, "headers": headers}]
    servers = tomllib.loads(output("config", url, "--codex", env=key))["mcp_servers"]
    assert [*servers.values()] == [
        {"url": url, "bearer_token_env_var": "MCP_CLIENT_KEY"}
    ]
    assert "only --name" in complaint("config", url, "--env", "A=b", status=2)
    assert "login" in complaint("config", "https://me:pw@mcp.example.com", status=2)
