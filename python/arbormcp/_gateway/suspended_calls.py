"""Holds a call to a session's server open while a stateless caller is asked.

The caller's request has to end for that. Its retry brings a handle, which is good
once, and rejoins the call.
"""

from collections.abc import Awaitable, Callable
from itertools import count
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from arbormcp._client.messages import Handlers, Json
from arbormcp._core.call.call import Call
from arbormcp._core.call.peer import Peer
from arbormcp._core.call.quotas import share_of
from arbormcp._core.engine.engine import Engine
from arbormcp._native import NOTIFICATION
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import INTERNAL_ERROR, UNAVAILABLE, Refusal, RPCError

from .pulse import Pulse
from .upstream import Upstream

# For each server: half of the requests that may be open to one URL.
MAX_PARKED = 250

Send = Callable[[Handlers], Awaitable[bytes]]
Hear = Callable[[Json], Awaitable[None]]


class Ears(NamedTuple):
    """Where a call's notices go, while some request follows it."""

    on_progress: Hear | None = None
    on_log: Hear | None = None


class Parked(NamedTuple):
    """A call that waits for answers."""

    handle: str
    questions: dict[str, Json]


class OpenCall:
    """A request that runs in a task of its own, and so may outlive its caller's."""

    def __init__(
        self, call: Call, upstream: Upstream, fit: Callable[[Json], Json]
    ) -> None:
        self.upstream = upstream
        self.owner = call.peer.owner
        self.is_remote = call.peer.remote
        self.body = call.body
        self.scope = anyio.CancelScope()
        self.outcome: bytes | Exception | None = None
        self.questions: dict[str, Json] = {}
        self.ears = Ears()
        self.changed = Pulse()
        self._fit = fit
        self._answers: Json = {}
        self._has_ended = False
        self._numbers = count(1)

    async def run(self, send: Send) -> None:
        handlers = Handlers(self._progress, self._log, self._question)
        with self.scope:
            try:
                self.outcome = await send(handlers)
            except Exception as error:
                self.outcome = error
        self._has_ended = True
        self.changed.fire()

    def answer(self, answers: Json) -> None:
        for key in answers.keys() & self.questions.keys():
            del self.questions[key]
            self._answers[key] = answers[key]
        self.changed.fire()

    def has_news(self) -> bool:
        return self.outcome is not None or bool(self.questions)

    async def _question(self, method: str, params: Json) -> Json:
        key = f"question-{next(self._numbers)}"
        self.questions[key] = self._fit({"method": method, "params": params})
        self.changed.fire()
        try:
            await self.changed.until(lambda: key in self._answers or self._has_ended)
        finally:
            self.questions.pop(key, None)  # The server may have withdrawn it.
        if key not in self._answers:
            raise RPCError(INTERNAL_ERROR, "The caller has left.")
        answer: Json = self._answers.pop(key)
        return answer

    async def _progress(self, params: Json) -> None:
        if self.ears.on_progress is not None:
            await self.ears.on_progress(params)

    async def _log(self, params: Json) -> None:
        if self.ears.on_log is not None:
            await self.ears.on_log(params)


class Parking:
    """The parked calls of this worker."""

    def __init__(self, engine: Engine, group: TaskGroup) -> None:
        self._engine = engine
        self._group = group
        self._parked: dict[str, tuple[OpenCall, anyio.CancelScope]] = {}

    def begin(self, open_call: OpenCall, send: Send) -> None:
        self._group.start_soon(open_call.run, send)

    async def follow(self, open_call: OpenCall, ears: Ears) -> bytes | Parked:
        """The result, or the next questions. Cancelling this cancels the call."""
        open_call.ears = ears
        try:
            await open_call.changed.until(open_call.has_news)
            if open_call.outcome is None:
                return self._park(open_call)
        except BaseException:
            open_call.scope.cancel()
            raise
        finally:
            open_call.ears = Ears()
        if isinstance(open_call.outcome, Exception):
            raise open_call.outcome
        return open_call.outcome

    def take(self, handle: str, answers: Json) -> OpenCall | None:
        """The call that is parked here under `handle`, which is now used up."""
        if handle not in self._parked:
            return None
        open_call, timer = self._parked.pop(handle)
        timer.cancel()
        open_call.answer(answers)
        return open_call

    def _park(self, open_call: OpenCall) -> Parked:
        self._check_room(open_call)
        handle, timer = random_id(), anyio.CancelScope()
        self._parked[handle] = open_call, timer
        frame = NOTIFICATION, None, "a parked call", open_call.body
        stand_in = Call(self._engine.services, Peer(), frame)
        self._engine.in_flight.hold(stand_in)
        self._group.start_soon(self._expire, handle, timer, stand_in)
        return Parked(handle, dict(open_call.questions))

    def _check_room(self, open_call: OpenCall) -> None:
        if open_call.is_remote:
            self._engine.broadcasts.store.check()  # The retry may reach any worker.
        others = [other for other, _ in self._parked.values()]
        rivals = [other for other in others if other.upstream is open_call.upstream]
        own = sum(other.owner == open_call.owner for other in rivals)
        # Retries are calls too, and must find room.
        is_crowded = len(others) > self._engine.limits.max_in_flight // 2
        if is_crowded or len(rivals) >= MAX_PARKED or own >= share_of(MAX_PARKED):
            raise Refusal(
                UNAVAILABLE,
                f"Too many calls to {open_call.upstream.name!r} are waiting for "
                "answers, so this one was cancelled. It may be partly done.",
            )

    async def _expire(
        self, handle: str, timer: anyio.CancelScope, stand_in: Call
    ) -> None:
        try:
            with timer, anyio.move_on_after(self._engine.limits.answer_timeout):
                await self._engine.stopping.wait()
        finally:
            self._engine.in_flight.release(stand_in)
            if handle in self._parked:
                open_call, _ = self._parked.pop(handle)
                open_call.scope.cancel()
