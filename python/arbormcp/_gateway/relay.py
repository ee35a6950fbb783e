"""Takes one request to a remote server, through its questions, to its result."""

from functools import partial

import anyio

from arbormcp._client.call_rounds import IDLE_ROUND_SECONDS
from arbormcp._client.errors import not_mcp
from arbormcp._client.messages import NO_HANDLERS, Handlers, Json
from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import MAX_ROUNDS
from arbormcp._wire.errors import INTERNAL_ERROR, INVALID_REQUEST, RPCError, ToolError
from arbormcp._wire.params import Resumable

from . import questions as asking
from .notices import handlers_for
from .polling import RemoteTask
from .rejoining import Rejoining
from .results import Members, member, members_of
from .suspended_calls import Ears, OpenCall, Parked, Parking
from .upstream import Upstream

_COMPLETE = b'"complete"'
_CANNOT_ANSWER = frozenset(["tasks"])


class Relay:
    """One run of a forwarding handler.

    A question for a stateless caller ends the run. The next one finds a bookmark,
    from which it goes on: the server's `state`, a parked call's `handle`, or a `task`.
    """

    _turns: anyio.Lock | None = None
    # Why a question of a session's server could not be put to the caller.
    _unasked: RPCError | None = None

    def __init__(self, upstream: Upstream, call: Call, params: Json) -> None:
        self._upstream = upstream
        self._call = call
        self._params = params

    async def result(self, parking: Parking, rejoining: Rejoining) -> Members:
        """Raises `RerunHandler`, `ConnectionFailed`, `RPCError` or `ToolError`."""
        call = self._call
        bookmark, answers = asking.resumed(call)
        if "task" in bookmark:
            return await self._task_result(bookmark["task"])
        if "handle" in bookmark:
            step = await rejoining.rejoin(bookmark["handle"], answers, self._ears())
            return self._result_unless_parked(step)
        if self._upstream.connected().revision.stateless:
            return await self._in_rounds(bookmark.get("state"), answers)
        if bookmark:
            raise ToolError(
                f"The server {self._upstream.name!r} has changed since it asked. "
                "The call was not repeated."
            )
        try:
            result = await self._in_session(parking)
        except RPCError as error:
            raise self._unasked or error from None
        # The server believed that it could ask, so it cannot name the cause itself.
        if self._unasked is not None and member(result, "isError", bool):
            raise self._unasked
        return result

    async def _in_rounds(self, state: str | None, answers: Json) -> Members:
        call = self._call
        handlers, capabilities = handlers_for(call), asking.declared_by(call)
        for _ in range(MAX_ROUNDS):
            params = self._params
            if state is not None:
                params = {**params, "requestState": state}
            if answers:
                params = {**params, "inputResponses": answers}
            result = members_of(await self._send(params, capabilities, handlers))
            if bytes(result.get("resultType", _COMPLETE)) == _COMPLETE:
                return result
            kind = member(result, "resultType", str)
            if kind == "task" and call.supports("tasks"):
                return await self._task_result(member(result, "taskId", str))
            if kind != "input_required" or not isinstance(call.params, Resumable):
                raise not_mcp(f"the type of its result is {str(kind)[:80]!r}")
            state = member(result, "requestState", str)
            answers = await self._answers(member(result, "inputRequests", dict), state)
        raise ToolError(f"Gave up after {MAX_ROUNDS} rounds of questions.")

    async def _answers(self, asked: Json | None, state: str | None) -> Json:
        call = self._call
        if not asked:
            # To send the same request again would be to repeat the call.
            if state is None:
                raise not_mcp("it requires input, and says nothing of which")
            await anyio.sleep(IDLE_ROUND_SECONDS)
            return {}
        questions = {key: asking.fitted(call, one) for key, one in asked.items()}
        if asking.can_ask_in_place(call):
            return await asking.ask_in_place(call, questions)
        raise asking.suspend(call, questions, {"state": state})

    async def _task_result(self, id: str | None) -> Members:
        if id is None:
            raise not_mcp("a task has no id")
        call, detacher = self._call, self._call.services.detacher
        if detacher is not None and detacher.can_start(call):
            raise asking.suspend(call, {}, {"task": id})  # With no question: detach.
        return members_of(await RemoteTask(self._upstream, call, id).result())

    async def _in_session(self, parking: Parking) -> Members:
        call = self._call
        send = partial(self._send, self._params, None)
        can_answer = call.features() - _CANNOT_ANSWER
        if not isinstance(call.params, Resumable):
            return members_of(await send(NO_HANDLERS))
        if asking.can_ask_in_place(call) or not can_answer:
            return members_of(await send(handlers_for(call, self._ask)))
        open_call = OpenCall(call, self._upstream, self._fitted)
        parking.begin(open_call, send)
        return self._result_unless_parked(await parking.follow(open_call, self._ears()))

    def _result_unless_parked(self, step: bytes | Parked) -> Members:
        if isinstance(step, Parked):
            raise asking.suspend(self._call, step.questions, {"handle": step.handle})
        return members_of(step)

    def _ears(self) -> Ears:
        handlers = handlers_for(self._call)
        return Ears(handlers.on_progress, handlers.on_log)

    def _fitted(self, question: Json) -> Json:
        # A session's server keeps the roots, and would use them for other callers.
        if question["method"] == "roots/list" and self._call.peer.principal is not None:
            message = "This session serves several users, so it has no roots."
            raise RPCError(INVALID_REQUEST, message)
        try:
            return asking.fitted(self._call, question)
        except RPCError as error:
            self._unasked = error
            raise

    async def _ask(self, method: str, params: Json) -> Json:
        question = self._fitted({"method": method, "params": params})
        if self._turns is None:
            self._turns = anyio.Lock()
        try:
            async with self._turns:
                answers = await asking.ask_in_place(self._call, {"question": question})
        except ToolError as error:
            raise RPCError(INTERNAL_ERROR, str(error)) from None
        answer: Json = answers["question"]
        return answer

    async def _send(
        self, params: Json, capabilities: Json | None, handlers: Handlers
    ) -> bytes:
        upstream = self._upstream
        connection = upstream.connected()
        upstream.open_calls += 1
        try:
            return await connection.request(
                self._call.method,
                params,
                handlers,
                capabilities=capabilities,
                user=self._call.peer.owner,
                client=self._call.peer.key,
            )
        finally:
            upstream.open_calls -= 1
