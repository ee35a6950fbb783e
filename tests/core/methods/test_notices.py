"""Progress and client logs."""

from base64 import b64decode
from dataclasses import dataclass, field

import pytest

from arbormcp import Context
from arbormcp.testing import Client
from tests.core.methods.wire import code_of, old_call
from tests.support import PREFIX, call, events, legacy, notification

pytestmark = pytest.mark.anyio


def notices(web, message, headers=None, *, of):
    with web.streamed(
        message, {**(headers or {}), "Accept": "text/event-stream"}
    ) as response:
        *sent, reply = events(response)
    assert "result" in reply
    return [one["params"] for one in sent if one["method"] == f"notifications/{of}"]


def levels(web, message, headers=None):
    return [params["level"] for params in notices(web, message, headers, of="message")]


@pytest.mark.parametrize("token", [0, "", "t"])
def test_progress_goes_only_to_a_request_with_a_token(web, token):
    assert notices(web, call("chatter"), of="progress") == []
    expected = {"progressToken": token, "progress": 1, "total": 2}
    modern = call("chatter", meta={"progressToken": token})
    assert notices(web, modern, of="progress") == [{**expected, "message": "half"}]
    oldest = old_call("chatter", _meta={"progressToken": token})
    assert notices(web, oldest, web.session("2024-11-05"), of="progress") == [expected]


async def test_progress_only_rises_and_stops_at_the_reply(server, revision):
    contexts = []

    @server.tool
    async def uneven(ctx: Context):
        contexts.append(ctx)
        for progress in 0, 2, 2, 1, float("nan"), float("inf"), 2.5:
            await ctx.report_progress(progress, float("inf"))

    async with Client(server, revision=revision) as client:
        await client.call_tool("uneven")
        await contexts[0].report_progress(9)
        await contexts[0].error("late")
    assert (client.progress, client.logs) == (
        [(0, None, None), (2, None, None), (2.5, None, None)],
        [],
    )


async def test_a_flood_of_progress_is_thinned_but_keeps_its_end(server):
    @server.tool
    async def flood(ctx: Context):
        for done in range(1, 20_001):
            await ctx.report_progress(done, 20_000)

    async with Client(server) as client:
        await client.call_tool("flood")
    assert 100 <= len(client.progress) < 2_000
    assert client.progress[-1].progress == 20_000


def test_each_modern_request_chooses_its_log_level(web):
    assert levels(web, call("chatter", meta={PREFIX + "logLevel": "debug"})) == [
        "debug",
        "info",
        "error",
    ]
    assert levels(web, call("chatter", meta={PREFIX + "logLevel": "notice"})) == [
        "error"
    ]
    assert levels(web, call("chatter")) == []
    assert (
        code_of(web.ask(call("chatter", meta={PREFIX + "logLevel": "loud"})).json())
        == -32602
    )


def test_each_session_chooses_its_log_level(web):
    quiet, usual = web.session(), web.session()
    assert (
        web.ask(legacy("logging/setLevel", {"level": "error"}), quiet).json()["result"]
        == {}
    )
    assert (
        code_of(web.ask(legacy("logging/setLevel", {"level": "loud"}), quiet).json())
        == -32602
    )
    assert levels(web, old_call("chatter"), quiet) == ["error"]
    assert levels(web, old_call("chatter"), usual) == ["info", "error"]


@dataclass
class Login:
    user: str
    pin: str = field(repr=False)


async def test_client_logs_are_redacted_and_take_any_value(server, revision):
    loop = []
    loop.append(loop)

    @server.tool
    async def leak(ctx: Context):
        await ctx.info("postgres://app:hunter2@db")
        await ctx.info(
            {"user": "ada", "password": "hunter2", "raw": b"password=hunter2"}
        )
        await ctx.info(Login("ada", "hunter2"))
        await ctx.info({(1, 2): ValueError("token=hunter2")})
        for awkward in None, loop, ["\udc80"]:
            await ctx.info(awkward)

    async with Client(server, revision=revision, raise_errors=True) as client:
        await client.call_tool("leak")
    url, record, login, *rest = [message.data for message in client.logs]
    assert (url, login, len(rest)) == (
        "postgres://app:[REDACTED]@db",
        {"user": "ada"},
        4,
    )
    assert (record["user"], b64decode(record["raw"])) == ("ada", b"password=[REDACTED]")
    assert "hunter2" not in repr(client.logs)


def test_nothing_follows_a_cancellation(child):
    assert (
        child.ask(call("wait", meta={"progressToken": 1}, id="w"))["method"]
        == "notifications/progress"
    )
    for params in {"requestId": "unknown"}, {"requestId": []}, {}, {"requestId": "w"}:
        child.send(notification("notifications/cancelled", params))
    assert (child.rest(), child.wait()) == ([], 0)
    assert "outlasted" not in child.stderr
