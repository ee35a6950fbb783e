"""Handles SIGINT and SIGTERM, and ends a process whose shutdown hangs."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from arbormcp._log.logger import get_logger
from arbormcp._log.sink import flush

log = get_logger("arbormcp")


@contextmanager
def stop_on_signals(stop: Callable[[], None], *, own_process: bool) -> Iterator[None]:
    """The first signal calls `stop`, inside the handler. The second exits at once."""
    numbers = _signals_to_take(own_process)
    process = os.getpid()
    signalled = False

    # Not the loop's handler, so that the second signal works while the loop is blocked.
    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal signalled
        is_forked_child = os.getpid() != process  # As in a multiprocessing pool.
        if is_forked_child:
            signal.signal(number, previous[signal.Signals(number)])
            return signal.raise_signal(number)
        if signalled:
            os._exit(128 + number)
        signalled = True
        stop()

    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _signals_to_take(own_process: bool) -> list[signal.Signals]:
    """In someone else's process only SIGTERM, and only where it would kill."""
    if threading.current_thread() is not threading.main_thread():
        return []
    if own_process:
        return [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        return [signal.SIGTERM]
    return []


class LastResort:
    """Ends the process if code that ignores cancellation holds it past a deadline."""

    def __init__(self) -> None:
        self._timers: list[threading.Timer] = []

    def arm(self, seconds: float, status: int) -> None:
        seconds = min(seconds, threading.TIMEOUT_MAX)
        timer = threading.Timer(seconds, self._exit, [status])
        timer.daemon = True
        self._timers.append(timer)
        timer.start()

    def disarm(self) -> None:
        for timer in self._timers:
            timer.cancel()

    def _exit(self, status: int) -> None:
        log.error("Something ignores cancellation; exiting without it")
        flush(0.5)
        os._exit(status)
