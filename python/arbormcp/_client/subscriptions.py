"""Subscriptions to a server's changes, with one behaviour in both eras."""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

import anyio
from anyio.abc import TaskStatus

from arbormcp._wire.errors import Error

from .errors import ConnectionFailed, not_mcp
from .inbox import Inbox
from .messages import NO_HANDLERS, Handlers, Json
from .transport import Transport

UNSUBSCRIBE_SECONDS = 10

ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
UPDATED = "notifications/resources/updated"
URIS = "resourceSubscriptions"
LISTS = ("tools", "prompts", "resources")

OnNotice = Callable[[str, Json], Awaitable[None]]


class Request(Protocol):
    async def __call__(
        self, method: str, params: Json, handlers: Handlers = NO_HANDLERS
    ) -> bytes: ...


class Subscriptions:
    """The subscriptions of one connection.

    A session has a single set of them, so the listeners to each URI are counted.
    """

    def __init__(self, request: Request, inbox: Inbox, transport: Transport) -> None:
        self._request = request
        self._inbox = inbox
        self._transport = transport
        self._listeners: Counter[str] = Counter()
        self._changing = anyio.Lock()
        self._loss = _Loss()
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
            if method != ACKNOWLEDGED:
                await on_notice(method, params)
            elif not acknowledged:
                acknowledged = True
                task_status.started(params.get("notifications", {}))

        params = {"notifications": interests}
        await self._request("subscriptions/listen", params, Handlers(on_notice=hear))
        if not acknowledged:
            raise not_mcp("it did not acknowledge the subscription")

    async def _run_in_session(
        self, granted: Json, on_notice: OnNotice, task_status: TaskStatus[Json]
    ) -> None:
        if self._inbox.failure is not None:
            raise ConnectionFailed(str(self._inbox.failure))
        uris = tuple(granted.get(URIS, ()))
        wanted = {
            f"notifications/{kind}/list_changed"
            for kind in LISTS
            if granted.get(f"{kind}ListChanged")
        }

        async def hear(method: str, params: Json) -> None:
            # An update may name a part of the resource that was subscribed to.
            is_ours = method == UPDATED and str(params.get("uri")).startswith(uris)
            if is_ours or method in wanted:
                await on_notice(method, params)

        self._inbox.watchers.append(hear)
        self._listeners.update(uris)
        try:
            await self._transport.open_stream()
            async with self._changing:
                for uri in uris:
                    await self._request("resources/subscribe", {"uri": uri})
            loss = self._loss
            task_status.started(granted)
            await loss.happened.wait()
            raise ConnectionFailed(loss.reason)
        finally:
            self._inbox.watchers.remove(hear)
            self._listeners -= Counter(uris)
            if uris and self._inbox.failure is None:
                self._inbox.group.start_soon(self._unsubscribe, uris)

    async def _unsubscribe(self, uris: tuple[str, ...]) -> None:
        with anyio.move_on_after(UNSUBSCRIBE_SECONDS), suppress(Error):
            async with self._changing:
                for uri in uris:
                    if uri not in self._listeners:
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
    for kind in LISTS:
        if interests.get(f"{kind}ListChanged") and kind in capabilities:
            granted[f"{kind}ListChanged"] = True
    resources = capabilities.get("resources")
    can_subscribe = isinstance(resources, dict) and resources.get("subscribe")
    if can_subscribe and interests.get(URIS):
        granted[URIS] = interests[URIS]
    return granted
