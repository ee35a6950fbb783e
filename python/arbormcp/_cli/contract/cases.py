"""The values that a schema accepts, split into cases without alternatives.

The cases may cover more than the schema accepts, and never less. So whatever holds
for each of them holds for the schema.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .schemas import NOTHING, Incomparable, Schema, frozen

MAX_ALTERNATIVES = 10_000

# A number is an integer or a fraction, so that no value is of two kinds.
KINDS = ("null", "boolean", "integer", "fraction", "string", "array", "object")
OPEN = object()  # the value of a case that has many

_FEW_VALUES: dict[str, list[Any]] = {"null": [None], "boolean": [False, True]}
_KIND_OF_TYPE = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "fraction",
    str: "string",
    list: "array",
    dict: "object",
}
_SIZES = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}


class Case(NamedTuple):
    """The values of one kind that satisfy each part, or one such value."""

    kind: str
    parts: tuple[Schema, ...]
    value: Any = OPEN

    def given(self, keyword: str) -> list[Any]:
        """The keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def required(self) -> set[str]:
        return {name for names in self.given("required") for name in names}

    def declared(self) -> list[str]:
        """The names of the properties."""
        tables = self.given("properties")
        return list(dict.fromkeys(name for table in tables for name in table))

    def member(self, name: str) -> list[Schema]:
        """The schemas that an object's member of this name satisfies."""
        schemas = []
        for part in self.parts:
            if name in part.get("properties", ()):
                schemas.append(part["properties"][name])
            elif "additionalProperties" in part and "patternProperties" not in part:
                schemas.append(part["additionalProperties"])
        return schemas

    def other_members(self, patterns: set[str]) -> list[Schema]:
        """The schemas of the members that are undeclared and match no pattern."""
        return [
            part["additionalProperties"]
            for part in self.parts
            if "additionalProperties" in part
            and set(part.get("patternProperties", ())) <= patterns
        ]

    def item(self, index: int) -> list[Schema]:
        """The schemas that an array's item at this index satisfies."""
        if any(index >= most for most in self.given("maxItems")):
            return [NOTHING]
        schemas = []
        for part in self.parts:
            if index < len(part.get("prefixItems", ())):
                schemas.append(part["prefixItems"][index])
            elif "items" in part:
                schemas.append(part["items"])
        return schemas

    def sizes(self) -> tuple[float, float]:
        """The least and the greatest length."""
        least, most = _SIZES[self.kind]
        lows = [0, *self.given(least)]
        if self.kind == "object":
            lows.append(len(self.required()))
        return max(lows), min([math.inf, *self.given(most)])

    def is_above(self, bound: float, *, strictly: bool) -> bool:
        """Whether no number is below the bound or, if `strictly`, at it."""
        reached, unreached = self.given("minimum"), self.given("exclusiveMinimum")
        return self._clears(bound, reached, unreached, strictly)

    def is_below(self, bound: float, *, strictly: bool) -> bool:
        """Whether no number is above the bound or, if `strictly`, at it."""
        reached = [-high for high in self.given("maximum")]
        unreached = [-high for high in self.given("exclusiveMaximum")]
        return self._clears(-bound, reached, unreached, strictly)

    def _clears(
        self, bound: float, reached: list[float], unreached: list[float], strictly: bool
    ) -> bool:
        if self.kind == "integer":
            reached = [math.ceil(low) for low in reached]
            reached += [math.floor(low) + 1 for low in unreached]
        if bound in reached and not strictly:
            return True
        return bound in unreached or any(low > bound for low in reached + unreached)


def cases_of(schemas: Sequence[Schema]) -> Iterator[Case]:
    """Cases that cover every value which satisfies all the schemas."""
    for parts in _alternatives(schemas):
        kinds = [kind for kind in KINDS if all(takes(part, kind) for part in parts)]
        enums = [part["enum"] for part in parts if "enum" in part]
        if enums:
            for value in _in_all(enums):
                if kind_of(value) in kinds:
                    yield _exactly(value, parts)
            continue
        for kind in kinds:
            if kind in _FEW_VALUES:
                yield from (Case(kind, parts, value) for value in _FEW_VALUES[kind])
            else:
                yield Case(kind, parts)


def takes(schema: Schema, kind: str) -> bool:
    """Whether the schema's own `type` allows this kind."""
    if "type" not in schema:
        return True
    if kind in ("integer", "fraction") and "number" in schema["type"]:
        return True
    return kind in schema["type"]


def kind_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _KIND_OF_TYPE[type(value)]


def _alternatives(schemas: Sequence[Schema]) -> list[tuple[Schema, ...]]:
    """One tuple of parts for each way of choosing from the unions."""
    alternatives: list[tuple[Schema, ...]] = [()]
    for schema in schemas:
        alternatives = _crossed(alternatives, [(schema,)])
        if "$ref" in schema:
            alternatives = _crossed(alternatives, _alternatives([schema["$ref"]]))
        if "allOf" in schema:
            alternatives = _crossed(alternatives, _alternatives(schema["allOf"]))
        for keyword in ("anyOf", "oneOf"):
            if keyword not in schema:
                continue
            choices = []
            for member in schema[keyword]:
                choices += _alternatives([member])
            alternatives = _crossed(alternatives, choices)
    return alternatives


def _crossed(
    left: list[tuple[Schema, ...]], right: list[tuple[Schema, ...]]
) -> list[tuple[Schema, ...]]:
    if len(left) * len(right) > MAX_ALTERNATIVES:
        raise Incomparable(f"it has over {MAX_ALTERNATIVES:,} alternatives")
    return [first + second for first in left for second in right]


def _in_all(enums: list[list[Any]]) -> list[Any]:
    values, *others = enums
    for other in others:
        keys = set(map(frozen, other))
        values = [value for value in values if frozen(value) in keys]
    return values


def _exactly(value: Any, parts: tuple[Schema, ...]) -> Case:
    """The case of one value, with a part that describes it in keywords."""
    kind = kind_of(value)
    facts: Schema = {}
    if kind in _SIZES:
        facts = dict.fromkeys(_SIZES[kind], len(value))
    if kind in ("integer", "fraction"):
        facts = {"minimum": value, "maximum": value}
    elif kind == "array":
        facts["prefixItems"] = [{"enum": [item]} for item in value]
    elif kind == "object":
        facts["properties"] = {name: {"enum": [value[name]]} for name in value}
        facts["required"] = list(value)
        facts["additionalProperties"] = NOTHING
    return Case(kind, (*parts, facts), value)
