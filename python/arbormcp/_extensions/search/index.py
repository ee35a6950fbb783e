"""Ranks tools against a query, with BM25 from SQLite's FTS5."""

import re
import sqlite3
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from heapq import nlargest
from typing import Any

from arbormcp._declare.definitions import Tool
from arbormcp._wire.revisions import NEWEST

from .words import meanings_of, words_of

MAX_QUERY_WORDS = 64
REMEMBERED_WORDS = 512
# A word that so many new tools have is scored at once, and no later query waits.
COMMON = 100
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
        # The words that cost most to score are those that most queries share.
        self._matches = lru_cache(REMEMBERED_WORDS)(partial(_matches, self._database))

    def __del__(self) -> None:
        self._database.close()

    def search(self, tools: Sequence[Tool], query: str, limit: int) -> list[Tool]:
        """Those of `tools` that fit best, best first. An exact name always leads."""
        self._learn(tools)
        scores, rows = self._scores(query), self._rows
        name = query.strip().lower()
        named = []
        matching = []
        for tool in tools:
            if tool.name.lower() == name:
                named.append(tool)
            elif scores[rows[tool]]:
                matching.append(tool)
        best = nlargest(limit, matching, key=lambda tool: scores[rows[tool]])
        return (named + best)[:limit]

    def _scores(self, query: str) -> list[float]:
        """For each row. BM25 is a sum over the words of the query."""
        scores = [0.0] * len(self._rows)
        for table, (weight, read) in _TABLES.items():
            for word in list(dict.fromkeys(read(query)))[:MAX_QUERY_WORDS]:
                for row, score in zip(*self._matches(table, word), strict=True):
                    scores[row] += weight * score
        return scores

    def _learn(self, tools: Sequence[Tool]) -> None:
        unknown = [tool for tool in tools if tool not in self._rows]
        if not unknown:
            return
        self._matches.cache_clear()
        counts: Counter[tuple[str, str]] = Counter()
        with self._database:
            if len(self._rows) + len(unknown) > len(tools) + MAX_SPARE_TOOLS:
                self._forget()
                unknown = list(tools)
            for tool in unknown:
                counts.update(self._add(tool))
        for (table, word), count in counts.most_common(REMEMBERED_WORDS // 2):
            if count >= COMMON:
                self._matches(table, word)

    def _forget(self) -> None:
        self._rows.clear()
        for table in _TABLES:
            self._database.execute(
                f"INSERT INTO {table}({table}) VALUES ('delete-all')"
            )

    def _add(self, tool: Tool) -> set[tuple[str, str]]:
        """Gives each of its words, with the table that has it."""
        added: set[tuple[str, str]] = set()
        texts = _texts(tool)
        row = self._rows.setdefault(tool, len(self._rows))
        for table, (_, read) in _TABLES.items():
            words = read(texts[table])
            insert = f"INSERT INTO {table}(rowid, words) VALUES (?, ?)"
            self._database.execute(insert, [row, " ".join(words)])
            added.update((table, word) for word in words)
        return added


def _matches(
    database: sqlite3.Connection, table: str, word: str
) -> tuple[Sequence[int], Sequence[float]]:
    """The rows that have the word, and the score of each."""
    rows, scores = array("i"), array("d")
    select = f"SELECT rowid, -bm25({table}) FROM {table}(?)"
    for row, score in database.execute(select, [f'"{word}"']):
        rows.append(row)
        scores.append(score)
    return rows, scores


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
