"""One message on its way through the engine, and what the run lends to it."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct
from msgspec.json import encode

from arbormcp._declare.definitions import CacheScope, Definition, Tool
from arbormcp._declare.node import RunState, ServerNode
from arbormcp._loops.loop import Shield
from arbormcp._store.store import Store
from arbormcp._support.settings import Limits
from arbormcp._threads.pool import Threads
from arbormcp._wire.errors import CAPABILITY_REQUIRED, INVALID_REQUEST, RPCError
from arbormcp._wire.messages import Result
from arbormcp._wire.params import (
    DECLARATIONS,
    NO_META,
    PREFIX,
    Feature,
    Params,
    Resumable,
)
from arbormcp._wire.revisions import NEWEST

from .alarm import Alarm
from .peer import Peer, Session
from .questions import Questions
from .sessions import Sessions

if TYPE_CHECKING:
    from arbormcp._native import Frame


class Options(Struct, frozen=True, kw_only=True, dict=True):
    """What the engine needs to know of its server."""

    name: str
    version: str
    title: str | None
    instructions: str | None
    icons: tuple[dict[str, Any], ...] | None
    repair: bool
    ignored_arguments: frozenset[str]
    cache_ttl: float
    cache_scope: CacheScope
    description: str | None = None
    website_url: str | None = None
    max_tokens: int | None = None
    confirm_destructive: bool = False

    @cached_property
    def meta(self) -> dict[str, Any]:
        """What the `_meta` of every stateless result holds."""
        return {PREFIX + "serverInfo": {"name": self.name, "version": self.version}}

    @cached_property
    def stamp_in_meta(self) -> bytes:
        """As `stamp`, for the last two braces of a result that ends with `_meta`."""
        return b',%b,"resultType":"complete"}' % encode(self.meta)[1:]

    @cached_property
    def stamp(self) -> bytes:
        """What takes the place of the last brace of an encoded stateless result."""
        return b',"resultType":"complete","_meta":%b}' % encode(self.meta)


class Asker(Protocol):
    """One way to get the answers to a call's open questions."""

    async def ask(self, call: "Call", params: Resumable) -> None:
        """Record the answers, or raise InterimResult."""


class Resumer(Asker, Protocol):
    """An `Asker` whose answers come with a later request."""

    def resume(self, call: "Call", params: Resumable) -> None:
        """Record the answers that `params` brings."""


class Detacher(Protocol):
    """Lets a call go on after its request has been answered."""

    def can_start(self, call: "Call") -> bool: ...

    def wants(self, call: "Call", tool: Tool) -> bool:
        """Whether to detach at once. Raises if the tool can run in no other way."""

    async def start(self, call: "Call") -> dict[str, Any]:
        """Detach, and give the result with which the request is answered."""


@dataclass(kw_only=True, eq=False, repr=False)
class Services:
    """What every call of one run shares."""

    options: Options
    limits: Limits
    node: ServerNode
    state: RunState
    threads: Threads
    store: Store
    sessions: Sessions
    stateless_asker: Resumer
    session_asker: Asker
    admit: Callable[["Call"], None]  # Counts a call as in flight, or refuses it.
    detacher: Detacher | None = None
    # With telemetry: writes the current span into the `_meta` of an outgoing request.
    inject_trace: Callable[[dict[str, Any]], None] | None = None


Deliver = Callable[["Call", bytes | None], None]


class Call:
    """Defaults live on the class, so that a plain call pays only for what it sets."""

    # What the request turns out to be.
    name = ""
    revision = NEWEST
    meta = NO_META
    params = Params()
    definition: Definition | None = None
    is_mcp = True  # A plain HTTP request has no `_meta`, and passes no middleware.
    deliberate: tuple[type[Exception], ...] = ()  # Not masked, beside arbormcp's own.
    accepted = False  # Its era and version have been checked.

    # How it ends.
    result: Result | None = None
    error: RPCError | None = None
    muted = False  # The client cancelled, or has its reply: nothing more may be sent.
    stopped = False  # Its task has been told to end.
    timed_out = False
    interruption: RPCError | None = None  # The reply to a call that was stopped.

    # Kept by `InFlight`.
    alarm: Alarm
    task: Any = None
    deliver: Deliver | None = None
    holds = 0
    admitted = False
    timeout = math.inf
    deadline = math.inf
    answer_by = math.inf
    cleanup: Shield | None = None  # Set while its providers are being closed.

    # Kept for `Context`.
    arguments: dict[str, Any] | None = None
    questions: Questions | None = None
    asker: Asker | None = None  # In place of the one that its revision has.
    detached = False
    pauses = 0
    progress = -math.inf
    next_progress_at = -math.inf
    next_log_at = -math.inf
    dropped_logs = False

    def __init__(self, services: Services, peer: Peer, frame: "Frame") -> None:
        self.services = services
        self.peer = peer
        self.kind: int
        self.id: int | str
        self.body: Any
        self.kind, self.id, self.method, self.body = frame

    @property
    def session(self) -> Session | None:
        if self.revision.stateless:
            return None
        return self.peer.session

    def require_session(self) -> Session:
        if self.session is None:
            message = f"{self.method} needs a session. Send the Mcp-Session-Id header."
            raise RPCError(INVALID_REQUEST, message)
        return self.session

    def features(self) -> frozenset[Feature]:
        """The ways in which this client can be asked."""
        if self.meta.capabilities is not None:
            return self.meta.capabilities.features()
        if self.session is None or not self.peer.streams:
            return frozenset()
        return self.session.features

    def supports(self, feature: Feature) -> bool:
        return feature in self.features()

    def require(self, feature: Feature) -> None:
        """Raise the error that asks for a capability, unless the client has it."""
        if self.supports(feature):
            return
        message = f"This needs a client that supports {feature}."
        can_be_asked = self.session is not None and self.peer.streams
        if not self.revision.stateless and not can_be_asked:
            message += (
                " Before 2026-07-28 that takes a session, "
                "and a client that accepts an event stream."
            )
        needed = {"requiredCapabilities": DECLARATIONS[feature]}
        raise RPCError(CAPABILITY_REQUIRED, message, needed)

    def open_questions(self) -> Questions:
        """The call's questions. Most calls have none, and no record of them."""
        if self.questions is None:
            self.questions = Questions()
        return self.questions

    def aside(self) -> "Call":
        """A stand-in with questions of its own, which do not unwind the handler."""
        aside = copy.copy(self)
        aside.questions = None
        return aside

    def allow(self, seconds: float) -> None:
        """Restart the clock."""
        alarm = self.alarm
        self.timeout = seconds
        self.deadline = alarm.loop.now() + seconds
        if self.deadline < alarm.time:  # Rare, since most calls have one time-out.
            alarm.ring_by(self.deadline)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock while the client is asked, and restart it afterwards."""
        self.pauses += 1
        self.deadline = math.inf
        try:
            yield
        finally:
            self.pauses -= 1
            if not self.pauses:
                self.allow(self.timeout)

    async def send(self, message: bytes) -> None:
        if not self.muted and self.peer.streams:
            await self.peer.send(message)
