"""The changes to a tool's input or output schema, in words."""

import json
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any, Literal, NamedTuple

from arbormcp._jsonschema.walk import COMBINATIONS, Schema, equality_key

from .schemas import NOTES, NOTHING, Incomparable, link
from .subschema import ITEMS, MAX_STEPS, OTHERS, Gap, Path, gaps

Verdict = Literal["breaks", "warning", "ok"]
Side = Literal["argument", "result"]

_WORDING: dict[Side, dict[str, str]] = {
    "argument": {
        "value": "can no longer be {}",
        "rule": "must now satisfy {}",
        "required": "is now required",
        "forbidden": "is no longer accepted",
        "undeclared": "is new, and any value was accepted under this name before "
        "(--declared-only assumes that no caller sent one)",
        "unproved": 'has a changed "{}", which cannot be shown to accept as much',
    },
    "result": {
        "value": "may now be {}",
        "rule": "may no longer satisfy {}",
        "required": "may now be missing",
        "forbidden": "is new, and the saved schema forbids it",
        "undeclared": "is no longer declared",
        "unproved": 'has a changed "{}", which cannot be shown to promise as much',
    },
}
_CONJUNCTIONS = {"value": " or "}
# What a schema that breaks the rules of JSON Schema makes the comparison raise.
MALFORMED = ArithmeticError, AttributeError, LookupError, TypeError, ValueError


class Change(NamedTuple):
    """One difference between two contracts, and what it means for callers."""

    verdict: Verdict
    text: str


class Field(NamedTuple):
    """The schemas that describe one place in a value: none, if it is undeclared."""

    path: Path
    old: list[Schema]
    new: list[Schema]
    # Whether its object names any field now, or has become a free mapping.
    is_in_record: bool = True


def schema_changes(
    side: Side, old: Any, new: Any, declared_only: bool = False
) -> list[Change]:
    """A change that cannot be shown to be safe counts as a break."""
    try:
        if equality_key(old) == equality_key(new):
            return []
        return list(dict.fromkeys(_changes(side, old, new, declared_only)))
    except Incomparable as error:
        reason = str(error)
    except RecursionError:
        reason = "it is nested too deeply"
    except MALFORMED:
        reason = "it is not valid JSON Schema"
    text = f"the {side} schema changed and cannot be compared, since {reason}"
    return [Change("breaks", text)]


def difference(what: str, old: Any, new: Any) -> str:
    """Both versions in full, so that the reader can judge the change."""
    return f"{what} changed from {_quoted(old)} to {_quoted(new)}"


def _changes(side: Side, old: Any, new: Any, declared_only: bool) -> Iterator[Change]:
    before, after = link(old), link(new)
    # Callers write arguments by the old schema, and read results by it.
    if side == "argument":
        found = gaps(before, after, declared_only=declared_only)
    else:
        found = gaps(after, before)
    fields = list(_paired_fields(before, after))

    lost = dict.fromkeys(field.path for field in fields if _is_lost(side, field))
    for path in lost:
        yield Change("breaks", f"{_place(side, path)} was removed")
    found = [gap for gap in found if gap.path not in lost]
    yield from _breaks(side, found)

    broken = {gap.path for gap in found}
    for field in fields:
        if field.old and field.new:
            yield from _reworded(side, field)
        elif field.new and field.path not in broken:
            yield Change("ok", f"{_place(side, field.path)} was added")


def _is_lost(side: Side, field: Field) -> bool:
    """An argument that is still accepted is lost all the same if nothing reads it."""
    if field.new or not field.old:
        return False
    return side == "result" or field.is_in_record


def _breaks(side: Side, found: list[Gap]) -> Iterator[Change]:
    """One line for each place and reason."""
    required = {gap.path for gap in found if gap.reason == "required"}
    details: dict[tuple[Path, str], list[str]] = {}
    for gap in found:
        if gap.reason != "undeclared" or gap.path not in required:
            details.setdefault((gap.path, gap.reason), []).append(gap.detail)
    for (path, reason), texts in details.items():
        detail = _CONJUNCTIONS.get(reason, " and ").join(texts)
        wording = _WORDING[side][reason].format(detail)
        yield Change("breaks", f"{_place(side, path)} {wording}")


def _reworded(side: Side, field: Field) -> Iterator[Change]:
    for keyword in NOTES:
        old, new = _notes(field.old, keyword), _notes(field.new, keyword)
        if set(map(equality_key, old)) != set(map(equality_key, new)):
            what = f"the {keyword} of {_place(side, field.path)}"
            yield Change("warning", difference(what, _alone(old), _alone(new)))


def _alone(values: list[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    return values or None


def _quoted(value: Any) -> str:
    if value is None:
        return "none"
    return json.dumps(value, ensure_ascii=False)


def _place(side: Side, path: Path) -> str:
    if path == (OTHERS,):
        return f"an undeclared {side} key"
    name = ".".join(path).replace(".[", "[")
    if side == "argument" and path:
        return f"the argument {name!r}"
    if path:
        return f"the result field {name!r}"
    return f"the {side} schema's root"


def _paired_fields(old: Schema, new: Schema) -> Iterator[Field]:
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


def _notes(schemas: list[Schema], keyword: str) -> list[Any]:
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
        for keyword in COMBINATIONS:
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
