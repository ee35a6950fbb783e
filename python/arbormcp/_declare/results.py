"""From what a tool returns to the result that the client's revision can take."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec

from arbormcp._jsonschema.pointer import is_local
from arbormcp._jsonschema.walk import map_subschemas
from arbormcp._schema.encoding import BAD_RESULT
from arbormcp._schema.signatures import name_of
from arbormcp._schema.writer import encode_untyped
from arbormcp._wire.content import ToolResult
from arbormcp._wire.errors import ResultError
from arbormcp._wire.messages import Schema
from arbormcp._wire.revisions import Revision

from .blocks import Wire, as_list, block_to_wire, is_content, untyped_data
from .returns import Returned, dump_between_blocks, writer_of
from .sdk_result_types import attribute, role_of

_log = logging.getLogger("arbormcp")
_to_json = msgspec.json.Encoder().encode
_TEXT = b'{"content":[{"type":"text","text":%b}]}'
STRUCTURED = b'{"content":[{"type":"text","text":%b}],"structuredContent":%b}'
_WRAPPED = b'{"content":[{"type":"text","text":%b}],"structuredContent":{"result":%b}}'
_AT_ROOT = ("$schema", "$defs", "definitions")


class Output:
    """The return type of a tool. Raises DefinitionError if JSON cannot carry it."""

    def __init__(
        self, function: Callable[..., Any], *, schema: Schema | None = None
    ) -> None:
        self._has_schema = True
        self._is_integer = False
        self._rewrites_text = False
        self._returned: Returned | None = None  # if no schema holds values to it
        if schema is not None:
            from arbormcp._schema.json_schema_shape import JSONSchemaShape

            self._writer = writer_of(
                function, JSONSchemaShape(schema, name_of(function))
            )
            self._is_object = schema.get("type") == "object"
            return
        returned = Returned(function)
        if not (returned.is_text or returned.may_be_content):
            self._writer = returned.published_writer()
            self._is_integer = returned.hint is int
            return
        self._has_schema = False
        self._writer = returned.unpublished_writer()
        self._rewrites_text = self._writer.must_dump
        self._returned = returned

    @cached_property
    def _document(self) -> Schema:
        return self._writer.shape.document()

    @cached_property
    def _is_object(self) -> bool:
        return self._writer.shape.kinds == (dict,)

    def schema(self, revision: Revision) -> Schema | None:
        """The output schema, wrapped for a revision that needs an object."""
        if not (self._has_schema and revision.structured):
            return None
        if self._is_object:
            if "type" in self._document:
                return self._document
            return {"type": "object"} | self._document
        if revision.structured_any:
            return self._document
        return _wrapped(self._document)

    def render(self, value: Any, revision: Revision) -> bytes | Wire:
        """The tool's result. Raises ResultError rather than contradict the schema."""
        if self._is_integer and type(value) is int and value.bit_length() < 64:
            data = b"%d" % value
            text = b'"%b"' % data
        elif isinstance(value, str) and not self._has_schema:
            if self._rewrites_text:
                value = self._writer.dump(value)
            return _TEXT % json_string(value)
        else:
            if self._returned and self._returned.excludes(value):
                _log.warning(
                    "%s returned %s, which its return type does not allow.",
                    self._returned.name,
                    "None" if value is None else f"a {type(value).__name__}",
                )
            whole = self._as_whole(value)
            if whole is not None:
                return self._render_whole(whole, revision)
            data = self._encoded(value)
            text = _to_json(data.decode())
        if not revision.structured:
            return _TEXT % text
        if self._goes_bare(data, revision):
            return STRUCTURED % (text, data)
        return _WRAPPED % (text, data)

    def _goes_bare(self, data: bytes, revision: Revision) -> bool:
        if revision.structured_any:
            return True
        if self._has_schema:
            return self._is_object
        return data.startswith(b"{")

    def _encoded(self, value: Any) -> bytes:
        return self._writer.write(value)

    def _as_whole(self, value: Any) -> ToolResult | None:
        """The ToolResult that a value stands for, unless it is data."""
        if type(value) is dict:
            return None
        if isinstance(value, ToolResult):
            return value
        if value is None and not self._has_schema:
            return ToolResult()
        if is_content(value):
            if isinstance(value, list | tuple):
                value = dump_between_blocks(self._writer, value)
            return ToolResult(value)
        if role_of(type(value)) == "tool result":
            return ToolResult(
                value.content,
                attribute(value, "structured_content", "structuredContent"),
                bool(attribute(value, "is_error", "isError")),
                attribute(value, "meta", "_meta"),
            )
        return None

    def _render_whole(self, result: ToolResult, revision: Revision) -> bytes | Wire:
        data = None
        if result.structured_content is not None:
            data = self._encoded(result.structured_content)
        elif self._has_schema and not result.is_error:
            self._missing_structure()

        content = result.content
        if content is None and data is not None:
            content = data.decode()
        if not revision.structured:
            data = None
        if data is not None and not self._goes_bare(data, revision):
            data = b'{"result":%b}' % data
        if isinstance(content, str) and not (result.is_error or result.meta):
            if data is None:
                return _TEXT % json_string(content)
            return STRUCTURED % (json_string(content), data)

        blocks = [] if content is None else as_list(content)
        wire: Wire = {"content": [block_to_wire(block, revision) for block in blocks]}
        if data is not None:
            wire["structuredContent"] = msgspec.Raw(data)
        if result.is_error:
            wire["isError"] = True
        if result.meta:
            wire["_meta"] = untyped_data(result.meta)
        return wire

    def _missing_structure(self) -> None:
        raise ResultError(
            f"{BAD_RESULT}: the tool has an output schema but gave no structured "
            "content."
        )


def json_string(text: Any) -> bytes:
    try:
        if isinstance(text, str):
            return _to_json(text)
    except (UnicodeEncodeError, TypeError):
        return encode_untyped(text)  # a subclass, or a fault to put into words
    return _to_json(encode_untyped(text).decode())  # A serializer made it no text.


def _wrapped(schema: Schema) -> Schema:
    """The schema of `{"result": value}`."""
    if "$id" in schema:
        # Its references are relative to itself, wherever it is put.
        at_root = {key: schema[key] for key in schema.keys() & {"$schema"}}
        result = schema
    else:
        result = _moved(schema)
        at_root = {key: result.pop(key) for key in _AT_ROOT if key in result}
    properties = {"result": result}
    return {
        "type": "object",
        "properties": properties,
        "required": ["result"],
    } | at_root


def _moved(schema: Schema) -> Schema:
    """The schema with its references to itself following it to /properties/result."""
    moved = map_subschemas(schema, _moved, unknown=True)
    target = schema.get("$ref")
    if not isinstance(target, str) or target.startswith(("#/$defs/", "#/definitions/")):
        return moved
    if is_local(target):
        moved["$ref"] = f"#/properties/result{target[1:]}"
    return moved
