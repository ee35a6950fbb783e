"""From what a resource returns to the contents that a client reads."""

from typing import Any

from arbormcp._schema.writer import UNTYPED, Writer
from arbormcp._wire.content import Audio, EmbeddedResource, Image, Text
from arbormcp._wire.errors import NotFound
from arbormcp._wire.revisions import Revision

from .blocks import BINARY, Wire, contents_to_wire, from_sdk, is_block, untyped_data
from .returns import dump_between_blocks
from .sdk_result_types import role_of


def resource_result(
    value: Any,
    uri: str,
    mime_type: str | None,
    revision: Revision,
    writer: Writer = UNTYPED,
) -> Wire:
    """The `resources/read` result.

    Raises NotFound for None, and ResultError for what cannot be sent.
    """
    if value is None:
        raise NotFound
    if type(value) is str and not writer.must_dump:  # Most are.
        text = EmbeddedResource(uri, value)
        return {"contents": [contents_to_wire(text, mime_type or "text/plain")]}
    result: Wire = {"contents": []}
    if role_of(type(value)) == "read result":
        if value.meta:
            result["_meta"] = untyped_data(value.meta)
        parts = value.contents
    elif isinstance(value, list | tuple) and any(map(_is_part, set(map(type, value)))):
        parts = dump_between_blocks(writer, value)
        writer = UNTYPED
    elif isinstance(value, str) and writer.must_dump:
        parts = [writer.dump(value)]
        writer = UNTYPED
    else:
        parts = [value]

    for part in parts:
        contents, usual_type = _contents(part, uri, writer)
        wire = contents_to_wire(contents, mime_type or usual_type)
        if contents.meta and revision.titles:
            wire["_meta"] = untyped_data(contents.meta)
        result["contents"].append(wire)
    return result


def _is_part(cls: type) -> bool:
    return is_block(cls) or role_of(cls) == "contents"


def _contents(part: Any, uri: str, writer: Writer) -> tuple[EmbeddedResource, str]:
    """The part as contents, and its MIME type if nobody names one."""
    role = role_of(type(part))
    if role == "block":
        part = from_sdk(part)
    elif role == "contents" and hasattr(part, "uri"):
        part = from_sdk(part, as_contents=True)
    elif role == "contents":
        meta = getattr(part, "meta", None)
        part = _holding(part.content, uri, mime_type=part.mime_type, meta=meta)
    elif isinstance(part, (str, *BINARY)):
        part = _holding(part, uri)

    if isinstance(part, Text):
        part = EmbeddedResource(uri, part.text)
    elif isinstance(part, Image | Audio):
        part = EmbeddedResource(uri, blob=part.data, mime_type=part.mime_type)
    elif not isinstance(part, EmbeddedResource):
        return EmbeddedResource(uri, writer.write(part).decode()), "application/json"
    if part.blob is None:
        return part, "text/plain"
    return part, "application/octet-stream"


def _holding(content: Any, uri: str, **more: Any) -> EmbeddedResource:
    if isinstance(content, BINARY):
        return EmbeddedResource(uri, blob=bytes(content), **more)
    return EmbeddedResource(uri, content, **more)
