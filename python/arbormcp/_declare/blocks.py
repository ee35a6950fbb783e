"""Content blocks, to and from the wire, as far as the client's revision has them."""

from typing import Any, get_args

import msgspec

from arbormcp._schema.encoding import BAD_RESULT, encode, plain
from arbormcp._schema.writer import encode_untyped
from arbormcp._wire.content import Audio, EmbeddedResource, Image, ResourceLink, Text
from arbormcp._wire.errors import ResultError
from arbormcp._wire.revisions import Revision

from .sdk_result_types import role_of

Block = Text | Image | Audio | ResourceLink | EmbeddedResource
Wire = dict[str, Any]

BINARY = (bytes, bytearray, memoryview)

_BLOCKS = get_args(Block)
_CLASSES: dict[str, Any] = {
    "text": Text,
    "image": Image,
    "audio": Audio,
    "resource_link": ResourceLink,
    "resource": EmbeddedResource,
}


def is_block(cls: type) -> bool:
    """Whether it is one of our blocks, or of the official SDK's."""
    return issubclass(cls, _BLOCKS) or role_of(cls) == "block"


def is_content(value: Any) -> bool:
    """Whether it is a block, or a list with at least one."""
    if isinstance(value, list | tuple):
        return any(map(is_block, set(map(type, value))))
    return is_block(type(value))


def as_list(value: Any) -> list[Any]:
    """The items of a list or a tuple, or else the one value."""
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def block_to_wire(block: Any, revision: Revision) -> Wire:
    """A value that is not a block becomes its JSON text. Raises ResultError."""
    if isinstance(block, str):
        return _text_block(block)
    if not is_block(type(block)):
        return {"type": "text", "text": encode_untyped(block).decode()}
    if not isinstance(block, _BLOCKS):
        block = from_sdk(block)

    wire = _own_fields(block, revision)
    if block.annotations:
        wire["annotations"] = plain(block.annotations)
        if not revision.titles:
            wire["annotations"].pop("lastModified", None)
    if block.meta and revision.titles:
        wire["_meta"] = untyped_data(block.meta)
    return wire


def _own_fields(block: Block, revision: Revision) -> Wire:
    match block:
        case Text():
            return _text_block(block.text)
        case Image():
            return _media("image", block)
        case Audio() if revision.audio:
            return _media("audio", block)
        case Audio():
            kind = block.mime_type
            return _text_block(f"[{kind} audio, which this client cannot take]")
        case ResourceLink() if revision.resource_links:
            return _link(block)
        case ResourceLink():
            lines = (f"{block.title or block.name}: {block.uri}", block.description)
            return _text_block("\n".join(filter(None, lines)))
        case EmbeddedResource():
            return {"type": "resource", "resource": contents_to_wire(block)}


def _text_block(text: Any) -> Wire:
    return {"type": "text", "text": _text(text)}


def _media(kind: str, block: Image | Audio) -> Wire:
    mime_type = _text(block.mime_type)
    if "/" not in mime_type:
        raise ResultError(
            f"{BAD_RESULT}: write the MIME type in full, as {kind}/{mime_type}."
        )
    return {"type": kind, "data": _base64(block.data), "mimeType": mime_type}


def _link(link: ResourceLink) -> Wire:
    wire: Wire = {
        "type": "resource_link",
        "uri": _text(link.uri),
        "name": _text(link.name),
    }
    optional = {
        "title": link.title,
        "description": link.description,
        "mimeType": link.mime_type,
    }
    wire |= {key: _text(text) for key, text in optional.items() if text is not None}
    if link.size is not None:
        wire["size"] = int(link.size)
    return wire


def contents_to_wire(resource: EmbeddedResource, mime_type: str | None = None) -> Wire:
    """The contents of a resource. Its own MIME type comes before `mime_type`."""
    wire: Wire = {"uri": _text(resource.uri)}
    mime_type = resource.mime_type or mime_type
    if mime_type:
        wire["mimeType"] = _text(mime_type)
    if resource.blob is None:
        wire["text"] = _text(resource.text)
    else:
        wire["blob"] = _base64(resource.blob)
    return wire


def _text(text: Any) -> str:
    if not isinstance(text, str):
        got = type(text).__name__
        raise ResultError(
            f"{BAD_RESULT}: expected a str in a content block, got {got}."
        )
    if type(text) is not str:
        return str(plain(text))
    if not text.isascii():
        encode(text)  # refuses a lone surrogate
    return text


def _base64(data: Any) -> str:
    if not isinstance(data, BINARY):
        got = type(data).__name__
        raise ResultError(
            f"{BAD_RESULT}: expected bytes in a content block, got {got}."
        )
    text: str = msgspec.to_builtins(memoryview(data))  # twice as fast as binascii
    return text


def untyped_data(value: Any) -> Any:
    """A handler's value as wire builtins. Raises ResultError."""
    return msgspec.json.decode(encode_untyped(value))


def from_sdk(model: Any, as_contents: bool = False) -> Block:
    """Our block for the SDK's model of a block, or of a resource's contents."""
    wire = model.model_dump(mode="json", by_alias=True, exclude_none=True)
    if as_contents:
        wire = {"type": "resource", "resource": wire, "_meta": wire.get("_meta")}
    try:
        return block_from_wire(wire)
    except ValueError:
        name = type(model).__name__
        raise ResultError(f"{BAD_RESULT}: a {name} holds invalid content.") from None


def block_from_wire(wire: Wire) -> Block:
    """Raises ValueError for what is not a content block."""
    try:
        cls = _CLASSES[wire["type"]]
        fields = {**wire}
        if cls is EmbeddedResource:
            fields = {**wire["resource"]}
        fields["mime_type"] = fields.get("mimeType")
        fields["annotations"] = wire.get("annotations")
        fields["meta"] = wire.get("_meta")
        block: Block = msgspec.convert(fields, cls)
    except (KeyError, TypeError, AttributeError, msgspec.ValidationError):
        raise ValueError("not a valid content block") from None
    return block
