"""GitHub's API behind tool search, and the model-labelled queries for it."""

import json
from pathlib import Path

from arbormcp import Server
from tests.openapi import corpus

DOCUMENT = corpus.FOLDER / "github.json"
LINES = Path(__file__).with_name("github_queries.tsv").read_text("utf-8").splitlines()


def github(**options):
    """No operation is called, and the address is on loopback in case one ever is."""
    return Server.from_openapi(DOCUMENT, base_url="http://127.0.0.1:9", **options)


def queries(half):
    """Pairs of an operation's id and the query that should find it."""
    return [line.split("\t")[1:] for line in LINES if line.startswith(half + "\t")]


def is_tool_of(operation, name):
    """A name that would pass 64 characters keeps its first 55, and gains a hash."""
    expected = operation.replace("/", "_")
    if len(expected) > 64:
        return name[:-9] == expected[:55]
    return name == expected


async def found_among_five(client, half):
    """How many of that half's queries find their operation."""
    found = 0
    for operation, query in queries(half):
        result = await client.call_tool("search_tools", {"query": query})
        tools = result.structured_content["tools"]
        assert len(tools) <= 5
        found += any(is_tool_of(operation, tool["name"]) for tool in tools)
    return found


async def listing_tokens(client):
    """Estimated as compact JSON bytes ÷ 4."""
    listing = await client.request("tools/list")
    assert "nextCursor" not in listing
    return len(json.dumps(listing, separators=(",", ":"))) / 4


if __name__ == "__main__":
    github(tool_search=True).run()
