"""What a call costs with a token that has been seen before, beside an API key."""

import httpx
import pytest

from benches.drivers import HTTPLoad
from benches.report import Target
from benches.servers import API_KEY, listen
from benches.workloads import ADD
from tests.auth.login.provider import (
    CLIENT_ID,
    CLIENT_SECRET,
    challenge_of,
    query_of,
    running_provider,
)
from tests.auth.login.rig import REDIRECT, STATE_KEY, VERIFIER, ticket_in
from tests.support.issuer import AUDIENCE


def signed_in(port, provider):
    """An access token from the server's `Login`."""
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as web:
        client = web.post("/oauth/register", json={"redirect_uris": [REDIRECT]}).json()
        asked = {
            "client_id": client["client_id"],
            "response_type": "code",
            "code_challenge": challenge_of(VERIFIER),
            "code_challenge_method": "S256",
        }
        page = web.get("/oauth/authorize", params=asked)
        web.headers["cookie"] = page.headers["set-cookie"].partition(";")[0]
        answer = {"request": ticket_in(page), "decision": "allow"}
        onward = web.post("/oauth/consent", data=answer).headers["location"]
        back = web.get("/oauth/callback", params=query_of(provider.sign_in(onward)))
        form = {
            "grant_type": "authorization_code",
            "client_id": client["client_id"],
            "code": query_of(back.headers["location"])["code"],
            "code_verifier": VERIFIER,
        }
        return web.post("/oauth/token", data=form).json()["access_token"]


def load_with(port, token):
    load = HTTPLoad(port, ADD, 32)
    (header,) = (part for part in load.command if API_KEY in str(part))
    load.command[load.command.index(header)] = header.replace(API_KEY, token)
    return load


@pytest.mark.parametrize("peer", ["ours", "ours-hypercorn"])
def test_a_token_already_seen(compare, stack, peer):
    provider = stack.enter_context(running_provider())
    settings = {
        "MCP_OAUTH_ISSUER": provider.url,
        "MCP_OAUTH_AUDIENCE": AUDIENCE,
        "MCP_OAUTH_SCOPES": "read",
        "MCP_LOGIN_PROVIDER": provider.url,
        "MCP_LOGIN_CLIENT_ID": CLIENT_ID,
        "MCP_LOGIN_CLIENT_SECRET": CLIENT_SECRET,
        "MCP_LOGIN_RESOURCE": AUDIENCE,
        "MCP_LOGIN_ALLOW": "sub=ada read",
        "MCP_STATE_KEY": STATE_KEY,
    }
    _, port = stack.enter_context(listen(peer, **settings))
    # About 1,200 characters, as Entra's are.
    jwt = provider.token(scope="read", padding="x" * 450)
    loads = {
        "API key": load_with(port, API_KEY),
        "OAuth": load_with(port, jwt),
        "Login": load_with(port, signed_in(port, provider)),
    }
    targets = [Target("OAuth", "API key", 0.85), Target("Login", "API key", 0.85)]
    title = f"HTTP, 32 connections, with a token already seen, {peer}"
    compare(title, "calls a second", loads, targets, rounds=7, seconds=1)
