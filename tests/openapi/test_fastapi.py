"""A FastAPI application in a real process, through the official client."""

import os
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
from fastapi import BackgroundTasks, FastAPI, Request
from fastapi.testclient import TestClient
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

from arbormcp import HTTPConfig, Server, testing
from arbormcp._http import in_process
from tests.openapi.support import SHOP, one
from tests.support import KEY, PATIENCE, call, headers_for

pytestmark = pytest.mark.anyio


async def test_dependencies_uploads_and_errors(anyio_backend, tmp_path):
    env = {"MCP_BACKEND": anyio_backend, "MCP_UPSTREAM_APIKEYHEADER": "the-shop-key"}
    command = StdioServerParameters(
        command=sys.executable, args=[str(SHOP)], env=os.environ | env
    )
    log = tmp_path / "log"
    with log.open("w") as errors:
        async with Client(stdio_client(command, errlog=errors)) as client:
            await use_the_shop(client)
    assert "the insides" in log.read_text()
    assert "The shop has closed." in log.read_text()


async def use_the_shop(client):
    async def failure(name, arguments):
        result = await client.call_tool(name, arguments)
        assert result.is_error
        return result.content[0].text

    names = [tool.name for tool in (await client.list_tools()).tools]
    assert names == ["save_item", "read_item", "fail", "upload"]

    item = {"name": "pen", "price": 2.5, "note": None, "parts": []}
    await client.call_tool("save_item", {"id": 1, **item})
    assert (await client.call_tool("read_item", {"id": 1})).structured_content == item

    assert "No such item" in await failure("read_item", {"id": 2})
    assert "price" in await failure("save_item", {"id": 1, **item, "price": 0})
    refusal = await failure("save_item", {"id": 1, **item, "name": "moon"})
    assert "422" in refusal
    assert "the moon is not for sale" in refusal
    crash = await failure("fail", {})
    assert "500" in crash
    assert "insides" not in crash

    pages = [{"filename": "é.txt", "base64": "aGk="}]
    cover = {"filename": "c", "base64": "AP8=", "mime_type": "image/png"}
    arguments = {"folder": "a b/c", "label": "007", "pages": pages, "cover": cover}
    assert (await client.call_tool("upload", arguments)).structured_content == {
        "folder": "a b/c",
        "label": "007",
        "files": [["é.txt", "text/plain", "6869"], ["c", "image/png", "00ff"]],
    }


def test_an_app_that_serves_its_own_tools_starts_once(backend):
    events = []

    @asynccontextmanager
    async def lifespan(app):
        events.append("start")
        async with mcp_app.lifespan():
            yield {"greeting": "hello"}
        events.append("stop")

    app = FastAPI(lifespan=lifespan)

    @app.get("/greeting")
    def greet(request: Request):
        return {"text": request.state.greeting}

    mcp_app = Server.from_openapi(app).http_app(HTTPConfig(api_key=KEY))
    app.mount("/ai", mcp_app)
    message = call("greet")
    headers = headers_for(message) | {
        "Authorization": f"Bearer {KEY}",
        "Accept": "application/json, text/event-stream",
    }
    with TestClient(app, backend=backend) as web:
        assert web.get("/greeting").json() == {"text": "hello"}
        reply = web.post("/ai/mcp", json=message, headers=headers).json()
    assert reply["result"]["structuredContent"] == {"text": "hello"}
    assert events == ["start", "stop"]


async def test_a_background_task_outlasts_the_call_and_not_the_server(monkeypatch):
    monkeypatch.setattr(in_process, "SETTLE_SECONDS", 0.01)
    monkeypatch.setattr(in_process, "CLOSE_SECONDS", 0.01)
    app, go_on, sent, ended = FastAPI(), anyio.Event(), anyio.Event(), []

    async def mail():
        try:
            await go_on.wait()
            sent.set()
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    @app.post("/orders")
    async def order(tasks: BackgroundTasks):
        tasks.add_task(mail)
        return "placed"

    with anyio.fail_after(PATIENCE):
        async with testing.Client(Server.from_openapi(app)) as client:
            assert (await client.call_tool("order")).text == "placed"
            go_on.set()
            await sent.wait()
    assert ended == [True]


@pytest.mark.parametrize("tool", ["polite", "deaf"])
async def test_an_endpoint_whose_caller_left_hears_of_it_or_is_timed_out(tool):
    app, began, ended = FastAPI(), anyio.Event(), anyio.Event()

    @app.get("/polite")
    async def polite(request: Request):
        began.set()
        while (await request.receive())["type"] != "http.disconnect":
            pass
        await anyio.sleep(0)  # Cleanup may wait, as it can behind a web server.
        ended.set()

    @app.get("/deaf")
    async def deaf():
        began.set()
        try:
            await anyio.sleep_forever()
        finally:
            ended.set()

    timeout = {"polite": 30, "deaf": 0.5}[tool]
    server = Server.from_openapi(app, http_options={"timeout": timeout})
    with anyio.fail_after(20):
        async with testing.Client(server) as client:
            async with anyio.create_task_group() as group:
                group.start_soon(client.call_tool, tool)
                await began.wait()
                group.cancel_scope.cancel()
            await ended.wait()


async def test_an_application_has_the_same_names_by_url(api):
    app = FastAPI()

    @app.get("/items/{id}", summary="Look one up")
    def read_item(id: int) -> None: ...

    @app.delete("/all")
    def clear() -> None: ...

    @app.post("/new", operation_id="addItem")
    def add() -> None: ...

    api.reply(app.openapi(), at="/openapi.json")
    for source in (app, f"{api.url}/openapi.json"):
        assert list(await api.tools(source)) == ["read_item", "clear", "addItem"]
        options = {"exclude": ["*_delete"], "names": {"read_item": "item"}}
        assert list(await api.tools(source, **options)) == ["item", "addItem"]


async def test_an_operation_id_that_only_looks_like_fastapis_stays(api):
    source = one("GET /pets", operationId="v1_pets_get")
    assert list(await api.tools(source)) == ["v1_pets_get"]
