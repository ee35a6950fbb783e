"""One message on its way through the engine, and the client that sent it."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import anyio
from msgspec import Struct

from arbormcp._declare.definitions import Definition
from arbormcp._wire.errors import FORBIDDEN, INVALID_REQUEST, Refusal, RPCError
from arbormcp._wire.headers import Headers
from arbormcp._wire.params import NO_META, Feature
from arbormcp._wire.principal import Principal
from arbormcp._wire.revisions import NEWEST, Revision

if TYPE_CHECKING:
    from arbormcp._core.engine.engine import Engine
    from arbormcp._extensions.tasks import Task
    from arbormcp._native import Frame

    from .questions import Questions


class Session(Struct, frozen=True):
    """What `initialize` settled."""

    key: str
    revision: Revision
    features: frozenset[Feature]
    expires: float = math.inf


class Peer:
    """A client as its transport presents it. As it stands: a trusted local one that only takes replies."""

    key: str | None = (
        None  # the space in which its request ids are unique, if it can refer to them later
    )
    session: Session | None = None
    principal: Principal | None = None
    remote = (
        False  # over HTTP: untrusted, and its next message may reach another worker
    )
    streams = False  # takes messages before the reply
    departed = False  # will send nothing more
    raw_headers: Headers | None = None
    claims_stateless = False
    presumed: Revision | None = None  # for a request with neither `_meta` nor a session

    @property
    def revision(self) -> Revision | None:
        """What a message without `_meta` speaks."""
        return self.presumed if self.session is None else self.session.revision

    @property
    def owner(self) -> str:
        return "" if self.principal is None else self.principal.id

    @property
    def headers(self) -> Mapping[str, str]:
        return MappingProxyType({})

    async def send(self, message: bytes) -> None:
        """Deliver a notification or request. Waits while the client is behind."""

    def on_masked_error(self, error: BaseException) -> None:
        """Sees each exception that is masked. Only the test client looks."""

    def permits(self, definition: Definition) -> bool:
        if not definition.scopes:
            return True
        if self.principal is None:
            return not self.remote
        return self.principal.unrestricted or definition.scopes.issubset(
            self.principal.scopes
        )

    def authorize(self, definition: Definition) -> None:
        if not self.permits(definition):
            scopes = sorted(definition.scopes)
            raise Refusal(
                FORBIDDEN,
                f"This needs the scopes: {' '.join(scopes)}.",
                {"requiredScopes": scopes},
            )


class Call:
    # Defaults live on the class, so that a plain call pays only for what it sets.
    name = ""
    revision = NEWEST
    meta = NO_META
    accepted = False  # its era and version have been checked
    result: bytes | dict[str, Any] | None = None
    error: RPCError | None = None
    timeout = math.inf
    scope: anyio.CancelScope | None = None  # set once the call first waits
    muted = False  # the client cancelled, or has its reply: nothing more may be sent
    interruption: RPCError | None = None
    inputs: "Questions | None" = None
    task: "Task | None" = None
    progress = -math.inf
    progress_sent_at = -math.inf

    def __init__(self, engine: "Engine", peer: Peer, frame: "Frame") -> None:
        self.engine = engine
        self.peer = peer
        self.kind: int
        self.id: int | str
        self.body: Any
        self.kind, self.id, self.method, self.body = frame

    @property
    def session(self) -> Session | None:
        return None if self.revision.stateless else self.peer.session

    def require_session(self) -> Session:
        if self.session is None:
            raise RPCError(
                INVALID_REQUEST,
                f"{self.method} needs a session. Send the Mcp-Session-Id header.",
            )
        return self.session

    def supports(self, feature: Feature) -> bool:
        if self.meta.capabilities is not None:
            return feature in self.meta.capabilities.features()
        return (
            self.session is not None
            and self.peer.streams
            and feature in self.session.features
        )

    def allow(self, seconds: float) -> None:
        """Restart the clock. No timer exists until the call first waits."""
        self.timeout = seconds
        if self.scope is not None:
            self.scope.deadline = anyio.current_time() + seconds

    def cancel(self, reply: RPCError | None = None) -> None:
        """Stop a waiting call. The client gets `reply`, or nothing."""
        self.interruption = reply
        self.muted = self.muted or reply is None
        if self.scope is not None:
            self.scope.cancel()

    async def send(self, message: bytes) -> None:
        if not self.muted and self.peer.streams:
            await self.peer.send(message)
