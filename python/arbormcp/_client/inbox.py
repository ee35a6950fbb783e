"""Finds whom each of a server's notifications and questions is for."""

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
from arbormcp._wire.messages import failure, success
from arbormcp._wire.params import PREFIX
from arbormcp._wire.revisions import NEWEST

from .cancelled_calls import Abandoned
from .errors import ConnectionFailed
from .messages import Handlers, Json
from .pending_request import PendingRequest

log = get_logger("client")

MAX_QUESTIONS = 1024
QUESTIONS = frozenset(["elicitation/create", "sampling/createMessage", "roots/list"])

Frame = tuple[int, Any, str, Any]


class Delivery(NamedTuple):
    """A notification for a handler. `owner` is its request, if it has one."""

    owner: PendingRequest | None
    run: Callable[[], Awaitable[None]]


class _Question(NamedTuple):
    method: str
    owner: PendingRequest | None
    scope: anyio.CancelScope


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
        self.abandoned = Abandoned()
        self.question_withheld = anyio.Event()  # It may have been another user's.
        self.watchers: list[Callable[[str, Json], Awaitable[None]]] = []
        self.stream_lost: Callable[[ConnectionFailed], None] = lambda error: None
        self.failure: ConnectionFailed | None = None
        self.ended = anyio.Event()
        self._handlers = handlers
        self._send = send
        self._questions: dict[int | str, _Question] = {}
        self._answering = 0

    def end(self, reason: str, note: str = "") -> None:
        """The connection is over: every open request fails, and so will later ones."""
        if self.failure is not None:
            return
        self.failure = ConnectionFailed(reason)
        for pending in self.open.values():
            error = pending.lost(reason)
            if note:
                error.add_note(note)
            pending.fail(error)
        self.stream_lost(ConnectionFailed(reason))
        self.ended.set()

    def finish(self, pending: PendingRequest) -> None:
        """A request has its outcome, so its questions need no answer."""
        del self.open[pending.id]
        if pending.user is not None and pending.sent and not pending.answered:
            self.abandoned.add(pending.id, pending.user)
        if pending.context is None:
            return
        for question in self._questions.values():
            # Servers ask for roots at any time, so the call may be a bystander.
            if question.owner is pending and question.method != "roots/list":
                question.scope.cancel()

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
        try:
            params = msgspec.json.decode(body, type=dict)
        except msgspec.DecodeError:
            if kind == REQUEST:  # The server waits for an answer even so.
                self._ask(id, method, None, None)
            return None
        if kind == REQUEST:
            self._ask(id, method, params, source or self._owner_of(method))
        elif method == "notifications/cancelled":
            self._withdraw(params.get("requestId"))
        elif method == "notifications/progress":
            return self._progress(params, source)
        elif method == "notifications/message":
            return self._log(params, source or self._owner_of(method))
        else:
            return self._notice(method, params, source)
        return None

    def _owner_of(self, method: str) -> PendingRequest | None:
        """The call that a message which names none must belong to."""
        call = self._only_call()
        if call is None or not self.abandoned.any_but_of(call.user):
            return call
        # Servers ask for roots at any time, and do without them.
        if method in QUESTIONS and method != "roots/list":
            self.question_withheld.set()
        return None

    def _only_call(self) -> PendingRequest | None:
        found = None
        for pending in self.open.values():
            if pending.queued or pending.answered:
                continue
            if pending.method.endswith(("/list", "/listen")):
                continue
            if found is not None:
                return None
            found = pending
        return found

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
        return Delivery(None, partial(_guarded, self._handlers.on_log, params))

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
        for hear in (self._handlers.on_notice, *self.watchers):
            if hear is not None:
                await _guarded(hear, method, params)

    def _withdraw(self, id: object) -> None:
        if isinstance(id, int | str) and id in self._questions:
            self._questions[id].scope.cancel()

    def _ask(
        self,
        id: int | str,
        method: str,
        params: Json | None,
        owner: PendingRequest | None,
    ) -> None:
        # Past twice the limit, the server is not even reading the refusals.
        if self._answering >= 2 * MAX_QUESTIONS or id in self._questions:
            return
        if self.failure is not None:
            return
        if owner is not None and (owner.context is None or method not in QUESTIONS):
            owner = None
        self._answering += 1
        question = _Question(method, owner, anyio.CancelScope())
        self._questions[id] = question
        start = partial(self.group.start_soon, self._reply, id, question, params)
        if owner is not None and owner.context is not None:
            owner.context.copy().run(start)
        else:
            start()

    async def _reply(
        self, id: int | str, question: _Question, params: Json | None
    ) -> None:
        reply = None
        try:
            with question.scope:
                result = await self._answer(question, params)
                reply = success(id, msgspec.json.encode(result))
        except RPCError as error:
            reply = failure(id, error)
        except Exception as error:
            if question.owner is None:
                log.exception("Answering %s failed", question.method)
            else:
                question.owner.fail(error)
            reply = failure(id, RPCError(INTERNAL_ERROR, "The client has no answer."))
        finally:
            del self._questions[id]
        if reply is not None:
            with suppress(ConnectionFailed, RPCError):
                await self._send(reply)
        self._answering -= 1

    async def _answer(self, question: _Question, params: Json | None) -> Json:
        method, owner, _ = question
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


async def _guarded(hear: Callable[..., Awaitable[None]], *arguments: Any) -> None:
    """No caller waits for this handler, and its failure must not end the connection."""
    try:
        await hear(*arguments)
    except Exception:
        log.exception("A handler of the server's notifications failed")
