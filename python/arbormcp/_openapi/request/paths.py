"""A path with placeholders, and the way to fill them."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from arbormcp._openapi.document.parts import Unusable

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_QUERY_EXPANSION = re.compile(r"\{[?&][^{}]*\}")
_IN_ROUTER_FORM = re.compile(r"(?<=/):(\w+)|<(?:\w+:)?(\w+)>")
_MARKS = "/%:@!$&'()*+,;=?"


def with_braces(written: str, declared: set[str]) -> str:
    """Hand-written paths keep their router's `:id` or `<int:id>` for a parameter."""

    def placeholder(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name in declared and f"{{{name}}}" not in written:
            return f"{{{name}}}"
        return match[0]

    return _IN_ROUTER_FORM.sub(placeholder, written)


class PathTemplate:
    """Raises `Unusable` for a path that cannot be requested.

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
