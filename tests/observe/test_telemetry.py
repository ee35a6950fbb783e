"""Spans and metrics, gathered by the real SDK in a real server."""

import json
import sys
from itertools import count
from pathlib import Path

import pytest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai
from opentelemetry.semconv._incubating.attributes import jsonrpc_attributes as jsonrpc
from opentelemetry.semconv._incubating.attributes import mcp_attributes as mcp
from opentelemetry.semconv._incubating.metrics.mcp_metrics import (
    MCP_SERVER_OPERATION_DURATION,
)
from opentelemetry.semconv.attributes.rpc_attributes import RPC_STATUS_CODE

from arbormcp import Server, StartupError
from tests.support import (
    KEY,
    MODERN,
    PREFIX,
    SAMPLE,
    Child,
    call,
    events,
    legacy,
    notification,
    request,
    serving_http,
    text_of,
    wait_until,
)
from tests.support.scripted_http import Upstream, answer, drop

PARENT = "b7ad6b7169203331"
SECRET = "hunter2-secret"
numbers = count(1)


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def web(request):
    with serving_http(
        Path(__file__).with_name("traced.py"),
        env={"MCP_BACKEND": request.param, "MCP_TELEMETRY": "On"},
    ) as web:
        yield web


class Trace:
    def __init__(self, web):
        self.web = web
        self.id = f"{next(numbers):032x}"
        self.meta = {"traceparent": f"00-{self.id}-{PARENT}-01"}

    def spans(self):
        return [
            span
            for span in gathered(self.web)["spans"]
            if span["context"]["trace_id"] == f"0x{self.id}"
        ]


@pytest.fixture
def trace(web):
    return Trace(web)


def gathered(web):
    return web.ask(call("gathered")).json()["result"]["structuredContent"]


def series(web):
    return [
        point
        for metric in gathered(web)["metrics"]
        for point in metric["data"]["data_points"]
    ]


def test_a_call_continues_the_callers_trace_into_its_thread(web, trace):
    reply = web.ask(
        call("inner", id=7, meta=trace.meta | {"baggage": "tenant=acme"})
    ).json()
    assert text_of(reply) == "acme"
    query, span = trace.spans()
    assert (span["name"], span["kind"]) == ("tools/call inner", "SpanKind.SERVER")
    assert (span["parent_id"], query["parent_id"]) == (
        f"0x{PARENT}",
        span["context"]["span_id"],
    )
    assert span["status"] == {"status_code": "UNSET"}
    assert len(span["attributes"].pop("arbormcp.id")) == 32
    assert span["attributes"] == {
        "arbormcp.outcome": "ok",
        mcp.MCP_METHOD_NAME: "tools/call",
        mcp.MCP_PROTOCOL_VERSION: MODERN,
        gen_ai.GEN_AI_TOOL_NAME: "inner",
        gen_ai.GEN_AI_OPERATION_NAME: "execute_tool",
        jsonrpc.JSONRPC_REQUEST_ID: "7",
        "network.transport": "tcp",
        "network.protocol.name": "http",
    }
    assert text_of(web.ask(call("inner")).json()) == "None"
    assert len(trace.spans()) == 2


def test_the_trace_reaches_the_upstream(web, trace, issuer):
    meta = trace.meta | {"tracestate": "vendor=1", "baggage": "tenant=acme"}
    assert (
        text_of(web.ask(call("fetch", {"url": issuer.url}, meta=meta)).json())
        == "fetched"
    )
    span, of_the_call = trace.spans()
    assert (span["name"], span["kind"]) == ("GET", "SpanKind.CLIENT")
    assert span["parent_id"] == of_the_call["context"]["span_id"]
    assert "authorization" not in issuer.headers
    assert (
        issuer.headers["traceparent"]
        == f"00-{trace.id}-{span['context']['span_id'][2:]}-01"
    )
    assert (issuer.headers["tracestate"], issuer.headers["baggage"]) == (
        "vendor=1",
        "tenant=acme",
    )


def test_each_attempt_at_an_upstream_has_a_span_without_its_url(web, trace):
    with Upstream() as upstream:
        upstream.script(drop, answer(b"", 503), answer({}))
        url = f"{upstream.url}/{SECRET}?key={SECRET}"
        web.ask(call("fetch", {"url": url}, meta=trace.meta))
    *attempts, _ = trace.spans()
    common = {
        "http.request.method": "GET",
        "server.address": "127.0.0.1",
        "server.port": upstream.server_port,
    }
    assert [span["attributes"] for span in attempts] == [
        common | {"error.type": "NetworkFailure"},
        common | {"error.type": "503", "http.response.status_code": 503},
        common | {"http.response.status_code": 200},
    ]
    assert [
        seen.headers["traceparent"].split("-")[2] for seen in upstream.requests
    ] == [span["context"]["span_id"][2:] for span in attempts]
    assert SECRET not in json.dumps(gathered(web))


def test_a_request_of_an_openapi_tool_has_a_client_span(web, trace):
    with Upstream() as upstream:
        upstream.script(answer({}))
        web.ask(call("mount_api", {"url": upstream.url}))
        web.ask(call("api_user", {"name": SECRET}, meta=trace.meta))
    sent, served = trace.spans()
    assert (sent["name"], sent["kind"]) == ("GET", "SpanKind.CLIENT")
    assert sent["parent_id"] == served["context"]["span_id"]
    assert sent["attributes"]["http.response.status_code"] == 200
    [seen] = upstream.requests
    assert sent["context"]["span_id"][2:] in seen.headers["traceparent"]
    assert SECRET not in json.dumps(gathered(web))


@pytest.mark.parametrize(
    "junk",
    ["nonsense", 7, None, ["a"], "x" * 100_000],
    ids=lambda junk: type(junk).__name__,
)
def test_a_broken_trace_context_is_ignored(web, junk):
    meta = dict.fromkeys(("traceparent", "tracestate", "baggage"), junk)
    assert text_of(web.ask(call("inner", meta=meta)).json()) == "None"


@pytest.mark.parametrize(
    ("tool", "how", "error", "code"),
    [
        ("end", "tool", "tool_error", None),
        ("end", "bug", "tool_error", None),
        ("end", "result", "tool_error", None),
        ("end", "lookalike", None, None),
        ("end", "rpc", "4001", "4001"),
        ("slow", None, "timeout", None),
        (SECRET, None, None, "-32602"),
    ],
)
def test_outcomes_are_told_without_their_texts(web, trace, tool, how, error, code):
    web.ask(call(tool, {"how": how, "secret": SECRET} if how else {}, meta=trace.meta))
    [span] = trace.spans()
    assert (
        span["attributes"].get("error.type"),
        span["attributes"].get(RPC_STATUS_CODE),
    ) == (error, code)
    assert span["status"] == {"status_code": "ERROR" if error else "UNSET"}
    everything = json.dumps(gathered(web))
    assert SECRET not in everything and KEY not in everything


def test_a_span_that_was_current_becomes_a_link(web, trace):
    outer = Trace(web)
    web.ask(
        call(
            "relay",
            {"message": request("tools/list", meta=trace.meta)},
            meta=outer.meta,
        )
    )
    [span], [displaced] = trace.spans(), outer.spans()
    assert span["parent_id"] == f"0x{PARENT}"
    assert [link["context"] for link in span["links"]] == [displaced["context"]]


def test_a_cancelled_call(web, trace):
    with web.streamed(
        call("endless", meta=trace.meta | {"progressToken": 1})
    ) as response:
        next(events(response))
    [span] = wait_until(trace.spans)
    assert span["attributes"]["error.type"] == "cancelled"


def test_a_listener_that_leaves_is_no_error(web, trace):
    with web.streamed(
        request("subscriptions/listen", {"notifications": {}}, meta=trace.meta)
    ) as response:
        next(events(response))
    [span] = wait_until(trace.spans)
    assert "error.type" not in span["attributes"]


def test_prompts_resources_notifications_and_sessions(web, trace):
    session, meta = web.session("2025-03-26"), {"_meta": trace.meta}
    batch = [legacy("prompts/get", {"name": "greet", **meta})]
    web.post("/mcp", json=batch, headers=session)
    web.ask(legacy("resources/read", {"uri": f"user://{SECRET}", **meta}), session)
    web.ask(notification("notifications/initialized", meta), session)
    spans = trace.spans()
    assert [span["name"] for span in spans] == [
        "prompts/get greet",
        "resources/read",
        "notifications/initialized",
    ]
    prompt, resource, _ = (span["attributes"] for span in spans)
    assert (prompt["gen_ai.prompt.name"], prompt[mcp.MCP_PROTOCOL_VERSION]) == (
        "greet",
        "2025-03-26",
    )
    assert resource[mcp.MCP_RESOURCE_URI] == "user://{email}"
    assert (
        prompt[mcp.MCP_SESSION_ID]
        == resource[mcp.MCP_SESSION_ID]
        != session["Mcp-Session-Id"]
    )


def test_a_task_has_a_span_of_its_own_and_is_counted_once(web, trace):
    web.ask(
        call(
            "job", capabilities={"extensions": {PREFIX + "tasks": {}}}, meta=trace.meta
        )
    )
    wait_until(lambda: len(trace.spans()) == 2)
    assert {span["attributes"].get("arbormcp.task") for span in trace.spans()} == {
        None,
        True,
    }
    assert [
        one["count"]
        for one in series(web)
        if one["attributes"].get("gen_ai.tool.name") == "job"
    ] == [1]


def test_names_that_clients_make_up_create_no_series(web):
    def make_up(name):
        for message in (
            request(name),
            notification(name),
            call(name),
            request("prompts/get", {"name": name}),
            request("resources/read", {"uri": f"user://{name}"}),
            request("tools/list", meta={PREFIX + "protocolVersion": name}),
        ):
            web.ask(message)

    gathered(web)
    make_up("first")
    before = len(series(web))
    make_up("second")
    assert len(series(web)) == before
    [metric] = gathered(web)["metrics"]
    assert (metric["name"], metric["unit"]) == (MCP_SERVER_OPERATION_DURATION, "s")
    assert metric["data"]["data_points"][0]["explicit_bounds"][-1] == 300


def test_stdio(backend):
    with Child(
        Path(__file__).with_name("traced.py"),
        env={"MCP_BACKEND": backend, "MCP_TELEMETRY": "1"},
    ) as child:
        child.send(
            b"not json\n",
            legacy("ping", id=2) | {"params": {"_meta": 7}},
            call("inner"),
        )
        assert sum("error" in child.receive() for _ in range(3)) == 2
        spans = child.ask(call("gathered"))["result"]["structuredContent"]["spans"]
    assert [span["name"] for span in spans] == ["ping", "query", "tools/call inner"]
    assert (spans[2]["parent_id"], spans[2]["attributes"]["network.transport"]) == (
        None,
        "pipe",
    )


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, "arbormcp._observe.telemetry", raising=False)
    monkeypatch.setenv("MCP_API_KEY", KEY)
    with pytest.raises(StartupError, match=r"\[otel\]"):
        Server("traced", telemetry=True).http_app()


def test_features_that_are_off_import_nothing():
    with serving_http("-X", "importtime", SAMPLE) as web:
        assert web.ask(call("add", {"a": 1, "b": 2})).status_code == 200
    imported = {
        line.rpartition("|")[2].strip() for line in web.child.stderr.splitlines()
    }
    assert "arbormcp._transport.asgi.authentication" in imported
    assert not imported & {"jwt", "cryptography", "httpx", "opentelemetry", "coredis"}


@pytest.mark.parametrize(
    ("name", "error"), [("fine", None), ("refuse", "tool_error"), ("none", "-32602")]
)
def test_a_call_to_another_server_has_a_client_span(web, trace, name, error):
    web.ask(call("consult", {"name": name}, meta=trace.meta))
    spans = {(span["kind"], span["name"]): span for span in trace.spans()}
    client = spans["SpanKind.CLIENT", f"tools/call {name}"]
    served = spans["SpanKind.SERVER", "tools/call consult"]
    assert client["parent_id"] == served["context"]["span_id"]
    assert client["attributes"][gen_ai.GEN_AI_TOOL_NAME] == name
    assert client["attributes"].get("error.type") == error
