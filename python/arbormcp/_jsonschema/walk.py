"""Which keywords hold subschemas, ways to visit those, and equality of JSON values."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

Schema = dict[str, Any]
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
_NAMED = HOLDS_MAP | {"$defs", "definitions", "dependencies"}


def subschemas(schema: Schema) -> Iterator[tuple[Path, Schema]]:
    """The direct subschemas, each with its path, such as `("properties", "id")`.

    Boolean schemas are skipped, as is a keyword whose value has the wrong form.
    """
    for keyword, value in schema.items():
        parts: Any = ()
        if keyword in _NAMED and isinstance(value, dict):
            parts = value.items()
        elif keyword in _UNNAMED and isinstance(value, list):
            parts = enumerate(value)
        elif keyword in _UNNAMED and isinstance(value, dict):
            yield (keyword,), value
        for step, part in parts:
            if isinstance(part, dict):
                yield (keyword, step), part


def map_subschemas(schema: Schema, change: Callable[[Schema], Any]) -> Schema:
    """A copy in which each of `subschemas` is replaced by what `change` makes of it."""
    copy: dict[Any, Any] = dict(schema)
    for (keyword, *steps), part in subschemas(schema):
        if not steps:
            copy[keyword] = change(part)
            continue
        if copy[keyword] is schema[str(keyword)]:
            copy[keyword] = copy[keyword].copy()
        copy[keyword][steps[0]] = change(part)
    return copy


def equality_key(value: Any) -> Hashable:
    """A key that is equal for values that are equal in JSON: 1 is 1.0, and not true."""
    if isinstance(value, dict):
        return frozenset((key, equality_key(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(equality_key, value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # Text is hashed with a secret, so no sender can make many values collide.
    return repr(value)
