"""The root handler, which never makes its caller wait."""

import logging
import os
from collections.abc import Callable

from .outputs import Spool

EXIT_FLUSH_SECONDS = 1.0


class Sink(logging.Handler):
    """Formats in the caller's thread and writes from another."""

    def __init__(
        self,
        render: Callable[[logging.LogRecord], str],
        write: Callable[[list[bytes]], None],
    ) -> None:
        super().__init__()
        self._render = render
        self.spool = Spool(write, self._dropped_notice)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._render(record).encode(errors="replace")
        except Exception as error:
            # logging's own report would print the arguments unredacted.
            cause = type(error).__name__
            message = f"A record from {record.name} could not be logged: {cause}"
            line = self._notice(message)
        self.spool.put(line)

    def flush(self) -> None:
        self.spool.drain(EXIT_FLUSH_SECONDS)

    def retire(self) -> None:
        """Not in `close`, which `logging.config` calls on handlers that it keeps."""
        self.flush()
        self.spool.retire()

    def _dropped_notice(self, count: int) -> bytes:
        return self._notice("The log's output fell behind or failed", dropped=count)

    def _notice(self, message: str, **fields: int) -> bytes:
        record = logging.LogRecord(
            "arbormcp", logging.WARNING, "", 0, message, None, None
        )
        vars(record).update(fields)
        return self._render(record).encode(errors="replace")


_sink: Sink | None = None


def install(
    render: Callable[[logging.LogRecord], str],
    write: Callable[[list[bytes]], None],
    threshold: int,
) -> None:
    """Make a new `Sink` the root logger's handler, in place of any earlier one."""
    global _sink
    previous, _sink = _sink, Sink(render, write)
    logging.root.addHandler(_sink)
    logging.root.setLevel(threshold)
    logging.captureWarnings(True)
    if previous:
        logging.root.removeHandler(previous)
        previous.retire()


def is_configured() -> bool:
    """Whether we, or the application, have given the root logger a handler."""
    return bool(_sink or logging.root.handlers)


def flush(timeout: float) -> None:
    """Block until every queued record is written, or for `timeout` seconds."""
    if _sink:
        _sink.spool.drain(timeout)


def _restart_after_fork() -> None:
    if _sink:
        _sink.spool.start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_after_fork)
