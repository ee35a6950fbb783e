"""A fast, safe-by-default framework for MCP servers."""

from arbormcp._core.call.context import Context
from arbormcp._declare.decorators import prompt, resource, tool
from arbormcp._declare.services import describe, service
from arbormcp._lifecycle.plugin import Plugin, PluginContext
from arbormcp._native import VERSION as _VERSION
from arbormcp._server.server import Server
from arbormcp._support.settings import Limits
from arbormcp._transport.config import HTTPConfig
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

__version__: str = _VERSION

__all__ = [
    "Context",
    "Declined",
    "DefinitionError",
    "Error",
    "HTTPConfig",
    "Limits",
    "NotFound",
    "Plugin",
    "PluginContext",
    "RPCError",
    "Server",
    "StartupError",
    "ToolAnnotations",
    "ToolError",
    "describe",
    "prompt",
    "resource",
    "service",
    "tool",
]
