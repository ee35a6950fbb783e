"""How a request can end, in the words of the audit log and the metrics."""

from typing import Literal

from . import errors

Outcome = Literal[
    "ok",
    "error",
    "invalid",
    "unknown",
    "denied",
    "unauthenticated",
    "limited",
    "declined",
    "asked",
    "timeout",
    "cancelled",
]

_BY_CODE: dict[int, Outcome] = {
    -32700: "invalid",
    errors.INVALID_REQUEST: "invalid",
    errors.INVALID_PARAMS: "invalid",
    errors.HEADER_MISMATCH: "invalid",
    errors.CAPABILITY_REQUIRED: "invalid",
    errors.UNSUPPORTED_VERSION: "invalid",
    errors.METHOD_NOT_FOUND: "unknown",
    -32002: "unknown",  # A missing resource, before 2026-07-28.
    -32042: "asked",  # The user has to open a page, in 2025-11-25.
    401: "unauthenticated",
    errors.FORBIDDEN: "denied",
    404: "unknown",
    408: "timeout",
    410: "unknown",
    errors.RATE_LIMITED: "limited",
    errors.UNAVAILABLE: "limited",
    504: "timeout",
}


def outcome_of_failure(code: int) -> Outcome:
    """What a JSON-RPC error code, or an HTTP status from 400 up, stands for."""
    return _BY_CODE.get(code, "invalid" if 400 <= code < 500 else "error")
