"""Calls the user's functions that decide who comes in, which may be plain or async."""

from collections.abc import Callable
from functools import partial
from inspect import isawaitable
from typing import Any

import anyio

from arbormcp._support.callables import is_async
from arbormcp._threads.django import with_fresh_connections
from arbormcp._threads.pool import Threads
from arbormcp._wire.errors import UNAVAILABLE, Refusal

# Plain functions that may go on running, on top of the pool's size, after their
# request has timed out.
MAX_STRANDED = 400


class Hooks:
    """Plain functions go ahead of handlers, so that busy handlers lock nobody out.

    Strangers can set them off, so they have a bound of their own: as many at once as
    the server has threads.
    """

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._turns = anyio.Semaphore(max(threads.size, 1), fast_acquire=True)
        self._running: set[object] = set()

    async def call(self, function: Callable[..., Any], argument: object) -> Any:
        """What `function(argument)` gives. If cancelled, a plain one runs on."""
        if is_async(function):
            return await function(argument)
        async with self._turns:
            if len(self._running) >= self._threads.size + MAX_STRANDED:
                message = "Too many checks of credentials are stuck. Retry shortly."
                raise Refusal(UNAVAILABLE, message, {"retryAfter": 1})
            counted = partial(self._counted, function, argument)
            (answer,) = await self._threads.run(counted, urgent=True)
        return await _settled(answer)

    def _counted(self, function: Callable[..., Any], argument: object) -> tuple[Any]:
        """Gives a tuple, so that a coroutine is awaited only once its turn is over."""
        ticket = object()
        self._running.add(ticket)
        try:
            return (function(argument),)
        finally:
            self._running.remove(ticket)


async def call_unhosted(function: Callable[..., Any], argument: object) -> Any:
    """As `Hooks.call`, for an `OAuth` that is called by the user's own code."""
    if is_async(function):
        return await function(argument)
    answer = await anyio.to_thread.run_sync(
        with_fresh_connections, partial(function, argument), abandon_on_cancel=True
    )
    return await _settled(answer)


async def _settled(answer: Any) -> Any:
    """A lambda around a coroutine function looks plain until it is called."""
    if isawaitable(answer):
        return await answer
    return answer
