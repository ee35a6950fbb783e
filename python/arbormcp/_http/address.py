"""Decides which URLs a client may request, so that credentials stay with their API."""

import re
from collections.abc import Mapping, Set
from datetime import datetime
from enum import Enum
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlencode

import httpx

from arbormcp._support.urls import origin_of
from arbormcp._wire.errors import ToolError

MAX_PATH_LENGTH = 8192
MAX_URL_LENGTH = 65_536

Fields = dict[str, list[str]]

_ABSOLUTE = re.compile(r"[a-z][a-z0-9+.-]*://|//", re.IGNORECASE)
# Some servers also split at a backslash, drop `;parameters`, trim spaces or stop
# at a NUL.
_DOT_SEGMENT = re.compile(r"(?:^|[/\\])\.\.?\s*(?:$|[/\\;\0])")
_PLAIN_PATH = re.compile(r"/[A-Za-z0-9_-][A-Za-z0-9_/-]*")
_LOGIN = re.compile(r"//[^/\s]*@")
_QUERY = re.compile(r"(?<=\S)[?#]\S+")
_LONG_SEGMENT = re.compile(r"(?<=[^/]/)[^/\s]{12,}")
_PATH_MARKS = "/%:@!$&'()*+,;="
_QUERY_MARKS = _PATH_MARKS + "?[]"


class Address:
    """A base URL, and the query that every request to it carries.

    The URLs that it makes are text, fully escaped. Its refusals are `ToolError`s,
    since a model may have chosen part of the path.
    """

    def __init__(self, base_url: str, params: Mapping[str, Any] | None) -> None:
        try:
            url = httpx.URL(base_url.strip())
        except httpx.InvalidURL:  # its text can quote a password
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError(
                "base_url must be a valid http:// or https:// URL, "
                "with any password escaped."
            )
        path, _, query = url.raw_path.decode().partition("?")
        self.username = url.username
        self.password = url.password
        self.params = _parse(query) | form_fields(params)
        self.origin = origin_of(url)
        self.prefix = self.origin + path.rstrip("/")

    def resolve(
        self,
        path: str,
        segments: tuple[str | int, ...],
        params: Mapping[str, Any] | None,
    ) -> str:
        """The URL for a caller's path, further names in it, and parameters."""
        path, _, query = path.partition("?")
        path = self._escaped(path, segments)
        if query:
            query = quote(query, safe=_QUERY_MARKS)
        if params or self.params:
            query = encode_fields(_parse(query) | self.params | form_fields(params))
        return _joined(self.prefix + path, query)

    def resolve_encoded(self, target: str) -> str:
        """The URL for a path and a query that are escaped already."""
        path, _, query = target.partition("?")
        if query:
            query = quote(query, safe=_QUERY_MARKS + "|")
        if self.params:
            query = f"{query}&{encode_fields(self.params)}".strip("&")
        return _joined(self.prefix + self._escaped(path, ()), query)

    def follow(self, current: str, reference: str) -> str | None:
        """The URL that a redirect or a link names, if it has our origin."""
        try:
            url = httpx.URL(current).join(reference)
        except (httpx.InvalidURL, ValueError):
            return None
        if origin_of(url) != self.origin:
            return None
        path, _, query = url.raw_path.decode().partition("?")
        given = _parse(query)
        missing = {name: self.params[name] for name in self.params if name not in given}
        if missing:
            query = f"{query}&{encode_fields(missing)}".strip("&")
        return _joined(self.origin + path, query)

    def _escaped(self, path: str, segments: tuple[str | int, ...]) -> str:
        """The path under the base path, with each segment added as one name."""
        if not _PLAIN_PATH.fullmatch(path):
            path = quote(self._relative(path), safe=_PATH_MARKS)
        for segment in segments:
            path = f"{path.removesuffix('/')}/{_name(segment)}"
        if len(path) > MAX_PATH_LENGTH:
            raise _refusal(f"its path is over {MAX_PATH_LENGTH} characters")
        could_hold_dots = "." in path or "%" in path
        # Unescaped twice, as a proxy and then its server would.
        if could_hold_dots and _DOT_SEGMENT.search(unquote(unquote(path))):
            raise _refusal("its path may not contain '.' or '..' as a name")
        return path

    def _relative(self, path: str) -> str:
        if _ABSOLUTE.match(path):
            if not f"{path}/".startswith(f"{self.prefix}/"):
                raise _refusal("its address is outside the upstream API")
            return path.removeprefix(self.prefix)
        if path and not path.startswith("/"):
            return f"/{path}"
        return path


def parameter(url: str, name: str) -> str | None:
    """The first value of a parameter in a URL's query."""
    for value in _parse(url.partition("?")[2]).get(name, ()):
        return value
    return None


def with_parameter(url: str, name: str, value: object) -> str:
    """The URL with one parameter of its query set."""
    start, _, query = url.partition("?")
    return _joined(start, encode_fields(_parse(query) | {name: [_text(value)]}))


def without_keys(text: str) -> str:
    """The text, with each URL or path in it cut down to what can hold no key."""
    text = _LOGIN.sub("//", _QUERY.sub("", text))
    return _LONG_SEGMENT.sub("...", text)


def form_fields(values: Mapping[str, Any] | None) -> Fields:
    """A query or a form. `None` is left out, and a collection repeats its name."""
    fields = {}
    for name, value in (values or {}).items():
        if isinstance(value, Mapping):
            raise TypeError(
                f"The parameter {name!r} cannot be a mapping. "
                "Flatten it, or pass it as json=."
            )
        if isinstance(value, list | tuple | Set):
            fields[name] = [_text(item) for item in value if item is not None]
        elif value is not None:
            fields[name] = [_text(value)]
    return fields


def encode_fields(fields: Fields) -> str:
    return urlencode(fields, doseq=True)


def _parse(query: str) -> Fields:
    if not query:
        return {}
    return parse_qs(query, keep_blank_values=True)


def _joined(start: str, query: str) -> str:
    if not query:
        return start
    if len(start) + len(query) >= MAX_URL_LENGTH:
        raise _refusal("its query is too long")
    return f"{start}?{query}"


def _name(segment: object) -> str:
    if isinstance(segment, Mapping):
        raise TypeError(
            "A path segment cannot be a mapping. Pass it as params= or json=."
        )
    name = _scalar(segment)
    if name in ("", None):
        raise _refusal("a name in its path is empty")
    return quote(str(name), safe="")


def _text(value: object) -> str:
    value = _scalar(value)
    if isinstance(value, bool):
        return str(value).lower()
    if value is None:
        return ""
    return str(value)


def _scalar(value: object) -> object:
    """A tool passes on typed arguments, whose `str()` is not what an API reads."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, datetime):
        return value.isoformat()
    return value


def _refusal(reason: str) -> ToolError:
    return ToolError(f"The request was not sent: {reason}.")
