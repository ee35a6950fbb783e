"""Resources that are listed from data."""

import gc
import json
import re
import tracemalloc
import weakref
from base64 import urlsafe_b64decode
from functools import partial
from itertools import count

import pytest

from arbormcp import Context, DefinitionError, Depends, RPCError, Server, ToolError
from arbormcp._core.methods import listings
from arbormcp.auth import Principal
from arbormcp.content import ResourceLink
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio

URIS = [f"note://{n}" for n in range(137)]


@pytest.fixture(params=["2026-07-28", "2025-11-25"])
def connect(request):
    return partial(Client, revision=request.param)


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(listings, "PAGE_ENTRIES", 10)


def serving(lister, uri="note://{id}", server=None, **options):
    def note(id: str) -> str:
        return id

    server = server or Server("notes")
    server.resource(uri, list=lister, **options)(note)
    return server


async def listed(client):
    return [resource.uri for resource in await client.list_resources()]


def following(after):
    if after:
        return URIS[URIS.index(after) + 1 :]
    return URIS


def plain_generator():
    yield from URIS


async def async_generator():
    for uri in URIS:
        yield uri


async def returns_a_list():
    return URIS


async def returns_a_generator():
    return async_generator()


def seeks(after: str | None):
    yield from following(after)


def seeks_with_a_limit(after: str = ""):
    assert after is not None
    return following(after)[:4]


async def seeks_async_with_a_limit(after: str | None = None):
    for uri in following(after)[:10]:
        yield uri


LISTERS = {
    "list": lambda: URIS,
    "generator": plain_generator,
    "async generator": async_generator,
    "async list": returns_a_list,
    "async, returning a generator": returns_a_generator,
    "lambda around a coroutine": lambda: returns_a_list(),
    "lambda around an async generator": lambda: async_generator(),
    "after": seeks,
    "after and a limit": seeks_with_a_limit,
    "async, after and a limit": seeks_async_with_a_limit,
}


@pytest.mark.parametrize("kind", LISTERS)
async def test_any_worker_serves_the_next_page(connect, small_pages, kind):
    async with (
        connect(serving(LISTERS[kind]), raise_errors=True) as one,
        connect(serving(LISTERS[kind]), raise_errors=True) as other,
    ):
        uris, params = [], {}
        for number in count():
            page = await [one, other][number % 2].request("resources/list", params)
            uris += [entry["uri"] for entry in page["resources"]]
            if "nextCursor" not in page:
                break
            params = {"cursor": page["nextCursor"]}
    assert uris == URIS and number > 5


async def test_fixed_resources_and_several_listers_share_pages(small_pages):
    server = Server("notes")
    fixed = [f"fixed://{n}" for n in range(13)]
    for uri in fixed:
        server.resource(uri, name=uri)(lambda: "text")
    serving(lambda: URIS[:20], server=server)
    serving(lambda: iter(()), "empty://{id}", server)
    server.mount(serving(lambda: ["child://1"], "child://{id}"), "child")
    async with Client(server) as client:
        assert await listed(client) == [*fixed, *URIS[:20], "child://1"]


async def test_a_lister_has_the_caller_and_its_dependencies_while_it_is_read(connect):
    events = []

    def get_db(ctx: Context):
        events.append("open")
        yield ctx.principal.id
        events.append("close")

    def notes(db=Depends(get_db)):
        try:
            for n in count():
                yield ResourceLink(f"note://{db}-{n}", "Note", title="A note", size=3)
        finally:
            events.append("stop")

    server = Server("notes", cache_ttl=60, cache_scope="public")
    serving(notes, server=server, mime_type="text/markdown")
    async with connect(server, principal=Principal("ada")) as client:
        page = await client.request("resources/list")
    assert page["resources"][0] == {
        "uri": "note://ada-0",
        "name": "Note",
        "title": "A note",
        "mimeType": "text/markdown",
        "size": 3,
    }
    assert page.get("cacheScope", "private") == "private"
    assert events == ["open", "stop", "close"]


class Row(str):
    """A URI that can be counted while it lives."""


@pytest.mark.parametrize("kind", ["plain", "async", "async, returning"])
async def test_a_million_rows_are_never_held(kind):
    most, alive = 0, weakref.WeakValueDictionary()

    def rows():
        nonlocal most
        for n in range(1_000_000):
            if n % 1_000:
                yield "note://filler"
                continue
            yield alive.setdefault(n, Row(f"note://{n}"))
            most = max(most, len(alive))

    async def yields():
        for row in rows():
            yield row

    async def returns():
        return rows()

    lister = {"plain": rows, "async": yields, "async, returning": returns}[kind]
    place = listings.write_cursor(["note://{id}", 999_000, "note://filler"])
    async with Client(serving(lister), raise_errors=True) as client:
        params = {"cursor": listings.write_cursor([-1, place])}
        page = await client.request("resources/list", params)
    assert page["resources"][0]["uri"] == "note://999000"
    assert len(page["resources"]) == 1_000 and "nextCursor" not in page
    assert most <= 3  # Of one row in a thousand.


@pytest.mark.parametrize("with_middleware", [False, True])
async def test_a_page_is_freed_once_it_is_sent(with_middleware):
    links = [ResourceLink(uri, "Note", description="x" * 10_000) for uri in URIS[:100]]
    server = serving(lambda: links)
    if with_middleware:

        @server.middleware
        async def passes(ctx, call_next):
            return await call_next()

    async with Client(server) as client:
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(20):
                await client.request("resources/list")
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
    assert held < 10_000_000  # A page is a megabyte.


async def test_large_entries_make_shorter_pages():
    def notes():
        for uri in URIS[:50]:
            yield ResourceLink(uri, "Note", description="x" * 100_000)

    async with Client(serving(notes)) as client:
        assert len((await client.request("resources/list"))["resources"]) < 50
        assert await listed(client) == URIS[:50]


async def test_what_the_caller_cannot_read_is_not_listed():
    server = serving(lambda: ["note://1", "note://pay", "note://plan"])
    server.resource("note://pay", name="pay", scopes=["hr"])(lambda: "")
    server.resource("note://plan", name="plan", visible=lambda ctx: False)(lambda: "")
    serving(lambda: 1 / 0, "hr://{id}", server, scopes=["hr"])
    serving(lambda: 1 / 0, "off://{id}", server, visible=lambda ctx: False)
    async with Client(server, principal=Principal("ada")) as client:
        assert await listed(client) == ["note://1"]


def refuses():
    raise ToolError("Sign in first.")


async def asks(ctx: Context):
    await ctx.elicit("Sure?")


@pytest.mark.parametrize(
    ("lister", "message"),
    [
        (lambda: "note://1", "in a list or by yielding"),
        (lambda: None, "in a list or by yielding"),
        (lambda: [1], "not a int"),
        (lambda after: URIS, "only what follows `after`"),
        (lambda after: [after or "note://0", "note://1"], "only what follows"),
        (lambda: 1 / 0, "incident"),
        (refuses, "Sign in first"),
        (asks, "cannot ask"),
    ],
    ids=range(8),
)
async def test_a_listers_mistake_is_an_error(lister, message):
    async with Client(serving(lister), answers=[True]) as client:
        with pytest.raises(RPCError, match=message):
            await client.list_resources()


@pytest.mark.parametrize(
    "place", ["x", [], ["gone://{id}", 5], ["note://{id}", -1]], ids=str
)
async def test_a_bad_cursor_is_refused(place):
    cursor = listings.write_cursor([-1, listings.write_cursor(place)])
    async with Client(serving(lambda: URIS)) as client:
        with pytest.raises(RPCError, match="Invalid cursor"):
            await client.request("resources/list", {"cursor": cursor})


def by_number(after: int | None = None): ...


@pytest.mark.parametrize(
    ("lister", "uri", "message"),
    [
        (URIS, "note://{id}", "list= takes a function"),
        (lambda page: [], "note://{id}", "only the Context, dependencies and `after`"),
        (by_number, "note://{id}", "the last URI listed"),
    ],
    ids=range(3),
)
def test_a_wrong_lister_is_refused(lister, uri, message):
    with pytest.raises(DefinitionError, match=message):
        serving(lister, uri)


CHANGES = {
    "an earlier row goes": lambda rows: rows.pop(2),
    "a row comes first": lambda rows: rows.insert(0, "note://new"),
    "the last listed row goes": lambda rows: rows.pop(9),
    "the next row goes": lambda rows: rows.pop(10),
    "the last listed row moves to the end": lambda rows: rows.append(rows.pop(9)),
}


async def pages_after(client, change):
    """Every page, with a change between the first and the second."""
    pages = [await client.request("resources/list")]
    change()
    while cursor := pages[-1].get("nextCursor"):
        pages.append(await client.request("resources/list", {"cursor": cursor}))
    return pages


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("change", CHANGES)
async def test_a_change_between_pages_skips_no_row(small_pages, change, is_async):
    rows = list(URIS)

    async def yields():
        for row in rows:
            yield row

    async with Client(serving(yields if is_async else lambda: rows)) as client:
        pages = await pages_after(client, lambda: CHANGES[change](rows))
    seen = [entry["uri"] for page in pages for entry in page["resources"]]
    assert seen[:10] == URIS[:10]
    assert (
        seen[10:] == rows[min(rows.index(one) for one in URIS[10:12] if one in rows) :]
    )


async def test_a_listing_that_has_lost_its_place_says_so(small_pages):
    rows = list(URIS)
    async with Client(serving(lambda: rows)) as client:
        with pytest.raises(RPCError, match="List again"):
            await pages_after(client, lambda: rows.__delitem__(slice(5, 15)))


@pytest.mark.parametrize("lister", [following, plain_generator])
async def test_a_cursor_names_no_hidden_row(small_pages, lister):
    own = [URIS[3], *URIS[45:58], URIS[130]]
    server = serving(lister, visible=lambda ctx: ctx.uri in (None, *own))
    async with Client(server) as client:
        pages = await pages_after(client, lambda: None)
    assert [entry["uri"] for page in pages for entry in page["resources"]] == own
    for page in pages[:-1]:
        inner = json.loads(urlsafe_b64decode(page["nextCursor"]))[1]
        named = re.findall(r"note://\d+", urlsafe_b64decode(inner).decode())
        assert named and set(named) <= set(own)
