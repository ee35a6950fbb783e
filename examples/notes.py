"""Notes in SQLite, with full-text search.

    arbormcp call examples/notes.py add_note title=Milk body="Buy oat milk"
    arbormcp call examples/notes.py search_notes query=oat

The notes are kept in the file that NOTES_DB names, by default notes.db.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from arbormcp import Context, NotFound, Server, ToolAnnotations, ToolError

Notes = Context[sqlite3.Connection]
NoteId = Annotated[int, Meta(ge=1, le=2**53)]


@dataclass
class Note:
    id: int
    title: str
    body: str


@contextmanager
def database(server: Server) -> Iterator[sqlite3.Connection]:
    with closing(
        sqlite3.connect(os.environ.get("NOTES_DB") or "notes.db", isolation_level=None)
    ) as db:
        db.execute("CREATE VIRTUAL TABLE IF NOT EXISTS notes USING fts5(title, body)")
        yield db


# One thread, because a sqlite3 connection belongs to the thread that opened it.
server = Server("notes", "1.0.0", lifespan=database, threads=1)


@server.tool(annotations=ToolAnnotations.MUTABLE_WRITE)
def add_note(title: str, ctx: Notes, body: str = "") -> Note:
    """Save a note.

    Args:
        title: A short heading.
        body: The text of the note.
    """
    id = ctx.state.execute("INSERT INTO notes VALUES (?, ?)", (title, body)).lastrowid
    assert id is not None
    return Note(id, title, body)


@server.tool(annotations=ToolAnnotations.READ_ONLY)
def search_notes(
    query: str, ctx: Notes, limit: Annotated[int, Meta(ge=1, le=100)] = 10
) -> list[Note]:
    """Find the notes that hold all the words of the query, best match first."""
    # Quoted, so that the words stay words and are never read as search syntax.
    words = " ".join(
        '"' + word.replace('"', '""') + '"' for word in query.replace("\0", " ").split()
    )
    if not words:
        raise ToolError("Give at least one word to search for.")
    sql = (
        "SELECT rowid, title, body FROM notes WHERE notes MATCH ? ORDER BY rank LIMIT ?"
    )
    return [Note(*row) for row in ctx.state.execute(sql, (words, limit))]


@server.tool(annotations=ToolAnnotations.DESTRUCTIVE)
def delete_note(id: NoteId, ctx: Notes) -> str:
    """Delete a note, after asking the user where the client can."""
    row = ctx.state.execute("SELECT title FROM notes WHERE rowid = ?", (id,)).fetchone()
    if row is None:
        raise ToolError(f"There is no note {id}.")
    if ctx.supports("elicitation"):
        ctx.block_on(ctx.elicit(f"Delete the note {row[0]!r}?"))
    ctx.state.execute("DELETE FROM notes WHERE rowid = ?", (id,))
    return f"Deleted note {id}."


@server.resource("note://{id}")
def note(id: NoteId, ctx: Notes) -> Note:
    """One note."""
    row = ctx.state.execute(
        "SELECT rowid, title, body FROM notes WHERE rowid = ?", (id,)
    ).fetchone()
    if row is None:
        raise NotFound(f"There is no note {id}.")
    return Note(*row)


@server.prompt
def summarize(topic: str, ctx: Notes) -> str:
    """Summarize the notes on a topic."""
    found = "\n\n".join(
        f"## {note.title}\n{note.body}" for note in search_notes(topic, ctx)
    )
    return f"Summarize my notes on {topic}:\n\n{found or '(There are none.)'}"


if __name__ == "__main__":
    server.run()
