"""The logger that redacts a record before any handler sees it."""

import logging
import sys
from typing import Any

from .format import Entry


class Logger:
    """Takes `%` arguments as the standard logger does, and fields by keyword.

    Records are redacted before any handler sees them, whoever installed it.
    """

    __slots__ = ("_context", "_logger")

    def __init__(self, context: str) -> None:
        self._context = context
        name = context
        if context.partition(".")[0] != "arbormcp":
            name = f"arbormcp.{context}"
        self._logger = logging.getLogger(name)

    def debug(
        self, msg: object, /, *args: object, exc_info: Any = None, **fields: object
    ) -> None:
        """Log detail that helps in finding a fault."""
        self._log(logging.DEBUG, msg, args, exc_info, fields)

    def info(
        self, msg: object, /, *args: object, exc_info: Any = None, **fields: object
    ) -> None:
        """Log an ordinary event."""
        self._log(logging.INFO, msg, args, exc_info, fields)

    def warning(
        self, msg: object, /, *args: object, exc_info: Any = None, **fields: object
    ) -> None:
        """Log something unexpected, after which work goes on."""
        self._log(logging.WARNING, msg, args, exc_info, fields)

    def error(
        self, msg: object, /, *args: object, exc_info: Any = None, **fields: object
    ) -> None:
        """Log a failure."""
        self._log(logging.ERROR, msg, args, exc_info, fields)

    def exception(
        self, msg: object, /, *args: object, exc_info: Any = True, **fields: object
    ) -> None:
        """Log a failure, with the traceback of the exception being handled."""
        self._log(logging.ERROR, msg, args, exc_info, fields)

    def critical(
        self, msg: object, /, *args: object, exc_info: Any = None, **fields: object
    ) -> None:
        """Log a failure that stops the program."""
        self._log(logging.CRITICAL, msg, args, exc_info, fields)

    def _is_debug_enabled(self) -> bool:
        """Lets a hot path skip the work of gathering fields."""
        return self._logger.isEnabledFor(logging.DEBUG)

    def _log(
        self,
        level: int,
        msg: object,
        args: tuple[object, ...],
        exc_info: Any,
        fields: dict[str, object],
    ) -> None:
        logger = self._logger
        if not logger.isEnabledFor(level):
            return
        if isinstance(exc_info, BaseException):
            exc_info = (type(exc_info), exc_info, exc_info.__traceback__)
        elif not exc_info:
            exc_info = None
        elif not isinstance(exc_info, tuple):
            exc_info = sys.exc_info()
        path, line, function, _ = logger.findCaller(stacklevel=3)
        record = logger.makeRecord(
            logger.name, level, path, line, msg, args, exc_info, function
        )
        entry = Entry(self._context, record, fields)
        # Handlers get text alone: they would print the exception unredacted.
        record.msg = entry.line()
        record.args = ()
        record.exc_info = None
        record.exc_text = entry.indented_trace() or None
        vars(record).update(fields=entry.fields, _arbormcp_entry=entry)
        logger.handle(record)


def get_logger(context: str) -> Logger:
    """A logger labelled `context`. Its standard name is `arbormcp.<context>`."""
    return Logger(context)
