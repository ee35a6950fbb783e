"""Tracebacks that begin where the user's code does."""

from types import TracebackType

_PLUMBING = "arbormcp", "anyio", "asyncio", "contextlib", "trio"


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
