"""Messages on their way to stdout: written together, and piled up within limits."""

from collections import deque
from collections.abc import Callable
from time import monotonic

import anyio

from arbormcp._loops.loop import Loop
from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._native import lines
from arbormcp._support.settings import MIB
from arbormcp._support.tuning import LARGE_MESSAGE_BYTES, keep_large_blocks

from .pipes import Pipes

# Past this much unread output, no more requests are read and notifications wait.
HIGH_WATER = MIB
# Calls that are running go on finishing. Their results are dropped past this much, if
# the client has taken nothing for a while, and past the second limit in any case.
MAX_BACKLOG = 128 * MIB
STALLED_AFTER = 1.0
MAX_BACKLOG_WHILE_READING = 1024 * MIB
# Small messages share a write, until there are this many bytes of them.
BATCH_BYTES = 8 * 1024


class Outbox:
    """The queue of stdout. It writes at once while there is room, and `pump` later."""

    def __init__(self, pipes: Pipes, loop: Loop, on_broken: Callable[[], None]) -> None:
        self.backlog = 0  # The bytes that the pipe has not taken yet.
        self.is_full = False
        self.progressed_at = monotonic()
        self._pipes = pipes
        self._loop = loop
        self._on_broken = on_broken
        self._batch: list[bytes] = []
        self._batch_bytes = 0
        self._flush_is_due = False
        self._unwritten: deque[memoryview] = deque()
        self._closed = False
        self._backlog_changed = RepeatingEvent()

    def put(self, message: bytes, more_coming: bool) -> None:
        """With `more_coming`, a small message waits for the end of the loop's turn."""
        self._batch.append(message)
        self._batch_bytes += len(message)
        if not more_coming or self._batch_bytes > BATCH_BYTES:
            self.flush()
        elif not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush_at_end_of_turn)

    def flush(self) -> None:
        if not self._batch:
            return
        if self._batch_bytes > LARGE_MESSAGE_BYTES:
            keep_large_blocks(self._batch_bytes)
        data = lines(self._batch)
        self._batch.clear()
        self._batch_bytes = 0
        if self._closed:
            return
        sent = 0
        if not self.backlog:
            try:
                sent = self._pipes.write_now(data)
            except OSError:
                return self.abandon()
        if sent < len(data):
            self._keep(memoryview(data)[sent:])

    def write_backlog(self) -> None:
        """Write as much of the backlog as the pipe takes now."""
        try:
            while self._unwritten:
                sent = self._pipes.write_now(self._unwritten[0])
                if not sent:
                    return
                self._written(sent)
        except OSError:
            self.abandon()

    def should_drop_results(self) -> bool:
        """Whether a large message would only add to what nobody reads."""
        if self.backlog <= MAX_BACKLOG:
            return False
        self.write_backlog()  # Finishing calls may have left `pump` no turn.
        stalled = monotonic() - self.progressed_at > STALLED_AFTER
        return stalled or self.backlog > MAX_BACKLOG_WHILE_READING

    async def has_room(self) -> None:
        while self.is_full:
            await self._backlog_changed.wait()

    async def emptied(self) -> None:
        while self.backlog:
            await self._backlog_changed.wait()

    async def pump(self) -> None:
        while True:
            while not self._unwritten:
                await self._backlog_changed.wait()
            await self._write_some()

    def close(self) -> None:
        """Write nothing more."""
        self._closed = True
        self._unwritten.clear()
        self.backlog, self.is_full = 0, False
        self._backlog_changed.fire()

    def abandon(self) -> None:
        """The client can be reached no more."""
        self.close()
        self._on_broken()

    async def _write_some(self) -> None:
        if self._pipes.polled_sink:
            await anyio.wait_writable(self._pipes.sink)
            return self.write_backlog()
        try:
            sent = await self._pipes.write(self._unwritten[0])
        except OSError:
            return self.abandon()
        if not self._closed:  # `close` may have emptied the backlog during the write.
            self._written(sent)

    def _flush_at_end_of_turn(self) -> None:
        self._flush_is_due = False
        self.flush()

    def _keep(self, data: memoryview) -> None:
        if not self.backlog:
            self.progressed_at = monotonic()
        self._unwritten.append(data)
        self.backlog += len(data)
        self.is_full = self.backlog > HIGH_WATER
        if len(self._unwritten) == 1:  # `pump` has had nothing to do.
            self._backlog_changed.fire()

    def _written(self, size: int) -> None:
        rest = self._unwritten.popleft()[size:]
        if rest:
            self._unwritten.appendleft(rest)
        self.backlog -= size
        self.is_full = self.backlog > HIGH_WATER
        self.progressed_at = monotonic()
        if not self.is_full:
            self._backlog_changed.fire()
