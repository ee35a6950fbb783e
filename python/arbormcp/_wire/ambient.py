"""The request being served, for code below the engine that labels its output."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol


class Caller(Protocol):
    @property
    def owner(self) -> str:
        """The principal's id, which is empty for an anonymous caller."""


class Labelled(Protocol):
    id: int | str
    method: str
    name: str  # the tool, prompt or resource; empty when the method has none

    @property
    def log_id(self) -> str: ...

    @property
    def peer(self) -> Caller: ...


current_call: ContextVar[Labelled | None] = ContextVar("arbormcp.call", default=None)


@contextmanager
def logging_for(call: Labelled) -> Iterator[None]:
    """Label the log's lines as this call's, outside its own task."""
    token = current_call.set(call)
    try:
        yield
    finally:
        current_call.reset(token)


Tap = Callable[[str, Any], None]
"""Is shown a message that goes "in" or "out": its bytes, or its frame."""

around_requests: ContextVar[Callable[..., Awaitable[bytes]] | None] = ContextVar(
    "arbormcp.around_requests", default=None
)
"""Wraps the requests that this call makes of other servers, as for a client span.

It is given the server's name, the function that sends, and that function's arguments.
"""

ExchangeSpan = Callable[[str, str], AbstractContextManager[Callable[[int], None]]]

exchange_span: ContextVar[ExchangeSpan | None] = ContextVar(
    "arbormcp.exchange_span", default=None
)
"""Makes a client span for each HTTP exchange of this call with an API.

It is given the method and the origin. Entering it gives a function to tell the status.
"""
