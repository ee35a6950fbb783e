"""The stdio transport.

One task at a time leads: it reads, and runs each call itself. When a call has to wait, the leader
stays with it and a new task takes the lead. So a quick call costs no task, and a slow one blocks nothing.
"""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

import anyio
from anyio.lowlevel import checkpoint

from arbormcp._core.call.call import Call, Peer
from arbormcp._core.call.replies import derailed, failure_reply
from arbormcp._core.engine.engine import LAST_WORDS, Engine
from arbormcp._core.methods.handshake import greeting
from arbormcp._native import REQUEST, Framer
from arbormcp._support.settings import MIB

from .outbox import HIGH_WATER, Outbox
from .pipes import Pipes, hung_up

if TYPE_CHECKING:
    from arbormcp._native import Frame

# The leader writes, and lets other tasks run, at least this often.
TURN_SECONDS = 0.002
TURN_BYTES = 256 * 1024
# Calls already running go on finishing while the client is not reading. Past this, they get a short error.
MAX_BACKLOG = 128 * MIB
MAX_SUCCESSORS = 64
WATCH_INTERVAL = 0.1


async def serve_stdio(
    pipes: Pipes, announce: bool, stop: Callable[[], None], engine: Engine
) -> None:
    with pipes:
        await Stdio(engine, pipes, stop).serve(announce)


class Stdio(Peer):
    key = "stdio"
    streams = True

    def __init__(self, engine: Engine, pipes: Pipes, stop: Callable[[], None]) -> None:
        self._engine = engine
        self._pipes = pipes
        self._stop = stop
        self._framer = Framer(engine.limits.max_body_bytes)
        self._frames: deque[Frame] = deque()
        self._outbox = Outbox(pipes, self._client_gone)
        self._input_ended = False
        self._led = False
        self._successors = 0  # started, and yet to run
        self._streak = 0  # successors in a row that were needed
        self._ended = anyio.Event()

    async def serve(self, announce: bool) -> None:
        async with anyio.create_task_group() as self._group:
            try:
                self._group.start_soon(self._outbox.pump)
                if announce:
                    await self.send(greeting(self._engine, self))
                self._hand_over()
                await self._engine.stopping.wait()
                self._group.start_soon(self._watch_output)
                await self._engine.drained.wait()
                with anyio.CancelScope(deadline=self._engine.deadline + LAST_WORDS):
                    self._outbox.flush()
                    await self._outbox.below(0)
            finally:
                self._ended.set()
                self._group.cancel_scope.cancel()

    async def send(self, message: bytes) -> None:
        await self._outbox.below()
        self._outbox.put(message, more_coming=False)

    def _hand_over(self) -> None:
        """While call after call waits, more successors start together, so that their wake-ups are shared."""
        self._outbox.flush()
        self._led = False
        if not self._successors:
            self._successors = max(
                1, min(self._streak, len(self._frames), MAX_SUCCESSORS)
            )
            for _ in range(self._successors):
                self._group.start_soon(self._lead)

    async def _lead(self) -> None:
        self._successors -= 1
        if self._led:
            self._streak = 0
            return
        self._led = True
        self._streak += 1
        engine, frames, outbox, hand_over = (
            self._engine,
            self._frames,
            self._outbox,
            self._hand_over,
        )
        run, dispatch, messages = engine.in_flight.run, engine.dispatch, outbox.messages
        size, turn_ends = 0, monotonic() + TURN_SECONDS
        call = reply = None
        try:
            with anyio.CancelScope() as scope:
                while True:
                    if (
                        not frames
                        or size > TURN_BYTES
                        or len(outbox.backlog) > HIGH_WATER
                        or monotonic() > turn_ends
                    ):
                        if not await self._next_turn():
                            return
                        size, turn_ends = 0, monotonic() + TURN_SECONDS
                    reply, call = None, Call(engine, self, frames.popleft())
                    reply = await run(call, dispatch(call), scope, hand_over)
                    if call.scope is not None:
                        break
                    call.muted = True
                    if reply is not None:
                        messages.append(reply)
                        size += len(reply)
        except (RuntimeError, anyio.get_cancelled_exc_class()) as error:
            if call is None:
                raise
            await self._retire(
                call,
                derailed(call, error, reply),
                leaked=isinstance(error, RuntimeError),
            )
        else:
            assert call is not None
            self._deliver(call, engine.conclude(call, reply))

    async def _retire(self, call: Call, reply: bytes | None, *, leaked: bool) -> None:
        """A task with a scope left open cannot end without failing its group, so it waits for the end."""
        if call.scope is None:  # it has been answered, and this task still has the lead
            self._hand_over()
        else:
            self._deliver(call, self._engine.conclude(call, reply))
        if leaked:
            with anyio.CancelScope(shield=True):
                await self._ended.wait()

    async def _next_turn(self) -> bool:
        """Write, then wait for something to do. False when nothing more will come."""
        self._outbox.flush()
        if len(self._outbox.backlog) > HIGH_WATER:
            await self._wait_for_reader()
        if self._frames:
            await checkpoint()
        while not self._frames and not self._input_ended:
            chunk = await self._pipes.read()
            self._input_ended = not chunk
            self._frames.extend(
                self._framer.feed(chunk) if chunk else self._framer.finish()
            )
        if self._frames and not self._outbox.broken:
            return True
        self._depart()
        return False

    def _deliver(self, call: Call, reply: bytes | None) -> None:
        if reply is None:
            return
        if (
            len(self._outbox.backlog) > MAX_BACKLOG
            and len(reply) > 1024
            and call.kind == REQUEST
        ):
            reply = failure_reply(
                call,
                f"The result was dropped: the client has over {MAX_BACKLOG // MIB} MiB unread.",
            )
        self._outbox.put(reply, more_coming=bool(self._engine.in_flight.waiting))

    async def _wait_for_reader(self) -> None:
        """Not reading hides the end of input, so look for it: a client that closed and stalls has left."""
        written, since = self._outbox.written, monotonic()
        while len(self._outbox.backlog) > HIGH_WATER:
            with anyio.move_on_after(WATCH_INTERVAL):
                await self._outbox.below()
            if written != self._outbox.written or not hung_up(self._pipes.source):
                written, since = self._outbox.written, monotonic()
            elif monotonic() - since > self._engine.limits.grace_period:
                self._outbox.abandon()

    async def _watch_output(self) -> None:
        while not hung_up(self._pipes.sink):
            await anyio.sleep(WATCH_INTERVAL)
        self._outbox.abandon()

    def _depart(self) -> None:
        self.departed = True
        self._engine.server_requests.abandon(self.key)
        self._stop()

    def _client_gone(self) -> None:
        """No reply can be delivered, so none is worth waiting for."""
        self._depart()
        for call in tuple(self._engine.in_flight.waiting):
            if call.peer is self:
                call.cancel()
