"""`Client` against a real arbormcp server, on each transport and in each era."""

import asyncio
from contextlib import suppress
from uuid import uuid4

import anyio
import pytest

from arbormcp import Client, Declined, Error, Remote, RPCError
from arbormcp._client.connection import connect
from arbormcp._loops.current import being_cancelled
from arbormcp.client import Change, ConnectionFailed
from arbormcp.content import Image, Message, Text
from tests.support import GROWING_LIMITS, KEY, MODERN

pytestmark = pytest.mark.anyio

LEGACY = "2025-11-25"
both_eras = pytest.mark.parametrize("revision", [MODERN, LEGACY])


async def count(client, event):
    result = await client.call_tool("happened", {"event": event}, timeout=30)
    return int(result.text)


async def check_features(client):
    assert client.server_info == {"name": "upstream", "version": "3.0"}
    assert client.instructions == "Be brief."
    assert "tools" in client.capabilities
    # Before any listing, so that the client has to find out about the header.
    region = "Zürich\nX: y"
    assert (await client.call_tool("route", {"region": region})).text == region
    assert (await client.list_tools())[0].name == "echo"
    text = "é\u2028\n" * 100_000
    assert (await client.call_tool("echo", {"text": text})).text == text
    picture = await client.call_tool("picture")
    assert picture.content == [Image(b"\x00\xff", "image/png")]
    assert (await client.read_resource("note://a"))[0].text == "about a"
    prompt = await client.get_prompt("greet", {"name": "Ada"})
    assert prompt.messages == [Message("user", Text("Greet Ada."))]

    failed = await client.call_tool("fail")
    assert (failed.is_error, failed.text) == (True, "Sorry.")
    with pytest.raises(RPCError) as refused:
        await client.call_tool("fail", {"code": 77})
    assert (refused.value.code, refused.value.data) == (77, {"why": [1]})


async def check_each_caller_hears_its_own(client):
    async def one(label):
        heard = []
        result = await client.call_tool(
            "work", {"label": label}, on_progress=heard.append
        )
        assert result.text == label
        assert heard == [(1, 2, label), (2, 2, label)]

    async with anyio.create_task_group() as group:
        for number in range(30):
            group.start_soon(one, str(number))

    logs = []
    await client.call_tool("work", {"label": "x"}, on_log=logs.append)
    assert logs == [("debug", "details of x"), ("warning", "careful with x")]


async def check_stopping(client):
    late, left = uuid4().hex, uuid4().hex
    with pytest.raises(TimeoutError, match=r"0\.5 s"):
        await client.call_tool("wait", {"label": late}, timeout=0.5)
    async with anyio.create_task_group() as group:
        group.start_soon(client.call_tool, "wait", {"label": left})
        await count(client, f"{left} began")
        group.cancel_scope.cancel()
    assert await count(client, f"{left} cancelled") == 1
    with pytest.raises(ZeroDivisionError):
        await client.call_tool("work", on_progress=lambda progress: 1 / 0)


async def check_changes(client):
    async with client.listen(["note://a"]) as changes:
        async with client.listen(["note://a"], lists=False):
            pass  # Its end must not end the other's subscription.
        await client.call_tool("change", {"uri": "note://b"})
        await client.call_tool("change", {"uri": "note://a"})
        assert await anext(changes) == Change("resource", "note://a")
        await client.call_tool("change")
        assert await anext(changes) == Change("prompts")


@both_eras
async def test_everything(remote, revision):
    answers = [True, {"name": "tea"}, "Hello", ["file:///home"], Declined()]
    async with Client(remote, revision=revision, answers=answers) as client:
        assert client.revision == revision
        await check_features(client)
        await check_each_caller_hears_its_own(client)
        await check_stopping(client)
        await check_changes(client)

        result = await client.call_tool("interview")
        assert result.text == "Order(name='tea', count=1) Hello file:///home"
        assert "declined" in (await client.call_tool("interview")).text
        with pytest.raises(Error, match=r"No scripted answer .* Ready\?"):
            await client.call_tool("interview")


@both_eras
async def test_questions_overlap_and_do_not_use_up_the_time(remote, revision):
    asked = []
    all_asked = anyio.Event()

    async def answer(question):
        asked.append(question["message"])
        if len(asked) == 5:
            all_asked.set()
        await all_asked.wait()
        if question["message"] == "slow":
            await anyio.sleep(limit + 0.2)
        return question["message"].upper()

    async def one(question, timeout=None):
        result = await client.call_tool("ask", {"question": question}, timeout=timeout)
        assert result.text == question.upper()

    async with Client(remote, revision=revision, answers=answer) as client:
        async with anyio.create_task_group() as group:
            for question in "abcde":
                group.start_soon(one, question)
        for limit in GROWING_LIMITS:
            with suppress(TimeoutError):
                await one("slow", timeout=limit)
                return
    pytest.fail("The time to answer was counted.")


@both_eras
async def test_no_answer_is_no_consent(url, revision):
    async with Client(
        url, auth=KEY, revision=revision, answers=lambda _: None
    ) as client:
        assert "dismissed" in (await client.call_tool("interview")).text


@pytest.mark.parametrize("answer", ["no", "", 0])
async def test_only_a_clear_yes_confirms(url, answer):
    async with Client(url, auth=KEY, answers=[answer]) as client:
        with pytest.raises(Error, match=r"True or False to: Ready\?"):
            await client.call_tool("interview")


@both_eras
async def test_the_clients_own_log_handler_and_level(url, revision):
    logs = []
    options = {"on_log": logs.append, "log_level": "info", "revision": revision}
    async with Client(url, auth=KEY, **options) as client:
        await client.call_tool("work", {"label": "x"})
    assert logs == [("warning", "careful with x")]


async def test_tasks(url):
    kept, dropped, late = uuid4().hex, uuid4().hex, uuid4().hex
    async with Client(url, auth=KEY, answers=["Ada"]) as client:
        assert client.revision == MODERN
        result = await client.call_tool("job", {"label": "a", "asks": True})
        assert result.text == "Ada"
        inline = await client.start_task("echo", {"text": "now"})
        assert (inline.id, (await inline.result()).text) == (None, "now")

        async with anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "job", {"label": late, "seconds": 60})
            await count(client, f"{late} began")
            await client.list_tools()
            group.cancel_scope.cancel()
        assert await count(client, f"{late} cancelled") == 1

        task = await client.start_task("job", {"label": dropped, "seconds": 60})
        with pytest.raises(TimeoutError):
            await task.result(timeout=0.05)
        assert await task.status() == "working"
        raw = await client.request("tasks/get", {"taskId": task.id})
        assert raw["status"] == "working"
        await task.cancel()
        with pytest.raises(Error, match="cancelled"):
            await task.result()
        task = await client.start_task("job", {"label": kept, "seconds": 0.1})
    async with Client(url, auth=KEY) as client:
        assert (await client.task(task.id).result()).text == kept


@both_eras
async def test_another_task_may_leave_and_open_calls_fail(remote, revision):
    label = uuid4().hex
    client = Client(remote, revision=revision)
    async with anyio.create_task_group() as group:
        group.start_soon(client.__aenter__)

    async def call():
        with pytest.raises(ConnectionFailed, match="was closed") as failed:
            await client.call_tool("wait", {"label": label})
        assert failed.value.may_have_run

    async with anyio.create_task_group() as group:
        group.start_soon(call)
        await count(client, f"{label} began")
        await client.__aexit__(None, None, None)
    with pytest.raises(Error, match="async with"):
        await client.list_tools()


@both_eras
async def test_a_time_out_waits_for_a_callbacks_shield(url, revision):
    steps = []

    async def slow(progress):
        steps.append("began")
        with anyio.CancelScope(shield=True):
            await anyio.sleep(limit + 0.3)
            steps.append("saved")
        await anyio.sleep(30)
        steps.append("went on")

    async with Client(Remote(url, auth=KEY, revision=revision)) as client:
        for limit in GROWING_LIMITS:
            with pytest.raises(TimeoutError):
                await client.call_tool("work", on_progress=slow, timeout=limit)
            if steps:
                break
        assert steps == ["began", "saved"]
        assert not being_cancelled()
        assert (await client.call_tool("echo", {"text": "next"})).text == "next"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_cancellation_is_not_lost_in_a_failure_of_the_same_moment(url):
    label = uuid4().hex
    params = {"name": "wait", "arguments": {"label": label}}
    async with connect(Remote(url, auth=KEY)) as one, Client(url, auth=KEY) as other:
        call = asyncio.create_task(one.request("tools/call", params))
        await count(other, f"{label} began")
        one.close()
        call.cancel()
        await asyncio.wait([call])
    assert call.cancelled()
