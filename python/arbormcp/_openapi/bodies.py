"""The request body of an operation: which media type to send, and how to write it."""

import mimetypes
import re
from base64 import b64decode
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from arbormcp._http.bodies import Part, multipart
from arbormcp._http.media_types import essence, is_json, is_text
from arbormcp._support.numbers import to_json
from arbormcp._wire.messages import Json

from .parameters import Style, escaped, refusal, style_of, text_of
from .parts import flag_at, object_at, text_at
from .schema_graph import Node, SchemaGraph, types_of, without_null

Kind = Literal["json", "form", "multipart", "text", "bytes"]

_PREFERENCE = ("json", "form", "multipart", "text", "bytes")
# Among the kinds of JSON, those that take the plain object come first.
_PLAIN_JSON = ("application/json", "application/merge-patch+json")
_OCTETS = "application/octet-stream"
_REPEATED = Style("form", explode=True)
_MEDIA_TYPE = r"^[\w.+-]+/[\w.+-]+(;[ -~]*)?$"

FILE = Node(
    type="object",
    properties={
        "filename": Node(type="string"),
        "base64": Node(type="string", description="The file's bytes, in base64."),
        "mime_type": Node(type="string"),
    },
    required=["base64"],
    additionalProperties=False,
)


class Field(Struct, frozen=True):
    """How one field of a form or of a multipart body is written."""

    style: Style | None = None
    content_type: str | None = None
    is_file: bool = False


class Body(Struct, frozen=True):
    """The one media type that an operation is sent."""

    kind: Kind
    media_type: str
    schema: Node
    required: bool
    fields: dict[str, Field]

    def write(self, value: Any, argument: str) -> tuple[bytes, str]:
        """The bytes and their content type. Raises `ArgumentError`."""
        if self.kind == "json":
            return to_json(value), self.media_type
        if self.kind == "bytes":
            part = _file(argument, value, self.media_type)
            if "*" in self.media_type:
                return part.content, part.content_type or _OCTETS
            return part.content, self.media_type
        if self.kind == "text" or not isinstance(value, dict):
            return text_of(value).encode(), self.media_type
        if self.kind == "form":
            return "&".join(self._form(value)).encode(), self.media_type
        content, content_type = multipart(list(self._parts(value)))
        return content, content_type.replace("multipart/form-data", self.media_type)

    def _form(self, values: Json) -> Iterator[str]:
        for name, value in values.items():
            field = self.fields.get(name, Field())
            style = field.style
            if style is None:
                style = _REPEATED
                if isinstance(value, dict) or _wants_json(field, value):
                    value = text_of(value)
            for key, text in style.pairs(name, value, escaped):
                yield f"{escaped(key)}={text}"

    def _parts(self, values: Json) -> Iterator[Part]:
        for name, value in values.items():
            field = self.fields.get(name, Field())
            if field.style is not None and not field.is_file:
                for key, text in field.style.pairs(name, value, str):
                    yield Part(key, text.encode())
                continue
            items = [value]
            if isinstance(value, list) and not _wants_json(field, value):
                items = value
            for item in items:
                if item is not None:
                    yield _part(name, item, field)


def _wants_json(field: Field, value: Any) -> bool:
    if field.is_file or not isinstance(value, list):
        return False
    return is_json(field.content_type or "")


def _part(name: str, value: Any, field: Field) -> Part:
    if field.is_file and isinstance(value, dict) and "base64" in value:
        return _file(name, value, field.content_type or "*/*")
    content_type = field.content_type
    if content_type is None and isinstance(value, dict | list):
        content_type = "application/json"
    return Part(name, text_of(value).encode(), content_type=content_type)


def _file(name: str, file: Json, documented: str) -> Part:
    text = "".join(file["base64"].split()).rstrip("=")
    try:
        content = b64decode(text + "=" * (-len(text) % 4), "-_", validate=True)
    except ValueError:
        raise refusal(f"{name}.base64", "is not base64") from None
    filename = file.get("filename") or name
    content_type = file.get("mime_type", "").strip()
    if content_type and not re.fullmatch(_MEDIA_TYPE, content_type, re.ASCII):
        raise refusal(f"{name}.mime_type", "must be a media type, such as image/png")
    if not content_type and "*" not in documented:
        content_type = documented
    content_type = content_type or mimetypes.guess_type(filename)[0] or _OCTETS
    return Part(name, content, filename, content_type)


def body_of(declared: Json, graph: SchemaGraph) -> Body | None:
    """Chooses among the media types on offer. Raises `Unusable`."""
    content = object_at(declared, "content")
    if not content:
        return None
    written = min(content, key=_rank)
    media = object_at(content, written)
    schema = graph.convert(media.get("schema"))
    kind, media_type = _settle(str(written).strip(), schema)

    fields: dict[str, Field] = {}
    description = text_at(declared, "description") or schema.get("description")
    if kind == "bytes":
        schema = FILE
    elif kind == "text" and "string" not in types_of(schema):
        schema = Node(type="string")
        description = f"{description or 'The body'}, as {media_type}."
    elif kind != "json":
        schema = _form_schema(schema, kind, object_at(media, "encoding"), fields)
    if description:
        schema = Node(schema, description=description)
    return Body(kind, media_type, schema, flag_at(declared, "required"), fields)


def _kind(media_type: str) -> Kind:
    name = essence(media_type)
    if is_json(name) or name in ("*/*", "application/*"):
        return "json"
    if name == "application/x-www-form-urlencoded":
        return "form"
    if name.startswith("multipart/"):
        return "multipart"
    if is_text(name):
        return "text"
    return "bytes"


def _rank(written: object) -> tuple[int, bool]:
    name = essence(str(written))
    return _PREFERENCE.index(_kind(name)), name not in _PLAIN_JSON


def _settle(media_type: str, schema: Node) -> tuple[Kind, str]:
    """The kind, now that the schema is known, and a media type without a wildcard."""
    kind = _kind(media_type)
    if not re.fullmatch(r"[ -~]+/[ -~]+", media_type):
        return "json", "application/json"
    if schema.get("format") == "binary" and kind != "text" and not is_json(media_type):
        return "bytes", media_type
    # Java's generators write `byte` for an octet stream too, and mean raw bytes.
    is_specific = "*" not in media_type and essence(media_type) != _OCTETS
    if kind == "bytes" and is_specific and schema.get("format") in ("byte", "base64"):
        return "text", media_type
    if kind == "multipart":
        return kind, essence(media_type).replace("*", "form-data")
    if "*" in media_type and kind == "json":
        return kind, "application/json"
    if "*" in media_type and kind == "text":
        return kind, "text/plain"
    return kind, media_type


def _form_schema(
    schema: Node, kind: Kind, encoding: Json, fields: dict[str, Field]
) -> Node:
    """The schema with an object for each file. Notes each field's way in `fields`."""
    schema = Node(without_null(schema))
    if "anyOf" in schema:
        members = schema["anyOf"]
        schema["anyOf"] = [_form_schema(one, kind, encoding, fields) for one in members]
    if kind != "text" and not schema.keys() & {"type", "anyOf"}:
        schema["type"] = "object"
    properties = {}
    for name, inner in schema.get("properties", {}).items():
        properties[name] = without_null(inner)
        with_files = None
        if kind == "multipart":
            with_files = _with_files(properties[name])
        if with_files is not None:
            properties[name] = with_files
        is_file = with_files is not None or fields.get(name, Field()).is_file
        fields[name] = _field(object_at(encoding, name), is_file)
    if properties:
        schema["properties"] = properties
    return schema


def _with_files(schema: Node) -> Node | None:
    """The schema of a field that takes a file or a list of them; otherwise None."""
    if schema.get("format") == "binary" and "items" not in schema:
        if "description" in schema:
            return Node(FILE, description=schema["description"])
        return FILE
    if schema.keys() <= {"description"}:  # How OpenAPI 3.1 may write a file.
        return Node(schema, anyOf=[FILE, Node(type="string")])
    if schema.get("items", {}).get("format") == "binary":
        return Node(schema, items=FILE)
    members = [(one, _with_files(one)) for one in schema.get("anyOf", ())]
    if any(changed for _, changed in members):
        return Node(schema, anyOf=[changed or one for one, changed in members])
    return None


def _field(encoding: Json, is_file: bool) -> Field:
    style = None
    if encoding.keys() & {"style", "explode"}:
        style = style_of(encoding, "form")
    content_type = text_at(encoding, "contentType")
    # A list or a wildcard leaves the choice to the value.
    if not re.fullmatch(_MEDIA_TYPE, content_type, re.ASCII):
        return Field(style, None, is_file)
    return Field(style, content_type, is_file)
