"""What the engine needs to know of its server."""

from typing import Any

from msgspec import Struct

from arbormcp._declare.definitions import CacheScope


class Options(Struct, frozen=True, kw_only=True):
    name: str
    version: str
    title: str | None
    instructions: str | None
    icons: tuple[dict[str, Any], ...] | None
    repair: bool
    ignored_arguments: frozenset[str]
    cache_ttl: float
    cache_scope: CacheScope
