"""Where the audit log and the trace go: a file that workers share, or stderr."""

import errno
import json
import math
import os
import stat
from contextlib import suppress
from time import monotonic
from typing import Protocol

import msgspec

from arbormcp._log.hidden_characters import on_one_line
from arbormcp._log.outputs import MAX_QUEUED_BYTES, Spool, write_stderr
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import StartupError

# Looking at the path costs more than writing a line. So it is looked at after a pause,
# and at intervals while lines follow each other with none.
PAUSE_SECONDS = 0.0005
LOOK_EVERY_SECONDS = 0.01
# With less than this free, the calls that are running might not fit.
MIN_FREE_BYTES = 4 * MIB
CLOSE_SECONDS = 1.0

_CLOSED = -1
# Without blocking, so that a named pipe with no reader fails and holds nobody up.
_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NONBLOCK", 0)
_FLAGS |= getattr(os, "O_BINARY", 0)

_encode = msgspec.json.Encoder().encode


def json_line(value: object) -> bytes:
    """With nothing in it that a reader or a terminal could take for another line."""
    try:
        line = _encode(value)
    except UnicodeEncodeError:  # A lone surrogate, as in an id from a token.
        line = json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()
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
        file.end_last_line()
    except OSError as error:
        raise StartupError(
            f"{variable} must be a file that can be written, and {file.path} cannot: "
            f"{error.strerror}."
        ) from None
    finally:
        file.close()
    return file


class SharedFile:
    """Each line is one appending write, so the lines of several workers never mix.

    A file that has been moved or deleted is made anew.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = _CLOSED
        self._used_at = self._looked_at = -math.inf
        self._is_nearly_full = False
        self._is_torn = False  # The file ends in a part of a line.

    def open(self) -> None:
        self.close()
        self._descriptor = os.open(self.path, _FLAGS, 0o600)
        self._opened = os.fstat(self._descriptor)

    def end_last_line(self) -> None:
        """A full disk may have left a part of one, which would spoil the next."""
        size = self._opened.st_size
        if not (size and stat.S_ISREG(self._opened.st_mode)):
            return
        with suppress(OSError), open(self.path, "rb") as file:
            file.seek(size - 1)
            rest = file.read(2)  # With two, another worker was in the middle of it.
            if len(rest) == 1 and rest != b"\n":
                os.write(self._descriptor, b"\n")

    def check(self) -> None:
        self._keep_current()
        if self._is_nearly_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write(self, line: bytes) -> None:
        self._keep_current()
        if self._is_torn:
            line = b"\n" + line
        self._is_torn = os.write(self._descriptor, line) < len(line)
        if self._is_torn:
            raise OSError(errno.ENOSPC, "Only a part of a line could be written")

    def close(self) -> None:
        self._looked_at = -math.inf
        if self._descriptor != _CLOSED:
            os.close(self._descriptor)
            self._descriptor = _CLOSED

    def _keep_current(self) -> None:
        now = monotonic()
        has_paused = now - self._used_at > PAUSE_SECONDS
        if has_paused or now - self._looked_at > LOOK_EVERY_SECONDS:
            self._look()
            self._looked_at = now
        self._used_at = now

    def _look(self) -> None:
        """Follow a rotation, and see whether there is room. Raises `OSError`."""
        self._looked_at = -math.inf
        if self._descriptor == _CLOSED or not self._is_still_at_its_path():
            self._is_torn = False
            self.open()
        if not stat.S_ISREG(self._opened.st_mode):
            os.write(self._descriptor, b"")
        elif hasattr(os, "fstatvfs"):
            disk = os.fstatvfs(self._descriptor)
            # Some network file systems report no size at all.
            free = disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf
            self._is_nearly_full = free < MIN_FREE_BYTES

    def _is_still_at_its_path(self) -> bool:
        try:
            return os.path.samestat(os.stat(self.path), self._opened)
        except OSError:
            return False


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
