"""The process's standard streams, set aside for the protocol."""

import os
import select
import stat
import sys
from contextlib import suppress
from functools import partial

import anyio

from arbormcp._threads.pool import Threads

READ_SIZE = 256 * 1024

_claimed: "Pipes | None" = None


def claim() -> "Pipes":
    """From now on stdout leads to stderr and stdin to the null device, for child processes too."""
    global _claimed
    if _claimed is None:
        _claimed = Pipes(os.dup(0), os.dup(1))
        os.dup2(2, 1)
        with open(os.devnull, "rb") as null:
            os.dup2(null.fileno(), 0)
        with suppress(AttributeError):
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    return _claimed


def is_claimed() -> bool:
    return _claimed is not None


def release() -> None:
    global _claimed
    if _claimed is not None:
        sys.stdout.flush()
        for private, standard in ((_claimed.source, 0), (_claimed.sink, 1)):
            os.dup2(private, standard)
            os.close(private)
        _claimed = None


class Pipes:
    """Pipes and sockets are polled. Files, terminals' output and Windows go through threads."""

    def __init__(self, source: int, sink: int) -> None:
        self.source = source
        self.sink = sink
        self._polled_source = _is_pipe(source) or (
            os.name == "posix" and os.isatty(source)
        )
        self._polled_sink = _is_pipe(sink)

    def __enter__(self) -> None:
        self._threads = Threads(2)
        if self._polled_sink:
            self._was_blocking = os.get_blocking(self.sink)
            os.set_blocking(self.sink, False)

    def __exit__(self, *exception: object) -> None:
        self._threads.close()
        if self._polled_sink:
            os.set_blocking(self.sink, self._was_blocking)

    async def read(self) -> bytes:
        """Empty at the end of input."""
        while True:
            try:
                if not self._polled_source:
                    return await self._threads.run(
                        partial(os.read, self.source, READ_SIZE)
                    )  # type: ignore[no-any-return]
                await anyio.wait_readable(self.source)
                return os.read(self.source, READ_SIZE)
            except BlockingIOError:
                await anyio.sleep(0.005)
            except OSError:
                return b""

    def write_now(self, data: bytes | bytearray) -> int:
        """Write as much as can be written without waiting."""
        try:
            return os.write(self.sink, data) if self._polled_sink else 0
        except BlockingIOError:
            return 0

    async def write(self, data: bytearray) -> int:
        if not self._polled_sink:
            return await self._threads.run(
                partial(os.write, self.sink, data[:READ_SIZE])
            )  # type: ignore[no-any-return]
        await anyio.wait_writable(self.sink)
        return self.write_now(data)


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
