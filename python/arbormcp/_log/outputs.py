"""Where log lines end up. These block, so only a spool's thread calls them."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter


def write_stderr(lines: list[bytes]) -> None:
    """Not by `sys.stderr`: a thread stuck with that buffer's lock aborts the exit."""
    rest = memoryview(b"".join(lines))
    while rest:
        try:
            rest = rest[os.write(2, rest) :]
        except BlockingIOError:
            time.sleep(0.02)


class RotatingFile:
    """`mcp.log`. Processes share it by opening it, under a lock, for each batch."""

    def __init__(self, directory: str, max_bytes: int, backups: int) -> None:
        os.makedirs(directory, exist_ok=True)
        self._path = os.path.abspath(os.path.join(directory, "mcp.log"))
        self._lock_path = os.path.abspath(os.path.join(directory, ".mcp.lock"))
        self._max_bytes = max_bytes
        self._backups = backups
        for path in (self._path, self._lock_path):
            _append_to(path).close()

    def write(self, lines: list[bytes]) -> None:
        """Append whole lines, rotating whenever the file is full."""
        with _locked(self._lock_path):
            written = self._fill(lines, 0)
            while written < len(lines):
                self._rotate()
                written = self._fill(lines, written)

    def _fill(self, lines: list[bytes], start: int) -> int:
        """Append from `start`. Returns the index of the first line left over."""
        with _append_to(self._path) as file:
            size = file.tell()
            for index in range(start, len(lines)):
                if size and size + len(lines[index]) > self._max_bytes:
                    return index
                size += file.write(lines[index])
        return len(lines)

    def _rotate(self) -> None:
        names = [self._path]
        names += [f"{self._path}.{number + 1}" for number in range(self._backups)]
        with suppress(FileNotFoundError):
            os.remove(names[-1])
        for number in reversed(range(self._backups)):
            with suppress(FileNotFoundError):
                os.replace(names[number], names[number + 1])


def _append_to(path: str) -> BufferedWriter:
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


@contextmanager
def _locked(path: str) -> Iterator[None]:
    with _append_to(path) as file:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
            try:
                yield
            finally:
                msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
        else:
            import fcntl

            # Unlike flock, this is not inherited by a forked child.
            fcntl.lockf(file, fcntl.LOCK_EX)
            yield
