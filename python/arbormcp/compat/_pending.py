"""A question that has not been awaited, and so must not pass for a yes."""

from collections.abc import Callable, Coroutine, Generator
from functools import wraps
from typing import Any, NoReturn, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Pending(Coroutine[Any, Any, Any]):
    """Runs as the coroutine that it holds, but testing it raises TypeError."""

    def __init__(self, question: Coroutine[Any, Any, Any]) -> None:
        self._question = question

    def __await__(self) -> Generator[Any, None, Any]:
        return self._question.__await__()

    def send(self, value: Any) -> Any:
        return self._question.send(value)

    def throw(self, error: Any, *rest: Any) -> Any:
        return self._question.throw(error)

    def close(self) -> None:
        self._question.close()

    def __bool__(self) -> NoReturn:
        self.close()
        raise TypeError("This is a question, not its answer. Write `await` before it.")

    def __eq__(self, other: object) -> bool:
        return other is self or self.__bool__()

    __hash__ = object.__hash__


def never_true(
    ask: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """Makes an async function return a `Pending`."""

    @wraps(ask)
    def pending(*args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return Pending(ask(*args, **kwargs))

    return pending
