"""What a config file says, whatever its layout, with its variables filled in.

Two descriptions are equal if the files mean the same. A description is plain data, so
that one worker can hand it to another.
"""

from typing import Any, NamedTuple

from msgspec import Struct

from arbormcp._support.patterns import Pattern
from arbormcp._wire.messages import Json

from .layout import ListEntry, MountOptions, PluginEntry


class _HoldsSecrets(Struct, frozen=True):
    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class CallerVariable(NamedTuple):
    """`${caller:NAME}`."""

    name: str


class CallerText(_HoldsSecrets, frozen=True):
    """A text that can be finished only when the caller is known."""

    parts: tuple[str | CallerVariable, ...]

    def names(self) -> list[str]:
        return [one.name for one in self.parts if isinstance(one, CallerVariable)]


Text = str | CallerText


class ToolRules(Struct, frozen=True):
    """What a host's file says of one server's tools, which the server may not have.

    Attributes:
        allowed: The names of the only tools to serve. None is all of them.
        denied: Patterns of tools to leave out.
        need_approval: Patterns of tools for which the host must ask the user first. The
            host in front of us does not know that, so we ask.
    """

    allowed: frozenset[str] | None = None
    denied: tuple[Pattern, ...] = ()
    need_approval: tuple[Pattern, ...] = ()

    def permits(self, tool: str) -> bool:
        if self.allowed is not None and tool not in self.allowed:
            return False
        return not any(one.matches([tool]) for one in self.denied)

    def confirms(self, tool: str) -> bool:
        return any(one.matches([tool]) for one in self.need_approval)


class Command(_HoldsSecrets, frozen=True):
    """A server that runs as a child process."""

    words: list[Text]
    env: dict[str, Text]
    cwd: Text


class SignIn(_HoldsSecrets, frozen=True):
    """A `CallerLogin`, or else a `BrowserLogin`, and its arguments."""

    of_caller: bool
    arguments: dict[str, Any]


class Address(_HoldsSecrets, frozen=True):
    """A server at a URL.

    Attributes:
        headers_helper: A shell command that prints further headers, and its folder.
    """

    url: str
    headers: dict[str, Text]
    headers_helper: tuple[str, str] | None = None
    sign_in: SignIn | None = None


class API(_HoldsSecrets, frozen=True):
    """An HTTP API whose operations become tools.

    Attributes:
        source: A URL, or a path or a reference to an application, from `folder`.
        options: Further arguments of `from_openapi`.
    """

    source: str
    folder: str
    headers: dict[str, Text]
    credentials: dict[str, Text]
    options: dict[str, Any]


class ServerEntry(MountOptions, frozen=True, kw_only=True):
    """A server to mount.

    Attributes:
        key: How messages name its place in the file.
        approved: The content of `contract`. `_server` reads it, and `document`.
        document: The OpenAPI document of an `API`, unless that is an application.
    """

    key: str
    target: Command | Address | API
    rules: ToolRules = ToolRules()
    approved: Json | None = None
    document: Any = None


class Key(_HoldsSecrets, frozen=True):
    """An API key. With None for `scopes` it may use everything."""

    secrets: list[str]
    scopes: frozenset[str] | None
    values: dict[str, str]


class Config(_HoldsSecrets, frozen=True, kw_only=True):
    """A whole file.

    Attributes:
        servers: By namespace.
        left_out: The namespaces of the entries that are not among `servers`.
        secrets: The values to mask in logs.
        unfilled: For each server that is left out for want of a value, the reason.
        warnings: Anything else that was passed over.
    """

    name: str
    version: str = "0.0.0"
    instructions: str | None = None
    tool_search: bool = False
    plugins: list[PluginEntry] = []
    lists: list[ListEntry] = []
    servers: dict[str, ServerEntry] = {}
    keys: dict[str, Key] = {}
    left_out: frozenset[str] = frozenset()
    secrets: frozenset[str] = frozenset()
    unfilled: list[str] = []
    warnings: list[str] = []
