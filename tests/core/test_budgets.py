"""Which budget holds for a result, and what a result that cannot be cut does."""

import json
from dataclasses import dataclass

import jsonschema
import pytest

from arbormcp import (
    Depends,
    Server,
)
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio


@dataclass
class Row:
    id: int
    subject: str


def rows() -> list[Row]:
    return [Row(n, "Printer on fire") for n in range(1_000)]


async def test_the_nearest_budget_holds(monkeypatch, connect):
    monkeypatch.setenv("MCP_MAX_RESULT_TOKENS", "100")
    server, child = Server("desk"), Server("child", max_tokens=200)
    server.tool(rows, name="of_operator")
    child.tool(rows, name="of_server")
    child.tool(rows, name="of_tool", max_tokens=400)
    server.mount(child)

    @server.middleware
    async def reverse(ctx, call_next):
        return (await call_next())[::-1]

    budgets = {"of_operator": 100, "of_server": 200, "of_tool": 400}
    async with connect(server) as client:
        for listed in await client.list_tools():
            result = await client.call_tool(listed.name)
            assert 0.7 < len(result.text) / 4 / budgets.pop(listed.name) <= 1
            jsonschema.validate(result.structured_content, listed.output_schema)
            kept = json.loads(result.content[0].text)
            if isinstance(kept, dict):
                kept = kept["result"]
            assert kept[0]["id"] == 999
            assert f"{1000 - len(kept)} of 1000 items" in result.text
    assert not budgets


async def test_what_cannot_be_cut_is_an_error_and_commits_nothing(server):
    events = []

    def get_db():
        yield
        events.append("commit")

    @server.tool(max_tokens=50)
    def dump(db=Depends(get_db)) -> str:
        return "x" * 1_000

    async with Client(server) as client:
        result = await client.call_tool("dump")
    assert result.is_error and "less" in result.text
    assert not events
