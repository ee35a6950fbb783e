"""Syntax and semantics that only newer interpreters have. Each program asserts."""

import subprocess
import sys

import pytest

PRELUDE = """
import anyio
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated
from arbormcp import *
from arbormcp.testing import Client

if TYPE_CHECKING:
    from absent import Db, State

def ask(server, method, **params):
    async def main():
        async with Client(server) as client:
            return await client.request(method, params)
    return anyio.run(main)

def call(server, name, **arguments):
    result = ask(server, "tools/call", name=name, arguments=arguments)
    return result["content"][0]["text"]

server = Server("s")
"""

ALIASES = """
from pydantic import Field

type Ctx = Context[None]
type Of[T] = Context[T]
type Secret = Annotated[str, Field(exclude=True)]
type Tree = int | list[Tree]
type Users = list[User]

@dataclass
class User:
    name: str
    password_hash: Secret

@server.tool
def users(ctx: Ctx, tree: Tree) -> Users:
    assert isinstance(ctx, Context)
    return [User(str(tree), "hunter2")]

@server.tool
def generic(ctx: Of[int] | None = None) -> str:
    return type(ctx).__name__

assert call(server, "users", tree=[1, ["2"]]) == '[{"name":"[1, [2]]"}]'
assert call(server, "generic") == "Context"
"""

DEFAULTS = """
@dataclass
class Box[T = int]:
    item: T

@server.tool
def unpack(box: Box) -> str: ...

assert "expected integer" in call(server, "unpack", box={"item": "pen"})
"""

DEFERRED = """
@dataclass
class Node:
    children: list[Node]

@dataclass
class Row:
    id: int
    db: Db = None

def cities(text: str, ctx: Context[State]) -> list[Db]:
    return ["Oslo"]

@service("shop", "1.0.0")
class Shop:
    def __init__(self, db: Db | None = None): ...

    @tool
    def count(self, ctx: Context[State], node: Node) -> int:
        return len(node.children)

    @prompt(complete={"city": cities})
    def trip(self, city: str) -> Db: ...

    @resource("row://1")
    def row(self) -> Row:
        return Row(1)

server.add(Shop)
assert call(server, "count", node={"children": [{"children": []}]}) == "1"
read = ask(server, "resources/read", uri="row://1")
assert read["contents"][0]["text"] == '{"id":1,"db":null}'
ref = {"type": "ref/prompt", "name": "trip"}
typed = {"name": "city", "value": ""}
found = ask(server, "completion/complete", ref=ref, argument=typed)
assert found["completion"]["values"] == ["Oslo"]

def needs(db: Db): ...
try:
    server.tool(needs)
except DefinitionError as error:
    assert "TYPE_CHECKING" in str(error)
else:
    raise AssertionError("an argument of an unknown type was accepted")
"""

DEFERRED_HOOKS = """
from contextlib import asynccontextmanager

ran = []

@asynccontextmanager
async def managed(server: Server[State]) -> Db:
    yield "open"

def plain(server: Server[State]) -> Db:
    yield "open"

@dataclass
class Config:
    size: int = 1

class Audit(Plugin):
    schema = Config

    async def setup(self, ctx: Db, config: State) -> Db:
        ran.append(config.size)

    def on_init(self, ctx: Db) -> Db:
        ran.append("init")

    async def on_ready(self, ctx: Db) -> Db:
        ran.append("ready")

    def on_shutdown(self) -> Db:
        ran.append("shutdown")

async def audit(ctx: Context[State], call_next: Db) -> Db:
    ran.append("middleware")
    return await call_next()

def visible(ctx: Context[State]) -> Db:
    return True

def connect(ctx: Context[State]) -> Db:
    yield ctx.state

def state(db: Annotated[Db, Depends(connect)], same: Db = Depends(connect)) -> str:
    return db + same

for lifespan in (managed, plain):
    ran.clear()
    server = Server("s", lifespan=lifespan)
    server.use(Audit())
    server.middleware(audit)
    server.tool(state, visible=visible)
    assert call(server, "state") == "openopen"
    assert ran == [1, "init", "ready", "middleware", "shutdown"], ran
"""


@pytest.mark.parametrize(
    ("since", "program"),
    [
        pytest.param((3, 12), ALIASES, id="type aliases"),
        pytest.param((3, 13), DEFAULTS, id="defaults of type parameters"),
        pytest.param((3, 14), DEFERRED, id="deferred, in services and completers"),
        pytest.param((3, 14), DEFERRED_HOOKS, id="deferred, in lifespans and hooks"),
    ],
)
def test_declarations(since, program):
    if sys.version_info < since:
        pytest.skip(f"needs Python {since[0]}.{since[1]}")
    subprocess.run([sys.executable, "-c", PRELUDE + program], check=True, timeout=60)
