"""The four list methods, their pages and their cursors.

Each entry of the registry is encoded once, and a page looks only at its own entries,
so a whole listing costs time in proportion to its length.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._declare.definitions import Definition, Kind
from arbormcp._wire.errors import INVALID_PARAMS, RPCError
from arbormcp._wire.listings import LISTINGS, Info
from arbormcp._wire.params import Listing
from arbormcp._wire.revisions import Revision

from .catalog import Catalog
from .extension import Page, Source
from .listing_hooks import has_listing_hooks, through_listing_hooks

T = TypeVar("T")

# Large, because some hosts never ask for a second page.
PAGE_ENTRIES = 1_000
PAGE_BYTES = 4 * 1024 * 1024

INVALID_CURSOR = "Invalid cursor. List again without one."
LOST_PLACE = "The list has changed where this cursor stood. List again without one."


class _Cursor(msgspec.Struct, array_like=True):
    """Where a listing goes on. It names entries, since offsets shift with changes."""

    source: int  # From 0, the definitions. Below 0, it counts the sources.
    next: str  # The key of the next definition, or the source's own cursor.
    previous: str = ""  # The key of the last definition so far.


class _Entry(msgspec.Struct, frozen=True):
    key: str
    content: bytes | Info
    guarded: Definition | None = None  # If only some callers may see it.


class _Entries:
    """A list in its order, in which a key is found at once."""

    def __init__(self, entries: Iterable[_Entry]) -> None:
        self.all = list({entry.key: entry for entry in entries}.values())
        self.positions = {entry.key: index for index, entry in enumerate(self.all)}


class _Cached(msgspec.Struct, frozen=True):
    """The registry's part of one listing."""

    generation: int
    definitions: list[Definition]
    entries: _Entries
    encoded: list[bytes]
    size: int
    per_caller: bool


class Listings:
    """Serves `tools/list` and its three siblings."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._cache: dict[tuple[Kind, Revision], _Cached] = {}

    async def page(self, kind: Kind, call: Call, params: Listing) -> bytes:
        await self._catalog.refresh(call, kind)
        own = await self._catalog.own_definitions(call, kind)
        for extension in self._catalog.extensions if own else ():
            own += extension.listed_beside(call, own)
        cursor = (
            read_cursor(params.cursor, _Cursor) if params.cursor else _Cursor(0, "")
        )
        sources = [one for one in self._catalog.sources if one.has_pages(kind)]
        cached = self._cached(kind, call.revision)
        page = Page([], None)
        if cursor.source >= 0:
            page = await self._definitions_page(call, kind, cached, own, cursor)
            cursor = _Cursor(-1, "")
        if page.next_cursor is None:
            more = await _from_sources(call, kind, sources, cursor)
            page = Page(page.entries + more.entries, more.next_cursor)

        extras = b""
        if page.next_cursor is not None:
            extras += b',"nextCursor":"%b"' % page.next_cursor.encode()
        if call.revision.stateless:
            options = call.services.options
            ttl, scope = options.cache_ttl, options.cache_scope
            if cached.per_caller or own or sources or has_listing_hooks(call):
                scope = "private"
            extras += b',"ttlMs":%d,"cacheScope":"%b"' % (ttl * 1000, scope.encode())
        member = LISTINGS[kind].member.encode()
        return b'{"%b":[%b]%b}' % (member, b",".join(page.entries), extras)

    def _cached(self, kind: Kind, revision: Revision) -> _Cached:
        catalog = self._catalog
        # Read first, so that a change from another thread leaves the result stale.
        generation = catalog.generation
        cached = self._cache.get((kind, revision))
        if cached is not None and cached.generation == generation:
            return cached
        definitions = [
            found
            for found in tuple(catalog.registry.tables[kind].values())
            if catalog.selects(found) and catalog.lists(found)
        ]
        # A change to one definition leaves the others as they were encoded.
        known = (
            dict(zip(cached.definitions, cached.encoded, strict=True)) if cached else {}
        )
        encoded = [
            known.get(found) or msgspec.json.encode(found.info(revision))
            for found in definitions
        ]
        entries = _Entries(
            _Entry(found.key, one, found if found.scopes or found.visible else None)
            for found, one in zip(definitions, encoded, strict=True)
        )
        per_caller = any(entry.guarded for entry in entries.all)
        size = sum(map(len, encoded))
        cached = _Cached(generation, definitions, entries, encoded, size, per_caller)
        self._cache[kind, revision] = cached
        return cached

    async def _definitions_page(
        self,
        call: Call,
        kind: Kind,
        cached: _Cached,
        own: list[Definition],
        cursor: _Cursor,
    ) -> Page:
        catalog, budget = self._catalog, page_budget(call)

        def is_offered(entry: _Entry) -> bool:
            return entry.guarded is None or catalog.offers(call, entry.guarded)

        has_hooks = has_listing_hooks(call)
        if not (has_hooks or own):
            fits = len(cached.encoded) <= PAGE_ENTRIES and cached.size <= budget
            if fits and not (cached.per_caller or cursor.next):
                return Page(cached.encoded, None)
            return _slice(cached.entries, is_offered, cursor, PAGE_ENTRIES, budget)
        offered = [found for found in cached.definitions if catalog.offers(call, found)]
        offered += filter(catalog.lists, own)
        by_definition = catalog.infos(offered, call.revision)
        if has_hooks:
            infos = await through_listing_hooks(call, kind, by_definition)
        else:
            infos = list(by_definition.values())
        entries = _Entries(_Entry(info._key, info) for info in infos)
        # Each page costs as much as the whole list, so only its bytes end one.
        return _slice(entries, is_offered, cursor, len(infos), budget)


def page_budget(call: Call) -> int:
    """The most bytes that one source may put on a page."""
    return min(PAGE_BYTES, call.services.limits.max_result_bytes // 2 - 512)


def write_cursor(position: object) -> str:
    return urlsafe_b64encode(msgspec.json.encode(position)).decode()


def read_cursor(cursor: str, shape: type[T]) -> T:
    """Cursors hold no secret and no authority, so they need no signature."""
    try:
        return msgspec.json.decode(urlsafe_b64decode(cursor), type=shape)
    except (ValueError, msgspec.DecodeError):
        raise RPCError(INVALID_PARAMS, INVALID_CURSOR) from None


def _slice(
    entries: _Entries,
    is_offered: Callable[[_Entry], bool],
    cursor: _Cursor,
    size: int,
    room: int,
) -> Page:
    page: list[bytes] = []
    previous = ""
    for index in range(_start(entries, is_offered, cursor), len(entries.all)):
        entry = entries.all[index]
        if not is_offered(entry):
            continue
        encoded = entry.content
        if not isinstance(encoded, bytes):
            encoded = msgspec.json.encode(encoded)
        room -= len(encoded)
        if page and (len(page) == size or room < 0):
            return Page(page, write_cursor(_Cursor(0, entry.key, previous)))
        page.append(encoded)
        previous = entry.key
    return Page(page, None)


def _start(
    entries: _Entries, is_offered: Callable[[_Entry], bool], cursor: _Cursor
) -> int:
    """The earlier of the cursor's two entries: one that is declared anew moves last."""
    if not cursor.next:
        return 0
    places = []
    for key, step in (cursor.previous, 1), (cursor.next, 0):
        index = entries.positions.get(key)
        # A hidden entry counts as absent, or a made-up cursor would reveal it.
        if index is not None and is_offered(entries.all[index]):
            places.append(index + step)
    if not places:
        raise RPCError(INVALID_PARAMS, LOST_PLACE)
    return min(places)


async def _from_sources(
    call: Call, kind: Kind, sources: list[Source], cursor: _Cursor
) -> Page:
    number = -cursor.source
    if number > len(sources):
        return Page([], None)
    entries, following = await sources[number - 1].page(call, kind, cursor.next or None)
    if following is not None:
        return Page(entries, write_cursor(_Cursor(-number, following)))
    if number < len(sources):
        return Page(entries, write_cursor(_Cursor(-number - 1, "")))
    return Page(entries, None)
