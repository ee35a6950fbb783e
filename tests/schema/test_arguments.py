"""What arguments are taken, repaired and refused."""

import random
from dataclasses import InitVar, dataclass, field
from datetime import date
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

import annotated_types
import msgspec
import pydantic
import pytest
from msgspec import Meta
from pydantic import Field

from arbormcp._declare.arguments import Arguments
from arbormcp._schema.hints import Typed
from arbormcp._wire.errors import ArgumentError
from tests.support.argument_cases import (
    REFUSED,
    REPAIRED,
    VALID,
    Offer,
)
from tests.support.sample_types import (
    Colour,
    Drawing,
    Json,
    Person,
    Query,
    call,
    refusal,
    taking,
)


@pytest.mark.parametrize(("annotation", "sent", "expected"), VALID, ids=str)
def test_valid_values_need_no_repair_and_get_none(annotation, sent, expected):
    for repair in (False, True):
        assert repr(call(taking(annotation), {"x": sent}, repair=repair)) == repr(
            {"x": expected}
        )


@pytest.mark.parametrize(("annotation", "sent", "expected"), VALID, ids=str)
def test_repairing_one_argument_leaves_a_valid_one_alone(annotation, sent, expected):
    def function(x: annotation, n: int): ...

    assert repr(call(function, {"x": sent, "n": "1"})) == repr({"x": expected, "n": 1})


@pytest.mark.parametrize(("annotation", "sent", "expected"), REPAIRED, ids=str)
def test_repair_follows_the_declared_type_unless_turned_off(annotation, sent, expected):
    assert repr(call(taking(annotation), {"x": sent})) == repr({"x": expected})
    assert "- x" in refusal(taking(annotation), {"x": sent}, repair=False)


@pytest.mark.parametrize(
    ("annotation", "sent", "message"), REFUSED, ids=lambda value: str(value)[:40]
)
def test_what_would_take_a_guess_is_refused(annotation, sent, message):
    assert message in refusal(taking(annotation), {"x": sent})


@pytest.mark.parametrize("hint", [Any, dict, dict[str, Any], dict[str, list]])
def test_an_untyped_argument_gets_plain_floats_after_a_repair(hint):
    sent = b'{"x": {"a": [0.10000000000000001]}}'
    repaired = Arguments(taking(hint)).recover(sent, repair=True, ignore=frozenset())
    assert msgspec.json.encode(repaired) == b'{"x":{"a":[0.1]}}'


def test_digits_beyond_a_float_are_kept():
    assert call(taking(Decimal), b'{"x": 12345678901234567890.12}')["x"] == Decimal(
        "12345678901234567890.12"
    )
    assert str(
        call(taking(Offer), b'{"x": {"price": 12345678901234567.891}}')["x"].price
    ).endswith("567.891")
    assert call(taking(int), b'{"x": 9007199254740993.0}') == {"x": 9007199254740993}
    assert "fraction" in refusal(taking(int), b'{"x": 1.00000000000000000001}')
    assert "out of range" in refusal(taking(Any), b'{"x": 1e999}')


@pytest.mark.parametrize("spell", [repr, "{:.17g}".format, "{:.25e}".format])
def test_a_long_number_is_the_same_float_and_the_same_decimal_after_a_repair(spell):
    def function(x: list[float], exact: list[Decimal], n: int): ...

    chance = random.Random(1)
    texts = [spell(chance.random() * 10.0**power) for power in range(-300, 300, 3)]
    numbers = ",".join(texts)
    got = call(function, f'{{"x":[{numbers}],"exact":[{numbers}],"n":"1"}}'.encode())
    assert got["x"] == list(map(float, texts))
    assert got["exact"] == list(map(Decimal, texts))


def test_null_means_the_default_only_where_none_is_not_a_value():
    assert call(taking(int, 10), {"x": None}) == {"x": 10}
    assert call(taking(int | None, 10), {"x": None}) == {"x": None}
    assert call(taking(int, 10), {"x": "null"}) == {"x": 10}
    assert call(taking(int, 10), b"null") == {"x": 10}


def test_a_misspelt_key_is_refused_unless_ignored():
    def delete(dry_run: bool = False): ...

    assert "dryRun: unknown key; did you mean 'dry_run'?" in refusal(
        delete, {"dryRun": True}
    )
    assert "the keys are dry_run" in refusal(delete, {"sessionId": 1})
    ignore = frozenset({"sessionId", "dry_run"})
    assert call(delete, {"sessionId": 1, "dry_run": True}, ignore=ignore) == {
        "dry_run": True
    }


def test_one_text_has_every_fault():
    def function(a: int, b: list[int], c: Query, d: str): ...

    text = refusal(
        function, {"a": [], "b": ["x"] * 100_000, "c": {"text": 1.5, "tgs": []}, "e": 0}
    )
    for path in (
        "a:",
        "b[0]:",
        "b[9]:",
        "c.text:",
        "c.tgs:",
        "d: is required",
        "e: unknown",
    ):
        assert f"- {path}" in text
    assert len(text) < 1500


def test_the_text_is_bounded_whatever_is_sent():
    keys = {f"{n}\n" + "k" * 10_000: 1 for n in range(200)}
    text = refusal(taking(list[Query]), {"x": [keys] * 3} | keys)
    assert len(text) < 10_000
    assert all(line.startswith("- ") for line in text.splitlines()[1:])
    assert "deep" in refusal(taking(Json), b'{"x":' + b"[" * 900 + b"]" * 900 + b"}")
    assert "deep" in refusal(taking(list), {"x": "[" * 100_000})


class Login(pydantic.BaseModel):
    token: str

    @pydantic.field_validator("token")
    @classmethod
    def known(cls, token):
        raise ValueError(f"{token!r} is not a known token")


@dataclass
class Span:
    name: str

    def __post_init__(self):
        raise ValueError(f"no span is called {self.name}")


@pytest.mark.parametrize(
    ("annotation", "sent"),
    [
        *(
            (kind, "hunter2")
            for kind in (
                int,
                Colour,
                UUID,
                date,
                IPv4Address,
                Decimal,
                pydantic.HttpUrl,
            )
        ),
        (Annotated[str, Meta(pattern="^a")], "hunter2"),
        (Login, {"token": "hunter2"}),
        (Login, {"token": "hunter2" * 1000}),
        (Span, {"name": "hunter2"}),
        (Drawing, {"shape": {"kind": "hunter2"}}),
        (Query, {"text": "a", "password": "hunter2"}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_do_not_repeat_values(annotation, sent):
    assert "hunter2" not in refusal(taking(annotation), {"x": sent})


def test_validators_keep_their_words():
    assert "x.token: Value error, '...' is not a known token" in refusal(
        taking(Login), {"x": {"token": "abcd"}}
    )


def test_a_recursive_union_reads_each_value_a_fixed_number_of_times():
    reads = []
    counted = Annotated[int, annotated_types.Predicate(lambda n: not reads.append(n))]

    @dataclass
    class Add:
        left: "Add | Negate | counted"
        right: int

    @dataclass
    class Negate:
        left: "Add | Negate | counted"

    sent = "1"
    for _ in range(40):
        sent = {"left": sent}
    assert isinstance(call(taking(Add | Negate), {"x": sent})["x"], Negate)
    assert len(reads) <= 4


def test_defaults_are_not_shared_between_calls():
    marker = object()

    def function(
        a: list[list[int]] = [[]],  # noqa: B006
        b: Query = Query("a"),  # noqa: B008
        c=marker,
        d: list = Field([]),  # noqa: B008
    ): ...

    arguments = Arguments(function)
    first = call(arguments, {})
    first["a"][0].append(1), first["b"].tags.append("x"), first["d"].append(1)
    assert call(arguments, {}) == {"a": [[]], "b": Query("a"), "c": marker, "d": []}


def test_pydantic_fields_give_defaults_limits_and_aliases():
    def function(
        start: Annotated[str, Field(alias="from")],
        size: int = Field(default=1, ge=0),
        need: int = Field(description="Needed."),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
    ): ...

    assert call(function, {"from": "a", "need": 2}) == {
        "start": "a",
        "size": 1,
        "need": 2,
        "tags": [],
    }
    text = refusal(function, {"size": -1})
    assert all(
        part in text
        for part in (
            "from: is required",
            "size: must be at least 0",
            "need: is required",
        )
    )


def test_awkward_parameter_names():
    def function(
        self: int,
        json: int,
        _x: int,
        schema: int,
        cls: int,
        größe: int,
        __dict__: int = 0,
    ): ...

    sent = dict.fromkeys(
        ["self", "json", "_x", "schema", "cls", "größe", "__dict__"], 1
    )
    assert call(function, sent) == sent


def test_dataclass_fields_that_init_does_not_take():
    @dataclass
    class Account:
        secret: InitVar[str]
        size: int = field(init=False)

        def __post_init__(self, secret):
            self.size = len(secret)

    assert call(taking(Account), {"x": {"secret": "abc"}})["x"].size == 3
    assert "x.size: unknown key" in refusal(
        taking(Account), {"x": {"secret": "a", "size": 9}}
    )


def test_pydantic_settings_are_honoured():
    class Open(pydantic.BaseModel, extra="allow", strict=True):
        day: date

    assert call(taking(Open), {"x": {"day": "2030-01-02", "b": 1}}) == {
        "x": Open(day=date(2030, 1, 2), b=1)
    }


def test_a_before_validator_sees_what_the_schema_would_refuse():
    class Search(pydantic.BaseModel):
        tags: Annotated[
            list[str],
            pydantic.BeforeValidator(lambda v: v.split(",") if type(v) is str else v),
        ]
        limit: int = 1

    assert call(taking(Search), {"x": {"tags": "a,b"}})["x"].tags == ["a", "b"]
    assert "x.limit" in refusal(taking(Search), {"x": {"tags": [], "limit": True}})
    assert "x.tags" in refusal(taking(Search), {"x": {"tags": 5}})
    assert "arbormcp" not in str(Arguments(taking(Search)).schema)


def test_text_arguments_are_read_as_people_type_them():
    def prompt(
        n: int,
        name: str,
        colour: Colour,
        loud: bool | None,
        tags: list[str],
        limit: int = 3,
    ): ...

    sent = {
        "n": " 7",
        "name": "007",
        "colour": "Red ",
        "loud": "1",
        "tags": '["a"]',
        "limit": "",
    }
    expected = {
        "n": 7,
        "name": "007",
        "colour": Colour.RED,
        "loud": True,
        "tags": ["a"],
        "limit": 3,
    }
    assert (
        Arguments(prompt).from_text(sent | {"extra": ""}, ignore=frozenset({"extra"}))
        == expected
    )
    with pytest.raises(ArgumentError, match="n: expected integer"):
        Arguments(prompt).from_text(sent | {"n": "seven"})


def test_typed_takes_text_and_python_objects_alike():
    @dataclass
    class Config:
        port: int
        path: Path
        since: date
        owner: Person
        queries: tuple[Query, ...]
        colour: Colour
        debug: bool = False

    day = date(2030, 1, 2)
    expected = Config(
        80, Path("a"), day, Person(name="a", born=day), (Query("a"),), Colour.RED, True
    )
    typed = Typed(Config, "config")
    sent = vars(expected) | {
        "port": "80",
        "owner": {"name": "a", "born": day},
        "debug": "yes",
    }
    assert typed.convert(sent) == typed.convert(expected) == expected
    with pytest.raises(
        ArgumentError,
        match=r"Invalid values:\n- prot: unknown key; did you mean 'port'",
    ):
        typed.convert(sent | {"prot": 1})
