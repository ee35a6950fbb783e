"""`CallerLogin`, through two workers, to a server on the official SDK."""

import re

import anyio
import pytest

from tests.accounts.rig import Person, link_in, new_site
from tests.gateway.rig import tool_names
from tests.support import until

pytestmark = pytest.mark.anyio


async def whoami(person, worker=0):
    async with person.app(worker) as app:
        return (await app.call_tool("tracker_whoami")).text


async def is_asked_to_connect(person):
    async with person.app(0) as one, person.app(1) as other:
        return all(["tracker_connect" in await tool_names(app) for app in (one, other)])


async def test_each_person_signs_in_as_themselves(site, ann, bob):
    assert "Connected." in (await ann.connect_tracker()).text
    registered = site.tracker_state()["registered"]
    assert await is_asked_to_connect(bob)
    await bob.connect_tracker()
    for worker in 0, 1:
        for person in ann, bob:
            assert await whoami(person, worker) == f"{person.name}@tracker"
    state = site.tracker_state()
    assert state["registered"] == registered
    everything = "".join([site.written(), *ann.pages, *bob.pages])
    assert not any(token in everything for token in state["issued"])


@pytest.mark.parametrize("strips", [False, True])
async def test_accounts_are_connected_below_a_path_prefix(provider, tmp_path, strips):
    with (
        new_site(tmp_path, prefix="/shop", strips=strips) as site,
        Person(site, provider, "ann") as ann,
    ):
        site.start(provider.url)
        ann.sign_in()
        assert "Connected." in (await ann.connect_tracker()).text
        await ann.enter("a secret")
        assert await whoami(ann) == "ann@tracker"
        async with ann.app() as app:
            assert (await app.call_tool("backwards")).text == "terces a"
        ann.press(ann.open(), "tracker", do="remove")
        await until(lambda: is_asked_to_connect(ann))
    assert not re.search('(href|action)="/(?!shop/)', "".join(ann.pages))


async def test_one_persons_way_back_is_of_no_use_to_another(site, ann, bob):
    page = ann.open(await ann.link_for("tracker_connect"))
    back = ann.sign_in_at_tracker(page, "ann", until=site.origin).headers["location"]
    bob.press(bob.open(await bob.link_for("tracker_connect")), "tracker")
    assert bob.open(back).status_code == 400
    assert await is_asked_to_connect(bob)
    assert ann.open(back).status_code == 200 and await whoami(ann) == "ann"
    assert ann.open(back).status_code == 400 and await whoami(ann) == "ann"


async def test_a_refusal_can_be_followed_by_another_try(ann):
    page = ann.sign_in_at_tracker(ann.open(await ann.link_for("tracker_connect")), "")
    assert "access_denied" in page.text and await is_asked_to_connect(ann)
    ann.sign_in_at_tracker(page, "ann")
    assert await whoami(ann) == "ann"


async def test_workers_that_race_renew_once(site, ann):
    await ann.connect_tracker()
    account, answers = f"{ann.name}@tracker", []

    async def ask(app):
        answers.append((await app.call_tool("tracker_whoami")).text)

    async with ann.app(0) as one, ann.app(1) as other:
        await ask(one), await ask(other)
        site.tracker_state(expire=account)
        async with anyio.create_task_group() as group:
            for app in [one, other] * 4:
                group.start_soon(ask, app)
    assert answers == [account] * 10
    assert site.tracker_state()["refreshed"].count(account) == 1


async def test_a_token_is_renewed_when_it_is_due(site, ann):
    account = f"{ann.name}@tracker"
    site.tracker_state(lifetime=1)
    await ann.connect_tracker()
    site.tracker_state(lifetime=3600)

    async def is_renewed():
        assert await whoami(ann) == account
        return account in site.tracker_state()["refreshed"]

    await until(is_renewed)


async def test_a_sign_in_that_the_server_has_ended_gives_a_link(site, ann):
    await ann.connect_tracker()
    account = f"{ann.name}@tracker"
    async with ann.app() as app:
        assert (await app.call_tool("tracker_whoami")).text == account
        site.tracker_state(expire=account, ban=account)
        result = await app.call_tool("tracker_whoami")
    assert "did not run" in result.text
    await until(lambda: is_asked_to_connect(ann))
    page = ann.open(link_in(result))
    assert "The sign-in has ended" in page.text
    ann.sign_in_at_tracker(page, "again")
    assert await whoami(ann) == "again"


async def test_removing_it_revokes_it(site, ann, bob):
    await ann.connect_tracker(), await bob.connect_tracker()
    assert await whoami(ann, 1) == f"{ann.name}@tracker"
    page = ann.press(ann.open(), "tracker", "remove")
    assert "Removed.<" in page.text
    assert site.tracker_state()["revoked"][-1] == f"{ann.name}@tracker"
    await until(lambda: is_asked_to_connect(ann))
    assert await whoami(bob) == f"{bob.name}@tracker"


async def test_an_issuer_that_has_forgotten_the_client_gets_another(site, ann, bob):
    await bob.connect_tracker()
    site.tracker_state(forget_clients=True)
    page = ann.open(await ann.link_for("tracker_connect"))
    assert ann.press(page, "tracker").status_code == 400  # The issuer's own page.
    ann.sign_in_at_tracker(page, "ann")
    assert await whoami(ann) == "ann"


@pytest.fixture
def bank(site):
    """A scripted server, at which the gateway has a client id and a secret."""
    site.bank.__init__()
    return site.bank


async def connect_bank(person):
    return person.press(person.open(await person.link_for("bank_connect")), "bank")


async def test_a_client_that_is_registered_already(site, bank, ann):
    assert "Connected." in (await connect_bank(ann)).text
    assert bank.registrations == 0
    assert bank.forms[0]["redirect_uri"] == f"{site.origin}/oauth/pages/accounts/bank"
    assert "the client's secret" not in site.written()


async def test_an_issuer_that_is_down_connects_nothing_and_ends_nothing(bank, ann):
    bank.is_down = True
    page = await connect_bank(ann)
    assert page.status_code == 502 and "Nothing was connected" in page.text

    bank.is_down, bank.lifetime = False, 0.001
    ann.press(page, "bank")
    bank.is_down, bank.lifetime = True, 3600
    async with ann.app() as app:
        assert (await app.call_tool("bank_pay")).text == "done"
        bank.revoke("access")
        assert "503" in (await app.call_tool("bank_pay")).text
        bank.is_down = False
        assert (await app.call_tool("bank_pay")).text == "done"


async def test_a_wrong_client_secret_ends_nobodys_sign_in(bank, ann):
    await connect_bank(ann)
    async with ann.app() as app:
        assert (await app.call_tool("bank_pay")).text == "done"
        bank.valid, valid = set(), bank.valid
        bank.refresh_error = "invalid_client"
        assert "invalid_client" in (await app.call_tool("bank_pay")).text
        bank.valid = valid
        assert (await app.call_tool("bank_pay")).text == "done"


async def test_a_server_that_wants_more_scopes_names_the_page(bank, ann):
    async def pays():
        return (await app.call_tool("bank_pay")).text == "done"

    await connect_bank(ann)
    bank.needed, bank.allowed = "write", {"read", "write"}
    async with ann.app() as app:
        page = ann.open(link_in(await app.call_tool("bank_pay")))
        assert "more permissions: write" in page.text
        ann.press(page, "bank")
        await until(pays)
    assert bank.scopes == {"read", "write"}


async def test_offline_access_is_asked_for_and_done_without(bank, ann):
    bank.metadata, bank.refuses_offline = {"scopes_supported": ["offline_access"]}, True
    assert "Connected." in (await connect_bank(ann)).text
    assert bank.sign_ins == 2
