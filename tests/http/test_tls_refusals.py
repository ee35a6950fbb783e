"""A refusal in the TLS handshake would only come again, so nothing retries it."""

import ssl

import aiohttp
import anyio
import httpx
import pytest
import requests

import arbormcp
from arbormcp.client import ConnectionFailed
from arbormcp.http import Client, UpstreamError
from arbormcp.retry import Backoff, is_retryable, retry
from tests.support.scripted_http import Upstream, unused_url

pytestmark = pytest.mark.anyio

QUICK = Backoff(initial_delay=0)


class Counting(Upstream):
    connections = 0

    def get_request(self):
        self.connections += 1
        return super().get_request()


@pytest.fixture
def anyio_backend(engine):
    return engine


@pytest.fixture
def tls(certificate, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    return context


@pytest.fixture(params=["issuer", "name"])
def untrusted(request, tls, certificate, monkeypatch):
    if request.param == "name":  # It is for localhost, and the URL has 127.0.0.1.
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    with Counting(tls) as upstream:
        yield upstream


async def test_the_http_client_tries_once_and_says_why(untrusted):
    async with Client(untrusted.url, retries=QUICK) as api:
        with pytest.raises(UpstreamError) as failed:
            await api.get("/")
    assert untrusted.connections == 1
    assert not failed.value.retryable
    assert "CERTIFICATE_VERIFY_FAILED" in str(failed.value)
    assert "Try again" not in str(failed.value)


async def test_the_mcp_client_is_not_retried(untrusted):
    async def connect(attempt):
        async with arbormcp.Client(untrusted.url):
            pass

    with pytest.raises(ConnectionFailed, match="CERTIFICATE_VERIFY_FAILED") as failed:
        await retry(connect, QUICK)
    assert untrusted.connections == 1
    assert not failed.value.may_have_run


async def test_a_server_that_needs_another_version_is_tried_once(tls):
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    older = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    older.maximum_version = ssl.TLSVersion.TLSv1_2
    with Counting(tls) as upstream:
        async with Client(upstream.url, retries=QUICK, verify=older) as api:
            with pytest.raises(UpstreamError, match="PROTOCOL_VERSION"):
                await api.get("/")
    assert upstream.connections == 1


async def test_a_handshake_that_is_cut_off_is_retried(monkeypatch):
    class HangingUp(Counting):
        def verify_request(self, connection, address):
            connection.recv(2**16)
            return False

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HangingUp() as upstream:
        async with Client(upstream.url.replace("http", "https"), retries=QUICK) as api:
            with pytest.raises(UpstreamError, match="Try again later"):
                await api.get("/")
    assert upstream.connections == 4


async def with_aiohttp(url):
    async with aiohttp.ClientSession() as session:
        await session.get(url)


async def with_httpx(url):
    async with httpx.AsyncClient() as client:
        await client.get(url)


async def with_requests(url):
    await anyio.to_thread.run_sync(requests.get, url)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("get", [with_aiohttp, with_httpx, with_requests])
async def test_other_libraries_errors_are_judged_alike(untrusted, get):
    try:
        await get(untrusted.url)
    except (OSError, httpx.ConnectError) as error:
        assert not is_retryable(error)
        # A fallback's failure has the first one as its context.
        with (
            unused_url() as url,
            pytest.raises((OSError, httpx.ConnectError)) as fallback,
        ):
            await get(url)
    assert is_retryable(fallback.value)
