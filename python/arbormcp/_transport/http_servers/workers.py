"""Several processes behind one listening socket.

Each worker is the same command line run afresh, so nothing is forked. Its link to the
parent is a socket pair, on which the parent asks and the worker answers:

    the parent sends                  the worker answers
    the state key, `Files`, the lock  its `Files`, once it has started
    `Files`, to reload                a `BEAT` each second, and then its new `Files`,
                                      or None if that failed
    `RETIRE`                          nothing: it leaves its clients to the others

`Files` is what the server's config files say, in bytes that only workers read. A worker
that is sent None reads the files themselves. So all workers serve the one reading that
was last found good, also one that starts while a file on disk is bad.

The lock is that of `sole_worker`. While a worker holds it, the parent keeps no other.

The end of the link tells a worker to stop: unlike a signal, that also happens when the
parent is killed, and never counts as a second Ctrl-C.
"""

import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from itertools import count
from tempfile import TemporaryDirectory
from types import FrameType
from typing import Any, NamedTuple

from arbormcp._lifecycle.signals import reload_on_hangup
from arbormcp._log.logger import get_logger
from arbormcp._loops.current import current_loop
from arbormcp._store.sole_worker import SoleWorkerLock, last_holder, new_lock_file
from arbormcp._wire.errors import Error, StartupError

VARIABLE = "ARBORMCP_WORKER"
TICK = 0.1
# The pause before a replacement doubles while workers keep dying young.
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 10.0
HEALTHY_AFTER = 30.0

# For this long a worker that is replaced takes no connection, and answers on those
# that it has. Were it to drain at once, it would close some as a request arrives.
RETIRING_SECONDS = 2.0
RETIRE = "retire"

# A reload can take minutes. Its beats come from the event loop, and show that it runs.
BEAT = b"."  # No pickle begins with it.
BEAT_SECONDS, FROZEN_SECONDS = 1.0, 10.0

Files = bytes | None

_LINK_ENDED = (OSError, EOFError, pickle.UnpicklingError)
_worker_numbers = count(1)

log = get_logger("arbormcp.workers")


class Parent:
    """A worker's link to the process that started it."""

    state_key: str
    files: Files

    def __init__(self, listener: int, link: int) -> None:
        self.listener = socket.socket(fileno=listener)
        self._link = socket.socket(fileno=link)
        self.listener.set_inheritable(False)
        self._link.set_inheritable(False)
        self._link.settimeout(None)
        self._listening = listener, os.fstat(listener)
        self._answered = threading.Event()
        self._sending = threading.Lock()  # No beat may land in or behind an answer.
        try:
            self.state_key, self.files, lock, number = _receive(self._link)
        except _LINK_ENDED:
            raise StartupError("The parent of this worker has ended.") from None
        self.sole_worker = SoleWorkerLock(lock, number)

    def answer(self, files: Files) -> None:
        with self._sending:
            self._answered.set()
        with suppress(OSError):
            _send(self._link, files)

    def _beat(self) -> None:
        with self._sending, suppress(OSError):
            if not self._answered.is_set():
                self._link.send(BEAT, socket.MSG_DONTWAIT)

    def listen(
        self,
        reload: Callable[[Files], None],
        retire: Callable[[], None],
        stop: Callable[[], None],
    ) -> None:
        """Call these as the parent asks. In a thread, as the loop may be blocked."""
        loop = current_loop()

        def keep_beating(answered: threading.Event) -> None:
            while not answered.wait(BEAT_SECONDS):
                loop.call_from_thread(self._beat)

        def watch() -> None:
            with suppress(*_LINK_ENDED):
                while (message := _receive(self._link)) != RETIRE:
                    self._answered = threading.Event()
                    threading.Thread(
                        target=keep_beating, args=[self._answered], daemon=True
                    ).start()
                    reload(message)
                retire()
                time.sleep(RETIRING_SECONDS)
            stop()

        threading.Thread(target=watch, name="arbormcp parent link", daemon=True).start()

    def stop_accepting(self) -> None:
        """Put a socket that nobody can reach in the listener's place.

        An HTTP server can only stop accepting along with closing its idle connections.
        """
        descriptor, listener = self._listening
        with (
            suppress(OSError),
            TemporaryDirectory() as folder,
            socket.socket(socket.AF_UNIX) as idle,
        ):
            idle.bind(os.path.join(folder, "idle"))
            idle.listen()
            idle.setblocking(False)
            # After a signal of its own it has closed that, and the number is another's.
            if os.path.samestat(os.fstat(descriptor), listener):
                os.dup2(idle.fileno(), descriptor, inheritable=False)


@cache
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


def _send(link: socket.socket, message: object) -> None:
    link.sendall(pickle.dumps(message))


def _receive(link: socket.socket) -> Any:
    """The two ends take turns, so the buffer holds no part of a later message."""
    with link.makefile("rb") as stream:
        return pickle.load(stream)


class Launch(NamedTuple):
    """What every worker is started with."""

    listener: socket.socket
    state_key: str
    directory: str | None


class Worker:
    """The parent's end of one worker process. Raises `OSError` if it cannot begin."""

    def __init__(self, launch: Launch, lock: int, files: Files) -> None:
        self._link, theirs = socket.socketpair()
        with theirs:
            listener, link = launch.listener.fileno(), theirs.fileno()
            self.process = subprocess.Popen(
                [sys.executable, *sys.orig_argv[1:]],
                cwd=launch.directory,
                env={
                    **os.environ,
                    VARIABLE: f"{listener} {link} {os.fstat(link).st_ino}",
                },
                stdin=subprocess.DEVNULL,
                pass_fds=(listener, link, lock),
            )
        self.number = next(_worker_numbers)
        self.born = self.heard = time.monotonic()
        self._thread = ThreadPoolExecutor(1, "arbormcp worker link")
        self.start = self.ask((launch.state_key, files, lock, self.number))

    def ask(self, message: object) -> Future[Files]:
        """Its answer, which is None also if it ends first."""

        def exchange() -> Files:
            with suppress(*_LINK_ENDED):
                _send(self._link, message)
                while self._link.recv(1, socket.MSG_PEEK) == BEAT:
                    self._link.recv(1)
                    self.heard = time.monotonic()
                answer: Files = _receive(self._link)
                return answer
            return None

        self.heard = time.monotonic()
        if not self.has_ended():
            return self._thread.submit(exchange)
        nothing: Future[Files] = Future()  # `finish` may have ended the thread.
        nothing.set_result(None)
        return nothing

    def has_started(self) -> bool:
        return self.start.done() and self.start.result() is not None

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)

    def finish(self) -> bool:
        """Waits for its end, and says whether it had started."""
        self.process.wait()
        with suppress(OSError):  # A process that it forked may hold the other end.
            self._link.shutdown(socket.SHUT_RDWR)
        self._thread.shutdown()
        self._link.close()
        return self.start.result() is not None


class _Place:
    """One of the server's workers, and each that replaces it when it has ended."""

    def __init__(self, worker: Worker, *, is_replacement: bool = False) -> None:
        self.worker = worker
        self._pause = FIRST_PAUSE
        self._due: float | None = None
        self._is_replacement = is_replacement

    def take(self, worker: Worker) -> None:
        self.worker, self._due, self._is_replacement = worker, None, True

    def replace_if_ended(self, launch: Launch, lock: int, files: Files) -> None:
        now = time.monotonic()
        if self._due is None:
            if self.worker.has_ended():
                self._plan_replacement(now)
        elif now >= self._due:
            try:
                self.take(Worker(launch, lock, files))
            except OSError as error:
                log.error("Cannot start a worker: %s", error)
                self._due = now + LONGEST_PAUSE

    def _plan_replacement(self, now: float) -> None:
        started, process = self.worker.finish(), self.worker.process
        status = process.returncode
        if not (started or self._is_replacement):
            raise StartupError(
                f"A worker failed to start (status {status}). Its own error is above."
            )
        if started and (status == 0 or now > self.worker.born + HEALTHY_AFTER):
            self._pause = FIRST_PAUSE
        log.warning(
            "Worker %d ended (status %d); replacing it in %g s",
            process.pid,
            status,
            self._pause,
        )
        self._due = now + self._pause
        self._pause = min(2 * self._pause, LONGEST_PAUSE)


class _Stopping(Exception):
    """Ends a reload that is under way."""


class Workers:
    """The parent: it keeps its workers running, and passes SIGHUP on to them.

    Args:
        files: What the server's config files say.
        in_place: Whether those files are the whole server, so that a worker can reload
            it. Otherwise only a new process can.
        patience: The seconds within which a worker starts or reloads, or is killed.
    """

    def __init__(
        self, launch: Launch, files: Files, *, in_place: bool, patience: float
    ) -> None:
        self._launch = launch
        self._files = files
        self._in_place = in_place
        self._patience = patience
        self._lock = new_lock_file()
        self._places: list[_Place] = []
        self._next_refill = 0.0
        self._others: list[Worker] = []  # Those that drain, or are yet to take a place.
        self._is_stopping = self._is_signalled = self._must_reload = False

    def keep(self, count: int) -> None:
        """Until the first signal, which drains them all. The second kills them."""
        previous = {
            number: signal.signal(number, self._on_signal)
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        with reload_on_hangup(self._on_hangup, self._stop, own_process=True):
            try:
                for _ in range(count):
                    self._places.append(_Place(self._new_worker()))
                with suppress(_Stopping):
                    self._tend(count)
            finally:
                # Or connections would queue, and nobody would take them.
                self._launch.listener.close()
                for worker in self._all():
                    worker.ask_to_stop()
                failures = [
                    one.finish() and one.process.returncode for one in self._all()
                ]
                for number, handler in previous.items():
                    signal.signal(number, handler)
                os.close(self._lock)
        if any(failures):
            raise Error("A worker failed while shutting down.")

    def _new_worker(self) -> Worker:
        return Worker(self._launch, self._lock, self._files)

    def _all(self) -> list[Worker]:
        return [place.worker for place in self._places] + self._others

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_signalled:
            for worker in self._all():
                worker.process.kill()
            os._exit(128 + number)
        self._is_signalled = self._is_stopping = True

    def _on_hangup(self) -> None:
        self._must_reload = True

    def _stop(self) -> None:
        self._is_stopping = True

    def _tend(self, count: int) -> None:
        while not self._is_stopping:
            self._keep_only_the_holder()
            self._replace_ended()
            self._refill(count)
            for worker in [one for one in self._others if one.has_ended()]:
                worker.finish()
                self._others.remove(worker)
            # Each reload in turn leaves workers that drain, so it waits for the last.
            if self._must_reload and len(self._others) <= count:
                # First, so that a signal which comes meanwhile brings another reload.
                self._must_reload = False
                self._reload()
            else:
                time.sleep(TICK)

    def _replace_ended(self) -> None:
        for place in self._places:
            place.replace_if_ended(self._launch, self._lock, self._files)

    def _holder(self) -> _Place | None:
        number = last_holder(self._lock)
        return next((one for one in self._places if one.worker.number == number), None)

    def _keep_only_the_holder(self) -> bool:
        """Whether a worker has to be the only one."""
        holder = self._holder()
        if holder is None:
            return False
        for worker in [one.worker for one in self._places if one is not holder]:
            if worker.has_started():
                worker.ask(RETIRE)
            else:  # Its start waits for the lock.
                worker.ask_to_stop()
            self._others.append(worker)
        self._places = [holder]
        return True

    def _refill(self, count: int) -> None:
        """Bring the others back, once no worker has to be the only one."""
        if len(self._places) == count or time.monotonic() < self._next_refill:
            return
        # In this order, since a dead holder's successor takes the lock as it starts.
        if not self._places[0].worker.has_started() or self._holder() is not None:
            return
        log.info("Going back to %d workers", count)
        try:
            while len(self._places) < count:
                self._places.append(_Place(self._new_worker(), is_replacement=True))
        except OSError as error:
            log.error("Cannot start a worker: %s", error)
            self._next_refill = time.monotonic() + LONGEST_PAUSE

    def _reload(self) -> None:
        if self._in_place:
            return self._reload_in_place()
        for worker in [place.worker for place in self._places]:
            self._answer(worker, worker.start)
        self._replace_in_turn()

    def _serving_in_turn(self) -> Iterator[Worker]:
        """Also each that replaces a dead one meanwhile, since it has the old files."""
        seen: set[Worker] = set()
        while left := [one.worker for one in self._places if one.worker not in seen]:
            # One that is slow to start must not hold up those that serve.
            worker = max(left, key=lambda one: one.start.done())
            seen.add(worker)
            if self._answer(worker, worker.start) is not None:
                yield worker

    def _reload_in_place(self) -> None:
        """The first reads the files for all. If a later one fails, all go back."""
        files: Files = None
        changed: list[Worker] = []
        for worker in self._serving_in_turn():
            if answer := self._answer(worker, worker.ask(files), FROZEN_SECONDS):
                files = answer
                changed.append(worker)
                self._keep_only_the_holder()
            elif not worker.has_ended():  # The next in its place gets the new files.
                for one in changed:
                    if not self._answer(one, one.ask(self._files), FROZEN_SECONDS):
                        one.ask(RETIRE)
                return log.error("The reload failed, and changed nothing")
        if files is None:
            return self._replace_in_turn()
        self._files = files
        log.info("Reloaded %d workers", len(changed))

    def _replace_in_turn(self) -> None:
        """Each old one serves until its successor does, and then drains."""
        is_alone = self._keep_only_the_holder()
        files: Files = None
        for done, place in enumerate(self._places):
            try:
                files = self._replace(place, files, is_alone=is_alone)
            except OSError as error:
                return log.error("Cannot start a worker, to reload: %s", error)
            if files is None:
                return log.error(
                    "A new worker failed to start, so %d of the old ones go on. "
                    "Its own error is above",
                    len(self._places) - done,
                )
            self._files = files
            if self._keep_only_the_holder():
                break
        log.info("Replaced %d workers", len(self._places))

    def _replace(self, place: _Place, files: Files, *, is_alone: bool) -> Files:
        """The successor's `Files`, or None if it fails to start. Raises `OSError`."""
        # An only worker holds its lock to the end, so its successor gets another.
        lock = new_lock_file() if is_alone else os.dup(self._lock)
        try:
            new = Worker(self._launch, lock, files)
            self._others.append(new)
            files = self._answer(new, new.start)
            if files is not None:
                self._others[-1] = place.worker
                place.worker.ask(RETIRE)
                place.take(new)
                self._lock, lock = lock, self._lock
            return files
        finally:
            os.close(lock)

    def _answer(
        self, worker: Worker, asked: Future[Files], silence: float = math.inf
    ) -> Files:
        """One that is silent is killed, or it might go on accepting a removed key."""
        deadline = time.monotonic() + self._patience
        while not (wait([asked], TICK).done or worker.has_ended()):
            if self._is_stopping:
                raise _Stopping
            if asked is worker.start and worker not in self._others:
                self._keep_only_the_holder()  # Or this start may never end.
            self._replace_ended()
            if time.monotonic() > min(deadline, worker.heard + silence):
                log.error("Worker %d does not answer; killing it", worker.process.pid)
                worker.process.kill()
                worker.process.wait()
        return None if worker.has_ended() else asked.result()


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
