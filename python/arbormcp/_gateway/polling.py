"""Follows a remote server's task to its end.

The caller polls a task of our own meanwhile. So that task's principal, scopes,
middleware and budget hold, and any worker can report on it.
"""

from contextlib import suppress
from typing import Any

import anyio
from msgspec import Raw, Struct

from arbormcp._client.errors import ConnectionFailed, not_mcp
from arbormcp._client.messages import Failure, Json, decode
from arbormcp._client.task_polling import CANCEL_SECONDS, DEFAULT_POLL_MS
from arbormcp._core.call.call import Call
from arbormcp._wire.errors import Error, RPCError, ToolError

from .questions import ask_in_place, declared_by, fitted
from .upstream import Upstream

MIN_POLL_SECONDS = 0.05
MAX_POLL_SECONDS = 60.0
# A task at a URL outlasts a short outage, so a poll that fails is tried again.
OUTAGE_SECONDS = 30.0


class _State(Struct, rename="camel"):
    status: str
    poll_interval_ms: float | None = None
    input_requests: Json = {}
    result: Raw = Raw()
    error: Failure | None = None


class RemoteTask:
    """One task, on behalf of one call."""

    def __init__(self, upstream: Upstream, call: Call, id: str) -> None:
        self._upstream = upstream
        self._call = call
        self._id = id

    async def result(self) -> bytes:
        """Whatever ends the wait early cancels the task too."""
        try:
            state = await self._final_state()
        except BaseException:
            with anyio.move_on_after(CANCEL_SECONDS, shield=True), suppress(Error):
                await self._send("tasks/cancel")
            raise
        if state.status == "cancelled":
            raise ToolError(f"The server {self._upstream.name!r} cancelled the task.")
        if state.error is not None:
            raise RPCError(state.error.code, state.error.message, state.error.data)
        if not state.result:
            raise not_mcp("a task has ended with no result and no error")
        return bytes(state.result)

    async def _final_state(self) -> _State:
        answered: set[str] = set()
        while True:
            state = await self._poll()
            if state.status not in ("working", "input_required"):
                return state
            questions = {
                key: fitted(self._call, question)
                for key, question in state.input_requests.items()
                if key not in answered
            }
            answered = set(state.input_requests)
            pause = (state.poll_interval_ms or DEFAULT_POLL_MS) / 1000
            if questions:
                answers = await ask_in_place(self._call, questions)
                await self._send("tasks/update", inputResponses=answers)
                pause = 0
            await anyio.sleep(min(max(pause, MIN_POLL_SECONDS), MAX_POLL_SECONDS))

    async def _poll(self) -> _State:
        deadline = anyio.current_time() + OUTAGE_SECONDS
        is_child = self._upstream.mount.remote.url is None
        while True:
            try:
                body = await self._send("tasks/get")
            except ConnectionFailed:
                if is_child or anyio.current_time() > deadline:
                    raise
                await anyio.sleep(DEFAULT_POLL_MS / 1000)
            else:
                return decode(body, _State)

    async def _send(self, method: str, **more: Any) -> bytes:
        try:
            return await self._upstream.connected().request(
                method,
                {"taskId": self._id, **more},
                capabilities=declared_by(self._call),
                timeout=self._call.services.limits.call_timeout,
            )
        except ConnectionFailed as error:
            error.may_have_run = True  # The task has, whatever became of this request.
            raise
