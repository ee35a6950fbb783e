"""The frameworks' settings, their constructors' options, and their logging helpers."""

import inspect
import logging
import os
from dataclasses import dataclass, field, fields
from typing import Any

import pydantic

import arbormcp.logging
from arbormcp import Limits, Server, StartupError
from arbormcp._support.settings import is_set

from ._dialect import Dialect
from ._records import to_wire

_KINDS = ("tool", "resource", "prompt")
# arbormcp's own options, which the constructors take as well.
_NATIVE = frozenset(inspect.signature(Server).parameters) - {
    "name",
    "version",
    "lifespan",
}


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
    if is_set("MCP_LOG_LEVEL"):
        arbormcp.logging.configure()
    else:
        arbormcp.logging.configure(level=level)


def positional_names(dialect: Dialect) -> list[str]:
    """The constructor's options that may be given by position, after the name."""
    if dialect.takes_title_first:
        names = "title description instructions website_url icons version"
    else:
        names = "instructions website_url icons"
    return [*names.split(), "auth_server_provider", "token_verifier", "event_store"]


def take_flag(dialect: Dialect, options: dict[str, Any], name: str) -> bool:
    """Moves an option out of `options`, which FastMCP also reads from a variable."""
    return bool(options.pop(name, not dialect.is_sdk and getattr(settings, name)))


def take_settings(dialect: Dialect, options: dict[str, Any]) -> Settings:
    """Moves the options that are settings out of `options`."""
    own = Settings()
    for name in (one.name for one in fields(Settings) if one.name != "auth"):
        if name in options:
            setattr(own, name, options.pop(name))
        elif not dialect.is_sdk and hasattr(settings, name):
            setattr(own, name, getattr(settings, name))
    return own


def take_native_options(options: dict[str, Any], own: Settings) -> dict[str, Any]:
    """Moves the options that `Server` takes out of `options`."""
    native = {name: options.pop(name) for name in _NATIVE & options.keys()}
    if "icons" in native:
        native["icons"] = to_wire(list(native["icons"]))
    if own.max_request_body_size is not None:
        native.setdefault("limits", Limits(max_body_bytes=own.max_request_body_size))
    hint = options.pop("cache_hints", {}).get("tools/list")
    if hint is not None:
        native.setdefault("cache_ttl", vars(hint).get("ttl_ms", 0) / 1000)
    return native


def take_duplicates(options: dict[str, Any]) -> dict[str, str]:
    """What to do when a name is declared twice, for each kind."""
    usual = options.pop("on_duplicate", "warn")
    behaviours = {}
    for kind in _KINDS:
        behaviours[kind] = options.pop(f"on_duplicate_{kind}s", usual)
        if not options.pop(f"warn_on_duplicate_{kind}s", True):
            behaviours[kind] = "ignore"
    return behaviours
