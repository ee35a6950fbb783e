"""A call's outcome, as the message that its revision expects."""

from typing import Any

from msgspec.json import encode

from arbormcp._native import FAULT, REQUEST
from arbormcp._wire.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    ArgumentError,
    Declined,
    NotFound,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import EndsWithMeta, Result, failure, success, tool_failure

from .call import Call
from .masking import incident

# A handler may pass on an upstream's error, but 2026-07-28 forbids these codes.
_WITHDRAWN_CODES = {-32002: INVALID_PARAMS, -32042: INTERNAL_ERROR}


def reply(call: Call, result: Result, any_size: bool = False) -> bytes:
    """The message that carries `result`, or says that it is too large."""
    call.result = result
    cut, end = 1, b"}"
    if not isinstance(result, bytes):
        result = _encoded(call, result)
    elif call.revision.stateless:
        end = call.services.options.stamp
        if type(result) is EndsWithMeta:
            cut, end = 2, call.services.options.stamp_in_meta
    if len(result) > call.services.limits.max_result_bytes and not any_size:
        return failure_reply(call, too_large(call, len(result)))
    # In one step, since each copy of a large result costs as much as encoding it.
    return b'{"jsonrpc":"2.0","id":%b,"result":%.*b%b}' % (
        encode(call.id),
        len(result) - cut,
        result,
        end,
    )


def check_size(call: Call, result: Result) -> None:
    """Raise ToolError if `result` is too large to send."""
    if not isinstance(result, bytes):
        result = _encoded(call, result)
    if len(result) > call.services.limits.max_result_bytes:
        raise ToolError(too_large(call, len(result)))


def too_large(call: Call, size: int) -> str:
    limit = call.services.limits.max_result_bytes
    return (
        f"The result is {size:,} bytes, past the limit of {limit:,} "
        "(MCP_MAX_RESULT_BYTES). Ask for less, or have the server return it in pages "
        "(arbormcp.pagination)."
    )


def unfinished(call: Call) -> str:
    """What became of a call that was stopped."""
    if not call.timed_out:
        return "The call was cancelled."
    return (
        f"{call.name} timed out after {call.timeout:g} s. "
        "It may have done part of its work."
    )


def failure_reply(call: Call, text: str) -> bytes:
    """Report a failure where the model can read it, if the method has such a place."""
    if call.method != "tools/call":
        return refuse(call, RPCError(INTERNAL_ERROR, text))
    result = call.result = tool_failure(text)
    if call.revision.stateless:
        result = result[:-1] + call.services.options.stamp
    return success(call.id, result)


def refuse(call: Call, error: Exception) -> bytes:
    """The JSON-RPC error for an exception. One that is not deliberate is masked."""
    if not isinstance(error, RPCError | NotFound | ToolError | Declined):
        return failure_reply(call, incident(call, error))
    call.error = _as_rpc_error(call, error)
    revision = call.peer.revision
    null_id = revision is not None and revision.null_id
    id = call.id if call.kind in (REQUEST, FAULT) else None
    try:
        return failure(id, call.error, null_id=null_id)
    except (TypeError, ValueError, RecursionError) as unencodable:
        return failure_reply(call, incident(call, unencodable))


def _as_rpc_error(call: Call, error: Exception) -> RPCError:
    if isinstance(error, NotFound):
        message = str(error) or "Resource not found."
        return RPCError(call.revision.missing_resource, message)
    if isinstance(error, ArgumentError):
        return RPCError(INVALID_PARAMS, str(error))
    if not isinstance(error, RPCError):
        return RPCError(INTERNAL_ERROR, str(error))
    if call.revision.stateless and error.code in _WITHDRAWN_CODES:
        return RPCError(_WITHDRAWN_CODES[error.code], error.message, error.data)
    return error


def _encoded(call: Call, result: dict[str, Any]) -> bytes:
    if not call.revision.stateless:
        return encode(result)
    meta = {**call.services.options.meta, **result.get("_meta", {})}
    return encode({"resultType": "complete", **result, "_meta": meta})
