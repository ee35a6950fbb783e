"""A server with a `Login`, and a client and browser that take each step by hand."""

import re
from contextlib import asynccontextmanager
from html import unescape

import httpx

from arbormcp import Context, HTTPConfig, Server
from arbormcp.auth import Login
from tests.auth.login.provider import CLIENT_ID, CLIENT_SECRET, challenge_of, query_of
from tests.support import call, headers_for

# Never contacted: requests go straight to the application.
ORIGIN = "https://mcp.example.com"
RESOURCE = ORIGIN + "/mcp"
REDIRECT = "http://127.0.0.1:7777/callback"
STATE_KEY = "a state key for the tests of signing in"
VERIFIER = "a-verifier-" + "x" * 40


def shop(login, **options):
    server = Server("Shop", "1.0.0", **{"state_key": STATE_KEY} | options)

    @server.tool
    async def whoami(ctx: Context) -> dict:
        caller = ctx.principal
        return {**caller.claims, "id": caller.id, "scopes": sorted(caller.scopes)}

    @server.tool(scopes=["read"])
    async def upstream(ctx: Context) -> str:
        return await login.token(ctx)

    @server.tool(scopes=["write"])
    async def refund() -> str:
        return "refunded"

    return server


def login_at(provider_url, **options):
    defaults = {"resource": RESOURCE, "allow": lambda claims: ["read", "write"]}
    return Login(provider_url, CLIENT_ID, CLIENT_SECRET, **defaults | options)


def set_variables(monkeypatch, **values):
    """Describes a `Login` in the environment. The names lack their `MCP_LOGIN_`."""
    usual = {"CLIENT_ID": CLIENT_ID, "CLIENT_SECRET": CLIENT_SECRET}
    for name, value in (usual | {"RESOURCE": RESOURCE} | values).items():
        monkeypatch.setenv(f"MCP_LOGIN_{name}", value)


@asynccontextmanager
async def serving(provider, login, **options):
    """With no `login`, the environment's."""
    config = HTTPConfig(auth=login or (), allowed_hosts=["mcp.example.com"])
    app = shop(login, **options).http_app(config)
    async with app.lifespan(), Visitor(app, provider) as visitor:
        yield visitor


def ticket_in(page):
    return unescape(re.search(r'name="request" value="([^"]*)"', page.text)[1])


def answer_in(response):
    """What a redirect brings back to the client."""
    assert response.status_code == 303, response.text
    assert response.headers["location"].startswith(REDIRECT + "?")
    return query_of(response.headers["location"])


def error_of(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]


def is_dead_end(response, status=400):
    """Whether it is an error page that leads nowhere."""
    leads_on = "location" in response.headers or "href" in response.text
    is_page = response.headers.get("content-type", "").startswith("text/html")
    return response.status_code == status and is_page and not leads_on


def _given(values):
    return {name: value for name, value in values.items() if value is not None}


class Visitor(httpx.AsyncClient):
    """Each step takes the earlier ones that it is not given the outcome of."""

    def __init__(self, app, provider):
        self.app, self.provider, self.seen = app, provider, []
        self.client_id = None
        super().__init__(
            transport=httpx.ASGITransport(app),
            base_url=ORIGIN,
            event_hooks={"response": [self._note]},
        )

    async def _note(self, response):
        await response.aread()
        self.seen.append(str(response.headers.multi_items()) + response.text)

    async def register(self, **changes):
        metadata = {"client_name": "Desk", "redirect_uris": [REDIRECT], **changes}
        return await self.post("/oauth/register", json=metadata)

    async def new_client(self, **changes):
        response = await self.register(**changes)
        assert response.status_code == 201, response.text
        return response.json()["client_id"]

    async def authorize(self, **changes):
        self.client_id = self.client_id or await self.new_client()
        query = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": REDIRECT,
            "code_challenge": challenge_of(VERIFIER),
            "code_challenge_method": "S256",
            "state": "the client's & state",
            "resource": RESOURCE,
            "scope": "read",
        }
        return await self.get("/oauth/authorize", params=_given(query | changes))

    async def consent(self, page=None, decision="allow", origin=ORIGIN, **changes):
        page = page or await self.authorize(**changes)
        form = {"request": ticket_in(page), "decision": decision}
        return await self.post("/oauth/consent", data=form, headers={"origin": origin})

    async def at_provider(self, **changes):
        """Gives the URL to which the provider sends the browser back."""
        onward = await self.consent(**changes)
        assert onward.status_code == 303, onward.text
        return self.provider.sign_in(onward.headers["location"])

    async def come_back(self, **changes):
        return answer_in(await self.get(await self.at_provider(**changes)))

    async def redeem(self, code=None, **changes):
        form = {
            "grant_type": "authorization_code",
            "code": code or (await self.come_back())["code"],
            "client_id": self.client_id,
            "redirect_uri": REDIRECT,
            "code_verifier": VERIFIER,
            "resource": RESOURCE,
        }
        return await self.post("/oauth/token", data=_given(form | changes))

    async def sign_in(self, **changes):
        response = await self.redeem((await self.come_back(**changes))["code"])
        assert response.status_code == 200, response.text
        return response.json()

    async def refresh(self, tokens, **changes):
        form = {
            "grant_type": "refresh_token",
            "refresh_token": tokens["refresh_token"],
            "client_id": self.client_id,
        }
        return await self.post("/oauth/token", data=_given(form | changes))

    async def refreshed(self, tokens, **changes):
        response = await self.refresh(tokens, **changes)
        assert response.status_code == 200, response.text
        return response.json()

    async def call(self, tokens, tool="whoami"):
        message = call(tool)
        authorization = {"authorization": f"Bearer {tokens['access_token']}"}
        headers = headers_for(message) | authorization
        return await self.post("/mcp", json=message, headers=headers)

    async def status(self, tokens, tool="whoami"):
        return (await self.call(tokens, tool)).status_code

    async def whoami(self, tokens):
        return (await self.call(tokens)).json()["result"]["structuredContent"]

    async def upstream_token(self, tokens):
        result = (await self.call(tokens, "upstream")).json()["result"]
        return result["content"][0]["text"]
