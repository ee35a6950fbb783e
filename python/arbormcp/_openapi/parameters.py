"""Writes path, query, header and cookie parameters, in each of OpenAPI's styles."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from arbormcp._http.headers import HEADER_VALUE, TOKEN
from arbormcp._support.numbers import to_json
from arbormcp._wire.errors import ArgumentError
from arbormcp._wire.messages import Json

from .parts import Unusable, flag_at, object_at, text_at
from .schema_graph import Node, SchemaGraph, without_null

Escape = Callable[[str], str]
Pair = tuple[str, str]

_DELIMITERS = {"spaceDelimited": " ", "tabDelimited": "\t", "pipeDelimited": "|"}
_STYLES = ("form", "simple", "label", "matrix", "deepObject", "cookie", *_DELIMITERS)
_BY_LOWER_CASE = {name.lower(): name for name in _STYLES}

_DEFAULT_STYLES = {
    "path": "simple",
    "query": "form",
    "header": "simple",
    "cookie": "form",
}
# Without `&`, `#` and `+`, which would end the value or change it.
_RESERVED = ":/?@!$'()*,[]"
_COOKIE_MARKS = "!#$&'()*+/:<=>?@[]^`{|}"

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_QUERY_EXPANSION = re.compile(r"\{[?&][^{}]*\}")
_IN_ROUTER_FORM = re.compile(r"(?<=/):(\w+)|<(?:\w+:)?(\w+)>")
_MARKS = "/%:@!$&'()*+,;=?"


def text_of(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return to_json(value).decode()


def escaped(text: str) -> str:
    """Percent-encodes every character that has a meaning in a URL."""
    return quote(text, safe="")


class Style(msgspec.Struct, frozen=True):
    """How a list or an object is spread over a URL, a header or a form."""

    name: str
    explode: bool

    def pairs(self, name: str, value: Any, escape: Escape) -> list[Pair]:
        """The pairs for a query, a form or cookies. Only their values are escaped."""
        if self.name == "deepObject":
            return [(key, escape(text)) for key, text in _nested(name, value)]
        if self.explode and isinstance(value, dict):
            return [
                (key, escape(text))
                for key, inner in value.items()
                for text in _texts(inner)
            ]
        texts = [escape(text) for text in _flat(value)]
        if self.explode or not texts:
            return [(name, text) for text in texts]
        return [(name, self._delimiter(escape).join(texts))]

    def text(self, name: str, value: Any, escape: Escape) -> str:
        """The value as one text, for a path or a header."""
        if self.explode and isinstance(value, dict):
            texts = [
                f"{escape(key)}={escape(text_of(inner))}"
                for key, inner in value.items()
            ]
        else:
            texts = [escape(text) for text in _flat(value)]
        if self.name == "label" and self.explode:
            return "." + ".".join(texts)
        if self.name == "label":
            return "." + ",".join(texts)
        if self.name != "matrix":
            return self._delimiter(escape).join(texts)
        if not self.explode:
            return f";{escape(name)}={','.join(texts)}"
        if isinstance(value, dict):
            return "".join(f";{text}" for text in texts)
        return "".join(f";{escape(name)}={text}" for text in texts)

    def _delimiter(self, escape: Escape) -> str:
        if self.name in _DELIMITERS:
            return escape(_DELIMITERS[self.name])
        return ","


def style_of(declared: Json, default: str) -> Style:
    """The style of a parameter or of a form's field. Raises `Unusable`."""
    written = text_at(declared, "style") or default
    name = _BY_LOWER_CASE.get(written.lower())
    if name is None:
        raise Unusable(f"the style {written!r} is unknown")
    return Style(name, flag_at(declared, "explode", name in ("form", "cookie")))


def _texts(value: Any) -> list[str]:
    if not isinstance(value, list):
        value = [value]
    return [text_of(item) for item in value if item is not None]


def _flat(value: Any) -> list[str]:
    if not isinstance(value, dict):
        return _texts(value)
    texts = []
    for key, inner in value.items():
        if inner is not None:
            texts += [key, text_of(inner)]
    return texts


def _nested(name: str, value: Any) -> Iterator[Pair]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _nested(f"{name}[{key}]", inner)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _nested(f"{name}[{index}]", inner)
    elif value is not None:
        yield name, text_of(value)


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
        """The names and values for the query or the cookies. Raises `ArgumentError`."""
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


def with_braces(written: str, declared: set[str]) -> str:
    """Hand-written paths keep their router's `:id` or `<int:id>` for a parameter."""

    def placeholder(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name in declared and f"{{{name}}}" not in written:
            return f"{{{name}}}"
        return match[0]

    return _IN_ROUTER_FORM.sub(placeholder, written)


class PathTemplate:
    """A path with placeholders. Raises `Unusable` for one that cannot be requested.

    Documents tell two operations on one path apart by a `#fragment`, which is dropped,
    or by a fixed `?query`, which is sent.
    """

    def __init__(self, written: str, in_query: set[str]) -> None:
        written = _QUERY_EXPANSION.sub("", written.partition("#")[0])
        path, _, query = written.partition("?")
        if not {".", ".."}.isdisjoint(path.split("/")):
            raise Unusable("its path has a '.' or '..' segment")
        path = "/" + path.lstrip("/")
        fixed = [
            pair
            for pair in query.split("&")
            if pair and pair.partition("=")[0] not in in_query
        ]
        self.before_query = "?"
        if fixed:
            self.before_query = "&"
            path += "?" + "&".join(fixed)

        pieces = _PLACEHOLDER.split(path)
        if any("{" in text or "}" in text for text in pieces[::2]):
            raise Unusable("its path has a brace without a partner")
        self._texts = [quote(text, safe=_MARKS) for text in pieces[::2]]
        self.names = [name.strip("+* ") for name in pieces[1::2]]
        # Gateways write `{proxy+}` or `{+name}` for the rest of a path.
        self.greedy = {name.strip("+* ") for name in pieces[1::2] if "+" in name}

    def fill(self, values: Mapping[str, str]) -> str:
        """The path, given text that is escaped already for each name."""
        path = self._texts[0]
        for name, text in zip(self.names, self._texts[1:], strict=True):
            path += values[name] + text
        return path
