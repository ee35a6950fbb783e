"""Requests, and what their replies must hold."""

from dataclasses import dataclass
from typing import Any

import msgspec

MODERN, LEGACY = "2026-07-28", "2025-11-25"
META = {
    "io.modelcontextprotocol/protocolVersion": MODERN,
    "io.modelcontextprotocol/clientCapabilities": {},
}
INITIALIZE = msgspec.json.encode(
    {
        "jsonrpc": "2.0",
        "id": 0,
        "method": "initialize",
        "params": {
            "protocolVersion": LEGACY,
            "capabilities": {},
            "clientInfo": {"name": "b", "version": "1"},
        },
    }
)
INITIALIZED = b'{"jsonrpc":"2.0","method":"notifications/initialized"}'


def line(method, params, era):
    meta = {"_meta": META} if era == MODERN else {}
    parts = method.encode(), msgspec.json.encode(params | meta)
    return b'{"jsonrpc":"2.0","id":%%d,"method":"%s","params":%s}\n' % parts


@dataclass
class Call:
    """A call of `tool`; with no tool, a listing of `expected` tools."""

    tool: str | None
    arguments: dict | None
    expected: Any

    @property
    def method(self):
        return "tools/call" if self.tool else "tools/list"

    def template(self, era=MODERN):
        """The request as a line, with `%d` for its id."""
        params = {"name": self.tool, "arguments": self.arguments} if self.tool else {}
        return line(self.method, params, era)

    def check(self, result):
        if not self.tool:
            assert (
                len({tool["name"] for tool in result["tools"] if tool["inputSchema"]})
                == self.expected
            )
            return
        assert not result.get("isError"), result
        text = result["content"][0]["text"]
        if isinstance(self.expected, str):
            assert text == self.expected
        else:
            assert text and result["structuredContent"] in (
                self.expected,
                {"result": self.expected},
            ), result


@dataclass
class Read:
    """A read of the resource at `uri`, which holds `text`."""

    uri: str
    text: str

    def template(self, era=MODERN):
        return line("resources/read", {"uri": self.uri}, era)

    def check(self, result):
        [contents] = result["contents"]
        assert (contents["uri"], contents["text"]) == (self.uri, self.text), result


def search(text, limit):
    tags = ["red", "large"]
    records = [
        {"id": n, "title": f"{text} {n}", "score": n + 0.5, "tags": tags}
        for n in range(limit)
    ]
    return Call(
        "search", {"query": {"text": text, "tags": tags, "limit": limit}}, records
    )


def sleep(seconds):
    return Call("sleep", {"seconds": seconds}, "awake")


def added_by(tool):
    return [Call(tool, {"a": n, "b": 2}, n + 2) for n in range(67)]


def listing(tools):
    return Call(None, None, tools)


# A request's id picks its call from the list, so a misdelivered reply is noticed.
ADD = added_by("add")
ADD_SYNC = added_by("add_sync")
SEARCH = [search(f"walnut desk {n}", 50) for n in range(7)]
FETCH = [Call("fetch", {"item": n}, n) for n in range(67)]
READ_FIXED = [Read("notes://index", "all notes")]
READ_TEMPLATE = [Read(f"notes://note/{n}", f"note {n}") for n in range(67)]
MEGABYTE = Call("text", {"size": 1_000_000}, "x" * 1_000_000)
