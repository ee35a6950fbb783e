"""The questions of one call, and their answers.

A question with no answer yet unwinds the handler. The answers are fetched in whichever
way the client allows, and the handler runs again from the top. So no handler depends
on the protocol version.
"""

from collections import Counter
from collections.abc import Callable, Coroutine, Generator
from functools import wraps
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar, cast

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


F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])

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


class Pending(Coroutine[Any, Any, T]):
    """An answer that has yet to be awaited. Unlike a coroutine, it is never true."""

    def __init__(self, answer: Callable[[], T]) -> None:
        self._answer = answer

    def __await__(self) -> Generator[Any, None, T]:
        return self._answer()
        yield

    def send(self, value: Any) -> Any:
        raise StopIteration(self._answer())

    def throw(self, error: Any, *rest: Any) -> Any:
        raise error

    def close(self) -> None:
        pass

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "This is a question, not its answer. Await it, as in "
            "`await ctx.elicit(...)` or, in a plain def, "
            "`ctx.block_on(ctx.elicit(...))`."
        )

    def __eq__(self, other: object) -> bool:
        return other is self or self.__bool__()

    __hash__ = object.__hash__
    __str__ = __bool__


class PendingSteps(Pending[T]):
    """The same for a coroutine that asks, and may have to wait for the answer."""

    def __init__(self, steps: Coroutine[Any, Any, T]) -> None:
        self._steps = steps

    def __await__(self) -> Generator[Any, None, T]:
        return self._steps.__await__()

    def send(self, value: Any) -> Any:
        return self._steps.send(value)

    def throw(self, error: Any, *rest: Any) -> Any:
        return self._steps.throw(error)

    def close(self) -> None:
        self._steps.close()


def never_true(method: F) -> F:
    """Has an `async def` method give a `Pending`.

    On its class it stays an `async def`, which is how mocks know to be awaitable.
    """
    return cast(F, _NeverTrue(method))


class _NeverTrue:
    def __init__(self, method: Callable[..., Coroutine[Any, Any, Any]]) -> None:
        @wraps(method)
        def pending(*args: Any, **options: Any) -> Pending[Any]:
            return PendingSteps(method(*args, **options))

        self._method = method
        self._pending = pending

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._method
        return self._pending.__get__(instance, owner)


class _Elicited(msgspec.Struct):
    action: Literal["accept", "decline", "cancel"]
    content: dict[str, Any] | None = None


class _Sampled(msgspec.Struct, rename="camel"):
    content: dict[str, Any] | list[dict[str, Any]]
    model: str = ""
    stop_reason: str | None = None


class _Roots(msgspec.Struct):
    roots: list[Root]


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
