"""Hands the progress and logs of a remote call to its caller, and to nobody else."""

from collections.abc import Awaitable, Callable
from functools import partial

from arbormcp._client.messages import NO_HANDLERS, Handlers, Json
from arbormcp._core.call.call import Call
from arbormcp._core.call.notifications import log_threshold, send_log, send_progress
from arbormcp._wire.params import SEVERITY

OnQuestion = Callable[[str, Json], Awaitable[Json]]


def handlers_for(call: Call, on_question: OnQuestion | None = None) -> Handlers:
    """Asks the remote server for no more than this caller wants to hear."""
    on_progress = on_log = level = None
    if call.peer.streams:
        level = log_threshold(call)
        if call.meta.progress_token is not None:
            on_progress = partial(relay_progress, call)
    if level is not None:
        on_log = partial(relay_log, call)
    if on_progress is None and on_log is None and on_question is None:
        return NO_HANDLERS
    # With questions comes a session, whose one level has to serve every caller.
    if level is None or on_question is not None:
        level = "debug"
    return Handlers(on_progress, on_log, on_question, log_level=level)


async def relay_progress(call: Call, params: Json) -> None:
    progress = params.get("progress")
    total, message = params.get("total"), params.get("message")
    if not _is_number(total):
        total = None
    if not isinstance(message, str):
        message = None
    if _is_number(progress):
        await send_progress(call, params["progress"], total, message)


async def relay_log(call: Call, params: Json) -> None:
    level, logger = params.get("level"), params.get("logger")
    if not isinstance(logger, str):
        logger = None
    if isinstance(level, str) and level in SEVERITY:
        await send_log(call, level, params.get("data"), logger)


def _is_number(value: object) -> bool:
    if type(value) is int:
        return value.bit_length() < 64
    return type(value) is float
