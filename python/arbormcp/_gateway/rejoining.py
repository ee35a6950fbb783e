"""Finds the parked call that a retry names, in this worker or in another.

A worker that lacks it broadcasts `rejoin`. The one that has it follows the call, and
broadcasts each thing that happens as `rejoined`, until the result or the next question.
"""

from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.messages import Json
from arbormcp._core.engine.engine import Engine
from arbormcp._log.logger import get_logger
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import Error, Refusal, RPCError, ToolError

from .pulse import Pulse
from .suspended_calls import Ears, OpenCall, Parked, Parking
from .upstream import reason

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 5.0
MAX_NOTICES = 1_000  # That wait for a slow caller. More are dropped.

_LOST = (
    "The call that asked this question is no longer open: it was answered already, "
    "or its worker has stopped. It may be partly done, and was not repeated."
)

log = get_logger("arbormcp.gateway")


class _Inbox:
    def __init__(self) -> None:
        self.events: deque[tuple[str, Any]] = deque()
        self.arrived = Pulse()


class Rejoining:
    """Both ends: every worker may hold calls, and may get the retries of others."""

    def __init__(self, engine: Engine, group: TaskGroup, parking: Parking) -> None:
        self._broadcasts = engine.broadcasts
        self._max_bytes = engine.limits.max_result_bytes
        self._group = group
        self._parking = parking
        self._inboxes: dict[str, _Inbox] = {}
        self._following: dict[str, anyio.CancelScope] = {}
        self._broadcasts.handlers.update(
            rejoin=self._on_rejoin,
            rejoined=self._on_rejoined,
            rejoin_cancel=self._on_cancel,
        )

    async def rejoin(self, handle: str, answers: Json, ears: Ears) -> bytes | Parked:
        """As `Parking.follow`. Raises `ToolError` if the call is lost."""
        open_call = self._parking.take(handle, answers)
        if open_call is not None:
            return await self._parking.follow(open_call, ears)
        if not self._broadcasts.store.shared:
            raise ToolError(_LOST)
        ticket = random_id()
        inbox = self._inboxes[ticket] = _Inbox()
        try:
            await self._broadcasts.emit("rejoin", ticket, handle, answers)
            return await self._listen(inbox, ears)
        except (anyio.get_cancelled_exc_class(), ToolError):
            self._group.start_soon(self._tell, "rejoin_cancel", ticket)
            raise
        finally:
            del self._inboxes[ticket]

    async def _listen(self, inbox: _Inbox, ears: Ears) -> bytes | Parked:
        while True:
            with anyio.move_on_after(SILENCE_SECONDS):
                await inbox.arrived.until(lambda: inbox.events)
            if not inbox.events:
                raise ToolError(_LOST)
            match inbox.events.popleft():
                case "progress", params if ears.on_progress is not None:
                    await ears.on_progress(params)
                case "log", params if ears.on_log is not None:
                    await ears.on_log(params)
                case "result", str(body):
                    return body.encode()
                case "parked", [handle, questions]:
                    return Parked(handle, questions)
                case "refused", [code, message, data]:
                    raise RPCError(code, message, data)
                case "failed", message:
                    raise ConnectionFailed(message, may_have_run=True)

    def _on_rejoin(self, ticket: str, handle: str, answers: Json) -> None:
        open_call = self._parking.take(handle, answers)
        if open_call is not None:
            scope = self._following[ticket] = anyio.CancelScope()
            self._group.start_soon(self._follow_for, ticket, open_call, scope)

    def _on_rejoined(self, ticket: str, kind: str, detail: Any) -> None:
        inbox = self._inboxes.get(ticket)
        if inbox is None:
            return
        is_notice = kind in ("progress", "log", "alive")
        if not is_notice or len(inbox.events) < MAX_NOTICES:
            inbox.events.append((kind, detail))
            inbox.arrived.fire()

    def _on_cancel(self, ticket: str) -> None:
        if ticket in self._following:
            self._following[ticket].cancel()

    async def _follow_for(
        self, ticket: str, open_call: OpenCall, scope: anyio.CancelScope
    ) -> None:
        tell = partial(self._tell, "rejoined", ticket)

        async def beat() -> None:
            while True:
                await anyio.sleep(HEARTBEAT_SECONDS)
                await tell("alive", None)

        try:
            with scope:
                async with anyio.create_task_group() as group:
                    group.start_soon(beat)
                    ears = Ears(partial(tell, "progress"), partial(tell, "log"))
                    await tell(*await self._outcome(open_call, ears))
                    group.cancel_scope.cancel()
        finally:
            del self._following[ticket]

    async def _outcome(self, open_call: OpenCall, ears: Ears) -> tuple[str, Any]:
        try:
            step = await self._parking.follow(open_call, ears)
            if isinstance(step, Parked):
                return "parked", list(step)
            if len(step) > self._max_bytes:
                return "failed", "Its result is too large (MCP_MAX_RESULT_BYTES)."
            return "result", step.decode()
        except RPCError as error:
            return "refused", [error.code, error.message, error.data]
        except Error as error:
            return "failed", reason(error)
        except Exception:
            log.exception("A call to %s failed", open_call.upstream.name)
            return "failed", "The gateway's log has the cause."

    async def _tell(self, topic: str, *arguments: Any) -> None:
        """If the store is down, the other end notices the silence."""
        with suppress(Refusal):
            await self._broadcasts.emit(topic, *arguments)
