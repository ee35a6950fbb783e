"""`OAuth` on its own: discovery, and what it remembers as time passes."""

import sys
import time
from types import SimpleNamespace

import anyio
import jwt
import pytest

from arbormcp import RPCError, StartupError
from arbormcp._auth import bearer as _bearer
from arbormcp._auth import issuer as issuer_keys
from arbormcp._auth import oauth as _oauth
from arbormcp.auth import OAuth
from tests.support import wait_until
from tests.support.issuer import AUDIENCE, KEYS, OPENID, bearer, public_key

pytestmark = pytest.mark.anyio


@pytest.fixture
def oauth(issuer):
    return OAuth(issuer.url, AUDIENCE)


@pytest.fixture
def clock(monkeypatch):
    """Stands still until a test moves it."""
    clock = SimpleNamespace(now=0.0, time=time.time)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(issuer_keys, "time", clock)
    return clock


async def unavailable(oauth, token):
    with pytest.raises(RPCError) as caught:
        await oauth(bearer(token))
    return caught.value.code == 503


@pytest.mark.parametrize(
    ("path", "place"),
    [
        ("", "/.well-known/oauth-authorization-server"),
        ("/", OPENID),
        ("/tenant", "/.well-known/oauth-authorization-server/tenant"),
        ("/tenant", OPENID + "/tenant"),
        ("/tenant/", "/tenant" + OPENID),
    ],
)
async def test_discovery(issuer, path, place):
    issuer.url += path
    issuer.documents[place] = {**issuer.documents.pop(OPENID), "issuer": issuer.url}
    assert await OAuth(f" {issuer.url}\n", AUDIENCE)(bearer(issuer.token()))


@pytest.mark.parametrize(
    ("path", "document", "cause"),
    [
        (
            OPENID,
            {"issuer": "https://other.example.com"},
            "calls itself 'https://other.example.com'",
        ),
        (OPENID, {"jwks_uri": "file:///keys"}, "not an https:// URL"),
        (OPENID, {"jwks_uri": None}, "no metadata"),
        (KEYS, b"<html>", "other than JSON"),
        (KEYS, {"keys": [1]}, "unexpected shape"),
        (KEYS, {"padding": "x" * 2_000_000}, "more than 1048576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_unusable_documents_are_explained_in_the_log(
    issuer, oauth, caplog, path, document, cause
):
    issuer.documents[path] = (
        document if isinstance(document, bytes) else issuer.documents[path] | document
    )
    assert await unavailable(oauth, issuer.token())
    assert cause in caplog.text


async def test_a_spelling_that_differs_from_the_issuers_own_is_logged(issuer, caplog):
    oauth, headers = OAuth(issuer.url + "/", AUDIENCE), bearer(issuer.token())
    assert [await oauth(headers), await oauth(headers)] == [None, None]
    assert caplog.text.count("trailing slash") == 1


async def test_a_silent_issuer_times_out(issuer, oauth, monkeypatch, caplog):
    monkeypatch.setattr(issuer_keys, "FETCH_TIMEOUT", 0.05)
    issuer.answering.clear()
    assert await unavailable(oauth, issuer.token())
    assert "timed out" in caplog.text


@pytest.mark.parametrize("algorithm", ["RS512", "PS256", "ES256", "EdDSA"])
@pytest.mark.parametrize("header", [None, {}], ids=["kid", "no kid"])
async def test_algorithms(issuer, oauth, algorithm, header):
    junk = [
        {"kty": "oct", "k": "AAAA"},
        {"kty": "RSA"},
        {"kty": "EC", "crv": "P-256", "x": 1, "y": []},
        {},
    ]
    issuer.publish(*junk, public_key("first"), public_key("key", algorithm))
    assert await oauth(bearer(issuer.token("key", algorithm, header)))


@pytest.mark.filterwarnings("ignore", category=jwt.InsecureKeyLengthWarning)
async def test_short_keys_and_encryption_keys_verify_nothing(issuer, oauth):
    issuer.publish(public_key("short"), public_key("first", use="enc"))
    assert await oauth(bearer(issuer.token("short"))) is None
    assert await oauth(bearer(issuer.token("first"))) is None


async def presented_together(oauth, tokens):
    found = []

    async def present(token):
        found.append(await oauth(bearer(token)))

    async with anyio.create_task_group() as group:
        for token in tokens:
            group.start_soon(present, token)
    return found


def with_unknown_keys(issuer):
    return [issuer.token(header={"kid": str(number)}) for number in range(20)]


async def test_a_crowd_shares_one_fetch_and_a_new_key_works_at_once(
    issuer, oauth, clock
):
    tokens = [issuer.token(sub=f"user{number}") for number in range(20)]
    assert len(set(await presented_together(oauth, tokens)) - {None}) == 20
    assert issuer.requests == [OPENID, KEYS]

    issuer.publish(public_key("second"))
    assert await oauth(bearer(issuer.token("second")))
    assert issuer.requests == [OPENID, KEYS, KEYS]


async def test_unknown_keys_wait_for_one_shared_fetch(
    issuer, oauth, clock, monkeypatch
):
    monkeypatch.setattr(issuer_keys, "FETCH_PAUSE", 0.01)
    assert await oauth(bearer(issuer.token()))
    assert await oauth(bearer(issuer.token("stranger"))) is None
    assert issuer.requests == [OPENID, KEYS, KEYS]
    forged = issuer.token("stranger", header={"kid": "first"})
    assert await oauth(bearer(forged)) is None

    async def end_the_pause():
        await anyio.sleep(0.1)
        assert len(issuer.requests) == 3
        clock.now += issuer_keys.FETCH_PAUSE

    issuer.publish(public_key("second"))
    tokens = [*with_unknown_keys(issuer), issuer.token("second", sub="early")]
    async with anyio.create_task_group() as group:
        group.start_soon(end_the_pause)
        found = await presented_together(oauth, tokens)
    assert [one.claims["sub"] for one in found if one] == ["early"]
    assert issuer.requests == [OPENID, KEYS, KEYS, KEYS]


async def test_a_key_replaced_under_the_same_id(issuer, oauth, clock):
    assert await oauth(bearer(issuer.token()))
    issuer.publish(public_key("second", kid="first"))
    clock.now += issuer_keys.FETCH_PAUSE
    assert await oauth(bearer(issuer.token("second", header={"kid": "first"})))


async def test_a_revoked_key_expires_even_for_a_cached_token(issuer, oauth, clock):
    headers = bearer(issuer.token())
    assert await oauth(headers) is await oauth(headers) is not None
    issuer.publish()
    clock.now += issuer_keys.REFRESH_AFTER
    assert await oauth(headers) is None
    assert await oauth(headers) is None


async def test_a_cached_token_expires(issuer, oauth, monkeypatch):
    monkeypatch.setattr(_oauth, "CLOCK_SKEW", 0)
    monkeypatch.setattr(issuer_keys, "CLOCK_SKEW", 0)
    await oauth(bearer(issuer.token()))
    expiry = int(time.time()) + 3
    headers = bearer(issuer.token(exp=expiry))
    assert await oauth(headers)
    wait_until(lambda: time.time() > expiry)
    assert await oauth(headers) is None


async def test_the_cache_forgets_its_oldest_token(issuer, oauth, monkeypatch):
    monkeypatch.setattr(_bearer, "MAX_CACHED_TOKENS", 2)
    tokens = [bearer(issuer.token(sub=name)) for name in "abc"]
    first, _, last = [await oauth(headers) for headers in tokens]
    assert await oauth(tokens[2]) is last
    again = await oauth(tokens[0])
    assert again == first and again is not first


async def test_known_keys_outlast_a_short_outage_but_not_a_long_one(
    issuer, oauth, clock
):
    token = issuer.token()
    assert await oauth(bearer(token))
    issuer.down = True
    clock.now += issuer_keys.REFRESH_AFTER
    assert await oauth(bearer(token))
    asked = len(issuer.requests)
    assert await unavailable(oauth, issuer.token("second"))
    assert await oauth(bearer(issuer.token(iss="https://other.example.com"))) is None
    assert len(issuer.requests) == asked

    clock.now += issuer_keys.TRUST_FOR
    assert await unavailable(oauth, token)
    issuer.down = False
    clock.now += issuer_keys.FETCH_PAUSE
    assert await oauth(bearer(token))


async def test_a_slow_refresh_holds_up_one_caller(issuer, oauth, clock):
    headers = bearer(issuer.token())
    await oauth(headers)
    issuer.answering.clear()
    clock.now += issuer_keys.REFRESH_AFTER
    async with anyio.create_task_group() as group:
        group.start_soon(oauth, headers)
        await anyio.to_thread.run_sync(wait_until, lambda: len(issuer.requests) == 3)
        assert await oauth(headers)
        assert oauth._jwts.keys._fetching is not None
        group.cancel_scope.cancel()
    issuer.answering.set()
    issuer.publish(public_key("second"))
    clock.now += issuer_keys.FETCH_PAUSE
    assert await oauth(bearer(issuer.token("second")))


@pytest.mark.parametrize(
    ("claims", "scopes"),
    [
        ({"scope": "read  other"}, {"read", "other"}),
        ({"scp": ["write", 7, {}]}, {"write", "read"}),
        ({"scp": "admin", "scope": 7}, {"admin", "write", "read"}),
        ({"scope": "*", "unrestricted": True}, {"*"}),
    ],
)
async def test_scopes_and_their_hierarchy(issuer, claims, scopes):
    oauth = OAuth(
        issuer.url, AUDIENCE, implies={"admin": ["write", "admin"], "write": "read"}
    )
    principal = await oauth(bearer(issuer.token(**claims)))
    assert (principal.scopes, principal.unrestricted) == (scopes, False)
    assert principal.claims["sub"] == "ada"


async def test_an_audience_that_is_no_url(issuer):
    oauth = OAuth(issuer.url, "api://shop", resource=AUDIENCE)
    assert await oauth(bearer(issuer.token(aud="api://shop")))
    assert await oauth(bearer(issuer.token(aud=AUDIENCE))) is None
    assert oauth._metadata()["resource"] == AUDIENCE


@pytest.mark.parametrize(
    ("url", "audience", "cause"),
    [
        ("http://login.example.com", AUDIENCE, "MCP_OAUTH_ISSUER"),
        ("login.example.com", AUDIENCE, "MCP_OAUTH_ISSUER"),
        ("https://me:hunter2@login.example.com", AUDIENCE, "MCP_OAUTH_ISSUER"),
        ("https://login.example.com:port", AUDIENCE, "MCP_OAUTH_ISSUER"),
        ("https://login.example.com", "shop", "resource="),
        ("https://login.example.com", AUDIENCE + "#top", "MCP_OAUTH_AUDIENCE"),
    ],
)
def test_bad_settings(url, audience, cause):
    with pytest.raises(StartupError, match=cause) as caught:
        OAuth(url, audience)
    assert "hunter2" not in str(caught.value)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jwt", None)
    with pytest.raises(StartupError, match=r"\[oauth\]"):
        OAuth("https://login.example.com", AUDIENCE)
