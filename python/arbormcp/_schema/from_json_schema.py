"""Reads a JSON Schema into a shape over plain JSON, so that it too can guide repair.

Keywords that no shape has are kept as notes; whoever wrote the schema enforces those.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any
from uuid import UUID

from arbormcp._jsonschema.pointer import resolve
from arbormcp._support.numbers import Rounded
from arbormcp._wire.errors import ResultError
from arbormcp._wire.messages import Schema

from .added_keywords import enforcing
from .constraints import BOUNDS, CONSTRAINTS, LENGTH_UNITS, Constrained
from .containers import Array, Map, well_hashed
from .encoding import plain
from .faults import Faults, fault
from .records import Field, Record
from .scalars import LOOSE_FORMATS, NULL, PRIMITIVES, Choice
from .shapes import (
    ANY,
    JSON_TYPES,
    Builder,
    Finish,
    LoadContext,
    Native,
    Shape,
    Wrapper,
)
from .unions import Either

# Keywords by which `pydantic/schema.py` tells this reader more than JSON Schema can.
LENIENT = "x-arbormcp-lenient"  # the author's code converts this part before the check
EXACT = "x-arbormcp-exact"  # a number that becomes a Decimal
STRICT = "x-arbormcp-strict"  # a scalar that no other kind of value may stand for
OTHER_KEYS = "x-arbormcp-other-keys"  # the further names of each property
WHOLE = "x-arbormcp-whole"  # the author's code chooses the keys that are written
BUILT_BY = "x-arbormcp-built-by"  # which of the hooks makes this part's object
LOOKUP = "x-arbormcp-lookup"  # which of them knows further spellings of a choice
ADDED = "x-arbormcp-added"  # keywords that the author has added, and pydantic ignores

READ = {LENIENT, EXACT, STRICT, OTHER_KEYS, WHOLE, BUILT_BY, LOOKUP, ADDED}
READ |= {"$defs", "$ref", "type", "enum", "const", "anyOf", "oneOf", "discriminator"}
READ |= {"items", "prefixItems", "properties", "required", "additionalProperties"}
READ |= {"propertyNames", "patternProperties"}

_NEVER_EMPTY = (*LOOSE_FORMATS, "date", "uuid", "uri", "email", "ipv4", "ipv6")
_DIGITS_OF_A_HASH = 18  # An integer that has no more is its own hash.
_PRIMITIVES = {shape.expected: shape for shape in PRIMITIVES.values()}


class _Lenient(Wrapper):
    """Passes on what it cannot read, for the author's validator to judge."""

    @property
    def kinds(self) -> tuple[type, ...]:
        return ()

    @property
    def words(self) -> None:
        return None

    @property
    def object_keys(self) -> None:
        return None

    def load(self, value: Any, context: LoadContext) -> Any:
        try:
            if not context.builds:
                return self.inner.load(value, context)
            return self.inner.load(value, context.for_validator)
        except Faults:
            # The validator has refused it as sent: now a blank may mean "left out".
            if context.repair and not context.as_sent and value in (None, ""):
                raise
            return value


class _Exact(Wrapper):
    def load(self, value: Any, context: LoadContext) -> Any:
        if type(value) is Rounded:
            return value.exact
        return self.inner.load(value, context)

    def _native(self) -> None:
        return None


class _Built(Wrapper):
    def __init__(self, inner: Shape, build: Finish) -> None:
        super().__init__(inner)
        self._build = build

    def load(self, value: Any, context: LoadContext) -> Any:
        value = self.inner.load(value, context)
        if context.builds and type(value) is dict:
            return self._build(value)
        return value

    def _native(self) -> None:
        return None


class _Scalar(Wrapper):
    """Leaves a number as it was sent, and a Python object to the schema's owner."""

    @property
    def unchanged(self) -> frozenset[type]:
        if self.inner is PRIMITIVES[float]:
            return frozenset({int, float})
        return self.inner.unchanged

    def load(self, value: Any, context: LoadContext) -> Any:
        if type(value) not in JSON_TYPES:
            return value
        if type(value) is int and self.inner is PRIMITIVES[float]:
            return value
        return self.inner.load(value, context)

    def _native(self) -> Native:
        if self.inner is PRIMITIVES[float]:
            return int | float, None
        return self.inner.native


class _Strict(_Scalar):
    """A number or a boolean that is not repaired, unless all that was sent is text."""

    @property
    def is_strict(self) -> bool:
        return True

    def load(self, value: Any, context: LoadContext) -> Any:
        if context.typed:
            return super().load(value, context)
        return super().load(value, context.strict)


class _NoText(_Scalar):
    """A string for which digits would be a guess, such as a date."""

    def __init__(self, may_be_empty: bool) -> None:
        super().__init__(PRIMITIVES[str])
        self._may_be_empty = may_be_empty

    @property
    def is_text(self) -> bool:
        return False

    @property
    def unchanged(self) -> frozenset[type]:
        return frozenset()

    def load(self, value: Any, context: LoadContext) -> Any:
        if value == "" and not self._may_be_empty:
            raise fault("is empty")  # An optional field then counts as left out.
        return super().load(value, context.strict)


class _SchemaReader(Builder):
    def __init__(
        self, root: Schema, output: bool, hooks: Sequence[Finish], closed: bool
    ) -> None:
        super().__init__(output)
        self._root = root
        self._hooks = hooks
        self._closed = closed  # whether an object has only the keys that it lists
        # A dict that a schema uses twice has one shape. It is kept to hold its id.
        self._shapes: dict[int, tuple[Schema, Shape]] = {}

    @cached_property
    def _open(self) -> "_SchemaReader":
        return _SchemaReader(self._root, self.output, self._hooks, closed=False)

    def shape(self, schema: Any) -> Shape:
        if not isinstance(schema, dict):
            return ANY
        if id(schema) not in self._shapes:
            self._shapes[id(schema)] = schema, self._read(schema)
        return self._shapes[id(schema)][1]

    def _read(self, schema: Schema) -> Shape:
        if WHOLE in schema and self._closed:
            return self._open.shape(schema)
        shape = self._bare(schema)
        if ADDED in schema:
            shape = enforcing(shape, schema[ADDED])
        if EXACT in schema:
            shape = _Exact(shape)
        build = self._hook(schema, BUILT_BY)
        if build is not None:
            shape = _Built(shape, build)
        if LENIENT in schema:
            shape = _Lenient(shape)
        notes = self._notes(schema)
        if notes:
            return Wrapper(shape, notes)
        return shape

    def _hook(self, schema: Schema, keyword: str) -> Finish | None:
        if self._hooks and keyword in schema:
            return self._hooks[int(schema[keyword])]
        return None

    def _notes(self, schema: Schema) -> Schema:
        kept = [key for key in schema if key not in READ]
        if "enum" in schema:
            kept += schema.keys() & {"oneOf"}  # the labels of its values
        notes = {}
        for key in kept:
            if "'$ref'" in repr(schema[key]):
                continue  # The reference would dangle.
            with suppress(ResultError):  # a default of infinity, say
                notes[key] = plain(schema[key])
        if self.output:
            notes.pop("uniqueItems", None)  # Two items may differ in what is not sent.
            if notes.get("format") in LOOSE_FORMATS:
                del notes["format"]
            if schema.get("additionalProperties") is False:
                notes["additionalProperties"] = False
        return notes

    def _bare(self, schema: Schema) -> Shape:
        if isinstance(schema.get("$ref"), str):
            return self._referenced(schema["$ref"])
        values = schema.get("enum")
        if "const" in schema:
            values = [schema["const"]]
        if values and all(type(value) in PRIMITIVES for value in values):
            pairs = zip(values, values, strict=True)
            return _Scalar(Choice(pairs, self._hook(schema, LOOKUP)))
        kind = schema.get("type")
        members = schema.get("anyOf") or schema.get("oneOf")
        if "properties" in schema:
            kind = kind or "object"
        elif members:
            return Either(map(self.shape, members))
        if isinstance(kind, list):
            return Either(self._bare(schema | {"type": one}) for one in kind)
        if kind == "null":
            return NULL

        if kind == "array":
            shape = self._array(schema)
        elif kind == "object":
            shape = self._object(schema)
        elif kind == "string":
            shape = _string(schema, self.output)
        elif kind in _PRIMITIVES and STRICT in schema:
            shape = _Strict(_PRIMITIVES[kind])
        elif kind in _PRIMITIVES:
            shape = _Scalar(_PRIMITIVES[kind])
        else:
            return ANY
        limits = _limits(schema, kind)
        # On the way in, the schema's owner checks a pattern.
        if self.output and kind == "string" and "pattern" in schema:
            with suppress(re.error):
                limits["pattern"] = re.compile(schema["pattern"]).pattern
        if limits:
            return Constrained(shape, limits)
        return shape

    def _referenced(self, reference: str) -> Shape:
        try:
            target = resolve(self._root, reference)
        except LookupError:  # an anchor, say, which only the validator follows
            return ANY
        name = reference.rpartition("/")[2]
        return self.named(reference, name, lambda: self.shape(target))

    def _array(self, schema: Schema) -> Shape:
        leading = [self.shape(item) for item in schema.get("prefixItems", ())]
        item = ANY
        if "items" in schema:
            item = self.shape(schema["items"])
        elif leading and "maxItems" in schema:
            item = Either(leading)
        if schema.get("uniqueItems") and not self.output:
            return Array(item, _with_distinct_hashes, leading)
        return Array(item, list, leading)

    def _object(self, schema: Schema) -> Shape:
        others = schema.get("additionalProperties")
        if not (schema.keys() & {"properties", "required"}) and others is not False:
            return self._map(schema)
        required = schema.get("required")
        if not isinstance(required, list):
            required = []
        properties = schema.get("properties", {})
        fields = []
        for key in dict.fromkeys([*properties, *required]):
            field = Field(key, key, self.shape(properties.get(key)), key in required)
            field.other_keys = tuple(schema.get(OTHER_KEYS, {}).get(key, ()))
            fields.append(field)

        rest: Shape | None = self.shape(others)
        if schema.get("patternProperties"):
            rest = ANY
        elif others is False or (others is None and self._closed):
            rest = None
        return Record(fields, rest=rest, output=self.output)

    def _map(self, schema: Schema) -> Shape:
        patterned = schema.get("patternProperties", {})
        others = schema.get("additionalProperties", True)
        if len(patterned) == 1 and others is True:
            ((pattern, item),) = patterned.items()
            key = self.shape({"type": "string", "pattern": pattern})
            return Map(key, self.shape(item))
        key = self.shape(schema.get("propertyNames"))
        if key.kinds != (str,):
            key = ANY
        item = ANY if patterned else self.shape(others)
        if key is ANY or self.output:
            return Map(key, item)
        return Map(key, item, _with_distinct_hashes)


def _with_distinct_hashes(values: Any) -> Any:
    """Guards the set or dict that pydantic may build of integers or UUIDs.

    Raises Faults if too many of the items, or of the keys, would have one hash.
    """
    numbers = [one for one in values if type(one) is int]
    for text in values:
        if type(text) is str and len(text) > _DIGITS_OF_A_HASH:
            with suppress(ValueError):
                numbers.append(int(text))
            with suppress(ValueError):
                numbers.append(UUID(text).int)
    well_hashed(numbers)
    return values


def _string(schema: Schema, output: bool) -> Shape:
    if schema.get("format") in _NEVER_EMPTY:
        return _NoText(may_be_empty=output)
    if STRICT in schema or "contentEncoding" in schema:
        return _NoText(may_be_empty=True)
    return _Scalar(PRIMITIVES[str])


def _limits(schema: Schema, kind: str) -> dict[str, Any]:
    if kind == "boolean" or (kind == "object" and "properties" in schema):
        return {}
    if kind in LENGTH_UNITS:
        keywords = {f"{end}_length": end + LENGTH_UNITS[kind] for end in ("min", "max")}
    else:
        keywords = {name: CONSTRAINTS[name].keyword for name in BOUNDS}
    return {
        name: schema[keyword]
        for name, keyword in keywords.items()
        if type(schema.get(keyword)) in (int, float)
    }


def shape_from_schema(
    schema: Schema, *, output: bool = False, hooks: Sequence[Finish] = ()
) -> Shape:
    """The shape of a schema. For `output`, an object has only the keys it lists."""
    builder = _SchemaReader(schema, output, hooks, closed=output)
    return builder.named("#", "Root", lambda: builder.shape(schema))
