from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Generic, NotRequired, Optional, TypedDict

import pydantic
import pytest

from arbormcp._declare.arguments import Arguments
from arbormcp._declare.injection import Injected
from arbormcp._declare.results import Output
from arbormcp._wire.revisions import NEWEST
from tests.support.sample_types import Query, T, call

if TYPE_CHECKING:
    import arbormcp


class Supplied(Injected, Generic[T]): ...


class Movie(TypedDict):
    title: str
    year: NotRequired[int]


class Service:
    @dataclass
    class Options:
        n: int

    def list(self): ...

    def run(self, options: Options, names: list[str] | None = None): ...


def test_names_resolve_where_they_were_written():
    @dataclass
    class Inner:
        n: int

    @dataclass
    class Outer:
        inner: Inner
        more: list[Outer]

    class Model(pydantic.BaseModel):
        inner: Inner

    @functools.cache
    def function(
        outer: Outer, model: Model, movie: Movie, query: Query | None = None
    ) -> Outer: ...

    sent = {
        "outer": {"inner": {"n": "1"}, "more": []},
        "model": {"inner": {"n": 2}},
        "movie": {"title": "a"},
    }
    assert call(function, sent) == {
        "outer": Outer(Inner(1), []), "model": Model(inner=Inner(2)),
        "movie": {"title": "a"}, "query": None,
    }  # fmt: skip
    assert Output(function).schema(NEWEST)["required"] == ["inner", "more"]
    assert call(Service().run, {"options": {"n": 1}}) == {
        "options": Service.Options(1),
        "names": None,
    }


def bare(ctx: Supplied): ...
def subscripted(ctx: Supplied[int]): ...
def optional(ctx: Optional[Supplied] = None): ...  # noqa: UP045
def annotated(ctx: Annotated[Supplied | None, "The context."] = None): ...
def only_for_the_checker(ctx: arbormcp.Context | None): ...


@pytest.mark.parametrize(
    "function", [bare, subscripted, optional, annotated, only_for_the_checker]
)
def test_the_context_is_not_an_argument(function):
    arguments = Arguments(function)
    assert (
        arguments.context_name,
        arguments.schema["properties"],
        call(arguments, {}),
    ) == ("ctx", {}, {})
