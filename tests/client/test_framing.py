"""The ways in which HTTP/1.1 frames a reply, on whichever library a backend uses."""

import ssl
import subprocess
import threading

import anyio
import httpx
import pytest

from arbormcp import Client
from arbormcp._client.http.origin import Origin
from arbormcp._http.backend import Request
from arbormcp.client import ConnectionFailed
from tests.client.website import serving
from tests.support import PATIENCE, until

pytestmark = pytest.mark.anyio

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def writing(reply, *, piece=2**20, close=False):
    def respond(visit):
        for start in range(0, len(reply), piece):
            visit.wfile.write(reply[start : start + piece])
        visit.close_connection = close
        visit.server.peers.append(visit.client_address)

    return respond


async def bodies(respond, count=1):
    """The body of each of several requests, and how many connections they took."""
    found = []
    with serving(respond) as site:
        site.peers = []
        async with Origin(httpx.URL(site.url), 1) as origin:
            for _ in range(count):
                request = Request("POST", site.url, {}, b"{}")
                found.append(await origin.exchange(request, lambda s: s.read(2**30)))
        await until(lambda: len(site.peers) >= count)
    return found, len(set(site.peers))


@pytest.mark.parametrize("piece", [1, 1000])
@pytest.mark.parametrize(
    ("reply", "close"),
    [
        (HELLO, False),
        (CHUNKED + b"2\r\nhe\r\n3;a=b\r\nllo\r\n0\r\nX-Sum: 1\r\n\r\n", False),
        (b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + HELLO, False),
        (HELLO.replace(OK, OK + b"Connection: close\r\n"), True),
        (b"HTTP/1.0 200 OK\r\nX-Name: \xe9\r\n\r\nhello", True),
    ],
    ids=["length", "chunks", "hints", "close", "until the end"],
)
async def test_framing_and_reuse(reply, close, piece):
    found, connections = await bodies(writing(reply, piece=piece, close=close), 2)
    assert found == [b"hello"] * 2
    assert connections == (2 if close else 1)


async def test_a_large_body_leaves_the_connection_fit_for_another():
    body = bytes(range(256)) * 20_000
    reply = OK + b"Content-Length: %d\r\n\r\n" % len(body) + body
    assert await bodies(writing(reply), 2) == ([body] * 2, 1)


@pytest.mark.parametrize(
    "reply",
    [HELLO[:10], HELLO[:-1], CHUNKED + b"2\r\nhe\r\n", b"SSH-2.0\r\n\r\n"],
    ids=["in the head", "in the body", "between chunks", "not HTTP"],
)
async def test_a_reply_that_is_cut_short_is_no_reply(reply):
    with pytest.raises(ConnectionFailed) as failed:
        await bodies(writing(reply, close=True))
    assert failed.value.may_have_run


async def test_headers_are_limited():
    with pytest.raises(ConnectionFailed):
        await bodies(writing(OK + b"X-Long: " + b"a" * 400_000))


async def test_a_slow_reader_holds_the_server_back_and_leaving_ends_it():
    sent, ended = [], threading.Event()

    def respond(visit):
        visit.close_connection = True
        try:
            visit.wfile.write(OK + b"\r\n")
            for _ in range(200):
                visit.wfile.write(bytes(2**20))
                sent.append(True)
        except OSError:
            ended.set()

    async def read_nothing(stream):
        await anyio.sleep(0.5)
        assert len(sent) < 50

    with serving(respond) as site:
        async with Origin(httpx.URL(site.url), 1) as origin:
            await origin.exchange(Request("GET", site.url, {}, b""), read_nothing)
            assert await anyio.to_thread.run_sync(ended.wait, PATIENCE)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "localhost.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
        "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
    )
    paths = ["-keyout", path, "-out", path]
    subprocess.run([*command.split(), *paths], check=True, capture_output=True)
    return path


async def test_tls_checks_the_issuer_and_the_name(certificate, monkeypatch):
    async def refusal(url):
        with pytest.raises(ConnectionFailed) as failed:
            async with Client(url):
                pass
        assert not failed.value.may_have_run
        return str(failed.value)

    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    with serving(lambda visit: visit.as_modern_server(), tls) as site:
        url = f"https://localhost:{site.server_port}/mcp"
        assert "CERTIFICATE_VERIFY_FAILED" in await refusal(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert "mismatch" in await refusal(url.replace("localhost", "127.0.0.1"))
        assert site.visits == []
        async with Client(url) as client:
            assert (await client.call_tool("pay")).text == "done"
    assert site.visits[0][-1]["Host"] == f"localhost:{site.server_port}"


async def test_a_proxy_is_used(monkeypatch):
    with serving(lambda visit: visit.as_modern_server()) as proxy:
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(name, "")
        monkeypatch.setenv("http_proxy", proxy.origin)
        async with Client(proxy.url) as client:
            assert (await client.call_tool("pay")).text == "done"
    assert proxy.visits[0][1] == proxy.url  # the whole URL, as only a proxy is sent
