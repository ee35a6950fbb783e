"""The descriptions that each framework takes from a docstring."""

import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import docstring_parser

from ._dialect import Dialect

_HEADING = re.compile(r"(\w[\w\s-]*):(\s+\S.*)?\s*")
_OTHER_STYLES = {
    docstring_parser.Style.NUMPYDOC: re.compile(r"^\w[\w ]*\n-{3,} *$", re.M),
    docstring_parser.Style.REST: re.compile(r"^:(param|type|returns?|raises?)\b", re.M),
}
_PARAMETERS = {"args", "arguments", "params", "parameters"}
_CLOSING = {"returns", "yields", "raises", "exceptions", "examples", "example"}


class Described(NamedTuple):
    """What a docstring says of a function, and of each parameter."""

    summary: str | None
    parameters: dict[str, str]


class _Section(NamedTuple):
    title: str
    start: int
    body: list[str]


def describe(function: Any, dialect: Dialect) -> Described:
    """The SDK publishes a docstring as it is. FastMCP takes its sections apart."""
    if dialect.is_sdk:
        return Described(function.__doc__, {})
    text = inspect.getdoc(function)
    if not text or not dialect.reads_docstrings:
        return Described(text, {})

    lines = text.splitlines()
    sections = list(_sections(lines))
    parameters: dict[str, str] = {}
    for section in sections:
        if section.title in _PARAMETERS:
            parameters.update(_items(section.body))
    has_closing = any(section.title in _CLOSING for section in sections)
    if parameters or (has_closing and dialect.cuts_every_docstring):
        summary = "\n".join(lines[: sections[0].start]).strip()
        return Described(summary or None, parameters)

    for style, marker in _OTHER_STYLES.items():
        found = marker.search(text)
        if found is None:
            continue
        parameters = _parameters_in(text, style)
        if parameters or dialect.cuts_every_docstring:
            return Described(text[: found.start()].strip() or None, parameters)
    return Described(text, {})


def _sections(lines: list[str]) -> Iterator[_Section]:
    """Google's: a heading after a blank line, with indented lines right below."""
    in_code = False
    for number, line in enumerate(lines[:-1]):
        if line.lstrip().startswith("```"):
            in_code = not in_code
        heading = _HEADING.fullmatch(line)
        if in_code or heading is None:
            continue
        stands_apart = number == 0 or not lines[number - 1].strip()
        below = lines[number + 1]
        if stands_apart and below.startswith(" ") and below.strip():
            yield _Section(heading[1].lower(), number, lines[number + 1 :])


def _items(body: list[str]) -> dict[str, str]:
    """The `name (type): text` entries at the start of `body`."""
    depth = _depth(body[0])
    entries: list[list[str]] = []
    for line in body:
        if not line.strip():
            entries[-1].append("")
        elif _depth(line) < depth:
            break
        elif _depth(line) == depth:
            entries.append([line.strip()])
        else:
            entries[-1].append(line[min(_depth(line), 2 * depth) :])
    items = {}
    for first, *rest in entries:
        head, colon, text = first.partition(":")
        if colon:
            name = re.split(r"[ (]", head)[0]
            items[name] = "\n".join([text.strip(), *rest]).strip()
    return items


def _parameters_in(text: str, style: docstring_parser.Style) -> dict[str, str]:
    try:
        parsed = docstring_parser.parse(text, style)
    except docstring_parser.ParseError:
        return {}
    return {one.arg_name: one.description for one in parsed.params if one.description}


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip())
