"""Retry with exponential backoff. Times are in seconds."""

import os
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
from msgspec import Struct

from arbormcp._native import backoff_delay

from .failures import retry_after_of, status_of

_T = TypeVar("_T")
_FOREVER = float("inf")
_MAX_RETRY_AFTER = 60.0


class Backoff(Struct, frozen=True):
    """How often to retry, and how long to wait first.

    `jitter` is the largest share of a delay, from 0 to 1, that chance may take off it. A `seed` makes
    the delays repeatable.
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
                f"max_retries must be a whole number, 0 or more, not {self.max_retries!r}."
            )
        for name, least in (
            ("initial_delay", 0),
            ("multiplier", 1),
            ("max_delay", 0),
            ("jitter", 0),
        ):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not least <= value < _FOREVER:
                raise ValueError(
                    f"{name} must be a finite number, {least} or more, not {value!r}."
                )
        if self.jitter > 1:
            raise ValueError(f"jitter must be from 0 to 1, not {self.jitter!r}.")
        if not isinstance(self.seed, int | None):
            raise ValueError(f"seed must be a whole number or None, not {self.seed!r}.")

    def delay(self, retry: int, /) -> float:
        """The wait before retry number `retry`, counted from 0."""
        seed = int.from_bytes(os.urandom(8)) if self.seed is None else self.seed % 2**64
        return backoff_delay(
            self.initial_delay,
            self.multiplier,
            self.max_delay,
            self.jitter,
            retry,
            seed,
        )


class Attempt(Struct, frozen=True):
    """What an operation is told about its turn. The first has `number` 0 and no `last_error`."""

    number: int
    max_retries: int
    last_error: Exception | None = None


def is_retryable(error: BaseException) -> bool:
    """Whether this is a network failure, a time-out, or an HTTP 408, 429 or 5xx.

    An exception can decide for itself with a boolean `retryable` attribute.
    """
    if isinstance(verdict := getattr(error, "retryable", None), bool):
        return verdict
    if (status := status_of(error)) is not None:
        return status in (408, 429) or 500 <= status < 600
    transient: list[type] = [
        ConnectionError,
        TimeoutError,
        anyio.BrokenResourceError,
        anyio.ConnectionFailed,
    ]
    # A library that was never imported cannot have raised.
    if socket := sys.modules.get("socket"):
        transient.append(socket.gaierror)
    for httpx in filter(None, map(sys.modules.get, ("httpx", "httpx2"))):
        transient += (
            httpx.TimeoutException,
            httpx.NetworkError,
            httpx.RemoteProtocolError,
            httpx.ProxyError,
        )
    return isinstance(error, tuple(transient))


async def retry(
    operation: Callable[[Attempt], Awaitable[_T]],
    backoff: Backoff | None = None,
    *,
    retry_if: Callable[[Exception], bool] = is_retryable,
    deadline: float | None = None,
) -> _T:
    """Await `operation(attempt)` until it succeeds. When there is no more to try, raise its last error.

    A wait lasts at least as long as the error's `Retry-After`. It is not begun if it would end past
    `deadline`, in seconds from now, or if `Retry-After` is over both a minute and `max_delay`. An attempt
    still running at the deadline is cancelled, and `TimeoutError` raised. Cancellation is never retried.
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
                wait = max(backoff.delay(attempt.number), retry_after_of(error) or 0)
                too_long = wait > max(backoff.max_delay, _MAX_RETRY_AFTER)
                if too_long or anyio.current_time() + wait >= scope.deadline:
                    raise
                attempt = Attempt(attempt.number + 1, backoff.max_retries, error)
            await anyio.sleep(wait)
    raise TimeoutError(
        f"No attempt succeeded within {deadline} s."
    ) from attempt.last_error
