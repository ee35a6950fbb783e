"""The methods with which ported code lists and calls what its own server offers."""

import base64
import itertools
import json
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any, TypeVar

import arbormcp
from arbormcp import content

from ._component import Around, Component
from ._content import (
    ResourceContent,
    ResourceResult,
    as_sdk_block,
    block_from_wire,
    block_to_wire,
)
from ._context import Context, active, current
from ._declaring import Declaring
from ._errors import NotFoundError, ResourceError, ToolError
from ._prompts import Prompt
from ._records import Record, from_wire
from ._resources import Resource
from ._results import blocks_of, ported_result, structure_in, whole_result
from ._tools import Tool

C = TypeVar("C", bound=Component)

_META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}
_request_ids = itertools.count(1)


class Calling(Declaring):
    """Listings hold the ported components, and none declared the arbormcp way."""

    _is_serving = False
    _has_hooks = False

    def get_context(self) -> Context:
        """The context of the request being served, or an empty one."""
        return active() or Context(None, self)

    async def list_tools(self, **options: Any) -> list[Any]:
        """The ported tools, as the framework lists them."""
        return self._listed(self._offered(Tool), "Tool")

    async def list_prompts(self, **options: Any) -> list[Any]:
        """The ported prompts, as the framework lists them."""
        return self._listed(self._offered(Prompt), "Prompt")

    async def list_resources(self, **options: Any) -> list[Any]:
        """The ported resources, as the framework lists them."""
        return self._listed(self._resources(templates=False), "Resource")

    async def list_resource_templates(self, **options: Any) -> list[Any]:
        """The ported templates, as the framework lists them."""
        return self._listed(self._resources(templates=True), "ResourceTemplate")

    async def get_tools(self) -> dict[str, Tool]:
        """The ported tools, by name."""
        return self._offered(Tool)

    async def get_prompts(self) -> dict[str, Prompt]:
        """The ported prompts, by name."""
        return self._offered(Prompt)

    async def get_resources(self) -> dict[str, Resource]:
        """The ported resources, by URI."""
        return self._resources(templates=False)

    async def get_resource_templates(self) -> dict[str, Resource]:
        """The ported templates, by URI."""
        return self._resources(templates=True)

    async def get_tool(self, name: str, version: Any = None) -> Any:
        """None if there is none. FastMCP 2 also finds a disabled tool of its own."""
        if self._dialect.fastmcp_before(3, 0) and ("tool", name) in self._components:
            return self._components["tool", name]
        tool = self._offered(Tool).get(name)
        native = self.get_context()._native
        is_called = native and (native.method, native.name) == ("tools/call", name)
        if tool is None and native and is_called:
            # It was declared the arbormcp way, and middleware guards it by its tags.
            return Record(name=name, tags=set(native.tags))
        return tool

    async def get_resource(self, uri: Any, version: Any = None) -> Resource | None:
        """The ported resource or template with this URI, or None."""
        return self._offered(Resource).get(self._spelled(str(uri)))

    get_resource_template = get_resource

    async def get_prompt(self, name: str, arguments: Any = None, *rest: Any) -> Any:
        """The rendered prompt in the SDK, and the `Prompt` in FastMCP."""
        if self._dialect.is_sdk:
            return await self.render_prompt(name, arguments)
        return self._offered(Prompt).get(name)

    async def render_prompt(
        self, name: str, arguments: Any = None, **options: Any
    ) -> Any:
        """Raises ValueError if the prompt fails."""
        params = {"name": name, "arguments": arguments or {}}
        result = await self._request("prompts/get", params, ValueError)
        return from_wire("GetPromptResult", result)

    async def read_resource(self, uri: Any, *rest: Any, **options: Any) -> Any:
        """Raises ResourceError if it is missing or fails."""
        params = {"uri": self._spelled(str(uri))}
        result = await self._request("resources/read", params, ResourceError)
        items = [
            ResourceContent(_payload(item), item.get("mimeType"), item.get("_meta"))
            for item in result["contents"]
        ]
        if self._dialect.fastmcp_from(3, 0):
            return ResourceResult(items)
        return items

    async def call_tool(
        self, name: str, arguments: Any = None, context: Any = None, **options: Any
    ) -> Any:
        """The result as the framework gives it. Raises ToolError if the tool fails."""
        tool = self._offered(Tool).get(name)
        if tool is None and self._dialect.is_sdk:
            raise ToolError(f"Unknown tool: {name}")
        if tool is None:
            raise NotFoundError(f"Unknown tool: {name!r}")
        if tool._host is self and not self._has_hooks:
            result = await self._run_here(tool, arguments or {})
        else:
            result = await self._run_as_client(name, arguments or {})

        if not self._dialect.is_sdk:
            return ported_result(result)
        structure = structure_in(result)
        if self._dialect.sdk_from(2, 0):
            wire = {
                "content": [block_to_wire(block) for block in blocks_of(result)],
                "structuredContent": structure,
                "isError": result.is_error,
                "_meta": result.meta,
            }
            return from_wire("CallToolResult", wire)
        blocks = [as_sdk_block(block) for block in blocks_of(result)]
        if result.is_error:
            raise ToolError("\n".join(getattr(block, "text", "") for block in blocks))
        return blocks if structure is None else (blocks, structure)

    def _overrides(self, name: str, base: type) -> bool:
        """Whether a subclass, or the instance, has replaced a method of `base`."""
        return name in vars(self) or getattr(type(self), name) is not getattr(
            base, name
        )

    def _around_tool(self, tool: Tool) -> Around | None:
        """A server that overrides `call_tool` has every call go through it."""
        if not self._overrides("call_tool", Calling):
            return None

        async def around(context: Context, sent: dict[str, Any]) -> Any:
            rest = [context] if self._dialect.sdk_from(2, 0) else []
            try:
                value = await self.call_tool(tool.name, sent, *rest)
            except Exception as error:
                raise self._wording.of_middleware("tools/call", error) from None
            return _native_result(value)

        return around

    async def _run_here(
        self, tool: Tool, arguments: dict[str, Any]
    ) -> content.ToolResult:
        context = self.get_context()
        token = current.set(context)
        try:
            result: content.ToolResult = await tool._answer(context, arguments)
        except arbormcp.ToolError as error:
            raise ToolError(str(error)) from error.__context__
        finally:
            current.reset(token)
        return result

    async def _run_as_client(self, name: str, arguments: Any) -> content.ToolResult:
        params = {"name": name, "arguments": arguments}
        result = await self._request("tools/call", params, ToolError)
        if result.get("isError"):
            raise ToolError("\n".join(one.get("text", "") for one in result["content"]))
        blocks = [block_from_wire(block) for block in result["content"]]
        return content.ToolResult(blocks, result.get("structuredContent"))

    async def _request(
        self, method: str, params: dict[str, Any], failure: type[Exception]
    ) -> dict[str, Any]:
        """Through the core, so that middleware sees it. Starts a stopped server."""
        server: Declaring = self
        while server._mounted_on is not None:
            server, namespace = server._mounted_on
            if namespace and "uri" in params:
                params["uri"] = params["uri"].replace("://", f"://{namespace}/", 1)
            elif namespace:
                params["name"] = f"{namespace}_{params['name']}"
        message = {
            "jsonrpc": "2.0",
            "id": f"ported-{next(_request_ids)}",
            "method": method,
            "params": params | {"_meta": _META},
        }
        async with AsyncExitStack() as stack:
            if not self._is_serving:
                await stack.enter_async_context(server.running())
            reply = json.loads(await server.handle(json.dumps(message).encode()) or "")
        if "error" in reply:
            raise failure(reply["error"]["message"])
        return dict(reply["result"])

    def _offered_in(self, method: str) -> Mapping[str, Component]:
        """The ported components that a listing method shows."""
        if method == "tools/list":
            return self._offered(Tool)
        if method == "prompts/list":
            return self._offered(Prompt)
        return self._resources(templates="templates" in method)

    def _resources(self, *, templates: bool) -> dict[str, Resource]:
        offered = self._offered(Resource)
        return {
            uri: one for uri, one in offered.items() if one._is_template == templates
        }

    def _listed(self, offered: dict[str, C], type_name: str) -> list[Any]:
        """The SDK lists the protocol's objects, and FastMCP its components."""
        if self._dialect.is_sdk:
            return [
                from_wire(type_name, one._listed(key)) for key, one in offered.items()
            ]
        return [one._under(key) for key, one in offered.items()]


def _payload(item: dict[str, Any]) -> str | bytes:
    if "blob" in item:
        return base64.b64decode(item["blob"])
    return str(item["text"])


def _native_result(value: Any) -> content.ToolResult:
    """From any of the forms in which `call_tool` may return."""
    whole = whole_result(value)
    if whole is not None:
        return whole
    if isinstance(value, dict):
        return content.ToolResult(json.dumps(value, indent=2), value)
    structure = None
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict):
        value, structure = value
    return content.ToolResult(
        [block_from_wire(block_to_wire(one)) for one in value], structure
    )
