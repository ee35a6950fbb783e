"""GitHub, Google and Entra as their documentation has them, played on loopback."""

from functools import partial

import anyio
import pytest

from arbormcp._auth.login import providers
from tests.auth.login.provider import CLIENT_ID
from tests.auth.login.rig import (
    answer_in,
    error_of,
    login_at,
    serving,
    set_variables,
)
from tests.support import wait_until
from tests.support.issuer import OPENID, public_key

pytestmark = pytest.mark.anyio

TENANT = "aaaabbbb-0000-cccc-1111-dddd2222eeee"


@pytest.fixture
def environment(monkeypatch):
    return partial(set_variables, monkeypatch)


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
        ALLOW=f'tid={TENANT} read, roles="Orders.Admin" write',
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


async def test_parameters_for_the_provider(provider, environment):
    parameters = "access_type=offline, prompt=login&audience=https://api.example"
    environment(PROVIDER=provider.url, ALLOW="sub=ada", PROVIDER_PARAMETERS=parameters)
    async with serving(provider, None) as visitor:
        await visitor.sign_in()
    wanted = {"access_type": "offline", "prompt": "login"}
    assert (wanted | {"audience": "https://api.example"}).items() <= provider.entrances[
        0
    ].items()


async def test_a_provider_that_takes_the_secret_only_in_the_form(visitor, provider):
    provider.refuses = lambda form: "by" in form and "invalid_request"
    await visitor.refreshed(await visitor.sign_in())
    assert ["by" in form for form in provider.forms] == [True, False, False]


@pytest.mark.parametrize("place", ["authorization", "token"])
async def test_offline_access_that_is_listed_and_then_refused(visitor, provider, place):
    way_back = await visitor.at_provider()
    if place == "token":
        provider.refuses = lambda form: len(provider.forms) == 1 and "not_allowed"
    else:
        way_back = way_back.replace("?code=", "?error=invalid_scope&x=")
    again = (await visitor.get(way_back)).headers["location"]
    assert "code" in answer_in(await visitor.get(provider.sign_in(again)))
    assert provider.entrances[-1]["scope"] == "openid email"


async def test_claims_that_only_userinfo_has(provider, environment):
    provider.documents[OPENID]["userinfo_endpoint"] = provider.origin + "/userinfo"
    provider.person = {"team": "signed"}
    provider.api["/userinfo"] = {"sub": "ada", "groups": ["staff"], "team": "other"}
    environment(PROVIDER=provider.url, ALLOW='groups="staff" read')
    async with serving(provider, None) as visitor:
        tokens = await visitor.refreshed(await visitor.sign_in())
        caller = await visitor.whoami(tokens)
        assert (caller["groups"], caller["team"]) == (["staff"], "signed")

        provider.answer = {"id_token": None}
        provider.api["/userinfo"] = {"sub": "ada"}  # She has left the group.
        assert error_of(await visitor.refresh(tokens)) == "invalid_grant"
        provider.answer = {}
        provider.api["/userinfo"] = {"sub": "eve", "groups": ["staff"]}
        assert (await visitor.come_back())["error"] == "access_denied"


async def test_groups_past_entras_two_hundred(provider, environment):
    host = provider.origin.removeprefix("http://")
    provider.documents[OPENID] |= {"cloud_instance_name": "x", "msgraph_host": host}
    provider.person = {"_claim_names": {"groups": "src1"}}
    first = "/v1.0/me/transitiveMemberOf/microsoft.graph.group?$select=id&$top=999"
    onward = {"@odata.nextLink": provider.origin + "/v1.0/more"}
    provider.api[first] = {"value": [{"id": "early"}], **onward}
    provider.api["/v1.0/more"] = {"value": [{"id": "late"}]}
    environment(PROVIDER=provider.url, ALLOW='groups="late" read')
    async with serving(provider, None) as visitor:
        caller = await visitor.whoami(await visitor.refreshed(await visitor.sign_in()))
    assert caller["groups"] == ["early", "late"]


async def test_rules_name_a_github_organisation_or_team(provider, environment):
    rules = "orgs=ACME read, teams=acme/sales write, teams=acme/audit audit"
    environment(PROVIDER="github", GITHUB_URL=provider.url, ALLOW=rules)
    acme, other = {"id": 1, "login": "Acme"}, {"id": 2, "login": "other"}
    page = "/api/v3/user/{}?per_page=100&page={}".format
    provider.api[page("orgs", 1)] = [other] * 100
    provider.api[page("orgs", 2)] = [acme]
    provider.api[page("teams", 1)] = [
        {"id": 3, "slug": "sales", "organization": acme},
        {"id": 4, "slug": "audit", "organization": other},
    ]
    async with serving(provider, None) as visitor:
        tokens = await visitor.sign_in(scope=None)
        assert (tokens["scope"], provider.entrances[0]["scope"]) == (
            "read write",
            "read:org",
        )
        provider.api[page("orgs", 2)] = provider.api[page("teams", 1)] = []
        assert error_of(await visitor.refresh(tokens)) == "invalid_grant"


@pytest.mark.parametrize("name", ["github", "openid"])
async def test_revoking_ends_the_providers_token_too(provider, name):
    provider.documents[OPENID]["revocation_endpoint"] = provider.origin + "/revoke"
    login = login_at(provider.url)
    if name == "github":
        login = login_at("github", github_url=provider.url)
    async with serving(provider, login) as visitor:
        tokens, other = await visitor.sign_in(), await visitor.sign_in()
        form = {"token": tokens["refresh_token"], "client_id": visitor.client_id}
        assert (await visitor.post("/oauth/revoke", data=form)).status_code == 200
        access, refresh = provider.secrets[:2]
        assert provider.revoked == [access if name == "github" else refresh]

        provider.down = True
        form["token"] = other["access_token"]
        assert (await visitor.post("/oauth/revoke", data=form)).status_code == 200
        assert await visitor.status(other) == 401
