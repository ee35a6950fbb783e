"""Keeps a question that was not awaited from passing for a yes.

A coroutine is always true, so `if ctx.confirm(...)` without `await` would go ahead
unasked. The methods that ask the user return a `Pending` instead.
"""

from collections.abc import Callable, Coroutine, Generator
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


class Pending(Coroutine[Any, Any, T]):
    """An answer that has yet to be awaited. Testing its truth raises `TypeError`."""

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
        self.close()  # or Python would also warn that it was never awaited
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
    """A `Pending` around a coroutine that may have to wait for the answer."""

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
    """Makes an `async def` method return a `Pending`.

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
