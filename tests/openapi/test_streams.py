"""The events of a streamed response reach the client while the stream is open."""

from contextlib import asynccontextmanager

import anyio
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from arbormcp import Server
from arbormcp.testing import Client
from tests.openapi.support import one

pytestmark = pytest.mark.anyio

STREAMS = [
    (
        "text/event-stream",
        [b": hello\n\nevent: tick\ndata: al", b"pha\n\n"],
        b"data: omega\n\n",
    ),
    ("application/x-ndjson", [b'"al', b'pha"\n'], b'"omega"\n'),
]


async def check(server, tool, heard):
    """The stream ends only once the client has heard of its first event."""

    def on_progress(*progress):
        if "alpha" in repr(progress):
            heard.set()

    async with Client(server) as client:
        with anyio.fail_after(20):
            result = await client.call_tool(tool, on_progress=on_progress)
    assert not result.is_error and "alpha" in result.text and "omega" in result.text


@asynccontextmanager
async def answering(answer):
    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as group,
    ):
        group.start_soon(listener.serve, answer)
        yield f"http://127.0.0.1:{listener.extra(anyio.abc.SocketAttribute.local_port)}"
        group.cancel_scope.cancel()


@pytest.mark.parametrize(("media_type", "first", "last"), STREAMS)
async def test_over_the_network(media_type, first, last):
    heard = anyio.Event()

    async def answer(stream):
        async with stream:
            await stream.receive()
            head = f"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: {media_type}"
            for piece in (f"{head}\r\n\r\n".encode(), *first):
                await stream.send(piece)
            await heard.wait()
            await stream.send(last)

    reply = {"content": {media_type: {"schema": {"type": "string"}}}}
    source = one("GET /feed", responses={"200": reply})
    async with answering(answer) as url:
        await check(Server.from_openapi(source, base_url=url), "act", heard)


@pytest.mark.parametrize(("media_type", "first", "last"), STREAMS)
async def test_from_an_application_that_does_not_document_it(media_type, first, last):
    app, heard = FastAPI(), anyio.Event()

    async def pieces():
        for piece in first:
            yield piece
        await heard.wait()
        yield last

    @app.get("/feed")
    async def feed():
        return StreamingResponse(pieces(), media_type=media_type)

    await check(Server.from_openapi(app), "feed", heard)
