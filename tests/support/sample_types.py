"""Types and helpers that the declaration tests share."""

import enum
import json
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import (
    Annotated,
    Generic,
    Literal,
    NamedTuple,
    NotRequired,
    TypedDict,
    TypeVar,
    Union,
)

import msgspec
import pydantic
import pytest

from arbormcp._declare.arguments import Arguments
from arbormcp._wire.errors import ArgumentError

T = TypeVar("T")
Json = Union[int, str, list["Json"], dict[str, "Json"]]  # noqa: UP007


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclass
class Query:
    """A search.

    Attributes:
        text: What to look for.
    """

    text: str
    limit: int = 10
    tags: list[str] = field(default_factory=list)


@dataclass
class Upload:
    path: Path
    colour: Colour = Colour.RED


class Movie(TypedDict):
    title: str
    year: NotRequired[int]


class Point(NamedTuple):
    x: int
    y: float = 0.0


class Cat(msgspec.Struct, tag=True, rename="camel"):
    lives_left: Annotated[int, msgspec.Meta(ge=0, le=9)]
    toys: list[str] = []


class Dog(msgspec.Struct, tag=True):
    name: str


class Row(msgspec.Struct, array_like=True):
    id: int
    name: str = ""


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Labelled(Box[int], Generic[T]):
    label: T


@dataclass
class Tree:
    value: int
    children: list["Tree"] = field(default_factory=list)


class Address(pydantic.BaseModel):
    city: str = pydantic.Field(min_length=2, description="The city.")
    zip_code: int | None = pydantic.Field(None, alias="zipCode")


class Person(pydantic.BaseModel):
    name: str
    age: int = pydantic.Field(30, ge=0)
    born: date | None = None
    homes: list[Address] = []
    colour: Colour = Colour.RED
    friend: "Person | None" = None


class Circle(pydantic.BaseModel):
    kind: Literal["circle"]
    radius: float


class Square(pydantic.BaseModel):
    kind: Literal["square"]
    side: float


class Drawing(pydantic.BaseModel):
    shape: Circle | Square = pydantic.Field(discriminator="kind")
    at: tuple[int, int] = (0, 0)
    counts: dict[Colour, int] = {}


def taking(annotation, *default):
    """A function with one parameter, `x`."""

    def function(x): ...

    function.__annotations__ = {"x": annotation}
    function.__defaults__ = default
    return function


def returning(annotation):
    def function(): ...

    function.__annotations__ = {"return": annotation}
    return function


def call(function, sent, *, repair=True, ignore=frozenset(), **options):
    """The keyword arguments for `sent`. The fast and careful readers must agree."""
    arguments = (
        function if isinstance(function, Arguments) else Arguments(function, **options)
    )
    raw = sent if isinstance(sent, bytes) else json.dumps(sent).encode()
    try:
        fast = arguments.decode(msgspec.Raw(raw))
    except (msgspec.DecodeError, ArgumentError):
        return arguments.recover(raw, repair=repair, ignore=ignore)
    for repairing in (False, True):
        careful = arguments.recover(raw, repair=repairing, ignore=frozenset())
        assert repr(sorted(careful.items())) == repr(sorted(fast.items()))
    return fast


def refusal(function, sent, **options):
    with pytest.raises(ArgumentError) as caught:
        call(function, sent, **options)
    return str(caught.value)
