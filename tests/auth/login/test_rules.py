"""The security rules of `Login`, in the order of `_auth/login/__init__.py`."""

import base64
import json
import logging
import re
from contextlib import suppress

import anyio
import jwt
import pytest

from arbormcp import StartupError
from arbormcp._auth import issuer as issuer_keys
from arbormcp._auth.login import round_trip
from arbormcp._auth.login.rules import Rules
from arbormcp._store.store import LocalStore
from tests.auth.login.provider import CLIENT_ID, CLIENT_SECRET, challenge_of, query_of
from tests.auth.login.rig import (
    ORIGIN,
    REDIRECT,
    VERIFIER,
    Visitor,
    answer_in,
    error_of,
    is_dead_end,
    login_at,
    serving,
    set_variables,
    ticket_in,
)

pytestmark = pytest.mark.anyio

DAY = 86_400
SITE = "https://app.example.org/back"


@pytest.fixture
def stores(monkeypatch):
    """The in-process stores of the servers started later."""
    made, init = [], LocalStore.__init__

    def noting(store):
        init(store)
        made.append(store)

    monkeypatch.setattr(LocalStore, "__init__", noting)
    return made


def readable(text):
    """The text, and whatever base64 is in it."""
    parts = [text]
    for word in re.findall(r"[\w+/-]{16,}", text):
        with suppress(ValueError):
            parts.append(base64.urlsafe_b64decode(word + "==").decode("latin-1"))
    return " ".join(parts)


async def test_pkce_is_required(visitor):
    for changes in (
        {"code_challenge": None, "code_challenge_method": None},
        {"code_challenge": None},
        {"code_challenge_method": None},
        {"code_challenge_method": "plain"},
    ):
        answer = answer_in(await visitor.authorize(**changes))
        assert answer["error"] == "invalid_request"
    assert error_of(await visitor.redeem(code_verifier=None)) == "invalid_request"
    for wrong in "y" * 43, challenge_of(VERIFIER), "é" * 43:
        assert error_of(await visitor.redeem(code_verifier=wrong)) == "invalid_grant"


async def test_the_provider_gets_a_verifier_of_its_own(visitor, provider):
    await visitor.sign_in()
    await visitor.sign_in()
    challenges = {entrance["code_challenge"] for entrance in provider.entrances}
    assert len(challenges - {challenge_of(VERIFIER)}) == 2
    assert provider.entrances[0]["code_challenge_method"] == "S256"


async def test_consent_is_asked_every_time_and_says_what_for(provider):
    login = login_at(provider.url, upstream_scopes=["calendar"])
    async with serving(provider, login) as visitor:
        await visitor.sign_in()
        page = await visitor.authorize(scope="read write", prompt="none")
        assert page.status_code == 200
        for shown in "Desk", REDIRECT, ">read<", ">write<", ">calendar<", "Any program":
            assert shown in page.text
        for decision in "deny", "":
            answer = answer_in(await visitor.consent(page, decision))
            assert answer["error"] == "access_denied"

        client_id = await visitor.new_client(redirect_uris=[SITE])
        page = await visitor.authorize(client_id=client_id, redirect_uri=SITE)
        assert "return to app.example.org" in page.text
        assert "Any program" not in page.text
        local = "https://localhost:8443/back"
        client_id = await visitor.new_client(redirect_uris=[local])
        page = await visitor.authorize(client_id=client_id, redirect_uri=local)
        assert "Any program" in page.text


async def test_consent_cannot_be_forged(visitor, provider):
    async with Visitor(visitor.app, provider) as forger:
        forged = await forger.authorize()
    assert is_dead_end(await visitor.consent(forged))  # with no cookie
    own = await visitor.authorize()
    assert is_dead_end(await visitor.consent(forged))
    assert is_dead_end(await visitor.post("/oauth/consent", data={"decision": "allow"}))
    foreign = await visitor.consent(own, origin="https://other.example.org")
    assert foreign.status_code == 403
    by_link = {"request": ticket_in(own), "decision": "allow"}
    assert is_dead_end(await visitor.get("/oauth/consent", params=by_link), 405)
    assert (await visitor.consent(own)).headers["location"].startswith(provider.url)


async def test_redirects_match_exactly(visitor):
    listed = [SITE, REDIRECT, "http://localhost/cb", "http://[::1]/cb", "cursor://a/b"]
    visitor.client_id = await visitor.new_client(redirect_uris=listed)
    other_ports = ["http://127.0.0.1:9/callback", "http://localhost:9/cb"]
    for uri in *listed, *other_ports, "http://[::1]:9/cb":
        assert (await visitor.authorize(redirect_uri=uri)).status_code == 200
    for uri in (
        *(SITE + ending for ending in ("/", "/x", "x", "?x=1", "#x", "/../x")),
        "https://app.example.org:444/back",
        "https://APP.example.org/back",
        "https://app.example.org.other.example/back",
        "http://app.example.org/back",
        "http://localhost:7777/callback",
        "http://127.0.0.1:7777/other",
        "http://localhost:9@other.example/cb",
        "http://localhost.other.example/cb",
        "cursor://a:9/b",
        None,
    ):
        # With a second fault, which would be reported by redirect.
        response = await visitor.authorize(redirect_uri=uri, code_challenge=None)
        assert is_dead_end(response), uri
    for client_id in "unknown", "x" + visitor.client_id[1:]:
        assert is_dead_end(await visitor.authorize(client_id=client_id))


async def test_only_safe_schemes_can_be_registered(visitor):
    for uri in (
        "http://app.example.org/back",
        "http://localhost.other.example/",
        "http://127.0.0.1@other.example/",
        "https://app.example.org@other.example/",
        "https://app.example.org\\@other.example/",
        "https://app.example.org/#fragment",
        "https://app.example.org/\r\nset-cookie:a=b",
        "https:///nowhere",
        "javascript:alert(1)",
        "data:text/html,x",
        "vscode://unlisted/back",
        "cursor://[/",
        "/relative",
    ):
        response = await visitor.register(redirect_uris=[REDIRECT, uri])
        assert error_of(response) == "invalid_redirect_uri", uri


async def test_an_error_takes_nobody_to_a_site_unasked(visitor):
    client_id = await visitor.new_client(redirect_uris=[SITE])
    page = await visitor.authorize(
        client_id=client_id, redirect_uri=SITE, response_type="token"
    )
    assert page.status_code == 400
    assert f'href="{SITE}?error=unsupported_response_type' in page.text


async def test_state_comes_after_consent_and_works_once(stores, visitor):
    page = await visitor.authorize()
    assert [record for store in stores for record in await store.scan("")] == []
    name, *attributes = page.headers["set-cookie"].split("; ")
    assert name.startswith("__Host-")
    assert {"Secure", "HttpOnly", "SameSite=Lax", "Path=/"} <= set(attributes)
    first, second = await visitor.at_provider(), await visitor.at_provider()
    assert query_of(first)["state"] != query_of(second)["state"]
    for way_back in first, second:
        assert "code" in answer_in(await visitor.get(way_back))
        assert is_dead_end(await visitor.get(way_back))


async def test_state_stays_with_its_browser(visitor, provider):
    way_back = await visitor.at_provider()
    async with Visitor(visitor.app, provider) as victim:
        assert is_dead_end(await victim.get(way_back))
        await victim.authorize()
        assert is_dead_end(await victim.get(way_back))
    assert is_dead_end(await visitor.get(way_back + "x"))
    assert "code" in answer_in(await visitor.get(way_back))


async def test_a_cookie_that_a_subdomain_could_set_is_not_ours(visitor):
    way_back = await visitor.at_provider()
    (ours,) = ["=".join(pair).encode() for pair in visitor.cookies.items()]
    visitor.cookies.clear()
    for planted in b"a=b; \xa0" + ours, b"a=b, " + ours:
        assert is_dead_end(await visitor.get(way_back, headers={b"cookie": planted}))
    # As HTTP/2 brings them.
    apart = [(b"cookie", b"a=b"), (b"cookie", ours), (b"cookie", b"c=d")]
    assert "code" in answer_in(await visitor.get(way_back, headers=apart))


async def test_the_whole_sign_in_has_as_long_as_our_client_waits(
    visitor, provider, skip
):
    page = await visitor.authorize()
    cookie = {"cookie": page.headers["set-cookie"].partition(";")[0]}
    skip(290)
    way_back = await visitor.at_provider(page=page)
    skip(11)
    visitor.headers.update(cookie)  # a jar would let it expire
    assert is_dead_end(await visitor.consent(page))
    assert is_dead_end(await visitor.get(way_back))


async def test_strangers_cannot_use_up_the_room_for_signing_in(
    stores, visitor, monkeypatch, skip
):
    monkeypatch.setattr(round_trip, "MAX_STORED_TRIPS", 2)
    for _ in range(3):
        made_up = (await visitor.at_provider()).replace("code=", "code=x")
        assert answer_in(await visitor.get(made_up))["error"] == "access_denied"
    assert await stores[-1].scan("") == []

    large = {"state": "x" * 4000}  # too much to carry in a URL
    assert (await visitor.come_back(**large))["state"] == large["state"]
    statuses = [(await visitor.consent(**large)).status_code for _ in range(2)]
    assert statuses == [303, 503]
    assert await visitor.status(await visitor.sign_in()) == 200
    skip(601)
    assert (await visitor.consent(**large)).status_code == 303


async def test_only_listed_redirects_if_the_operator_lists_any(provider):
    login = login_at(provider.url, redirect_uris=[SITE, "http://127.0.0.1/callback"])
    stranger = "https://stranger.example/back"
    async with serving(provider, login) as visitor:
        assert await visitor.status(await visitor.sign_in()) == 200
        refused = await visitor.register(redirect_uris=[stranger, SITE + "/x"])
        assert error_of(refused) == "invalid_redirect_uri"
        visitor.client_id = await visitor.new_client(redirect_uris=[stranger, SITE])
        assert is_dead_end(await visitor.authorize(redirect_uri=stranger))
        assert (await visitor.authorize(redirect_uri=SITE)).status_code == 200


async def test_a_code_is_bound_to_its_request(visitor):
    for changes in (
        {"client_id": await visitor.new_client()},
        {"redirect_uri": "http://127.0.0.1:7778/callback"},
    ):
        assert error_of(await visitor.redeem(**changes)) == "invalid_grant"


async def test_a_code_lasts_a_minute(visitor, skip):
    early, late = await visitor.come_back(), await visitor.come_back()
    skip(50)
    assert (await visitor.redeem(early["code"])).status_code == 200
    skip(11)
    assert error_of(await visitor.redeem(late["code"])) == "invalid_grant"


async def test_a_second_use_of_a_code_ends_the_grant(visitor):
    code = (await visitor.come_back())["code"]
    tokens, bystander = (await visitor.redeem(code)).json(), await visitor.sign_in()
    assert await visitor.status(tokens) == 200
    assert error_of(await visitor.redeem(code)) == "invalid_grant"
    assert await visitor.status(tokens) == 401
    assert error_of(await visitor.refresh(tokens)) == "invalid_grant"
    assert await visitor.status(bystander) == 200


async def test_every_redirect_names_its_issuer(visitor):
    for answer in (
        await visitor.come_back(),
        answer_in(await visitor.consent(decision="deny")),
        answer_in(await visitor.authorize(code_challenge=None)),
    ):
        assert (answer.get("iss"), answer["state"]) == (ORIGIN, "the client's & state")


async def test_an_old_refresh_token_ends_the_grant(visitor, skip):
    first = await visitor.sign_in()
    second = await visitor.refreshed(first)
    assert second["refresh_token"] != first["refresh_token"]
    retried = await visitor.refreshed(first)
    assert retried["refresh_token"] == second["refresh_token"]
    assert await visitor.status(retried) == 200
    skip(11)
    assert error_of(await visitor.refresh(first)) == "invalid_grant"
    assert error_of(await visitor.refresh(second)) == "invalid_grant"
    assert await visitor.status(retried) == 401


async def test_only_the_last_refresh_can_be_retried(visitor):
    first = await visitor.sign_in()
    third = await visitor.refreshed(await visitor.refreshed(first))
    assert error_of(await visitor.refresh(first)) == "invalid_grant"
    assert await visitor.status(third) == 401


async def test_a_refresh_token_stays_with_its_client(visitor):
    tokens, other = await visitor.sign_in(), await visitor.new_client()
    assert error_of(await visitor.refresh(tokens, client_id=other)) == "invalid_grant"
    assert error_of(await visitor.refresh(tokens, scope="write")) == "invalid_scope"
    assert (await visitor.refresh(tokens)).status_code == 200


async def test_a_grant_lasts_thirty_days(visitor, provider, skip):
    tokens = await visitor.sign_in()
    skip(30 * DAY - 100)
    tokens = await visitor.refreshed(tokens)
    assert tokens["expires_in"] <= 100
    skip(101)
    assert await visitor.status(tokens) == 401
    assert error_of(await visitor.refresh(tokens)) == "invalid_grant"


async def test_an_access_token_lasts_ten_minutes(visitor, skip):
    seen, unseen = await visitor.sign_in(), await visitor.sign_in()
    skip(590)
    assert await visitor.status(seen) == 200
    skip(11)
    assert [await visitor.status(seen), await visitor.status(unseen)] == [401, 401]


async def test_a_grant_that_ends_while_it_is_read_stays_ended(visitor, monkeypatch):
    tokens, get = await visitor.sign_in(), LocalStore.get

    async def get_and_then_revoke(store, name):
        monkeypatch.setattr(LocalStore, "get", get)
        record = await get(store, name)
        form = {"token": tokens["refresh_token"], "client_id": visitor.client_id}
        await visitor.post("/oauth/revoke", data=form)
        return record

    monkeypatch.setattr(LocalStore, "get", get_and_then_revoke)
    assert [await visitor.status(tokens) for _ in range(2)] == [200, 401]


async def test_tokens_are_for_this_resource_only(visitor, provider):
    other = "https://other.example.org/mcp"
    answer = answer_in(await visitor.authorize(resource=other))
    assert answer["error"] == "invalid_target"
    assert error_of(await visitor.redeem(resource=other)) == "invalid_target"
    tokens = await visitor.sign_in(resource="HTTPS://MCP.example.com:443/mcp/")
    assert error_of(await visitor.refresh(tokens, resource=other)) == "invalid_target"
    await visitor.refreshed(tokens)
    assert not any("resource" in sent for sent in provider.entrances + provider.forms)


async def test_a_server_with_the_same_key_and_store_refuses_them(provider, redis):
    ours = login_at(provider.url)
    theirs = login_at(provider.url, resource=ORIGIN + "/other/mcp")
    async with (
        serving(provider, ours, store_url=redis.url) as visitor,
        serving(provider, theirs, store_url=redis.url) as neighbour,
    ):
        tokens = await visitor.sign_in()
        assert await neighbour.status(tokens) == 401
        assert await visitor.status(tokens) == 200


async def test_nothing_else_passes_for_an_access_token(visitor, provider):
    tokens = await visitor.sign_in()
    body, _, signature = tokens["access_token"].partition(".")
    claims = base64.urlsafe_b64decode(body + "==").replace(b'"read"', b'"write"')
    widened = base64.urlsafe_b64encode(claims).decode().rstrip("=")
    ours = tokens["refresh_token"], visitor.client_id, f"{widened}.{signature}"
    for token in *ours, *provider.secrets:
        assert await visitor.status({"access_token": token}) == 401


async def test_the_providers_tokens_stay_here(visitor, provider, caplog):
    caplog.set_level(logging.DEBUG, "arbormcp")
    tokens = await visitor.refreshed(await visitor.sign_in())
    assert (await visitor.whoami(tokens))["sub"] == "ada"
    shown = readable(" ".join(visitor.seen)) + caplog.text
    assert len(provider.secrets) == 6
    assert not [one for one in (*provider.secrets, CLIENT_SECRET) if one in shown]


BAD_ID_TOKENS = {
    "signature": {"key": "stranger", "header": {"kid": "first"}},
    "issuer": {"iss": "https://other.example.org"},
    "audience": {"aud": "another-app"},
    "party": {"aud": [CLIENT_ID, "another-app"], "azp": "another-app"},
    "expiry": {"exp": 1_000_000_000},
    "nonce": {"nonce": "another"},
    "no nonce": {"nonce": None},
    "no subject": {"sub": None},
}


async def test_the_id_token_is_checked(visitor, provider, monkeypatch):
    monkeypatch.setattr(issuer_keys, "FETCH_PAUSE", 0)
    for fault, provider.person in BAD_ID_TOKENS.items():
        assert (await visitor.come_back()).get("error") == "access_denied", fault
    provider.person = {}
    unsigned = jwt.encode(provider.claims(aud=CLIENT_ID), None, "none")
    for id_token in None, unsigned:
        provider.answer = {"id_token": id_token}
        assert (await visitor.come_back()).get("error") == "access_denied"


async def test_a_refresh_cannot_change_who_it_is(visitor, provider):
    tokens = await visitor.sign_in()
    provider.person = {"sub": "eve"}
    assert error_of(await visitor.refresh(tokens)) == "invalid_grant"


async def test_the_store_holds_no_secret(stores, visitor, provider):
    tokens = await visitor.sign_in()
    code = (await visitor.come_back())["code"]
    state = query_of(await visitor.at_provider())["state"]
    records = {name: value for name, (value, _) in stores[-1]._records.items()}
    assert len(records) == 5  # two grants, a code, and two marks of use
    stored = readable(str(records))
    ours = code, state, tokens["access_token"], tokens["refresh_token"]
    assert not [one for one in (*ours, *provider.secrets) if one in stored]
    assert {json.loads(record)["format"] for record in records.values()} == {1}


async def test_a_record_opens_only_under_its_own_name(stores, visitor, provider):
    await visitor.sign_in()
    provider.person = {"sub": "eve"}
    eve = await visitor.sign_in()
    store = stores[-1]
    adas, eves = (name for name in store._records if ":grant:" in name)
    await store.put(eves, await store.get(adas), 60)
    assert await visitor.status(eve) == 401


async def test_what_a_client_sends_is_text(visitor):
    markup = "\"'><script>alert(1)</script>{ticket}"
    uri = SITE + "?a='&lt;b"
    visitor.client_id = await visitor.new_client(
        client_name=markup + "\u202e\n\u200b" + "x" * 500,
        redirect_uris=[uri],
        logo_uri="https://app.example.org/logo.png",
    )
    asked = {"redirect_uri": uri, "state": markup}
    consent = await visitor.authorize(scope="<img/src=x>", **asked)
    error = await visitor.authorize(response_type=markup, **asked)
    assert "&lt;script&gt;alert(1)&lt;/script&gt;{ticket}" in consent.text
    assert "&amp;lt;b" in consent.text and "&amp;lt;b" in error.text
    for page in consent, error:
        for unwanted in "<script", "<img", "logo", "\u202e", "\u200b", "x" * 100:
            assert unwanted not in page.text


async def test_pages_load_nothing_and_cannot_be_framed_or_kept(visitor):
    for page in await visitor.authorize(), await visitor.get("/oauth/callback"):
        policy = page.headers["content-security-policy"].split("; ")
        assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(policy)
        assert page.headers.get("cache-control") == "no-store"
    assert (await visitor.redeem()).headers.get("cache-control") == "no-store"


async def test_it_does_not_start_until_told_who_may_come_in(provider):
    for allow in None, ["read"]:
        with pytest.raises(StartupError, match="allow="):
            login_at(provider.url, allow=allow)


async def test_allow_decides_at_sign_in_and_at_each_refresh(provider):
    staff = {"ada": ["read", "write", "admin"]}
    login = login_at(provider.url, allow=lambda claims: staff.get(claims["sub"]))
    async with serving(provider, login) as visitor:
        tokens = await visitor.sign_in(scope="read write audit")
        assert tokens["scope"] == "read write"
        staff["ada"] = ["read", "admin"]
        tokens = await visitor.refreshed(tokens)
        assert await visitor.status(tokens, "refund") == 403
        del staff["ada"]
        assert error_of(await visitor.refresh(tokens)) == "invalid_grant"
        assert await visitor.status(tokens) == 401
        assert (await visitor.come_back()).get("error") == "access_denied"


async def test_a_failing_allow_admits_nobody(provider, caplog):
    async def allow(claims):
        await anyio.sleep(0)
        raise LookupError("the directory is down")

    async with serving(provider, login_at(provider.url, allow=allow)) as visitor:
        answer = await visitor.come_back()
    assert answer.get("error") == "server_error" and "directory" not in str(answer)
    assert re.search(r"incident (\w+)", answer["error_description"])[1] in caplog.text


async def test_no_rule_goes_by_what_a_person_can_choose():
    for claim in "email", "Login", "preferred_username", "blog":
        with pytest.raises(ValueError, match="cannot change hands"):
            Rules(f"sub=1 read, {claim}=ada read")


@pytest.mark.parametrize(
    ("rule", "named", "others"),
    [
        ('groups="Sales Managers"', ["Sales Managers"], ["Sales", "Managers"]),
        ("groups='Sales Managers'", "Sales Managers", "Sales"),
        ("groups = “Sales Managers”", ["Sales Managers"], ["sales managers"]),
        ('groups="CN=Sales,OU=EU"', ["CN=Sales,OU=EU"], ["CN=Sales"]),
        ("groups=O'Brien", ["O'Brien"], ["O"]),
        ("groups=Sales", ["Sales"], "Sales Managers"),
        ("groups=true", True, False),
        ("groups=TRUE", "true", 1),
        ("groups=false", False, None),
        ("groups=1", 1, True),
    ],
)
async def test_a_rule_admits_only_those_whom_it_names(
    provider, monkeypatch, rule, named, others
):
    set_variables(
        monkeypatch, PROVIDER=provider.url, ALLOW=f"sub=bob, {rule}, sub=eve read"
    )
    async with serving(provider, None) as visitor:
        provider.person = {"groups": named}
        assert "access_token" in await visitor.sign_in()
        provider.person = {"groups": others}
        assert (await visitor.come_back())["error"] == "access_denied"


@pytest.mark.parametrize("word", ["Managers", "read"])
async def test_a_name_with_a_space_and_no_quotes_stops_the_start(
    provider, monkeypatch, word
):
    rule = f"groups=Sales {word} write"
    set_variables(monkeypatch, PROVIDER=provider.url, ALLOW=rule)
    with pytest.raises(StartupError, match=f'groups="Sales {word}"'):
        async with serving(provider, None):
            pass


async def test_people_are_known_by_their_lasting_id(provider):
    login = login_at("github", github_url=provider.url)
    async with serving(provider, login) as visitor:
        before = await visitor.whoami(await visitor.sign_in())
        provider.user = {"id": 7, "login": "ada", "sub": "583231"}
        namesake = await visitor.whoami(await visitor.sign_in())
    assert (before["id"], before["sub"]) == (f"{provider.url}#583231", "583231")
    assert (namesake["id"], namesake["sub"]) == (f"{provider.url}#7", "7")
