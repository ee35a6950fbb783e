"""Sorts the messages of a stream that all requests share: stdio, or HTTP+SSE.

One task reads the stream, and must never wait for a caller's callback. So each request
has a mailbox, which its caller's own task empties.
"""

from collections import deque
from collections.abc import Callable

from arbormcp._loops.current import current_loop
from arbormcp._loops.loop import Loop
from arbormcp._native import BATCH, ERROR, FAULT, RESULT
from arbormcp._support.settings import MIB

from .errors import ConnectionFailed
from .inbox import Delivery, Frame, Inbox
from .pending_request import PendingRequest

MAX_UNHEARD = 10_000
MAX_UNHEARD_BYTES = 16 * MIB

_DROPPABLE = ("notifications/progress", "notifications/message")


class Mailbox:
    """One request's notifications in order, then its reply."""

    _reply: Frame | None = None
    _waiting: deque[tuple[Delivery, int]] | None = None  # most requests need none
    _size = 0

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._filled = loop.new_waiter()

    def wake(self) -> None:
        self._loop.wake(self._filled)

    def put(self, delivery: Delivery, size: int) -> bool:
        """False if it was dropped, because the handler is too far behind."""
        if self._waiting is None:
            self._waiting = deque()
        if len(self._waiting) >= MAX_UNHEARD or self._size >= MAX_UNHEARD_BYTES:
            return False
        self._waiting.append((delivery, size))
        self._size += size
        self._loop.wake(self._filled)
        return True

    def put_reply(self, reply: Frame) -> None:
        self._reply = reply
        self._loop.wake(self._filled)

    async def reply_to(self, pending: PendingRequest) -> Frame:
        """Run the request's handlers until its reply has come, or it has failed."""
        while True:
            await self._filled
            if self._waiting:
                await pending.interruptibly(self._deliver)
            if pending.failure is not None:
                raise pending.failure
            if self._reply is not None:
                return self._reply
            # There is no await since the mailbox was seen empty, so no wake is lost.
            self._filled = self._loop.new_waiter()

    async def keep_delivering(self) -> None:
        """For the notifications that belong to no request."""
        while True:
            await self._filled
            await self._deliver()
            self._filled = self._loop.new_waiter()

    async def _deliver(self) -> None:
        while self._waiting:
            delivery, size = self._waiting.popleft()
            self._size -= size
            await delivery.run()


class Dispatcher:
    """Gives each frame to its request's mailbox, or to the inbox.

    `complain` logs what was wrong with a message.
    """

    def __init__(
        self, inbox: Inbox, label: str, complain: Callable[[str], None]
    ) -> None:
        self.awaited: dict[int, tuple[PendingRequest, Mailbox]] = {}
        self._inbox = inbox
        self._label = label
        self._complain = complain
        self._loop = current_loop()
        self._unowned = Mailbox(self._loop)
        inbox.group.start_soon(self._unowned.keep_delivering)

    def expect(self, pending: PendingRequest) -> Mailbox:
        """Before the request is sent. If no reply comes, `forget` it."""
        mailbox = Mailbox(self._loop)
        pending.wake = mailbox.wake
        self.awaited[pending.id] = (pending, mailbox)
        return mailbox

    def forget(self, pending: PendingRequest) -> None:
        del self.awaited[pending.id]

    def dispatch(self, frame: Frame) -> None:
        kind, _, _, body = frame
        if kind in (RESULT, ERROR, FAULT):
            self._take_reply(frame)
        elif kind == BATCH:
            for member in body:
                self.dispatch(member)
        else:
            self._take_notification(frame)

    def _take_reply(self, frame: Frame) -> None:
        kind, id, text, _ = frame
        awaited = self.awaited.pop(id, None)
        if awaited is not None:
            pending, mailbox = awaited
            pending.answered = True
            mailbox.put_reply(frame)
        elif kind == FAULT:
            self._complain(text)
        elif id is None:
            self._complain("a reply that names no request")
        else:
            self._inbox.note_late_reply(id)

    def _take_notification(self, frame: Frame) -> None:
        delivery = self._inbox.route(frame)
        if delivery is None:
            return
        owner, mailbox = delivery.owner, self._unowned
        if owner is not None:
            if owner.id not in self.awaited:
                return
            _, mailbox = self.awaited[owner.id]
        if mailbox.put(delivery, len(frame[3])):
            return
        self._complain("more notifications than can be heard")
        if frame[2] not in _DROPPABLE:  # A change is missed, so its listeners must end.
            reason = f"{self._label} sent more changes than could be heard."
            if owner is None:
                self._inbox.stream_lost(ConnectionFailed(reason))
            else:
                owner.fail(owner.lost(reason))
