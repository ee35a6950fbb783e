"""Which failures are worth another try, and when, whichever client raised them."""

import errno
import math
import re
import sys
import time
from contextlib import suppress

# By module, since a library that was never imported cannot have raised.
_HTTPX_FAILURES = (
    "NetworkError",
    "ProxyError",
    "RemoteProtocolError",
    "TimeoutException",
)
_NETWORK_FAILURES = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "anyio": ("BrokenResourceError", "ConnectionFailed"),
    "builtins": ("ConnectionError", "TimeoutError"),
    "http.client": ("BadStatusLine", "IncompleteRead"),
    "httpx": _HTTPX_FAILURES,
    "httpx2": _HTTPX_FAILURES,
    "requests.exceptions": ("ChunkedEncodingError", "ConnectionError", "Timeout"),
    "socket": ("gaierror",),
    "ssl": ("SSLEOFError", "SSLZeroReturnError"),
    "urllib3.exceptions": ("ProtocolError", "ProxyError", "TimeoutError"),
}
_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH)
# With `Retry-After`, these mean a rate limit or a lock and not a refusal.
_PASSING_REFUSALS = (403, 409, 413, 423)
# OpenSSL's reasons for which one side rejects the other's certificate or settings.
_TLS_REFUSALS = (
    "CERTIFICATE|UNKNOWN_CA|HANDSHAKE_FAILURE|UNRECOGNIZED_NAME"
    "|PROTOCOL_VERSION|UNSUPPORTED_PROTOCOL|WRONG_VERSION_NUMBER"
)
_MAX_CAUSES = 10


def is_retryable(error: BaseException) -> bool:
    """Whether this is a network failure, a time-out, or an HTTP 408, 429 or 5xx.

    A 403, 409, 413 or 423 counts if it has a `Retry-After`. A refusal in the TLS
    handshake, as of a certificate, does not. An exception can decide for itself with a
    boolean `retryable` attribute.
    """
    verdict = getattr(error, "retryable", None)
    if isinstance(verdict, bool):
        return verdict
    status = status_of(error)
    if status is not None:
        return is_retryable_status(status, retry_after_of(error))
    if tls_refusal(error):
        return False
    # urllib and urllib3 wrap what went wrong.
    reason = getattr(error, "reason", None)
    return _is_network_failure(error) or _is_network_failure(reason)


def tls_refusal(error: BaseException) -> str | None:
    """OpenSSL's reason, if this comes of a handshake that would fail again."""
    ssl_error = getattr(sys.modules.get("ssl"), "SSLError", ())
    for _ in range(_MAX_CAUSES):
        reason = str(getattr(error, "reason", ""))
        if isinstance(error, ssl_error) and re.search(_TLS_REFUSALS, reason):
            return reason
        # httpx and requests have the cause as an argument. The context is no guide,
        # since it may be some earlier failure.
        cause = error.__cause__ or next(iter(error.args), None)
        if not isinstance(cause, BaseException):
            break
        error = cause
    return None


def is_retryable_status(status: int, retry_after: float | None) -> bool:
    """Whether an answer with this status and `Retry-After` may differ next time."""
    if status in _PASSING_REFUSALS:
        return retry_after is not None
    return status in (408, 429) or 500 <= status < 600


def status_of(error: BaseException) -> int | None:
    """The HTTP status on an exception or its response."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            status = getattr(holder, name, None)
            if isinstance(status, int):
                return status
    return None


def retry_after_of(error: BaseException) -> float | None:
    """The seconds that an exception or its response asks us to wait."""
    seconds = getattr(error, "retry_after", None)
    if isinstance(seconds, int | float):
        return seconds
    for holder in (error, getattr(error, "response", None)):
        headers = getattr(holder, "headers", None)
        if headers:
            header = headers.get("Retry-After") or headers.get("retry-after")
            return parse_retry_after(header)
    return None


def parse_retry_after(header: str | None) -> float | None:
    """Seconds from now, given seconds or an HTTP date. `None` for anything else."""
    if not header:
        return None
    with suppress(ValueError):
        seconds = float(header)
        if 0 <= seconds < math.inf:
            return seconds
        return None
    from email.utils import mktime_tz, parsedate_tz

    with suppress(ValueError, OverflowError):
        date = parsedate_tz(header)
        if date:
            return max(0.0, mktime_tz(date) - time.time())
    return None


def _is_network_failure(error: object) -> bool:
    if isinstance(error, OSError) and error.errno in _NO_ROUTE:
        return True
    for module_name, names in _NETWORK_FAILURES.items():
        module = sys.modules.get(module_name)
        if any(isinstance(error, getattr(module, name, ())) for name in names):
            return True
    return False
