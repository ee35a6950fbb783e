"""What the conformance suite leaves out of OAuth: keeping, renewing and refusing."""

import json
import os
import threading
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit
from urllib.request import urlopen

import anyio
import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
)

from arbormcp import Client, Error
from arbormcp._client.oauth.discovery import challenge_of, check_url
from arbormcp.client import (
    BrowserLogin,
    ClientCredentials,
    ConnectionFailed,
    EnterpriseLogin,
    SignInFailed,
)
from tests.client.protected import Provider
from tests.client.website import serving
from tests.support import free_port, wait_until
from tests.support.issuer import private_key

pytestmark = pytest.mark.anyio


@pytest.fixture
def provider():
    provider = Provider()
    with serving(provider.respond) as provider.site:
        provider.url = provider.site.url
        yield provider


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "tokens.json"


def browse(url):
    urlopen(url, timeout=30).close()


async def use(provider, path, open_browser=browse, **options):
    login = BrowserLogin(token_file=path, open_browser=open_browser, **options)
    async with Client(provider.url, auth=login) as client:
        assert (await client.call_tool("pay")).text == "done"


async def test_tokens_are_kept_privately_and_renewed(provider, path):
    await use(provider, path)
    await use(provider, path)
    assert provider.grants == ["authorization_code"]
    assert json.loads(path.read_bytes())["format"] == 1
    if os.name == "posix":
        assert path.stat().st_mode & 0o777 == 0o600
        assert path.parent.stat().st_mode & 0o777 == 0o700

    provider.revoke("access")
    provider.is_down = True
    with pytest.raises(ConnectionFailed, match="503"):
        await use(provider, path)
    provider.is_down = False
    await use(provider, path)
    assert (provider.grants[1:], provider.sign_ins) == (["refresh_token"], 1)

    provider.valid.clear()
    await use(provider, path)
    assert provider.sign_ins == 2


async def test_overlapping_calls_and_other_clients_share_one_renewal(provider, path):
    def client():
        login = BrowserLogin(token_file=path, open_browser=browse)
        return Client(provider.url, auth=login)

    async with client() as first, client() as second:
        provider.revoke("access")
        async with anyio.create_task_group() as group:
            for one in [first, second] * 4:
                group.start_soon(one.call_tool, "pay")
    assert provider.grants == ["authorization_code", "refresh_token"]
    assert len(provider.forms) == 2


async def test_programs_that_start_together_sign_in_once(provider, path):
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(use, provider, path)
    assert provider.sign_ins == 1


@pytest.mark.parametrize("moment", ["before", "during"])
async def test_deleting_the_file_signs_out_a_running_client(provider, path, moment):
    login = BrowserLogin(token_file=path, open_browser=browse)
    async with Client(provider.url, auth=login) as client:
        provider.revoke("access")
        if moment == "during":  # the renewal
            issue = provider.issue
            provider.issue = lambda visit: (path.unlink(), issue(visit))
            await client.call_tool("pay")
            assert not path.exists()
        else:
            path.unlink()
            await client.call_tool("pay")
            assert provider.grants == ["authorization_code"] * 2


async def test_signing_out_revokes(provider, path):
    await use(provider, path)
    login = BrowserLogin(token_file=path)
    assert [await login.sign_out(provider.url) for _ in range(2)] == [True, False]
    assert "refresh_token-1" not in provider.valid
    assert "token-1" not in path.read_text()


async def test_a_valid_token_is_used_while_its_issuer_is_down(provider, path):
    await use(provider, path)
    stored = json.loads(path.read_bytes())
    stored["grants"][provider.url]["renew_at"] = 1.0
    path.write_text(json.dumps(stored))
    provider.is_down = True
    await use(provider, path)
    assert provider.grants == ["authorization_code"]


async def test_an_outage_of_the_metadata_can_be_tried_again(provider, path):
    provider.is_down = True
    with pytest.raises(ConnectionFailed, match="503") as caught:
        await use(provider, path)
    assert caught.value.retryable


async def test_metadata_that_has_moved_within_its_origin(path):
    provider = Provider()

    def respond(visit):
        if visit.place.startswith("/.well-known"):
            return visit.answer(308, Location="/moved" + visit.place)
        return provider.respond(visit)

    with serving(respond) as site:
        provider.url = site.url
        await use(provider, path)


async def test_a_scope_that_is_allowed_later_brings_a_new_sign_in(provider, path):
    login = BrowserLogin(token_file=path, open_browser=browse, scopes="read write")
    async with Client(provider.url, auth=login) as client:
        provider.needed = "write"
        with pytest.raises(Error, match="403"):
            await client.call_tool("pay")
        assert provider.sign_ins == 2
        provider.allowed.add("write")
        assert (await client.call_tool("pay")).text == "done"


@pytest.mark.parametrize("is_fixed", [True, False])
async def test_a_registration_is_used_until_it_is_forgotten(provider, path, is_fixed):
    port = free_port() if is_fixed else 0

    async def sign_in_again(**options):
        provider.valid.clear()
        await use(provider, path, port=port, **options)
        return provider.registrations

    assert [await sign_in_again(), await sign_in_again()] == [1, 1]
    provider.refresh_error = "invalid_client"
    assert await sign_in_again() == 2
    provider.refresh_error = "invalid_grant"
    with pytest.raises(SignInFailed, match="Nobody"):  # Only the browser was told.
        await sign_in_again(open_browser=lambda url: None, timeout=0.05)
    assert await sign_in_again() == 3


async def test_offline_access_that_is_listed_and_then_refused(provider, path):
    provider.metadata = {"scopes_supported": ["offline_access"]}
    provider.refuses_offline = True
    await use(provider, path)
    provider.valid.clear()
    await use(provider, path)
    assert (provider.sign_ins, provider.registrations) == (3, 2)


async def test_a_tenant_that_declares_another_issuer_needs_it_named(provider, path):
    origin = provider.site.origin
    provider.named = origin + "/tenant7"
    with pytest.raises(SignInFailed, match="issuer="):
        await use(provider, path)
    await use(provider, path, issuer=origin)


async def test_a_secret_goes_to_no_issuer_that_only_the_server_names(provider, path):
    elsewhere = Provider()
    with serving(elsewhere.respond) as site:
        provider.named = site.origin
        registered = {"client_id": "robot", "client_secret": "s3:cret"}
        for auth in (
            ClientCredentials(**registered),
            BrowserLogin(**registered, token_file=path, open_browser=browse),
            EnterpriseLogin(**registered, assertion=lambda issuer, resource: "x"),
        ):
            with pytest.raises(SignInFailed, match=r"not sent there.* issuer="):
                await Client(provider.url, auth=auth).__aenter__()
        # Nor does it help to declare the issuer that the user has named.
        elsewhere.metadata = {"issuer": provider.site.origin}
        auth = ClientCredentials(**registered, issuer=provider.site.origin)
        with pytest.raises(SignInFailed, match="not sent"):
            await Client(provider.url, auth=auth).__aenter__()
        assert elsewhere.forms == []

        elsewhere.metadata, elsewhere.valid = {}, provider.valid
        auth = ClientCredentials(**registered, issuer=site.origin + "/")
        async with Client(provider.url, auth=auth):
            assert elsewhere.grants == ["client_credentials"]


@pytest.mark.parametrize("algorithm", ["RS256", "ES256", "EdDSA"])
async def test_a_private_key_signs_each_request(provider, path, algorithm):
    key = private_key("client", algorithm)
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    options = {
        "client_id": "robot",
        "private_key": pem.replace("\n", "\r\n"),
        "key_id": "k",
    }
    async with Client(provider.url, auth=ClientCredentials(**options)):
        pass
    for _ in range(2):
        provider.revoke("access")
        await use(provider, path, **options)
    assert provider.grants == [
        "client_credentials",
        "authorization_code",
        "refresh_token",
    ]
    signed = [form["client_assertion"] for form in provider.forms]
    expected = {"audience": provider.site.origin, "issuer": "robot", "subject": "robot"}
    public = jwt.Key.load(key.public_key(), algorithm)
    claims = [jwt.decode(one, public, [algorithm], **expected) for one in signed]
    assert len({one["jti"] for one in claims}) == 3
    assert jwt.get_unverified_header(signed[0])["kid"] == "k"
    assert "PRIVATE" not in path.read_text()


def test_a_path_in_place_of_a_key_is_explained():
    with pytest.raises(ValueError, match="text of a PEM"):
        ClientCredentials("robot", private_key="key.pem")


async def test_entra_is_asked_for_its_default_scope(provider):
    provider.metadata = {"cloud_instance_name": "microsoftonline.com"}
    async with Client(provider.url, auth=ClientCredentials("robot", "s3:cret")):
        assert provider.forms[0]["scope"] == f"{provider.url}/.default"


async def test_a_refusal_in_a_call_has_no_traceback_of_the_sign_in(provider, path):
    login = BrowserLogin(token_file=path, open_browser=browse)
    async with Client(provider.url, auth=login) as client:
        provider.valid.clear()
        provider.denies = True
        with pytest.raises(SignInFailed) as caught:
            await client.call_tool("pay")
    assert not [one for one in caught.traceback if one.path.parent.name == "oauth"]


async def test_the_url_to_use_is_named(provider, path):
    url = provider.url.replace("127.0.0.1", "localhost")
    with pytest.raises(SignInFailed, match=f"{provider.url}.* by that URL"):
        await Client(url, auth=BrowserLogin(token_file=path)).__aenter__()


@pytest.mark.parametrize("denies", [False, True])
async def test_the_last_page_lingers_and_tells_the_truth(provider, path, denies):
    provider.denies, visits = denies, []

    def visit(url):
        with urlopen(url, timeout=30) as page:
            visits.append((url, page.url, page.read().decode()))

    with suppress(SignInFailed):
        await use(provider, path, visit)
    await anyio.to_thread.run_sync(wait_until, lambda: visits)
    start, last, first_text = visits[0]
    await anyio.to_thread.run_sync(visit, last)  # a reload
    assert visits[1][2] == first_text
    assert ("Access was denied" if denies else "You are signed in") in first_text
    provider.denies = False
    await anyio.to_thread.run_sync(visit, start)  # Back, and Allow
    assert ("your first answer" if denies else "You are signed in") in visits[2][2]


async def test_the_last_page_waits_to_learn_whether_the_code_worked(provider, path):
    provider.issue = lambda visit: visit.answer(401, {"error": "invalid_client"})
    pages, has_read = [], threading.Event()

    def visit(url):
        with urlopen(url, timeout=30) as page:
            pages.append(page.read().decode())
        has_read.set()

    with pytest.raises(SignInFailed, match="invalid_client"):
        await use(provider, path, visit)
    assert await anyio.to_thread.run_sync(has_read.wait, 30)
    assert "not signed in" in pages[0] and "invalid_client" in pages[0]


async def test_a_token_is_renewed_before_it_ends(provider, path):
    provider.lifetime = 0.001
    await use(provider, path)
    assert provider.grants == ["authorization_code", "refresh_token"]


async def test_a_file_of_format_one_opens_and_keeps_other_entries(provider, tmp_path):
    grant = {
        "issuer": provider.site.origin,
        "token_endpoint": f"{provider.site.origin}/token",
        "resource": provider.url,
        "identity": {"client_id": "registered", "token_endpoint_auth_method": "none"},
        "scopes": ["read"],
        "access_token": "expired",
        "refresh_token": "from-before",
        "renew_at": 1.0,
    }
    path = tmp_path / "tokens.json"
    grants = {provider.url: grant, "other": {"unknown": [1]}}
    path.write_text(json.dumps({"format": 1, "grants": grants}), "utf-8-sig")
    provider.valid.add("from-before")
    await use(provider, path)
    assert provider.grants == ["refresh_token"]
    assert json.loads(path.read_bytes())["grants"]["other"] == {"unknown": [1]}


@pytest.mark.parametrize(
    ("text", "words"), [('{"format": 2}', "format 2"), ("notes", "not a token file")]
)
async def test_a_file_that_cannot_be_read_is_left_alone(
    provider, tmp_path, text, words
):
    path = tmp_path / "tokens.json"
    path.write_text(text)
    with pytest.raises(SignInFailed, match=words):
        await use(provider, path)
    assert path.read_text() == text


async def test_only_the_visit_with_our_state_counts(provider, path):
    async def detour(url):
        callback = dict(parse_qsl(urlsplit(url).query))["redirect_uri"]
        async with httpx.AsyncClient(follow_redirects=True, verify=False) as browser:
            stray = await browser.get(callback, params={"state": "é", "code": "x"})
            assert stray.status_code == 404
            await browser.get(url)

    await use(provider, path, detour)
    assert provider.grants == ["authorization_code"]


async def test_a_sign_in_that_is_denied_or_ignored(provider, path):
    with pytest.raises(SignInFailed, match="Nobody had signed in"):
        await use(provider, path, lambda url: None, timeout=0.05)
    provider.denies = True
    with pytest.raises(SignInFailed, match="access_denied"):
        await use(provider, path)
    assert provider.sign_ins == 1 and not path.exists()


async def test_client_credentials(provider):
    credentials = ClientCredentials("robot", "s3:cret\n")
    async with Client(provider.url, auth=credentials) as client:
        provider.revoke("access")
        assert (await client.call_tool("pay")).text == "done"
    assert provider.grants == ["client_credentials"] * 2
    assert "s3" not in repr(credentials)

    for wrong, words in [
        (ClientCredentials("robot", "wrong"), "invalid_grant"),
        (
            ClientCredentials("robot", "s3:cret", issuer="http://127.0.0.1:1"),
            "not sent",
        ),
    ]:
        with pytest.raises(SignInFailed, match=words):
            await Client(provider.url, auth=wrong).__aenter__()


@pytest.mark.parametrize(
    "url",
    ["http://id.example/a", "https://localhost/a", "file:///a", "javascript:a()", "/a"],
)
def test_a_remote_server_may_name_only_remote_https(url):
    with pytest.raises(SignInFailed):
        check_url(url, httpx.URL("https://mcp.example/mcp"))


def test_only_the_bearer_challenge_is_read():
    header = (
        'Basic realm="a, Bearer", scope=no, bearer Error=insufficient_scope, '
        'error_description="say \\"scope=no\\"", scope="a b", DPoP scope="no"'
    )
    challenge = challenge_of(httpx.Response(403, headers={"WWW-Authenticate": header}))
    assert (challenge.error, challenge.scopes) == ("insufficient_scope", ("a", "b"))
