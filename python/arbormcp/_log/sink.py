"""The root handler, which never makes its caller wait, and the settings that install it."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Literal, TypeVar

from arbormcp._wire.errors import StartupError

from .format import as_json, as_text
from .outputs import RotatingFile, write_stderr
from .spool import Spool

EXIT_FLUSH_SECONDS = 1.0

_LEVELS = {
    "debug": 10,
    "info": 20,
    "warning": 30,
    "warn": 30,
    "error": 40,
    "critical": 50,
}
_FORMATS = {"text": as_text, "json": as_json}

T = TypeVar("T")


class Sink(logging.Handler):
    """Formats in the caller's thread and writes from another."""

    def __init__(
        self,
        render: Callable[[logging.LogRecord], str],
        write: Callable[[list[bytes]], None],
    ) -> None:
        super().__init__()
        self._render = render
        self.spool = Spool(
            write,
            lambda count: self._notice(
                "The log's output fell behind or failed", dropped=count
            ),
        )

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._render(record).encode(errors="replace")
        except (
            Exception
        ) as error:  # logging's own report would print the arguments unredacted
            line = self._notice(
                f"A record from {record.name} could not be logged: {type(error).__name__}"
            )
        self.spool.put(line)

    def flush(self) -> None:
        self.spool.drain(EXIT_FLUSH_SECONDS)

    def retire(self) -> None:
        # Not in close(): logging.config closes every handler, even those that it leaves installed.
        self.flush()
        self.spool.retire()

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
    """Send the process's log records and warnings, redacted, to stderr or to `mcp.log` in `log_dir`.

    What is left out comes from `MCP_LOG_DIR`, `MCP_LOG_LEVEL` and `MCP_LOG_FORMAT`, and otherwise is
    stderr, `info` and `text`. A second call replaces the first. A bad setting raises `ValueError` and
    changes nothing.
    """
    global _sink
    threshold = (
        level if isinstance(level, int) else _choose("level", level, _LEVELS, "info")
    )
    render = _choose("format", format, _FORMATS, "text")
    if max_bytes < 1 or backups < 0:
        raise ValueError("max_bytes must be positive, and backups zero or more.")
    source, directory = _setting("dir", os.fspath(log_dir or ""))
    destination = (output or ("file" if directory else "stderr")).strip().lower()
    if destination == "stderr":
        write = write_stderr
    elif destination != "file":
        raise ValueError(f"The log output must be stderr or file, not {output!r}.")
    elif not directory:
        raise ValueError("Logging to a file needs log_dir or MCP_LOG_DIR.")
    else:
        try:
            write = RotatingFile(
                os.path.expanduser(directory), max_bytes, backups
            ).write
        except OSError as error:
            raise ValueError(
                f"{source} must be a writable directory: {error}"
            ) from None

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
    """Set logging up for a server that owns its process, unless somebody already has."""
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


def _choose(name: str, given: str | None, choices: Mapping[str, T], default: str) -> T:
    source, value = _setting(name, given)
    if (choice := value.lower() or default) not in choices:
        raise ValueError(
            f"{source} must be one of {', '.join(choices)}, not {value!r}."
        )
    return choices[choice]


def _restart_after_fork() -> None:
    if _sink:
        _sink.spool.start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_after_fork)
