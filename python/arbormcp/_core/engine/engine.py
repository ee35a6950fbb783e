"""The state of one running server, and the scope that holds its requests."""

import gc
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import Context, copy_context
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup
from msgspec.json import encode

from arbormcp._core.call.call import Call
from arbormcp._core.call.in_flight import MAX_HELD_BYTES, InFlight, Work
from arbormcp._core.call.options import Options
from arbormcp._core.call.questions import SessionAsker, StatelessAsker
from arbormcp._core.call.replies import failure_reply, refuse
from arbormcp._core.call.sessions import Sessions
from arbormcp._core.methods.listings import Listings
from arbormcp._core.methods.routes import core_routes
from arbormcp._core.methods.subscriptions import Subscriptions
from arbormcp._declare.definitions import Definition
from arbormcp._declare.node import ServerNode
from arbormcp._extensions.tasks import Tasks
from arbormcp._log.logger import get_logger
from arbormcp._native import REQUEST
from arbormcp._store.broadcasts import Broadcasts
from arbormcp._store.store import Store
from arbormcp._support.settings import MIB, Limits
from arbormcp._support.signing import Signer
from arbormcp._threads.job import loop_caller
from arbormcp._threads.pool import Threads
from arbormcp._wire.errors import INTERNAL_ERROR, UNAVAILABLE, Refusal, RPCError
from arbormcp._wire.params import PREFIX

from .dispatch import dispatch

# After the grace period: the time that cancelled calls get to unwind, and their replies to leave.
LAST_WORDS = 0.5

Transport = Callable[["Engine"], Awaitable[None]]

log = get_logger("arbormcp")


class Engine:
    def __init__(
        self,
        options: Options,
        node: ServerNode,
        limits: Limits,
        threads: Threads,
        store: Store,
        keys: Sequence[str],
    ) -> None:
        self.options = options
        self.node = node
        self.registry = node.registry
        self.limits = limits
        self.threads = threads
        self.meta = {
            PREFIX + "serverInfo": {"name": options.name, "version": options.version}
        }
        self.stamp = b',"resultType":"complete","_meta":%b}' % encode(self.meta)

        self.group: TaskGroup | None = None  # absent under a host that runs no lifespan
        self.draining = False
        self.deadline = math.inf  # the end of the grace period
        self.longest_stop = limits.grace_period + 4 * LAST_WORDS  # of the serving scope
        self.in_flight = InFlight()
        self.broadcasts = Broadcasts(store)
        self.broadcasts.handlers["cancel"] = self.in_flight.cancel
        self.sessions = Sessions(
            self.broadcasts, Signer(keys, options.name, "session"), limits.session_ttl
        )
        self.rounds = StatelessAsker(
            Signer(keys, options.name, "request state"), limits.answer_timeout
        )
        self.server_requests = SessionAsker(self.broadcasts, limits.answer_timeout)
        self.subscriptions = Subscriptions(
            self.broadcasts, self.sessions, self.registry
        )
        self.broadcasts.handlers["ended"] = self.end_session
        self.listings = Listings()
        self.tasks = Tasks(self)
        self.routes = core_routes(self)
        self.dispatch: Callable[[Call], Work] = dispatch
        self._unannounced: set[str] = set()
        self._call_soon: Callable[[Callable[[], object]], None] | None = None

    def attach(self) -> None:
        """Follow changes to the definitions and resources of the server and of those mounted in it."""
        self.registry.watchers.append(self._definition_changed)
        for node in self.node.family():
            node.on_resource_updated = partial(self.subscriptions.announce, "updated")

    def detach(self) -> None:
        self.registry.watchers.remove(self._definition_changed)
        for node in self.node.family():
            node.on_resource_updated = None

    async def respond(self, call: Call) -> bytes | None:
        """Serve one frame in the caller's task."""
        reply = None
        with anyio.CancelScope() as scope:
            reply = await self.in_flight.run(call, self.dispatch(call), scope)
        return self.conclude(call, reply)

    def conclude(self, call: Call, reply: bytes | None) -> bytes | None:
        """The last word on a call, which may have been cancelled or have timed out."""
        cancelled, call.muted = call.muted, True
        if cancelled or reply is not None or call.kind != REQUEST:
            return None if cancelled else reply
        if call.interruption is not None:
            return refuse(call, call.interruption)
        log.warning("%s timed out after %g s", call.name, call.timeout)
        return failure_reply(
            call,
            f"{call.name} timed out after {call.timeout:g} s. It may have done part of its work.",
        )

    def end_session(self, key: str) -> None:
        self.subscriptions.end(key)
        self.server_requests.abandon(key)

    def check_room(self) -> None:
        if self.draining:
            raise Refusal(
                UNAVAILABLE,
                "The server is shutting down. The call did not run.",
                {"retryAfter": 1},
            )
        listeners = self.subscriptions.requests
        if len(self.in_flight.waiting) - listeners >= self.limits.max_in_flight:
            message = f"{self.limits.max_in_flight:,} calls are in flight (MCP_MAX_IN_FLIGHT). Retry shortly."
            raise Refusal(UNAVAILABLE, message, {"retryAfter": 1})
        if self.in_flight.held > MAX_HELD_BYTES:
            message = f"The calls in flight hold over {MAX_HELD_BYTES // MIB} MiB of requests. Retry shortly."
            raise Refusal(UNAVAILABLE, message, {"retryAfter": 1})

    def spawn(self, function: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Start a task in the serving scope, free of the current call's context variables."""
        assert self.group is not None
        self._context.run(self.group.start_soon, function, *args)  # type: ignore[arg-type]

    @asynccontextmanager
    async def serving(self, transports: Sequence[Transport]) -> AsyncIterator[None]:
        """The serving scope. Leaving it stops intake, ends streams, drains, and cancels the rest."""
        self._context: Context = copy_context()
        self._call_soon = loop_caller()
        self.stopping, self.drained = anyio.Event(), anyio.Event()
        async with anyio.create_task_group() as self.group:
            try:
                async with anyio.create_task_group() as carriers:
                    for transport in transports:
                        carriers.start_soon(transport, self)  # type: ignore[arg-type]
                    try:
                        yield
                    finally:
                        with anyio.CancelScope(shield=True):
                            await self._drain()
            finally:
                self._call_soon = None
                self.group.cancel_scope.cancel()

    async def _drain(self) -> None:
        self.draining = True
        self.deadline = anyio.current_time() + self.limits.grace_period
        self.stopping.set()
        self.subscriptions.close()
        with anyio.CancelScope(deadline=self.deadline):
            await self.in_flight.emptied()
        if self.in_flight.waiting:
            log.warning(
                "Cancelling %d calls that outlasted the grace period",
                len(self.in_flight.waiting),
            )
            farewell = RPCError(
                INTERNAL_ERROR, "The server shut down. The call may be partly done."
            )
            with _collector_paused(), anyio.move_on_after(LAST_WORDS):
                for call in tuple(self.in_flight.waiting):
                    if call.kind == REQUEST:
                        call.cancel(farewell)
                await self.in_flight.emptied()
        self.drained.set()

    def _definition_changed(self, definition: Definition, added: bool) -> None:
        self.listings.forget()
        name = {"tool": "tools", "prompt": "prompts", "method": ""}.get(
            definition.kind, "resources"
        )
        if name and self._call_soon is not None and name not in self._unannounced:
            self._unannounced.add(name)
            self._call_soon(partial(self._announce_soon, name))

    def _announce_soon(self, name: str) -> None:
        self._unannounced.discard(name)
        if not self.draining:
            self.spawn(self.subscriptions.announce, "changed", name)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Unwinding thousands of calls sets off full collections, which take longer than the unwinding."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
