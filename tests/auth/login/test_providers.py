"""GitHub, Google and Entra as their documentation has them, played on loopback."""

import anyio
import pytest

from arbormcp._auth.login import providers
from tests.auth.login.provider import CLIENT_ID, CLIENT_SECRET
from tests.auth.login.rig import RESOURCE, answer_in, error_of, login_at, serving
from tests.support import wait_until
from tests.support.issuer import OPENID, public_key

pytestmark = pytest.mark.anyio

TENANT = "aaaabbbb-0000-cccc-1111-dddd2222eeee"


@pytest.fixture
def environment(monkeypatch):
    def set_variables(**values):
        usual = {"CLIENT_ID": CLIENT_ID, "CLIENT_SECRET": CLIENT_SECRET}
        for name, value in (usual | {"RESOURCE": RESOURCE} | values).items():
            monkeypatch.setenv(f"MCP_LOGIN_{name}", value)

    return set_variables


async def test_an_openid_provider(visitor, provider):
    provider.person |= {"email": "ada@example.org"}
    caller = await visitor.whoami(await visitor.sign_in())
    assert (caller["id"], caller["email"]) == (f"{provider.url}#ada", "ada@example.org")
    assert not {"nonce", "at_hash"} & set(caller)
    (entrance,), (form,) = provider.entrances, provider.forms
    assert entrance["scope"] == "openid email offline_access"
    assert (entrance["policy"], entrance["prompt"]) == ("ours", "consent")
    assert form["by"] == "basic"


async def test_github_from_the_environment(provider, environment):
    environment(
        PROVIDER=" GitHub ",
        GITHUB_URL=provider.url + "/",
        ALLOW=" sub = 583231 read,sub=1 write, ",
        UPSTREAM_SCOPES="repo, read:org",
    )
    provider.answer = {"refresh_token": None, "id_token": None}  # an OAuth app's
    async with serving(provider, None) as visitor:
        tokens = await visitor.sign_in(scope="read write")
        assert provider.entrances[0]["scope"] == "read:org repo"
        provider.user["login"] = "countess"
        tokens = await visitor.refreshed(tokens)
        caller = await visitor.whoami(tokens)
        assert (caller["login"], caller["scopes"]) == ("countess", ["read"])
        assert "avatar_url" not in caller

        provider.access_tokens.clear()  # the person has revoked the app
        assert error_of(await visitor.refresh(tokens)) == "invalid_grant"
        provider.user["id"] = 58323
        assert (await visitor.come_back())["error"] == "access_denied"


async def test_a_github_apps_token_is_renewed_only_when_due(provider, skip):
    provider.answer = {"expires_in": 28_800, "id_token": None}
    async with serving(
        provider, login_at("github", github_url=provider.url)
    ) as visitor:
        tokens = await visitor.refreshed(await visitor.sign_in())
        assert [await visitor.upstream_token(tokens)] == provider.access_tokens
        skip(28_800)
        tokens = await visitor.refreshed(tokens)
        assert await visitor.upstream_token(tokens) == provider.access_tokens[1]
        skip(28_800)
        provider.refresh_tokens.clear()
        assert error_of(await visitor.refresh(tokens)) == "invalid_grant"


async def test_google_from_the_environment(provider, environment, monkeypatch):
    monkeypatch.setattr(providers, "GOOGLE", provider.url)
    environment(PROVIDER="google", ALLOW="hd=Example.org read")
    provider.documents[OPENID]["scopes_supported"] = ["openid", "email", "profile"]
    provider.person = {
        "iss": provider.url.removeprefix("http://"),
        "sub": "10769150350006150715113082367",
        "azp": CLIENT_ID,
        "email": "ada@example.org",
    }
    async with serving(provider, None) as visitor:
        assert (await visitor.come_back())["error"] == "access_denied"
        provider.person["hd"] = "example.org"
        tokens = await visitor.sign_in()
        entrance = provider.entrances[-1]
        assert (entrance["access_type"], entrance["prompt"]) == ("offline", "consent")
        assert entrance["scope"] == "openid email profile"

        provider.answer = {"refresh_token": None}  # it keeps the first one
        for _ in range(2):
            provider.refresh_tokens.add(provider.secrets[4])
            tokens = await visitor.refreshed(tokens)
        caller = await visitor.whoami(tokens)
        assert caller["id"] == f"{provider.url}#{provider.person['sub']}"


async def test_entra_for_several_tenants_from_the_environment(provider, environment):
    template = provider.origin + "/{tenantid}/v2.0"
    provider.documents["/organizations/v2.0" + OPENID] = provider.documents[OPENID] | {
        "issuer": template,
        "cloud_instance_name": "microsoftonline.com",
    }
    provider.publish(public_key("first", issuer=template))
    provider.answer = {"expires_in": "3599"}
    environment(
        PROVIDER=provider.origin + "/organizations/v2.0",
        TENANTS=TENANT.upper(),
        ALLOW=f"tid={TENANT} read, roles=Orders.Admin write",
    )

    def from_tenant(tenant):
        issuer = template.format(tenantid=tenant)
        return {"iss": issuer, "tid": tenant, "roles": ["Orders.Admin"]}

    async with serving(provider, None) as visitor:
        provider.person = from_tenant("another")
        assert (await visitor.come_back())["error"] == "access_denied"
        provider.person = from_tenant(TENANT)
        tokens = await visitor.refreshed(await visitor.sign_in(scope="read write"))
        caller = await visitor.whoami(tokens)
    assert caller["id"] == f"{provider.origin}/{TENANT}/v2.0#ada"
    assert caller["scopes"] == ["read", "write"]
    assert not {"prompt", "resource"} & set(provider.entrances[-1])


async def test_without_a_refresh_token_the_grant_ends_with_the_providers_token(
    visitor, provider, skip
):
    provider.answer["refresh_token"] = None
    tokens = await visitor.sign_in()
    skip(3500)
    tokens = await visitor.refreshed(tokens)
    skip(101)
    assert "Sign in again" in await visitor.upstream_token(tokens)
    assert await visitor.status(tokens) == 401


async def test_a_person_who_is_removed_at_the_provider_is_out(visitor, provider):
    tokens = await visitor.sign_in()
    provider.refresh_tokens.clear()
    assert error_of(await visitor.refresh(tokens)) == "invalid_grant"
    assert await visitor.status(tokens) == 401


async def test_a_refusal_at_the_provider_goes_back_to_the_client(visitor):
    way_back = (await visitor.at_provider()).replace("?code=", "?error=")
    assert answer_in(await visitor.get(way_back))["error"] == "access_denied"


async def test_an_outage_of_the_provider_ends_no_sign_in(visitor, provider, caplog):
    provider.down = True
    assert (await visitor.authorize()).status_code == 503
    provider.down = False
    tokens = await visitor.sign_in()
    provider.down = True
    assert (await visitor.come_back())["error"] == "temporarily_unavailable"
    response = await visitor.refresh(tokens)
    assert (response.status_code, response.headers["retry-after"]) == (503, "5")
    assert await visitor.status(tokens) == 200
    provider.down = False

    provider.answer = {"error": "invalid_client"}  # as when our secret has expired
    spent = set(provider.refresh_tokens)
    assert (await visitor.refresh(tokens)).status_code == 503
    assert "invalid_client" in caplog.text
    provider.answer, provider.refresh_tokens = {}, spent
    assert (await visitor.refresh(tokens)).status_code == 200


async def test_a_cancelled_refresh_keeps_the_providers_new_token(visitor, provider):
    tokens = await visitor.sign_in()
    asked = len(provider.requests)
    provider.answering.clear()
    async with anyio.create_task_group() as group:
        group.start_soon(visitor.refresh, tokens)
        await anyio.to_thread.run_sync(wait_until, lambda: provider.requests[asked:])
        group.cancel_scope.cancel()
        provider.answering.set()
    tokens = await visitor.refreshed(await visitor.refreshed(tokens))
    assert await visitor.upstream_token(tokens) == provider.access_tokens[-1]
