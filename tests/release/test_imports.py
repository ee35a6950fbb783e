"""A server that uses no optional feature imports none."""

import pytest

from tests.support import ROOT, Child, call, initialize, request, serving_http
from tests.support.fleet import HOSTS

PLAIN = """
import sys
from arbormcp import Server

server = Server("plain")

@server.tool
def modules() -> list[str]:
    return list(sys.modules)

if __name__ == "__main__":
    server.run()
"""
OURS = """
    _accounts _approval _client _config _contract _extensions _gateway _oauth _observe
    _openapi _pages _tasks
    _auth.introspection _auth.login _auth.oauth _cli.ported _core.engine.blocking
    _declare.app_links _declare.http_routes _declare.mount_policy _declare.truncation
    _http.client _in_process _store.redis _store.sqlite
    _server.from_config _server.mounting _server.reloading _server.running_mounts
    _server.status
    client compat langchain testing
"""
THEIRS = """
    aiohttp coredis cryptography docstring_parser dotenv
    httpx jsonschema_rs jwt langchain_core
    opentelemetry prometheus_client pydantic python_multipart rapidjson regex starlette
    tomli_w watchfiles yaml
"""
OPTIONAL = {f"arbormcp.{name}" for name in OURS.split()} | set(THEIRS.split())


def test_the_list_names_real_modules():
    for name in OURS.split():
        path = ROOT.joinpath("python", "arbormcp", *name.split("."))
        assert path.is_dir() or path.with_suffix(".py").is_file(), name


def loaded_after_use(ask):
    assert "result" in ask(request("server/discover"))
    for listing in "tools", "resources", "resources/templates", "prompts":
        assert "result" in ask(request(f"{listing}/list"))
    assert "result" in ask(call("modules"))
    assert "result" in ask(initialize())
    return set(ask(call("modules"))["result"]["structuredContent"])


@pytest.fixture
def script(tmp_path):
    (tmp_path / "plain.py").write_text(PLAIN)
    return tmp_path / "plain.py"


@pytest.mark.parametrize(
    "runner", [(), ("-m", "arbormcp", "run")], ids=["script", "command"]
)
def test_over_stdio(script, runner):
    with Child(*runner, script) as child:
        loaded = loaded_after_use(child.ask)
    assert "arbormcp._transport.stdio" in loaded
    assert ("arbormcp._cli" in loaded) == bool(runner)
    assert not loaded & {"arbormcp._auth", "arbormcp._transport.asgi"}
    assert loaded & OPTIONAL == set()


@pytest.mark.parametrize("host", HOSTS)
def test_over_http(script, host):
    with serving_http(script, env=HOSTS[host]) as web:
        loaded = loaded_after_use(lambda message: web.ask(message).json())
    assert "arbormcp._transport.asgi" in loaded
    if "uvicorn" in host:  # it imports this for its own reloader
        loaded.discard("watchfiles")
    assert loaded & OPTIONAL == set()
