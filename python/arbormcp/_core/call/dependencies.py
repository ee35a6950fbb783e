"""The dependencies of one run of a handler: opened, then committed or rolled back."""

from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Mapping,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from types import AsyncGeneratorType, GeneratorType
from typing import Any, TypeVar

from arbormcp._declare.definitions import Binding, Tool
from arbormcp._declare.injection import SELF, Dependency, Provider
from arbormcp._support.callables import label
from arbormcp._threads.lease import Lease
from arbormcp._wire.errors import Error, ToolError

from .call import Call
from .context import Context
from .questions import InterimResult, RerunHandler
from .replies import leaves

T = TypeVar("T")

# Given how the run has ended so far: None for a success.
Exit = Callable[[BaseException | None], Awaitable[object]]
Shown = Callable[[BaseException | None], BaseException | None]

_NOTHING = object()
NO_ARGUMENTS: Mapping[str, Any] = {}


class ReturnedError(ToolError):
    """What providers are shown of a result that has `is_error`."""

    @classmethod
    def of(cls, result: dict[str, Any]) -> "ReturnedError | None":
        if result.get("isError"):
            return cls("The tool returned an error result.")
        return None


class DependencyScope:
    """Runs providers, each once, and closes them in reverse.

    Every plain step, the handler's included, runs on one thread.
    """

    def __init__(self, call: Call, context: Context) -> None:
        self._call = call
        self._context = context
        self._values: dict[Any, Any] = {}
        self._exits: list[Exit] = []
        self._lease: Lease | None = None
        self.owner: Any = None  # The handler's `self`, if it is a method.
        self.returned_error: ReturnedError | None = None  # Of one that did return.

    def perform(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Await all that precedes `close`: set-up, handler, and the result's check."""
        return work

    async def provide(self, providers: Mapping[str, Provider]) -> dict[str, Any]:
        """The value of each provider, by the name of its parameter."""
        supplied: dict[str, Any] = {}
        for name, provider in providers.items():
            if not isinstance(provider, Dependency):
                supplied[name] = self.owner if provider is SELF else self._context
                continue
            key = provider.key
            if not provider.shared or key not in self._values:
                value = await self._open(provider)
                self._values.setdefault(key, value)
                supplied[name] = value
            else:
                supplied[name] = self._values[key]
        return supplied

    async def instance(self, binding: Binding) -> Any:
        """A method's `self`. That of a `per_request` class is fresh, and entered."""
        if not binding.per_request:
            return self._call.services.state.instances.get(binding, binding.instance)
        instance = await self.run(binding.resolve, binding.is_async)
        await self._enter(instance, _as_raised)
        return instance

    def run(
        self,
        function: Callable[..., Any],
        is_async: bool,
        arguments: Mapping[str, Any] = NO_ARGUMENTS,
    ) -> Awaitable[Any]:
        """Run a provider or the handler, on the loop or on this run's thread."""
        if not is_async:
            if self._lease is None:
                self._lease = Lease(self._call.services.threads)
            return self._lease.run(partial(function, **arguments))
        if self._lease is not None:
            self._lease.pause()
        return function(**arguments)  # type: ignore[no-any-return]

    @property
    def needs_closing(self) -> bool:
        return bool(self._exits)

    async def close(self, error: BaseException | None) -> None:
        """Show each provider the outcome. Raises what one of them adds to it."""
        if error is None:
            error = self.returned_error
        if error is None:
            self._begin_commit()
        if self._lease is not None and self._lease.behind:
            # The function runs on, and nothing may be closed while it is in use.
            self._exits.append(partial(self._on_thread, _nothing))
        outcome, has_committed_any = error, False
        while self._exits:
            try:
                await self._exits.pop()(outcome)
                has_committed_any |= outcome is None
            except BaseException as failure:
                # `except Exception: raise ToolError` must not swallow a question.
                is_interrupted = not isinstance(outcome, Exception | None)
                if not (is_interrupted and isinstance(failure, ToolError)):
                    outcome = failure
        self._end_commit(outcome is None, has_committed_any)
        if outcome is not error and outcome is not None:
            raise outcome

    def _begin_commit(self) -> None:
        if self._call.commit == "none":
            self._call.commit = "under way"

    def _end_commit(self, has_committed_all: bool, has_committed_any: bool) -> None:
        call = self._call
        if isinstance(call.definition, Tool) and call.definition.is_read_only:
            call.commit = "none"
        elif has_committed_all:
            call.commit = "done"
        elif call.commit == "under way":
            call.commit = "uncertain" if has_committed_any else "none"

    def release(self) -> None:
        if self._lease is not None:
            self._lease.end()

    async def _open(self, dependency: Dependency) -> Any:
        overrides = self._call.peer.overrides
        if overrides:
            dependency = overrides.get(dependency.key, dependency)
        needed = NO_ARGUMENTS
        if dependency.needs:
            needed = await self.provide(dependency.needs)
        if not dependency.yields:
            return await self.run(dependency.function, dependency.is_async, needed)
        source = dependency.function(**needed)  # This runs none of a generator's code.
        if isinstance(source, AsyncGeneratorType):
            self._leave_thread()
            value = await anext(source, _NOTHING)
            _check_yielded(source, value)
            self._exits.append(partial(self._finish_async, source))
            return value
        if isinstance(source, (GeneratorType, Generator)):  # The first is quick.
            return await self._start_plain(source)
        return await self._enter(source, self._as_exception)

    async def _start_plain(self, generator: Any) -> Any:
        # First: if the call is cancelled meanwhile, the thread still starts it.
        finish = partial(self._finish_if_started, generator)
        self._exits.append(partial(self._on_thread, finish))
        # In a list, since a coroutine that a step returns would be awaited.
        [value] = await self.run(lambda: [next(generator, _NOTHING)], is_async=False)
        _check_yielded(generator, value)
        return value

    def _finish_if_started(self, generator: Any, error: BaseException | None) -> None:
        if generator.gi_suspended:
            _finish_plain(generator, self._as_exception(error))

    async def _enter(self, manager: Any, shown: Shown) -> Any:
        """Enter a context manager of either kind. Its exit cannot swallow a failure."""
        if isinstance(manager, AbstractAsyncContextManager):
            self._leave_thread()
            value = await manager.__aenter__()
            self._exits.append(
                lambda error: manager.__aexit__(*_exc_info(shown(error)))
            )
            return value
        if not isinstance(manager, AbstractContextManager):
            return manager
        entered: list[Any] = []

        def leave(error: BaseException | None) -> None:
            if entered:
                manager.__exit__(*_exc_info(shown(error)))

        self._exits.append(partial(self._on_thread, leave))
        await self.run(lambda: entered.append(manager.__enter__()), is_async=False)
        return entered[0]

    async def _on_thread(
        self, leave: Callable[[BaseException | None], None], error: BaseException | None
    ) -> None:
        await self.run(partial(leave, error), is_async=False)

    def _leave_thread(self) -> None:
        """What comes next is async, and may take long."""
        if self._lease is not None:
            self._lease.pause()

    async def _finish_async(
        self, generator: AsyncGenerator[Any, None], error: BaseException | None
    ) -> None:
        self._leave_thread()
        thrown = self._as_exception(error)
        try:
            if thrown is not None:
                await generator.athrow(thrown)
            elif await anext(generator, _NOTHING) is _NOTHING:
                return
        except StopAsyncIteration:
            return
        except BaseException as failure:
            if _is_echo(failure, thrown):
                return
            raise
        await generator.aclose()
        raise Error(f"The provider {label(generator)} yields more than once.")

    def _as_exception(self, error: BaseException | None) -> Exception | None:
        """`except Exception: rollback()` must run however the call has failed."""
        if error is None or isinstance(error, Exception):
            return error
        if self._call.timed_out:
            return TimeoutError("The call timed out.")
        if all(
            isinstance(leaf, RerunHandler | InterimResult) for leaf in leaves(error)
        ):
            return Error("The call has stopped to ask a question, and will run again.")
        return Error("The call was cancelled.")


def _finish_plain(
    generator: Generator[Any, None, None], thrown: Exception | None
) -> None:
    try:
        if thrown is not None:
            generator.throw(thrown)
        elif next(generator, _NOTHING) is _NOTHING:
            return
    except StopIteration:
        return
    except BaseException as failure:
        if _is_echo(failure, thrown):
            return
        raise
    generator.close()
    raise Error(f"The provider {label(generator)} yields more than once.")


def _check_yielded(generator: object, value: object) -> None:
    if value is _NOTHING:
        raise Error(f"The provider {label(generator)} ended without yielding.")


def _is_echo(failure: BaseException, thrown: Exception | None) -> bool:
    """Whether a generator only passed on what it was shown, perhaps in a group."""
    return failure is thrown or list(leaves(failure)) == [thrown]


def _as_raised(error: BaseException | None) -> BaseException | None:
    """An instance's `__exit__` sees what a `with` around the handler would."""
    if isinstance(error, ReturnedError):
        return None
    return error


def _exc_info(error: BaseException | None) -> tuple[Any, Any, Any]:
    if error is None:
        return None, None, None
    return type(error), error, error.__traceback__


def _nothing(error: BaseException | None) -> None:
    pass
