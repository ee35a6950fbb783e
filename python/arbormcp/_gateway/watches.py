"""Finds the connection for each resource that a caller's stream listens to."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from arbormcp._core.call.call import Call
from arbormcp._core.methods.catalog import Catalog
from arbormcp._declare.locator import Located
from arbormcp._log.logger import get_logger
from arbormcp._wire.errors import INTERNAL_ERROR, Error, RPCError

from .definitions import forwarder_of
from .forwarding import Forwarder
from .other_workers import OtherWorkers
from .subscriptions import Listener
from .supervision import PooledConnection
from .upstream import Upstream

log = get_logger("arbormcp.gateway")


class _Watch:
    """The remote resources that one stream listens to. It holds their connections."""

    def __init__(self, call: Call, tell: Callable[[str], None]) -> None:
        self.call = call
        self.tell = tell
        self.unplaced: set[str] = set()
        self.placed: dict[str, Upstream] = {}
        # Each listener comes with the server's own URI.
        self._found: dict[Forwarder, dict[Listener, str]] = {}
        self._subscribed = ExitStack()

    def add(self, uri: str, found: Located | None) -> None:
        if found is None:
            return self.unplaced.add(uri)
        self.unplaced.discard(uri)
        resource, _ = found
        forwarder = forwarder_of(resource)
        if forwarder is not None and self.call.peer.permits(resource):
            self.placed[uri] = forwarder.upstream
            theirs = resource.uri if resource.kind == "resource" else uri
            self._found.setdefault(forwarder, {})[Listener(self.tell, uri)] = theirs

    async def subscribe(self) -> dict[PooledConnection, list[str]]:
        """To what has been added since the last time. Raises a `Refusal` if full."""
        subscribed: dict[PooledConnection, list[str]] = {}
        while self._found:
            forwarder, listeners = next(iter(self._found.items()))
            upstream, credentials = forwarder.upstream, forwarder.credentials
            if credentials is None and upstream.handshake is None:
                try:
                    credentials = await upstream.prepare_for(self.call)
                except Error as error:
                    raise RPCError(INTERNAL_ERROR, str(error)) from None
            # During that await the stream may have ended, or another task done this.
            if self._found.pop(forwarder, None) is None:
                continue
            pooled = upstream.acquire(self.call, credentials)
            self._subscribed.callback(pooled.release)
            pooled.subscriptions.add(self.call.peer.owner, listeners)
            self._subscribed.callback(pooled.subscriptions.remove, listeners)
            subscribed.setdefault(pooled, []).extend(listeners.values())
        return subscribed

    def release(self) -> None:
        self._found.clear()
        self._subscribed.close()


class Watches:
    """The watches of this worker's streams."""

    def __init__(self, catalog: Catalog, workers: OtherWorkers) -> None:
        self._catalog = catalog
        self._workers = workers
        self._open: set[_Watch] = set()
        # These have had a URI that nothing served.
        self._incomplete: set[_Watch] = set()

    async def begin(
        self, call: Call, uris: Sequence[str], tell: Callable[[str], None]
    ) -> Callable[[], None]:
        """As `Source.watch`."""
        watch = _Watch(call, tell)

        def end() -> None:
            self._open.discard(watch)
            self._incomplete.discard(watch)
            watch.release()

        self._open.add(watch)
        try:
            for uri in uris:
                watch.add(uri, await self._catalog.locate(call, uri))
            if watch.unplaced:
                self._incomplete.add(watch)
            await self._subscribe(watch)
        except BaseException:
            end()
            raise
        return end

    def unplace(self, upstreams: set[Upstream]) -> None:
        """These have been unmounted or have new options. `complete` looks again."""
        for watch in self._open:
            if not upstreams.isdisjoint(watch.placed.values()):
                watch.release()
                watch.unplaced.update(watch.placed)
                watch.placed.clear()
                self._incomplete.add(watch)

    async def complete(self) -> None:
        """A server has listed its resources for the first time, and may have these."""
        for watch in list(self._incomplete):
            try:
                await self._complete(watch)
            except RPCError as error:
                log.warning("A subscription is not followed. %s", error)
            except Exception:  # A user's function must not end the gateway's tasks.
                log.exception("A subscription is not followed")

    async def _complete(self, watch: _Watch) -> None:
        uris = list(watch.unplaced)
        located = [await self._catalog.locate(watch.call, uri) for uri in uris]
        # During those awaits the stream may have ended, or another task placed them.
        if watch not in self._incomplete:
            return
        for uri, found in zip(uris, located, strict=True):
            if found is not None and uri in watch.unplaced:
                watch.add(uri, found)
                watch.tell(uri)  # It may have changed while nobody heard.
        await self._subscribe(watch)

    async def _subscribe(self, watch: _Watch) -> None:
        for pooled, uris in (await watch.subscribe()).items():
            await self._workers.send_listening(pooled, uris)
            await pooled.subscriptions.acknowledged(uris)
