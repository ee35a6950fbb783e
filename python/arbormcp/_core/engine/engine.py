"""The state of one run of a server, and the scope that holds its calls."""

import math
import os
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import copy_context
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, Protocol

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from arbormcp._core.call.call import Call, Deliver, Options, Role, Services
from arbormcp._core.call.in_flight import UNWIND_SECONDS, InFlight, Serve
from arbormcp._core.call.question_delivery import SessionAsker, StatelessAsker
from arbormcp._core.call.replies import saved_work
from arbormcp._core.call.sessions import Sessions
from arbormcp._core.call.used_states import UsedStates, widest_record
from arbormcp._core.methods.catalog import Catalog
from arbormcp._core.methods.extension import Extension, HTTPRoute
from arbormcp._core.methods.listings import Listings
from arbormcp._core.methods.server_run import ExtensionType, ServerRun
from arbormcp._core.methods.subscriptions import Change, Subscriptions
from arbormcp._declare.definitions import Definition
from arbormcp._declare.node import RunState, ServerNode
from arbormcp._log.logger import get_logger
from arbormcp._loops.current import current_loop, name_loop
from arbormcp._loops.loop import Loop
from arbormcp._native import REQUEST
from arbormcp._store.broadcasts import Broadcasts
from arbormcp._store.store import Store
from arbormcp._support.settings import Limits
from arbormcp._support.signing import Signer
from arbormcp._support.tuning import collector_paused
from arbormcp._threads.pool import Threads
from arbormcp._wire.ambient import logging_for
from arbormcp._wire.errors import INTERNAL_ERROR, RPCError
from arbormcp._wire.listings import LISTINGS

from .dispatch import Dispatcher, core_methods

if TYPE_CHECKING:
    from arbormcp._core.methods.selection import Selection
    from arbormcp._store.sole_worker import SoleWorkerLock

# After the grace period: how long a client that takes nothing is waited for.
FLUSH_SECONDS = 0.5
THREAD_POLL = 0.02
MANY_CALLS = 1000
MAX_NAMED_CALLS = 100  # In the log of a shutdown.

Begin = Callable[[Call, Deliver], None]
Transport = Callable[["Engine"], Awaitable[None]]

log = get_logger("arbormcp")


class CallWatcher(Protocol):
    """Stands on the path of each call. Each method wraps one step of that."""

    def around_begin(self, begin: Begin) -> Begin:
        """Every frame passes this, and its `Deliver` is called once with its reply."""

    def around_admit(self, admit: Callable[[Call], None]) -> Callable[[Call], None]:
        """Before a handler runs. It may raise a `Refusal`."""

    def around_dispatch(self, dispatch: Serve) -> Serve:
        """In the call's own task."""


class Needs(Protocol):
    """Names the extensions that each thing needs, whenever it first turns up."""

    def for_definition(self, definition: Definition) -> Iterable[ExtensionType]: ...

    def for_method(self, method: str) -> Iterable[ExtensionType]: ...

    def for_role(self, run: ServerRun, role: Role) -> Iterable[ExtensionType]: ...


class Engine:
    """One run of a server. Building one starts nothing.

    Transports use all of it, and extensions what `ServerRun` names.
    """

    def __init__(
        self,
        options: Options,
        node: ServerNode,
        limits: Limits,
        threads: Threads,
        store: Store,
        keys: Sequence[str],
        used_states: UsedStates,
        selection: "Selection | None",
        needs: Needs,
    ) -> None:
        self.options = options
        self.node = node
        self.registry = node.registry
        self.limits = limits
        self.threads = threads
        self.keys = keys
        self.store = store

        self.in_flight = InFlight(limits)
        self.broadcasts = Broadcasts(store)
        self.broadcasts.handlers["cancel"] = self.in_flight.cancel
        self.broadcasts.handlers["ended"] = self.end_session
        signer = partial(Signer, keys, options.name)
        self.sessions = Sessions(self.broadcasts, signer("session"), limits.session_ttl)
        self.session_asker = SessionAsker(self.broadcasts, limits.answer_timeout)
        self.services = Services(
            options=options,
            limits=limits,
            node=node,
            state=RunState(),
            threads=threads,
            store=store,
            sessions=self.sessions,
            stateless_asker=StatelessAsker(
                signer("request state"),
                limits.answer_timeout,
                widest_record(store, used_states, keys[0], threads),
            ),
            session_asker=self.session_asker,
            admit=self.in_flight.admit,
            install_for=cache(lambda role: self.install(*needs.for_role(self, role))),
        )

        self.catalog = Catalog(node.registry, selection)
        self.listings = Listings(self.catalog)
        self.subscriptions = Subscriptions(self.broadcasts, self.sessions, self.catalog)
        self.methods = core_methods(self.catalog, self.listings, self.subscriptions)
        self.dispatch: Serve = Dispatcher(
            self.methods,
            self.install_for_method,
            self.broadcasts,
            self.respond,
            self._initialized,
        ).dispatch
        self.transport: Literal["stdio", "http"] | None = None
        self.sole_worker: SoleWorkerLock | None = None
        self.is_declaring = True
        self._needs = needs
        self._installing = threading.RLock()
        self._installed: set[ExtensionType] = set()
        self._followed: set[ServerNode] = set()
        self._unannounced: set[str] = set()
        self.thread = threading.get_ident()

        # Both are absent under a host that runs no lifespan.
        self.loop: Loop | None = None
        self._group: TaskGroup | None = None
        self.deadline = math.inf  # The end of the grace period.
        self._patience_for_threads = math.inf
        self.longest_stop = (
            limits.grace_period + limits.cleanup_timeout + 4 * FLUSH_SECONDS
        )

    @property
    def draining(self) -> bool:
        return self.in_flight.draining

    @property
    def is_serving(self) -> bool:
        return self.loop is not None

    def install(self, *extensions: ExtensionType) -> None:
        """Add each, unless it is there already."""
        for build in extensions:
            # A worker thread may need one too, and must not find it half installed.
            with self._installing:
                if build not in self._installed:
                    self._installed.add(build)
                    self._add(build(self))

    def install_for_method(self, method: str) -> None:
        self.install(*self._needs.for_method(method))

    def _add(self, extension: Extension) -> None:
        self.methods.update(extension.methods)
        for method, wrapper in extension.wrappers.items():
            inner = self.methods[method]
            self.methods[method] = replace(inner, serve=partial(wrapper, inner.serve))
        self.broadcasts.handlers.update(extension.topics)
        # Before the core's, which may take long, while others wait for its records.
        self.broadcasts.resyncs.insert(0, extension.resync)
        self.catalog.sources += extension.sources
        self.catalog.extensions.append(extension)
        if extension.detacher is not None:
            self.services.installed_detacher = extension.detacher
        if extension.fallback_asker is not None:
            self.services.installed_fallback = extension.fallback_asker
        self.catalog.forget()

    def watch_calls(self, watcher: CallWatcher) -> None:
        """Wrap the path of a call, which thus has no test for a server without one."""
        services, in_flight = self.services, self.in_flight
        services.admit = watcher.around_admit(services.admit)
        in_flight.begin = watcher.around_begin(in_flight.begin)  # type: ignore[assignment, method-assign]
        self.dispatch = watcher.around_dispatch(self.dispatch)

    async def why_unready(self) -> str | None:
        """None if the server should be sent requests."""
        for extension in self.catalog.extensions:
            if not self.draining and (reason := await extension.why_unready()):
                return reason
        return "The server is shutting down." if self.draining else None

    def accept(self, definition: Definition) -> None:
        """Install what it needs. Raises DefinitionError if an extension objects."""
        self._install_for(definition)
        for extension in self.catalog.extensions:
            extension.check(definition)

    def attach(self) -> None:
        """Follow changes to the definitions and resources of the server's family."""
        self.registry.watchers.append(self._definition_changed)
        for definition in self.registry.all():
            self._install_for(definition)
        self.follow_family()

    def detach(self) -> None:
        self.registry.watchers.remove(self._definition_changed)
        self._follow(set())

    def follow_family(self) -> None:
        """Again, after a change of mounts."""
        self._follow(set(self.node.family()))

    def _follow(self, nodes: set[ServerNode]) -> None:
        for node in self._followed - nodes:
            node.resource_watchers.remove(self._resource_updated)
        for node in nodes - self._followed:
            node.resource_watchers.append(self._resource_updated)
        self._followed = nodes

    def respond(self, call: Call) -> Awaitable[bytes | None]:
        """Serve one frame in a task of its own, and give its reply."""
        return self.in_flight.respond(call, self.dispatch)

    async def broadcast(self, topic: str, *arguments: Any) -> None:
        await self.broadcasts.emit(topic, *arguments)

    def http_route(self, method: str, path: str) -> HTTPRoute | None:
        for extension in self.catalog.extensions:
            if found := extension.http_route(method, path):
                return found
        return None

    def end_session(self, key: str) -> None:
        self.subscriptions.end(key)
        self.sessions.forget(key)
        self.session_asker.abandon(key)

    def hurry(self) -> None:
        """The client has gone, so at shutdown threads get only the cleanup time-out."""
        self._patience_for_threads = self.limits.cleanup_timeout

    def spawn(self, function: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Start a task in the serving scope, free of any call's context variables."""
        assert self._group is not None
        start: Any = self._group.start_soon
        self._context.copy().run(start, function, *args)

    @asynccontextmanager
    async def serving(self, transports: Sequence[Transport]) -> AsyncIterator[None]:
        """The serving scope. Leaving it stops intake, drains, and cancels the rest."""
        loop = self.loop = self.threads.loop = current_loop()
        self._context = copy_context()
        self._context.run(name_loop, loop.name)
        self.stopping, self.drained = anyio.Event(), anyio.Event()
        self.in_flight.open(loop)
        async with (
            AsyncExitStack() as until_the_end,
            loop.task_tree(),
            anyio.create_task_group() as self._group,
        ):
            try:
                for extension in tuple(self.catalog.extensions):
                    await extension.on_serving()
                async with anyio.create_task_group() as transport_group:
                    for transport in transports:
                        transport_group.start_soon(transport, self)  # type: ignore[arg-type]
                    try:
                        yield
                    finally:
                        with anyio.CancelScope(shield=True):
                            await self._drain(until_the_end)
            finally:
                with anyio.CancelScope(shield=True):
                    await self._wind_up(self._group)

    async def _drain(self, until_the_end: AsyncExitStack) -> None:
        self.in_flight.draining = True
        self.deadline = anyio.current_time() + self.limits.grace_period
        self.stopping.set()
        self.subscriptions.close()
        if running := [call for call in self.in_flight.calls if call.admitted]:
            names = Counter(call.name for call in running).most_common(MAX_NAMED_CALLS)
            log.info(
                "Draining: waiting up to %g s for %s",
                self.limits.grace_period,
                ", ".join(f"{name} ({count})" for name, count in names),
                pid=os.getpid(),
            )
        with anyio.CancelScope(deadline=self.deadline):
            await self.in_flight.emptied()
        late = [call for call in self.in_flight.calls if call.kind == REQUEST]
        if late:
            log.warning(
                "Cancelling %d calls that outlasted the grace period", len(late)
            )
            for call in late[:MAX_NAMED_CALLS]:
                with logging_for(call):
                    if call.background is not None and call.background.is_durable:
                        log.info("%s is handed back", call.name)
                    else:
                        log.warning("%s is cut off", call.name or call.method)
            # Unwinding thousands of calls sets off collections that outlast it.
            if len(late) >= MANY_CALLS:
                until_the_end.enter_context(collector_paused())
            with anyio.move_on_after(2 * UNWIND_SECONDS):
                for call in late:
                    self.in_flight.stop(call, _shutdown_error(call))
                await self.in_flight.emptied()
        self.drained.set()

    async def _wind_up(self, background: TaskGroup) -> None:
        """Wait for handlers that outlast their reply: they may need the lifespan."""
        with anyio.move_on_after(self.limits.cleanup_timeout):
            await self.in_flight.emptied()
        deadline = min(self.deadline, anyio.current_time() + self._patience_for_threads)
        while self.threads.busy and anyio.current_time() < deadline:
            await anyio.sleep(THREAD_POLL)
        if self.threads.busy:
            log.warning(
                "%d plain functions outlast the grace period, and are left running",
                self.threads.busy,
            )
        self.loop = None
        background.cancel_scope.cancel()
        for call in tuple(self.in_flight.calls):
            self.in_flight.stop(call)
        await self.in_flight.emptied()
        self.in_flight.close()

    def _initialized(self, call: Call) -> None:
        """Open the notification stream of a local session, which has no GET."""
        peer = call.peer
        if peer.session and peer.streams and not peer.remote and self.loop is not None:
            self.spawn(self.subscriptions.follow(call, peer.session))

    async def _resource_updated(self, uri: str) -> None:
        """Called in whichever thread made the change, which may have its own loop."""
        loop = self.loop
        if threading.get_ident() == self.thread:
            await self.subscriptions.announce("updated", uri)
        elif loop is None:
            self.subscriptions.announce_here("updated", uri)
        else:
            loop.call_from_thread(partial(self._announce, "updated", uri))

    def _install_for(self, definition: Definition) -> None:
        self.install(*self._needs.for_definition(definition))

    def _definition_changed(self, definition: Definition, added: bool) -> None:
        """Called in whichever thread made the change, so it hands over to the loop."""
        if added:
            self.accept(definition)
            self.catalog.note_arrival(definition)
        self.catalog.forget()
        if definition.kind not in LISTINGS:
            return
        name, loop = LISTINGS[definition.kind].capability, self.loop
        if name in self._unannounced:
            return
        if loop is None:
            self.subscriptions.announce_here("changed", name)
        else:
            self._unannounced.add(name)
            loop.call_from_thread(partial(self._announce_list, name))

    def _announce_list(self, name: str) -> None:
        # Before the notification, so that a change from now on gets one of its own.
        self._unannounced.discard(name)
        self._announce("changed", name)

    def _announce(self, topic: Change, subject: str) -> None:
        if not self.draining:
            self.spawn(self.subscriptions.announce, topic, subject)


def _shutdown_error(call: Call) -> RPCError:
    outcome = "The call may be partly done."
    if call.commit == "done":
        outcome = saved_work(call)
    return RPCError(INTERNAL_ERROR, f"The server shut down. {outcome}")
