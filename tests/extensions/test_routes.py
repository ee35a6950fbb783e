"""Plain HTTP routes, over real sockets."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from arbormcp import DefinitionError, Error, HTTPConfig, Plugin, Server, StartupError
from arbormcp.auth import Login
from tests.support import KEY, request, serving_http, wait_until

SERVER = Path(__file__).with_name("routes_server.py")
SITE = "https://site.example"
NOBODY = {"Authorization": ""}
GUEST = {"Authorization": "Bearer guest-key-0123456789"}
ADMIN = {"Authorization": "Bearer admin-key-0123456789"}


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def running(request):
    settings = {
        "MCP_BACKEND": request.param,
        "MCP_MAX_BODY_BYTES": 1000,
        "MCP_ALLOWED_ORIGINS": SITE,
    }
    with serving_http(SERVER, env=settings) as web:
        yield web


@pytest.fixture
def web(running):
    running.get("/journal")
    return running


def test_a_handler_gets_the_request_and_the_caller_but_not_the_token(web):
    assert web.put("/echo?a=b", json=[1], headers=GUEST).json() == {
        "json": [1],
        "query": {"a": "b"},
        "callers": ["guest", "guest"],
        "token": None,
    }


def test_authentication_and_guards_come_before_the_handler(web):
    for headers, status in [
        (NOBODY, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Host": "other.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
    ]:
        assert web.post("/echo", json=1, headers=headers).status_code == status
    assert web.get("/journal").json() == []


def test_a_public_route_serves_anyone_and_opens_no_other(web):
    headers = {"Authorization": "Signed x", "Host": "tunnel.example"}
    reply = web.post("/hook", content=b"abc", headers=headers)
    assert reply.json() == [3, None, "Signed x", True]
    for path in ("/hook/../echo", "/hook%2F..%2Fecho", "/hook/more", "/hook%0A"):
        assert web.post(path, json=1, headers=NOBODY).status_code in (401, 404)


@pytest.mark.parametrize("path", ["/echo", "/hook"])
def test_the_body_limit_holds_with_or_without_a_length(web, path):
    for content in (b"1" * 1001, iter([b"1" * 600] * 2)):
        assert web.post(path, content=content).status_code == 413
    assert web.get("/journal").json() == []
    assert web.post(path, content=iter([b"1" * 500] * 2)).status_code == 200


def test_scopes(web):
    refused = web.delete("/orders/7", headers=GUEST)
    assert refused.status_code == 403
    assert 'scope="admin"' in refused.headers["www-authenticate"]
    assert web.delete("/orders/8", headers=ADMIN).status_code == 204
    assert web.get("/journal").json() == ["deleted 8"]


def test_paths_and_methods(web):
    assert web.get("/orders/7").json() == web.get("/orders/7/").json() == {"number": 7}
    assert web.get("/orders/new").text == "A form."
    assert web.get("/files/2/a%20b/é").json() == {"version": 2, "rest": "a b/é"}
    assert web.head("/orders/new").headers["x-form"] == "1"
    assert web.get("/orders/8").json() == {"detail": "No such order."}
    for path, status in {"/orders/8": 404, "/orders/x": 400, "/files/x/a": 404}.items():
        assert web.get(path).status_code == status
    wrong = web.post("/orders/7")
    assert (wrong.status_code, wrong.headers["allow"]) == (405, "DELETE, GET, HEAD")
    assert web.post("/orders/7", headers=NOBODY).status_code == 401


def test_a_page_of_an_allowed_origin_can_call_a_route(web):
    asking = {**NOBODY, "Origin": SITE, "Access-Control-Request-Method": "PUT"}
    allowed = web.options("/echo", headers=asking).headers
    assert "PUT" in allowed["access-control-allow-methods"]
    reply = web.put("/echo", json=1, headers={"Origin": SITE})
    assert reply.headers["access-control-allow-origin"] == SITE


@pytest.mark.parametrize(
    ("outcome", "status", "text", "ending"),
    [
        ("fine", 200, "done", "commit"),
        ("conflict", 409, "Taken.", "rollback"),
        ("refused", 400, "Not today.", "rollback"),
        ("crash", 500, "incident", "rollback"),
        ("unencodable", 500, "incident", "rollback"),
        ("slow", 504, "timed out", "rollback"),
    ],
)
def test_outcomes_reach_the_client_and_dependencies(web, outcome, status, text, ending):
    reply = web.post(f"/write/{outcome}")
    assert reply.status_code == status
    assert text in reply.text and "internal detail" not in reply.text
    assert wait_until(lambda: web.get("/journal").json()) == [ending]


def test_http_exceptions_keep_their_headers_and_work_in_dependencies(web):
    assert web.post("/write/conflict").headers["x-owner"] == "ann"
    assert web.post("/write/fine", headers={"X-Teapot": "1"}).status_code == 418


@pytest.mark.parametrize("body", [b"", b"{", b"\xff\xff\xff"])
def test_a_body_that_is_not_json_is_the_clients_fault(web, body):
    assert web.post("/echo", content=body).status_code == 400


def test_a_stream_ends_when_its_client_leaves(web):
    with web.stream("GET", "/stream") as reply:
        assert next(reply.iter_lines()) == "tick"
    assert wait_until(lambda: web.get("/journal").json()) == ["stream closed"]


def test_head_does_not_run_a_stream(web):
    assert web.head("/stream").status_code == 200
    assert web.get("/journal").json() == []  # On the same connection.


def test_forms_and_cookies(web):
    cookies = [("Cookie", "a=1"), ("Cookie", "b=2")]
    assert web.post("/form", data={"x": "é"}, headers=cookies).json() == {
        "form": {"x": "é"},
        "cookies": {"a": "1", "b": "2"},
    }
    for kind in ("multipart/form-data", "multipart/form-data; boundary=b"):
        reply = web.post("/form", content=b"no form", headers={"Content-Type": kind})
        assert reply.status_code == 400


def test_a_response_that_fails_before_it_begins_is_an_incident(web):
    reply = web.get("/lost")
    assert reply.status_code == 500
    assert "incident" in reply.text and ".missing" not in reply.text


def test_classes_plugins_and_mounted_servers_have_routes(web):
    assert [web.get("/count/2").json() for _ in range(2)] == [2, 4]
    assert web.get("/child").json() == "the child's state"
    assert web.get("/plugin/function").json() == "function"
    assert web.get("/plugin/method", headers=NOBODY).json() == "method"
    assert web.ask(request("tools/list")).json()["result"]["tools"] == []
    assert web.ask(request("GET /journal")).json()["error"]["code"] == -32601


def test_a_request_in_flight_finishes_before_the_server_stops(backend):
    with (
        serving_http(SERVER, env={"MCP_BACKEND": backend}) as web,
        ThreadPoolExecutor() as pool,
    ):
        reply = pool.submit(web.get, "/slow")
        wait_until(lambda: web.get("/journal").json())
        web.child.process.send_signal(signal.SIGTERM)
        assert reply.result().json() == "finished"
        assert web.child.wait() == 0


@pytest.mark.anyio
async def test_routes_follow_the_server_into_a_host_application():
    server = Server("inner")
    app = Starlette(routes=[Mount("/shop", server.http_app(HTTPConfig(api_key=KEY)))])
    server.route("/where")(lambda request: request.url.path)
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://127.0.0.1"
    ) as client:
        reply = await client.get(
            "/shop/where", headers={"Authorization": f"Bearer {KEY}"}
        )
    assert reply.json() == "/shop/where"


@pytest.mark.anyio
async def test_the_rate_limit_holds(monkeypatch):
    monkeypatch.setenv("MCP_CALLS_PER_MINUTE", "1")
    server = Server("s")
    server.route("/a", public=True)(lambda: 1)
    transport = httpx.ASGITransport(server.http_app(HTTPConfig(api_key=KEY)))
    async with httpx.AsyncClient(transport=transport) as client:
        first, second = [await client.get("http://127.0.0.1/a") for _ in range(2)]
    assert (first.status_code, second.status_code) == (200, 429)
    assert int(second.headers["retry-after"]) > 0


@pytest.mark.anyio
@pytest.mark.parametrize(
    "path", ["/oauth/callback/", "/.well-known/oauth-protected-resource"]
)
async def test_a_route_on_a_path_for_signing_in_stops_the_start(path):
    server = Server("s", state_key=KEY * 3)
    server.route(path)(lambda: 1)
    here = "http://127.0.0.1:9"  # Nothing is sent to it.
    login = Login(here, "id", "secret", resource=f"{here}/mcp", allow=bool)
    config = HTTPConfig(auth=login, host="127.0.0.1", port=0)
    with pytest.raises(StartupError, match="signing in"):
        server.http_app(config)  # Its host may run no lifespan.
    server.use(Plugin())
    app = server.http_app(config)
    with pytest.raises(Error, match="signing in"):
        async with app.lifespan():
            pass
    with pytest.raises(StartupError, match="signing in"), anyio.fail_after(30):
        await server.serve("http", http=config)


def takes_text(body: str): ...


@pytest.mark.parametrize(
    ("path", "handler", "options", "fault"),
    [
        ("hook", lambda: 1, {}, "not a path"),
        ("/a?b=c", lambda: 1, {}, "not a path"),
        ("/a/{b", lambda: 1, {}, "not a path"),
        ("/a/{b:date}", lambda: 1, {}, "invalid"),
        ("/a/{b}/{b}", lambda: 1, {}, "invalid"),
        ("/a", lambda request, page=1: 1, {}, "nothing supplies 'page'"),
        ("/a", takes_text, {}, "bytes"),
        ("/a", lambda: 1, {"methods": []}, "methods="),
        ("/a", lambda: 1, {"methods": ["GET, POST"]}, "methods="),
        ("/a", lambda: 1, {"public": "no"}, "public="),
        ("/a", lambda: 1, {"public": True, "scopes": ["a"]}, "cannot be public"),
        ("/mcp/", lambda: 1, {}, "the server's own"),
        ("/healthz", lambda: 1, {}, "the server's own"),
    ],
)
def test_a_wrong_declaration_is_refused(path, handler, options, fault):
    with pytest.raises(DefinitionError, match=fault):
        Server("s").route(path, **options)(handler)


@pytest.mark.anyio
async def test_two_routes_for_one_request_stop_the_start():
    server = Server("s")
    server.route("/a/{x}", methods=["GET", "POST"])(lambda: 1)
    server.route("/a/{y}/", methods=["POST"], public=True)(lambda: 2)
    with pytest.raises(Error, match="both serve POST"):
        async with server.running():
            pass


def test_the_missing_extra_names_itself():
    code = (
        "import sys; sys.modules['starlette'] = None\n"
        "import arbormcp; arbormcp.Server('s').route('/a')(print)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs the 'routes' extra" in done.stderr
