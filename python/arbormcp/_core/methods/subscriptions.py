"""Change notifications, for `subscriptions/listen` and for a session's own stream."""

import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import anyio

from arbormcp._core.call.call import Call
from arbormcp._core.call.peer import Peer, Session
from arbormcp._core.call.quotas import SubscriptionQuota, share_of
from arbormcp._core.call.sessions import Sessions
from arbormcp._declare.uris import normalize
from arbormcp._log.logger import get_logger
from arbormcp._loops.current import current_loop
from arbormcp._loops.tasks import background
from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._store.broadcasts import Broadcasts
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    UNAVAILABLE,
    Refusal,
    RPCError,
)
from arbormcp._wire.listings import LIST_CAPABILITIES
from arbormcp._wire.messages import notification
from arbormcp._wire.params import PREFIX, Interests, Listen, Located
from arbormcp._wire.principal import Principal

from .catalog import Catalog
from .missed_changes import MissedChanges

MAX_LISTENERS = 10_000
MAX_URIS = 1_000  # In one listen request.
MAX_WATCHED = 100_000  # URIs in all listen requests together.
MAX_KEPT_URI_LENGTH = 2_048  # Of one that a table keeps. A read may name a longer one.
# An open listen request keeps its body. Past this in all, only small ones are taken.
MAX_LISTEN_BYTES = 64 * MIB
SMALL_LISTEN_BYTES = 4_096

_UPDATED = "notifications/resources/updated"

Notice = tuple[str, str | None]  # A method, and the URI that it is about.
# Of a list by its name; of a list, for one principal alone; or of a URI.
Change = Literal["changed", "changed_for", "updated"]

log = get_logger("arbormcp.subscriptions")


class Listener:
    """One open stream, and what it has yet to be told."""

    def __init__(
        self,
        call: Call,
        lists: Iterable[str],
        uris: Iterable[str],
        session: Session | None = None,
    ) -> None:
        self.call = call
        self.lists = frozenset(lists)
        # A client is told of a URI in the spelling in which it subscribed.
        self.uris = {normalize(uri): uri for uri in uris}
        self.session = session
        self.closed = False
        self.loop = current_loop()
        # Repeats merge, so a client that falls behind costs no more than it follows.
        self._pending: dict[Notice, None] = {}
        self._waiter = self.loop.new_waiter()
        # For a session, by URI: the sources' watches, and which are out of date.
        self.watches: dict[str, ExitStack] = {}
        self.changed_uris: dict[str, bool] = {}
        self.uris_changed = RepeatingEvent()

    def tell(self, method: str, uri: str | None = None) -> None:
        self._pending[method, uri] = None
        self.loop.wake(self._waiter)

    def close(self) -> None:
        self.closed = True
        self.loop.wake(self._waiter)

    async def take(self) -> Iterable[Notice]:
        await self._waiter
        pending, self._pending = self._pending, {}
        self._waiter = self.loop.new_waiter()
        return pending


class Subscriptions:
    """The listeners of this worker. Changes reach every worker's by broadcast."""

    def __init__(
        self, broadcasts: Broadcasts, sessions: Sessions, catalog: Catalog
    ) -> None:
        self._catalog = catalog
        self._broadcasts = broadcasts
        self._sessions = sessions
        self._listeners: dict[object, Listener] = {}
        self._closed = False
        self._held_bytes = 0
        self._missed = MissedChanges(sessions.ttl)
        self._listeners_of = SubscriptionQuota()
        self._watched_by = SubscriptionQuota()
        sessions.has_stream = self._listeners.__contains__
        broadcasts.handlers["changed"] = partial(self._tell_all, "changed")
        sessions.on_subscription = self._on_subscription
        broadcasts.handlers["changed_for"] = self._tell_owner
        broadcasts.handlers["updated"] = partial(self._tell_all, "updated")
        broadcasts.resyncs.append(self._resync)

    async def announce(self, topic: Change, *subject: str) -> None:
        """Losing this must not fail the write that caused it. `_resync` makes up."""
        try:
            await self._broadcasts.emit(topic, *subject, resend=True)
        except Refusal as error:
            log.warning("Other workers were not told of a change: %s", error)

    def announce_here(self, topic: Change, subject: str) -> None:
        """From any thread, for a server that has no loop of its own."""
        self._note(topic, subject)
        for listener in tuple(self._listeners.values()):
            tell = partial(self._tell, [listener], topic, subject)
            listener.loop.call_from_thread(tell)

    async def listen(self, call: Call, params: Listen) -> dict[str, Any]:
        if not call.peer.streams:
            message = "Listening needs a client that accepts text/event-stream."
            raise RPCError(INVALID_REQUEST, message)
        self.check(call.peer)
        size = len(call.body)
        if self._held_bytes + size > MAX_LISTEN_BYTES and size > SMALL_LISTEN_BYTES:
            message = "Open listen requests hold too much memory. Send a smaller one."
            raise Refusal(UNAVAILABLE, message)
        asked = params.notifications
        uris = self._granted_uris(call, asked.resource_subscriptions or [])
        wanted = (
            asked.tools_list_changed,
            asked.prompts_list_changed,
            asked.resources_list_changed,
        )
        lists = [
            name for name, flag in zip(LIST_CAPABILITIES, wanted, strict=True) if flag
        ]
        tag = {"_meta": {PREFIX + "subscriptionId": call.id}}
        granted = {**tag, "notifications": Interests(*wanted, uris or None)}

        listener = self._listeners[call] = Listener(call, lists, uris)
        self._count(call.peer, 1, len(uris))
        self._held_bytes += size
        try:
            with await self._watch(listener, uris):
                method = "notifications/subscriptions/acknowledged"
                await call.send(notification(method, granted))
                await self._relay(listener, call, call.send, tag)
        finally:
            del self._listeners[call]
            self._count(call.peer, -1, -len(uris))
            self._held_bytes -= size
        # No `notifications/cancelled` follows: the official Python client would report
        # the stream as lost.
        return tag

    def follow(self, call: Call, session: Session) -> Callable[[], Awaitable[None]]:
        """Collect a session's changes from now on. The result relays them."""
        self.end(session.key)
        call.revision = session.revision
        listener = self._listeners[session.key] = Listener(
            call, LIST_CAPABILITIES, (), session
        )
        listener.closed = self._closed
        if call.peer.remote:
            self._catch_up(listener, session)

        async def relay() -> None:
            self._count(call.peer, 1, 0)
            try:
                async with background() as group:
                    if self._has_watching_source():
                        group.start_soon(self._keep_watches, listener, session)
                    await self._relay(listener, call, call.peer.send, {})
            finally:
                self._count(call.peer, -1, 0)
                if self._listeners.get(session.key) is listener:
                    del self._listeners[session.key]

        return relay

    async def subscribe(self, call: Call, params: Located) -> dict[str, Any]:
        if not self._may_subscribe(call, params.uri):
            code = call.revision.missing_resource
            raise RPCError(code, "Resource not found.", {"uri": params.uri})
        session = call.require_session()
        await self._sessions.subscribe(session, call.peer.owner, params.uri)
        listener = self._listeners.get(session.key)
        if listener is not None and self._has_watching_source():
            listener.changed_uris.pop(params.uri, None)
            # Done here, so that the reply waits for it, and can be its refusal.
            try:
                await self._watch_for_session(listener, session, params.uri)
            except Refusal:
                await self._sessions.unsubscribe(session, params.uri)
                raise
        return {}

    async def unsubscribe(self, call: Call, params: Located) -> dict[str, Any]:
        session = call.require_session()
        await self._sessions.unsubscribe(session, params.uri[:MAX_KEPT_URI_LENGTH])
        return {}

    def check(self, peer: Peer) -> None:
        """Raise a refusal unless `peer` can have another stream."""
        if peer.remote:
            self._broadcasts.store.check()
        if self._closed:
            raise Refusal(UNAVAILABLE, "The server is shutting down.")
        if len(self._listeners) >= MAX_LISTENERS:
            message = f"The server already has {MAX_LISTENERS:,} listeners."
            raise Refusal(UNAVAILABLE, message)
        if peer.owner:
            self._listeners_of.check(peer.owner, share_of(MAX_LISTENERS), 1)

    def close(self) -> None:
        """End every stream, and open no more."""
        self._closed = True
        for listener in self._listeners.values():
            listener.close()

    def end(self, session_key: str) -> None:
        if session_key in self._listeners:
            self._listeners[session_key].close()

    def end_for(self, matches: Callable[[Principal], bool]) -> None:
        """End the streams of the principals that match."""
        for listener in self._listeners.values():
            principal = listener.call.peer.principal
            if principal is not None and matches(principal):
                listener.close()

    def _catch_up(self, listener: Listener, session: Session) -> None:
        was_missed = self._missed.on_stream(session)
        for uri in self._sessions.subscriptions_of(session.key):
            if was_missed(("updated", normalize(uri))):
                listener.tell(_UPDATED, uri)
        for name in LIST_CAPABILITIES:
            if was_missed(name) or was_missed((name, listener.call.peer.owner)):
                self._tell([listener], "changed", name)

    def _note(self, topic: Change, subject: str) -> None:
        is_update = topic == "updated"
        self._missed.note((topic, normalize(subject)) if is_update else subject)

    def _has_watching_source(self) -> bool:
        return any(source.watches for source in self._catalog.sources)

    async def _watch(self, listener: Listener, uris: list[str]) -> ExitStack:
        """Tell the sources that bring updates from elsewhere, until this is closed."""
        with ExitStack() as stack:
            for source in self._catalog.sources:
                if source.watches and uris:
                    tell = partial(listener.tell, _UPDATED)
                    stack.callback(await source.watch(listener.call, uris, tell))
            return stack.pop_all()

    def _on_subscription(self, session_key: str, uri: str, is_added: bool) -> None:
        """The request may have reached any worker. The one with the stream watches."""
        listener = self._listeners.get(session_key)
        if listener is not None and self._has_watching_source():
            listener.changed_uris[uri] = is_added
            listener.uris_changed.fire()

    async def _keep_watches(self, listener: Listener, session: Session) -> None:
        """For as long as a session's stream is open."""
        changed = listener.changed_uris
        unwatched = set(self._sessions.subscriptions_of(session.key))
        changed |= dict.fromkeys(unwatched, True)
        try:
            while True:
                await listener.uris_changed.until(lambda: changed)
                uri, is_added = changed.popitem()
                try:
                    if is_added:
                        await self._watch_for_session(listener, session, uri)
                        if uri in unwatched:  # While the session had no stream.
                            unwatched.remove(uri)
                            listener.tell(_UPDATED, uri)
                    elif uri in listener.watches:
                        listener.watches.pop(uri).close()
                except RPCError as error:
                    log.warning("A session's subscription is not followed. %s", error)
        finally:
            listener.closed = True
            for watch in listener.watches.values():
                watch.close()

    async def _watch_for_session(
        self, listener: Listener, session: Session, uri: str
    ) -> None:
        watch = await self._watch(listener, [uri])
        # During that await the stream or the subscription may have ended.
        is_wanted = self._sessions.subscription(session.key, normalize(uri)) == uri
        if listener.closed or not is_wanted or uri in listener.watches:
            watch.close()
        else:
            listener.watches[uri] = watch

    def _granted_uris(self, call: Call, asked: list[str]) -> list[str]:
        named = dict.fromkeys(asked)
        if len(named) > MAX_URIS:
            message = f"One request can subscribe to at most {MAX_URIS:,} resources."
            raise RPCError(INVALID_PARAMS, message)
        uris = [uri for uri in named if self._may_subscribe(call, uri)]
        if self._watched_by.total + len(uris) > MAX_WATCHED:
            message = f"The server is at its limit of {MAX_WATCHED:,} subscribed URIs."
            raise Refusal(UNAVAILABLE, message)
        if owner := call.peer.owner:
            self._watched_by.check(owner, share_of(MAX_WATCHED), len(uris))
        return uris

    def _count(self, peer: Peer, listeners: int, uris: int) -> None:
        self._listeners_of.add(peer.owner, listeners)
        self._watched_by.add(peer.owner, uris)

    async def _relay(
        self,
        listener: Listener,
        call: Call,
        send: Callable[[bytes], Awaitable[None]],
        tag: dict[str, Any],
    ) -> None:
        with anyio.move_on_after(_expiry(call.peer, listener.session) - time.time()):
            while not listener.closed:
                for method, uri in await listener.take():
                    if uri is None:
                        await send(notification(method, tag or None))
                    elif not self._catalog.withholds(call, uri):
                        await send(notification(method, {**tag, "uri": uri}))

    def _may_subscribe(self, call: Call, uri: str) -> bool:
        """One may subscribe to a resource that does not exist yet.

        So a hidden one must be taken too, or the refusal would show that it exists.
        Its updates are dropped when they are due to be sent.
        """
        return len(uri) <= MAX_KEPT_URI_LENGTH and not self._catalog.lacks_scopes(
            call, uri
        )

    def _tell_all(self, topic: Change, subject: str) -> None:
        self._note(topic, subject)
        self._tell(self._listeners.values(), topic, subject)

    def _tell_owner(self, name: str, owner: str) -> None:
        self._missed.note((name, owner))
        theirs = [
            one for one in self._listeners.values() if one.call.peer.owner == owner
        ]
        self._tell(theirs, "changed", name)

    def _tell(self, listeners: Iterable[Listener], topic: Change, subject: str) -> None:
        if topic == "updated":
            return self._tell_of_update(listeners, subject)
        for listener in listeners:
            if subject in listener.lists:
                listener.tell(f"notifications/{subject}/list_changed")

    def _tell_of_update(self, listeners: Iterable[Listener], uri: str) -> None:
        normal = normalize(uri)
        for listener in listeners:
            if listener.session is None:
                spelling = listener.uris.get(normal)
            else:
                spelling = self._sessions.subscription(listener.session.key, normal)
            if spelling is not None:
                listener.tell(_UPDATED, spelling)

    async def _resync(self) -> None:
        """Changes may have been missed, so everything may have changed."""
        self._missed.note_gap()
        for name in LIST_CAPABILITIES:
            self._tell_all("changed", name)
        for key, uri in self._sessions.subscriptions():
            if key in self._listeners:
                self._listeners[key].tell(_UPDATED, uri)
        for listener in self._listeners.values():
            for uri in listener.uris.values():
                listener.tell(_UPDATED, uri)


def _expiry(peer: Peer, session: Session | None) -> float:
    """A stream ends with its session, and with its caller's credentials."""
    expiry = math.inf
    if session is not None:
        expiry = session.expires
    if peer.principal is not None and peer.principal.expires is not None:
        expiry = min(expiry, peer.principal.expires)
    return expiry
