"""Which keywords hold subschemas, ways to visit those, and equality of JSON values."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from arbormcp._wire.messages import Schema as Schema

# The keys and indexes that lead from a value, or a schema, to one of its parts.
Path = tuple[str | int, ...]

# These apply each of their members to the same value.
COMBINATIONS = ("allOf", "anyOf", "oneOf")

# The keywords of draft 2020-12 that apply subschemas, by the form of their value.
HOLDS_ONE = frozenset(
    {
        *("not", "if", "then", "else"),
        *("items", "contains", "unevaluatedItems"),
        *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    }
)
HOLDS_LIST = frozenset({*COMBINATIONS, "prefixItems"})
HOLDS_MAP = frozenset({"properties", "patternProperties", "dependentSchemas"})

# The same, with the keywords that assert nothing and those of earlier drafts.
_UNNAMED = HOLDS_ONE | HOLDS_LIST | {"contentSchema", "additionalItems"}
NAMED_SUBSCHEMAS = HOLDS_MAP | {"$defs", "definitions", "dependencies"}
_DATA = ("const", "default", "example", "examples", "dependentRequired", "$vocabulary")
_NESTING = _UNNAMED | NAMED_SUBSCHEMAS


def subschemas(
    schema: Schema, *, unknown: bool = False
) -> Iterator[tuple[Path, Schema]]:
    """The direct subschemas, each with its path, such as `("properties", "id")`.

    Boolean schemas are skipped, as is a keyword whose value has the wrong form. With
    `unknown`, an object under an unknown keyword counts too, since a `$ref` may lead
    there, as to `#/components/schemas/Pet`.
    """
    for keyword, value in schema.items():
        may_hold_one = keyword in _UNNAMED or (unknown and keyword not in _DATA)
        parts: Any = ()
        if keyword in NAMED_SUBSCHEMAS and isinstance(value, dict):
            parts = value.items()
        elif keyword in _UNNAMED and isinstance(value, list):
            parts = enumerate(value)
        elif isinstance(value, dict) and may_hold_one:
            yield (keyword,), value
        for step, part in parts:
            if isinstance(part, dict):
                yield (keyword, step), part


def map_subschemas(
    schema: Schema, change: Callable[[Schema], Any], *, unknown: bool = False
) -> Schema:
    """A copy in which each of `subschemas` is replaced by what `change` makes of it."""
    copy: dict[Any, Any] = dict(schema)
    for (keyword, *steps), part in subschemas(schema, unknown=unknown):
        if not steps:
            copy[keyword] = change(part)
            continue
        if copy[keyword] is schema[str(keyword)]:
            copy[keyword] = copy[keyword].copy()
        copy[keyword][steps[0]] = change(part)
    return copy


def with_definitions(graph: Schema) -> Schema:
    """A document for a schema whose dicts are shared, or contain themselves.

    Each subschema that has others within it goes under `$defs`, once.
    """
    found = [graph]
    numbers = {id(graph): 0}

    def refer(schema: Schema) -> Schema:
        if schema.keys().isdisjoint(_NESTING):
            return dict(schema)
        if id(schema) not in numbers:
            numbers[id(schema)] = len(found)
            found.append(schema)
        return {"$ref": f"#/$defs/{numbers[id(schema)]}"}

    # The list grows as it is read. A chain can be longer than Python's stack.
    definitions = {str(n): map_subschemas(one, refer) for n, one in enumerate(found)}
    return {"$ref": "#/$defs/0", "$defs": definitions}


def equality_key(value: Any, known: dict[int, Hashable] | None = None) -> Hashable:
    """A key that is equal for values that are equal in JSON: 1 is 1.0, and not true.

    `known` keeps the keys of arrays by their ids, for calls on parts of one value.
    """
    if isinstance(value, dict):
        return frozenset([(key, equality_key(value[key], known)) for key in value])
    if isinstance(value, list):
        if known is None:
            return tuple(map(equality_key, value))
        if id(value) not in known:
            known[id(value)] = tuple([equality_key(item, known) for item in value])
        return known[id(value)]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # Text is hashed with a secret, so no sender can make many values collide.
    return repr(value)
