"""Handles SIGINT, SIGTERM and SIGHUP, and ends a process whose shutdown hangs."""

import os
import signal
import sys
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
        if sys.platform == "win32":  # Ctrl-Break is all that one group can be sent.
            return [signal.SIGINT, signal.SIGTERM, signal.SIGBREAK]
        return [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        return [signal.SIGTERM]
    return []


@contextmanager
def reload_on_hangup(
    reload: Callable[[], None], stop: Callable[[], None], *, own_process: bool
) -> Iterator[None]:
    """SIGHUP calls `reload` inside the handler, or `stop` if the terminal has gone.

    In someone else's process, the signal is taken only where it would kill.
    """
    if sys.platform == "win32" or threading.current_thread() != threading.main_thread():
        yield
        return
    previous, process = signal.getsignal(signal.SIGHUP), os.getpid()
    # Under nohup the signal is ignored, to say that we are to outlive the terminal.
    needs_terminal = previous is not signal.SIG_IGN and _has_terminal()

    def handle(number: int, frame: FrameType | None) -> None:
        if os.getpid() != process:  # A forked child.
            signal.signal(number, previous)
            signal.raise_signal(number)
        elif needs_terminal and not _has_terminal():
            stop()
        else:
            reload()

    # A handler of the program's own stays, since it may reopen its logs.
    if previous is signal.SIG_DFL or (own_process and previous is signal.SIG_IGN):
        signal.signal(signal.SIGHUP, handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGHUP) is handle:
            signal.signal(signal.SIGHUP, previous)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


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
