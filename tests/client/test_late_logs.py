"""On stdio, a call does not hear the log of one that was given up before it."""

import json

import pytest

from arbormcp import Client, Error
from tests.gateway.rig import scripted

pytestmark = pytest.mark.anyio

REPLY = '{"jsonrpc": "2.0", "id": ID, "result": {"content": []}}'


def logging(text):
    params = {"level": "error", "data": text}
    log = {"jsonrpc": "2.0", "method": "notifications/message", "params": params}
    return {"line": f"{json.dumps(log)}\n{REPLY}"}


async def test_a_log_after_a_time_out_goes_to_the_client_and_not_the_next_call():
    of_client, of_calls = [], []

    def hear(message):
        of_calls.append(message.data)

    async with Client(
        scripted(), on_log=lambda one: of_client.append(one.data)
    ) as client:
        with pytest.raises(Error):
            await client.call_tool("hold", timeout=0.05)
        await client.call_tool("raw", logging("in doubt"), on_log=hear)
        await client.call_tool("raw", logging("own"), on_log=hear)
    assert of_calls == ["own"]
    assert sorted(of_client) == ["in doubt", "own"]
