"""Unions of records, which msgspec reads by their tags, and checks without them."""

import json
import random
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

import pydantic
import pytest

from arbormcp._declare.results import Output
from arbormcp._wire.errors import ArgumentError, ResultError
from arbormcp._wire.revisions import NEWEST
from tests.support.sample_types import (
    Cat,
    Circle,
    Dog,
    Square,
    call,
    refusal,
    returning,
    taking,
)


@dataclass
class Opened:
    kind: Literal["opened", "reopened"]
    labels: list[str] = field(default_factory=list)


@dataclass
class Closed:
    day: date
    kind: Literal["closed"] = "closed"


@dataclass
class Locked:
    kind: Literal["closed", "locked"]
    day: date | None = None


class Done(pydantic.BaseModel):
    count: int


class Failed(pydantic.BaseModel):
    reason: str


def sent(hint, value):
    result = Output(returning(hint)).render(value, NEWEST)
    return json.loads(result)["structuredContent"]


def test_each_item_becomes_the_member_of_its_tag():
    items = [
        {"labels": ["a"], "kind": "reopened"},
        {"kind": "opened"},
        None,
        {"kind": "closed", "day": "2030-01-02"},
    ]
    assert call(taking(list[Opened | Closed | None]), {"x": items})["x"] == [
        Opened("reopened", ["a"]),
        Opened("opened"),
        None,
        Closed(date(2030, 1, 2)),
    ]


def test_a_tag_does_not_admit_the_keys_of_another_member():
    item = {"kind": "circle", "radius": 1, "side": 2}
    assert "side" in refusal(taking(Circle | Square), {"x": item})


@pytest.mark.parametrize(
    "hint",
    [Opened | Closed, Locked | Closed | Opened, Circle | Square | None, Cat | Dog],
)
def test_the_quick_reader_takes_only_what_the_careful_one_does(hint):
    """`call` compares the two."""
    rng, function, taken = random.Random(1), taking(hint), 0
    choices = {
        "kind": ["opened", "reopened", "closed", "locked", "circle", "square", None],
        "type": ["Cat", "Dog"],
        "day": ["2030-01-02", 5],
        "labels": [[], ["a"]],
        "radius": [1, "wide"],
        "side": [1.5],
        "name": ["Rex"],
        "livesLeft": [9, 10],
    }
    for _ in range(300):
        keys = [rng.choice(["kind", "type"]), rng.choice(list(choices))]
        item = {key: rng.choice(choices[key]) for key in rng.sample(keys, 2)}
        try:
            call(function, {"x": item})
        except ArgumentError:
            continue
        taken += 1
    assert taken


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (Done | Failed, Failed(reason="a"), Failed.model_construct(reason=1)),
        (Done | Failed, Done(count=1), None),
        (
            Circle | Square,
            Square(kind="square", side=1),
            Square.model_construct(kind="circle", side=1),
        ),
    ],
)
def test_a_result_has_to_fit_one_member(hint, good, bad):
    assert sent(list[hint], [good]) == [good.model_dump()]
    with pytest.raises(ResultError, match=r"\[1\]"):
        sent(list[hint], [good, bad])


@pytest.mark.parametrize("tag", [2**63, 2**70, -(2**63) - 1])
@pytest.mark.parametrize("base", [dataclass, pydantic.dataclasses.dataclass])
def test_a_tag_beyond_64_bits(tag, base):
    @base
    class Large:
        kind: Literal[tag]

    @base
    class Small:
        kind: Literal[1]

    function, output = taking(Large | Small), Output(returning(Large | Small))
    for value in Large(tag), Small(1):
        assert call(function, {"x": {"kind": value.kind}}) == {"x": value}
        assert b'{"kind":%d}' % value.kind in output.render(value, NEWEST)
    assert f"expected {tag} or 1" in refusal(function, {"x": {"kind": 2}})
