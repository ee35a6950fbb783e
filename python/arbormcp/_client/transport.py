"""What carries a connection's messages: stdio, HTTP, or a server in this process."""

from collections.abc import Awaitable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from .errors import ConnectionFailed
from .inbox import Frame, Inbox
from .pending_request import PendingRequest
from .remote import Remote


class Transport(Protocol):
    """Moves JSON-RPC messages, and knows no method but how to cancel a request."""

    label: str  # names the server in errors and logs
    has_headers: bool  # it is HTTP, where arguments may be mirrored in headers
    may_stay_silent: bool  # a request for an unknown method may get no reply

    @property
    def has_session(self) -> bool:
        """Whether the server can tell that two requests are of one client."""

    def connected(self, inbox: Inbox) -> AbstractAsyncContextManager[None]:
        """Holds the link open. Leaving closes it, even when cancelled."""

    def round_trip(self, pending: PendingRequest) -> Awaitable[Frame]:
        """Send a request, and return its reply. Anything else goes to the inbox.

        Raises `ConnectionFailed`, or `pending.failure`. If it stops waiting for
        any reason, it tells the server.
        """

    async def send(self, message: bytes) -> None:
        """Send a notification, or the answer to a question."""

    async def open_stream(self) -> bool:
        """Hear what a session's server says between requests. False if it cannot."""

    def kill(self) -> None:
        """End a frozen child process at once, without its grace period."""


def transport_for(remote: Remote, name: str | None = None) -> Transport:
    """Only the kind that is needed is imported."""
    if remote._depends_on_caller:
        raise TypeError(
            "This Remote has a function of the caller, so it is only for Server.mount."
        )
    if remote.url is None:
        from .stdio.transport import StdioTransport

        return StdioTransport(remote, name=name)
    from .http.transport import HTTPTransport

    return HTTPTransport(remote)


def fallback_for(transport: Transport, error: ConnectionFailed) -> Transport | None:
    """HTTP+SSE, if this is how a server that has only that refuses `initialize`."""
    if error.status not in (400, 404, 405):
        return None
    from .http.sse_transport import SSETransport
    from .http.transport import HTTPTransport

    if not isinstance(transport, HTTPTransport):
        return None
    return SSETransport(transport.remote, error)
