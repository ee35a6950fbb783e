"""Declares a function on a server of its own, and asks for it as a client does."""

import json

import anyio
from jsonschema import Draft202012Validator

from arbormcp import Server
from arbormcp.testing import Client


def ask(server, *requests):
    """The result of each request, a pair of a method and its params."""

    async def main():
        async with Client(server) as client:
            return [await client.request(*request) for request in requests]

    return anyio.run(main)


def giving(annotation, value):
    async def function():
        return value

    function.__annotations__ = {"return": annotation}
    return function


def as_tool(function, arguments=None, **options):
    """The tool's listing, and its result, which fits the listed schema."""
    server = Server("s")
    server.tool(function, name="t", **options)
    sent = {"name": "t", "arguments": arguments or {}}
    listing, result = ask(server, ("tools/list",), ("tools/call", sent))
    (tool,) = listing["tools"]
    if "outputSchema" in tool and not result.get("isError"):
        Draft202012Validator(tool["outputSchema"]).validate(result["structuredContent"])
    return tool, result


def as_resource(function):
    server = Server("s")
    server.resource("x://a", name="r")(function)
    return ask(server, ("resources/read", {"uri": "x://a"}))[0]


def as_prompt(function, arguments=None):
    server = Server("s")
    server.prompt(function, name="p")
    sent = {"name": "p", "arguments": arguments or {}}
    listing, result = ask(server, ("prompts/list",), ("prompts/get", sent))
    return listing["prompts"][0], result


def sent_for(annotation, value, **options):
    """What a tool sends for the value. Its text and a resource's say the same."""
    _, result = as_tool(giving(annotation, value), **options)
    assert not result.get("isError"), result
    sent = result["structuredContent"]
    assert json.loads(result["content"][0]["text"]) == sent
    if not options:
        (contents,) = as_resource(giving(annotation, value))["contents"]
        assert json.loads(contents["text"]) == sent
    return sent


def received(function, arguments, **options):
    """The text that the tool answers with."""
    return as_tool(function, arguments, **options)[1]["content"][0]["text"]
