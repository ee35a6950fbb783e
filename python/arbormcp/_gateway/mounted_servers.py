"""Keeps one `Upstream` for each mount of a run, also while the mounts change.

    staged --the swap--> served --the swap--> draining --its calls end--> closed

A reload's new servers are staged: they start and list, and no caller can reach them. A
mount that differs only in its options takes over the `Upstream` of the one before it.
"""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Protocol

import anyio

from arbormcp._core.call.call import Call
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.definitions import Definition
from arbormcp._declare.node import DRAIN_SECONDS, AnyMount, ServerNode
from arbormcp._log.logger import get_logger
from arbormcp._loops.waiting import poll_while
from arbormcp._support.signing import digest
from arbormcp._wire.errors import Error
from arbormcp._wire.messages import Json

from . import list_sync
from .definitions import forwarder_of
from .list_sync import KINDS
from .mounts import Place, places
from .publishing import RemoteDefinitions
from .relay import Facilities
from .supervision import PooledConnection
from .upstream import PoolObserver, Upstream

log = get_logger("arbormcp.gateway")


class MountsObserver(PoolObserver, Protocol):
    """What the mounted servers need of the gateway."""

    facilities: Facilities

    def on_mounts_changed(self, upstreams: set[Upstream]) -> None: ...


class MountedServers:
    """`served` is in the order that settles a clash, and is changed in place."""

    def __init__(self, run: ServerRun, observer: MountsObserver) -> None:
        self.served: list[Upstream] = []
        # Of the staged and the draining too.
        self.definitions: dict[Upstream, RemoteDefinitions] = {}
        self.draining: dict[str, Upstream] = {}  # By `instance`.
        self._staged: list[Upstream] = []
        self._run = run
        self._observer = observer

    async def start(self) -> None:
        """With the run. Raises `Error` if a server that the start waits for fails."""
        found = places(self._run.node)
        self._follow(found, self._match(found))
        if self._run.sole_worker is not None:
            await self._learn_of_sessions()
            await self._observer.copies.wait_if_spare()
        for upstream in tuple(self.served):
            mount = upstream.mount
            # Options that name a tool are often all that guards it, so a slip in one
            # is worth a wait.
            if mount.remote.required or mount.policy.has_tool_options:
                await self._wait_for(upstream, is_needed=mount.remote.required)

    def stop(self) -> None:
        self._withdraw_all()
        for upstream in self.served:
            upstream.mount.is_running = False
        self.served.clear()

    @asynccontextmanager
    async def prepared(
        self, node: ServerNode, old: Sequence[AnyMount], new: Sequence[AnyMount]
    ) -> AsyncIterator[None]:
        """Stages what `changing` will need. Raises `Error` if one of them fails."""
        found = places(self._run.node, (node, old, new))
        matched = self._match(found)
        working = {one.id for one in self.served if one.state == "up"}
        try:
            for place, id, upstream in zip(found, _ids(found), matched, strict=True):
                if upstream is None:
                    self._staged.append(self._start_one(place, id))
            async with anyio.create_task_group() as group:
                for upstream in self._staged:
                    group.start_soon(self._has_listed, upstream)
            for upstream in self._staged:
                # One that works is not given up for one that does not.
                is_needed = upstream.mount.remote.required or upstream.id in working
                if is_needed:
                    await self._wait_for(upstream, is_needed=True)
            yield
        finally:
            while self._staged:
                self._close(self._staged.pop())

    @contextmanager
    def changing(
        self, node: ServerNode, old: Sequence[AnyMount], new: Sequence[AnyMount]
    ) -> Iterator[None]:
        """Around the change to the node. Raises `Error`, and changes nothing then.

        The block must not await: meanwhile no remote definition is in the registry.
        """
        found = places(self._run.node, (node, old, new))
        matched = self._match(found)
        for place, upstream in zip(found, matched, strict=True):
            if upstream is None or (
                upstream.place == place and upstream in self.served
            ):
                continue
            if fault := self.definitions[upstream].fault_at(place):
                raise Error(f"The mount of {place.mount.name!r}: {fault}")
        self._withdraw_all()
        try:
            yield
        except BaseException:
            self._serve_all()
            raise
        self._follow(found, matched)

    def foresee(self) -> tuple[list[Definition], list[str]]:
        """The tools that a start would find with the node's mounts as they are, and
        the prefixes of the servers that have yet to list theirs."""
        tools: list[Definition] = []
        late: list[str] = []
        found = places(self._run.node)
        for place, upstream in zip(found, self._match(found), strict=True):
            # Neither is started, and nothing of them is served.
            spare = Upstream(place, "", self._observer)
            definitions = RemoteDefinitions(spare, self._observer.facilities, self._run)
            if upstream is not None and place.mount.contract is None:
                definitions.take_tools_of(self.definitions[upstream])
            if "tool" not in definitions.common:
                late += place.prefixes()
            for *_, definition in definitions.common.get("tool", {}).values():
                tools += place.as_served(definition)
        return tools, late

    def close_connections_of(self, owners: Collection[str]) -> None:
        """Those principals' own. Only the calls that are open go on with them."""
        for upstream in self.served:
            for key, pooled in tuple(upstream.pool.items()):
                if key is not None and key.owner in owners:
                    upstream.remove(pooled)
                    self._observer.start_soon(_close_once_idle, pooled)

    def reports(self) -> dict[object, Json]:
        """For `Server.status`, by mount."""
        pairs = tuple(self.definitions.items())
        return {
            upstream.mount: upstream.report() | definitions.report()
            for upstream, definitions in pairs
            if upstream in self.served
        }

    def _match(self, found: list[Place]) -> list[Upstream | None]:
        """The `Upstream` that serves each place or can, if there is one."""
        by_mount = {one.mount: one for one in (*self.served, *self._staged)}
        matched = [by_mount.pop(place.mount, None) for place in found]
        spare = [one for one in by_mount.values() if one in self.served]
        for index, place in enumerate(found):
            if matched[index] is not None:
                continue
            if place.mount.is_running:
                raise Error(
                    f"{place.mount.name!r} is running in another server. "
                    "Give each a child of its own."
                )
            for upstream in spare:
                if upstream.place.leads_where(place):
                    matched[index] = upstream
                    spare.remove(upstream)
                    break
        return matched

    def _follow(self, found: list[Place], matched: list[Upstream | None]) -> None:
        """Serve these places, and no others. Nothing is in the registry so far."""
        before, after = set(self.served), []
        changed = before.difference(matched)
        for upstream in before:
            upstream.mount.is_running = False
        for upstream in changed:
            self.draining[upstream.instance] = upstream
            self._observer.start_soon(self._drain, upstream)
        for place, id, match in zip(found, _ids(found), matched, strict=True):
            upstream = match or self._start_one(place, id)
            if upstream in self._staged:
                self._staged.remove(upstream)
            if upstream.place != place:
                changed.add(upstream)
                upstream.move_to(place, id)
                self.definitions[upstream].rebuild()
            place.mount.is_running = True
            after.append(upstream)
        self.served[:] = after
        self._observer.facilities.quota.has_several_mounts = len(after) > 1
        self._serve_all()
        self._observer.on_mounts_changed(changed | (set(after) - before))

    def _start_one(self, place: Place, id: str) -> Upstream:
        upstream = Upstream(place, id, self._observer)
        upstream.tap = self._run.services.observer.tap(upstream.name)
        self.definitions[upstream] = RemoteDefinitions(
            upstream, self._observer.facilities, self._run
        )
        upstream.start()
        return upstream

    def _withdraw_all(self) -> None:
        for upstream in self.served:
            for kind in KINDS:
                self.definitions[upstream].withdraw(kind)

    def _serve_all(self) -> None:
        for upstream in self.served:
            for kind in KINDS:
                self.definitions[upstream].serve(kind)

    async def _learn_of_sessions(self) -> None:
        """Before this worker takes a connection, since it may then have to leave."""
        with anyio.move_on_after(self._run.limits.startup_timeout / 2):
            async with anyio.create_task_group() as group:
                for upstream in self.served:
                    remote = upstream.mount.remote
                    if remote.url is not None and not remote.stateless:
                        group.start_soon(self._has_listed, upstream)

    async def _has_listed(self, upstream: Upstream) -> None:
        """Waits for all its lists, but only as long as a listing would."""
        if pooled := upstream.pool.get(None):
            with anyio.move_on_after(list_sync.START_PATIENCE):
                await pooled.changed.until(lambda: not _is_starting(pooled))

    async def _wait_for(self, upstream: Upstream, *, is_needed: bool) -> None:
        pooled, name = upstream.pool.get(None), upstream.name
        if pooled is None:
            return
        lists = pooled.lists
        with anyio.CancelScope(deadline=lists.due("tool")):
            await pooled.changed.until(lambda: not lists.is_starting("tool"))
        why = "is required" if pooled.remote.required else "replaces one that works"
        if is_needed and lists.is_starting("tool"):
            log.info("Waiting for %s, which %s", name, why)
            await pooled.changed.until(lambda: not lists.is_starting("tool"))
        if is_needed and not lists.states["tool"].was_fetched:
            raise Error(f"{name!r} {why}. {pooled.trouble}")
        if fault := self.definitions[upstream].fault:
            raise Error(f"The mount of {name!r}: {fault}")
        if is_needed:
            await self._has_listed(upstream)

    async def _drain(self, upstream: Upstream) -> None:
        def is_its(call: Call) -> bool:
            forwarder = forwarder_of(call.definition) if call.definition else None
            return forwarder is not None and forwarder.upstream is upstream

        def is_in_use() -> bool:
            # A call that is still in middleware has yet to take its connection.
            return upstream.is_in_use() or any(map(is_its, self._run.in_flight.calls))

        await poll_while(is_in_use, DRAIN_SECONDS)
        del self.draining[upstream.instance]
        self._close(upstream)
        log.info("%s has drained, and is stopped", upstream.name)

    def _close(self, upstream: Upstream) -> None:
        upstream.close_all()
        del self.definitions[upstream]


async def _close_once_idle(pooled: PooledConnection) -> None:
    await poll_while(lambda: pooled.calls, DRAIN_SECONDS)
    pooled.close()


def _is_starting(pooled: PooledConnection) -> bool:
    return any(map(pooled.lists.is_starting, KINDS))


def _ids(found: list[Place]) -> Iterator[str]:
    """A name for each mount: its namespace, or else a digest of where it leads."""
    uses: Counter[str] = Counter()
    for place in found:
        remote = place.mount.remote
        id = place.prefixes()[0].removesuffix("_")
        if not place.mount.prefix:
            id += digest([remote.url, remote.command])[:8]
        uses[id] += 1
        yield id if uses[id] == 1 else f"{id}.{uses[id]}"
