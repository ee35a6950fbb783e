"""Bounds, lengths and patterns: checked, published, and handed to msgspec where it has them."""

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any

import msgspec

from .encoding import exact
from .faults import Fault, Faults
from .shapes import (
    NULL,
    Array,
    Choice,
    Either,
    Map,
    Native,
    Reading,
    Schema,
    Shape,
    Wrapper,
)

BOUNDS = ("gt", "ge", "lt", "le", "multiple_of")
_PATTERN_PART = re.compile(
    r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]|\$", re.DOTALL
)  # an escape, a class or a `$`


@lru_cache(maxsize=1024)
def _compiled(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    """In JSON Schema `$` is the very end. Python's would let "abc\\n" pass for `^[a-z]+$`."""
    written = re.compile(pattern)
    if written.flags & re.MULTILINE:
        return written
    strict = _PATTERN_PART.sub(
        lambda part: r"\Z" if part[0] == "$" else part[0], written.pattern
    )
    return re.compile(strict, written.flags)


def _is_multiple(value: Any, factor: Any) -> bool:
    (a, b), (c, d) = exact(value).as_integer_ratio(), exact(factor).as_integer_ratio()
    # In decimal 0.3 is a multiple of 0.1; a client that divides floats finds others.
    return a * d % (b * c) == 0 or (
        type(value) is float and (value / float(factor)).is_integer()
    )


# By msgspec's name for the limit: its JSON Schema keyword, its test, and the words for a failure.
CONSTRAINTS: dict[str, tuple[str, Callable[[Any, Any], Any], str]] = {
    "gt": ("exclusiveMinimum", operator.gt, "must be greater than {}"),
    "ge": ("minimum", operator.ge, "must be at least {}"),
    "lt": ("exclusiveMaximum", operator.lt, "must be less than {}"),
    "le": ("maximum", operator.le, "must be at most {}"),
    "multiple_of": ("multipleOf", _is_multiple, "must be a multiple of {}"),
    "min_length": (
        "min",
        lambda value, n: len(value) >= n,
        "must have a length of at least {}",
    ),
    "max_length": (
        "max",
        lambda value, n: len(value) <= n,
        "must have a length of at most {}",
    ),
    "pattern": (
        "pattern",
        lambda value, regex: _compiled(regex).search(value),
        "must match the pattern {}",
    ),
    "tz": (
        "",
        lambda value, tz: (value.tzinfo is not None) == tz,
        "must have a time zone: {}",
    ),
    "predicate": (
        "",
        lambda value, test: test(value),
        "does not pass the server's check",
    ),
}
LENGTH_UNITS = {"string": "Length", "array": "Items", "object": "Properties"}


class Constrained(Wrapper):
    def __init__(self, inner: Shape, limits: dict[str, Any]) -> None:
        super().__init__(inner, {})
        self.limits = limits

    def load(self, value: Any, reading: Reading) -> Any:
        if (
            isinstance(self.inner, Array) and self.inner.leading
        ):  # a row is built only from the right count
            return self.inner.load(
                self._check(self.inner.mend(value, reading)), reading
            )
        return self._check(self.inner.load(value, reading))

    def _check(self, value: Any) -> Any:
        found: list[Fault] = []
        for name, limit in self.limits.items():
            _, test, words = CONSTRAINTS[name]
            with suppress(
                TypeError
            ):  # a naive time against an aware bound, say: that fails too
                if test(
                    value,
                    exact(limit)
                    if type(value) is Decimal and type(limit) is float
                    else limit,
                ):
                    continue
            found.append(((), words.format(limit)))
        if found:
            raise Faults(found)
        return value

    def schema(self, definitions: Schema) -> Schema:
        schema = self.inner.schema(definitions)
        if self.kinds[:1] == (str,) and float in self.kinds:
            schema = {"type": "number"}  # a Decimal: no keyword bounds its string form
        kind = schema.get("type", "")
        for name, limit in self.limits.items():
            keyword = CONSTRAINTS[name][0]
            if name.endswith("length"):
                if kind in LENGTH_UNITS and "contentEncoding" not in schema:
                    schema[keyword + LENGTH_UNITS[kind]] = limit
            elif name == "pattern":
                schema[keyword] = getattr(limit, "pattern", limit)
            elif keyword and kind in ("integer", "number") and abs(limit) != math.inf:
                schema[keyword] = limit if type(limit) is int else float(limit)
        return schema

    def _native(self) -> Native | None:
        native, finish = self.inner.native
        if getattr(self.inner, "make", list) not in (list, dict):
            return None
        limits = dict(self.limits)
        if isinstance(limits.get("pattern"), str):
            limits["pattern"] = _compiled(limits["pattern"]).pattern
        try:
            limited = Annotated[native, msgspec.Meta(**limits)]  # type: ignore[valid-type]
            msgspec.json.Decoder(limited)
        except (
            TypeError,
            ValueError,
            OverflowError,
        ):  # msgspec has no such limit on this type
            return None
        return limited, finish


def constrain(shape: Shape, limits: dict[str, Any], *, lenient: bool = False) -> Shape:
    """Each member of a union takes the limits that suit it."""
    if isinstance(shape, Either):
        several = len([member for member in shape.members if member is not NULL]) > 1
        return Either(
            m if m is NULL else constrain(m, limits, lenient=several)
            for m in shape.members
        )
    if type(shape) is Wrapper:
        return Wrapper(constrain(shape.inner, limits, lenient=lenient), shape.notes)
    if isinstance(shape, Constrained):
        return constrain(shape.inner, shape.limits | limits, lenient=lenient)
    cls = getattr(shape, "cls", None) or getattr(shape, "kind", None)
    suitable = {"predicate"}
    if cls in (int, float, Decimal, datetime, date, time, timedelta) or isinstance(
        shape, Choice
    ):
        suitable |= {*BOUNDS} | ({"tz"} if cls in (datetime, time) else set())
    if cls in (str, bytes, bytearray) or isinstance(shape, Array | Map):
        suitable |= {"min_length", "max_length"} | (
            {"pattern"} if cls is str else set()
        )
    if (unsuitable := limits.keys() - suitable) and not lenient:
        raise TypeError(
            f"{', '.join(sorted(unsuitable))} cannot constrain {shape.expected}."
        )
    try:
        re.compile(limits.get("pattern", ""))
    except re.error as error:
        raise TypeError(
            f"the pattern is not a valid regular expression: {error}."
        ) from None
    kept = {name: limit for name, limit in limits.items() if name in suitable}
    return Constrained(shape, kept) if kept else shape
