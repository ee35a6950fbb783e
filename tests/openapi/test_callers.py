"""Each secret goes to its own API, and each caller's to no other caller's request."""

import anyio
import pytest
from fastapi import FastAPI, Request

from arbormcp import DefinitionError, Server, StartupError
from arbormcp.auth import Principal
from arbormcp.logging import redact
from arbormcp.testing import Client
from tests.openapi.support import mock_api, one, parameter

pytestmark = pytest.mark.anyio

BEARER = {"securitySchemes": {"bearerAuth": {"type": "http", "scheme": "bearer"}}}
KEY_OR_BASIC = {
    "securitySchemes": {
        "key": {"type": "apiKey", "in": "query", "name": "key"},
        "login": {"type": "http", "scheme": "basic"},
    }
}


def office(*apis, components=None):
    server = Server("office")
    for title, api in zip(("Billing", "Weather"), apis, strict=True):
        top = {"info": {"title": title}, "components": components or {}}
        imported = Server.from_openapi(one("GET /a", top=top), base_url=api.url)
        server.mount(imported, namespace=title.lower())
    return server


@pytest.fixture(scope="module")
def other():
    with mock_api() as api:
        yield api


@pytest.mark.parametrize(
    ("name", "components"), [("TOKEN", None), ("BEARER_AUTH", BEARER)]
)
async def test_a_variable_goes_to_one_api(api, other, monkeypatch, name, components):
    monkeypatch.setenv(f"MCP_UPSTREAM_{name}", "of-billing")
    with pytest.raises(StartupError, match=f"MCP_UPSTREAM_BILLING_{name}"):
        async with office(api, other, components=components).running():
            pass
    async with office(api, api, components=components).running():
        pass

    monkeypatch.delenv(f"MCP_UPSTREAM_{name}")
    monkeypatch.setenv(f"MCP_UPSTREAM_BILLING_{name}", "of-billing")
    async with Client(office(api, other, components=components)) as client:
        await client.call_tool("billing_act")
        await client.call_tool("weather_act")
    assert api.requests[-1].headers["authorization"] == "Bearer of-billing"
    assert "authorization" not in other.requests[-1].headers


@pytest.mark.parametrize("is_asked", [False, True])
async def test_another_origin_gets_a_secret_only_if_the_document_asks(
    api, other, is_asked
):
    top = {"servers": [{"url": api.url}], "components": BEARER}
    source = one("GET /a", top=top)
    elsewhere = {"operationId": "far", "servers": [{"url": other.url}]}
    if is_asked:
        elsewhere["security"] = [{"bearerAuth": []}]
    source["paths"]["/far"] = {"get": elsewhere}
    given = {"bearerAuth": "of-the-api"}
    async with api.client(source, base_url=None, credentials=given) as client:
        await client.call_tool("act")
        await client.call_tool("far")
    assert api.requests[-1].headers["authorization"] == "Bearer of-the-api"
    assert ("authorization" in other.requests[-1].headers) == is_asked


def token_of(ctx):
    return {"ada": "token-of-ada", "bob": "token-of-bob"}.get(ctx.principal.id)


async def header_of(ctx):
    await anyio.sleep(0)
    return token_of(ctx) and f"Bearer {token_of(ctx)}"


async def headers_of(ctx):
    return {"Authorization": await header_of(ctx)}


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"Authorization": header_of, "X-Team": "blue"}},
        {"headers": headers_of},
        {"credentials": {"token": token_of}},
        {"credentials": lambda ctx: {"token": token_of(ctx)}},
    ],
)
async def test_each_caller_sends_their_own_secret(api, options):
    source = one("GET /a", parameter("who", "query"))
    server = Server.from_openapi(source, base_url=api.url, **options)

    async def use(name):
        async with Client(server, principal=Principal(name)) as client:
            for _ in range(3):
                assert not (await client.call_tool("act", {"who": name})).is_error

    async with server.running(), anyio.create_task_group() as group:
        for name in ("ada", "bob", "eve"):
            group.start_soon(use, name)
    assert {(one.target, one.headers["authorization"]) for one in api.requests} == {
        ("/a?who=ada", "Bearer token-of-ada"),
        ("/a?who=bob", "Bearer token-of-bob"),
        ("/a?who=eve", None),
    }
    assert "token-of-ada" not in redact("It refused token-of-ada.")


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"Authorization": lambda ctx: None}},
        {"headers": lambda ctx: None},
        {"credentials": {"token": lambda ctx: None}},
        {"credentials": lambda ctx: None},
    ],
)
async def test_a_caller_without_a_secret_does_not_get_the_operators(
    api, monkeypatch, options
):
    monkeypatch.setenv("MCP_UPSTREAM_TOKEN", "of-the-operator")
    assert "authorization" not in (await api.sent(one("GET /a"), **options)).headers


async def test_nor_the_operators_for_an_alternative_scheme(api, monkeypatch):
    monkeypatch.setenv("MCP_UPSTREAM_KEY", "of-the-operator")
    given = {"login": lambda ctx: None}
    for security, target in [
        ([{"key": []}, {"login": []}], "/a"),
        ([{"key": []}], "/a?key=of-the-operator"),
    ]:
        source = one("GET /a", security=security, top={"components": KEY_OR_BASIC})
        assert (await api.sent(source, credentials=given)).target == target


async def test_no_argument_stands_in_for_a_callers_header(api):
    source = one("GET /a", parameter("X-User", "header"))
    assert not (await api.schema(source, headers={"x-user": token_of})).get(
        "properties"
    )
    sent = await api.sent(
        source, {"X-User": "root"}, headers=lambda _: {"x-user": "ada"}
    )
    assert sent.headers.get_all("x-user") == ["ada"]


async def test_the_first_alternative_that_the_caller_has_is_used(api):
    security = [{"key": []}, {"login": []}]
    source = one("GET /a", security=security, top={"components": KEY_OR_BASIC})
    given = {"key": lambda ctx: None, "login": lambda ctx: ("ada", "pw")}
    sent = await api.sent(source, credentials=given)
    assert (sent.target, sent.headers["authorization"]) == ("/a", "Basic YWRhOnB3")
    given = {"key": lambda ctx: "a b", "login": lambda ctx: 1 / 0}
    assert (await api.sent(source, credentials=given)).target == "/a?key=a%20b"


@pytest.mark.parametrize(
    ("option", "name"), [("headers", "x-key"), ("credentials", "token")]
)
async def test_a_callers_value_cannot_add_a_header(api, option, name):
    options = {option: {name: lambda ctx: "secret\r\nx-admin: 1"}}
    refusal = await api.refusal(one("GET /a"), **options)
    assert "one line" in refusal and "x-admin" not in refusal


def test_a_function_under_a_wrong_name_stops_the_import(api):
    with pytest.raises(DefinitionError, match="not a security scheme"):
        Server.from_openapi(
            one("GET /a"), base_url=api.url, credentials={"tokn": token_of}
        )


async def test_an_application_finds_the_caller_in_request_user():
    app = FastAPI()

    @app.get("/me")
    def me(request: Request) -> list:
        return [request.user and request.user.id, request.headers.get("authorization")]

    server = Server.from_openapi(app)
    for name in ("ada", "bob", None):
        async with Client(server, principal=name and Principal(name)) as client:
            assert (await client.call_tool("me")).structured_content == [name, None]
