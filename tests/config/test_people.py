"""A config file under `Login`, where people bring their own accounts."""

import json
import signal

import pytest

from arbormcp import Client
from tests.accounts.rig import Person, new_site
from tests.auth.login.provider import running_provider
from tests.config.rig import backend_table, key_table, secret_of
from tests.support.commands import RUN, write
from tests.support.fleet import posix_only


@posix_only
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_reload_brings_servers_for_peoples_own_accounts(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    key = key_table("robot", "values.TOKEN = 'of the robot'")
    path = write(tmp_path / "door.toml", key)
    with (
        running_provider() as provider,
        new_site(tmp_path) as site,
        Person(site, provider, "ann") as ann,
    ):
        site.start(provider.url, (*RUN, path))
        ann.sign_in()
        table = backend_table(
            "a", "env.GIVEN = '${caller:TOKEN}'", args=["/${caller:id}"]
        )
        write(
            path, key + table + "[servers.tracker]\nurl = '${TRACKER}'\nauth = 'caller'"
        )
        for worker in site.workers:
            worker.child.process.send_signal(signal.SIGHUP)
            worker.child.logged("Reloaded")

        ann.press(ann.open(await ann.link_for("a_connect")), "TOKEN", secret="of ann's")
        await ann.connect_tracker()
        async with ann.app(1) as app:
            facts = json.loads((await app.call_tool("a_started")).text)
            assert "ann@tracker" in (await app.call_tool("tracker_whoami")).text
        [folder] = facts["args"]
        assert facts["GIVEN"] == "of ann's"
        assert folder.endswith("#ann") and folder.count("/") == 1
        async with Client(site.workers[1].url, auth=secret_of("robot")) as robot:
            assert "of the robot" in (await robot.call_tool("a_started")).text
