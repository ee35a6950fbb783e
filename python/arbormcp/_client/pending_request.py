"""One request on its way to a server."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context, copy_context
from typing import TypeVar

import anyio
from msgspec import Struct

from arbormcp._loops.loop import Interrupter
from arbormcp._loops.waiting import DeadlineTimer
from arbormcp._wire.messages import Json

from .errors import ConnectionFailed
from .messages import Handlers

T = TypeVar("T")


class Caller(Struct, frozen=True, gc=False):
    """For whom a gateway makes a call.

    Several clients may share one user, as a team shares an API key. `client` is
    `None` where nothing tells them apart, as with stateless HTTP.
    """

    user: str
    client: str | None

    def is_surely(self, other: "Caller | None") -> bool:
        return self.client is not None and self == other


class PendingRequest:
    """A request, from when it is made until its caller has the outcome.

    A time-out, a failed callback or the end of the connection calls `fail`, from
    another task. The transport must then raise `failure`: it either waits inside
    `interruptibly`, or sets `wake` to be told.
    """

    # Defaults live on the class, so that a plain request pays only for what it sets.
    queued = False  # waits for its turn, so the server knows nothing of it
    header_params: Sequence[tuple[str, str]] = ()  # for `Mcp-Param-*` headers
    caller: Caller | None = None
    sent = False  # some of it may have reached the server
    answered = False
    is_cut_off = False  # its stream broke, which the server takes for no cancellation
    failure: BaseException | None = None
    wake: Callable[[], None] | None = None
    context: Context | None = None
    timeout = math.inf
    deadline = math.inf
    _timer: DeadlineTimer | None = None
    _scope: Interrupter | None = None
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
        # The first outcome wins: a reply that has been read beats a time-out that
        # fires before its caller's task has run.
        if self.failure is not None or self.answered:
            return
        self.failure = error
        if self._scope is not None:
            self._scope.cancel()
        if self.wake is not None:
            self.wake()

    async def interruptibly(
        self, work: Callable[[], Awaitable[T]], scope: Interrupter | None = None
    ) -> T:
        """Await `work`, unless `fail` is called first. These calls must not nest.

        With a `scope` from `Loop.new_interrupter`, users' code needs `run_callback`.
        """
        if self.failure is None:
            self._scope = scope or anyio.CancelScope()
            with self._scope:
                outcome = await work()
        if self.failure is not None:
            raise self.failure
        return outcome

    async def run_callback(self, callback: Awaitable[None]) -> None:
        """Await it inside `interruptibly`, so that its shields hold against `fail`."""
        outer = self._scope
        assert outer is not None
        try:
            with anyio.CancelScope() as self._scope:
                await callback
        finally:
            self._scope = outer
        if self.failure is not None:
            outer.cancel()
            await anyio.lowlevel.checkpoint()

    def lost(self, reason: str) -> ConnectionFailed:
        """The error for this request when its connection has ended."""
        return ConnectionFailed(reason, may_have_run=self.sent)

    def start_clock(self, timer: DeadlineTimer, timeout: float) -> None:
        """`timer` is the connection's, whose check fails the requests that are due."""
        self._timer = timer
        self.timeout = timeout
        self.deadline = timer.loop.now() + timeout
        timer.check_by(self.deadline)

    def pause_clock(self) -> None:
        """Stop the time-out while a person answers or signs in. Pauses may overlap."""
        if self._timer is not None and not self._pauses:
            self._time_left = self.deadline - self._timer.loop.now()
            self.deadline = math.inf
        self._pauses += 1

    def resume_clock(self) -> None:
        self._pauses -= 1
        if self.failure is not None:  # The connection may be closed, with its timer.
            return
        if self._timer is not None and not self._pauses:
            self.deadline = self._timer.loop.now() + self._time_left
            self._timer.check_by(self.deadline)
