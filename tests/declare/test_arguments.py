from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NewType, TypedDict
from uuid import UUID

import annotated_types
import msgspec
import pydantic
import pytest
from msgspec import Meta
from pydantic import Field
from typing_extensions import TypeAliasType

from arbormcp._declare.arguments import Arguments
from arbormcp._schema.hints import Typed
from arbormcp._wire.errors import ArgumentError
from tests.declare.samples import (
    Address,
    Box,
    Cat,
    Circle,
    Colour,
    Dog,
    Drawing,
    Json,
    Labelled,
    Level,
    Movie,
    Person,
    Point,
    Query,
    Row,
    Square,
    T,
    Tree,
    Upload,
    call,
    refusal,
    taking,
)

ID = "12345678-1234-5678-1234-567812345678"
Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))
Odd = TypedDict("Odd", {"a-b": int, 'say "hi"': str, "__dict__": int})
SQUARE = {"kind": "square", "side": 2}


class Offer(pydantic.BaseModel):
    price: Decimal
    stock: dict[int, str] = {}
    ceiling: float = float("inf")
    day: date = date(2030, 1, 2)

    @pydantic.field_serializer("day")
    def as_number(self, day):
        return day.toordinal()


VALID = [
    (
        Offer,
        {"price": "1.5", "stock": {"1": "a"}, "ceiling": 2},
        Offer(price="1.5", stock={1: "a"}, ceiling=2),
    ),
    (pydantic.JsonValue, {"a": [1]}, {"a": [1]}),
    (Annotated[float, Field(le=float("inf"))], 1, 1.0),
    (int, 10**30, 10**30),
    (int, 5.0, 5),
    (int, 1e22, 10**22),
    (float, 5, 5.0),
    (int | float, 5.0, 5.0),
    (float | int, 5, 5),
    (str | None, "[1,2]", "[1,2]"),
    (str | None, "null", "null"),
    (int | str, "5", "5"),
    (list[int] | str, "[1]", "[1]"),
    (Query | str, '{"text":"a"}', '{"text":"a"}'),
    (Any, '{"a": 1}', '{"a": 1}'),
    (dict, {"a": "1"}, {"a": "1"}),
    (Literal["a", 1, True, None], True, True),
    (Literal[0.5, 1.5], 1.5, 1.5),
    (Literal[1, 2], 2.0, 2),
    (Literal[Colour.RED], "red", Colour.RED),
    (Colour | None, "green", Colour.GREEN),
    (Colour | str, "blue", "blue"),
    (list[Level], [2], [Level.HIGH]),
    (date, "2030-01-02", date(2030, 1, 2)),
    (datetime, "2030-01-02T03:04:05Z", datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC)),
    (time, "03:04:05", time(3, 4, 5)),
    (timedelta, "PT1H", timedelta(hours=1)),
    (str | datetime, "2030-01-02T03:04:05", "2030-01-02T03:04:05"),
    (datetime | str, "2030-01-02T03:04:05", datetime(2030, 1, 2, 3, 4, 5)),
    (datetime | str, "soon", "soon"),
    (UUID, ID, UUID(ID)),
    (Decimal, "1.10", Decimal("1.10")),
    (Decimal, 0.1, Decimal("0.1")),
    (Annotated[Decimal, Field(ge=0.5, decimal_places=2)], "0.50", Decimal("0.50")),
    (Annotated[Decimal, Field(ge=0.1)], 0.1, Decimal("0.1")),
    (Path | str, "a/b", Path("a/b")),
    (bytes, "aGk=", b"hi"),
    (IPv4Address, "192.0.2.1", IPv4Address("192.0.2.1")),
    (set[int], [1, 1], {1}),
    (tuple[int, str], [1, "a"], (1, "a")),
    (tuple[int, ...], [1, 2], (1, 2)),
    (tuple[()], [], ()),
    (deque[int], [1], deque([1])),
    (Sequence[Path], ["a"], [Path("a")]),
    (Mapping[int, Colour], {"1": "red"}, {1: Colour.RED}),
    (dict[Level, int], {"2": 3}, {Level.HIGH: 3}),
    (NewType("Id", int), 1, 1),
    (Pair[date], ["2030-01-02"] * 2, (date(2030, 1, 2),) * 2),
    (Json, {"a": [1, {"b": "c"}]}, {"a": [1, {"b": "c"}]}),
    (Query, {"text": "a"}, Query("a")),
    (Query | Upload, {"path": "a"}, Upload(Path("a"))),
    (Movie, {"title": "a"}, {"title": "a"}),
    (
        Odd,
        {"a-b": 1, 'say "hi"': "", "__dict__": 2},
        {"a-b": 1, 'say "hi"': "", "__dict__": 2},
    ),
    (Point, [1], Point(1)),
    (Row, [1, "a"], Row(1, "a")),
    (Cat | Dog, {"type": "Cat", "livesLeft": 3}, Cat(3)),
    (Box[Colour], {"item": "red"}, Box(Colour.RED)),
    (Labelled[Path], {"item": 1, "label": "a"}, Labelled(1, Path("a"))),
    (Tree, {"value": 1, "children": [{"value": 2}]}, Tree(1, [Tree(2)])),
    (Address, {"city": "Oslo", "zipCode": 5.0}, Address(city="Oslo", zipCode=5)),
    (
        Person,
        {"name": "a", "friend": {"name": "b"}},
        Person(name="a", friend=Person(name="b")),
    ),
    (list[Circle | Square], [SQUARE], [Square(**SQUARE)]),
    (
        Drawing,
        {"shape": SQUARE, "counts": {"red": 1}},
        Drawing(shape=SQUARE, counts={"red": 1}),
    ),
    (
        pydantic.HttpUrl,
        "https://example.com/",
        pydantic.HttpUrl("https://example.com/"),
    ),
    (
        Annotated[str, pydantic.StringConstraints(to_upper=True, max_length=2)],
        "ab",
        "AB",
    ),
    (Annotated[int, pydantic.AfterValidator(abs)], -1, 1),
    (Annotated[float, Meta(multiple_of=0.1)], 0.3, 0.3),
    (Annotated[int | None, Field(ge=1)], None, None),
    (Annotated[int, Field(lt=10**30)], 10**29, 10**29),
]

REPAIRED = [
    (int, "5", 5),
    (int, " -5 ", -5),
    (int, "5.0", 5),
    (int, "9007199254740993", 9007199254740993),
    (float, "1e3", 1000.0),
    (bool, "false", False),
    (time, "09:30", time(9, 30)),
    (datetime, "2030-01-02T03:04Z", datetime(2030, 1, 2, 3, 4, tzinfo=UTC)),
    (bool, "True", True),
    (int | None, "null", None),
    (int | float, "2.5", 2.5),
    (Level, "2", Level.HIGH),
    (Literal["all"] | int, "3", 3),
    (list[int], '["1", 2]', [1, 2]),
    (list[str] | None, '["a"]', ["a"]),
    (dict[str, float], '{"a": "1.5"}', {"a": 1.5}),
    (tuple[int, bool], '["1", "true"]', (1, True)),
    (Query, '{"text":"a"}', Query("a")),
    (Query, {"text": "5", "limit": None, "tags": '["6"]'}, Query("5", 10, ["6"])),
    (list[Query], ['{"text":"a","limit":"1"}'], [Query("a", 1)]),
    (Query | Upload, {"text": "a", "limit": "1"}, Query("a", 1)),
    (Movie, {"title": "a", "year": None}, {"title": "a"}),
    (Tree, {"value": "1", "children": '[{"value": "2"}]'}, Tree(1, [Tree(2)])),
    (Person, '{"name": "7", "age": null}', Person(name="7")),
    (
        Person,
        {"name": "a", "homes": '[{"city": "Oslo"}]'},
        Person(name="a", homes=[Address(city="Oslo")]),
    ),
]

REFUSED = [
    (int, True, "x: expected integer, got boolean"),
    (int, 5.5, "x: expected integer"),
    (int, "5.5", "x: expected integer"),
    (int, "true", "x: expected integer, got string"),
    (int, "1_000", "x: expected integer"),
    (int, "", "x: expected integer"),
    (int, "9" * 5000, "x: expected integer"),
    (int, None, "x: expected integer, got null"),
    (float, "nan", "x: expected number"),
    (float, "1e999", "x: expected number"),
    (float, 10**400, "x: is too large"),
    (bool, 1, "x: expected boolean"),
    (bool, "yes", "x: expected boolean"),
    (str, 5.0, "x: expected string, got number"),
    (Literal[1], True, "x: expected 1"),
    (Level, True, "x: expected one of 1, 2"),
    (Colour | None, "blue", 'one of "red", "green"'),
    (datetime, 1700000000, "x: expected a date and time"),
    (date, "2030-02-30", "x: expected a date"),
    (Decimal, "NaN", "x: expected a decimal"),
    (Decimal, "1e999999999", "x: expected a decimal"),
    (Decimal, True, "x: expected a decimal"),
    (bytes, "not base64!", "x: expected base64"),
    (list[str], "a", "x: expected array"),
    (list[int], [1, "b"], "x[1]: expected integer"),
    (set[Any], [[1]], "unhashable"),
    (tuple[int, int], [1], "x: must have a length of at least 2"),
    (Point, [1, 2, 3], "x: must have a length of at most 2"),
    (dict[int, int], {"1": 1, "01": 2}, "two spellings"),
    (Query, {"text": "a", "limt": 1}, "x.limt: unknown key; did you mean 'limit'?"),
    (Query | None, {}, "x.text: is required"),
    (Movie, {"title": "a", "Year": 1}, "did you mean 'year'?"),
    (Cat | Dog, {"type": "Cat", "livesLeft": 10}, "x.livesLeft: must be at most 9"),
    (Labelled[str], {"item": "a", "label": "a"}, "x.item: expected integer"),
    (Person, {"name": "a", "age": True}, "x.age: expected integer, got boolean"),
    (
        Person,
        {"name": "a", "homes": [{"city": "O"}]},
        "x.homes[0].city: must have a length of at least 2",
    ),
    (Address, {"city": "Oslo", "zip_code": 1}, "did you mean 'zipCode'?"),
    (
        Annotated[int, annotated_types.Interval(gt=0, le=5)],
        "0",
        "x: must be greater than 0",
    ),
    (Annotated[list[int], annotated_types.Len(1, 2)], [], "at least 1"),
    (Annotated[str, annotated_types.Predicate(str.islower)], "A", "does not pass"),
    (Annotated[str | None, Field(pattern="^a")], "b", "should match pattern '^a'"),
    (Annotated[str, Meta(pattern="^a")], "b", "must match the pattern ^a"),
    (
        Annotated[pydantic.HttpUrl | None, Field(max_length=12)],
        "https://example.com/",
        "at most 12",
    ),
    (
        Annotated[int, Meta(ge=0), pydantic.AfterValidator(abs)],
        -1,
        "x: must be at least 0",
    ),
    (Literal["all"] | int, "some", 'x: expected "all"; or expected integer'),
    (datetime, "2030-01-02", "x: expected a date and time"),
    (
        Annotated[datetime, Meta(tz=True)],
        "2030-01-02T03:04:05",
        "must have a time zone",
    ),
    (
        Annotated[date, Field(gt=date(2030, 1, 1))],
        "2020-01-01",
        "must be greater than 2030-01-01",
    ),
    (pydantic.PositiveInt, 0, "greater than 0"),
    (pydantic.HttpUrl, "nowhere", "valid URL"),
]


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
