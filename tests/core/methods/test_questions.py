"""One handler asks in the same way in both eras."""

import asyncio

import anyio
import pytest

from arbormcp import Context, Declined, RPCError
from arbormcp.content import Image, Message
from arbormcp.testing import Client
from tests.core.methods.server import Reason
from tests.core.methods.wire import (
    ASKABLE,
    SERVER,
    accept,
    again,
    code_of,
    old_call,
    send,
)
from tests.support import (
    Child,
    call,
    events,
    initialize,
    notification,
    request,
    text_of,
)

pytestmark = pytest.mark.anyio

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def echo(params):
    return params["message"].upper()


async def test_forms_urls_sampling_and_roots(server, revision):
    answers = [Reason("old"), True, "Short.", ["file:///a", "file:///b"]]
    async with Client(server, revision=revision, answers=answers) as client:
        assert (
            await client.call_tool("delete", {"path": "a"})
        ).text == "Deleted a: old"
        assert (await client.call_tool("sign_in")).text == "Consented."
        assert (await client.call_tool("summarize")).text == "Short."
        assert (await client.call_tool("roots")).text == "file:///a file:///b"
    form, url, sampling, _ = client.questions
    assert form["requestedSchema"]["properties"]["urgent"]["default"] is False
    assert bool(url.pop("elicitationId", None)) == (revision == "2025-11-25")
    assert url == {
        "mode": "url",
        "message": "Sign in.",
        "url": "https://example.com/login",
    }
    message = {"role": "user", "content": {"type": "text", "text": "Summarize."}}
    assert sampling == {"messages": [message], "maxTokens": 9}


async def test_sampling_with_options_and_tools(server, revision):
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    look = {"name": "look", "inputSchema": {"type": "object"}}
    samples = []

    @server.tool
    async def think(ctx: Context):
        messages = [
            Message("user", Image(b"PNG", "image/png")),
            Message("assistant", "A cat."),
        ]
        samples.append(
            await ctx.sample(
                messages, system_prompt="S", tools=[look], tool_choice="required"
            )
        )

    async with Client(
        server, revision=revision, answers=[[{"type": "text", "text": "Hm."}, use]]
    ) as client:
        await client.call_tool("think")
    [asked], [sample] = client.questions, samples
    assert [one["content"]["type"] for one in asked["messages"]] == ["image", "text"]
    assert (asked["systemPrompt"], asked["tools"], asked["toolChoice"]) == (
        "S",
        [look],
        {"mode": "required"},
    )
    assert (sample.text, sample.content[1], sample.model) == ("Hm.", use, "scripted")


async def test_prompts_resources_and_plain_functions_can_ask(server, revision):
    @server.tool
    def plain(ctx: Context) -> str:
        try:
            return ctx.block_on(ctx.elicit("plain?", str))
        except Exception:
            return "The question was mistaken for a failure."

    async with Client(server, revision=revision, answers=echo) as client:
        assert (await client.get_prompt("brief")).messages[
            0
        ].content.text == "Write about TOPIC?."
        assert (await client.read_resource("diary://monday"))[0].text == "monday: WHY?"
        assert (await client.call_tool("plain")).text == "PLAIN?"


async def test_a_refusal_can_be_caught_or_ends_the_call(server, revision):
    @server.tool
    async def polite(ctx: Context) -> str:
        try:
            await ctx.elicit("Go on?")
        except Declined as declined:
            return declined.action
        return "accept"

    answers = [Declined("cancel"), Declined(), True, Declined(), Declined()]
    async with Client(server, revision=revision, answers=answers) as client:
        assert [(await client.call_tool("polite")).text for _ in range(3)] == [
            "cancel",
            "decline",
            "accept",
        ]
        result = await client.call_tool("sign_in")
        assert (result.is_error, result.text) == (True, "The user declined.")
        with pytest.raises(RPCError, match="declined"):
            await client.get_prompt("brief")


@pytest.mark.parametrize("key", [None, "pin"])
async def test_a_loop_gets_a_new_answer_each_time(server, revision, key):
    @server.tool
    async def guess(ctx: Context) -> list[int]:
        return [await ctx.elicit("Number?", int, key=key) for _ in range(3)]

    async with Client(server, revision=revision, answers=[1, 2, 3]) as client:
        assert (await client.call_tool("guess")).text == "[1,2,3]"


async def test_questions_without_end_are_given_up(server, revision):
    @server.tool
    async def nag(ctx: Context):
        while True:
            await ctx.elicit("Sure?")

    async with Client(server, revision=revision, answers=lambda params: True) as client:
        result = await client.call_tool("nag")
    assert (result.is_error, len(client.questions)) == (True, 100)


async def in_anyio_group(*questions):
    async with anyio.create_task_group() as group:
        tasks = [group.create_task(question) for question in questions]
    return [task.return_value for task in tasks]


async def in_asyncio_group(*questions):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(question) for question in questions]
    return [task.result() for task in tasks]


def gathering_exceptions(*questions):
    return asyncio.gather(*questions, return_exceptions=True)


@pytest.mark.parametrize(
    ("anyio_backend", "together"),
    [
        ("trio", in_anyio_group),
        ("asyncio", in_anyio_group),
        ("asyncio", in_asyncio_group),
        ("asyncio", asyncio.gather),
        ("asyncio", gathering_exceptions),
    ],
)
async def test_questions_started_together_take_one_round(server, revision, together):
    runs = []

    @server.tool
    async def survey(ctx: Context) -> str:
        runs.append(1)
        return " ".join(
            map(str, await together(*(ctx.elicit(text, str) for text in "abc")))
        )

    async with Client(server, revision=revision, answers=echo) as client:
        assert (await client.call_tool("survey")).text == "A B C"
    assert (len(runs), len(client.questions)) == (2, 3)


@on_asyncio
async def test_a_task_left_over_from_an_earlier_run_asks_nothing(server, revision):
    runs, second_run = [], asyncio.Event()

    @server.tool
    async def survey(ctx: Context) -> str:
        async def later():
            await second_run.wait()
            return await ctx.elicit("b", str)

        runs.append(1)
        if len(runs) == 2:
            second_run.set()
        return " ".join(await asyncio.gather(ctx.elicit("a", str), later()))

    async with Client(server, revision=revision, answers=echo) as client:
        assert (await client.call_tool("survey")).text == "A B"
    assert [question["message"] for question in client.questions] == ["a", "b"]


@pytest.mark.parametrize(
    ("tool", "arguments", "declared", "required"),
    [
        ("interview", {}, {}, {"elicitation": {"form": {}}}),
        ("interview", {}, {"elicitation": {"url": {}}}, {"elicitation": {"form": {}}}),
        ("sign_in", {}, {"elicitation": {}}, {"elicitation": {"url": {}}}),
        ("summarize", {}, {"elicitation": {}}, {"sampling": {}}),
        (
            "summarize",
            {"with_tools": True},
            {"sampling": {}},
            {"sampling": {"tools": {}}},
        ),
        ("roots", {}, {"sampling": {}}, {"roots": {}}),
    ],
)
def test_a_missing_capability_is_named(web, tool, arguments, declared, required):
    modern = web.ask(call(tool, arguments, capabilities=declared))
    older = web.ask(old_call(tool, arguments), web.session(capabilities=declared))
    assert (modern.status_code, older.status_code) == (400, 200)
    for reply in modern.json(), older.json():
        assert (code_of(reply), reply["error"]["data"]) == (
            -32021,
            {"requiredCapabilities": required},
        )


def test_an_older_client_that_cannot_be_reached_is_told_why(web):
    without_stream = {**web.session(capabilities=ASKABLE), "Accept": "application/json"}
    for headers in {}, without_stream:
        assert (
            "takes a session"
            in web.ask(old_call("interview"), headers).json()["error"]["message"]
        )


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("2025-03-26", "sampling roots"),
        ("2025-06-18", "elicitation sampling roots"),
        ("2025-11-25", "elicitation elicitation.url sampling sampling.tools roots"),
        ("2026-07-28", "elicitation elicitation.url sampling sampling.tools roots"),
    ],
)
async def test_supports_follows_the_client_and_its_revision(server, version, expected):
    @server.tool
    async def able(ctx: Context) -> str:
        features = (
            "elicitation",
            "elicitation.url",
            "sampling",
            "sampling.tools",
            "roots",
            "tasks",
        )
        return " ".join(filter(ctx.supports, features))

    async with (
        Client(server, revision=version, answers=[]) as client,
        Client(server, revision=version) as mute,
    ):
        assert (await client.call_tool("able")).text == expected
        assert (await mute.call_tool("able")).text == ""


async def test_what_followed_a_question_is_not_cached(server):
    read = request("resources/read", {"uri": "diary://monday"}, capabilities=ASKABLE)
    first = await send(server, read)
    assert not {"ttlMs", "cacheScope"} & first["result"].keys()
    result = (await send(server, again(read, first, why=accept(value="x"))))["result"]
    assert (result["ttlMs"], result["cacheScope"]) == (0, "private")


def answer(question, **outcome):
    return {"jsonrpc": "2.0", "id": question["id"], **outcome}


def test_server_requests_on_stdio(child):
    child.ask(initialize(capabilities=ASKABLE))

    question = child.ask(old_call("roots"))
    assert text_of(child.ask(old_call("add", {"a": 1, "b": 2}, id=2))) == "3"
    child.send(answer({"id": "never asked"}, result={}))
    assert (
        text_of(child.ask(answer(question, result={"roots": [{"uri": "file:///a"}]})))
        == "file:///a"
    )

    reply = child.ask(
        answer(
            child.ask(old_call("summarize")),
            error={"code": -1, "message": "User rejected"},
        )
    )
    assert reply["result"]["isError"] and "User rejected" in text_of(reply)

    assert (
        code_of(
            child.ask(answer(child.ask(old_call("interview")), result={"action": 1}))
        )
        == -32602
    )

    question = child.ask(old_call("interview", id=7))
    withdrawn = child.ask(notification("notifications/cancelled", {"requestId": 7}))
    assert withdrawn == notification(
        "notifications/cancelled", {"requestId": question["id"]}
    )
    child.send(answer(question, result=accept(value="late")))

    child.ask(old_call("interview", id=8))
    [last] = child.rest()
    assert (last["id"], last["result"]["isError"], child.wait()) == (8, True, 0)


def test_an_unanswered_request_times_out_and_is_withdrawn(backend):
    with Child(
        SERVER, env={"MCP_BACKEND": backend, "MCP_ANSWER_TIMEOUT": 0.05}
    ) as child:
        child.ask(initialize(capabilities=ASKABLE))
        question = child.ask(old_call("interview"))
        assert child.receive() == notification(
            "notifications/cancelled", {"requestId": question["id"]}
        )
        reply = child.receive()
        assert reply["result"]["isError"] and "MCP_ANSWER_TIMEOUT" in text_of(reply)


def test_over_http_only_the_session_that_was_asked_can_answer(web):
    mine, other = web.session(capabilities=ASKABLE), web.session(capabilities=ASKABLE)
    with web.streamed(old_call("delete", {"path": "a"}), mine) as response:
        stream = events(response)
        question = next(stream)
        assert (
            web.ask(answer(question, result=accept(text="theirs")), other).status_code
            == 202
        )
        assert (
            web.ask(answer(question, result=accept(text="mine")), mine).status_code
            == 202
        )
        assert [text_of(reply) for reply in stream] == ["Deleted a: mine"]


def test_ending_a_session_releases_its_question(web):
    session = web.session(capabilities=ASKABLE)
    with web.streamed(old_call("interview"), session) as response:
        stream = events(response)
        assert next(stream)["method"] == "elicitation/create"
        web.delete("/mcp", headers=session)
        assert "client left" in text_of(list(stream)[-1])
