"""Finds what, in a page's headers and fields, says or hints that its list goes on.

A sign fails a walk by itself, so only names that can mean nothing else are signs.
Names are compared in lower case, with only their letters.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from .reply import Reply

_PREFIX = "x?(wp|pagination|paging)?"
_MORE = re.compile(_PREFIX + "(has)?(more|nextpage|next)(items|results)?|istruncated")
_IS_LAST = re.compile(_PREFIX + "islast(page)?")
_PAGES = re.compile(_PREFIX + "(totalpages|pagecount|nbpages)")
_TOTAL = re.compile(
    _PREFIX + "(count|total(count|items|results|records|elements|entries)?)"
)
_NEXT = re.compile(
    "(next(page)?(cursor|token|marker|link|url|uri|href|offset|start)?"
    "|(continuation|resumption)(token)?)$"
)
# These may come with the last page too.
_CURSOR = re.compile("next|cursor|continu|(after|marker|bookmark|pagetoken|offset)$")
_RANGE = re.compile(r"(\d{1,18})/(\d{1,18})$")


def sign_of_more(reply: Reply, document: Any, count: int) -> str | None:
    """Of a first page with `count` items: what says that others follow, if any does."""
    sign = None
    for path, value in _values(reply, document):
        name, text = letters(path.rpartition(".")[2]), str(value).lower()
        number = whole_number(text) or 0
        if _MORE.fullmatch(name) and text in ("true", "false"):
            if text == "false":
                return None
            is_sign = True
        elif _IS_LAST.fullmatch(name):
            is_sign = text == "false"
        elif _PAGES.fullmatch(name):
            is_sign = number > 1
        elif _TOTAL.fullmatch(name):
            is_sign = number > count > 0
        elif name == "contentrange" and (found := _RANGE.search(text)):
            is_sign = int(found[1]) + 1 < int(found[2]) > count
        else:  # A feed gives a cursor with an empty page too.
            is_sign = bool(count and _is_set(text) and _NEXT.search(letters(path)))
        if is_sign:
            sign = sign or f"it has {path[:80]!r}"
    return sign


def possible_cursors(reply: Reply, document: Any) -> Iterator[tuple[str, str]]:
    """The path and text of each value that may lead to another page."""
    for path, value in _values(reply, document):
        name = letters(path.rpartition(".")[2])
        is_forward = not re.search("sync|prev|start|before|retry|reset|nextjs", name)
        if is_forward and _CURSOR.search(name) and _is_set(str(value).lower()):
            yield path, str(value)


def header_fields(reply: Reply) -> dict[str, Any]:
    """The headers by their names in lower case. One may hold a JSON object, or null."""
    fields: dict[str, Any] = dict(reply.headers.items())
    for name, text in fields.items():
        if text.startswith("{") or text == "null":
            with suppress(msgspec.DecodeError, RecursionError):
                fields[name] = msgspec.json.decode(text)
    return fields


def letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def whole_number(text: str | None) -> int | None:
    if text and text.isdecimal() and len(text) < 20:
        return int(text)
    return None


def _is_set(text: str) -> bool:
    return text not in ("", "none", "null", "false", "0", "-1")


def _values(reply: Reply, document: Any) -> Iterator[tuple[str, Any]]:
    yield from _fields(document)
    yield from _fields(header_fields(reply))


def _fields(
    document: Any, prefix: str = "", depth: int = 3
) -> Iterator[tuple[str, Any]]:
    """The dotted path and value of each scalar near the top, outside any list."""
    if isinstance(document, dict) and depth:
        for key, value in document.items():
            if isinstance(value, dict | list):
                yield from _fields(value, f"{prefix}{key}.", depth - 1)
            else:
                yield prefix + key, value
