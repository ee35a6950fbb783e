"""What a caller is told of a failed call is true, and no call is sent twice."""

import socket
from contextlib import asynccontextmanager

import httpx
import pytest

from arbormcp import Client, Error, RPCError
from arbormcp.client import ConnectionFailed
from tests.client.website import DONE, serving
from tests.support import GROWING_LIMITS, MODERN

pytestmark = pytest.mark.anyio

WORKING = {"status": "working", "pollIntervalMs": 1}
COMPLETED = {"status": "completed", "result": DONE}
QUESTION = {"go": {"method": "elicitation/create", "params": {"message": "Go on?"}}}


def hang_up(visit):
    visit.close_connection = True
    visit.connection.shutdown(socket.SHUT_RDWR)


def status(code):
    return lambda visit: visit.answer(code)


def error(code, http_status=200):
    return lambda visit: visit.error(code, http_status)


@asynccontextmanager
async def scripted(script, **options):
    """Gives a client, and the methods that its server was sent.

    Each method has a list of results, or of functions that answer. The last repeats.
    """
    capabilities = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
    discovered = {"supportedVersions": [MODERN], "capabilities": capabilities}
    script = {"server/discover": [discovered], **script}
    sent = []

    def respond(visit):
        steps = script.get(visit.method, [{}])
        step = steps[min(sent.count(visit.method), len(steps) - 1)]
        sent.append(visit.method)
        step(visit) if callable(step) else visit.result(step)

    with serving(respond) as site:
        async with Client(site.url, **options) as client:
            yield client, sent


def with_task(*polls, **others):
    started = {"resultType": "task", "taskId": "t"}
    return {"tools/call": [started], "tasks/get": polls, **others}


@pytest.mark.parametrize(
    "mishap", [hang_up, status(502), status(429), error(503, 503), error(429, 429)]
)
async def test_a_task_is_followed_through_an_outage(mishap):
    script = with_task(WORKING, mishap, mishap, COMPLETED)
    async with scripted(script) as (client, sent):
        assert (await client.call_tool("pay")).text == "done"
    assert sent.count("tools/call") == 1 and "tasks/cancel" not in sent


@pytest.mark.parametrize("mishap", [error(-32602), error(403, 403), status(401)])
async def test_a_lost_task_may_have_run(mishap):
    async with scripted(with_task(WORKING, mishap)) as (client, _):
        with pytest.raises(ConnectionFailed) as failed:
            await client.call_tool("pay")
    assert failed.value.may_have_run and not failed.value.retryable


async def test_an_outage_ends_at_the_calls_time_out():
    async with scripted(with_task(status(503))) as (client, sent):
        for limit in GROWING_LIMITS:
            with pytest.raises(TimeoutError):
                await client.call_tool("pay", timeout=limit)
            if "tasks/get" in sent:
                break
    assert sent[-1] == "tasks/cancel"


async def test_a_task_that_is_asked_for_by_its_id_may_be_unknown():
    async with scripted(with_task(error(-32602))) as (client, _):
        with pytest.raises(RPCError):
            await client.task("t").result()


async def test_a_lost_answer_is_sent_again_and_its_question_is_put_once():
    asking = {**WORKING, "status": "input_required", "inputRequests": QUESTION}
    script = with_task(asking, asking, COMPLETED)
    async with scripted(script, answers=[True]) as (client, sent):
        assert (await client.call_tool("pay")).text == "done"
    assert sent.count("tasks/update") == 2


async def test_a_later_round_that_is_refused_may_have_run():
    busy = {"resultType": "input_required", "requestState": "begun"}
    async with scripted({"tools/call": [busy, status(429)]}) as (client, _):
        with pytest.raises(ConnectionFailed) as failed:
            await client.call_tool("pay")
    assert failed.value.may_have_run


@pytest.mark.parametrize("revision", [MODERN, "2025-11-25"])
async def test_a_callbacks_own_failure_does_not_pass_for_an_unsent_call(
    remote, revision
):
    def unreachable(_):
        raise ConnectionFailed("Another server is down.")

    async with Client(remote, revision=revision, answers=unreachable) as client:
        for name, options in [
            ("work", {"on_progress": unreachable}),
            ("interview", {}),
        ]:
            with pytest.raises(ConnectionFailed, match="Another") as failed:
                await client.call_tool(name, **options)
            assert failed.value.may_have_run


async def test_a_tools_own_header_error_is_not_a_reason_to_repeat_it():
    listed = {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]}
    script = {"tools/call": [error(-32020, 400)], "tools/list": [listed]}
    async with scripted(script) as (client, sent):
        with pytest.raises(RPCError):
            await client.call_tool("pay")
    assert sent.count("tools/call") == 1


async def test_a_request_that_an_auth_repeats_may_have_run():
    class Again(httpx.Auth):
        def auth_flow(self, request):
            if (yield request).status_code == 500:
                yield request

    script = {"tools/call": [status(500), status(429)]}
    async with scripted(script, auth=Again()) as (client, _):
        with pytest.raises(ConnectionFailed) as failed:
            await client.call_tool("pay")
    assert failed.value.may_have_run


async def test_an_unknown_result_type_is_no_result():
    partial = {"resultType": "partial", "contents": [], "messages": [], "tools": []}
    partial |= DONE
    methods = ["tools/call", "resources/read", "prompts/get", "tools/list"]
    async with scripted({method: [partial] for method in methods}) as (client, _):
        for attempt in (
            lambda: client.call_tool("pay"),
            lambda: client.read_resource("note://a"),
            lambda: client.get_prompt("greet"),
            client.list_tools,
        ):
            with pytest.raises(Error, match="'partial'"):
                await attempt()
    async with scripted(with_task({**COMPLETED, "result": partial})) as (client, _):
        with pytest.raises(Error, match="'partial'"):
            await client.call_tool("pay")
