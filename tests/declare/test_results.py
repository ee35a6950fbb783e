import json
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator
from msgspec import Meta

from arbormcp._declare.blocks import block_from_wire, block_to_wire
from arbormcp._declare.prompt_results import prompt_result
from arbormcp._declare.resource_results import resource_result
from arbormcp._declare.results import Output
from arbormcp._declare.returns import Returned
from arbormcp._schema.encoding import encode
from arbormcp._wire.errors import DefinitionError, NotFound, ResultError
from arbormcp._wire.revisions import NEWEST, NEWEST_LEGACY, REVISIONS
from arbormcp.content import (
    Audio,
    EmbeddedResource,
    Image,
    Message,
    ResourceLink,
    Text,
    ToolResult,
)
from tests.support.argument_cases import VALID
from tests.support.sample_types import (
    Address,
    Cat,
    Colour,
    Movie,
    Person,
    Query,
    Tree,
    Upload,
    returning,
)

OLDEST = REVISIONS["2024-11-05"]
BLOCKS = [
    Text("é", annotations={"audience": ["user"]}, meta={"a": 1}),
    Image(b"\xff", "image/png"),
    Audio(b"\x00", "audio/wav"),
    ResourceLink(
        "file:///a", "a", description="The a.", mime_type="text/plain", size=0
    ),
    EmbeddedResource("file:///a", text=""),
    EmbeddedResource("file:///a", blob=b"a", mime_type="image/png"),
]


@dataclass
class Stats:
    avg: float | None
    _hidden: int = 0


@dataclass
class RankedQuery(Query):
    rank: int = 1


class Code(pydantic.BaseModel):
    code: str = pydantic.Field(pattern="^a")


class Reading(pydantic.BaseModel):
    avg: float | None = None
    extra: Any = None

    @pydantic.computed_field
    def unit(self) -> str:
        return "m"


def default_mime_type(function):
    return Returned(function).mime_type()


def render(annotation, value, revision=NEWEST, **options):
    """The result, which has been held against the schema that goes with it."""
    output = Output(returning(annotation), **options)
    result = output.render(value, revision)
    result = json.loads(result if isinstance(result, bytes) else encode(result))
    if (schema := output.schema(revision)) is not None and not result.get("isError"):
        Draft202012Validator.check_schema(schema)
        Draft202012Validator(schema).validate(result["structuredContent"])
        assert revision.structured_any or schema["type"] == "object"
    assert revision.structured_any or isinstance(
        result.get("structuredContent", {}), dict
    )
    assert revision.structured or (schema is None and "structuredContent" not in result)
    return result


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(case[0], case[2]) for case in VALID if "multiple_of" not in str(case)],
    ids=str,
)
def test_every_argument_type_is_also_a_result_type(annotation, value):
    for revision in REVISIONS.values():
        result = render(annotation, value, revision)
        (block,) = result["content"]
        if "structuredContent" in result:
            sent = json.loads(block["text"])
            assert result["structuredContent"] in (sent, {"result": sent})


@pytest.mark.parametrize(
    ("annotation", "value", "text", "legacy"),
    [
        (int, 5, "5", {"result": 5}),
        (list[int], [], "[]", {"result": []}),
        (list[str], ["a"], '["a"]', {"result": ["a"]}),
        (dict, {}, "{}", {}),
        (Any, {"a": None}, '{"a":null}', {"a": None}),
        (Any, [], "[]", {"result": []}),
        (Query | None, None, "null", {"result": None}),
        (Movie | None, {"title": "a"}, '{"title":"a"}', {"result": {"title": "a"}}),
        (Query | Upload, {"text": "a"}, '{"text":"a"}', {"text": "a"}),
        (Stats, Stats(None), '{"avg":null,"_hidden":0}', {"avg": None, "_hidden": 0}),
        (Counter[str], Counter("aa"), '{"a":2}', {"a": 2}),
        (
            Address,
            Address(city="Oslo"),
            '{"city":"Oslo","zipCode":null}',
            {"city": "Oslo", "zipCode": None},
        ),
    ],
    ids=str,
)
def test_values_in_each_revision(annotation, value, text, legacy):
    content = [{"type": "text", "text": text}]
    assert render(annotation, value) == {
        "content": content,
        "structuredContent": json.loads(text),
    }
    assert render(annotation, value, NEWEST_LEGACY) == {
        "content": content,
        "structuredContent": legacy,
    }
    assert render(annotation, value, OLDEST) == {"content": content}


@pytest.mark.parametrize(
    "annotation",
    [str, None, Any, str | None, list, Image, list[str | Image], ToolResult],
)
def test_text_and_content_have_no_schema(annotation):
    assert Output(returning(annotation)).schema(NEWEST) is None
    assert render(annotation, '"5%b\n') == {
        "content": [{"type": "text", "text": '"5%b\n'}]
    }
    assert render(annotation, None) == {"content": []}


def test_nothing_is_dropped_from_an_undeclared_subclass_or_a_model():
    assert render(Any, RankedQuery("a"))["structuredContent"]["rank"] == 1
    assert render(Reading, Reading())["structuredContent"] == {
        "avg": None,
        "extra": None,
        "unit": "m",
    }


def test_references_survive_wrapping():
    assert (
        render(list[Tree], [Tree(1, [Tree(2)])], NEWEST_LEGACY)["structuredContent"][
            "result"
        ][0]["value"]
        == 1
    )
    nested = {
        "type": "array",
        "items": {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/n"}]},
    }
    nested["$defs"] = {"n": {"type": "integer"}}
    assert render(Any, [1, [2]], NEWEST_LEGACY, schema=nested)["structuredContent"] == {
        "result": [1, [2]]
    }
    assert Output(returning(Any), schema=nested).schema(NEWEST) == nested
    with pytest.raises(ResultError, match=r"\[1\]"):
        render(Any, [1, "a"], schema=nested)


@pytest.mark.parametrize(
    "annotation", [datetime, timedelta, pydantic.create_model("At", at=(datetime, ...))]
)
def test_no_format_is_promised_that_python_values_break(annotation):
    assert "format" not in json.dumps(Output(returning(annotation)).schema(NEWEST))


def test_a_finite_float_may_have_the_bytes_of_a_nan_within_it():
    (number,) = struct.unpack(">d", bytes.fromhex("3ff0cb7ff8000000"))
    result = Output(returning(Any)).render([number, None], NEWEST)
    assert json.loads(result)["structuredContent"] == [number, None]


@pytest.mark.parametrize(
    ("field", "numbers"),
    [
        (Sequence[float | None], [math.nan]),
        (deque[float | None], [math.nan]),
        (defaultdict[str, list[float | None]], {"a": [math.inf]}),
        (OrderedDict[str, float | None], {"a": math.nan}),
    ],
)
@pytest.mark.parametrize("is_declared", [True, False])
def test_no_collection_of_a_model_turns_a_nan_into_null(field, numbers, is_declared):
    model = pydantic.create_model("Series", numbers=(field, ...))
    output = Output(returning(list[model] if is_declared else Any))
    with pytest.raises(ResultError, match="NaN and infinity"):
        output.render([model(numbers=numbers)], NEWEST)


CIRCULAR = []
CIRCULAR.append(CIRCULAR)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Stats, Stats(math.nan), "avg: NaN"),
        (list[Stats], [Stats(None), Stats(-math.inf)], r"\[1\].avg: NaN and infinity"),
        (Any, {"big": 10**30, "a": (1, {"b": math.inf})}, r"a\[1\].b: NaN"),
        (Any, deque([Cat(math.nan)]), r"\[0\].livesLeft: NaN"),
        (Any, {True: 1, "true": 2}, "key"),
        (dict[int, int], {"one": 1}, "one: expected integer"),
        (
            Code,
            {"code": "b"},
            "code: must match",
        ),
        (Reading, Reading(avg=math.nan), "avg: NaN"),
        (Reading, Reading(extra={"a": [math.nan]}), r"extra.a\[0\]: NaN"),
        (Reading, Reading(extra=-math.inf), "extra: NaN"),
        (Any, [Reading(), Reading(extra={"a": math.nan})], r"\[1\].extra.a: NaN"),
        (Any, [Reading(avg=math.nan, extra="a")], r"\[0\].avg: NaN"),
        (Reading, Reading(extra=object()), "extra|Reading"),
        (float, math.nan, "NaN"),
        (Decimal, Decimal("NaN"), "decimal"),
        (str, "\ud800", "lone surrogate"),
        (Any, {"a": [Path("\udc80")]}, r"a\[0\]: .*lone surrogate"),
        (Any, Text("\ud800"), "lone surrogate"),
        (Any, {"a": object()}, "a: .*object"),
        (Any, {"a": (n for n in "ab")}, "a: .*generator"),
        (Any, {(1, 2): 3}, "key"),
        (Any, CIRCULAR, "contains itself"),
        (Any, Image("aGk=", "image/png"), "expected bytes"),
        (int, "5", "expected integer, got string"),
        (int, True, "expected integer, got boolean"),
        (int, None, "expected integer, got null"),
        (int, Text("5"), "no structured content"),
        (Annotated[int, Meta(ge=0)], -1, "at least 0"),
        (Decimal, 1.5, "decimal"),
        (Literal["a"], "b", 'expected "a"'),
        (Query, Query(5), "text: expected string"),
        (Query, {"limit": 1}, "text: is required"),
        (list[Upload], [Upload(Path(), "blue")], r"\[0\].colour"),
        (Person, Person.model_construct(name=5), "name: expected string"),
        (Query, ToolResult("a", {"text": 5}), "text: expected string"),
    ],
    ids=lambda value: ascii(value)[:30] if " at 0x" not in ascii(value) else "object",
)
def test_what_cannot_be_sent_faithfully_is_an_error(annotation, value, message):
    for revision in (NEWEST, OLDEST):
        with pytest.raises(ResultError, match=message):
            render(annotation, value, revision)


def test_near_relatives_of_json_types_are_encoded():
    class Ratio(float): ...

    class Name(str): ...

    value = [
        Ratio(0.5),
        Name("a"),
        MappingProxyType({1: Colour.RED}),
        {"a": 1}.keys(),
        range(1),
        None,
    ]
    assert encode(value) == b'[0.5,"a",{"1":"red"},["a"],[0],null]'
    assert (
        encode([OrderedDict(a=1, b=2), pydantic.SecretStr("hunter2")])
        == b'[{"a":1,"b":2},"**********"]'
    )


def test_an_unsupported_return_type_is_a_mistake():
    with pytest.raises(DefinitionError, match=r"function\(\), return type: complex"):
        Output(returning(list[complex]))


def test_tool_result():
    assert render(
        int, ToolResult("five", 5, meta={"a": Colour.RED}), NEWEST_LEGACY
    ) == {
        "content": [{"type": "text", "text": "five"}],
        "structuredContent": {"result": 5},
        "_meta": {"a": "red"},
    }
    assert render(int, ToolResult("no", is_error=True))["isError"] is True
    assert render(Any, ToolResult(structured_content={}), OLDEST) == {
        "content": [{"type": "text", "text": "{}"}]
    }


def test_blocks_pass_through_or_become_text():
    assert [
        block_from_wire(wire) for wire in render(Any, ["a", *BLOCKS])["content"]
    ] == [Text("a"), *BLOCKS]
    old = render(Any, BLOCKS, OLDEST)["content"]
    assert [wire["type"] for wire in old] == [
        "text",
        "image",
        "text",
        "text",
        "resource",
        "resource",
    ]
    assert (
        "_meta" not in old[0]
        and "audio/wav" in old[2]["text"]
        and "file:///a" in old[3]["text"]
    )
    assert block_to_wire(BLOCKS[1], NEWEST) == {
        "type": "image",
        "data": "/w==",
        "mimeType": "image/png",
    }
    with pytest.raises(ValueError, match="exactly one"):
        EmbeddedResource("file:///a")


@pytest.mark.parametrize(
    ("annotation", "value", "contents"),
    [
        (str, "", {"mimeType": "text/plain", "text": ""}),
        (bytes | None, b"hi", {"mimeType": "application/octet-stream", "blob": "aGk="}),
        (list[int], [], {"mimeType": "application/json", "text": "[]"}),
        (list, [1], {"mimeType": "application/json", "text": "[1]"}),
        (
            Movie,
            {"title": "a"},
            {"mimeType": "application/json", "text": '{"title":"a"}'},
        ),
    ],
)
def test_resources(annotation, value, contents):
    assert resource_result(value, "x://a", None, NEWEST) == {
        "contents": [{"uri": "x://a", **contents}]
    }
    assert (
        resource_result(value, "x://a", "a/b", NEWEST)["contents"][0]["mimeType"]
        == "a/b"
    )
    assert default_mime_type(returning(annotation)) == (
        None if annotation is list else contents["mimeType"]
    )


def test_resources_with_several_parts_or_none():
    contents = resource_result(BLOCKS[4:], "x://a", None, NEWEST)["contents"]
    assert [(part["uri"], part["mimeType"]) for part in contents] == [
        ("file:///a", "text/plain"),
        ("file:///a", "image/png"),
    ]
    assert default_mime_type(returning(str | bytes)) is None
    with pytest.raises(NotFound):
        resource_result(None, "x://a", None, NEWEST)


def test_prompts():
    text = {"type": "text", "text": "a"}
    returned = [
        "a",
        Text("a"),
        Message("assistant", "a"),
        {"role": "assistant", "content": text},
    ]
    assert prompt_result(returned, "Why.", NEWEST) == {
        "description": "Why.",
        "messages": [
            {"role": role, "content": text}
            for role in ("user", "user", "assistant", "assistant")
        ],
    }
    for bad in (
        None,
        5,
        {"role": "system", "content": "a"},
        {"role": "user", "content": {"type": "video"}},
    ):
        with pytest.raises(ResultError):
            prompt_result(bad, None, NEWEST)
