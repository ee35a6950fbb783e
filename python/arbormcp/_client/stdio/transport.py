"""Carries a connection's messages over a child's stdin and stdout."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import ByteReceiveStream

from arbormcp._client.dispatch import Dispatcher
from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.inbox import CANCELLED, Frame, Inbox
from arbormcp._client.pending_request import PendingRequest
from arbormcp._client.remote import Remote
from arbormcp._loops.current import current_loop
from arbormcp._loops.tasks import background
from arbormcp._native import FAULT, lines
from arbormcp._wire.messages import notification

from .child import Child, start
from .child_log import ChildLog
from .output import Output

GRACE_SECONDS = 2.0
# For what is left in a pipe, when the child stops.
DRAIN_SECONDS = 1.0
READ_SIZE = 64 * 1024
REPLIES_PER_TURN = 16
# A child that sends this many lines at once, beyond the replies that it owes, is read
# with pauses, so that it gets a tenth of the event loop's time.
FLOOD_LINES = 100
FLOOD_PAUSE = 9

_CLOSED = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)
# Nothing may cancel a handshake.
_HANDSHAKES = ("initialize", "server/discover")


class StdioTransport:
    """Starts the child at each `connected`.

    Args:
        name: What the log calls the child, in place of its command.
        grace: How long the child may take to exit, once its input has ended.
        on_stderr: Takes the child's stderr, which is otherwise logged.
    """

    has_headers = False
    may_stay_silent = True
    has_session = True

    _pipes: "_Pipes"

    def __init__(
        self,
        remote: Remote,
        *,
        name: str | None = None,
        grace: float = GRACE_SECONDS,
        on_stderr: Callable[[bytes], None] | None = None,
    ) -> None:
        self.label = remote._label
        self._name = name or self.label
        self._remote = remote
        self._grace = grace
        self._on_stderr = on_stderr

    @asynccontextmanager
    async def connected(self, inbox: Inbox) -> AsyncIterator[None]:
        child_log = ChildLog(self._remote, self._name)
        async with background() as group:
            child = await start(self._remote, self._grace)
            self._pipes = _Pipes(self.label, child, inbox, child_log)
            group.start_soon(self._pipes.pump, self._on_stderr or child_log.stderr)
            try:
                yield
            finally:
                await self._pipes.close()

    async def round_trip(self, pending: PendingRequest) -> Frame:
        pipes = self._pipes
        mailbox = pipes.dispatcher.expect(pending)
        pipes.post(pending)
        try:
            return await mailbox.reply_to(pending)
        finally:
            if not pending.answered:
                pipes.withdraw(pending)

    async def send(self, message: bytes) -> None:
        await self._pipes.send(message)

    async def open_stream(self) -> bool:
        return True  # The pipe carries everything.

    def kill(self) -> None:
        self._pipes.child.kill()


class _Pipes:
    """The pipes of one child.

    One task writes, so that a cancelled caller leaves no half of a line, and requests
    made in the same round of the event loop share a write.
    """

    def __init__(
        self, label: str, child: Child, inbox: Inbox, child_log: ChildLog
    ) -> None:
        self.child = child
        self._label = label
        self._inbox = inbox
        self._child_log = child_log
        self.dispatcher = Dispatcher(inbox, label, child_log.complain)
        self._awaited = self.dispatcher.awaited
        self._requests: dict[int, PendingRequest] = {}  # not yet written
        self._others: list[bytes] = []
        self._loop = current_loop()
        self._filled = self._loop.new_waiter()
        self._written: anyio.Event | None = None
        self._writable = True
        self._messages_written = 0
        self._last_written = b""
        self._write_failed = False
        self._stderr_ended = anyio.Event()
        # The child must be heard while it stops, or it could block on a full pipe.
        self._pumping = anyio.CancelScope(shield=True)

    def post(self, pending: PendingRequest) -> None:
        """Queue a request for the writer."""
        if not self._requests:
            self._loop.wake(self._filled)
        self._requests[pending.id] = pending

    def withdraw(self, pending: PendingRequest) -> None:
        """The caller has stopped waiting."""
        self.dispatcher.forget(pending)
        self._requests.pop(pending.id, None)
        if pending.sent and pending.method not in _HANDSHAKES:
            params = {"requestId": pending.id}
            self._others.append(notification(CANCELLED, params))
            self._loop.wake(self._filled)

    async def send(self, message: bytes) -> None:
        """Waits until the message is written, which bounds how many there are."""
        if not self._writable:
            raise ConnectionFailed(f"{self._label} has exited.")
        self._others.append(message)
        await self._flush()

    async def pump(self, on_stderr: Callable[[bytes], None]) -> None:
        with self._pumping:
            async with anyio.create_task_group() as group:
                group.start_soon(self._write)
                group.start_soon(self._relay_stderr, on_stderr)
                group.start_soon(self.child.wait)
                await self._read()
                await self._report_end()

    async def close(self) -> None:
        try:
            with anyio.CancelScope(shield=True):
                with anyio.move_on_after(DRAIN_SECONDS):
                    # The callers that were just failed have cancellations to send.
                    while self._awaited and self._writable:
                        await anyio.sleep(0.001)
                    if self._writable:
                        await self._flush()
                await self.child.stop()
                with anyio.move_on_after(DRAIN_SECONDS):
                    await self._stderr_ended.wait()
                await self.child.process.aclose()
        finally:
            self._pumping.cancel()

    async def _flush(self) -> None:
        if self._written is None:
            self._written = anyio.Event()
        self._loop.wake(self._filled)
        await self._written.wait()

    async def _write(self) -> None:
        stdin = self.child.process.stdin
        assert stdin is not None
        while True:
            await self._filled
            self._filled = self._loop.new_waiter()
            written, self._written = self._written, None
            messages, self._others = self._others, []
            if self._writable:
                for pending in self._requests.values():
                    # One that has failed may already count as "did not run", though
                    # its caller has yet to wake and withdraw it.
                    if pending.failure is not None:
                        continue
                    pending.sent = True
                    messages.append(pending.message)
                self._requests.clear()
            try:
                if messages and self._writable:
                    self._messages_written += len(messages)
                    self._last_written = messages[-1]
                    await stdin.send(lines(messages))
            except _CLOSED:
                self._writable = False
                self._write_failed = True
            if written is not None:
                written.set()

    async def _read(self) -> None:
        output = Output(self._child_log)
        while chunk := await _receive(self.child.process.stdout):
            began = time.monotonic()
            owed = len(self._awaited)
            for number, frame in enumerate(output.feed(chunk), 1):
                self.dispatcher.dispatch(frame)
                # The first callers' next requests keep the server busy meanwhile.
                if number % REPLIES_PER_TURN == 0 and number < owed:
                    await anyio.lowlevel.checkpoint()
                    began = time.monotonic()
            if chunk.count(b"\n") > owed + FLOOD_LINES:
                await anyio.sleep((time.monotonic() - began) * FLOOD_PAUSE)
        for frame in output.feed(b"\n"):
            if frame[0] != FAULT:  # Half a reply is a death, not a bad reply.
                self.dispatcher.dispatch(frame)

    async def _relay_stderr(self, on_stderr: Callable[[bytes], None]) -> None:
        while chunk := await _receive(self.child.process.stderr):
            began = time.monotonic()
            on_stderr(chunk)
            if chunk.count(b"\n") > FLOOD_LINES:
                await anyio.sleep((time.monotonic() - began) * FLOOD_PAUSE)
        on_stderr(b"")
        self._stderr_ended.set()

    async def _report_end(self) -> None:
        self._writable = False
        reason = f"{self._label} has closed its output."
        status = None
        with anyio.move_on_after(DRAIN_SECONDS):
            await self.child.end_input()  # Its supervisor then knows what was unread.
            status = await self.child.wait()
            reason = f"{self._label} exited with status {status}."
            await self._stderr_ended.wait()
        unread = self._write_failed or self.child.left_input_unread()
        if unread and self._messages_written == 1:
            # It failed to start, so the probe did it no harm.
            for pending, _ in self._awaited.values():
                pending.sent = False
        elif unread and status == 0:
            # It left of its own accord, before it had read the last thing written.
            for pending, _ in self._awaited.values():
                pending.sent &= pending.message is not self._last_written
        self._inbox.end(reason, self._child_log.stderr_tail(), status)


async def _receive(stream: ByteReceiveStream | None) -> bytes:
    """Empty at the end."""
    assert stream is not None
    with suppress(anyio.EndOfStream, *_CLOSED):
        return await stream.receive(READ_SIZE)
    return b""
