"""The approval page under `Login`: a link that only the caller can open."""

import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from arbormcp import Client, Remote
from tests.approval.rig import (
    BOOKING,
    Person,
    link_in,
    text_in,
    under_login,
    until_finished,
    visible,
)
from tests.support import call, free_port, legacy, request, wait_until
from tests.support.fleet import TASKS, round_robin

REFUND = {"order": "A-17"}


@pytest.fixture
def start(desktop, provider):
    """Starts workers, the first at the public address, and signs Ada in."""
    with ExitStack() as stack:

        def start(count=1, **env):
            ports = [free_port() for _ in range(count)]
            webs = stack.enter_context(under_login(desktop, provider, ports, **env))
            bases = [f"http://127.0.0.1:{port}" for port in ports]
            ada = stack.enter_context(Person("ada", bases[0], provider))
            return SimpleNamespace(webs=webs, bases=bases, ada=ada)

        yield start


def test_only_the_caller_can_answer_and_only_once(
    start, desktop, provider, browser, backend
):
    site = start(MCP_BACKEND=backend)
    ada = site.ada
    link = link_in(ada.call("refund", **REFUND))
    assert link_in(ada.call("refund", **REFUND)) == link

    # All that the model has: the link, and perhaps even the client's token.
    token = {"authorization": f"Bearer {ada.token}"}
    assert "A-17" not in browser.get(link, headers=token).text
    assert browser.press("approve", link, **token).status_code == 400
    with Person("bob", site.bases[0], provider) as bob:
        page = bob.open(link)
        assert page.status_code == 403 and "A-17" not in page.text
        assert bob.press("approve", link).status_code == 403
        assert link_in(bob.call("refund", **REFUND)) != link

        page = ada.open(link)
        assert 'order"A-17"' in visible(page)
        assert page.headers["x-frame-options"] == "DENY"
        assert ada.press("approve", link, origin="http://127.0.0.1:1").is_error
        assert desktop.done() == []
        assert "Approved" in ada.press("approve", link).text
        assert ada.press("approve", link).status_code == 410

        assert link_in(bob.call("refund", **REFUND))
    assert link_in(ada.call("refund", **REFUND, amount=500)) != link
    assert text_in(ada.collect("refund", **REFUND)) == "Refunded A-17."
    assert link_in(ada.call("refund", **REFUND)) != link
    assert ada.press("approve", link).status_code == 410
    assert desktop.done() == [["refund", "A-17", 5]]
    assert desktop.opened() == []


@pytest.mark.parametrize("strips", [False, True])
def test_the_page_below_a_path_prefix(desktop, provider, strips):
    port = free_port()
    with round_robin(port, prefix="/shop", strips=strips) as public:
        base = f"http://127.0.0.1:{public}/shop"
        with (
            under_login(desktop, provider, [port], MCP_LOGIN_RESOURCE=f"{base}/mcp"),
            Person("ada", base, provider) as ada,
            Person("bob", base, provider) as bob,
        ):
            link = link_in(ada.call("refund", **REFUND))
            assert f'href="{base}/oauth/pages/' in bob.open(link).text
            page = ada.open(link)
            assert page.url == link and "action=" not in page.text
            assert "Approved" in ada.press("approve", link).text
            assert text_in(ada.collect("refund", **REFUND)) == "Refunded A-17."


def test_a_form_is_taken_for_as_long_as_its_question_is_open(start, desktop, tmp_path):
    clock = tmp_path / "clock"
    clock.touch()
    ada = start(DESK_CLOCK=clock).ada
    link = link_in(ada.call("refund", **REFUND))
    ada.open(link)
    [cookie] = [one for one in ada.cookies.jar if one.name == "arbormcp-visitor"]
    assert cookie.expires > time.time() + 15 * 60
    clock.write_text(str(14 * 60))
    assert ada.get(link).is_redirect  # To see it again takes another sign-in.
    assert "Approved" in ada.press("approve", link).text
    wait_until(desktop.done)


@pytest.mark.parametrize("wait", ["600", "inf"])
def test_the_link_comes_at_once(start, wait):
    ada = start(MCP_TASK_WAIT=wait).ada
    for name, arguments in ("refund", REFUND), ("rebuild", {}):
        link = link_in(ada.call(name, **arguments))
        ada.open(link)
        ada.press("deny", link)
        assert text_in(ada.collect(name, **arguments)) == "The user declined."


def test_an_expired_page_is_refused(start, desktop):
    ada = start(MCP_ANSWER_TIMEOUT=0.5).ada
    link = link_in(ada.call("refund", **REFUND))
    assert "MCP_ANSWER_TIMEOUT" in text_in(ada.collect("refund", **REFUND))
    assert ada.open(link).status_code == 410
    assert ada.press("approve", link).status_code == 410
    assert desktop.done() == []


def test_any_worker_serves_the_page_and_the_result(start, desktop, redis):
    site = start(2, MCP_STORE_URL=redis.url)
    ada, (first, second) = site.ada, site.bases
    link = link_in(ada.call("book", second, hotel="Ritz"))
    assert link.startswith(first)
    assert link_in(ada.call("book", first, hotel="Ritz")) == link
    assert "Book a room at Ritz?" in visible(ada.open(link))
    page = ada.press("approve", link, BOOKING | {"name": "Zoë", "code": "x"})
    assert page.status_code == 400 and 'value="Zoë"' in page.text
    assert "Approved" in ada.press("approve", link, BOOKING | {"name": "Zoë"}).text
    assert ada.press("deny", link).status_code == 410
    assert (
        ada.collect("book", first, hotel="Ritz")["structuredContent"]["name"] == "Zoë"
    )
    assert ada.open(link).status_code == 410


def test_workers_share_pages_through_a_file(start, desktop, tmp_path):
    ada = start(MCP_WORKERS=2, MCP_STORE_URL=f"sqlite:///{tmp_path}/store.db").ada
    ada.headers["connection"] = "close"  # So that any worker may get each request.
    for name in "abcde":
        link = link_in(ada.call("erase", name=name))
        assert f"Erase {name}?" in visible(ada.open(link))
        assert "Approved" in ada.press("approve", link).text
        assert text_in(ada.collect("erase", name=name)) == "Erased."
    assert len(desktop.done()) == 5


def test_a_client_with_a_session_gets_a_link(start, backend):
    site = start(MCP_BACKEND=backend)
    ada, web = site.ada, site.webs[0]
    web.headers["authorization"] = f"Bearer {ada.token}"
    message = legacy("tools/call", {"name": "refund", "arguments": REFUND})
    link = link_in(web.ask(message, web.session()).json()["result"])
    ada.open(link)
    ada.press("approve", link)
    # In another session, as hosts that connect for each call have it.
    result = until_finished(lambda: web.ask(message, web.session()).json()["result"])
    assert text_in(result) == "Refunded A-17."


def test_questions_that_come_at_once_get_their_links_in_turn(start):
    site = start()
    ada, web = site.ada, site.webs[0]
    web.headers["authorization"] = f"Bearer {ada.token}"
    message, session = legacy("tools/call", {"name": "survey"}), web.session()

    def survey():
        return web.ask(message, session).json()["result"]

    for answer in "first", "second":
        ada.open(link := link_in(survey()))
        assert "Approved" in ada.press("approve", link, {"value": answer}).text
    answers = until_finished(survey)["structuredContent"]["result"]
    assert answers == ["first", "second"]


@pytest.mark.parametrize(("signal", "status"), [("terminate", 410), ("kill", 503)])
def test_nothing_is_approved_once_the_calls_worker_has_gone(
    start, desktop, redis, signal, status
):
    site = start(2, MCP_STORE_URL=redis.url)
    ada, child = site.ada, site.webs[1].child
    link = link_in(ada.call("refund", site.bases[1], **REFUND))
    assert ada.open(link).status_code == 200
    getattr(child.process, signal)()
    child.wait()
    assert ada.press("approve", link).status_code == status
    assert desktop.done() == []


def test_a_task_gives_the_link_in_its_status(start, desktop):
    ada, only_tasks = start().ada, {"extensions": TASKS["extensions"]}
    task = ada.send_message(call("rebuild", capabilities=only_tasks)).json()["result"]
    poll = request("tasks/get", {"taskId": task["taskId"]}, capabilities=only_tasks)

    def polled(member):
        return wait_until(lambda: ada.send_message(poll).json()["result"].get(member))

    (link,) = (word for word in polled("statusMessage").split() if "://" in word)
    ada.open(link)
    ada.press("approve", link)
    assert text_in(polled("result")) == "Rebuilt."


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-11-25"])
def test_a_mounted_servers_question_gets_a_link(start, desktop, revision):
    ada = start(DESK_BEHIND_GATEWAY=revision).ada
    link = link_in(ada.call("erase", name="all"))
    assert "Erase all?" in visible(ada.open(link))
    ada.press("approve", link)
    assert text_in(ada.collect("erase", name="all")) == "Erased."
    assert desktop.done() == [["erase", "all"]]
    assert desktop.opened() == []


@pytest.mark.anyio
async def test_our_client_shows_the_link(start):
    site = start()
    async with Client(Remote(site.webs[0].url, auth=site.ada.token)) as client:
        result = await client.call_tool("refund", REFUND)
    assert result.is_error and f"{site.bases[0]}/" in result.text


def test_a_worker_that_starts_later_gives_the_result(desktop, provider, redis):
    ports = free_port(), free_port()
    first, second = (f"http://127.0.0.1:{port}" for port in ports)
    store = {"MCP_STORE_URL": redis.url}
    with (
        under_login(desktop, provider, ports[:1], **store),
        Person("ada", first, provider) as ada,
    ):
        link = link_in(ada.call("erase", name="all"))
        ada.open(link)
        ada.press("approve", link)
        wait_until(desktop.done)
        with under_login(desktop, provider, ports[1:], ports[0], **store):
            assert text_in(ada.collect("erase", second, name="all")) == "Erased."


def test_those_who_get_no_link_are_refused(start):
    site = start()
    with_key = site.webs[0].ask(call("refund", REFUND)).json()["result"]
    assert "cannot be asked" in text_in(with_key)
    prompt = request("prompts/get", {"name": "letter", "arguments": {"to": "Bo"}})
    assert site.ada.send_message(prompt).json()["error"]["code"] == -32021

    ada = start(MCP_APPROVAL_PAGE="false").ada
    assert "cannot be asked" in text_in(ada.call("refund", **REFUND))
