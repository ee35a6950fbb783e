"""A server with a tool that needs a scope, and a caller who brings tokens to it."""

import httpx

from arbormcp import Context, Server
from tests.support import call, headers_for
from tests.support.issuer import bearer


def shop():
    server = Server("shop")

    @server.tool
    async def whoami(ctx: Context) -> dict:
        return {"id": ctx.principal.id, "scopes": sorted(ctx.principal.scopes)}

    @server.tool(scopes=["write"])
    async def refund() -> str:
        return "refunded"

    return server


class Caller(httpx.AsyncClient):
    def __init__(self, app):
        super().__init__(
            transport=httpx.ASGITransport(app), base_url="http://localhost"
        )

    async def ask(self, token, tool="whoami"):
        message = call(tool)
        headers = headers_for(message) | bearer(token)
        return await self.post("/mcp", json=message, headers=headers)

    async def caller(self, token):
        response = await self.ask(token)
        assert response.status_code == 200, response.text
        return response.json()["result"]["structuredContent"]

    async def scopes(self, token):
        return (await self.caller(token))["scopes"]

    async def refuses(self, token):
        return (await self.ask(token)).status_code == 401
