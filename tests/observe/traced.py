"""A server that installs its OpenTelemetry providers late, and reports their data."""

import json

import anyio
from opentelemetry import baggage, metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import arbormcp
from arbormcp import Context, RPCError, Server, ToolError
from arbormcp.content import ToolResult
from arbormcp.http import Client

spans, reader = InMemorySpanExporter(), InMemoryMetricReader()


def lifespan():
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([reader]))
    yield


server = Server("traced", lifespan=lifespan)


@server.tool
def inner() -> str:
    with trace.get_tracer("test").start_as_current_span("query"):
        return str(baggage.get_baggage("tenant"))


@server.tool
async def fetch(url: str) -> str:
    async with Client(url) as client:
        await client.get("/keys/")
    return "fetched"


@server.tool
async def mount_api(url: str) -> None:
    name = {"name": "name", "in": "path", "schema": {"type": "string"}}
    paths = {"/users/{name}": {"get": {"operationId": "user", "parameters": [name]}}}
    api = Server.from_openapi({"openapi": "3.1.0", "paths": paths}, base_url=url)
    server.mount(api, "api")


@server.tool
async def consult(name: str) -> bool:
    """Calls another server, as a client."""
    other = Server("other")
    other.tool(lambda: 1, name="fine")

    @other.tool
    def refuse():
        raise ToolError("No.")

    async with arbormcp.Client(other) as client:
        return (await client.call_tool(name)).is_error


@server.tool
async def end(how: str, secret: str):
    if how == "result":
        return ToolResult(secret, is_error=True)
    if how == "lookalike":
        return {"list": [], "isError": True}
    raise {
        "tool": ToolError(secret),
        "rpc": RPCError(4001, secret),
        "bug": KeyError(secret),
    }[how]


@server.tool(timeout=0.01)
async def slow():
    await anyio.sleep_forever()


@server.tool
async def endless(ctx: Context):
    await ctx.report_progress(1)
    await anyio.sleep_forever()


@server.tool
async def relay(message: dict) -> None:
    """Hands the server a message inside a span, as an instrumented host would."""
    await server.handle(json.dumps(message).encode())


@server.tool(task=True)
async def job() -> str:
    return "done"


@server.resource("user://{email}")
def user(email: str) -> str:
    return email


@server.prompt
def greet() -> str:
    return "hello"


@server.tool
async def gathered() -> dict:
    finished = [json.loads(span.to_json()) for span in spans.get_finished_spans()]
    data = reader.get_metrics_data()
    resources = json.loads(data.to_json())["resource_metrics"] if data else []
    found = [
        metric
        for one in resources
        for scope in one["scope_metrics"]
        for metric in scope["metrics"]
    ]
    return {"spans": finished, "metrics": found}


if __name__ == "__main__":
    server.run()
