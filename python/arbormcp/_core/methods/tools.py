"""`tools/call`."""

from collections.abc import Awaitable
from typing import Any

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.invoke import Steps, invoke
from arbormcp._core.call.questions import RerunHandler
from arbormcp._declare.definitions import Tool
from arbormcp._wire import headers
from arbormcp._wire.errors import (
    INVALID_PARAMS,
    ArgumentError,
    Declined,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import Result, tool_failure
from arbormcp._wire.params import Named, decoded_arguments, unquoted_arguments

from .catalog import Catalog


def call_tool(catalog: Catalog, call: Call, params: Named) -> Awaitable[Result]:
    """Not a coroutine itself: most calls need none here, and each one costs."""
    tool: Tool | None = catalog.get(call, "tool", params.name)
    if tool is None:
        return _call_from_source(catalog, call, params)
    if call.peer.raw_headers is not None:
        _check_headers(call, tool, params)
    return run_tool(call, tool, params)


async def _call_from_source(catalog: Catalog, call: Call, params: Named) -> Result:
    tool = await catalog.require(call, "tool", params.name)
    _check_headers(call, tool, params)
    return await run_tool(call, tool, params)


def _check_headers(call: Call, tool: Tool, params: Named) -> None:
    sent = call.peer.raw_headers
    if sent is not None and call.revision.stateless and tool.arguments.headers:
        call.peer.authorize(tool.scopes)
        arguments = decoded_arguments(params.arguments)
        headers.check_parameters(sent, tool.arguments.headers, arguments)


async def run_tool(call: Call, tool: Tool, params: Named) -> Result:
    """Call a tool that the caller can see. Its failures are results for the model."""
    steps = USUAL_STEPS
    if tool.confirm or call.services.options.confirm_destructive:
        steps = _steps_with_confirmation(tool)
    try:
        return await invoke(call, tool, params, steps)
    except (ToolError, Declined) as error:
        call.note_failure(error)
        return _failure(call, tool, str(error))


def _bind(call: Call, tool: Tool, params: Named) -> dict[str, Any]:
    detaches = tool.runs_as_task and _detaches(call, tool)
    try:
        arguments = tool.arguments.decode(params.arguments)
    except (msgspec.DecodeError, ArgumentError):
        arguments = None
    # Outside the `except`, so that a validator's failure is not chained to the first.
    if arguments is None:
        sent = bytes(params.arguments)
        arguments = _repaired(call, tool, sent)
        call.services.observer.repaired(call, sent, arguments)
    if detaches:  # Only now, so that bad arguments are answered at once.
        raise RerunHandler
    return arguments


def _detaches(call: Call, tool: Tool) -> bool:
    detacher = call.services.detacher
    return detacher is not None and detacher.wants(call, tool)


def _repaired(call: Call, tool: Tool, raw: bytes) -> dict[str, Any]:
    options = call.services.options
    if options.repair:
        raw = unquoted_arguments(raw)
    if raw == b"null":
        raw = b"{}"
    if not raw.startswith(b"{"):
        raise RPCError(INVALID_PARAMS, "arguments must be an object.")
    ignore = options.ignored_arguments
    return tool.arguments.recover(raw, repair=options.repair, ignore=ignore)


def _steps_with_confirmation(tool: Tool) -> Steps[Tool]:
    """With no `confirm=`, this is reached under `MCP_CONFIRM=destructive`."""
    if not (tool.confirm or (tool.confirm is None and tool.is_destructive)):
        return USUAL_STEPS
    from .confirmation import Confirmation

    confirmation = Confirmation(_bind)
    return Steps(confirmation.bind, _render, confirmation.guard)


def _render(call: Call, tool: Tool, value: Any) -> Result:
    result = tool.output.render(value, call.revision)
    max_tokens = tool.max_tokens or call.services.options.max_tokens
    if max_tokens is None:
        return result
    from arbormcp._declare.truncation import fit

    return fit(result, tool.output.schema(call.revision), max_tokens)


def _failure(call: Call, tool: Tool, error: str) -> Result:
    max_tokens = tool.max_tokens or call.services.options.max_tokens
    if max_tokens is None:
        return tool_failure(error)
    from arbormcp._declare.truncation import fit_error

    return fit_error(error, max_tokens)


USUAL_STEPS = Steps(_bind, _render)
