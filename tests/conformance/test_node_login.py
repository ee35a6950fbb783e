"""Real clients sign in at a real OpenID provider, through two workers in turn."""

import json
import re
import shutil
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from html import unescape
from pathlib import Path
from types import SimpleNamespace

import anyio
import httpx
import httpx2
import jwt
import mcp
import pytest
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from arbormcp import Client, Remote
from arbormcp.auth import OAuth
from arbormcp.client import BrowserLogin, SignInFailed
from tests.auth.login.documents import running_site
from tests.auth.login.provider import CLIENT_ID, CLIENT_SECRET
from tests.conformance.oidc_provider import running_provider
from tests.support import free_port, serving_http
from tests.support.fleet import STATE_KEY, Redis, round_robin
from tests.support.issuer import bearer, private_key, public_key

HERE = Path(__file__).parent
SUITE = HERE / "node_modules" / "@modelcontextprotocol" / "conformance"
STEPS = ["whoami", "refund", "whoami", "age", "whoami"]
MOUNTS = ["", "/api"]
CALLBACK = "http://127.0.0.1/callback"


@pytest.fixture(scope="module")
def fleet(node, certificate, tmp_path_factory):
    """A pair of workers at the root, on both backends, and a pair mounted at /api."""
    folder = tmp_path_factory.mktemp("login")
    (folder / "skips").touch()
    with ExitStack() as stack:
        enter = stack.enter_context
        redis = Redis(folder)
        redis.start()
        stack.callback(redis.stop)
        ports = {mount: [free_port(), free_port()] for mount in MOUNTS}
        bases = {
            mount: f"http://127.0.0.1:{enter(round_robin(*pair))}{mount}"
            for mount, pair in ports.items()
        }
        callbacks = [base + "/oauth/callback" for base in bases.values()]
        provider = enter(running_provider(*callbacks))
        for mount, pair in ports.items():
            for port, backend in zip(pair, ["asyncio", "trio"], strict=True):
                env = {
                    "PROVIDER": provider,
                    "CLIENT_ID": CLIENT_ID,
                    "CLIENT_SECRET": CLIENT_SECRET,
                    "MOUNT": mount,
                    "RESOURCE": bases[mount] + "/mcp",
                    "SKIPS": folder / "skips",
                    "SSL_CERT_FILE": certificate[0],
                    "MCP_API_KEY": "",
                    "MCP_BACKEND": backend,
                    "MCP_STATE_KEY": STATE_KEY,
                    "MCP_STORE_URL": redis.url,
                }
                enter(serving_http(HERE / "login_server.py", env=env, port=port))
        site = enter(running_site(certificate))
        # The second is the official Python client's.
        uris = [CALLBACK, "http://127.0.0.1/cimd/callback"]
        document = site.publish(None, redirect_uris=uris)
        yield SimpleNamespace(bases=bases, provider=provider, document=document)


class Person:
    """Follows redirects and fills in the two forms, as a browser's user would."""

    def __init__(self):
        self.consents, self.cookies = [], {}

    def visit(self, url):
        with httpx.Client(trust_env=False, timeout=30) as http:
            response = self.send(http, "GET", url)
            while response.is_redirect or "<form" in response.text:
                response = self.send(http, *self.next_step(response))
        assert response.status_code == 200, response.text

    def send(self, http, method, url, form=None):
        # httpx keeps a Secure cookie from loopback, where browsers make an exception.
        cookie = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        response = http.request(method, url, data=form, headers={"cookie": cookie})
        for line in response.headers.get_list("set-cookie"):
            name, _, value = line.partition(";")[0].partition("=")
            self.cookies[name] = value
        return response

    def next_step(self, response):
        if response.is_redirect:
            return "GET", response.url.join(response.headers["location"])
        if 'name="account"' in response.text:
            return "POST", response.url, {"account": "ada"}
        self.consents.append(re.sub("<[^>]*>", "", response.text))
        action, ticket = re.findall('(?:action|"request" value)="(.*?)"', response.text)
        form = {"request": unescape(ticket), "decision": "allow"}
        return "POST", unescape(action), form


def check_flow(consents, results, by_document):
    first, refund, stepped_up, _, refreshed = results
    assert (first["sub"], first["scopes"]) == ("ada", ["read"])
    assert refund == {"refunded": True}
    assert stepped_up["scopes"] == refreshed["scopes"] == ["read", "write"]
    assert stepped_up["upstream"] != refreshed["upstream"]
    assert ["write" in page for page in consents] == [False, True]
    assert ("name comes from localhost" in consents[0]) == by_document


CASES = pytest.mark.parametrize(
    ("mount", "by_document"), [("", False), ("/api", True)], ids=["root", "mounted"]
)


@CASES
def test_the_official_python_client(fleet, mount, by_document):
    person = Person()

    async def use():
        async with anyio.create_task_group() as group:

            async def open_url(url):
                group.start_soon(anyio.to_thread.run_sync, person.visit, url)

            auth = BrowserAuth(
                "Desk",
                open_url=open_url,
                client_metadata_url=fleet.document if by_document else None,
            )
            url = fleet.bases[mount] + "/mcp"
            async with (
                httpx2.AsyncClient(auth=auth, trust_env=False, timeout=30) as http,
                mcp.Client(streamable_http_client(url, http_client=http)) as client,
            ):
                results = [await client.call_tool(name) for name in STEPS]
        return [result.structured_content for result in results]

    results = anyio.run(use)
    check_flow(person.consents, results, by_document)


@CASES
def test_our_client(fleet, mount, by_document, tmp_path):
    person = Person()

    async def use():
        auth = BrowserLogin(
            token_file=tmp_path / "tokens.json",
            open_browser=person.visit,
            client_metadata_url=fleet.document if by_document else None,
        )
        async with Client(Remote(fleet.bases[mount] + "/mcp", auth=auth)) as client:
            return [json.loads((await client.call_tool(name)).text) for name in STEPS]

    results = anyio.run(use)
    check_flow(person.consents, results, by_document)


@CASES
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_typescript_client_in_a_browser(node, fleet, version, mount, by_document):
    chromium = shutil.which("chromium")
    assert chromium, "This test needs chromium on PATH."
    arguments = [version, fleet.bases[mount] + "/mcp", chromium]
    if by_document:
        arguments.append(fleet.document)
    seen = json.loads(node("login_client.mjs", *arguments))
    assert seen["complaints"] == []
    check_flow(seen["consents"], seen["results"], by_document)


@pytest.mark.parametrize(
    ("path", "headings"),
    [
        ("another account", ["This account is not allowed", "You are signed in"]),
        ("second thoughts", ["You are not signed in", "You are not signed in"]),
    ],
)
def test_what_a_person_sees_on_a_phone(node, fleet, tmp_path, path, headings):
    seen = []

    def visit(url):
        arguments = shutil.which("chromium"), url, path, tmp_path
        try:
            seen.extend(json.loads(node("login_pages.mjs", *arguments)))
        finally:
            left.set()

    async def use():
        auth = BrowserLogin(token_file=tmp_path / "tokens.json", open_browser=visit)
        with suppress(SignInFailed):
            async with Client(fleet.bases[""] + "/mcp", auth=auth):
                return True

    left = threading.Event()
    assert bool(anyio.run(use)) == (path == "another account")
    assert left.wait(120)
    assert [page["heading"] for page in seen[1:]] == headings
    assert all(page["fits"] and page["title"] for page in seen)
    assert ("eve" if path == "another account" else "Deny") in seen[1]["text"]


@pytest.mark.parametrize("mount", MOUNTS, ids=["root", "mounted"])
def test_the_conformance_suite(fleet, mount):
    issuer, metadata = fleet.bases[mount], {"redirect_uris": [CALLBACK]}
    client = httpx.post(issuer + "/oauth/register", json=metadata, trust_env=False)
    command = [
        *("node", SUITE / "dist" / "index.js", "authorization", "--url", issuer),
        *("--client-id", client.json()["client_id"], "--resource", issuer + "/mcp"),
        *("--port", str(free_port())),
    ]
    output = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as suite:
        try:
            for line in suite.stdout:
                output += line
                if line.startswith(issuer + "/oauth/authorize"):
                    Person().visit(line.strip())
            assert suite.wait() == 0, output
        finally:
            suite.kill()
    assert "Total: 3 passed, 0 failed" in output


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["jwt", "opaque"])
async def test_the_providers_own_access_tokens(fleet, kind):
    resource, endpoint = f"https://{kind}.example.com/mcp", fleet.provider + "/token"
    credentials = CLIENT_ID, CLIENT_SECRET

    def granted(resource=resource, headers=None):
        form = {"grant_type": "client_credentials", "resource": resource}
        form |= {
            "scope": "read",
            "client_id": CLIENT_ID,
            "client_secret": CLIENT_SECRET,
        }
        response = httpx.post(endpoint, data=form, headers=headers, trust_env=False)
        assert response.status_code == 200, response.text
        return bearer(response.json()["access_token"])

    oauth = OAuth(fleet.provider, resource, introspect=credentials)
    principal = await oauth(granted())
    assert (principal.claims["sub"], principal.scopes) == (CLIENT_ID, {"read"})
    assert await oauth(granted(resource + "2")) is None

    claims = {"htm": "POST", "htu": endpoint, "iat": int(time.time())}
    header = {"typ": "dpop+jwt", "jwk": public_key("holder", "ES256")}
    key = private_key("holder", "ES256")
    loaded = jwt.Key.load(key, "ES256")
    proof = jwt.encode(claims | {"jti": str(uuid.uuid4())}, loaded, "ES256", header)
    assert await oauth(granted(headers={"dpop": proof})) is None
