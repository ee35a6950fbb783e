import functools
import json
import random
import subprocess
import sys
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator, ValidationError, validators
from msgspec import Meta
from pydantic import Field

from arbormcp._declare.arguments import Arguments, Parameter
from arbormcp._wire.errors import ArgumentError, DefinitionError
from tests.support.argument_cases import REFUSED, REPAIRED, VALID
from tests.support.sample_types import (
    Address,
    Colour,
    Level,
    Query,
    Tree,
    call,
    refusal,
    taking,
)

ANNOTATIONS = list(
    {str(case[0]): case[0] for case in VALID + REPAIRED + REFUSED}.values()
)


def subschemas(schema):
    yield schema
    assert isinstance(schema, dict)
    children = [
        *schema.get("properties", {}).values(),
        *schema.get("$defs", {}).values(),
    ]
    children += [*schema.get("anyOf", ()), *schema.get("prefixItems", ())]
    children += [
        schema[k]
        for k in ("items", "additionalProperties")
        if schema.get(k, False) is not False
    ]
    for child in children:
        yield from subschemas(child)


@pytest.mark.parametrize("annotation", ANNOTATIONS, ids=str)
def test_schemas_are_what_strict_hosts_take(annotation):
    schema = Arguments(taking(annotation)).schema
    Draft202012Validator.check_schema(json.loads(json.dumps(schema, allow_nan=False)))
    assert (schema["type"], schema["required"], schema["additionalProperties"]) == (
        "object",
        ["x"],
        False,
    )
    recursive = any(name in str(annotation) for name in ("Tree", "Person", "'Json'"))
    assert ("$defs" in schema) == recursive
    for part in subschemas(schema):
        assert "items" in part or part.get("type") != "array"
        assert "type" in part or "enum" not in part
        assert (
            "$ref" not in part
            or part["$ref"].removeprefix("#/$defs/") in schema["$defs"]
        )


SAMPLES = {
    "date-time": "2030-01-02T03:04:05Z", "date": "2030-01-02", "time": "03:04:05Z",
    "duration": "P1D", "uuid": "12345678-1234-5678-1234-567812345678",
    "uri": "https://example.com/", "base64": "aGk=",
}  # fmt: skip
SCALARS = [
    None,
    True,
    False,
    0,
    1,
    -1,
    2,
    5.0,
    0.3,
    1.5,
    -2.5,
    1e20,
    10**25,
    "",
    "a",
    "5",
    "1.5",
    "null",
    "[]",
    "Oslo",
]


def candidate(schema, root, rng, depth=0):
    """A value that often fits the schema, and often just misses."""
    if rng.random() < 0.05 or depth > 6 or not schema:
        return rng.choice([*SCALARS, [], {}])
    if "$ref" in schema:
        return candidate(
            root["$defs"][schema["$ref"].rpartition("/")[2]], root, rng, depth
        )
    if "anyOf" in schema:
        return candidate(rng.choice(schema["anyOf"]), root, rng, depth)
    if "enum" in schema:
        return rng.choice(schema["enum"])
    if schema.get("type") == "array":
        items = [*schema.get("prefixItems", ()), *[schema["items"]] * 3][
            : rng.randrange(4)
        ]
        return [candidate(item, root, rng, depth + 1) for item in items]
    if schema.get("type") == "object":
        keys = rng.sample(["1", "2", "red", "k"], rng.choice([0, 0, 1]))
        fields = dict.fromkeys(keys, schema.get("additionalProperties")) | schema.get(
            "properties", {}
        )
        chosen = [
            key
            for key in fields
            if key in schema.get("required", ()) or rng.random() < 0.5
        ]
        return {key: candidate(fields[key], root, rng, depth + 1) for key in chosen}
    return SAMPLES.get(
        schema.get("format") or schema.get("contentEncoding")
    ) or rng.choice(SCALARS)


def is_the_sample(validator, name, sent, schema):
    if isinstance(sent, str) and sent != SAMPLES.get(name, sent):
        yield ValidationError(name)


FormatValidator = validators.extend(
    Draft202012Validator, dict.fromkeys(["format", "contentEncoding"], is_the_sample)
)
CUSTOM_CHECKS = (
    "Predicate",
    "IPv4",
    "set[typing.Any]",
    "decimal_places",
    "max_length=12",
)


@pytest.mark.parametrize(
    "annotation",
    [a for a in ANNOTATIONS if not any(c in str(a) for c in CUSTOM_CHECKS)],
    ids=str,
)
def test_a_value_valid_under_the_published_schema_is_accepted(annotation):
    arguments, rng, accepted = Arguments(taking(annotation)), random.Random(1), 0
    schema = arguments.schema
    for _ in range(150):
        sent = {"x": candidate(schema["properties"]["x"], schema, rng)}
        if FormatValidator(schema).is_valid(sent):
            call(arguments, sent, repair=False)
            accepted += 1
        else:
            try:
                call(
                    arguments, sent
                )  # it may be repaired, but nothing else may be raised
            except ArgumentError as error:
                assert "- x" in str(error)
    assert accepted


def test_the_schema_of_an_ordinary_tool():
    def search(
        query: Query,
        mode: Literal["fast", "deep"],
        home: Address | None = None,
        limit: Annotated[int, Meta(ge=1), "How many."] = 10,
        depth: int | None = Field(None, le=3, description="How deep."),
        stop: int | None = 5,
        anything=None,
    ): ...

    assert Arguments(search).schema == {
        "type": "object",
        "properties": {
            "query": {
                "type": "object",
                "description": "A search.",
                "properties": {
                    "text": {"type": "string", "description": "What to look for."},
                    "limit": {"type": "integer", "default": 10},
                    "tags": {"type": "array", "items": {"type": "string"}},
                },
                "required": ["text"],
                "additionalProperties": False,
            },
            "mode": {"type": "string", "enum": ["fast", "deep"]},
            "home": {
                "type": "object",
                "title": "Address",
                "properties": {
                    "city": {
                        "type": "string",
                        "minLength": 2,
                        "description": "The city.",
                    },
                    "zipCode": {"type": "integer"},
                },
                "required": ["city"],
                "additionalProperties": False,
            },
            "limit": {
                "type": "integer",
                "minimum": 1,
                "description": "How many.",
                "default": 10,
            },
            "depth": {"type": "integer", "maximum": 3, "description": "How deep."},
            "stop": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": 5},
            "anything": {},
        },
        "required": ["query", "mode"],
        "additionalProperties": False,
    }
    assert Arguments(lambda: None).schema == {
        "type": "object",
        "properties": {},
        "additionalProperties": False,
    }


def test_two_recursive_types_may_share_a_name():
    class Other(pydantic.BaseModel):
        next: "Other | None" = None

    first = Other

    class Other(pydantic.BaseModel):
        down: "list[Other]"

    def function(a: first, b: Other, c: Tree): ...

    validator = Draft202012Validator(Arguments(function).schema)
    assert validator.is_valid(
        {"a": {"next": {"next": {}}}, "b": {"down": [{"down": []}]}, "c": {"value": 1}}
    )


@pytest.mark.parametrize(
    "docstring",
    [
        "Find it.\n\nArgs:\n    x (int): How\n        many.\n\nReturns:\n    Rows.",
        "Find it.\n\n    Args:\n        x: How\n            many.\n\n"
        "    Returns:\n        Rows.\n    ",
        "Find it.\n\nArgs:\nx: How\n  many.\n\nReturns:\n    Rows.",
        "Find it.\n\nParameters\n----------\nx : int\n    How\n    many.\n\n"
        "Returns\n-------\nRows.",
        "Find it.\n\n:param x: How\n    many.\n:type x: int\n:returns: Rows.",
    ],
)
def test_docstring_styles(docstring):
    function = taking(int)
    function.__doc__ = docstring
    arguments = Arguments(function)
    assert arguments.schema["properties"]["x"]["description"].split() == [
        "How",
        "many.",
    ]
    assert arguments.summary.startswith("Find it.\n\n") and arguments.summary.endswith(
        "Rows."
    )
    assert "many" not in arguments.summary and "int" not in arguments.summary


def test_a_stray_line_costs_no_description():
    def function(a: int, b: Annotated[int, "Mine."]):
        """Args:
        a: First.
        b: Second.
        """

    def noted(a: int):
        """Do it.

        Args:
            a: First.
            see the manual
        """

    assert [p.description for p in Arguments(function).parameters] == [
        "First.",
        "Mine.\nSecond.",
    ]
    assert Arguments(noted).parameters[0].description.startswith("First.")


def test_parameters_offer_their_choices():
    def function(
        a: Colour,
        b: Level | None = None,
        c: bool = False,
        d: Annotated[str, "Free."] = "",
    ): ...

    assert Arguments(function).parameters == (
        Parameter("a", None, True, ("red", "green")),
        Parameter("b", None, False, ("1", "2")),
        Parameter("c", None, False, ("true", "false")),
        Parameter("d", "Free.", False, ()),
    )


def test_every_kind_of_callable_gives_the_same_schema():
    def plain(x: int):
        """Do it."""

    @functools.wraps(plain)
    def wrapper(*args, **kwargs): ...

    def longer(client: Callable, x: int, key: str):
        """Do it."""

    class Service:
        """Do it."""

        def __call__(self, x: int): ...

        def method(self, x: int):
            """Do it."""

    callables = [
        wrapper,
        functools.partial(longer, print, key="secret"),
        Service(),
        Service().method,
    ]
    for arguments in [
        *map(Arguments, callables),
        Arguments(Service.method, method=True),
    ]:
        assert (arguments.schema, arguments.summary) == (
            Arguments(plain).schema,
            "Do it.",
        )


def star(*names: str): ...
def stars(**options: str): ...
def positional(a: int, /): ...
def unresolved(a: "Missing"): ...  # noqa: F821
def generator():
    yield


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (star, "Take a list"),
        (stars, "hand-written schema"),
        (positional, "Remove the '/'"),
        (unresolved, "parameter 'a'.*'Missing'"),
        (generator, "Return one value"),
        (taking(list[Callable]), "parameter 'x': Callable has no JSON form"),
        (taking(complex), "complex has no JSON form"),
        (taking(dict[Query, int]), "keys of a dict"),
        (taking(Annotated[str, Meta(ge=1)]), "ge cannot constrain string"),
        (
            taking(Annotated[str, Meta(pattern="a"), Field(pattern="(")]),
            "Error building",
        ),
        (taking(pydantic.create_model("Hook", run=(Callable, ...))), "parameter 'x'"),
    ],
)
def test_mistakes_name_the_function_and_the_fix(function, message):
    with pytest.raises(DefinitionError, match=rf"{function.__name__}\(\).*{message}"):
        Arguments(function)


def header(kind, name):
    return Annotated[kind, Meta(extra_json_schema={"x-mcp-header": name})]


def test_headers():
    class Target(pydantic.BaseModel):
        zone: int = Field(json_schema_extra={"x-mcp-header": "Zone"})

    def function(target: Target, region: header(str | None, "Region") = None): ...

    assert Arguments(function).headers == (
        ("Zone", ("target", "zone")),
        ("Region", ("region",)),
    )
    assert Arguments(taking(str)).headers == ()

    def twice(a: header(str, "Id"), b: header(str, "id")): ...

    bad = [
        header(float, "A"),
        header(str, "a b"),
        header(str, ""),
        list[header(str, "A")],
        list[Target],
    ]
    for function in [twice, *map(taking, bad)]:
        with pytest.raises(DefinitionError, match="x-mcp-header"):
            Arguments(function)


WRITTEN = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"count": {"$anchor": "count", "type": "integer", "minimum": 1}},
    "properties": {
        "count": {"$ref": "#/$defs/count"},
        "again": {"$ref": "#count"},
        "path": {"type": "string", "pattern": "^a", "x-mcp-header": "Path"},
        "price": {"type": ["number", "null"]},
        "x-mcp-header": True,
    },
    "required": ["count"],
    "dependentRequired": {"again": ["price"]},
    "additionalProperties": False,
}


def test_a_hand_written_schema_is_published_untouched_and_enforced():
    def function(path: Path = Path(), price: Decimal | None = None, **rest): ...

    arguments = Arguments(function, schema=WRITTEN)
    assert json.dumps(arguments.schema) == json.dumps(WRITTEN)
    assert arguments.headers == (("Path", ("path",)),)
    expected = {"count": 2, "path": Path("ab"), "price": Decimal("0.1")}
    assert call(arguments, {"count": "2", "path": "ab", "price": 0.1}) == expected
    assert "count: expected integer" in refusal(arguments, {"count": "2"}, repair=False)
    text = refusal(arguments, {"count": 0, "path": "hunter2", "pth": 1})
    assert "count: must be at least 1" in text and "did you mean 'path'" in text
    assert 'path: does not satisfy {"pattern":"^a"}' in text and "hunter2" not in text
    assert "'price' is a required property, given" in refusal(
        arguments, {"count": 1, "again": 1}
    )


def test_a_hand_written_schema_in_an_older_dialect():
    pair = {"type": "array", "items": [{"type": "integer"}], "additionalItems": False}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {"x": pair},
    }
    assert call(taking(Any), {"x": [1], "unasked": 2}, schema=schema) == {"x": [1]}
    assert "x[0]" in refusal(taking(Any), {"x": ["a"]}, schema=schema)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"$schema": "urn:example:dialect"}, "not supported"),
        ({"type": "array"}, "at its root"),
        ({"required": "x"}, "invalid at"),
        ({"properties": {"x": {"$ref": "#/$defs/absent"}}}, "leads nowhere"),
        ({"properties": {"x": {"$ref": "urn:example:elsewhere"}}}, "leads nowhere"),
        ({"properties": {"y": {}}}, "no parameter for y"),
        ({"default": object()}, "only JSON"),
    ],
)
def test_bad_hand_written_schemas(change, message):
    with pytest.raises(DefinitionError, match=message):
        Arguments(taking(Any), schema={"type": "object"} | change)


def test_a_reference_to_a_file_is_not_followed(tmp_path):
    (target := tmp_path / "x.json").write_text("{}")
    with pytest.raises(DefinitionError, match="leads nowhere"):
        Arguments(
            taking(Any),
            schema={"type": "object", "properties": {"x": {"$ref": target.as_uri()}}},
        )


def test_ordinary_declarations_import_nothing_heavy():
    code = """
import sys
from arbormcp._declare import arguments
from arbormcp._schema import forms
from arbormcp._declare import results
def add(a: int, b: list[str] | None = None) -> dict[str, int]: "Add."
declared = arguments.Arguments(add)
declared.schema, declared.summary, declared.decode(b'{"a":1}'), results.Output(add)
print(*{"pydantic", "jsonschema_rs", "docstring_parser", "difflib"} & set(sys.modules))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
    )
