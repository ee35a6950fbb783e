"""Where log lines end up, and the thread that writes them there.

The outputs block, so only a `Spool` calls them. A stopped reader then holds nobody up.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedWriter

from .file_lock import file_lock

MAX_QUEUED_BYTES = 8 * 1024 * 1024
PIPE_BUF = 4096


def write_stderr(lines: list[bytes]) -> None:
    """Not by `sys.stderr`: a thread stuck with that buffer's lock aborts the exit."""
    for piece in _pieces(lines):
        rest = memoryview(piece)
        while rest:
            try:
                rest = rest[os.write(2, rest) :]
            except BlockingIOError:
                time.sleep(0.02)


def _pieces(lines: list[bytes]) -> Iterator[bytes]:
    """Whole lines, in pieces that a pipe does not mix with another writer's."""
    piece = b""
    for line in lines:
        if piece and len(piece) + len(line) > PIPE_BUF:
            yield piece
            piece = b""
        piece += line
    yield piece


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
        with file_lock(self._lock_path):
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


class Spool:
    """A bounded queue of output, and the thread that writes it.

    What does not fit is dropped. When writing resumes, `notice` words the count.
    """

    def __init__(
        self, write: Callable[[list[bytes]], None], notice: Callable[[int], bytes]
    ) -> None:
        self._write = write
        self._notice = notice
        self.start()

    def start(self) -> None:
        """Also for a forked child, which inherits no thread and no usable lock."""
        self._changed = threading.Condition()
        self._queue: list[bytes] = []
        self.unwritten = 0  # bytes, counting the batch that is being written
        self._dropped = 0
        self._retired = False
        self.stuck = False  # a wait ran out, and nothing has been written since
        threading.Thread(target=self._pump, name="arbormcp-log", daemon=True).start()

    def put(self, data: bytes) -> None:
        """Queue `data`, or drop it if the queue is full. Never waits for output."""
        with self._changed:
            if self.unwritten and self.unwritten + len(data) > MAX_QUEUED_BYTES:
                self._dropped += 1
            else:
                self._enqueue(data)

    def drain(self, timeout: float) -> None:
        """An output that has already outlasted one wait gets no second."""
        with self._changed:
            if not self.stuck:
                is_empty = self._changed.wait_for(lambda: not self.unwritten, timeout)
                self.stuck = not is_empty

    def retire(self) -> None:
        """End the thread, once it has written what is queued."""
        with self._changed:
            self._retired = True
            self._changed.notify_all()

    def _enqueue(self, data: bytes) -> None:
        self._queue.append(data)
        self.unwritten += len(data)
        self._changed.notify_all()

    def _pump(self) -> None:
        for batch in iter(self._take, []):
            try:
                self._write(batch)
                lost = 0
            except OSError:  # a full disk or a closed pipe
                lost = len(batch)
            with self._changed:
                self.unwritten -= sum(map(len, batch))
                self._dropped += lost
                self.stuck = False
                if self._dropped and not lost:
                    count, self._dropped = self._dropped, 0
                    self._enqueue(self._notice(count))
                self._changed.notify_all()

    def _take(self) -> list[bytes]:
        """Wait for a batch. An empty one means that the spool is retired."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._retired)
            batch, self._queue = self._queue, []
            return batch
