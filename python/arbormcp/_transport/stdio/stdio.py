"""The stdio transport: reads frames, and starts a task for each.

A task takes its frame only when it first runs. So frames begin in the order in which
they came, on any scheduler, and none begins while the client is behind on replies.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TYPE_CHECKING

import anyio

from arbormcp._core.call.call import Call
from arbormcp._core.call.peer import Peer
from arbormcp._core.call.replies import failure_reply
from arbormcp._core.engine.engine import FLUSH_SECONDS, Engine
from arbormcp._native import REQUEST, Framer
from arbormcp._support.settings import MIB

from .outbox import MAX_BACKLOG, Outbox
from .pipes import Pipes, hung_up

if TYPE_CHECKING:
    from arbormcp._native import Frame

# Timers and other transports get a turn after this many calls have been started.
CALLS_PER_TURN = 256
# A result this small is kept even for a client that has stopped reading.
ALWAYS_KEPT = 1024
WATCH_INTERVAL = 0.1

Greeting = Callable[[Engine, Peer], Awaitable[bytes]]


async def serve_stdio(
    pipes: Pipes, greeting: Greeting | None, stop: Callable[[], None], engine: Engine
) -> None:
    """Serve until the engine has drained. `stop` is called when the client leaves."""
    with pipes:
        await Stdio(engine, pipes, stop).serve(greeting)


class Stdio(Peer):
    """The one client at the other end of the pipes."""

    key = "stdio"
    on_desktop = True
    streams = True

    def __init__(self, engine: Engine, pipes: Pipes, stop: Callable[[], None]) -> None:
        assert engine.loop is not None
        self._engine = engine
        self._loop = engine.loop
        self._pipes = pipes
        self._stop = stop
        self._framer = Framer(engine.limits.max_body_bytes)
        self._frames: deque[Frame] = deque()
        self._outbox = Outbox(pipes, self._loop, self._client_gone)
        self._starting = 0  # Tasks that have yet to take a frame.
        self._input_ended = False
        self._stalled = anyio.Event()
        self._ended = False

    async def serve(self, greeting: Greeting | None) -> None:
        engine = self._engine
        async with anyio.create_task_group() as group:
            try:
                group.start_soon(self._outbox.pump)
                if greeting is not None:
                    await self.send(await greeting(engine, self))
                group.start_soon(self._take_input)
                await engine.stopping.wait()
                group.start_soon(self._watch_output)
                await engine.drained.wait()
                await self._write_remaining()
            finally:
                self._ended = True
                self._frames.clear()
                self._outbox.close()
                group.cancel_scope.cancel()

    async def send(self, message: bytes) -> None:
        if self.tap is not None:
            self.tap("out", message)
        await self._outbox.has_room()
        self._outbox.put(message, more_coming=False)

    async def _take_input(self) -> None:
        """Input flows by callback. This task steps in when the client is behind."""
        while not self._input_ended or self._frames:
            self._stalled = anyio.Event()
            self._start_calls()
            if self._pipes.polled_source and not self._input_ended:
                unwatch = self._loop.watch(self._pipes.source, self._on_readable)
                try:
                    await self._stalled.wait()
                finally:
                    unwatch()
            elif self._frames:
                await self._stalled.wait()
            else:
                self._received(await self._pipes.read())
            await self._wait_for_reader()
        self._input_closed()

    def _on_readable(self) -> None:
        if not self._frames and not self._input_ended:
            chunk = self._pipes.read_now()
            if chunk is not None:
                self._received(chunk)

    def _received(self, chunk: bytes) -> None:
        if chunk:
            self._frames.extend(self._framer.feed(chunk))
        else:
            self._frames.extend(self._framer.finish())
            self._input_ended = True
            self._stalled.set()
        self._start_calls()

    def _start_calls(self) -> None:
        waiting = len(self._frames) - self._starting
        if self._outbox.is_full:
            self._stalled.set()
        elif waiting > 0:
            count = min(waiting, CALLS_PER_TURN)
            self._starting += count
            start_task, serve_next = self._loop.start_task, self._serve_next
            for _ in range(count):
                start_task(serve_next)
            if waiting > count:
                self._loop.call_soon(self._start_calls)

    async def _serve_next(self) -> None:
        # The frame is taken here, with no `await` before the call has begun, so that a
        # `notifications/cancelled` always finds the request that came before it.
        self._starting -= 1
        frames, engine = self._frames, self._engine
        if self._outbox.is_full or not frames:
            self._stalled.set()
            return
        call = Call(engine.services, self, frames.popleft())
        if not frames and (self._input_ended or not self._pipes.polled_source):
            self._stalled.set()
        engine.in_flight.begin(call, self._deliver)
        await engine.in_flight.run(call, engine.dispatch)

    def _deliver(self, call: Call, reply: bytes | None) -> None:
        outbox = self._outbox
        if reply is None or self._ended:
            return
        if (
            outbox.is_full
            and outbox.should_drop_results()
            and _can_be_dropped(call, reply)
        ):
            reply = failure_reply(
                call,
                "The result was dropped: the client has over "
                f"{MAX_BACKLOG // MIB} MiB unread.",
            )
        outbox.put(reply, bool(self._frames or self._engine.in_flight.calls))

    async def _wait_for_reader(self) -> None:
        """Wait until the client has read its backlog, or has evidently left.

        Input is not read meanwhile, so its end has to be looked for.
        """
        outbox, since = self._outbox, monotonic()
        while outbox.is_full:
            with anyio.move_on_after(WATCH_INTERVAL):
                await outbox.has_room()
            if not hung_up(self._pipes.source):
                since = monotonic()
            idle = monotonic() - max(since, outbox.progressed_at)
            if idle > self._engine.limits.grace_period:
                outbox.abandon()

    async def _write_remaining(self) -> None:
        """Past the grace period, writing goes on only while the client takes it."""
        engine, outbox = self._engine, self._outbox
        outbox.flush()
        stalled_at = anyio.current_time() - (monotonic() - outbox.progressed_at)
        deadline = max(engine.deadline, stalled_at) + FLUSH_SECONDS
        with anyio.CancelScope(deadline=deadline + engine.limits.cleanup_timeout):
            while outbox.backlog:
                progressed_at = outbox.progressed_at
                with anyio.CancelScope(deadline=deadline):
                    await outbox.emptied()
                outbox.write_backlog()  # Unwinding calls may have taken every turn.
                if outbox.progressed_at == progressed_at:
                    return
                deadline = anyio.current_time() + FLUSH_SECONDS

    async def _watch_output(self) -> None:
        while not hung_up(self._pipes.sink):
            await anyio.sleep(WATCH_INTERVAL)
        self._outbox.abandon()

    def _input_closed(self) -> None:
        self.departed = True
        self._engine.session_asker.abandon(self.key)
        self._stop()

    def _client_gone(self) -> None:
        """No reply can be delivered, so none is worth waiting for."""
        self._input_ended = True
        self._frames.clear()
        self._input_closed()
        self._engine.hurry()
        for call in tuple(self._engine.in_flight.calls):
            if call.peer is self:
                self._engine.in_flight.stop(call)


def _can_be_dropped(call: Call, reply: bytes) -> bool:
    return call.kind == REQUEST and len(reply) > ALWAYS_KEPT
