"""Cancelling an asyncio task so that both asyncio's and anyio's habits hold.

Code written for asyncio expects one CancelledError, and then waits in its `finally`.
Code written for anyio expects none inside a shield. Neither library has a public way
to ask where a task stands, so this reads private names of both.
"""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from anyio._backends._asyncio import AsyncIOBackend, CancelScope, _task_states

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

    def deliver(self) -> None:
        task = self._task
        if task.done():
            return
        if task is asyncio.current_task(task.get_loop()) or self._held():
            return self._retry_after_next_step()
        job = _alert_worker_thread(task)
        state = _task_states.get(task)
        if state is not None and _is_shielded(state.cancel_scope):
            return self._retry_after_next_step(job)
        task.cancel()
        self._wait_for_cleanup()

    def _wait_for_cleanup(self) -> None:
        self._timer = self._task.get_loop().call_later(self._patience, self.deliver)
        self._patience = INSIST_EVERY

    def _retry_after_next_step(self, job: asyncio.Future[Any] | None = None) -> None:
        """Only a step of its own takes a task out of a shield, so nothing polls."""
        waiter = self._task._fut_waiter  # type: ignore[attr-defined]
        if waiter is None:
            self._task.get_loop().call_soon(self.deliver)
        else:
            # Callbacks run in order, and the task's own was added first.
            waiter.add_done_callback(lambda _: self._stepped(job))

    def _stepped(self, job: asyncio.Future[Any] | None) -> None:
        failure = None
        if job is not None and job.done() and not job.cancelled():
            failure = job.exception()
        # The thread may have raised the cancellation on our behalf.
        if isinstance(failure, asyncio.CancelledError) and not self._task.done():
            self._wait_for_cleanup()
        else:
            self.deliver()

    def _ended(self, _: object) -> None:
        if self._timer is not None:
            self._timer.cancel()


def is_derailed(task: Any) -> bool:
    """Whether the current task has cancelled itself, or has an anyio scope open."""
    state = _task_states.get(task)
    return bool(task._must_cancel or (state and state.cancel_scope))


def _alert_worker_thread(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    """If the task awaits `to_thread.run_sync`, let `check_cancelled` raise there.

    Returns the future that will hold the outcome of the alerted thread.
    """
    names = _locals_of_run_sync(task)
    watched = names.get("worker_scope")
    if watched is None or _is_shielded(names["scope"]._parent_scope):
        return None
    # `cancel()` would end the wait for the thread, and swallow what that raises.
    watched.__class__ = _CancelledForThreads
    return names.get("future")


def _locals_of_run_sync(task: asyncio.Task[Any]) -> Mapping[str, Any]:
    """Its frame need not be the innermost: anyio 4.17 goes on into `asyncio.wait`."""
    code = AsyncIOBackend.run_sync_in_worker_thread.__code__
    awaited: object = task.get_coro()
    while inspect.iscoroutine(awaited):
        if awaited.cr_code is code and awaited.cr_frame is not None:
            return awaited.cr_frame.f_locals
        awaited = awaited.cr_await
    return {}


class _CancelledForThreads(CancelScope):
    """A scope that is as it was on the event loop, and cancelled anywhere else."""

    __slots__ = ()

    @property
    def cancel_called(self) -> bool:
        return self._cancel_called or asyncio._get_running_loop() is None


def _is_shielded(scope: Any) -> bool:
    while scope is not None:
        if scope.shield:
            return True
        scope = scope._parent_scope
    return False
