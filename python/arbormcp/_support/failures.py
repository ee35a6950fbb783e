"""Reads the HTTP status and `Retry-After` off an exception, whichever client raised it."""

import time
from contextlib import suppress


def status_of(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int):
                return status
    return None


def retry_after_of(error: BaseException) -> float | None:
    if isinstance(seconds := getattr(error, "retry_after", None), int | float):
        return seconds
    for holder in (error, getattr(error, "response", None)):
        if headers := getattr(holder, "headers", None):
            return parse_retry_after(
                headers.get("Retry-After") or headers.get("retry-after")
            )
    return None


def parse_retry_after(header: str | None) -> float | None:
    """Seconds from now, given a number of seconds or an HTTP date. `None` for anything else."""
    if not header:
        return None
    with suppress(ValueError):
        seconds = float(header)
        return seconds if 0 <= seconds < float("inf") else None
    from email.utils import mktime_tz, parsedate_tz

    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(header):
            return max(0.0, mktime_tz(date) - time.time())
    return None
