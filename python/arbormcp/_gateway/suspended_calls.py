"""Holds a call to a session's server open while a stateless caller is asked.

A server from before 2026-07-28 asks in the middle of a call. A caller on that revision
can be asked only by ending its request. So the server's call runs in a task of its own,
and the caller's retry brings a handle, which is good once, and rejoins it.

A stateless child's call is held in the same way if there may be other workers. Each has
a child of its own, and no child can read another's `requestState`.

With several workers the retry may reach another one, and the two talk by broadcast:

    caller              worker B               worker A                server
      |                    |                      |                      |
      |---------------- tools/call -------------->|----- tools/call ---->|
      |                    |                      |<-- elicitation/create|
      |<-------- input_required, handle ----------| suspends the call    |
      |                    |                      |                      |
      |- retry: handle, -->|- rejoin(ticket, ---->|                      |
      |  answers           |  handle, answers)    |------- answer ------>|
      |                    |<- rejoined: alive ---| each second          |
      |<---- progress -----|<- rejoined: progress-|<----- progress ------|
      |<----- result ------|<- rejoined: result --|<------ result -------|

In place of "result" may come "parked" (the next question, with a new handle), "refused"
or "failed". If the caller leaves, B sends `rejoin_cancel`. If B hears nothing for five
seconds, the call is reported as lost. These words are a format between workers.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import anyio

from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.messages import Handlers
from arbormcp._core.call.call import Call
from arbormcp._core.call.quotas import share_of
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._log.logger import get_logger
from arbormcp._loops.tasks import background
from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import (
    INTERNAL_ERROR,
    UNAVAILABLE,
    Error,
    Refusal,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import Json

from .supervision import PooledConnection, identity_of, reason

# For each server: half of the requests that may be open to one URL.
MAX_SUSPENDED = 250
MAX_NOTIFICATIONS = 1_000  # That wait for a slow caller. More are dropped.
# How long a call that waits for an answer keeps its turn while others queue for it.
TURN_SECONDS = 45.0
ASK_AGAIN_SECONDS = 3.0
HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 5.0

_LOST = (
    "The call that asked this question is no longer open: it was answered already, "
    "or too late, or its worker has stopped. It may be partly done, and was not "
    "repeated."
)

Send = Callable[[Handlers], Awaitable[bytes]]
Hear = Callable[[Json], Awaitable[None]]

log = get_logger("arbormcp.gateway")


class NotificationHandlers(NamedTuple):
    """Where a call's progress and logs go, while some request follows it."""

    on_progress: Hear | None = None
    on_log: Hear | None = None


class Suspended(NamedTuple):
    """A call that waits for answers."""

    handle: str
    questions: dict[str, Json]


class OpenCall:
    """A request that runs in a task of its own, and so may outlive its caller's."""

    def __init__(
        self, call: Call, pooled: PooledConnection, fit: Callable[[Json], Json]
    ) -> None:
        self.pooled = pooled
        self.owner = call.peer.owner
        self.is_remote = call.peer.remote
        self.identity = identity_of(call)
        self.size = len(call.body)
        self._scope = anyio.CancelScope()
        self.outcome: bytes | Exception | None = None
        self.questions: dict[str, Json] = {}
        self.handlers = NotificationHandlers()
        self.listeners = Handlers(self._progress, self._log)  # They pass on to those.
        self.changed = RepeatingEvent()
        self._fit = fit
        self._answers: Json = {}
        self._numbers = count(1)
        self._running: dict[OpenCall, None] = {}

    async def run(self, send: Send, running: "dict[OpenCall, None]") -> None:
        """It is among `running`, the oldest first, until it has its outcome."""
        handlers = Handlers(self._progress, self._log, self._question)
        self._running = running
        running[self] = None
        with self._scope:
            try:
                self.outcome = await send(handlers)
            except Exception as error:
                self.outcome = error
        del running[self]
        self.pooled.release()
        self.changed.fire()

    def cancel(self) -> None:
        self._scope.cancel()
        self.changed.fire()

    def answer(self, answers: Json) -> None:
        for key in answers.keys() & self.questions.keys():
            del self.questions[key]
            self._answers[key] = answers[key]
        self.changed.fire()

    async def ask(self, questions: dict[str, Json]) -> Json:
        """The answers to one round of a stateless server, under its own keys."""
        self.questions.update(questions)
        self.changed.fire()
        await self.changed.until(lambda: not self.questions)
        return {key: self._answers.pop(key) for key in questions}

    def has_news(self) -> bool:
        return self.outcome is not None or bool(self.questions)

    async def _question(self, method: str, params: Json) -> Json:
        key = f"question-{next(self._numbers)}"
        self.questions[key] = self._fit({"method": method, "params": params})
        self.changed.fire()
        try:
            async with background() as group:
                group.start_soon(self._also_ask_through_another, key, method, params)
                await self.changed.until(
                    lambda: key in self._answers or self._scope.cancel_called
                )
        finally:
            self.questions.pop(key, None)  # The server may have withdrawn it.
            self.changed.fire()
        if key not in self._answers:
            raise RPCError(INTERNAL_ERROR, "The caller has left.")
        answer: Json = self._answers.pop(key)
        return answer

    async def _also_ask_through_another(
        self, key: str, method: str, params: Json
    ) -> None:
        """A question names no call, so it may be that of the same client's other.

        It has, if it outlasts this call. The caller may have given this one up, which
        a stateless client cannot say, and the true asker would then wait in vain.
        """
        await self.changed.until(lambda: self.outcome is not None)
        await anyio.sleep(ASK_AGAIN_SECONDS)
        for other in reversed(self._running):
            if other.pooled is self.pooled and other.identity == self.identity:
                try:
                    self.answer({key: await other._question(method, params)})
                except RPCError:
                    self.cancel()
                return

    async def _progress(self, params: Json) -> None:
        if self.handlers.on_progress is not None:
            await self.handlers.on_progress(params)

    async def _log(self, params: Json) -> None:
        if self.handlers.on_log is not None:
            await self.handlers.on_log(params)


class _Inbox:
    """The events that another worker has sent about one call."""

    def __init__(self) -> None:
        self.events: deque[tuple[str, Any]] = deque()
        self.arrived = RepeatingEvent()


class SuspendedCalls:
    """Every worker may hold such calls, and may get the retries of another's."""

    def __init__(self, run: ServerRun, start_soon: Callable[..., None]) -> None:
        self.topics: dict[str, Callable[..., object]] = {
            "rejoin": self._on_rejoin,
            "rejoined": self._on_rejoined,
            "rejoin_cancel": self._on_cancel,
        }
        self._run = run
        self._start_soon = start_soon
        self._suspended: dict[str, tuple[OpenCall, anyio.CancelScope]] = {}
        self._running: dict[OpenCall, None] = {}
        self._inboxes: dict[str, _Inbox] = {}
        self._following: dict[str, anyio.CancelScope] = {}

    @property
    def may_have_peers(self) -> bool:
        """Whether a retry could reach another worker, and be passed on from there."""
        return self._run.store.shared

    def begin(self, open_call: OpenCall, send: Send) -> None:
        # Held from now, since the caller's own hold may end before the task starts.
        open_call.pooled.hold()
        self._start_soon(open_call.run, send, self._running)

    async def follow(
        self, open_call: OpenCall, handlers: NotificationHandlers
    ) -> bytes | Suspended:
        """The result, or the next questions. Cancelling this cancels the call."""
        open_call.handlers = handlers
        try:
            await open_call.changed.until(open_call.has_news)
            # Even with an outcome: the question may be that of the caller's other call.
            if open_call.questions:
                return self._suspend(open_call)
        except BaseException:
            open_call.cancel()
            raise
        finally:
            open_call.handlers = NotificationHandlers()
        if isinstance(open_call.outcome, Exception):
            raise open_call.outcome
        assert open_call.outcome is not None
        return open_call.outcome

    def _suspend(self, open_call: OpenCall) -> Suspended:
        self._check_room(open_call)
        handle, timer = random_id(), anyio.CancelScope()
        self._suspended[handle] = open_call, timer
        give_back = self._run.in_flight.reserve(open_call.size)
        self._start_soon(self._expire, handle, open_call, timer, give_back)
        return Suspended(handle, dict(open_call.questions))

    def _take(self, handle: str, answers: Json) -> OpenCall | None:
        """The call that is suspended here under `handle`, which is now used up."""
        if handle not in self._suspended:
            return None
        open_call, timer = self._suspended.pop(handle)
        timer.cancel()
        open_call.answer(answers)
        return open_call

    def _check_room(self, open_call: OpenCall) -> None:
        if open_call.is_remote:
            self._run.store.check()  # The retry may reach any worker.
        upstream = open_call.pooled.upstream
        others = [other for other, _ in self._suspended.values()]
        rivals = [other for other in others if other.pooled.upstream is upstream]
        own = sum(other.owner == open_call.owner for other in rivals)
        # Retries are calls too, and must find room.
        is_crowded = len(others) > self._run.limits.max_in_flight // 2
        if is_crowded or len(rivals) >= MAX_SUSPENDED or own >= share_of(MAX_SUSPENDED):
            raise Refusal(
                UNAVAILABLE,
                f"Too many calls to {upstream.name!r} are waiting for "
                "answers, so this one was cancelled. It may be partly done.",
            )

    async def _expire(
        self,
        handle: str,
        open_call: OpenCall,
        timer: anyio.CancelScope,
        give_back: Callable[[], None],
    ) -> None:
        try:
            with timer, anyio.move_on_after(self._run.limits.answer_timeout):
                await self._until_in_the_way(open_call.pooled)
        finally:
            give_back()
            # A retry may have taken it in the same turn of the event loop.
            if handle in self._suspended:
                del self._suspended[handle]
                open_call.cancel()

    async def _until_in_the_way(self, pooled: PooledConnection) -> None:
        """Of a shutdown, or of calls that wait for its turn under `concurrency`.

        A stateless caller that gives up does not say so, and would block them all.
        """
        concurrency, stopping = pooled.remote.concurrency, self._run.stopping
        if concurrency is None:
            return await stopping.wait()
        with anyio.move_on_after(TURN_SECONDS):
            await stopping.wait()
        while pooled.open_requests <= concurrency and not stopping.is_set():
            with anyio.move_on_after(HEARTBEAT_SECONDS):
                await stopping.wait()

    async def rejoin(
        self, handle: str, answers: Json, handlers: NotificationHandlers
    ) -> bytes | Suspended:
        """As `follow`. Raises `ToolError` if the call is lost."""
        open_call = self._take(handle, answers)
        if open_call is not None:
            return await self.follow(open_call, handlers)
        if not self._run.store.shared:
            raise ToolError(_LOST)
        ticket = random_id()
        # In place before the broadcast, since the first event may overtake its return.
        inbox = self._inboxes[ticket] = _Inbox()
        try:
            await self._run.broadcast("rejoin", ticket, handle, answers)
            return await self._receive(inbox, handlers)
        except (anyio.get_cancelled_exc_class(), ToolError):
            self._start_soon(self._tell, "rejoin_cancel", ticket)
            raise
        finally:
            del self._inboxes[ticket]

    async def _receive(
        self, inbox: _Inbox, handlers: NotificationHandlers
    ) -> bytes | Suspended:
        while True:
            with anyio.move_on_after(SILENCE_SECONDS):
                await inbox.arrived.until(lambda: inbox.events)
            if not inbox.events:
                raise ToolError(_LOST)
            match inbox.events.popleft():
                case "progress", params if handlers.on_progress is not None:
                    await handlers.on_progress(params)
                case "log", params if handlers.on_log is not None:
                    await handlers.on_log(params)
                case "result", str(body):
                    return body.encode()
                case "parked", [handle, questions]:
                    return Suspended(handle, questions)
                case "refused", [code, message, data]:
                    raise RPCError(code, message, data)
                case "failed", message:
                    raise ConnectionFailed(message, may_have_run=True)

    def _on_rejoin(self, ticket: str, handle: str, answers: Json) -> None:
        open_call = self._take(handle, answers)
        if open_call is not None:
            scope = self._following[ticket] = anyio.CancelScope()
            self._start_soon(self._follow_for, ticket, open_call, scope)

    def _on_rejoined(self, ticket: str, kind: str, detail: Any) -> None:
        inbox = self._inboxes.get(ticket)
        if inbox is None:
            return
        can_be_dropped = kind in ("progress", "log", "alive")
        if not can_be_dropped or len(inbox.events) < MAX_NOTIFICATIONS:
            inbox.events.append((kind, detail))
            inbox.arrived.fire()

    def _on_cancel(self, ticket: str) -> None:
        if ticket in self._following:
            self._following[ticket].cancel()

    async def _follow_for(
        self, ticket: str, open_call: OpenCall, scope: anyio.CancelScope
    ) -> None:
        tell = partial(self._tell, "rejoined", ticket)

        async def beat() -> None:
            while True:
                await anyio.sleep(HEARTBEAT_SECONDS)
                await tell("alive", None)

        try:
            with scope:
                async with anyio.create_task_group() as group:
                    group.start_soon(beat)
                    handlers = NotificationHandlers(
                        partial(tell, "progress"), partial(tell, "log")
                    )
                    await tell(*await self._outcome(open_call, handlers))
                    group.cancel_scope.cancel()
        finally:
            del self._following[ticket]

    async def _outcome(
        self, open_call: OpenCall, handlers: NotificationHandlers
    ) -> tuple[str, Any]:
        try:
            step = await self.follow(open_call, handlers)
            if isinstance(step, Suspended):
                return "parked", list(step)
            if len(step) > self._run.limits.max_result_bytes:
                return "failed", "Its result is too large (MCP_MAX_RESULT_BYTES)."
            return "result", step.decode()
        except RPCError as error:
            return "refused", [error.code, error.message, error.data]
        except Error as error:
            return "failed", reason(error)
        except Exception:
            log.exception("A call to %s failed", open_call.pooled.name)
            return "failed", "The gateway's log has the cause."

    async def _tell(self, topic: str, *arguments: Any) -> None:
        """If the store is down, the other end notices the silence."""
        with suppress(Refusal):
            await self._run.broadcast(topic, *arguments)
