"""2026-07-28 rounds: what the signed state vouches for, and what it refuses."""

import json
import time

import pytest

from arbormcp import Context, Limits, RPCError, Server
from arbormcp.auth import Principal
from arbormcp.testing import Client
from tests.core.methods.server import build
from tests.core.methods.wire import ASKABLE, SERVER, accept, again, code_of, send
from tests.support import Child, call, request, serving_http, text_of

pytestmark = pytest.mark.anyio

OLD_KEY, NEW_KEY = "o" * 32, "n" * 32
DELETE = call("delete", {"path": "a", "size": 5.0}, capabilities=ASKABLE)
BECAUSE = accept(text="old")


def refused(reply):
    return code_of(reply) == -32602 and "requestState" in reply["error"]["message"]


async def test_a_round(server):
    first = await send(server, DELETE)
    assert first["result"].keys() == {
        "resultType",
        "inputRequests",
        "requestState",
        "_meta",
    }
    assert first["result"]["resultType"] == "input_required"
    question = first["result"]["inputRequests"]["reason"]
    assert (question["method"], question["params"]["message"]) == (
        "elicitation/create",
        "Delete a?",
    )
    assert question["params"]["requestedSchema"]["required"] == ["text"]

    last = await send(server, again(DELETE, first, reason=BECAUSE, unasked=7))
    assert (last["result"]["resultType"], text_of(last)) == (
        "complete",
        "Deleted a: old",
    )


async def test_earlier_answers_travel_in_the_state_and_cannot_be_replaced(server):
    message = call("interview", capabilities=ASKABLE)
    first = await send(server, message)
    second = await send(
        server, again(message, first, name=accept(value="Ada"), age=accept(value=1))
    )
    assert list(second["result"]["inputRequests"]) == ["age"]
    last = await send(
        server, again(message, second, name=accept(value="Eve"), age=accept(value=36))
    )
    assert text_of(last) == "Ada, 36"


async def test_a_missing_answer_is_asked_for_again(server):
    first = await send(server, DELETE)
    second = await send(server, again(DELETE, first))
    assert second["result"]["inputRequests"] == first["result"]["inputRequests"]


@pytest.mark.parametrize(
    ("tool", "key", "answer"),
    [
        ("interview", "name", 7),
        ("interview", "name", {"action": "maybe"}),
        ("interview", "name", accept()),
        ("interview", "name", accept(value=["Ada"])),
        ("summarize", "summary", {"content": {"type": "text"}}),
        ("roots", "roots", {"roots": [{"name": "no URI"}]}),
    ],
)
async def test_an_invalid_answer_is_refused_by_name(server, tool, key, answer):
    message = call(tool, capabilities=ASKABLE)
    reply = await send(
        server, again(message, await send(server, message), **{key: answer})
    )
    assert code_of(reply) == -32602
    assert repr(key) in reply["error"]["message"]


async def test_state_altered_anywhere_is_refused(server):
    state = (await send(server, DELETE))["result"]["requestState"]
    swapped = [
        state[:at] + ("B" if old == "A" else "A") + state[at + 1 :]
        for at, old in enumerate(state)
    ]
    for altered in [
        *swapped,
        state[:-1],
        state + "=",
        state.partition(".")[0],
        "",
        ".",
        "é",
    ]:
        assert refused(
            await send(
                server,
                again(DELETE, {"result": {"requestState": altered}}, reason=BECAUSE),
            )
        )


async def test_state_expires(monkeypatch):
    async with build(limits=Limits(answer_timeout=60)).running() as server:
        retry, now = (
            again(DELETE, await send(server, DELETE), reason=BECAUSE),
            time.time(),
        )
        monkeypatch.setattr(time, "time", lambda: now + 30)
        assert text_of(await send(server, retry)) == "Deleted a: old"
        monkeypatch.setattr(time, "time", lambda: now + 62)
        assert refused(await send(server, retry))


async def test_state_fits_only_its_own_request(server):
    server.prompt("delete")(lambda path, size: "A prompt of the same name.")
    first = await send(server, DELETE)
    for other in [
        call("erase", {"path": "a", "size": 5.0}, capabilities=ASKABLE),
        call("delete", {"path": "b", "size": 5.0}, capabilities=ASKABLE),
        call("delete", {"path": "a", "size": 5.5}, capabilities=ASKABLE),
        call("delete", {"path": "a"}, capabilities=ASKABLE),
        {**DELETE, "method": "prompts/get"},
    ]:
        assert refused(await send(server, again(other, first, reason=BECAUSE)))

    monday, tuesday = (
        request("resources/read", {"uri": f"diary://{d}"}, capabilities=ASKABLE)
        for d in "mt"
    )
    assert refused(
        await send(
            server, again(tuesday, await send(server, monday), why=accept(value="x"))
        )
    )


async def test_a_client_may_encode_the_same_arguments_differently(server):
    respelt = call("delete", {"size": 5, "path": "a"}, capabilities=ASKABLE)
    reply = await send(
        server, again(respelt, await send(server, DELETE), reason=BECAUSE)
    )
    assert text_of(reply) == "Deleted a: old"


async def test_state_fits_only_its_own_principal(server):
    async with (
        Client(server, principal=Principal("ada"), answers=[]) as ada,
        Client(server, principal=Principal("eve"), answers=[]) as eve,
    ):
        asked = await ada._connected().request("tools/call", DELETE["params"])
        retry = again(DELETE, {"result": json.loads(asked)}, reason=BECAUSE)
        with pytest.raises(RPCError, match="requestState"):
            await eve.request("tools/call", retry["params"])
        assert refused(await send(server, retry))
        assert (
            text_of({"result": await ada.request("tools/call", retry["params"])})
            == "Deleted a: old"
        )


@pytest.mark.parametrize(
    ("signer", "verifier", "accepted"),
    [
        ({"state_key": OLD_KEY}, {"state_key": [NEW_KEY, OLD_KEY]}, True),
        ({"state_key": f"{NEW_KEY}, {OLD_KEY}"}, {"state_key": NEW_KEY}, True),
        ({"state_key": [NEW_KEY, OLD_KEY]}, {"state_key": OLD_KEY}, False),
        ({"state_key": OLD_KEY}, {"state_key": OLD_KEY, "name": "another"}, False),
        ({}, {}, False),
    ],
)
async def test_keys_rotate(signer, verifier, accepted):
    async with build(**signer).running() as one, build(**verifier).running() as other:
        reply = await send(
            other, again(DELETE, await send(one, DELETE), reason=BECAUSE)
        )
    assert text_of(reply) == "Deleted a: old" if accepted else refused(reply)


async def test_a_reworded_question_is_asked_again():
    server, price = Server("shop"), 10

    @server.tool
    async def buy(ctx: Context) -> str:
        await ctx.elicit(f"Pay {price}?", key="pay")
        return f"Paid {price}."

    message = call("buy", capabilities=ASKABLE)
    async with server.running():
        first = await send(server, message)
        price = 99
        second = await send(server, again(message, first, pay=accept()))
        assert (
            second["result"]["inputRequests"]["pay"]["params"]["message"] == "Pay 99?"
        )
        assert (
            text_of(await send(server, again(message, second, pay=accept())))
            == "Paid 99."
        )


def test_a_round_finishes_on_another_process(backend):
    env = {"MCP_BACKEND": backend, "MCP_STATE_KEY": NEW_KEY}
    with Child(SERVER, env=env) as child:
        first = child.ask(DELETE)
    with serving_http(
        SERVER, env={**env, "MCP_API_KEY": "", "MCP_AUTH_DISABLED": "true"}
    ) as web:
        assert (
            text_of(web.ask(again(DELETE, first, reason=BECAUSE)).json())
            == "Deleted a: old"
        )


def test_a_session_id_is_not_state(web):
    token = {"result": {"requestState": web.session()["Mcp-Session-Id"]}}
    assert refused(web.ask(again(DELETE, token, reason=BECAUSE)).json())
