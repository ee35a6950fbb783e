"""Each feature grows with its input, and costs a small multiple of what its job needs.

The figures are CPU time in process, where no transport hides them.
"""

import inspect
import random
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any, Literal, NamedTuple

import anyio
import msgspec
import pydantic
import pytest
from anyio.from_thread import start_blocking_portal

from arbormcp import Client, Server
from arbormcp._support.tuning import collector_tuned
from arbormcp.auth import APIKey
from arbormcp.content import Image, Message
from benches.report import Target
from tests.support import call, request

decode, encode = msgspec.json.decode, msgspec.json.encode


@dataclass
class Place:
    id: int
    name: str
    note: str | None


class Point(NamedTuple):
    x: float
    y: float


class Event(pydantic.BaseModel):
    id: int
    details: dict[str, Any]


class Opened(pydantic.BaseModel):
    kind: Literal["opened"]
    title: str


class Closed(pydantic.BaseModel):
    kind: Literal["closed"]
    reason: str


def closings(count):
    return [{"kind": "closed", "reason": f"Duplicate of {n}"} for n in range(count)]


def places(count, **more):
    return [{"id": n, "name": "Tromsø", "note": None, **more} for n in range(count)]


def floats(count):
    chance = random.Random(1)
    return [chance.random() for _ in range(count)]


def add_tool(server, name):
    async def find(text: str, limit: int = 10, tags: list[str] | None = None) -> int:
        """Count the matches."""

    server.tool(name=name)(find)


def with_tools(count):
    server = Server("bench")
    for n in range(count):
        add_tool(server, f"find_{n}")
    return server


async def ask(server, message):
    reply = await server.handle(message)
    assert b'"result"' in reply[:40], reply[:200]
    assert b'"isError":true' not in reply[-400:], reply[:200]
    return reply


async def list_tools(server):
    """Every page, of which only the cursor is decoded."""
    params = {}
    while True:
        reply = await ask(server, encode(request("tools/list", params)))
        _, found, rest = reply[-1000:].partition(b'"nextCursor":"')
        if not found:
            return
        params = {"cursor": rest.partition(b'"')[0].decode()}


# Each case takes a size, and gives a server, the work on it, and the bare job.


def taking(hint, sent, **options):
    server = Server("bench")

    @server.tool(**options)
    async def take(x: hint) -> None: ...

    message = encode(call("take", {"x": sent}))
    return server, partial(ask, server, message), partial(decode, message)


def giving(hint, value, data=None, **options):
    """A result is sent twice: as data, and as the text of that."""
    server = Server("bench")

    @server.tool(**options)
    async def give() -> hint:
        return value

    work = partial(ask, server, encode(call("give")))
    return server, work, lambda: encode(encode(data or value).decode())


def models(count):
    data = [{"id": one["id"], "details": one} for one in places(count)]
    return giving(list[Event], [Event(**one) for one in data], data)


def union_out(count):
    data = closings(count)
    return giving(list[Opened | Closed], [Closed(**one) for one in data], data)


def sql_rows(count):
    query = "SELECT :id AS id, :name AS name, :note AS note"
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        rows = [database.execute(query, one).fetchone() for one in places(count)]
    server, work, _ = giving(list[Place], rows)
    return server, work, lambda: encode(encode(list(map(dict, rows))).decode())


def image(count):
    data = random.Random(1).randbytes(1000 * count)
    return giving(Image, Image(data, "image/png"), data)


def prompt(count):
    server = Server("bench")

    @server.prompt
    async def talk() -> list[Message]:
        return [Message("user", f"Line {n}") for n in range(count)]

    def bare():
        blocks = ({"type": "text", "text": f"Line {n}"} for n in range(count))
        encode([{"role": "user", "content": block} for block in blocks])

    message = encode(request("prompts/get", {"name": "talk"}))
    return server, partial(ask, server, message), bare


def listing_through_middleware(count):
    server = with_tools(count)

    @server.middleware(listings=True)
    async def pass_on(ctx, call_next):
        return await call_next()

    return server, partial(list_tools, server), None


def listing_after_a_change(count):
    server = with_tools(count)

    async def change_and_list():
        add_tool(server, "new")
        await list_tools(server)
        server.remove_tool("new")

    return server, change_and_list, None


def mounts(count):
    children = [with_tools(2) for _ in range(count // 20)]

    async def mount_and_list():
        parent = Server("parent")
        for n, child in enumerate(children):
            parent.mount(child, f"child_{n}", scopes=["staff"])
        async with parent.running():
            await list_tools(parent)
        for child in children:
            parent.unmount(child)

    return Server("bench"), mount_and_list, None


def named_keys(count):
    secrets = {f"key-{n}": f"{n:032}" for n in range(count)}
    return (
        Server("bench"),
        lambda: [APIKey(name, secret) for name, secret in secrets.items()],
        lambda: [sha256(secret.encode()) for secret in secrets.values()],
    )


class Case(NamedTuple):
    """How to make the work, and the bounds on its cost."""

    make: Any
    times_bare: float | None = None  # at the small size
    growth: float = 25  # for ten times the size, which outgrows the processor's cache
    env: dict[str, str] | None = None


ANY_ARRAY = {"type": "object", "properties": {"x": {"type": "array"}}}
AUDITED = {"MCP_AUDIT_LOG": "audit.jsonl", "MCP_AUDIT_ARGUMENTS": "true"}
CASES = {
    "dataclasses in": Case(lambda n: taking(list[Place], places(n)), 10),
    "tuples in": Case(lambda n: taking(list[Point], [floats(2)] * n), 30),
    "floats under a hand-written schema": Case(
        lambda n: taking(list, floats(10 * n), input_schema=ANY_ARRAY), 30
    ),
    "audited arguments": Case(
        lambda n: taking(list[Place], places(n)), 20, env=AUDITED
    ),
    "tuples out": Case(lambda n: giving(list[Point], [Point(1.5, 2.5)] * n), 10),
    "dicts with undeclared keys out": Case(
        lambda n: giving(list[Place], places(n, cost=1)), 15
    ),
    "models with untyped parts out": Case(models, 20),
    "a union of models in": Case(
        lambda n: taking(list[Opened | Closed], closings(n)), 25
    ),
    "a union of models out": Case(union_out, 25),
    "SQL rows out": Case(sql_rows, 8),
    "integer keys out": Case(
        lambda n: giving(dict[int, float], dict(enumerate(floats(n)))), 8
    ),
    "floats beside a null out": Case(
        lambda n: giving(list[float | None], [None, *floats(20 * n)]), 8
    ),
    "a result cut to its budget": Case(
        lambda n: giving(list[Place], places(n), max_tokens=500), 20
    ),
    # Each buffer of ten megabytes is fresh memory, which costs more than filling it.
    "an image": Case(image, 4, growth=60),
    "a prompt": Case(prompt, 6),
    "a listing through middleware": Case(listing_through_middleware),
    "a listing after a change": Case(listing_after_a_change),
    "mounts": Case(mounts),
    "named keys": Case(named_keys, 60),
}


async def microseconds(work, seconds):
    with collector_tuned():  # as under `run`
        start, count = time.process_time(), 0
        while (spent := time.process_time() - start) < seconds:
            if inspect.isawaitable(outcome := work()):
                await outcome
            count += 1
    return 1e6 * spent / count


@pytest.fixture
def portal(stack):
    return stack.enter_context(start_blocking_portal())


@pytest.mark.parametrize("name", CASES)
def test_feature(name, compare, quick, stack, portal, monkeypatch, tmp_path):
    case, measures = CASES[name], {}
    monkeypatch.chdir(tmp_path)
    for variable, value in (case.env or {}).items():
        monkeypatch.setenv(variable, value)
    for count in 1000, 10_000:
        server, work, bare = case.make(count)
        stack.enter_context(portal.wrap_async_context_manager(server.running()))
        measures[f"{count:,}"] = partial(portal.call, microseconds, work)
        if bare and count == 1000:
            measures["bare"] = partial(portal.call, microseconds, bare)
    targets = [
        Target("10,000", "1,000", at_most=case.growth),
        Target("1,000", "bare", at_most=case.times_bare),
    ]
    title = f"Features: {name}, by size"
    row = compare(title, "µs of CPU", measures, targets, seconds=0.1, warm_up=0.05)
    assert quick or all(target.holds(ratio) for target, ratio in row.ratios())


def test_the_wait_for_a_short_task(compare, quick, stack, portal):
    """By the clock, since what a task adds is the pause between two polls."""
    server = Server("bench")

    async def work() -> None:
        await anyio.sleep(0.05)

    server.tool(name="call")(work)
    server.tool(name="task", task=True)(work)
    client = stack.enter_context(portal.wrap_async_context_manager(Client(server)))

    async def wait(tool):
        task = await client.start_task(tool)
        assert (task.id is not None) == (tool == "task")
        assert not (await task.result()).is_error

    def milliseconds(tool, _):
        start = time.perf_counter()
        portal.call(wait, tool)
        return 1000 * (time.perf_counter() - start)

    measures = {tool: partial(milliseconds, tool) for tool in ("call", "task")}
    targets = [Target("task", "call", at_most=3)]
    row = compare("Features: 50 ms of work, to its result", "ms", measures, targets)
    [(target, ratio)] = row.ratios()
    assert quick or target.holds(ratio)
