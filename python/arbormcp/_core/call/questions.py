"""The questions of one call, and their answers.

A question with no answer yet unwinds the handler. The answers are fetched in whichever
way the client allows, and the handler runs again from the top. So no handler depends
on the protocol version.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from arbormcp._support.signing import digest
from arbormcp._wire.errors import INVALID_PARAMS, ArgumentError, RPCError, ToolError

T = TypeVar("T")

MAX_ROUNDS = 100


class RerunHandler(BaseException):
    """Not an `Exception`, so that a handler's `except Exception` lets it through."""


class InterimResult(BaseException):
    """Ends a request with a result that is not the final one."""

    def __init__(self, result: dict[str, Any]) -> None:
        self.result = result


class Question(NamedTuple):
    digest: str
    request: dict[str, Any]


class Questions:
    """What has been asked and answered, over all runs of a handler."""

    def __init__(self) -> None:
        # By digest and key, so that a reworded question has no answer.
        self.answers: dict[str, Any] = {}
        # By key alone: what the client sent before anything was asked.
        self.offered: dict[str, Any] = {}
        self.open: dict[str, Question] = {}
        self.unawaited = 0
        self.rounds = 0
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

    def ask(
        self,
        method: str,
        params: dict[str, Any],
        key: str | None,
        read: Callable[[Any], T],
        *,
        once: bool = False,
    ) -> T:
        """The answer, or RerunHandler. With `once`, a repeat gets the first answer.

        It never waits, so questions that are started together are all on record before
        any of their tasks is cancelled.
        """
        request = {"method": method, "params": params}
        question = Question(digest([method, params]), request)
        key = key or question.digest[:12]
        # A loop that asks until it likes the answer must get a new one each time.
        self._repeats[question.digest, key] += 1
        repeat = self._repeats[question.digest, key]
        if repeat > 1 and not once:
            key = f"{key}.{repeat}"
        if key in self.offered:
            self.record(key, question.digest, self.offered.pop(key))
        slot = f"{question.digest} {key}"
        if slot not in self.answers:
            self.open[key] = question
            raise RerunHandler
        try:
            return read(self.answers[slot])
        except (ArgumentError, ValueError) as error:
            message = f"The answer to {key!r} is not valid. {error}"
            raise RPCError(INVALID_PARAMS, message) from None
