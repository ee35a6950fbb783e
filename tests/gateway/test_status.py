"""`Server.status`, `/statusz` and `arbormcp status`."""

import json

import httpx
import pytest

from arbormcp import HTTPConfig, Remote, Server
from arbormcp.auth import Principal
from arbormcp.testing import Client
from tests.gateway.rig import (
    GATEWAY_SERVER,
    first_success,
    gateway_of,
    listing,
    scripted,
    scripted_command,
)
from tests.support import KEY, serving_http, until, wait_until
from tests.support.commands import arbormcp, complaint, output
from tests.support.fleet import posix_only


@pytest.mark.anyio
async def test_it_follows_each_servers_life(tmp_path):
    server = gateway_of(scripted({"wait for": str(tmp_path / "go")}))
    server.mount(Remote(["no-such-program"]), "absent")

    def status(name="up"):
        return server.status()["servers"][name]

    assert status()["state"] == "idle"
    async with server.running():
        assert status()["state"] == "starting"
        await until(lambda: status("absent")["state"] == "down")
        assert "no-such-program" in status("absent")["error"]
    (tmp_path / "go").touch()
    async with Client(server) as client:
        await client.call_tool("up_die")
        await first_success(client, "up_calls")
        assert status() | {"error": None} == {
            "state": "up",
            "error": None,
            "restarts": 1,
            "connections": 1,
            "tools": 12,
            "contract": None,
        }
        assert "3" in status()["error"]
        await client.call_tool("up_quit")
        await until(lambda: status()["state"] == "idle")


@pytest.mark.anyio
async def test_the_page_needs_the_scope():
    async def authenticate(headers):
        token = headers.get("authorization", "").removeprefix("Bearer ")
        return Principal("ann", [token]) if token else None

    server = Server("front")
    server.mount(Server("child"))
    app = server.http_app(HTTPConfig(auth=authenticate))
    transport = httpx.ASGITransport(app)
    async with (
        server.running(),
        httpx.AsyncClient(transport=transport, base_url="http://localhost") as web,
    ):
        assert (await web.get("/statusz")).status_code == 401
        reply = await web.get("/statusz", headers={"Authorization": "Bearer other"})
        assert reply.status_code == 403
        reply = await web.get("/statusz", headers={"Authorization": "Bearer status"})
        assert reply.json() == server.status()
        assert reply.json()["servers"]["child"]["state"] == "up"


@pytest.mark.parametrize(
    ("backend", "workers"), [("asyncio", 1), pytest.param("trio", 2, marks=posix_only)]
)
def test_the_command_prints_a_table(backend, workers):
    remotes = {
        "git": {"target": scripted_command(listing("log")), "required": True},
        "absent": {"target": ["no-such-program"]},
    }
    remotes = {name: one | {"stateless": True} for name, one in remotes.items()}
    env = {"REMOTES": json.dumps(remotes), "MCP_BACKEND": backend}
    with serving_http(GATEWAY_SERVER, env=env | {"MCP_WORKERS": workers}) as web:
        wait_until(lambda: web.child.stderr.count("absent is down") == workers)
        done = arbormcp("status", web.url, env={"MCP_CLIENT_KEY": KEY})
        assert done.returncode == 1
        assert [line.split() for line in done.stdout.splitlines()[1:3]] == [
            ["git", "up", "1", "1", "0", "-"],
            ["absent", "down", "0", "0", "0", "-"],
        ]
        assert "no-such-program" in done.stdout
        assert "MCP_CLIENT_KEY" in complaint("status", web.url, status=3)
    assert "No answer" in complaint("status", web.url, status=3)


@pytest.mark.parametrize("path", ["/", "/tools", "/shop/mcp", "/mcp/v1"])
def test_the_command_finds_the_page_beside_any_endpoint(path):
    env = {"REMOTES": "{}", "MCP_HTTP_PATH": path}
    with serving_http(GATEWAY_SERVER, env=env) as web:
        url = f"http://127.0.0.1:{web.port}{path}"
        said = output("status", url, env={"MCP_CLIENT_KEY": KEY})
    assert said == "No server is mounted.\n"
