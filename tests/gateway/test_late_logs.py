"""What a shared child says after its reply to one caller reaches no other."""

import pytest

from arbormcp import Remote, testing
from arbormcp._wire.params import CALLER_META
from arbormcp.auth import Principal
from tests.client.test_late_logs import logging
from tests.client.website import serving
from tests.gateway.rig import LEGACY, MODERN, client_of, gateway_of, scripted

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("revision", [MODERN, LEGACY])
@pytest.mark.parametrize(
    "names", [("ann", "bob"), ("api-key", "api-key"), ("team", "team"), (None, None)]
)
async def test_a_late_log_reaches_no_other_client(names, revision):
    server = gateway_of(scripted(shared=True))
    one, other = (
        testing.Client(server, principal=name and Principal(name), revision=revision)
        for name in names
    )
    async with one, other:
        await one.call_tool("up_raw", logging("own"))
        await other.call_tool("up_raw", logging("late, of the first call"))
    assert (one.logs, other.logs) == ([("error", "own")], [])


async def test_the_callers_of_a_gateway_in_front_are_told_apart():
    async def call_for(caller, text):
        params = {"name": "up_raw", "arguments": logging(text)}
        await front.request("tools/call", {**params, "_meta": {CALLER_META: caller}})

    async with client_of(gateway_of(scripted()), "front") as front:
        await call_for("ann", "own")
        await call_for("bob", "late, of ann's call")
    assert front.logs == [("error", "own")]


async def test_a_gateway_names_its_caller_in_a_read_too():
    callers = []

    def respond(visit):
        if visit.method == "server/discover":
            offer = {"supportedVersions": [MODERN], "capabilities": {"resources": {}}}
            return visit.result(offer)
        if visit.method == "resources/read":
            callers.append(visit.message["params"]["_meta"].get(CALLER_META))
            return visit.result({"contents": []})
        resources = [{"name": "note", "uri": "note://1"}]
        visit.result({"resources": resources, "resourceTemplates": []})

    with serving(respond) as site:
        server = gateway_of(Remote(site.url, revision=MODERN))
        async with client_of(server, "ann") as ann, client_of(server, "bob") as bob:
            for client in ann, bob, ann:
                await client.read_resource((await client.list_resources())[0].uri)
    assert callers[0] == callers[2] != callers[1]
