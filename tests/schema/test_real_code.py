"""Declarations, arguments and results as people write them for other frameworks."""

import enum
import json
import logging
import sqlite3
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal

import attrs
import pydantic
import pytest
from mcp import types
from msgspec import Meta
from pydantic import AliasChoices, AliasPath, BaseModel, Field
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypeAliasType, TypedDict, TypeVar

from arbormcp import Context, DefinitionError, Server
from arbormcp._declare.arguments import Arguments
from arbormcp._schema.forms import form_for
from arbormcp._wire.revisions import NEWEST, REVISIONS
from tests.support.declaring import (
    as_prompt,
    as_resource,
    as_tool,
    ask,
    giving,
    received,
    sent_for,
)
from tests.support.sample_types import call, refusal, taking


def model(hint, default=..., **config):
    return pydantic.create_model("M", v=(hint, default), __config__=config)


def read(hint, sent):
    """What arrives for the value: as a parameter and in a model, which must agree."""
    direct = call(taking(hint), {"x": sent})["x"]
    assert call(taking(list[model(hint)]), {"x": [{"v": sent}]})["x"][0].v == direct
    return direct


@pytest.mark.parametrize(
    ("section", "in_schema", "in_prose"),
    [
        ("Args:\n    - x: Its English name.", "Its English name.", ""),
        ("Args:\n- x: Its English name.", "Its English name.", ""),
        ("Args:\n    `x` (str) - Its name.", "Its name.", ""),
        ("Args:\n    x (in whole metres): Far.", "(in whole metres) Far.", ""),
        ("Args:\n    x: A.\n    Ask the user first.", "A.", "Ask the user first."),
        (
            "Args:\n    x: A.\n    Note: It is slow.",
            "A.",
            "Args:\n    Note: It is slow.",
        ),
        ("Args:\n    x = its name", None, "Args:\n    x = its name"),
        ("Parameters\n---\nx : str\n    A.\n\nNever call it.", "A.", "Never call it."),
        ("Parameters\n---\nx : Its English name.", "Its English name.", ""),
        (":param x: A.\n:param y: Gone.", "A.", ":param y: Gone."),
    ],
)
def test_no_text_of_a_docstring_is_lost(section, in_schema, in_prose):
    function = taking(str)
    function.__doc__ = f"Find it.\n\n{section}"
    tool, _ = as_tool(function)
    assert tool["inputSchema"]["properties"]["x"].get("description") == in_schema
    assert tool["description"] == f"Find it.\n\n{in_prose}".strip()


def test_entries_stay_in_the_description_where_no_schema_shows_them():
    def report(since: str = Field(description="Start date")) -> str:
        """Report.

        Args:
            since: Written as YYYY-MM-DD.
        """

    server = Server("s")
    server.resource("report://{since}")(report)
    (listing,) = ask(server, ("resources/templates/list",))
    assert "YYYY-MM-DD" in listing["resourceTemplates"][0]["description"]
    both = as_tool(report)[0]["inputSchema"]["properties"]["since"]["description"]
    assert both == "Start date\nWritten as YYYY-MM-DD."


def test_what_is_skipped_stays_out_of_the_schema():
    def run(
        debug: SkipJsonSchema[bool] = Field(False),  # noqa: B008
        limit: int | SkipJsonSchema[None] = 5,
    ):
        return f"{debug} {limit}"

    tool, result = as_tool(run, {"limit": None})
    assert tool["inputSchema"]["properties"] == {
        "limit": {"type": "integer", "default": 5}
    }
    assert result["content"][0]["text"] == "False None"
    assert "unknown key" in received(run, {"debug": True})
    for hint in (SkipJsonSchema[int], int | SkipJsonSchema[None]):
        cls = model(hint, None)
        assert sent_for(cls, cls()) == {}
    with pytest.raises(DefinitionError, match="give it a default"):
        Server("s").tool(taking(SkipJsonSchema[int]))


def test_a_default_is_validated_on_request():
    default = Field("2030-01-02", validate_default=True)
    assert call(taking(date, default), {}) == {"x": date(2030, 1, 2)}


def test_an_ellipsis_is_no_default():
    assert "x: is required" in received(taking(str, ...), {})


def test_each_alias_is_accepted():
    aliased = Annotated[str, Field(validation_alias=AliasChoices("query", "q"))]
    by_name = model(str, Field(alias="userId"), populate_by_name=True)
    for key in ("query", "q"):
        assert call(taking(aliased), {key: "a"}) == {"x": "a"}
        assert call(taking(model(aliased)), {"x": {key: "a"}})["x"].v == "a"
    for key in ("userId", "v"):
        assert call(taking(by_name), {"x": {key: "a"}})["x"].v == "a"
    assert list(Arguments(taking(aliased)).schema["properties"]) == ["query"]
    assert "unknown key" in refusal(taking(aliased), {"x": "a"})
    assert "two of its names" in refusal(taking(aliased), {"q": "a", "query": "b"})


def test_an_alias_path_works_in_a_model_and_is_refused_elsewhere():
    nested = Annotated[str, Field(validation_alias=AliasPath("names", 0))]
    for sent in ({"names": ["a"]}, {"v": "a"}):
        assert call(taking(model(nested)), {"x": sent})["x"].v == "a"
    with pytest.raises(DefinitionError, match="Take a model"):
        Arguments(taking(nested))


STRIPPED = pydantic.AfterValidator(str.strip)
AS_INTEGER = pydantic.WithJsonSchema({"type": "integer"})


def everything(value, validate):
    return 1000 if value == "all" else validate(value)


class Colour(enum.Enum):
    RED = "red"

    @classmethod
    def _missing_(cls, value):
        return cls.__members__.get(value.upper())


@pytest.mark.parametrize(
    ("hint", "sent", "expected"),
    [
        (Annotated[int, pydantic.WrapValidator(everything)], "all", 1000),
        (Annotated[int, pydantic.WrapValidator(everything)] | None, "all", 1000),
        (Annotated[int, pydantic.PlainValidator(len)], "all", 3),
        (Annotated[int, pydantic.BeforeValidator(lambda v: int(v, 16))], "10", 16),
        (Annotated[list[int], pydantic.BeforeValidator(json.loads)], "[1]", [1]),
        (Annotated[int, pydantic.PlainValidator(len), AS_INTEGER], "all", 3),
        (pydantic.SkipValidation[int], "all", "all"),
        (Annotated[str, Field(coerce_numbers_to_str=True)], 1.5, "1.5"),
        (pydantic.constr(strip_whitespace=True, max_length=2), " ab ", "ab"),
        (Annotated[str, STRIPPED, Field(max_length=2)], " ab ", "ab"),
        (Annotated[int, pydantic.AfterValidator(abs), Field(ge=0)], "-1", 1),
        (Colour, "Red", Colour.RED),
        (list[Colour | None], ["Red", None], [Colour.RED, None]),
        (dict[Colour, int], {"Red": 1}, {Colour.RED: 1}),
        (Colour | str, "Red", "Red"),
        (str, 12345, "12345"),
        (list[str | None], [-1], ["-1"]),
        (Literal["1", "2"], 1, "1"),
        (int | str, 1, 1),
        (int | None, "", None),
    ],
)
def test_arguments_are_read_as_their_types_would_have_it(hint, sent, expected):
    assert read(hint, sent) == expected


@pytest.mark.parametrize(
    ("hint", "sent"),
    [
        (Colour, "blue"),
        (Colour, 1),
        (str, True),
        (pydantic.StrictStr, 1),
        (pydantic.StrictInt, "1"),
        (pydantic.StrictBool | None, "true"),
        (Annotated[float, Field(strict=True)], "1.5"),
        (pydantic.constr(strip_whitespace=True, max_length=2), "abc"),
        (Annotated[str, STRIPPED, Field(max_length=2)], "abc"),
        (datetime, 20300102),
        (Annotated[int, Field(ge=10)] | list[str], 5),
        (Annotated[str, Field(min_length=1)] | None, ""),
    ],
)
def test_what_would_be_a_guess_is_still_refused(hint, sent):
    assert "- x" in refusal(taking(hint), {"x": sent})
    assert "- x.v" in refusal(taking(model(hint)), {"x": {"v": sent}})


@pytest.mark.parametrize("hint", [int, float | None, bool, date | None, Colour])
@pytest.mark.parametrize("blank", ["", None])
def test_a_blank_for_an_optional_argument_means_that_it_was_left_out(hint, blank):
    default = None if blank is None else 7
    assert call(taking(hint, default), {"x": blank}) == {"x": default}
    assert call(taking(model(hint, default)), {"x": {"v": blank}})["x"].v == default


def test_a_models_settings_come_before_its_limits():
    short = model(str, Field(max_length=2), str_strip_whitespace=True)
    assert call(taking(short), {"x": {"v": " ab "}})["x"].v == "ab"
    assert "x.v" in refusal(taking(model(int, strict=True)), {"x": {"v": "1"}})


def test_a_strict_number_is_read_where_only_text_can_be_sent():
    def double(n: pydantic.StrictInt) -> str:
        return str(2 * n)

    assert as_prompt(double, {"n": "4"})[1]["messages"][0]["content"]["text"] == "8"


def test_faulty_items_are_omitted_in_a_model_and_that_is_refused_elsewhere():
    hint = list[pydantic.OnErrorOmit[int]]
    assert call(taking(model(hint)), {"x": {"v": [1, "x"]}})["x"].v == [1]
    with pytest.raises(DefinitionError, match="Take a model"):
        Arguments(taking(hint))


def test_the_default_of_a_type_variable_stands_for_it():
    T = TypeVar("T", default=int)
    U = TypeVar("U", default=T)

    @dataclass
    class Box(Generic[T, U]):
        item: T
        spare: list[U] = field(default_factory=list)

    assert "x.item: expected integer" in received(taking(Box), {"x": {"item": "pen"}})
    assert call(taking(Box[str]), {"x": {"item": "a", "spare": ["b"]}})


def test_the_context_is_seen_through_an_alias():
    T = TypeVar("T")
    generic = TypeAliasType("generic", Context[T], type_params=(T,))
    for hint in (TypeAliasType("Ctx", Context[None]), generic[int] | None):
        assert Arguments(taking(hint)).context_name == "x"


def test_attrs_classes_are_records():
    @attrs.define
    class Job:
        name: str
        _key: int = 0
        tags: list[str] = attrs.Factory(list)

    assert call(taking(Job), {"x": {"name": "a", "key": 1}}) == {"x": Job("a", 1)}
    assert sent_for(Job, Job("a", 1)) == {"name": "a", "tags": []}


def test_a_prompt_takes_lists_and_any_names_as_people_type_them():
    def letter(cities: list[str], days: set[int] | None = None, **fields: int):
        return f"{cities} {days} {fields}"

    _, result = as_prompt(letter, {"cities": "Oslo, Rome", "days": "3", "age": "7"})
    assert result["messages"][0]["content"]["text"] == "['Oslo', 'Rome'] {3} {'age': 7}"


LABELS = [{"const": "d1", "title": "Next day"}, {"const": "d5", "title": "A week"}]


@dataclass
class Delivery:
    speed: Annotated[Literal["d1", "d5"], Meta(extra_json_schema={"oneOf": LABELS})]


@pytest.mark.parametrize(
    "shape",
    [
        Delivery,
        model(Literal["d1", "d5"], Field(json_schema_extra={"oneOf": LABELS})),
        model(str, Field(json_schema_extra={"oneOf": LABELS})),
    ],
)
def test_the_labels_of_a_choice_reach_the_client(shape):
    (new,) = form_for(shape).schema(NEWEST)["properties"].values()
    (old,) = form_for(shape).schema(REVISIONS["2025-06-18"])["properties"].values()
    assert new == {"type": "string", "oneOf": LABELS}
    assert (old["enum"], old["enumNames"]) == (["d1", "d5"], ["Next day", "A week"])


def test_the_labels_of_a_multiple_choice_reach_the_client():
    items = {"items": {"anyOf": LABELS}}
    shape = model(list[Literal["d1", "d5"]], Field(json_schema_extra=items))
    assert form_for(shape).schema(NEWEST)["properties"]["v"]["items"] == items["items"]


def test_database_rows_are_objects_unless_declared_as_arrays():
    class Person(TypedDict):
        name: str

    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    rows = db.execute("select 1 as id, 'ada' as name").fetchall()
    twins = db.execute("select 1 as id, 2 as id").fetchall()
    db.close()
    for hint in (Any, list[dict[str, Any]]):
        assert sent_for(hint, rows) == [{"id": 1, "name": "ada"}]
    assert sent_for(list[Person], rows) == [{"name": "ada"}]
    assert sent_for(list[tuple[int, str]], rows) == [[1, "ada"]]
    assert sent_for(Any, twins) == [[1, 2]]


def test_a_model_may_opt_out_of_its_aliases():
    by_name = model(int, Field(alias="userId"), serialize_by_alias=False)
    outer = model(by_name, Field(alias="inner"), serialize_by_alias=True)
    value = outer(inner={"userId": 1})
    assert sent_for(by_name, value.v) == sent_for(Any, value.v) == {"v": 1}
    assert sent_for(outer, value) == {"inner": {"v": 1}}


@pytest.mark.parametrize(
    ("base", "args", "text"),
    [
        (datetime, (2030, 1, 2, 3, 4, 5, 0, UTC), "2030-01-02T03:04:05Z"),
        (date, (2030, 1, 2), "2030-01-02"),
        (time, (3, 4), "03:04:00"),
        (timedelta, (1,), "P1D"),
        (Decimal, ("1.10",), "1.10"),
    ],
)
def test_a_subclass_is_written_as_its_base_is(base, args, text):
    value = type("Own", (base,), {})(*args)
    assert sent_for(list[base], [value]) == [text]
    assert sent_for(Any, {value: value}) == {text: text}


def test_a_decimal_that_fits_a_number_is_sent_as_one():
    price = Decimal("19.99")
    assert sent_for(float, price) == 19.99
    assert sent_for(dict[str, float | None], {"a": price}) == {"a": 19.99}
    assert sent_for(list[int | float], [Decimal("3.0"), price]) == [3, 19.99]
    assert sent_for(float | Decimal, price) == "19.99"
    assert sent_for(Any, price, output_schema={"type": "number"}) == 19.99
    priced = model(float)
    assert sent_for(priced, priced.model_construct(v=price)) == {"v": 19.99}
    assert "fraction" in received(giving(int, price), {})


@pytest.mark.parametrize("hint", [Any, dict, dict[int | float | bool | None, int]])
def test_keys_are_written_as_the_json_module_writes_them(hint):
    value = {2: 2, None: 1, False: 0, 1.5: 3}
    assert sent_for(hint, value) == json.loads(json.dumps(value))


def test_fastmcps_tool_result_is_taken_as_the_result():
    names = {"content": (Any, ...), "structured_content": (Any, ...)}
    names |= {"meta": (Any, None), "is_error": (bool, False)}
    cls = pydantic.create_model("ToolResult", __module__="fastmcp.tools.base", **names)
    blocks = [types.TextContent(text="Done.")]
    value = cls(content=blocks, structured_content={"rows": 3}, meta={"a": 1})
    tool, result = as_tool(giving(cls, value))
    assert "outputSchema" not in tool
    assert result["content"] == [{"type": "text", "text": "Done."}]
    assert (result["structuredContent"], result["_meta"]["a"]) == ({"rows": 3}, 1)


def test_the_sdks_contents_are_taken_as_contents():
    text = types.TextResourceContents(uri="x://b", text="hi", mime_type="text/csv")
    blob = types.BlobResourceContents(uri="x://c", blob="aGk=")
    expected = [
        {"uri": "x://b", "mimeType": "text/csv", "text": "hi"},
        {"uri": "x://c", "mimeType": "application/octet-stream", "blob": "aGk="},
    ]
    assert as_resource(giving(type(text), text))["contents"] == expected[:1]
    for value in ([text, blob], types.ReadResourceResult(contents=[text, blob])):
        assert as_resource(giving(Any, value))["contents"] == expected


def test_the_sdks_messages_are_taken_as_messages():
    said = [types.PromptMessage(role="assistant", content=types.TextContent(text="a"))]
    expected = [{"role": "assistant", "content": {"type": "text", "text": "a"}}]
    assert as_prompt(giving(list[types.PromptMessage], said))[1]["messages"] == expected
    whole = types.GetPromptResult(description="Why.", messages=said)
    _, result = as_prompt(giving(types.GetPromptResult, whole))
    assert (result["description"], result["messages"]) == ("Why.", expected)


@pytest.mark.parametrize(
    ("hint", "value", "is_logged"),
    [(str, None, True), (str, {}, True), (str | None, None, False), (Any, {}, False)],
)
def test_a_value_that_was_not_declared_is_logged(hint, value, is_logged):
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    logging.getLogger("arbormcp").addHandler(handler)
    try:
        assert not as_tool(giving(hint, value))[1].get("isError")
    finally:
        logging.getLogger("arbormcp").removeHandler(handler)
    assert (
        any("function() returned" in one.getMessage() for one in records) == is_logged
    )


@pytest.mark.parametrize("tagged", [True, False])
def test_a_recursive_union_of_models_validates_each_value_a_few_times(tagged):
    reads = []

    class Leaf(BaseModel):
        op: Literal["leaf"] = "leaf"
        n: Annotated[int, pydantic.AfterValidator(lambda n: reads.append(n) or n)]

        if tagged:

            @pydantic.model_validator(mode="after")
            def double(self):
                self.n *= 2
                return self

    class And(BaseModel):
        op: Literal["and"] = "and"
        parts: "list[And | Or | Leaf]"

    class Or(BaseModel):
        op: Literal["or"] = "or"
        parts: "list[And | Or | Leaf]"

    And.model_rebuild()
    Or.model_rebuild()
    sent = {"op": "leaf", "n": 1}
    for level in range(14):
        sent = {"parts": [sent]} | ({"op": ["or", "and"][level % 2]} if tagged else {})
    node = call(taking(And | Or | Leaf), {"x": sent})["x"]
    assert len(reads) < 20
    assert node == And.model_validate(sent)


def test_unique_items_compares_as_json_does():
    items = {"type": "array", "uniqueItems": True}
    schema = {"type": "object", "properties": {"x": items}}
    arguments = Arguments(taking(Any), schema=schema)
    assert call(arguments, {"x": [1, True, "1", [1], {"1": 1}, 1.5]})
    for twins in ([1, 1.0], [{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}]):
        assert "uniqueItems" in refusal(arguments, {"x": twins})
