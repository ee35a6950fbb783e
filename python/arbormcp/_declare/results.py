"""From what a handler returns to what the client's revision can take."""

from binascii import b2a_base64
from collections import abc
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from types import UnionType
from typing import Any, Never, NoReturn, Union, cast, get_args, get_origin

import msgspec

from arbormcp._schema.encoding import BAD_RESULT, parse, plain
from arbormcp._schema.encoding import encode as encode
from arbormcp._schema.faults import Faults
from arbormcp._schema.handwritten import HandWritten
from arbormcp._schema.hints import ARRAYS, Hints
from arbormcp._schema.shapes import PRIMITIVES, Reading, Schema, Shape
from arbormcp._schema.signatures import (
    declaring,
    name_of,
    return_annotation,
    underlying,
)
from arbormcp._wire.content import (
    Audio,
    EmbeddedResource,
    Image,
    Message,
    ResourceLink,
    Text,
    ToolResult,
)
from arbormcp._wire.errors import NotFound, ResultError
from arbormcp._wire.revisions import Revision

Block = Text | Image | Audio | ResourceLink | EmbeddedResource
Wire = dict[str, Any]

_BLOCKS = get_args(Block)
_BINARY = (bytes, bytearray, memoryview)
_UNKNOWN = (Any, object, Never, NoReturn)
_INT = PRIMITIVES[int]
# The official SDK's models, by class name. Taken for data, they would lose their images and error flag.
_SDK_MODULES = ("mcp.types", "mcp_types")
_SDK_BLOCKS = (
    "TextContent",
    "ImageContent",
    "AudioContent",
    "ResourceLink",
    "EmbeddedResource",
)
_remembered: Callable[[Callable[[Any], bool]], Callable[[Any], bool]] = lru_cache(
    maxsize=1024
)
_to_json = msgspec.json.Encoder().encode
_TEXT = b'{"content":[{"type":"text","text":%b}]}'
_STRUCTURED = b'{"content":[{"type":"text","text":%b}],"structuredContent":%b}'
_WRAPPED = b'{"content":[{"type":"text","text":%b}],"structuredContent":{"result":%b}}'


class Output:
    """The return type of a tool."""

    def __init__(
        self, function: Callable[..., Any], *, schema: Schema | None = None
    ) -> None:
        where = name_of(function)
        self._shape: Shape | None = None
        if schema is not None:
            self._shape = HandWritten(schema, where)
            self._is_object = schema.get("type") == "object"
            return
        with declaring(f"{where}, return type"):
            hints = Hints(underlying(function), output=True)
            hint = _returned(function, hints)
            if hint is str or hint is int:
                self._shape = _INT if hint is int else None
                return
            members = _members(hint, hints)
            if not any(_may_be_content(member, hints) for member in members) and any(
                member not in (str, type(None)) for member in members
            ):
                self._shape = hints.shape(hint)

    @cached_property
    def _has_schema(self) -> bool:
        return self._shape is not None

    def _missing_structure(self) -> None:
        raise ResultError(
            f"{BAD_RESULT}: the tool has an output schema but gave no structured content."
        )

    @cached_property
    def _document(self) -> Schema:
        assert self._shape
        return self._shape.document()

    @cached_property
    def _is_object(self) -> bool:
        return self._shape is not None and self._shape.kinds == (dict,)

    @cached_property
    def _fast_check(self) -> tuple[Callable[[bytes], Any], Callable[[Any], Any] | None]:
        assert self._shape
        native, finish = self._shape.native
        return msgspec.json.Decoder(native).decode, finish

    def schema(self, revision: Revision) -> Schema | None:
        if not self._has_schema or not revision.structured:
            return None
        schema = self._document
        if self._is_object:
            return schema if "type" in schema else {"type": "object"} | schema
        if revision.structured_any:
            return schema
        at_root = {
            key: schema[key]
            for key in ("$schema", "$defs", "definitions")
            if key in schema
        }
        if "$id" in schema:  # its references are relative to itself, wherever it is put
            at_root = {key: value for key, value in at_root.items() if key == "$schema"}
            result = schema
        else:
            result = _moved(
                {key: value for key, value in schema.items() if key not in at_root}
            )
        return {
            "type": "object",
            "properties": {"result": result},
            "required": ["result"],
            **_moved(at_root),
        }

    def render(self, value: Any, revision: Revision) -> bytes | Wire:
        """The tool's result. Raises ResultError rather than contradict the schema or alter the value."""
        shape = self._shape
        if shape is _INT and type(value) is int and value.bit_length() < 64:
            data = b"%d" % value
            text = b'"%b"' % data
        elif shape is None and isinstance(value, str):
            try:
                return _TEXT % _to_json(value)
            except (UnicodeEncodeError, TypeError):
                return _TEXT % encode(value)
        elif isinstance(value, ToolResult):
            return self._render_whole(value, revision)
        elif (shape is None and value is None) or _is_content(value):
            return self._render_whole(ToolResult(value), revision)
        elif _is_sdk_result(type(value)):
            whole = ToolResult(
                value.content,
                *map(plain(value).get, ("structuredContent", "isError", "_meta")),
            )
            return self._render_whole(whole, revision)
        else:
            data = self._encoded(value)
            text = _to_json(data.decode())
        if not revision.structured:
            return _TEXT % text
        return (
            _STRUCTURED
            if revision.structured_any or self._fits_bare(data)
            else _WRAPPED
        ) % (text, data)

    def _fits_bare(self, data: bytes) -> bool:
        return self._is_object if self._has_schema else data.startswith(b"{")

    def _encoded(self, value: Any) -> bytes:
        """The JSON is checked rather than the object: it is what the client will hold against the schema."""
        data = encode(value)
        if self._shape:
            read, finish = self._fast_check
            try:
                try:
                    finish(read(data)) if finish else read(data)
                except (msgspec.DecodeError, Faults):
                    self._shape.load(parse(data), Reading())
            except Faults as faults:
                raise ResultError(
                    faults.text("The tool's result does not fit its output schema")
                ) from None
            except RecursionError:
                raise ResultError(f"{BAD_RESULT}: it is nested too deeply.") from None
        return data

    def _render_whole(self, result: ToolResult, revision: Revision) -> Wire:
        content = result.content
        blocks = (
            []
            if content is None
            else content
            if isinstance(content, list | tuple)
            else [content]
        )
        wire: Wire = {"content": [block_to_wire(block, revision) for block in blocks]}
        if result.structured_content is not None:
            data = self._encoded(result.structured_content)
            if content is None:
                wire["content"] = [{"type": "text", "text": data.decode()}]
            if revision.structured:
                value = msgspec.json.decode(data)
                bare = revision.structured_any or self._fits_bare(data)
                wire["structuredContent"] = value if bare else {"result": value}
        elif self._shape and not result.is_error:
            self._missing_structure()
        if result.is_error:
            wire["isError"] = True
        return wire | {"_meta": plain(result.meta)} if result.meta else wire


def _returned(function: Any, hints: Hints) -> Any:
    hint = return_annotation(function)
    bare = hints.peel(hint)[0]
    return (
        get_args(bare)[-1]
        if get_origin(bare) in (abc.Awaitable, abc.Coroutine)
        else hint
    )


def _members(hint: Any, hints: Hints) -> list[Any]:
    hint = hints.peel(hint)[0]
    if type(hint).__name__ == "TypeAliasType":
        return _members(hint.__value__, hints)
    if get_origin(hint) in (Union, UnionType):
        return [member for arg in get_args(hint) for member in _members(arg, hints)]
    return [hint]


def _may_be_content(hint: Any, hints: Hints) -> bool:
    """Content blocks have no schema, and a list of unknown items may turn out to hold some."""
    if (get_origin(hint) or hint) in ARRAYS:
        with suppress(NameError):  # an alias from another module that names itself
            items = [
                member
                for arg in get_args(hint) or [Any]
                for member in _members(arg, hints)
            ]
            return any(_may_be_block(item) for item in items)
    return (
        _may_be_block(hint)
        or hint is ToolResult
        or (isinstance(hint, type) and _is_sdk_result(hint))
    )


def _may_be_block(hint: Any) -> bool:
    return hint in _UNKNOWN or (isinstance(hint, type) and _is_block(hint))


@_remembered
def _is_block(cls: Any) -> bool:
    if cls.__name__ in ("Image", "Audio") and cls.__module__.startswith(
        ("mcp.server.", "fastmcp.")
    ):
        raise TypeError(
            f'use arbormcp.content.{cls.__name__}(data, "{cls.__name__.lower()}/…") instead.'
        )
    return issubclass(cls, _BLOCKS) or (
        cls.__name__ in _SDK_BLOCKS and cls.__module__.startswith(_SDK_MODULES)
    )


@_remembered
def _is_sdk_result(cls: Any) -> bool:
    return bool(
        cls.__name__ == "CallToolResult" and cls.__module__.startswith(_SDK_MODULES)
    )


def _is_content(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_block, set(map(type, value))))
    return _is_block(type(value))


def _moved(schema: Any) -> Any:
    """The schema with its references to itself following it to /properties/result."""
    if isinstance(schema, list):
        return [_moved(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value) for key, value in schema.items()}
    target = schema.get("$ref")
    if (
        isinstance(target, str)
        and f"{target}/".startswith("#/")
        and not target.startswith(("#/$defs/", "#/definitions/"))
    ):
        moved["$ref"] = f"#/properties/result{target[1:]}"
    return moved


def _text(text: Any) -> str:
    if not isinstance(text, str):
        raise ResultError(
            f"{BAD_RESULT}: expected a str in a content block, got {type(text).__name__}."
        )
    return text if type(text) is str and text.isascii() else str(plain(text))


def _base64(data: Any) -> str:
    if not isinstance(data, _BINARY):
        raise ResultError(
            f"{BAD_RESULT}: expected bytes in a content block, got {type(data).__name__}."
        )
    return b2a_base64(data, newline=False).decode()


def _contents(resource: EmbeddedResource, mime_type: str | None = None) -> Wire:
    wire: Wire = {"uri": _text(resource.uri)}
    if mime_type := resource.mime_type or mime_type:
        wire["mimeType"] = _text(mime_type)
    return wire | (
        {"text": _text(resource.text)}
        if resource.blob is None
        else {"blob": _base64(resource.blob)}
    )


def block_to_wire(block: Any, revision: Revision) -> Wire:
    """A value that is not a block, in a list among blocks, becomes its JSON text."""
    wire: Wire
    match block:
        case Text():
            wire = {"type": "text", "text": _text(block.text)}
        case Audio() if not revision.audio:
            wire = {
                "type": "text",
                "text": _text(
                    f"[{block.mime_type} audio, which this client cannot take]"
                ),
            }
        case Image() | Audio():
            kind = "image" if isinstance(block, Image) else "audio"
            if "/" not in _text(block.mime_type):
                raise ResultError(
                    f"{BAD_RESULT}: write the MIME type in full, as {kind}/{block.mime_type}."
                )
            wire = {
                "type": kind,
                "data": _base64(block.data),
                "mimeType": _text(block.mime_type),
            }
        case ResourceLink() if not revision.resource_links:
            lines = (f"{block.title or block.name}: {block.uri}", block.description)
            wire = {"type": "text", "text": _text("\n".join(filter(None, lines)))}
        case ResourceLink():
            texts = {
                "title": block.title,
                "description": block.description,
                "mimeType": block.mime_type,
            }
            wire = {
                "type": "resource_link",
                "uri": _text(block.uri),
                "name": _text(block.name),
            }
            wire |= {
                key: _text(text) for key, text in texts.items() if text is not None
            }
            wire |= {} if block.size is None else {"size": int(block.size)}
        case EmbeddedResource():
            wire = {"type": "resource", "resource": _contents(block)}
        case _ if _is_block(type(block)):
            sent = block.model_dump(mode="json", by_alias=True, exclude_none=True)
            return block_to_wire(block_from_wire(sent), revision)
        case _:
            return {
                "type": "text",
                "text": _text(block)
                if isinstance(block, str)
                else encode(block).decode(),
            }
    if block.annotations:
        hints = plain(block.annotations).items()
        wire["annotations"] = {
            key: value
            for key, value in hints
            if revision.titles or key != "lastModified"
        }
    return (
        wire | {"_meta": plain(block.meta)} if block.meta and revision.titles else wire
    )


def block_from_wire(wire: Wire) -> Block:
    """Raises ValueError for what is not a content block."""
    try:
        extras = {"annotations": wire.get("annotations"), "meta": wire.get("_meta")}
        fields = wire["resource"] if wire["type"] == "resource" else wire
        classes = {
            "text": Text,
            "image": Image,
            "audio": Audio,
            "resource_link": ResourceLink,
        }
        cls: Any = (
            EmbeddedResource if wire["type"] == "resource" else classes[wire["type"]]
        )
        return msgspec.convert(  # type: ignore[no-any-return]
            {**fields, **extras, "mime_type": fields.get("mimeType")}, cls
        )
    except (KeyError, TypeError, AttributeError, msgspec.ValidationError):
        raise ValueError("not a valid content block") from None


def default_mime_type(function: Callable[..., Any]) -> str | None:
    """What a resource's return annotation says of its contents, if it leaves no doubt."""
    hints = Hints(underlying(function), output=True)
    with declaring(f"{name_of(function)}, return type"):
        kinds = {
            "text/plain" if member is str else "application/octet-stream" if member in _BINARY
            else None if _may_be_content(member, hints) else "application/json"
            for member in _members(_returned(function, hints), hints) if member is not type(None)
        }  # fmt: skip
    return kinds.pop() if len(kinds) == 1 else None


def resource_result(
    value: Any,
    uri: str,
    mime_type: str | None,
    revision: Revision,
    meta: Wire | None = None,
) -> Wire:
    if value is None:
        raise NotFound
    contents = []
    for item in (
        value if isinstance(value, list | tuple) and _is_content(value) else [value]
    ):
        if isinstance(item, EmbeddedResource):
            resource, usual = (
                item,
                "text/plain" if item.blob is None else "application/octet-stream",
            )
        elif isinstance(item, Image | Audio):
            resource, usual = (
                EmbeddedResource(uri, blob=item.data, mime_type=item.mime_type),
                "",
            )
        elif isinstance(item, str | Text):
            resource, usual = (
                EmbeddedResource(uri, item.text if isinstance(item, Text) else item),
                "text/plain",
            )
        elif isinstance(item, _BINARY):
            resource, usual = (
                EmbeddedResource(uri, blob=bytes(item)),
                "application/octet-stream",
            )
        else:
            resource, usual = (
                EmbeddedResource(uri, encode(item).decode()),
                "application/json",
            )
        wire = _contents(resource, mime_type or usual)
        if (meta or resource.meta) and revision.titles:
            wire["_meta"] = (meta or {}) | plain(resource.meta or {})
        contents.append(wire)
    return {"contents": contents}


def prompt_result(value: Any, description: str | None, revision: Revision) -> Wire:
    messages = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, dict) and "content" in item:
            item = Message(item.get("role", "user"), item["content"])
        role, content = (
            (item.role, item.content) if isinstance(item, Message) else ("user", item)
        )
        if role not in ("user", "assistant"):
            raise ResultError(
                f"{BAD_RESULT}: the role of a prompt message is 'user' or 'assistant'."
            )
        for block in content if isinstance(content, list | tuple) else [content]:
            try:
                if not (_is_block(type(block)) or isinstance(block, str)):
                    block = block_from_wire(cast(Wire, block))
            except ValueError:
                raise ResultError(
                    f"{BAD_RESULT}: a prompt gives text, blocks or Messages, not {type(block).__name__}."
                ) from None
            messages.append({"role": role, "content": block_to_wire(block, revision)})
    return (
        {"description": description, "messages": messages}
        if description
        else {"messages": messages}
    )
