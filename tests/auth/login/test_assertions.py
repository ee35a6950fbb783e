"""Enterprise-managed authorization: a token for an identity assertion."""

import secrets
import time

import httpx2
import mcp
import pytest
from mcp.client import oauth
from mcp.client.streamable_http import streamable_http_client

from arbormcp import Client
from arbormcp.client import EnterpriseLogin, SignInFailed
from tests.auth.login.rig import (
    ORIGIN,
    RESOURCE,
    STATE_KEY,
    error_of,
    login_at,
    serving,
    set_variables,
)
from tests.support import free_port, serving_http
from tests.support.guarded import GUARDED
from tests.support.issuer import running_issuer

pytestmark = pytest.mark.anyio

JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"


def assertion(issuer, key="first", typ="oauth-id-jag+jwt", **changes):
    claims = {"aud": ORIGIN, "resource": RESOURCE, "client_id": "desk", "scope": "read"}
    claims |= {"jti": secrets.token_hex(), "iat": int(time.time())}
    return issuer.token(key, header={"kid": "first", "typ": typ}, **claims | changes)


async def present(visitor, text, auth=None, **changes):
    form = {"grant_type": JWT_BEARER, "assertion": text, "client_id": "desk"}
    return await visitor.post("/oauth/token", data=form | changes, auth=auth)


def trusting(provider, **options):
    return login_at(provider.url, assertion_issuers=[provider.url], **options)


async def test_it_is_off_until_an_issuer_is_trusted(visitor, provider):
    metadata = (await visitor.get("/.well-known/oauth-authorization-server")).json()
    assert JWT_BEARER not in metadata["grant_types_supported"]
    refused = await present(visitor, assertion(provider))
    assert error_of(refused) == "unsupported_grant_type"


async def test_the_scopes_are_those_asked_for_asserted_and_allowed(provider, skip):
    async with serving(provider, trusting(provider)) as visitor:
        metadata = (await visitor.get("/.well-known/oauth-authorization-server")).json()
        profiles = metadata["authorization_grant_profiles_supported"]
        assert profiles == ["urn:ietf:params:oauth:grant-profile:id-jag"]
        for asked, asserted, granted in (
            ("read write", None, []),
            ("", "read write admin", ["read", "write"]),
            ("write", "read write", ["write"]),
            ("read write", "read", ["read"]),
        ):
            text = assertion(provider, scope=asserted)
            tokens = (await present(visitor, text, scope=asked)).json()
            caller = await visitor.whoami(tokens)
            assert (caller["id"], caller["scopes"]) == (f"{provider.url}#ada", granted)
        assert "refresh_token" not in tokens
        assert "through the browser" in await visitor.upstream_token(tokens)
        skip(601)
        assert await visitor.status(tokens) == 401


async def test_a_forged_or_misaddressed_one_is_refused(provider):
    other = "https://other.example.org"
    login = trusting(provider, allow=lambda claims: claims["sub"] == "ada")
    async with serving(provider, login) as visitor:
        for changes in (
            {"key": "stranger"},
            {"iss": other},
            {"typ": "JWT"},
            {"aud": other},
            {"aud": RESOURCE},
            {"aud": [ORIGIN, other]},
            {"resource": other + "/mcp"},
            {"client_id": "another"},
            {"cnf": {"jkt": "x"}},
            {"exp": time.time() - 60},
            {"exp": time.time() + 86_400},
            {"sub": "eve"},
            *(
                {name: None}
                for name in ("sub", "aud", "jti", "iat", "exp", "client_id")
            ),
        ):
            refused = await present(visitor, assertion(provider, **changes))
            assert error_of(refused) == "invalid_grant", changes
        assert error_of(await present(visitor, "junk")) == "invalid_grant"
        assert await visitor.status({"access_token": assertion(provider)}) == 401
        assert (await present(visitor, assertion(provider))).status_code == 200


async def test_each_works_once_on_any_worker(provider, redis):
    async with (
        serving(provider, trusting(provider), store_url=redis.url) as one,
        serving(provider, trusting(provider), store_url=redis.url) as other,
    ):
        text = assertion(provider)
        tokens = (await present(one, text)).json()
        assert await other.status(tokens) == 200
        for worker in one, other:
            assert error_of(await present(worker, text)) == "invalid_grant"


async def test_a_restart_without_a_store_does_not_allow_a_replay(provider, skip):
    async with serving(provider, trusting(provider)) as visitor:
        text = assertion(provider)
        assert (await present(visitor, text)).status_code == 200
    skip(2)
    async with serving(provider, trusting(provider)) as visitor:
        assert error_of(await present(visitor, text)) == "invalid_grant"


async def test_listed_clients_need_their_secret(provider):
    login = trusting(provider, assertion_clients={"desk": "its secret"})
    async with serving(provider, login) as visitor:
        text = assertion(provider)
        for form in {}, {"client_secret": "wrong"}, {"client_id": "unlisted"}:
            assert error_of(await present(visitor, text, **form)) == "invalid_client"
        by_form = await present(visitor, text, client_secret="its secret")
        by_basic = await present(visitor, assertion(provider), ("desk", "its+secret"))
        assert (by_form.status_code, by_basic.status_code) == (200, 200)


async def test_a_sub_rule_names_nobody_at_another_issuer(provider, monkeypatch):
    with running_issuer() as company:
        rules = f"sub=ada read, sub={company.url}#bob read"
        variables = {"ALLOW": rules, "ASSERTION_ISSUERS": company.url}
        set_variables(monkeypatch, PROVIDER=provider.url, **variables)
        async with serving(provider, None) as visitor:
            namesake = await present(visitor, assertion(company))
            assert error_of(namesake) == "invalid_grant"
            tokens = (await present(visitor, assertion(company, sub="bob"))).json()
            assert (await visitor.whoami(tokens))["id"] == f"{company.url}#bob"


@pytest.fixture
def origin(provider):
    """A server process that takes the provider's assertions from the client `desk`."""
    port = free_port()
    variables = {
        "PROVIDER": provider.url,
        "CLIENT_ID": "our-app",
        "CLIENT_SECRET": "unused-in-these-tests",
        "RESOURCE": f"http://127.0.0.1:{port}/mcp",
        "ALLOW": "sub=ada read",
        "ASSERTION_ISSUERS": provider.url,
        "ASSERTION_CLIENTS": "desk=the-desks-secret",
    }
    env = {f"MCP_LOGIN_{name}": value for name, value in variables.items()}
    with serving_http(GUARDED, env=env | {"MCP_STATE_KEY": STATE_KEY}, port=port):
        yield f"http://127.0.0.1:{port}"


async def test_the_official_client_and_ours_sign_in_with_one(provider, origin):
    url, ada = origin + "/mcp", f"{provider.url}#ada"

    def issue(issuer, resource):
        return assertion(provider, aud=issuer, resource=resource)

    async def issue_for(context):
        return issue(context.issuer, context.resource)

    desk = {"client_id": "desk", "client_secret": "the-desks-secret"}
    settings = oauth.ServerSettings(
        client=oauth.RegisteredClient(issuer=origin, **desk),
        grant=oauth.jwt_bearer(issue_for),
        scopes=["read"],
    )
    store = oauth.InMemoryOAuthStore()
    app = oauth.OAuthApp("Desk", store=store, server_settings={url: settings})
    async with (
        httpx2.AsyncClient(auth=app.auth(url, user_id="ada"), trust_env=False) as http,
        mcp.Client(streamable_http_client(url, http_client=http)) as theirs,
    ):
        assert (await theirs.call_tool("whoami")).structured_content["id"] == ada

    async with Client(url, auth=EnterpriseLogin(**desk, assertion=issue)) as ours:
        assert ada in (await ours.call_tool("whoami")).text
    wrong = EnterpriseLogin(**desk, assertion=lambda *_: assertion(provider, typ="JWT"))
    with pytest.raises(SignInFailed, match="invalid_grant"):
        await Client(url, auth=wrong).__aenter__()
