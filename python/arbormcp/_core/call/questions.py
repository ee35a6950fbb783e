"""The questions of one call, and their answers.

A question with no answer yet unwinds the handler. The answers are fetched in whichever
way the client allows, and the handler runs again from the top. So no handler depends
on the protocol version.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from arbormcp._declare.blocks import block_from_wire
from arbormcp._support.signing import digest
from arbormcp._wire.content import Text
from arbormcp._wire.errors import (
    INVALID_PARAMS,
    ArgumentError,
    Declined,
    RPCError,
    ToolError,
)
from arbormcp._wire.params import Feature

T = TypeVar("T")

MAX_ROUNDS = 100
# In the place of the digest of a question that another server has worded. It travels
# in the request state.
_RELAYED = "remote"


class RerunHandler(BaseException):
    """Ends this run of a handler, so that it can run again with answers or as a task.

    Not an `Exception`, so that a handler's `except Exception` lets it through.
    """


class InterimResult(BaseException):
    """Ends a request with a result that no run of its handler has made."""

    def __init__(self, result: bytes | dict[str, Any]) -> None:
        self.result = result


class Summary(NamedTuple):
    """A confirmation's message in its parts, for an asker that lays it out itself."""

    heading: str
    arguments: list[tuple[str, str]]  # Each name, and its value as JSON.


class Question(NamedTuple):
    digest: str
    request: dict[str, Any]
    read: Callable[[Any], object] | None = None  # Raises for an answer that is unfit.
    summary: Summary | None = None

    @property
    def feature(self) -> Feature | None:
        """Which kind of elicitation it is, if it is one."""
        if self.request["method"] != "elicitation/create":
            return None
        if self.request["params"].get("mode") == "url":
            return "elicitation.url"
        return "elicitation"


class Questions:
    """What has been asked and answered, over all runs of a handler."""

    def __init__(self) -> None:
        # By slot: the digest and the key, so that a reworded question has no answer.
        self.answers: dict[str, Any] = {}
        # By key alone: what the client sent before anything was asked.
        self.offered: dict[str, Any] = {}
        self.carried: dict[str, Any] = {}
        """JSON that an extension keeps from round to round, by a name with no space.

        It travels in the request state, where the client can read it.
        """
        self.confirmations: set[str] = set()  # The slots of answers that are a yes.
        self.open: dict[str, Question] = {}
        self.unawaited = 0
        self.rounds = 0
        self.was_declined = False  # The user has said no to one, or dismissed it.
        self._repeats: Counter[tuple[str, str]] = Counter()

    def next_round(self) -> dict[str, Question]:
        """Take the open questions. Raises ToolError after too many rounds."""
        self.rounds += 1
        if self.rounds > MAX_ROUNDS:
            raise ToolError(f"Gave up after {MAX_ROUNDS} rounds of questions.")
        questions, self.open = self.open, {}
        self.unawaited = 0
        self._repeats.clear()
        return questions

    def record(self, key: str, question_digest: str, answer: Any) -> None:
        self.answers[f"{question_digest} {key}"] = answer
        if isinstance(answer, dict) and answer.get("action") in ("decline", "cancel"):
            self.was_declined = True

    def answered_keys(self) -> list[str]:
        return [slot.partition(" ")[2] for slot in self.answers]

    def holds_accepted(self) -> bool:
        """Whether the user has accepted a question of ours, not a relayed one."""
        return any(
            is_accepted(answer) and not slot.startswith(_RELAYED)
            for slot, answer in self.answers.items()
        )

    def relay(self, requests: dict[str, dict[str, Any]]) -> None:
        """Open questions that are whole requests already, under their own keys."""
        for key, request in requests.items():
            self.open[key] = Question(_RELAYED, request)

    def take_relayed(self) -> dict[str, Any]:
        """The answers to those questions by key, and any that came unasked."""
        answers, self.offered = self.offered, {}
        for slot in tuple(self.answers):
            question_digest, _, key = slot.partition(" ")
            if question_digest == _RELAYED:
                answers[key] = self.answers.pop(slot)
        return answers

    def ask(
        self,
        method: str,
        params: dict[str, Any],
        key: str | None,
        read: Callable[[Any], T],
        *,
        once: bool = False,
        confirms: bool = False,
        summary: Summary | None = None,
    ) -> T:
        """The answer, or RerunHandler. With `once`, a repeat gets the first answer.

        `confirms` says that a yes may serve only one call.

        It never waits, so questions that are started together are all on record before
        any of their tasks is cancelled.
        """
        request = {"method": method, "params": params}
        question = Question(digest([method, params]), request, read, summary)
        key = key or question.digest[:12]
        # A loop that asks until it likes the answer must get a new one each time.
        self._repeats[question.digest, key] += 1
        repeat = self._repeats[question.digest, key]
        if repeat > 1 and not once:
            key = f"{key}.{repeat}"
        if key in self.offered:
            self.record(key, question.digest, self.offered.pop(key))
        slot = f"{question.digest} {key}"
        if confirms:
            self.confirmations.add(slot)
        if slot not in self.answers:
            self.open[key] = question
            raise RerunHandler
        try:
            return read(self.answers[slot])
        except (ArgumentError, ValueError) as error:
            message = f"The answer to {key!r} is not valid. {error}"
            raise RPCError(INVALID_PARAMS, message) from None


_MEDIA = "text", "image", "audio"


class Root(msgspec.Struct, frozen=True):
    """A folder that the client offers."""

    uri: str
    name: str | None = None


class Sample(msgspec.Struct, frozen=True):
    """The model's reply. A tool use in `content` stays the client's own dict."""

    content: tuple[Any, ...]
    model: str
    stop_reason: str | None

    @property
    def text(self) -> str:
        """The text blocks, joined."""
        return "".join(block.text for block in self.content if isinstance(block, Text))


class _Elicited(msgspec.Struct):
    action: Literal["accept", "decline", "cancel"]
    content: dict[str, Any] | None = None


class _Sampled(msgspec.Struct, rename="camel"):
    content: dict[str, Any] | list[dict[str, Any]]
    model: str = ""
    stop_reason: str | None = None


class _Roots(msgspec.Struct):
    roots: list[Root]


def is_accepted(answer: Any) -> bool:
    return isinstance(answer, dict) and answer.get("action") == "accept"


def read_accepted(raw: Any) -> dict[str, Any] | None:
    """The fields of a form. Raises Declined for anything but a yes."""
    answer = msgspec.convert(raw, _Elicited)
    if answer.action != "accept":
        raise Declined(answer.action)
    return answer.content


def read_sample(raw: Any) -> Sample:
    answer = msgspec.convert(raw, _Sampled)
    blocks = answer.content
    if not isinstance(blocks, list):
        blocks = [blocks]
    return Sample(tuple(map(_block, blocks)), answer.model, answer.stop_reason)


def read_roots(raw: Any) -> list[Root]:
    return msgspec.convert(raw, _Roots).roots


def _block(wire: dict[str, Any]) -> Any:
    if wire.get("type") in _MEDIA:
        return block_from_wire(wire)
    return wire
