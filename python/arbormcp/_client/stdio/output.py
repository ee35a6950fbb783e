"""Turns a child's stdout into messages, whatever else it holds."""

import re

from arbormcp._client.inbox import Frame
from arbormcp._client.messages import MAX_MESSAGE_BYTES, TOO_LARGE
from arbormcp._native import FAULT, parse

from .child_log import ChildLog

# How much of each end of a broken line is searched for its id.
EDGE = 256

_VERSION = rb'(?:"jsonrpc"\s*:\s*"[^"]*"\s*,\s*)?'
_ID = rb'"id"\s*:\s*(\d{1,18})\s*'
_ID_FIRST = re.compile(rb"\s*\{\s*" + _VERSION + _ID + rb"[,}]")
_ID_LAST = re.compile(rb",\s*" + _ID + rb'(?:,\s*"jsonrpc"\s*:\s*"[^"]*"\s*)?\}\s*\Z')


class Output:
    """A reply that is malformed or too large becomes a fault with its request's id.

    The server's framer would not do: it keeps neither the id of a broken reply, whose
    caller would wait in vain, nor the text of a stray line, which belongs in the log.
    """

    def __init__(self, child_log: ChildLog) -> None:
        self._child_log = child_log
        self._line = bytearray()
        self._is_too_large = False

    def feed(self, chunk: bytes) -> list[Frame]:
        """The messages of the lines that `chunk` completes."""
        *lines, rest = chunk.split(b"\n")
        frames = []
        for line in lines:
            if self._line:
                self._hold(line)
                line = bytes(self._line)
                self._line.clear()
            frame = self._frame(line)
            if frame is not None:
                frames.append(frame)
        self._hold(rest)
        return frames

    def _hold(self, piece: bytes) -> None:
        self._line += piece
        if self._is_too_large or len(self._line) > MAX_MESSAGE_BYTES:
            self._is_too_large = True
            del self._line[EDGE:-EDGE]

    def _frame(self, line: bytes) -> Frame | None:
        if self._is_too_large:
            self._is_too_large = False
            return self._fault(line, TOO_LARGE)
        frame = parse(line, MAX_MESSAGE_BYTES)
        if frame[0] == FAULT:
            return self._fault(line, frame[2])
        return frame

    def _fault(self, line: bytes, reason: str) -> Frame | None:
        head, tail = line[:EDGE], line[-EDGE:]
        if b'"jsonrpc"' in head + tail and b'"method"' not in head:
            found = _ID_FIRST.match(head) or _ID_LAST.search(tail)
            if found is not None:
                return (FAULT, int(found[1]), reason, None)
        if line.strip():
            self._child_log.stray(line)
        return None
