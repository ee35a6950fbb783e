"""Keeps the items of the iterators in a result, such as a model's `Iterable` fields.

An iterator gives its items only once. But a value may be dumped more than once, and
middleware reads it after that.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from operator import is_not
from typing import Any, TypeVar

from .parts import LEAVES, parts_of

T = TypeVar("T")
# Each iterator that has been read, by its id, with what it gave.
Drained = dict[int, tuple[Any, list[Any]]]

_drained: ContextVar[Drained] = ContextVar("drained")


def keeping_items(drained: Drained | None, dump: Callable[..., T], *args: Any) -> T:
    """Calls `dump`. Without `drained`, it shares that of a call around it, if any."""
    token = _drained.set(_drained.get({}) if drained is None else drained)
    try:
        return dump(*args)
    finally:
        _drained.reset(token)


def items_of(value: Any) -> Any:
    """An iterator's items, the same each time. Any other value as it is."""
    if not isinstance(value, Iterator):
        return value
    known = _drained.get({})
    if id(value) not in known:
        known[id(value)] = value, list(value)
    return known[id(value)][1]


def refill(value: Any, drained: Drained) -> None:
    """Replaces each drained iterator within the value by one that has its items."""
    # pydantic's own class of iterator is the only one that is written wherever it is.
    validator = sys.modules["pydantic_core"].SchemaValidator({"type": "generator"})

    def renewed(part: Any) -> Any:
        if id(part) in drained:
            _, items = drained[id(part)]
            unread = validator.validate_python(items)
            drained[id(unread)] = unread, items
            return unread
        if isinstance(part, tuple):  # It cannot be changed, so it is replaced whole.
            parts = list(map(renewed, part))
            if any(map(is_not, parts, part)):
                return getattr(part, "_make", tuple)(parts)
        return part

    def fresh(places: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        for place, part in list(places):
            if (unread := renewed(part)) is not part:
                yield place, unread

    for holder in _within(value, drained):
        if isinstance(holder, dict | list):
            places = holder.items() if isinstance(holder, dict) else enumerate(holder)
            for place, unread in fresh(places):
                holder[place] = unread
        elif is_dataclass(holder):
            names = (field.name for field in fields(holder))
            for name, unread in fresh((n, getattr(holder, n, None)) for n in names):
                object.__setattr__(holder, name, unread)


def _within(value: Any, drained: Drained) -> list[Any]:
    """The value and all that it holds, each once. A model holds a dict of fields."""
    found, ids = [value], {id(value)}
    for holder in found:  # The list grows as it is read.
        parts: Iterable[Any] = ()
        if id(holder) in drained:
            parts = [drained[id(holder)][1]]
        elif hasattr(type(holder), "__pydantic_fields_set__"):
            parts = vars(holder), holder.__pydantic_extra__
        elif give_parts := parts_of(type(holder)):  # type: ignore[arg-type]
            with suppress(AttributeError):  # a field that was never set
                parts = give_parts(holder)
        for part in parts:
            if type(part) not in LEAVES and id(part) not in ids:
                ids.add(id(part))
                found.append(part)
    return found
