"""The frameworks' settings objects, and their logging helpers."""

import logging
import os
from dataclasses import dataclass, field
from typing import Any

import pydantic

import arbormcp.logging
from arbormcp import StartupError


def _from_env(name: str, default: Any) -> Any:
    """A field that `FASTMCP_<name>` sets, as a value of the default's type."""

    def read() -> Any:
        text = os.environ.get(f"FASTMCP_{name}", "").strip()
        if not text:
            return default
        try:
            return pydantic.TypeAdapter(type(default)).validate_python(text)
        except pydantic.ValidationError:
            kind = type(default).__name__
            raise StartupError(f"FASTMCP_{name} must be a {kind}.") from None

    return field(default_factory=read)


@dataclass
class GlobalSettings:
    """`fastmcp.settings`."""

    transport: str = _from_env("TRANSPORT", "")
    host: str = _from_env("HOST", "127.0.0.1")
    port: int = _from_env("PORT", 8000)
    streamable_http_path: str = _from_env("STREAMABLE_HTTP_PATH", "/mcp")
    stateless_http: bool = _from_env("STATELESS_HTTP", False)
    mask_error_details: bool = _from_env("MASK_ERROR_DETAILS", False)
    strict_input_validation: bool = _from_env("STRICT_INPUT_VALIDATION", False)
    log_level: str = _from_env("LOG_LEVEL", "INFO")
    debug: bool = False
    json_response: bool = False
    sse_path: str = "/sse"
    message_path: str = "/messages/"


@dataclass
class Settings:
    """`mcp.settings`, which a server may change until it runs."""

    host: str = "127.0.0.1"
    port: int = 8000
    streamable_http_path: str = "/mcp"
    stateless_http: bool = False
    transport_security: Any = None
    max_request_body_size: int | None = None
    event_store: Any = None
    auth: Any = None
    log_level: str = "INFO"
    # These change nothing that a client of arbormcp's transports depends on.
    debug: bool = False
    json_response: bool = False
    dependencies: Any = ()
    mount_path: str = "/"
    sse_path: str = "/sse"
    message_path: str = "/messages/"


settings = GlobalSettings()
"""Stands for `fastmcp.settings`."""


def get_logger(name: str) -> logging.Logger:
    """The standard library's logger of that name."""
    return logging.getLogger(name)


def configure_logging(level: str | int = "INFO", *args: Any, **kwargs: Any) -> None:
    """Send logs to stderr, redacted, unless the program has set logging up itself."""
    if logging.root.handlers:
        return
    if isinstance(level, str):
        level = logging.getLevelNamesMapping()[level.upper()]
    if "MCP_LOG_LEVEL" in os.environ:
        arbormcp.logging.configure()
    else:
        arbormcp.logging.configure(level=level)
