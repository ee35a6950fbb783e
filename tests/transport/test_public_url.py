"""The endpoint, its metadata and sign-in answer below the server's public URL."""

import re

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from arbormcp import HTTPConfig, Server, StartupError
from arbormcp.auth import OAuth, Principal
from tests.auth.login.provider import running_provider
from tests.auth.login.rig import ORIGIN, Visitor, answer_in, login_at, shop
from tests.support import KEY, SAMPLE, call, initialize, serving_http, text_of

pytestmark = pytest.mark.anyio

ISSUER = "https://login.example.com"  # never contacted
HEADERS = {
    "authorization": f"Bearer {KEY}",
    "accept": "application/json, text/event-stream",
}


def gateway(app, prefix, *, strips):
    """Passes on only what is below `prefix`."""

    async def forward(scope, receive, send):
        assert f"{scope['path']}/".startswith(prefix + "/"), scope["path"]
        if strips:
            scope = {**scope, "path": scope["path"].removeprefix(prefix) or "/"}
        await app(scope, receive, send)

    return forward


def client(app, **options):
    transport = httpx.ASGITransport(app)
    return httpx.AsyncClient(transport=transport, base_url=ORIGIN, **options)


def oauth_at(path):
    def verify(headers):
        if headers.get("authorization") == HEADERS["authorization"]:
            return Principal("ada", ["status"])

    return OAuth(ISSUER, ORIGIN + path, verify=verify)


async def metadata_of(web, path):
    refused = await web.post(ORIGIN + path, json=initialize())
    assert refused.status_code == 401
    pointer = re.search(r'metadata="(.*?)"', refused.headers["www-authenticate"])[1]
    return (await web.get(pointer)).raise_for_status().json()


PLACES = pytest.mark.parametrize(
    ("path", "prefix"),
    [
        ("/a/b/mcp", "/a/b"),
        ("/a/mcp/", "/a"),
        ("/tools", "/tools"),
        ("/mcp/v1", "/mcp/v1"),
        ("", ""),
        ("/", ""),
    ],
)


@PLACES
@pytest.mark.parametrize("strips", [False, True])
async def test_oauth_behind_a_gateway(path, prefix, strips):
    app = Server("s").http_app(HTTPConfig(auth=oauth_at(path)))
    async with app.lifespan(), client(gateway(app, prefix, strips=strips)) as web:
        assert (await metadata_of(web, path))["resource"] == ORIGIN + path
        opened = await web.post(path, json=initialize(), headers=HEADERS)
        assert opened.json()["result"]["serverInfo"]["name"] == "s"
        for page in ("/readyz", "/statusz"):
            assert (await web.get(prefix + page, headers=HEADERS)).status_code == 200
        assert (await web.get(prefix + "/statusz")).status_code == 401


@PLACES
@pytest.mark.parametrize("strips", [False, True])
async def test_login_behind_a_gateway(path, prefix, strips):
    resource = ORIGIN + path
    with running_provider() as provider:
        login = login_at(provider.url, resource=resource)
        app = shop(login).http_app(HTTPConfig(auth=login))
        front = gateway(app, prefix, strips=strips)
        async with app.lifespan(), Visitor(front, provider) as visitor:
            [issuer] = (await metadata_of(visitor, path))["authorization_servers"]
            visitor.base_url = issuer
            about = (await visitor.get("/.well-known/openid-configuration")).json()
            assert about["issuer"] == issuer == ORIGIN + prefix
            back = await visitor.at_provider(resource=resource)
            assert back.startswith(issuer + "/oauth/callback?")
            code = answer_in(await visitor.get(back))["code"]
            tokens = (await visitor.redeem(code, resource=resource)).json()
            bearer = {"authorization": f"Bearer {tokens['access_token']}"}
            opened = await visitor.post(resource, json=initialize(), headers=bearer)
            assert opened.status_code == 200
            page = await visitor.get("/oauth/pages/unknown")
            assert page.headers["content-type"].startswith("text/html")

            async with client(app) as direct:
                inserted = "/.well-known/oauth-authorization-server" + prefix
                assert (await direct.get(inserted)).json() == about


@pytest.mark.parametrize("path", ["", "/shop"])
async def test_routes_keep_their_paths(path):
    server = Server("s")

    @server.route("/{rest:path}", methods=["GET", "POST"], public=True)
    def anything(rest: str) -> str:
        return rest

    app = server.http_app(HTTPConfig(auth=oauth_at(path)))
    async with app.lifespan(), client(app) as web:
        assert (await web.get(path)).json() == path.lstrip("/")
        assert (await web.post("/shop/hook")).json() == "shop/hook"
        assert (await web.get(path + "/readyz")).json() == {"status": "ok"}
        for endpoint in (path, "/mcp"):
            opened = await web.post(endpoint, json=initialize(), headers=HEADERS)
            assert "result" in opened.json()


@pytest.mark.parametrize("mount", ["", "/api"])
@pytest.mark.parametrize("path", ["/", "/tools", "/x/mcp"])
async def test_a_chosen_path_is_the_only_one(mount, path):
    app = Server("s").http_app(HTTPConfig(api_key=KEY, path=path))
    async with client(Starlette(routes=[Mount(mount, app)]), headers=HEADERS) as web:
        assert (await web.post(mount + path, json=initialize())).status_code == 200
        usual = await web.post(mount + "/mcp", json=initialize())
        assert usual.status_code == 404
        assert f"endpoint is {mount}{path}." in usual.text


def test_the_setting(backend):
    env = {"MCP_HTTP_PATH": "shop/mcp/", "MCP_BACKEND": backend}
    with serving_http(SAMPLE, env=env) as web:
        reply = web.ask(call("add", {"a": 1, "b": 2}), path="/shop/mcp")
        assert text_of(reply.json()) == "3"
        assert web.get("/shop/statusz").status_code == 200
        web.child.logged(f":{web.port}/shop/mcp")


@pytest.mark.parametrize(
    "path", ["https://example.com/mcp", "/a?b", "/healthz", "/a/../b"]
)
def test_what_is_no_path(path):
    with pytest.raises(StartupError, match="MCP_HTTP_PATH"):
        HTTPConfig(path=path)
