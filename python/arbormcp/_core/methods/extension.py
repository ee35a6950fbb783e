"""The two ways in which a feature joins the core. Subclass what you need."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import msgspec

from arbormcp._core.call.call import Call, Detacher
from arbormcp._core.call.peer import Peer
from arbormcp._declare.definitions import Definition, Kind
from arbormcp._wire.messages import Result
from arbormcp._wire.params import Params
from arbormcp._wire.revisions import Revision

Serve = Callable[[Call, Any], Awaitable[Result]]


class Route(msgspec.Struct, frozen=True):
    serve: Serve
    decode: Callable[[bytes], Params]
    stateless: bool
    legacy: bool
    early: bool  # Answered on a pipe that has sent neither `_meta` nor `initialize`.
    any_size: bool  # Its result wraps one that has been measured already.


def route(
    serve: Serve,
    shape: type[Params] = Params,
    *,
    stateless: bool = True,
    legacy: bool = True,
    early: bool = False,
    any_size: bool = False,
) -> Route:
    """A route whose params are decoded as `shape`."""
    decode = msgspec.json.Decoder(shape).decode
    return Route(serve, decode, stateless, legacy, early, any_size)


Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]


class Page(NamedTuple):
    """Encoded entries of a listing, and where the source's next page begins."""

    entries: list[bytes]
    next_cursor: str | None


class Source:
    """Definitions and entries that are not known in advance.

    Those that are belong in the registry, where a call costs one lookup.
    """

    def is_complete(self) -> bool:
        """False while it may yet add to the registry what a setting names."""
        return True

    async def refresh(self, call: Call, kind: Kind) -> None:
        """Bring the registry up to date, before a listing."""

    async def find(self, call: Call, kind: Kind, key: str) -> Definition | None:
        """Asked after a miss in the registry. A resource's key is its URI."""
        return None

    def has_pages(self, kind: Kind) -> bool:
        """Whether entries of its own follow the registry's in this listing."""
        return False

    async def page(self, call: Call, kind: Kind, cursor: str | None) -> Page:
        """Those entries, as far as this caller may see them."""
        return Page([], None)


class HTTPRoute(NamedTuple):
    """An ASGI application at one path, which is also told who is calling."""

    serve: Callable[[Peer, Scope, Receive, Send], Awaitable[None]]
    public: bool
    guarded: bool = True  # By the Host and Origin checks.


class Extension:
    """One optional feature in one run. It is built from the run's `Engine`."""

    routes: Mapping[str, Route] = {}  # These replace any that the methods had.
    sources: Sequence[Source] = ()
    detacher: Detacher | None = None

    def capabilities(self, revision: Revision) -> Mapping[str, Any]:
        """Its entries in the server's `capabilities.extensions`."""
        return {}

    def check(self, definition: Definition) -> None:
        """Raise DefinitionError if it clashes. Asked at start, and of new ones."""

    def lists(self, definition: Definition) -> bool:
        """False keeps a definition out of listings. It can still be called."""
        return True

    def http_route(self, method: str, path: str) -> HTTPRoute | None:
        """Asked for each HTTP request that is not for the MCP endpoint."""
        return None
