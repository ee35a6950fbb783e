"""Bounds, lengths and patterns: checked, published, and if possible left to msgspec."""

import math
import operator
import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import MAX_PREC, Context, Decimal
from typing import Annotated, Any

import msgspec

from arbormcp._jsonschema.patterns import matcher
from arbormcp._support.numbers import exact
from arbormcp._wire.messages import Schema

from .containers import Array, Map
from .faults import Fault, Faults
from .scalars import NULL, Choice
from .shapes import LoadContext, Native, Shape, Wrapper
from .unions import Either

BOUNDS = ("gt", "ge", "lt", "le", "multiple_of")
LENGTH_UNITS = {"string": "Length", "array": "Items", "object": "Properties"}

_ORDERED = (int, float, Decimal, datetime, date, time, timedelta)
# A remainder is exact however many digits it takes.
_EXACT = Context(prec=MAX_PREC)


class Rule(msgspec.Struct, frozen=True):
    """One kind of limit."""

    keyword: str  # in JSON Schema, if it has one
    test: Callable[[Any, Any], Any]
    words: str  # for a failure


def _matches(value: Any, pattern: Any) -> Any:
    return matcher(pattern)(value)


def _is_multiple(value: Any, factor: Any) -> bool:
    # In decimal 0.3 is a multiple of 0.1; a client that divides floats finds others.
    if not _EXACT.remainder(exact(value), exact(factor)):
        return True
    return type(value) is float and (value / float(factor)).is_integer()


def _is_long_enough(value: Any, length: int) -> bool:
    return len(value) >= length


def _is_short_enough(value: Any, length: int) -> bool:
    return len(value) <= length


def _has_zone(value: Any, wanted: bool) -> bool:
    return (value.tzinfo is not None) == wanted


def _passes(value: Any, test: Callable[[Any], Any]) -> Any:
    return test(value)


# By msgspec's name for the limit.
CONSTRAINTS = {
    "gt": Rule("exclusiveMinimum", operator.gt, "must be greater than {}"),
    "ge": Rule("minimum", operator.ge, "must be at least {}"),
    "lt": Rule("exclusiveMaximum", operator.lt, "must be less than {}"),
    "le": Rule("maximum", operator.le, "must be at most {}"),
    "multiple_of": Rule("multipleOf", _is_multiple, "must be a multiple of {}"),
    "min_length": Rule("min", _is_long_enough, "must have a length of at least {}"),
    "max_length": Rule("max", _is_short_enough, "must have a length of at most {}"),
    "pattern": Rule("pattern", _matches, "must match the pattern {}"),
    "tz": Rule("", _has_zone, "must have a time zone: {}"),
    "predicate": Rule("", _passes, "does not pass the server's check"),
}


class Constrained(Wrapper):
    """A shape whose values must also keep within `limits`."""

    def __init__(self, inner: Shape, limits: dict[str, Any]) -> None:
        super().__init__(inner)
        self.limits = limits
        self._rules = [
            (name, rule, limits[name])
            for name, rule in CONSTRAINTS.items()
            if name in limits
        ]

    def load(self, value: Any, context: LoadContext) -> Any:
        if isinstance(self.inner, Array) and self.inner.leading:
            # A row can be built only from the right number of items.
            items = self._check(self.inner.coerce(value, context))
            return self.inner.load(items, context)
        return self._check(self.inner.load(value, context))

    def _check(self, value: Any) -> Any:
        found: list[Fault] = []
        for name, rule, limit in self._rules:
            if not _holds(rule, value, limit):
                found.append(((), rule.words.format(limit)))
                if name == "max_length":
                    break  # Its author counts on it to bound the work of a pattern.
        if found:
            raise Faults(found)
        return value

    def schema(self, definitions: Schema) -> Schema:
        schema = self.inner.schema(definitions)
        if self.kinds[:1] == (str,) and float in self.kinds:
            schema = {"type": "number"}  # a Decimal: no keyword bounds its string form
        kind = schema.get("type", "")
        for name, limit in self.limits.items():
            keyword = CONSTRAINTS[name].keyword
            if name.endswith("length"):
                if kind in LENGTH_UNITS and "contentEncoding" not in schema:
                    schema[keyword + LENGTH_UNITS[kind]] = limit
            elif name == "pattern":
                schema[keyword] = getattr(limit, "pattern", limit)
            elif keyword and kind in ("integer", "number") and abs(limit) != math.inf:
                schema[keyword] = limit if type(limit) is int else float(limit)
        return schema

    def _native(self) -> Native | None:
        if isinstance(self.inner, Array) and self.inner.leading:
            length = len(self.inner.leading)
            is_fixed = self.limits == {"min_length": length, "max_length": length}
            return self.inner.native_row() if is_fixed else None
        if getattr(self.inner, "make", list) not in (list, dict):
            return None
        native, finish = self.inner.native
        limits = dict(self.limits)
        if "pattern" in limits:  # msgspec would match it with `re`, which backtracks.
            if native is not str or finish:
                return None
            return native, self._check
        try:
            meta = msgspec.Meta(**limits)
            limited = Annotated[native, meta]  # type: ignore[valid-type]
            msgspec.json.Decoder(limited)
        except (TypeError, ValueError, OverflowError):
            return None  # msgspec has no such limit on this type.
        return limited, finish


def _holds(rule: Rule, value: Any, limit: Any) -> bool:
    if type(value) is Decimal and type(limit) is float:
        limit = exact(limit)
    try:
        return bool(rule.test(value, limit))
    except TypeError:  # a naive time against an aware bound, say
        return False


def constrain(shape: Shape, limits: dict[str, Any], *, lenient: bool = False) -> Shape:
    """Each member of a union takes the limits that suit it. Raises TypeError."""
    if isinstance(shape, Either):
        several = len(shape.not_null) > 1
        return Either(
            member if member is NULL else constrain(member, limits, lenient=several)
            for member in shape.members
        )
    if type(shape) is Wrapper:
        return Wrapper(constrain(shape.inner, limits, lenient=lenient), shape.notes)
    if isinstance(shape, Constrained):
        return constrain(shape.inner, shape.limits | limits, lenient=lenient)

    suitable = _suitable(shape)
    unsuitable = limits.keys() - suitable
    if unsuitable and not lenient:
        names = ", ".join(sorted(unsuitable))
        raise TypeError(f"{names} cannot constrain {shape.expected}.")
    try:
        re.compile(limits.get("pattern", ""))
    except re.error as error:
        raise TypeError(
            f"the pattern is not a valid regular expression: {error}."
        ) from None
    kept = {name: limit for name, limit in limits.items() if name in suitable}
    if not kept:
        return shape
    return Constrained(shape, kept)


def _suitable(shape: Shape) -> set[str]:
    suitable = {"predicate"}
    if shape.cls in _ORDERED or isinstance(shape, Choice):
        suitable.update(BOUNDS)
    if shape.cls in (datetime, time):
        suitable.add("tz")
    if shape.cls in (str, bytes, bytearray) or isinstance(shape, Array | Map):
        suitable.update(("min_length", "max_length"))
    if shape.cls is str:
        suitable.add("pattern")
    return suitable
