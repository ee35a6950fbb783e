"""What the official conformance suite expects of a server, on the public API alone."""

import json
from base64 import b64decode
from dataclasses import dataclass
from itertools import count
from typing import Annotated, Literal

import anyio
from msgspec import Meta

from arbormcp import Context, RPCError, Server, ToolError
from arbormcp.content import Audio, EmbeddedResource, Image

server = Server("conformance", "1.0.0")

PNG = b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)
WAV = b64decode("UklGRiYAAABXQVZFZm10IBAAAAABAAEAQB8AAAB9AAACABAAZGF0YQIAAAAAAA==")
PIXEL = Image(PNG, "image/png")

# Content


@server.tool
def test_simple_text() -> str:
    """Return text."""
    return "This is a simple text response for testing."


@server.tool
def test_image_content() -> Image:
    """Return an image."""
    return PIXEL


@server.tool
def test_audio_content() -> Audio:
    """Return a sound."""
    return Audio(WAV, "audio/wav")


@server.tool
def test_embedded_resource() -> EmbeddedResource:
    """Return a resource."""
    text = "This is an embedded resource content."
    return EmbeddedResource("test://embedded-resource", text, mime_type="text/plain")


@server.tool
def test_multiple_content_types():
    """Return text, an image and a resource."""
    data = json.dumps({"test": "data", "value": 123})
    resource = EmbeddedResource(
        "test://mixed-content-resource", data, mime_type="application/json"
    )
    return ["Multiple content types test:", PIXEL, resource]


@server.tool
def test_error_handling() -> str:
    """Fail."""
    raise ToolError("This tool intentionally returns an error for testing")


# Schemas and headers


@server.tool(
    input_schema={
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {
            "address": {
                "$anchor": "addressDef",
                "type": "object",
                "properties": {
                    "street": {"type": "string"},
                    "city": {"type": "string"},
                },
            }
        },
        "properties": {
            "name": {"type": "string"},
            "address": {"$ref": "#/$defs/address"},
            "contactMethod": {"type": "string", "enum": ["phone", "email"]},
            "phone": {"type": "string"},
            "email": {"type": "string"},
        },
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {
            "properties": {"contactMethod": {"const": "phone"}},
            "required": ["contactMethod"],
        },
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    }
)
def json_schema_2020_12_tool(**contact) -> str:
    """Tool with JSON Schema 2020-12 features"""
    return json.dumps(contact)


@server.tool
def test_custom_headers(
    region: Annotated[str, Meta(extra_json_schema={"x-mcp-header": "Region"})],
) -> str:
    """Take an argument that is repeated in a header."""
    return f"Region: {region}"


# Notifications


@server.tool
@server.tool("test_logging_tool")
async def test_tool_with_logging(ctx: Context) -> str:
    """Log three messages."""
    for message in (
        "Tool execution started",
        "Tool processing data",
        "Tool execution completed",
    ):
        await ctx.info(message)
        await anyio.sleep(0.05)
    return "Logged."


@server.tool
async def test_tool_with_progress(ctx: Context) -> str:
    """Report progress three times."""
    for done in (0, 50, 100):
        await ctx.report_progress(done, 100)
        await anyio.sleep(0.05)
    return "Reported."


serial = count()


@server.tool
def test_trigger_tool_change() -> str:
    """Add a tool."""
    server.tool(test_simple_text, name=f"added_{next(serial)}")
    return "Added."


@server.tool
def test_trigger_prompt_change() -> str:
    """Add a prompt."""
    server.prompt(test_simple_prompt, name=f"added_{next(serial)}")
    return "Added."


# Questions


@dataclass
class Name:
    name: str


@dataclass
class Color:
    color: str


@dataclass
class Agreement:
    ok: bool


@dataclass
class Account:
    username: str
    email: str


@dataclass
class Profile:
    name: str = "John Doe"
    age: int = 30
    score: float = 95.5
    status: Literal["active", "inactive", "pending"] = "active"
    verified: bool = True


@dataclass
class Topic:
    context: str


async def ask_name(ctx):
    return (await ctx.elicit("What is your name?", Name, key="user_name")).name


@server.tool
async def test_sampling(prompt: str, ctx: Context) -> str:
    """Ask the model."""
    return f"LLM response: {(await ctx.sample(prompt, max_tokens=100)).text}"


@server.tool
async def test_elicitation(message: str, ctx: Context) -> str:
    """Ask the user."""
    return f"User response: {await ctx.elicit(message, Account)}"


@server.tool
async def test_elicitation_sep1034_defaults(ctx: Context) -> str:
    """Ask with a default in every field."""
    profile = await ctx.elicit("Your profile?", Profile)
    return f"Elicitation completed: action=accept, content={profile}"


@server.tool
async def test_elicitation_sep1330_enums(ctx: Context) -> str:
    """Ask with every kind of choice."""
    plain = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]
    fields = {
        "untitledSingle": plain,
        "titledSingle": {"type": "string", "oneOf": titled},
        "legacyEnum": {
            "type": "string",
            "enum": ["opt1", "opt2", "opt3"],
            "enumNames": ["A", "B", "C"],
        },
        "untitledMulti": {"type": "array", "items": plain},
        "titledMulti": {"type": "array", "items": {"anyOf": titled}},
    }
    chosen = await ctx.elicit("Choose.", {"type": "object", "properties": fields})
    return f"Elicitation completed: action=accept, content={chosen}"


@server.tool
@server.tool("test_streaming_elicitation")
@server.tool("test_input_required_result_tampered_state")
async def test_input_required_result_elicitation(ctx: Context) -> str:
    """Ask for a name."""
    return f"Hello, {await ask_name(ctx)}!"


@server.tool
@server.tool("test_missing_capability")
async def test_input_required_result_sampling(ctx: Context) -> str:
    """Ask the model a fixed question."""
    return (
        await ctx.sample(
            "What is the capital of France?", max_tokens=100, key="capital_question"
        )
    ).text


@server.tool
async def test_input_required_result_list_roots(ctx: Context) -> str:
    """Ask for the roots."""
    return "Roots: " + ", ".join(
        root.uri for root in await ctx.list_roots(key="client_roots")
    )


@server.tool
async def test_input_required_result_request_state(ctx: Context) -> str:
    """Ask for agreement. The handler runs again only if the state is intact."""
    return f"state-ok: {await ctx.elicit('Please confirm', Agreement, key='confirm')}"


@server.tool
async def test_input_required_result_multiple_inputs(ctx: Context) -> str:
    """Ask three things in one round."""
    async with anyio.create_task_group() as group:
        name = group.create_task(ask_name(ctx))
        greeting = group.create_task(
            ctx.sample("Generate a greeting", max_tokens=50, key="greeting")
        )
        roots = group.create_task(ctx.list_roots(key="client_roots"))
    count = len(roots.return_value)
    return f"{greeting.return_value.text} {name.return_value}, with {count} roots"


@server.tool
async def test_input_required_result_multi_round(ctx: Context) -> str:
    """Ask two things in turn."""
    who = await ctx.elicit("Step 1: What is your name?", Name, key="step1")
    liked = await ctx.elicit("Step 2: What is your favorite color?", Color, key="step2")
    return f"{who.name} likes {liked.color}."


@server.tool
async def test_input_required_result_capabilities(ctx: Context) -> str:
    """Ask in whichever way the client supports."""
    if ctx.supports("elicitation"):
        return await ask_name(ctx)
    if ctx.supports("sampling"):
        return (await ctx.sample("Make up a name.")).text
    return "Nobody to ask."


# Tasks


@server.tool
def greet(name: str) -> str:
    """Greet at once."""
    return f"Hello, {name}!"


@server.tool(task=True)
async def slow_compute(seconds: float, label: str = "") -> str:
    """Take some time."""
    await anyio.sleep(seconds)
    return f"Computed {label}."


@server.tool(task="required")
async def failing_job() -> str:
    """Fail as a tool."""
    await anyio.sleep(0.2)
    raise ToolError("The job failed.")


@server.tool(task=True)
async def protocol_error_job() -> str:
    """Fail as a request."""
    raise RPCError(-32603, "The job broke.")


@server.tool(task=True)
async def confirm_delete(filename: str, ctx: Context) -> str:
    """Ask from within a task."""
    await ctx.elicit(f"Delete {filename}?")
    return f"Deleted {filename}."


@server.tool(task=True)
async def multi_input(ctx: Context) -> str:
    """Ask two things at once from within a task."""
    async with anyio.create_task_group() as group:
        answers = [
            group.create_task(ctx.elicit(f"The {which} name?", Name))
            for which in ("first", "last")
        ]
    return " ".join(answer.return_value.name for answer in answers)


@server.tool
async def test_tool_with_task(ctx: Context) -> str:
    """Ask first, and become a task afterwards."""
    name = await ask_name(ctx)
    await ctx.detach()
    return f"Hello, {name}!"


# Resources


@server.resource("test://static-text")
@server.resource("test://watched-resource")
def static_text() -> str:
    """Some text."""
    return "This is the content of the static text resource."


@server.resource("test://static-binary", mime_type="image/png")
def static_binary() -> bytes:
    """An image."""
    return PNG


@server.resource("test://template/{id}/data")
def template_data(id: str) -> dict:
    """Data by id."""
    return {"id": id, "templateTest": True, "data": f"Data for ID: {id}"}


# Prompts


@server.prompt
def test_simple_prompt():
    """One line."""
    return "This is a simple prompt for testing."


@server.prompt(
    complete={
        "arg1": lambda typed: [
            w for w in ("paris", "park", "test") if w.startswith(typed)
        ]
    }
)
def test_prompt_with_arguments(arg1: str, arg2: str):
    """Repeats its arguments."""
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@server.prompt
def test_prompt_with_embedded_resource(resourceUri: str):
    """Holds a resource."""
    resource = EmbeddedResource(
        resourceUri, "Embedded resource content for testing.", mime_type="text/plain"
    )
    return [resource, "Please process the embedded resource above."]


@server.prompt
def test_prompt_with_image():
    """Holds an image."""
    return [PIXEL, "Please analyze the image above."]


@server.prompt
async def test_input_required_result_prompt(ctx: Context):
    """Asks before it answers."""
    topic = await ctx.elicit(
        "What context should the prompt use?", Topic, key="user_context"
    )
    return f"Use this context: {topic.context}"
