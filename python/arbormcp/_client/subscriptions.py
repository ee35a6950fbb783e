"""Subscriptions to a server's changes, with one behaviour in both eras.

Since 2026-07-28 a subscription is one `subscriptions/listen` request that stays open.
Before that, a session subscribes to each URI, and the notifications name no listener.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol
from urllib.parse import unquote

import anyio
from anyio.abc import TaskStatus

from arbormcp._wire.errors import Error, RPCError
from arbormcp._wire.listings import LIST_CAPABILITIES
from arbormcp._wire.messages import Json

from .errors import ConnectionFailed, not_mcp
from .inbox import CANCELLED, Inbox
from .messages import NO_HANDLERS, Handlers, OnNotice
from .transport import Transport

UNSUBSCRIBE_SECONDS = 10

ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
UPDATED = "notifications/resources/updated"
URIS = "resourceSubscriptions"

_URI_DELIMITER = re.compile("[/?#:]")


class SendRequest(Protocol):
    async def __call__(
        self, method: str, params: Json, handlers: Handlers = NO_HANDLERS
    ) -> bytes: ...


class _EndedByServer(Exception):
    """`notifications/cancelled` named the listen request."""


class _Listener:
    """One subscription within a session."""

    def __init__(self, on_notice: OnNotice) -> None:
        self.on_notice = on_notice


class Subscriptions:
    """The subscriptions of one connection."""

    def __init__(
        self, request: SendRequest, inbox: Inbox, transport: Transport
    ) -> None:
        self._request = request
        self._inbox = inbox
        self._transport = transport
        # A session's listeners, by list notification, and by percent-decoded URI.
        self._of_list: dict[str, set[_Listener]] = {}
        self._of_uri: dict[str, set[_Listener]] = {}
        self._longest_uri = 0
        # Held while subscribing and unsubscribing. Otherwise the last listener's
        # unsubscribe could reach the server after a new listener's subscribe.
        self._changing = anyio.Lock()
        self._loss = _Loss()
        inbox.on_change = self._tell_listeners
        inbox.stream_lost = self._lose

    async def run(
        self,
        interests: Json,
        on_notice: OnNotice,
        capabilities: Json,
        task_status: TaskStatus[Json],
    ) -> None:
        """See `Connection.listen`."""
        if self._inbox.revision.stateless:
            await self._run_as_request(interests, on_notice, task_status)
        else:
            granted = _granted(interests, capabilities)
            await self._run_in_session(granted, on_notice, task_status)

    async def _run_as_request(
        self, interests: Json, on_notice: OnNotice, task_status: TaskStatus[Json]
    ) -> None:
        acknowledged = False

        async def hear(method: str, params: Json) -> None:
            nonlocal acknowledged
            if method == CANCELLED:
                raise _EndedByServer
            if method != ACKNOWLEDGED:
                await on_notice(method, params)
            elif not acknowledged:
                acknowledged = True
                task_status.started(params.get("notifications", {}))

        params = {"notifications": interests}
        handlers = Handlers(on_notice=hear)
        with suppress(_EndedByServer):
            await self._request("subscriptions/listen", params, handlers)
        if not acknowledged:
            raise not_mcp("it did not acknowledge the subscription")

    async def _run_in_session(
        self, granted: Json, on_notice: OnNotice, task_status: TaskStatus[Json]
    ) -> None:
        if self._inbox.failure is not None:
            raise ConnectionFailed(str(self._inbox.failure))
        uris = tuple(granted.get(URIS, ()))
        listener = _Listener(on_notice)
        places = [(self._of_uri, key) for key in set(map(unquote, uris))]
        places += [
            (self._of_list, f"notifications/{kind}/list_changed")
            for kind in LIST_CAPABILITIES
            if granted.get(f"{kind}ListChanged")
        ]
        for table, key in places:
            table.setdefault(key, set()).add(listener)
            self._longest_uri = max(self._longest_uri, len(key))
        try:
            loss, has_stream = await self._subscribe(uris)
            # With no stream, only what is said during a call can be heard.
            task_status.started(granted if has_stream else {})
            await loss.happened.wait()
            raise ConnectionFailed(loss.reason)
        finally:
            for table, key in places:
                table[key].remove(listener)
                if not table[key]:
                    del table[key]
            if uris and self._inbox.failure is None:
                self._inbox.group.start_soon(self._unsubscribe, uris)

    async def _subscribe(self, uris: tuple[str, ...]) -> tuple["_Loss", bool]:
        """Returns the loss that will end this, and whether the server has a stream."""
        for attempt in range(2):
            # Taken first: a stream that breaks, or a session that is begun again,
            # part of the way through leaves the earlier URIs unheard.
            loss = self._loss
            try:
                has_stream = await self._transport.open_stream()
            except ConnectionFailed as error:
                if attempt or error.status not in (400, 404):
                    raise
                with suppress(RPCError):  # Only a request renews a forgotten session.
                    await self._request("ping", {})
                continue
            async with self._changing:
                for uri in uris:
                    await self._request("resources/subscribe", {"uri": uri})
            if not loss.happened.is_set():
                break
        return loss, has_stream

    async def _tell_listeners(self, method: str, params: Json) -> None:
        listeners = set(self._of_list.get(method, ()))
        if method == UPDATED:
            for uri in enclosing(unquote(str(params.get("uri"))), self._longest_uri):
                listeners.update(self._of_uri.get(uri, ()))
        for listener in listeners:
            await listener.on_notice(method, params)

    async def _unsubscribe(self, uris: tuple[str, ...]) -> None:
        with anyio.move_on_after(UNSUBSCRIBE_SECONDS), suppress(Error):
            async with self._changing:
                for uri in uris:
                    if unquote(uri) not in self._of_uri:
                        await self._request("resources/unsubscribe", {"uri": uri})

    def _lose(self, error: ConnectionFailed) -> None:
        loss, self._loss = self._loss, _Loss()
        loss.reason = str(error)
        loss.happened.set()


class _Loss:
    """The next time that a session's notifications stop arriving."""

    def __init__(self) -> None:
        self.happened = anyio.Event()
        self.reason = ""


def _granted(interests: Json, capabilities: Json) -> Json:
    granted: Json = {}
    for kind in LIST_CAPABILITIES:
        if interests.get(f"{kind}ListChanged") and kind in capabilities:
            granted[f"{kind}ListChanged"] = True
    resources = capabilities.get("resources")
    can_subscribe = isinstance(resources, dict) and resources.get("subscribe")
    if can_subscribe and interests.get(URIS):
        granted[URIS] = interests[URIS]
    return granted


def enclosing(uri: str, longest: int) -> Iterator[str]:
    """`uri`, and each resource that it is a part of, since an update may name one.

    `row://1/notes` is a part of `row://1`, and `row://10` is not. No subscription is
    longer than `longest`.
    """
    yield uri
    for delimiter in _URI_DELIMITER.finditer(uri, 0, longest + 1):
        yield uri[: delimiter.start()]
        yield uri[: delimiter.end()]
