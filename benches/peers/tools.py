"""The tools that every Python server offers."""

import os
from dataclasses import dataclass

import anyio


@dataclass
class Query:
    text: str
    tags: list[str]
    limit: int


@dataclass
class Record:
    id: int
    title: str
    score: float
    tags: list[str]


async def add(a: int, b: int) -> int:
    return a + b


def add_sync(a: int, b: int) -> int:
    return a + b


async def search(query: Query) -> list[Record]:
    return [
        Record(n, f"{query.text} {n}", n + 0.5, query.tags) for n in range(query.limit)
    ]


async def text(size: int) -> str:
    return "x" * size


async def sleep(seconds: float) -> str:
    await anyio.sleep(seconds)
    return "awake"


async def divide(a: int, b: int) -> int:
    return a // b


TOOLS = [add, add_sync, search, text, sleep, divide]
UPSTREAM = os.environ.get("BENCH_UPSTREAM")
UVICORN = {
    "log_level": "warning",
    "access_log": False,
    "proxy_headers": False,
    "server_header": False,
}


def register(server, fetch, **plain_text):
    """Add the tools, and copies of `add` up to BENCH_TOOLS.

    `plain_text` turns structured output off.
    """
    for function in [*TOOLS, fetch]:
        server.tool(
            **(plain_text if function.__annotations__["return"] is str else {})
        )(function)
    for number in range(len(TOOLS) + 1, int(os.environ.get("BENCH_TOOLS", 0))):
        server.tool(name=f"extra_{number}")(add)
