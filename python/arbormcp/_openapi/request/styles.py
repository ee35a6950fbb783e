"""Writes a value in one of OpenAPI's styles."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

import msgspec

from arbormcp._openapi.document.parts import Json, Unusable, flag_at, text_at
from arbormcp._schema.encoding import exact

Escape = Callable[[str], str]
Pair = tuple[str, str]

_DELIMITERS = {"spaceDelimited": " ", "tabDelimited": "\t", "pipeDelimited": "|"}
_STYLES = ("form", "simple", "label", "matrix", "deepObject", "cookie", *_DELIMITERS)
_BY_LOWER_CASE = {name.lower(): name for name in _STYLES}


def _all_digits(number: Any) -> msgspec.Raw:
    """For a number that a float would round."""
    return msgspec.Raw(str(exact(number)))


to_json = msgspec.json.Encoder(enc_hook=_all_digits).encode


def text_of(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return to_json(value).decode()


def escaped(text: str) -> str:
    """Text that means nothing to a URL."""
    return quote(text, safe="")


class Style(msgspec.Struct, frozen=True):
    """How a list or an object is spread over a URL, a header or a form."""

    name: str
    explode: bool

    def pairs(self, name: str, value: Any, escape: Escape) -> list[Pair]:
        """For a query, a form or cookies. Values are escaped, and names are not."""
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
        """For a path or a header."""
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
