"""What a config file says, whatever its layout, with its variables filled in.

Two descriptions are equal if the files mean the same.
"""

from typing import Any

from msgspec import Struct

from arbormcp._support.patterns import Pattern


class PluginEntry(Struct, frozen=True):
    """An item of `plugins`."""

    use: str
    config: dict[str, Any] | None = None


class ListEntry(Struct, frozen=True):
    """An item of `lists`."""

    id: str
    items: list[Any]
    title: str | None = None


class ToolRules(Struct, frozen=True):
    """What a host's file says of one server's tools, which the server may not have.

    Attributes:
        allowed: The names of the only tools to serve. None is all of them.
        denied: Patterns of tools to leave out.
        need_approval: Patterns of tools for which the host must ask the user first. The
            host in front of us does not know that, so they are left out too.
    """

    allowed: frozenset[str] | None = None
    denied: tuple[Pattern, ...] = ()
    need_approval: tuple[Pattern, ...] = ()

    def permits(self, tool: str) -> bool:
        if self.allowed is not None and tool not in self.allowed:
            return False
        return not any(one.matches([tool]) for one in self.denied + self.need_approval)


class Command(Struct, frozen=True):
    """A server that runs as a child process."""

    words: list[str]
    env: dict[str, str]
    cwd: str

    def __repr__(self) -> str:
        return "<Command>"  # It holds secrets.


class Address(Struct, frozen=True):
    """A server at a URL.

    Attributes:
        headers_helper: A shell command that prints further headers, and its folder.
        sign_in: The arguments of a `BrowserLogin`, or None for no sign-in.
    """

    url: str
    headers: dict[str, str]
    headers_helper: tuple[str, str] | None = None
    sign_in: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return "<Address>"  # It holds secrets.


class ServerEntry(Struct, frozen=True, kw_only=True):
    """A server to mount. What follows `tools` are options of `mount` or `Remote`."""

    key: str  # as the file has it
    target: Command | Address
    tools: ToolRules = ToolRules()
    include: list[str] | None = None
    exclude: list[str] = []
    scopes: list[str] = []
    required: bool = False
    concurrency: int | None = None


class Config(Struct, frozen=True, kw_only=True):
    """A whole file.

    Attributes:
        servers: By namespace.
        unfilled: For each server that is left out for want of a variable, the reason.
        warnings: Anything else that was passed over.
    """

    name: str
    version: str = "0.0.0"
    plugins: list[PluginEntry] = []
    lists: list[ListEntry] = []
    servers: dict[str, ServerEntry] = {}
    unfilled: list[str] = []
    warnings: list[str] = []
