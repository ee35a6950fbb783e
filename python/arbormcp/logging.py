"""Structured logging that keeps secrets out, on the standard library's `logging`."""

from arbormcp._log.logger import Logger, get_logger
from arbormcp._log.redaction import add_secret, add_secret_key, redact
from arbormcp._support.log_setup import configure

__all__ = [
    "Logger",
    "add_secret",
    "add_secret_key",
    "configure",
    "get_logger",
    "redact",
]
