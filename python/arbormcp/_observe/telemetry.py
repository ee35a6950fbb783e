"""Spans and duration metrics, by OpenTelemetry's semantic conventions for MCP."""

from collections.abc import Awaitable, Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import msgspec
from msgspec import Raw

from arbormcp._core.call.call import Call
from arbormcp._core.call.in_flight import Serve
from arbormcp._native import NOTIFICATION, REQUEST, VERSION
from arbormcp._support.urls import host_and_port
from arbormcp._wire.ambient import around_requests, exchange_span
from arbormcp._wire.errors import RPCError, StartupError, missing_extra
from arbormcp._wire.messages import Json
from arbormcp._wire.outcomes import Outcome

from .record import BUCKETS, OTHER, AuditRecord

try:
    from opentelemetry import context, metrics, propagate, trace
except ImportError:
    raise StartupError(missing_extra("Telemetry (MCP_TELEMETRY)", "otel")) from None

MAX_PROPAGATED_LENGTH = 8_192
MAX_ID_LENGTH = 128

# By the conventions these are the caller's mistakes, and not failures of the server.
_CALLERS_FAULT = {-32700, -32600, -32601, -32602, -32002}
_NAME_LABELS = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}
_HTTP_METHODS = {"GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE", "TRACE"}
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


class _ToolResult(msgspec.Struct, rename="camel"):
    is_error: Any = None


_decode = msgspec.json.Decoder(_Params).decode


class Telemetry:
    """Starts a span for each request and notification, and ends it by its record."""

    def __init__(self, methods: Container[str]) -> None:
        self._methods = methods
        self._open: dict[Call, tuple[trace.Span, dict[str, str]]] = {}
        # Both are proxies until a provider is installed, which a lifespan may yet do.
        self._tracer = trace.get_tracer("arbormcp", VERSION)
        histogram = partial(
            metrics.get_meter("arbormcp", VERSION).create_histogram,
            unit="s",
            explicit_bucket_boundaries_advisory=BUCKETS,
        )
        self._served = histogram(
            "mcp.server.operation.duration",
            description="The time from receiving an MCP request or notification to "
            "having its reply.",
        )
        self._sent = histogram(
            "mcp.client.operation.duration",
            description="The time from sending an MCP request to having its reply.",
        )

    async def in_span(self, dispatch: Serve, call: Call) -> bytes | None:
        # A batch's members come here one by one.
        if call.kind not in (REQUEST, NOTIFICATION):
            return await dispatch(call)
        try:
            params = _decode(call.body)
        except (ValueError, msgspec.DecodeError):  # dispatch says what is wrong
            params = _Params()
        name, labels = _operation(call, params, self._methods)
        parent, links = _parent(params.meta)
        span = self._tracer.start_span(
            name, parent, trace.SpanKind.SERVER, labels | _details(call, params), links
        )
        self._open[call] = span, labels
        inside = trace.set_span_in_context(span, parent)
        token = context.attach(inside)
        around_requests.set(partial(self._in_client_span, inside))
        exchange_span.set(self._exchange_span)
        try:
            return await dispatch(call)
        finally:
            context.detach(token)

    def read(self, record: AuditRecord, call: Call) -> None:
        if call not in self._open:  # It was cancelled before it began.
            return
        span, labels = self._open.pop(call)
        outcome = _outcome(call, record.outcome)
        span.set_attributes(outcome)
        span.set_attributes(
            {"arbormcp.id": record.id, "arbormcp.outcome": record.outcome}
        )
        if "error.type" in outcome:
            # Without the message, which can quote arguments.
            span.set_status(trace.StatusCode.ERROR)
        if call.accepted and call.session is not None:
            span.set_attribute("mcp.session.id", call.session.key)
        if not call.detached:  # The request that started it has been counted.
            self._served.record(record.seconds, labels | outcome)
        span.end()

    async def _in_client_span(
        self,
        of_the_call: context.Context,
        server: str,
        send: Callable[..., Awaitable[bytes]],
        method: str,
        params: Json,
        *options: Any,
    ) -> bytes:
        """A request to another server, which continues the trace from its `_meta`."""
        name, labels = method, {"mcp.method.name": method, "arbormcp.server": server}
        if method == "tools/call":
            labels["gen_ai.operation.name"] = "execute_tool"
        if method in _NAME_LABELS:
            name = f"{method} {params.get('name')}"
            labels[_NAME_LABELS[method]] = str(params.get("name"))
        parent = context.get_current()
        if not trace.get_current_span(parent).get_span_context().is_valid:
            parent = of_the_call  # The gateway sends some requests from another task.
        span = self._tracer.start_span(name, parent, trace.SpanKind.CLIENT, labels)
        given = params.get("_meta") or {}
        meta = msgspec.json.decode(given) if isinstance(given, Raw) else dict(given)
        propagate.inject(meta, trace.set_span_in_context(span, parent))
        if meta:
            params = {**params, "_meta": meta}
        outcome: dict[str, str] = {}
        began = perf_counter()
        try:
            result = await send(method, params, *options)
            if method == "tools/call" and _is_error_result(result):
                outcome["error.type"] = "tool_error"
            return result
        except RPCError as error:
            outcome["error.type"] = outcome["rpc.status_code"] = str(error.code)
            raise
        except BaseException as error:
            outcome["error.type"] = _error_type(error)
            raise
        finally:
            span.set_attributes(outcome)
            if outcome:
                span.set_status(trace.StatusCode.ERROR)
            self._sent.record(perf_counter() - began, labels | outcome)
            span.end()

    @contextmanager
    def _exchange_span(
        self, method: str, origin: str
    ) -> Iterator[Callable[[int], None]]:
        """Without the path and the query, which hold arguments and keys."""
        host, port = host_and_port(origin)
        is_known = method in _HTTP_METHODS
        attributes: dict[str, str | int] = {
            "http.request.method": method if is_known else OTHER,
            "server.address": host,
            "server.port": port,
        }

        def fail(error_type: str) -> None:
            span.set_attribute("error.type", error_type)
            span.set_status(trace.StatusCode.ERROR)

        def tell_status(status: int) -> None:
            span.set_attribute("http.response.status_code", status)
            if status >= 400:
                fail(str(status))

        with self._tracer.start_as_current_span(
            method if is_known else "HTTP",
            kind=trace.SpanKind.CLIENT,
            attributes=attributes,
            record_exception=False,  # Its text can quote the URL.
            set_status_on_exception=False,
        ) as span:
            try:
                yield tell_status
            except BaseException as error:
                fail(_error_type(error))
                raise


def _error_type(error: BaseException) -> str:
    return type(error).__name__ if isinstance(error, Exception) else "cancelled"


def _is_error_result(result: bytes) -> bool:
    try:
        return msgspec.json.decode(result, type=_ToolResult).is_error is True
    except (ValueError, msgspec.DecodeError):  # Its reader says what is wrong.
        return False


def _operation(
    call: Call, params: _Params, methods: Container[str]
) -> tuple[str, dict[str, str]]:
    """The span's name and the metric's labels, from names that the server declares."""
    method, registry = call.method, call.services.node.registry
    if not any(
        method in known for known in (methods, registry.methods, _NOTIFICATIONS)
    ):
        method = OTHER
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


def _outcome(call: Call, outcome: Outcome) -> dict[str, str]:
    """The outcome in the words of the conventions."""
    labels = {}
    if call.accepted:
        labels["mcp.protocol.version"] = call.revision.version
    if outcome == "timeout" and call.timed_out:
        labels["error.type"] = "timeout"
    elif call.error is not None:
        labels["rpc.status_code"] = str(call.error.code)
        if call.error.code not in _CALLERS_FAULT:
            labels["error.type"] = str(call.error.code)
    elif outcome == "cancelled":
        if call.method != "subscriptions/listen":  # It has no other way to end.
            labels["error.type"] = "cancelled"
    elif outcome not in ("ok", "asked"):
        labels["error.type"] = "tool_error"
    return labels
