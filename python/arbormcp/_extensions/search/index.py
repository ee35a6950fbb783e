"""Ranks tools against a query, with BM25 from SQLite's FTS5."""

import re
import sqlite3
from collections.abc import Sequence
from typing import Any

from arbormcp._declare.definitions import Tool
from arbormcp._wire.revisions import NEWEST

from .words import meanings_of, words_of

MAX_QUERY_WORDS = 64
# How much of a tool's description, and of its parameters, is read.
MAX_TEXT = 4_000
# Tools that the caller does not have (another's, or removed) before a fresh start.
MAX_SPARE_TOOLS = 20_000

# Two tables, each with its weight and its way to read text. FTS5 discounts a match by
# the length of its whole row, so in one table a long description would bury the name.
_TABLES = {"headings": (1.0, meanings_of), "details": (0.3, words_of)}

_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s")


class Index:
    """The words of every tool that a caller has searched. For one thread at a time."""

    def __init__(self) -> None:
        self._rows: dict[Tool, int] = {}
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        for table in _TABLES:
            self._database.execute(
                f"CREATE VIRTUAL TABLE {table} USING "
                "fts5(words, content='', tokenize='porter unicode61')"
            )

    def __del__(self) -> None:
        self._database.close()

    def search(self, tools: Sequence[Tool], query: str, limit: int) -> list[Tool]:
        """Those of `tools` that fit best, best first. An exact name always leads."""
        self._learn(tools)
        scores = self._scores(query)
        name = query.strip().lower()
        named = []
        matching = []
        for tool in tools:
            if tool.name.lower() == name:
                named.append(tool)
            elif self._rows[tool] in scores:
                matching.append(tool)
        matching.sort(key=lambda tool: scores[self._rows[tool]], reverse=True)
        return (named + matching)[:limit]

    def _scores(self, query: str) -> dict[int, float]:
        scores: dict[int, float] = {}
        for table, (weight, read) in _TABLES.items():
            words = list(dict.fromkeys(read(query)))[:MAX_QUERY_WORDS]
            if not words:
                continue
            any_word = " OR ".join(f'"{word}"' for word in words)
            select = f"SELECT rowid, -bm25({table}) FROM {table}(?)"
            for row, score in self._database.execute(select, [any_word]):
                scores[row] = scores.get(row, 0) + weight * score
        return scores

    def _learn(self, tools: Sequence[Tool]) -> None:
        unknown = [tool for tool in tools if tool not in self._rows]
        if not unknown:
            return
        with self._database:
            if len(self._rows) + len(unknown) > len(tools) + MAX_SPARE_TOOLS:
                self._forget()
                unknown = list(tools)
            for tool in unknown:
                self._add(tool)

    def _forget(self) -> None:
        self._rows.clear()
        for table in _TABLES:
            self._database.execute(
                f"INSERT INTO {table}({table}) VALUES ('delete-all')"
            )

    def _add(self, tool: Tool) -> None:
        texts = _texts(tool)
        row = self._rows.setdefault(tool, len(self._rows))
        for table, (_, read) in _TABLES.items():
            self._database.execute(
                f"INSERT INTO {table}(rowid, words) VALUES (?, ?)",
                [row, " ".join(read(texts[table]))],
            )


def _texts(tool: Tool) -> dict[str, str]:
    """What each table holds of a tool."""
    info = tool.info(NEWEST)
    description = (info.description or "").strip()[:MAX_TEXT]
    summary = _SENTENCE_END.split(description, maxsplit=1)[0]
    heading = [info.name, summary]
    if info.title and info.title not in summary:
        heading.append(info.title)
    parameters = _parameters(info.input_schema)[:MAX_TEXT]
    details = [*heading, description, parameters]
    return {"headings": " ".join(heading), "details": " ".join(details)}


def _parameters(schema: dict[str, Any]) -> str:
    """Another server's schema may be malformed, and must not fail every search."""
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return ""
    texts = []
    for name, parameter in properties.items():
        texts.append(name)
        if isinstance(parameter, dict):  # A schema can also be `true`.
            texts.append(str(parameter.get("description") or ""))
            texts.append(str(parameter.get("enum") or ""))
    return " ".join(texts)
