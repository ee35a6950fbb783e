"""A durable task acts for its signed-in person in a later run too."""

import anyio
import pytest

from arbormcp import Context, HTTPConfig, Limits, Server
from tests.auth.login.rig import Visitor, login_at
from tests.support import until
from tests.support.fleet import STATE_KEY


@pytest.mark.anyio
async def test_the_providers_token_is_there_after_a_restart(provider, tmp_path):
    tokens, store = [], tmp_path / "store.db"

    def deployed():
        login = login_at(provider.url)
        limits = Limits(grace_period=0.05, task_wait=0.05)
        url = f"sqlite:///{store}"
        server = Server("Shop", state_key=STATE_KEY, store_url=url, limits=limits)

        @server.tool(durable=True)
        async def export(ctx: Context) -> None:
            tokens.append(await login.token(ctx))
            await anyio.sleep_forever()

        return server.http_app(
            HTTPConfig(auth=login, allowed_hosts=["mcp.example.com"])
        )

    async def until_run(times):
        await until(lambda: len(tokens) >= times)

    old, new = deployed(), deployed()
    async with old.lifespan(), Visitor(old, provider) as visitor:
        await visitor.call(await visitor.sign_in(), "export")
        await until_run(1)
    async with new.lifespan():
        await until_run(2)
    assert tokens[0] == tokens[1]
    assert tokens[0].encode() not in store.read_bytes()
