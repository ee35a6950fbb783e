"""Types with values that they take, repair and refuse."""

from collections import deque
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NewType, TypedDict
from uuid import UUID

import annotated_types
import pydantic
from msgspec import Meta
from pydantic import Field
from typing_extensions import TypeAliasType

from tests.support.sample_types import (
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
