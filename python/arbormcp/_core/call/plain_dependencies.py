"""A plain handler whose providers are all plain, in one visit to a worker thread.

The coroutines of `DependencyScope` run on that thread, where nothing suspends them.
"""

from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, TypeVar

import anyio

from arbormcp._support.callables import is_coroutine
from arbormcp._threads.job import Abandoned, Job, Sequel, block_on
from arbormcp._wire.errors import ToolError

from .dependencies import NO_ARGUMENTS, DependencyScope
from .replies import unfinished

T = TypeVar("T")


class PlainScope(DependencyScope):
    """The thread goes from the work to the cleanup without waiting for the loop.

    They are two jobs, so that the call's task can give up on the first, and still wait
    for the second and serve its `block_on`.
    """

    _work: Job
    _cleanup: Job
    _must_be_awaited = False  # The cleanup is under way, or has something to report.
    _has_succeeded = False

    # In the call's task.

    async def perform(self, work: Coroutine[Any, Any, T]) -> T:
        threads = self._call.services.threads
        self._work = threads.new_job(partial(_run_here, work))
        self._cleanup = Sequel(self._work, self._close_here)
        try:
            threads.submit(self._cleanup, urgent=False)
            return await self._work.result()  # type: ignore[no-any-return]
        except BaseException as error:
            is_cancelled = isinstance(error, anyio.get_cancelled_exc_class())
            if is_cancelled and self._call.stopped and self._has_succeeded:
                # The thread went on to commit before the loop heard of it. The caller
                # is better served by the result than by a time-out.
                assert self._work.outcome is not None
                return self._work.outcome[0]  # type: ignore[no-any-return]
            if self._work.outcome is None:
                self._work.abandon()
                if threads.withdraw(self._cleanup):
                    work.close()
                else:
                    threads.set_aside(self._cleanup)
            raise

    @property
    def needs_closing(self) -> bool:
        # In this order, since the thread sets the flag before it empties the list.
        return bool(self._exits) or self._must_be_awaited

    async def close(self, error: BaseException | None) -> None:
        """The thread has chosen between commit and rollback, or is about to."""
        shown = await self._cleanup.result()
        if error is None and isinstance(shown, Abandoned):
            raise ToolError(unfinished(self._call))

    def release(self) -> None:
        if self._cleanup.outcome is None:
            self._cleanup.abandon()
            if self.needs_closing:  # It has outlasted the cleanup time-out.
                self._call.services.threads.set_aside(self._cleanup)
        del self._cleanup  # It leads back here, and a circle would keep the result.

    # On the thread.

    async def run(
        self,
        function: Callable[..., Any],
        is_async: bool,
        arguments: Mapping[str, Any] = NO_ARGUMENTS,
    ) -> Any:
        if self._is_stopped():
            raise ToolError(unfinished(self._call))
        value = function(**arguments)
        # A plain wrapper around a coroutine function looks plain until it is called.
        if is_coroutine(value):
            return block_on(value)
        return value

    async def _on_thread(
        self, leave: Callable[[BaseException | None], None], error: BaseException | None
    ) -> None:
        leave(error)

    def _close_here(self) -> BaseException | None:
        """Gives the failure that the providers were shown, if any."""
        if not self._exits:
            return None
        self._must_be_awaited = True
        # Whoever cancels a detached call looks at `commit` and then stops it, in one
        # step of the loop. So for such a call the choice is made on the loop as well.
        settle = _run_here if self._call.background is None else block_on
        try:
            failure = settle(self._settle())
        except Abandoned as abandoned:
            failure = abandoned
        _run_here(super().close(failure))
        self._must_be_awaited = failure is not None
        return failure

    async def _settle(self) -> BaseException | None:
        """How the run has ended. From a success there is no way back."""
        assert self._work.outcome is not None
        _, failure = self._work.outcome
        if self._is_stopped():
            return Abandoned()
        if failure is None and self.returned_error is None:
            self._has_succeeded = True
            self._begin_commit()
        return failure

    def _is_stopped(self) -> bool:
        """Middleware's own cancel scope abandons the work, and stops no call."""
        return self._call.stopped or self._work.abandoned


def _run_here(steps: Coroutine[Any, Any, T]) -> T:
    """The value of a coroutine that never has to wait."""
    try:
        steps.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    raise AssertionError("A plain step has awaited the event loop.")
