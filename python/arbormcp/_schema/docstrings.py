"""Splits a docstring into its prose and what it says of each parameter.

What is not understood as the entry of a known parameter stays in the prose.
"""

import inspect
import re
import textwrap
from collections.abc import Collection, Iterator

from msgspec import Struct

_TITLE = (
    "(?:Args|Arguments|Attributes|Keyword Args|Keyword Arguments|Other Parameters"
    "|Parameters|Params)"
)
_INDENTED = r"(?:\n*[ \t]+\S.*\n)"
_BULLET = r"(?:[-*+•][ \t]+)?"
_UNDERLINE = r"[ \t]*\n---+[ \t]*\n"
_ROLE = "(?:param|parameter|arg|argument|key|keyword|type)"
_SECTION = (
    rf"(?im)^{_TITLE}:[ \t]*\n"
    rf"(?P<google>{_INDENTED}+|(?:{_BULLET}\w+(?: \(.*\))?: .*\n{_INDENTED}*)+)"
    rf"|^{_TITLE}{_UNDERLINE}(?P<numpy>(?:(?!.+{_UNDERLINE}).*\n)*)"
    rf"|^(?P<sphinx>:{_ROLE} .*\n{_INDENTED}*)"
)
_NAMES = r"(?P<names>[`*]*\w+[`*]*(?:, *[`*]*\w+[`*]*)*)"
_COLON = r"(?: *:| [-\u2013\u2014]+ )"  # or a dash
_TEXT = r"(?P<text>(?s:.*))"
_ENTRY = {
    "google": rf"\s*{_BULLET}{_NAMES} *(?:\((?P<type>.*?)\))?{_COLON}{_TEXT}",
    "numpy": rf"\s*{_BULLET}{_NAMES} *(?::(?P<type>.*))?(?=\n|\Z){_TEXT}",
    "sphinx": rf"(?i::{_ROLE}) +(?:(?P<type>[^:\n]+) )?{_NAMES}:{_TEXT}",
}


class _Entry(Struct, frozen=True):
    written: str
    names: list[str]  # none, if it is not an entry after all
    text: str


def summary(docstring: str | None, known: Collection[str]) -> str | None:
    """The docstring as written, less the entries of the `known` parameters."""

    def leftover(section: re.Match[str]) -> str:
        entries = list(_entries(section))
        kept = [one for one in entries if not any(name in known for name in one.names)]
        if len(kept) == len(entries):
            return section[0]
        text = "".join(entry.written for entry in kept)
        if not any(entry.names for entry in kept):
            return text
        style = str(section.lastgroup)
        heading = section.string[section.start() : section.start(style)]
        if style == "google":
            text = textwrap.indent(text, "    ")
        return heading + text

    prose = _cleaned(docstring)
    if _may_have_section(prose):
        prose = re.sub(_SECTION, leftover, prose)
    if "\n\n\n" in prose:
        prose = re.sub(r"\n{3,}", "\n\n", prose)
    return prose.strip() or None


def descriptions(docstring: str | None) -> dict[str, str]:
    """What the entries say, by name."""
    found: dict[str, str] = {}
    text = _cleaned(docstring)
    if not _may_have_section(text):
        return found
    for section in re.finditer(_SECTION, text):
        for entry in _entries(section):
            for name in entry.names:
                found[name] = joined(found.get(name), entry.text)
    return found


def joined(first: str | None, second: str) -> str:
    """Two descriptions of one thing, without saying anything twice."""
    if not first or first in second:
        return second
    if second in first:
        return first
    return f"{first}\n{second}"


def _cleaned(docstring: str | None) -> str:
    return inspect.cleandoc(docstring or "") + "\n"


def _may_have_section(text: str) -> bool:
    """Most have none, and `_SECTION` takes milliseconds of the start to compile."""
    return ":" in text or "---" in text


def _entries(section: re.Match[str]) -> Iterator[_Entry]:
    style = str(section.lastgroup)
    for written in re.split(r"(?<=\n)(?=\S)", textwrap.dedent(section[style])):
        entry = re.match(_ENTRY[style], written)
        if entry is None:
            yield _Entry(written, [], "")
            continue
        kind = (entry["type"] or "").strip()
        text = inspect.cleandoc(entry["text"]).strip()
        if written.lower().startswith(":type "):
            kind, text = text, ""
        if _is_prose(kind):
            text = f"({kind}) {text}" if text else kind
        yield _Entry(written, re.findall(r"\w+", entry["names"]), text)


def _is_prose(kind: str) -> bool:
    """Whether words stand where the type belongs, which the schema would not repeat."""
    return re.search(r"\w \w", re.sub(" (or|of) ", "|", kind)) is not None
