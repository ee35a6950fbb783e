"""Shows each message of one connection to a `Tap`, for the wire's trace."""

from contextlib import AbstractAsyncContextManager

from anyio.abc import TaskGroup

from arbormcp._wire.ambient import Tap

from .inbox import Delivery, Frame, Inbox
from .messages import Handlers
from .pending_request import PendingRequest
from .transport import Transport


class TappedTransport:
    """Shows all that is sent, and the replies."""

    def __init__(self, transport: Transport, tap: Tap) -> None:
        self.label = transport.label
        self.has_headers = transport.has_headers
        self.may_stay_silent = transport.may_stay_silent
        self.tap = tap
        self._transport = transport

    @property
    def has_session(self) -> bool:
        return self._transport.has_session

    def connected(self, inbox: Inbox) -> AbstractAsyncContextManager[None]:
        return self._transport.connected(inbox)

    async def round_trip(self, pending: PendingRequest) -> Frame:
        self.tap("out", pending.message)
        reply = await self._transport.round_trip(pending)
        self.tap("in", reply)
        return reply

    async def send(self, message: bytes) -> None:
        self.tap("out", message)
        await self._transport.send(message)

    async def open_stream(self) -> bool:
        return await self._transport.open_stream()

    def kill(self) -> None:
        self._transport.kill()


class TappedInbox(Inbox):
    """Shows the server's own notifications and requests."""

    def __init__(
        self, handlers: Handlers, group: TaskGroup, transport: TappedTransport
    ) -> None:
        super().__init__(handlers, group, transport.send)
        self._tap = transport.tap

    def route(
        self, frame: Frame, source: PendingRequest | None = None
    ) -> Delivery | None:
        self._tap("in", frame)
        return super().route(frame, source)
