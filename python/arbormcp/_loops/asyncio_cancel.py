"""Cancels an asyncio task so that both asyncio's and anyio's habits hold.

Code written for asyncio expects one CancelledError, and then waits in its `finally`.
Code written for anyio expects none inside a shield. Neither library has a public way
to ask where a task stands, so this module reads private names of both.

`can_inspect_tasks` tries every one of those names, once. Nothing else here may be used
unless it has said yes, so a release that renames one cannot stop a server.
"""

import asyncio
import threading
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import anyio

from arbormcp._log.logger import get_logger

# Once its time for cleanup is over, a task is cancelled again at this interval.
REPEAT_SECONDS = 0.1

log = get_logger("arbormcp")

_task_states: Mapping[Any, Any] = {}  # anyio's record of each task's innermost scope.


@cache
def can_inspect_tasks() -> bool:
    """Whether the private names work as this module expects. Call it from a task."""
    global _task_states
    try:
        from anyio._backends._asyncio import _task_states as states

        _task_states = states
        works = _inspection_works()
    except (ImportError, AttributeError, LookupError, TypeError):
        works = False
    if not works:
        log.warning(
            "arbormcp does not know this version of anyio or asyncio, so calls run in "
            "cancel scopes, as on trio: cleanup that awaits needs "
            "anyio.CancelScope(shield=True). Upgrade arbormcp"
        )
    return works


def _inspection_works() -> bool:
    task: Any = asyncio.current_task()
    outer: Any
    with anyio.CancelScope() as outer, anyio.CancelScope() as inner:
        flag = _CancelledForThreads(outer)
        uncancelled, outer._cancel_called = outer._cancel_called, flag
        shows_flag = outer.cancel_called is flag
        outer._cancel_called = uncancelled
        works = (
            shows_flag
            and _scopes_of(task)[:2] == [inner, outer]
            and inner in outer._child_scopes
            and task._fut_waiter is None
            and isinstance(task._must_cancel, bool)
        )
    return works


def is_derailed(task: Any) -> bool:
    """Whether the current task has cancelled itself, or has an anyio scope open."""
    state = _task_states.get(task)
    return bool(task._must_cancel or (state and state.cancel_scope))


class Cancellation:
    """Cancels a task as soon as no shield covers it, and again if it will not end."""

    def __init__(
        self, task: asyncio.Task[Any], patience: float, held: Callable[[], bool]
    ) -> None:
        self._task = task
        self._patience = patience
        self._held = held
        self._timer: asyncio.TimerHandle | None = None
        task.add_done_callback(self._ended)

    def deliver(self) -> None:
        task = self._task
        if task.done():
            return
        if task is asyncio.current_task(task.get_loop()) or self._held():
            return self._retry_after_next_step()
        scopes = _scopes_of(task)
        flag = None
        if scopes and not scopes[-1].cancel_called:
            flag = scopes[-1]._cancel_called = _CancelledForThreads(scopes[-1])
        if any(scope.shield for scope in scopes):
            return self._retry_after_next_step(flag)
        task.cancel()
        self._wait_for_cleanup()

    def _wait_for_cleanup(self) -> None:
        self._timer = self._task.get_loop().call_later(self._patience, self.deliver)
        self._patience = REPEAT_SECONDS

    def _retry_after_next_step(
        self, flag: "_CancelledForThreads | None" = None
    ) -> None:
        """Only a step of its own takes a task out of a shield, so nothing polls."""
        waiter = self._task._fut_waiter  # type: ignore[attr-defined]
        if waiter is None:
            self._task.get_loop().call_soon(self._stepped, flag)
        else:
            # Callbacks run in order, and the task's own was added first.
            waiter.add_done_callback(lambda _: self._stepped(flag))

    def _stepped(self, flag: "_CancelledForThreads | None") -> None:
        # A thread has raised the cancellation on our behalf. A second one would cut
        # the handler's cleanup short.
        if flag is not None and flag.was_seen and not self._task.done():
            self._wait_for_cleanup()
        else:
            self.deliver()

    def _ended(self, _: object) -> None:
        if self._timer is not None:
            self._timer.cancel()


class _CancelledForThreads:
    """The `cancel_called` of a task's outermost scope: true only off the event loop.

    It makes `anyio.from_thread.check_cancelled` raise in the task's worker threads.
    `scope.cancel()` would too, but the scope would then swallow what the thread raises.
    """

    def __init__(self, scope: Any) -> None:
        self.was_seen = False
        self._scope = scope
        self._loop_thread = threading.get_ident()

    def __bool__(self) -> bool:
        if threading.get_ident() == self._loop_thread:
            return False
        # `to_thread.run_sync` waits in a shield of its own. A shield that has another
        # scope inside it is therefore the handler's, and holds for the thread too.
        if self._scope.shield and self._scope._child_scopes:
            return False
        self.was_seen = True
        return True


def _scopes_of(task: asyncio.Task[Any]) -> list[Any]:
    """The anyio scopes that a task has open, the innermost first."""
    scopes = []
    state = _task_states.get(task)
    scope = state and state.cancel_scope
    while scope is not None:
        scopes.append(scope)
        scope = scope._parent_scope
    return scopes
