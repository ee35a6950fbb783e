"""Runs calls apart from each other without paying for a task each, and knows which are still running."""

import math
import operator
from collections.abc import Callable, Coroutine, Generator
from contextvars import copy_context
from types import coroutine
from typing import Any, TypeVar

import anyio

from arbormcp._support.settings import MIB

from .call import Call

MAX_HELD_BYTES = 512 * MIB

T = TypeVar("T")
Work = Coroutine[Any, Any, bytes | None]


class InFlight:
    def __init__(self) -> None:
        self.waiting: set[Call] = set()
        self.held = 0  # the bytes of their requests
        self._by_id: dict[tuple[str | None, int | str], Call] = {}
        self._emptied: anyio.Event | None = None

    @coroutine
    def run(
        self,
        call: Call,
        work: Work,
        scope: anyio.CancelScope,
        on_wait: Callable[[], object] | None = None,
    ) -> Generator[Any, Any, bytes | None]:
        """Await `work` in this task, with context variables of its own.

        Most calls finish without waiting. Nothing can cancel those, so they need no timer or entry
        here, and `scope` stays fit for the next. A call that does wait takes the scope and the task
        for itself; `on_wait` tells the transport so.
        """
        step = copy_context().run
        try:
            signal = step(work.send, None)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]

        key = call.peer.key, call.id
        call.scope = scope
        if call.timeout != math.inf:
            call.allow(call.timeout)
        self.enlist(call)
        if call.peer.key is not None:
            self._by_id[key] = call
        try:
            if on_wait is not None:
                on_wait()
            return (yield from _resume(work, signal, step))
        finally:
            if self._by_id.get(key) is call:
                del self._by_id[key]
            if call.task is None:  # a task is in flight until its outcome is saved
                self.land(call)

    def enlist(self, call: Call) -> None:
        if call not in self.waiting:
            self.waiting.add(call)
            self.held += len(call.body)

    def land(self, call: Call) -> None:
        self.waiting.remove(call)
        self.held -= len(call.body)
        if self._emptied is not None and not self.waiting:
            self._emptied.set()

    def cancel(self, peer_key: str, id: int | str) -> bool:
        call = self._by_id.get((peer_key, id))
        if call is not None:
            call.cancel()
        return call is not None

    async def emptied(self) -> None:
        while self.waiting:
            self._emptied = anyio.Event()
            await self._emptied.wait()


@coroutine
def timed(
    work: Coroutine[Any, Any, T], scope: anyio.CancelScope, seconds: float
) -> Generator[Any, Any, T]:
    """Await `work` under a deadline on `scope`. The timer is set only if `work` has to wait."""
    try:
        signal = work.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    scope.deadline = anyio.current_time() + seconds
    try:
        return (yield from _resume(work, signal, operator.call))
    finally:
        scope.deadline = math.inf


def _resume(
    work: Coroutine[Any, Any, T], signal: Any, step: Callable[..., Any]
) -> Generator[Any, Any, T]:
    """Carry on with a coroutine that has yielded `signal`, as `await` would have."""
    try:
        while True:
            try:
                wakeup = yield signal
            except BaseException as error:
                signal = step(work.throw, error)
            else:
                signal = step(work.send, wakeup)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
