"""`Call`: one message on its way through the engine.

A call is one flat object that several modules write to, since a plain call cannot
afford more. Three things happen to it independently, and its flags say where each is.

Its *task* (`in_flight.py`) runs the handler. Cancelling a task takes time, and a
thread cannot be cancelled at all, so the task may go on long after the reply.

Its *reply* is sent exactly once, by whichever comes first: the task's end, or the
timer that `answer_by` sets once the call has been stopped.

    state      reached by                   what is set             the client gets
    ---------  ---------------------------  ----------------------  -----------------
    begun      InFlight.begin               deliver, holds          nothing yet
    admitted   invoke                       admitted, deadline      notifications
    asking     a question within a session  deadline is infinite    a request
    timed out  the timer, at `deadline`     stopped, timed_out      an error, soon
    shut down  InFlight.stop with an error  stopped, final_error    that error
    cancelled  InFlight.stop                stopped, is_closed      nothing more
    answered   InFlight._conclude           is_closed, no deliver   its reply
    released   the last InFlight.release    no holds

`stopped` and `is_closed` are never unset. A call leaves the limits only when it is
released, so handlers that outlast their reply still count.

Its *work* (`invoke.py`) is saved or not, whatever the reply says. `commit` tracks that,
so that no error hides saved work, and no question runs it again:

    commit      reached when
    ----------  ----------------------------------------------------------------
    none        nothing is known to be saved, or the tool is read-only
    under way   the result has passed its check, and the dependencies are closing
    uncertain   one of them has closed on success, and a later one has failed; or a
                tool with none has returned to middleware, which may yet roll back
    done        all of them have closed on success

While dependencies close, `cleanup` shields the task from a stop, and `deadline` is
that of the cleanup time-out. Where all are plain, their worker thread sets `commit`.
"""

import copy
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import Struct, field
from msgspec.json import encode

from arbormcp._declare.definitions import CacheScope, Definition, Tool
from arbormcp._declare.node import CallNext, RunState, ServerNode
from arbormcp._loops.loop import Shield
from arbormcp._loops.waiting import DeadlineTimer
from arbormcp._schema.iterators import Drained
from arbormcp._store.store import Store
from arbormcp._support.settings import Limits
from arbormcp._support.signing import random_id
from arbormcp._threads.pool import Threads
from arbormcp._wire.ambient import Tap
from arbormcp._wire.errors import CAPABILITY_REQUIRED, INVALID_REQUEST, RPCError
from arbormcp._wire.messages import Result
from arbormcp._wire.outcomes import Outcome
from arbormcp._wire.params import (
    DECLARATIONS,
    NO_META,
    PREFIX,
    Feature,
    Params,
    Resumable,
)
from arbormcp._wire.revisions import NEWEST, Revision

from .peer import Peer, Session
from .questions import Questions
from .sessions import Sessions

if TYPE_CHECKING:
    from arbormcp._native import Frame
    from arbormcp._pages.signed_in import SignedInPages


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
    has_fallback: bool = True  # It may ask a user whom the client cannot.
    is_serverless: bool = False  # The process is frozen between requests.
    workers: int = 1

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

    async def resume(self, call: "Call", params: Resumable) -> None:
        """Record the answers that `params` brings."""

    def recall_id(self, call: "Call") -> None:
        """Give its call's `log_id` to a round that was refused before `resume`."""


class FallbackAsker(Protocol):
    """Reaches the user without the client, for questions that it cannot take."""

    async def ask(self, call: "Call", keys: list[str]) -> None:
        """Record the answers to these of the open questions."""

    def offers(self, call: "Call", feature: Feature) -> bool:
        """Whether it can ask this call's user in that way."""

    def advice(self, call: "Call") -> str:
        """What would let it ask, as sentences to add to a refusal. May be empty."""

    async def rejoin(self, call: "Call") -> None:
        """`Detacher.join`, if this call of one of the `asking_tools` may be a retry."""


class Detacher(Protocol):
    """Lets a call go on after its request has been answered."""

    def can_hold(self, call: "Call") -> bool:
        """Whether `start` may be called, whatever the client supports."""

    def can_start(self, call: "Call") -> bool:
        """Whether the client itself would follow the task."""

    def wants(self, call: "Call", tool: Tool) -> bool:
        """Whether to detach at once. Raises if the tool can run in no other way."""

    async def start(self, call: "Call") -> Result:
        """Detach, or join the same call, and give the request's result.

        The handler runs again, in a new call. For a client that cannot follow a task
        this waits, for the handler's own result or until it is time to hand over.
        """

    def adopt(self, call: "Call") -> None:
        """Detach a call as it runs. Its request waits, and may be handed over."""

    async def join(self, call: "Call") -> None:
        """Raise InterimResult if the same call was adopted, and awaits collection."""

    def can_keep(self, call: "Call") -> bool:
        """Whether it runs in a task that another process could take over."""

    async def keep(self, call: "Call", carried: dict[str, Any]) -> None:
        """From here on it only follows work elsewhere, and so can run again.

        Another run finds `carried` in its questions, and calls this again once it can
        pass on a cancellation. Until then, it is not cancelled.
        """


class Background(Protocol):
    """The task in which a detached call runs."""

    timeout: float  # For a handler that has none of its own.
    is_durable: bool

    @property
    def will_run_again(self) -> bool:
        """Whether it has been stopped only so that another process can go on."""

    @property
    def checkpoint(self) -> Any: ...

    async def save_checkpoint(self, value: Any) -> None: ...

    async def report_progress(
        self, progress: float, total: float | None, message: str | None
    ) -> None: ...

    def note_failure(self, error: BaseException) -> None:
        """Sees whatever ends a run of the handler, before it is masked."""

    def waiting_for_user(
        self, notice: str, *, at_once: bool = False
    ) -> AbstractAsyncContextManager[None]:
        """While entered, a request that waits is handed over with `notice`.

        `at_once` is for a notice without which the user cannot answer.
        """


class Observer:
    """Hears of what a call's reply does not show. This one, the default, ignores it.

    Call its methods on the event loop. None of them raises or waits.
    """

    def record(
        self,
        method: str,
        outcome: Outcome,
        *,
        name: str | None = None,
        principal: str | None = None,
        client: str | None = None,
        server: str | None = None,
        id: str | None = None,
        task: Literal["started", "ended"] | None = None,
        address: str | None = None,
        detail: str | None = None,
        by_stranger: bool = False,
    ) -> None:
        """Record an event that has no `Call`, such as a sign-in or a reload.

        `method` is the feature's own word for it, and becomes a metric's label. The
        rest are the fields of `AuditRecord`, and may hold a caller's text. What anyone
        can bring about at will is `by_stranger`, and is summed if there is much of it.
        """

    def ended(self, call: "Call", seconds: float) -> None:
        """Record a call's end, if that is not the delivery of a reply."""

    def rejected(
        self, peer: Peer, scope: Mapping[str, Any], status: int, reason: str
    ) -> None:
        """The HTTP request with this ASGI scope was turned away before any call."""

    def repaired(self, call: "Call", sent: bytes, used: dict[str, Any]) -> None:
        """A tool's arguments did not fit as they were sent, and were mended."""

    def watch(self, peer: Peer) -> None:
        """A client has opened a stream that is part of no call."""

    def tap(self, server: str) -> Tap | None:
        """What to show the messages to and from a mounted server, if anything."""
        return None


Role = Literal["detacher", "fallback_asker", "signed_in_pages"]
"""A service that few calls need. What provides it is installed when one first does."""


class Services(Struct, kw_only=True, eq=False):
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
    install_for: Callable[[Role], None]
    observer: Observer = field(default_factory=Observer)
    # Those that the fallback has asked for.
    asking_tools: set[str] = field(default_factory=set)
    installed_detacher: Detacher | None = None
    installed_fallback: FallbackAsker | None = None
    _signed_in_pages: "SignedInPages | None" = None

    __repr__ = object.__repr__

    @property
    def detacher(self) -> Detacher | None:
        if self.installed_detacher is None:
            self.install_for("detacher")
        return self.installed_detacher

    @property
    def fallback_asker(self) -> FallbackAsker | None:
        if self.installed_fallback is None:
            self.install_for("fallback_asker")
        return self.installed_fallback

    @property
    def signed_in_pages(self) -> "SignedInPages":
        if self._signed_in_pages is None:
            from arbormcp._pages.signed_in import SignedInPages

            self._signed_in_pages = SignedInPages()
            self.install_for("signed_in_pages")
        return self._signed_in_pages


Deliver = Callable[["Call", bytes | None], None]


class Call:
    """Defaults live on the class, so that a plain call pays only for what it sets."""

    # What the request turns out to be.
    name = ""
    _log_id = ""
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
    is_closed = False  # The client cancelled, or has its reply: send nothing more.
    stopped = False  # Its task has been told to end.
    timed_out = False
    final_error: RPCError | None = None  # The reply to a call that was stopped.
    failed_with: type[Exception] | None = None  # Where the reply does not say so.
    failure_detail: str | None = None  # For the audit log.
    ends_as_its_task = False  # It waits for its task, and repeats that one's outcome.
    confirmed = False  # The user has agreed to it.
    commit: Literal["none", "under way", "uncertain", "done"] = "none"

    # Kept by `InFlight`.
    timer: DeadlineTimer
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
    stands_in_for: "Call | None" = None  # Set by `with_own_questions`.
    # Set where middleware may refuse but not ask. It takes a hook, and what is next.
    around_hook: Callable[[CallNext, CallNext], Awaitable[Any]] | None = None
    # With middleware a value is rendered again, so its iterators' items are kept here.
    drained: Drained | None = None
    detached = False
    background: Background | None = None  # Set if it is detached.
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
    def log_id(self) -> str:
        """Names it in logs and records. Its later rounds and its task take it over."""
        if not self._log_id:  # `cached_property` would cost three times as much.
            self._log_id = random_id()
        return self._log_id

    @log_id.setter
    def log_id(self, id: str) -> None:
        self._log_id = id

    @property
    def session(self) -> Session | None:
        if self.revision.stateless:
            return None
        return self.peer.session

    @property
    def has_begun_commit(self) -> bool:
        """Whether it is too late for a cancellation to undo the call's work."""
        return self.commit != "none"

    @property
    def can_ask_in_place(self) -> bool:
        """Whether an answer can come while the call stays open."""
        return self.asker is not None or not self.revision.stateless

    def require_session(self) -> Session:
        if self.session is None:
            message = f"{self.method} needs a session. Send the Mcp-Session-Id header."
            raise RPCError(INVALID_REQUEST, message)
        return self.session

    def features(self) -> frozenset[Feature]:
        """The ways in which the client itself can be asked."""
        if self.meta.capabilities is not None:
            return self.meta.capabilities.features()
        if self.session is None or not self.peer.streams:
            return frozenset()
        return self.session.features

    def supports(self, feature: Feature) -> bool:
        """Whether the client, or else the fallback, can be asked in that way."""
        if feature in self.features():
            return True
        fallback = self.services.fallback_asker
        return fallback is not None and fallback.offers(self, feature)

    def note_failure(self, error: Exception) -> None:
        """For the audit log. The first counts, since a later one only passes it on."""
        if self.failed_with is None:
            self.failed_with = type(error)
            self.failure_detail = getattr(error, "_audit_detail", None)

    def advice_on_asking(self) -> str:
        """To add to a refusal, when neither the client nor the fallback can ask."""
        fallback = self.services.fallback_asker
        return "" if fallback is None else fallback.advice(self)

    def revision_for_forms(self) -> Revision:
        """The revision whose kinds of field a form may have. The fallback takes all."""
        if "elicitation" in self.features():
            return self.revision
        return NEWEST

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
        if feature.startswith("elicitation"):
            message += self.advice_on_asking()
        needed = {"requiredCapabilities": DECLARATIONS[feature]}
        raise RPCError(CAPABILITY_REQUIRED, message, needed)

    def open_questions(self) -> Questions:
        """The call's questions. Most calls have none, and no record of them."""
        if self.questions is None:
            self.questions = Questions()
        return self.questions

    def with_own_questions(self) -> "Call":
        """A copy whose questions are asked without running the handler again."""
        stand_in = copy.copy(self)
        stand_in.questions, stand_in.log_id = None, self.log_id
        stand_in.stands_in_for = self.stands_in_for or self
        return stand_in

    async def fetch_answers(self) -> None:
        """Record the answers to the open questions, or raise InterimResult."""
        assert isinstance(self.params, Resumable)
        services, questions = self.services, self.open_questions()
        declared = self.features()
        keys = [
            key
            for key, question in questions.open.items()
            if question.feature is not None and question.feature not in declared
        ]
        if keys and services.fallback_asker is not None:
            await services.fallback_asker.ask(self, keys)
            if not questions.open:
                return
        # The original may have been detached since a stand-in was made.
        if asker := (self.stands_in_for or self).asker:
            await asker.ask(self, self.params)
        elif self.revision.stateless:
            await services.stateless_asker.ask(self, self.params)
        else:
            await services.session_asker.ask(self, self.params)

    async def ask_in_place(self, requests: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Put whole requests to the client, if `can_ask_in_place`, and wait.

        Gives the answers by the same keys. Raises ToolError if there are none.
        """
        stand_in = self.with_own_questions()
        stand_in.open_questions().relay(requests)
        with self.paused():
            await stand_in.fetch_answers()
        answered = stand_in.open_questions()
        if answered.was_declined:
            self.open_questions().was_declined = True
        return answered.take_relayed()

    def allow(self, seconds: float) -> None:
        """Time the call out after `seconds` from now."""
        timer = self.timer
        self.timeout = seconds
        self.deadline = timer.loop.now() + seconds
        if self.deadline < timer.time:  # Rare, since most calls have one time-out.
            timer.check_by(self.deadline)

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
        if not self.is_closed and self.peer.streams:
            await self.peer.send(message)
