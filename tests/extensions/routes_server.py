"""A server with a route of every kind."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from typing import Annotated

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, StreamingResponse

from arbormcp import (
    Context,
    Depends,
    HTTPConfig,
    NotFound,
    Plugin,
    Server,
    ToolError,
    route,
)
from arbormcp.auth import APIKey

server = Server("routed")
journal = []


@server.middleware
async def refuse_everything(ctx, call_next):
    raise ToolError("Middleware ran.")


@server.route("/echo", methods=["post", "PUT"])
async def echo(request: Request, ctx: Context):
    journal.append("echo")
    return {
        "json": await request.json(),
        "query": dict(request.query_params),
        "callers": [request.user.id, ctx.principal.id],
        "token": request.headers.get("authorization"),
    }


@server.route("/hook", methods="POST", public=True)
def hook(req, body: bytes):
    on_worker = threading.current_thread() is not threading.main_thread()
    return [len(body), req.user, req.headers.get("authorization"), on_worker]


@server.route("/orders/{number}")
def order(number: int):
    if number != 7:
        raise NotFound("No such order.")
    return {"number": number}


@server.route("/orders/new")
def new_order():
    return PlainTextResponse("A form.", headers={"X-Form": "1"})


@server.route("/orders/{number}", methods=["DELETE"], scopes=["admin"])
def delete_order(number: int) -> None:
    journal.append(f"deleted {number}")


@server.route("/files/{version:int}/{rest:path}")
async def files(request):
    return request.path_params


def transaction(ctx: Context):
    if "x-teapot" in ctx.headers:
        raise HTTPException(418, "From a dependency.")
    try:
        yield
    except BaseException:
        journal.append("rollback")
        raise
    journal.append("commit")


@server.route("/write/slow", methods=["POST"], timeout=1)
async def write_slowly(db: Annotated[None, Depends(transaction)]):
    await anyio.sleep_forever()


@server.route("/write/{outcome}", methods=["POST"])
async def write(outcome: str, db: Annotated[None, Depends(transaction)]):
    if outcome == "conflict":
        raise HTTPException(409, "Taken.", headers={"X-Owner": "ann"})
    if outcome == "refused":
        raise ToolError("Not today.")
    if outcome == "crash":
        raise ValueError("internal detail")
    if outcome == "unencodable":
        return object()
    return "done"


@server.route("/journal")
async def read_journal():
    entries = journal.copy()
    journal.clear()
    return entries


@server.route("/stream")
async def stream():
    async def lines():
        try:
            while True:
                yield "tick\n"
                await anyio.sleep(0.02)
        finally:
            journal.append("stream closed")

    return StreamingResponse(lines())


@server.route("/form", methods=["POST"])
async def form(request: Request):
    return {"form": dict(await request.form()), "cookies": request.cookies}


@server.route("/lost")
def lost():
    return FileResponse(__file__ + ".missing")


@server.route("/slow")
async def slow():
    journal.append("slow")
    await anyio.sleep(0.5)
    return "finished"


class Counter:
    def __init__(self):
        self.count = 0

    @route("/count/{step}")
    def add(self, request, step: int):
        self.count += step
        return self.count


class Status(Plugin):
    def on_init(self, ctx):
        ctx.add(self)
        ctx.route("/plugin/function")(lambda: "function")

    @route("/plugin/method", public=True)
    async def method(self):
        return self.name or "method"


@contextmanager
def child_state(server):
    yield "the child's state"


child = Server("child", lifespan=child_state)
child.add(Counter)


@child.route("/child")
def state(ctx: Context):
    return ctx.state


server.use(Status())
server.mount(child, "child")

if __name__ == "__main__":
    admin = APIKey("admin", "admin-key-0123456789", scopes=["admin"])
    guest = APIKey("guest", "guest-key-0123456789", scopes=[])
    server.run(http=HTTPConfig(auth=[admin, guest]))
