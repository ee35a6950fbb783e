"""The changes to a tool's input or output schema, in words."""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from .fields import Field, notes, paired_fields
from .inclusion import OTHERS, Gap, Path, gaps
from .schemas import NOTES, Incomparable, frozen, link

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
_MALFORMED = ArithmeticError, AttributeError, LookupError, TypeError, ValueError


class Change(NamedTuple):
    """One difference between two contracts, and what it means for callers."""

    verdict: Verdict
    text: str


def schema_changes(
    side: Side, old: Any, new: Any, declared_only: bool = False
) -> list[Change]:
    """A change that cannot be shown to be safe counts as a break."""
    try:
        if frozen(old) == frozen(new):
            return []
        return list(dict.fromkeys(_changes(side, old, new, declared_only)))
    except Incomparable as error:
        reason = str(error)
    except RecursionError:
        reason = "it is nested too deeply"
    except _MALFORMED:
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
    fields = list(paired_fields(before, after))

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
        old, new = notes(field.old, keyword), notes(field.new, keyword)
        if set(map(frozen, old)) != set(map(frozen, new)):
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
