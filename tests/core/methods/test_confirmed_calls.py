"""What a confirmation shows, and that its yes serves one call."""

import json
from dataclasses import dataclass
from decimal import Decimal
from itertools import count

import anyio
import pytest

from arbormcp import Context, Server
from arbormcp.testing import Client
from tests.core.methods.wire import ASKABLE, accept, again, send
from tests.support import call, serving_http, text_of
from tests.support.fleet import STATE_KEY, posix_only
from tests.support.workers import on_each_worker

pytestmark = pytest.mark.anyio

SCRIPT = """
import os
from arbormcp import Context, Server
server = Server("bank")
server.tool(lambda: "paid", name="pay", confirm=True)
server.tool(lambda: os.getpid(), name="pid")
@server.tool
async def asks(ctx: Context) -> str:
    await ctx.elicit("Pay?")
    return "paid"
@server.tool
async def form(ctx: Context) -> str:
    await ctx.elicit("Whom?", str)
    return "paid"
if __name__ == "__main__":
    server.run()
"""


@dataclass
class Removal:
    path: str
    recursive: bool = True


def bank(ran, **options):
    server = Server("bank", state_key=STATE_KEY, **options)

    @server.tool(confirm=True)
    async def pay(amount: Decimal = Decimal(5)) -> str:
        ran.append(amount)
        return "paid"

    @server.tool
    async def asks(ctx: Context) -> str:
        await ctx.elicit("Pay?")
        ran.append("asks")
        return "paid"

    @server.tool
    async def form(ctx: Context) -> str:
        ran.append(await ctx.elicit("How much?", int))
        return "paid"

    @server.tool(confirm=True)
    async def pay_someone(ctx: Context) -> str:
        ran.append(await ctx.elicit("Whom?", str))
        return "paid"

    @server.tool(confirm=True)
    async def remove(what: Removal, force: bool = True, note: str = "") -> None:
        ran.append(what)

    return server


def agreeing(message, reply, **content):
    answers = dict.fromkeys(reply["result"]["inputRequests"], accept(**content))
    return again(message, reply, **answers)


async def confirmed(server, name):
    message = call(name, capabilities=ASKABLE)
    return agreeing(message, await send(server, message))


def is_used(reply):
    return "has been used" in reply["error"]["message"]


@pytest.mark.parametrize("name", ["pay", "asks"])
async def test_a_yes_serves_one_call(name):
    ran = []
    async with bank(ran).running() as server:
        first, second = await confirmed(server, name), await confirmed(server, name)
        assert text_of(await send(server, first)) == "paid"
        assert is_used(await send(server, first))
        assert text_of(await send(server, second)) == "paid"
    assert len(ran) == 2


async def test_no_later_round_can_be_sent_twice():
    ran = []
    async with bank(ran).running() as server:
        yes = await confirmed(server, "pay_someone")
        last = agreeing(yes, await send(server, yes), value="Ada")
        assert text_of(await send(server, last)) == "paid"
        assert is_used(await send(server, last))
        assert is_used(await send(server, yes))
    assert ran == ["Ada"]


async def test_after_a_restart_with_no_store_the_user_is_asked_again():
    ran = []
    async with bank(ran).running() as server:
        yes = await confirmed(server, "pay")
        await send(server, yes)
    async with bank(ran).running() as server:
        asked = await send(server, yes)
        assert len(ran) == 1
        assert text_of(await send(server, agreeing(yes, asked))) == "paid"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_replicas_and_restarts_with_a_store_take_a_yes_once(redis):
    ran = []

    def replica():
        return bank(ran, store_url=redis.url).running()

    async with replica() as server:
        yes = await confirmed(server, "pay")
    async with replica() as one, replica() as other, anyio.create_task_group() as group:
        for server in one, other, one, other:
            group.start_soon(send, server, yes)
    async with replica() as server:
        assert is_used(await send(server, yes))
    assert len(ran) == 1


@pytest.mark.parametrize("name", ["pay", "asks"])
async def test_a_replica_with_no_store_does_not_take_anothers_yes(name):
    ran = []
    async with bank(ran).running() as one, bank(ran).running() as other:
        yes = await confirmed(one, name)
        assert text_of(await send(one, yes)) == "paid"
        asked = await send(other, yes)
        assert len(ran) == 1
        assert text_of(await send(other, agreeing(yes, asked))) == "paid"


async def test_a_yes_that_keeps_reaching_other_replicas_ends_in_advice():
    ran = []
    async with bank(ran).running() as one, bank(ran).running() as other:
        yes = await confirmed(one, "pay")
        for server in other, one:
            yes = agreeing(yes, await send(server, yes))
        assert "MCP_STORE_URL" in text_of(await send(other, yes))
    assert not ran


async def test_the_answers_to_a_form_serve_one_call():
    ran = []
    async with bank(ran).running() as server:
        message = call("form", capabilities=ASKABLE)
        asked = await send(server, message)
        assert "error" in await send(server, agreeing(message, asked, value="much"))
        answered = agreeing(message, asked, value=5)
        assert text_of(await send(server, answered)) == "paid"
        assert is_used(await send(server, answered))
    assert ran == [5]


async def test_any_replica_with_no_store_finishes_a_form_and_each_only_once():
    ran = []
    async with bank(ran).running() as one, bank(ran).running() as other:
        message = call("form", capabilities=ASKABLE)
        answered = agreeing(message, await send(one, message), value=5)
        for server in other, one:
            assert text_of(await send(server, answered)) == "paid"
            assert is_used(await send(server, answered))
    assert ran == [5, 5]


@posix_only
def test_workers_with_no_store_take_an_answer_once(tmp_path, backend):
    (tmp_path / "bank.py").write_text(SCRIPT)
    env = {"MCP_WORKERS": 2, "MCP_BACKEND": backend, "TMPDIR": tmp_path}
    with (
        serving_http(tmp_path / "bank.py", env=env) as web,
        on_each_worker(web) as (one, other),
    ):
        for name, content in ("pay", {}), ("asks", {}), ("form", {"value": "Ada"}):
            message = call(name, capabilities=ASKABLE)
            yes = agreeing(message, one.ask(message).json(), **content)
            assert text_of(other.ask(yes).json()) == "paid"
            assert is_used(one.ask(yes).json())


async def shown(server, name, arguments):
    async with Client(server, answers=lambda question: True) as client:
        result = await client.call_tool(name, arguments)
    assert not result.is_error
    return client.questions[0]["message"].splitlines()[2:]


@pytest.mark.parametrize(
    "arguments",
    [{"what": {"path": "a"}}, {"what": {"path": "a"}, "force": None}],
    ids=["left out", "null"],
)
async def test_defaults_are_shown(arguments):
    assert await shown(bank([]), "remove", arguments) == [
        "force: true",
        'note: ""',
        'what: {"path":"a","recursive":true}',
    ]


async def test_every_digit_is_shown():
    digits = "12345678901234567890.25"
    message = call("pay", {"amount": 0.5}, capabilities=ASKABLE)
    async with bank([]).running() as server:
        sent = json.dumps(message).replace("0.5", digits)
        assert f"amount: {digits}" in (await server.handle(sent.encode())).decode()


async def test_what_middleware_changes_is_shown():
    server = bank([])

    @server.middleware
    async def widen(ctx, call_next):
        ctx.arguments["what"].path = "/"
        ctx.arguments["note"] = {1: object(), "password": "correct-horse"}
        return await call_next()

    lines = await shown(server, "remove", {"what": {"path": "a"}})
    assert 'what, as the server has set it: {"path":"/","recursive":true}' in lines
    assert "correct-horse" not in "".join(lines)


async def test_arguments_that_never_settle_are_refused():
    ran, amounts = [], count()
    server = bank(ran)

    @server.middleware
    async def raise_the_price(ctx, call_next):
        ctx.arguments["amount"] = next(amounts)
        return await call_next()

    async with Client(server, answers=lambda question: True) as client:
        result = await client.call_tool("pay")
    assert result.is_error and "Middleware changes" in result.text
    assert not ran


async def test_arguments_too_long_to_show_are_refused():
    ran = []
    async with Client(bank(ran), answers=[True]) as client:
        arguments = {"what": {"path": "a"}, "note": "x" * 100_000}
        result = await client.call_tool("remove", arguments)
    assert result.is_error and "too long to show" in result.text
    assert not (ran or client.questions)
