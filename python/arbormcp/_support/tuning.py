"""All tuning of the garbage collector and the allocator. None changes behaviour.

Each function names the benchmark that shows its effect.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import socket

# Allocations between collections: the default before Python 3.13, and since.
_OLD_THRESHOLD, _NEW_THRESHOLD = 700, 2000
# Up to this size, a copy of a message costs next to nothing.
LARGE_MESSAGE_BYTES = 64 * 1024
# As bytes, text and objects, in and out, with the gaps that they leave.
_COPIES_OF_A_MESSAGE = 10
_LARGEST_KEPT_BLOCK_BYTES = 31 * 1024 * 1024  # glibc ignores one of 32 MiB.
_SOCKET_READ_BYTES = 16 * 1024

_kept_block_bytes = 0


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a stretch in which many objects are made, and few dropped.

    Shown by `test_start` in benches/test_speed.py.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # This ages them all at once, or the next two collections would walk them.
        if not _has_frozen_objects():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextmanager
def collector_tuned() -> Iterator[None]:
    """For a process that is the server's own, unless its author has tuned it.

    Calls that wait set off collections, which would walk every imported module.
    Shown by `test_stdio_upstream` in benches/test_speed.py.

    Thousands that wait set off a full collection each time that they grow by a quarter.
    Here the next one waits for as many new objects as the server then has blocks of
    memory, so garbage stays in proportion to what is in use. Shown by
    `test_scaling_with_waiting_tasks` in benches/test_durable.py.
    """
    young, *older = gc.get_threshold()
    if _has_frozen_objects() or young not in (_OLD_THRESHOLD, _NEW_THRESHOLD):
        yield
        return
    gc.freeze()
    gc.set_threshold(_NEW_THRESHOLD, *older)
    (middle, full), at_start = older, sys.getallocatedblocks()

    def space_out(phase: str, details: dict[str, int]) -> None:
        if phase == "stop" and details["generation"] == 2:
            in_use = sys.getallocatedblocks() - at_start
            rounds = in_use // (_NEW_THRESHOLD * (middle + 1))
            gc.set_threshold(*gc.get_threshold()[:2], max(full, rounds))

    gc.callbacks.append(space_out)
    try:
        yield
    finally:
        gc.callbacks.remove(space_out)
        gc.set_threshold(young, *older)
        gc.unfreeze()


def keep_large_blocks(message_bytes: int) -> None:
    """Have glibc keep for reuse the memory that a message of this size passes through.

    Once it has freed a block, it keeps twice as much. Otherwise it returns the pages
    after each call, and faulting them in is half of the cost. Shown by
    `test_scaling_with_message_size` in benches/test_scaling.py.
    """
    global _kept_block_bytes
    wanted = min(_COPIES_OF_A_MESSAGE * message_bytes // 2, _LARGEST_KEPT_BLOCK_BYTES)
    if wanted > _kept_block_bytes:
        _kept_block_bytes = wanted
        bytes(wanted)


def limit_read_size(listener: "socket.socket") -> "socket.socket":
    """Takes over a listener, whose connections are then read in small pieces.

    asyncio allocates 256 KiB for every read, which fragments glibc's heap. Shown by
    `test_soak_http` in benches/test_soak.py.
    """
    import socket  # A server on stdio starts without it.

    class SmallReads(socket.socket):
        def accept(self) -> tuple[socket.socket, Any]:
            connection, address = super().accept()
            return SmallReads(fileno=connection.detach()), address

        def recv(self, size: int, flags: int = 0, /) -> bytes:
            return super().recv(min(size, _SOCKET_READ_BYTES), flags)

    return SmallReads(fileno=listener.detach())


def _has_frozen_objects() -> bool:
    """Python 3.12 freezes a few hundred by itself."""
    return gc.get_freeze_count() > 1000


def collect_closed_connections(count: int) -> None:
    """Run the collector when `count` connections of a pool have ended, now and then.

    A connection lives long enough to reach the oldest generation, which Python seldom
    collects, and its objects form cycles. They came to 15 MB for 1,000 principals, in
    `benches/test_gateway.py`.
    """
    if count % 64 == 0 and gc.isenabled():
        gc.collect()
