"""What the floors below `_accounts` know of connected accounts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

# How long a call waits for the user to finish connecting an account: less than the
# shortest time-out of a host.
CONNECT_ACCOUNT_SECONDS = 25.0


class CallerAccount:
    """A function of the `Context` that gives what the person has connected."""

    def _for_server(self, url: str | None) -> Self:
        """The same, as the `auth=` of the `Remote` at `url`."""
        return self


def accounts_in(*settings: object) -> Iterator[CallerAccount]:
    """Those among `settings` and their values.

    A function that calls some can name them, in an attribute `caller_accounts`.
    """
    for one in settings:
        if isinstance(one, CallerAccount):
            yield one
        elif isinstance(one, Mapping):
            yield from accounts_in(*one.values())
        elif isinstance(one, list | tuple):
            yield from accounts_in(*one)
        elif callable(one):
            yield from getattr(one, "caller_accounts", ())


class Term:
    """How long a credential holds: until its owner replaces or removes it at `page`."""

    def __init__(self, version: str, page: str) -> None:
        self.page = page
        self.version = version
        self.has_ended = False
        self._watchers: set[Callable[[], None]] = set()

    def when_ended(self, watcher: Callable[[], None]) -> None:
        """Call it then, which may be at once."""
        self._watchers.add(watcher)
        if self.has_ended:
            self.end()

    def forget(self, watcher: Callable[[], None]) -> None:
        self._watchers.discard(watcher)

    def end(self) -> None:
        self.has_ended = True
        while self._watchers:
            self._watchers.pop()()


gathered_terms: ContextVar[list[Term] | None] = ContextVar("terms", default=None)


@contextmanager
def gathering_terms() -> Iterator[list[Term]]:
    """Gives the terms of the credentials that the block uses, however indirectly.

    Inside it a missing one raises `NotConnected`, and asks the user nothing.
    """
    terms: list[Term] = []
    token = gathered_terms.set(terms)
    try:
        yield terms
    finally:
        gathered_terms.reset(token)
