"""Keeps tools out of the listing, finds them, and hands calls on to them."""

from typing import Any

import anyio
import msgspec
from msgspec.json import encode
from msgspec.structs import replace

from arbormcp._core.call.call import Call
from arbormcp._core.call.context import Context
from arbormcp._core.methods.extension import (
    Extension,
    Page,
    Serve,
    Source,
)
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._core.methods.tools import run_tool
from arbormcp._declare.definitions import Definition, Kind, Tool
from arbormcp._declare.node import mounted_nodes
from arbormcp._schema.writer import encode_untyped
from arbormcp._wire.content import ToolResult
from arbormcp._wire.errors import DefinitionError, RPCError, ToolError
from arbormcp._wire.listings import ToolAnnotations, ToolInfo
from arbormcp._wire.messages import Result, tool_failure
from arbormcp._wire.params import Named
from arbormcp._wire.revisions import Revision

from .index import Index
from .tools import (
    CALL,
    CALLER_ARGUMENTS,
    READ,
    SEARCH,
    Limit,
    Query,
    caller_info,
    search_tool,
)


class ToolSearch(Extension, Source):
    """Its own three tools are in no registry, so no selection can switch them off."""

    def __init__(self, run: ServerRun) -> None:
        self._catalog = run.catalog
        self._node = run.node
        self._index = Index()
        self._one_at_a_time = anyio.CapacityLimiter(1)
        self._search_tool = search_tool(self._search)
        self.wrappers = {"tools/call": self._call}
        self.sources = [self]

    def check(self, definition: Definition) -> None:
        if isinstance(definition, Tool) and definition.name in (SEARCH, READ, CALL):
            raise DefinitionError(
                f"tool_search=True brings a tool named {definition.name!r}. "
                "Rename the other, or mount its server with a namespace."
            )

    def lists(self, definition: Definition) -> bool:
        if not isinstance(definition, Tool):
            return True
        # A host acts on these keys, and reads them from the listing only.
        if definition.pinned or _ui_keys(definition):
            return True
        nodes = self._node, *mounted_nodes(definition)
        return not any(node.tool_search for node in nodes)

    def has_pages(self, kind: Kind) -> bool:
        return kind == "tool"

    async def page(self, call: Call, kind: Kind, cursor: str | None) -> Page:
        tools = self.own_tools(call.revision, destroys=await self._may_destroy(call))
        return Page([encode(tool) for tool in tools], None)

    def own_tools(self, revision: Revision, *, destroys: bool) -> list[ToolInfo]:
        """What is listed in the place of the tools that are searched."""
        reading = ToolAnnotations(read_only_hint=True)
        tools = [self._search_tool.info(revision), caller_info(READ, reading, revision)]
        selection = self._catalog.selection
        if selection is None or not selection.read_only:
            writing = ToolAnnotations(read_only_hint=False, destructive_hint=destroys)
            tools.append(caller_info(CALL, writing, revision))
        return tools

    async def _may_destroy(self, call: Call) -> bool:
        catalog = self._catalog
        # A host may keep this listing after the missing tools have arrived.
        if not all(source.is_complete() for source in catalog.sources):
            return True
        own = await catalog.own_definitions(call, "tool")
        return any(
            isinstance(tool, Tool)
            and tool.is_destructive
            and catalog.offers(call, tool)
            for tool in (*catalog.registry.tools.values(), *own)
        )

    async def _search(self, ctx: Context, query: Query, limit: Limit = 5) -> ToolResult:
        """Find tools.

        Args:
            query: An action and its object, like "close an issue", or a tool's name.
            limit: The most tools to give.
        """
        call = ctx._call
        tools = list(filter(_is_for_model, await self._catalog.all(call, "tool")))
        # In a thread, since the first search of many tools takes a while.
        found = await anyio.to_thread.run_sync(
            self._index.search, tools, query, limit, limiter=self._one_at_a_time
        )
        definitions = [tool.info(call.revision) for tool in found]
        return ToolResult(
            structured_content={"tools": msgspec.to_builtins(definitions)}
        )

    async def _call(self, proceed: Serve, call: Call, params: Named) -> Result:
        if params.name == SEARCH:
            return await run_tool(call, self._search_tool, params)
        if params.name not in (READ, CALL):
            return await proceed(call, params)
        try:
            inner = _unwrapped(call, params)
            tool = await self._target(call, params.name, inner.name)
        except ToolError as error:
            call.note_failure(error)
            return tool_failure(str(error))
        return await run_tool(call, tool, inner)

    async def _target(self, call: Call, caller: str, name: str) -> Tool:
        """The tool that `caller` may run by that name. Raises ToolError."""
        if name in (SEARCH, READ, CALL):
            raise ToolError(f"Call {name} directly.")
        tool: Tool | None = await self._catalog.find(call, "tool", name)
        if tool is None:
            try:
                self._catalog.refuse_unknown(call, "tool", name)
            except RPCError as error:
                # The model chose the name, so the model must read this.
                raise ToolError(f"{error} {SEARCH} finds tools.") from None
        call.name, call.definition = tool.name, tool  # For the record of a refusal.
        call.peer.authorize(tool.scopes)
        if not _is_for_model(tool):
            raise ToolError(f"{name} is only for the page of an app.")
        if caller == READ and not tool.is_read_only:
            raise ToolError(f"{name} is not marked read-only. Run it with {CALL}.")
        return tool


def _unwrapped(call: Call, params: Named) -> Named:
    """The params that a direct call would have had. Raises ToolError."""
    options = call.services.options
    given = CALLER_ARGUMENTS.recover(
        params.arguments, repair=options.repair, ignore=options.ignored_arguments
    )
    arguments = _as_sent(params.arguments)
    if arguments is None:  # They are absent, or have been repaired.
        arguments = msgspec.Raw(encode_untyped(given.get("arguments") or {}))
    return replace(params, name=given["name"], arguments=arguments)


def _as_sent(wrapper: msgspec.Raw) -> msgspec.Raw | None:
    """The inner object in its own bytes, since decoding it would round its numbers."""
    try:
        members = msgspec.json.decode(wrapper, type=dict[str, msgspec.Raw])
    except msgspec.DecodeError:
        return None
    arguments = members.get("arguments")
    if arguments is not None and bytes(arguments).startswith(b"{"):
        return arguments
    return None


def _ui_keys(tool: Tool) -> dict[str, Any]:
    if tool.meta is None or not isinstance(tool.meta.get("ui"), dict):
        return {}
    keys: dict[str, Any] = tool.meta["ui"]
    return keys


def _is_for_model(tool: Tool) -> bool:
    if tool.meta is None:  # As for most, and every search asks of each.
        return True
    audiences = _ui_keys(tool).get("visibility")
    return not isinstance(audiences, list) or "model" in audiences
