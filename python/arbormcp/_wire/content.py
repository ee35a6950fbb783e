"""What handlers return when plain text or a typed value is not enough.

`annotations` holds the protocol's hints under their wire names: `audience`, `priority`
and `lastModified`.
"""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct


class _Block(Struct, frozen=True, kw_only=True, repr_omit_defaults=True):
    annotations: dict[str, Any] | None = None
    meta: dict[str, Any] | None = None


class Text(_Block, frozen=True):
    """Text that carries annotations or metadata. A plain `str` does otherwise."""

    text: str


class Image(_Block, frozen=True):
    """An image. `data` is the file's bytes, not base64."""

    data: bytes
    mime_type: str


class Audio(_Block, frozen=True):
    """A sound. `data` is the file's bytes, not base64.

    A client too old for audio gets a line of text instead.
    """

    data: bytes
    mime_type: str


class ResourceLink(_Block, frozen=True):
    """Points to a resource that the client may read.

    A client too old for links gets it as text.
    """

    uri: str
    name: str
    title: str | None = None
    description: str | None = None
    mime_type: str | None = None
    size: int | None = None


class EmbeddedResource(_Block, frozen=True):
    """The contents of a resource: exactly one of `text` and `blob`."""

    uri: str
    text: str | None = None
    blob: bytes | None = None
    mime_type: str | None = None

    def __post_init__(self) -> None:
        if (self.text is None) == (self.blob is None):
            raise ValueError("EmbeddedResource takes exactly one of text= and blob=")


_Content = str | Text | Image | Audio | ResourceLink | EmbeddedResource


class Message(Struct, frozen=True):
    """One turn of a prompt."""

    role: Literal["user", "assistant"]
    content: _Content


class ToolResult(Struct, frozen=True):
    """A tool's whole result.

    Without `content`, the structured content is repeated as JSON text.
    """

    content: _Content | Sequence[_Content] | None = None
    structured_content: Any = None
    is_error: bool = False
    meta: dict[str, Any] | None = None
