"""What the conformance suite leaves out of OAuth: keeping, renewing and refusing."""

import hashlib
import json
import os
from base64 import b64decode, urlsafe_b64encode
from urllib.parse import parse_qsl, urlencode, urlsplit
from urllib.request import urlopen

import anyio
import httpx
import pytest

from arbormcp import Client
from arbormcp._client.oauth.discovery import challenge_of, check_url
from arbormcp.client import (
    BrowserLogin,
    ClientCredentials,
    ConnectionFailed,
    SignInFailed,
)
from tests.client.website import serving

pytestmark = pytest.mark.anyio


class Provider:
    """A protected server that is its own issuer. Its refresh tokens work once."""

    def __init__(self):
        self.grants = []
        self.valid = set()
        self.lifetime = 3600
        self.sign_ins = 0
        self.denies = False
        self.is_down = False

    def respond(self, visit):
        origin = visit.server.origin
        if "oauth-protected-resource" in visit.place:
            servers = {"authorization_servers": [origin]}
            visit.answer(200, {"resource": f"{origin}/mcp", **servers})
        elif "oauth-authorization-server" in visit.place:
            metadata = {"issuer": origin, "code_challenge_methods_supported": ["S256"]}
            for name in ("authorization", "token", "registration"):
                metadata[f"{name}_endpoint"] = f"{origin}/{name}"
            visit.answer(200, metadata)
        elif visit.place == "/registration":
            visit.answer(201, {"client_id": "registered"})
        elif visit.place == "/authorization":
            self.authorize(visit)
        elif visit.place == "/token":
            self.issue(visit)
        elif visit.headers.get("Authorization", "")[7:] in self.valid:
            visit.as_modern_server()
        else:
            visit.answer(401, WWW_Authenticate='Bearer scope="read"')

    def authorize(self, visit):
        self.sign_ins += 1
        self.valid.add(visit.fields["code_challenge"])
        fields = {"state": visit.fields["state"], "code": "code"}
        if self.denies:
            fields["error"] = "access_denied"
        visit.answer(
            302, Location=f"{visit.fields['redirect_uri']}?{urlencode(fields)}"
        )

    def issue(self, visit):
        if self.is_down:
            return visit.answer(503)
        kind = visit.fields["grant_type"]
        if kind == "authorization_code":
            digest = hashlib.sha256(visit.fields["code_verifier"].encode()).digest()
            proof = urlsafe_b64encode(digest).decode().rstrip("=")
        elif kind == "refresh_token":
            proof = visit.fields["refresh_token"]
        else:
            proof = b64decode(visit.headers["Authorization"][6:]).decode()
            self.valid.add("robot:s3%3Acret")
        if proof not in self.valid:
            return visit.answer(400, {"error": "invalid_grant"})
        self.valid.remove(proof)
        self.grants.append(kind)
        tokens = {
            name: f"{name}-{len(self.grants)}"
            for name in ("access_token", "refresh_token")
        }
        self.valid.update(tokens.values())
        return visit.answer(200, {**tokens, "expires_in": self.lifetime})

    def revoke(self, kind):
        self.valid = {token for token in self.valid if not token.startswith(kind)}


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
        for one in (first, second):
            async with anyio.create_task_group() as group:
                for _ in range(4):
                    group.start_soon(one.call_tool, "pay")
    assert provider.grants == ["authorization_code", "refresh_token"]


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
