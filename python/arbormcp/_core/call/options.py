"""What the engine needs to know of its server."""

from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.json import encode

from arbormcp._declare.definitions import CacheScope
from arbormcp._wire.params import PREFIX


class Options(Struct, frozen=True, kw_only=True, dict=True):
    name: str
    version: str
    title: str | None
    instructions: str | None
    icons: tuple[dict[str, Any], ...] | None
    repair: bool
    ignored_arguments: frozenset[str]
    cache_ttl: float
    cache_scope: CacheScope
    description: str | None = None
    website_url: str | None = None
    max_tokens: int | None = None
    confirm_destructive: bool = False

    @cached_property
    def meta(self) -> dict[str, Any]:
        """What the `_meta` of every stateless result holds."""
        return {PREFIX + "serverInfo": {"name": self.name, "version": self.version}}

    @cached_property
    def stamp_in_meta(self) -> bytes:
        """As `stamp`, for the last two braces of a result that ends with `_meta`."""
        return b',%b,"resultType":"complete"}' % encode(self.meta)[1:]

    @cached_property
    def stamp(self) -> bytes:
        """What takes the place of the last brace of an encoded stateless result."""
        return b',"resultType":"complete","_meta":%b}' % encode(self.meta)
