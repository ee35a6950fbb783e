"""Structured logging that keeps secrets out, on the standard library's `logging`."""

from arbormcp._log.logger import Logger, add_secret, add_secret_key, configure, get_logger, redact

__all__ = ["Logger", "add_secret", "add_secret_key", "configure", "get_logger", "redact"]
