"""Clients whose id is a metadata document, and how that is fetched.

Names are resolved by a stub. Only the tests' own site is ever connected to, even if a
guard is broken.
"""

import json
import secrets
import socket
import ssl
import time

import anyio
import jwt
import pytest

from arbormcp._auth.login import documents
from tests.auth.login.documents import running_proxy, running_site
from tests.auth.login.rig import (
    ORIGIN,
    REDIRECT,
    error_of,
    is_dead_end,
    login_at,
    serving,
)
from tests.support import wait_until
from tests.support.issuer import private_key, public_key

pytestmark = pytest.mark.anyio

CLIENT_ASSERTION_TYPE = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
PUBLIC = "93.184.215.14"
NOT_PUBLIC = (
    *("127.0.0.1", "0.0.0.0", "10.0.0.1", "172.16.0.1", "192.168.0.1", "100.64.0.1"),
    *("169.254.169.254", "168.63.129.16", "224.0.0.1", "255.255.255.255", "198.18.0.1"),
    *("::1", "::", "fe80::1", "fd00:ec2::254", "fec0::1", "ff0e::1", "::10.0.0.1"),
    *("::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2001::a00:1"),
)


def resolving_to(monkeypatch, *addresses):
    asked = []

    async def resolve(host):
        asked.append(host)
        return list(addresses)

    monkeypatch.setattr(documents, "resolve", resolve)
    return asked


@pytest.fixture
def attempts(monkeypatch):
    """The addresses that would have been connected to."""
    attempts = []

    async def download(url, address, *options):
        attempts.append(address)
        return b"{}", 0

    monkeypatch.setattr(documents, "download", download)
    return attempts


@pytest.fixture
def site(certificate, monkeypatch):
    """Passes for a public one, with a trusted certificate."""
    trust = ssl.create_default_context(cafile=certificate[0])
    monkeypatch.setattr(documents, "tls_context", lambda: trust)
    monkeypatch.setattr(documents, "is_public", "127.0.0.1".__eq__)
    resolving_to(monkeypatch, "127.0.0.1")
    with running_site(certificate) as site:
        yield site


async def test_a_client_signs_in_with_its_document(visitor, site):
    visitor.client_id = site.publish("http://127.0.0.1/callback")
    assert f"comes from <strong>{site.host}<" in (await visitor.authorize()).text
    tokens = await visitor.refreshed(await visitor.sign_in())
    assert await visitor.status(tokens) == 200
    assert site.requests == [(site.host, "/client.json")]


async def test_a_document_must_describe_its_client(visitor, site):
    faults = [
        {"client_id": "https://other.example.org/client.json"},
        {"client_id": None},
        {"client_name": " \u200b"},
        {"client_name": 7},
        {"redirect_uris": []},
        {"redirect_uris": ["http://127.0.0.1/other"]},
        {"token_endpoint_auth_method": "client_secret_basic"},
        {"token_endpoint_auth_method": "private_key_jwt"},
    ]
    for number, fault in enumerate(faults):
        url = site.publish(REDIRECT, f"/{number}", **fault)
        assert is_dead_end(await visitor.authorize(client_id=url)), fault
    url = site.publish("javascript:alert(1)")
    assert is_dead_end(await visitor.authorize(client_id=url, redirect_uri=None))


async def test_only_public_addresses_are_fetched_from(visitor, attempts, monkeypatch):
    url = "https://app.example.org/client.json"
    for address in NOT_PUBLIC:
        for addresses in [address], [PUBLIC, address]:
            resolving_to(monkeypatch, *addresses)
            assert is_dead_end(await visitor.authorize(client_id=url))
            assert attempts == []
    for address in PUBLIC, "2606:2800:21f:cb07::1":
        resolving_to(monkeypatch, address)
        await visitor.authorize(client_id=url)
        assert attempts.pop() == address


async def test_odd_urls_are_not_looked_up(visitor, attempts, monkeypatch):
    asked = resolving_to(monkeypatch, PUBLIC)
    for url in (
        "http://app.example.org/client.json",
        "https://app.example.org",
        "https://app.example.org/",
        "https://app.example.org/a/../client.json",
        "https://app.example.org/client.json#part",
        "https://user@app.example.org/client.json",
        "https://app.example.org:port/client.json",
        "https://app.example.org/" + "x" * 2048,
    ):
        assert is_dead_end(await visitor.authorize(client_id=url))
    assert asked == attempts == []


async def test_the_checked_address_is_the_one_used(visitor, site, monkeypatch):
    names, look_up = [], socket.getaddrinfo

    def noting(host, *args, **kwargs):
        names.append(host)
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", noting)
    page = await visitor.authorize(client_id=site.publish(REDIRECT))
    assert page.status_code == 200
    assert not {"localhost", b"localhost"} & set(names)


async def test_the_certificate_must_be_the_hosts(visitor, site):
    site.host = site.host.replace("localhost", "127.0.0.1")
    assert is_dead_end(await visitor.authorize(client_id=site.publish(REDIRECT)))


async def test_no_proxy_and_no_redirect(visitor, site, provider, monkeypatch):
    for name in "https_proxy", "all_proxy":
        monkeypatch.setenv(name, provider.origin)
    monkeypatch.setenv("no_proxy", provider.origin.removeprefix("http://"))
    target = site.publish(REDIRECT)
    moved = site.publish(REDIRECT, "/moved", 302, {"location": target})
    assert is_dead_end(await visitor.authorize(client_id=moved))
    assert site.requests == [(site.host, "/moved")]


async def test_through_an_egress_proxy(provider, site, monkeypatch):
    async def resolve(host):
        raise socket.gaierror

    with running_proxy(site) as proxy:
        login = login_at(provider.url, documents_proxy=proxy.url)
        async with serving(provider, login) as visitor:
            resolving_to(monkeypatch, "10.0.0.1")
            assert is_dead_end(
                await visitor.authorize(client_id=site.publish(REDIRECT))
            )
            monkeypatch.setattr(documents, "resolve", resolve)
            visitor.client_id = site.publish(REDIRECT)
            assert await visitor.status(await visitor.sign_in()) == 200
    assert proxy.tunnels == [site.host]


async def test_documents_can_be_turned_off(provider, site):
    async with serving(provider, login_at(provider.url, client_documents=False)) as web:
        metadata = (await web.get("/.well-known/oauth-authorization-server")).json()
        assert metadata["client_id_metadata_document_supported"] is False
        assert is_dead_end(await web.authorize(client_id=site.publish(REDIRECT)))
    assert site.requests == []


@pytest.mark.parametrize("by_uri", [True, False])
async def test_a_client_that_signs_its_requests(visitor, site, by_uri):
    keys = {"jwks": {"keys": [public_key("client", "ES256")]}}
    if by_uri:
        site.pages["/keys"] = 200, {}, json.dumps(keys["jwks"])
        keys = {"jwks_uri": f"https://{site.host}/keys"}
    method = {"token_endpoint_auth_method": "private_key_jwt"}
    client_id = visitor.client_id = site.publish(REDIRECT, **method, **keys)

    def signed(key="client", **changes):
        claims = {"iss": client_id, "sub": client_id, "aud": ORIGIN}
        claims |= {"exp": time.time() + 60, "jti": secrets.token_hex()} | changes
        loaded = jwt.Key.load(private_key(key, "ES256"), "ES256")
        return {
            "client_assertion_type": CLIENT_ASSERTION_TYPE,
            "client_assertion": jwt.encode(claims, loaded),
        }

    assert error_of(await visitor.redeem()) == "invalid_client"
    used = signed()
    tokens = (await visitor.redeem(client_id=None, **used)).json()
    assert await visitor.status(tokens) == 200
    for bad in (
        {},
        used,
        signed("stranger"),
        signed(aud="https://other.example.org"),
        signed(sub="another"),
        signed(jti=""),
        signed(exp=time.time() - 60),
        signed(exp=time.time() + 86_400),
    ):
        assert error_of(await visitor.refresh(tokens, **bad)) == "invalid_client"
    await visitor.refreshed(tokens, **signed(aud=ORIGIN + "/oauth/token"))


async def test_size_and_time_are_limited(visitor, site, monkeypatch):
    for size, status in (4800, 200), (5200, 400), (5_000_000, 400):
        url = site.publish(REDIRECT, f"/{size}", padding="x" * size)
        assert (await visitor.authorize(client_id=url)).status_code == status
    monkeypatch.setattr(documents, "TIMEOUT", 0.05)
    site.answering.clear()
    with anyio.fail_after(5):
        assert is_dead_end(await visitor.authorize(client_id=site.publish(REDIRECT)))


async def test_the_cache_is_limited(provider, site, monkeypatch):
    monkeypatch.setattr(documents, "MAX_CACHED", 2)
    async with serving(provider, login_at(provider.url)) as visitor:
        for path in "/a", "/b", "/c", "/c", "/a":
            await visitor.authorize(client_id=site.publish(REDIRECT, path))
        fleeting = site.publish(REDIRECT, "/d", headers={"cache-control": "No-Store"})
        for _ in range(2):
            await visitor.authorize(client_id=fleeting)
    assert [path for _, path in site.requests] == ["/a", "/b", "/c", "/a", "/d", "/d"]


async def test_fetches_at_once_are_limited(visitor, site, monkeypatch):
    monkeypatch.setattr(documents, "MAX_FETCHES", 1)
    visitor.client_id = site.publish(REDIRECT)
    site.answering.clear()
    async with anyio.create_task_group() as group:
        group.start_soon(visitor.authorize)
        await anyio.to_thread.run_sync(wait_until, lambda: site.requests)
        assert is_dead_end(await visitor.authorize(), 503)
        site.answering.set()
    assert (await visitor.authorize()).status_code == 200
