"""Shapes: one tree per declared type, which gives its schema, its fast decoder and its careful reader.

`load` is the authority: it takes parsed JSON, repairs it if allowed and finds every fault. `native` is a
shortcut for valid input: a type that msgspec decodes in C, accepting nothing that `load` refuses, and a
function that finishes what msgspec cannot build.
"""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, Union

import msgspec
from msgspec import NODEFAULT, UNSET

from arbormcp._wire.errors import ResultError

from . import docstrings
from .encoding import Rounded, encode, exact, parse, plain
from .faults import MAX_PER_COLLECTION, Fault, Faults, UnknownKey, fault, without_values

Schema = dict[str, Any]
Finish = Callable[[Any], Any]
Native = tuple[Any, Finish | None]

NoneType = type(None)
JSON_TYPES: dict[type, str] = {
    bool: "boolean", int: "integer", float: "number", Rounded: "number", str: "string",
    list: "array", dict: "object", NoneType: "null",
}  # fmt: skip
INTEGER_PATTERN = "(0|-?[1-9][0-9]*)"
DECIMAL_PATTERN = r"^[+-]?[0-9]+(\.[0-9]+)?$"
_WORDS = {"true": True, "false": False, "null": None}
_TYPED_WORDS = _WORDS | {
    "yes": True,
    "no": False,
    "on": True,
    "off": False,
    "none": None,
}
_INTEGER = re.compile(r"[+-]?[0-9]+")
_WITHOUT_SECONDS = re.compile(r"^(?:.{10}[T ])?\d\d:\d\d(?=$|[Z+-])")
_UNCHECKED: Fault = ((), "has further entries that were not checked")


class Reading:
    """One pass over one value. `typed` means that a person wrote it, in a prompt, a URI or a config file."""

    def __init__(self, repair: bool = False, typed: bool = False) -> None:
        self.repair = repair
        self.typed = typed
        self.strict: Reading = Reading() if repair else self
        self.tried: dict[tuple[int, int], tuple[Any, Any]] = {}

    def unquote(self, value: Any) -> Any:
        """What a string spells, when repair is on and it spells some other JSON value; else the value."""
        if self.repair and type(value) is str:
            text = value.strip()
            try:
                spelt = int(text) if _INTEGER.fullmatch(text) else parse(text)
            except (ValueError, msgspec.DecodeError):
                return (_TYPED_WORDS if self.typed else _WORDS).get(text.lower(), value)
            return value if type(spelt) is str else spelt
        return value


class Shape:
    """The base accepts any value."""

    kinds: tuple[
        type, ...
    ] = ()  # the JSON values that it takes, its own kind first; empty for all
    expected = "any value"

    def load(self, value: Any, reading: Reading) -> Any:
        return value

    def schema(self, definitions: Schema) -> Schema:
        return {}

    @cached_property
    def native(self) -> Native:
        return (
            (Any, None)
            if type(self) is Shape
            else self._native() or (msgspec.Raw, self._load_raw)
        )

    def _native(self) -> Native | None:
        return None

    def _load_raw(self, raw: msgspec.Raw) -> Any:
        return self.load(parse(raw), Reading())

    def mend(self, value: Any, reading: Reading) -> Any:
        """The value as one of `kinds`."""
        if (
            type(value) in self.kinds
            or type(value := reading.unquote(sent := value)) in self.kinds
        ):
            return value
        raise self.mismatch(sent)

    def mismatch(self, value: Any) -> Faults:
        return fault(
            f"expected {self.expected}, got {JSON_TYPES.get(type(value), type(value).__name__)}"
        )

    def document(self) -> Schema:
        """The complete schema."""
        definitions: Schema = {}
        schema = self.schema(definitions)
        return schema | {"$defs": dict(definitions.values())} if definitions else schema


class Primitive(Shape):
    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.expected = JSON_TYPES[kind]
        self.kinds = (
            tuple(dict.fromkeys((kind, int, float, Rounded)))
            if kind in (int, float)
            else (kind,)
        )

    def load(self, value: Any, reading: Reading) -> Any:
        if type(value) is self.kind:
            return value
        if self.kind is bool and reading.typed and value in ("0", "1"):
            return value == "1"
        value = self.mend(value, reading)
        if self.kind is int and type(value) is not int:
            if type(value) is float and value.is_integer() and abs(value) < 2**53:
                return int(value)
            if (
                not math.isfinite(value)
                or (number := exact(value)) != number.to_integral_value()
            ):
                raise fault("expected integer, got a number with a fraction")
            return int(number)
        try:
            return float(value) if self.kind is float else value
        except OverflowError:
            raise fault("is too large") from None

    def schema(self, definitions: Schema) -> Schema:
        return {"type": self.expected}

    def _native(self) -> Native:
        return self.kind, None


ANY = Shape()
PRIMITIVES = {kind: Primitive(kind) for kind in (str, int, float, bool, NoneType)}
NULL = PRIMITIVES[NoneType]


class Formatted(Shape):
    """A string in some format. Without a `convert`, msgspec knows the class."""

    kinds: tuple[type, ...] = (str,)

    def __init__(
        self, cls: type, expected: str, keywords: Schema, convert: Finish | None = None
    ) -> None:
        self.cls, self.expected, self.keywords, self.convert = (
            cls,
            expected,
            keywords,
            convert,
        )

    def load(self, value: Any, reading: Reading) -> Any:
        if type(value) is self.cls or (self.convert and isinstance(value, self.cls)):
            return value
        if type(value) not in self.kinds:
            raise self.mismatch(value)
        try:
            if self.convert:
                return self.convert(value)
            if reading.repair:
                value = _WITHOUT_SECONDS.sub(r"\g<0>:00", value.strip())
            return msgspec.convert(value, self.cls)
        except (ValueError, ArithmeticError, msgspec.ValidationError):
            raise fault(f"expected {self.expected}") from None

    def schema(self, definitions: Schema) -> Schema:
        return {"type": "string"} | self.keywords

    def _native(self) -> Native | None:
        return None if self.convert else (self.cls, None)


class _WrongTag(str):
    """The fault of a field with one possible value, which tells the members of a union apart."""


class Choice(Shape):
    """A Literal or an enum: pairs of a wire value and what the handler gets for it."""

    def __init__(self, options: Iterable[tuple[Any, Any]]) -> None:
        # True == 1 in Python, but not in JSON.
        self.options = {(wire, type(wire) is bool): member for wire, member in options}
        self.values = [wire for wire, _ in self.options]
        self.kinds = tuple(
            dict.fromkeys(
                kind for v in self.values for kind in PRIMITIVES[type(v)].kinds
            )
        )

    @cached_property
    def expected(self) -> str:  # type: ignore[override]
        return ("one of " if len(self.values) > 1 else "") + ", ".join(
            encode(v).decode() for v in self.values
        )

    def load(self, value: Any, reading: Reading) -> Any:
        if type(value) not in JSON_TYPES and value in self.options.values():
            return value
        for spelt in (value, reading.unquote(value)):
            if (
                type(spelt) in self.kinds
                and (key := (spelt, type(spelt) is bool)) in self.options
            ):
                return self.options[key]
        if reading.typed and type(value) is str:
            folded = value.strip().casefold()
            if (
                len(
                    alike := [
                        v
                        for v in self.values
                        if type(v) is str and v.casefold() == folded
                    ]
                )
                == 1
            ):
                return self.options[alike[0], False]
        raise fault(
            (_WrongTag if len(self.values) == 1 else str)(f"expected {self.expected}")
        )

    def schema(self, definitions: Schema) -> Schema:
        groups: dict[str, list[Any]] = {}
        for value in self.values:
            groups.setdefault(JSON_TYPES[type(value)], []).append(value)
        if "number" in groups and "integer" in groups:
            groups["number"] = sorted(groups["number"] + groups.pop("integer"))
        return _any_of(
            [{"type": name, "enum": values} for name, values in groups.items()]
        )

    def _native(self) -> Native | None:
        if any(type(value) not in (str, int) for value in self.values):
            return None
        members = dict(zip(self.values, self.options.values(), strict=True))
        finish = (
            None
            if all(wire is member for wire, member in members.items())
            else members.__getitem__
        )
        return Literal[tuple(self.values)], finish


def _load_each(
    entries: Iterable[tuple[Any, Shape, Any]], reading: Reading
) -> list[Any]:
    loaded: list[Any] = []
    found: list[Fault] = []
    for step, shape, value in entries:
        if len(found) >= MAX_PER_COLLECTION:
            raise Faults([*found, _UNCHECKED])
        try:
            loaded.append(shape.load(value, reading))
        except Faults as faults:
            found += faults.under(step)
    if found:
        raise Faults(found)
    return loaded


def _construct(make: Finish, loaded: Any) -> Any:
    """As in msgspec, a ValueError or TypeError from `__post_init__` is a fault in the input."""
    try:
        return make(loaded)
    except (ValueError, TypeError) as error:
        raise fault(without_values(str(error), loaded)) from None


class Array(Shape):
    """Items that all have the shape `item`, after any that have one shape each."""

    kinds = (list, tuple, set, frozenset)
    expected = "array"

    def __init__(
        self, item: Shape, make: Finish = list, leading: Iterable[Shape] = ()
    ) -> None:
        self.item, self.make, self.leading = item, make, dict(enumerate(leading))

    def load(self, value: Any, reading: Reading) -> Any:
        items = enumerate(self.mend(value, reading))
        entries = (
            (index, self.leading.get(index, self.item), item) for index, item in items
        )
        return _construct(self.make, _load_each(entries, reading))

    def schema(self, definitions: Schema) -> Schema:
        schema: Schema = {"type": "array", "items": self.item.schema(definitions)}
        if self.leading:
            schema["prefixItems"] = [
                shape.schema(definitions) for shape in self.leading.values()
            ]
        return (
            schema | {"uniqueItems": True} if self.make in (set, frozenset) else schema
        )

    def _native(self) -> Native | None:
        if self.leading:
            return None
        item, finish = self.item.native
        if finish:
            return list[item], lambda items: _construct(  # type: ignore[valid-type]
                self.make, [finish(item) for item in items]
            )
        return list[item], None if self.make is list else lambda items: _construct(  # type: ignore[valid-type]
            self.make, items
        )


class Map(Shape):
    kinds = (dict,)
    expected = "object"

    def __init__(self, key: Shape, item: Shape, make: Finish = dict) -> None:
        self.key, self.item, self.make = key, item, make

    def load(self, value: Any, reading: Reading) -> Any:
        value = self.mend(value, reading)
        # JSON has only string keys, so reading a number from one is no repair.
        keys = _load_each(
            ((str(key), self.key, key) for key in value), Reading(repair=True)
        )
        items = _load_each(
            ((str(key), self.item, item) for key, item in value.items()), reading
        )
        if len(loaded := dict(zip(keys, items, strict=True))) < len(value):
            raise fault("has two spellings of one key")
        return self.make(loaded)

    def schema(self, definitions: Schema) -> Schema:
        schema: Schema = {"type": "object"}
        key = self.key.schema(definitions)
        if "enum" in key:
            key = {
                "enum": [
                    name if type(name) is str else encode(name).decode()
                    for name in key["enum"]
                ]
            }
        elif key.get("type") in ("integer", "number"):
            fraction = r"(\.[0-9]*[1-9])?" if key["type"] == "number" else ""
            key = {"pattern": f"^{INTEGER_PATTERN}{fraction}$"}
        if key not in ({}, {"type": "string"}):
            schema["propertyNames"] = key
        return (
            schema | {"additionalProperties": item}
            if (item := self.item.schema(definitions))
            else schema
        )

    def _native(self) -> Native | None:
        item, finish = self.item.native
        if self.key not in (ANY, PRIMITIVES[str]) or self.make is not dict:
            return None
        return dict[str, item], finish and (  # type: ignore[valid-type]
            lambda items: {k: finish(item) for k, item in items.items()}
        )


class Field(msgspec.Struct):
    """With neither a default nor a factory, an optional field that is absent stays absent."""

    name: str
    key: str  # its name on the wire
    shape: Shape
    required: bool = True
    default: Any = UNSET
    factory: Callable[[], Any] | None = None

    def fill(self, values: dict[str, Any]) -> None:
        if self.factory or self.default is not UNSET:
            values[self.name] = self.factory() if self.factory else self.default


class Record(Shape):
    """Named fields. Other keys are refused, unless `rest` gives their shape."""

    kinds = (dict,)
    expected = "object"

    def __init__(
        self,
        fields: Iterable[Field],
        *,
        make: Finish | None = None,
        rest: Shape | None = None,
        cls: type | None = None,
        doc: str | None = None,
        output: bool = False,
    ) -> None:
        self.fields = {field.key: field for field in fields}
        self.make, self.rest, self.cls, self.doc, self.output = (
            make,
            rest,
            cls,
            doc,
            output,
        )

    def load(self, value: Any, reading: Reading) -> Any:
        if type(value) is self.cls:
            return value
        value = self.mend(value, reading)
        loaded: dict[str, Any] = {}
        found: list[Fault] = []
        for key, field in self.fields.items():
            if key in value:
                try:
                    loaded[field.name] = field.shape.load(value[key], reading)
                    continue
                except Faults as faults:
                    blank = reading.unquote(value[key]) is None or (
                        reading.typed and value[key] == ""
                    )
                    if field.required or not (reading.repair and blank):
                        found += faults.under(key)
            elif field.required:
                found.append(((key,), f"is required ({field.shape.expected})"))
            field.fill(loaded)
        if others := [key for key in value if key not in self.fields]:
            if self.rest is None:
                listed = map(str, others[:MAX_PER_COLLECTION])
                found += [((key,), UnknownKey(key, self.fields)) for key in listed]
                found += [_UNCHECKED] * (len(others) > MAX_PER_COLLECTION)
            else:
                try:
                    items = _load_each(
                        ((key, self.rest, value[key]) for key in others), reading
                    )
                    loaded = dict(zip(others, items, strict=True)) | loaded
                except Faults as faults:
                    found += faults.found
        if found:
            raise Faults(found)
        return _construct(self.make, loaded) if self.make else loaded

    def schema(self, definitions: Schema) -> Schema:
        described = docstrings.descriptions(self.doc)
        properties = {}
        for key, field in self.fields.items():
            properties[key] = schema = field.shape.schema(definitions)
            if field.name in described:
                schema.setdefault("description", described[field.name])
            if field.default is not UNSET:
                with suppress(ResultError):
                    schema["default"] = plain(field.default)
            if schema.get("default") is None:
                schema.pop("default", None)
                if (
                    not field.required and not self.output
                ):  # leaving it out says the same as null
                    properties[key] = without_null(schema)
        schema = {"type": "object", "properties": properties}
        if self.cls and (summary := docstrings.summary(self.doc)):
            schema["description"] = summary
        if required := [key for key, field in self.fields.items() if field.required]:
            schema["required"] = required
        if self.rest is not ANY:
            schema["additionalProperties"] = (
                self.rest.schema(definitions) if self.rest else False
            )
        return schema

    def _native(self) -> Native | None:
        if self.rest and not (self.output and self.rest is ANY):
            return None
        specs: list[Any] = []
        late: list[tuple[Field, Finish | None]] = []
        for field in self.fields.values():
            native, finish = field.shape.native
            at_once = (
                not finish
                and not field.factory
                and (field.required or field.default is not UNSET)
            )
            if finish or not (at_once or self.output):
                late.append((field, finish))
            default = (
                NODEFAULT if field.required else field.default if at_once else UNSET
            )
            specs.append(
                (field.name, native, msgspec.field(name=field.key, default=default))
            )
        try:
            mirror = msgspec.defstruct(
                "Fields", specs, kw_only=True, forbid_unknown_fields=not self.rest
            )
        except (TypeError, ValueError):  # a name or a default that a Struct cannot have
            return None

        def finish_record(struct: msgspec.Struct) -> Any:
            values = msgspec.structs.asdict(struct)
            for field, finish in late:
                if values[field.name] is UNSET:
                    del values[field.name]
                    field.fill(values)
                elif finish:
                    values[field.name] = finish(values[field.name])
            return _construct(self.make, values) if self.make else values

        return (
            mirror,
            finish_record
            if late or self.make
            else None
            if self.output
            else msgspec.structs.asdict,
        )


class Either(Shape):
    """A union. The first member that takes the value as it is wins; repair comes only after all refuse."""

    def __init__(self, members: Iterable[Shape]) -> None:
        self.members = list(dict.fromkeys(members))

    @cached_property
    def kinds(self) -> tuple[type, ...]:  # type: ignore[override]
        every = [member.kinds for member in self.members]
        return (
            tuple(dict.fromkeys(kind for kinds in every for kind in kinds))
            if all(every)
            else ()
        )

    @cached_property
    def expected(self) -> str:  # type: ignore[override]
        return " or ".join(dict.fromkeys(member.expected for member in self.members))

    def load(self, value: Any, reading: Reading) -> Any:
        if type(value) not in (dict, list):
            return self._choose(value, reading)
        # Every member of a recursive union reads the same children: remembering them keeps that linear.
        key = id(self), id(value)
        if key not in reading.tried:
            try:
                reading.tried[key] = value, self._choose(value, reading)
            except Faults as faults:
                reading.tried[key] = value, faults
        if type(outcome := reading.tried[key][1]) is Faults:
            raise Faults(outcome.found)
        return outcome

    def _choose(self, value: Any, reading: Reading) -> Any:
        kind = float if type(value) is Rounded else type(value)
        members = [
            m
            for m in self.members
            if kind in m.kinds or not m.kinds or kind not in JSON_TYPES
        ]
        if kind in (int, float):
            members.sort(key=lambda member: member.kinds[:1] != (kind,))
        refusals: list[list[Fault]] = []
        for attempt in (reading.strict, reading) if reading.repair else (reading,):
            refusals.clear()
            for member in members:
                try:
                    return member.load(value, attempt)
                except Faults as faults:
                    refusals.append(faults.found)
        if (
            reading.typed
            and value in ("0", "1")
            and bool in self.kinds
            and int not in self.kinds
        ):
            return self.load(value == "1", reading)
        if (spelt := reading.unquote(value)) is not value and type(spelt) in self.kinds:
            return self.load(spelt, reading)
        if refusals and kind not in (dict, list):
            others = [
                f"expected {m.expected}"
                for m in self.members
                if m not in members and m is not NULL
            ]
            raise fault(
                "; or ".join(
                    dict.fromkeys([str(found[0][1]) for found in refusals] + others)
                )
            )
        raise Faults(_nearest(refusals)) if refusals else self.mismatch(value)

    def schema(self, definitions: Schema) -> Schema:
        return _any_of([member.schema(definitions) for member in self.members])

    def _native(self) -> Native | None:
        natives = [member.native for member in self.members]
        finish = next((finish for _, finish in natives if finish), None)
        if finish and (len(natives) != 2 or NULL not in self.members):
            return None
        if any(native in (msgspec.Raw, Any) for native, _ in natives):
            return None
        try:
            union: Any = Union[tuple(native for native, _ in natives)]  # noqa: UP007
            msgspec.json.Decoder(union)
        except TypeError:  # msgspec cannot tell these members apart
            return None
        return union, finish and (
            lambda value: None if value is None else finish(value)
        )


def _nearest(refusals: list[list[Fault]]) -> list[Fault]:
    """The faults of the member that the sender most likely meant: by its tag, or else the fewest."""
    tags = [
        [one for one in found if len(one[0]) == 1 and type(one[1]) is _WrongTag]
        for found in refusals
    ]
    if meant := [
        found for found, wrong in zip(refusals, tags, strict=True) if not wrong
    ]:
        return min(meant, key=len)
    path = tags[0][0][0]
    names = [
        str(text).removeprefix("expected ")
        for wrong in tags
        for at, text in wrong
        if at == path
    ]
    return [(path, _WrongTag(f"expected {' or '.join(dict.fromkeys(names))}"))]


def _any_of(schemas: list[Schema]) -> Schema:
    flat = [
        one
        for schema in schemas
        for one in (schema["anyOf"] if [*schema] == ["anyOf"] else [schema])
    ]
    distinct = [
        schema for index, schema in enumerate(flat) if schema not in flat[:index]
    ]
    return (
        {}
        if {} in distinct
        else distinct[0]
        if len(distinct) == 1
        else {"anyOf": distinct}
    )


def without_null(schema: Schema) -> Schema:
    members = [
        member for member in schema.get("anyOf", ()) if member.get("type") != "null"
    ]
    return (
        _any_of(members) | {k: v for k, v in schema.items() if k != "anyOf"}
        if members
        else schema
    )


class Wrapper(Shape):
    """Behaves as `inner`, and adds `notes` to its schema."""

    def __init__(self, inner: Shape, notes: Schema) -> None:
        self.inner, self.notes = inner, notes

    @property
    def kinds(self) -> tuple[type, ...]:  # type: ignore[override]
        return self.inner.kinds

    @property
    def expected(self) -> str:  # type: ignore[override]
        return self.inner.expected

    def load(self, value: Any, reading: Reading) -> Any:
        return self.inner.load(value, reading)

    def schema(self, definitions: Schema) -> Schema:
        return self.inner.schema(definitions) | self.notes

    def _native(self) -> Native | None:
        return self.inner.native


class Recursion(Wrapper):
    """Stands for a type inside itself; `inner` is set once that type is complete."""

    used = False

    def __init__(self, name: str) -> None:
        super().__init__(ANY, {})
        self.name = re.sub(r"[^A-Za-z0-9_]", "", name) or "Type"

    def schema(self, definitions: Schema) -> Schema:
        if (key := str(id(self))) not in definitions:
            taken = any(name == self.name for name, _ in definitions.values())
            name = f"{self.name}{len(definitions)}" if taken else self.name
            definitions[key] = name, None
            definitions[key] = name, self.inner.schema(definitions)
        return {"$ref": f"#/$defs/{definitions[key][0]}"}

    def _native(self) -> None:
        return None
