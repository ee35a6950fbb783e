"""API keys, the type of an authenticator, and the masking of their secrets."""

import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from typing import TypeAlias

from arbormcp._log.redaction import hold_secrets, release_secrets
from arbormcp._wire.errors import StartupError
from arbormcp._wire.principal import Principal

# Released by the next call, since a finalizer could run in the middle of a redaction.
_unneeded: deque[list[str]] = deque()


class APIKey:
    """A bearer token whose name becomes the principal's id.

    Without `scopes` it may use everything. Raises `StartupError` if the name or the
    key is empty, or the name has a `#`.
    """

    def __init__(
        self, name: str, key: str, *, scopes: Collection[str] | None = None
    ) -> None:
        # The id of everyone who signs in has a '#', so no key can pass for a person.
        if not isinstance(name, str) or not name or "#" in name:
            raise StartupError(
                "An API key needs a name, without '#': APIKey(name, key)."
            )
        if not isinstance(key, str) or not key.strip():
            raise StartupError(f"The API key {name!r} is empty.")
        mask_while_alive(self, key.strip())
        self._key = key.strip().encode()
        self._principal = Principal(name, scopes or (), unrestricted=scopes is None)

    def __repr__(self) -> str:
        return f"APIKey({self._principal.id!r})"


Verifier: TypeAlias = Callable[
    [Mapping[str, str]], Awaitable[Principal | None] | Principal | None
]

Authenticator: TypeAlias = APIKey | Verifier
"""An `APIKey`, an `OAuth`, a `Login`, or a function of your own.

The function takes the request's headers and gives a `Principal`, or None to pass.
"""


def mask_while_alive(owner: object, secret: str) -> None:
    """Unlike `add_secret`, it fills no table when keys come and go."""
    with suppress(IndexError):
        while True:
            release_secrets(_unneeded.popleft())
    weakref.finalize(owner, _unneeded.append, hold_secrets([secret]))
