"""Takes one call through its rounds of questions, and its task if it has one."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from msgspec import Struct

from arbormcp._wire.errors import Error, RPCError

from .connection import Connection
from .errors import TimedOut, not_mcp
from .inbox import QUESTIONS
from .messages import NO_HANDLERS, Failure, Handlers, Json, convert, decode

MAX_ROUNDS = 200
# Before a retry that only carries state, which a busy server may ask for.
IDLE_ROUND_SECONDS = 0.05
DEFAULT_POLL_MS = 1000
MIN_POLL_SECONDS = 0.01
CANCEL_SECONDS = 2.0

Answer = Callable[[str, Json], Awaitable[Json]]


class _Question(Struct):
    method: str
    params: Json = {}


class TaskState(Struct, rename="camel"):
    """A reply to `tasks/get`."""

    status: str
    status_message: str | None = None
    poll_interval_ms: float | None = None
    input_requests: dict[str, _Question] = {}
    result: Json | None = None
    error: Failure | None = None


class CallRounds:
    """`timeout` covers it all, apart from the time that answering takes."""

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

    async def request(self, method: str, params: Json, handlers: Handlers) -> Json:
        """The first result that is not a question."""
        result = await self._send(method, params, handlers)
        rounds = 1
        while result.get("resultType") == "input_required":
            if rounds == MAX_ROUNDS:
                raise Error(
                    f"The server was still asking questions after {MAX_ROUNDS} rounds."
                )
            resumption = await self._resumption(result)
            result = await self._send(method, params | resumption, handlers)
            rounds += 1
        return result

    async def task_state(self, id: str) -> TaskState:
        return convert(await self._send("tasks/get", {"taskId": id}), TaskState)

    async def cancel_task(self, id: str) -> None:
        await self._send("tasks/cancel", {"taskId": id})

    async def task_result(self, id: str) -> Json:
        """Polls until the task ends, and answers its questions."""
        answered: set[str] = set()
        while True:
            state = await self.task_state(id)
            if state.status not in ("working", "input_required"):
                return _outcome(state)
            questions = {
                key: question
                for key, question in state.input_requests.items()
                if key not in answered
            }
            if questions:
                responses = await self._responses(questions)
                update = {"taskId": id, "inputResponses": responses}
                await self._send("tasks/update", update)
                answered.update(questions)
                continue
            interval = (state.poll_interval_ms or DEFAULT_POLL_MS) / 1000
            await self._pause(max(interval, MIN_POLL_SECONDS))

    async def task_result_or_cancel(self, id: str) -> Json:
        """For a task that nobody else knows of, and so could not come back to."""
        try:
            return await self.task_result(id)
        except RPCError:
            raise
        except BaseException:
            self._time_left = CANCEL_SECONDS
            with anyio.CancelScope(shield=True), suppress(Error):
                await self.cancel_task(id)
            raise

    async def _send(
        self, method: str, params: Json, handlers: Handlers = NO_HANDLERS
    ) -> Json:
        began = self._connection.deadlines.now()
        try:
            body = await self._connection.request(
                method,
                params,
                handlers,
                capabilities=self._capabilities,
                timeout=self._time_left,
            )
        except TimedOut:
            raise self._timed_out() from None
        self._time_left -= self._connection.deadlines.now() - began
        return decode(body, dict)

    async def _pause(self, seconds: float) -> None:
        if self._time_left <= 0:
            raise self._timed_out()
        # A last look is worth more than sleeping out the time.
        seconds = min(seconds, max(self._time_left / 2, MIN_POLL_SECONDS))
        await anyio.sleep(seconds)
        self._time_left -= seconds

    async def _resumption(self, result: Json) -> Json:
        questions = convert(result.get("inputRequests") or {}, dict[str, _Question])
        resumption: Json = {}
        if "requestState" in result:
            resumption["requestState"] = result["requestState"]
        if questions:
            resumption["inputResponses"] = await self._responses(questions)
        elif resumption:
            await self._pause(IDLE_ROUND_SECONDS)
        else:
            raise not_mcp("it requires input, and says nothing of which")
        return resumption

    async def _responses(self, questions: dict[str, _Question]) -> Json:
        responses = {}
        for key, question in questions.items():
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


def _outcome(state: TaskState) -> Json:
    if state.status == "cancelled":
        raise Error("The task was cancelled.")
    if state.error is not None:
        raise RPCError(state.error.code, state.error.message, state.error.data)
    if state.result is None:
        raise not_mcp(f"a task is {state.status[:40]!r}, with no result and no error")
    return state.result
