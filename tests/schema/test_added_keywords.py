"""What `json_schema_extra` publishes of an argument is enforced."""

from typing import Annotated

import msgspec
import pytest
from pydantic import Field, create_model

from arbormcp import Server
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio

CASES = [
    (int, {"maximum": 5}, 5, 6),
    (int, {"maximum": 5}, "5", "6"),
    (int | None, {"exclusiveMinimum": 0}, None, 0),
    (float | None, {"multipleOf": 0.1}, 0.3, 0.35),
    (str, {"pattern": "^a+$"}, "aa", "ab"),
    (str | None, {"maxLength": 2}, "ab", "abc"),
    (str, {"enum": ["a", "b"]}, "a", "c"),
    (int, {"const": 1}, 1, 2),
    (list[int], {"uniqueItems": True}, [1, 2], [1, "1"]),
    (list[str], {"items": {"type": "string", "minLength": 1}}, ["a"], [""]),
    (dict[str, int], {"required": ["a"]}, {"a": 1}, {"b": 1}),
]


@pytest.mark.parametrize(("hint", "keywords", "good", "bad"), CASES)
@pytest.mark.parametrize("place", ["Field", "Meta", "model"])
async def test_an_added_keyword_is_enforced(place, hint, keywords, good, bad):
    mark = Field(json_schema_extra=keywords)
    if place == "Meta":
        mark = msgspec.Meta(extra_json_schema=keywords)
    hint = Annotated[hint, mark]
    if place == "model":
        hint = create_model("Box", value=(hint, ...))
        good, bad = {"value": good}, {"value": bad}
    server = Server("s")

    @server.tool
    async def take(value: hint) -> None: ...

    async with Client(server) as client:
        [listed] = await client.list_tools()
        assert "x-arbormcp" not in repr(listed)
        assert not (await client.call_tool("take", {"value": good})).is_error
        refused = await client.call_tool("take", {"value": bad})
    assert refused.is_error and "Invalid arguments" in refused.text
