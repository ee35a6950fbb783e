"""What is published for a document's schemas, and what is enforced."""

import json

import pytest
from jsonschema import Draft202012Validator

from tests.openapi.support import INTEGER, TEXT, one, parameter, posting, record, ref

pytestmark = pytest.mark.anyio


async def test_arguments_are_repaired_or_refused_before_anything_is_sent(api):
    source = one(
        "DELETE /{id}",
        parameter("id", "path", INTEGER),
        parameter("dry_run", "query", {"type": "boolean"}),
    )
    refusal = await api.refusal(source, {"id": "abc", "dryRun": True})
    assert "id: expected integer" in refusal
    assert "did you mean 'dry_run'" in refusal
    arguments = {"id": "7", "dry_run": "true"}
    assert (await api.sent(source, arguments)).target == "/7?dry_run=true"
    await api.refusal(source, arguments, repair_arguments=False)
    sent = await api.sent(source, {"id": 7, "trace": 1}, ignored_arguments=["trace"])
    assert sent.target == "/7"


@pytest.mark.parametrize(
    ("written", "published"),
    [
        (TEXT | {"nullable": True}, {"type": ["string", "null"]}),
        (
            TEXT | {"enum": ["a", 1], "nullable": True},
            {"type": ["string", "null"], "enum": ["a", "1", None]},
        ),
        (
            {"type": "number", "minimum": 0, "exclusiveMinimum": True},
            {"type": "number", "exclusiveMinimum": 0},
        ),
        ({"const": "a", "title": "A", "example": "a", "x-b": 1}, {"enum": ["a"]}),
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"type": "String", "required": True, "pattern": r"\p{L}"}, TEXT),
        (INTEGER | {"default": "ten", "maximum": "many"}, INTEGER),
        (True, {}),
        (
            {"allOf": [INTEGER | {"maximum": 9}, {"maximum": 5}], "description": "D"},
            INTEGER | {"maximum": 5, "description": "D"},
        ),
        (
            {"properties": {"a": TEXT}, "unevaluatedProperties": False, "required": []},
            {
                "type": "object",
                "properties": {"a": TEXT},
                "additionalProperties": False,
            },
        ),
    ],
)
async def test_keywords_become_portable(api, written, published):
    schema = await api.schema(posting(record(value=written)))
    assert schema["properties"]["value"] == published
    Draft202012Validator.check_schema(schema)


async def test_all_of_is_merged_without_what_is_read_only(api):
    schemas = {
        "Id": INTEGER | {"readOnly": True},
        "Base": record("id", "name", id=ref("Id"), name=TEXT, description=TEXT),
    }
    merged = {"allOf": [ref("Base"), record("size", size=INTEGER)]}
    assert await api.schema(posting(merged, schemas=schemas)) == {
        "type": "object",
        "properties": {"name": TEXT, "description": TEXT, "size": INTEGER},
        "required": ["name", "size"],
        "additionalProperties": False,
    }


async def test_a_cycle_is_published_flat_and_checked_to_any_depth(api):
    children = {"type": "array", "items": ref("Tree")}
    schemas = {"Tree": record("size", size=INTEGER, children=children)}
    source = posting(record(tree=ref("Tree")), schemas=schemas)
    tree = (await api.schema(source))["properties"]["tree"]
    assert tree["properties"]["children"]["items"] == {"type": "object"}

    def nested(size):
        tree = {"size": size}
        for _ in range(8):
            tree = {"size": 0, "children": [tree]}
        return {"tree": tree}

    assert (await api.sent(source, nested("5"))).json == nested(5)
    assert "children[0].size: expected integer" in await api.refusal(
        source, nested("x")
    )


async def test_subtypes_that_inherit_their_own_union(api):
    mapping = {"cat": "#/components/schemas/Cat", "dog": "Dog"}
    pet = record("kind", kind=TEXT) | {
        "oneOf": [ref("Cat"), ref("Dog")],
        "discriminator": {"propertyName": "kind", "mapping": mapping},
    }
    schemas = {
        "Pet": pet,
        "Cat": {"allOf": [ref("Pet"), record("lives", lives=INTEGER)]},
        "Dog": {"allOf": [ref("Pet"), record("tricks", tricks=INTEGER)]},
    }
    source = posting(ref("Pet"), schemas=schemas)
    members = (await api.schema(source))["properties"]["body"]["anyOf"]
    assert [one["properties"]["kind"]["enum"] for one in members] == [["cat"], ["dog"]]
    cat = {"kind": "cat", "lives": 9}
    assert (await api.sent(source, {"body": cat})).json == cat
    await api.refusal(source, {"body": cat | {"kind": "dog"}})


async def test_schemas_that_are_only_circles(api):
    schemas = {
        "A": {"anyOf": [ref("B"), INTEGER]},
        "B": {"anyOf": [ref("A"), TEXT]},
        "C": ref("C"),
        "D": {"type": "array", "items": ref("D")},
    }
    source = posting(record(a=ref("A"), c=ref("C"), d=ref("D")), schemas=schemas)
    assert "$ref" not in json.dumps(await api.schema(source))
    arguments = {"a": "x", "c": 1, "d": [[[]]]}
    assert (await api.sent(source, arguments)).json == arguments
    await api.refusal(source, {"a": []})


async def test_a_schema_that_doubles_at_every_level_stays_small(api):
    schemas = {"L3000": INTEGER}
    for level in range(3000):
        following = ref(f"L{level + 1}")
        schemas[f"L{level}"] = record(a=following, b=following, n=INTEGER)
    source = posting(ref("L0"), schemas=schemas)
    assert len(json.dumps(await api.schema(source))) < 24_000
    value = {"n": "x"}
    for _ in range(30):
        value = {"a": value}
    assert "expected integer" in await api.refusal(source, value)


async def test_conditions_are_enforced(api):
    either = record(a=TEXT, b=TEXT) | {
        "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
        "not": {"properties": {"a": {"const": "no"}}, "required": ["a"]},
    }
    source = posting(either)
    await api.sent(source, {"body": {"a": "x"}})
    for value in ({}, {"a": "x", "b": "y"}, {"a": "no"}):
        await api.refusal(source, {"body": value})


async def test_a_deep_recursive_union_is_checked_without_trying_every_path(api):
    """Three members at each of forty levels would otherwise never end."""
    members = [record(of=ref("Rule"), op={"const": op}) for op in ("a", "b", "c")]
    schemas = {"Rule": {"oneOf": [*members, INTEGER]}}
    source = posting(record(rule=ref("Rule")), schemas=schemas)
    good, bad = 1, []
    for _ in range(40):
        good, bad = {"of": good, "op": "c"}, {"of": bad, "op": "c"}
    assert (await api.sent(source, {"rule": good})).json == {"rule": good}
    await api.refusal(source, {"rule": bad})


async def test_a_pattern_is_enforced_without_quoting_the_value(api):
    source = posting(record(code=TEXT | {"pattern": "^[a-z]+$"}))
    refusal = await api.refusal(source, {"code": "SECRET"})
    assert refusal.endswith('code: does not satisfy {"pattern":"^[a-z]+$"}')
