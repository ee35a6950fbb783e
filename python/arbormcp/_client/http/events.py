"""Reads a stream of server-sent events, in bounded memory."""

import math
from codecs import BOM_UTF8

from arbormcp._client.errors import not_mcp
from arbormcp._client.messages import MAX_MESSAGE_BYTES, TOO_LARGE

DEFAULT_RETRY_SECONDS = 1.0
MAX_RETRY_SECONDS = 60.0
# Comments that come closer together than this are a greeting, and no heartbeat.
MIN_HEARTBEAT_SECONDS = 1.0
MISSED_HEARTBEATS = 4
MIN_SILENCE_SECONDS = 60.0


class Events:
    """`last_id` and `retry` say how to resume, and outlast each response.

    MCP's messages are the events of the type "message". With `of_any_type`, the data
    of other events is given too.
    """

    def __init__(self, *, of_any_type: bool = False) -> None:
        self._of_any_type = of_any_type
        self.last_id = ""
        self.endpoint: str | None = None  # From the first event of HTTP+SSE.
        self.retry = DEFAULT_RETRY_SECONDS
        self.restart()

    def restart(self) -> None:
        """Forget the event that the previous response left unfinished."""
        self._line = bytearray()
        self._data = bytearray()
        self._id = self.last_id
        self._type = b""
        self._after_return = False
        self.comments = 0

    def feed(self, chunk: bytes) -> list[bytes]:
        """The messages that `chunk` ends. Raises `ConnectionFailed` if too large."""
        if self._after_return:  # CRLF may be split between chunks.
            chunk = chunk.removeprefix(b"\n")
        self._after_return = chunk.endswith(b"\r")
        messages: list[bytes] = []
        # Unlike text, bytes split at CR and LF only, and not at U+2028.
        for piece in chunk.splitlines(keepends=True):
            self._line += piece
            if len(self._line) + len(self._data) > MAX_MESSAGE_BYTES:
                raise not_mcp(TOO_LARGE)
            if not piece.endswith((b"\r", b"\n")):
                break
            line = bytes(self._line).rstrip(b"\r\n").removeprefix(BOM_UTF8)
            self._line.clear()
            if line:
                self._take_field(line)
            else:
                self._end_event(messages)
        return messages

    def _take_field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data += value
            self._data += b"\n"
        elif not name:
            self.comments += 1
        elif name == b"event":
            self._type = value
        elif name == b"id":
            text = value.decode(errors="replace")
            if text.isascii() and text.isprintable():  # It goes back in a header.
                self._id = text
        elif name == b"retry" and value.isdigit():
            self.retry = min(float(value) / 1000, MAX_RETRY_SECONDS)

    def _end_event(self, messages: list[bytes]) -> None:
        self.last_id = self._id
        message = bytes(self._data).strip()
        if message and (self._of_any_type or self._type in (b"", b"message")):
            messages.append(message)
        elif self._type == b"endpoint":
            self.endpoint = message.decode(errors="replace")
        self._data.clear()
        self._type = b""


class Heartbeat:
    """Learns how often a server sends a comment to keep its stream open.

    TCP keep-alive finds a lost host, but not a proxy that has stopped forwarding. That
    shows only when the comments stop. A server that sends none may be silent for ever.
    """

    def __init__(self, now: float) -> None:
        self._last = now
        self._comments = 0
        self._interval = math.inf

    def deadline(self, comments: int, now: float) -> float:
        """When the stream is dead, if nothing follows the chunk that was just read."""
        if comments != self._comments:
            gap = now - self._last
            if gap >= MIN_HEARTBEAT_SECONDS:
                self._interval = min(self._interval, gap)
            self._comments, self._last = comments, now
        return now + max(MISSED_HEARTBEATS * self._interval, MIN_SILENCE_SECONDS)
