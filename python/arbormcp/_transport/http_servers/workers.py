"""Several processes behind one listening socket.

Each worker is the same command line run afresh, so nothing is forked. Its link to the
parent, a socket pair, brings it the state key and takes back word that it has started.
The end of the link tells it to stop: unlike a signal, that also happens when the parent
is killed, and never counts as a second Ctrl-C.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from arbormcp._log.logger import get_logger
from arbormcp._wire.errors import Error, StartupError

VARIABLE = "ARBORMCP_WORKER"
TICK = 0.1
# The pause before a replacement doubles while workers keep dying young.
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 10.0
HEALTHY_AFTER = 30.0

log = get_logger("arbormcp.workers")


class Parent:
    """A worker's link to the process that started it."""

    def __init__(self, listener: int, link: int) -> None:
        self.listener = socket.socket(fileno=listener)
        self._link = socket.socket(fileno=link)
        self.listener.set_inheritable(False)
        self._link.set_inheritable(False)
        self._link.settimeout(None)
        self.state_key = self._link.recv(1024).decode()

    def report_started(self) -> None:
        with suppress(OSError):
            self._link.send(b".")

    def on_stop_request(self, stop: Callable[[], None]) -> None:
        """Call `stop` when the link ends. In a thread, as the loop may be blocked."""

        def watch() -> None:
            with suppress(OSError):
                self._link.recv(1)
            stop()

        threading.Thread(target=watch, name="arbormcp parent link", daemon=True).start()


def find_parent() -> Parent | None:
    """None unless this process is a worker."""
    inherited = os.environ.pop(VARIABLE, "")
    if not inherited:
        return None
    listener, link, inode = map(int, inherited.split())
    # A process that the worker started while importing has the variable too.
    with suppress(OSError):
        if os.fstat(link).st_ino == inode:
            return Parent(listener, link)
    return None


class Worker:
    """The parent's record of one worker process, and of each that replaces it."""

    def __init__(
        self, listener: socket.socket, state_key: str, directory: str | None
    ) -> None:
        self._listener = listener
        self._state_key = state_key
        self._directory = directory
        self._pause = FIRST_PAUSE
        self._due: float | None = None
        self._is_replacement = False
        self._start()

    def replace_if_ended(self) -> None:
        now = time.monotonic()
        if self._due is None:
            status = self.process.poll()
            if status is not None:
                self._plan_replacement(status, now)
        elif now >= self._due:
            self._is_replacement = True
            try:
                self._start()
            except OSError as error:
                log.error("Cannot start a worker: %s", error)
                self._due = now + LONGEST_PAUSE

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)

    def ended_well(self) -> bool:
        status = self.process.wait()
        return not self._had_started() or status == 0

    def _plan_replacement(self, status: int, now: float) -> None:
        started = self._had_started()
        if not (started or self._is_replacement):
            raise StartupError(
                f"A worker failed to start (status {status}). Its own error is above."
            )
        if started and (status == 0 or now > self._born + HEALTHY_AFTER):
            self._pause = FIRST_PAUSE
        log.warning(
            "Worker %d ended (status %d); replacing it in %g s",
            self.process.pid,
            status,
            self._pause,
        )
        self._due = now + self._pause
        self._pause = min(2 * self._pause, LONGEST_PAUSE)

    def _start(self) -> None:
        self._link, theirs = socket.socketpair()
        with theirs:
            self._link.sendall(self._state_key.encode())
            listener, link = self._listener.fileno(), theirs.fileno()
            self.process = subprocess.Popen(
                [sys.executable, *sys.orig_argv[1:]],
                cwd=self._directory,
                env={
                    **os.environ,
                    VARIABLE: f"{listener} {link} {os.fstat(link).st_ino}",
                },
                stdin=subprocess.DEVNULL,
                pass_fds=(listener, link),
            )
        self._born, self._due = time.monotonic(), None

    def _had_started(self) -> bool:
        with self._link, suppress(OSError):
            self._link.setblocking(False)
            return bool(self._link.recv(1))
        return False


def check_workers() -> None:
    if os.name != "posix":
        raise StartupError(
            "Several workers (MCP_WORKERS) need Linux or macOS. "
            "Run replicas behind a proxy."
        )
    in_main_thread = threading.current_thread() is threading.main_thread()
    if sys.argv[0] in ("", "-") or not in_main_thread:
        raise StartupError(
            "Several workers (MCP_WORKERS) need run() in the main thread of a script "
            "or module."
        )


def keep_workers(
    count: int, listener: socket.socket, state_key: str, directory: str | None
) -> None:
    """Until the first signal, which drains them all. The second kills them."""
    workers: list[Worker] = []
    signalled = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal signalled
        if signalled:
            for worker in workers:
                worker.process.kill()
            os._exit(128 + number)
        signalled = True

    previous = {
        number: signal.signal(number, handle)
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        workers.extend(Worker(listener, state_key, directory) for _ in range(count))
        while not signalled:
            for worker in workers:
                worker.replace_if_ended()
            time.sleep(TICK)
    finally:
        listener.close()  # Or connections would queue, and nobody would take them.
        for worker in workers:
            worker.ask_to_stop()
        outcomes = [worker.ended_well() for worker in workers]
        for number, handler in previous.items():
            signal.signal(number, handler)
    if not all(outcomes):
        raise Error("A worker failed while shutting down.")
