"""What people have connected outlasts the workers, and a change of the state key."""

import pytest

from tests.accounts.rig import Person, link_in, new_site
from tests.support.fleet import STATE_KEY

pytestmark = pytest.mark.anyio

NEW_KEY = "another state key that is just as long as the first"


async def test_a_restart_with_a_rotated_key(provider, redis, tmp_path):
    async def check():
        for worker in 0, 1:
            async with ann.app(worker) as app:
                assert (await app.call_tool("backwards")).text == "tpek"
                assert (await app.call_tool("tracker_whoami")).text == "ann@tracker"

    with new_site(tmp_path) as site, Person(site, provider, "ann") as ann:
        site.start(provider.url, MCP_STORE_URL=redis.url)
        ann.sign_in()
        await ann.enter("kept")
        await ann.connect_tracker()
        await check()

        both = f"{NEW_KEY},{STATE_KEY}"
        site.start(provider.url, MCP_STORE_URL=redis.url, MCP_STATE_KEY=both)
        site.tracker_state(expire="ann@tracker")  # Renewing it seals them anew.
        await check()

        site.start(provider.url, MCP_STORE_URL=redis.url, MCP_STATE_KEY=NEW_KEY)
        ann.sign_in()
        await check()

        site.start(provider.url, MCP_STORE_URL=redis.url)
        ann.sign_in()
        async with ann.app() as app:
            assert link_in(await app.call_tool("backwards"))
