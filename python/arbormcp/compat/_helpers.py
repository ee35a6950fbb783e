"""Small functions and records that ported servers import beside their server."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class CacheHint:
    """How long a listing may be cached. That of `tools/list` applies to all."""

    ttl_ms: int = 0
    scope: str = "private"


@dataclass
class TransportSecuritySettings:
    """The hosts and origins to accept, which become arbormcp's allow-lists."""

    enable_dns_rebinding_protection: bool = True
    allowed_hosts: list[str] = field(default_factory=list)
    allowed_origins: list[str] = field(default_factory=list)


@dataclass
class TaskConfig:
    """FastMCP's `task=`, whose `mode` is "optional", "required" or "forbidden"."""

    mode: str = "optional"
    poll_interval: Any = None


class Lifespan:
    """FastMCP's lifespan, of which `a | b` enters both and merges what they yield."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._enter = asynccontextmanager(function)

    def __call__(self, server: Any) -> Any:
        return self._enter(server)

    def __or__(self, other: Callable[[Any], Any]) -> "Lifespan":
        async def both(server: Any) -> AsyncIterator[dict[str, Any]]:
            async with self(server) as first, other(server) as second:
                yield {**(first or {}), **(second or {})}

        return Lifespan(both)


def lifespan(function: Callable[[Any], Any]) -> Lifespan:
    """FastMCP's decorator for an async generator that takes the server."""
    return Lifespan(function)


def parse_scopes(value: Any) -> list[str] | None:
    """Scopes from a list, a JSON array, or text with commas or spaces between them."""
    if value is None or value == "":
        return None
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = json.loads(value)
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [str(scope).strip() for scope in value if str(scope).strip()]
