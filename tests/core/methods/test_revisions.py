"""Which era serves a request, the errors of each, and results for each revision."""

import pytest

from tests.conformance.server import server as conformance
from tests.core.methods.server import ICON
from tests.core.methods.wire import LEGACY, code_of, old_call, send, speak
from tests.support import (
    MODERN,
    PREFIX,
    call,
    initialize,
    legacy,
    notification,
    request,
    text_of,
)

pytestmark = pytest.mark.anyio

VERSION, CAPABILITIES = PREFIX + "protocolVersion", PREFIX + "clientCapabilities"
SUM = {"name": "add", "arguments": {"a": 1, "b": 2}}


def test_one_pipe_serves_both_eras(child):
    assert child.ask(legacy("ping"))["result"] == {}
    assert code_of(child.ask(legacy("tools/call", SUM))) == -32602
    assert child.ask(request("tools/call", SUM))["result"]["structuredContent"] == 3
    assert code_of(child.ask(legacy("tools/call", SUM))) == -32602
    assert code_of(child.ask(request("initialize", initialize()["params"]))) == -32601

    child.ask(initialize("2025-06-18"))
    with_token = legacy("tools/call", {**SUM, "_meta": {"progressToken": 1}})
    assert child.ask(with_token)["result"]["structuredContent"] == {"result": 3}
    assert child.ask(request("tools/call", SUM))["result"]["structuredContent"] == 3


def test_over_http_the_session_beats_the_header_which_beats_the_default(web):
    def structured(message, headers):
        return web.ask(message, headers).json()["result"].get("structuredContent")

    message, newer = legacy("tools/call", SUM), {"MCP-Protocol-Version": "2025-06-18"}
    assert structured(message, {}) is None
    assert structured(message, newer) == {"result": 3}
    assert structured(message, {**web.session("2025-03-26"), **newer}) is None
    assert structured(request("tools/call", SUM), {"Mcp-Session-Id": "ignored"}) == 3


@pytest.mark.parametrize(
    ("message", "headers", "status", "code"),
    [
        (legacy("tools/list"), {"MCP-Protocol-Version": MODERN}, 400, -32602),
        (legacy("tools/list"), {"MCP-Protocol-Version": "1999-01-01"}, 400, -32602),
        (legacy("tools/list", {"_meta": {VERSION: MODERN}}), {}, 400, -32602),
        (legacy("tools/list", {"_meta": {CAPABILITIES: {}}}), {}, 400, -32602),
        (request("tools/list", meta={CAPABILITIES: []}), {}, 400, -32602),
        (
            request("nothing", meta={VERSION: "2099-01-01"}),
            {"Mcp-Method": "other"},
            400,
            -32020,
        ),
        (request("nothing", meta={VERSION: "2099-01-01"}), {}, 400, -32022),
        *[
            (request(method), {}, 404, -32601)
            for method in (
                "nothing",
                "initialize",
                "ping",
                "logging/setLevel",
                "resources/subscribe",
                "tasks/list",
            )
        ],
        *[
            (legacy(method), {}, 200, -32601)
            for method in ("nothing", "server/discover", "tasks/get")
        ],
        (call("missing"), {}, 200, -32602),
        (request("tools/call"), {}, 200, -32602),
        (request("tools/call", {"name": "add", "arguments": [1, 2]}), {}, 200, -32602),
        (request("prompts/get", {"name": "missing"}), {}, 200, -32602),
        (request("prompts/get", {"name": "letter"}), {}, 200, -32602),
        (call("fail", {"code": 7}), {}, 200, 7),
        (call("fail", {"code": -32002}), {}, 200, -32602),
        (call("fail", {"code": -32042}), {}, 200, -32603),
        (old_call("fail", {"code": -32002}), {}, 200, -32002),
        ({"jsonrpc": "1.0", "id": 1, "method": "ping"}, {}, 400, -32600),
    ],
)
def test_the_error_table(web, message, headers, status, code):
    response = web.ask(message, headers)
    assert (response.status_code, code_of(response.json()), response.json()["id"]) == (
        status,
        code,
        1,
    )


def test_an_unreadable_id_is_null_only_where_the_revision_has_no_other_form(web):
    for version, expected in (
        ("2025-06-18", None),
        ("2025-11-25", "absent"),
        (MODERN, "absent"),
    ):
        headers = {"MCP-Protocol-Version": version, "Content-Type": "application/json"}
        response = web.post("/mcp", content=b"{", headers=headers)
        assert (response.status_code, code_of(response.json())) == (400, -32700)
        assert response.json().get("id", "absent") == expected


async def test_discovery(server):
    result = (await send(server, request("server/discover")))["result"]
    identity = {
        "name": "protocol",
        "version": "1.0.0",
        "title": "Protocol",
        "icons": [{"src": ICON}],
    }
    assert (result["_meta"][PREFIX + "serverInfo"], result["instructions"]) == (
        identity,
        "Be brief.",
    )
    assert result["supportedVersions"] == [MODERN, *reversed(LEGACY)]
    refusal = await send(server, request("tools/list", meta={VERSION: "2099-01-01"}))
    assert refusal["error"]["data"] == {
        "supported": result["supportedVersions"],
        "requested": "2099-01-01",
    }


@pytest.mark.parametrize("asked", [*LEGACY, MODERN, "1999-01-01"])
async def test_the_handshake(server, asked):
    result = (await send(server, initialize(asked)))["result"]
    version = result["protocolVersion"]
    assert version == (asked if asked in LEGACY else "2025-11-25")
    assert ("completions" in result["capabilities"]) == (version >= "2025-03-26")
    assert "extensions" not in result["capabilities"]
    assert ("title" in result["serverInfo"]) == (version >= "2025-06-18")
    assert ("icons" in result["serverInfo"]) == (version >= "2025-11-25")


@pytest.mark.parametrize("version", [*LEGACY, MODERN])
async def test_definitions_are_shaped_for_the_revision(server, version):
    expected = (
        {"title": "Title", "_meta": {"example.com/rank": 1}}
        if version >= "2025-06-18"
        else {}
    )
    expected |= {"icons": [{"src": ICON}]} if version >= "2025-11-25" else {}
    for method, member in [
        ("prompts/list", "prompts"),
        ("resources/list", "resources"),
        ("resources/templates/list", "resourceTemplates"),
        ("tools/list", "tools"),
    ]:
        entry = (await speak(server, version, method))["result"][member][0]
        assert {
            key: entry[key] for key in entry.keys() & {"title", "icons", "_meta"}
        } == expected
    assert ("annotations" in entry) == (version >= "2025-03-26")
    output = {MODERN: "integer", "2025-11-25": "object", "2025-06-18": "object"}.get(
        version
    )
    assert entry.get("outputSchema", {}).get("type") == output


@pytest.mark.parametrize("version", [*LEGACY, MODERN])
async def test_results_are_shaped_for_the_revision(server, version):
    result = (await speak(server, version, "tools/call", {"name": "media"}))["result"]
    assert [block["type"] for block in result["content"]] == [
        "audio" if version >= "2025-03-26" else "text",
        "resource_link" if version >= "2025-06-18" else "text",
    ]
    assert result["_meta"].pop("trace") == "t"
    assert (result.get("resultType"), list(result["_meta"])) == (
        ("complete", [PREFIX + "serverInfo"]) if version == MODERN else (None, [])
    )
    for uri in "nothing://here", "note://2", "note://two":
        error = (await speak(server, version, "resources/read", {"uri": uri}))["error"]
        assert (error["code"], error["data"]) == (
            -32602 if version == MODERN else -32002,
            {"uri": uri},
        )


BATCH = [
    legacy("tools/call", SUM, id="sum"),
    notification("notifications/roots/list_changed"),
    legacy("nothing", id=2),
    {**initialize(), "id": 3},
    7,
]


def check_batch(replies):
    assert (replies[0]["id"], text_of(replies[0])) == ("sum", "3")
    assert [(one["id"], code_of(one)) for one in replies[1:]] == [
        (2, -32601),
        (3, -32600),
        (None, -32600),
    ]


def test_batches_on_stdio(child):
    assert code_of(child.ask(BATCH)) == -32600
    child.ask(initialize("2025-03-26"))
    child.send([BATCH[1]])
    check_batch(child.ask(BATCH))
    assert code_of(child.ask([])) == -32600
    assert child.rest() == []


def test_batches_over_http_in_one_revision_only(web):
    session = web.session("2025-03-26")
    check_batch(web.post("/mcp", json=BATCH, headers=session).json())
    assert web.post("/mcp", json=[BATCH[1]], headers=session).status_code == 202
    for version in "2024-11-05", "2025-06-18", "2025-11-25", MODERN:
        response = web.post(
            "/mcp", json=BATCH, headers={"MCP-Protocol-Version": version}
        )
        assert (response.status_code, code_of(response.json())) == (400, -32600)


async def test_a_hand_written_schema_is_enforced(revision):
    async def is_error(**arguments):
        params = {"name": "json_schema_2020_12_tool", "arguments": arguments}
        return (await speak(conformance, revision, "tools/call", params))["result"].get(
            "isError", False
        )

    async with conformance.running():
        assert not await is_error(contactMethod="phone", phone="1")
        assert await is_error(contactMethod="phone", email="a@example.com")
        assert await is_error(email="a@example.com", address={"city": []})
