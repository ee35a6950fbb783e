"""Keeps `print` and others' log handlers from freezing a server on unread stderr."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from arbormcp._log.outputs import Spool, write_stderr

# A writer waits this long for its text to leave, so a live reader sees it in order.
PATIENCE = 0.25


@contextmanager
def spooled_stderr() -> Iterator[None]:
    """Send what is written to `sys.stdout` and `sys.stderr` through a `Spool`.

    The files are changed in place, since log handlers already hold `sys.stderr`.
    """
    spool = Spool(
        write_stderr,
        lambda count: b"\n[%d writes were dropped: stderr fell behind]\n" % count,
    )
    process = os.getpid()

    def write(data: bytes | memoryview) -> int:
        if os.getpid() != process:
            return os.write(2, data)
        spool.put(bytes(data))
        spool.drain(PATIENCE)
        return len(data)

    files = list(_standard_files())
    for file in files:
        vars(file)["write"] = write
    try:
        yield
    finally:
        if not spool.stuck:  # or a print at exit would hang
            for file in files:
                vars(file).pop("write", None)
            spool.retire()


def _standard_files() -> Iterator[io.FileIO]:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream and not stream.closed:
            file = getattr(stream.buffer, "raw", stream.buffer)
            if isinstance(file, io.FileIO):
                yield file
