"""A remote server's questions and tasks, and that no answer repeats a call."""

import json
import sys
import threading
from contextlib import asynccontextmanager
from uuid import uuid4

import anyio
import psutil
import pytest

from arbormcp import Client, Limits, Remote, RPCError, testing
from arbormcp.auth import Principal
from arbormcp.retry import Backoff
from tests.client.website import serving
from tests.gateway.rig import (
    FEATUREFUL_SERVER,
    LEGACY,
    MODERN,
    client_of,
    each_pairing,
    gateway_of,
    on_one_backend,
    raw,
    said,
    scripted,
    scripted_command,
)
from tests.support import PATIENCE, call, serving_http, text_of, until
from tests.support.fleet import STATE_KEY, TASKS, Redis

pytestmark = pytest.mark.anyio

YES = {"action": "accept"}
REPLY = '{"jsonrpc": "2.0", "id": ID, "result": {"content": []}}'
LOG = (
    '{"jsonrpc": "2.0", "method": "notifications/message", '
    '"params": {"level": "error", "data": ID}}'
)


def asking(first=None, answer=YES):
    """A call of `ask`, or the retry that answers its reply `first`."""
    message = call("up_ask", capabilities={"elicitation": {}})
    if first is not None:
        result = first["result"]
        message["params"]["requestState"] = result["requestState"]
        answers = dict.fromkeys(result["inputRequests"] if answer else (), answer)
        message["params"]["inputResponses"] = answers
    return message


async def calls_of(server):
    return json.loads(text_of(await raw(server, call("up_calls"))))["calls"]


@each_pairing
async def test_every_kind_of_question_reaches_the_caller(remote, revision):
    answers = ["Ann", "hello", ["file:///work"]]
    server = gateway_of(remote)
    async with testing.Client(server, revision=revision, answers=answers) as client:
        result = await client.call_tool("up_interview")
        assert result.text == "Ann hello file:///work"
        assert client.progress == [(1, None, None)]


@each_pairing
async def test_a_caller_that_cannot_answer_is_told_what_it_lacks(remote, revision):
    async with Client(gateway_of(remote), revision=revision) as client:
        with pytest.raises(RPCError, match="supports elicitation") as caught:
            await client.call_tool("up_interview")
        assert caught.value.code == -32021


async def test_a_confirmed_call_that_asks_runs_once(revision, monkeypatch):
    monkeypatch.setenv("MCP_CONFIRM", "destructive")
    server = gateway_of(scripted())

    @server.middleware
    async def passing(ctx, call_next):
        return await call_next()

    async with testing.Client(server, revision=revision, answers=[True] * 3) as client:
        assert await said(client, "up_ask") == YES
        assert [one["message"] for one in client.questions] == ["Run up_ask?", "Sure?"]
        assert (await said(client, "up_calls"))["calls"] == ["ask"]


async def test_a_question_after_call_next_does_not_repeat_the_call(revision):
    server = gateway_of(scripted())

    @server.middleware
    async def asks_too_late(ctx, call_next):
        result = await call_next()
        if ctx.name == "up_repeat":
            await ctx.elicit("Show it?")
        return result

    async with Client(server, revision=revision, answers=[True]) as client:
        result = await client.call_tool("up_repeat")
        assert result.is_error and "not repeated" in result.text
        assert (await said(client, "up_calls"))["calls"] == ["repeat"]


async def test_a_handle_is_good_once_and_an_unanswered_question_comes_again():
    async with gateway_of(scripted()).running() as server:
        first = await raw(server, asking())
        second = await raw(server, asking(first, answer=None))
        assert second["result"]["inputRequests"] == first["result"]["inputRequests"]
        assert "no longer open" in text_of(await raw(server, asking(first)))
        assert json.loads(text_of(await raw(server, asking(second)))) == YES
        assert "no longer open" in text_of(await raw(server, asking(second)))
        assert await calls_of(server) == ["ask"]


async def test_a_call_that_nobody_answers_is_cancelled():
    limits = Limits(answer_timeout=0.1)
    async with gateway_of(scripted(), limits=limits).running() as server:
        await raw(server, asking())

        async def is_cancelled():
            return "cancelled" in await calls_of(server)

        await until(is_cancelled)


async def test_a_parked_call_is_in_flight_and_does_not_hold_up_the_stop():
    limits = Limits(max_in_flight=1, grace_period=2 * PATIENCE)
    with anyio.fail_after(PATIENCE):
        async with gateway_of(scripted(), limits=limits).running() as server:
            await raw(server, asking())
            assert (await raw(server, call("up_calls")))["error"]["code"] == 503


async def test_a_childs_question_that_could_be_anyones_is_refused():
    async def is_held():
        return (await said(client, "up_calls"))["calls"]

    server = gateway_of(scripted())
    async with (
        Client(server, revision=LEGACY, answers=[]) as client,
        Client(server, revision=LEGACY, answers=[]) as other,
        anyio.create_task_group() as group,
    ):
        group.start_soon(other.call_tool, "up_hold")
        await until(is_held)
        assert "concurrency" in (await said(client, "up_ask"))["message"]
        group.cancel_scope.cancel()


async def test_with_one_call_at_a_time_each_caller_gets_its_own_question(revision):
    server = gateway_of(scripted(concurrency=1))

    async def ask(name):
        fields = {"fields": {name: {"type": "string"}}}
        async with Client(server, revision=revision, answers=[name]) as client:
            assert (await said(client, "up_ask", fields))["content"] == {name: name}

    async with server.running(), anyio.create_task_group() as group:
        for name in "abcde":
            group.start_soon(ask, name)


@asynccontextmanager
async def after_anns_cancelled_call(revision):
    """Gives Ann, Bob, and the id of the call that the server has not answered."""
    server = gateway_of(scripted(concurrency=1, shared=True))
    ann, bob = (
        testing.Client(
            server, revision=revision, principal=user, answers=lambda _: True
        )
        for user in (Principal("ann"), Principal("bob"))
    )
    async with ann, bob:
        # It logs and never answers, so the log shows that it has begun.
        async with anyio.create_task_group() as group:
            ids = []

            def leave(message):
                ids.append(message.data)
                group.cancel_scope.cancel()

            await ann.call_tool("up_raw", {"line": LOG}, on_log=leave)
        yield ann, bob, ids[0]


async def test_what_a_cancelled_call_may_still_say_reaches_no_other_user(revision):
    async with after_anns_cancelled_call(revision) as (ann, bob, _):
        first = (await said(bob, "up_calls"))["pid"]
        assert (await said(ann, "up_ask"))["action"] == "accept"
        await bob.call_tool("up_raw", {"line": f"{LOG}\n{REPLY}"})
        assert "cancelled call" in (await said(bob, "up_ask"))["message"]
        assert (bob.logs, bob.questions) == ([], [])

        async def is_replaced():
            result = await bob.call_tool("up_calls")
            return not result.is_error and json.loads(result.text)["pid"] != first

        await until(is_replaced)
        assert (await said(bob, "up_ask"))["action"] == "accept"


async def test_a_late_reply_shows_that_a_cancelled_call_has_ended(revision):
    async with after_anns_cancelled_call(revision) as (_, bob, id):
        late = REPLY.replace("ID", str(id))
        await bob.call_tool("up_raw", {"line": f"{late}\n{LOG}\n{REPLY}"})
        assert bob.logs == []  # It may be of the background work of any call.
        assert (await said(bob, "up_ask"))["action"] == "accept"


async def test_one_users_roots_never_go_into_a_shared_session(revision):
    options = {"principal": Principal("ann"), "answers": [["file:///ann"]]}
    async with testing.Client(
        gateway_of(scripted(shared=True)), revision=revision, **options
    ) as ann:
        answer = await said(ann, "up_ask", {"method": "roots/list"})
        assert "has no roots" in answer["message"] and ann.questions == []


async def test_with_no_authentication_no_clients_roots_are_kept_for_the_others():
    script = (
        "import sys; from arbormcp import Remote, Server; server = Server('gateway')\n"
        "server.mount(Remote(sys.argv[1:]), 'up'); server.run()"
    )
    env = {"MCP_API_KEY": "", "MCP_AUTH_DISABLED": "true"}
    with serving_http("-c", script, *scripted_command(), env=env) as web:
        url = f"http://127.0.0.1:{web.port}/mcp"
        async with Client(url, answers=lambda question: ["file:///ann"]) as ann:
            answer = await said(ann, "up_ask", {"method": "roots/list"})
    assert "has no roots" in answer["message"]


async def test_a_principals_own_session_gets_its_roots(revision):
    server, answers = gateway_of(scripted()), [["file:///ann"]]
    async with client_of(server, "ann", revision=revision, answers=answers) as ann:
        answer = await said(ann, "up_ask", {"method": "roots/list"})
        assert [root["uri"] for root in answer["roots"]] == ["file:///ann"]


async def test_one_clients_calls_can_all_ask_at_once(revision):
    async def ask(name):
        fields = {"fields": {name: {"type": "string"}}}
        assert (await said(ann, "up_ask", fields))["content"] == {name: name.upper()}

    def answer(question):
        [name] = question["requestedSchema"]["properties"]
        return {name: name.upper()}

    server = gateway_of(scripted(required=True))
    async with (
        client_of(server, "ann", revision=revision, answers=answer) as ann,
        anyio.create_task_group() as group,
    ):
        for name in "abcde":
            group.start_soon(ask, name)


@on_one_backend
async def test_a_question_outlives_the_call_that_was_wrongly_given_it(anyio_backend):
    form = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
    question = {"jsonrpc": "2.0", "id": "q", "method": "elicitation/create"}
    line = json.dumps({**question, "params": form}) + f"\n{REPLY}"
    asked = []

    async def give_up_once(question):
        asked.append(question["message"])
        if len(asked) == 1:
            raise LookupError
        await anyio.sleep_forever()

    async def is_held():
        return (await said(ann, "up_calls"))["calls"]

    async with (
        client_of(gateway_of(scripted()), "ann", answers=give_up_once) as ann,
        anyio.create_task_group() as group,
    ):
        group.start_soon(ann.call_tool, "up_hold")
        await until(is_held)
        with pytest.raises(LookupError):
            await ann.call_tool("up_raw", {"line": line})
        await until(lambda: asked == ["Sure?", "Sure?"])
        group.cancel_scope.cancel()


async def test_a_question_that_comes_with_another_calls_reply_is_asked():
    """It is repeated, since trio starts the question and ends the call in any order."""
    form = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
    question = {"jsonrpc": "2.0", "method": "elicitation/create", "params": form}
    asked = []

    def agree(question):
        asked.append(question["message"])
        return {}

    async def is_held():
        return (await said(ann, "up_calls"))["calls"]

    server = gateway_of(scripted())
    async with (
        client_of(server, "ann", revision=LEGACY, answers=agree) as ann,
        anyio.create_task_group() as group,
    ):
        group.start_soon(ann.call_tool, "up_hold")
        await until(is_held)
        for number in range(1, 21):
            line = json.dumps({**question, "id": f"q{number}"}) + f"\n{REPLY}"
            await ann.call_tool("up_raw", {"line": line})
            await until(lambda number=number: len(asked) == number)
        group.cancel_scope.cancel()


async def test_an_unanswered_question_holds_up_no_other_principal():
    def leave(question):
        raise LookupError

    server = gateway_of(scripted(concurrency=1))
    async with (
        client_of(server, "ann", answers=leave) as ann,
        client_of(server, "bob") as bob,
    ):
        with pytest.raises(LookupError):
            await ann.call_tool("up_ask")
        assert (await said(bob, "up_calls"))["calls"] == []


@pytest.mark.parametrize("principal", [None, Principal("api-key")], ids=["none", "key"])
async def test_clients_that_are_one_principal_get_nothing_of_each_other(principal):
    server = gateway_of(scripted(concurrency=1))
    one, other = (
        testing.Client(server, principal=principal, answers=lambda _: True)
        for _ in range(2)
    )
    async with one, other:
        async with anyio.create_task_group() as group:
            leave = lambda message: group.cancel_scope.cancel()  # noqa: E731
            await one.call_tool("up_raw", {"line": LOG}, on_log=leave)
        await other.call_tool("up_raw", {"line": f"{LOG}\n{REPLY}"})
        assert "cancelled call" in (await said(other, "up_ask"))["message"]
        assert (other.logs, other.questions) == ([], [])


async def test_a_page_that_an_old_server_wants_opened_becomes_a_question():
    page = {"elicitationId": "1", "url": "https://a.example/c", "message": "Connect"}
    data = {"elicitations": [{"mode": "url", **page}]}
    refusal = {"error": {"code": -32042, "message": "Not yet.", "data": data}}
    server = gateway_of(scripted())
    async with (
        testing.Client(server, answers=[True, False]) as new,
        Client(server) as unable,
        Client(server, revision=LEGACY) as old,
    ):
        assert (await new.call_tool("up_answer", refusal)).text == "The user declined."
        assert [one["url"] for one in new.questions] == [page["url"]] * 2
        assert (await said(new, "up_calls"))["calls"] == ["answer"] * 2
        result = await unable.call_tool("up_answer", refusal)
        assert result.is_error and "Connect: https://a.example/c" in result.text
        with pytest.raises(RPCError) as caught:
            await old.call_tool("up_answer", refusal)
        assert (caught.value.code, caught.value.data) == (-32042, data)


@on_one_backend
async def test_a_call_that_has_asked_is_never_said_not_to_have_run(
    anyio_backend, revision
):
    async def kill_the_server(question):
        psutil.Process(pid).kill()
        while "did not run" not in (await other.call_tool("up_pid")).text:
            await anyio.sleep(0.02)
        return "Ann"

    never = Backoff(initial_delay=600)
    server = gateway_of(Remote([sys.executable, FEATUREFUL_SERVER], restart=never))
    async with (
        Client(server, revision=revision, answers=kill_the_server) as client,
        Client(server) as other,
    ):
        pid = int((await client.call_tool("up_pid")).text)
        assert "may have run" in (await client.call_tool("up_interview")).text


async def test_a_request_for_roots_is_answered_when_its_call_is_cancelled():
    async def give_up(question):
        scope.cancel()
        await anyio.sleep_forever()

    async def is_answered():
        return (await said(client, "up_calls"))["unanswered"] == 0

    server = gateway_of(scripted())
    async with client_of(server, "ann", revision=LEGACY, answers=give_up) as client:
        with anyio.CancelScope() as scope:
            await client.call_tool("up_ask", {"method": "roots/list"})
        await until(is_answered)


async def test_a_form_is_fitted_to_an_older_caller():
    field = {"type": "string", "oneOf": [{"const": "r", "title": "Red"}]}
    server = gateway_of(scripted())
    async with testing.Client(server, revision="2025-06-18", answers=["r"]) as client:
        await said(client, "up_ask", {"fields": {"colour": field}})
        [question] = client.questions
        assert question["requestedSchema"]["properties"] == {
            "colour": {"type": "string", "enum": ["r"], "enumNames": ["Red"]}
        }


@on_one_backend
async def test_a_retry_that_reaches_another_worker_rejoins_the_call(
    anyio_backend, tmp_path
):
    redis = Redis(tmp_path)
    redis.start()
    options = {"store_url": redis.url, "state_key": STATE_KEY}
    try:
        async with (
            gateway_of(scripted(), **options).running() as one,
            gateway_of(scripted(), **options).running() as other,
        ):
            first = await raw(one, asking())
            second = await raw(other, asking(first, answer=None))
            assert json.loads(text_of(await raw(other, asking(second)))) == YES
            assert "no longer open" in text_of(await raw(other, asking(second)))
            assert (await calls_of(one), await calls_of(other)) == (["ask"], [])
    finally:
        redis.stop()


async def test_a_remote_task_is_the_callers_own_and_runs_once(modern):
    server, label, seen = gateway_of(modern), uuid4().hex, []

    @server.middleware
    async def looking(ctx, call_next):
        seen.append(await call_next())
        return seen[-1]

    async with (
        testing.Client(server, principal=Principal("ann"), answers=["Ann"]) as ann,
        testing.Client(server, principal=Principal("bob")) as bob,
    ):
        task = await ann.start_task("up_job", {"label": label})
        with pytest.raises(RPCError, match="Unknown task"):
            await bob.task(task.id).status()
        question = await ann.start_task("up_job", {"label": "", "asks": True})
        assert (await task.result()).text == label
        assert (await question.result()).text == "Ann"
        assert [result.content[0].text for result in seen] == [label, "Ann"]
        assert await said(ann, "up_happened", {"event": f"{label} began"}) == 1


async def test_cancelling_a_task_reaches_the_server(modern):
    label = uuid4().hex
    async with Client(gateway_of(modern), timeout=PATIENCE) as client:
        task = await client.start_task("up_job", {"label": label, "seconds": 60})
        # A task that is cancelled before its handler starts has nothing to report.
        assert await said(client, "up_happened", {"event": f"{label} began"}) == 1
        await task.cancel()
        assert await said(client, "up_happened", {"event": f"{label} cancelled"}) == 1


async def test_a_task_that_is_cancelled_before_the_server_has_named_its_own():
    asked, may_answer, cancelled = threading.Event(), threading.Event(), []

    def respond(visit):
        if visit.method == "server/discover":
            offer = {"tools": {}, "extensions": TASKS["extensions"]}
            visit.result({"supportedVersions": [MODERN], "capabilities": offer})
        elif visit.method == "tools/list":
            job = {"name": "job", "inputSchema": {}, "_meta": {"arbormcp/task": "long"}}
            visit.result({"tools": [job]})
        elif visit.method == "tools/call":
            asked.set()
            may_answer.wait(PATIENCE)
            visit.result({"resultType": "task", "taskId": "7", "status": "working"})
        else:
            cancelled.append((visit.method, visit.message["params"]["taskId"]))
            visit.result({})

    with serving(respond) as site:
        async with Client(gateway_of(Remote(site.url, required=True))) as client:
            task = await client.start_task("up_job")
            await until(asked.is_set)
            await task.cancel()
            may_answer.set()
            await until(lambda: cancelled)
    assert cancelled == [("tasks/cancel", "7")]
