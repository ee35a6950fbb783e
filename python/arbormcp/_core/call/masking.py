"""Decides which of a handler's exceptions the client may read."""

from collections.abc import Iterator

import anyio

from arbormcp._log.logger import get_logger
from arbormcp._loops.cancellation import being_cancelled
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import Declined, NotFound, ResultError, RPCError, ToolError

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
    id = random_id(6)
    log.error("Incident %s", id, exc_info=error)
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
