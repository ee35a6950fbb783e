"""A document or an app as the target of the real command."""

import json

from tests.openapi.support import INTEGER, SHOP, ref
from tests.support import Child, call, free_port
from tests.support.commands import RUN, arbormcp, complaint, output, write

PETS = """\
openapi: 3.0.3
info: {title: Pet Store, version: 1.0.0}
paths:
  /pets/{id}:
    parameters: [{name: id, in: path, schema: {type: integer}}]
    get: {operationId: getPet, summary: Find a pet.}
    delete: {operationId: deletePet}
"""


def test_run(api, tmp_path, backend):
    (tmp_path / "api.yaml").write_text(PETS)
    env = {"MCP_BACKEND": backend, "MCP_UPSTREAM_TOKEN": "from-the-environment"}
    with Child(*RUN, tmp_path / "api.yaml", "--base-url", api.url, env=env) as child:
        reply = child.ask(call("getPet", {"id": 7}))
    assert reply["result"]["structuredContent"] == {"ok": True}
    [sent] = api.requests
    assert sent.target == "/pets/7"
    assert sent.headers["authorization"] == "Bearer from-the-environment"


def test_flags_reach_the_child_and_the_hosts_entry(api, tmp_path):
    (tmp_path / "api.yml").write_text(PETS)
    target = tmp_path / "api.yml", "--base-url", api.url
    header = "--upstream-header", "X-Version: 2"
    assert json.loads(output("call", *target, *header, "getPet", "id=7"))["ok"]
    assert api.requests[0].headers["x-version"] == "2"
    entry = json.loads(output("config", *target, "--exclude", "delete*"))
    arguments = entry["mcpServers"]["Pet_Store"]["args"]
    assert arguments[-2:] == [f"--base-url={api.url}", "--exclude=delete*"]


def test_a_url_and_an_app(api):
    api.reply(PETS.encode(), type="application/yaml")
    listed = output("list", f"{api.url}/api.yaml", "--include", "GET *", "--json")
    [tool] = json.loads(listed)["tools"]
    assert tool["inputSchema"]["properties"] == {"id": INTEGER}
    assert "1 tool," in output("check", f"{SHOP}:app", "--include", "tag:files")


def test_check_names_what_was_skipped(api, tmp_path):
    paths = {"/a": {"get": {}, "put": {"parameters": [ref("Gone")]}}}
    path = tmp_path / "api.json"
    path.write_text(json.dumps({"swagger": "2.0", "paths": paths}), encoding="utf-16")
    done = arbormcp("check", path, "--base-url", api.url, "--strict")
    assert done.returncode == 1
    assert "1 tool, 0 resources, 0 prompts, 1 warning" in done.stdout
    assert "warning: Skipped put_a ('PUT /a')" in done.stderr


def test_the_flags_are_refused_for_other_targets(api, tmp_path):
    (tmp_path / "server.json").write_text('{"name": "plain"}')
    for command, target in [("check", tmp_path / "server.json"), ("list", api.url)]:
        assert "OpenAPI" in complaint(command, target, "--include", "a", status=2)
    assert api.requests == []


def test_check_names_the_missing_extra_while_the_api_is_down(tmp_path):
    url = f"http://127.0.0.1:{free_port()}/openapi.json"
    path = write(tmp_path / "door.toml", f"servers.api.openapi = '{url}'")
    write(tmp_path / "sitecustomize.py", "import sys; sys.modules['yaml'] = None")
    env = {"PYTHONPATH": tmp_path, "NO_PROXY": "127.0.0.1"}
    assert "arbormcp[openapi]" in complaint("check", path, env=env)
