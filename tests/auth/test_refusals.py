"""The rate limit, and how refusals look from the official client."""

from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from tests.support import call, legacy, request
from tests.support.guarded import ADMIN, READER, guarded
from tests.support.issuer import bearer


def test_the_limit_is_per_principal_and_says_when_to_retry(backend):
    with guarded(backend, MCP_CALLS_PER_MINUTE=3) as web:
        assert web.ask(call("purge"), READER).status_code == 403
        counted = (
            call("whoami"),
            request("prompts/get", {"name": "greet"}),
            legacy("resources/read", {"uri": "item://a"}),
        )
        assert [web.ask(message, READER).status_code for message in counted] == [
            200
        ] * 3
        for message in counted:
            refused = web.ask(message, bearer("reader-next-key-0123456789"))
            error, wait = refused.json()["error"], int(refused.headers["retry-after"])
            assert refused.status_code == error["code"] == 429
            assert 1 <= wait <= 60 and error["data"] == {"retryAfter": wait}
            assert f"Retry in {wait} s" in error["message"]
        assert web.ask(request("tools/list"), READER).status_code == 200
        assert web.ask(call("whoami"), ADMIN).status_code == 200


@asynccontextmanager
async def official(web, mode, headers):
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False) as http,
        Client(streamable_http_client(web.url, http_client=http), mode=mode) as client,
    ):
        yield client


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_client_shows_the_reason_and_carries_on(
    anyio_backend, mode, issuer
):
    issuer.down = True
    with guarded(anyio_backend, issuer, MCP_CALLS_PER_MINUTE=1) as web:
        async with official(web, mode, READER) as client:
            with pytest.raises(MCPError, match="needs the scopes: admin"):
                await client.call_tool("purge")
            assert not (await client.call_tool("whoami")).is_error
            with pytest.raises(MCPError, match=r"1 calls? a minute. Retry in \d+ s"):
                await client.call_tool("whoami")
            assert (await client.list_tools()).tools

        for token, reason in (
            ("wrong", "token is not valid"),
            (issuer.token(), "keys are unavailable"),
        ):
            with pytest.RaisesGroup(
                pytest.RaisesExc(MCPError, match=reason),
                flatten_subgroups=True,
                allow_unwrapped=True,
            ):
                async with official(web, mode, bearer(token)):
                    pass
