"""One confirm-before-delete tool, with the official Python client."""

import pytest
from mcp.types import ElicitResult

from tests.conformance.scenarios import ASKED, RESULTS, SERVER
from tests.support.official_client import connect

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize(
    ("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")]
)
async def test_confirm_before_delete(anyio_backend, transport, mode, version):
    asked = []

    async def answer(context, params):
        asked.append(params.message)
        if "a.txt" in params.message:
            return ElicitResult(action="accept", content={"reason": "old"})
        return ElicitResult(action="decline")

    async with connect(
        SERVER, transport, anyio_backend, mode=mode, elicitation_callback=answer
    ) as client:
        assert client.protocol_version == version
        results = [
            await client.call_tool("delete", {"name": name})
            for name in ("b.txt", "a.txt")
        ]
    assert asked == ASKED
    assert [[result.is_error, result.content[0].text] for result in results] == RESULTS
