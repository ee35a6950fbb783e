"""`Depends`: who gets what, on which thread, and what a provider sees of the end."""

# ruff: noqa: B008
import sqlite3
import threading
import time
from contextlib import asynccontextmanager, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import count
from typing import Annotated

import anyio
import fastapi
import fastapi.security
import pydantic
import pytest
import sqlalchemy
from sqlalchemy import orm

from arbormcp import (
    Context,
    DefinitionError,
    Depends,
    Limits,
    Plugin,
    RPCError,
    Server,
    ToolError,
    prompt,
    resource,
    tool,
)
from arbormcp.auth import Principal
from arbormcp.content import ToolResult
from arbormcp.testing import Client
from tests.support import until

pytestmark = pytest.mark.anyio


def transaction(kind, events):
    """A provider of each kind that has a second half."""

    def plain():
        try:
            yield events
        except Exception as error:
            events.append(f"rollback {type(error).__name__}")
            raise
        events.append("commit")

    async def awaited():
        try:
            yield events
        except Exception as error:
            await anyio.sleep(0.001)
            events.append(f"rollback {type(error).__name__}")
            raise
        await anyio.sleep(0.001)
        events.append("commit")

    return {
        "plain": plain,
        "async": awaited,
        "manager": contextmanager(plain),
        "async manager": asynccontextmanager(awaited),
    }[kind]


KINDS = ["plain", "async", "manager", "async manager"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("with_middleware", [False, True])
async def test_a_generator_sees_every_outcome(connect, kind, with_middleware):
    server = Server("desk", limits=Limits(max_result_bytes=5_000))
    events = []
    Db = Annotated[list, Depends(transaction(kind, events))]
    if with_middleware:

        @server.middleware
        async def wrap(ctx, call_next):
            with anyio.fail_after(30):
                return await call_next()

    @server.tool
    async def act(how: str, db: Db, ctx: Context) -> list[int]:
        match how:
            case "refuse":
                raise ToolError("No.")
            case "crash":
                raise KeyError
            case "mistype":
                return ["one"]
            case "overflow":
                return [1] * 5_000
            case "report":
                return ToolResult("No.", is_error=True)
            case "ask":
                await ctx.elicit("Sure?")
            case "hang":
                db.append("hanging")
                await anyio.sleep_forever()
        return [1]

    @server.tool(timeout=0.05)
    async def slow(db: Db) -> None:
        await anyio.sleep_forever()

    async def outcome(how):
        events.clear()
        result = await client.call_tool("act", {"how": how})
        return result.is_error, *events

    async with connect(server, answers=[True, False]) as client:
        assert await outcome("succeed") == (False, "commit")
        assert await outcome("refuse") == (True, "rollback ToolError")
        assert await outcome("crash") == (True, "rollback KeyError")
        assert await outcome("mistype") == (True, "rollback ResultError")
        assert await outcome("overflow") == (True, "rollback ToolError")
        assert await outcome("report") == (True, "rollback ReturnedError")
        assert await outcome("ask") == (False, "rollback Error", "commit")
        assert await outcome("ask") == (True, "rollback Error", "rollback Declined")
        assert await outcome(["not text"]) == (True,)

        events.clear()
        async with anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "act", {"how": "hang"})
            await until(lambda: events)
            group.cancel_scope.cancel()
        await until(lambda: events == ["hanging", "rollback Error"])

        events.clear()
        assert "timed out after 0.05 s" in (await client.call_tool("slow")).text
    # On a busy machine the time may run out before a thread has begun the provider.
    assert events == ["rollback TimeoutError"] or (not events and "async" not in kind)


@pytest.mark.parametrize("kind", ["plain", "manager"])
async def test_and_every_outcome_of_a_plain_handler(connect, kind, hold_time_outs):
    server, events = Server("desk"), []
    began, go = threading.Event(), threading.Event()
    hold_time_outs(until=began.is_set)
    Db = Annotated[list, Depends(transaction(kind, events))]

    @server.tool
    def act(how: str, db: Db, ctx: Context) -> list[int]:
        match how:
            case "crash":
                raise KeyError
            case "mistype":
                return ["one"]
            case "report":
                return ToolResult("No.", is_error=True)
            case "ask":
                ctx.block_on(ctx.elicit("Sure?"))
            case "defer":
                return as_async([1])
        return [1]

    @server.tool(timeout=0.05)
    def slow(db: Db) -> None:
        began.set()
        go.wait(30)

    async def as_async(value):
        await anyio.sleep(0)
        return value

    async def outcome(how):
        events.clear()
        result = await client.call_tool("act", {"how": how})
        return result.is_error, *events

    async with connect(server, answers=[True]) as client:
        assert await outcome("succeed") == (False, "commit")
        assert await outcome("crash") == (True, "rollback KeyError")
        assert await outcome("mistype") == (True, "rollback ResultError")
        assert await outcome("report") == (True, "rollback ReturnedError")
        assert await outcome("ask") == (False, "rollback Error", "commit")
        assert await outcome("defer") == (False, "commit")

        events.clear()
        assert "timed out after 0.05 s" in (await client.call_tool("slow")).text
        assert not events
        go.set()
        await until(lambda: events == ["rollback TimeoutError"])


@pytest.mark.parametrize("by", ["the client", "middleware"])
@pytest.mark.parametrize(
    ("moment", "expected"),
    [
        ("opening", ["opening", "rollback"]),
        ("running", ["opening", "running", "rollback"]),
        ("closing", ["opening", "running", "closing", "commit"]),
    ],
)
async def test_plain_steps_are_cancelled_between_them(server, by, moment, expected):
    events, go, scopes = [], threading.Event(), []

    def reach(now):
        events.append(now)
        if now == moment:
            go.wait(30)

    async def note(event):
        await anyio.sleep(0.001)
        events.append(event)

    def database(ctx: Context):
        reach("opening")
        try:
            yield
        except Exception:
            ctx.block_on(note("rollback"))
            raise
        reach("closing")
        ctx.block_on(note("commit"))

    @server.tool
    def save(db=Depends(database)) -> None:
        reach("running")

    @server.middleware
    async def cancellable(ctx, call_next):
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            return await call_next()

    async with Client(server) as client:
        async with anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "save")
            await until(lambda: moment in events)
            await anyio.wait_all_tasks_blocked()
            (scopes[0] if by == "middleware" else group.cancel_scope).cancel()
            with anyio.CancelScope(shield=True):
                await anyio.wait_all_tasks_blocked()
            go.set()
        await until(lambda: events[-1] in ("commit", "rollback"))
    assert events == expected


async def test_a_call_that_has_committed_in_time_gives_its_result(
    server, hold_time_outs
):
    began, is_blocked, committed = (threading.Event() for _ in range(3))
    hold_time_outs(until=is_blocked.is_set)

    def database():
        yield
        committed.set()

    @server.tool(timeout=0.5)
    def save(db=Depends(database)) -> str:
        began.set()
        is_blocked.wait(30)
        return "saved"

    async def block_the_loop():
        await until(began.is_set)
        is_blocked.set()
        committed.wait(30)
        time.sleep(0.5)

    async with Client(server) as client, anyio.create_task_group() as group:
        group.start_soon(block_the_loop)
        assert (await client.call_tool("save")).text == "saved"


async def test_a_plain_commit_has_the_cleanup_time_out():
    server, go = Server("desk", limits=Limits(cleanup_timeout=0.1)), threading.Event()

    def stuck():
        yield
        go.wait(30)

    @server.tool
    def save(db=Depends(stuck)) -> None:
        pass

    async with Client(server) as client:
        result = await client.call_tool("save")
        go.set()
    assert "timed out after 0.1 s" in result.text


@pytest.mark.parametrize("kind", KINDS)
async def test_a_failing_commit_fails_the_call(server, kind):
    events = []

    def commit(outer=Depends(transaction(kind, events))):
        yield
        raise OSError("password=hunter2")

    @server.tool
    def save(db=Depends(commit)) -> str:
        return "saved"

    async with Client(server) as client:
        result = await client.call_tool("save")
    assert result.is_error and "incident" in result.text
    assert "hunter2" not in result.text
    assert events == ["rollback OSError"]


async def test_a_provider_rewords_a_failure_but_cannot_swallow_it(server, connect):
    async def rewords():
        try:
            yield
        except Exception as error:
            raise ToolError("The database refused.") from error

    def swallows():
        try:
            yield
        except Exception:
            return

    @server.tool
    async def act(fail: bool, ctx: Context, a=Depends(rewords), b=Depends(swallows)):
        await ctx.elicit("Sure?")
        return 1 / (not fail)

    async with connect(server, answers=[True, True]) as client:
        assert (await client.call_tool("act", {"fail": False})).text == "1.0"
        failed = await client.call_tool("act", {"fail": True})
    assert failed.is_error and failed.text == "The database refused."


async def test_each_runs_once_and_they_close_in_reverse(server):
    events = []

    async def base(ctx: Context):
        events.append(f"open base for {ctx.principal.id}")
        yield object()
        events.append("close base")

    def left(value=Depends(base)):
        yield value
        events.append("close left")

    class Right:
        def __init__(self, value: Annotated[object, Depends(base)], limit: int = 7):
            self.value, self.limit = value, limit

    @server.tool
    def act(a: Annotated[object, Depends(left)], b: Right = Depends(Right)) -> int:
        assert a is b.value
        return b.limit

    async with Client(server, principal=Principal("ada")) as client:
        [listed] = await client.list_tools()
        assert not listed.input_schema.get("properties")
        assert (await client.call_tool("act", {"a": 1})).is_error
        assert (await client.call_tool("act", {"limit": 1})).is_error
        for _ in range(2):
            assert (await client.call_tool("act")).text == "7"
    assert events == ["open base for ada", "close left", "close base"] * 2


async def test_any_callable_provides(server):
    async def fetch(value):
        return value

    class Source:
        async def __call__(self, ctx: Context):
            yield ctx.name

        def method(self):
            yield "method"

    @server.tool
    async def act(
        a=Depends(lambda: fetch("lambda")),
        b=Depends(partial(fetch, "partial")),
        c=Depends(Source()),
        d=Depends(Source().method),
        e=Depends(lru_cache(lambda: "cached")),
        f=Depends(str),
    ) -> list[str]:
        return [a, b, c, d, e, f]

    async with Client(server, raise_errors=True) as client:
        got = (await client.call_tool("act")).structured_content
    assert got == ["lambda", "partial", "act", "method", "cached", ""]


async def test_resources_prompts_completers_and_tasks_are_supplied(server):
    events = []
    Db = Annotated[list, Depends(transaction("async", events))]

    def suggest(typed: str, db: Db):
        return [typed + "1"]

    @server.resource("note://{id}", complete={"id": suggest})
    def note(id: int, db: Db) -> str | None:
        return "text" if id else None

    @server.prompt
    def draft(topic: str, db: Db) -> str:
        return topic

    @server.tool(task=True)
    async def later(db: Db) -> int:
        return 1

    async with Client(server) as client:
        assert (await client.read_resource("note://1"))[0].text == "text"
        assert await client.complete("note://{id}", "id", "4") == ["41"]
        [listed] = await client.list_prompts()
        assert [argument.name for argument in listed.arguments] == ["topic"]
        await client.get_prompt("draft", {"topic": "tea"})
        task = await client.start_task("later")
        assert task.id and (await task.result()).text == "1"
        with pytest.raises(RPCError):
            await client.read_resource("note://0")
    assert events == [*["commit"] * 4, "rollback NotFound"]


class Store:
    """Its providers are its own methods."""

    name = "store"

    async def open(self, ctx: Context):
        yield f"{self.name}:{ctx.state}"

    def user(self, db=Depends(open)):
        return db

    def notes(self, db=Depends(open)):
        return [f"note://{db}"]

    @tool
    def act(self, db: Annotated[str, Depends(user)]) -> str:
        return db

    @resource("note://{id}", list=notes)
    def note(self, id: str) -> str:
        return id

    @prompt
    async def draft(self, db=Depends(open)) -> str:
        return db


class StorePlugin(Store, Plugin):
    def on_init(self, ctx):
        ctx.add(self)


WAYS = {
    "class": lambda server: server.add(Store),
    "per request": lambda server: server.add(Store, per_request=True),
    "object": lambda server: server.add(Store()),
    "plugin": lambda server: server.use(StorePlugin()),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mounted", [False, True])
async def test_classes_plugins_and_mounted_servers(server, way, mounted):
    def lifespan():
        yield "own"

    served = Server("child", lifespan=lifespan)
    WAYS[way](served)
    if mounted:
        server.mount(served)
        served = server
    async with (
        Client(served, raise_errors=True) as client,
        Client(served, overrides={Store.open: lambda: "fake"}) as faked,
    ):
        assert (await faked.call_tool("act")).text == "fake"
        assert (await client.call_tool("act")).text == "store:own"
        [message] = (await client.get_prompt("draft")).messages
        assert message.content.text == "store:own"
        assert [one.uri for one in await client.list_resources()] == [
            "note://store:own"
        ]
        assert [one.uri for one in await faked.list_resources()] == ["note://fake"]


async def test_an_instance_is_not_shown_a_returned_error(server):
    seen = []

    class Unit:
        def __enter__(self):
            return self

        def __exit__(self, kind, error, traceback):
            seen.append(error)

        @tool
        def act(self) -> ToolResult:
            return ToolResult("No.", is_error=True)

    server.add(Unit, per_request=True)
    async with Client(server) as client:
        assert (await client.call_tool("act")).is_error
    assert seen == [None]


@pytest.mark.parametrize("threads", [0, 1, 4])
async def test_sqlite3_stays_on_one_thread(tmp_path, threads):
    server = Server("desk", threads=threads)
    path = tmp_path / "db"
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE notes (n)")

    def get_db():
        with closing(sqlite3.connect(path, timeout=60)) as db, db:
            db.execute("PRAGMA synchronous = OFF")
            yield db

    async def pause():
        await anyio.sleep(0.001)
        yield

    @server.tool
    def add(n: int, db=Depends(get_db), paused=Depends(pause)) -> None:
        db.execute("INSERT INTO notes VALUES (?)", (n,))
        if n % 3 == 0:
            raise ToolError("Undo.")

    async with (
        Client(server, raise_errors=True) as client,
        anyio.create_task_group() as group,
    ):
        for n in range(30):
            group.start_soon(client.call_tool, "add", {"n": n})
    with closing(sqlite3.connect(path)) as db:
        kept = {n for [n] in db.execute("SELECT n FROM notes")}
    assert kept == {n for n in range(30) if n % 3}


class Base(orm.MappedAsDataclass, orm.DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "rows"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True, init=False)
    secret: orm.Mapped[str]


@dataclass
class Shown:
    id: int
    secret: str


@pytest.mark.parametrize("expires", [False, True])
async def test_middleware_passes_on_rows_that_expire_with_their_session(
    server, tmp_path, expires
):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db")
    Base.metadata.create_all(engine)

    def get_db():
        with orm.Session(engine, expire_on_commit=expires) as db, db.begin():
            yield db

    @server.middleware
    async def redact(ctx, call_next):
        row = await call_next()
        if ctx.arguments["hide"]:
            row.secret = "***"
        return row

    @server.tool(confirm=True)
    def add(hide: bool, db=Depends(get_db)) -> Shown:
        db.add(row := Row("hunter2"))
        db.flush()
        return row

    async with Client(server, answers=[True, True]) as client:
        passed = await client.call_tool("add", {"hide": False})
        changed = await client.call_tool("add", {"hide": True})
    engine.dispose()
    assert passed.structured_content == {"id": 1, "secret": "hunter2"}
    assert changed.is_error == expires and "hunter2" not in changed.text


async def test_middleware_sends_what_was_checked_before_the_cleanup(server):
    ticks = count()

    class Stamped(pydantic.BaseModel):
        @pydantic.computed_field
        def tick(self) -> int:
            return next(ticks)

    def get_row():
        yield (row := {"id": 1})
        row.clear()

    @server.middleware
    async def reads(ctx, call_next):
        value = await call_next()
        assert ctx.name == "emptied" or isinstance(value, Stamped)
        return value

    @server.tool
    def emptied(row=Depends(get_row)) -> dict[str, int]:
        return row

    @server.tool
    def stamped(row=Depends(get_row)) -> Stamped:
        return Stamped()

    async with Client(server, raise_errors=True) as client:
        assert (await client.call_tool("emptied")).structured_content == {"id": 1}
        assert "tick" in (await client.call_tool("stamped")).structured_content


async def test_a_provider_may_ask_and_serve_a_custom_method(server, connect):
    async def region(ctx: Context):
        yield await ctx.elicit("Which region?", str)

    class Methods(Plugin):
        def on_init(self, ctx):
            ctx.add_method("desk/who", lambda who=Depends(lambda: "ada"): {"who": who})

    @server.tool
    def where(region=Depends(region)) -> str:
        return region

    server.use(Methods())
    async with connect(server, answers=["north"]) as client:
        assert (await client.call_tool("where")).text == "north"
        assert (await client.request("desk/who"))["who"] == "ada"
        with pytest.raises(RPCError):
            await client.request("desk/who", {"who": "root"})


async def test_a_small_blocking_pool_does_not_starve_the_threads():
    server = Server("desk", threads=3)
    pool = threading.Semaphore(2)

    def connection():
        assert pool.acquire(timeout=20)
        try:
            yield
        finally:
            pool.release()

    @server.tool
    async def awaited(db=Depends(connection)) -> None:
        await anyio.sleep(0.001)

    @server.tool
    def plain(db=Depends(connection)) -> None:
        pass

    async with (
        Client(server, raise_errors=True) as client,
        anyio.create_task_group() as group,
    ):
        for name in ["awaited", "plain"] * 50:
            group.start_soon(client.call_tool, name)
    assert pool.acquire(False) and pool.acquire(False)


@pytest.mark.parametrize(
    ("kind", "cleanup_timeout"), [("plain", 30), ("async", 30), ("plain", 0.01)]
)
async def test_nothing_closes_under_a_plain_handler_that_runs_on(kind, cleanup_timeout):
    server = Server("desk", limits=Limits(cleanup_timeout=cleanup_timeout))
    events, go = [], threading.Event()

    @server.tool
    def stuck(db=Depends(transaction(kind, events))) -> None:
        events.append("began")
        go.wait(30)
        events.append("ended")

    async with Client(server) as client, anyio.create_task_group() as outer:

        async def release():
            await anyio.sleep(0.15)
            go.set()

        async with anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "stuck")
            await until(lambda: events)
            outer.start_soon(release)
            group.cancel_scope.cancel()
        await until(lambda: len(events) == 3)
    assert events == ["began", "ended", "rollback Error"]


async def test_a_commit_outlives_a_cancellation_but_not_its_own_time_out(
    hold_time_outs,
):
    server = Server("desk", limits=Limits(cleanup_timeout=1))
    events, has_committed = [], anyio.Event()
    hold_time_outs(until=has_committed.is_set)

    async def commit(ctx: Context, outer=Depends(transaction("plain", events))):
        yield
        events.append("committing")
        await anyio.sleep(ctx.arguments["seconds"])

    @server.tool
    async def save(seconds: float, db=Depends(commit)) -> None:
        pass

    async with Client(server) as client:
        async with anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "save", {"seconds": 0.05})
            await until(lambda: events)
            group.cancel_scope.cancel()
        await until(lambda: events == ["committing", "commit"])
        has_committed.set()
        events.clear()
        assert "timed out" in (await client.call_tool("save", {"seconds": 60})).text
        await until(lambda: events == ["committing", "rollback TimeoutError"])


async def test_a_provider_may_hold_a_task_group_or_a_deadline(server):
    events = []

    async def crash():
        raise OSError

    async def helper(ctx: Context, db=Depends(transaction("async", events))):
        with anyio.fail_after(ctx.arguments["within"]):
            async with anyio.create_task_group() as group:
                if ctx.arguments["crashes"]:
                    group.start_soon(crash)
                yield

    @server.tool
    async def act(sleep: float, within: float, crashes: bool, held=Depends(helper)):
        await anyio.sleep(sleep)
        return "done"

    async def fails(sleep, within, crashes):
        arguments = {"sleep": sleep, "within": within, "crashes": crashes}
        return (await client.call_tool("act", arguments)).is_error

    async with Client(server) as client:
        assert await fails(30, 0.01, False)
        assert await fails(30, 30, True)
        assert not await fails(0, 30, False)
    assert [event.split()[0] for event in events] == ["rollback", "rollback", "commit"]


async def test_context_variables_reach_the_handler_and_no_other_call(server):
    tenant = ContextVar("tenant", default="nobody")

    async def scoped(ctx: Context):
        token = tenant.set(ctx.arguments["name"])
        yield
        tenant.reset(token)

    def opened():
        return tenant.get()

    @server.tool
    def who(name: str, a=Depends(opened), b=Depends(scoped)) -> list[str]:
        return [a, tenant.get()]

    async with Client(server, raise_errors=True) as client:
        for name in ["acme", "bolt"]:
            result = await client.call_tool("who", {"name": name})
            assert result.structured_content == ["nobody", name]


@pytest.mark.parametrize("yields", [0, 2])
async def test_a_generator_must_yield_once(server, yields):
    def wrong():
        yield from range(yields)

    @server.tool
    def act(db=Depends(wrong)) -> None:
        pass

    async with Client(server, raise_errors=True) as client:
        with pytest.raises(Exception, match=r"provider .*wrong.* yield"):
            await client.call_tool("act")


async def test_fastapis_depends(server):
    events, numbers = [], iter(range(10))

    def number():
        return next(numbers)

    class Paging:
        def __init__(self, first: Annotated[int, fastapi.Depends(number)]):
            self.first = first

    @server.tool
    async def act(
        paging: Annotated[Paging, fastapi.Depends()],
        same: int = Depends(number),
        fresh: int = fastapi.Depends(number, use_cache=False),
        db=fastapi.Depends(transaction("plain", events), scope="function"),
    ) -> list[int]:
        return [paging.first, same, fresh]

    async with Client(server) as client:
        assert (await client.call_tool("act")).structured_content == [0, 0, 1]
    async with Client(server, overrides={number: lambda: 9}) as client:
        assert (await client.call_tool("act")).structured_content == [9, 9, 9]
    assert events == ["commit", "commit"]


def needs_request(request: fastapi.Request): ...
def may_need_request(request: fastapi.Request | None = None): ...
def needs_tasks(tasks: fastapi.BackgroundTasks = None): ...
def needs_header(token: Annotated[str, fastapi.Header()] = ""): ...
def needs_cookie(token: str = fastapi.Cookie("")): ...
def needs_query(q: str): ...
def needs_bearer(token=fastapi.Depends(fastapi.security.HTTPBearer())): ...
def needs_scopes(user=fastapi.Security(dict, scopes=["me"])): ...
def positional(ctx: Context, /): ...


@pytest.mark.parametrize(
    ("provider", "message"),
    [
        (needs_request, r"needs_request\(\), parameter 'request'.*ctx.headers"),
        (may_need_request, "parameter 'request'.*ctx.headers"),
        (needs_tasks, "parameter 'tasks'"),
        (needs_header, "Header is fastapi's"),
        (needs_cookie, "Cookie is fastapi's"),
        (needs_query, "nothing supplies it"),
        (needs_bearer, "HTTPBearer reads FastAPI's request"),
        (needs_scopes, "Use scopes="),
        (positional, "positional-only"),
        (Store.open, "depends on a method"),
        ("value", "takes a function"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_registration_names_what_cannot_be_supplied(server, provider, message):
    def act(value=fastapi.Depends(provider)) -> None: ...

    with pytest.raises(DefinitionError, match=message):
        server.tool(act)


async def test_an_override_may_wrap_the_original(server):
    events = []
    get_db = transaction("async", events)

    def wrapper(real=Depends(get_db)):
        return "wrapped"

    @server.tool(task=True)
    def act(a=Depends(get_db), b=Depends(get_db)) -> list[str]:
        return [a, b]

    async with Client(server, overrides={get_db: wrapper}) as client:
        result = await (await client.start_task("act")).result()
    assert result.structured_content == ["wrapped", "wrapped"]
    assert events == ["commit"]
