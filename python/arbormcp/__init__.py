"""A fast, safe-by-default framework for MCP servers."""

from ._declare.decorators import prompt, resource, tool
from ._declare.services import describe, service
from ._engine.context import Context
from ._native import VERSION as _VERSION
from ._protocol.errors import Declined, DefinitionError, Error, NotFound, RPCError, StartupError, ToolError
from ._protocol.listings import ToolAnnotations
from ._runtime.plugin import Plugin, PluginContext
from ._server import Server
from ._settings import Limits
from ._transport.config import HTTPConfig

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
