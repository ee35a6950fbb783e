"""`Login` as operators set it up and as clients find it."""

import base64
import json
import subprocess
import sys
from functools import partial

import anyio
import pytest

from arbormcp import HTTPConfig, Limits, Server, StartupError
from arbormcp._transport.asgi import bodies
from arbormcp.auth import Login
from arbormcp.testing import Client
from tests.auth.login.provider import CLIENT_SECRET
from tests.auth.login.rig import (
    ORIGIN,
    REDIRECT,
    RESOURCE,
    STATE_KEY,
    Visitor,
    error_of,
    is_dead_end,
    login_at,
    serving,
    shop,
)
from tests.support import PATIENCE, Child, call, free_port, headers_for, request
from tests.support.issuer import bearer

ISSUER = "https://login.example.com"  # never contacted
VARIABLES = {
    "MCP_LOGIN_PROVIDER": ISSUER,
    "MCP_LOGIN_CLIENT_ID": "our-app",
    "MCP_LOGIN_CLIENT_SECRET": CLIENT_SECRET,
    "MCP_LOGIN_RESOURCE": RESOURCE,
    "MCP_LOGIN_ALLOW": "sub=ada",
    "MCP_STATE_KEY": STATE_KEY,
}


@pytest.mark.anyio
async def test_a_client_is_led_from_the_refusal_to_every_endpoint(visitor):
    challenge = (await visitor.post("/mcp")).headers["www-authenticate"]
    where = ORIGIN + "/.well-known/oauth-protected-resource/mcp"
    assert f'scope="read write", resource_metadata="{where}"' in challenge
    assert (await visitor.get(where)).json()["authorization_servers"] == [ORIGIN]
    metadata = (await visitor.get("/.well-known/oauth-authorization-server")).json()
    assert metadata == (await visitor.get("/.well-known/openid-configuration")).json()
    assert (metadata["issuer"], metadata["token_endpoint"]) == (
        ORIGIN,
        ORIGIN + "/oauth/token",
    )
    assert metadata["scopes_supported"] == ["read", "write"]
    assert (await visitor.get(metadata["jwks_uri"])).json() == {"keys": []}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("allowed", "asked", "granted"),
    [
        (["read", "audit"], None, "audit read"),
        ("read audit", "offline_access", "audit read"),
        (["read"], "write", ""),
        ([], "read", ""),
        (True, "read", ""),
        (False, "read", None),
    ],
)
async def test_what_is_granted(provider, allowed, asked, granted):
    login = login_at(provider.url, allow=lambda claims: allowed)
    async with serving(provider, login) as visitor:
        answer = await visitor.come_back(scope=asked)
        if granted is None:
            assert answer["error"] == "access_denied"
        else:
            tokens = (await visitor.redeem(answer["code"])).json()
            assert tokens["scope"] == granted
            assert (await visitor.whoami(tokens))["scopes"] == granted.split()


@pytest.mark.anyio
async def test_a_step_up_keeps_the_scopes_that_the_client_has(visitor):
    refused = await visitor.call(await visitor.sign_in(scope="read"), "refund")
    assert 'scope="read write"' in refused.headers["www-authenticate"]


@pytest.mark.anyio
async def test_a_stream_ends_with_its_access_token(visitor, monkeypatch):
    monkeypatch.setattr("arbormcp._auth.login.records.ACCESS_LIFETIME", 3)
    tokens = await visitor.sign_in()
    message = request("subscriptions/listen", {"notifications": {}})
    message["params"]["notifications"]["toolsListChanged"] = True
    headers = headers_for(message) | bearer(tokens["access_token"])
    with anyio.fail_after(PATIENCE):
        stream = await visitor.post("/mcp", json=message, headers=headers)
    assert "subscriptions/acknowledged" in stream.text
    assert await visitor.status(tokens) == 401


@pytest.mark.anyio
async def test_a_stream_ends_when_its_sign_in_is_revoked(visitor):
    tokens, opened = await visitor.sign_in(), anyio.Event()
    message = request("subscriptions/listen", {"notifications": {}})
    message["params"]["notifications"]["toolsListChanged"] = True
    headers = headers_for(message) | bearer(tokens["access_token"])

    async def watched(scope, receive, send):
        async def noting(event):
            await send(event)
            if b"acknowledged" in event.get("body", b""):
                opened.set()

        await visitor.app(scope, receive, noting)

    with anyio.fail_after(PATIENCE):
        async with (
            Visitor(watched, None) as listener,
            anyio.create_task_group() as group,
        ):
            group.start_soon(
                partial(listener.post, "/mcp", json=message, headers=headers)
            )
            await opened.wait()
            form = {"token": tokens["refresh_token"], "client_id": visitor.client_id}
            await visitor.post("/oauth/revoke", data=form)
    assert await visitor.status(tokens) == 401


@pytest.mark.anyio
async def test_a_refresh_can_narrow_one_token(visitor):
    tokens = await visitor.sign_in(scope="read write")
    tokens = await visitor.refreshed(tokens, scope="read offline_access")
    assert await visitor.status(tokens, "refund") == 403
    assert await visitor.status(await visitor.refreshed(tokens), "refund") == 200


@pytest.mark.anyio
async def test_a_client_that_asked_for_all_may_name_a_scope_it_has_lost(provider):
    allowed = ["read", "write"]
    login = login_at(provider.url, allow=lambda claims: allowed)
    async with serving(provider, login) as visitor:
        tokens = await visitor.sign_in(scope=None)
        allowed[1] = "admin"
        for _ in range(2):
            tokens = await visitor.refreshed(tokens, scope="read write admin")
            assert tokens["scope"] == "read"


@pytest.mark.anyio
async def test_strangers_bodies_leave_room_for_those_who_are_in(provider, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_ARRIVING_BYTES", 0)
    arrived = anyio.Semaphore(0)

    async def unfinished():
        yield b"x" * 5000
        arrived.release()
        await anyio.sleep_forever()

    async def in_pieces(message):
        yield json.dumps(message).encode()
        yield b" "

    async def stall():
        await visitor.post("/oauth/token", content=unfinished())

    limits = Limits(max_body_bytes=5000)
    async with (
        serving(provider, login_at(provider.url), limits=limits) as visitor,
        anyio.create_task_group() as group,
    ):
        tokens, message = await visitor.sign_in(), call("whoami")
        for _ in range(2):
            group.start_soon(stall)
            await arrived.acquire()
        headers = headers_for(message) | bearer(tokens["access_token"])
        statuses = []
        for path in "/oauth/token", "/mcp":
            body = in_pieces(message)
            response = await visitor.post(path, content=body, headers=headers)
            statuses.append(response.status_code)
        group.cancel_scope.cancel()
    assert statuses == [503, 200]


@pytest.mark.anyio
async def test_what_clients_may_leave_out_or_send_another_way(visitor):
    answer = await visitor.come_back(redirect_uri=None, resource=None, state=None)
    assert set(answer) == {"code", "iss"}
    named = base64.b64encode(f"{visitor.client_id}:".encode()).decode()
    visitor.headers["authorization"] = f"Basic {named}"
    left_out = dict.fromkeys(["client_id", "redirect_uri", "resource"])
    assert (await visitor.redeem(answer["code"], **left_out)).status_code == 200
    registered = await visitor.register(token_endpoint_auth_method="client_secret_post")
    assert registered.json()["token_endpoint_auth_method"] == "none"


@pytest.mark.anyio
async def test_malformed_requests_get_an_error_that_names_them(visitor):
    for body in b"", b"[]", b"\xff", b"[" * 9999, b'{"redirect_uris": "x"}':
        response = await visitor.post("/oauth/register", content=body)
        assert error_of(response) == "invalid_client_metadata"
    for uris in [], [REDIRECT] * 100:
        response = await visitor.register(redirect_uris=uris)
        assert error_of(response) == "invalid_redirect_uri"
    for body, error in (
        (b"", "invalid_request"),
        (b"\xff", "invalid_request"),
        (b"a=1&" * 9999, "invalid_request"),
        (b"grant_type=refresh_token&grant_type=x", "invalid_request"),
        (b"grant_type=password", "unsupported_grant_type"),
        (b"grant_type=refresh_token", "invalid_client"),
        (b"grant_type=refresh_token&client_id=%ff", "invalid_client"),
    ):
        assert error_of(await visitor.post("/oauth/token", content=body)) == error
    huge = await visitor.post("/oauth/token", content=b"x" * 70_000)
    assert huge.status_code == 413
    assert (await visitor.get("/oauth/token")).headers["allow"] == "POST"
    assert is_dead_end(await visitor.authorize(state="x" * 5000))
    odd = await visitor.authorize(scope='a"b')
    assert "error=invalid_scope" in odd.headers["location"]


@pytest.mark.anyio
async def test_our_own_origin_is_admitted_for_consent_only(visitor):
    for path in "/mcp", "/oauth/token":
        response = await visitor.post(path, headers={"origin": ORIGIN})
        assert response.status_code == 403


@pytest.mark.anyio
async def test_a_caller_who_did_not_sign_in_has_no_token():
    async with Client(shop(login_at(ISSUER))) as client:
        result = await client.call_tool("upstream")
    assert result.is_error and "signed in" in result.text


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("MCP_STATE_KEY", "", "MCP_STATE_KEY"),
        ("MCP_LOGIN_ALLOW", "", "who may come in"),
        ("MCP_AUTH_DISABLED", "true", "Unset one"),
        ("MCP_LOGIN_ALLOW", "ada", "claim=value"),
        ("MCP_LOGIN_ALLOW", "sub=ada sub=bob", "comma-separated"),
        ("MCP_LOGIN_ALLOW", "Email=ada@example.org", "cannot change hands"),
        ("MCP_LOGIN_CLIENT_SECRET", " ", "MCP_LOGIN_CLIENT_SECRET"),
        ("MCP_LOGIN_PROVIDER", "", "MCP_LOGIN_PROVIDER"),
        ("MCP_LOGIN_PROVIDER", "entra", "TENANT_ID"),
        ("MCP_LOGIN_PROVIDER", "http://login.example.com", "https://"),
        (
            "MCP_LOGIN_PROVIDER",
            "https://login.microsoftonline.com/common/v2.0",
            "MCP_LOGIN_TENANTS",
        ),
        ("MCP_LOGIN_RESOURCE", "http://mcp.example.com/mcp", "https://"),
        ("MCP_LOGIN_REDIRECT_SCHEMES", "cursor://, JavaScript:", "'javascript'"),
        ("MCP_LOGIN_GITHUB_URL", "https://git.example.com", "GitHub only"),
        ("MCP_LOGIN_ALLOW", 'groups="Sales Managers read', "quotes in pairs"),
        ("MCP_LOGIN_REDIRECT_URIS", "host.example/back", "whole URIs"),
        ("MCP_LOGIN_REDIRECT_URIS", "https://host.example/*", "no wildcards"),
        ("MCP_LOGIN_PROVIDER_PARAMETERS", "state=fixed", "cannot set state"),
        ("MCP_LOGIN_PROVIDER_PARAMETERS", "offline", "pairs"),
        ("MCP_LOGIN_DOCUMENTS_PROXY", "proxy:3128", "must be a URL"),
        ("MCP_LOGIN_ASSERTION_ISSUERS", "okta", "https://"),
        ("MCP_LOGIN_ASSERTION_CLIENTS", "desk=x", "needs assertion_issuers"),
    ],
)
def test_a_doubtful_set_up_does_not_start(monkeypatch, name, value, cause):
    for variable, text in (VARIABLES | {name: value}).items():
        monkeypatch.setenv(variable, text)
    with pytest.raises(StartupError, match=cause) as caught:
        Server("s").http_app()
    assert CLIENT_SECRET not in str(caught.value)


def test_a_server_has_one_login():
    config = HTTPConfig(auth=[login_at(ISSUER), login_at(ISSUER)])
    with pytest.raises(StartupError, match="one Login"):
        Server("s", state_key=STATE_KEY).http_app(config)


def test_workers_need_a_store():
    address = {"MCP_HTTP_HOST": "127.0.0.1", "PORT": free_port(), "MCP_WORKERS": 2}
    script = "import arbormcp; arbormcp.Server('s').run('http')"
    with Child("-c", script, env=VARIABLES | address) as child:
        assert child.wait() == 1
        assert "Login needs MCP_STORE_URL" in child.stderr


def test_its_repr_holds_no_secret():
    assert CLIENT_SECRET not in repr(login_at(ISSUER))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jwt", None)
    with pytest.raises(StartupError, match=r"\[oauth\]"):
        Login("github", "id", "secret", resource=RESOURCE, allow=print)


def test_it_is_loaded_only_when_used_and_a_key_leaves_quietly():
    script = """
import sys, arbormcp, arbormcp.auth
arbormcp.Server("s").http_app(arbormcp.HTTPConfig(api_key="x!" * 20))
print([name for name in sys.modules if "_auth.login" in name or name == "jwt"])
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("[]\n", "")
