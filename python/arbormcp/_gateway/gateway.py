"""The mounted servers of one run: how they start, stop and join the engine."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from arbormcp._client.connection import Connection
from arbormcp._core.call.call import Call
from arbormcp._core.engine.engine import Engine
from arbormcp._core.methods.extension import Extension, Serve, Source
from arbormcp._core.methods.subscriptions import MAX_URI_LENGTH, MAX_URIS
from arbormcp._declare.definitions import Definition, Kind
from arbormcp._declare.node import ServerNode
from arbormcp._lifecycle.parts import Part, Run
from arbormcp._loops.tasks import background
from arbormcp._wire.errors import INVALID_PARAMS, Error, RPCError
from arbormcp._wire.messages import Result, quoted
from arbormcp._wire.params import Listen, Located

from .definitions import forwarder_of
from .forwarding import Forwarder
from .list_sync import Lists
from .mounts import Mount, Place, places, record
from .publishing import Shelf, publish
from .pulse import Pulse
from .rejoining import Rejoining
from .subscriptions import Watching
from .suspended_calls import Parking
from .upstream import Upstream

MAX_LINKS = 10_000
# A child gets its end of input, SIGTERM and SIGKILL in turn. All stop together.
STOP_SECONDS = 10.0


class _Member(NamedTuple):
    """All that the gateway has for one server."""

    upstream: Upstream
    shelf: Shelf
    lists: Lists
    watching: Watching


class Gateway(Extension, Source):
    """Remote definitions are in the registry, so this is asked only about the rest."""

    def __init__(self, engine: Engine, group: TaskGroup, found: list[Place]) -> None:
        self._engine = engine
        self._group = group
        self._changed = Pulse()
        self._waiting = 0
        self._parking = Parking(engine, group)
        self._rejoining = Rejoining(engine, group, self._parking)
        # The latest URIs that results have pointed to, which no list need show.
        self._links: OrderedDict[str, Upstream] = OrderedDict()
        self._members: dict[Upstream, _Member] = {}
        for place in found:
            self._add(place)
        self.sources = [self]
        self.wrappers = {
            "subscriptions/listen": self._listen,
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._unsubscribe,
        }

    def _add(self, place: Place) -> None:
        upstream = Upstream(place, self._changed)
        on_links = partial(self._remember_links, upstream)
        forwarder = Forwarder(upstream, self._parking, self._rejoining, on_links)
        shelf = Shelf(forwarder, self._engine.registry)
        lists = Lists(upstream, partial(self._publish, shelf))
        watching = Watching(upstream, self._engine.sessions)
        self._members[upstream] = _Member(upstream, shelf, lists, watching)

    async def start(self) -> None:
        """Start all, and wait for the required ones. Raises `Error` if one fails."""
        for member in self._members.values():
            tend = partial(self._tend, member)
            self._group.start_soon(member.upstream.supervise, tend)
        for upstream, _, lists, _ in self._members.values():
            if upstream.mount.remote.required:
                await lists.wait_for_first()

    def withdraw(self) -> None:
        for member in self._members.values():
            for kind in member.lists.copies:
                member.shelf.withdraw(kind)

    async def _tend(self, member: _Member, connection: Connection) -> None:
        async with background() as group:
            group.start_soon(member.watching.keep, connection)
            await member.lists.keep(connection)

    def _publish(self, shelf: Shelf, kind: Kind, entries: list[Any]) -> None:
        is_first = kind not in shelf.offers
        shelves = [member.shelf for member in self._members.values()]
        publish(shelves, shelf, kind, entries)
        if not (is_first and entries and kind in ("resource", "template")):
            return
        # Sessions outlast a worker, and so do their subscriptions.
        for _, uri in self._engine.sessions.subscriptions():
            found = self._engine.registry.locate(uri)
            if found is not None and forwarder_of(found[0]) is shelf.forwarder:
                self._members[shelf.forwarder.upstream].watching.want_for_session(uri)

    def is_complete(self) -> bool:
        members = self._members.values()
        return all(member.lists.copies["tool"].fetched for member in members)

    async def refresh(self, call: Call, kind: Kind) -> None:
        await self._wait_for_lists([kind], lambda: False)

    async def find(self, call: Call, kind: Kind, key: str) -> Definition | None:
        """Waits for a server that is starting, or whose list has just changed."""
        if kind == "resource":
            return await self._find_resource(key)
        if kind not in ("tool", "prompt"):
            return None
        table = self._engine.registry.tables[kind]
        named = [
            member
            for member in self._members.values()
            if _is_in_namespace(key, member.upstream.place)
            and call.peer.holds(member.upstream.mount.scopes)
        ]

        def is_settled() -> bool:
            return key in table or not any(one.lists.is_starting(kind) for one in named)

        if self._waiting < self._engine.limits.max_in_flight:
            self._waiting += 1
            try:
                await self._changed.until(is_settled)
                await self._wait_for_lists([kind], lambda: key in table)
            finally:
                self._waiting -= 1
        definition: Definition | None = table.get(key)
        for upstream, _, lists, _ in named:
            if definition is None and not lists.copies[kind].fetched:
                raise RPCError(
                    INVALID_PARAMS,
                    f"Unknown {kind} {quoted(key)}. The server {upstream.name!r} has "
                    f"not listed its {kind}s. {upstream.trouble}",
                )
        return definition

    async def _wait_for_lists(
        self, kinds: list[Kind], is_enough: Callable[[], object]
    ) -> None:
        """Each server's time is counted from when it fell behind, not from now."""

        def latest() -> float:
            members = self._members.values()
            return max(one.lists.due(kind) for one in members for kind in kinds)

        deadline = latest()
        while not is_enough() and min(deadline, latest()) > anyio.current_time():
            with anyio.CancelScope(deadline=min(deadline, latest())):
                await self._changed.wait()

    async def _find_resource(self, uri: str) -> Definition | None:
        """An unlisted URI goes only to a server that is known to be its owner."""
        locate = partial(self._engine.registry.locate, uri)
        await self._wait_for_lists(["resource", "template"], locate)
        if locate() is not None or not 0 < len(uri) <= MAX_URI_LENGTH:
            return None
        upstream = self._links.get(uri)
        if upstream is None and len(self._members) == 1:
            [upstream] = self._members
        if upstream is None:
            return None
        connection = upstream.connection
        if connection and "resources" not in connection.handshake.capabilities:
            return None
        resource = self._members[upstream].shelf.builder.unlisted(uri)
        return replace(resource, mounts=upstream.place.path)

    def _remember_links(self, upstream: Upstream, uris: list[str]) -> None:
        for uri in uris[:MAX_LINKS]:
            if len(uri) <= MAX_URI_LENGTH:
                self._links.setdefault(uri, upstream)
                self._links.move_to_end(uri)
        while len(self._links) > MAX_LINKS:
            self._links.popitem(last=False)

    async def _listen(self, serve: Serve, call: Call, params: Listen) -> Result:
        asked = params.notifications.resource_subscriptions or []
        wanted = await self._by_server(call, list(dict.fromkeys(asked))[:MAX_URIS])
        with ExitStack() as stack:
            for watching, uris in wanted.items():
                stack.enter_context(watching.wanting(uris))
            for watching, uris in wanted.items():
                await watching.acknowledged(uris)
            return await serve(call, params)

    async def _subscribe(self, serve: Serve, call: Call, params: Located) -> Result:
        for watching, uris in (await self._by_server(call, [params.uri])).items():
            with watching.wanting(uris):
                result = await serve(call, params)
                watching.want_for_session(params.uri)
                await watching.acknowledged(uris)
                return result
        return await serve(call, params)

    async def _unsubscribe(self, serve: Serve, call: Call, params: Located) -> Result:
        result = await serve(call, params)
        for member in self._members.values():
            member.watching.review()
        return result

    async def _by_server(
        self, call: Call, uris: list[str]
    ) -> dict[Watching, list[str]]:
        """Those of the URIs that are remote, and that this caller may read."""
        wanted: dict[Watching, list[str]] = {}
        for uri in uris:
            found = await self._engine.catalog.locate(call, uri)
            if found is None or not call.peer.permits(found[0]):
                continue
            forwarder = forwarder_of(found[0])
            if forwarder is not None and len(uri) <= MAX_URI_LENGTH:
                watching = self._members[forwarder.upstream].watching
                wanted.setdefault(watching, []).append(uri)
        return wanted


def _is_in_namespace(name: str, place: Place) -> bool:
    prefix = place.mount.prefix
    if not prefix:
        return False
    if place.path:  # The servers between may have put their own namespaces first.
        return name.startswith(prefix) or f"_{prefix}" in name
    return name.startswith(prefix)


@asynccontextmanager
async def _life(run: Run) -> AsyncIterator[None]:
    engine: Engine = run.engine
    found = places(engine.node)
    for mount, _, _ in found:
        if mount.is_running:
            raise Error(
                f"{mount.name!r} is running in another server. "
                "Give each a child of its own."
            )
    with ExitStack() as stack:
        for mount, _, _ in found:
            mount.is_running = True
            stack.callback(setattr, mount, "is_running", False)
        async with background() as group:
            gateway = Gateway(engine, group, found)
            stack.callback(gateway.withdraw)
            engine.install(lambda engine: gateway)
            await gateway.start()
            yield


# One for all mounts, which a run starts once, so that they start and stop together.
_PART = Part("The gateway", _life, STOP_SECONDS)


def mount(node: ServerNode, mounted: Mount) -> None:
    """Serve a remote server's definitions in `node`, whenever that runs."""
    record(node, mounted)
    if _PART not in node.parts:
        node.parts.append(_PART)
