"""The options of the decorators: what a definition holds, and what is refused."""

import pytest

from arbormcp import Context, DefinitionError, Server, ToolAnnotations
from arbormcp._declare.builders import build_resource, build_tool
from arbormcp.testing import Client


def nothing() -> str:
    return ""


def note(id: int) -> str:
    return ""


async def never(ctx):
    return False


def test_a_tool_holds_its_options():
    options = {"tags": "admin", "max_tokens": 9, "confirm": "Sure?", "pinned": True}
    tool = build_tool(nothing, options | {"visible": bool}, None)
    assert (tool.tags, tool.max_tokens, tool.confirm) == ({"admin"}, 9, "Sure?")
    assert tool.pinned
    assert tool.visible is bool


def test_a_lister_may_yield_and_take_the_context():
    async def notes(ctx: Context):
        yield "note://1"

    lister = build_resource("note://{id}", note, {"list": notes}, None).lister
    assert lister.function is notes
    assert lister.arguments.context_name == "ctx"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tags": ["a,b"]}, "without commas"),
        ({"tags": 3}, "takes strings"),
        ({"visible": never}, "plain function"),
        ({"visible": False}, "plain function"),
        ({"max_tokens": 0}, "positive whole number"),
        ({"confirm": 1}, "the question to ask"),
        ({"pinned": "yes"}, "True or False"),
        ({"annotations": ToolAnnotations(read_only_hint="no")}, "True or False"),
        ({"icons": ["javascript:alert(1)"]}, "data:image/"),
        ({"icons": ["file:///icon.png"]}, "data:image/"),
        ({"icons": ["icon.png"]}, "data:image/"),
        ({"icons": [{"src": "https://a.example/i", "sizes": "48x48"}]}, "sizes"),
        ({"icons": [{"src": "https://a.example/i", "theme": "blue"}]}, "theme"),
        ({"icons": [{"src": "https://a.example/i", "mime_type": "x"}]}, "mimeType"),
    ],
)
def test_a_bad_option_is_refused(options, words):
    with pytest.raises(DefinitionError, match=words):
        Server("s").tool(nothing, **options)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: Server("s", repair_arguments="no"),
        lambda: Server("s").add(dict, per_request="no"),
        lambda: Server("s").middleware(never, listings="no"),
        lambda: Server.from_openapi({}, output_schemas="no"),
    ],
)
def test_text_is_no_flag(declare):
    with pytest.raises(DefinitionError, match="takes True or False"):
        declare()


@pytest.mark.parametrize(
    ("uri", "function", "options", "words"),
    [
        ("note://all", nothing, {"list": nothing}, "listed already"),
        ("note://{id}", note, {"list": note}, "only the Context"),
        ("note://all", nothing, {"annotations": {"priority": 2}}, "priority"),
        ("file:///My Notes.txt", nothing, {}, "My%20Notes.txt"),
    ],
)
def test_a_bad_resource_is_refused(uri, function, options, words):
    with pytest.raises(DefinitionError, match=words):
        Server("s").resource(uri, **options)(function)


@pytest.mark.anyio
async def test_the_annotations_of_resources_and_templates_are_listed():
    hints = {"audience": ["user"], "priority": 0.8}
    server = Server("s")
    server.resource("note://all", annotations=hints)(nothing)
    server.resource("note://{id}", annotations=hints)(note)
    async with Client(server) as client:
        resources = await client.request("resources/list")
        templates = await client.request("resources/templates/list")
    assert resources["resources"][0]["annotations"] == hints
    assert templates["resourceTemplates"][0]["annotations"] == hints
