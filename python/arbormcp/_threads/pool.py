"""The worker threads, and the queue in front of them."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from arbormcp._loops.current import current_loop
from arbormcp._loops.loop import Loop
from arbormcp._support.callables import is_async, is_coroutine

from .django import with_fresh_connections
from .job import Job

# A thread that is set aside is replaced, up to this many for each thread of the pool.
ASIDE_PER_THREAD = 10


class Threads:
    """Up to `size` daemon threads, started on demand. With 0, functions run inline."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.loop: Loop | None = None  # While a server runs; it saves a search.
        self._lock = threading.Lock()
        self._pending: OrderedDict[Job, None] = OrderedDict()
        self._idle: dict[threading.Thread, threading.Lock] = {}
        self._started = 0
        self._waking = 0  # Woken or started, and yet to look for a job.
        self._aside: set[Job] = set()
        self._most_aside = ASIDE_PER_THREAD * size if size > 1 else 0
        self._closed = False

    @property
    def busy(self) -> int:
        """How many threads are in a user's function."""
        with self._lock:
            return self._started - len(self._idle) - self._waking

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a hook of either kind.

        Busy handlers cannot keep it waiting, unless there is one thread.
        """
        if is_async(function):
            return await function(*args)
        return await self.run(partial(function, *args), urgent=True)

    async def run(self, function: Callable[[], Any], *, urgent: bool = False) -> Any:
        """Cancellation frees the caller at once. A function that has begun runs on."""
        if not self.size:
            value = function()
        else:
            job = self.new_job(function)
            try:
                self.submit(job, urgent)
                value = await job.result()
            finally:
                if job.outcome is None:
                    job.abandon()
                    if not self.withdraw(job):
                        self.set_aside(job)
        # A plain wrapper around a coroutine function looks plain until it is called.
        if is_coroutine(value):
            return await value
        return value

    def close(self) -> None:
        """End the idle threads now, and the busy ones when their function returns."""
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, {}
            self._waking += len(idle)
        for thread, wake in idle.items():
            wake.release()
            thread.join()

    def new_job(self, function: Callable[[], Any]) -> Job:
        """A job for the current task to wait for."""
        return Job(function, self.loop or current_loop())

    def submit(self, job: Job, urgent: bool) -> None:
        """Queue a job. An urgent one goes first, and gets a thread even past `size`."""
        urgent = urgent and self.size > 1
        with self._lock:
            self._pending[job] = None
            if urgent:
                self._pending.move_to_end(job, last=False)
            self._wake_thread(urgent)

    def withdraw(self, job: Job) -> bool:
        """Take a job out of the queue. False if a thread has taken it already."""
        with self._lock:
            if job not in self._pending:
                return False
            del self._pending[job]
            return True

    def set_aside(self, job: Job) -> None:
        """Stop counting a job's thread: nobody waits for it, or it only waits."""
        with self._lock:
            if job.outcome is None and len(self._aside) < self._most_aside:
                self._aside.add(job)
                self._wake_thread()

    def take_back(self, job: Job) -> None:
        """Count a job's thread again."""
        with self._lock:
            self._aside.discard(job)

    def _wake_thread(self, urgent: bool = False) -> None:
        """Wake or start one thread. Each wakes the next, so quick jobs wake few."""
        if not self._pending or (self._waking and not urgent):
            return
        if self._idle:
            _, wake = self._idle.popitem()
            wake.release()
        elif urgent or self._started - len(self._aside) < self.size:
            name = "arbormcp worker"
            threading.Thread(target=self._work, name=name, daemon=True).start()
            self._started += 1
        else:
            return
        self._waking += 1

    def _work(self) -> None:
        wake = threading.Lock()
        wake.acquire()
        done = None
        while True:
            with self._lock:
                job, leaving = self._next(done, wake)
            # Reported only now, so that whoever it wakes finds this thread idle.
            if done is not None:
                done.report()
            done = job
            if job is not None:
                # Not around each step of a `Lease`, which may hold a transaction.
                with_fresh_connections(job.run)
            elif leaving:
                return
            else:
                wake.acquire()

    def _next(self, done: Job | None, wake: threading.Lock) -> tuple[Job | None, bool]:
        """This thread's next job or, with none, whether the thread ends."""
        was_woken = done is None
        if done is None:
            self._waking -= 1
        else:
            self._aside.discard(done)
        surplus = self._started - len(self._aside) > self.size
        job, leaving = None, False
        if self._pending and (was_woken or not surplus):
            job, _ = self._pending.popitem(last=False)
        elif surplus or self._closed:
            self._started -= 1
            leaving = True
        else:
            self._idle[threading.current_thread()] = wake
        if self._pending and not self._waking:
            with suppress(RuntimeError):  # The system has no more threads.
                self._wake_thread()
        return job, leaving
