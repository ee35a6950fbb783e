"""`resources/read`."""

from typing import Any

from arbormcp._core.call.call import Call
from arbormcp._core.call.handler import Steps
from arbormcp._core.call.invoke import invoke
from arbormcp._declare.definitions import Resource
from arbormcp._wire.errors import ArgumentError, NotFound, RPCError
from arbormcp._wire.messages import Result, WireResult, quoted
from arbormcp._wire.params import Located

from .catalog import Catalog


async def read_resource(catalog: Catalog, call: Call, params: Located) -> Result:
    try:
        found = await catalog.locate(call, params.uri)
        if found is None:
            raise NotFound
        resource, variables = found

        def bind(call: Call, resource: Resource, params: Located) -> dict[str, Any]:
            return resource.arguments.from_text(variables)

        return await invoke(call, resource, params, Steps(bind, _render))
    except (NotFound, ArgumentError) as error:
        message = str(error) or f"Resource not found: {quoted(params.uri)}."
        code = call.revision.missing_resource
        raise RPCError(code, message, {"uri": params.uri}) from None


def _render(call: Call, resource: Resource, value: Any) -> Result:
    assert isinstance(call.params, Located)
    if isinstance(value, WireResult):
        result = dict(value)
    else:
        result = resource.render(value, call.params.uri, call.revision)
    if resource.meta and resource.shares_meta and call.revision.titles:
        for contents in result["contents"]:
            contents.setdefault("_meta", resource.meta)
    if call.revision.stateless:
        ttl = result.get("ttlMs", int(resource.cache_ttl * 1000))
        scope = resource.cache_scope
        if call.questions is not None:  # It may depend on an answer.
            ttl, scope = 0, "private"
        if resource.visible is not None or resource.scopes:
            scope = "private"
        result.update(ttlMs=ttl, cacheScope=scope)
    return result
