"""Mistakes are named when the server is built, or when it starts."""

from typing import Annotated

import pytest

from arbormcp import (
    Context,
    Depends,
    HTTPConfig,
    Plugin,
    Remote,
    Server,
    StartupError,
    testing,
    tool,
)
from arbormcp.auth import APIKey, CallerLogin, CallerSecret
from tests.auth.login.rig import STATE_KEY, login_at
from tests.support import KEY, Child

URL = "http://127.0.0.1:9/mcp"  # Never contacted.
TOKEN = CallerSecret("TOKEN")
API = {
    "openapi": "3.1.0",
    "info": {"title": "API", "version": "1"},
    "servers": [{"url": URL}],
    "paths": {"/": {"get": {"operationId": "read"}}},
}


def with_a_dependency(server):
    def client(token: Annotated[str, Depends(TOKEN)]):
        return f"client for {token}"

    @server.tool
    def use(client: Annotated[str, Depends(client)]) -> str:
        return client


USES = {
    "env": lambda server: server.mount(Remote(["child"], env={"A": TOKEN}), "up"),
    "argument": lambda server: server.mount(Remote(["child", TOKEN]), "up"),
    "login": lambda server: server.mount(Remote(URL, auth=CallerLogin()), "up"),
    "api": lambda server: server.mount(
        Server.from_openapi(API, credentials={"token": TOKEN}), "up"
    ),
    "dependency": with_a_dependency,
}


@pytest.mark.parametrize("use", USES)
def test_it_needs_login_and_a_store(use, tmp_path):
    def start(auth, **options):
        server = Server("gateway", state_key=STATE_KEY, **options)
        USES[use](server)
        server.http_app(HTTPConfig(auth=auth))

    login, store = login_at("http://127.0.0.1:9"), f"sqlite:///{tmp_path / 'store.db'}"
    with pytest.raises(
        StartupError, match=r"^Caller.*'(up|up_read|use)'.* needs Login"
    ):
        start(APIKey("bot", KEY), store_url=store)
    with pytest.raises(StartupError, match="Set MCP_STORE_URL"):
        start(login)
    start(login, store_url=store)


def test_stdio_says_so_too():
    program = """
from arbormcp import Remote, Server
from arbormcp import Plugin, tool
from arbormcp.auth import CallerSecret
server = Server("gateway")
server.mount(Remote(["child"], env={"A": CallerSecret("TOKEN")}), "up")
server.run()
"""
    with Child("-c", program) as child:
        assert child.wait() != 0
        assert "needs Login" in child.stderr


@pytest.mark.anyio
async def test_a_plugins_tool_is_checked_too():
    class Notes(Plugin):
        name = "notes"

        @tool
        def read(self, token: Annotated[str, Depends(TOKEN)]) -> int:
            return len(token)

        async def on_init(self, ctx):
            ctx.add(self)

    server = Server("gateway")
    server.use(Notes())
    app = server.http_app(HTTPConfig(auth=APIKey("bot", KEY)))
    with pytest.raises(StartupError, match="needs Login"):
        async with app.lifespan():
            pass


def test_a_login_in_the_wrong_place():
    server = Server("gateway")
    server.mount(Remote(["child"], env={"A": CallerLogin()}), "up")
    with pytest.raises(StartupError, match="only in the `auth=` of a Remote"):
        server.http_app(HTTPConfig(auth=APIKey("bot", KEY)))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: CallerSecret("hunter2 hunter2"), "takes a name"),
        (lambda: CallerSecret(""), "takes a name"),
        (lambda: CallerLogin(client_secret="hunter2"), "needs client_id"),
        (lambda: CallerLogin(issuer="login.example.com"), "https://"),
        (lambda: Remote("http://tracker.example/mcp", auth=CallerLogin()), "https://"),
        (lambda: Remote(URL, auth=CallerLogin(), shared=True), "shared=True"),
        (lambda: Remote(["child"], auth=CallerLogin()), "go with a URL"),
    ],
)
def test_a_mistaken_option(build, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        build()
    assert "hunter2" not in str(caught.value)


def test_no_repr_has_the_clients_secret():
    login = CallerLogin(client_id="ours", client_secret="hunter2")
    remote = Remote(URL, auth=login)
    assert "hunter2" not in repr([login, vars(login), remote, vars(remote)])


@pytest.mark.anyio
async def test_a_test_overrides_it_and_is_told_if_it_does_not():
    server = Server("tools")
    with_a_dependency(server)

    @server.tool
    async def by_hand(ctx: Context) -> str:
        return await TOKEN(ctx)

    async with testing.Client(server, overrides={TOKEN: lambda: "a fake"}) as client:
        assert (await client.call_tool("use")).text == "client for a fake"
        assert "needs Login" in (await client.call_tool("by_hand")).text
