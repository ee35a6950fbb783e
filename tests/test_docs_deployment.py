"""The deployment page's programs, under the real Mangum, gunicorn and Django."""

import asyncio
import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anyio
import httpx
import pytest
from mangum import Mangum

from arbormcp import Context, HTTPConfig, Server, StartupError
from tests.support import (
    KEY,
    Child,
    call,
    free_port,
    headers_for,
    initialize,
    legacy,
    request,
    serving_http,
    text_of,
    wait_until,
)
from tests.support.manual import DOCS, blocks_of, shell

BLOCKS = [text for _, text in blocks_of(DOCS / "deployment.md")]
STATE_KEY = "k" * 32
ADD = legacy("tools/call", {"name": "add", "arguments": {"a": 1, "b": 2}})


def block(start):
    [text] = [text for text in BLOCKS if text.startswith(start)]
    return text


@pytest.fixture
def on_lambda(monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "shop")
    monkeypatch.setenv("MCP_API_KEY", KEY)
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    yield
    asyncio.set_event_loop(None)
    loop.close()


def documented_handler():
    """As a new instance of the function would have it."""
    module = {}
    exec(block("# lambda_function.py"), module)
    return module["handler"]


def invoke(handler, message=None, session=None):
    headers = {
        "host": "shop.example",
        "authorization": f"Bearer {KEY}",
        "accept": "application/json, text/event-stream",
        **headers_for(message or {}),
        **({"mcp-session-id": session} if session else {}),
    }
    http = {"method": "POST" if message else "GET", "path": "/mcp", "sourceIp": "::1"}
    event = {"version": "2.0", "headers": headers, "requestContext": {"http": http}}
    return handler(event | {"body": json.dumps(message) if message else ""}, None)


def result_of(reply):
    assert reply["statusCode"] == 200, reply
    return text_of(json.loads(reply["body"]))


@pytest.mark.parametrize("key", ["", STATE_KEY])
def test_lambda_warm_and_cold(on_lambda, monkeypatch, caplog, tmp_path, key):
    monkeypatch.setenv("MCP_STATE_KEY", key)
    monkeypatch.setenv("MCP_AUDIT_LOG", str(tmp_path / "audit"))
    handler = documented_handler()
    assert ("MCP_STATE_KEY" in caplog.text) == (not key)
    session = invoke(handler, initialize())["headers"].get("mcp-session-id")
    assert bool(session) == bool(key)
    for count, instance in enumerate([handler, handler, documented_handler()], 1):
        assert result_of(invoke(instance, ADD, session)) == "3"
        # Written before the process is frozen.
        assert (tmp_path / "audit").read_text().count('"add"') == count
    assert invoke(handler, None, session)["statusCode"] == 405
    listen = {"notifications": {"toolsListChanged": True}}
    assert "error" in invoke(handler, request("subscriptions/listen", listen))["body"]


def test_on_lambda_a_long_tool_ends_within_its_request(
    on_lambda, monkeypatch, tmp_path
):
    monkeypatch.setenv("MCP_STORE_URL", f"sqlite:///{tmp_path}/store.db")
    monkeypatch.setenv("MCP_TASK_WAIT", "0.01")
    server = Server("shop")

    @server.tool(task=True)
    async def export(ctx: Context) -> str:
        await ctx.detach()
        await anyio.sleep(0.1)
        return "done"

    handler = Mangum(server.http_app())
    tasks = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
    for capabilities in ({}, tasks):
        message = call("export", capabilities=capabilities)
        assert result_of(invoke(handler, message)) == "done"
    assert "wait_for_task" not in invoke(handler, request("tools/list"))["body"]


@pytest.mark.parametrize(
    "option", [{"durable": True}, {"once": True}, {"task": "required"}]
)
def test_on_lambda_what_needs_a_task_stops_the_start(on_lambda, option):
    server = Server("shop")
    server.tool(name="export", **option)(lambda: "done")
    with pytest.raises(StartupError, match="AWS Lambda freezes"):
        server.http_app()


def test_on_lambda_a_rate_limit_needs_a_store(on_lambda, monkeypatch):
    monkeypatch.setenv("MCP_CALLS_PER_MINUTE", "5")
    with pytest.raises(StartupError, match="MCP_STORE_URL"):
        documented_handler()


@pytest.mark.anyio
async def test_a_session_outlasts_a_run_of_the_lifespan():
    app = Server("shop").http_app(HTTPConfig(auth_disabled=True))
    transport, headers = httpx.ASGITransport(app), {}
    async with httpx.AsyncClient(
        transport=transport, base_url="http://localhost"
    ) as web:
        async with app.lifespan():
            opened = await web.post("/mcp", json=initialize())
            headers["mcp-session-id"] = opened.headers["mcp-session-id"]
        async with app.lifespan():
            again = await web.post("/mcp", json=legacy("ping"), headers=headers)
    assert again.status_code == 200


@contextmanager
def hosting(command, folder, **env):
    port = free_port()
    arguments = shlex.split(command.replace("8080", str(port)))
    with serving_http(
        "-m", *arguments, port=port, env={"PYTHONPATH": folder, **env}
    ) as web:
        try:
            yield web
        finally:  # Its workers would outlive a kill.
            web.child.process.terminate()
            web.child.wait()


PID = """
import os, time

@server.tool
async def pid() -> int:
    time.sleep(0.05)  # so that the other worker takes the next connection
    return os.getpid()
"""


@pytest.mark.parametrize(
    ("flags", "key"), [("", STATE_KEY), (" --preload", "")], ids=["key", "preload"]
)
def test_each_gunicorn_worker_takes_the_session(tmp_path, flags, key):
    (tmp_path / "asgi.py").write_text(block("# asgi.py") + PID)
    command = block("gunicorn") + flags
    with hosting(command, tmp_path, MCP_STATE_KEY=key, HOME=tmp_path) as web:
        headers = web.session() | {"Connection": "close"}
        workers = set()

        def ask(_):
            return text_of(
                web.ask(legacy("tools/call", {"name": "pid"}), headers).json()
            )

        with ThreadPoolExecutor(4) as pool:
            wait_until(
                lambda: workers.update(pool.map(ask, range(8))) or len(workers) > 1
            )


@pytest.mark.parametrize(
    "command", ["gunicorn", "uvicorn asgi:app --host 127.0.0.1 --port 8080 --workers 2"]
)
def test_workers_without_a_key_say_so(tmp_path, command):
    (tmp_path / "asgi.py").write_text(block("# asgi.py"))
    command = block(command) if command == "gunicorn" else command
    with hosting(command, tmp_path, HOME=tmp_path) as web:
        web.child.logged("Without MCP_STATE_KEY")


UVICORN = "uvicorn %s:app --host 127.0.0.1 --port 8080"


def test_a_fastapi_app_serves_its_routes_as_tools(tmp_path):
    (tmp_path / "api.py").write_text(block("# api.py"))
    with hosting(UVICORN % "api", tmp_path) as web:
        assert web.get("/stock/oats").json() == 12
        assert "12" in text_of(web.ask(call("stock", {"item": "oats"})).json())


DJANGO_PROJECT = """
from django.conf import settings
from django.http import HttpResponse
from django.urls import path

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": __file__ + ".db"}
settings.configure(
    DATABASES={"default": database}, ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"]
)
urlpatterns = [path("hello", lambda request: HttpResponse("hello"))]
"""
QUERIES = """
from django.db import connection, transaction
from arbormcp import Depends

def query():
    with connection.cursor() as cursor:
        return str(cursor.execute("select 42").fetchone()[0])

def query_and_hang_up() -> str:
    answer = query()
    connection.connection.close()  # as a database does with an idle connection
    return answer

def atomic():
    with transaction.atomic():
        yield connection.connection

@server.tool
def in_transaction(opened=Depends(atomic)) -> str:
    assert connection.connection is opened
    return query()

server.tool(query_and_hang_up)
server.resource("db://answer", name="answer")(query_and_hang_up)
server.prompt(query_and_hang_up)
"""


def test_beside_django(tmp_path):
    (tmp_path / "site_asgi.py").write_text(
        DJANGO_PROJECT + block("# site_asgi.py") + QUERIES
    )
    messages = [
        call("query_and_hang_up"),
        request("resources/read", {"uri": "db://answer"}),
        request("prompts/get", {"name": "query_and_hang_up"}),
        call("in_transaction"),
    ]
    with hosting(UVICORN % "site_asgi", tmp_path) as web:
        assert web.get("/hello").text == "hello"
        for message in messages * 2:
            assert '"42"' in web.ask(message, path="/tools/mcp").text


@pytest.mark.anyio
async def test_run_in_a_running_loop_points_to_serve():
    with pytest.raises(StartupError, match=r"await server\.serve"):
        Server("shop").run()


def test_a_server_with_nothing_to_offer_says_so(tmp_path):
    program = tmp_path / "app.py"
    program.write_text("from arbormcp import Server\nserver = Server('shop')\n")
    with Child("-m", "arbormcp", "run", program) as child:
        child.logged("never imported")
    for command in ("list", "check"):
        assert "never imported" in shell(f"arbormcp {command} app.py", tmp_path).stdout
