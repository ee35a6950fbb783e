"""The same machinery as a client meets it."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from mcp import types as sdk
from msgspec import Meta

from arbormcp import Context, Server
from arbormcp.content import Audio, Message
from arbormcp.testing import Client
from tests.support.sample_types import Colour, Person, Query, Upload

pytestmark = pytest.mark.anyio


@dataclass
class Stats:
    avg: float | None


@pytest.fixture
def server():
    server = Server("types", "1.0.0")

    @server.tool
    async def echo(
        ctx: Context,
        n: int = 10,
        query: Query | Upload | None = None,
        body: str | None = None,
        dry_run: bool = False,
    ) -> str:
        return repr([n, query, body, dry_run])

    @server.tool
    def greet(person: Person) -> list[Person]:
        return [person]

    @server.tool
    async def stats(empty: bool) -> Stats:
        return Stats(math.nan if empty else 1.5)

    @server.tool
    async def beep():
        return ["listen", Audio(b"\0", "audio/wav")]

    @server.resource("page://{n}{?colour}")
    async def page(n: int, colour: Colour = Colour.RED) -> dict:
        return {"n": n, "colour": colour}

    @server.prompt
    async def count(n: int):
        return Message("assistant", str(n + 1))

    return server


@pytest.mark.parametrize(
    ("sent", "received"),
    [
        ({"n": "5"}, [5, None, None, False]),
        ({"n": 5.0}, [5, None, None, False]),
        ({"n": None, "body": "[1,2]"}, [10, None, "[1,2]", False]),
        ({"query": '{"text":"a"}'}, [10, Query("a"), None, False]),
        (None, [10, None, None, False]),
    ],
)
async def test_arguments_as_models_send_them(server, sent, received):
    async with Client(server) as client:
        result = await client.request("tools/call", {"name": "echo", "arguments": sent})
    assert result["content"] == [{"type": "text", "text": repr(received)}]


async def test_faults_come_back_as_one_tool_error(server):
    async with Client(server) as client:
        result = await client.call_tool("echo", {"n": True, "dryRun": True})
    assert result.is_error
    assert result.text.splitlines() == [
        "Invalid arguments:",
        "- n: expected integer, got boolean",
        "- dryRun: unknown key; did you mean 'dry_run'?",
    ]


async def test_nan_is_a_tool_error(server):
    async with Client(server) as client:
        assert (
            await client.call_tool("stats", {"empty": False})
        ).structured_content == {"avg": 1.5}
        result = await client.call_tool("stats", {"empty": True})
    assert result.is_error and "avg: NaN" in result.text


@pytest.mark.parametrize(
    ("revision", "structured", "sound"),
    [
        ("2026-07-28", list, "audio"),
        ("2025-06-18", dict, "audio"),
        ("2024-11-05", type(None), "text"),
    ],
)
async def test_results_suit_the_revision(server, revision, structured, sound):
    async with Client(server, revision=revision) as client:
        people = await client.request(
            "tools/call", {"name": "greet", "arguments": {"person": {"name": "a"}}}
        )
        blocks = await client.request("tools/call", {"name": "beep"})
    assert type(people.get("structuredContent")) is structured
    assert people["content"][0]["text"].startswith('[{"name":"a"')
    assert [block["type"] for block in blocks["content"]] == ["text", sound]


async def test_resources_and_prompts_get_typed_arguments(server):
    async with Client(server) as client:
        page = await client.request("resources/read", {"uri": "page://7?colour=green"})
        prompt = await client.request(
            "prompts/get", {"name": "count", "arguments": {"n": "1"}}
        )
    assert page["contents"][0]["text"] == '{"n":7,"colour":"green"}'
    assert prompt["messages"] == [
        {"role": "assistant", "content": {"type": "text", "text": "2"}}
    ]


@dataclass
class Cat:
    kind: Literal["cat"]


@dataclass
class Dog:
    kind: Literal["dog"]
    bark: str


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("dog", "pet.bark: is required (string)"),
        ("cow", 'pet.kind: expected "cat" or "dog"'),
    ],
)
async def test_a_tagged_union_blames_the_member_that_was_meant(server, kind, fault):
    @server.tool
    async def adopt(pet: Cat | Dog): ...

    async with Client(server) as client:
        result = await client.call_tool("adopt", {"pet": {"kind": kind}})
    assert result.text == f"Invalid arguments:\n- {fault}"


async def test_an_anchored_pattern_refuses_a_trailing_newline(server):
    @server.tool
    async def tag(name: Annotated[str, Meta(pattern=r"^[a$]\$$")], n: int = 0): ...

    async with Client(server) as client:
        for rest in ({}, {"n": "1"}):
            assert not (await client.call_tool("tag", {"name": "$$", **rest})).is_error
            assert (
                r"pattern ^[a$]\$$"
                in (await client.call_tool("tag", {"name": "a$\n", **rest})).text
            )


async def test_the_official_sdks_results_keep_their_meaning(server):
    image = {"type": "image", "data": "AA==", "mimeType": "image/png"}

    @server.tool
    async def draw() -> list[sdk.TextContent | sdk.ImageContent]:
        return [sdk.TextContent(type="text", text="a"), sdk.ImageContent(**image)]

    @server.tool
    async def fail() -> sdk.CallToolResult:
        return sdk.CallToolResult(
            content=await draw(), structured_content={"n": 1}, is_error=True
        )

    async with Client(server, revision="2025-11-25") as client:
        drawn, failed = [
            await client.request("tools/call", {"name": name})
            for name in ("draw", "fail")
        ]
    assert drawn == {"content": [{"type": "text", "text": "a"}, image]}
    assert failed == drawn | {"structuredContent": {"n": 1}, "isError": True}
