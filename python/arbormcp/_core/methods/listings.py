"""The four cursor-paged lists. Each entry of the registry is encoded once."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple, TypeVar

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._declare.definitions import Definition, Kind
from arbormcp._wire.errors import INVALID_PARAMS, RPCError
from arbormcp._wire.listings import LISTINGS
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

# A cursor is a position and a text. From 0, the position is an offset into the
# registry's entries and the text is the key of the next. Below 0, it counts the sources
# and the text is that source's own cursor.
Position = tuple[int, str]


class _Entry(NamedTuple):
    key: str
    encoded: bytes


class _Listed(NamedTuple):
    definitions: list[Definition]
    entries: list[_Entry]
    per_caller: bool


class Listings:
    """Serves `tools/list` and its three siblings."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._listed: dict[tuple[Kind, Revision], _Listed] = {}

    def forget(self) -> None:
        """The definitions have changed."""
        self._listed = {}

    async def page(self, kind: Kind, call: Call, params: Listing) -> bytes:
        await self._catalog.refresh(call, kind)
        position = (0, "")
        if params.cursor:
            position = read_cursor(params.cursor, tuple[int, str])
        sources = [one for one in self._catalog.sources if one.has_pages(kind)]
        listed = self._everything(kind, call.revision)
        page = Page([], None)
        if position[0] >= 0:
            page = _slice(await self._for_caller(call, kind, listed), position, call)
            position = (-1, "")
        if page.next_cursor is None:
            more = await _from_sources(call, kind, sources, position)
            page = Page(page.entries + more.entries, more.next_cursor)

        extras = b""
        if page.next_cursor is not None:
            extras += b',"nextCursor":"%b"' % page.next_cursor.encode()
        if call.revision.stateless:
            options = call.services.options
            ttl, scope = options.cache_ttl, options.cache_scope
            if listed.per_caller or sources or has_listing_hooks(call):
                scope = "private"
            extras += b',"ttlMs":%d,"cacheScope":"%b"' % (ttl * 1000, scope.encode())
        member = LISTINGS[kind].member.encode()
        return b'{"%b":[%b]%b}' % (member, b",".join(page.entries), extras)

    def _everything(self, kind: Kind, revision: Revision) -> _Listed:
        # Held, so that a change from another thread cannot be overwritten.
        cache, catalog = self._listed, self._catalog
        if (kind, revision) not in cache:
            definitions = [
                found
                for found in tuple(catalog.registry.tables[kind].values())
                if catalog.selects(found)
                and all(extension.lists(found) for extension in catalog.extensions)
            ]
            entries = [
                _Entry(found.key, msgspec.json.encode(found.info(revision)))
                for found in definitions
            ]
            per_caller = any(found.scopes or found.visible for found in definitions)
            cache[kind, revision] = _Listed(definitions, entries, per_caller)
        return cache[kind, revision]

    async def _for_caller(
        self, call: Call, kind: Kind, listed: _Listed
    ) -> list[_Entry]:
        offers = self._catalog.offers
        if has_listing_hooks(call):
            offered = [found for found in listed.definitions if offers(call, found)]
            seen = await through_listing_hooks(call, kind, offered)
            return [_Entry(info._key, msgspec.json.encode(info)) for info in seen]
        if not listed.per_caller:
            return listed.entries
        pairs = zip(listed.definitions, listed.entries, strict=True)
        return [entry for found, entry in pairs if offers(call, found)]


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


def _slice(entries: list[_Entry], position: Position, call: Call) -> Page:
    """The key survives changes before its entry, and the offset covers its removal."""
    start, key = position
    if key:
        matches = (index for index, entry in enumerate(entries) if entry.key == key)
        start = next(matches, start)
    page = [entry.encoded for entry in entries[start : start + PAGE_ENTRIES]]
    budget = page_budget(call)
    while len(page) > 1 and sum(map(len, page)) > budget:
        del page[len(page) // 2 :]
    end = start + len(page)
    if end >= len(entries):
        return Page(page, None)
    return Page(page, write_cursor([end, entries[end].key]))


async def _from_sources(
    call: Call, kind: Kind, sources: list[Source], position: Position
) -> Page:
    number, cursor = -position[0], position[1]
    if number > len(sources):
        return Page([], None)
    entries, following = await sources[number - 1].page(call, kind, cursor or None)
    if following is not None:
        return Page(entries, write_cursor([-number, following]))
    if number < len(sources):
        return Page(entries, write_cursor([-number - 1, ""]))
    return Page(entries, None)
