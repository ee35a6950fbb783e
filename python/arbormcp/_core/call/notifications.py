"""Progress and log notifications of a running call, at a bounded rate."""

import math
import time
from typing import Any

from arbormcp._log.redaction import redact
from arbormcp._wire.messages import encodable, notification, present
from arbormcp._wire.params import SEVERITY

from .call import Call

# Seconds between the notifications of one call, after a burst.
PROGRESS_INTERVAL = 0.02
PROGRESS_BURST = 100
LOG_INTERVAL = 0.01
LOG_BURST = 1_000


async def send_progress(
    call: Call, progress: float, total: float | None, message: str | None
) -> None:
    if call.background is not None:
        return await call.background.report_progress(progress, total, message)
    token = call.meta.progress_token
    if token is None or not call.progress < progress < math.inf:
        return
    call.progress = progress
    now = time.monotonic()
    if now < call.next_progress_at and progress != total:
        return
    earliest = now - PROGRESS_BURST * PROGRESS_INTERVAL
    call.next_progress_at = max(call.next_progress_at, earliest) + PROGRESS_INTERVAL
    params: dict[str, Any] = {"progressToken": token, "progress": _number(progress)}
    if total is not None and math.isfinite(total):
        params["total"] = _number(total)
    if message and call.revision.progress_message:
        params["message"] = encodable(message)
    await call.send(notification("notifications/progress", params))


async def send_log(call: Call, level: str, data: Any, logger: str | None) -> None:
    threshold = log_threshold(call)
    if threshold is None or SEVERITY[level] < SEVERITY[threshold]:
        return
    now = time.monotonic()
    if now < call.next_log_at:
        if not call.dropped_logs:
            call.dropped_logs = True
            text = "This call logs too fast, so some of its messages are dropped."
            await call.send(_log_message(level, text, "arbormcp"))
        return
    earliest = now - LOG_BURST * LOG_INTERVAL
    call.next_log_at = max(call.next_log_at, earliest) + LOG_INTERVAL
    await call.send(_log_message(level, redact(data), logger))


def log_threshold(call: Call) -> str | None:
    """The lowest level that the client wants, or None if it wants no logs."""
    if call.revision.stateless:
        return call.meta.log_level
    if call.session is None:
        return "info"
    return call.services.sessions.level(call.session) or "info"


def _log_message(level: str, data: Any, logger: str | None) -> bytes:
    params = present(level=level, logger=logger)
    try:
        return notification("notifications/message", {**params, "data": data})
    except TypeError:  # A key that JSON cannot hold.
        return notification("notifications/message", {**params, "data": repr(data)})


def _number(value: float) -> float:
    """A Decimal or a NumPy number becomes one that JSON can hold."""
    if type(value) is int:
        return value
    return float(value)
