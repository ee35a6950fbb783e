"""Reads a JSON Schema into a shape over plain JSON values, so that it too can guide repair.

Keywords that no shape has are kept as notes; whoever wrote the schema enforces those.
"""

import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from arbormcp._wire.errors import ResultError

from .constraints import BOUNDS, CONSTRAINTS, LENGTH_UNITS, Constrained
from .encoding import Rounded, plain
from .faults import Faults
from .shapes import (
    ANY,
    JSON_TYPES,
    PRIMITIVES,
    Array,
    Choice,
    Either,
    Field,
    Map,
    Reading,
    Record,
    Recursion,
    Schema,
    Shape,
    Wrapper,
)

# Python also writes these without a time zone, or with a fraction or a sign, which the formats forbid.
LOOSE_FORMATS = ("date-time", "time", "duration")
LENIENT = "x-arbormcp-lenient"  # marks a part that its owner's code converts before checking it
EXACT = "x-arbormcp-exact"  # marks a number that becomes a Decimal
READ = {
    EXACT,
    LENIENT,
    "$defs",
    "$ref",
    "type",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "discriminator",
    "items",
    "prefixItems",
}
READ |= {
    "properties",
    "required",
    "additionalProperties",
    "propertyNames",
    "patternProperties",
}


class Builder:
    """Builds each named type once, and ties the knot where one contains itself."""

    def __init__(self, output: bool) -> None:
        self.output = output
        self._named: dict[Hashable, Shape] = {}

    def named(self, key: Hashable, name: str, build: Callable[[], Shape]) -> Shape:
        if key not in self._named:
            self._named[key] = recursion = Recursion(name)
            recursion.inner = build()
            if not recursion.used:
                self._named[key] = recursion.inner
            return recursion.inner
        if isinstance(known := self._named[key], Recursion):
            known.used = True
        return known


class _Lenient(Wrapper):
    def load(self, value: Any, reading: Reading) -> Any:
        try:
            return self.inner.load(value, reading)
        except Faults:
            return value


class _Exact(Wrapper):
    def load(self, value: Any, reading: Reading) -> Any:
        return (
            value.exact if type(value) is Rounded else self.inner.load(value, reading)
        )

    def _native(self) -> None:
        return None


class _Scalar(Wrapper):
    """Leaves a number as it was sent, and a Python object in a config to the schema's owner."""

    def load(self, value: Any, reading: Reading) -> Any:
        if type(value) not in JSON_TYPES or (
            type(value) is int and self.inner is PRIMITIVES[float]
        ):
            return value
        return self.inner.load(value, reading)

    def _native(self) -> Any:
        return (
            (int | float, None)
            if self.inner is PRIMITIVES[float]
            else self.inner.native
        )


class _Outliner(Builder):
    def __init__(self, root: Schema, output: bool) -> None:
        super().__init__(output)
        self.root = root

    def shape(self, schema: Any) -> Shape:
        if not isinstance(schema, dict):
            return ANY
        shape = self._bare(schema)
        if EXACT in schema:
            shape = _Exact(shape, {})
        if LENIENT in schema:
            shape = _Lenient(shape, {})
        notes = {}
        for key, value in schema.items():
            if key not in READ and "'$ref'" not in repr(
                value
            ):  # the reference would dangle
                with suppress(ResultError):  # a default of infinity, say
                    notes[key] = plain(value)
        if self.output and notes.get("format") in LOOSE_FORMATS:
            del notes["format"]
        return Wrapper(shape, notes) if notes else shape

    def _bare(self, schema: Schema) -> Shape:
        kind = schema.get("type", "object" if "properties" in schema else None)
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(reference := schema.get("$ref"), str):
            target: Any = (
                self.root if reference == "#" or reference.startswith("#/") else None
            )
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            return self.named(
                reference, reference.rpartition("/")[2], lambda: self.shape(target)
            )
        if values and all(type(value) in PRIMITIVES for value in values):
            return _Scalar(Choice((value, value) for value in values), {})
        if "properties" not in schema and (
            members := schema.get("anyOf") or schema.get("oneOf")
        ):
            return Either(map(self.shape, members))
        if isinstance(kind, list):
            return Either(self._bare(schema | {"type": one}) for one in kind)
        if kind == "array":
            leading = [self.shape(item) for item in schema.get("prefixItems", ())]
            item = Either(leading) if leading and "maxItems" in schema else ANY
            shape: Shape = Array(
                self.shape(schema["items"]) if "items" in schema else item,
                list,
                leading,
            )
        elif kind == "object":
            shape = self._object(schema)
        else:
            primitive = next(
                (shape for shape in PRIMITIVES.values() if shape.expected == kind), None
            )
            if primitive is None or primitive.expected == "null":
                return primitive or ANY
            shape = _Scalar(primitive, {})
        limits = _limits(schema, str(kind))
        if (
            self.output and kind == "string" and "pattern" in schema
        ):  # on the way in, its owner checks it
            with suppress(re.error):
                limits["pattern"] = re.compile(schema["pattern"]).pattern
        return Constrained(shape, limits) if limits else shape

    def _object(self, schema: Schema) -> Shape:
        patterned = list(schema.get("patternProperties", {}).items())
        rest = schema.get("additionalProperties", True)
        if (
            "properties" not in schema
            and "required" not in schema
            and rest is not False
        ):
            if len(patterned) == 1 and rest is True:
                key = self.shape({"type": "string", "pattern": patterned[0][0]})
                return Map(key, self.shape(patterned[0][1]))
            names = self.shape(schema.get("propertyNames"))
            return Map(
                names if names.kinds == (str,) else ANY,
                ANY if patterned else self.shape(rest),
            )
        required = (
            schema["required"] if isinstance(schema.get("required"), list) else ()
        )
        properties = schema.get("properties", {})
        keys = dict.fromkeys([*properties, *required])
        fields = [
            Field(key, key, self.shape(properties.get(key)), key in required)
            for key in keys
        ]
        others = ANY if patterned else None if rest is False else self.shape(rest)
        return Record(fields, rest=others, output=self.output)


def _limits(schema: Schema, kind: str) -> dict[str, Any]:
    if kind in LENGTH_UNITS:
        keywords = {f"{end}_length": end + LENGTH_UNITS[kind] for end in ("min", "max")}
    else:
        keywords = {name: CONSTRAINTS[name][0] for name in BOUNDS if kind != "boolean"}
    limits = {
        name: schema[key]
        for name, key in keywords.items()
        if type(schema.get(key)) in (int, float)
    }
    return {} if kind == "object" and "properties" in schema else limits


def outline(schema: Schema, *, output: bool = False) -> Shape:
    builder = _Outliner(schema, output)
    return builder.named("#", "Root", lambda: builder.shape(schema))
