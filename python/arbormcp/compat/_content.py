"""What ported handlers return, and the arbormcp content that each becomes."""

import base64
import math
import mimetypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import pydantic_core
from pydantic import BaseModel
from pydantic_core import core_schema

import arbormcp._declare.blocks as blocks
from arbormcp import content
from arbormcp._support.numbers import may_hold_non_finite
from arbormcp._wire.errors import ResultError
from arbormcp._wire.messages import Json
from arbormcp._wire.revisions import NEWEST

from ._records import Record, from_wire, hints_to_wire, is_sdk_type, to_wire

_BLOCK_TYPES = {
    "text": "TextContent",
    "image": "ImageContent",
    "audio": "AudioContent",
    "resource_link": "ResourceLink",
    "resource": "EmbeddedResource",
}
_Test = Callable[[type], bool]
_remembered: Callable[[_Test], _Test] = lru_cache(maxsize=1024)
_split: Callable[[bytes], list[Any]] = msgspec.json.Decoder(list[msgspec.Raw]).decode
_BINARY = "application/octet-stream"


class _Media:
    """Bytes, or a file that is read when the result is sent."""

    _kind: ClassVar[str]
    _usual_type: ClassVar[str]
    # The system's table differs between machines, so these come first.
    _types: ClassVar[dict[str, str]] = {}

    def __init__(
        self,
        path: str | PathLike[str] | None = None,
        data: bytes | None = None,
        format: str | None = None,
        annotations: Any = None,
    ) -> None:
        if (path is None) == (data is None):
            raise ValueError("Give either path or data, and not both.")
        self.path = None if path is None else Path(path).expanduser()
        self.data = data
        self.annotations = annotations
        self._mime_type = self._type_of(format)

    def _type_of(self, format: str | None) -> str:
        if format:
            return f"{self._kind}/{format.lower()}"
        if self.path is None:
            return self._usual_type
        known = self._types.get(self.path.suffix.lower())
        return known or mimetypes.guess_type(self.path)[0] or _BINARY

    def _bytes(self) -> bytes:
        if self.path is not None:
            return self.path.read_bytes()
        return self.data or b""

    def _wire(self) -> dict[str, Any]:
        return {
            "type": self._kind,
            "data": _base64(self._bytes()),
            "mimeType": self._mime_type,
            "annotations": hints_to_wire(self.annotations),
        }


class Image(_Media):
    """An image, from `path` or from `data` in a `format` such as "png"."""

    _kind = "image"
    _usual_type = "image/png"
    _types: ClassVar[dict[str, str]] = {".webp": "image/webp"}

    def to_image_content(self) -> Any:
        """The image as an `ImageContent` block."""
        return from_wire("ImageContent", self._wire())

    def to_data_uri(self, mime_type: str | None = None) -> str:
        """The contents as a `data:` URI, such as an icon takes."""
        return f"data:{mime_type or self._mime_type};base64,{_base64(self._bytes())}"


class Audio(_Media):
    """A sound, from `path` or from `data` in a `format` such as "wav"."""

    _kind = "audio"
    _usual_type = "audio/wav"
    _types: ClassVar[dict[str, str]] = {
        ".wav": "audio/wav",
        ".ogg": "audio/ogg",
        ".flac": "audio/flac",
        ".aac": "audio/aac",
        ".m4a": "audio/mp4",
    }

    def to_audio_content(self) -> Any:
        """The sound as an `AudioContent` block."""
        return from_wire("AudioContent", self._wire())


class File(_Media):
    """A file, sent as an embedded resource."""

    _kind = "application"
    _usual_type = _BINARY

    def __init__(
        self,
        path: str | PathLike[str] | None = None,
        data: bytes | None = None,
        format: str | None = None,
        name: str | None = None,
        annotations: Any = None,
    ) -> None:
        super().__init__(path, data, format, annotations)
        self._name = name
        if format and format.lower() in ("plain", "txt", "text"):
            self._mime_type = "text/plain"

    def to_resource_content(self) -> Any:
        """The file as an `EmbeddedResource` block."""
        return from_wire("EmbeddedResource", self._wire())

    def _uri(self) -> str:
        if self.path is not None:
            return self.path.resolve().as_uri()
        name = self._name or "resource"
        if Path(name).suffix:
            return f"file:///{name}"
        return f"file:///{name}.{self._mime_type.partition('/')[2]}"

    def _wire(self) -> dict[str, Any]:
        resource = {"uri": self._uri(), "mimeType": self._mime_type}
        if self._mime_type.startswith("text/"):
            resource["text"] = self._bytes().decode(errors="replace")
        else:
            resource["blob"] = _base64(self._bytes())
        hints = hints_to_wire(self.annotations)
        return {"type": "resource", "resource": resource, "annotations": hints}


class ToolResult:
    """FastMCP's whole result of a tool. Raises ValueError if it would be empty."""

    def __init__(
        self,
        content: Any = None,
        structured_content: Any = None,
        meta: dict[str, Any] | None = None,
        is_error: bool = False,
    ) -> None:
        if content is None and structured_content is None:
            raise ValueError("Either content or structured_content must be provided")
        if content is None:
            content = structured_content
        self.content = [as_sdk_block(block) for block in joined_blocks(content)]
        self.structured_content = structure_of(structured_content)
        self.meta = meta
        self.is_error = is_error


class Message:
    """One turn of a prompt: `Message(content, role="user")`."""

    _role = "user"

    def __init__(self, content: Any, role: str | None = None) -> None:
        self.role = role or self._role
        self.content = as_sdk_block(to_block(content))


class UserMessage(Message):
    """A turn of the user's."""


class AssistantMessage(Message):
    """A turn of the model's."""

    _role = "assistant"


@dataclass
class PromptResult:
    """FastMCP's whole result of a prompt."""

    messages: str | Sequence[Any]
    description: str | None = None
    meta: dict[str, Any] | None = None


@dataclass
class ResourceContent:
    """One item of a resource. What is neither text nor bytes is sent as JSON."""

    content: Any
    mime_type: str | None = None
    meta: dict[str, Any] | None = None


@dataclass
class ResourceResult:
    """FastMCP's whole result of a resource."""

    contents: str | bytes | Sequence[ResourceContent]
    meta: dict[str, Any] | None = None


def is_media(cls: Any) -> bool:
    """Whether `cls` is `Image`, `Audio` or `File`."""
    return isinstance(cls, type) and issubclass(cls, _Media)


@_remembered
def is_block(cls: type) -> bool:
    """Whether instances are content, rather than data to write as JSON."""
    return issubclass(cls, _Media | Record) or blocks.is_block(cls)


def holds_blocks(value: Any) -> bool:
    """Whether `value` is a block, or a list with one in it."""
    if isinstance(value, list | tuple):
        return any(map(is_block, set(map(type, value))))
    return is_block(type(value))


def json_text(value: Any, indent: int | None = None) -> str:
    """JSON as the frameworks write it, with `str()` for what it cannot hold."""
    return pydantic_core.to_json(value, indent=indent, fallback=str).decode()


def check_text(shown: Any, value: Any) -> None:
    """Raises ResultError if the JSON text of `value` hides a NaN, as a model's does.

    That of plain data spells it out, which loses nothing.
    """
    for block in shown if isinstance(shown, list) else [shown]:
        text = block if isinstance(block, str) else getattr(block, "text", "")
        if "null" in text and "NaN" not in text and "Infinity" not in text:
            return refuse_non_finite(value)


def json_texts(items: list[Any], indent: int | None) -> list[str]:
    """`json_text` of each item. Encoding them together is quicker."""
    if indent is None:
        with suppress(msgspec.DecodeError):  # NaN, which is no JSON
            parts = _split(pydantic_core.to_json(items, fallback=str))
            return [str(part, "utf-8") for part in parts]
    return [json_text(item, indent) for item in items]


def structure_of(value: Any) -> dict[str, Any] | None:
    """`value` as structured content. Raises ValueError unless it is an object."""
    refuse_non_finite(value)
    data = pydantic_core.to_jsonable_python(value)
    if data is None or isinstance(data, dict):
        return data
    raise ValueError(
        f"structured_content must be a dict or None. Got {type(data).__name__}: "
        f"{data!r}. Tools should wrap non-dict values based on their output_schema."
    )


def joined_blocks(value: Any) -> list[Any]:
    """FastMCP's content for a value: a list of plain data is one block."""
    if value is None:
        return []
    if isinstance(value, list | tuple) and (not value or holds_blocks(value)):
        return [to_block(item) for item in value]
    if isinstance(value, bytes):
        return [content.Text(_bytes_as_text(value))]
    return [to_block(value)]


def separate_blocks(value: Any, indent: int | None) -> list[Any]:
    """The SDK's content for a value: each item of a list is a block."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [block for item in value for block in separate_blocks(item, indent)]
    return [to_block(value, indent)]


def to_block(value: Any, indent: int | None = None) -> Any:
    """One block that arbormcp can send."""
    if isinstance(value, str):
        return content.Text(value)
    if isinstance(value, _Media):
        return blocks.block_from_wire(value._wire())
    if isinstance(value, Record):
        return blocks.block_from_wire(to_wire(value))
    if is_block(type(value)):
        return value
    return content.Text(json_text(value, indent))


def wire_of(value: Any) -> Json:
    """The protocol's JSON for text or a block of any kind."""
    return blocks.block_to_wire(to_block(value), NEWEST)


def as_sdk_block(block: Any) -> Any:
    """A block as ported code reads it, with `.type` and `.text`."""
    if is_sdk_type(type(block), *_BLOCK_TYPES.values()):
        return block
    wire = wire_of(block)
    return from_wire(_BLOCK_TYPES[wire["type"]], wire)


def _bytes_as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return _base64(data)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def refuse_non_finite(value: Any) -> None:
    """Raises ResultError for a NaN or an infinity, which pydantic writes as null."""
    with suppress(TypeError, ValueError):  # then the walk decides
        if not may_hold_non_finite(value, _to_msgpack):
            return
    waiting = [("result", _as_python(value, warnings=False))]
    while waiting:
        path, part = waiting.pop()
        if isinstance(part, float) and not math.isfinite(part):
            raise ResultError(
                f"The server produced an invalid result: {path} is {part}, which JSON "
                "cannot carry. Return None in its place."
            )
        if isinstance(part, dict):
            waiting += [(f"{path}.{key}", item) for key, item in part.items()]
        elif isinstance(part, list | tuple | set | frozenset):
            waiting += [(f"{path}[{at}]", item) for at, item in enumerate(part)]


@_remembered
def _shows_only_its_fields(cls: type) -> bool:
    """Whether it is a model whose JSON has no number that its `__dict__` lacks."""
    if not issubclass(cls, BaseModel) or cls.model_config.get("extra") == "allow":
        return False
    own = cls.__pydantic_decorators__
    return not (own.computed_fields or own.field_serializers or own.model_serializers)


def _fields_of(value: Any) -> Any:
    """Of what msgspec cannot encode, only models and subclasses hold floats."""
    if _shows_only_its_fields(type(value)):
        return value.__dict__
    if hasattr(value, "__pydantic_serializer__"):
        return value.__pydantic_serializer__.to_python(value, warnings=False)
    return float(value) if isinstance(value, float) else None


_to_msgpack = msgspec.msgpack.Encoder(enc_hook=_fields_of).encode
_as_python = pydantic_core.SchemaSerializer(core_schema.any_schema()).to_python
