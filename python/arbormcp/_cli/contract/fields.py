"""The named fields of two versions of a schema, side by side."""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from .inclusion import ITEMS, MAX_STEPS, OTHERS, Path
from .schemas import NOTHING, Incomparable, Schema


class Field(NamedTuple):
    """The schemas that describe one place in a value: none, if it is undeclared."""

    path: Path
    old: list[Schema]
    new: list[Schema]
    # Whether its object names any field now, or has become a free mapping.
    is_in_record: bool = True


def paired_fields(old: Schema, new: Schema) -> Iterator[Field]:
    """Each place that either declares, by its shortest path, outermost first."""
    seen: set[Hashable] = set()
    pending = deque([Field((), _branches([old]), _branches([new]))])
    while pending:
        field = pending.popleft()
        yield field
        key = _identity(field.old), _identity(field.new)
        if key in seen or not (field.old and field.new):
            continue
        seen.add(key)
        if len(seen) > MAX_STEPS:
            raise Incomparable(f"comparing it takes over {MAX_STEPS:,} steps")
        before, after = _children(field.old), _children(field.new)
        is_record = not field.path or any(one.get("properties") for one in field.new)
        for step in before | after:
            olds = _branches(before.get(step, []))
            news = _branches(after.get(step, []))
            if isinstance(step, str):
                pending.append(Field((*field.path, step), olds, news, is_record))
            elif olds and news:
                pending.append(Field((*field.path, *step), olds, news, is_record))


def notes(schemas: list[Schema], keyword: str) -> list[Any]:
    """The descriptions or the defaults of a place."""
    return [schema[keyword] for schema in schemas if keyword in schema]


def _identity(schemas: list[Schema]) -> Hashable:
    """Of the schemas that have children, so that a shared type is visited once."""
    return frozenset(id(schema) for schema in schemas if _children([schema]))


def _branches(schemas: list[Schema]) -> list[Schema]:
    """The schemas, with all that they refer to or combine."""
    found: dict[int, Schema] = {}
    pending = deque(schemas)
    while pending:
        schema = pending.popleft()
        if id(schema) in found or schema is NOTHING:
            continue
        found[id(schema)] = schema
        if "$ref" in schema:
            pending.append(schema["$ref"])
        for keyword in ("allOf", "anyOf", "oneOf"):
            pending += schema.get(keyword, ())
    return list(found.values())


def _children(schemas: list[Schema]) -> dict[str | Path, list[Schema]]:
    """By the name of a property, or by a tuple for a place that has no name."""
    children: dict[str | Path, list[Schema]] = {}
    for schema in schemas:
        for name, child in schema.get("properties", {}).items():
            children.setdefault(name, []).append(child)
        for index, child in enumerate(schema.get("prefixItems", ())):
            children.setdefault((f"[{index}]",), []).append(child)
        for keyword, step in ("items", ITEMS), ("additionalProperties", OTHERS):
            if keyword in schema:
                children.setdefault((step,), []).append(schema[keyword])
    return children
