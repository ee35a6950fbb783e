"""One worker thread, kept for several steps of one call."""

from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar, copy_context
from queue import SimpleQueue
from typing import Any

from arbormcp._loops.current import name_loop

from .job import Job
from .pool import Threads


class Lease:
    """Runs steps in order, on one thread and in one context, as `sqlite3` needs.

    The thread is taken at the first step. A step that has been given to it runs even
    if its caller is cancelled, so what was entered is always left.
    """

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._steps: SimpleQueue[Job | None] = SimpleQueue()
        self._holder: Job | None = None
        self._context = Context()
        self._inherited: dict[ContextVar[Any], Any] = {}
        self.behind = False  # The thread is in a step that nobody waits for.

    async def run(self, function: Callable[[], Any]) -> Any:
        """Run one step. Cancellation frees the caller at once."""
        if not self._threads.size:
            value = function()
        else:
            value = await self._on_thread(function)
        if isinstance(value, Coroutine):
            return await value
        return value

    def pause(self) -> None:
        """While the call awaits other things, its thread takes no place in the pool."""
        if self._holder is not None:
            self._threads.set_aside(self._holder)

    def end(self) -> None:
        """Give the thread back, once it has run the steps that it has been given."""
        if self._holder is not None:
            self._steps.put(None)
            self._steps, self._holder = SimpleQueue(), None

    async def _on_thread(self, function: Callable[[], Any]) -> Any:
        threads, steps, variables = self._threads, self._steps, copy_context()

        def step() -> Any:
            self._inherit(variables)
            return function()

        job = threads.new_job(step)
        job.context = self._context
        steps.put(job)
        if self._holder is None:
            self._holder = threads.new_job(lambda: _follow(steps))
            threads.submit(self._holder, urgent=False)
        elif not self.behind:
            threads.take_back(self._holder)
        try:
            return await job.result()
        finally:
            self.behind = job.outcome is None
            if self.behind:
                self._abandon(job, self._holder)

    def _abandon(self, job: Job, holder: Job) -> None:
        job.abandon()
        if self._threads.withdraw(holder):  # Nothing has run, and now nothing will.
            self._steps, self._holder, self.behind = SimpleQueue(), None, False
        else:
            self._threads.set_aside(holder)

    def _inherit(self, variables: Context) -> None:
        """Take over what the task has set since the last step."""
        for variable, value in variables.items():
            if self._inherited.get(variable, self) is not value:
                self._inherited[variable] = value
                variable.set(value)
        name_loop(None)


def _follow(steps: SimpleQueue[Job | None]) -> None:
    while (job := steps.get()) is not None:
        job.run()
        job.report()
