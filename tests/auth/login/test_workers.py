"""Two servers that share a real Redis, and what they keep in it."""

from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from arbormcp._auth import issuer as issuer_keys
from tests.auth.login.rig import STATE_KEY, error_of, login_at, serving
from tests.support import PATIENCE
from tests.support.issuer import KEYS

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def workers(provider, redis):
    async with (
        serving(provider, login_at(provider.url), store_url=redis.url) as one,
        serving(provider, login_at(provider.url), store_url=redis.url) as other,
    ):
        one.client_id = other.client_id = await one.new_client()
        yield one, other


async def together(*steps):
    outcomes = []

    async def take(step):
        outcomes.append(await step())

    async with anyio.create_task_group() as group:
        for step in steps:
            group.start_soon(take, step)
    return outcomes


async def test_5_of_those_who_race_for_a_code_one_wins(provider, redis):
    async with workers(provider, redis) as pair:
        code = (await pair[0].come_back())["code"]
        racers = [partial(worker.redeem, code) for worker in pair * 5]
        responses = await together(*racers)
        (winner,) = (one for one in responses if one.status_code == 200)
        assert await pair[1].status(winner.json()) == 401


async def test_refreshes_at_once_renew_at_the_provider_once(provider, redis):
    async with workers(provider, redis) as pair:
        tokens = await pair[0].sign_in()
        racers = [partial(worker.refreshed, tokens) for worker in pair * 3]
        answers = await together(*racers)
        assert len({answer["refresh_token"] for answer in answers}) == 1
        assert len(provider.forms) == 2


async def test_handlers_at_once_renew_the_providers_token_once(provider, redis):
    provider.answer = {"expires_in": 30}
    async with workers(provider, redis) as pair:
        tokens = await pair[0].sign_in()
        provider.answer = {"expires_in": 3600}
        racers = [partial(worker.upstream_token, tokens) for worker in pair * 3]
        assert await together(*racers) == provider.access_tokens[1:] * 6


async def test_revocation_reaches_every_worker(provider, redis):
    async with workers(provider, redis) as (one, other):
        for kind in "access_token", "refresh_token":
            tokens = await one.sign_in()
            assert await other.status(tokens) == 200
            for token in "unknown", tokens[kind]:
                form = {"token": token, "client_id": one.client_id}
                assert (await one.post("/oauth/revoke", data=form)).status_code == 200
            with anyio.fail_after(PATIENCE):
                while await other.status(tokens) != 401:
                    await anyio.sleep(0.01)
            assert error_of(await other.refresh(tokens)) == "invalid_grant"


async def test_without_the_store_known_tokens_go_on(provider, redis):
    async with workers(provider, redis) as (one, other):
        tokens = await one.sign_in()
        assert await one.status(tokens) == 200
        redis.stop()
        assert await one.status(tokens) == 200
        assert await other.status(tokens) == 503
        assert (await one.refresh(tokens)).status_code == 503


async def test_known_tokens_are_checked_again_once_the_store_is_back(provider, redis):
    async with workers(provider, redis) as (one, _):
        tokens = await one.sign_in()
        assert await one.status(tokens) == 200
        redis.stop()
        redis.start()  # with no grant in it
        with anyio.fail_after(PATIENCE):
            while await one.status(tokens) != 401:
                await anyio.sleep(0.01)


async def test_a_worker_without_the_providers_keys_spends_no_refresh_token(
    provider, redis, monkeypatch
):
    monkeypatch.setattr(issuer_keys, "FETCH_PAUSE", 0)
    async with workers(provider, redis) as (one, other):
        tokens = await one.sign_in()
        keys = provider.documents.pop(KEYS)
        assert (await other.refresh(tokens)).status_code == 503
        provider.documents[KEYS] = keys
        assert (await other.refresh(tokens)).status_code == 200


async def test_an_sqlite_store_needs_no_state_key(provider, tmp_path):
    def started():
        options = {"store_url": f"sqlite:///{tmp_path / 'store.db'}", "state_key": None}
        return serving(provider, login_at(provider.url), **options)

    async with started() as visitor:
        tokens, client_id = await visitor.sign_in(), visitor.client_id
    async with started() as one, started() as other:
        assert await one.upstream_token(tokens) == provider.access_tokens[-1]
        assert (
            await one.status(await other.refreshed(tokens, client_id=client_id)) == 200
        )


async def test_a_grant_outlasts_a_restart_and_a_new_key(provider, redis):
    def started(*keys):
        login = login_at(provider.url)
        return serving(provider, login, store_url=redis.url, state_key=keys)

    async with started(STATE_KEY) as visitor:
        tokens, client_id = await visitor.sign_in(), visitor.client_id
    async with started(STATE_KEY.upper(), STATE_KEY) as visitor:
        assert await visitor.status(tokens) == 200
        tokens = await visitor.refreshed(tokens, client_id=client_id)
    async with started(STATE_KEY.upper()) as visitor:
        assert await visitor.upstream_token(tokens) == provider.access_tokens[-1]
        refused = await visitor.refresh(tokens, client_id=client_id)
        assert error_of(refused) == "invalid_client"


async def test_a_change_of_provider_ends_its_grants(provider, redis):
    async with serving(
        provider, login_at(provider.url), store_url=redis.url
    ) as visitor:
        tokens = await visitor.sign_in()
    github = login_at("github", github_url=provider.url + "/elsewhere")
    async with serving(provider, github, store_url=redis.url) as visitor:
        assert await visitor.status(tokens) == 401
