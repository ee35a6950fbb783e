"""The shapes of single values: JSON's own, strings of some format, and choices."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

import msgspec

from arbormcp._support.numbers import Rounded, exact
from arbormcp._wire.messages import Schema

from .encoding import encode
from .faults import fault
from .shapes import (
    JSON_TYPES,
    DumpContext,
    Finish,
    LoadContext,
    Native,
    NoneType,
    Shape,
    any_of,
)

INTEGER_PATTERN = "(0|-?[1-9][0-9]*)"
DECIMAL_PATTERN = r"^[+-]?[0-9]+(\.[0-9]+)?$"
MAX_DECIMAL_EXPONENT = 4300  # Python's own limit on the digits of an int
# Python writes these without a time zone too, or with a sign that the format forbids.
LOOSE_FORMATS = ("date-time", "time", "duration")

_NUMBER_KINDS: dict[type, tuple[type, ...]] = {
    int: (int, float, Rounded),
    float: (float, int, Rounded),
}
_WITHOUT_SECONDS = re.compile(r"^(?:.{10}[T ])?\d\d:\d\d(?=$|[Z+-])")


class Primitive(Shape):
    """A string, an integer, a number, a boolean or null."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    @cached_property
    def kinds(self) -> tuple[type, ...]:
        return _NUMBER_KINDS.get(self.kind, (self.kind,))

    @property
    def expected(self) -> str:
        return JSON_TYPES[self.kind]

    @property
    def cls(self) -> type:
        return self.kind

    @property
    def is_text(self) -> bool:
        return self.kind is str

    @cached_property
    def unchanged(self) -> frozenset[type]:
        return frozenset({self.kind})

    def load(self, value: Any, context: LoadContext) -> Any:
        if type(value) is self.kind:
            return value
        if self.kind is bool and context.typed and value in ("0", "1"):
            return value == "1"
        value = self.coerce(value, context)
        if self.kind is int:
            return _whole(value)
        if self.kind is not float:
            return value
        try:
            return float(value)
        except OverflowError:
            raise fault("is too large") from None

    def dump(self, value: Any, context: DumpContext) -> Any:
        if type(value) is self.kind:
            return value
        if isinstance(value, Decimal) and self.kind in (int, float):
            return _as_number(value, self.kind)
        return context.untyped(value)

    def schema(self, definitions: Schema) -> Schema:
        return {"type": self.expected}

    def _native(self) -> Native:
        return self.kind, None


def _whole(number: Any) -> int:
    if type(number) is int:
        return number
    if type(number) is float and number.is_integer() and abs(number) < 2**53:
        return int(number)
    if math.isfinite(number):
        digits = exact(number)
        if digits == digits.to_integral_value():
            return int(digits)
    raise fault("expected integer, got a number with a fraction")


def _as_number(number: Decimal, kind: type) -> Any:
    """A JSON number with all of its digits. The check refuses one that does not fit."""
    if not number.is_finite():
        return math.nan
    is_whole = number == number.to_integral_value()
    if kind is int and is_whole and number.adjusted() < MAX_DECIMAL_EXPONENT:
        return int(number)
    return msgspec.Raw(str(Decimal(number)))


PRIMITIVES = {kind: Primitive(kind) for kind in (str, int, float, bool, NoneType)}
NULL = PRIMITIVES[NoneType]


class Formatted(Shape):
    """A string in some format. Without a `convert`, msgspec knows the class."""

    def __init__(
        self, cls: type, expected: str, keywords: Schema, convert: Finish | None = None
    ) -> None:
        self._cls = cls
        self._expected = expected
        self._keywords = keywords
        self._convert = convert

    @property
    def kinds(self) -> tuple[type, ...]:
        return (str,)

    @property
    def expected(self) -> str:
        return self._expected

    @property
    def cls(self) -> type:
        return self._cls

    def load(self, value: Any, context: LoadContext) -> Any:
        if type(value) is self._cls or (self._convert and isinstance(value, self._cls)):
            return value
        if type(value) not in self.kinds:
            raise self.mismatch(value)
        try:
            if self._convert:
                return self._convert(value)
            if context.repair:
                value = _WITHOUT_SECONDS.sub(r"\g<0>:00", value.strip())
            return msgspec.convert(value, self._cls)
        except (ValueError, ArithmeticError, msgspec.ValidationError):
            raise fault(f"expected {self.expected}") from None

    def schema(self, definitions: Schema) -> Schema:
        return {"type": "string"} | self._keywords

    def _native(self) -> Native | None:
        if self._convert:
            return None
        return self._cls, None


class DecimalNumber(Formatted):
    """A Decimal: read from a number or a string, and written as a string."""

    def __init__(self, output: bool) -> None:
        super().__init__(Decimal, "a decimal number", {}, _decimal)
        self._output = output

    @property
    def kinds(self) -> tuple[type, ...]:
        if self._output:
            return (str,)
        return (str, int, float, Rounded)

    def schema(self, definitions: Schema) -> Schema:
        if self._output:
            return {"type": "string"}
        text = {"type": "string", "pattern": DECIMAL_PATTERN}
        return {"anyOf": [{"type": "number"}, text]}


def _decimal(value: Any) -> Decimal:
    number = exact(value)
    if not number.is_finite():
        raise ValueError
    if abs(int(number.as_tuple().exponent)) > MAX_DECIMAL_EXPONENT:
        raise ValueError
    return number


class WrongTag(str):
    """The fault of a field with one possible value, which tells records apart."""


class Choice(Shape):
    """A Literal or an enum: pairs of a wire value and what the handler gets for it.

    As a last repair, `lookup` is asked about a value that is none of them.
    """

    def __init__(
        self, options: Iterable[tuple[Any, Any]], lookup: Finish | None = None
    ) -> None:
        self._options = {_key(wire): member for wire, member in options}
        self._values = [wire for wire, _ in self._options]
        self._lookup = lookup

    @cached_property
    def kinds(self) -> tuple[type, ...]:
        every = [PRIMITIVES[type(value)].kinds for value in self._values]
        return tuple(dict.fromkeys(kind for kinds in every for kind in kinds))

    @cached_property
    def expected(self) -> str:
        listed = ", ".join(encode(value).decode() for value in self._values)
        if len(self._values) > 1:
            return f"one of {listed}"
        return listed

    @cached_property
    def words(self) -> frozenset[str] | None:
        if self._lookup or self.kinds != (str,):
            return None
        return frozenset(self._values)

    def load(self, value: Any, context: LoadContext) -> Any:
        if type(value) not in JSON_TYPES and value in self._options.values():
            return value
        for spelt in (value, self.reinterpret(value, context)):
            if type(spelt) in self.kinds and _key(spelt) in self._options:
                return self._options[_key(spelt)]
        if context.typed and type(value) is str:
            folded = value.strip().casefold()
            texts = [one for one in self._values if type(one) is str]
            alike = [text for text in texts if text.casefold() == folded]
            if len(alike) == 1:
                return self._options[_key(alike[0])]
        if self._lookup and context.repair and type(value) in (str, int, float):
            # A `_missing_` is seldom written for values of every type.
            with suppress(ValueError, TypeError, AttributeError, LookupError):
                return self._lookup(value)
        message = f"expected {self.expected}"
        if len(self._values) == 1:
            raise fault(WrongTag(message))
        raise fault(message)

    def schema(self, definitions: Schema) -> Schema:
        groups: dict[str, list[Any]] = {}
        for value in self._values:
            groups.setdefault(JSON_TYPES[type(value)], []).append(value)
        if "number" in groups and "integer" in groups:
            groups["number"] = sorted(groups["number"] + groups.pop("integer"))
        return any_of({"type": name, "enum": values} for name, values in groups.items())

    def _native(self) -> Native | None:
        if any(type(value) not in (str, int) for value in self._values):
            return None
        if any(type(one) is int and one.bit_length() > 63 for one in self._values):
            return None  # msgspec's Literal cannot hold it.
        literal = Literal[tuple(self._values)]  # type: ignore[valid-type]
        members = dict(zip(self._values, self._options.values(), strict=True))
        if all(wire is member for wire, member in members.items()):
            return literal, None
        return literal, members.__getitem__


def _key(value: Any) -> tuple[Any, bool]:
    """True equals 1 in Python, but not in JSON."""
    return value, type(value) is bool
