"""Documents with the slips that people make, whose meaning is plain all the same."""

import json

import pytest

from arbormcp import DefinitionError, Server
from tests.openapi.support import FORM, INTEGER, TEXT, one, parameter, posting, record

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
