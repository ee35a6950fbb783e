"""Resources that are listed from data, by the `list=` function of their template."""

import inspect
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated, Any, cast

import msgspec
from anyio.lowlevel import checkpoint
from msgspec.structs import replace

from arbormcp._core.call.call import Call
from arbormcp._core.call.invoke import Steps, invoke
from arbormcp._core.methods import listings
from arbormcp._core.methods.catalog import Catalog
from arbormcp._core.methods.extension import Extension, Page, Source
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.arguments import Arguments
from arbormcp._declare.definitions import Definition, Kind, Template
from arbormcp._schema.signatures import underlying
from arbormcp._wire.content import ResourceLink
from arbormcp._wire.errors import INVALID_PARAMS, ResultError, RPCError
from arbormcp._wire.listings import ResourceInfo
from arbormcp._wire.messages import Result
from arbormcp._wire.params import Params

# Without `after`, each page reads past the rows before it. Pages then grow with the
# offset, up to this many times the first, so that a whole walk stays affordable.
MAX_GROWTH = 20
# Other calls get a turn after this many rows of an async function.
ROWS_PER_TURN = 2_000

_WRONG = "A list= function must give URIs or ResourceLinks"


class _Place(msgspec.Struct, array_like=True):
    """Where a walk stands. Any worker can go on from here."""

    template: str
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**48)] = 0
    after: str | None = None


class Listers(Extension, Source):
    """Runs each template's lister through the gate, a page at a time."""

    def __init__(self, run: ServerRun) -> None:
        self._catalog = run.catalog
        self.sources = [self]

    def has_pages(self, kind: Kind) -> bool:
        return kind == "resource" and bool(self._templates())

    async def page(self, call: Call, kind: Kind, cursor: str | None) -> Page:
        templates = [
            one for one in self._templates() if self._catalog.offers(call, one)
        ]
        place = None
        if cursor is not None:
            place = listings.read_cursor(cursor, _Place)
            keys = [template.key for template in templates]
            if place.template not in keys:
                raise RPCError(INVALID_PARAMS, listings.INVALID_CURSOR)
            templates = templates[keys.index(place.template) :]
        entries: list[bytes] = []
        for template in templates:
            place = place or _Place(template.key)
            room = listings.page_budget(call) - sum(map(len, entries))
            if entries and (len(entries) >= listings.PAGE_ENTRIES or room <= 0):
                return Page(entries, listings.write_cursor(place))
            walk = _Walk(self._catalog, call, template, place, len(entries), room)
            entries += await walk.run()
            if walk.following is not None:
                return Page(entries, listings.write_cursor(walk.following))
            place = None
        return Page(entries, None)

    def _templates(self) -> list[Template]:
        templates = tuple(self._catalog.registry.templates.values())
        return [template for template in templates if template.lister is not None]


class _Walk:
    """One page of one lister. Its rows are read while its providers are open."""

    def __init__(
        self,
        catalog: Catalog,
        call: Call,
        template: Template,
        place: _Place,
        taken: int,
        room: int,
    ) -> None:
        assert template.lister is not None
        self.following: _Place | None = None
        self._catalog = catalog
        self._call = call
        self._template = template
        self._lister = template.lister
        self._place = place
        self._room = room
        self._seeks = "after" in self._lister.arguments.schema.get("properties", ())
        self._skip = 0 if self._seeks else place.offset
        usual = listings.PAGE_ENTRIES
        self._size = min(max(usual, self._skip // 4), usual * MAX_GROWTH) - taken
        self._entries: list[bytes] = []

    async def run(self) -> list[bytes]:
        lister, template = self._lister, self._template
        is_async = lister.is_async or inspect.isasyncgenfunction(
            underlying(lister.function)
        )
        reader = replace(
            lister,
            function=self._read_async if is_async else self._read_plain,
            is_async=is_async,
            tags=template.tags,
            timeout=template.timeout,
        )
        try:
            await invoke(self._call, reader, Params(), Steps(self._bind, self._render))
        finally:
            # The reader leads back to the call, and a circle would keep every page.
            self._call.definition = lister
        return self._entries

    def _bind(self, call: Call, reader: Definition, params: Params) -> dict[str, Any]:
        if not self._seeks:
            return {}
        [parameter] = cast(Arguments, self._lister.arguments).parameters
        if self._place.after is None and not parameter.required:
            return {}
        return {"after": self._place.after}

    def _read_plain(self, *instance: Any, **supplied: Any) -> Any:
        """The page or, for a lambda around an async function, a coroutine for it."""
        kept: list[Any] = []
        while True:
            rows = self._lister.function(*instance, **supplied)
            if inspect.isawaitable(rows) or isinstance(rows, AsyncIterable):
                return self._read_on(rows, instance, supplied)
            before = len(kept)
            with _iterating(rows) as iterator:
                end = self._skip + self._size + 1 - before
                kept += islice(iterator, self._skip, end)
            if not self._asks_again(kept, before, supplied):
                return self._page_of(kept)

    async def _read_async(self, *instance: Any, **supplied: Any) -> list[ResourceInfo]:
        rows = self._lister.function(*instance, **supplied)
        return await self._read_on(rows, instance, supplied)

    async def _read_on(
        self, rows: Any, instance: tuple[Any, ...], supplied: dict[str, Any]
    ) -> list[ResourceInfo]:
        kept: list[Any] = []
        while True:
            if inspect.isawaitable(rows):
                rows = await rows
            before = len(kept)
            if isinstance(rows, AsyncIterable):
                await self._take_async(rows, kept)
            else:
                await self._take_in_turns(rows, kept)
            if not self._asks_again(kept, before, supplied):
                return self._page_of(kept)
            rows = self._lister.function(*instance, **supplied)

    async def _take_async(self, rows: AsyncIterable[Any], kept: list[Any]) -> None:
        position = 0
        try:
            async for row in rows:
                position += 1
                if position > self._skip:
                    kept.append(row)
                    if len(kept) > self._size:
                        break
                if not position % ROWS_PER_TURN:
                    await checkpoint()
        finally:
            if inspect.isasyncgen(rows):
                await rows.aclose()

    async def _take_in_turns(self, rows: Any, kept: list[Any]) -> None:
        with _iterating(rows) as iterator:
            for position in range(0, self._skip, ROWS_PER_TURN):
                count = min(ROWS_PER_TURN, self._skip - position)
                if len(list(islice(iterator, count))) < count:
                    return
                await checkpoint()
            kept += islice(iterator, self._size + 1 - len(kept))

    def _asks_again(
        self, kept: list[Any], before: int, supplied: dict[str, Any]
    ) -> bool:
        """With `after` a lister may have a LIMIT, so only no rows mean the end."""
        if not self._seeks or len(kept) == before:
            return False
        after = supplied.get("after")
        first, last = self._entry(kept[before]), self._entry(kept[-1])
        if after in (first.uri, last.uri):
            raise ResultError("A list= function must give only what follows `after`.")
        supplied["after"] = last.uri
        return len(kept) <= self._size

    def _page_of(self, rows: list[Any]) -> list[ResourceInfo]:
        """`rows` has one more than a page holds, unless they are the last."""
        page: list[ResourceInfo] = []
        room = self._room
        for row in rows[: self._size]:
            entry = self._entry(row)
            room -= len(msgspec.json.encode(entry)) + 1
            if room < 0 and page:
                break
            page.append(entry)
        self.following = None
        if len(page) < len(rows):
            offset = self._place.offset + len(page)
            self.following = _Place(self._template.key, offset, page[-1].uri)
        return page

    def _entry(self, row: Any) -> ResourceInfo:
        mime_type = self._template.listed_mime_type
        if isinstance(row, str):
            uri = str(row)  # It may be of a subclass, which JSON cannot carry.
            return ResourceInfo(name=uri, uri=uri, mime_type=mime_type)
        if not isinstance(row, ResourceLink):
            raise ResultError(f"{_WRONG}, not a {type(row).__name__}.")
        has_titles = self._call.revision.titles
        return ResourceInfo(
            name=row.name,
            uri=row.uri,
            title=row.title if has_titles else None,
            description=row.description,
            mime_type=row.mime_type or mime_type,
            size=row.size,
            annotations=row.annotations,
            meta=row.meta if has_titles else None,
        )

    def _render(self, call: Call, reader: Definition, value: Any) -> Result:
        """What is listed meets the checks that reading it would."""
        is_list = isinstance(value, list | tuple)
        if not is_list or not all(isinstance(one, ResourceInfo) for one in value):
            raise ResultError("For a listing, middleware must return its entries.")
        if self._catalog.may_withhold(call):
            withholds = self._catalog.withholds
            value = [entry for entry in value if not withholds(call, entry._key)]
        self._entries = [msgspec.json.encode(entry) for entry in value]
        return b"{}"


@contextmanager
def _iterating(rows: Any) -> Iterator[Iterator[Any]]:
    if isinstance(rows, str) or not isinstance(rows, Iterable):
        raise ResultError(f"{_WRONG}, in a list or by yielding them.")
    try:
        yield iter(rows)
    finally:
        if inspect.isgenerator(rows):
            rows.close()
