"""Shows listings to the middleware that has asked to see them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from arbormcp._core.call.call import Call
from arbormcp._core.call.context import Context
from arbormcp._core.call.invoke import count_call
from arbormcp._core.call.replies import raise_masked
from arbormcp._declare.definitions import Definition, Kind
from arbormcp._declare.node import CallNext, ServerNode, mounted_nodes
from arbormcp._wire.errors import ResultError, ToolError
from arbormcp._wire.listings import LISTINGS, Info


class _ListingContext(Context[Any]):
    """Its `method` is the list method, also when a tool search asks for the list."""

    def __init__(self, call: Call, node: ServerNode, kind: Kind) -> None:
        super().__init__(call, node, {})
        self._definition = None
        self._kind = kind

    @property
    def method(self) -> str:
        return LISTINGS[self._kind].method


def has_listing_hooks(call: Call) -> bool:
    return any(node.listing_hooks for node in call.services.node.family())


async def through_listing_hooks(
    call: Call, kind: Kind, offered: Mapping[Definition, Info]
) -> list[Info]:
    """The entries that the hooks leave. They have a handler's limits and masking."""
    if not call.admitted:
        limits = call.services.limits
        call.name = call.method
        call.services.admit(call)
        if limits.calls_per_minute is not None:
            await count_call(call, limits.calls_per_minute)
        call.allow(limits.call_timeout)
    try:
        return await _through_node(call, kind, call.services.node, offered, 0)
    except BaseException as error:
        raise_masked(call, error)
    raise ToolError("A listing cannot ask the client.")


async def _through_node(
    call: Call,
    kind: Kind,
    node: ServerNode,
    offered: Mapping[Definition, Info],
    depth: int,
) -> list[Info]:
    """A mounted server's hooks see its own entries only."""

    async def innermost() -> list[Info]:
        entries: list[Info] = []
        mounted: dict[ServerNode, dict[Definition, Info]] = {}
        for definition, info in offered.items():
            if len(definition.mounts) > depth:
                child = mounted_nodes(definition)[depth]
                mounted.setdefault(child, {})[definition] = info
            else:
                entries.append(info)
        for child, theirs in mounted.items():
            entries += await _through_node(call, kind, child, theirs, depth + 1)
        return entries

    context = _ListingContext(call, node, kind)
    proceed: CallNext = innermost
    for hook in reversed(node.listing_hooks):
        proceed = partial(hook, context, proceed)
    entries = await proceed()
    is_list = isinstance(entries, list | tuple)
    if not is_list or not all(isinstance(entry, Info) for entry in entries):
        raise ResultError(
            "For a listing, middleware must return a list of its entries."
        )
    return list(entries)
