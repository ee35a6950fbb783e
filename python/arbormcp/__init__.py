"""A fast, safe-by-default framework for MCP servers."""

import typing as _typing
from importlib import import_module as _import_module

from arbormcp._support.tuning import collector_paused as _collector_paused

with _collector_paused():  # A tenth of the time to start.
    from arbormcp._core.call.context import Context
    from arbormcp._declare.decorators import prompt, resource, route, tool
    from arbormcp._declare.injection import Depends
    from arbormcp._declare.node import CallNext
    from arbormcp._declare.services import describe, service
    from arbormcp._lifecycle.plugin import Plugin, PluginContext
    from arbormcp._native import VERSION as _VERSION
    from arbormcp._server.server import Server
    from arbormcp._support.settings import Limits
    from arbormcp._wire.errors import (
        Declined,
        DefinitionError,
        Error,
        NotFound,
        RPCError,
        StartupError,
        ToolError,
    )
    from arbormcp._wire.listings import ToolAnnotations

if _typing.TYPE_CHECKING:
    from arbormcp._observe.record import AuditRecord
    from arbormcp._transport.config import HTTPConfig
    from arbormcp.client import Client, Remote
else:
    _ON_FIRST_USE = {
        "AuditRecord": "arbormcp._observe.record",
        "Client": "arbormcp.client",
        "HTTPConfig": "arbormcp._transport.config",
        "Remote": "arbormcp.client",
    }

    def __getattr__(name):
        """A server loads none of these unless it uses them."""
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(_ON_FIRST_USE[name]), name)


__version__: str = _VERSION

__all__ = [
    "AuditRecord",
    "CallNext",
    "Client",
    "Context",
    "Declined",
    "DefinitionError",
    "Depends",
    "Error",
    "HTTPConfig",
    "Limits",
    "NotFound",
    "Plugin",
    "PluginContext",
    "RPCError",
    "Remote",
    "Server",
    "StartupError",
    "ToolAnnotations",
    "ToolError",
    "describe",
    "prompt",
    "resource",
    "route",
    "service",
    "tool",
]
