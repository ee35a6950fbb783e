"""The root handler, which never makes its caller wait, and its settings."""

import logging
import os
from collections.abc import Callable
from typing import Literal

from arbormcp._wire.errors import StartupError

from .format import as_json, as_text
from .outputs import RotatingFile, write_stderr
from .spool import Spool

EXIT_FLUSH_SECONDS = 1.0

# The names of Python, MCP, syslog, Java, Node and .NET, each at the nearest level.
_LEVEL_NAMES = {
    logging.DEBUG: "debug trace verbose all notset silly fine finer finest",
    logging.INFO: "info information informational notice success",
    logging.WARNING: "warning warn",
    logging.ERROR: "error err severe exception",
    logging.CRITICAL: "critical crit fatal alert emergency emerg panic",
    logging.CRITICAL + 1: "off none silent",
}
_FORMATS = {"text": as_text, "json": as_json}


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


def configure(
    output: Literal["stderr", "file"] | None = None,
    *,
    log_dir: str | os.PathLike[str] | None = None,
    level: str | int | None = None,
    format: Literal["text", "json"] | None = None,
    max_bytes: int = 10 * 1024 * 1024,
    backups: int = 5,
) -> None:
    """Send the process's log records and warnings, redacted, to stderr or a file.

    The file is `mcp.log` in `log_dir`. What is left out comes from `MCP_LOG_DIR`,
    `MCP_LOG_LEVEL` and `MCP_LOG_FORMAT`, and otherwise is stderr, `info` and `text`.
    A second call replaces the first. A bad setting raises `ValueError` and changes
    nothing.
    """
    global _sink
    threshold = _threshold(level)
    render = _renderer(format)
    if max_bytes < 1 or backups < 0:
        raise ValueError("max_bytes must be positive, and backups zero or more.")
    write = _writer(output, os.fspath(log_dir or ""), max_bytes, backups)

    previous, _sink = _sink, Sink(render, write)
    logging.root.addHandler(_sink)
    logging.root.setLevel(threshold)
    logging.captureWarnings(True)
    if previous:
        logging.root.removeHandler(previous)
        previous.retire()


def configure_default(
    *,
    level: str | None = None,
    format: str | None = None,
    log_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Set logging up for a server that owns its process, unless somebody has."""
    if _sink or logging.root.handlers:
        return
    try:
        configure(level=level, format=format, log_dir=log_dir)  # type: ignore[arg-type]
    except ValueError as error:
        raise StartupError(str(error)) from None


def flush(timeout: float) -> None:
    """Block until every queued record is written, or for `timeout` seconds."""
    if _sink:
        _sink.spool.drain(timeout)


def _setting(name: str, given: str | None) -> tuple[str, str]:
    """What to call the setting in an error, and its value."""
    if given and given.strip():
        return f"The log {name}", given.strip()
    variable = f"MCP_LOG_{name.upper()}"
    return variable, os.environ.get(variable, "").strip()


def parse_level(name: str) -> int:
    """The standard level for a name or a number. `ValueError` says what it must be."""
    name = name.strip().lower()
    if name.isdecimal():
        return int(name)
    for level, names in _LEVEL_NAMES.items():
        if name in names.split():
            return level
    usual = (names.split()[0] for names in _LEVEL_NAMES.values())
    raise ValueError(f"one of {', '.join(usual)}")


def _threshold(given: str | int | None) -> int:
    if isinstance(given, int):
        return given
    source, value = _setting("level", given)
    try:
        return parse_level(value or "info")
    except ValueError as error:
        raise ValueError(f"{source} must be {error}, not {value!r}.") from None


def _renderer(given: str | None) -> Callable[[logging.LogRecord], str]:
    source, value = _setting("format", given)
    render = _FORMATS.get(value.lower() or "text")
    if render is None:
        raise ValueError(f"{source} must be one of text, json, not {value!r}.")
    return render


def _writer(
    output: str | None, log_dir: str, max_bytes: int, backups: int
) -> Callable[[list[bytes]], None]:
    source, directory = _setting("dir", log_dir)
    destination = (output or "").strip().lower()
    if destination not in ("", "stderr", "file"):
        raise ValueError(f"The log output must be stderr or file, not {output!r}.")
    if destination == "file" and not directory:
        raise ValueError("Logging to a file needs log_dir or MCP_LOG_DIR.")
    if destination == "stderr" or not directory:
        return write_stderr
    try:
        return RotatingFile(os.path.expanduser(directory), max_bytes, backups).write
    except OSError as error:
        raise ValueError(f"{source} must be a writable directory: {error}") from None


def _restart_after_fork() -> None:
    if _sink:
        _sink.spool.start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_after_fork)
