"""How a client learns where to sign in and what to ask for."""

import re

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from arbormcp import HTTPConfig, StartupError
from arbormcp.auth import OAuth, Principal
from tests.auth.shop import Caller, shop
from tests.support.issuer import AUDIENCE

pytestmark = pytest.mark.anyio

ISSUER = "https://login.example.com"  # never contacted


async def discovered(web, path="/mcp"):
    """The scopes in the challenge, and the metadata that it leads to."""
    response = await web.post(path, follow_redirects=True)
    challenge = dict(re.findall(r'(\w+)="(.*?)"', response.headers["www-authenticate"]))
    metadata = await web.get(challenge["resource_metadata"])
    assert metadata.status_code == 200
    return challenge.get("scope", ""), metadata.json()


@pytest.mark.parametrize(
    ("mount", "path"),
    [("/api", "/api/mcp"), ("/a/b", "/a/b/mcp"), ("/mcp", "/mcp"), ("/api", "/api")],
)
async def test_the_metadata_of_a_mounted_server_is_where_it_says(mount, path):
    resource = "http://localhost" + path
    app = shop().http_app(HTTPConfig(auth=OAuth(ISSUER, resource)))
    async with app.lifespan(), Caller(Starlette(routes=[Mount(mount, app)])) as web:
        _, metadata = await discovered(web, path)
    assert metadata["resource"] == resource


@pytest.mark.parametrize(
    ("options", "scopes"),
    [
        ({}, "audit write"),
        ({"scopes": ["mcp"]}, "audit mcp write"),
        ({"scopes": ["mcp"], "advertise": ["audit"]}, "audit mcp"),
        ({"advertise": []}, ""),
    ],
)
async def test_declared_scopes_are_advertised(options, scopes):
    server = shop()
    oauth = OAuth(ISSUER, "http://localhost/mcp", **options)
    app = server.http_app(HTTPConfig(auth=oauth))
    async with app.lifespan(), Caller(app) as web:
        await discovered(web)

        @server.prompt(scopes=["audit"])
        def declared_later() -> str:
            return "hello"

        asked, metadata = await discovered(web)
    assert asked.split() == metadata.get("scopes_supported", []) == scopes.split()


async def test_an_authenticator_of_ones_own_has_metadata():
    known = {"Bearer ada": ["admin"], "Bearer bob": []}

    def verify(headers):
        scopes = known.get(headers.get("authorization"))
        return None if scopes is None else Principal("someone", scopes)

    oauth = OAuth(
        ISSUER,
        "http://localhost/mcp",
        verify=verify,
        scopes=["mcp"],
        implies={"admin": ["mcp"]},
    )
    app = shop().http_app(HTTPConfig(auth=oauth))
    async with app.lifespan(), Caller(app) as web:
        _, metadata = await discovered(web)
        assert metadata["authorization_servers"] == [ISSUER]
        assert await web.scopes("ada") == ["admin", "mcp"]
        assert (await web.ask("bob")).status_code == 403
        known.clear()
        assert await web.refuses("ada")
    with pytest.raises(StartupError, match="one or the other"):
        OAuth(ISSUER, AUDIENCE, verify=verify, client_ids=["desk"])
