"""One request on its way to a server."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context, copy_context
from typing import Protocol, TypeVar

import anyio

from .errors import ConnectionFailed
from .messages import Handlers, Json

T = TypeVar("T")


class Clock(Protocol):
    now: Callable[[], float]

    def set(self, pending: "PendingRequest", seconds: float) -> None:
        """Fail `pending` when `seconds` have passed."""


class PendingRequest:
    """A request, from when it is made until its caller has the outcome.

    Its transport raises `failure` once that is set. It learns of that by setting
    `wake`, or by waiting in `interruptibly`.
    """

    # Defaults live on the class, so that a plain request pays only for what it sets.
    queued = False  # waits for its turn, so the server knows nothing of it
    header_params: Sequence[tuple[str, str]] = ()  # for `Mcp-Param-*` headers
    user: str | None = None  # for whom it is made, where several share a connection
    sent = False  # some of it may have reached the server
    answered = False
    failure: BaseException | None = None
    wake: Callable[[], None] | None = None
    context: Context | None = None
    timeout = math.inf
    deadline = math.inf
    _clock: Clock | None = None
    _scope: anyio.CancelScope | None = None
    _pauses = 0
    _time_left = math.inf

    def __init__(
        self, id: int, method: str, params: Json, message: bytes, handlers: Handlers
    ) -> None:
        self.id = id
        self.method = method
        self.params = params
        self.message = message
        self.handlers = handlers
        if handlers.on_question is not None:
            # Questions are answered in tasks of their own, on the caller's behalf.
            self.context = copy_context()

    def fail(self, error: BaseException) -> None:
        """Stop waiting for the reply, and raise `error` in the caller."""
        if self.failure is not None or self.answered:
            return
        self.failure = error
        if self._scope is not None:
            self._scope.cancel()
        if self.wake is not None:
            self.wake()

    async def interruptibly(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await `work`, unless `fail` is called first. These calls must not nest."""
        if self.failure is None:
            with anyio.CancelScope() as self._scope:
                outcome = await work()
        if self.failure is not None:
            raise self.failure
        return outcome

    def lost(self, reason: str) -> ConnectionFailed:
        """The error for this request when its connection has ended."""
        return ConnectionFailed(reason, may_have_run=self.sent)

    def start_clock(self, clock: Clock, timeout: float) -> None:
        self._clock = clock
        self.timeout = timeout
        clock.set(self, timeout)

    def pause_clock(self) -> None:
        """The time that a person takes to answer is not the server's."""
        if self._clock is not None and not self._pauses:
            self._time_left = self.deadline - self._clock.now()
            self.deadline = math.inf
        self._pauses += 1

    def resume_clock(self) -> None:
        self._pauses -= 1
        if self._clock is not None and not self._pauses:
            self._clock.set(self, self._time_left)
