"""Cancelling an asyncio task so that both asyncio's and anyio's habits hold.

Code written for asyncio expects one CancelledError, and then waits in its `finally`.
Code written for anyio expects none inside a shield. Neither library has a public way
to ask where a task stands, so this reads private names of both.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from anyio._backends._asyncio import _task_states

# Once its time for cleanup is over, a task is cancelled again at this interval.
INSIST_EVERY = 0.1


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

    def deliver(self, _: object = None) -> None:
        task = self._task
        if task.done():
            return
        loop = task.get_loop()
        if task is asyncio.current_task(loop) or self._held() or _is_shielded(task):
            self._retry_after_next_step()
            return
        task.cancel()
        self._timer = loop.call_later(self._patience, self.deliver)
        self._patience = INSIST_EVERY

    def _retry_after_next_step(self) -> None:
        """Only a step of its own takes a task out of a shield, so nothing polls."""
        waiter = self._task._fut_waiter  # type: ignore[attr-defined]
        if waiter is None:
            self._task.get_loop().call_soon(self.deliver)
        else:
            # Callbacks run in order, and the task's own was added first.
            waiter.add_done_callback(self.deliver)

    def _ended(self, _: object) -> None:
        if self._timer is not None:
            self._timer.cancel()


def is_derailed(task: Any) -> bool:
    """Whether the current task has cancelled itself, or has an anyio scope open."""
    state = _task_states.get(task)
    return bool(task._must_cancel or (state and state.cancel_scope))


def _is_shielded(task: asyncio.Task[Any]) -> bool:
    state = _task_states.get(task)
    if state is None:
        return False
    scope = state.cancel_scope
    while scope is not None:
        if scope.shield:
            return True
        scope = scope._parent_scope
    return False
