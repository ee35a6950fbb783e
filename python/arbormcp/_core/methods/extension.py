"""What a feature gives the core: an `Extension`, and perhaps a `Source`.

What the core gives it in return is in `server_run.py`, and `_server/extensions.py`
says when each one is installed. Subclass them, and override only what you need.
"""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NamedTuple

import msgspec

from arbormcp._core.call.call import Call, Detacher, FallbackAsker
from arbormcp._core.call.peer import Peer
from arbormcp._declare.definitions import Definition, Kind
from arbormcp._support.patterns import Pattern
from arbormcp._wire.messages import Result
from arbormcp._wire.params import Params
from arbormcp._wire.revisions import Revision

Serve = Callable[[Call, Any], Awaitable[Result]]
"""Serves a request, given its call and its decoded params."""

Wrapper = Callable[[Serve, Call, Any], Awaitable[Result]]
"""The same, given first whatever served the method before."""

# ASGI's own.
Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]


class MethodHandler(msgspec.Struct, frozen=True):
    """What serves one JSON-RPC method, and which revisions have the method."""

    serve: Serve
    decode: Callable[[bytes], Params]
    stateless: bool  # It exists from 2026-07-28.
    legacy: bool  # It exists before that.
    early: bool  # Answered on a pipe that has sent neither `_meta` nor `initialize`.
    any_size: bool  # Its result wraps one that has been measured already.


def method_handler(
    serve: Serve,
    shape: type[Params] = Params,
    *,
    stateless: bool = True,
    legacy: bool = True,
    early: bool = False,
    any_size: bool = False,
) -> MethodHandler:
    """A handler whose params are decoded as `shape`."""
    decode = msgspec.json.Decoder(shape).decode
    return MethodHandler(serve, decode, stateless, legacy, early, any_size)


class Page(NamedTuple):
    """Encoded entries of a listing, and where the source's next page begins."""

    entries: list[bytes]
    next_cursor: str | None


class Source:
    """Definitions and entries that are not known in advance.

    Those that are belong in the registry, where a call costs one lookup.
    """

    watches = False
    """Whether it overrides `watch`."""

    def is_complete(self) -> bool:
        """False while tools that it is sure to bring have yet to arrive."""
        return True

    def may_bring(self, pattern: Pattern) -> bool:
        """Whether a tool that has yet to arrive could match a pattern of MCP_TOOLS."""
        return not self.is_complete()

    async def refresh(self, call: Call, kind: Kind) -> None:
        """Bring the registry up to date, before a listing."""

    async def find(self, call: Call, kind: Kind, key: str) -> Definition | None:
        """Asked if the registry shows this caller none. A resource's key is its URI."""
        return None

    async def definitions(self, call: Call, kind: Kind) -> Sequence[Definition]:
        """Those that only this caller has. They are listed after the registry's."""
        return ()

    def has_pages(self, kind: Kind) -> bool:
        """Whether entries of its own follow the definitions in this listing."""
        return False

    async def page(self, call: Call, kind: Kind, cursor: str | None) -> Page:
        """Those entries, as far as this caller may see them."""
        return Page([], None)

    async def watch(
        self, call: Call, uris: Sequence[str], tell: Callable[[str], None]
    ) -> Callable[[], None]:
        """A stream of this worker listens to `uris`, until the result is called.

        `tell(uri)` sends an update to that stream alone. A `Refusal` refuses them.
        """
        raise NotImplementedError

    def server_of(self, definition: Definition) -> str | None:
        """The name of the other server that runs this definition, if it knows one."""
        return None

    def servers_up(self) -> Mapping[str, bool]:
        """By name, whether each of those servers can take a call."""
        return {}

    async def instructions(self, call: Call) -> str | None:
        """What to tell the model, if the server has no instructions of its own."""
        return None


class HTTPRoute(NamedTuple):
    """An ASGI application at one path, which is also told who is calling."""

    serve: Callable[[Peer, Scope, Receive, Send], Awaitable[None]]
    public: bool
    guarded: bool = True  # By the Host and Origin checks.


class Extension:
    """One optional feature in one run of a server.

    It is built from the `ServerRun`, perhaps before there is an event loop, and must
    start nothing then. The engine reads these attributes once, when it is built.
    """

    methods: Mapping[str, MethodHandler] = {}
    """The JSON-RPC methods that it adds."""
    wrappers: Mapping[str, Wrapper] = {}
    """By method: what it does around a handler that exists already."""
    topics: Mapping[str, Callable[..., object]] = {}
    """By topic: its handlers of what any worker sends with `ServerRun.broadcast`."""
    sources: Sequence[Source] = ()
    detacher: Detacher | None = None
    fallback_asker: FallbackAsker | None = None

    # For an extension that overrides `running`.
    name = "An extension"  # The subject of "... failed to start".
    stop_timeout: float | None = None  # In place of MCP_CLEANUP_TIMEOUT.

    def running(self) -> AbstractAsyncContextManager[object]:
        """Held open, in a task of its own, for as long as the server serves.

        It is entered after the lifespan and the plugins' `on_init`, and left before
        they stop. Not for an extension that a definition can bring at run time.
        """
        return nullcontext()

    async def on_serving(self) -> None:
        """Awaited before the first request, once `ServerRun.spawn` works.

        Raises `StartupError`. Not for an extension that arrives at run time.
        """

    async def resync(self) -> None:
        """The store has connected, so broadcasts and records may have been lost."""

    async def why_unready(self) -> str | None:
        """A sentence that makes `/readyz` fail. Anyone can ask, and can read it."""
        return None

    def capabilities(self, revision: Revision) -> Mapping[str, Any]:
        """Its entries in the server's `capabilities.extensions`."""
        return {}

    def check(self, definition: Definition) -> None:
        """Raise DefinitionError if it clashes. Asked at start, and of new ones."""

    def lists(self, definition: Definition) -> bool:
        """False keeps a definition out of listings. It can still be called."""
        return True

    def listed_beside(
        self, call: Call, own: Sequence[Definition]
    ) -> Sequence[Definition]:
        """What it adds to a listing that has these definitions of a caller's own."""
        return ()

    def http_route(self, method: str, path: str) -> HTTPRoute | None:
        """Asked for each HTTP request that is not for the MCP endpoint."""
        return None
