"""What handlers return when plain text or a typed value is not enough.

`annotations` holds the protocol's hints under their wire names: `audience`, `priority`
and `lastModified`.
"""

from arbormcp._wire.content import (
    Audio,
    EmbeddedResource,
    Image,
    Message,
    ResourceLink,
    Text,
    ToolResult,
)

__all__ = [
    "Audio",
    "EmbeddedResource",
    "Image",
    "Message",
    "ResourceLink",
    "Text",
    "ToolResult",
]
