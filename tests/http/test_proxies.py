"""The proxy variables, as company networks set them."""

import gc
import socket
import socketserver
import threading

import pytest

from arbormcp import StartupError
from arbormcp.http import Client, UpstreamError
from tests.support.scripted_http import answer

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in "http_proxy", "all_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.mark.parametrize(
    ("no_proxy", "seen"),
    [
        ("127.0.0.0/8", "direct"),
        (".corp, 10.0.0.0/8 ,127.0.0.9/24,::1", "direct"),
        ("10.0.0.0/8,::1/128,127.0.0.0/99", "proxied"),
    ],
)
async def test_no_proxy_takes_networks(
    upstream, elsewhere, monkeypatch, no_proxy, seen
):
    monkeypatch.setenv("HTTP_PROXY", elsewhere.url)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    upstream.script(answer("direct"))
    elsewhere.script(answer("proxied"))
    async with Client(upstream.url) as api:
        assert await api.get("/") == seen


class Socks(socketserver.BaseRequestHandler):
    """Passes one request on, to the IPv4 address that it is told."""

    def handle(self):
        client = self.request
        client.recv(16)
        client.sendall(self.server.greeting)
        if not (order := client.recv(10)):
            return
        target = socket.inet_ntoa(order[4:8]), int.from_bytes(order[8:])
        self.server.targets.append(target)
        client.sendall(b"\x05\x00\x00\x01" + bytes(6))
        with socket.create_connection(target) as onward:
            onward.sendall(client.recv(65536))
            onward.shutdown(socket.SHUT_WR)
            client.sendall(onward.makefile("rb").read())


@pytest.fixture
def socks(monkeypatch):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks) as proxy:
        proxy.targets, proxy.greeting, proxy.daemon_threads = [], b"\x05\x00", True
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        monkeypatch.setenv(
            "ALL_PROXY", f"socks5h://127.0.0.1:{proxy.server_address[1]}"
        )
        yield proxy
        proxy.shutdown()


async def test_a_socks_proxy(upstream, socks):
    upstream.script(answer("through"))
    async with Client(upstream.url) as api:
        assert await api.get("/") == "through"
    assert [f"http://{host}:{port}" for host, port in socks.targets] == [upstream.url]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_proxy_that_speaks_no_socks(upstream, socks):
    socks.greeting = b"HTTP/1.1 400 Bad Request\r\n\r\n"
    async with Client(upstream.url, retries=0) as api:
        with pytest.raises(UpstreamError):
            await api.get("/")
    assert upstream.requests == []
    gc.collect()  # httpcore leaves the socket of a failed greeting to the collector.


@pytest.mark.parametrize(
    "proxy",
    [
        "socks4://me:hunter2@127.0.0.1:9",
        "http://me:hunter2/x@127.0.0.1:9",
        "http://me:hunter2#x@127.0.0.1:9",
        "http://me:hunter2@127.0.0.1:9x",
        "http://me:hunter2@",
    ],
)
async def test_a_proxy_that_cannot_be_used_is_named(upstream, monkeypatch, proxy):
    monkeypatch.setenv("ALL_PROXY", proxy)
    with pytest.raises(StartupError, match="ALL_PROXY") as refused:
        async with Client(upstream.url):
            pass
    assert "hunter2" not in str(refused.value)
