"""Sets logging up from arguments and the `MCP_LOG_` settings."""

import os
from collections.abc import Callable
from typing import Literal

from arbormcp._log.format import as_json, as_text
from arbormcp._log.outputs import RotatingFile, write_stderr
from arbormcp._log.sink import install, is_configured
from arbormcp._support.settings import setting
from arbormcp._wire.errors import StartupError

_FORMATS = {"text": as_text, "json": as_json}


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
    try:
        threshold = setting("MCP_LOG_LEVEL", _given(level))
        render = _FORMATS[setting("MCP_LOG_FORMAT", _given(format))]
        directory = setting("MCP_LOG_DIR", _given(os.fspath(log_dir or "")))
    except StartupError as error:
        raise ValueError(str(error)) from None
    if max_bytes < 1 or backups < 0:
        raise ValueError("max_bytes must be positive, and backups zero or more.")
    write = _writer(output, directory, max_bytes, backups)
    install(render, write, threshold)


def configure_default(
    *,
    level: str | None = None,
    format: str | None = None,
    log_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Set logging up for a server that owns its process, unless somebody has."""
    if is_configured():
        return
    try:
        configure(level=level, format=format, log_dir=log_dir)  # type: ignore[arg-type]
    except ValueError as error:
        raise StartupError(str(error)) from None


def _given(argument: str | int | None) -> str | int | None:
    """A blank argument is left out, as a blank variable is."""
    return argument if str(argument).strip() else None


def _writer(
    output: str | None, directory: str | None, max_bytes: int, backups: int
) -> Callable[[list[bytes]], None]:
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
        raise ValueError(f"MCP_LOG_DIR must be a writable directory: {error}") from None
