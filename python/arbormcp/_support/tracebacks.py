"""Reports unexpected exceptions: in the log, and from where the user's code begins."""

from types import TracebackType

from arbormcp._log.logger import Logger

from .signing import random_id

_PLUMBING = "arbormcp", "anyio", "asyncio", "contextlib", "trio"


def log_incident(log: Logger, error: BaseException) -> str:
    """Logs a failure under a new id, which is all that a caller may be told of it."""
    incident = random_id(6)
    log.error("Incident %s", incident, exc_info=error)
    return incident


def from_users_code(error: BaseException) -> BaseException:
    """`error`, without the frames through which the framework called that code."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    entry = error.__traceback__
    while entry is not None and _is_plumbing(entry):
        entry = entry.tb_next
    return error.with_traceback(entry)


def _is_plumbing(entry: TracebackType) -> bool:
    package, _, _ = entry.tb_frame.f_globals.get("__name__", "").partition(".")
    return package in _PLUMBING
