"""The one validator: its verdicts, its wording, and what it refuses to fetch."""

import http.server
import random
import threading

import pytest
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator

from arbormcp._jsonschema.pointer import resolve
from arbormcp._jsonschema.validator import InvalidSchema, Validator
from arbormcp._jsonschema.walk import with_definitions
from arbormcp._support.numbers import parse

NODE = {"$ref": "#/$defs/node"}
LEAVES = [
    {"type": "integer"},
    {"type": "string", "pattern": r"^\w+$"},
    {"enum": [1, "a", None]},
    {"required": ["a"]},
    {"uniqueItems": True},
    {"minimum": 1},
    {"$ref": "#/properties/anyOf/oneOf/1"},
    {"$ref": "#/properties/anyOf/allOf/0/anyOf/0"},
]
TARGETS = {
    "oneOf": [{"type": "null"}, {"type": "object"}],
    "allOf": [{"anyOf": [{"type": "array"}, {}]}],
}


def some_schema(rng, depth):
    if not depth:
        return rng.choice(LEAVES)
    inner = [some_schema(rng, depth - 1) for _ in range(3)]
    forms = [
        *({word: inner} for word in ("anyOf", "oneOf", "allOf")),
        {"anyOf": inner[:2], "allOf": inner[2:], "unevaluatedProperties": False},
        {"properties": {"a": inner[0]}, "additionalProperties": inner[1]},
        {"items": inner[0]},
        {"not": inner[0]},
    ]
    return rng.choice(forms)


def some_value(rng, depth):
    kind = rng.randrange(3 if depth else 1)
    if kind == 0:
        return rng.choice([0, 1, 1.5, True, None, "a", "é", "a b"])
    parts = [some_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return parts if kind == 1 else dict(zip("ab", parts, strict=False))


@pytest.mark.parametrize(
    "dialect", [Draft202012Validator, Draft7Validator, Draft4Validator]
)
def test_it_agrees_with_an_independent_validator(dialect):
    rng = random.Random(1)
    verdicts = []
    for _ in range(150):
        schema = {
            "$schema": dialect.META_SCHEMA["$schema"],
            "properties": {"x": some_schema(rng, 2), "anyOf": TARGETS},
        }
        ours = Validator(schema)
        for _ in range(8):
            value = {"x": some_value(rng, 2)}
            verdicts.append(dialect(schema).is_valid(value))
            assert ours.accepts(value) == verdicts[-1], (schema, value)
            assert bool(ours.violations(value)) != verdicts[-1]
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf", "allOf"])
def test_a_fault_deep_in_a_recursive_schema_is_reported(keyword):
    """Explaining each member at each level would take 2**100 steps."""
    members = [
        {"properties": {"child": NODE, "n": {"minimum": n}}, "type": "object"}
        for n in (1, 2)
    ]
    value = {"n": 0}
    for _ in range(100):
        value = {"child": value}
    validator = Validator({**NODE, "$defs": {"node": {keyword: members}}})
    assert len(validator.violations(value)) == 1


def test_a_schema_may_contain_itself():
    node = {"type": "object", "properties": {"n": {"type": "integer"}}}
    node["properties"]["next"] = node
    validator = Validator(with_definitions(node))
    ((path, keyword, _),) = validator.violations({"next": {"next": {"n": "1"}}})
    assert (path, keyword) == (("next", "next", "n"), "type")


def test_a_small_value_gets_every_violation_and_a_large_one_its_first():
    validator = Validator({"items": {"pattern": "^a"}})
    words = 'does not satisfy {"pattern":"^a"}'
    assert validator.violations(["hunter2", "a", "b"]) == [
        ((0,), "pattern", words),
        ((2,), "pattern", words),
    ]
    assert len(validator.violations(["b"] * 100_000)) == 1


@pytest.mark.parametrize(
    ("schema", "text", "is_valid"),
    [
        ({"multipleOf": 0.01}, "0.07", True),
        ({"maximum": 1}, "0.12345678901234567890123", True),
        ({"type": "string"}, "0.12345678901234567890123", False),
        ({"uniqueItems": True}, f"[{10**30}, {10**30 + 1}]", True),
        ({"uniqueItems": True}, "[[1], [1.0]]", False),
        ({"format": "email"}, '"no"', True),
        ({"pattern": r"^a\Z"}, '"a"', True),
        ({"pattern": r"^a\Z"}, '"ab"', False),
        ({"pattern": "^a$"}, r'"a\n"', False),
        ({"pattern": "^(a+)+$"}, f'"{"a" * 200}!"', False),
        ({"pattern": r"^(?=a)(a+)+\1$"}, f'"{"a" * 200}!"', False),
    ],
)
def test_numbers_formats_and_patterns(schema, text, is_valid):
    assert (Validator(schema).violations(parse(text)) == []) == is_valid


def test_a_reference_is_never_fetched(tmp_path):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    (tmp_path / "any.json").write_text("{}")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{web.server_port}/any.json"
            for address in (url, (tmp_path / "any.json").as_uri()):
                for keyword in ("$ref", "$schema"):
                    with pytest.raises(InvalidSchema):
                        Validator({keyword: address}).check_schema()
        finally:
            web.shutdown()
    assert asked == []


def test_pointers():
    document = {"a/b": {"~1": [0, {"c d": 1}]}, "codes": {200: 2}}
    assert resolve(document, "#/a~1b/~01/1/c%20d") == 1
    assert resolve(document, "#/codes/200") == 2
    assert resolve(document, "#") is document
    for reference in (
        "#/a/b",
        "#/a~1b/~01/-1",
        "#/a~1b/~01/2",
        "#name",
        "other#/codes",
    ):
        with pytest.raises(LookupError):
            resolve(document, reference)
