"""Opaque tokens, which their issuer is asked about."""

import time

import anyio
import pytest

from arbormcp import RPCError
from arbormcp._auth import introspection
from arbormcp.auth import OAuth
from tests.auth.login.provider import CLIENT_ID, CLIENT_SECRET, running_provider
from tests.support import wait_until
from tests.support.issuer import AUDIENCE, OPENID, bearer

pytestmark = pytest.mark.anyio

GOOD = {"active": True, "aud": AUDIENCE, "sub": "ada", "scope": "read"}


@pytest.fixture
def issuer():
    with running_provider() as issuer:
        issuer.documents[OPENID]["introspection_endpoint"] = issuer.origin + "/ask"
        issuer.known = {"good": GOOD}

        def answer(form):
            issuer.forms.append(form)
            return issuer.known.get(form["token"], {"active": False})

        issuer.tokens = answer
        yield issuer


@pytest.fixture
def oauth(issuer):
    return OAuth(issuer.url, AUDIENCE, introspect=(CLIENT_ID, CLIENT_SECRET))


async def test_a_crowd_shares_one_question(issuer, oauth):
    found = []

    async def present():
        found.append(await oauth(bearer("good")))

    async with anyio.create_task_group() as group:
        for _ in range(10):
            group.start_soon(present)
    await present()
    assert {(one.id, *one.scopes) for one in found} == {(f"{issuer.url}#ada", "read")}
    (form,) = issuer.forms
    assert (form["by"], form["client_secret"]) == ("basic", CLIENT_SECRET)


async def test_only_an_active_access_token_for_us_passes(issuer, oauth):
    for fault in (
        {"active": False},
        {"active": "false"},
        {"aud": None},
        {"aud": ["https://other.example.com"]},
        {"iss": "https://other.example.com"},
        {"sub": None},
        {"exp": time.time() - 1},
        {"exp": "never"},
        {"nbf": time.time() + 3600},
        {"token_type": "refresh_token"},
        {"token_type": "DPoP"},
        {"cnf": {"jkt": "x"}},
    ):
        claims = GOOD | fault
        issuer.known["bad"] = {k: v for k, v in claims.items() if v is not None}
        assert await oauth(bearer("bad")) is None, fault
    issuer.known["machine"] = {"active": True, "aud": AUDIENCE, "client_id": "cron"}
    assert (await oauth(bearer("machine"))).id == f"{issuer.url}#cron"


@pytest.mark.parametrize(("lasts", "kept"), [(3600, 60), (20, 20)])
async def test_an_answer_is_kept_a_minute_at_most(
    issuer, oauth, monkeypatch, lasts, kept
):
    start = time.time()
    monkeypatch.setattr(time, "time", lambda: start)
    issuer.known["good"] = GOOD | {"exp": start + lasts}
    assert (await oauth(bearer("good"))).expires == start + lasts
    issuer.known.clear()
    monkeypatch.setattr(time, "time", lambda: start + kept - 1)
    assert await oauth(bearer("good"))
    monkeypatch.setattr(time, "time", lambda: start + kept)
    assert await oauth(bearer("good")) is None


async def test_a_jwt_is_checked_here_and_sent_nowhere(issuer, oauth):
    assert await oauth(bearer(issuer.token()))
    assert await oauth(bearer(issuer.token(iss="https://other.example.com"))) is None
    assert issuer.forms == []


async def test_an_outage_is_no_verdict_on_the_token(issuer, oauth, caplog):
    assert await oauth(bearer("unknown")) is None
    issuer.down = True
    with pytest.raises(RPCError) as caught:
        await oauth(bearer("good"))
    assert caught.value.code == 503 and "Cannot introspect" in caplog.text
    issuer.down = False
    assert await oauth(bearer("good"))


async def test_questions_at_once_are_limited_and_outlive_their_asker(
    issuer, oauth, monkeypatch
):
    monkeypatch.setattr(introspection, "MAX_QUESTIONS", 1)
    assert await oauth(bearer("unknown")) is None
    issuer.answering.clear()
    impatient, found = anyio.CancelScope(), []

    async def present(scope):
        with scope:
            found.append(await oauth(bearer("good")))

    async with anyio.create_task_group() as group:
        group.start_soon(present, impatient)
        await anyio.to_thread.run_sync(wait_until, lambda: issuer.requests[2:])
        group.start_soon(present, anyio.CancelScope())
        with pytest.raises(RPCError, match="Retry shortly"):
            await oauth(bearer("another"))
        impatient.cancel()
        issuer.answering.set()
    assert [one.claims["sub"] for one in found] == ["ada"]
