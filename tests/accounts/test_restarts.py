"""What people have connected outlasts the workers, and a change of the state key."""

import json
import os
from base64 import b64encode
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tests.accounts.rig import Person, link_in, new_site
from tests.gateway.rig import is_running, pid_of
from tests.support import until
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


def store_format_1(redis, owner, record):
    """Spelt out here, so that a change to the format fails the test."""
    name = "accounts:person:" + sha256(json.dumps([owner]).encode()).hexdigest()
    purpose = b'[1,"login records","accounts"]'
    cipher = AESGCM(HKDF(SHA256(), 32, None, purpose).derive(STATE_KEY.encode()))
    nonce = os.urandom(12)
    data = cipher.encrypt(nonce, json.dumps(record).encode(), name.encode())
    sealed = {"nonce": b64encode(nonce).decode(), "data": b64encode(data).decode()}
    key = f"arbormcp:Front%20door:{name}"
    redis.command("SET", key, json.dumps({"format": 1, **sealed}), "EX", "600")
    return key


async def test_an_old_record_and_a_change_that_no_worker_heard(
    provider, redis, tmp_path
):
    account = {
        "title": "NOTES_TOKEN",
        "version": "1",
        "connected_at": 1,
        "secret": "dlo",
    }
    record = {"accounts": {"secret:NOTES_TOKEN": account}, "sealed_at": 1}
    key = store_format_1(redis, f"{provider.url}#ann", record)
    with new_site(tmp_path) as site, Person(site, provider, "ann") as ann:
        both = f"{NEW_KEY},{STATE_KEY}"
        site.start(provider.url, MCP_STORE_URL=redis.url, MCP_STATE_KEY=both)
        ann.sign_in()
        async with ann.app() as app:
            assert (await app.call_tool("backwards")).text == "old"
            assert int(redis.command("TTL", key)) > 399 * 86_400
            pid = await pid_of(app, "notes_calls")

            redis.command("DEL", key)
            redis.command("CLIENT", "KILL", "TYPE", "pubsub")
            await until(lambda: not is_running(pid))
            assert link_in(await app.call_tool("backwards"))
