"""Retry with exponential backoff. Times are in seconds."""

import math
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
from msgspec import Struct

from arbormcp._native import backoff_delay

from .failures import is_retryable, retry_after_of

_T = TypeVar("_T")
_MAX_RETRY_AFTER = 60.0
# After an attempt that lasted this long, the delays of `keep_trying` begin afresh.
STABLE_SECONDS = 10.0
_LEAST = {"initial_delay": 0, "multiplier": 1, "max_delay": 0, "jitter": 0}


class Backoff(Struct, frozen=True):
    """How often to retry, and how long to wait first.

    `jitter` is the largest share of a delay, from 0 to 1, that chance may take off
    it. A `seed` makes the delays repeatable. A bad value raises `ValueError`.
    """

    max_retries: int = 3
    initial_delay: float = 1.0
    multiplier: float = 2.0
    max_delay: float = 60.0
    jitter: float = 0.25
    seed: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.max_retries, int) or self.max_retries < 0:
            raise ValueError(
                "max_retries must be a whole number, 0 or more, "
                f"not {self.max_retries!r}."
            )
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if not isinstance(value, int | float) or not least <= value < math.inf:
                raise ValueError(
                    f"{name} must be a finite number, {least} or more, not {value!r}."
                )
        if self.jitter > 1:
            raise ValueError(f"jitter must be from 0 to 1, not {self.jitter!r}.")
        if not isinstance(self.seed, int | None):
            raise ValueError(f"seed must be a whole number or None, not {self.seed!r}.")

    def delay(self, retry: int, /) -> float:
        """The wait before retry number `retry`, counted from 0."""
        seed = self.seed
        if seed is None:
            seed = int.from_bytes(os.urandom(8))
        return backoff_delay(
            self.initial_delay,
            self.multiplier,
            self.max_delay,
            self.jitter,
            retry,
            seed % 2**64,
        )


class Attempt(Struct, frozen=True):
    """An operation's turn. The first has `number` 0 and no `last_error`."""

    number: int
    max_retries: int
    last_error: Exception | None = None


async def retry(
    operation: Callable[[Attempt], Awaitable[_T]],
    backoff: Backoff | None = None,
    *,
    retry_if: Callable[[Exception], bool] = is_retryable,
    deadline: float | None = None,
) -> _T:
    """Await `operation(attempt)` until it succeeds, or raise its last error.

    A wait lasts at least as long as the error's `Retry-After`. It is not begun if it
    would end past `deadline`, in seconds from now, or if `Retry-After` is over both a
    minute and `max_delay`. An attempt still running at the deadline is cancelled, and
    `TimeoutError` raised. Cancellation is never retried.
    """
    backoff = backoff or Backoff()
    attempt = Attempt(0, backoff.max_retries)
    with anyio.move_on_after(deadline) as scope:
        while True:
            try:
                return await operation(attempt)
            except Exception as error:
                if attempt.number >= backoff.max_retries or not retry_if(error):
                    raise
                seconds_left = scope.deadline - anyio.current_time()
                wait = wait_after(error, backoff, attempt.number, seconds_left)
                if wait is None:
                    raise
                attempt = Attempt(attempt.number + 1, backoff.max_retries, error)
            await anyio.sleep(wait)
    message = f"No attempt succeeded within {deadline} s."
    raise TimeoutError(message) from attempt.last_error


async def keep_trying(
    attempt: Callable[[], Awaitable[bool | None]], backoff: Backoff
) -> None:
    """Hold something open, such as a connection: begin again each time that it ends.

    `attempt` handles its own failures, and returns `True` to stop for good.
    `max_retries` does not apply.
    """
    failures = 0
    while True:
        began = anyio.current_time()
        if await attempt():
            return
        if anyio.current_time() - began >= STABLE_SECONDS:
            failures = 0
        await anyio.sleep(backoff.delay(failures))
        failures += 1


def wait_after(
    error: Exception, backoff: Backoff, attempt: int, seconds_left: float
) -> float | None:
    """The wait after a failed attempt, or `None` if it would be too long."""
    wait = max(backoff.delay(attempt), retry_after_of(error) or 0)
    if wait > max(backoff.max_delay, _MAX_RETRY_AFTER):
        return None
    if wait >= seconds_left:
        return None
    return wait
