"""The process's standard streams, set aside for the protocol."""

import io
import os
import select
import stat
import sys
from contextlib import suppress
from functools import partial

import anyio

from arbormcp._threads.pool import Threads

READ_SIZE = 64 * 1024
WIDE_PIPE = 1024 * 1024
RETRY_AFTER = 0.005

_claimed: "Pipes | None" = None


def claim() -> "Pipes":
    """Lead stdout to stderr and stdin to the null device, for child processes too."""
    global _claimed
    if _claimed is None:
        _claimed = Pipes(os.dup(0), os.dup(1))
        os.dup2(2, 1)
        with open(os.devnull, "rb") as null:
            os.dup2(null.fileno(), 0)
        # Hosts read stderr as UTF-8. Windows gives a pipe its code page instead, in
        # which printing "✓" raises.
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(
                    encoding="utf-8", errors="backslashreplace", line_buffering=True
                )
    return _claimed


def is_claimed() -> bool:
    return _claimed is not None


def release() -> None:
    """Give the standard streams back."""
    global _claimed
    if _claimed is not None:
        sys.stdout.flush()
        for private, standard in ((_claimed.source, 0), (_claimed.sink, 1)):
            os.dup2(private, standard)
            os.close(private)
        _claimed = None


class Pipes:
    """The descriptors of the protocol's input and output.

    Pipes and sockets are polled. Files, terminals' output and Windows use threads.
    """

    def __init__(self, source: int, sink: int) -> None:
        self.source = source
        self.sink = sink
        is_terminal = os.name == "posix" and os.isatty(source)
        self.polled_source = is_terminal or _is_pipe(source)
        self.polled_sink = _is_pipe(sink)
        self._widened = False

    def __enter__(self) -> None:
        self._threads = Threads(2)
        if self.polled_sink:
            self._was_blocking = os.get_blocking(self.sink)
            os.set_blocking(self.sink, False)

    def __exit__(self, *exception: object) -> None:
        self._threads.close()
        if self.polled_sink:
            os.set_blocking(self.sink, self._was_blocking)

    def read_now(self) -> bytes | None:
        """Once the source is readable. Empty at the end, None for a false alarm."""
        try:
            return os.read(self.source, READ_SIZE)
        except BlockingIOError:
            return None
        except OSError:
            return b""

    async def read(self) -> bytes:
        """For a source that is not polled."""
        chunk: bytes | None = await self._threads.run(self.read_now)
        while chunk is None:
            await anyio.sleep(RETRY_AFTER)
            chunk = await self._threads.run(self.read_now)
        return chunk

    def write_now(self, data: bytes | memoryview) -> int:
        """Write as much as can be written without waiting."""
        if not self.polled_sink:
            return 0
        if len(data) > READ_SIZE and not self._widened:
            self._widen()
        try:
            return os.write(self.sink, data)
        except BlockingIOError:
            return 0

    async def write(self, data: memoryview) -> int:
        """For a sink that is not polled."""
        written: int = await self._threads.run(partial(os.write, self.sink, data))
        return written

    def _widen(self) -> None:
        """Make room for large results, once the first has come."""
        self._widened = True
        if sys.platform == "linux":
            import fcntl

            # A pipe holds 64 KiB, so a large result would wake both sides many times.
            with suppress(OSError):  # It is a socket, or the user's quota is spent.
                fcntl.fcntl(self.sink, fcntl.F_SETPIPE_SZ, WIDE_PIPE)


def hung_up(descriptor: int) -> bool:
    """Whether the other end is closed, even if unread data remains."""
    if not (hasattr(select, "poll") and _is_pipe(descriptor)):
        return False
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    return any(
        events & (select.POLLHUP | select.POLLERR) for _, events in poller.poll(0)
    )


def _is_pipe(descriptor: int) -> bool:
    mode = os.fstat(descriptor).st_mode
    return os.name == "posix" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))
