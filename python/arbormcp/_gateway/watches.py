"""Finds the connection for each resource that a caller's stream listens to."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from arbormcp._core.call.call import Call
from arbormcp._core.methods.catalog import Catalog
from arbormcp._declare.locator import Located
from arbormcp._log.logger import get_logger
from arbormcp._wire.errors import RPCError

from .definitions import forwarder_of
from .forwarding import Forwarder
from .subscriptions import Listener, OtherWorkers
from .supervision import PooledConnection

log = get_logger("arbormcp.gateway")


class _Watch:
    """The remote resources that one stream listens to. It holds their connections."""

    def __init__(self, call: Call, tell: Callable[[str], None]) -> None:
        self.call = call
        self.tell = tell
        self.unplaced: set[str] = set()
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
            theirs = resource.uri if resource.kind == "resource" else uri
            self._found.setdefault(forwarder, {})[Listener(self.tell, uri)] = theirs

    def subscribe(self) -> dict[PooledConnection, list[str]]:
        """To what has been added since the last time. Raises a `Refusal` if full."""
        subscribed: dict[PooledConnection, list[str]] = {}
        while self._found:
            forwarder, listeners = self._found.popitem()
            pooled = forwarder.upstream.acquire(self.call, forwarder.credentials)
            self._subscribed.callback(pooled.release)
            pooled.subscriptions.add(listeners)
            self._subscribed.callback(pooled.subscriptions.remove, listeners)
            subscribed.setdefault(pooled, []).extend(listeners.values())
        return subscribed

    def release(self) -> None:
        self._subscribed.close()


class Watches:
    """The watches of this worker's streams."""

    def __init__(self, catalog: Catalog, workers: OtherWorkers) -> None:
        self._catalog = catalog
        self._workers = workers
        self._incomplete: set[_Watch] = (
            set()
        )  # They have a URI that nothing serves yet.

    async def begin(
        self, call: Call, uris: Sequence[str], tell: Callable[[str], None]
    ) -> Callable[[], None]:
        """As `Source.watch`."""
        watch = _Watch(call, tell)

        def end() -> None:
            self._incomplete.discard(watch)
            watch.release()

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

    async def complete(self) -> None:
        """A server has listed its resources for the first time, and may have these."""
        for watch in list(self._incomplete):
            try:
                await self._complete(watch)
            except RPCError as error:
                log.warning("A subscription is not followed. %s", error)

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
        for pooled, uris in watch.subscribe().items():
            await self._workers.send_listening(pooled, uris)
            await pooled.subscriptions.acknowledged(uris)
