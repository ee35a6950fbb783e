"""Uses each named feature, and prints as JSON what it raised: null for nothing."""

import json
import os
import sys
import tempfile
from pathlib import Path

import anyio

from arbormcp import HTTPConfig, Server, http
from arbormcp.testing import Client

HERE = Path(__file__).parent
ISSUER, RESOURCE = "https://issuer.example", "https://shop.example/mcp"
DOCUMENT = """
openapi: 3.0.3
info: {title: shop, version: "1"}
paths: {/items: {get: {operationId: items, responses: {200: {description: ok}}}}}
"""


async def start(server):
    async with Client(server) as client:
        await client.list_tools()


async def compat():
    from arbormcp.compat import FastMCP

    server = FastMCP("shop")

    @server.tool()
    def add(a: int) -> int:
        """Add one."""
        return a + 1

    await start(server)
    server.http_app()


async def uvicorn():
    from arbormcp._transport.http_servers.servers import choose_http_server

    choose_http_server(HTTPConfig(server="uvicorn", auth_disabled=True))


async def aiohttp():
    """MCP_HTTP_CLIENT asks for it, and nothing listens at UNUSED_PORT."""
    url = f"http://127.0.0.1:{os.environ['UNUSED_PORT']}"
    try:
        async with http.Client(url, retries=0) as api:
            await api.get("/")
    except http.UpstreamError:
        pass


async def schema():
    server = Server("shop")
    server.tool(lambda **given: 1, name="one", input_schema={"type": "object"})
    async with Client(server) as client:
        assert (await client.call_tool("one")).text == "1"


async def langchain():
    from arbormcp.langchain import to_tools

    server = Server("shop")
    async with server.running():
        await to_tools(server)


async def oauth():
    from arbormcp.auth import OAuth

    Server("shop").http_app(HTTPConfig(auth=[OAuth(ISSUER, RESOURCE)]))


async def login():
    from arbormcp.auth import Login

    auth = Login("github", "id", "secret", resource=RESOURCE, allow=lambda user: True)
    Server("shop", state_key="k" * 32).http_app(HTTPConfig(auth=[auth]))


async def openapi():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "shop.yaml")
        file.write_text(DOCUMENT)
        await start(Server.from_openapi(file, base_url="https://shop.example"))


async def telemetry():
    await start(Server("shop", telemetry=True))


async def metrics():
    os.environ["MCP_METRICS"] = "true"
    try:
        await start(Server("shop"))
    finally:
        del os.environ["MCP_METRICS"]


async def store():
    url = f"redis://127.0.0.1:{os.environ['UNUSED_PORT']}"
    await start(Server("shop", store_url=url, state_key="k" * 32))


async def route():
    server = Server("shop")

    @server.route("/hook")
    async def hook(request): ...

    server.http_app(HTTPConfig(auth_disabled=True))
    await start(server)


async def skills():
    server = Server("shop")
    server.skills(HERE.parent / "conformance" / "skills")
    await start(server)


def outcome(name):
    try:
        anyio.run(globals()[name])
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    print(json.dumps({name: outcome(name) for name in sys.argv[1:]}))
