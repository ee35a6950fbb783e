"""The requests that ported code makes of its own server, such as `mcp.call_tool()`.

During a request they are made as its caller, so that they reach nothing which that
caller may not. At any other time they are trusted, as a client on stdio is.
"""

import base64
import itertools
import json
from contextlib import AsyncExitStack
from typing import Any

import arbormcp
from arbormcp import content
from arbormcp._declare.blocks import block_from_wire
from arbormcp._wire import messages
from arbormcp._wire.messages import Json
from arbormcp._wire.revisions import NEWEST

from ._content import ResourceContent, as_sdk_block, to_block, wire_of
from ._context import Context, active, current
from ._dialect import Dialect
from ._errors import ResourceError, ToolError
from ._records import from_wire
from ._registry import ComponentRegistry, namespaced
from ._results import blocks_of, ported_result, structure_in, whole_result
from ._tools import Tool

_META = {
    "io.modelcontextprotocol/protocolVersion": NEWEST.version,
    "io.modelcontextprotocol/clientCapabilities": {},
}
_request_ids = itertools.count(1)


class OwnRequests:
    """Sends a request through the core, so that its checks and middleware apply."""

    def __init__(self, registry: ComponentRegistry) -> None:
        self._registry = registry
        self.is_serving = False

    async def call_tool(self, name: str, arguments: Any) -> content.ToolResult:
        """Raises `ToolError` if the tool fails."""
        params = {"name": name, "arguments": arguments}
        result = await self._request("tools/call", params, ToolError)
        if result.get("isError"):
            raise ToolError("\n".join(one.get("text", "") for one in result["content"]))
        blocks = [block_from_wire(block) for block in result["content"]]
        return content.ToolResult(blocks, result.get("structuredContent"))

    async def get_prompt(self, name: str, arguments: Any) -> Any:
        """Raises `ValueError` if the prompt fails."""
        params = {"name": name, "arguments": arguments}
        result = await self._request("prompts/get", params, ValueError)
        return from_wire("GetPromptResult", result)

    async def read_resource(self, uri: str) -> list[ResourceContent]:
        """Raises `ResourceError` if it is missing or fails."""
        result = await self._request("resources/read", {"uri": uri}, ResourceError)
        return [
            ResourceContent(_payload(item), item.get("mimeType"), item.get("_meta"))
            for item in result["contents"]
        ]

    async def _request(
        self, method: str, params: Json, failure: type[Exception]
    ) -> Json:
        """Asks the outermost server, which is started if it is not running."""
        registry, field = self._registry, "uri" if "uri" in params else "name"
        while registry.parent is not None:
            registry, namespace = registry.parent
            params[field] = namespaced(params[field], namespace, is_uri=field == "uri")
        async with AsyncExitStack() as stack:
            if not self.is_serving:
                await stack.enter_async_context(registry.server.running())
            following: Json | None = params
            while following is not None:  # A long call is handed over on the way.
                id = f"ported-{next(_request_ids)}"
                message = messages.request(id, method, following | {"_meta": _META})
                reply = json.loads(await _handle(registry.server, message) or "")
                if "error" in reply:
                    raise failure(reply["error"]["message"])
                following = messages.params_to_wait(reply["result"].get("_meta"))
        return dict(reply["result"])


async def _handle(server: arbormcp.Server, message: bytes) -> bytes | None:
    context = active()
    if context is None or context._native is None or context.native.principal is None:
        return await server.handle(message)
    from arbormcp._in_process import handle_as  # It imports the whole client.

    return await handle_as(server, context.native.principal, message)


def may_run_directly(tool: Tool, context: Context) -> bool:
    """Whether the core has nothing to check before this tool runs, or has done so."""
    native = context._native
    if native is None or not tool._is_guarded:
        return True
    assert tool._registry is not None
    return (native.method, native.name) == (
        "tools/call",
        tool._registry.outer_key(tool),
    )


async def run_directly(
    tool: Tool, context: Context, arguments: Json
) -> content.ToolResult:
    """Runs it within the request of `context`, whose client it can ask and notify."""
    token = current.set(context)
    try:
        result: content.ToolResult = await tool._answer(context, arguments)
    except arbormcp.ToolError as error:
        raise ToolError(str(error)) from error.__context__
    finally:
        current.reset(token)
    return result


def as_framework_result(result: content.ToolResult, dialect: Dialect) -> Any:
    """What the framework's `call_tool` returns. mcp 1 raises for a failure."""
    if not dialect.is_sdk:
        return ported_result(result)
    structure = structure_in(result)
    if dialect.returns_call_tool_result:
        wire = {
            "content": [wire_of(block) for block in blocks_of(result)],
            "structuredContent": structure,
            "isError": result.is_error,
            "_meta": result.meta,
        }
        return from_wire("CallToolResult", wire)
    blocks = [as_sdk_block(block) for block in blocks_of(result)]
    if result.is_error:
        raise ToolError("\n".join(getattr(block, "text", "") for block in blocks))
    return blocks if structure is None else (blocks, structure)


def as_native_result(value: Any) -> content.ToolResult:
    """arbormcp's result, from any form that an overridden `call_tool` returns."""
    whole = whole_result(value)
    if whole is not None:
        return whole
    if isinstance(value, dict):
        return content.ToolResult(json.dumps(value, indent=2), value)
    structure = None
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict):
        value, structure = value
    return content.ToolResult([to_block(one) for one in value], structure)


def _payload(item: dict[str, Any]) -> str | bytes:
    if "blob" in item:
        return base64.b64decode(item["blob"])
    return str(item["text"])
