"""`validate=False`: what is sent and what is returned pass as they are."""

import msgspec
import pytest

from arbormcp import Context, DefinitionError, Server
from arbormcp.content import ToolResult
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "description": "How many."}},
    "required": ["n"],
}


async def test_a_tool_gets_and_gives_what_its_schemas_forbid():
    server = Server("s")

    @server.tool(validate=False, input_schema=SCHEMA, output_schema=SCHEMA)
    async def echo(ctx: Context, **sent):
        assert isinstance(ctx, Context)
        return ToolResult("done", msgspec.Raw(msgspec.json.encode(sent)))

    async with Client(server) as client:
        (listed,) = (await client.request("tools/list"))["tools"]
        sent = {"name": "echo", "arguments": {"n": "5", "ctx": 1, "more": [1]}}
        result = await client.request("tools/call", sent)
    assert listed["inputSchema"] == listed["outputSchema"] == SCHEMA
    assert result["structuredContent"] == {"n": "5", "more": [1]}
    assert result["content"] == [{"type": "text", "text": "done"}]


async def test_prompts_and_resources_get_their_strings():
    def echo(**sent):
        return str(sent)

    server = Server("s")
    server.prompt(echo, validate=False, input_schema=SCHEMA)
    server.resource("/search/{q}", validate=False)(echo)
    async with Client(server) as client:
        (listed,) = (await client.request("prompts/list"))["prompts"]
        sent = {"name": "echo", "arguments": {"m": "5"}}
        prompt = await client.request("prompts/get", sent)
        resource = await client.request("resources/read", {"uri": "/search/7"})
    assert listed["arguments"] == [
        {"name": "n", "description": "How many.", "required": True}
    ]
    assert prompt["messages"][0]["content"]["text"] == "{'m': '5'}"
    assert resource["contents"][0]["text"] == "{'q': '7'}"


def test_a_typed_parameter_is_refused_since_nothing_would_check_it():
    def count(n: int): ...

    with pytest.raises(DefinitionError, match=r"as \*\*kwargs"):
        Server("s").tool(count, validate=False)
