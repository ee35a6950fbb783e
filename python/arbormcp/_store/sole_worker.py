"""The lock by which one worker becomes the only one, since it has what none can share.

It is a file with no name, which the parent makes and its workers inherit. So no other
process can reach it, and a worker's death frees it. The holder writes its number there.
The parent reads that, and retires the other workers for as long as it stands.
"""

import os
import sys
from tempfile import TemporaryFile

NOBODY = 0
_NUMBER_BYTES = 8


def new_lock_file() -> int:
    """Its descriptor. Raises `OSError`."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return os.memfd_create("arbormcp")  # No folder need be writable.
    with TemporaryFile() as file:
        return os.dup(file.fileno())


def last_holder(descriptor: int) -> int:
    """The number of the worker that has the lock or has died with it, or `NOBODY`."""
    return int.from_bytes(os.pread(descriptor, _NUMBER_BYTES, 0), "big")


class SoleWorkerLock:
    """A worker's end. `lockf` is by process, where `flock` would be one for all."""

    def __init__(self, descriptor: int, number: int) -> None:
        os.set_inheritable(descriptor, False)
        self.is_held = False
        self._descriptor = descriptor
        self._number = number

    def take(self) -> bool:
        """False if another worker has it, and so this one is about to be retired."""
        try:
            os.lockf(self._descriptor, os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            return False
        self._write(self._number)
        self.is_held = True
        return True

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            self._write(NOBODY)
            os.lockf(self._descriptor, os.F_ULOCK, 0)

    def _write(self, number: int) -> None:
        os.pwrite(self._descriptor, number.to_bytes(_NUMBER_BYTES, "big"), 0)
