"""Wakes the other processes of this machine, so that none has to poll.

Each process has an entry in one folder. It is a named pipe, which also reaches
containers that share the folder. Where there are none, as on Windows, it is an empty
file named after a UDP port on loopback. A ring carries nothing, and a false one is
harmless: whoever hears it reads the database.
"""

import errno
import os
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import anyio

from arbormcp._support.signing import random_id

LOOPBACK = "127.0.0.1"

Wait = Callable[[], Awaitable[None]]


@contextmanager
def listening(folder: Path) -> Iterator[Wait]:
    """Gives a function that waits for a ring since its last return."""
    folder.mkdir(mode=0o700, exist_ok=True)
    with ExitStack() as stack:
        try:
            wait = stack.enter_context(_pipe(folder))
        except OSError:
            wait = stack.enter_context(_port(folder))
        yield wait


def ring(folder: Path) -> None:
    """Wake every listener, this process too. It never blocks and never fails."""
    with suppress(OSError):
        for entry in folder.iterdir():
            # A listener whose buffer is full has a ring waiting already.
            with suppress(OSError):
                if entry.suffix == ".pipe":
                    _ring_pipe(entry)
                elif entry.suffix == ".port" and entry.stem.isdecimal():
                    with socket.socket(type=socket.SOCK_DGRAM) as sender:
                        sender.sendto(b".", (LOOPBACK, int(entry.stem)))


if sys.platform == "win32":

    @contextmanager
    def _pipe(folder: Path) -> Iterator[Wait]:
        raise OSError("Windows has no named pipes in folders")
        yield

    def _ring_pipe(entry: Path) -> None:
        pass

else:

    @contextmanager
    def _pipe(folder: Path) -> Iterator[Wait]:
        async def wait() -> None:
            await anyio.wait_readable(descriptor)
            with suppress(BlockingIOError):
                os.read(descriptor, 65536)

        # It gets its name once it is open, or a ring would remove it as abandoned.
        draft = folder / random_id()
        entry = draft.with_suffix(".pipe")
        os.mkfifo(draft, 0o600)
        # Open for writing too, or it would be at its end after the first ring.
        descriptor = os.open(draft, os.O_RDWR | os.O_NONBLOCK)
        try:
            draft.rename(entry)
            yield wait
        finally:
            entry.unlink(missing_ok=True)
            os.close(descriptor)

    def _ring_pipe(entry: Path) -> None:
        try:
            descriptor = os.open(entry, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno == errno.ENXIO:  # Its process was killed.
                entry.unlink()
            return
        try:
            os.write(descriptor, b".")
        finally:
            os.close(descriptor)


@contextmanager
def _port(folder: Path) -> Iterator[Wait]:
    async def wait() -> None:
        await anyio.wait_readable(listener)
        with suppress(OSError):
            while True:
                listener.recv(1)

    for abandoned in folder.glob("*.port"):
        # A port that can be bound belonged to a process that was killed. It stays bound
        # until its entry is gone, so that no new listener can lose its own.
        with suppress(OSError, ValueError), socket.socket(type=socket.SOCK_DGRAM) as s:
            s.bind((LOOPBACK, int(abandoned.stem)))
            abandoned.unlink()
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind((LOOPBACK, 0))
        listener.setblocking(False)
        entry = folder / f"{listener.getsockname()[1]}.port"
        entry.touch(0o600)
        try:
            yield wait
        finally:
            entry.unlink(missing_ok=True)
