"""How well tool search does on the 1,234 operations of GitHub's API."""

import os

import pytest

from arbormcp.testing import Client
from tests.extensions.github_search import (
    found_among_five,
    github,
    listing_tokens,
    queries,
)
from tests.openapi import corpus

pytestmark = pytest.mark.skipif(
    not os.environ.get("ARBORMCP_NODE_TESTS"), reason="set ARBORMCP_NODE_TESTS=1"
)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_four_queries_in_five_find_their_operation():
    corpus.fetch()
    assert len(queries("held-out")) == 100
    async with Client(github(tool_search=True)) as client:
        assert await listing_tokens(client) < 1000
        assert await found_among_five(client, "held-out") >= 80
