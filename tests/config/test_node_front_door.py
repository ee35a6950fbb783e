"""Follows the recipe for a front door, with the published servers that it names.

`.ci/run` installs those. Here `uvx` and `npx` only start them, so nothing is fetched.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from arbormcp.client import Client
from tests.support import (
    ROOT,
    Child,
    call,
    free_port,
    request,
    serving_http,
    text_of,
    wait_until,
)
from tests.support.commands import output, write

RECIPE = ROOT / "docs" / "recipes" / "front-door.md"
PUBLISHED = ROOT / ".tools" / "published"
COMPANY = Path(__file__).with_name("company.py")
LAUNCHERS = {
    "uvx": f'name=$1; shift; exec "{PUBLISHED}/bin/$name" "$@"',
    "npx": f'exec node "{PUBLISHED}/node_modules/$2/dist/index.js"',
}
REPOSITORY = """
git init -q app && cd app && git config user.name T && git config user.email t@t.example
git commit -q --allow-empty -m first && echo a > a.txt && git add a.txt
"""


def blocks(language):
    text = RECIPE.read_text(encoding="utf-8")
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def shell(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def web(tmp_path, monkeypatch):
    for name, script in LAUNCHERS.items():
        write(tmp_path / "bin" / name, f"#!/bin/sh\n{script}\n").chmod(0o755)
    folders = tmp_path / "bin", Path(sys.executable).parent, os.environ["PATH"]
    ports = {"wiki": free_port(), "expenses": free_port()}
    for name, value in {
        "PATH": os.pathsep.join(map(str, folders)),
        "NO_PROXY": "127.0.0.1",
        "WIKI_URL": f"http://127.0.0.1:{ports['wiki']}/sse",
        "EXPENSES_URL": f"http://127.0.0.1:{ports['expenses']}",
        "FINANCE_EXPENSES_TOKEN": "the-token-of-finance",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    write(Path("mcp.json"), blocks("json")[0])
    write(Path("front-door.toml"), blocks("toml")[0])
    prepare, serve = blocks("sh")
    with ExitStack() as stack:
        company = [stack.enter_context(Child(COMPANY, *one)) for one in ports.items()]
        shell(REPOSITORY)
        for child in company:
            child.logged("running on")
        shell(prepare)
        export, command = map(shlex.split, serve.splitlines())
        env = dict([export[1].split("=")], MCP_API_KEY="")
        web = stack.enter_context(serving_http("-m", *command, env=env))
        web.keys = dict(re.findall(r"(\w+)_KEY=(\w+)", Path("secrets.env").read_text()))
        yield web
        web.child.process.terminate()
        assert web.child.wait() == 0
        for secret in (*web.keys.values(), "the-token-of-finance"):
            assert secret not in web.child.stderr


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_three_teams_get_what_the_file_gives_them(web):
    def ask(team, message):
        return web.ask(message, {"Authorization": f"Bearer {web.keys[team]}"})

    def said(team, tool, **arguments):
        return text_of(ask(team, call(tool, arguments)).json())

    def tools(team):
        listed = ask(team, request("tools/list")).json()["result"]["tools"]
        return {tool["name"]: tool for tool in listed}

    def servers(team):
        return {name.partition("_")[0] for name in tools(team)}

    wait_until(lambda: servers("ENGINEERING") == {"memory", "wiki", "git"})
    wait_until(lambda: servers("FINANCE") == {"memory", "expenses"})
    wait_until(lambda: servers("SUPPORT") == {"memory", "wiki"})

    # The PyPI server: one repository, no reset, and no commit without a yes.
    listed = tools("ENGINEERING")
    assert not {"git_git_reset", "git_git_commit"} & listed.keys()
    assert "repo_path" not in listed["git_commit"]["inputSchema"]["properties"]
    assert "a.txt" in said("ENGINEERING", "git_git_status")
    assert "not for callers" in said("ENGINEERING", "git_git_status", repo_path=".")
    for agrees, last in ((False, "first"), (True, "second")):
        async with Client(
            web.url, auth=web.keys["ENGINEERING"], answers=[agrees]
        ) as client:
            await client.call_tool("git_commit", {"message": "second"})
        assert shell("git -C app log -1 --format=%s").strip() == last
    assert ask("SUPPORT", call("git_git_status")).status_code == 403

    # HTTP+SSE, and the API.
    edit = {"page": "home", "text": "Hello"}
    assert ask("SUPPORT", call("wiki_edit", edit)).status_code == 403
    assert said("ENGINEERING", "wiki_edit", **edit) == "saved"
    assert said("SUPPORT", "wiki_read", page="home") == "Hello"
    reports = json.loads(said("FINANCE", "expenses_list_reports"))
    assert reports == {"of": "the-token-of-finance"}

    # The npm server: a memory for each team.
    def remember(team, number):
        entity = {"name": f"{team}{number}", "entityType": "team", "observations": []}
        said(team, "memory_create_entities", entities=[entity])

    for team in web.keys:
        with ThreadPoolExecutor(4) as threads:  # As a model's parallel calls do.
            list(threads.map(remember, [team] * 8, range(8)))
    for team in web.keys:
        graph = json.loads(said(team, "memory_read_graph"))
        names = sorted(entity["name"] for entity in graph["entities"])
        assert names == [f"{team}{number}" for number in range(8)]

    status = output("status", web.url, env={"MCP_CLIENT_KEY": web.keys["ENGINEERING"]})
    assert all(name in status for name in ("memory", "wiki", "git", "expenses"))

    file = Path("front-door.toml")
    file.write_text(file.read_text().partition("[keys.support]")[0])
    web.child.process.send_signal(signal.SIGHUP)
    web.child.logged("Reloaded /")
    assert ask("SUPPORT", request("tools/list")).status_code == 401
    assert "second" in said("ENGINEERING", "git_git_log")
