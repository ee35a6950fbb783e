"""What the model gets for each kind of answer, and how credentials are handled."""

from base64 import b64encode

import pytest
from jsonschema import validate

from arbormcp import DefinitionError, Server
from arbormcp.content import Audio, EmbeddedResource, Image, Text
from arbormcp.retry import Backoff
from tests.openapi.support import INTEGER, TEXT, body, one, parameter, record

pytestmark = pytest.mark.anyio

PLAIN = one("GET /thing")
DOCUMENTED = one("GET /", responses={"200": body(record("id", id=INTEGER, name=TEXT))})
SECRET = "a-secret-for-the-mock"


async def test_json_is_structured_whatever_was_documented(api):
    api.reply({"id": None})
    assert (await api.tools(DOCUMENTED))["act"].output_schema is None
    result = await api.result(DOCUMENTED)
    assert (result.structured_content, result.text) == ({"id": None}, '{"id":null}')


async def test_a_number_keeps_its_digits(api):
    api.reply(b'{"sum": 0.123456789012345678901, "gap": null}')
    assert "0.123456789012345678901" in (await api.result(PLAIN)).text


@pytest.mark.parametrize(
    ("reply", "structured"),
    [
        ({"id": 1}, {"id": 1}),
        ({"id": "one"}, {"undocumented_reply": {"id": "one"}}),
        ([1], {"undocumented_reply": [1]}),
    ],
)
async def test_a_reply_always_fits_its_output_schema(api, reply, structured):
    api.reply(reply)
    schema = (await api.tools(DOCUMENTED, output_schemas=True))["act"].output_schema
    assert schema["properties"] == {"id": INTEGER, "name": TEXT}
    result = await api.result(DOCUMENTED, output_schemas=True)
    assert not result.is_error
    assert result.structured_content == structured
    validate(structured, schema)


async def test_text_images_audio_and_bytes(api):
    pdf = EmbeddedResource("upstream:///thing", None, b"\xff", "application/pdf")
    async with api.client(PLAIN) as client:
        for media_type, data, block in [
            ("text/plain; charset=latin-1", b"\xe9", Text("é")),
            ("application/xml", b"<a/>", Text("<a/>")),
            ("application/json", b"not json", Text("not json")),
            ("application/problem+json", b"\xef\xbb\xbf[1]", Text("[1]")),
            ("application/json", b"null", Text("null")),
            (None, b"plain", Text("plain")),
            ("image/png", b"\xff", Image(b"\xff", "image/png")),
            ("audio/wav", b"\xff", Audio(b"\xff", "audio/wav")),
            ("application/pdf", b"\xff", pdf),
        ]:
            api.reply(data, type=media_type)
            assert (await client.call_tool("act")).content == [block]


async def test_links_and_empty_replies_are_reported(api):
    api.reply({"id": 1}, 201, location="/things/1", link='</p/2>; rel="next"')
    result = await api.result(PLAIN)
    assert result.structured_content == {"id": 1}
    assert result.text == '{"id":1}\nLink: </p/2>; rel="next"\nLocation: /things/1'
    for status, phrase in [(204, "No Content"), (304, "Not Modified")]:
        api.reply(b"", status, type=None)
        result = await api.result(PLAIN)
        assert not result.is_error
        assert f"{status} {phrase}" in result.text


async def test_a_redirect_elsewhere_is_named_and_not_followed(api):
    elsewhere = api.url.replace("127.0.0.1", "localhost") + "/file.zip"
    api.reply(b"", 302, location=elsewhere)
    assert elsewhere in (await api.result(PLAIN)).text
    assert len(api.requests) == 1


async def test_errors(api):
    api.reply({"why": f"bad key {SECRET}", "more": "x" * 5000}, 422)
    result = await api.result(PLAIN, credentials={"token": SECRET})
    assert result.is_error
    assert "422" in result.text
    assert "bad key [REDACTED]" in result.text
    assert len(result.text) < 1200


@pytest.mark.parametrize(("method", "tries"), [("GET", 2), ("PUT", 1), ("POST", 1)])
async def test_only_reads_are_retried(api, method, tries):
    api.reply({"trace": "insides"}, 503)
    options = {"retries": Backoff(max_retries=1, initial_delay=0.001)}
    result = await api.result(one(f"{method} /"), http_options=options)
    assert "503" in result.text
    assert "insides" not in result.text
    assert len(api.requests) == tries


SCHEMES = {
    "apiKey": {"type": "apiKey", "in": "header", "name": "X-Key"},
    "in-query": {"type": "apiKey", "in": "query", "name": "key"},
    "session": {"type": "apiKey", "in": "cookie", "name": "sid"},
    "basic": {"type": "http", "scheme": "Basic"},
    "oauth": {"type": "oauth2"},
}


def secured(*security, parameters=()):
    top = {"components": {"securitySchemes": SCHEMES}}
    return one("GET /", *parameters, security=list(security), top=top)


async def test_credentials_come_from_the_environment(api, monkeypatch):
    for name in ("API_KEY", "IN_QUERY", "SESSION", "OAUTH"):
        monkeypatch.setenv(f"MCP_UPSTREAM_{name}", f" {name.lower()}-secret\n")
    every = {"apiKey": [], "in-query": [], "session": [], "oauth": []}
    sent = await api.sent(secured({}, {"basic": []}, every))
    assert sent.target == "/?key=in_query-secret"
    assert sent.headers["x-key"] == "api_key-secret"
    assert sent.headers["cookie"] == "sid=session-secret"
    assert sent.headers["authorization"] == "Bearer oauth-secret"
    sent = await api.sent(secured())
    assert "secret" not in sent.target + str(sent.headers)


async def test_a_password_and_a_token_without_a_scheme(api, monkeypatch):
    login = {"basic": ("ann", "pässword")}
    sent = await api.sent(secured({"basic": []}), credentials=login)
    encoded = b64encode("ann:pässword".encode()).decode()
    assert sent.headers["authorization"] == f"Basic {encoded}"
    monkeypatch.setenv("MCP_UPSTREAM_TOKEN", SECRET)
    assert (await api.sent(PLAIN)).headers["authorization"] == f"Bearer {SECRET}"
    sent = await api.sent(PLAIN, headers={"Authorization": "Key of-this-api"})
    assert sent.headers.get_all("authorization") == ["Key of-this-api"]
    with pytest.warns(UserWarning, match="MCP_UPSTREAM_OAUTH"):
        assert "authorization" not in (await api.sent(secured({"oauth": []}))).headers


async def test_no_argument_replaces_a_credential_or_a_configured_header(api):
    parameters = [
        parameter("x-key", "header", required=True),
        parameter("X-Tenant", "header", required=True),
        parameter("key", "query"),
        parameter("filter", "query", {"type": "object"}),
        parameter("theme", "cookie"),
    ]
    source = secured({"apiKey": []}, parameters=parameters)
    options = {
        "credentials": {"apiKey": SECRET},
        "headers": {"x-tenant": "ours", "Cookie": "a=b"},
    }
    assert [*(await api.schema(source, **options))["properties"]] == ["filter", "theme"]
    await api.refusal(source, {"x-key": "mine"}, **options)
    await api.refusal(source, {"filter": {"KEY": "mine"}}, **options)
    sent = await api.sent(source, {"theme": "dark"}, **options)
    assert (sent.headers["x-key"], sent.headers["x-tenant"]) == (SECRET, "ours")
    assert sent.headers["cookie"] == "a=b; theme=dark"


async def test_a_missing_credential_is_named(api):
    api.reply({}, 401)
    assert "MCP_UPSTREAM_OAUTH" in (await api.result(secured({"oauth": []}))).text


@pytest.mark.parametrize("given", [{"typo": SECRET}, {"oauth": f"{SECRET}\nX: y"}])
def test_a_bad_credential_is_refused_without_showing_it(api, given):
    with pytest.raises(DefinitionError, match=next(iter(given))) as raised:
        Server.from_openapi(secured(), base_url=api.url, credentials=given)
    assert SECRET not in str(raised.value)
