"""Where the audit log and the trace go: a file that workers share, or stderr."""

import errno
import os
import stat
from time import monotonic
from typing import Protocol

import msgspec

from arbormcp._log.format import on_one_line
from arbormcp._log.outputs import MAX_QUEUED_BYTES, Spool, write_stderr
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import StartupError

# Looking at the path costs more than writing a line, so a busy server looks this often.
LOOK_AGAIN_AFTER = 0.0002
CHECK_ROOM_AFTER = 0.1
# With less than this free, the calls that are running might not fit.
MIN_FREE_BYTES = 4 * MIB
CLOSE_SECONDS = 1.0

# Without blocking, so that a named pipe with no reader fails and holds nobody up.
_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NONBLOCK", 0)
_FLAGS |= getattr(os, "O_BINARY", 0)

_encode = msgspec.json.Encoder().encode


def json_line(value: object) -> bytes:
    """With nothing in it that a reader or a terminal could take for another line."""
    line = _encode(value)
    if not line.isascii():
        line = on_one_line(line.decode()).encode()
    return line + b"\n"


class Output(Protocol):
    def check(self) -> None:
        """Raise `OSError` if a line could not be written now."""

    def write(self, line: bytes) -> None:
        """Write one whole line, or raise `OSError`."""

    def close(self) -> None: ...


def output_for(variable: str, destination: str) -> Output:
    """Raises `StartupError` if the file cannot be opened. It is not kept open."""
    if destination == "stderr":
        return Stderr()
    file = SharedFile(os.path.abspath(os.path.expanduser(destination)))
    try:
        file.open()
    except OSError as error:
        raise StartupError(
            f"{variable} must be a file that can be written, and {file.path} cannot: "
            f"{error.strerror}."
        ) from None
    file.close()
    return file


class SharedFile:
    """Each line is one appending write, so the lines of several workers never mix.

    A file that has been moved or deleted is made anew.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._look_at = self._check_room_at = 0.0
        self._is_torn = False  # The file ends in a part of a line.

    def open(self) -> int:
        self.close()
        descriptor = self._descriptor = os.open(self.path, _FLAGS, 0o600)
        self._opened = os.fstat(descriptor)
        self._check_room_at = 0.0
        return descriptor

    def check(self) -> None:
        descriptor, now = self._current(), monotonic()
        if now < self._check_room_at:
            return
        if not stat.S_ISREG(self._opened.st_mode):
            os.write(descriptor, b"")
        elif hasattr(os, "fstatvfs"):
            disk = os.fstatvfs(descriptor)
            # Some network file systems report no size at all.
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < MIN_FREE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._check_room_at = now + CHECK_ROOM_AFTER

    def write(self, line: bytes) -> None:
        if self._is_torn:
            line = b"\n" + line
        self._is_torn = os.write(self._current(), line) < len(line)
        if self._is_torn:
            raise OSError(errno.ENOSPC, "Only a part of a line could be written")

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _current(self) -> int:
        if self._descriptor is None:
            return self.open()
        now = monotonic()
        if now >= self._look_at:
            self._look_at = now + LOOK_AGAIN_AFTER
            try:
                is_same = os.path.samestat(os.stat(self.path), self._opened)
            except OSError:
                is_same = False
            if not is_same:
                self._is_torn = False
                return self.open()
        return self._descriptor


class Stderr:
    """A thread writes, since a pipe that nobody reads would block the server."""

    def __init__(self) -> None:
        self._spool: Spool | None = None
        self._failure: OSError | None = None

    def check(self) -> None:
        if self._failure is not None:
            raise OSError(*self._failure.args)
        # At half of what the spool takes, so that it never drops a line.
        if self._spool is not None and self._spool.unwritten > MAX_QUEUED_BYTES // 2:
            raise OSError(errno.EAGAIN, "Nothing is reading stderr")

    def write(self, line: bytes) -> None:
        self.check()
        if self._spool is None:
            self._spool = Spool(self._write, lambda lost: json_line({"lost": lost}))
        self._spool.put(line)

    def close(self) -> None:
        if self._spool is not None:
            self._spool.drain(CLOSE_SECONDS)
            self._spool.retire()
            self._spool = None

    def _write(self, lines: list[bytes]) -> None:
        try:
            write_stderr(lines)
        except OSError as error:
            self._failure = error
            raise
