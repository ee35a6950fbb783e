"""A call's outcome as a JSON-RPC reply, and which exceptions a client may read."""

from collections.abc import Iterator
from typing import Any

import anyio
from msgspec.json import encode

from arbormcp._declare.definitions import Definition, Tool
from arbormcp._log.logger import get_logger
from arbormcp._loops.current import being_cancelled
from arbormcp._native import FAULT, REQUEST
from arbormcp._support.tracebacks import log_incident
from arbormcp._wire.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    ArgumentError,
    Declined,
    NotFound,
    ResultError,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import EndsWithMeta, Result, failure, success, tool_failure

from .call import Call
from .questions import InterimResult, RerunHandler

log = get_logger("arbormcp")

_DELIBERATE = ToolError, RPCError, NotFound, Declined, InterimResult


class Masked(ToolError):
    """Stands in for an unexpected failure, which is in the log."""


def raise_masked(call: Call, error: BaseException) -> None:
    """Return if the handler only unwound. Else raise what the client may see."""
    found = list(leaves(error))
    if any(isinstance(leaf, KeyboardInterrupt | GeneratorExit) for leaf in found):
        raise error
    cancelled = anyio.get_cancelled_exc_class()
    cancellations = [leaf for leaf in found if isinstance(leaf, cancelled)]
    if cancellations and (call.stopped or being_cancelled()):
        expected = (cancelled, RerunHandler, *_DELIBERATE)
        if not all(isinstance(leaf, expected) for leaf in found):
            log.error("A handler failed while it was being cancelled", exc_info=error)
        raise cancellations[0]
    failures = [leaf for leaf in found if not isinstance(leaf, RerunHandler)]
    if not failures:
        return
    if not all(isinstance(leaf, _DELIBERATE + call.deliberate) for leaf in failures):
        raise Masked(incident(call, error))
    if isinstance(failures[0], ResultError):  # The author's mistake, not the caller's.
        log.warning("%s gave an invalid result. %s", call.name, failures[0])
    raise failures[0]


def incident(call: Call, error: BaseException) -> str:
    """Log an unexpected failure, and give the text that stands in for it."""
    id = log_incident(log, error)
    call.peer.on_masked_error(error)
    return (
        f"An internal error occurred (incident {id}). The server's log has the details."
    )


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The exception itself or, of a group, those in it at any depth."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    else:
        yield error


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
        return too_large_reply(call, len(result))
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
        error = ToolError(_too_large(call, len(result)))
        error._may_have_run = True
        raise error


def too_large_reply(call: Call, size: int) -> bytes:
    """In place of the result of a call that has run to its end."""
    text = _too_large(call, size)
    if may_write(call.definition):
        text += f"\n{saved_work(call)}"
    return failure_reply(call, text)


def may_write(definition: Definition | None) -> bool:
    """Whether it is a tool, and does not say that it only reads."""
    return isinstance(definition, Tool) and not definition.is_read_only


def _too_large(call: Call, size: int) -> str:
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
    outcome = "It may have done part of its work."
    if call.commit == "done":
        outcome = saved_work(call)
    return f"{call.name} timed out after {call.timeout:g} s. {outcome}"


def saved_work(call: Call) -> str:
    """What an error must add once the call has begun to commit."""
    if call.commit == "done":
        return f"{call.name} did run, and its work was saved."
    return f"{call.name} did run, and its work may have been saved."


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
    call.note_failure(error)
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
