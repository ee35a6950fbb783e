"""Behind a gateway, a call joins only an earlier one of the same person."""

import sys

import pytest

from arbormcp import Remote
from tests.gateway.rig import LEGACY, client_of, gateway_of, said, scripted

pytestmark = pytest.mark.anyio

TILL = """
from pathlib import Path
from arbormcp import Server

server = Server("till")

@server.tool(once=True)
def pay() -> str:
    with open("paid", "a") as file:
        file.write("x")
    return f"Receipt {len(Path('paid').read_text())}"

server.run()
"""
MIDDLE = f"""
import os, sys
from arbormcp import Remote, Server

server = Server("middle")
server.mount(Remote([sys.executable, "-c", {TILL!r}], env=os.environ, required=True))
server.run()
"""


@pytest.mark.parametrize(
    ("program", "revision"),
    [(TILL, None), (TILL, LEGACY), (MIDDLE, None)],
    ids=["shared", "a child each", "two gateways"],
)
async def test_each_persons_once_call_runs_once(tmp_path, program, revision):
    receipts = []
    for person in "ann", "bob", "ann":  # The gateway restarts in between.
        remote = Remote(
            [sys.executable, "-c", program],
            env={"XDG_STATE_HOME": str(tmp_path)},
            cwd=tmp_path,
            revision=revision,
        )
        async with client_of(gateway_of(remote), person) as client:
            receipts.append((await client.call_tool("up_pay")).content[0].text)
    assert receipts == ["Receipt 1", "Receipt 2", "Receipt 1"]


async def test_other_servers_learn_nothing_of_the_caller():
    async with client_of(gateway_of(scripted()), "ann") as client:
        line = await said(client, "up_repeat")
    assert "repeat" in line and "arbormcp/caller" not in line
