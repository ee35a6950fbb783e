"""Applications for a foreign host: `hypercorn tests/transport/hosted.py:NAME`."""

from contextlib import asynccontextmanager

import anyio
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from arbormcp import Server
from tests.support.sample_server import add, server, sleep


def bare():
    """A server with nothing to start."""
    made = Server("bare")
    made.tool(add)
    made.tool(sleep)
    return made


@asynccontextmanager
async def broken_lifespan(server):
    await anyio.sleep(0)
    raise RuntimeError("no database at postgres://app:hunter2@db")
    yield


app = server.http_app()
broken = Server("broken", lifespan=broken_lifespan).http_app()

starlette = Starlette(
    routes=[
        Route("/hello", lambda request: PlainTextResponse("hello")),
        Mount("/bare", bare().http_app()),
        Mount("/deep/mcp", bare().http_app()),
        Mount("/unwired", Server("unwired", lifespan=broken_lifespan).http_app()),
        Mount("/", app),
    ],
    lifespan=app.lifespan,
)

fastapi = FastAPI(lifespan=app.lifespan)
fastapi.get("/hello", response_class=PlainTextResponse)(lambda: "hello")
fastapi.mount("/", app)

learner = Server("learner")
learning = learner.http_app()


@learner.tool
def learn() -> None:
    learner.tool(add)
