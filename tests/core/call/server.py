"""Handlers that misbehave, or clean up slowly. It reports on stderr."""

import asyncio
import os
import sys
import time
from contextlib import asynccontextmanager

import anyio

from arbormcp import Context, Server, ToolError


def report(event):
    os.write(2, f"<{event}>\n".encode())


@asynccontextmanager
async def lifespan(server):
    yield {"release": anyio.Event(), "waiting": []}
    report("cleanup")


server = Server("calls", lifespan=lifespan)
searches = []


@server.tool
async def sleep(seconds: float) -> str:
    await anyio.sleep(seconds)
    return "awake"


@server.tool
async def slow_cleanup(how: str) -> None:
    report("began")
    if how == "thread":
        await anyio.to_thread.run_sync(time.sleep, 1.5)
    try:
        await anyio.sleep_forever()
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.sleep(1 if how == "finally" else 0)
            report("unwound")


@server.tool(timeout=0.2)
def plain(seconds: float) -> None:
    report("plain began")
    try:
        time.sleep(seconds)
    finally:
        report("plain ended")


@server.tool
async def large(ctx: Context, size: int, together: int) -> str:
    ctx.state["waiting"].append(size)
    if len(ctx.state["waiting"]) == together:
        ctx.state["release"].set()
    await ctx.state["release"].wait()
    return "x" * size


@server.tool
async def search() -> str:
    """A newer search cancels the one before it."""
    for older in searches:
        older.cancel()
    searches[:] = [asyncio.current_task()]
    return "found"


async def numbers():
    with anyio.fail_after(0.1):
        yield 1
        yield 2


@server.tool
async def first_number() -> int:
    searches.append(rows := numbers())  # Kept, so that nothing closes its scope.
    async for number in rows:
        return number


@server.tool
async def exit_in_a_task(how: str) -> None:
    async def leave():
        sys.exit(3)

    if how == "group":
        async with anyio.create_task_group() as group:
            group.start_soon(leave)
    elif how == "awaited":
        await asyncio.create_task(leave())
    else:
        searches.append(asyncio.create_task(leave()))
        await anyio.sleep(0.01)
        raise ToolError("It was left running.")


@server.tool
async def blocker() -> None:
    time.sleep(0.5)  # The line that blocks.


@server.tool
async def ask(ctx: Context) -> None:
    await ctx.elicit("Go on?")


@server.tool
async def ask_in_place(ctx: Context) -> None:
    await ctx.in_place(lambda ctx: ctx.elicit("Go on?"))


def with_database():
    from sqlalchemy import text
    from sqlalchemy.ext import asyncio as sql
    from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

    class Base(DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "rows"
        name: Mapped[str] = mapped_column(primary_key=True)

    engine = sql.create_async_engine(os.environ["DATABASE"])
    sessions = sql.async_sessionmaker(engine)
    session = sql.async_scoped_session(sessions, scopefunc=asyncio.current_task)

    @server.tool
    async def create() -> None:
        async with engine.begin() as connection:
            await connection.run_sync(Base.metadata.create_all)

    @server.tool
    async def insert(name: str) -> list[str]:
        session.add(Row(name=name))
        if name == "refused":
            raise ToolError("No.")
        await session.commit()
        return list(await session.scalars(text("select name from rows")))


if __name__ == "__main__":
    if "DATABASE" in os.environ:
        with_database()
    server.run()
