"""Finds whom each of a server's notifications and requests is for.

A message belongs to the request on whose stream it came, or that it names. But on stdio
and on a session's GET stream, a log message or a question (an elicitation, sampling or
roots request) names none. It is given to an open call only by the rules of
`Inbox._presumed_owner`. In doubt it goes to the connection's own handlers, and so to
none of a gateway's callers.
"""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import anyio
import msgspec
from anyio.abc import TaskGroup

from arbormcp._log.logger import get_logger
from arbormcp._native import NOTIFICATION, REQUEST
from arbormcp._wire.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    RATE_LIMITED,
    RPCError,
)
from arbormcp._wire.messages import Json, failure, success
from arbormcp._wire.params import PREFIX
from arbormcp._wire.revisions import NEWEST

from .cancelled_calls import CancelledCalls
from .errors import ConnectionFailed, call_has_begun
from .messages import Handlers, OnNotice
from .pending_request import Caller, PendingRequest

log = get_logger("client")

MAX_QUESTIONS = 1024
CANCELLED = "notifications/cancelled"
QUESTIONS = frozenset(["elicitation/create", "sampling/createMessage", "roots/list"])
# A server does not ask or log on behalf of these.
_HOUSEKEEPING = re.compile(
    r"ping|server/discover|logging/setLevel|tasks/.*|.*/(list|listen|(un)?subscribe)"
)

Frame = tuple[int, Any, str, Any]


class Delivery(NamedTuple):
    """A notification for a handler. `owner` is its request, if it has one."""

    owner: PendingRequest | None
    hear: Callable[[], Awaitable[None]]

    async def run(self) -> None:
        """A handler's exception fails the request that owns it, or else is logged."""
        try:
            with call_has_begun():
                await self.hear()
        except Exception as error:
            if self.owner is None:
                log.exception("A handler of the server's notifications failed")
            elif self.owner.answered:  # On stdio the reply may be read ahead.
                raise
            else:
                self.owner.fail(error)
                await anyio.lowlevel.checkpoint()  # Nothing more is heard for it.


class _Question(NamedTuple):
    method: str
    params: Json | None  # None if they cannot be read.
    scope: anyio.CancelScope
    owner: PendingRequest | None = None
    is_guess: bool = False  # It may come from another of the same client's calls.

    @property
    def outlasts_owner(self) -> bool:
        """Whether the server may still wait for an answer, once that has ended."""
        if self.is_guess or self.method == "roots/list":
            return True
        return self.owner is not None and self.owner.is_cut_off


def _no_answer(id: int | str) -> bytes:
    return failure(id, RPCError(INTERNAL_ERROR, "The client has no answer."))


def _is_call(pending: PendingRequest) -> bool:
    return not _HOUSEKEEPING.fullmatch(pending.method)


class Inbox:
    """The incoming side of one connection, shared by it and its transport.

    A question is answered in a task of its own, so that the transport goes on reading
    and sees it withdrawn. A notification is handed back as a `Delivery`, since the
    transport knows in which task it may wait.
    """

    def __init__(
        self,
        handlers: Handlers,
        group: TaskGroup,
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        self.group = group
        self.revision = NEWEST
        self.open: dict[int, PendingRequest] = {}
        self.cancelled_calls = CancelledCalls()
        self.question_withheld = anyio.Event()  # It may have been another client's.
        # Set by `Subscriptions`, for a session: they get the notifications that
        # belong to no request, and hear when some may have been missed.
        self.on_change: OnNotice | None = None
        self.stream_lost: Callable[[ConnectionFailed], None] = lambda error: None
        self.failure: ConnectionFailed | None = None
        self.exit_status: int | None = None
        self.ended = anyio.Event()
        self.heard = 0  # Notifications and requests, which show that the server lives.
        self._handlers = handlers
        self._send = send
        self._questions: dict[int | str, _Question] = {}
        self._answering = 0
        self._callers: set[Caller] = set()  # Whose calls it carried. Two are enough.
        # The last call that was given up, until it or a later one has been answered.
        self._abandoned: int | None = None

    def end(self, reason: str, note: str = "", exit_status: int | None = None) -> None:
        """The connection is over: every open request fails, and so will later ones."""
        if self.failure is not None:
            return
        self.failure = ConnectionFailed(reason)
        self.exit_status = exit_status
        for pending in self.open.values():
            error = pending.lost(reason)
            if note:
                error.add_note(note)
            pending.fail(error)
        self.stream_lost(ConnectionFailed(reason))
        self.ended.set()

    def note_caller(self, pending: PendingRequest, caller: Caller) -> None:
        """Before a gateway's call is sent."""
        pending.caller = caller
        if len(self._callers) < 2:
            self._callers.add(caller)

    def finish(self, pending: PendingRequest) -> None:
        """A request has its outcome, so its questions need no answer."""
        del self.open[pending.id]
        if pending.caller is not None and pending.sent and not pending.answered:
            self.cancelled_calls.add(pending.id, pending.caller)
        if pending.answered:
            if self._abandoned is not None and _is_call(pending):
                self._abandoned = None
        elif pending.sent and pending.caller is None and _is_call(pending):
            self._abandoned = pending.id
        if pending.context is None:
            return
        for question in self._questions.values():
            if question.owner is not pending:
                continue
            # Servers ask for roots at any time, so the call may be a bystander. But a
            # gateway can reach its caller only through that call.
            has_left = pending.caller is not None and not pending.answered
            if question.method == "roots/list" and not has_left:
                continue
            if not (question.is_guess and pending.answered):
                question.scope.cancel()

    def note_late_reply(self, id: int) -> None:
        """It shows that a call for which nobody waits has ended."""
        self.cancelled_calls.discard(id)
        if id == self._abandoned:
            self._abandoned = None

    async def receive(self, frame: Frame, source: PendingRequest | None) -> None:
        """Route a frame, and wait until it has been heard."""
        delivery = self.route(frame, source)
        if delivery is not None:
            await delivery.run()

    def route(
        self, frame: Frame, source: PendingRequest | None = None
    ) -> Delivery | None:
        """`source` is the request on whose own stream the frame came, if any."""
        kind, id, method, body = frame
        if kind not in (REQUEST, NOTIFICATION):
            return None
        self.heard += 1
        try:
            params = msgspec.json.decode(body, type=dict)
        except msgspec.DecodeError:
            if kind == REQUEST:  # The server waits for an answer even so.
                self._ask(id, method, None, None)
            return None
        if kind == REQUEST:
            self._ask(id, method, params, source)
        elif method == CANCELLED and self.revision.stateless:
            # Such a server has no requests of its own. This ends a subscription.
            owner = self._named(params.get("requestId"))
            if owner is not None:
                return self._notice(method, params, owner)
        elif method == CANCELLED:
            self._withdraw(params.get("requestId"))
        elif method == "notifications/progress":
            return self._progress(params, source)
        elif method == "notifications/message":
            return self._log(params, source or self._presumed_owner(method)[0])
        else:
            return self._notice(method, params, source)
        return None

    def _presumed_owner(self, method: str) -> tuple[PendingRequest | None, bool]:
        """The call for a message that names none, and whether others would do too."""
        # A server's background work logs long after the call that started it.
        if method not in QUESTIONS and len(self._callers) > 1:
            return None, False
        if method not in QUESTIONS and self._abandoned is not None:
            return None, False
        calls = self._open_calls_of_one_client()
        if not calls:
            return None, False
        caller = calls[0].caller
        if caller is not None and not self.cancelled_calls.are_all_of(caller):
            # Servers ask for roots at any time, and do without them.
            if method in QUESTIONS and method != "roots/list":
                self.question_withheld.set()
            return None, False
        # The newest, unless it is waiting for an answer already.
        asking = {question.owner for question in self._questions.values()}
        owner = next((call for call in calls if call not in asking), calls[0])
        return owner, len(calls) > 1

    def _open_calls_of_one_client(self) -> list[PendingRequest]:
        """Newest first. None at all, if there are several that may not share one."""
        calls: list[PendingRequest] = []
        for pending in reversed(self.open.values()):
            if pending.queued or pending.answered:
                continue
            if not _is_call(pending):
                continue
            caller = pending.caller
            if calls and (caller is None or not caller.is_surely(calls[0].caller)):
                return []
            calls.append(pending)
        return calls

    def _named(self, id: object) -> PendingRequest | None:
        if not isinstance(id, int):
            return None
        return self.open.get(id)

    def _progress(self, params: Json, source: PendingRequest | None) -> Delivery | None:
        owner = source or self._named(params.get("progressToken"))
        if owner is None or owner.handlers.on_progress is None:
            return None
        return Delivery(owner, partial(owner.handlers.on_progress, params))

    def _log(self, params: Json, owner: PendingRequest | None) -> Delivery | None:
        if owner is not None and owner.handlers.on_log is not None:
            return Delivery(owner, partial(owner.handlers.on_log, params))
        if self._handlers.on_log is None:
            return None
        return Delivery(None, partial(self._handlers.on_log, params))

    def _notice(
        self, method: str, params: Json, source: PendingRequest | None
    ) -> Delivery:
        meta = params.get("_meta")
        if isinstance(meta, dict):
            source = self._named(meta.get(PREFIX + "subscriptionId")) or source
        if source is not None and source.handlers.on_notice is not None:
            return Delivery(source, partial(source.handlers.on_notice, method, params))
        return Delivery(None, partial(self._announce, method, params))

    async def _announce(self, method: str, params: Json) -> None:
        for hear in (self.on_change, self._handlers.on_notice):
            if hear is not None:
                await hear(method, params)

    def _withdraw(self, id: object) -> None:
        if isinstance(id, int | str) and id in self._questions:
            self._questions[id].scope.cancel()

    def _ask(
        self,
        id: int | str,
        method: str,
        params: Json | None,
        source: PendingRequest | None,
    ) -> None:
        # Past twice the limit, the server is not even reading the refusals.
        if self._answering >= 2 * MAX_QUESTIONS or id in self._questions:
            return
        if self.failure is None:
            self._answering += 1
            self._assign(id, _Question(method, params, anyio.CancelScope()), source)

    def _assign(
        self, id: int | str, question: _Question, owner: PendingRequest | None
    ) -> None:
        """Start to answer it in its owner's context. With none given, that is found."""
        is_guess = False
        if owner is None and question.params is not None:
            owner, is_guess = self._presumed_owner(question.method)
        context = None
        if owner is not None and question.method in QUESTIONS:
            context = owner.context
        if context is None:
            owner = None
        self._questions[id] = question._replace(owner=owner, is_guess=is_guess)
        if context is None:
            self.group.start_soon(self._reply, id)
        else:
            context.copy().run(self.group.start_soon, self._reply, id)

    async def _reply(self, id: int | str) -> None:
        question = self._questions[id]
        owner = question.owner
        if question.is_guess and owner and owner.answered and owner.id not in self.open:
            # That call has ended before this task began, so the question is another's.
            return self._assign(id, question, None)
        reply = None
        try:
            with question.scope, call_has_begun():
                result = await self._answer(question)
                reply = success(id, msgspec.json.encode(result))
        except RPCError as error:
            reply = failure(id, error)
        except Exception as error:
            if owner is None:
                log.exception("Answering %s failed", question.method)
            else:
                owner.fail(error)
            reply = _no_answer(id)
        finally:
            del self._questions[id]
        if reply is None and question.outlasts_owner:
            reply = _no_answer(id)
        if reply is not None:
            with suppress(ConnectionFailed, RPCError):
                await self._send(reply)
        self._answering -= 1

    async def _answer(self, question: _Question) -> Json:
        method, params, owner = question.method, question.params, question.owner
        if self._answering > MAX_QUESTIONS:
            raise RPCError(RATE_LIMITED, f"Over {MAX_QUESTIONS} questions are open.")
        if params is None:
            raise RPCError(INVALID_PARAMS, "The params are not a JSON object.")
        if method == "ping":
            return {}
        handlers = self._handlers
        if owner is not None:
            handlers = owner.handlers
        if method not in QUESTIONS or handlers.on_question is None:
            raise RPCError(METHOD_NOT_FOUND, "Method not found.")
        if owner is None:
            return await handlers.on_question(method, params)
        owner.pause_clock()
        try:
            return await handlers.on_question(method, params)
        finally:
            owner.resume_clock()
