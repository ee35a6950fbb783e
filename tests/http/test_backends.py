"""What an engine could get wrong: connections, odd answers and cancellation."""

import base64
import os
import sys
import threading
import zlib
from pathlib import Path

import anyio
import httpx
import pytest

from arbormcp import StartupError
from arbormcp._http.backend import NetworkFailure, Request
from arbormcp._http.session import HTTPSession
from arbormcp.http import Client, UpstreamError
from tests.support.scripted_http import (
    answer,
    drop,
    raw,
    stall,
    until_closed,
    unused_url,
)

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]

STRAY = b'HTTP/1.1 200 OK\r\ncontent-length: 7\r\n\r\n"stray"'


@pytest.fixture
def anyio_backend(engine):
    return engine


async def happens(event):
    assert await anyio.to_thread.run_sync(event.wait, 30)


def echo_and(extra):
    def act(handler):
        body = f'"{handler.path}"'.encode()
        head = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(body)
        handler.wfile.write(head + body + extra)

    return act


async def library_used():
    """The package whose error tells that a connection was refused."""
    with unused_url() as url, pytest.raises(UpstreamError) as caught:
        async with Client(url, retries=0) as api:
            await api.get("/")
    return type(caught.value.__cause__).__module__.partition(".")[0]


async def test_the_setting_chooses_the_library():
    assert await library_used() == os.environ["MCP_HTTP_CLIENT"]


async def test_the_default_library_and_what_cannot_be_had(
    upstream, engine, monkeypatch
):
    monkeypatch.delenv("MCP_HTTP_CLIENT")
    assert await library_used() == {"asyncio": "aiohttp", "trio": "httpx"}[engine]
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    async with Client(upstream.url) as api:
        assert await api.get("/") == {"ok": True}
    monkeypatch.setenv("MCP_HTTP_CLIENT", "aiohttp")
    with pytest.raises(StartupError, match=r"needs the ('fast' extra|asyncio backend)"):
        await Client(upstream.url).__aenter__()


@pytest.mark.parametrize("extra", [STRAY, STRAY[:20], STRAY[:-3], b"\r\n"])
async def test_bytes_after_an_answer_are_not_the_next_answer(upstream, extra):
    upstream.script(echo_and(extra))
    async with Client(upstream.url, retries=0) as api:
        answers = [await api.post("/", number) for number in range(4)]
    assert answers == ["/0", "/1", "/2", "/3"]


async def test_bytes_on_an_idle_connection_are_no_answer(upstream):
    answered, written = threading.Event(), threading.Event()

    def answer_twice(handler):
        answer(1)(handler)
        answered.wait(30)
        handler.wfile.write(STRAY)
        written.set()

    upstream.script(answer_twice, answer(2))
    async with Client(upstream.url, retries=0) as api:
        assert await api.post("/") == 1
        answered.set()
        await happens(written)
        await anyio.sleep(0.01)
        assert await api.post("/") == 2


@pytest.mark.parametrize(
    "bent",
    [
        b"content-length: 1\r\n\r\n1junk",
        b"content-length: 1\r\ncontent-length: 1\r\n\r\n1",
        b"a: b\r\n" * 200 + b"content-length: 1\r\n\r\n1",
        b"a: " + b"b" * 30_000 + b"\r\ncontent-length: 1\r\n\r\n1",
        b"a: b\r\n c\r\ntransfer-encoding: chunked\r\n\r\n1\r\n1\r\n0\r\n\r\n",
    ],
    ids=["junk", "two lengths", "many headers", "long header", "folded"],
)
async def test_an_upstream_that_bends_http(upstream, bent):
    upstream.script(raw(b"HTTP/1.1 200 OK\r\n" + bent))
    async with Client(upstream.url, retries=0) as api:
        assert [await api.get("/"), await api.post("/"), await api.get("/")] == [1] * 3


@pytest.mark.parametrize(
    "broken",
    [b"junk\r\n\r\n", b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n"],
)
async def test_an_answer_that_is_not_http(upstream, broken):
    upstream.script(raw(broken))
    async with Client(upstream.url, retries=0) as api:
        with pytest.raises(UpstreamError, match="may still have been") as caught:
            await api.post("/")
    assert (caught.value.status, caught.value.retryable) == (None, True)
    assert len(upstream.requests) == 1


async def test_connections_that_the_upstream_closed_are_closed(upstream):
    together, hang_up = threading.Barrier(9), threading.Event()
    closed = threading.Semaphore(0)

    def answer_then_hang_up(handler):
        together.wait(30)
        answer(1)(handler)
        hang_up.wait(30)
        handler.connection.shutdown(1)
        together.wait(30)
        handler.rfile.read()
        closed.release()

    upstream.script(*[answer_then_hang_up] * 8, answer(2))
    async with Client(upstream.url, retries=0) as api:
        async with anyio.create_task_group() as group:
            for _ in range(8):
                group.start_soon(api.get, "/")
            await anyio.to_thread.run_sync(together.wait, 30)
        hang_up.set()
        await anyio.to_thread.run_sync(together.wait, 30)
        await anyio.sleep(0.01)
        assert await api.post("/") == 2
        for _ in range(8):
            assert await anyio.to_thread.run_sync(closed.acquire, True, 30)


async def test_cancellation_hangs_up_and_sends_nothing_queued(upstream):
    upstream.script(until_closed, answer(1))
    async with Client(upstream.url, max_connections=1) as api:
        async with anyio.create_task_group() as group:
            group.start_soon(api.get, "/first")
            await happens(upstream.stalled)
            group.start_soon(api.post, "/queued")
            await anyio.wait_all_tasks_blocked()
            group.cancel_scope.cancel()
        await happens(upstream.hung_up)
        assert await api.get("/last") == 1
    assert [seen.path for seen in upstream.requests] == ["/first", "/last"]


async def test_closing_lets_a_request_finish(upstream):
    def answer_late(handler):
        stall(handler)
        answer(1)(handler)

    async def call():
        answers.append(await api.get("/"))

    upstream.script(answer_late)
    answers = []
    async with anyio.create_task_group() as group:
        async with Client(upstream.url, retries=0) as api:
            group.start_soon(call)
            await happens(upstream.stalled)
        upstream.closing.set()
    assert answers == [1]


async def test_nothing_is_repeated_unasked(upstream):
    upstream.script(answer(1), drop)
    async with Client(upstream.url) as api:
        await api.get("/")
        with pytest.raises(UpstreamError):
            await api.delete("/", idempotent=False)
    assert len(upstream.requests) == 2


async def test_only_our_headers_are_sent(upstream):
    large = b"x" * 2_000_000
    async with Client(upstream.url) as api:
        await api.get("/")
        await api.post("/")
        await api.put("/", content=large)
        await api.request("get", "/", content="é", headers={"Host": "shop.example"})
        with pytest.raises(ValueError, match="not an HTTP method"):
            await api.request("GET / HTTP/1.1\r\n", "/")
    usual = {"host", "accept", "accept-encoding", "user-agent"}
    assert [
        ({name: seen.headers[name] for name in seen.headers.keys() - usual}, seen.body)
        for seen in upstream.requests
    ] == [
        ({}, b""),
        ({"content-length": "0"}, b""),
        ({"content-length": "2000000"}, large),
        ({"content-length": "2"}, "é".encode()),
    ]
    assert upstream.requests[-1].headers["host"] == "shop.example"


async def test_the_headers_of_an_error(upstream):
    head = "HTTP/1.1 404 x\r\nA: 1\r\na: 2\r\nB: café\r\ncontent-length: 0\r\n\r\n"
    upstream.script(raw(head.encode()))
    async with Client(upstream.url) as api:
        with pytest.raises(UpstreamError) as caught:
            await api.get("/")
    headers = caught.value.headers
    assert isinstance(headers, httpx.Headers)
    assert (headers["a"], headers["b"]) == ("1, 2", "café")


async def test_a_head_request_has_no_body(upstream):
    upstream.script(answer(b"", content_length=10, content_encoding="gzip"))
    async with Client(upstream.url) as api:
        assert await api.request("HEAD", "/") is None


async def test_a_proxy_gets_its_login_and_not_the_api_key(elsewhere, monkeypatch):
    monkeypatch.setenv("all_proxy", elsewhere.url.replace("//", "//me:p%40ss@"))
    monkeypatch.setenv("no_proxy", "")
    login = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    elsewhere.script(answer(1), answer(status=407))
    with unused_url() as url:
        async with Client(url) as api:
            assert await api.get("/") == 1
        secure = url.replace("http", "https")
        async with Client(secure, headers={"X-Api-Key": "k"}, retries=0) as api:
            with pytest.raises(UpstreamError, match="connection") as caught:
                await api.get("/")
    plain, tunnel = elsewhere.requests
    assert (tunnel.method, caught.value.status) == ("CONNECT", None)
    assert plain.headers["proxy-authorization"] == login
    assert tunnel.headers["proxy-authorization"] == login
    assert "x-api-key" not in tunnel.headers


async def test_a_stream_arrives_in_pieces_and_is_closed_when_left(upstream):
    def begin(handler):
        answer(b"first", content_length=100)(handler)
        until_closed(handler)

    upstream.script(answer(b"whole"), begin)
    async with HTTPSession(upstream.url, max_connections=1) as api:
        request = Request("GET", upstream.url, {}, b"")
        assert await api.stream(request, lambda stream: stream.read(5)) == b"whole"
        assert await api.stream(request, lambda one: anext(one.chunks)) == b"first"
        await happens(upstream.hung_up)
    assert len({seen.port for seen in upstream.requests}) == 1


async def test_a_stream_tells_whether_anything_was_sent(upstream):
    upstream.script(drop)
    with unused_url() as unused:
        for url, was_connected in (unused, False), (upstream.url, True):
            with pytest.raises(NetworkFailure) as caught:
                async with HTTPSession(url) as api:
                    await api.stream(Request("POST", url, {}, b""), pytest.fail)
            assert caught.value.was_connected is was_connected


async def test_a_body_is_seen_as_it_arrives(upstream):
    seen, first_seen = [], threading.Event()

    def in_two_pieces(handler):
        answer(b"one", content_length=6, content_type="text/plain")(handler)
        first_seen.wait(30)
        handler.wfile.write(b"two")

    async def on_chunk(*piece):
        seen.append(piece)
        first_seen.set()

    upstream.script(answer(b"moved", 307, location="/there"), in_two_pieces)
    async with HTTPSession(upstream.url) as api:
        assert (await api.send("GET", "/", on_chunk=on_chunk)).body == b"onetwo"
    assert seen == [("text/plain", b"one"), ("text/plain", b"two")]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_a_stream_has_tcp_keep_alive(upstream):
    def begin(handler):
        answer(b"first", content_length=100)(handler)
        until_closed(handler)

    async def read_timer(stream):
        ends = f":{upstream.requests[0].port:04X}", f":{upstream.server_port:04X}"
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        [timer] = [row[5] for row in rows if (row[1][-5:], row[2][-5:]) == ends]
        return timer

    upstream.script(begin)
    async with HTTPSession(upstream.url) as api:
        timer = await api.stream(Request("GET", upstream.url, {}, b""), read_timer)
    kind, hundredths = timer.split(":")
    assert kind == "02" and int(hundredths, 16) <= 6000


@pytest.mark.parametrize("wrapper", [zlib.MAX_WBITS, -zlib.MAX_WBITS])
async def test_deflate_with_and_without_its_wrapper(upstream, wrapper):
    body = zlib.compress(b'"whole"', wbits=wrapper)
    upstream.script(answer(body, content_encoding="deflate"))
    async with Client(upstream.url) as api:
        assert await api.get("/") == "whole"
