"""A call's outcome, as the message that its revision expects."""

from msgspec.json import encode

from arbormcp._core.methods.features import Result
from arbormcp._native import FAULT, REQUEST
from arbormcp._support.cancellation import scope_cancelled
from arbormcp._wire.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    ArgumentError,
    Declined,
    NotFound,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import failure, success, tool_failure

from .call import Call
from .invoke import incident

# A handler may pass on an upstream's error, but 2026-07-28 forbids these codes.
_WITHDRAWN_CODES = {-32002: INVALID_PARAMS, -32042: INTERNAL_ERROR}


def reply(call: Call, result: Result) -> bytes:
    engine = call.engine
    call.result = result
    end = b"}"
    if isinstance(result, bytes):
        end = engine.stamp if call.revision.stateless else end
    elif call.revision.stateless:
        result = encode(
            {
                "resultType": "complete",
                **result,
                "_meta": {**engine.meta, **result.get("_meta", {})},
            }
        )
    else:
        result = encode(result)
    if len(result) > engine.limits.max_result_bytes and call.method != "tasks/get":
        return too_large(call, len(result))
    # In one step, since each copy of a large result costs as much as encoding it.
    return b'{"jsonrpc":"2.0","id":%b,"result":%.*b%b}' % (
        encode(call.id),
        len(result) - 1,
        result,
        end,
    )


def too_large(call: Call, size: int) -> bytes:
    limit = call.engine.limits.max_result_bytes
    return failure_reply(
        call,
        f"The result is {size:,} bytes, past the limit of {limit:,} (MCP_MAX_RESULT_BYTES). "
        "Ask for less, or have the server return it in pages (arbormcp.pagination).",
    )


def failure_reply(call: Call, text: str) -> bytes:
    """Report a failure where the model can read it, if the method has such a place."""
    if call.method != "tools/call":
        return refuse(call, RPCError(INTERNAL_ERROR, text))
    result = call.result = tool_failure(text)
    return success(
        call.id, result[:-1] + call.engine.stamp if call.revision.stateless else result
    )


def refuse(call: Call, error: Exception) -> bytes:
    if isinstance(error, NotFound):
        error = RPCError(
            call.revision.missing_resource, str(error) or "Resource not found."
        )
    elif isinstance(error, ToolError | Declined):
        error = RPCError(
            INVALID_PARAMS if isinstance(error, ArgumentError) else INTERNAL_ERROR,
            str(error),
        )
    elif not isinstance(error, RPCError):
        return failure_reply(call, incident(call, error))
    elif call.revision.stateless and error.code in _WITHDRAWN_CODES:
        error = RPCError(_WITHDRAWN_CODES[error.code], error.message, error.data)
    call.error = error
    revision = call.peer.revision
    id = call.id if call.kind in (REQUEST, FAULT) else None
    try:
        return failure(id, error, null_id=revision is not None and revision.null_id)
    except (TypeError, ValueError, RecursionError) as unencodable:
        return failure_reply(call, incident(call, unencodable))


def derailed(call: Call, error: BaseException, answer: bytes | None) -> bytes | None:
    """For a task of the server's own, whose handler cancelled it or left a cancel scope open."""
    if not isinstance(error, RuntimeError) and scope_cancelled():
        raise error
    text = incident(call, error)
    return (
        failure_reply(call, text) if answer is None and call.kind == REQUEST else answer
    )
