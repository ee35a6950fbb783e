"""The HTTP edge, on real processes and every HTTP server."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import (
    KEY,
    PATIENCE,
    SAMPLE,
    Child,
    call,
    events,
    free_port,
    headers_for,
    initialize,
    legacy,
    notification,
    request,
    serving_http,
    text_of,
    wait_until,
)
from tests.support.fleet import HOSTS, posix_only

ADD = call("add", {"a": 1, "b": 2})
STATE_KEY = "k" * 32


@pytest.fixture(scope="module", params=HOSTS)
def host(request):
    return HOSTS[request.param]


@pytest.fixture(scope="module")
def web(host):
    with serving_http(
        SAMPLE, env={**host, "MCP_BODY_TIMEOUT": 3, "MCP_STATE_KEY": STATE_KEY}
    ) as web:
        yield web


@pytest.fixture(scope="module")
def public(host):
    lists = {
        "MCP_ALLOWED_ORIGINS": " https://App.example/ ,https://*.corp.example:443",
        "MCP_ALLOWED_HOSTS": "127.0.0.1, mcp.example",
    }
    with serving_http(SAMPLE, env={**host, **lists, "MCP_STATE_KEY": STATE_KEY}) as web:
        yield web


def reason(response):
    return response.status_code, response.json()["error"]["message"]


def test_paths_are_never_redirected(web):
    assert [
        web.ask(ADD, path=path).status_code
        for path in ("/mcp", "/mcp/", "/mcp?x=1", "/", "/sse")
    ] == [200] * 3 + [404, 410]


@pytest.mark.parametrize(
    ("accept", "answered"),
    [
        ("application/json", "application/json"),
        ("Text/Event-Stream", "text/event-stream"),
        ("text/event-stream, application/json;q=0", "text/event-stream"),
        ("*/*", "application/json"),
        ("text/html", "application/json"),
    ],
)
def test_the_answer_has_a_type_that_the_client_accepts(web, accept, answered):
    response = web.ask(ADD, {"Accept": accept})
    assert response.headers["content-type"] == answered
    assert (
        text_of(response.json() if "json" in answered else next(events(response)))
        == "3"
    )


def test_progress_streams_only_to_a_client_that_can_take_it(web):
    counting = call("count", {"steps": 2}, meta={"progressToken": "t"})
    *progress, reply = events(web.ask(counting))
    assert [one["params"]["progress"] for one in progress] == [1, 2]
    assert (
        text_of(reply)
        == text_of(web.ask(counting, {"Accept": "application/json"}).json())
        == "hello"
    )


def test_bodies_as_people_send_them(web):
    body = (
        b"\xef\xbb\xbf"
        + json.dumps(ADD, indent=2).replace("\n", "\r\n").encode()
        + b"\r\n"
    )
    assert (
        text_of(web.post("/mcp", content=body, headers=headers_for(ADD)).json()) == "3"
    )
    for body, code in [
        (b"", -32700),
        (b"{", -32700),
        (b"\xff", -32700),
        (b"5", -32600),
    ]:
        response = web.post("/mcp", content=body)
        assert (response.status_code, response.json()["error"]["code"]) == (400, code)
    accepted = web.ask(notification("notifications/initialized"))
    assert (accepted.status_code, accepted.content) == (202, b"")


@pytest.mark.parametrize(
    "authorization",
    ["", "Bearer", "Bearer wrong", f"Bearer {KEY}x", f"Basic {KEY}", KEY],
)
def test_a_wrong_key_is_refused(web, authorization):
    response = web.ask(ADD, {"Authorization": authorization})
    assert response.status_code == 401
    assert "MCP_API_KEY" in response.text
    assert response.headers["www-authenticate"].startswith("Bearer")


def test_the_bearer_scheme_ignores_case_and_spaces(web):
    assert web.ask(ADD, {"Authorization": f"bearer   {KEY}"}).status_code == 200


def test_other_methods_get_405(web):
    for method in ("PUT", "PATCH", "OPTIONS", "GET", "DELETE"):
        response = web.request(method, "/mcp")
        assert response.status_code == 405
        assert "POST" in response.headers["allow"]


def test_a_loopback_server_takes_only_loopback_hosts_and_origins(web):
    for host in ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example"):
        status, message = reason(web.ask(ADD, {"Host": host}))
        assert (status, "MCP_ALLOWED_HOSTS" in message) == (403, True)
    for origin in (
        "https://evil.example",
        "null",
        "http://localhost.evil.example",
        "http://localhost@evil.example",
    ):
        status, message = reason(web.ask(ADD, {"Origin": origin}))
        assert (status, "MCP_ALLOWED_ORIGINS" in message) == (403, True)
    local = web.ask(ADD, {"Host": "LOCALHOST:1", "Origin": "http://[::1]:3000"})
    assert local.status_code == 200
    assert "access-control-allow-origin" not in local.headers


def test_allowlists_and_cors(public):
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "mcp-param-region",
    }
    preflight = public.options(
        "/mcp", headers={"Origin": "https://app.example", "Authorization": "", **asking}
    )
    assert preflight.status_code == 204
    assert preflight.headers["access-control-allow-origin"] == "https://app.example"
    for name in (
        "authorization",
        "mcp-session-id",
        "mcp-protocol-version",
        "mcp-name",
        "mcp-param-region",
    ):
        assert name in preflight.headers["access-control-allow-headers"].lower()
    refused = public.ask(ADD, {"Origin": "https://a.corp.example", "Authorization": ""})
    assert refused.status_code == 401
    assert "mcp-session-id" in refused.headers["access-control-expose-headers"].lower()
    for origin in (
        "http://app.example",
        "https://app.example:8443",
        "https://corp.example",
        "http://localhost",
    ):
        assert (
            public.options("/mcp", headers={"Origin": origin, **asking}).status_code
            == 403
        )
    assert [
        public.ask(ADD, {"Host": name}).status_code
        for name in ("MCP.example:443", "localhost")
    ] == [
        200,
        403,
    ]


def test_overlapping_posts_with_one_id_get_their_own_answers(web):
    def ask(label):
        return text_of(
            web.ask(call("sleep", {"seconds": 0.2, "label": label}, id=1)).json()
        )

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, "abcd")) == list("abcd")


def test_a_disconnect_cancels_only_a_stateless_call(web):
    old = legacy(
        "tools/call", {"name": "sleep", "arguments": {"seconds": 0.6, "label": "old"}}
    )
    with (
        web.begin(call("sleep", {"seconds": 600, "label": "new"})),
        web.begin(old),
    ):
        web.child.logged("<new began>")
        web.child.logged("<old began>")
    web.child.logged("<new cancelled>")
    web.child.logged("<old ended>")


def test_a_call_waits_for_no_answer_once_its_stream_has_closed(host):
    with serving_http(SAMPLE, env={**host, "MCP_MAX_IN_FLIGHT": 1}) as web:
        session = web.session(capabilities={"elicitation": {}})
        with web.streamed(legacy("tools/call", {"name": "confirm"}), session) as stream:
            messages = events(stream)
            assert next(messages)["method"] == "elicitation/create"
            assert web.ask(ADD).is_error
        wait_until(lambda: web.ask(ADD).is_success, "the call to give up its place")


def test_a_session_can_cancel_only_its_own_calls(web):
    mine, other = web.session(), web.session()
    cancel = notification("notifications/cancelled", {"requestId": 9})
    with ThreadPoolExecutor(1) as pool:
        slow = legacy(
            "tools/call",
            {"name": "sleep", "arguments": {"seconds": 600, "label": "mine"}},
            id=9,
        )
        pending = pool.submit(web.ask, slow, mine)
        web.child.logged("<mine began>")
        assert web.ask(cancel, other).status_code == 202
        assert web.ask(legacy("ping"), mine).status_code == 200
        assert "<mine cancelled>" not in web.child.stderr
        assert web.ask(cancel, mine).status_code == 202
        assert list(events(pending.result(PATIENCE))) == []


def test_large_bodies_are_refused_without_a_hang(web):
    assert (
        web.post(
            "/mcp", content=b" " * 3_000_000, headers={"Authorization": "Bearer no"}
        ).status_code
        == 401
    )
    for content in (b" " * 5_000_000, (b" " * 65_536 for _ in range(100))):
        status, message = reason(web.post("/mcp", content=content))
        assert (status, "MCP_MAX_BODY_BYTES" in message) == (413, True)
    assert web.ask(call("echo", {"text": "x" * 3_000_000})).status_code == 200


def test_a_body_that_never_ends_times_out(web):
    with web.begin(ADD, {"Content-Length": 1000}, b"{") as connection:
        assert b" 408" in connection.recv(4096)[:20]


def test_a_late_body_leaves_the_call_its_own_time_out(host):
    """The call outlasts the body's time-out, and is ended by its own."""
    message = call("sleep", {"seconds": 60})
    body = json.dumps(message).encode()
    env = {**host, "MCP_BODY_TIMEOUT": 1.5, "MCP_CALL_TIMEOUT": 2}
    with serving_http(SAMPLE, env=env) as web:

        def in_two_pieces():
            yield body[:1]
            web.get("/healthz")
            yield body[1:]  # The server has had a turn, and waits for this.

        reply = web.post("/mcp", content=in_two_pieces(), headers=headers_for(message))
    assert text_of(reply.json()).startswith("sleep timed out after 2 s")
    assert reply.headers["date"].endswith("GMT")


def test_a_connection_that_its_client_has_closed_is_closed_in_turn(web):
    with socket.create_connection(("127.0.0.1", web.port), PATIENCE) as connection:
        answer = b""
        for count in (1, 2):
            connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            while answer.count(b'"ok"') < count:
                chunk = connection.recv(4096)
                assert chunk, "an open connection was closed"
                answer += chunk
            time.sleep(0.3)
        connection.shutdown(socket.SHUT_WR)
        while chunk := connection.recv(
            4096
        ):  # the idle time-out is longer than this socket's
            answer += chunk
    assert answer.startswith(b"HTTP/1.1 200")


def test_a_session_begun_on_one_process_works_on_another(web, public):
    session = web.session("2025-06-18")
    reply = public.ask(
        legacy("tools/call", {"name": "add", "arguments": {"a": 1, "b": 2}}), session
    ).json()
    assert reply["result"]["structuredContent"] == {"result": 3}
    forged = {**session, "Mcp-Session-Id": "A" + session["Mcp-Session-Id"][1:]}
    assert public.ask(legacy("ping"), forged).status_code == 404
    assert public.ask(initialize(), forged).status_code == 200


def test_statuses_of_protocol_errors(web):
    for message, headers, status, code in [
        (request("nope"), {}, 404, -32601),
        (legacy("nope"), {}, 200, -32601),
        (call("nope"), {}, 200, -32602),
        (ADD, {"Mcp-Name": "echo"}, 400, -32020),
        (legacy("tools/list"), {"MCP-Protocol-Version": "1999-01-01"}, 400, -32602),
        (call("confirm"), {}, 400, -32021),
    ]:
        response = web.ask(message, headers)
        assert (
            response.status_code,
            response.json()["error"]["code"],
            response.json()["id"],
        ) == (
            status,
            code,
            1,
        )


def test_both_transports_at_once(backend):
    with serving_http(
        SAMPLE, env={"MCP_BACKEND": backend, "MCP_TRANSPORT": " STDIO , http"}
    ) as web:
        web.child.ask(call("learn", {"name": "fresh"}))
        assert text_of(web.ask(call("fresh")).json()) == "fresh"
        assert web.child.rest() == []
        assert (
            web.child.wait(),
            web.child.stderr.count("<started>"),
            web.child.stderr.count("<cleanup>"),
        ) == (0, 1, 1)


@posix_only
def test_sigterm_drains_calls_and_ends_streams(host):
    listen = request(
        "subscriptions/listen", {"notifications": {"toolsListChanged": True}}
    )
    with (
        serving_http(SAMPLE, env=host) as web,
        ThreadPoolExecutor(1) as pool,
        web.streamed(listen) as stream,
    ):
        pending = pool.submit(web.ask, call("sleep", {"seconds": 0.5}))
        web.child.logged("<sleep began>")
        web.child.process.terminate()
        assert any("result" in message for message in events(stream))
        assert text_of(pending.result(PATIENCE).json()) == "sleep"
        assert (web.child.wait(), web.child.stderr.count("<cleanup>")) == (0, 1)
        assert "Traceback" not in web.child.stderr


def test_without_auth_http_refuses_to_start(backend):
    env = {
        "MCP_BACKEND": backend,
        "MCP_TRANSPORT": "http",
        "MCP_API_KEY": " ",
        "MCP_HTTP_HOST": "127.0.0.1",
    }
    with Child(SAMPLE, env={**env, "PORT": free_port()}) as child:
        assert child.wait() != 0
        assert "MCP_API_KEY" in child.stderr
        assert "MCP_AUTH_DISABLED" in child.stderr
        assert "<started>" not in child.stderr


def test_opting_out_of_auth_binds_loopback(backend):
    env = {
        "MCP_BACKEND": backend,
        "MCP_API_KEY": "",
        "MCP_HTTP_HOST": "",
        "MCP_AUTH_DISABLED": "True",
    }
    with serving_http(SAMPLE, env=env) as web:
        web.child.logged(f"http://127.0.0.1:{web.port}/mcp")
        assert (
            httpx.post(
                web.url, json=ADD, headers=headers_for(ADD), trust_env=False
            ).status_code
            == 200
        )
