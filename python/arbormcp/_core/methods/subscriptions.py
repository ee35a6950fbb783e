"""Change notifications, for `subscriptions/listen` and for the standing stream of a session."""

import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import anyio

from arbormcp._core.call.call import Call, Peer, Session
from arbormcp._core.call.sessions import Sessions
from arbormcp._declare.registry import Registry
from arbormcp._log.logger import get_logger
from arbormcp._store.broadcasts import Broadcasts
from arbormcp._wire.errors import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    UNAVAILABLE,
    Refusal,
    RPCError,
)
from arbormcp._wire.messages import notification
from arbormcp._wire.params import PREFIX, Interests, Listen, Located

MAX_LISTENERS = 10_000
MAX_URIS = 1_000  # in one listen request
MAX_WATCHED = 100_000  # URIs in all listen requests together
MAX_URI_LENGTH = 2_048

LISTS = ("tools", "prompts", "resources")

log = get_logger("arbormcp.subscriptions")


class Listener:
    def __init__(
        self,
        lists: frozenset[str],
        uris: frozenset[str],
        session: Session | None = None,
    ) -> None:
        self.lists = lists
        self.uris = uris
        self.session = session
        self.closed = False
        # Repeats merge, so a client that falls behind costs no more than its subscriptions.
        self._pending: dict[tuple[str, str | None], None] = {}
        self._woken = anyio.Event()

    def tell(self, method: str, uri: str | None = None) -> None:
        self._pending[method, uri] = None
        self._woken.set()

    def close(self) -> None:
        self.closed = True
        self._woken.set()

    async def take(self) -> Iterable[tuple[str, str | None]]:
        await self._woken.wait()
        pending, self._pending, self._woken = self._pending, {}, anyio.Event()
        return pending


class Subscriptions:
    def __init__(
        self, broadcasts: Broadcasts, sessions: Sessions, registry: Registry
    ) -> None:
        self._registry = registry
        self._broadcasts = broadcasts
        self._sessions = sessions
        self._listeners: dict[object, Listener] = {}
        self._closed = False
        self._watched = 0
        self.requests = 0  # open listen requests, which do not count as calls in flight
        broadcasts.handlers.update(changed=self._changed, updated=self._updated)
        broadcasts.resyncs.append(self._resync)

    async def announce(self, topic: str, subject: str) -> None:
        """A lost notification must not fail the write that caused it; `_resync` makes up for it."""
        try:
            await self._broadcasts.emit(topic, subject)
        except Refusal as error:
            log.warning("Other workers were not told of a change: %s", error)

    async def listen(self, call: Call, params: Listen) -> dict[str, Any]:
        if not call.peer.streams:
            raise RPCError(
                INVALID_REQUEST,
                "Listening needs a client that accepts text/event-stream.",
            )
        self.check(call.peer)
        asked = params.notifications
        named = dict.fromkeys(asked.resource_subscriptions or ())
        if len(named) > MAX_URIS:
            raise RPCError(
                INVALID_PARAMS,
                f"One request can subscribe to at most {MAX_URIS:,} resources.",
            )
        uris = [uri for uri in named if self._may_watch(call.peer, uri)]
        if self._watched + len(uris) > MAX_WATCHED:
            raise Refusal(
                UNAVAILABLE,
                f"The server is at its limit of {MAX_WATCHED:,} subscribed URIs.",
            )
        wanted = (
            asked.tools_list_changed,
            asked.prompts_list_changed,
            asked.resources_list_changed,
        )
        lists = frozenset(
            name for name, flag in zip(LISTS, wanted, strict=True) if flag
        )
        tag = {"_meta": {PREFIX + "subscriptionId": call.id}}
        granted = {**tag, "notifications": Interests(*wanted, uris or None)}

        listener = self._listeners[call] = Listener(lists, frozenset(uris))
        self.requests += 1
        self._watched += len(uris)
        try:
            await call.send(
                notification("notifications/subscriptions/acknowledged", granted)
            )
            await self._relay(listener, call.peer, call.send, tag)
        finally:
            del self._listeners[call]
            self.requests -= 1
            self._watched -= len(uris)
        # No `notifications/cancelled` follows: the official Python client would report the stream as lost.
        return tag

    def follow(self, peer: Peer, session: Session) -> Callable[[], Awaitable[None]]:
        """Collect a session's changes from now on. The result relays them until the stream is ended."""
        self.end(session.key)
        listener = self._listeners[session.key] = Listener(
            frozenset(LISTS), frozenset(), session
        )
        listener.closed = self._closed

        async def relay() -> None:
            try:
                with anyio.move_on_after(session.expires - time.time()):
                    await self._relay(listener, peer, peer.send, {})
            finally:
                if self._listeners.get(session.key) is listener:
                    del self._listeners[session.key]

        return relay

    async def subscribe(self, call: Call, params: Located) -> dict[str, Any]:
        subscribing = call.method == "resources/subscribe"
        if subscribing and not self._may_watch(call.peer, params.uri):
            raise RPCError(
                call.revision.missing_resource,
                "Resource not found.",
                {"uri": params.uri},
            )
        await self._sessions.set(
            "subscribed", call.require_session(), "1" if subscribing else "", params.uri
        )
        return {}

    def check(self, peer: Peer) -> None:
        if peer.remote:
            self._broadcasts.store.check()
        if self._closed:
            raise Refusal(UNAVAILABLE, "The server is shutting down.")
        if len(self._listeners) >= MAX_LISTENERS:
            raise Refusal(
                UNAVAILABLE, f"The server already has {MAX_LISTENERS:,} listeners."
            )

    def close(self) -> None:
        self._closed = True
        for listener in self._listeners.values():
            listener.close()

    def end(self, session_key: str) -> None:
        if session_key in self._listeners:
            self._listeners[session_key].close()

    async def _relay(
        self,
        listener: Listener,
        peer: Peer,
        send: Callable[[bytes], Awaitable[None]],
        tag: dict[str, Any],
    ) -> None:
        while not listener.closed:
            for method, uri in await listener.take():
                if uri is None:
                    await send(notification(method, tag or None))
                elif self._may_watch(
                    peer, uri
                ):  # again, since it may have been declared meanwhile
                    await send(notification(method, {**tag, "uri": uri}))

    def _may_watch(self, peer: Peer, uri: str) -> bool:
        """A resource that does not exist yet may be watched; one that the caller cannot read may not."""
        if len(uri) > MAX_URI_LENGTH:
            return False
        found = self._registry.locate(uri)
        return found is None or peer.permits(found[0])

    def _changed(self, name: str) -> None:
        for listener in self._listeners.values():
            if name in listener.lists:
                listener.tell(f"notifications/{name}/list_changed")

    def _updated(self, uri: str) -> None:
        for listener in self._listeners.values():
            session = listener.session
            if uri in listener.uris or (
                session and self._sessions.get("subscribed", session, uri)
            ):
                listener.tell("notifications/resources/updated", uri)

    async def _resync(self) -> None:
        """Changes may have been missed, so everything may have changed."""
        for name in LISTS:
            self._changed(name)
        for key, about in self._sessions.subjects("subscribed"):
            if key in self._listeners:
                self._listeners[key].tell("notifications/resources/updated", about)
        for listener in self._listeners.values():
            for uri in listener.uris:
                listener.tell("notifications/resources/updated", uri)
