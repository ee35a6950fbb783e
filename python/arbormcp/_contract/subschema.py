"""Proves that every value which one schema accepts is also accepted by another.

The narrow schema is split into cases, each of one JSON type and without alternatives.
The cases may cover more than it accepts, and never less, so whatever holds for each of
them holds for the schema. Each case is then fitted to the wide schema, keyword by
keyword. What cannot be shown is a gap: a gap may be harmless, but no gap is a proof.
"""

import json
import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

from arbormcp._jsonschema.walk import Schema, equality_key

from .schemas import (
    ASSERTIONS,
    NOTHING,
    Incomparable,
    followed,
    only,
    same,
)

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

MAX_STEPS = 1_000_000
MAX_GAPS = 1_000
Path = tuple[str, ...]
Reason = Literal["value", "rule", "required", "forbidden", "undeclared", "unproved"]
ITEMS = "[]"
OTHERS = "*"
_NUMBERS = ("integer", "fraction")
_KIND_NAMES = {
    "integer": "an integer",
    "fraction": "a fraction",
    "string": "a string",
    "array": "an array",
    "object": "an object",
}
# The kinds that a keyword says something about. The rest apply to every kind.
_SUBJECTS = {
    keyword: kinds
    for kinds, keywords in {
        _NUMBERS: "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
        ("string",): "minLength maxLength pattern format contentEncoding",
        ("array",): "minItems maxItems uniqueItems items prefixItems contains "
        "minContains maxContains unevaluatedItems",
        ("object",): "minProperties maxProperties required properties "
        "patternProperties additionalProperties propertyNames dependentRequired "
        "dependentSchemas unevaluatedProperties",
    }.items()
    for keyword in keywords.split()
}
# Keywords whose meaning depends on others. The whole group must be unchanged.
_GROUPS = {
    keyword: group
    for group in (("if", "then", "else"), ("contains", "minContains", "maxContains"))
    for keyword in group
} | dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), tuple(ASSERTIONS))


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
        keys = set(map(equality_key, other))
        values = [value for value in values if equality_key(value) in keys]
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


class Gap(NamedTuple):
    """A way in which a value of the narrow schema may fail the wide one."""

    path: Path
    reason: Reason
    detail: str = ""


def gaps(narrow: Schema, wide: Schema, *, declared_only: bool = False) -> list[Gap]:
    """Empty only if `wide` accepts all that `narrow` does. Raises `Incomparable`.

    With `declared_only`, a property that only `wide` declares is taken to be absent.
    """
    return _Proof(declared_only).gaps([narrow], wide)


class _Proof:
    """One comparison, which remembers the pairs of schemas that it has met."""

    def __init__(self, declared_only: bool) -> None:
        self._declared_only = declared_only
        self._steps = 0
        # The values keep the schemas alive, so that no id in a key is used again.
        self._included: dict[Hashable, object] = {}
        self._failed: dict[Hashable, tuple[list[Gap], object]] = {}
        self._enums: dict[int, tuple[set[Hashable], object]] = {}

    def gaps(self, narrow: Sequence[Schema], wide: Schema) -> list[Gap]:
        """The gaps for a value that satisfies all of `narrow`."""
        narrow, wide = [*map(followed, narrow)], followed(wide)
        key = id(wide), *map(id, narrow)
        if key in self._failed:
            return self._failed[key][0]
        if key in self._included or any(same(one, wide) for one in narrow):
            return []
        # A pair met again lies deeper in the value. Values are finite, so it may be
        # assumed there. If it then fails, so does all that was shown meanwhile.
        mark = len(self._included)
        self._included[key] = narrow, wide
        found: dict[Gap, None] = {}
        for case in cases_of(narrow):
            found |= dict.fromkeys(self._fit(case, wide))
        if not found:
            return []
        while len(self._included) > mark:
            self._included.popitem()
        self._failed[key] = list(islice(found, MAX_GAPS)), (narrow, wide)
        return self._failed[key][0]

    def _fit(self, case: Case, wide: Schema) -> Iterator[Gap]:
        self._step()
        if wide is NOTHING:
            yield Gap((), "forbidden")
            return
        if self._refuses(wide, case):
            yield Gap((), "value", _described(case))
            return
        if case.kind == "object":
            yield from self._fit_object(case, wide)
        elif case.kind == "array":
            yield from self._fit_array(case, wide)
        for keyword in wide:
            if keyword not in ASSERTIONS:
                continue
            if case.kind in _SUBJECTS.get(keyword, (case.kind,)):
                yield from self._fit_keyword(case, wide, keyword)

    def _fit_keyword(self, case: Case, wide: Schema, keyword: str) -> Iterator[Gap]:
        value = wide[keyword]
        match keyword:
            case "type" | "properties" | "required" | "items" | "prefixItems":
                pass  # seen to already
            case "additionalProperties" | "patternProperties" | "propertyNames":
                pass
            case "enum":
                if case.value is OPEN:
                    yield Gap((), "rule", f"enum {_shown(value)}")
            case "$ref":
                yield from self._fit(case, value)
            case "allOf":
                for member in value:
                    yield from self._fit(case, member)
            case "anyOf":
                yield from self._fit_any(case, value)
            case "oneOf":
                if not _already_has(case, wide, keyword):
                    yield from self._fit_one(case, value)
            case _:
                if _implies(case, keyword, value) or _already_has(case, wide, keyword):
                    return
                if isinstance(value, dict | list):
                    yield Gap((), "unproved", keyword)
                else:
                    yield Gap((), "rule", f"{keyword} {_shown(value)}")

    def _fit_object(self, case: Case, wide: Schema) -> Iterator[Gap]:
        required, declared = case.required(), dict.fromkeys(case.declared())
        for name in wide.get("required", ()):
            if name not in required:
                yield Gap((name,), "required")
        properties = wide.get("properties", {})
        for name, schema in properties.items():
            if name in declared or case.member(name):
                yield from self._below(name, case.member(name), schema)
                continue
            is_sent = name in required or case.given("patternProperties")
            if (is_sent or not self._declared_only) and self.gaps([], schema):
                yield Gap((name,), "undeclared")

        patterns = wide.get("patternProperties", {})
        for pattern, schema in patterns.items():
            tables = case.given("patternProperties")
            narrow = [table[pattern] for table in tables if pattern in table]
            yield from self._below(OTHERS, narrow, schema)
        if "additionalProperties" in wide:
            schema = wide["additionalProperties"]
            for name in declared:
                if name not in properties and not _is_unchanged(case, wide, name):
                    yield from self._below(name, case.member(name), schema)
            others = case.other_members(set(patterns))
            if others or not self._declared_only or case.given("patternProperties"):
                yield from self._below(OTHERS, others, schema)
        if "propertyNames" in wide:
            names = [{"type": ["string"]}, *case.given("propertyNames")]
            if self.gaps(names, wide["propertyNames"]):
                yield Gap((), "unproved", "propertyNames")

    def _fit_array(self, case: Case, wide: Schema) -> Iterator[Gap]:
        prefix = wide.get("prefixItems", [])
        for index, schema in enumerate(prefix):
            yield from self._below(f"[{index}]", case.item(index), schema)
        if "items" in wide:
            # Past the longest prefix, every index is like the first one there.
            last = max(map(len, [prefix, *case.given("prefixItems")]))
            for index in range(len(prefix), last + 1):
                yield from self._below(ITEMS, case.item(index), wide["items"])

    def _fit_any(self, case: Case, members: list[Schema]) -> list[Gap]:
        """The gaps of the member that comes closest."""
        attempts = []
        for member in members:
            if self._excludes(member, case):
                continue
            attempt = list(self._fit(case, member))
            if not attempt:
                return []
            attempts.append(attempt)
        return min(attempts, key=len, default=[Gap((), "value", _described(case))])

    def _fit_one(self, case: Case, members: list[Schema]) -> list[Gap]:
        """A value that fits two members of a `oneOf` is invalid too."""
        candidates = [one for one in members if not self._excludes(one, case)]
        found = self._fit_any(case, candidates)
        if not found and len(candidates) > 1:
            return [Gap((), "unproved", "oneOf")]
        return found

    def _below(self, step: str, narrow: list[Schema], wide: Schema) -> list[Gap]:
        return [gap._replace(path=(step, *gap.path)) for gap in self.gaps(narrow, wide)]

    def _refuses(self, wide: Schema, case: Case) -> bool:
        """Whether its own `type` or `enum` rules out the whole case."""
        if not takes(wide, case.kind):
            return True
        if "enum" not in wide or case.value is OPEN:
            return False
        if id(wide) not in self._enums:
            self._enums[id(wide)] = set(map(equality_key, wide["enum"])), wide
        return equality_key(case.value) not in self._enums[id(wide)][0]

    def _excludes(self, wide: Schema, case: Case) -> bool:
        """Whether it surely accepts no value of the case, by type, enum or tag."""
        self._step()
        if self._refuses(wide, case):
            return True
        parts = [*wide.get("allOf", ()), *only(wide, ("$ref",)).values()]
        if any(self._excludes(part, case) for part in parts):
            return True
        if case.kind != "object":
            return False
        for name in case.required() & wide.get("properties", {}).keys():
            tag = wide["properties"][name]
            values = cases_of(case.member(name))
            if "enum" in tag and all(self._refuses(tag, value) for value in values):
                return True
        return False

    def _step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise Incomparable(f"comparing it takes over {MAX_STEPS:,} steps")


def _implies(case: Case, keyword: str, value: Any) -> bool:
    """Whether the case's own bounds are at least as tight as this one."""
    match keyword:
        case "minimum" | "exclusiveMinimum":
            return case.is_above(value, strictly=keyword != "minimum")
        case "maximum" | "exclusiveMaximum":
            return case.is_below(value, strictly=keyword != "maximum")
        case "minLength" | "minItems" | "minProperties":
            return bool(case.sizes()[0] >= value)
        case "maxLength" | "maxItems" | "maxProperties":
            return bool(case.sizes()[1] <= value)
        case "uniqueItems":
            return not value or case.sizes()[1] <= 1
        case "multipleOf":
            # Whole numbers only: validators round fractions in different ways.
            factors = [case.value, *case.given("multipleOf")]
            if case.kind == "integer":
                factors.append(1)
            whole = [factor for factor in factors if isinstance(factor, int)]
            return isinstance(value, int) and any(one % value == 0 for one in whole)
    return False


def _already_has(case: Case, wide: Schema, keyword: str) -> bool:
    """Whether some part of the case makes this very assertion."""
    group = _GROUPS.get(keyword, (keyword,))
    return any(same(only(part, group), only(wide, group)) for part in case.parts)


def _is_unchanged(case: Case, wide: Schema, name: str) -> bool:
    """Whether some part leaves the name to the same rules for undeclared members."""
    group = "additionalProperties", "patternProperties"
    return any(
        same(only(part, group), only(wide, group))
        for part in case.parts
        if name not in part.get("properties", ())
    )


def _described(case: Case) -> str:
    if case.value is OPEN:
        return _KIND_NAMES[case.kind]
    return _shown(case.value)


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    if len(text) > 80:
        return text[:77] + "..."
    return text
