"""RFC 6570 templates, matched backwards: from a URI to the values that expand to it."""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from itertools import combinations
from os.path import commonprefix
from typing import Any, NamedTuple
from urllib.parse import unquote

from arbormcp._jsonschema.patterns import matcher
from arbormcp._wire.errors import DefinitionError

from .uris import MAX_URI_LENGTH, Values, likeness, normalize, normalize_escapes

# Each variable that may be left out doubles the forms that are tried.
MAX_OPTIONAL_VARIABLES = 8
# From this length, each form is first tried by a pattern, which is quick to fail.
_LONG_URI = 512

_EXPRESSION = re.compile(r"([+#./;?&]?)(\w[\w.-]*\*?(?:,\w[\w.-]*\*?)*)", re.ASCII)
_PARENT = re.compile(r"(?:^|[/\\])\.\.(?:$|[/\\])|\0")
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
# A value with no escape, separator or leading dot needs no decoding, and leads nowhere.
_WORD = r"[\w~-][\w.~-]*"
# These put a prefix before a variable, and drop it with one that is undefined.
_PREFIXING = ("/", ".", ";", "#")
# Stands for a variable's value in a sample URI: no template's own text holds it.
_FILLER = "%01"


class _Expression(NamedTuple):
    operator: str
    variables: list[str]  # as written, with any `*`


class _Variable(NamedTuple):
    name: str
    run: re.Pattern[str]  # the characters that it may span
    spans_segments: bool
    may_be_absolute: bool
    separator: str  # what stands between the items of a list


class _Path:
    """One form of a template up to its query: literals and variables by turns."""

    def __init__(
        self, pieces: Iterable[str | _Expression], left_out: Collection[str] = ()
    ) -> None:
        self.parts: list[str | _Variable] = []
        for piece in pieces:
            if isinstance(piece, str):
                self._add_literal(piece)
            else:
                self._add_expression(piece, left_out)
        self.literals = [part for part in self.parts if isinstance(part, str)]
        self.variables = [part for part in self.parts if not isinstance(part, str)]
        self.prefix = self._literal_at(0)
        self._suffix = self._literal_at(-1)

    def _literal_at(self, index: int) -> str:
        if self.parts and isinstance(part := self.parts[index], str):
            return part
        return ""

    def _add_literal(self, text: str) -> None:
        if text and self._literal_at(-1):
            self.parts[-1] = self._literal_at(-1) + text
        elif text:
            self.parts.append(text)

    def _add_expression(
        self, expression: _Expression, left_out: Collection[str]
    ) -> None:
        operator = expression.operator
        kept = [one for one in expression.variables if one.rstrip("*") not in left_out]
        for position, written in enumerate(kept):
            name = written.rstrip("*")
            exploded = written != name
            separator = ","
            if operator == ";":
                self._add_literal(f";{name}=")
            elif position and operator in ("", "+", "#"):
                self._add_literal(",")
            else:
                self._add_literal(operator.strip("+"))
            if exploded and operator == ";":
                separator = f";{name}="
            elif exploded and operator in ("/", "."):
                separator = operator
            self._add_variable(name, exploded or operator in ("+", "#"), separator)

    def _add_variable(self, name: str, spans_segments: bool, separator: str) -> None:
        before = self._literal_at(-1)
        if self.parts and not before:
            raise ValueError("has two variables with nothing between them")
        if spans_segments:
            run = ".*"
        elif any(isinstance(part, str) and "?" in part for part in self.parts):
            run = "[^/?#&]*"
        else:
            run = "[^/?#]*"
        # After a slash of the template's own, a second would make a path absolute.
        rooted = spans_segments and (before == "file://" or not before.endswith("/"))
        variable = _Variable(name, re.compile(run), spans_segments, rooted, separator)
        self.parts.append(variable)

    @cached_property
    def _matches(self) -> Callable[[str], Any]:
        """Whether `spans` would find any, at the speed of Rust."""
        pieces = []
        for part in self.parts:
            if isinstance(part, str):
                pieces.append(re.escape(part))
            else:
                pieces.append(part.run.pattern.removesuffix("*") + "+")
        return matcher(f"^{''.join(pieces)}$")

    def pattern_of_words(self) -> str | None:
        """Matches where each variable is a `_WORD`. None if two may share a segment.

        The URI's slashes are then the literals' own, so it has no other reading.
        """
        inner = [part for part in self.parts[1:-1] if isinstance(part, str)]
        if not all("/" in literal for literal in inner):
            return None
        if not all(variable.name.isidentifier() for variable in self.variables):
            return None
        return "".join(
            re.escape(part) if isinstance(part, str) else f"(?P<{part.name}>{_WORD})"
            for part in self.parts
        )

    def spans(self, uri: str) -> list[tuple[_Variable, str]] | None:
        """Each variable with its part of the URI. The earlier ones take the most."""
        if not (uri.startswith(self.prefix) and uri.endswith(self._suffix)):
            return None
        if len(self.variables) == 1:  # It has just one place to be.
            [variable] = self.variables
            text = uri[len(self.prefix) : len(uri) - len(self._suffix)]
            return [(variable, text)] if text and variable.run.fullmatch(text) else None
        if not all(literal in uri for literal in self.literals):
            return None
        if len(uri) > _LONG_URI and not self._matches(uri):
            return None
        # Following every position that a part could start at, all at once, means
        # that nothing is tried twice.
        starts = [0]
        history = []
        for part in self.parts:
            history.append(starts)
            starts = _ends(part, uri, starts)
            if not starts:
                return None
        end = starts[-1]
        if end != len(uri):
            return None
        found = []
        for part, starts in zip(reversed(self.parts), reversed(history), strict=True):
            if isinstance(part, str):
                end -= len(part)
                continue
            start = starts[bisect_left(starts, end) - 1]
            found.append((part, uri[start:end]))
            end = start
        return found[::-1]


def _ends(part: str | _Variable, uri: str, starts: list[int]) -> list[int]:
    """Where the part can end, in order, if it begins at any of `starts`."""
    if isinstance(part, str):
        return [start + len(part) for start in starts if uri.startswith(part, start)]
    ends: list[int] = []
    for start in starts:
        if ends and start < ends[-1]:
            continue  # The run from an earlier start has covered it.
        run = part.run.match(uri, start)
        assert run
        ends += range(start + 1, run.end() + 1)
    return ends


class UriTemplate:
    """A parsed template. Raises DefinitionError for one that cannot be matched.

    `defaulted` names the variables that the handler can do without, and `lists`
    those that it takes as lists.
    """

    def __init__(
        self, text: str, defaulted: Collection[str] = (), lists: Collection[str] = ()
    ) -> None:
        self.text = text
        self._lists = lists
        self._pieces: list[str | _Expression] = []
        self._query: list[str] = []
        self._opener = ""  # the character that starts the query variables
        try:
            self._parse()
            self._paths = self._forms(defaulted)
        except ValueError as problem:
            raise DefinitionError(f"The URI template {text!r} {problem}.") from None
        whole = self._paths[0]
        self.names = (*(variable.name for variable in whole.variables), *self._query)
        self.optional = frozenset(self._query)
        if len(set(self.names)) < len(self.names):
            raise DefinitionError(f"The URI template {text!r} uses a variable twice.")
        self._own_openers = "".join(whole.literals).count(self._opener or "?")

    def _parse(self) -> None:
        for index, piece in enumerate(re.split(r"\{([^{}]*)\}", self.text)):
            if index % 2:
                self._parse_expression(piece)
            elif "{" in piece or "}" in piece:
                raise ValueError("has an unmatched brace")
            elif index == 0:
                self._add(normalize(piece))
            elif piece:
                self._add(normalize_escapes(piece))

    def _parse_expression(self, piece: str) -> None:
        expression = _EXPRESSION.fullmatch(piece)
        if expression is None:
            forms = "{x}, {+x}, {x*}, {/x}, {.x}, {#x} or {?x,y}"
            raise ValueError(f"has {{{piece}}}; write {forms}")
        operator = expression[1]
        variables = expression[2].split(",")
        if operator not in ("?", "&"):
            self._add(_Expression(operator, variables))
        elif "*" in piece:
            raise ValueError("explodes a query variable; name each one instead")
        else:
            self._opener = self._opener or operator
            self._query += variables

    def _add(self, piece: str | _Expression) -> None:
        if self._opener:
            raise ValueError("must end with its query variables")
        self._pieces.append(piece)

    def _forms(self, defaulted: Collection[str]) -> list[_Path]:
        """The whole path first, then with ever more left out, from the end."""
        omissible = [
            written.rstrip("*")
            for piece in self._pieces
            if isinstance(piece, _Expression) and piece.operator in _PREFIXING
            for written in piece.variables
            if written.rstrip("*") in defaulted
        ]
        if len(omissible) > MAX_OPTIONAL_VARIABLES:
            raise ValueError(
                f"has over {MAX_OPTIONAL_VARIABLES} optional parts; "
                "move some to the query"
            )
        return [
            _Path(self._pieces, left_out)
            for count in range(len(omissible) + 1)
            for left_out in combinations(reversed(omissible), count)
        ]

    def match(self, uri: str) -> Values | None:
        """The decoded values, or None: also if one could climb out of a directory."""
        if len(uri) > MAX_URI_LENGTH:
            return None
        return self.match_normal(normalize(uri))

    def match_normal(self, uri: str) -> Values | None:
        """`match`, for what `normalize` has returned."""
        if self._match_words and (words := self._match_words(uri)):
            return words.groupdict()
        query = ""
        if self._opener:
            pieces = uri.partition("#")[0].split(self._opener, self._own_openers + 1)
            uri = self._opener.join(pieces[: self._own_openers + 1])
            query = "".join(pieces[self._own_openers + 1 :])
        for path in self._paths:
            spans = path.spans(uri)
            if spans is None:
                continue
            try:
                values = self._path_values(spans)
                return values | self._query_values(query) if query else values
            except ValueError:
                return None
        return None

    @cached_property
    def _match_words(self) -> Callable[[str], re.Match[str] | None] | None:
        """Reads the usual URI in one step."""
        pattern = self._paths[0].pattern_of_words()
        if pattern is None or self._lists or "#" in pattern:
            return None
        return re.compile(pattern, re.ASCII).fullmatch

    def _path_values(self, spans: list[tuple[_Variable, str]]) -> Values:
        values: Values = {}
        for variable, text in spans:
            value = self._decoded(variable.name, text, variable.separator)
            allowed = variable.may_be_absolute and _ABSOLUTE.match(text)
            if any(map(_ABSOLUTE.match, _items(value))) and not allowed:
                raise ValueError("an absolute path")
            values[variable.name] = value
        return values

    def _query_values(self, query: str) -> Values:
        values: Values = {}
        for pair in query.split("&"):
            name, _, text = pair.partition("=")
            if name in values:
                raise ValueError("given twice")
            if name in self.optional:
                values[name] = self._decoded(name, text, ",")
        return values

    def _decoded(self, name: str, text: str, separator: str) -> str | list[str]:
        """Raises ValueError for what is not UTF-8, or leads to a parent directory."""
        whole = unquote(text, errors="strict")
        value: str | list[str] = whole
        if name in self._lists and whole and not whole.lstrip().startswith("["):
            # Split first: an escaped separator is a part of its item.
            value = [unquote(item, errors="strict") for item in text.split(separator)]
        if any(_PARENT.search(unquote(item)) for item in _items(value)):
            raise ValueError("a way out of a directory")
        return value

    def is_narrower_than(self, other: "UriTemplate") -> bool:
        """Whether `other` matches all that this template does, and more."""
        return other._covers(self) and not self._covers(other)

    def _covers(self, other: "UriTemplate") -> bool:
        return self.match_normal(other.sample) is not None

    @cached_property
    def sample(self) -> str:
        """A URI that only a template at least as wide as this one matches."""
        return _spelt(self._paths[0], _FILLER, f"{_FILLER}/{_FILLER}")

    @property
    def prefix(self) -> str:
        """What every normalized URI that it matches begins with."""
        return commonprefix([path.prefix for path in self._paths])  # noqa: RUF071

    @property
    def alike_prefix(self) -> str:
        """What every likeness that it `resembles` begins with."""
        return commonprefix([path.prefix for path in self._alike_paths])  # noqa: RUF071

    def resembles(self, alike: str) -> bool:
        """Whether it matches some URI whose `likeness` is `alike`."""
        return any(path.spans(alike) is not None for path in self._alike_paths)

    @cached_property
    def _alike_paths(self) -> list[_Path]:
        marks = {"%01": _Expression("", ["one"]), "%02": _Expression("+", ["many"])}
        paths = []
        for path in self._paths:
            alike = likeness(_spelt(path, *marks))
            pieces = re.split("(%0[12])(?:%0[12])*", alike)
            paths.append(_Path(marks.get(piece, piece) for piece in pieces))
        return paths


def _spelt(path: _Path, segment: str, segments: str) -> str:
    """The path with a text in place of each variable, by what that may span."""
    texts = []
    for part in path.parts:
        if isinstance(part, str):
            texts.append(part)
        elif part.spans_segments:
            texts.append(segments)
        else:
            texts.append(segment)
    return "".join(texts)


def _items(value: str | list[str]) -> list[str]:
    if isinstance(value, str):
        return [value]
    return value


def remote_template(uri: str) -> UriTemplate:
    """Any variable may be absent, since only its server knows which are needed."""
    return UriTemplate(uri, defaulted=UriTemplate(uri).names)
