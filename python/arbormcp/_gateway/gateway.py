"""The mounted servers of one run: how they start and stop, and answer the core."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from contextvars import copy_context
from typing import Any

import anyio
from anyio.abc import TaskGroup

from arbormcp._client.errors import ConnectionFailed
from arbormcp._core.call.call import Call
from arbormcp._core.methods.extension import Extension, Source
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._core.methods.subscriptions import MAX_KEPT_URI_LENGTH
from arbormcp._declare.definitions import Definition, Kind
from arbormcp._log.logger import get_logger
from arbormcp._loops.tasks import background
from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._support.caller_values import NotConnected
from arbormcp._support.patterns import Pattern
from arbormcp._support.tables import BoundedDict
from arbormcp._wire.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    Denied,
    Error,
    RPCError,
)
from arbormcp._wire.listings import LIST_CAPABILITIES, LISTINGS
from arbormcp._wire.messages import Json, quoted

from .copies import Copies
from .definitions import forwarder_of
from .links import Links
from .list_sync import KINDS
from .mounted_servers import MountedServers
from .other_workers import OtherWorkers
from .questions import is_retry
from .relay import Facilities
from .supervision import PooledConnection
from .suspended_calls import SuspendedCalls
from .upstream import CallQuota, Upstream
from .watches import Watches

# A client takes a handshake that is slower for a server that needs an older one.
INSTRUCTIONS_PATIENCE = 1.0
MAX_INSTRUCTIONS = 16_384  # Characters, of each server.
MAX_LOGGED_DENIALS = 10_000

_RESOURCE_KINDS: tuple[Kind, ...] = ("resource", "template")

log = get_logger("arbormcp.gateway")


class _View:
    """The connections from which one request takes its lists. It holds them open."""

    def __init__(self) -> None:
        self.connections: dict[Upstream, PooledConnection] = {}
        # What kept a server's connection from being opened for this caller.
        self.failures: dict[Upstream, Exception] = {}
        self.held: list[PooledConnection] = []
        self.upstreams: list[Upstream] = []  # One that is unmounted waits for this.

    def __enter__(self) -> "_View":
        return self

    def __exit__(self, *exception: object) -> None:
        for pooled in self.held:
            pooled.release()
        for upstream in self.upstreams:
            upstream.viewers -= 1


class Gateway(Extension, Source):
    """Common definitions are in the registry, so this is asked only about the rest."""

    name = "The gateway"
    # A child gets its end of input, SIGTERM and SIGKILL in turn. All stop together.
    stop_timeout = 10.0
    watches = True

    _group: TaskGroup | None = None

    def __init__(self, run: ServerRun) -> None:
        self._run = run
        self.changed = RepeatingEvent()
        self.workers = OtherWorkers(run, self._connections)
        self.copies = Copies(run)
        self.mounted = MountedServers(run, self)
        self._upstreams = self.mounted.served
        self._definitions = self.mounted.definitions
        self._early_tasks: list[tuple[Any, ...]] = []
        self._links = Links(run, self._upstreams)
        self.facilities = Facilities(
            SuspendedCalls(run, self.start_soon),
            CallQuota(run.limits.max_in_flight),
            self._links.rewrite,
            self._announce_lists,
            self.mounted.draining,
        )
        self._waiting = 0
        self._denials: BoundedDict[object, None] = BoundedDict(MAX_LOGGED_DENIALS)
        self._watches = Watches(run.catalog, self.workers)
        self.sources = [self]
        self.topics = self.facilities.suspended.topics | self.workers.topics

    # Its life

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start all, and wait for the required ones. Raises `Error` if one fails."""
        try:
            async with background() as self._group:
                self._context = copy_context()
                self.start_soon(self.workers.keep)
                while self._early_tasks:
                    self.start_soon(*self._early_tasks.pop(0))
                if not self._run.is_serving:  # Or else a change of mounts brought it.
                    await self.mounted.start()
                yield
        finally:
            self.mounted.stop()

    def start_soon(self, function: Callable[..., Any], *arguments: Any) -> None:
        """A task that may outlast the call that starts it, and so lacks its context."""
        if self._group is None:  # A running server has just got its first `Remote`.
            return self._early_tasks.append((function, *arguments))
        start: Any = self._group.start_soon
        self._context.copy().run(start, function, *arguments)

    async def resync(self) -> None:
        await self.workers.resync()

    def _connections(self) -> Iterator[PooledConnection]:
        for upstream in self._upstreams:
            yield from upstream.pool.values()

    # What the connections report

    def on_list(
        self,
        upstream: Upstream,
        pooled: PooledConnection,
        kind: Kind,
        entries: list[Json],
    ) -> None:
        key, definitions = pooled.key, self._definitions[upstream]
        if kind == "tool" and pooled.handshake is not None:
            definitions.note_instructions(pooled.handshake.instructions)
        if key is not None and (pooled.is_used or upstream.depends_on_caller):
            has_changed = definitions.update_own(pooled, kind, entries)
            # The listing that opened the connection may still be waiting for this.
            state = pooled.lists.states[kind]
            is_awaited = not state.was_tried and anyio.current_time() < state.due
            if has_changed and not (is_awaited and upstream.depends_on_caller):
                self._announce(key.owner, [kind])
            return
        is_first = kind not in definitions.common
        if definitions.update_common(kind, entries):
            self._republish(upstream, kind)
        if key is not None:
            self._announce(key.owner, definitions.forget_own(pooled, [kind]))
        if is_first and kind in _RESOURCE_KINDS:
            self.start_soon(self._watches.complete)

    def _republish(self, upstream: Upstream, kind: Kind) -> None:
        """The later mounts are added again after this one. So neither the order of a
        listing nor the winner of a clash depends on which server was faster."""
        if upstream not in self._upstreams:  # It is staged, or drains.
            return
        later = self._upstreams[self._upstreams.index(upstream) :]
        for one in later:
            self._definitions[one].withdraw(kind)
        for one in later:
            self._definitions[one].serve(kind)

    def on_mounts_changed(self, upstreams: set[Upstream]) -> None:
        if not self._run.is_serving:
            return
        # A caller's own definitions are in no registry, which would announce them.
        if not all(one.is_shared for one in upstreams):
            for name in LIST_CAPABILITIES:
                self.start_soon(self._run.subscriptions.announce, "changed", name)
        self._watches.unplace(upstreams)
        self.start_soon(self._watches.complete)
        self.changed.fire()

    def on_close(self, upstream: Upstream, pooled: PooledConnection) -> None:
        changed = self._definitions[upstream].forget_own(pooled, KINDS)
        # With a caller's credentials, listing again would only open it again.
        is_own = pooled.key is not None and not upstream.depends_on_caller
        if pooled.key and is_own and upstream in self._upstreams:
            self._announce(pooled.key.owner, changed)
        if (key := pooled.key) and key.has_ended and pooled.subscriptions.uris:
            # Such a stream would never hear of its resources again.
            self._run.subscriptions.end_for(lambda person: person.id == key.owner)

    def _announce_lists(self, owner: str) -> None:
        self._announce(owner, KINDS)

    def _announce(self, owner: str, kinds: Sequence[Kind]) -> None:
        changed = {LISTINGS[kind].capability for kind in kinds}
        for name in filter(changed.__contains__, LIST_CAPABILITIES):
            self.start_soon(
                self._run.subscriptions.announce, "changed_for", name, owner
            )

    # Listings and lookups

    def is_complete(self) -> bool:
        return not self._without_tools()

    def may_bring(self, pattern: Pattern) -> bool:
        prefixes = [prefix for one in self._without_tools() for prefix in one.prefixes]
        return not pattern.by_tag and any(map(pattern.may_follow, prefixes))

    def _without_tools(self) -> list[Upstream]:
        lists = self._definitions
        return [one for one in self._upstreams if "tool" not in lists[one].common]

    async def refresh(self, call: Call, kind: Kind) -> None:
        upstreams = [one for one in self._upstreams if not one.depends_on_caller]
        if kind in KINDS:
            with _View() as view:
                await self._open(view, call, upstreams, [kind])
                await self._wait_for_lists(view, [kind])

    async def definitions(self, call: Call, kind: Kind) -> Sequence[Definition]:
        if kind not in KINDS:
            return ()
        with _View() as view:
            await self._open(view, call, self._upstreams, [kind])
            if view.held:  # `refresh` has waited for the others.
                await self._wait_for_lists(view, [kind])
        found: dict[str, Definition] = {}
        for definition in self._own_definitions(view, kind):
            found.setdefault(definition.key, definition)
        unconnected = [
            upstream
            for upstream, pooled in view.connections.items()
            if pooled.may_have_wrong_account
        ]
        for upstream, error in view.failures.items():
            if isinstance(error, NotConnected):
                unconnected.append(upstream)
            else:
                self._log_unlisted(call, upstream, error)
        for upstream in unconnected if kind == "tool" else ():
            for name in upstream.names_of_connect_tool():
                found.setdefault(name, self._stand_in(upstream, name))
        return list(found.values())

    async def find(self, call: Call, kind: Kind, key: str) -> Definition | None:
        """Waits for a server that is starting, or whose list has just changed."""
        if kind == "resource":
            return await self._find_resource(call, key)
        if kind not in KINDS:
            return None
        may_be_retired = self.mounted.draining and is_retry(call)
        if may_be_retired and (retired := await self._find_draining(call, kind, key)):
            return retired
        upstreams = self._upstreams
        if kind != "template":
            upstreams = [one for one in upstreams if key.startswith(one.prefixes)]
        with _View() as view:
            await self._open(view, call, upstreams, [kind])

            def lookup() -> Definition | None:
                own = self._own_definitions(view, kind, key)
                return next(own, None) or self._run.catalog.lookup(call, kind, key)

            # Without a namespace, any name could be any server's.
            expected = [
                pooled
                for upstream, pooled in view.connections.items()
                if upstream.depends_on_caller
                or (upstream.mount.prefix and kind != "template")
            ]
            found = lookup()
            if found is None:
                await self._wait_for_lists(view, [kind], lookup, expected)
                found = lookup()
            return found or self._explain_absence(call, view, expected, kind, key)

    async def _find_draining(
        self, call: Call, kind: Kind, key: str
    ) -> Definition | None:
        """For a call that was waiting for an answer when its server was unmounted."""
        draining = self.mounted.draining.values()
        with _View() as view:
            upstreams = [one for one in draining if key.startswith(one.prefixes)]
            await self._open(view, call, upstreams, [kind])
            for upstream in view.upstreams:
                pooled = view.connections.get(upstream)
                if found := self._definitions[upstream].retired(pooled, kind, key):
                    return found
        return None

    async def _open(
        self, view: _View, call: Call, upstreams: list[Upstream], kinds: Sequence[Kind]
    ) -> None:
        """A connection is opened only if there is no common list to go by."""
        # Taken before any await, since the mounts may change during one.
        view.upstreams = [one for one in upstreams if one.place.is_open_to(call.peer)]
        for upstream in view.upstreams:
            upstream.viewers += 1
        for upstream in view.upstreams:
            if not any(map(upstream.place.admits, kinds)):
                continue
            pooled = upstream.own_connection(call.peer.owner) or upstream.pool.get(None)
            common = self._definitions[upstream].common
            if pooled is None and not all(kind in common for kind in kinds):
                try:
                    pooled = upstream.acquire(
                        call, await upstream.credentials_for(call)
                    )
                except Exception as error:  # Whatever a user's function raises.
                    view.failures[upstream] = error
                else:
                    view.held.append(pooled)
            if pooled is not None:
                view.connections[upstream] = pooled

    async def _wait_for_lists(
        self,
        view: _View,
        kinds: Sequence[Kind],
        is_enough: Callable[[], object] = bool,
        expected: Sequence[PooledConnection] = (),
    ) -> None:
        """Those in `expected` are waited for however long they take to start. Any
        other's time is counted from when it fell behind, and not from now."""
        lists = [pooled.lists for pooled in view.connections.values()]
        for one in lists:
            for kind in kinds:
                one.fetch_if_expired(kind)

        def latest() -> float:
            return max((one.due(kind) for one in lists for kind in kinds), default=0)

        def have_started() -> bool:
            return not any(one.lists.is_starting(kinds[0]) for one in expected)

        # These requests have not been admitted yet, so they need a bound of their own.
        if self._waiting >= self._run.limits.max_in_flight:
            return
        self._waiting += 1
        try:
            await self.changed.until(lambda: have_started() or is_enough())
            deadline = latest()
            while min(deadline, latest()) > anyio.current_time() and not is_enough():
                with anyio.CancelScope(deadline=min(deadline, latest())):
                    await self.changed.wait()
        finally:
            self._waiting -= 1

    def _own_definitions(
        self, view: _View, kind: Kind, key: str | None = None
    ) -> Iterator[Definition]:
        """The caller's own, or those under `key`, in the order of the mounts."""
        for upstream, pooled in view.connections.items():
            yield from self._definitions[upstream].own(pooled, kind, key)

    def _stand_in(self, upstream: Upstream, name: str) -> Definition:
        tool = self._definitions[upstream].builder.stand_in(name)
        return upstream.place.with_middleware(tool)

    def _explain_absence(
        self,
        call: Call,
        view: _View,
        expected: list[PooledConnection],
        kind: Kind,
        key: str,
    ) -> Definition | None:
        """Raises, or gives a tool that says it, if a server could not be listed."""
        for upstream in view.upstreams if kind == "tool" else ():
            pooled = view.connections.get(upstream)
            if why := self._definitions[upstream].withdrawal(key, pooled):
                raise RPCError(INVALID_PARAMS, f"Unknown tool {quoted(key)}. {why}")
        for upstream in (*view.failures, *view.connections):
            is_connect_tool = key in upstream.names_of_connect_tool()
            if kind == "tool" and upstream.depends_on_caller and is_connect_tool:
                return self._stand_in(upstream, key)
        for upstream, error in view.failures.items():
            if isinstance(error, RPCError):
                raise error
            if kind == "tool":  # Its handler meets the same failure, behind the gate.
                return self._stand_in(upstream, key)
            if isinstance(error, NotConnected):
                raise RPCError(INVALID_PARAMS, str(error))
            self._log_unlisted(call, upstream, error)
        for upstream, pooled in view.connections.items():
            if pooled not in expected:
                continue
            definitions = self._definitions[upstream]
            cause = definitions.fault if kind == "tool" else None
            if cause:
                cause = "is withheld, for a mistake that the gateway's log explains."
            elif (
                kind not in definitions.common
                and not pooled.lists.states[kind].was_fetched
            ):
                cause = f"has not listed its {kind}s. {pooled.trouble}"
            if cause:
                raise RPCError(
                    INVALID_PARAMS,
                    f"Unknown {kind} {quoted(key)}. "
                    f"The server {upstream.name!r} {cause}",
                )
        return None

    async def _find_resource(self, call: Call, uri: str) -> Definition | None:
        """An unlisted URI goes only to a server that is known to be its owner."""
        registry = self._run.registry
        if not uri or registry.locate(uri) is not None:  # Then it is hidden.
            return None
        link = self._links.named_by(uri)
        upstreams = self._upstreams if link is None else [link.upstream]
        with _View() as view:
            await self._open(view, call, upstreams, _RESOURCE_KINDS)
            if link is not None:
                expected = list(view.connections.values())
                await self._wait_for_lists(view, ["tool"], expected=expected)
                if not (link.is_signed or self._is_approved(link.upstream, link.uri)):
                    return None
                return self._unlisted(call, view, link.upstream, link.uri, is_link=True)

            def owner() -> Upstream | None:
                for upstream, pooled in view.connections.items():
                    if self._definitions[upstream].has_own_resource(pooled, uri):
                        return upstream
                return None

            await self._wait_for_lists(
                view,
                _RESOURCE_KINDS,
                lambda: registry.locate(uri) or owner(),
                expected=view.held,
            )
            if registry.locate(uri) is not None or len(uri) > MAX_KEPT_URI_LENGTH:
                return None
            upstream = owner() or self._links.server_of(call, uri)
            if upstream is None or not self._is_approved(upstream, uri):
                return None
            return self._unlisted(call, view, upstream, uri, is_link=False)

    def _is_approved(self, upstream: Upstream, uri: str) -> bool:
        return upstream.mount.contract is None or upstream.mount.contract.covers(uri)

    def _unlisted(
        self, call: Call, view: _View, upstream: Upstream, uri: str, *, is_link: bool
    ) -> Definition | None:
        if not upstream.place.admits("resource"):
            return None
        builder = self._definitions[upstream].builder
        if upstream.mount.contract is not None:
            pass  # Its handler opens the caller's connection.
        elif upstream.depends_on_caller:
            error = view.failures.get(upstream)
            if isinstance(error, NotConnected):
                raise RPCError(INVALID_PARAMS, str(error))
            if isinstance(error, RPCError):
                raise error
            if upstream not in view.connections:
                return None
            builder = self._definitions[upstream].builder_for(
                view.connections[upstream]
            )
        elif upstream.handshake is None:
            # Until its era is known, it is not known whether callers may share it.
            if call.method != "resources/read" or upstream not in view.connections:
                return None
            trouble = ConnectionFailed(view.connections[upstream].trouble)
            raise RPCError(INTERNAL_ERROR, str(upstream.failure(trouble)))
        resource = builder.linked(uri) if is_link else builder.unlisted(uri)
        return upstream.place.with_middleware(resource)

    def server_of(self, definition: Definition) -> str | None:
        forwarder = forwarder_of(definition)
        return None if forwarder is None else forwarder.upstream.name

    def servers_up(self) -> dict[str, bool]:
        """An idle one starts when it is called."""
        return {one.name: one.state in ("up", "idle") for one in self._upstreams}

    async def instructions(self, call: Call) -> str | None:
        """Those of the servers that this caller may use, each under its name."""
        with _View() as view:
            # No caller's child is started for this alone.
            upstreams = [
                one
                for one in self._upstreams
                if one.mount.remote.url or one.has_connection_for(call.peer.owner)
            ]
            await self._open(view, call, upstreams, ["tool"])
            with anyio.move_on_after(INSTRUCTIONS_PATIENCE):
                await self._wait_for_lists(view, ["tool"])
        parts = []
        for upstream in self._upstreams:
            if not upstream.place.is_open_to(call.peer):
                continue
            handshake, pooled = upstream.handshake, view.connections.get(upstream)
            if pooled is not None and pooled.handshake is not None:
                handshake = pooled.handshake
            source = upstream.mount.contract or handshake
            if source is not None and (text := (source.instructions or "").strip()):
                parts.append(_under_heading(upstream, text, len(self._upstreams)))
        return "\n\n".join(parts) or None

    async def watch(
        self, call: Call, uris: Sequence[str], tell: Callable[[str], None]
    ) -> Callable[[], None]:
        return await self._watches.begin(call, uris, tell)

    def _log_unlisted(self, call: Call, upstream: Upstream, error: Exception) -> None:
        cause = str(error)
        if isinstance(error, Denied):  # Each of that caller's listings meets it.
            cause = str(error._audit_detail)
            if (denial := (upstream.name, call.peer.owner, cause)) in self._denials:
                return
            self._denials[denial] = None
        trace = None if isinstance(error, Error) else error
        log.warning(
            "%s is left out for a caller. %s", upstream.name, cause, exc_info=trace
        )


def _under_heading(upstream: Upstream, text: str, mounts: int) -> str:
    if len(text) > MAX_INSTRUCTIONS:
        text = f"{text[:MAX_INSTRUCTIONS]}\n[The rest is cut.]"
    prefix = upstream.prefixes[0]
    if prefix:
        return f"# {upstream.name} (its tools' names begin with {prefix})\n\n{text}"
    return text if mounts == 1 else f"# {upstream.name}\n\n{text}"
