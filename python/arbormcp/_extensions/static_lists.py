"""`lists.list` and `lists.get`, and the greeting that names the lists."""

from typing import Any

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.invoke import Steps, invoke
from arbormcp._core.call.peer import Peer
from arbormcp._core.methods.extension import Extension, method_handler
from arbormcp._core.methods.handshake import capabilities
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.builders import list_uri
from arbormcp._declare.definitions import StaticList
from arbormcp._native import REQUEST
from arbormcp._schema.encoding import encode
from arbormcp._wire.errors import INVALID_PARAMS, ResultError, RPCError
from arbormcp._wire.messages import Result, present, quoted
from arbormcp._wire.params import Params
from arbormcp._wire.revisions import NEWEST_LEGACY


class _ListId(Params, kw_only=True):
    id: str


class StaticLists(Extension):
    """A second way to read the resources that `add_list` declares."""

    def __init__(self, run: ServerRun) -> None:
        self._catalog = run.catalog
        self.methods = {
            "lists.list": method_handler(self._list, early=True),
            "lists.get": method_handler(self._get, _ListId, early=True),
        }

    async def _list(self, call: Call, params: Params) -> Result:
        """Those that `resources/list` would show this caller."""
        resources = tuple(self._catalog.registry.resources.values())
        if not any(isinstance(found, StaticList) for found in resources):
            return {"lists": []}  # Without asking other servers for their resources.
        lists = [
            present(id=found.name, title=found.title, count=len(found.items))
            for found in await self._catalog.all(call, "resource")
            if isinstance(found, StaticList)
        ]
        return {"lists": lists}

    async def _get(self, call: Call, params: _ListId) -> Result:
        found = await self._catalog.locate(call, list_uri(params.id))
        if found is None or not isinstance(found[0], StaticList):
            message = f"Unknown list {quoted(params.id)}. lists.list names them all."
            raise RPCError(INVALID_PARAMS, message)
        return await invoke(call, found[0], params, Steps(lambda *_: {}, _render))


async def greeting(run: ServerRun, peer: Peer) -> bytes:
    """For clients that take the first line as the server's introduction."""
    call = Call(run.services, peer, (REQUEST, "greeting", "lists.list", b"{}"))
    await run.respond(call)
    lists = []
    if isinstance(call.result, dict):  # Else middleware has failed, as the log says.
        lists = call.result["lists"]
    return msgspec.json.encode(
        {
            "name": run.options.name,
            "version": run.options.version,
            "capabilities": capabilities(run.catalog, NEWEST_LEGACY),
            "lists": lists,
        }
    )


def _render(call: Call, found: StaticList, value: Any) -> Result:
    """Middleware sees the JSON text that `resources/read` would send."""
    if not isinstance(value, str):
        value = encode(value)
    try:
        items = msgspec.json.decode(value, type=list)
    except msgspec.DecodeError:
        raise ResultError("Middleware must leave a list a JSON array.") from None
    return present(id=found.name, title=found.title, items=items)
