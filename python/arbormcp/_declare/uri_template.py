"""RFC 6570 templates, matched backwards: from a URI to the values that expand to it."""

import re
from bisect import bisect_left
from typing import NamedTuple
from urllib.parse import quote, unquote

from arbormcp._wire.errors import DefinitionError

MAX_URI_LENGTH = 64 * 1024

_EXPRESSION = re.compile(r"([+#./;?&]?)(\w[\w.-]*\*?(?:,\w[\w.-]*\*?)*)", re.ASCII)
_PARENT = re.compile(r"(?:^|[/\\])\.\.(?:$|[/\\])|\0")
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_PUNCTUATION = "!\"#$%&'()*+,/:;<=>?@[\\]^`{|}"


class _Variable(NamedTuple):
    name: str
    run: re.Pattern[str]  # the characters that it may span
    may_be_absolute: bool


class UriTemplate:
    def __init__(self, text: str) -> None:
        self.text = text
        self._parts: list[str | _Variable] = []
        self._opener = ""  # the character that starts the query variables
        query: list[str] = []
        pieces = re.split(r"\{([^{}]*)\}", text)
        for index, piece in enumerate(pieces):
            if index % 2 == 0:
                if "{" in piece or "}" in piece:
                    raise self._error("has an unmatched brace")
                self._add(piece)
            elif not (expression := _EXPRESSION.fullmatch(piece)):
                raise self._error(
                    f"has {{{piece}}}; write {{x}}, {{+x}}, {{x*}}, {{/x}}, {{.x}}, {{#x}} or {{?x,y}}"
                )
            elif expression[1] in ("?", "&"):
                if "*" in piece:
                    raise self._error(
                        "explodes a query variable; name each one instead"
                    )
                self._opener = self._opener or expression[1]
                query += expression[2].split(",")
            else:
                self._add_variables(
                    expression[1], expression[2].split(","), "".join(pieces[:index:2])
                )
        self.names = (
            *(part.name for part in self._parts if isinstance(part, _Variable)),
            *query,
        )
        self.optional = frozenset(query)
        if len(set(self.names)) < len(self.names):
            raise self._error("uses a variable twice")

    def _error(self, problem: str) -> DefinitionError:
        return DefinitionError(f"The URI template {self.text!r} {problem}.")

    def _add(self, part: str | _Variable) -> None:
        if part and self._opener:
            raise self._error("must end with its query variables")
        if (
            isinstance(part, _Variable)
            and self._parts
            and isinstance(self._parts[-1], _Variable)
        ):
            raise self._error(
                "has two variables with nothing between them; add a separator"
            )
        if part:
            self._parts.append(_escaped(part) if isinstance(part, str) else part)

    def _add_variables(self, operator: str, names: list[str], literals: str) -> None:
        for position, written in enumerate(names):
            name = written.removesuffix("*")
            lead = (
                "," if position and operator in ("", "+", "#") else operator.strip("+")
            )
            self._add(f";{name}=" if operator == ";" else lead)
            spans_segments = operator in ("+", "#") or written != name
            stops = "" if spans_segments else "/?#&" if "?" in literals else "/?#"
            # After a slash of the template's own, a second would turn a relative path into an absolute one.
            before = self._parts[-1] if self._parts else ""
            rooted = spans_segments and (
                before == "file://" or not str(before).endswith("/")
            )
            self._add(_Variable(name, re.compile(f"[^{stops}\0]*"), rooted))

    def match(self, uri: str) -> dict[str, str] | None:
        """The decoded values, or None: also for a value that could climb out of a directory."""
        if len(uri) > MAX_URI_LENGTH:
            return None
        try:
            path, found = self._split_query(_escaped(uri))
            values = self._match_path(path)
        except UnicodeError:
            return None
        if values is None or found is None:
            return None
        values |= found
        return (
            None
            if any(_PARENT.search(unquote(value)) for value in values.values())
            else values
        )

    def _split_query(self, uri: str) -> tuple[str, dict[str, str] | None]:
        if not self._opener:
            return uri, {}
        own = sum(
            part.count(self._opener) for part in self._parts if isinstance(part, str)
        )
        pieces = uri.partition("#")[0].split(self._opener, own + 1)
        pairs = [
            pair.partition("=")
            for piece in pieces[own + 1 :]
            for pair in piece.split("&")
        ]
        wanted = [
            (name, unquote(value, errors="strict"))
            for name, _, value in pairs
            if name in self.optional
        ]
        return self._opener.join(pieces[: own + 1]), found if len(
            found := dict(wanted)
        ) == len(wanted) else None

    def _match_path(self, uri: str) -> dict[str, str] | None:
        # Follows every position that each part could start at, all at once, so nothing is tried twice.
        starts, history = [0], []
        for part in self._parts:
            history.append(starts)
            if isinstance(part, str):
                ends = [
                    start + len(part) for start in starts if uri.startswith(part, start)
                ]
            else:
                ends = []
                for start in starts:
                    if (not ends or start >= ends[-1]) and (
                        run := part.run.match(uri, start)
                    ):
                        ends += range(start + 1, run.end() + 1)
            if not (starts := ends):
                return None
        if (end := starts[-1]) != len(uri):
            return None
        values = {}
        for part, starts in zip(reversed(self._parts), reversed(history), strict=True):
            if isinstance(part, str):
                end -= len(part)
                continue
            start = starts[
                bisect_left(starts, end) - 1
            ]  # the latest, so earlier variables take the most
            values[part.name] = value = unquote(uri[start:end], errors="strict")
            if _ABSOLUTE.match(value) and not (
                part.may_be_absolute and _ABSOLUTE.match(uri, start)
            ):
                return None
            end = start
        return dict(reversed(values.items()))


def _escaped(text: str) -> str:
    """Clients differ on whether they percent-encode spaces and letters outside ASCII."""
    return (
        text if text.isascii() and " " not in text else quote(text, safe=_PUNCTUATION)
    )
