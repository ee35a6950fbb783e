"""`--compat` on the command line, and a ported server over HTTP."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.compat.wire import connected
from tests.support import free_port

ARBORMCP = [sys.executable, "-m", "arbormcp"]
SHOP = """
import sys
from fastmcp import FastMCP

mcp = FastMCP("shop")

@mcp.tool
def arguments() -> list[str]:
    return sys.argv[1:]

def main():
    mcp.run()
"""
BLOCKED = """
from fastmcp import FastMCP
from fastmcp.server.auth.providers.github import GitHubProvider

class Filtered(FastMCP):
    async def _list_tools_mcp(self):
        return []

Filtered("blocked", auth=GitHubProvider(client_id="a")).run(transport="sse")
"""
LOW_LEVEL = """
from mcp.server import Server

@Server("low").list_tools()
async def tools():
    return []
"""
WEB = """
import sys
from fastmcp import FastMCP
from fastmcp.server.dependencies import get_access_token, get_http_request
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse

mcp = FastMCP("web")

class Tenants:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http" and scope["path"].startswith("/api"):
            tenant = dict(scope["headers"]).get(b"x-tenant")
            if tenant is None:
                return await PlainTextResponse("", 403)(scope, receive, send)
            scope.setdefault("state", {})["tenant"] = tenant.decode()
        await self.app(scope, receive, send)

@mcp.tool
async def who() -> str:
    request = get_http_request()
    return f"{getattr(request.state, 'tenant', None)} {bool(get_access_token())}"

if sys.argv[1:] == ["starlette"]:
    @mcp.custom_route("/health", methods=["GET"])
    async def health(request):
        return PlainTextResponse("fine")

    mcp.run(transport="http", path="/api", middleware=[Middleware(Tenants)])
else:
    mcp.run(transport="stdio")
"""
KEY = "a-key-for-the-tests-on-loopback"


@pytest.fixture
def project(tmp_path):
    """A package, installed with a command."""
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").write_text(SHOP)
    (tmp_path / "shop/__main__.py").write_text("from . import main\nmain()")
    installed = tmp_path / "shop-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: shop\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(
        "[console_scripts]\nshop-mcp = shop:main"
    )
    (tmp_path / "only_builds.py").write_text(SHOP)
    return tmp_path


def check(folder, code, *flags):
    (folder / "server.py").write_text(code)
    command = [*ARBORMCP, "check", "--compat", "server.py", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("target", ["only_builds.py", "shop", "shop:main", "shop-mcp"])
def test_run_takes_a_program_as_it_is(project, target):
    command = [*ARBORMCP, "run", "--compat", target, "--", "--own", "flag"]
    with connected(command, os.environ, project) as server:
        result = server.call("arguments")
    assert result["structuredContent"] == {"result": ["--own", "flag"]}


def test_check_does_not_serve(tmp_path):
    done = check(tmp_path, SHOP + "main()\nraise SystemExit('It went on.')")
    assert (done.returncode, "1 tool" in done.stdout) == (0, True), done.stderr


def test_check_lists_every_obstacle(tmp_path):
    done = check(tmp_path, BLOCKED)
    assert done.returncode == 1
    for obstacle in ("auth=", "_list_tools_mcp", "SSE", "HTTP needs authentication"):
        assert obstacle in done.stderr


def test_the_low_level_api_is_refused(tmp_path):
    done = check(tmp_path, LOW_LEVEL)
    assert (done.returncode, "low-level API" in done.stderr) == (1, True)


@contextmanager
def over_http(folder, *arguments):
    (folder / "server.py").write_text(WEB)
    port = free_port()
    flags = ["--transport", "http", "--port", str(port)]
    command = [*ARBORMCP, "run", "--compat", "server.py", *flags, "--", *arguments]
    env = os.environ | {"MCP_API_KEY": KEY}
    with (
        subprocess.Popen(command, cwd=folder, env=env) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        try:
            while process.poll() is None:
                try:
                    client.get("/healthz")
                    break
                except httpx.ConnectError:
                    time.sleep(0.05)
            yield client
        finally:
            process.terminate()


def who(client, path, **headers):
    message = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "who"},
    }
    accept = {"accept": "application/json", "mcp-protocol-version": "2025-11-25"}
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    reply = client.post(path, json=message, headers=accept | headers)
    if reply.status_code != 200:
        return reply.status_code
    return reply.json()["result"]["content"][0]["text"]


def test_flags_move_a_stdio_server_to_http(tmp_path):
    with over_http(tmp_path) as client:
        assert who(client, "/mcp") == 401
        assert who(client, "/mcp", authorization=f"Bearer {KEY}") == "None True"


def test_routes_and_asgi_middleware_hold(tmp_path):
    key = {"authorization": f"Bearer {KEY}"}
    with over_http(tmp_path, "starlette") as client:
        assert client.get("/health").text == "fine"
        assert who(client, "/api", x_tenant="a", **key) == "a True"
        assert who(client, "/api", **key) == 403
        assert who(client, "/api", x_tenant="a") == 401
        assert who(client, "/mcp", **key) == 404
