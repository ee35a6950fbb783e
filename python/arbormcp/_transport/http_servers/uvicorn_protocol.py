"""Mends three gaps in uvicorn's protocol for httptools, none of which hypercorn has.

It buffers a request's head without a limit, waits for that head for ever, and drops the
body of a request that offers an `Upgrade`, as Java's HTTP client does by default.
"""

import sys
from typing import Any

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024


class MendedProtocol(HttpToolsProtocol):
    _head_bytes = 0  # Or those of trailers. The read that began them is not counted.
    _head_due: float | None = None  # Set while a head is awaited, after a first read.
    _body_offset: int | None = None  # In the latest read, after an offer to upgrade.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._close_if_late()

    def data_received(self, data: bytes) -> None:
        scope = self.scope
        self._head_bytes += len(data)
        HttpToolsProtocol.data_received(self, data)
        while self._body_offset is not None:
            data = self._head_without_upgrade() + data[self._body_offset :]
            self._body_offset, self.parser = None, HttpRequestParser(self)
            HttpToolsProtocol.data_received(self, data)
        if self.scope is not scope:  # A request has begun.
            self._head_bytes, self._head_due = 0, None
        elif self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response("The request's headers are too large.")
        if self.cycle is None or self.cycle.response_complete:
            self._close_if_late()
        else:
            self._head_due = None

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        HttpToolsProtocol.on_body(self, body)

    def _close_if_late(self) -> None:
        """uvicorn cancels this timer at each read, which must not buy more time."""
        if self.timeout_keep_alive_task is None and not self.transport.is_closing():
            now = self.loop.time()
            self._head_due = self._head_due or now + self.timeout_keep_alive
            self.timeout_keep_alive_task = self.loop.call_later(
                self._head_due - now, self.timeout_keep_alive_handler
            )

    def _should_upgrade(self, *_: object) -> bool:
        """True keeps uvicorn from serving the request before it is parsed again."""
        return any(name == b"upgrade" for name, _ in self.headers)

    _should_upgrade_to_ws = _should_upgrade  # What uvicorn 0.29 asks in its place.

    def handle_websocket_upgrade(self) -> None:
        stop = sys.exc_info()[1]
        assert isinstance(stop, HttpParserUpgrade)
        self._body_offset = stop.args[0]

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b": ".join(one) for one in self.headers if one[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])
