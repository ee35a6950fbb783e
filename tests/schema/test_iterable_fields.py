"""A model's `Iterable` field is an iterator, which gives its items only once."""

import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import pydantic
import pytest

from arbormcp import Server
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio


class Floats(pydantic.BaseModel):
    values: Iterable[float]


class Anything(pydantic.BaseModel):
    values: Iterable[Any]


class Either(pydantic.BaseModel):
    values: str | Iterable[float] | None


class Serialized(pydantic.BaseModel):
    values: Iterable[float]

    @pydantic.field_serializer("values")
    def write(self, values):
        return list(values)


@pydantic.dataclasses.dataclass
class Record:
    values: Iterable[float]


class Holder(pydantic.BaseModel):
    inner: Any


class Public(pydantic.BaseModel):
    name: str


class Private(Public):
    password: str


async def through(hooks, make):
    server = Server("test")
    for hook in hooks:
        server.middleware(hook)
    server.tool(make, name="tool")
    async with Client(server) as client:
        return await client.call_tool("tool")


async def result_of(value, hint):
    def tool():
        return value

    tool.__annotations__["return"] = hint
    return await through([], tool)


@pytest.mark.parametrize("number", [2.5, math.nan, -math.inf])
@pytest.mark.parametrize("model", [Floats, Anything, Either, Serialized, Record])
@pytest.mark.parametrize("place", ["declared", "dict", "untyped field"])
async def test_the_items_are_all_sent_or_refused(model, place, number):
    value, hint = model(values=[1.5, number]), model
    expected = {"values": [1.5, number]}
    if place == "untyped field":
        value, expected = Holder(inner=value), {"inner": expected}
    if place != "declared":
        value, hint, expected = (
            {"a": value, "b": None},
            dict,
            {"a": expected, "b": None},
        )
    result = await result_of(value, hint)
    if math.isfinite(number):
        assert json.loads(result.content[0].text) == expected
    else:
        assert result.is_error and "values[1]: NaN and inf" in result.content[0].text


async def test_the_field_by_itself():
    result = await result_of({"a": Floats(values=[1.5]).values, "b": None}, dict)
    assert result.structured_content == {"a": [1.5], "b": None}
    assert (await result_of({"a": Floats(values=[math.nan]).values}, dict)).is_error


async def test_an_item_has_only_its_declared_fields():
    class People(pydantic.BaseModel):
        values: Iterable[Public] | None

    value = {"a": People(values=[Private(name="a", password="b")])}
    value["b"] = People(values=None)
    assert (await result_of(value, dict)).structured_content == {
        "a": {"values": [{"name": "a"}]},
        "b": {"values": None},
    }


@pytest.mark.parametrize("model", [Floats, Anything, Serialized, Record])
@pytest.mark.parametrize("is_declared", [True, False])
async def test_middleware_loses_no_items(model, is_declared):
    server = Server("test")

    async def pass_on(ctx, call_next):
        return await call_next()

    def numbers():
        return model(values=[1.5, 2.5])

    if is_declared:
        numbers.__annotations__["return"] = model
    server.middleware(pass_on)
    server.tool(numbers)
    server.resource("data://numbers")(numbers)
    async with Client(server) as client:
        result = await client.call_tool("numbers")
        [contents] = await client.read_resource("data://numbers")
    assert json.loads(result.text) == {"values": [1.5, 2.5]}
    assert json.loads(contents.text) == {"values": [1.5, 2.5]}


class Table(pydantic.BaseModel):
    rows: Iterable[Floats]
    columns: list[Iterable[float]]


def reading(read, seen):
    async def hook(ctx, call_next):
        value = await call_next()
        seen.append(read(value))
        return value

    return hook


@pytest.mark.parametrize("model", [Floats, Anything, Either, Serialized, Record])
async def test_each_hook_reads_the_items_that_are_sent(model):
    seen = []
    hook = reading(lambda value: list(value["a"][0].inner.values), seen)
    result = await through(
        [hook, hook], lambda: {"a": (Holder(inner=model(values=[1.5, 2.5])),)}
    )
    assert seen == [[1.5, 2.5]] * 2
    assert result.structured_content == {"a": [{"inner": {"values": [1.5, 2.5]}}]}


async def test_a_hook_reads_iterators_in_iterators_and_lists():
    def read(table):
        return [list(row.values) for row in table.rows], list(table.columns[0])

    seen = []
    result = await through(
        [reading(read, seen)] * 2,
        lambda: Table(rows=[{"values": [1.5]}], columns=[[2.5]]),
    )
    assert seen == [([[1.5]], [2.5])] * 2
    assert result.structured_content == {
        "rows": [{"values": [1.5]}],
        "columns": [[2.5]],
    }


async def test_a_hook_reads_iterators_in_tuples():
    class Series(NamedTuple):
        points: Iterable[float]

    class Chart(pydantic.BaseModel):
        plain: tuple[Iterable[float], ...]
        named: tuple[Series]

    def read(chart):
        return list(chart.plain[0]), list(chart.named[0].points)

    seen = []
    result = await through(
        [reading(read, seen)] * 2, lambda: Chart(plain=[[1.5]], named=[([2.5],)])
    )
    assert seen == [([1.5], [2.5])] * 2
    assert result.structured_content == {"plain": [[1.5]], "named": [[[2.5]]]}


async def test_a_hook_filters_the_items():
    async def keep_small(ctx, call_next):
        return Floats(values=(one for one in (await call_next()).values if one < 2))

    result = await through([keep_small], lambda: Floats(values=[1.5, 2.5]))
    assert result.structured_content == {"values": [1.5]}


@pytest.mark.parametrize("hooks", [0, 1])
async def test_a_generator_by_itself_is_refused_by_that_name(hooks):
    result = await through([reading(type, [])] * hooks, lambda: (n for n in [1]))
    assert result.is_error and "a generator cannot be written" in result.text
