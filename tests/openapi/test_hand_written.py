"""Documents with the slips that people make, whose meaning is plain all the same."""

import json

import pytest

from arbormcp import DefinitionError, Server
from tests.openapi.support import (
    FORM,
    INTEGER,
    TEXT,
    document,
    one,
    parameter,
    posting,
    record,
)

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("written", [":id", "<id>", "<int:id>"])
async def test_a_placeholder_as_a_router_writes_it(api, written):
    source = one(f"GET /pets/{written}/:raw", parameter("id", "path", INTEGER))
    assert (await api.sent(source, {"id": 7})).target == "/pets/7/:raw"


async def test_a_custom_method_is_no_placeholder(api):
    source = one("POST /jobs/{run}/:run", parameter("run", "path"))
    assert (await api.sent(source, {"run": "a"})).target == "/jobs/a/:run"


async def test_swagger_parameters_in_openapi_3(api):
    tags = {"name": "tags", "in": "query", "type": "array", "items": TEXT}
    source = one(
        "POST /pets",
        {"name": "limit", "in": "query", "type": "integer", "maximum": 9},
        tags | {"collectionFormat": "pipes"},
        parameter("pet", "body", record("name", name=TEXT), required=True),
    )
    sent = await api.sent(source, {"limit": "3", "tags": ["a", "b"], "name": "Rex"})
    assert (sent.target, sent.json) == ("/pets?limit=3&tags=a%7Cb", {"name": "Rex"})
    assert "limit" in await api.refusal(source, {"limit": 10, "name": "Rex"})

    source = one("POST /pets", {"name": "name", "in": "formData", "type": "string"})
    sent = await api.sent(source, {"name": "Rex"})
    assert (sent.headers["content-type"], sent.body) == (FORM, b"name=Rex")


async def test_several_body_parameters_are_the_fields_of_one_object(api):
    source = one(
        "POST /login",
        {"name": "user", "in": "body", "type": "string", "required": True},
        parameter("pin", "body", INTEGER),
    )
    sent = await api.sent(source, {"user": "ann", "pin": 1})
    assert sent.json == {"user": "ann", "pin": 1}
    assert "user" in await api.refusal(source, {"pin": 1})


async def test_keywords_in_quotes_or_in_the_wrong_place(api):
    fields = record(
        age={"type": "integer", "minimum": "0", "exclusiveMinimum": "true"},
        name={"type": "string", "maxLength": "9", "nullable": "no", "required": True},
        id={"type": "integer", "readOnly": "yes", "required": True},
        kinds={"type": "array", "items": TEXT, "enum": ["cat", "dog"]},
    )
    schema = await api.schema(posting(fields))
    assert schema["required"] == ["name"]
    assert schema["properties"] == {
        "age": {"type": "integer", "exclusiveMinimum": 0},
        "name": {"type": "string", "maxLength": 9},
        "kinds": {"type": "array", "items": TEXT | {"enum": ["cat", "dog"]}},
    }


@pytest.mark.parametrize("way", [{"format": "byte"}, {"contentEncoding": "base64"}])
async def test_a_body_that_the_api_wants_in_base64(api, way):
    sent = await api.sent(posting(TEXT | way, "image/jpeg"), {"body": "aGk="})
    assert (sent.headers["content-type"], sent.body) == ("image/jpeg", b"aGk=")
    raw = posting(TEXT | way, "application/octet-stream")
    assert (await api.sent(raw, {"body": {"base64": "aGk="}})).body == b"hi"


async def test_a_path_or_an_anchor_that_is_written_twice(api, tmp_path):
    path = tmp_path / "api.yaml"
    path.write_text(
        "openapi: 3.0.0\npaths:\n"
        "  /pets:\n    get: {operationId: &name list, summary: *name}\n"
        "  /pets:\n    post: {operationId: &name add, summary: *name}\n"
    )
    tools = await api.tools(path)
    described = {name: tool.description for name, tool in tools.items()}
    assert described == {"list": "list", "add": "add"}


async def test_json_with_comments_and_a_trailing_comma(api, tmp_path):
    text = json.dumps(one("GET /a", summary="See http://a // b"))
    path = tmp_path / "api.json"
    path.write_text(f"// Exported.\n{text[:-1]}, /* more later */ }}")
    assert (await api.tools(path))["act"].description == "See http://a // b"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("openapi: 3.0.0\ninfo:\n\ttitle: a\n", "Line 3 is indented with a tab"),
        ("openapi:\xa03.0.0\ninfo: {}\n", "Line 1 has a no-break space"),
        ("```yaml\nopenapi: 3.0.0\n```\n", "Line 1 is a Markdown fence"),
        ("a: " + "[" * 100_000, "not valid YAML"),
    ],
    ids=["tab", "no-break space", "fence", "too deep"],
)
def test_broken_yaml_names_the_cause(tmp_path, text, cause):
    path = tmp_path / "api.yaml"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(DefinitionError, match=cause):
        Server.from_openapi(path)


@pytest.mark.parametrize("start", ["", "// With a comment.\n", "# As YAML.\n"])
async def test_no_operation_of_a_repeated_path_is_lost(api, tmp_path, start):
    def item(method, name, *parameters):
        shared = {"parameters": parameters} if parameters else {}
        return '"/pets": ' + json.dumps({method: {"operationId": name}} | shared)

    items = [
        item("get", "list", parameter("kind", "query")),
        item("post", "add"),
        item("post", "add"),
        item("get", "find", parameter("name", "query")),
        item("put", "fill", parameter("all", "query")),
    ]
    path = tmp_path / "api.json"
    path.write_text(f'{start}{{"openapi": "3.0.0", "paths": {{{", ".join(items)}}}}}')
    tools = await api.tools(path)
    taken = {name: [*tool.input_schema["properties"]] for name, tool in tools.items()}
    assert taken == {
        "list": ["kind"],
        "add": ["kind"],
        "find": ["name"],
        "fill": ["all"],
    }
    async with api.client(path, exclude="PUT /pets") as client:
        assert len(await client.list_tools()) == 3
        await client.call_tool("find", {"name": "Rex"})
    assert api.requests[-1].target == "/pets?name=Rex"


async def test_a_pattern_matches_a_path_without_what_tells_it_apart(api):
    paths = {
        "/files": {"get": {"operationId": "list"}, "put": {"operationId": "put"}},
        "/files#lock": {"put": {"operationId": "lock"}},
        "/files?acl": {"put": {"operationId": "share"}},
    }
    assert [*await api.tools(document(paths), exclude="PUT /files")] == ["list"]
    assert [*await api.tools(document(paths), include="PUT /files#lock")] == ["lock"]


async def test_the_query_of_the_base_url_is_no_argument(api):
    source = one("GET /pets", parameter("api-version", "query", required=True))
    options = {"base_url": f"{api.url}?api-version=3"}
    assert (await api.sent(source, **options)).target == "/pets?api-version=3"


def test_a_key_for_an_impossible_header_is_refused_at_start(api):
    scheme = {"type": "apiKey", "in": "header", "name": "API Key"}
    source = one("GET /a", top={"components": {"securitySchemes": {"key": scheme}}})
    with pytest.raises(DefinitionError, match="no header named 'API Key'"):
        Server.from_openapi(source, base_url=api.url, credentials={"key": "abc"})


def test_a_malformed_url_is_named(api):
    api.reply(one("GET /a", top={"servers": [{"url": "http://[your-host]/v1"}]}))
    with pytest.raises(DefinitionError, match="Give base_url"):
        Server.from_openapi(f"{api.url}/api.json")
    with pytest.raises(DefinitionError, match="URL"):
        Server.from_openapi("http://[127.0.0.1/api.json")
