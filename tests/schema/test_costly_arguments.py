"""Arguments that a naive check would take hours over. Their costs are in benches/."""

import random
import re
import warnings
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID

import fastapi
import pydantic
import pytest
from msgspec import Meta

from arbormcp import Server
from arbormcp._declare.arguments import Arguments
from arbormcp._jsonschema.patterns import matcher
from tests.support.declaring import ask
from tests.support.sample_types import call, refusal, taking

SAME_HASH = [n * (2**61 - 1) for n in range(1, 200)]


@pytest.mark.parametrize("mark", [Meta, pydantic.Field])
def test_a_pattern_that_backtracks_is_matched_at_once(mark):
    words = taking(Annotated[str, mark(pattern=r"^(\w+ ?)*$")])
    assert call(words, {"x": "José y yo"}) == {"x": "José y yo"}
    assert "match" in refusal(words, {"x": "a" * 200 + "!"})


def test_a_text_that_is_too_long_is_not_matched():
    short = Annotated[str, Meta(pattern=r"^(?=a)(a+)+$", max_length=10)]
    assert "at most 10" in refusal(taking(short), {"x": "a" * 200 + "!"})


def test_a_pattern_means_what_it_does_in_python():
    rng = random.Random(2)
    parts = (
        r"a b é - & ~ < . * + ? | ( ) [ ] [^ ^ { } {2} {,2} \w \d \< \Z \b (?i) (?x)"
    )
    pieces = [*parts.split(), " ", "(?i)", "(?x)", "&&", "--", "[:alpha:]"]
    texts = ["".join(rng.choices("aAbé1-&~<[]{ ", k=n % 4 + 1)) for n in range(40)]
    tried = 0
    for _ in range(3000):
        pattern = "".join(rng.choices(pieces, k=rng.randrange(1, 7)))
        with warnings.catch_warnings(action="ignore"):
            try:
                python = re.compile(pattern)
            except re.error:
                continue
            ours = matcher(pattern)
        tried += 1
        for text in texts:
            assert bool(ours(text)) == bool(python.search(text)), (pattern, text)
    assert tried > 1000


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (set[int], SAME_HASH),
        (frozenset[UUID], [str(UUID(int=n)) for n in SAME_HASH]),
        (dict[int, int], dict.fromkeys(map(str, SAME_HASH), 1)),
    ],
    ids=["set", "uuids", "keys"],
)
def test_numbers_that_all_have_one_hash_are_refused(hint, value):
    assert "one hash" in refusal(taking(hint), {"x": value})
    model = pydantic.create_model("M", v=(hint, ...))
    assert "one hash" in refusal(taking(model), {"x": {"v": value}})


def test_a_set_may_be_large_or_repeat_an_item():
    sent = [*range(1000), *[7] * 1000]
    assert call(taking(set[int]), {"x": sent}) == {"x": set(range(1000))}


def test_a_multiple_may_have_any_number_of_digits():
    thirds = taking(Annotated[Decimal, Meta(multiple_of=3)])
    assert call(thirds, {"x": "9" * 5000})["x"] == Decimal("9" * 5000)
    assert "multiple of 3" in refusal(thirds, {"x": "9" * 5000 + "1"})


@dataclass
class Folder:
    size: int
    parts: "list[Folder | Leaf | Link]"


@dataclass
class Leaf:
    number: int
    kind: Literal["leaf"] = "leaf"


@dataclass
class Link:
    number: int
    kind: Literal["link"] = "link"


def test_a_member_is_found_by_its_keys_and_its_tag():
    tree = taking(Folder | Leaf | Link)
    parts = [{"number": "2", "kind": "link"}, {"number": "3", "kind": ""}]
    assert call(tree, {"x": {"size": "1", "parts": parts}}) == {
        "x": Folder(1, [Link(2), Leaf(3)])
    }
    assert "did you mean 'parts'" in refusal(tree, {"x": {"size": 1, "part": []}})
    assert "x.number: expected integer" in refusal(tree, {"x": {"number": "a"}})


@pytest.mark.parametrize(
    ("name", "spelt"), [("a/b", "a~1b"), ("a~b", "a~0b"), ("a b", "a%20b")]
)
def test_repair_follows_an_escaped_reference(name, spelt):
    schema = {
        "type": "object",
        "properties": {"x": {"$ref": f"#/$defs/{spelt}/anyOf/0"}},
        "$defs": {name: {"anyOf": [{"type": "integer"}]}},
    }
    assert call(Arguments(taking(Any), schema=schema), {"x": "5"}) == {"x": 5}


def test_an_openapi_tool_repairs_deep_in_a_recursive_union():
    node = {"$ref": "#/components/schemas/Node"}
    members = [
        {"properties": {"child": node, name: {"type": "integer"}}} for name in "ab"
    ]
    body = {"content": {"application/json": {"schema": {"properties": {"x": node}}}}}
    app = fastapi.FastAPI()

    @app.post("/echo", operation_id="echo")
    async def echo(request: fastapi.Request):
        return await request.json()

    document = app.openapi()
    document["paths"]["/echo"]["post"]["requestBody"] = body
    document["components"] = {"schemas": {"Node": {"anyOf": members}}}
    sent, expected = {"a": "1", "b": "x"}, {"a": 1, "b": "x"}
    for _ in range(40):
        sent, expected = {"child": sent}, {"child": expected}
    params = {"name": "echo", "arguments": {"x": sent}}
    (result,) = ask(Server.from_openapi(app), ("tools/call", params))
    assert result["structuredContent"] == {"x": expected}
