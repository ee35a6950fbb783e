"""Spans and a duration metric, by OpenTelemetry's semantic conventions for MCP."""

import time
from collections.abc import Container
from typing import Any

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.in_flight import Serve
from arbormcp._native import NOTIFICATION, REQUEST, VERSION
from arbormcp._wire.errors import StartupError, missing_extra
from arbormcp._wire.messages import is_tool_error

try:
    from opentelemetry import context, metrics, propagate, trace
except ImportError:
    raise StartupError(missing_extra("Telemetry (MCP_TELEMETRY)", "otel")) from None

BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
MAX_PROPAGATED_LENGTH = 8_192
MAX_ID_LENGTH = 128

# By the conventions these are the caller's mistakes, and not failures of the server.
_CALLERS_FAULT = {-32700, -32600, -32601, -32602, -32002}
_NOTIFICATIONS = {
    f"notifications/{name}"
    for name in ("initialized", "cancelled", "progress", "roots/list_changed")
}


class _Carrier(msgspec.Struct):
    traceparent: Any = None
    tracestate: Any = None
    baggage: Any = None


class _Params(msgspec.Struct):
    name: Any = None
    uri: Any = None
    meta: _Carrier | None = msgspec.field(default=None, name="_meta")


_decode = msgspec.json.Decoder(_Params).decode


def traced(dispatch: Serve, methods: Container[str]) -> Serve:
    """`dispatch`, with a span and a measurement for each request and notification."""
    # Both are proxies until a provider is installed, which a lifespan may yet do.
    tracer = trace.get_tracer("arbormcp", VERSION)
    duration = metrics.get_meter("arbormcp", VERSION).create_histogram(
        "mcp.server.operation.duration",
        "s",
        "The time from receiving an MCP request or notification to having its reply.",
        explicit_bucket_boundaries_advisory=BUCKETS,
    )

    async def traced_dispatch(call: Call) -> bytes | None:
        # A batch's members come here one by one.
        if call.kind not in (REQUEST, NOTIFICATION):
            return await dispatch(call)
        started = time.perf_counter()
        try:
            params = _decode(call.body)
        except (ValueError, msgspec.DecodeError):  # dispatch says what is wrong
            params = _Params()
        name, labels = _operation(call, params, methods)
        parent, links = _parent(params.meta)
        span = tracer.start_span(
            name, parent, trace.SpanKind.SERVER, labels | _details(call, params), links
        )
        token = context.attach(trace.set_span_in_context(span, parent))
        finished = False
        try:
            reply = await dispatch(call)
            finished = True
            return reply
        finally:
            outcome = _outcome(call, finished)
            span.set_attributes(outcome)
            if "error.type" in outcome:
                # Without the message, which can quote arguments.
                span.set_status(trace.StatusCode.ERROR)
            if call.accepted and call.session is not None:
                span.set_attribute("mcp.session.id", call.session.key)
            if not call.detached:  # The request that detached it has been counted.
                duration.record(time.perf_counter() - started, labels | outcome)
            span.end()
            context.detach(token)

    return traced_dispatch


def inject_trace(meta: dict[str, Any]) -> None:
    propagate.inject(meta)


def _operation(
    call: Call, params: _Params, methods: Container[str]
) -> tuple[str, dict[str, str]]:
    """The span's name and the metric's labels, from names that the server declares."""
    method, registry = call.method, call.services.node.registry
    if not any(
        method in known for known in (methods, registry.methods, _NOTIFICATIONS)
    ):
        method = "_OTHER"
    labels = {"mcp.method.name": method, "network.transport": "pipe"}
    if call.peer.remote:
        labels |= {"network.transport": "tcp", "network.protocol.name": "http"}
    target = params.name if isinstance(params.name, str) else ""
    if method == "tools/call":
        labels["gen_ai.operation.name"] = "execute_tool"
    if method == "tools/call" and target in registry.tools:
        return f"{method} {target}", labels | {"gen_ai.tool.name": target}
    if method == "prompts/get" and target in registry.prompts:
        return f"{method} {target}", labels | {"gen_ai.prompt.name": target}
    return method, labels


def _details(call: Call, params: _Params) -> dict[str, Any]:
    """For the span alone."""
    details: dict[str, Any] = {}
    if call.kind == REQUEST:
        details["jsonrpc.request.id"] = str(call.id)[:MAX_ID_LENGTH]
    if call.method.startswith("resources/") and isinstance(params.uri, str):
        found = call.services.node.registry.locate(params.uri)
        if found is not None:
            # A template stands in for its URI, whose variables are arguments.
            details["mcp.resource.uri"] = found[0].key
    if call.detached:
        details["arbormcp.task"] = True
    return details


def _parent(meta: _Carrier | None) -> tuple[context.Context, list[trace.Link]]:
    """The trace in `_meta` wins. One that is already current becomes a link."""
    current = context.get_current()
    carrier = {
        name: text
        for name, text in msgspec.structs.asdict(meta or _Carrier()).items()
        if type(text) is str and len(text) <= MAX_PROPAGATED_LENGTH
    }
    if not carrier:
        return current, []
    parent = propagate.extract(carrier, current)
    outer = trace.get_current_span(current)
    displaced = trace.get_current_span(parent) is not outer
    if displaced and outer.get_span_context().is_valid:
        return parent, [trace.Link(outer.get_span_context())]
    return parent, []


def _outcome(call: Call, finished: bool) -> dict[str, str]:
    outcome = {}
    if call.accepted:
        outcome["mcp.protocol.version"] = call.revision.version
    error = call.error if finished else call.final_error
    if error is not None:
        outcome["rpc.status_code"] = str(error.code)
        if error.code not in _CALLERS_FAULT:
            outcome["error.type"] = str(error.code)
    elif finished:
        if call.method == "tools/call" and is_tool_error(call.result):
            outcome["error.type"] = "tool_error"
    elif call.timed_out:
        outcome["error.type"] = "timeout"
    elif call.method != "subscriptions/listen":  # It has no other way to end.
        outcome["error.type"] = "cancelled"
    return outcome
