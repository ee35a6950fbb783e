"""The four cursor-paged lists. Each entry is encoded once."""

from base64 import urlsafe_b64decode, urlsafe_b64encode

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._declare.definitions import Definition, Kind
from arbormcp._wire.errors import INVALID_PARAMS, RPCError
from arbormcp._wire.params import Listing
from arbormcp._wire.revisions import Revision

# Large, because some hosts never ask for a second page.
PAGE_ENTRIES = 1_000
PAGE_BYTES = 4 * 1024 * 1024

LISTS: dict[str, tuple[Kind, bytes]] = {
    "tools/list": ("tool", b"tools"),
    "prompts/list": ("prompt", b"prompts"),
    "resources/list": ("resource", b"resources"),
    "resources/templates/list": ("template", b"resourceTemplates"),
}


class Listings:
    def __init__(self) -> None:
        self._encoded: dict[tuple[Kind, Revision], list[tuple[Definition, bytes]]] = {}

    def forget(self) -> None:
        self._encoded = {}

    async def page(self, call: Call, params: Listing) -> bytes:
        kind, member = LISTS[call.method]
        cache = (
            self._encoded
        )  # held, so that a change from another thread cannot be overwritten
        entries = cache.get((kind, call.revision))
        if entries is None:
            definitions = tuple(call.engine.registry.tables[kind].values())
            entries = [
                (found, msgspec.json.encode(found.info(call.revision)))
                for found in definitions
            ]
            cache[kind, call.revision] = entries
        filtered = any(found.scopes for found, _ in entries)
        if filtered:
            entries = [entry for entry in entries if call.peer.permits(entry[0])]

        start = _position(params.cursor, entries) if params.cursor else 0
        page = [encoded for _, encoded in entries[start : start + PAGE_ENTRIES]]
        budget = min(PAGE_BYTES, call.engine.limits.max_result_bytes // 2)
        while len(page) > 1 and sum(map(len, page)) > budget:
            del page[len(page) // 2 :]
        extras = b""
        if (end := start + len(page)) < len(entries):
            extras += b',"nextCursor":"%b"' % urlsafe_b64encode(
                msgspec.json.encode([end, entries[end][0].key])
            )
        if call.revision.stateless:
            options = call.engine.options
            scope = "private" if filtered else options.cache_scope
            extras += b',"ttlMs":%d,"cacheScope":"%b"' % (
                options.cache_ttl * 1000,
                scope.encode(),
            )
        return b'{"%b":[%b]%b}' % (member, b",".join(page), extras)


def _position(cursor: str, entries: list[tuple[Definition, bytes]]) -> int:
    """A cursor names the next entry, so it survives changes before it; the offset covers its removal."""
    try:
        offset, key = msgspec.json.decode(
            urlsafe_b64decode(cursor), type=tuple[int, str]
        )
    except (ValueError, msgspec.DecodeError):
        raise RPCError(
            INVALID_PARAMS, "Invalid cursor. List again without one."
        ) from None
    return next(
        (index for index, (found, _) in enumerate(entries) if found.key == key),
        max(offset, 0),
    )
