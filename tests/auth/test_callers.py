"""Keys, custom authenticators, and what belongs to one caller."""

import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest

from arbormcp import HTTPConfig, Server, StartupError
from arbormcp.auth import APIKey, Principal
from arbormcp.logging import redact
from tests.auth.shop import Caller
from tests.support import (
    KEY,
    PATIENCE,
    PREFIX,
    call,
    legacy,
    request,
    text_of,
    wait_until,
)
from tests.support.guarded import ADMIN, READER, whoami
from tests.support.issuer import bearer

NO_KEY = {"authorization": ""}


@pytest.mark.parametrize(
    ("headers", "id", "scopes"),
    [
        (READER, "reader", ["read"]),
        (bearer("reader-next-key-0123456789"), "reader", ["read"]),
        (
            {"authorization": "BEARER   admin-key-0123456789"},
            "admin",
            ["admin", "read"],
        ),
        (bearer(KEY), "api-key", []),
        (NO_KEY | {"X-Plain": "ada"}, "ada", ["admin"]),
        (NO_KEY | {"X-Async": "bob"}, "bob", []),
        (NO_KEY | {"X-Lambda": "eve"}, "eve", []),
    ],
)
def test_who_is_calling(web, headers, id, scopes):
    caller = whoami(web, headers)
    assert (caller["id"], caller["scopes"]) == (id, scopes)
    assert "authorization" not in caller["headers"]


@pytest.mark.parametrize(
    ("authorization", "error"),
    [
        ("", ""),
        (KEY, ""),
        (f"Basic {KEY}", ""),
        ("Bearer", ', error="invalid_token"'),
        (f"Bearer {KEY[:-1]}", ', error="invalid_token"'),
        (f"Bearer {KEY.upper()}", ', error="invalid_token"'),
        ("Bearer clé".encode(), ', error="invalid_token"'),
    ],
)
@pytest.mark.parametrize("method", ["POST", "GET", "DELETE"])
def test_strangers_are_refused(web, method, authorization, error):
    response = web.request(method, "/mcp", headers={"authorization": authorization})
    assert response.status_code == 401
    assert response.headers["www-authenticate"] == f'Bearer realm="mcp"{error}'
    assert "MCP_API_KEY" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("header", "cause"), [("x-broken", "no such user"), ("x-confused", "a bool")]
)
def test_a_failing_authenticator_admits_nobody_and_shows_no_token(web, header, cause):
    response = web.ask(
        call("whoami"), bearer("private0123456789") | {header: "1", "x-async": "bob"}
    )
    assert response.status_code == 500
    assert cause not in response.text
    web.child.logged(re.search(r"incident (\S+)\)", response.text)[1])
    web.child.logged(cause)
    assert "private0123456789" not in web.child.stderr


def test_probes_need_no_credentials(web):
    with httpx.Client(
        base_url=web.base_url, headers={"host": "pod-7"}, trust_env=False
    ) as anonymous:
        for path in "/healthz", "/readyz":
            assert anonymous.get(path).json() == {"status": "ok"}


def test_calls_in_flight_together_keep_their_own_principal_and_headers(web):
    def meet(headers):
        return web.ask(call("meet"), headers).json()["result"]["structuredContent"]

    with ThreadPoolExecutor() as pool:
        met = list(
            pool.map(meet, [READER | {"x-tenant": "one"}, ADMIN | {"x-tenant": "two"}])
        )
    assert met == [["reader", "one"], ["admin", "two"]]


def test_a_session_is_bound_to_its_principal(web):
    session = web.session()
    for attempt in (
        web.ask(legacy("tools/list"), session | ADMIN),
        web.get("/mcp", headers=session | ADMIN),
        web.delete("/mcp", headers=session | ADMIN),
    ):
        assert attempt.status_code == 404
    assert web.ask(legacy("tools/list"), session | NO_KEY).status_code == 401
    for tenant in "one", "two":
        reply = web.ask(
            legacy("tools/call", {"name": "whoami"}), session | {"x-tenant": tenant}
        ).json()
        assert reply["result"]["structuredContent"]["headers"]["x-tenant"] == tenant


def test_a_task_is_bound_to_its_principal(web):
    tasks = {"extensions": {PREFIX + "tasks": {}}}
    id = web.ask(call("report", capabilities=tasks), READER).json()["result"]["taskId"]
    for method in "tasks/get", "tasks/update", "tasks/cancel":
        message = request(method, {"taskId": id}, capabilities=tasks)
        assert web.ask(message, ADMIN).json()["error"]["code"] == -32602
        assert "result" in web.ask(message, READER).json()


def test_a_round_of_questions_is_bound_to_its_principal(web):
    message = call("confirm", capabilities={"elicitation": {}})
    state = web.ask(message, READER).json()["result"]["requestState"]
    message["params"] |= {
        "requestState": state,
        "inputResponses": {"sure": {"action": "accept"}},
    }
    assert web.ask(message, ADMIN).json()["error"]["code"] == -32602
    assert text_of(web.ask(message, READER).json()) == "confirmed"


@pytest.mark.parametrize(
    ("env", "auth", "cause"),
    [
        ({}, [], "HTTP needs authentication"),
        ({"MCP_API_KEY": " "}, [], "HTTP needs authentication"),
        ({"MCP_OAUTH_ISSUER": "https://login.example.com"}, [], "needs both"),
        ({"MCP_OAUTH_SCOPES": "mcp", "MCP_API_KEY": KEY}, [], "needs both"),
        (
            {"MCP_OAUTH_ISSUER": "https://login.example.com", "MCP_AUTH_DISABLED": "1"},
            [],
            "Unset one",
        ),
        ({}, KEY, "`auth=` takes"),
        ({"MCP_API_KEY": KEY}, [APIKey("reader", KEY, scopes=["read"])], "same value"),
    ],
)
def test_a_doubtful_set_up_does_not_start(monkeypatch, env, auth, cause):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=cause) as caught:
        Server("doubtful").http_app(HTTPConfig(auth=auth))
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "key"),
    [("ci", " "), ("ci", None), ("", KEY), ("https://a.example#b", KEY)],
)
def test_bad_keys(name, key):
    with pytest.raises(StartupError, match="API key"):
        APIKey(name, key)


@pytest.mark.parametrize("id", ["", None, 7])
def test_a_principal_needs_a_name(id):
    with pytest.raises(ValueError, match="non-empty string"):
        Principal(id)


def test_reprs_hold_no_secrets():
    shown = (
        APIKey("ci", KEY),
        HTTPConfig(api_key=KEY),
        Principal("ada", claims={"secret": KEY}),
    )
    assert KEY not in repr(shown)


def test_a_short_key_gets_a_warning(caplog):
    keys = [APIKey("weak", "hunter2"), APIKey("sound", KEY)]
    Server("s").http_app(HTTPConfig(auth=keys, api_key="changeme"))
    warned = re.findall(r"key '(.*?)' is short", caplog.text)
    assert warned == ["weak", "api-key"]
    assert "hunter2" not in caplog.text and "changeme" not in caplog.text


@pytest.mark.anyio
async def test_thread_pool_spares_authentication():
    server, release, blocked = Server("busy", threads=2), threading.Event(), []

    @server.tool
    def block() -> str:
        blocked.append(True)
        release.wait(PATIENCE)
        return "done"

    app = server.http_app(HTTPConfig(auth=lambda headers: Principal("ada")))
    async with app.lifespan(), Caller(app) as web, anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(web.ask, "token", "block")
        await anyio.to_thread.run_sync(wait_until, lambda: len(blocked) == 2)
        assert (await web.post("/mcp", json=legacy("ping"))).status_code == 200
        assert len(blocked) == 2
        release.set()


@pytest.mark.anyio
async def test_strangers_cannot_start_threads_without_end():
    release, asked = threading.Event(), []

    def slow(headers):
        asked.append(True)
        release.wait(PATIENCE)

    app = Server("busy", threads=2).http_app(HTTPConfig(auth=slow))
    async with app.lifespan(), Caller(app) as web:
        async with anyio.create_task_group() as group:
            for _ in range(10):
                group.start_soon(web.ask, "token")
            await anyio.to_thread.run_sync(wait_until, lambda: len(asked) >= 2)
            await anyio.sleep(0.1)
            assert len(asked) == 2
            release.set()
        assert len(asked) == 10


def test_keys_are_masked_however_many_come_and_go():
    app = Server("s").http_app(HTTPConfig(api_key="the-key-that-stays-0123"))
    for number in range(1100):
        APIKey("passing", f"a-passing-key-{number}")
    gc.collect()
    last = APIKey("last", "the-last-key-0123456789")
    assert redact("the-key-that-stays-0123 the-last-key-0123456789") == (
        "[REDACTED] [REDACTED]"
    ), (app, last)
    assert redact("a-passing-key-7") == "a-passing-key-7"
