"""Keeps `print` and other people's log handlers from freezing a server whose stderr nobody reads."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from arbormcp._log.outputs import write_stderr
from arbormcp._log.spool import Spool

# A writer waits this long for its text to leave, so that with a live reader nothing is late or reordered.
PATIENCE = 0.25


@contextmanager
def spooled_prints() -> Iterator[None]:
    """The files are changed in place, since a handler made at import already holds `sys.stderr`."""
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

    buffers = [
        stream.buffer
        for stream in (sys.__stdout__, sys.__stderr__)
        if stream and not stream.closed
    ]
    files = [
        file
        for one in buffers
        if isinstance(file := getattr(one, "raw", one), io.FileIO)
    ]
    for file in files:
        vars(file)["write"] = write
    try:
        yield
    finally:
        if not spool.stuck:  # or a print at exit would hang
            for file in files:
                vars(file).pop("write", None)
            spool.retire()
