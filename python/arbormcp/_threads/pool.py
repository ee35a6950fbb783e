"""The worker threads, and the queue in front of them."""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from arbormcp._support.callables import is_async

from .job import Abandoned, Job

# Functions that run on after a time-out are replaced, up to this many for each thread of the pool.
STRANDED_PER_THREAD = 10


class Threads:
    """Up to `size` daemon threads, started on demand. With a size of 0, functions run on the loop."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._lock = threading.Lock()
        self._pending: OrderedDict[Job, None] = OrderedDict()
        self._idle: dict[threading.Thread, threading.Lock] = {}
        self._started = 0
        self._coming = 0  # woken or started, and yet to look for a job
        self._stranded: set[Job] = (
            set()
        )  # running with nobody waiting, so their threads do not count
        self._most_stranded = STRANDED_PER_THREAD * size if size > 1 else 0
        self._closed = False

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a hook of either kind. Busy handlers cannot keep it waiting, unless there is one thread."""
        if is_async(function):
            return await function(*args)
        return await self.run(partial(function, *args), urgent=True)

    async def run(self, function: Callable[[], Any], *, urgent: bool = False) -> Any:
        """Cancellation frees the caller at once; a function that has begun runs on unheard."""
        if not self.size:
            value = function()
        else:
            job = Job(function)
            try:
                self.submit(job, urgent)
                value = await job.result()
            finally:
                if job.outcome is None:
                    self._abandon(job)
        # A plain wrapper around a coroutine function looks plain until it is called.
        return await value if inspect.iscoroutine(value) else value

    def close(self) -> None:
        """End the idle threads now, and the busy ones when their function returns."""
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, {}
            self._coming += len(idle)
        for thread, wake in idle.items():
            wake.release()
            thread.join()

    def submit(self, job: Job, urgent: bool) -> None:
        urgent = urgent and self.size > 1
        with self._lock:
            self._pending[job] = None
            if urgent:
                self._pending.move_to_end(job, last=False)
            self._summon(urgent)

    def _abandon(self, job: Job) -> None:
        job.abandoned = True
        job.replies.put((None, Abandoned()))
        with self._lock:
            if job in self._pending:
                del self._pending[job]
            elif job.outcome is None and len(self._stranded) < self._most_stranded:
                self._stranded.add(job)
                self._summon()

    def _summon(self, urgent: bool = False) -> None:
        """One at a time: each thread summons the next, so a run of quick jobs wakes few."""
        if not self._pending or (self._coming and not urgent):
            return
        if self._idle:
            self._idle.popitem()[1].release()
        elif urgent or self._started - len(self._stranded) < self.size:
            threading.Thread(
                target=self._work, name="arbormcp worker", daemon=True
            ).start()
            self._started += 1
        else:
            return
        self._coming += 1

    def _work(self) -> None:
        wake = threading.Lock()
        wake.acquire()
        done = None
        while True:
            with self._lock:
                if done is None:
                    self._coming -= 1
                else:
                    self._stranded.discard(done)
                surplus = self._started - len(self._stranded) > self.size
                job = None
                if self._pending and (
                    done is None or not surplus
                ):  # a summoned thread always takes one
                    job = self._pending.popitem(last=False)[0]
                if leaving := job is None and (surplus or self._closed):
                    self._started -= 1
                elif job is None:
                    self._idle[threading.current_thread()] = wake
                with suppress(
                    RuntimeError
                ):  # the system has no more threads, so the rest wait for this one
                    self._summon()
            # Reported only now, so that whoever it wakes finds this thread idle.
            if done is not None:
                done.call_soon(done.woken.set)
            done = job
            if job is not None:
                job.run()
            elif leaving:
                return
            else:
                wake.acquire()
