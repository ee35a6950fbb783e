"""Takes one call through its `input_required` rounds, and its task if it has one."""

from collections.abc import Awaitable, Callable

import anyio
from msgspec import Struct

from arbormcp._wire.errors import Error
from arbormcp._wire.messages import Json

from .connection import Connection
from .errors import TimedOut, call_has_begun, not_mcp
from .inbox import QUESTIONS
from .messages import NO_HANDLERS, Handlers, convert, decode
from .task_polling import CANCEL_SECONDS, MIN_POLL_SECONDS, TaskPoller, follow_hand_over

MAX_ROUNDS = 200
# Before a retry that only carries state, which a busy server may ask for.
IDLE_ROUND_SECONDS = 0.05

Answer = Callable[[str, Json], Awaitable[Json]]


class _Question(Struct):
    method: str
    params: Json = {}


class CallRounds:
    """The requests of one call. `timeout` covers them all, but not answering."""

    def __init__(
        self,
        connection: Connection,
        answer: Answer | None,
        timeout: float,
        capabilities: Json | None = None,
    ) -> None:
        self._connection = connection
        self._answer = answer
        self._capabilities = capabilities
        self._timeout = timeout
        self._time_left = timeout

    async def request(
        self, method: str, params: Json, handlers: Handlers = NO_HANDLERS
    ) -> Json:
        """The first result that is not `input_required`."""
        result = decode(await self._send(method, params, handlers), dict)
        rounds = 1
        while result.get("resultType") == "input_required":
            if rounds == MAX_ROUNDS:
                raise Error(
                    f"The server was still asking questions after {MAX_ROUNDS} rounds."
                )
            with call_has_begun():
                resumed = params | await self._resumption(result)
                result = decode(await self._send(method, resumed, handlers), dict)
            rounds += 1
        return result

    async def call_tool(self, params: Json, handlers: Handlers) -> Json:
        """The same for `tools/call`, and past the server's hand-overs."""
        result = await self.request("tools/call", params, handlers)
        if "isError" not in result:
            return result
        return await follow_hand_over(
            result,
            lambda result: result.get("_meta"),
            lambda params: self.request("tools/call", params, handlers),
            may_recover=lambda: self._connection.failure is None,
            sleep=self._pause,
        )

    def task(self, id: str) -> TaskPoller:
        """A poller that spends this call's time."""
        connection = self._connection
        return TaskPoller(
            id,
            self._send_for_task,
            self._responses,
            may_recover=lambda: connection.failure is None,
            sleep=self._pause,
        )

    async def _send_for_task(self, method: str, params: Json) -> bytes:
        if method == "tasks/cancel":  # Often because the call's time has run out.
            self._time_left = CANCEL_SECONDS
        return await self._send(method, params)

    async def _send(
        self, method: str, params: Json, handlers: Handlers = NO_HANDLERS
    ) -> bytes:
        began = self._connection.now()
        try:
            return await self._connection.request(
                method,
                params,
                handlers,
                capabilities=self._capabilities,
                timeout=self._time_left,
            )
        except TimedOut:
            raise self._timed_out() from None
        finally:
            self._time_left -= self._connection.now() - began

    async def _pause(self, seconds: float) -> None:
        if self._time_left <= 0:
            raise self._timed_out()
        # A last poll is worth more than sleeping out the time.
        seconds = min(seconds, max(self._time_left / 2, MIN_POLL_SECONDS))
        await anyio.sleep(seconds)
        self._time_left -= seconds

    async def _resumption(self, result: Json) -> Json:
        """What the next round adds to the params."""
        resumption: Json = {}
        if "requestState" in result:
            resumption["requestState"] = result["requestState"]
        if questions := result.get("inputRequests"):
            resumption["inputResponses"] = await self._responses(questions)
        elif resumption:
            await self._pause(IDLE_ROUND_SECONDS)
        else:
            raise not_mcp("it requires input, and says nothing of which")
        return resumption

    async def _responses(self, input_requests: Json) -> Json:
        responses = {}
        for key, question in convert(input_requests, dict[str, _Question]).items():
            if self._answer is None or question.method not in QUESTIONS:
                raise Error(
                    f"The server sent {question.method}, "
                    "which this client did not offer to answer."
                )
            responses[key] = await self._answer(question.method, question.params)
        return responses

    def _timed_out(self) -> TimedOut:
        label = self._connection.transport.label
        return TimedOut(
            f"{label} had not answered after {self._timeout:g} s (timeout=)."
        )
