"""Follows a server's task to its end, for the client and for the gateway.

Once a task exists its tool has begun, so no failure here may read as "did not run".
The three task methods are idempotent, which is why they can be sent again.
"""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

import anyio
from msgspec import Raw, Struct

from arbormcp._wire.errors import RATE_LIMITED, UNAVAILABLE, Error, RPCError
from arbormcp._wire.messages import Json, params_to_wait

from .errors import ConnectionFailed, SignInFailed, call_has_begun, not_mcp
from .messages import Failure, decode

T = TypeVar("T")

DEFAULT_POLL_MS = 1000
MIN_POLL_SECONDS = 0.01
MAX_POLL_SECONDS = 60.0
CANCEL_SECONDS = 2.0
# A task outlasts a restart of its server or store, so polling does too.
OUTAGE_SECONDS = 60.0
FIRST_RETRY_SECONDS = 0.1
MAX_RETRY_SECONDS = 2.0


class TaskCancelled(Error):
    """The task ended with the status "cancelled"."""


class TaskState(Struct, rename="camel"):
    """A result of `tasks/get`."""

    status: str
    poll_interval_ms: float | None = None
    input_requests: Json = {}
    result: Raw = Raw()
    error: Failure | None = None


class TaskPoller:
    """Polls one task, and passes on its questions.

    Args:
        send: Makes a request, from its method and params, and returns the result.
        answer: Turns a task's new `inputRequests` into their `inputResponses`.
        may_recover: Whether a server that cannot be reached may still have the task.
            One at a URL may, and a child process that has exited does not.
        sleep: Waits between polls. It may raise `TimedOut`.
    """

    def __init__(
        self,
        id: str,
        send: Callable[[str, Json], Awaitable[bytes]],
        answer: Callable[[Json], Awaitable[Json]],
        may_recover: Callable[[], bool],
        sleep: Callable[[float], Awaitable[None]] = anyio.sleep,
    ) -> None:
        self._params = {"taskId": id}
        self._send = send
        self._answer = answer
        self._may_recover = may_recover
        self._sleep = sleep

    async def result(self) -> bytes:
        """The JSON of the task's result. If this fails, the task goes on.

        Raises `TaskCancelled`; `RPCError` for the task's own error, or if the server
        does not know it; or `ConnectionFailed`, always with `may_have_run`.
        """
        return _outcome(await self._final_state())

    async def result_or_cancel(self) -> bytes:
        """`result` for a task that stands for a call, whose caller has no task id.

        Whatever ends the wait early cancels the task. The only `RPCError` of the
        server's is the task's own, since a refused poll would read as a refused call.
        """
        async with self.cancelled_on_failure():
            state = await self._final_state(refusals_are_losses=True)
        return _outcome(state)

    @asynccontextmanager
    async def cancelled_on_failure(self) -> AsyncIterator[None]:
        """Whatever ends the block early cancels the task."""
        try:
            yield
        except BaseException:
            await self.cancel()
            raise

    async def cancel(self) -> None:
        """A brief try, which is made even if the caller has been cancelled."""
        with anyio.move_on_after(CANCEL_SECONDS, shield=True), suppress(Error):
            await self._send("tasks/cancel", self._params)

    async def _final_state(self, refusals_are_losses: bool = False) -> TaskState:
        given: Json = {}
        while True:
            body = await self._request("tasks/get", self._params, refusals_are_losses)
            state = decode(body, TaskState)
            if state.status not in ("working", "input_required"):
                return state
            asked = state.input_requests
            # A question that is still open is not put twice. Its answer is sent
            # again, since the first may have been lost after it was acknowledged.
            given = {key: given[key] for key in asked if key in given}
            new = {key: asked[key] for key in asked if key not in given}
            if new:
                with call_has_begun():
                    given |= await self._answer(new)
            if given:
                update = {**self._params, "inputResponses": given}
                await self._request("tasks/update", update, refusals_are_losses)
            pause = 0.0 if new else (state.poll_interval_ms or DEFAULT_POLL_MS) / 1000
            await self._sleep(min(max(pause, MIN_POLL_SECONDS), MAX_POLL_SECONDS))

    async def _request(
        self, method: str, params: Json, refusals_are_losses: bool
    ) -> bytes:
        return await _through_outage(
            partial(self._send, method, params),
            self._may_recover,
            self._sleep,
            refusals_are_losses,
        )


async def follow_hand_over(
    result: T,
    meta_of: Callable[[T], Json | None],
    call_tool: Callable[[Json], Awaitable[T]],
    may_recover: Callable[[], bool],
    sleep: Callable[[float], Awaitable[None]] = anyio.sleep,
) -> T:
    """A tool's own result, if an arbormcp server has answered that it still runs.

    Cancelling this cancels the request that waits, and so the task.
    """
    while params := params_to_wait(meta_of(result)):
        await sleep(MIN_POLL_SECONDS)
        result = await _through_outage(partial(call_tool, params), may_recover, sleep)
    return result


async def _through_outage(
    send: Callable[[], Awaitable[T]],
    may_recover: Callable[[], bool],
    sleep: Callable[[float], Awaitable[None]],
    refusals_are_losses: bool = False,
) -> T:
    """Sends a request about a task again, while its server or store may come back."""
    deadline, delay = math.inf, FIRST_RETRY_SECONDS
    while True:
        try:
            return await send()
        except ConnectionFailed as error:
            is_passing = _is_outage(error) and may_recover()
            if not is_passing or anyio.current_time() > deadline:
                error.may_have_run = True
                raise
        except RPCError as error:
            is_passing = error.code in (RATE_LIMITED, UNAVAILABLE)
            if not (is_passing or refusals_are_losses):
                raise
            if not is_passing or anyio.current_time() > deadline:
                raise ConnectionFailed(
                    f"The call became a task, whose outcome is unknown: {error}",
                    may_have_run=True,
                ) from error
        deadline = min(deadline, anyio.current_time() + OUTAGE_SECONDS)
        await sleep(delay)
        delay = min(2 * delay, MAX_RETRY_SECONDS)


def _is_outage(error: ConnectionFailed) -> bool:
    if error.status is None:
        return not isinstance(error, SignInFailed)
    return error.status in (408, 429) or error.status >= 500


def _outcome(state: TaskState) -> bytes:
    if state.status == "cancelled":
        raise TaskCancelled("The task was cancelled.")
    if state.error is not None:
        raise RPCError(state.error.code, state.error.message, state.error.data)
    result = bytes(state.result)
    if not result.startswith(b"{"):
        raise not_mcp(f"a task is {state.status[:40]!r}, with no result and no error")
    return result
