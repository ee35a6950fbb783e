"""`Loop`: the operations that the path of a call needs of asyncio or trio."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Protocol, TypeVar

from arbormcp._log.logger import get_logger
from arbormcp._support.tracebacks import log_incident

T = TypeVar("T")

Callback = Callable[[], object]
Work = Callable[..., Coroutine[Any, Any, object]]


def log_scope_left_open(error: RuntimeError) -> None:
    """A handler returned inside a cancel scope. Its reply has gone already."""
    log_incident(get_logger("arbormcp"), error)


class Shield(Protocol):
    """Entered around some work, which is not cancelled while `shield` is set."""

    shield: bool

    def __enter__(self) -> object: ...

    def __exit__(self, *exception: Any) -> bool | None: ...


class Interrupter(Protocol):
    """Entered around some work, which `cancel` ends early and with no exception."""

    def cancel(self) -> None: ...

    def __enter__(self) -> object: ...

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> bool: ...


class Loop(ABC):
    """One running event loop. Only `call_from_thread` may be used off its thread."""

    name: str
    now: Callable[[], float]
    current_task: Callable[[], Any]
    """From inside a task that `start_task` began: what `cancel` knows it by."""

    def __init__(self, schedule: Callable[[Callback], object]) -> None:
        self._schedule = schedule
        self._inbox: deque[Callback] = deque()
        self._woken = False

    def call_from_thread(self, callback: Callback) -> None:
        """For threads and signal handlers. Callbacks in a row share one wake-up."""
        self._inbox.append(callback)
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # The loop has ended, so nobody is waiting.
                self._schedule(self._empty_inbox)

    def _empty_inbox(self) -> None:
        # Lowered first, so that a callback added meanwhile is never left behind.
        self._woken = False
        while self._inbox:
            self._inbox.popleft()()

    @abstractmethod
    def task_tree(self) -> AbstractAsyncContextManager[object]:
        """While entered, the tasks that this object starts belong to the caller's."""

    @abstractmethod
    def start_task(self, work: Work, *args: Any) -> None:
        """Run `work` in a new task, with a copy of the context. It may begin at once.

        `work` handles its own errors, and whoever starts it waits for it.
        """

    @abstractmethod
    def cancel(self, task: Any, patience: float, held: Callable[[], bool]) -> None:
        """Cancel a task in the way that code written for this loop expects.

        anyio's shields hold, and so does a `new_shield` while `held()` says so.
        Cleanup that is not shielded may wait for `patience` seconds, on asyncio.
        """

    def is_derailed(self, task: Any) -> bool:
        """Whether a task that is about to end was left cancelled, or in a scope."""
        return False

    @abstractmethod
    def new_shield(self) -> Shield:
        """The cheapest shield against `cancel`. It may not hold against a scope."""

    @abstractmethod
    def new_interrupter(self) -> Interrupter:
        """The cheapest stand-in for a cancel scope. No shield inside it need hold."""

    @abstractmethod
    def call_soon(self, callback: Callback) -> None:
        """Run `callback` once the tasks that are ready have had their turn."""

    @abstractmethod
    def call_later(self, seconds: float, callback: Callback) -> Callback:
        """Run `callback` later, in an empty context. The result calls that off."""

    @abstractmethod
    def watch(self, descriptor: int, callback: Callback) -> Callback:
        """Run `callback` whenever there is input. The result ends the watch."""

    @abstractmethod
    def new_waiter(self) -> Awaitable[object]:
        """Something to await, once, until it is given to `wake`."""

    @abstractmethod
    def wake(self, waiter: Any) -> None:
        """End the wait. Harmless if it has ended."""

    @abstractmethod
    def within(self, seconds: float, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Await `work`, or cancel it after `seconds` and raise TimeoutError."""
