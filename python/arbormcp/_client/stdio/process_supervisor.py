"""A small program that starts a server, and sees that none of its processes is left.

It is the server's parent, and holds one end of a socket to the client. That socket ends
when the client closes it or is killed, which no code inside the client could notice.
On Linux it also adopts the server's orphans, those that left its group included.

It is run by its path, and imports nothing from arbormcp, so that it starts quickly.
"""

import marshal
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

TERM_SECONDS = 2.0
KILL_SECONDS = 2.0
LAST_WRITE_SECONDS = 0.5
TICK = 0.02

_PR_SET_CHILD_SUBREAPER = 36


class ProcessTree:
    """The server and its descendants."""

    def __init__(self, leader: int) -> None:
        self.leader = leader
        self.status: int | None = None

    def reap(self) -> bool:
        """Collect the dead. Returns whether a child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self.leader:
                self.status = os.waitstatus_to_exitcode(status)

    def is_gone(self) -> bool:
        if self.reap():
            return False
        try:
            os.killpg(self.leader, 0)
        except OSError:
            return True
        return False

    def end(self, number: int, seconds: float) -> None:
        """Signal each process once, those that are adopted meanwhile too, and wait."""
        deadline = time.monotonic() + seconds
        signalled: set[int] = set()
        while not self.is_gone() and time.monotonic() < deadline:
            for group in {self.leader, *_groups_of_children()} - signalled:
                signalled.add(group)
                with suppress(OSError):
                    os.killpg(group, number)
            time.sleep(TICK)


def _groups_of_children() -> set[int]:
    groups: set[int] = set()
    if sys.platform != "linux":
        return groups
    with suppress(OSError):
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
                _state, parent, group, *_ = file.read().rpartition(b")")[2].split()
                if int(parent) == os.getpid():
                    groups.add(int(group))
    return groups


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        with suppress(ImportError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _close_other_descriptors(control: int) -> None:
    """uvloop leaves copies of the pipes, which would hide the end of the output."""
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            if descriptor > 2 and descriptor != control:
                with suppress(OSError):
                    os.close(descriptor)


def _signal_pipe() -> int:
    """A pipe that receives the number of each signal, as one byte."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, frame: None)
    return readable


def _wait(tree: ProcessTree, control: int, signals: int, grace: float) -> None:
    """Until the server exits, or has had `grace` seconds since the client let go."""
    poller = select.poll()
    poller.register(control, select.POLLIN)
    poller.register(signals, select.POLLIN)
    deadline = None
    while tree.reap() and tree.status is None:
        milliseconds = None
        if deadline is not None:
            milliseconds = (deadline - time.monotonic()) * 1000
            if milliseconds <= 0:
                return
        for ready, _ in poller.poll(milliseconds):
            if ready == control:
                poller.unregister(control)
                deadline = time.monotonic() + grace
            elif set(os.read(signals, 4096)) != {signal.SIGCHLD}:
                return


def main(control: int) -> int:
    """Reports the server's process id or its failure to start. Returns its status."""
    with open(control, "rb", closefd=False) as orders:
        try:
            command, env, cwd, grace = marshal.load(orders)
        except EOFError:
            return 1
    _close_other_descriptors(control)
    _adopt_orphans()
    signals = _signal_pipe()
    try:
        server = subprocess.Popen(command, env=env, cwd=cwd, start_new_session=True)
    except OSError as error:
        os.write(control, marshal.dumps(error.strerror))
        return 1
    tree = ProcessTree(server.pid)
    try:
        # The client must see the output end when the server is gone.
        null = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):
            os.dup2(null, descriptor)
        os.write(control, marshal.dumps(server.pid))
        _wait(tree, control, signals, grace)
    finally:
        tree.end(signal.SIGTERM, TERM_SECONDS)
        tree.end(signal.SIGKILL, KILL_SECONDS)
    with suppress(OSError):
        # The client may write until it has seen the output end. Then it ends the input.
        select.select([0], [], [], LAST_WRITE_SECONDS)
        os.set_blocking(0, False)
        if os.read(0, 1):
            os.write(control, b"The input was left unread.")
    if tree.status is None:
        return 1
    if tree.status < 0:
        return 128 - tree.status  # As a shell reports a signal.
    return tree.status


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1])))
