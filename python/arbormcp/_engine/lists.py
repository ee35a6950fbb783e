"""`lists.list` and `lists.get`."""

from typing import Any

from .._declare.builders import list_uri
from .._declare.definitions import StaticList
from .._declare.registry import Registry
from .._protocol.errors import INVALID_PARAMS, RPCError
from .._protocol.messages import present, quoted
from .._protocol.params import ListId, Params
from .call import Call, Peer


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
        raise RPCError(INVALID_PARAMS, f"Unknown list {quoted(params.id)}. lists.list names them all.")
    call.peer.authorize(found)
    return present(id=found.name, title=found.title, items=found.items)
