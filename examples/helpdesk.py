"""A help desk that several companies share, on SQLAlchemy.

    pip install ".[routes]" "sqlalchemy[asyncio]" aiosqlite
    arbormcp call examples/helpdesk.py open_ticket subject="Printer on fire"
    HELPDESK_KEYS="admin@acme=KEY,bob@bolt=KEY" python examples/helpdesk.py

With keys it serves HTTP, and what follows the `@` is the caller's tenant. The data is
in helpdesk.db, unless HELPDESK_DB is a URL such as postgresql+asyncpg://host/name.
"""

import os
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from sqlalchemy import ForeignKey, Select, delete, func, select
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from arbormcp import CallNext, Context, Depends, HTTPConfig, NotFound, Server, ToolError
from arbormcp import ToolAnnotations as Hints
from arbormcp.auth import APIKey
from arbormcp.content import ResourceLink
from arbormcp.logging import get_logger

# What the columns can hold, so that the model is told of anything else.
Id = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Text = Annotated[str, msgspec.Meta(max_length=10_000, pattern=r"^[^\x00]*$")]


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)


class Ticket(Base):
    __tablename__ = "tickets"
    tenant: Mapped[str] = mapped_column(index=True)
    subject: Mapped[str]
    closed: Mapped[bool] = mapped_column(default=False)

    @property
    def uri(self) -> str:
        return f"ticket://{self.tenant}/{self.id}"


class Comment(Base):
    __tablename__ = "comments"
    ticket_id: Mapped[int] = mapped_column(ForeignKey("tickets.id"), index=True)
    text: Mapped[str]


@dataclass
class Summary:
    id: int
    subject: str
    closed: bool


@dataclass
class Mail:
    subject: Text


async def lifespan() -> AsyncIterator[AsyncEngine]:
    url = os.environ.get("HELPDESK_DB") or "sqlite+aiosqlite:///helpdesk.db"
    engine = create_async_engine(url)
    try:
        async with engine.begin() as connection:
            if engine.name == "postgresql":  # Every worker starts at once.
                await connection.execute(select(func.pg_advisory_xact_lock(1)))
            await connection.run_sync(Base.metadata.create_all)
        yield engine
    finally:
        await engine.dispose()


server = Server("helpdesk", "1.0.0", lifespan=lifespan)
log = get_logger("helpdesk")


def caller(ctx: Context) -> str:
    return ctx.principal.id if ctx.principal else "admin@local"


def tenant_of(ctx: Context) -> str:
    return caller(ctx).rpartition("@")[2]


def is_admin(ctx: Context) -> bool:
    return caller(ctx).startswith("admin@")


def is_own(ctx: Context) -> bool:
    """Another tenant's tickets can be neither read nor subscribed to."""
    return ctx.uri is None or ctx.uri.startswith(f"ticket://{tenant_of(ctx)}/")


@dataclass
class Desk:
    """One tenant's view of the database. Every query for tickets starts here."""

    db: AsyncSession
    tenant: str
    changed: set[str] = field(default_factory=set)

    def tickets(self) -> Select[Ticket]:
        return select(Ticket).where(Ticket.tenant == self.tenant).order_by(Ticket.id)

    async def get(self, id: int, *, to_change: bool = False) -> Ticket:
        query = self.tickets().where(Ticket.id == id)
        ticket = await self.db.scalar(query.with_for_update() if to_change else query)
        if ticket is None:
            raise ToolError(f"There is no ticket {id}.")
        if to_change:
            self.changed.add(ticket.uri)
        return ticket


async def open_desk(ctx: Context[AsyncEngine]) -> AsyncIterator[Desk]:
    """One transaction for each call. It commits only if the call succeeds."""
    async with AsyncSession(ctx.state) as db, db.begin():
        desk = Desk(db, tenant_of(ctx))
        yield desk
    for uri in desk.changed:
        await ctx.notify_resource_updated(uri)


MyDesk = Annotated[Desk, Depends(open_desk)]


@server.tool(tags=["tickets"], annotations=Hints.READ_ONLY, max_tokens=2_000)
async def search_tickets(desk: MyDesk, text: Text = "") -> list[Summary]:
    """Find the first 500 tickets whose subject holds the text."""
    query = desk.tickets().where(Ticket.subject.icontains(text, autoescape=True))
    tickets = await desk.db.scalars(query.limit(500))
    return [Summary(one.id, one.subject, one.closed) for one in tickets]


@server.tool(tags=["tickets"], annotations=Hints.MUTABLE_WRITE)
async def open_ticket(desk: MyDesk, subject: Text) -> Summary:
    """Open a ticket."""
    ticket = Ticket(tenant=desk.tenant, subject=subject)
    desk.db.add(ticket)
    await desk.db.flush()
    return Summary(ticket.id, ticket.subject, ticket.closed)


@server.tool(tags=["tickets"], annotations=Hints.MUTABLE_WRITE, timeout=60)
async def close_tickets(desk: MyDesk, ids: set[Id], comment: Text, ctx: Context) -> str:
    """Close all of these tickets with a comment or, if one is missing, none."""
    for done, id in enumerate(sorted(ids), 1):  # Locks taken in order cannot deadlock.
        ticket = await desk.get(id, to_change=True)
        ticket.closed = True
        desk.db.add(Comment(ticket_id=id, text=comment))
        await desk.db.flush()
        await ctx.report_progress(done, len(ids))
    return f"Closed {len(ids)}."


@server.tool(
    tags=["admin"],
    annotations=Hints.DESTRUCTIVE,
    visible=is_admin,
    confirm="Delete this ticket and its comments for good?",
)
async def delete_ticket(desk: MyDesk, id: Id) -> str:
    """Delete a ticket."""
    ticket = await desk.get(id, to_change=True)
    await desk.db.execute(delete(Comment).where(Comment.ticket_id == id))
    await desk.db.delete(ticket)
    return f"Deleted ticket {id}."


async def list_tickets(desk: MyDesk, after: str | None) -> list[ResourceLink]:
    """The next tickets after a URI. It is called again until it gives none."""
    last = int(after.rpartition("/")[2]) if after else 0
    tickets = await desk.db.scalars(desk.tickets().where(Ticket.id > last).limit(500))
    return [ResourceLink(ticket.uri, ticket.subject) for ticket in tickets]


@server.resource("ticket://{tenant}/{id}", list=list_tickets, visible=is_own)
async def ticket_text(desk: MyDesk, tenant: str, id: Id) -> str:
    """A ticket with its comments."""
    ticket = await desk.db.scalar(desk.tickets().where(Ticket.id == id))
    if ticket is None:
        raise NotFound
    comments = select(Comment.text).where(Comment.ticket_id == id).order_by(Comment.id)
    return "\n\n".join([ticket.subject, *await desk.db.scalars(comments)])


@server.prompt(tags=["tickets"])
async def draft_reply(desk: MyDesk, id: Id) -> str:
    """Draft a reply to a ticket."""
    return f"Draft a kind reply to this:\n\n{await ticket_text(desk, desk.tenant, id)}"


@server.route("/inbound", methods=["POST"])
async def inbound(desk: MyDesk, body: bytes) -> Summary:
    """A mail gateway posts here, with a key of the tenant."""
    try:
        mail = msgspec.json.decode(body, type=Mail)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ToolError(f"This is not a mail: {error}") from None
    return await open_ticket(desk, mail.subject)


@server.route("/status", public=True)
async def status(ctx: Context) -> dict[str, int]:
    """For a monitor: this worker, and the connections that it has in use."""
    return {"worker": os.getpid(), "connections": ctx.state.pool.checkedout()}


@server.middleware(listings=True)
async def audit(ctx: Context, call_next: CallNext) -> Any:
    log.info(ctx.method, name=ctx.name, caller=caller(ctx), client=ctx.client)
    result = await call_next()
    if ctx.method == "tools/list" and not ctx.supports("elicitation"):
        # This client cannot confirm, so the tool could only refuse it.
        return [tool for tool in result if tool.name != "delete_ticket"]
    return result


if __name__ == "__main__":
    keys = []
    for entry in filter(str.strip, os.environ.get("HELPDESK_KEYS", "").split(",")):
        name, _, key = entry.strip().partition("=")
        if not re.fullmatch(r"[^@]+@[a-z0-9-]+", name):
            raise SystemExit("HELPDESK_KEYS takes user@tenant=key, between commas.")
        keys.append(APIKey(name, key))
    if keys:
        server.run("http", http=HTTPConfig(auth=keys))
    else:
        server.run()
