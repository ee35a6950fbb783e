"""Sends elicitation, sampling and roots requests, and collects the answers.

From 2026-07-28 they go out as an `input_required` result. Before, they are requests
within a session.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import msgspec

from arbormcp._native import RESULT
from arbormcp._store.broadcasts import Broadcasts
from arbormcp._support.signing import Signer, digest, random_id
from arbormcp._wire.errors import INVALID_PARAMS, RPCError, ToolError
from arbormcp._wire.messages import notification, request
from arbormcp._wire.params import Named, Resumable, canonical_arguments

from .call import Call
from .peer import Peer
from .questions import InterimResult, Questions, is_accepted
from .replies import may_write
from .used_states import UsedRecord

# How long a client that is behind may hold up the withdrawal of a question.
WITHDRAWAL_TIMEOUT = 1.0
# How often one call asks for a yes again, because it came to the wrong process.
MAX_STRAYS = 2

# Names in the request state.
_SINGLE_USE = "single-use"
_STRAYS = "strays"
_LOG_ID = "log-id"


class StatelessAsker:
    """The questions go out as a result. The client's next request has the answers.

    A client can send that request twice. So once a call has asked for a confirmation,
    each of its request states is good for one request, and only where the record of
    used states is the one that it names. A tool that may write takes the same answers
    to a form once for each record.
    """

    def __init__(self, signer: Signer, timeout: float, used: UsedRecord) -> None:
        self._used = used
        self._signer = signer
        self._timeout = timeout

    async def ask(self, call: Call, params: Resumable) -> None:
        questions = call.open_questions()
        asked = questions.next_round()
        digests = {key: question.digest for key, question in asked.items()}
        if questions.confirmations or may_write(call.definition):
            slots = sorted(questions.confirmations)
            record = await self._used.name() if slots else None
            # The id tells apart the states of two calls that are otherwise alike.
            questions.carried[_SINGLE_USE] = [random_id(), record, slots]
        questions.carried[_LOG_ID] = call.log_id
        state = self._signer.seal(
            [questions.rounds, digests, questions.answers | questions.carried],
            int(time.time() + self._timeout) + 1,
            *_origin(call, params),
        )
        raise InterimResult(
            {
                "resultType": "input_required",
                "inputRequests": {key: one.request for key, one in asked.items()},
                "requestState": state,
            }
        )

    async def resume(self, call: Call, params: Resumable) -> None:
        questions = call.open_questions()
        responses = params.input_responses or {}
        if params.request_state is None:
            questions.offered = _without_claimed_yes(call, responses)
            return
        opened = self._signer.open(params.request_state, *_origin(call, params))
        if opened is None:
            raise RPCError(
                INVALID_PARAMS,
                "requestState is altered, expired or from another request. "
                "Start again.",
            )
        (questions.rounds, digests, slots), expires = opened
        # The format has one object for both. Only an answer's slot holds a space.
        for name, value in slots.items():
            (questions.answers if " " in name else questions.carried)[name] = value
        if _LOG_ID in questions.carried:  # The state of 0.1 has none.
            call.log_id = questions.carried.pop(_LOG_ID)
        answered = {key: responses[key] for key in digests.keys() & responses.keys()}
        for key, response in answered.items():
            questions.record(key, digests[key], response)
        if _SINGLE_USE in questions.carried:
            await self._use_up(questions, answered, expires)

    def recall_id(self, call: Call) -> None:
        params = call.params
        if not isinstance(params, Resumable) or params.request_state is None:
            return
        with suppress(RPCError):  # Its arguments cannot be read.
            if opened := self._signer.open(
                params.request_state, *_origin(call, params)
            ):
                (_, _, slots), _ = opened
                call.log_id = slots.get(_LOG_ID, call.log_id)

    async def _use_up(
        self, questions: Questions, answered: dict[str, Any], expires: float
    ) -> None:
        id, record, slots = questions.carried.pop(_SINGLE_USE)
        questions.confirmations.update(slots)
        if not slots:
            if not questions.holds_accepted():
                return
            # Other answers are a new decision, as after one that did not fit.
            id = digest([id, answered])
        elif record != await self._used.name():
            return _ask_again(questions)
        if not await self._used.use(id, expires):
            raise RPCError(
                INVALID_PARAMS,
                "This requestState holds the user's answer, and has been used. The "
                "call may have run, and was not repeated.",
            )


def _ask_again(questions: Questions) -> None:
    """Another process may have taken this yes, and there is no way to know."""
    strays = questions.carried[_STRAYS] = questions.carried.get(_STRAYS, 0) + 1
    if strays > MAX_STRAYS:
        raise ToolError(
            "The user's yes counts only in the process that asked for it, and keeps "
            "reaching others, so this request ran nothing. The server's replicas need "
            "a shared store (MCP_STORE_URL)."
        )
    for slot in questions.confirmations:
        if is_accepted(questions.answers.get(slot)):
            del questions.answers[slot]


def _without_claimed_yes(call: Call, responses: dict[str, Any]) -> dict[str, Any]:
    """A client that takes no forms has asked no user, so it cannot answer for one."""
    if "elicitation" in call.features():
        return responses
    return {
        key: response
        for key, response in responses.items()
        if not (isinstance(response, dict) and "action" in response)
    }


def _origin(call: Call, params: Resumable) -> tuple[Any, ...]:
    """What request state is bound to."""
    arguments = None
    if isinstance(params, Named):
        arguments = canonical_arguments(params.arguments)
    return call.peer.owner, call.method, params.subject(), digest(arguments or {})


# The kind of frame that answered, and its body. None if no answer can come.
Answer = tuple[int, str] | None
Deliver = Callable[[Answer], None]


class SessionAsker:
    """Each question is a request to the client, whose answer may reach any worker."""

    def __init__(self, broadcasts: Broadcasts, timeout: float) -> None:
        self._broadcasts = broadcasts
        self._timeout = timeout
        self._pending: dict[tuple[str, str], tuple[Peer, Deliver]] = {}
        broadcasts.handlers["answer"] = self._answered

    async def ask(self, call: Call, params: Resumable) -> None:
        questions = call.open_questions()
        session = call.require_session()
        if call.peer.remote:
            self._broadcasts.store.check()
        # One at a time: people answer in turn, and some clients show only one dialog.
        for key, question in questions.next_round().items():
            answer = await self._request(call, session.key, question.request)
            result = self._result(question.request["method"], answer)
            questions.record(key, question.digest, result)

    def abandon(self, session_key: str) -> None:
        """No answer can come from this client any more."""
        for (key, _), (_, deliver) in tuple(self._pending.items()):
            if key == session_key:
                deliver(None)

    def abandon_stream(self, closed: Peer) -> None:
        """Its questions may never have arrived, and no result could follow them."""
        for peer, deliver in tuple(self._pending.values()):
            if peer is closed:
                deliver(None)

    async def _request(
        self, call: Call, session_key: str, question: dict[str, Any]
    ) -> Answer:
        id = random_id()
        answer: Answer = None
        arrived = anyio.Event()

        def deliver(given: Answer) -> None:
            nonlocal answer
            answer = answer or given
            arrived.set()

        params = question["params"]
        if params.get("mode") == "url":
            params = {**params, "elicitationId": id}
        # Before it is sent, since the answer can come while `send` still waits.
        self._pending[session_key, id] = call.peer, deliver
        try:
            with anyio.move_on_after(self._timeout):
                await call.send(request(id, question["method"], params))
                if not call.peer.departed:
                    await arrived.wait()
        finally:
            del self._pending[session_key, id]
            # The client's dialog must not stay open.
            if answer is None and not call.peer.departed:
                withdrawal = notification("notifications/cancelled", {"requestId": id})
                with anyio.move_on_after(WITHDRAWAL_TIMEOUT, shield=True):
                    await call.peer.send(withdrawal)
        return answer

    def _result(self, method: str, answer: Answer) -> Any:
        if answer is None:
            raise ToolError(
                f"The client left, or gave no answer within {self._timeout:g} s "
                "(MCP_ANSWER_TIMEOUT)."
            )
        kind, body = answer
        if kind != RESULT:
            raise ToolError(f"The client could not answer {method}: {body[:500]}")
        try:
            return msgspec.json.decode(body)
        except msgspec.DecodeError as error:
            message = f"The client's answer is not valid. {error}"
            raise RPCError(INVALID_PARAMS, message) from None

    def _answered(self, session_key: str, id: Any, kind: int, body: str) -> bool:
        if (session_key, id) not in self._pending:
            return False
        _, deliver = self._pending[session_key, id]
        deliver((kind, body))
        return True
