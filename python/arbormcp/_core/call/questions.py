"""Questions for the client.

A question with no answer yet unwinds the handler. The answers are fetched in whichever way the client
allows, and the handler runs again from the top. So no handler depends on the protocol version.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import anyio
import msgspec

from arbormcp._native import RESULT
from arbormcp._store.broadcasts import Broadcasts
from arbormcp._support.signing import Signer, digest, random_id
from arbormcp._wire.errors import (
    CAPABILITY_REQUIRED,
    INVALID_PARAMS,
    ArgumentError,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import notification, request
from arbormcp._wire.params import DECLARATIONS, Feature, Named, Resumable

from .call import Call

T = TypeVar("T")

MAX_ROUNDS = 100

# 5.0 comes back as 5 from a client that decodes and encodes its request again.
_CANONICAL = msgspec.json.Decoder(
    float_hook=lambda text: int(n) if (n := float(text)).is_integer() else n
)


class Unwind(BaseException):
    """Not an `Exception`, so that a handler's own `except Exception` lets it through."""


class Interim(BaseException):
    """Ends a request with a result that is not the final one."""

    def __init__(self, result: dict[str, Any]) -> None:
        self.result = result


class Question(NamedTuple):
    digest: str
    request: dict[str, Any]


class Questions:
    """The questions and answers of one call."""

    def __init__(self) -> None:
        self.answers: dict[
            str, Any
        ] = {}  # by key and digest: a reworded question has no answer
        self.offered: dict[
            str, Any
        ] = {}  # by key alone: sent before anything was asked
        self.questions: dict[str, Question] = {}
        self.rounds = 0
        self._repeats: Counter[tuple[str, str]] = Counter()

    def next_round(self) -> dict[str, Question]:
        self.rounds += 1
        if self.rounds > MAX_ROUNDS:
            raise ToolError(f"Gave up after {MAX_ROUNDS} rounds of questions.")
        questions, self.questions, self._repeats = self.questions, {}, Counter()
        return questions

    def record(self, key: str, question_digest: str, answer: Any) -> None:
        self.answers[f"{question_digest} {key}"] = answer

    def ask(
        self,
        method: str,
        params: dict[str, Any],
        key: str | None,
        read: Callable[[Any], T],
    ) -> T:
        """Never waits, so questions started together are all on record before any task is cancelled."""
        question = Question(
            digest([method, params]), {"method": method, "params": params}
        )
        key = key or question.digest[:12]
        # A loop that asks until it likes the answer must get a new one each time.
        self._repeats[question.digest, key] += 1
        if (repeat := self._repeats[question.digest, key]) > 1:
            key = f"{key}.{repeat}"
        if key in self.offered:
            self.record(key, question.digest, self.offered.pop(key))
        slot = f"{question.digest} {key}"
        if slot in self.answers:
            try:
                return read(self.answers[slot])
            except (ArgumentError, ValueError) as error:
                raise RPCError(
                    INVALID_PARAMS, f"The answer to {key!r} is not valid. {error}"
                ) from None
        self.questions[key] = question
        raise Unwind


def inputs_of(call: Call) -> Questions:
    if call.inputs is None:
        call.inputs = Questions()
    return call.inputs


def require(call: Call, feature: Feature) -> None:
    if not call.supports(feature):
        message = f"This needs a client that supports {feature}."
        if not call.revision.stateless and (
            call.session is None or not call.peer.streams
        ):
            message += " Before 2026-07-28 that takes a session, and a client that accepts an event stream."
        raise RPCError(
            CAPABILITY_REQUIRED,
            message,
            {"requiredCapabilities": DECLARATIONS[feature]},
        )


class StatelessAsker:
    """2026-07-28: the questions go out as a result, and the client repeats its request with the answers."""

    def __init__(self, signer: Signer, timeout: float) -> None:
        self._signer = signer
        self._timeout = timeout

    def suspend(self, call: Call, params: Resumable) -> Interim:
        inputs = inputs_of(call)
        questions = inputs.next_round()
        asked = {key: question.digest for key, question in questions.items()}
        expires = int(time.time() + self._timeout) + 1
        state = self._signer.seal(
            [inputs.rounds, asked, inputs.answers], expires, *_origin(call, params)
        )
        requests = {key: question.request for key, question in questions.items()}
        return Interim(
            {
                "resultType": "input_required",
                "inputRequests": requests,
                "requestState": state,
            }
        )

    def resume(self, call: Call, params: Resumable) -> None:
        inputs = inputs_of(call)
        responses = params.input_responses or {}
        if params.request_state is None:
            inputs.offered = responses
            return
        opened = self._signer.open(params.request_state, *_origin(call, params))
        if opened is None:
            raise RPCError(
                INVALID_PARAMS,
                "requestState is altered, expired or from another request. Start again.",
            )
        inputs.rounds, asked, inputs.answers = opened[0]
        for key in asked.keys() & responses.keys():
            inputs.record(key, asked[key], responses[key])


def _origin(call: Call, params: Resumable) -> tuple[Any, ...]:
    try:
        arguments = (
            _CANONICAL.decode(params.arguments) if isinstance(params, Named) else None
        )
    except msgspec.DecodeError as error:
        raise RPCError(INVALID_PARAMS, f"Invalid arguments: {error}") from None
    return call.peer.owner, call.method, params.subject(), digest(arguments or {})


class SessionAsker:
    """Earlier revisions: each question is a request to the client, whose answer may reach any worker."""

    def __init__(self, broadcasts: Broadcasts, timeout: float) -> None:
        self._broadcasts = broadcasts
        self._timeout = timeout
        self._pending: dict[tuple[str, str], Callable[[int, str], None]] = {}
        broadcasts.handlers["answer"] = self._answered

    async def ask(self, call: Call) -> None:
        inputs = inputs_of(call)
        session = call.require_session()
        if call.peer.remote:
            self._broadcasts.store.check()
        # One at a time: people answer in turn, and several clients handle only one dialog.
        for key, question in inputs.next_round().items():
            inputs.record(
                key,
                question.digest,
                await self._request(call, session.key, question.request),
            )

    def abandon(self, session_key: str) -> None:
        """No answer can come from this client any more."""
        for key, deliver in tuple(self._pending.items()):
            if key[0] == session_key:
                deliver(-1, "")

    async def _request(
        self, call: Call, session_key: str, question: dict[str, Any]
    ) -> Any:
        id = random_id()
        replies: list[tuple[int, str]] = []
        arrived = anyio.Event()

        def deliver(kind: int, body: str) -> None:
            replies.append((kind, body))
            arrived.set()

        params = question["params"]
        if params.get("mode") == "url":
            params = {**params, "elicitationId": id}
        self._pending[session_key, id] = deliver
        try:
            with anyio.move_on_after(self._timeout):
                await call.send(request(id, question["method"], params))
                if not call.peer.departed:
                    await arrived.wait()
        finally:
            del self._pending[session_key, id]
            if not replies and not call.peer.departed:
                with anyio.move_on_after(1, shield=True):
                    await call.peer.send(
                        notification("notifications/cancelled", {"requestId": id})
                    )
        if not replies or replies[0][0] < 0:
            raise ToolError(
                f"The client left, or gave no answer within {self._timeout:g} s (MCP_ANSWER_TIMEOUT)."
            )
        if replies[0][0] != RESULT:
            raise ToolError(
                f"The client could not answer {question['method']}: {replies[0][1][:500]}"
            )
        try:
            return msgspec.json.decode(replies[0][1])
        except msgspec.DecodeError as error:
            raise RPCError(
                INVALID_PARAMS, f"The client's answer is not valid. {error}"
            ) from None

    def _answered(self, session_key: str, id: Any, kind: int, body: str) -> bool:
        deliver = self._pending.get((session_key, id))
        if deliver is not None:
            deliver(kind, body)
        return deliver is not None
