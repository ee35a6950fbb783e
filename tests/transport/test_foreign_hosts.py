"""`http_app()` under the hypercorn command, and inside Starlette and FastAPI."""

import json
import socket
from contextlib import contextmanager

import httpx
import pytest

from arbormcp import HTTPConfig, Server, StartupError
from tests.support import (
    KEY,
    ROOT,
    Child,
    call,
    events,
    free_port,
    headers_for,
    initialize,
    request,
    serving_http,
    text_of,
)
from tests.support.fleet import posix_only

ADD = call("add", {"a": 1, "b": 2})


def command(name, backend, port):
    return (
        "-m",
        "hypercorn",
        f"tests.transport.hosted:{name}",
        "-k",
        backend,
        "-w",
        "0",
        "-b",
        f"127.0.0.1:{port}",
    )


@contextmanager
def hosted(name, backend, env=None):
    port = free_port()
    with serving_http(
        *command(name, backend, port),
        port=port,
        env={"PYTHONPATH": ROOT, **(env or {})},
    ) as web:
        yield web


@posix_only
def test_the_hypercorn_command_runs_the_lifecycle(backend):
    with hosted("app", backend) as web:
        assert (
            text_of(
                web.ask(
                    call("count", {"steps": 1}), {"Host": "anything.example"}
                ).json()
            )
            == "hello"
        )
        assert web.ask(ADD, {"Authorization": ""}).status_code == 401
        web.child.process.terminate()
        web.child.wait()
        assert web.child.stderr.count("<started>") == 1
        if backend == "asyncio":  # with no workers, hypercorn takes no signals on trio
            assert web.child.stderr.count("<cleanup>") == 1


def test_a_failed_start_is_reported_to_the_host(backend):
    with Child(
        *command("broken", backend, free_port()),
        env={"PYTHONPATH": ROOT, "MCP_API_KEY": KEY},
    ) as child:
        child.wait()
        assert "The lifespan failed to start" in child.stderr
        assert "hunter2" not in child.stderr


def test_without_auth_only_loopback_hosts_are_allowed(backend):
    with hosted(
        "app", backend, {"MCP_API_KEY": "", "MCP_AUTH_DISABLED": "true"}
    ) as web:
        assert [
            web.ask(ADD, {"Host": host}).status_code
            for host in ("localhost", "evil.example")
        ] == [
            200,
            403,
        ]


def test_mounted_in_starlette(backend):
    with hosted("starlette", backend) as web:
        assert web.get("/hello").text == "hello"
        for path in ("/mcp", "/mcp/", "/bare/mcp", "/deep/mcp/"):
            assert text_of(web.ask(ADD, path=path).json()) == "3"
        unwired = web.ask(ADD, path="/unwired/mcp")
        assert unwired.status_code == 503
        assert "lifespan=mcp_app.lifespan" in unwired.text

        slow = call("sleep", {"seconds": 600})
        body = json.dumps(slow)
        headers = {
            "Host": "x",
            "Authorization": f"Bearer {KEY}",
            "Content-Length": len(body),
            **headers_for(slow),
        }
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        with socket.create_connection(("127.0.0.1", web.port)) as connection:
            connection.sendall(f"POST /bare/mcp HTTP/1.1\r\n{head}\r\n{body}".encode())
            web.child.logged("<sleep began>")
        web.child.logged("<sleep cancelled>")


def test_mounted_in_fastapi(backend):
    with hosted("fastapi", backend) as web:
        assert web.get("/hello").text == "hello"
        assert text_of(web.ask(call("count", {"steps": 1})).json()) == "hello"


def test_construction_fails_without_auth():
    with pytest.raises(StartupError, match="MCP_API_KEY"):
        Server("open").http_app()


def asgi_client(app):
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://localhost"
    )


@pytest.mark.anyio
async def test_after_a_failed_start_the_app_answers_503():
    def lifespan():
        raise OSError("no disk")
        yield

    app = Server("broken", lifespan=lifespan).http_app(HTTPConfig(auth_disabled=True))
    with pytest.raises(StartupError):
        async with app.lifespan():
            pass
    async with asgi_client(app) as client:
        response = await client.post("/mcp", json=initialize())
        assert (response.status_code, "failed to start" in response.text) == (503, True)
        assert (await client.get("/readyz")).status_code == 503


@pytest.mark.anyio
@pytest.mark.parametrize("sessions", [True, False])
async def test_sessions_can_be_turned_off(sessions):
    async with asgi_client(
        Server("s").http_app(HTTPConfig(auth_disabled=True, sessions=sessions))
    ) as client:
        assert (
            "mcp-session-id" in (await client.post("/mcp", json=initialize())).headers
        ) == sessions


@pytest.mark.parametrize("lifespan", ["on", "off"])
def test_a_listener_hears_of_a_new_tool_under_uvicorn(lifespan):
    port = free_port()
    uvicorn = "-m", "uvicorn", "tests.transport.hosted:learning", "--lifespan", lifespan
    listen = request(
        "subscriptions/listen", {"notifications": {"toolsListChanged": True}}
    )
    with (
        serving_http(
            *uvicorn, "--port", port, port=port, env={"PYTHONPATH": ROOT}
        ) as web,
        web.streamed(listen) as response,
    ):
        messages = events(response)
        next(messages)
        web.ask(call("learn"))
        assert next(messages)["method"] == "notifications/tools/list_changed"
        assert "Traceback" not in web.child.stderr
