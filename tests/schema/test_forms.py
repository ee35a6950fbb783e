from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID

import pydantic
import pytest
from msgspec import Meta

from arbormcp._schema.forms import form_for
from arbormcp._wire.errors import ArgumentError, DefinitionError, RPCError
from arbormcp._wire.revisions import NEWEST, REVISIONS
from tests.support.sample_types import (
    Address,
    Box,
    Colour,
    Dog,
    Level,
    Movie,
    Query,
    Tree,
)

JUNE = REVISIONS["2025-06-18"]


@dataclass
class Order:
    code: Annotated[
        str, Meta(pattern="^[A-Z]+$", max_length=4, description="The code.")
    ]
    day: date
    price: Decimal = Decimal("1.50")
    level: Level = Level.LOW
    rush: bool = False
    id: UUID | None = None


@dataclass
class Paint:
    colours: set[Colour] = field(default_factory=set)


def test_a_form_uses_only_the_keywords_that_forms_have():
    assert form_for(Order).schema(NEWEST) == {
        "type": "object",
        "properties": {
            "code": {"type": "string", "description": "The code.", "maxLength": 4},
            "day": {"type": "string", "format": "date"},
            "price": {"type": "string", "default": "1.50"},
            "level": {"type": "string", "enum": ["1", "2"], "default": "1"},
            "rush": {"type": "boolean", "default": False},
            "id": {"type": "string"},
        },
        "required": ["code", "day"],
    }
    assert [
        name
        for name, one in form_for(Order).schema(JUNE)["properties"].items()
        if "default" in one
    ] == ["rush"]


def test_the_answer_is_held_to_the_whole_type():
    answer = {"code": "AB", "day": "2030-01-02", "level": "2", "id": "", "unasked": 1}
    assert form_for(Order).parse(answer) == Order(
        "AB", date(2030, 1, 2), level=Level.HIGH
    )
    with pytest.raises(ArgumentError, match="code: must match"):
        form_for(Order).parse(answer | {"code": "ab"})


@pytest.mark.parametrize(
    ("shape", "answer", "expected"),
    [
        (bool, {"value": False}, False),
        (float, {"value": 2}, 2.0),
        (Literal["a", "b"], {"value": "b"}, "b"),
        (Colour, {"value": "red"}, Colour.RED),
        (Movie, {"title": "a", "year": 1.0}, {"title": "a", "year": 1}),
        (Address, {"city": "Oslo", "zipCode": 1}, Address(city="Oslo", zipCode=1)),
        (Dog, {"name": "a", "type": "Dog"}, Dog("a")),
    ],
)
def test_shapes(shape, answer, expected):
    form = form_for(shape)
    assert form.schema(JUNE)["properties"].keys() == answer.keys()
    assert form.parse(answer) == expected
    with pytest.raises(ArgumentError, match="is required"):
        form.parse(None)


def test_no_shape_asks_only_for_consent():
    assert form_for(None).schema(JUNE) == {"type": "object", "properties": {}}
    assert form_for(None).parse({"a": 1}) is None


def test_choices_keep_their_order_through_the_cache():
    assert form_for(Order) is form_for(Order)
    for shape, values in (
        (Literal["a", "b"], ["a", "b"]),
        (Literal["b", "a"], ["b", "a"]),
    ):
        assert form_for(shape).schema(NEWEST)["properties"]["value"]["enum"] == values


def test_multiple_choice_needs_a_revision_that_has_it():
    colours = {"type": "array", "items": {"type": "string", "enum": ["red", "green"]}}
    assert form_for(Paint).schema(NEWEST)["properties"] == {"colours": colours}
    assert form_for(Paint).parse({"colours": ["red"]}) == Paint({Colour.RED})
    with pytest.raises(RPCError, match="'colours' is a multiple choice") as caught:
        form_for(Paint).schema(JUNE)
    assert caught.value.code == -32021


def test_a_raw_schema_is_untouched_and_checked():
    titled = [{"const": "a", "title": "A"}, {"const": "b", "title": "B"}]
    fields = {
        "n": {"type": "integer", "default": 3},
        "one": {"type": "string", "oneOf": titled},
        "many": {"type": "array", "items": {"anyOf": titled}},
    }
    form = form_for(
        schema := {"type": "object", "properties": fields, "required": ["one"]}
    )
    assert form.schema(NEWEST) == schema
    assert form.parse({"one": "b", "many": ["a"]}) == {"one": "b", "many": ["a"]}
    with pytest.raises(
        ArgumentError, match=r"(?s)n: expected integer.*one: is required.*many\[0\]"
    ):
        form.parse({"n": True, "many": ["c"]})


@pytest.mark.parametrize(
    "shape",
    [
        Query,
        Tree,
        Box[Order],
        dict,
        list[int],
        complex,
        {"type": "object"},
        pydantic.create_model("M", a=(Address, ...)),
    ],
    ids=str,
)
def test_what_is_not_flat_is_a_mistake(shape):
    with pytest.raises(DefinitionError):
        form_for(shape)
