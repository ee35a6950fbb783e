"""Resources that are listed from data, by the `list=` function of their template."""

import inspect
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Annotated, Any, NamedTuple, cast

import msgspec
from anyio.lowlevel import checkpoint
from msgspec.structs import replace

from arbormcp._core.call.call import Call
from arbormcp._core.call.invoke import Steps, invoke
from arbormcp._core.methods import listings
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
    """Where a listing stands in a template's rows. Any worker can go on from here."""

    template: str
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**48)] = 0
    after: str | None = None  # The URI of the last row so far.
    next: str | None = None  # That of the row which followed it.


class _Templates(NamedTuple):
    """Those that have a lister."""

    generation: int
    all: list[Template]
    positions: dict[str, int]


class Listers(Extension, Source):
    """Runs each template's lister through the gate, a page at a time."""

    def __init__(self, run: ServerRun) -> None:
        self._catalog = run.catalog
        self._cached = _Templates(-1, [], {})
        self.sources = [self]

    def has_pages(self, kind: Kind) -> bool:
        return kind == "resource" and bool(self._templates().all)

    async def page(self, call: Call, kind: Kind, cursor: str | None) -> Page:
        catalog, templates = self._catalog, self._templates()
        place, first = None, 0
        if cursor is not None:
            place = listings.read_cursor(cursor, _Place)
            first = templates.positions.get(place.template, -1)
            if first < 0 or not catalog.offers(call, templates.all[first]):
                raise RPCError(INVALID_PARAMS, listings.INVALID_CURSOR)
        withholds = None
        if catalog.may_withhold(call):
            withholds = partial(catalog.withholds, call)
        entries: list[bytes] = []
        room = listings.page_budget(call)
        for template in islice(templates.all, first, None):
            if not catalog.offers(call, template):
                continue
            place = place or _Place(template.key)
            if entries and (len(entries) >= listings.PAGE_ENTRIES or room <= 0):
                return Page(entries, listings.write_cursor(place))
            while place is not None:
                taken = len(entries)
                reader = _PageReader(call, template, place, taken, room, withholds)
                entries += await reader.run()
                room -= sum(map(len, entries[taken:]))
                place = reader.following
                if shown := reader.place_for_cursor():
                    return Page(entries, listings.write_cursor(shown))
        return Page(entries, None)

    def _templates(self) -> _Templates:
        generation = self._catalog.generation
        if self._cached.generation != generation:
            declared = tuple(self._catalog.registry.templates.values())
            templates = [one for one in declared if one.lister is not None]
            positions = {one.key: index for index, one in enumerate(templates)}
            self._cached = _Templates(generation, templates, positions)
        return self._cached


class _PageReader:
    """One page of one lister. Its rows are read while its providers are open.

    A lister that takes `after` finds its own place. Any other starts from the top, and
    the earlier rows are skipped by their number. If the last of them is not the row
    that the cursor names, the data has changed. The lister is then called once more,
    and its rows are searched for the place.
    """

    def __init__(
        self,
        call: Call,
        template: Template,
        place: _Place,
        taken: int,
        room: int,
        withholds: Callable[[str], bool] | None,
    ) -> None:
        assert template.lister is not None
        self.following: _Place | None = None
        self._call = call
        self._template = template
        self._lister = template.lister
        self._place = place
        self._room = room
        self._withholds = withholds
        self._seeks = "after" in self._lister.arguments.schema.get("properties", ())
        usual, skipped = listings.PAGE_ENTRIES, 0 if self._seeks else place.offset
        self._size = min(max(usual, skipped // 4), usual * MAX_GROWTH) - taken
        self._uris: list[str] = []  # Of the rows that were read, if more follow.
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

    def place_for_cursor(self) -> _Place | None:
        """`following`, moved back to the last row that the caller may know of.

        A caller can read its cursor. None if there is no such row, or no more to list.
        """
        place, withholds = self.following, self._withholds
        if place is None or withholds is None:
            return place
        following = place.next
        for back, uri in enumerate(reversed(self._uris)):
            if not withholds(uri):
                if following is not None and withholds(following):
                    following = None
                return _Place(place.template, place.offset - back, uri, following)
            following = None
        return None

    def _bind(self, call: Call, reader: Definition, params: Params) -> dict[str, Any]:
        if not self._seeks:
            return {}
        [parameter] = cast(Arguments, self._lister.arguments).parameters
        if self._place.after is None and not parameter.required:
            return {}
        return {"after": self._place.after}

    def _read_plain(self, *instance: Any, **supplied: Any) -> Any:
        """The page or, for a lambda around an async function, a coroutine for it."""
        taken = _Rows(self._place, self._seeks, self._size + 1)
        while True:
            rows = self._lister.function(*instance, **supplied)
            if inspect.isawaitable(rows) or isinstance(rows, AsyncIterable):
                return self._read_on(rows, instance, supplied)
            with _iterating(rows) as iterator:
                while taken.read_some(iterator):
                    pass
            if not taken.needs_another_call(supplied):
                return self._page_of(taken)

    async def _read_async(self, *instance: Any, **supplied: Any) -> list[ResourceInfo]:
        rows = self._lister.function(*instance, **supplied)
        return await self._read_on(rows, instance, supplied)

    async def _read_on(
        self, rows: Any, instance: tuple[Any, ...], supplied: dict[str, Any]
    ) -> list[ResourceInfo]:
        taken = _Rows(self._place, self._seeks, self._size + 1)
        while True:
            if inspect.isawaitable(rows):
                rows = await rows
            if isinstance(rows, AsyncIterable):
                await taken.read_async(rows)
            else:
                with _iterating(rows) as iterator:
                    while taken.read_some(iterator):
                        await checkpoint()
            if not taken.needs_another_call(supplied):
                return self._page_of(taken)
            rows = self._lister.function(*instance, **supplied)

    def _page_of(self, taken: "_Rows") -> list[ResourceInfo]:
        """There is one row more than a page holds, unless they are the last."""
        rows = taken.kept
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
            self._uris = [entry._key for entry in page]
            offset, following = taken.offset + len(page), _uri_of(rows[len(page)])
            self.following = _Place(self._template.key, offset, page[-1].uri, following)
        return page

    def _entry(self, row: Any) -> ResourceInfo:
        mime_type, uri = self._template.listed_mime_type, _uri_of(row)
        if isinstance(row, str):
            return ResourceInfo(name=uri, uri=uri, mime_type=mime_type)
        has_titles = self._call.revision.titles
        return ResourceInfo(
            name=row.name,
            uri=uri,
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
        if self._withholds is not None:
            value = [entry for entry in value if not self._withholds(entry._key)]
        self._entries = [msgspec.json.encode(entry) for entry in value]
        return b"{}"


class _Rows:
    """Takes the rows of one page from a lister, in one call of it or in several."""

    def __init__(self, place: _Place, seeks: bool, wanted: int) -> None:
        self.kept: list[Any] = []
        self.offset = place.offset  # Of the first row that is kept.
        self._place = place
        self._seeks = seeks
        self._wanted = wanted
        self._is_placed = seeks or not place.offset
        self._is_searching = False
        self._position = 0  # The rows of this call so far.
        self._kept_before = 0  # By earlier calls.

    def read_some(self, rows: Iterator[Any]) -> bool:
        """Read one turn's worth. Gives whether to go on."""
        if self._is_placed:
            self.kept += islice(rows, self._wanted - len(self.kept))
            return False
        skipped = min(self._place.offset - 1 - self._position, ROWS_PER_TURN)
        if skipped > 0 and not self._is_searching:
            self._position += skipped
            return len(list(islice(rows, skipped))) == skipped
        end = self._position + ROWS_PER_TURN
        wants_more = all(map(self._take, islice(rows, ROWS_PER_TURN)))
        return wants_more and self._position == end

    async def read_async(self, rows: AsyncIterable[Any]) -> None:
        try:
            async for row in rows:
                if not self._take(row):
                    break
                if not self._position % ROWS_PER_TURN:
                    await checkpoint()
        finally:
            if inspect.isasyncgen(rows):
                await rows.aclose()

    def needs_another_call(self, arguments: dict[str, Any]) -> bool:
        """Asked after each call of the lister. It sets `after` for the next."""
        self._position = 0
        if not self._is_placed:
            if self._is_searching:
                raise RPCError(INVALID_PARAMS, listings.LOST_PLACE)
            self._is_searching = True
            return True
        # With `after` a lister may have a LIMIT, so only no rows mean the end.
        if not self._seeks or len(self.kept) == self._kept_before:
            return False
        first, last = _uri_of(self.kept[self._kept_before]), _uri_of(self.kept[-1])
        if arguments.get("after") in (first, last):
            raise ResultError("A list= function must give only what follows `after`.")
        arguments["after"], self._kept_before = last, len(self.kept)
        return len(self.kept) < self._wanted

    def _take(self, row: Any) -> bool:
        """Gives whether another row is wanted."""
        self._position += 1
        place = self._place
        if self._is_placed:
            self.kept.append(row)
        elif not self._is_searching:
            if self._position == place.offset:
                self._is_placed = _uri_of(row) == place.after
                return self._is_placed
        # Whichever comes first, since a row that is updated may have moved to the end.
        elif _uri_of(row) == place.after:
            self._is_placed, self.offset = True, self._position
        elif _uri_of(row) == place.next:
            self._is_placed, self.offset = True, self._position - 1
            self.kept.append(row)
        return len(self.kept) < self._wanted


def _uri_of(row: Any) -> str:
    if isinstance(row, str):
        return str(row)  # It may be of a subclass, which JSON cannot carry.
    if not isinstance(row, ResourceLink):
        raise ResultError(f"{_WRONG}, not a {type(row).__name__}.")
    return row.uri


@contextmanager
def _iterating(rows: Any) -> Iterator[Iterator[Any]]:
    if isinstance(rows, str) or not isinstance(rows, Iterable):
        raise ResultError(f"{_WRONG}, in a list or by yielding them.")
    try:
        yield iter(rows)
    finally:
        if inspect.isgenerator(rows):
            rows.close()
