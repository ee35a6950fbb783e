"""`HTTPSession`, on which other parts of the package build."""

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse

from arbormcp._http import backend
from arbormcp._http.bodies import Part, multipart
from arbormcp._http.session import HTTPSession
from arbormcp.http import UpstreamError
from tests.support.scripted_http import answer

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend(engine):
    return engine


async def test_an_encoded_request_is_sent_as_it_stands(upstream):
    upstream.script(answer(b"made", 201, location="/7"))
    async with HTTPSession(f"{upstream.url}/v1?key=1") as api:
        reply = await api.send("POST", "/a%2Fb;c=1?ids=1,2&f[x]=%20")
    assert (reply.status, reply.headers["Location"], reply.body) == (201, "/7", b"made")
    [seen] = upstream.requests
    assert seen.target == "/v1/a%2Fb;c=1?ids=1,2&f[x]=%20&key=1"


def test_the_names_in_a_multipart_body_stay_text():
    body, kind = multipart(
        [Part("note", b"hi"), Part("file", b"\0", 'a"\n.png', "image/png")]
    )
    assert kind.startswith("multipart/form-data; boundary=")
    assert b'name="note"\r\n\r\nhi\r\n' in body
    assert b'filename="a%22%0A.png"\r\nContent-Type: image/png\r\n\r\n\0' in body


async def test_an_application_is_called_in_process():
    app = FastAPI()

    @app.get("/text/{size}")
    async def text(size: int, request: Request):
        return PlainTextResponse(request.state.letter * (100 // size))

    options = {"state": {"letter": "a"}, "max_response_bytes": 50, "retries": 0}
    async with HTTPSession.for_app(app, **options) as api:
        assert (await api.send("GET", "/text/50")).body == b"aa"
        with pytest.raises(UpstreamError, match="more than 50 bytes"):
            await api.send("GET", "/text/1")
        with pytest.raises(UpstreamError, match="answered 500"):
            await api.send("GET", "/text/0")


async def test_a_stream_gives_any_status(upstream):
    upstream.script(answer(b"no", 401, www_authenticate="Bearer"))

    async def read(stream):
        return stream.status, stream.headers["WWW-Authenticate"], await stream.read(2)

    async with HTTPSession(upstream.url) as api:
        request = backend.Request("POST", f"{upstream.url}/mcp", {}, b"{}")
        assert await api.stream(request, read) == (401, "Bearer", b"no")
    assert upstream.requests[0].target == "/mcp"
