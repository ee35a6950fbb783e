"""Loading, references, names and selection."""

import copy
import json
import random
import warnings

import pytest
from jsonschema import Draft202012Validator

from arbormcp import DefinitionError, RPCError, Server, ToolAnnotations
from arbormcp.auth import Principal
from arbormcp.testing import Client
from tests.openapi.support import (
    INTEGER,
    MULTIPART,
    TEXT,
    body,
    document,
    one,
    parameter,
    posting,
    record,
    ref,
)

pytestmark = pytest.mark.anyio

YAML = """\
openapi: 3.0
info: {title: Café, version: 2024-01-31}
x-shared: &shared {in: query, required: yes}
paths:
  /:
    get:
      operationId: act
      parameters:
        - <<: *shared
          name: on
          schema: {enum: [no, 12:30, 007, 2024-01-31, 1e3, true]}
      responses: {200: {description: Fine}}
"""
PETS = document(
    {
        "/pets": {
            "get": {"operationId": "pets/list", "tags": ["Pets"], "summary": "List."},
            "post": {"tags": ["Pets"]},
        },
        "/pets/{id}": {"delete": {"operationId": "deletePet", "tags": ["Pets"]}},
        "/orders": {"get": {"operationId": "listOrders"}},
    }
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_files_as_people_save_them(api, tmp_path, encoding):
    path = tmp_path / "api.txt"
    path.write_bytes(YAML.replace("\n", "\r\n").encode(encoding))
    server = Server.from_openapi(path, base_url=api.url)
    assert (server.name, server.version) == ("Cafe", "2024-01-31")
    schema = await api.schema(str(path))
    values = ["no", "12:30", "007", "2024-01-31", 1000, True]
    assert (schema["properties"], schema["required"]) == (
        {"on": {"enum": values}},
        ["on"],
    )
    path.write_bytes(json.dumps(PETS).encode(encoding))
    assert len(await api.tools(path)) == 4


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"openapi": "3.0.0", ', "not valid JSON"),
        ("openapi: [", "not valid YAML.*line"),
        ("", "not an OpenAPI document"),
        ("swagger: '1.2'", "version '1.2'"),
        ("openapi: 3.1.0", "no paths"),
        ("openapi: 3.1.0\npaths: {/: {get: {}}}", "--base-url"),
        (None, "No such file"),
    ],
)
def test_a_bad_document_names_the_cause(tmp_path, text, reason):
    path = tmp_path / ("api.json" if "JSON" in reason else "api.yaml")
    if text is not None:
        path.write_text(text)
    with pytest.raises(DefinitionError, match=f"{path.name}.*{reason}"):
        Server.from_openapi(path)


async def test_a_url_and_the_servers_that_a_document_names(api):
    source = one("GET /a", top={"servers": [{"url": "../v1/"}]})
    api.reply(source, at="/docs/api.json")
    sent = await api.sent(f"{api.url}/docs/api.json", base_url=None)
    assert sent.target == "/v1/a"
    own = {"url": api.url + "/{version}", "variables": {"version": {"default": "v2"}}}
    source = one("GET /a", servers=[own], top={"servers": [{"url": api.url}]})
    assert (await api.sent(source, base_url=None)).target == "/v2/a"
    assert (await api.sent(source, base_url=api.url + "/v3/")).target == "/v3/a"

    api.reply({}, 404)
    with pytest.raises(DefinitionError, match=r"api\.json: its server answered 404"):
        Server.from_openapi(f"{api.url}/api.json?key=hidden")


async def test_references_stay_in_the_folder_unless_allowed(api, tmp_path):
    folder = tmp_path / "api"
    (folder / "parts").mkdir(parents=True)
    (folder / "parts/pet.yaml").write_text(
        "Pet: {properties: {a: {$ref: '#/A'}, b: {$ref: '../b.json'}}}\n"
        "A: {type: string}"
    )
    (folder / "b.json").write_text(json.dumps(INTEGER))
    (tmp_path / "outside.json").write_text(json.dumps(record(a=TEXT)))
    (folder / "link.json").symlink_to(tmp_path / "outside.json")
    api.reply(record(a=TEXT))
    references = {
        "inside": "parts/pet.yaml#/Pet",
        "above": "../outside.json",
        "escaped": "%2e%2e/outside.json",
        "absolute": (tmp_path / "outside.json").as_uri(),
        "linked": "link.json",
        "remote": f"{api.url}/schemas/pet.json",
    }
    paths = {
        f"/{name}": {"post": {"operationId": name, "requestBody": body({"$ref": to})}}
        for name, to in references.items()
    }
    path = folder / "api.json"
    path.write_text(json.dumps(document(paths)))

    with pytest.warns(UserWarning, match="allow_references") as caught:
        tools = await api.tools(path)
    assert (list(tools), len(caught), api.requests) == (["inside"], 5, [])
    assert tools["inside"].input_schema["properties"] == {"a": TEXT, "b": INTEGER}
    with pytest.warns(UserWarning, match="remote"):
        await api.tools(path, allow_references=[tmp_path, f"{api.url}/schem"])
    allowed = [tmp_path, f"{api.url}/schemas"]
    assert list(await api.tools(path, allow_references=allowed)) == list(references)


@pytest.mark.parametrize(
    "bad",
    [
        "text",
        {"parameters": [ref("Missing")]},
        {"parameters": [{"in": "query"}]},
        {"parameters": {"a": 1}},
        {"parameters": [parameter("a", "nowhere")]},
        {"parameters": [parameter("a b", "header")]},
        {"parameters": [parameter("a", "query", style="odd")]},
        {"requestBody": body(ref("Missing"))},
        {"requestBody": {"$ref": "#/paths/~1bad/post/requestBody"}},
    ],
)
async def test_a_bad_operation_costs_only_itself(api, bad):
    source = document({"/bad": {"post": bad}, "/good": {"get": {}}})
    with pytest.warns(UserWarning, match="Skipped post_bad .'POST /bad'."):
        assert list(await api.tools(source)) == ["get_good"]


async def test_a_bad_reference_deep_inside_costs_only_its_check(api):
    source = posting(record(a=ref("Missing"), b=INTEGER))
    with pytest.warns(UserWarning, match="act .*takes any value.*Missing"):
        assert (await api.sent(source, {"a": [1], "b": "2"})).json == {"a": [1], "b": 2}


async def test_a_damaged_document_never_crashes(api):
    """Each round puts a value of the wrong kind somewhere."""
    schemas = {
        "A": {"allOf": [ref("B")], "oneOf": [ref("B"), TEXT | {"enum": ["a"]}]},
        "B": record("a", a={"type": "array", "items": ref("A"), "maxItems": 2}),
    }
    form = body(record(f=TEXT), MULTIPART, encoding={"f": {"style": "form"}})
    whole = one(
        "POST /{p}",
        parameter("p", "path", TEXT | {"default": "a", "pattern": "a"}),
        requestBody=body(ref("A")),
        responses={"200": body(ref("B"))},
        security=[{"k": []}],
        tags=["a"],
        schemas=schemas,
        top={"components": {"securitySchemes": {"k": {"type": "http"}}}},
    )
    whole["paths"]["/form"] = {"post": {"requestBody": form}}
    whole = json.loads(json.dumps(whole))
    chance = random.Random(0)

    def places(value):
        keys = range(len(value)) if isinstance(value, list) else value
        for key in keys:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    for _ in range(250):
        source = copy.deepcopy(whole)
        parent, key = chance.choice(list(places(source)))
        parent[key] = chance.choice([None, True, -1.5, "x", [], [[]], {}, [{}], {1: 2}])
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                server = Server.from_openapi(
                    source, base_url=api.url, output_schemas=True
                )
        except DefinitionError:
            continue
        async with Client(server) as client:
            for tool in await client.list_tools():
                Draft202012Validator.check_schema(tool.input_schema)
                await client.call_tool(tool.name, {"p": "a", "body": {"a": ["a"]}})


async def test_names_annotations_and_descriptions(api):
    before = copy.deepcopy(PETS)
    tools = await api.tools(PETS)
    assert list(tools) == ["pets_list", "post_pets", "deletePet", "listOrders"]
    assert [tool.description for tool in tools.values()][:2] == ["List.", "POST /pets"]
    assert tools["pets_list"].annotations == ToolAnnotations.READ_ONLY
    assert tools["post_pets"].annotations == ToolAnnotations.DESTRUCTIVE
    assert tools["deletePet"].annotations == ToolAnnotations(
        read_only_hint=False, destructive_hint=True, idempotent_hint=True
    )
    renamed = await api.tools(PETS, names={"pets/list": "all", "POST /pets": "add"})
    assert list(renamed)[:2] == ["all", "add"]
    assert before == PETS


async def test_long_and_equal_names_fit_with_a_namespace(api):
    ids = ["same", "same", "x" * 62 + "a", "x" * 62 + "b", "y" * 70, "y" * 71]
    paths = {f"/{at}": {"get": {"operationId": id}} for at, id in enumerate(ids)}
    parent = Server("parent")
    parent.mount(Server.from_openapi(document(paths), base_url=api.url), "shop")
    seen = []

    @parent.middleware
    async def watch(ctx, call_next):
        seen.append(await call_next())
        return seen[-1]

    async with Client(parent) as client:
        for tool in await client.list_tools():
            assert tool.name.startswith("shop_")
            assert len(tool.name) <= 64
            await client.call_tool(tool.name)
    assert [request.target for request in api.requests] == list(paths)
    assert seen == [{"ok": True}] * 6


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"include": " Tag: pets"}, "pets_list post_pets deletePet"),
        ({"include": ["get /*"]}, "pets_list listOrders"),
        ({"include": ["/pets/{id}", "pets/list"]}, "pets_list deletePet"),
        ({"include": ["tag:Pets"], "exclude": ["*delete*"]}, "pets_list post_pets"),
    ],
)
async def test_selection(api, options, names):
    assert list(await api.tools(PETS, **options)) == names.split()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"include": ["tag:cats"]}, "tag:cats"),
        ({"exclude": ["*remove*"]}, "matches no operation"),
        ({"exclude": ["*"]}, "leave no operation"),
        ({"names": {"nothing": "a"}}, "nothing"),
        ({"names": {"deletePet": "a b"}}, "1 to 64"),
        ({"slashes": ["path"]}, "'path'"),
        ({"base_url": "127.0.0.1"}, "base_url"),
        ({"headers": {"a": "b\nc"}}, "one line"),
        ({"http_options": {"timeot": 1}}, "timeot"),
    ],
)
def test_a_bad_option_is_refused(api, options, reason):
    with pytest.raises(DefinitionError, match=reason):
        Server.from_openapi(PETS, **{"base_url": api.url, **options})


async def test_read_only_mode_and_tool_selection_apply(api, monkeypatch):
    monkeypatch.setenv("MCP_READ_ONLY", "true")
    assert list(await api.tools(PETS)) == ["pets_list", "listOrders"]
    monkeypatch.setenv("MCP_TOOLS", "tag:Pets")
    async with api.client(PETS) as client:
        assert [tool.name for tool in await client.list_tools()] == ["pets_list"]
        with pytest.raises(RPCError):
            await client.call_tool("deletePet", {"id": "1"})
    assert api.requests == []


async def test_scopes(api):
    scopes = {"tag:pets": ["pets"], "DELETE *": ["admin"]}
    server = Server.from_openapi(PETS, base_url=api.url, scopes=scopes)
    async with Client(server, principal=Principal("ann", scopes=["pets"])) as client:
        names = [tool.name for tool in await client.list_tools()]
        assert names == ["pets_list", "post_pets", "listOrders"]
        with pytest.raises(RPCError, match="admin"):
            await client.call_tool("deletePet", {"id": "1"})
    server = Server.from_openapi(PETS, base_url=api.url, scopes=["api"])
    async with Client(server, principal=Principal("bob")) as client:
        assert await client.list_tools() == []
    assert api.requests == []
