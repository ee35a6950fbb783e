"""What reaches the API for each kind of parameter and body."""

from email import message_from_bytes, policy
from urllib.parse import parse_qsl, unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.openapi.support import (
    FORM,
    INTEGER,
    MULTIPART,
    TEXT,
    body,
    one,
    parameter,
    posting,
    record,
)

pytestmark = pytest.mark.anyio

LIST = ["blue", "a,b"]
OBJECT = {"R": 100, "G": 200}
BINARY = {"type": "string", "format": "binary"}
FILE = {"filename": "a.png", "base64": "AP8="}


def parts_of(request):
    head = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
    message = message_from_bytes(head + request.body, policy=policy.HTTP)
    return [
        (
            part.get_param("name", header="content-disposition"),
            part.get_filename(),
            part["content-type"],
            part.get_payload(decode=True),
        )
        for part in message.iter_parts()
    ]


@pytest.mark.parametrize(
    ("place", "style", "explode", "expected"),
    [
        ("path", "simple", False, "x blue,a%2Cb R,100,G,200"),
        ("path", "simple", True, "x blue,a%2Cb R=100,G=200"),
        ("path", "label", False, ".x .blue,a%2Cb .R,100,G,200"),
        ("path", "label", True, ".x .blue.a%2Cb .R=100.G=200"),
        ("path", "matrix", False, ";c=x ;c=blue,a%2Cb ;c=R,100,G,200"),
        ("path", "matrix", True, ";c=x ;c=blue;c=a%2Cb ;R=100;G=200"),
        ("query", "form", False, "c=x c=blue,a%2Cb c=R,100,G,200"),
        ("query", "form", True, "c=x c=blue&c=a%2Cb R=100&G=200"),
        ("query", "spaceDelimited", False, "c=x c=blue%20a%2Cb c=R%20100%20G%20200"),
        ("query", "pipeDelimited", False, "c=x c=blue%7Ca%2Cb c=R%7C100%7CG%7C200"),
        ("header", "simple", False, "x blue,a,b R,100,G,200"),
        ("header", "simple", True, "x blue,a,b R=100,G=200"),
        ("cookie", "form", False, "c=x c=blue,a%2Cb c=R,100,G,200"),
        ("cookie", "form", True, "c=x c=blue;c=a%2Cb R=100;G=200"),
    ],
)
async def test_styles(api, place, style, explode, expected):
    declared = parameter("c", place, {}, style=style, explode=explode)
    route = "GET /{c}" if place == "path" else "GET /"
    async with api.client(one(route, declared)) as client:
        for value in ("x", LIST, OBJECT):
            await client.call_tool("act", {"c": value})
    if place in ("path", "query"):
        written = [request.target.lstrip("/?") for request in api.requests]
    else:
        name = "c" if place == "header" else "cookie"
        written = [request.headers[name].replace(" ", "") for request in api.requests]
    assert written == expected.split()


async def test_deep_objects_nest(api):
    source = one("GET /", parameter("f", "query", {}, style="deepObject"))
    sent = await api.sent(source, {"f": {"items": [{"price": "p"}], "on": True}})
    assert unquote(sent.target) == "/?f[items][0][price]=p&f[on]=true"


async def test_content_reserved_characters_and_renamed_parameters(api):
    as_json = {"name": "q", "in": "query", "content": {"application/json": {}}}
    source = one(
        "GET /{id}/list?view=full#second",
        parameter("id", "path"),
        parameter("id", "query", INTEGER),
        parameter("$top", "query", INTEGER),
        parameter("page[size]", "query", INTEGER),
        parameter("self", "query", allowReserved=True),
        parameter("", "header"),
        as_json,
    )
    arguments = {"id": "007", "id_query": 1.0, "top": 2, "page_size": 3}
    sent = await api.sent(source, arguments | {"self": "a/b:c&d#", "q": {"a": "b"}})
    assert sent.target == (
        "/007/list?view=full&id=1&%24top=2&page%5Bsize%5D=3&self=a/b:c%26d%23"
        "&q=%7B%22a%22%3A%22b%22%7D"
    )


async def test_no_default_is_added_and_null_leaves_a_parameter_out(api):
    nullable = {"anyOf": [INTEGER, {"type": "null"}], "default": 5}
    source = one("GET /", parameter("n", "query", nullable))
    assert (await api.schema(source))["properties"] == {"n": INTEGER | {"default": 5}}
    assert (await api.sent(source)).target == "/"
    assert (await api.sent(source, {"n": None})).target == "/"


@pytest.mark.parametrize("value", ["", ".", "..", "a/b", "../x", "%2e%2e", "..\\x"])
async def test_a_path_value_cannot_reach_another_path(api, value):
    source = one("DELETE /files/{name}", parameter("name", "path"))
    await api.refusal(source, {"name": value})


async def test_slashes_where_they_are_allowed(api):
    plain = one("GET /files/{name}", parameter("name", "path"))
    marked = parameter("name", "path", **{"x-multi-segment": True})
    for source, options in [
        (plain, {"slashes": ["name"]}),
        (plain, {"slashes": True}),
        (one("GET /files/{name}", marked), {}),
        (one("GET /files/{name+}"), {}),
    ]:
        sent = await api.sent(source, {"name": "a b/c%2Fd"}, **options)
        assert sent.target == "/files/a%20b/c%252Fd"
        for value in ("a/../b", "/a", "a//b", "a/"):
            assert "segment" in await api.refusal(source, {"name": value}, **options)


async def test_any_text_stays_in_its_place(api):
    source = one(
        "GET /a/{p}/z",
        *(parameter(place[0], place) for place in ("path", "query", "cookie")),
    )
    texts = []
    given(st.text('ab/\\.%?#&=;+ ,"\r\n\0é{}@:', min_size=1))(
        lambda text: texts.append(text)
    )()
    async with api.client(source, base_url=api.url + "/v1") as client:
        for text in texts:
            in_path = "x" + text.replace("/", "").replace("\\", "")
            await client.call_tool("act", {"p": in_path, "q": text, "c": text})
            sent = api.requests.pop()
            path, _, query = sent.target.partition("?")
            assert [*map(unquote, path.split("/"))] == ["", "v1", "a", in_path, "z"]
            assert parse_qsl(query) == [("q", text)]
            [cookie] = sent.headers["cookie"].split(";")
            assert unquote(cookie) == f"c={text}"


async def test_a_header_takes_one_line(api):
    source = one("GET /", parameter("X-Note", "header"), parameter("Host", "header"))
    assert list((await api.schema(source))["properties"]) == ["X-Note"]
    refusal = await api.refusal(source, {"X-Note": "a\r\nX-Admin: 1"})
    assert "X-Note: must be one line" in refusal


async def test_an_exploded_object_cannot_set_another_parameter(api):
    source = one(
        "GET /", parameter("filter", "query", {}), parameter("limit", "query", INTEGER)
    )
    assert "'limit'" in await api.refusal(source, {"filter": {"limit": "x"}})


async def test_a_json_body_is_flat_and_keeps_null_and_digits(api):
    schema = record("name", name=TEXT, note=TEXT | {"nullable": True}, size=INTEGER)
    schema["properties"]["@type"] = TEXT
    sent = await api.sent(posting(schema), {"name": "é", "note": None, "type": "t"})
    assert sent.json == {"name": "é", "note": None, "@type": "t"}
    assert sent.headers["content-type"] == "application/json"
    sent = await api.sent(posting(schema), {"name": "a", "size": 2.0})
    assert sent.body == b'{"name":"a","size":2}'


async def test_a_body_is_one_argument_on_a_clash_or_when_it_is_no_plain_object(api):
    clash = one("PUT /{id}", parameter("id", "path"), requestBody=body(record(id=TEXT)))
    sent = await api.sent(clash, {"id": "old", "body": {"id": "new"}})
    assert (sent.target, sent.json) == ("/old", {"id": "new"})
    for schema, value in [
        ({"type": "array", "items": INTEGER}, [1]),
        ({"type": "object"}, {"a": 1}),
        ({"oneOf": [record("a", a=TEXT), TEXT]}, "text"),
        (record(a=TEXT) | {"additionalProperties": True}, {"b": 1}),
    ]:
        assert (await api.sent(posting(schema), {"body": value})).json == value


async def test_an_optional_body_is_whole_or_absent(api):
    source = posting(record("a", a=TEXT, b=TEXT), required=False)
    schema = await api.schema(source)
    assert "required" not in schema
    assert schema["dependentRequired"] == {"a": [], "b": ["a"]}
    assert (await api.sent(source)).body == b""
    assert (await api.sent(source, {"b": None})).body == b""
    assert "'a' is a required property" in await api.refusal(source, {"b": "x"})
    assert (await api.sent(posting(record(b=TEXT)))).body == b"{}"


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [
        (["application/xml", FORM, "application/json"], "application/json"),
        ([MULTIPART, FORM], FORM),
        (["*/*"], "application/json"),
        (["application/vnd.api+json"], "application/vnd.api+json"),
        (
            ["application/json-patch+json", "application/merge-patch+json"],
            "application/merge-patch+json",
        ),
    ],
)
async def test_the_media_type(api, offered, chosen):
    content = {name: {"schema": record(a=TEXT)} for name in offered}
    sent = await api.sent(one("POST /", requestBody={"content": content}), {"a": "b"})
    assert sent.headers["content-type"] == chosen


async def test_a_form_follows_its_encoding(api):
    schema = record(items={}, tags={}, ids={}, meta={}, note=TEXT)
    encoding = {"items": {"style": "deepObject"}, "ids": {"explode": False}}
    arguments = {"items": [{"price": "p"}], "tags": ["a", "b"], "ids": [1, 2]}
    arguments |= {"meta": {"a": 1}, "note": "a&b +"}
    sent = await api.sent(posting(schema, FORM, encoding=encoding), arguments)
    assert parse_qsl(sent.body.decode()) == [
        ("items[0][price]", "p"),
        ("tags", "a"),
        ("tags", "b"),
        ("ids", "1,2"),
        ("meta", '{"a":1}'),
        ("note", "a&b +"),
    ]


async def test_multipart_sends_files_as_files(api):
    schema = record(
        photo=BINARY,
        pages={"type": "array", "items": BINARY},
        untyped={},
        meta=record(a=INTEGER),
        on={"type": "boolean"},
    )
    encoding = {"pages": {"contentType": "application/pdf"}}
    source = posting(schema, MULTIPART, encoding=encoding)
    pages = [{"base64": "YQ"}, FILE | {"mime_type": "text/x-own"}]
    arguments = {"photo": FILE, "pages": pages, "untyped": FILE}
    sent = await api.sent(source, arguments | {"meta": {"a": 1}, "on": True})
    assert parts_of(sent) == [
        ("photo", "a.png", "image/png", b"\0\xff"),
        ("pages", "pages", "application/pdf", b"a"),
        ("pages", "a.png", "text/x-own", b"\0\xff"),
        ("untyped", "a.png", "image/png", b"\0\xff"),
        ("meta", None, "application/json", b'{"a":1}'),
        ("on", None, None, b"true"),
    ]
    assert "expected object" in await api.refusal(source, {"photo": "notes.txt"})
    assert "not base64" in await api.refusal(source, {"photo": {"base64": "a$b"}})
    bad_type = FILE | {"mime_type": "a/b\r\nX: y"}
    assert "mime_type" in await api.refusal(source, {"photo": bad_type})
    sent = await api.sent(source, {"photo": FILE | {"filename": 'a"\r\nX: y'}})
    assert b"\r\nX: y" not in sent.body


async def test_text_and_bytes(api):
    sent = await api.sent(posting(TEXT, "text/plain"), {"body": "é"})
    assert (sent.headers["content-type"], sent.body) == ("text/plain", "é".encode())
    sent = await api.sent(posting(record(), "application/xml"), {"body": "<a/>"})
    assert sent.body == b"<a/>"
    sent = await api.sent(posting(BINARY, "image/*"), {"body": FILE})
    assert (sent.headers["content-type"], sent.body) == ("image/png", b"\0\xff")


async def test_swagger(api):
    def listed(name, place, format):
        array = {"type": "array", "items": INTEGER}
        return {"name": name, "in": place, "collectionFormat": format, **array}

    def swagger(path, *parameters):
        operation = {"operationId": "act", "parameters": parameters}
        host = api.url.removeprefix("http://")
        head = {"swagger": "2.0", "host": host, "basePath": "/v2", "schemes": ["http"]}
        definitions = {"Pet": record(name=TEXT | {"x-nullable": True})}
        return head | {"paths": {path: {"post": operation}}, "definitions": definitions}

    formats = ["csv", "ssv", "tsv", "pipes", "multi"]
    source = swagger(
        "/{p}",
        listed("p", "path", "pipes"),
        *(listed(name, "query", name) for name in formats),
        {"name": "pet", "in": "body", "schema": {"$ref": "#/definitions/Pet"}},
    )
    arguments = {name: [1, 2] for name in ["p", *formats]} | {"name": None}
    sent = await api.sent(source, arguments, base_url=None)
    assert unquote(sent.target) == (
        "/v2/1|2?csv=1,2&ssv=1 2&tsv=1\t2&pipes=1|2&multi=1&multi=2"
    )
    assert sent.json == {"name": None}

    field = listed("ids", "formData", "csv")
    assert (await api.sent(swagger("/", field), {"ids": [1, 2]})).body == b"ids=1,2"
    upload = swagger("/", field, {"name": "file", "in": "formData", "type": "file"})
    assert parts_of(await api.sent(upload, {"ids": [1, 2], "file": FILE})) == [
        ("ids", None, None, b"1,2"),
        ("file", "a.png", "image/png", b"\0\xff"),
    ]


async def test_renaming_takes_no_other_name_and_keeps_the_meaning(api):
    source = one(
        "POST /",
        parameter("$top", "query"),
        parameter("top", "query"),
        requestBody=body(record(名前=TEXT, 住所=TEXT)),
    )
    properties = (await api.schema(source))["properties"]
    assert list(properties) == ["top_query", "top", "field", "field_2"]
    assert properties["field_2"]["description"] == "住所."
    sent = await api.sent(source, {"top": "1", "field_2": "x"})
    assert (sent.target, sent.json) == ("/?top=1", {"住所": "x"})


@pytest.mark.parametrize(
    ("other", "value"),
    [
        ("/users/export", "export"),
        ("/users/export/", "EXPORT"),
        ("/users/{id}:wipe", "7:wipe"),
        ("/users/:id/keys", "7/keys"),
    ],
)
async def test_a_path_value_cannot_reach_an_excluded_operation(api, other, value):
    source = one("GET /users/{id}")
    source["paths"][other] = {"get": {"operationId": "secret"}}
    source["paths"]["/{kind}/7"] = {"get": {"operationId": "vaguer"}}
    source["paths"]["/users/new"] = {"post": {"operationId": "create"}}
    options = {"exclude": ["secret"], "slashes": True}
    assert "another operation" in await api.refusal(source, {"id": value}, **options)
    for plain in ("7", "new", "exports"):
        sent = await api.sent(source, {"id": plain}, **options)
        assert sent.target == f"/users/{plain}"


@pytest.mark.parametrize(
    ("server", "base_path", "target"),
    [
        ({"servers": [{"url": "/office/"}]}, "", "/office/staff"),
        ({"servers": [{"url": "./office"}]}, "/", "/office/staff"),
        ({"servers": [{"url": "/office"}]}, "?v=2", "/office/staff?v=2"),
        ({"servers": [{"url": "/office"}]}, "/copy", "/copy/staff"),
        ({"servers": [{"url": "/office"}]}, "/.", "/staff"),
        ({"swagger": "2.0", "basePath": "/office"}, "", "/office/staff"),
    ],
)
async def test_a_base_url_without_a_path_takes_a_relative_servers(
    api, server, base_path, target
):
    source = one("GET /staff", top=server)
    if "swagger" in source:
        del source["openapi"]
    assert (await api.sent(source, base_url=api.url + base_path)).target == target


async def test_a_404_names_the_path_that_the_base_url_leaves_out(api):
    api.reply({}, 404)
    source = one("GET /staff", top={"servers": [{"url": "https://hr.example/v1"}]})
    assert "leaves out /v1" in (await api.result(source)).text
    assert "/v1" not in (await api.result(source, base_url=f"{api.url}/v2")).text
