"""Shapes: one tree per declared type, which gives its schema, readers and writer.

`load` is the authority: it takes parsed JSON, repairs it if allowed and finds every
fault. `native` is a shortcut for valid input: a type that msgspec decodes in C,
accepting nothing that `load` refuses, and a function that finishes what msgspec cannot
build. `dump` goes the other way, and keeps of a value what its declared type has.
"""

import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from arbormcp._support.numbers import Rounded, parse
from arbormcp._wire.errors import ArgumentError
from arbormcp._wire.messages import Schema

from .encoding import Unwritable, simplify, with_plain_floats, with_text_keys
from .faults import MAX_FAULTS_PER_COLLECTION, Fault, Faults, fault, without_values
from .parts import LEAVES
from .pydantic_dump import dumper_of

Finish = Callable[[Any], Any]
Native = tuple[Any, Finish | None]

NoneType = type(None)
JSON_TYPES: dict[type, str] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    Rounded: "number",
    str: "string",
    list: "array",
    dict: "object",
    NoneType: "null",
}
UNCHECKED: Fault = ((), "has further entries that were not checked")

_WORDS = {"true": True, "false": False, "null": None}
_TYPED_WORDS = _WORDS | {
    "yes": True,
    "no": False,
    "on": True,
    "off": False,
    "none": None,
}
_INTEGER = re.compile(r"[+-]?[0-9]+")


class LoadContext:
    """The settings and the memory of one pass that loads one value.

    `typed` means that a person wrote it, in a prompt, a URI or a config file. With
    `as_sent`, what an author's validator will convert is not repaired. Without
    `builds`, the value stays plain JSON.
    """

    def __init__(
        self,
        repair: bool = False,
        typed: bool = False,
        *,
        as_sent: bool = False,
        builds: bool = True,
    ) -> None:
        self.repair = repair
        self.typed = typed
        self.as_sent = as_sent
        self.builds = builds
        self.tried: dict[tuple[int, int], tuple[Any, Any, list[Fault] | None]] = {}

    @cached_property
    def strict(self) -> "LoadContext":
        """The same pass without repair."""
        return LoadContext(builds=self.builds)

    @cached_property
    def for_validator(self) -> "LoadContext":
        """The pass over a part that an author's validator is still to see."""
        if self.as_sent:
            return LoadContext(builds=False)
        return LoadContext(self.repair, self.typed, builds=False)

    def unquote(self, value: Any) -> Any:
        """With repair, the other JSON value that a string spells. Else the value."""
        if not self.repair or type(value) is not str:
            return value
        text = value.strip()
        try:
            spelt = int(text) if _INTEGER.fullmatch(text) else parse(text)
        except (ValueError, msgspec.DecodeError):
            words = _TYPED_WORDS if self.typed else _WORDS
            return words.get(text.lower(), value)
        if type(spelt) is str:
            return value
        return spelt


class DumpContext:
    """The state of one pass that dumps one result.

    A union compares its members by the counts `exposed` and `lost`.
    A `thorough` pass does not trust pydantic to have written what its schema says.
    """

    def __init__(
        self, own_shape: Callable[[type], "Shape | None"], thorough: bool = False
    ) -> None:
        self._own_shape = own_shape
        self.thorough = thorough
        self.exposed = 0  # records that were written by their own class
        self.lost = 0  # keys and fields that were left out
        self.tried: dict[tuple[int, int], Any] = {}

    def untyped(self, value: Any) -> Any:
        """Dumps a value of no declared type. A record is dumped as its class says."""
        if type(value) in LEAVES:
            return value
        if isinstance(value, dict):
            items = dict(value.items())
            for key, item in items.items():
                if type(item) not in LEAVES:
                    items[key] = self.untyped(item)
            return with_text_keys(items)
        if type(value) is list:
            return [one if type(one) in LEAVES else self.untyped(one) for one in value]
        if hasattr(type(value), "__pydantic_serializer__"):
            return self._model(value)
        shape = self._own_shape(type(value))
        if shape is not None:
            self.exposed += 1
            return shape.dump(value, self)
        if isinstance(value, (list, tuple, set, frozenset)):
            return [self.untyped(item) for item in value]
        try:
            simpler = simplify(value)
        except (TypeError, ValueError):
            return value  # `encode` takes it as it is, or says where it lies.
        return self.untyped(simpler)

    def _model(self, value: Any) -> Any:
        self.exposed += 1
        try:
            return dumper_of(type(value)).dump(value, untyped=self.untyped)
        except ValueError:
            return Unwritable(f"a {type(value).__name__} cannot be written as JSON")


class ObjectKeys(NamedTuple):
    """What a union needs to see that an object is not meant for a record."""

    required: frozenset[str]
    allowed: frozenset[str] | None  # None for any key
    tags: dict[str, frozenset[str]]  # the only strings that these keys may hold


class Shape:
    """The base accepts any value."""

    @property
    def kinds(self) -> tuple[type, ...]:
        """The JSON values that it takes, its own kind first. Empty for all."""
        return ()

    @property
    def expected(self) -> str:
        """What it takes, in words."""
        return "any value"

    @property
    def cls(self) -> type | None:
        """The class of the handler's values, unless they are collections."""
        return None

    @property
    def is_text(self) -> bool:
        """Whether it takes free text, and not just strings of some format."""
        return False

    @property
    def is_strict(self) -> bool:
        """Whether its author forbids repair."""
        return False

    @property
    def words(self) -> frozenset[str] | None:
        """The only strings that it takes, if it is a choice."""
        return None

    @property
    def object_keys(self) -> ObjectKeys | None:
        """What tells its objects from those of other records, if it is a record."""
        return None

    @property
    def unchanged(self) -> frozenset[type]:
        """The classes whose every instance `load` gives back as it is."""
        return frozenset()

    @property
    def dumped_as_is(self) -> frozenset[type]:
        """The classes whose every instance `dump` gives back as it is."""
        return LEAVES - {Decimal}  # which may be declared as a number

    def load(self, value: Any, context: LoadContext) -> Any:
        """What the handler gets for parsed JSON. Raises Faults."""
        return with_plain_floats(value)

    def dump(self, value: Any, context: DumpContext) -> Any:
        """What to encode for a handler's value. It is checked afterwards."""
        return context.untyped(value)

    def schema(self, definitions: Schema) -> Schema:
        """Its JSON Schema. A type that contains itself is put in `definitions`."""
        return {}

    def document(self) -> Schema:
        """The complete schema."""
        definitions: Schema = {}
        schema = self.schema(definitions)
        if definitions:
            return schema | {"$defs": dict(definitions.values())}
        return schema

    @cached_property
    def native(self) -> Native:
        """The type for msgspec to decode, and what finishes the value."""
        if type(self) is Shape:
            return Any, None
        return self._native() or (msgspec.Raw, self._load_raw)

    def _native(self) -> Native | None:
        return None

    def _load_raw(self, raw: msgspec.Raw) -> Any:
        return self.load(parse(raw), LoadContext())

    def coerce(self, value: Any, context: LoadContext) -> Any:
        """The value as one of `kinds`. Raises Faults."""
        if type(value) in self.kinds:
            return value
        spelt = self.reinterpret(value, context)
        if type(spelt) in self.kinds:
            return spelt
        raise self.mismatch(value)

    def reinterpret(self, value: Any, context: LoadContext) -> Any:
        """With repair, the value of another kind that was meant. Else the value."""
        spelt = context.unquote(value)
        if spelt is not value and type(spelt) in self.kinds:
            return spelt
        # A person's 007 would have lost its zeros; JSON cannot have any.
        is_digits = type(value) is int and context.repair and not context.typed
        if is_digits and (self.is_text or str(value) in (self.words or ())):
            return str(value)
        if type(value) is str and context.typed and list in self.kinds:
            text = value.strip()
            if text and not text.startswith(("[", "{")):
                return [item.strip() for item in text.split(",")]
        return value

    def mismatch(self, value: Any) -> Faults:
        """The fault of a value of the wrong kind."""
        got = JSON_TYPES.get(type(value), type(value).__name__)
        return fault(f"expected {self.expected}, got {got}")


ANY = Shape()


class Wrapper(Shape):
    """Behaves as `inner`, and adds `notes` to its schema."""

    def __init__(self, inner: Shape, notes: Schema | None = None) -> None:
        self.inner = inner
        self.notes = notes or {}

    @property
    def kinds(self) -> tuple[type, ...]:
        return self.inner.kinds

    @property
    def expected(self) -> str:
        return self.inner.expected

    @property
    def cls(self) -> type | None:
        return self.inner.cls

    @property
    def is_text(self) -> bool:
        return self.inner.is_text

    @property
    def is_strict(self) -> bool:
        return self.inner.is_strict

    @property
    def words(self) -> frozenset[str] | None:
        return self.inner.words

    @property
    def object_keys(self) -> ObjectKeys | None:
        return self.inner.object_keys

    @property
    def unchanged(self) -> frozenset[type]:
        if type(self) is Wrapper:  # A subclass may check or convert.
            return self.inner.unchanged
        return frozenset()

    @property
    def dumped_as_is(self) -> frozenset[type]:
        if type(self).dump is Wrapper.dump:
            return self.inner.dumped_as_is
        return frozenset()

    def load(self, value: Any, context: LoadContext) -> Any:
        return self.inner.load(value, context)

    def dump(self, value: Any, context: DumpContext) -> Any:
        return self.inner.dump(value, context)

    def schema(self, definitions: Schema) -> Schema:
        return self.inner.schema(definitions) | self.notes

    def _native(self) -> Native | None:
        return self.inner.native


class Unpublished(Wrapper):
    """What its author keeps out of the schema."""

    def schema(self, definitions: Schema) -> Schema:
        return {}


class Recursion(Wrapper):
    """Stands for a type inside itself; `inner` is set once that type is complete."""

    used = False

    def __init__(self, name: str) -> None:
        super().__init__(ANY)
        self.name = re.sub(r"[^A-Za-z0-9_]", "", name) or "Type"

    def schema(self, definitions: Schema) -> Schema:
        key = str(id(self))
        if key not in definitions:
            name = self.name
            if any(name == taken for taken, _ in definitions.values()):
                name += str(len(definitions))
            definitions[key] = name, None  # The inner schema will ask for the name.
            definitions[key] = name, self.inner.schema(definitions)
        return {"$ref": f"#/$defs/{definitions[key][0]}"}

    def _native(self) -> None:
        return None


class Builder:
    """Builds each named type once, with a `Recursion` where one contains itself."""

    def __init__(self, output: bool) -> None:
        self.output = output
        self._named: dict[Any, Shape] = {}

    def named(self, key: Any, name: str, build: Callable[[], Shape]) -> Shape:
        """The shape for `key`, from `build` the first time."""
        known = self._named.get(key)
        if known is not None:
            if isinstance(known, Recursion):
                known.used = True
            return known
        recursion = self._named[key] = Recursion(name)
        recursion.inner = build()
        if not recursion.used:
            self._named[key] = recursion.inner
        return recursion.inner


def load_each(
    entries: Iterable[tuple[Any, Shape, Any]], context: LoadContext
) -> list[Any]:
    """Loads each value by its shape. Raises Faults, each under its entry's step."""
    loaded: list[Any] = []
    found: list[Fault] = []
    for step, shape, value in entries:
        if len(found) >= MAX_FAULTS_PER_COLLECTION:
            raise Faults([*found, UNCHECKED])
        try:
            loaded.append(shape.load(value, context))
        except Faults as faults:
            found += faults.under(step)
    if found:
        raise Faults(found)
    return loaded


def load_checked(
    load: Callable[[Any, LoadContext], Any],
    value: Any,
    context: LoadContext,
    heading: str,
) -> Any:
    """What `load` gives. Its faults become an ArgumentError under `heading`."""
    try:
        return load(value, context)
    except Faults as faults:
        raise ArgumentError(faults.text(heading)) from None
    except RecursionError:
        raise ArgumentError(f"{heading}: nested too deeply.") from None


def construct(make: Finish, loaded: Any) -> Any:
    """As in msgspec, a constructor's ValueError or TypeError is the input's fault."""
    try:
        return make(loaded)
    except (ValueError, TypeError) as error:
        raise fault(without_values(str(error), loaded)) from None


def any_of(schemas: Iterable[Schema]) -> Schema:
    """The simplest schema that takes what any of them does."""
    distinct: list[Schema] = []
    for schema in schemas:
        members = schema["anyOf"] if list(schema) == ["anyOf"] else [schema]
        for member in members:
            if member not in distinct:
                distinct.append(member)
    if not distinct or {} in distinct:
        return {}
    if len(distinct) == 1:
        return distinct[0]
    return {"anyOf": distinct}


def without_null(schema: Schema) -> Schema:
    """The schema of a union, less its null member."""
    members = [one for one in schema.get("anyOf", ()) if one.get("type") != "null"]
    if not members:
        return schema
    notes = {key: value for key, value in schema.items() if key != "anyOf"}
    return any_of(members) | notes
