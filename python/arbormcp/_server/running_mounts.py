"""Changes the mounts of a server while it runs.

A change has three steps. What is new starts, unseen. Then the definitions are swapped
with no `await`, so that no request finds a tool missing or unguarded. Last, what has
left is stopped, once its open calls have ended.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import anyio

from arbormcp._core.call.call import Call
from arbormcp._core.engine.engine import Engine
from arbormcp._core.methods.extension import Extension, Source
from arbormcp._core.methods.server_run import ExtensionType, ServerRun
from arbormcp._declare.definitions import Definition, Kind
from arbormcp._declare.node import DRAIN_SECONDS, AnyMount, ChildMount, ServerNode
from arbormcp._lifecycle.parts import Use, in_starting_order
from arbormcp._lifecycle.supervisor import Supervisor
from arbormcp._log.logger import get_logger
from arbormcp._loops.waiting import RepeatingEvent, poll_while
from arbormcp._wire.errors import DefinitionError, Error

from . import extensions
from .launch import parts_of

if TYPE_CHECKING:
    from arbormcp._gateway.gateway import Gateway

# How long a request waits for a `Server` that has been mounted, and is starting.
START_PATIENCE = 5.0

log = get_logger("arbormcp")

_installing = threading.Lock()


def running_mounts_of(node: ServerNode) -> "RunningMounts":
    """Raises `DefinitionError` unless exactly one run serves this node."""
    runs = tuple(node.runs)
    if len(runs) > 1:
        raise DefinitionError(
            "This server is running inside several others, so its mounts cannot change."
        )
    engine: Engine | None = runs[0].launcher.engine if runs else None
    if engine is None or engine.draining:
        raise DefinitionError(
            "Change mounts before the server starts or while it serves, "
            "and not while it starts or stops."
        )
    with _installing:  # Plain functions may mount from two threads at once.
        engine.install(RunningMounts)
    return next(one for one in engine.catalog.extensions if type(one) is RunningMounts)


class RunningMounts(Extension, Source):
    """Installed at a run's first change."""

    def __init__(self, run: ServerRun) -> None:
        self._engine = cast(Engine, run)
        self._state = run.services.state
        self._supervisor: Supervisor = self._state.launcher.supervisor
        self._gateway: Gateway | None = None
        self._lock = anyio.Lock()  # Held while parts start or stop.
        self._starting: dict[ChildMount, float] = {}  # Requests wait until then.
        self._settled = RepeatingEvent()
        self.sources = [self]

    def in_loop(self, change: Callable[..., object], *arguments: Any) -> None:
        """Make a change from any thread, and return once it is made."""
        engine, loop = self._engine, self._engine.loop
        if threading.get_ident() == engine.thread or loop is None:
            change(*arguments)
            return
        outcome: Future[object] = Future()

        async def make() -> None:
            try:
                outcome.set_result(change(*arguments))
            except Exception as error:
                outcome.set_exception(error)

        loop.call_from_thread(partial(engine.spawn, make))
        outcome.result(engine.limits.startup_timeout)

    def add(self, node: ServerNode, mount: AnyMount) -> None:
        """A `Server` that has parts to start joins later, or its failure is logged."""
        if not (
            isinstance(mount, ChildMount)
            and in_starting_order(mount.child)
            and self._not_running([mount])
        ):
            return self._swap(node, [], [mount])
        node.starting.append(mount)
        self._starting[mount] = anyio.current_time() + START_PATIENCE
        self._engine.spawn(self._add_once_started, node, mount)

    def remove(self, node: ServerNode, mounts: Sequence[AnyMount]) -> None:
        node.starting = [mount for mount in node.starting if mount not in mounts]
        self._swap(node, _mounted_in(node, mounts), [])

    async def replace(
        self, node: ServerNode, old: Sequence[AnyMount], new: Sequence[AnyMount]
    ) -> None:
        """As `replace_mounts`."""
        async with self._lock, AsyncExitStack() as stack:
            await self._start(stack, new)
            if gateway := self._gateway_for(new):
                await stack.enter_async_context(
                    gateway.mounted.prepared(node, old, new)
                )
            self._swap(node, _mounted_in(node, old), new, keeps_selection=True)

    def close_connections_of(self, owners: Collection[str]) -> None:
        """As `close_connections_of`."""
        if gateway := self._gateway_for([]):
            gateway.mounted.close_connections_of(owners)

    async def _add_once_started(self, node: ServerNode, mount: ChildMount) -> None:
        try:
            async with self._lock, AsyncExitStack() as stack:
                await self._start(stack, [mount])
                if mount in node.starting:  # It may have been unmounted meanwhile.
                    node.starting.remove(mount)
                    self._swap(node, [], [mount])
        except Error as error:
            log.error("%s was not mounted. %s", mount.name, error)
        finally:
            node.starting = [one for one in node.starting if one is not mount]
            del self._starting[mount]
            self._settled.fire()

    # Starting and stopping

    async def _start(self, stack: AsyncExitStack, mounts: Sequence[AnyMount]) -> None:
        """When `stack` closes, whatever has not been mounted by then is stopped."""
        fresh = self._not_running(mounts)
        parts = [
            part
            for mount in mounts
            if isinstance(mount, ChildMount)
            for part in in_starting_order(mount.child)
        ]
        for part in parts:
            if isinstance(part, Use) and part.node in fresh and part.node.runs:
                raise Error(
                    f"The plugin {part.name!r} is running in another server. "
                    "Give each a child of its own."
                )
        for node in fresh:
            self._state.add(node)
        stack.push_async_callback(self._stop, fresh)
        await self._supervisor.add(parts)

    def _not_running(self, mounts: Iterable[AnyMount]) -> set[ServerNode]:
        return _family_of(mounts) - self._state.nodes

    async def _stop(self, nodes: set[ServerNode]) -> None:
        """Except for those that are mounted, as a server that has come back is."""
        nodes = (nodes & self._state.nodes) - set(self._engine.node.family())
        for node in nodes:
            self._state.remove(node)
        await self._supervisor.remove([part for one in nodes for part in one.parts])

    async def _retire(self, nodes: set[ServerNode]) -> None:
        def is_in_use() -> bool:
            return any(
                call.definition and not nodes.isdisjoint(call.definition.mounts)
                for call in self._engine.in_flight.calls
            )

        await poll_while(is_in_use, DRAIN_SECONDS)
        async with self._lock:
            await self._stop(nodes)

    # The swap

    def _swap(
        self,
        node: ServerNode,
        old: Sequence[AnyMount],
        new: Sequence[AnyMount],
        *,
        keeps_selection: bool = False,
    ) -> None:
        """Raises `Error`, and changes nothing then.

        With `keeps_selection`, each pattern of `MCP_TOOLS` has to go on matching.
        """
        engine, gateway = self._engine, self._gateway_for([*old, *new])
        for mount in new:
            if isinstance(mount, ChildMount):
                mount.child.check_mounts(has_started=False)
                mount.check(has_started=False)
        check = self._selection_check(gateway) if keeps_selection else None
        with ExitStack() as stack:
            if gateway is not None:
                stack.enter_context(gateway.mounted.changing(node, old, new))
            node.replace_mounts(old, new, check)
            for member in _family_of(new):
                self._state.add(member)
            engine.follow_family()
            for extension in extensions.for_server(engine):
                self._install(extension)
        if left := _family_of(old) - set(engine.node.family()):
            engine.spawn(self._retire, left)

    def _selection_check(self, gateway: "Gateway | None") -> Callable[[], None] | None:
        """For when the node has its new mounts, and the gateway has yet to follow."""
        registry, catalog = self._engine.registry, self._engine.catalog
        selection = catalog.selection
        if selection is None:
            return None
        catalog.review_selection()
        before = list(registry.all())

        def check() -> None:
            remote, late = gateway.mounted.foresee() if gateway else ([], [])
            selection.unmatched += selection.check_change(
                before,
                [*registry.all(), *remote],
                lambda one: not one.by_tag and any(map(one.may_follow, late)),
            )

        return check

    def _gateway_for(self, mounts: Sequence[AnyMount]) -> "Gateway | None":
        """Installed if need be. None if there is no remote server, now or in these."""
        nodes = {*self._engine.node.family(), *_family_of(mounts)}
        is_local = all(isinstance(mount, ChildMount) for mount in mounts)
        if self._gateway is None and (not is_local or any(n.remotes for n in nodes)):
            from arbormcp._gateway.gateway import Gateway

            self._install(Gateway)
            installed = self._engine.catalog.extensions
            self._gateway = next(one for one in installed if isinstance(one, Gateway))
        return self._gateway

    def _install(self, build: ExtensionType) -> None:
        installed = self._engine.catalog.extensions
        count = len(installed)
        self._engine.install(build)
        if parts := parts_of(installed[count:]):
            self._engine.spawn(self._supervisor.add, parts)

    # Requests that come while a server starts

    async def refresh(self, call: Call, kind: Kind) -> None:
        if self._starting:
            with anyio.CancelScope(deadline=max(self._starting.values())):
                await self._settled.until(lambda: not self._starting)

    async def find(self, call: Call, kind: Kind, key: str) -> Definition | None:
        await self.refresh(call, kind)
        if kind == "resource":  # The catalog looks again itself.
            return None
        return self._engine.catalog.lookup(call, kind, key)


def _family_of(mounts: Iterable[AnyMount]) -> set[ServerNode]:
    children = [mount.child for mount in mounts if isinstance(mount, ChildMount)]
    return {node for child in children for node in child.family()}


def _mounted_in(node: ServerNode, mounts: Sequence[AnyMount]) -> list[AnyMount]:
    return [one for one in mounts if one in node.remotes or one in node.children]
