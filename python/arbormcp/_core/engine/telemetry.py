"""Spans and a duration metric, by OpenTelemetry's semantic conventions for MCP."""

import time
from collections.abc import Callable
from typing import Any

import anyio
import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.in_flight import Work
from arbormcp._native import NOTIFICATION, REQUEST, VERSION
from arbormcp._wire.errors import StartupError, missing_extra
from arbormcp._wire.messages import present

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


def traced(dispatch: Callable[[Call], Work]) -> Callable[[Call], Work]:
    # Both are proxies until a provider is installed, which a lifespan may yet do.
    tracer = trace.get_tracer("arbormcp", VERSION)
    duration = metrics.get_meter("arbormcp", VERSION).create_histogram(
        "mcp.server.operation.duration",
        "s",
        "The time from receiving an MCP request or notification to having its reply.",
        explicit_bucket_boundaries_advisory=BUCKETS,
    )

    async def traced_dispatch(call: Call) -> bytes | None:
        if call.kind not in (
            REQUEST,
            NOTIFICATION,
        ):  # a batch's members come here one by one
            return await dispatch(call)
        started = time.perf_counter()
        try:
            params = _decode(call.body)
        except (ValueError, msgspec.DecodeError):  # dispatch says what is wrong
            params = _Params()
        name, labels = _operation(call, params)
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
                span.set_status(
                    trace.StatusCode.ERROR
                )  # without the message, which can quote arguments
            if call.accepted and call.session is not None:
                span.set_attribute("mcp.session.id", call.session.key)
            if call.task is None:  # the request that started a task has been counted
                duration.record(time.perf_counter() - started, labels | outcome)
            span.end()
            context.detach(token)

    return traced_dispatch


def _operation(call: Call, params: _Params) -> tuple[str, dict[str, str]]:
    """The span's name and the metric's labels. They hold only names that the server itself declares."""
    method, registry = call.method, call.engine.registry
    if not (
        method in call.engine.routes
        or method in registry.methods
        or method in _NOTIFICATIONS
    ):
        method = "_OTHER"
    labels = {
        "mcp.method.name": method,
        "network.transport": "tcp" if call.peer.remote else "pipe",
    }
    if call.peer.remote:
        labels["network.protocol.name"] = "http"
    target = params.name if isinstance(params.name, str) else ""
    if method == "tools/call":
        labels["gen_ai.operation.name"] = "execute_tool"
    if method == "tools/call" and target in registry.tools:
        return f"{method} {target}", labels | {"gen_ai.tool.name": target}
    if method == "prompts/get" and target in registry.prompts:
        return f"{method} {target}", labels | {"gen_ai.prompt.name": target}
    return method, labels


def _details(call: Call, params: _Params) -> dict[str, Any]:
    """For the span alone. A template stands in for its URI, whose variables are arguments."""
    about_resource = call.method.startswith("resources/") and isinstance(
        params.uri, str
    )
    found = call.engine.registry.locate(params.uri) if about_resource else None
    return present(
        **{
            "jsonrpc.request.id": str(call.id)[:MAX_ID_LENGTH]
            if call.kind == REQUEST
            else None,
            "mcp.resource.uri": found[0].key if found else None,
            "arbormcp.task": True if call.task else None,
        }
    )


def _parent(meta: _Carrier | None) -> tuple[context.Context, list[trace.Link]]:
    """The trace in `_meta` wins. One that is already current, such as the HTTP request's, becomes a link."""
    current = context.get_current()
    sent = msgspec.structs.asdict(meta) if meta else {}
    carrier = {
        name: text
        for name, text in sent.items()
        if type(text) is str and len(text) <= MAX_PROPAGATED_LENGTH
    }
    if not carrier:
        return current, []
    parent = propagate.extract(carrier, current)
    outer = trace.get_current_span(current)
    displaced = (
        outer.get_span_context().is_valid
        and trace.get_current_span(parent) is not outer
    )
    return parent, [trace.Link(outer.get_span_context())] if displaced else []


def _outcome(call: Call, finished: bool) -> dict[str, str]:
    outcome = {"mcp.protocol.version": call.revision.version} if call.accepted else {}
    result = call.result
    if error := call.error if finished else call.interruption:
        outcome["rpc.status_code"] = str(error.code)
        if error.code not in _CALLERS_FAULT:
            outcome["error.type"] = str(error.code)
    elif finished:
        if call.method == "tools/call" and (
            result.endswith(b'],"isError":true}')
            if isinstance(result, bytes)
            else (result or {}).get("isError")
        ):
            outcome["error.type"] = "tool_error"
    elif call.scope is not None and call.scope.deadline <= anyio.current_time():
        outcome["error.type"] = "timeout"
    elif call.method != "subscriptions/listen":  # which has no other way to end
        outcome["error.type"] = "cancelled"
    return outcome
