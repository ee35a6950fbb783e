"""Tokens in the shapes that issuers document, for servers set up by variables alone.

The issuer on loopback plays them all. Google's recipe is in tests/auth/login.
"""

from contextlib import asynccontextmanager

import pytest

from arbormcp import StartupError
from arbormcp._auth import issuer as issuer_keys
from arbormcp.auth import Login, OAuth
from tests.auth.shop import Caller, shop
from tests.support.issuer import AUDIENCE, KEYS, OPENID, bearer, public_key

pytestmark = pytest.mark.anyio

API = "00001111-aaaa-2222-bbbb-3333cccc4444"
APP = "11112222-bbbb-3333-cccc-4444dddd5555"
TENANT = "aaaabbbb-0000-cccc-1111-dddd2222eeee"
OTHER_TENANT = "bbbbcccc-1111-dddd-2222-eeee3333ffff"


@pytest.fixture
def configured(monkeypatch, issuer):
    """Moves the issuer to `path`, and serves with the `MCP_OAUTH_*` variables given."""
    monkeypatch.setattr(issuer_keys, "FETCH_PAUSE", 0)

    @asynccontextmanager
    async def configured(path="", names_itself=None, **variables):
        issuer.url += path
        metadata = issuer.documents.pop(OPENID) | {"issuer": names_itself or issuer.url}
        issuer.documents[path.rstrip("/") + OPENID] = metadata
        usual = {"ISSUER": issuer.url, "AUDIENCE": AUDIENCE}
        for name, value in (usual | variables).items():
            monkeypatch.setenv(f"MCP_OAUTH_{name}", value)
        app = shop().http_app()
        async with app.lifespan(), Caller(app) as web:
            yield web

    return configured


async def test_entra(configured, issuer):
    settings = {"AUDIENCE": API, "RESOURCE": AUDIENCE, "GRANTS": "roles"}
    async with configured(f"/{TENANT}/v2.0", SCOPE_PREFIX=AUDIENCE, **settings) as web:
        common = {"aud": API, "tid": TENANT, "oid": "1", "ver": "2.0", "uti": "x"}
        delegated = issuer.token(**common, azp=APP, azpacr="0", scp="read")
        assert await web.scopes(delegated) == []
        app_only = issuer.token(**common, azp=APP, azpacr="1", roles=["write"])
        assert await web.scopes(app_only) == ["write"]
        id_token = issuer.token(**common, nonce="n", name="Ada", roles=["write"])
        assert await web.refuses(id_token)


async def test_entra_by_delegated_scopes_and_roles(configured, issuer):
    settings = {"AUDIENCE": API, "RESOURCE": AUDIENCE, "GRANTS": "roles scp"}
    async with configured(f"/{TENANT}/v2.0", SCOPE_PREFIX=AUDIENCE, **settings) as web:
        delegated = issuer.token(aud=API, azp=APP, scp="read", roles=["audit"])
        assert await web.scopes(delegated) == ["audit", "read"]
        challenge = (await web.ask(delegated, "refund")).headers["www-authenticate"]
        assert f'scope="{AUDIENCE}/write"' in challenge
        metadata = (await web.get("/.well-known/oauth-protected-resource")).json()
        assert metadata["scopes_supported"] == [f"{AUDIENCE}/write"]
        assert metadata["resource"] == AUDIENCE


async def test_groups_that_entra_leaves_out_are_explained(configured, issuer, caplog):
    async with configured(GRANTS="groups") as web:
        assert await web.scopes(issuer.token(_claim_names={"groups": "src1"})) == []
    assert "over 200" in caplog.text


async def test_entra_for_several_tenants(configured, issuer):
    template = issuer.origin + "/{tenantid}/v2.0"
    issuer.publish(
        public_key("first", issuer=template),
        public_key("second", issuer=template.format(tenantid=OTHER_TENANT)),
    )

    def token(tid, of=None, key="first"):
        named = template.format(tenantid=of or tid)
        return issuer.token(key, iss=named, tid=tid, aud=API, azp=APP, scp="read")

    tenants = f"{TENANT.upper()}, {OTHER_TENANT}"
    settings = {"AUDIENCE": API, "RESOURCE": AUDIENCE, "TENANTS": tenants}
    async with configured("/organizations/v2.0", template, **settings) as web:
        for tenant, key in (TENANT, "first"), (OTHER_TENANT, "second"):
            caller = await web.caller(token(tenant, key=key))
            assert caller["id"] == f"{issuer.origin}/{tenant}/v2.0#ada"
        assert await web.refuses(token(APP))
        assert await web.refuses(token(TENANT, of=APP))
        assert await web.refuses(token(TENANT, of=OTHER_TENANT))
        assert await web.refuses(token(TENANT, key="second"))
        assert await web.refuses(token(None, of="{tenantid}"))


async def test_auth0(configured, issuer):
    async with configured("/", GRANTS="permissions") as web:
        token = issuer.token(
            sub="auth0|123456",
            aud=[AUDIENCE, issuer.url + "userinfo"],
            azp="my_client_id",
            scope="openid read",
            permissions=["write"],
        )
        assert await web.caller(token) == {
            "id": f"{issuer.origin}/#auth0|123456",
            "scopes": ["write"],
        }
        header = {"kid": "first", "typ": "at+jwt"}  # its RFC 9068 profile
        assert await web.scopes(issuer.token(header=header, permissions=["read"])) == [
            "read"
        ]


async def test_cognito(configured, issuer):
    settings = {"CLIENT_IDS": "desk,phone", "SCOPE_PREFIX": "shop/"}
    async with configured("/us-west-2_example", **settings) as web:

        def token(**changes):
            usual = {"aud": None, "token_use": "access", "client_id": "desk"}
            claims = usual | {"scope": "shop/write", "username": "ada", "version": 2}
            return issuer.token(
                header={"kid": "first", "typ": None}, **claims | changes
            )

        assert await web.scopes(token()) == ["write"]
        assert await web.scopes(token(aud=AUDIENCE)) == ["write"]
        assert await web.refuses(token(aud="https://other.example.com/mcp"))
        assert await web.refuses(token(client_id="other"))
        assert await web.refuses(token(token_use=None))
        assert await web.refuses(token(token_use="id", aud="desk", client_id=None))


async def test_b2c(configured, issuer):
    keys = "/contoso.onmicrosoft.com/b2c_1_signin/discovery/v2.0/keys"
    issuer.documents[keys] = issuer.documents.pop(KEYS)
    settings = {"AUDIENCE": API, "RESOURCE": AUDIENCE, "JWKS_URI": issuer.origin + keys}
    async with configured(f"/{TENANT}/v2.0/", **settings) as web:
        common = {"aud": API, "tfp": "B2C_1_signin", "nonce": "n", "ver": "1.0"}
        assert await web.scopes(issuer.token(**common, azp=APP, scp="read")) == ["read"]
        assert await web.refuses(issuer.token(**common, auth_time=1))
    assert issuer.requests == [keys]


async def test_okta(configured, issuer):
    settings = {"AUDIENCE": "api://default", "RESOURCE": AUDIENCE}
    async with configured("/oauth2/default", **settings) as web:
        claims = {"ver": 1, "jti": "AT.x", "cid": "0oa1", "uid": "00u1"}
        token = issuer.token(
            header={"kid": "first", "typ": None},
            **claims,
            sub="ada@example.org",
            aud="api://default",
            scp=["read", "write"],
        )
        caller = await web.caller(token)
        assert caller == {"id": f"{issuer.url}#00u1", "scopes": ["read", "write"]}
        assert await web.refuses(issuer.token(aud="0oa1", jti="ID.x", at_hash="x"))


async def test_keycloak(configured, issuer):
    settings = {"GRANTS": "realm_access.roles", "IMPLIES": "admin=write, write = read"}
    async with configured("/realms/shop", **settings) as web:
        claims = {
            "typ": "Bearer",
            "aud": [AUDIENCE, "account"],
            "azp": "desk",
            "nonce": "n",
            "scope": "email",
            "realm_access": {"roles": ["admin"]},
        }
        scopes = await web.scopes(issuer.token(**claims))
        assert scopes == ["admin", "read", "write"]
        assert await web.refuses(issuer.token(**claims | {"aud": "account"}))
        for kind in "ID", "Refresh", "Offline", "Logout", "DPoP":
            assert await web.refuses(issuer.token(**claims | {"typ": kind}))


async def test_only_bearer_access_tokens_are_taken(configured, issuer):
    async with configured() as web:
        for claims in (
            {"events": {"http://schemas.openid.net/event/backchannel-logout": {}}},
            {"cnf": {"jkt": "x"}},
            {"cnf": {"x5t#S256": "x"}},
            {"at_hash": "x"},
            {"c_hash": "x"},
            {"token_use": "id"},
        ):
            assert await web.refuses(issuer.token(scope="read", **claims)), claims
        for typ in "logout+jwt", "secevent+jwt", "dpop+jwt", "id_token+jwt", 7:
            assert await web.refuses(issuer.token(header={"typ": typ})), typ
        for typ in "JWT", "jwt", "at+JWT", "application/at+jwt":
            assert await web.scopes(issuer.token(header={"typ": typ})) == []


async def test_grants_from_a_function(issuer):
    async def looked_up(claims):
        return None

    def by_group(claims):
        return ["admin"] if "staff" in claims["groups"] else []

    headers = bearer(issuer.token(scope="read", groups=["staff"]))
    for grants, scopes in (by_group, {"admin", "write"}), (looked_up, set()):
        oauth = OAuth(issuer.url, AUDIENCE, grants=grants, implies={"admin": "write"})
        assert (await oauth(headers)).scopes == scopes


@pytest.mark.parametrize(("advertise", "asked"), [("", None), ("mcp", ["mcp"])])
async def test_where_roles_decide_asking_for_a_scope_gains_nothing(
    configured, issuer, advertise, asked
):
    async with configured(GRANTS="roles", ADVERTISE=advertise) as web:
        token = issuer.token(scope="write", scp=["write"])
        assert await web.scopes(token) == []
        refused = await web.ask(token, "refund")
        assert refused.status_code == 403
        assert "write" not in refused.headers["www-authenticate"]
        metadata = (await web.get("/.well-known/oauth-protected-resource")).json()
        assert metadata.get("scopes_supported") == asked


async def test_a_role_with_a_space_is_one_role(configured, issuer):
    implies = '"Sales Managers"=write, “CN=Audit,OU=x”=read'
    async with configured(GRANTS="role", IMPLIES=implies) as web:
        for role, scopes in (
            ("Sales Managers", ["Sales Managers", "write"]),
            (["CN=Audit,OU=x"], ["CN=Audit,OU=x", "read"]),
            ("may not write", ["may not write"]),
            (["Sales"], ["Sales"]),
            ({"write": False}, []),
        ):
            assert await web.scopes(issuer.token(role=role)) == scopes
    oauth = OAuth(issuer.url, AUDIENCE, grants=lambda claims: claims["role"])
    principal = await oauth(bearer(issuer.token(role="may not write")))
    assert principal.scopes == {"may not write"}


@pytest.mark.parametrize("base", [OAuth, Login])
def test_a_subclass_whose_check_would_be_skipped_is_refused(base):
    with pytest.raises(TypeError, match="cannot be subclassed"):
        type("Choosy", (base,), {})


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("ISSUER", "https://login.microsoftonline.com/common/v2.0", "TENANTS"),
        ("TENANTS", TENANT, "many tenants"),
        ("JWKS_URI", "http://keys.example.com", "MCP_OAUTH_JWKS_URI"),
        ("IMPLIES", "admin", "admin=write"),
        ("INTROSPECT", "hunter2-alone", "client_id:secret"),
        ("AUDIENCE", API, "MCP_OAUTH_RESOURCE"),
    ],
)
def test_bad_variables(monkeypatch, name, value, cause):
    usual = {"ISSUER": "https://login.example.com", "AUDIENCE": AUDIENCE}
    for variable, text in (usual | {name: value}).items():
        monkeypatch.setenv(f"MCP_OAUTH_{variable}", text)
    with pytest.raises(StartupError, match=cause) as caught:
        shop().http_app()
    assert "hunter2" not in str(caught.value)
