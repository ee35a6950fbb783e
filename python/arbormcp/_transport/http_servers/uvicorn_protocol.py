"""Mends three gaps in uvicorn's protocol for httptools, none of which hypercorn has.

It buffers a request's head without a limit, waits for that head for ever, and drops the
body of a request that offers an `Upgrade`, as Java's HTTP client does by default.
"""

import sys
from inspect import isfunction
from time import monotonic
from typing import Any

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    HttpToolsProtocol,
    RequestResponseCycle,
)

MAX_HEAD_BYTES = 64 * 1024

# All that this file and `uvicorn_requests.py` use of uvicorn's undocumented names.
_BORROWED_NAMES = {
    HttpToolsProtocol: "cycle flow handle_websocket_upgrade headers loop "
    "on_response_complete parser pipeline scope send_400_response tasks "
    "timeout_keep_alive transport url",
    RequestResponseCycle: "body default_headers disconnected expected_content_length "
    "flow keep_alive message_event more_body response_complete response_started scope "
    "send_500_response transport waiting_for_100_continue",
    FlowControl: "read_paused write_paused",
}


def has_known_names() -> bool:
    """Whether the methods of this version of uvicorn still use each of those."""
    for owner, borrowed in _BORROWED_NAMES.items():
        methods = filter(isfunction, vars(owner).values())
        used = {name for method in methods for name in method.__code__.co_names}
        if not used.issuperset(borrowed.split()):
            return False
    return True


class MendedProtocol(HttpToolsProtocol):
    _head_bytes = 0  # Or those of trailers. The read that began them is not counted.
    _body_offset: int | None = None  # In the latest read, after an offer to upgrade.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._idle_since = monotonic()
        self._close_if_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._idle_timer.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        scope = self.scope
        self._head_bytes += len(data)
        HttpToolsProtocol.data_received(self, data)
        while self._body_offset is not None:
            data = self._head_without_upgrade() + data[self._body_offset :]
            self._body_offset, self.parser = None, HttpRequestParser(self)
            HttpToolsProtocol.data_received(self, data)
        if self.scope is not scope:  # A request has begun.
            self._head_bytes = 0
        elif self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response("The request's headers are too large.")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        HttpToolsProtocol.on_body(self, body)

    def on_response_complete(self) -> None:
        self._idle_since = monotonic()
        # Otherwise uvicorn would only start a timer, at a twentieth of a call's cost.
        if self.pipeline or self.flow.read_paused:
            super().on_response_complete()

    def _close_if_idle(self) -> None:
        """The connection's one timer. Only a whole head ends the idle time."""
        seconds: float = self.timeout_keep_alive
        if self.cycle is None or self.cycle.response_complete:
            seconds -= monotonic() - self._idle_since
        if seconds > 0:
            self._idle_timer = self.loop.call_later(seconds, self._close_if_idle)
        else:
            self.transport.close()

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
