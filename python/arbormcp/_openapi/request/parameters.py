"""The parameters of an operation: what each one takes, and how it is written."""

from typing import Any
from urllib.parse import quote

from msgspec import Struct

from arbormcp._http.headers import HEADER_VALUE, TOKEN
from arbormcp._openapi.document.parts import Json, Unusable, flag_at, object_at, text_at
from arbormcp._openapi.schemas.graph import Node, SchemaGraph, without_null
from arbormcp._wire.errors import ArgumentError

from .styles import Pair, Style, escaped, style_of, to_json

_DEFAULT_STYLES = {
    "path": "simple",
    "query": "form",
    "header": "simple",
    "cookie": "form",
}
# Without `&`, `#` and `+`, which would end the value or change it.
_RESERVED = ":/?@!$'()*,[]"
_COOKIE_MARKS = "!#$&'()*+/:<=>?@[]^`{|}"


def refusal(argument: str, reason: str) -> ArgumentError:
    """The error for a value that fits its schema, but that HTTP cannot carry."""
    return ArgumentError(f"Invalid arguments:\n- {argument}: {reason}")


class Parameter(Struct):
    """A value in the path, the query, a header or a cookie."""

    name: str
    place: str
    schema: Node
    required: bool
    style: Style
    as_json: bool = False
    keeps_reserved: bool = False
    takes_slashes: bool = False
    argument: str = ""  # Its name for the model.

    def in_path(self, value: Any) -> str:
        """The text for its placeholder. Raises `ArgumentError`."""
        if value in ("", None, [], {}):
            raise refusal(self.argument, "must not be empty")
        text = self.style.text(self.name, self._content(value), escaped)
        if self.takes_slashes:
            text = text.replace("%2F", "/")
        elif "%2F" in text:
            # Many servers decode it before they choose a route.
            raise refusal(self.argument, "must not contain '/'")
        if not {"", ".", ".."}.isdisjoint(text.split("/")):
            raise refusal(self.argument, "must not have an empty, '.' or '..' segment")
        return text

    def in_header(self, value: Any) -> str:
        """The header's value. Raises `ArgumentError`."""
        text = self.style.text(self.name, self._content(value), str)
        if not HEADER_VALUE.fullmatch(text):
            raise refusal(self.argument, "must be one line of printable ASCII")
        return text

    def pairs(self, value: Any) -> list[Pair]:
        """For the query or the cookies. Raises `ArgumentError`."""
        pairs = self.style.pairs(self.name, self._content(value), self._escape)
        if self.required and not pairs:
            raise refusal(self.argument, "must not be empty")
        return pairs

    def _content(self, value: Any) -> Any:
        if self.as_json:
            return to_json(value).decode()
        return value

    def _escape(self, text: str) -> str:
        if self.place == "cookie":
            return quote(text, safe=_COOKIE_MARKS)
        if self.keeps_reserved:
            return quote(text, safe=_RESERVED)
        return escaped(text)


def parameter_of(declared: Json, graph: SchemaGraph) -> Parameter:
    """Reads one parameter. Raises `Unusable`."""
    name, place = declared["name"], declared["in"]
    if place not in _DEFAULT_STYLES:
        raise Unusable(f"the parameter {name!r} is in {place!r}, which is no place")
    if place == "header" and not TOKEN.fullmatch(name):
        raise Unusable(f"HTTP allows no header named {name!r}")

    content = object_at(declared, "content")
    media_type = next(iter(content), "")
    written = object_at(content, media_type).get("schema", declared.get("schema"))
    schema = without_null(graph.convert(written))
    description = text_at(declared, "description")
    if description:
        schema = Node(schema, description=description)
    return Parameter(
        name,
        place,
        schema,
        required=place == "path" or flag_at(declared, "required"),
        style=style_of(declared, _DEFAULT_STYLES[place]),
        as_json="json" in str(media_type),
        keeps_reserved=flag_at(declared, "allowReserved"),
        takes_slashes=flag_at(declared, "x-multi-segment"),
    )
