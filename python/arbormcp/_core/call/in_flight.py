"""Gives each call a task of its own, a deadline, and exactly one answer.

The answer does not wait for the task: a call that is stopped is answered on time,
however long its handler takes to unwind.
"""

import copy
import math
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

import anyio

from arbormcp._log.logger import get_logger
from arbormcp._loops.current import current_loop
from arbormcp._loops.loop import Loop
from arbormcp._loops.waiting import DeadlineTimer, RepeatingEvent
from arbormcp._native import REQUEST
from arbormcp._support.settings import MIB, Limits
from arbormcp._wire.ambient import logging_for
from arbormcp._wire.errors import UNAVAILABLE, Refusal, RPCError

from .call import Call, Deliver
from .replies import failure_reply, incident, refuse, unfinished

MAX_HELD_BYTES = 512 * MIB
# A stopped call's answer waits this long for the handler, so that quick cleanup is done
# by the time that the client hears.
UNWIND_SECONDS = 0.1

_DERAILED = "cancelled its own task, or returned with a cancel scope still open"

Serve = Callable[[Call], Awaitable[bytes | None]]

log = get_logger("arbormcp")


class InFlight:
    """The calls that have begun and not yet ended."""

    def __init__(self, limits: Limits) -> None:
        self.calls: set[Call] = set()
        self.draining = False
        self._limits = limits
        self._admitted = 0
        self._reserved = 0
        self._held = 0  # The bytes of the admitted requests.
        self._by_id: dict[tuple[str | None, int | str], Call] = {}
        self._timer: DeadlineTimer | None = None
        self._ended = RepeatingEvent()  # Fired only during a shutdown.

    @property
    def room(self) -> int:
        """How many more calls may be admitted."""
        return self._limits.max_in_flight - self._admitted

    def open(self, loop: Loop) -> None:
        """From now on every call runs on `loop`, and they share one timer."""
        self._timer = DeadlineTimer(loop, partial(self._check_deadlines, self.calls))

    def close(self) -> None:
        if self._timer is not None:
            self._timer.clear()
        self._timer = None

    def begin(self, call: Call, deliver: Deliver) -> None:
        """Register a call, which `run` must then run. `deliver` gets its answer."""
        call.deliver = deliver
        call.timer = self._timer or self._own_timer(call)
        call.holds += 1
        self.calls.add(call)
        if call.peer.key is not None and call.kind == REQUEST:
            self._by_id[call.peer.key, call.id] = call

    async def run(self, call: Call, serve: Serve) -> None:
        """Be the call's task. It must be a new one, with no other business."""
        reply = None
        try:
            if not call.stopped:  # It can be, between `begin` and the task's start.
                loop = call.timer.loop
                call.task = loop.current_task()
                reply = await serve(call)
                if loop.is_derailed(call.task) and not call.stopped:
                    incident(call, RuntimeError(f"{call.name} {_DERAILED}"))
        except BaseException as error:
            if not call.stopped:  # The handler cancelled its own task, or another did.
                reply = failure_reply(call, incident(call, error))
            if isinstance(error, GeneratorExit | anyio.get_cancelled_exc_class()):
                raise
        finally:
            call.task = None
            self.release(call)
            if call.timer is not self._timer:
                call.timer.clear()
            self._conclude(call, reply)

    async def respond(self, call: Call, serve: Serve) -> bytes | None:
        """Run a call in a new task, and wait for its answer.

        Cancelling this stops the call, and waits for it within the cleanup time-out.
        """
        answers: list[bytes | None] = []
        waiter = None

        def deliver(call: Call, reply: bytes | None) -> None:
            answers.append(reply)
            if waiter is not None:
                loop.wake(waiter)

        self.begin(call, deliver)
        loop = call.timer.loop
        loop.start_task(self.run, call, serve)
        try:
            if not answers:  # An eager task may have run to its end already.
                waiter = loop.new_waiter()
                await waiter
        except anyio.get_cancelled_exc_class():
            if not answers:
                waiter = loop.new_waiter()
                self.stop(call)
                with anyio.CancelScope(shield=True):
                    await waiter
            raise
        return answers[0]

    def admit(self, call: Call) -> None:
        """Count a call that is about to run a handler, or refuse it."""
        if self.draining:
            raise _busy("The server is shutting down. The call did not run.")
        if self._admitted >= self._limits.max_in_flight:
            raise _busy(
                f"{self._limits.max_in_flight:,} calls are in flight "
                "(MCP_MAX_IN_FLIGHT). Retry shortly."
            )
        if self._held > MAX_HELD_BYTES:
            raise _busy(
                f"The calls in flight hold over {MAX_HELD_BYTES // MIB} MiB of "
                "requests. Retry shortly."
            )
        call.admitted = True
        self._admitted += 1
        self._held += len(call.body)

    def hold(self, call: Call) -> None:
        """Keep a call admitted and in flight until `release`, even outside its task."""
        call.holds += 1
        call.admitted = True
        self.calls.add(call)
        self._admitted += 1
        self._held += len(call.body)

    def part_from_request(self, call: Call) -> Call:
        """A copy of a running call, which takes over its request. `run` must run it.

        The copy has the call's room, and gets any cancellation that names the request.
        The call itself needs another peer, and then `redirect`.
        """
        request = copy.copy(call)
        request.log_id, request.questions = call.log_id, None
        request.task, request.holds, request.pauses = None, 1, 0
        request.deadline, call.admitted = math.inf, False
        self.calls.add(request)
        if self._by_id.get((call.peer.key, call.id)) is call:
            self._by_id[call.peer.key, call.id] = request
        return request

    def redirect(self, call: Call, deliver: Deliver) -> None:
        """Have a running call's answer delivered elsewhere."""
        self.begin(call, deliver)
        call.holds -= 1  # Its task had a hold already.

    def reserve(self, size: int) -> Callable[[], None]:
        """Take the room of a call of `size` bytes, for work that has no `Call`.

        Call the result once to give it back. A shutdown waits for that.
        """
        self._reserved += 1
        self._admitted += 1
        self._held += size

        def give_back() -> None:
            self._reserved -= 1
            self._admitted -= 1
            self._held -= size
            if self.draining:
                self._ended.fire()

        return give_back

    def release(self, call: Call) -> None:
        call.holds -= 1
        if call.holds:
            return
        self.calls.remove(call)
        if call.admitted:
            self._admitted -= 1
            self._held -= len(call.body)
        key = call.peer.key, call.id
        if self._by_id.get(key) is call:  # A later request may have reused the id.
            del self._by_id[key]
        if self.draining:
            self._ended.fire()

    def cancel(self, peer_key: str, id: int | str) -> bool:
        """Stop the call that a client names. False if it is not in this process."""
        call = self._by_id.get((peer_key, id))
        if call is not None:
            self.stop(call)
        return call is not None

    def stop(self, call: Call, final_error: RPCError | None = None) -> None:
        """Cancel a call. The client gets `final_error`, or nothing."""
        if final_error is None:
            call.is_closed = True
            self._interrupt(call, self._limits.cleanup_timeout)
            return
        call.final_error = final_error
        self._interrupt(call, UNWIND_SECONDS)
        # Told before anything unwinds, unless a question has to be withdrawn first.
        if call.questions is None and not call.pauses:
            self._conclude(call, None)

    async def emptied(self) -> None:
        """Wait, while draining, until nothing is in flight."""
        await self._ended.until(lambda: not (self.calls or self._reserved))

    def _own_timer(self, call: Call) -> DeadlineTimer:
        """A server that nothing has started may be called from any loop."""
        return DeadlineTimer(current_loop(), partial(self._check_deadlines, [call]))

    def _check_deadlines(self, calls: Iterable[Call], now: float) -> float:
        next_time = math.inf
        for call in tuple(calls):
            if call.deadline <= now:
                self._time_out(call)
            if call.answer_by <= now:
                call.answer_by = math.inf
                self._conclude(call, None)
            next_time = min(next_time, call.deadline, call.answer_by)
        return next_time

    def _time_out(self, call: Call) -> None:
        call.deadline = math.inf
        if call.cleanup is not None:
            log.error(
                "A dependency of %s did not close in time (MCP_CLEANUP_TIMEOUT)",
                call.name,
            )
            call.cleanup.shield = False
            if call.stopped:
                self._cancel_task(call)
        if not call.stopped:
            call.timed_out = True
            with logging_for(call):
                log.warning("%s timed out after %g s", call.name, call.timeout)
            self._interrupt(call, UNWIND_SECONDS)

    def _interrupt(self, call: Call, answer_within: float) -> None:
        # Once only: a second cancellation would cut the handler's cleanup short.
        if not call.stopped:
            call.stopped = True
            self._cancel_task(call)
        if call.deliver is not None:
            time = call.timer.loop.now() + answer_within
            call.answer_by = min(call.answer_by, time)
            call.timer.check_by(call.answer_by)

    def _cancel_task(self, call: Call) -> None:
        def is_shielded() -> bool:
            return call.cleanup is not None and call.cleanup.shield

        if call.task is not None:
            call.timer.loop.cancel(call.task, self._limits.cleanup_timeout, is_shielded)

    def _conclude(self, call: Call, reply: bytes | None) -> None:
        """Deliver the reply. The task and the timer race here, and the first wins."""
        deliver = call.deliver
        if deliver is None:
            return
        if call.is_closed:  # The client cancelled, and expects no reply.
            reply = None
        elif reply is None and call.kind == REQUEST and call.stopped:
            reply = _stopped_reply(call)
        call.deliver = None
        call.is_closed = True  # Nothing may follow the reply.
        deliver(call, reply)


def _busy(message: str) -> Refusal:
    return Refusal(UNAVAILABLE, message, {"retryAfter": 1})


def _stopped_reply(call: Call) -> bytes:
    if call.final_error is not None:
        return refuse(call, call.final_error)
    return failure_reply(call, unfinished(call))
