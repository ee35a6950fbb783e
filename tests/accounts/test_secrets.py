"""`CallerSecret`, through two workers that share a store."""

import json

import anyio
import pytest

from arbormcp import Client, Declined
from tests.accounts.rig import link_in
from tests.gateway.rig import (
    LEGACY,
    MODERN,
    is_running,
    pid_of,
    said,
    tool_names,
)
from tests.support import KEY, PATIENCE, until

pytestmark = pytest.mark.anyio


async def test_each_person_has_their_own_in_every_place(ann, bob):
    async with ann.app() as app:
        assert {"notes_connect", "backwards", "api_key"} <= {*await tool_names(app)}
        links = [
            link_in(await app.call_tool(one)) for one in ("api_key", "notes_calls")
        ]
    for link in links:
        assert "From &lt;Settings&gt;" in ann.open(link).text
    assert "Connected." in (await ann.enter("ann's own 1")).text
    await bob.enter("bob's own 2")

    for worker in 0, 1:
        for person, secret in (ann, "ann's own 1"), (bob, "bob's own 2"):
            async with person.app(worker) as app:
                assert "notes_connect" not in await tool_names(app)
                assert (await said(app, "notes_environment"))["TOKEN"] == secret
                assert (await app.call_tool("backwards")).text == secret[::-1]
                assert secret[::-1] in (await app.call_tool("api_key")).text


async def test_it_is_never_an_argument(ann):
    await ann.enter("the real one")
    async with ann.app() as app:
        (tool,) = (one for one in await app.list_tools() if one.name == "bare")
        assert not tool.input_schema.get("properties")
        assert (await app.call_tool("bare")).text == "true"


async def test_only_the_caller_can_use_the_link(ann, bob):
    link = await ann.link_for("backwards")
    page = bob.open(link)
    assert page.status_code == 403 and "NOTES_TOKEN" not in page.text
    form = {"account": "secret:NOTES_TOKEN", "do": "connect", "secret": "from bob"}
    assert bob.post(link, data=form).status_code == 403
    ann.open(link)
    elsewhere = {"origin": "https://elsewhere.example"}
    assert ann.post(link, data=form, headers=elsewhere).status_code == 403
    assert ann.post(link, data=form | {"account": "secret:ANY"}).status_code == 400
    assert "You have none" in ann.open().text and "You have none" in bob.open().text


@pytest.mark.parametrize("revision", [MODERN, LEGACY])
@pytest.mark.parametrize("tool", ["backwards", "api_key", "notes_connect"])
async def test_a_client_that_opens_pages_is_asked(ann, revision, tool):
    """It agrees at once, and the person finishes while the call waits."""

    def enter(link):
        ann.press(ann.open(link), "NOTES_TOKEN", secret="terces ym")

    def answer(question):
        group.start_soon(anyio.to_thread.run_sync, enter, question["url"])
        return True

    async with (
        anyio.create_task_group() as group,
        ann.app(revision=revision, answers=answer) as app,
    ):
        result = await app.call_tool(tool)
    assert not result.is_error
    assert ("is connected" if tool == "notes_connect" else "my secret") in result.text


async def test_declining_the_question_runs_nothing(ann):
    async with ann.app(answers=[Declined()]) as app:
        assert (await app.call_tool("backwards")).is_error


async def test_a_servers_secrets_are_asked_for_together(ann):
    page = ann.open(await ann.link_for("db_connect"))
    page = ann.press(page, "DB_USER", secret="ann-at-db")
    assert "There is more to connect" in page.text and "NOTES_TOKEN" not in page.text
    assert "Connected." in ann.press(page, "DB_PASSWORD", secret="let me in").text
    async with ann.app() as app:
        assert (await said(app, "db_environment"))["PASSWORD"] == "let me in"


@pytest.mark.parametrize(
    "pasted", ["  a b-c\n", "a b-c\r\n", "\ufeffa b-c\u00a0", "\ta b-c\u200b \n\n"]
)
async def test_what_surrounds_a_pasted_secret_is_dropped(ann, pasted):
    await ann.enter(pasted)
    async with ann.app() as app:
        assert (await app.call_tool("backwards")).text == "c-b a"


@pytest.mark.parametrize(
    ("pasted", "cause"),
    [
        ("first-half\nsecond-half", "line break"),
        ("first-half\0", "invisible"),
        (" \n", "empty"),
        ("first-half" * 2000, "16,384"),
    ],
    ids=["newline", "nul", "blank", "long"],
)
async def test_a_bad_paste_is_refused_and_the_old_one_stays(ann, pasted, cause):
    page = ann.press(await ann.enter("ytrap"), "NOTES_TOKEN", secret=pasted)
    assert page.status_code == 400 and cause in page.text
    assert "first-half" not in page.text and "Replace" in page.text
    async with ann.app() as app:
        assert (await app.call_tool("backwards")).text == "party"


async def test_a_change_ends_that_connection_in_every_worker(ann, bob):
    await ann.enter("the first")
    await bob.enter("another's")
    page = ann.open(await ann.link_for("db_connect"))
    ann.press(ann.press(page, "DB_USER", secret="u"), "DB_PASSWORD", secret="p")
    async with ann.app(0) as one, ann.app(1) as other, bob.app(1) as bobs:
        apps = one, other
        untouched = [await pid_of(bobs, "notes_calls"), await pid_of(one, "db_calls")]
        pids = [await pid_of(app, "notes_calls") for app in apps]
        ann.press(ann.open(), "NOTES_TOKEN", secret="the second")
        await until(lambda: not any(map(is_running, pids)))
        for app in apps:
            assert (await said(app, "notes_environment"))["TOKEN"] == "the second"

        pids = [await pid_of(app, "notes_calls") for app in apps]
        assert "NOTES_TOKEN" not in ann.press(ann.open(), "NOTES_TOKEN", "remove").text
        await until(lambda: not any(map(is_running, pids)))
        for app in apps:
            assert link_in(await app.call_tool("notes_calls"))
            assert link_in(await app.call_tool("backwards"))
        assert all(map(is_running, untouched))


@pytest.mark.parametrize("revision", [MODERN, LEGACY])
async def test_the_persons_list_changes(ann, revision):
    async def next_list():
        with anyio.fail_after(PATIENCE):
            async for change in changes:
                if change.kind == "tools":
                    return await tool_names(app)

    async def lists(tool):
        return tool in await next_list()

    async with ann.app(1, revision=revision) as app, app.listen() as changes:
        assert "notes_connect" in await tool_names(app)
        page = await ann.enter("a secret")
        await until(lambda: lists("notes_calls"))
        ann.press(page, "NOTES_TOKEN", "remove")
        await until(lambda: lists("notes_connect"))


async def test_a_stream_that_follows_the_old_connection_ends(ann):
    page = await ann.enter("the first")
    async with ann.app() as app, app.listen(["notes://n"], lists=False) as changes:
        ann.press(page, "NOTES_TOKEN", secret="the second")
        with anyio.fail_after(PATIENCE):
            assert [change async for change in changes] == []


async def test_it_cannot_be_an_option_of_a_command(ann):
    async def is_listed():
        return "wordy_calls" in await tool_names(app)

    page = ann.open(await ann.link_for("wordy_connect"))
    page = ann.press(page, "WORD", secret="--dangerous")
    async with ann.app() as app:
        assert "as a flag does" in (await app.call_tool("wordy_calls")).text
        ann.press(page, "WORD", secret="harmless")
        await until(is_listed)


async def test_a_mistyped_secret_leaves_a_way_to_mend_it(site, ann):
    async def is_listed():
        return "keyed_pay" in await tool_names(app)

    site.bank.valid.add("the-right-key")
    page = ann.open(await ann.link_for("keyed_connect"))
    ann.press(page, "BANK_KEY", secret="the-rihgt-key")
    async with ann.app() as app:
        assert "keyed_connect" in await tool_names(app)
        result = await app.call_tool("keyed_connect")
        assert "401" in result.text and "rihgt" not in result.text
        page = ann.open(link_in(result))
        ann.press(page, "BANK_KEY", secret="the-right-key")
        await until(is_listed)
        assert "keyed_connect" not in await tool_names(app)


async def test_a_key_is_told_that_it_cannot_connect(site):
    async with Client(site.workers[0].url, auth=KEY) as app:
        for tool in "backwards", "notes_calls":
            assert "needs a person" in (await app.call_tool(tool)).text


async def test_it_is_audited_and_written_nowhere(site, ann):
    secrets = "plain-looking-1234", "harmless words 5678"
    await ann.enter(secrets[0])
    ann.press(ann.open(await ann.link_for("crash")), "OTHER", secret=secrets[1])
    async with ann.app() as app:
        assert (await said(app, "notes_environment"))["TOKEN"] == secrets[0]
        error = (await app.call_tool("crash")).text
    site.workers[0].child.logged("It was refused with [REDACTED]")
    ann.press(ann.open(), "OTHER", "remove")

    def events():
        lines = (site.folder / "audit.log").read_text().splitlines()
        own = [json.loads(line) for line in lines if f'#{ann.name}"' in line]
        return {
            (one["name"], one["detail"]) for one in own if one["method"] == "account"
        }

    await until(lambda: len(events()) == 3)
    assert ("OTHER", "Removed.") in events()
    everything = "".join([site.written(), error, *ann.pages])
    assert "notes_environment" in (site.folder / "trace.log").read_text()
    assert not any(secret in everything for secret in secrets)
