"""A library's release may rename any private name. Here a copy of it has done so."""

import re
import shutil
import socket
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import Child, call, notification, serving_http, text_of
from tests.support.scripted_http import Upstream, answer, drop

SERVER = """
import sys, anyio
from arbormcp import Server

server = Server("s")

async def wait() -> None:
    print("<began>", file=sys.stderr)
    try:
        await anyio.sleep_forever()
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.sleep(0.05)
        print("<cleaned up>", file=sys.stderr)

server.tool(wait)
server.tool(wait, name="late", timeout=0.05)
server.tool(lambda: "hello", name="greet")
server.run()
"""

WRITER = """
import sys, anyio
from arbormcp.http import Client, UpstreamError

async def main():
    async with Client(sys.argv[1], retries=0) as api:
        print(await api.get("/"), await api.get("/"))
        try:
            await api.delete("/")
        except UpstreamError:
            print('"failed"')

anyio.run(main)
"""


def renamed(folder, package, pattern):
    """The environment of a process in which the names that match end in `_2`."""
    [source] = find_spec(package).submodule_search_locations
    copy = shutil.copytree(source, folder / package)
    count = 0
    for path in Path(copy).rglob("*.py"):
        text, found = re.subn(rf"\b({pattern})\b", r"\1_2", path.read_text("utf-8"))
        if found:
            path.write_text(text, "utf-8")
        count += found
    assert count, f"{package} has no {pattern}"
    return {"PYTHONPATH": folder}


@pytest.mark.parametrize(
    "name", ["_task_states", "_parent_scope", "_child_scopes", "_cancel_called"]
)
def test_a_server_serves_and_cancels_after_a_rename_in_anyio(name, tmp_path):
    with Child("-c", SERVER, env=renamed(tmp_path, "anyio", name)) as child:
        assert text_of(child.ask(call("greet"))) == "hello"
        child.send(call("wait", id=2))
        child.logged("<began>")
        child.send(notification("notifications/cancelled", {"requestId": 2}))
        child.logged("<cleaned up>")
        assert "timed out" in text_of(child.ask(call("late", id=3)))
        assert child.rest() == []
        assert child.wait() == 0
    assert child.stderr.count("<cleaned up>") == 2
    assert child.stderr.count("does not know this version of anyio") == 1


def test_the_installed_anyio_is_known():
    with Child("-c", SERVER) as child:
        assert text_of(child.ask(call("greet"))) == "hello"
        child.rest()
    assert "does not know" not in child.stderr


@pytest.mark.parametrize(
    ("client", "package", "name"),
    [
        ("auto", "aiohttp", "set_response_params"),
        ("httpx", "httpx", "_pool"),
        ("httpx", "httpcore", "_h11_state"),
    ],
)
def test_a_write_is_sent_once_after_a_rename(client, package, name, tmp_path):
    env = renamed(tmp_path, package, name) | {"MCP_HTTP_CLIENT": client}
    with Upstream() as upstream:
        upstream.script(answer(1), answer(2), drop)
        with Child("-c", WRITER, upstream.url, env=env) as child:
            assert child.wait() == 0
            assert [child.lines.get(), child.receive()] == [b"1 2\n", "failed"]
    assert [seen.method for seen in upstream.requests] == ["GET", "GET", "DELETE"]


@pytest.mark.parametrize(
    ("backend", "name"), [("asyncio", "reader"), ("trio", r"(?<!\.)cancel_scope")]
)
def test_a_server_serves_after_a_rename_in_hypercorn(backend, name, tmp_path):
    env = renamed(tmp_path, "hypercorn", name)
    env |= {"MCP_BACKEND": backend, "MCP_HTTP_SERVER": "hypercorn"}
    with serving_http("-c", SERVER, env=env) as web:
        socket.create_connection(("127.0.0.1", web.port)).close()
        web.child.logged("does not know this version of hypercorn")
        assert text_of(web.ask(call("greet")).json()) == "hello"


@pytest.mark.parametrize("name", ["pipeline", "expected_content_length", None])
def test_a_server_serves_after_a_rename_in_uvicorn(name, tmp_path):
    env = renamed(tmp_path, "uvicorn", name) if name else {}
    with serving_http("-c", SERVER, env=env | {"MCP_HTTP_SERVER": "uvicorn"}) as web:
        for _ in range(2):
            assert text_of(web.ask(call("greet")).json()) == "hello"
    assert ("does not know this version of uvicorn" in web.child.stderr) == bool(name)
