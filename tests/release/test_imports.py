"""A server that uses no optional feature imports none."""

import pytest

from tests.support import ROOT, Child, call, request, serving_http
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
    _auth.introspection _auth.login _auth.oauth _config _contract
    _cli.ported _client _core.engine.blocking
    _declare.truncation _declare.http_routes _declare.app_links
    _gateway _openapi _in_process _store.redis _http.client
    _declare.mount_policy _server.mounting _server.running_mounts _server.status
    _store.sqlite client compat langchain testing
"""
# Of these packages only the modules named may load. Any handler may detach or ask, so
# every server has the parts of tasks and approval that load the rest on first use.
FEATURES = {
    "_accounts": [],
    "_approval": ["extension"],
    "_extensions": ["static_lists"],
    "_observe": [],
    "_pages": ["signed_in"],
    "_tasks": ["tasks"],
}
THEIRS = """
    aiohttp coredis cryptography docstring_parser dotenv
    httpx jsonschema_rs jwt langchain_core
    opentelemetry prometheus_client pydantic python_multipart rapidjson regex starlette
    tomli_w watchfiles yaml
"""
OPTIONAL = {f"arbormcp.{name}" for name in OURS.split()} | set(THEIRS.split())


def test_the_list_names_real_modules():
    for name in (*OURS.split(), *FEATURES):
        path = ROOT.joinpath("python", "arbormcp", *name.split("."))
        assert path.is_dir() or path.with_suffix(".py").is_file(), name


def needless(loaded):
    found = loaded & OPTIONAL
    for package, allowed in FEATURES.items():
        package = f"arbormcp.{package}"
        found |= {name for name in loaded if f"{name}.".startswith(f"{package}.")}
        if allowed:
            found -= {package, *(f"{package}.{name}" for name in allowed)}
    return found


def loaded_after_use(ask):
    assert "result" in ask(request("server/discover"))
    assert "result" in ask(request("tools/list"))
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
    assert needless(loaded) == set()


@pytest.mark.parametrize("host", HOSTS)
def test_over_http(script, host):
    with serving_http(script, env=HOSTS[host]) as web:
        loaded = loaded_after_use(lambda message: web.ask(message).json())
    assert "arbormcp._transport.asgi" in loaded
    if host == "uvicorn":  # it imports this for its own reloader
        loaded.discard("watchfiles")
    assert needless(loaded) == set()
