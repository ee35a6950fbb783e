"""`lists.list` and `lists.get`."""

from typing import Any

from arbormcp._core.call.call import Call, Peer
from arbormcp._declare.builders import list_uri
from arbormcp._declare.definitions import StaticList
from arbormcp._declare.registry import Registry
from arbormcp._wire.errors import INVALID_PARAMS, RPCError
from arbormcp._wire.messages import present, quoted
from arbormcp._wire.params import ListId, Params


def visible_lists(registry: Registry, peer: Peer) -> list[dict[str, Any]]:
    return [
        present(id=found.name, title=found.title, count=len(found.items))
        for found in tuple(registry.resources.values())
        if isinstance(found, StaticList) and peer.permits(found)
    ]


async def list_lists(call: Call, params: Params) -> dict[str, Any]:
    return {"lists": visible_lists(call.engine.registry, call.peer)}


async def get_list(call: Call, params: ListId) -> dict[str, Any]:
    found = call.engine.registry.resources.get(list_uri(params.id))
    if not isinstance(found, StaticList):
        raise RPCError(
            INVALID_PARAMS,
            f"Unknown list {quoted(params.id)}. lists.list names them all.",
        )
    call.peer.authorize(found)
    return present(id=found.name, title=found.title, items=found.items)
