"""Knows the result classes of the official SDK and FastMCP, without importing them.

Taken for data, they would lose their images, their error flag and their meaning.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

Role = Literal["block", "tool result", "contents", "read result", "message", "prompt"]

_PACKAGES = ("mcp.", "mcp_types.", "fastmcp.")
_ROLES: dict[str, Role] = {
    "TextContent": "block",
    "ImageContent": "block",
    "AudioContent": "block",
    "ResourceLink": "block",
    "EmbeddedResource": "block",
    "CallToolResult": "tool result",
    "ToolResult": "tool result",
    "TextResourceContents": "contents",
    "BlobResourceContents": "contents",
    "ReadResourceContents": "contents",
    "ResourceContent": "contents",
    "ReadResourceResult": "read result",
    "ResourceResult": "read result",
    "PromptMessage": "message",
    "Message": "message",
    "GetPromptResult": "prompt",
    "PromptResult": "prompt",
}
# These hold a path or a format, which only their own framework can make a block of.
_HELPERS = {
    "Image": 'Image(data, "image/…")',
    "Audio": 'Audio(data, "audio/…")',
    "File": "EmbeddedResource(uri, blob=data)",
}


def _role_of(cls: type) -> Role | None:
    """What an instance stands for. Raises TypeError for a class that cannot be used."""
    for base in cls.__mro__:
        if not f"{base.__module__}.".startswith(_PACKAGES):
            continue
        if base.__name__ in _HELPERS:
            raise TypeError(f"use arbormcp.content.{_HELPERS[base.__name__]} instead.")
        if base.__name__ in _ROLES:
            return _ROLES[base.__name__]
    return None


role_of: Callable[[Any], Role | None] = lru_cache(maxsize=1024)(_role_of)


def attribute(value: Any, name: str, wire_name: str) -> Any:
    """Older releases of the SDK spell their attributes as the wire does."""
    return getattr(value, name, getattr(value, wire_name, None))
