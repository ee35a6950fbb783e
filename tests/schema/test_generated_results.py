"""Over generated types and values: a result fits its schema, with no key outside it."""

import json
import random
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import Field

from arbormcp._declare.results import Output
from arbormcp._wire.revisions import NEWEST, NEWEST_LEGACY
from tests.support.record_kinds import KINDS, SECRET, Hidden, Masked, record
from tests.support.sample_types import Colour, returning

# A type, a value of it, and what must be sent.
LEAVES = [
    (int, 7, 7),
    (str, "é", "é"),
    (bool, True, True),
    (float, 1.5, 1.5),
    (Decimal, Decimal("1.10"), "1.10"),
    (date, date(2030, 1, 2), "2030-01-02"),
    (Colour, Colour.RED, "red"),
    (Literal["a", "b"], "b", "b"),
    (Masked, SECRET, "4242"),
]
# pydantic knows nothing of the other two.
IN_PYDANTIC = [kind for kind in KINDS if kind not in ("struct", "attrs")]


def generated(rng, depth, kinds):
    form = rng.randrange(8) if depth else 0
    if form == 0:
        return rng.choice(LEAVES)
    if form > 4:
        return generated_record(rng, depth, kinds)
    hint, value, sent = generated(rng, depth - 1, kinds)
    if form == 1:
        return list[hint], [value, value], [sent, sent]
    if form == 2:
        return dict[int, hint], {1: value}, {"1": sent}
    if form == 3:
        return tuple[hint, hint | None], (value, None), [sent, None]
    other = generated_record(rng, 1, kinds)[0]
    return rng.choice([hint | other, other | hint]), value, sent


def generated_record(rng, depth, kinds):
    kind = rng.choice(kinds)
    if kind in ("model", "pydantic dataclass"):
        kinds = IN_PYDANTIC
    fields, values, sent = {}, {}, {}
    for _ in range(rng.randrange(1, 4)):
        name = key = f"f{rng.randrange(10**6)}"
        hint, values[name], item = generated(rng, depth - 1, kinds)
        if rng.random() < 0.2:
            key = name.upper()
            hint = Annotated[hint, Field(serialization_alias=key)]
        fields[name], sent[key] = hint, item
    if rng.random() < 0.3:
        fields["hidden"], values["hidden"] = Hidden, SECRET
    declared = actual = record(kind, fields)
    if rng.random() < 0.5:
        actual = record(kind, {"extra": str}, declared)
        values["extra"] = SECRET
    return declared, actual(**values), sent


def closed(schema):
    """The schema, forbidding every key that it does not list."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    if "properties" in schema:
        schema["additionalProperties"] = False
    return schema


@pytest.mark.parametrize("seed", range(6))
def test_a_result_is_what_its_type_and_its_schema_say(seed):
    rng = random.Random(seed)
    for _ in range(40):
        hint, value, expected = generated(rng, 3, KINDS)
        hint, value, expected = list[hint], [value], [expected]
        output = Output(returning(hint))
        for revision in (NEWEST, NEWEST_LEGACY):
            result = json.loads(output.render(value, revision))
            validator = Draft202012Validator(closed(output.schema(revision)))
            validator.validate(result["structuredContent"])
            assert json.loads(result["content"][0]["text"]) == expected, hint
