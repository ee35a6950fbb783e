"""Ways to authenticate HTTP callers. Pass them as `HTTPConfig(auth=...)`."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from hmac import compare_digest
from typing import TypeAlias

from ._oauth import OAuth
from ._protocol.errors import StartupError
from ._protocol.principal import Principal
from .logging import add_secret

__all__ = ["APIKey", "Authenticator", "OAuth", "Principal"]


class APIKey:
    """A bearer token whose name becomes the principal's id. Without `scopes` it may use everything."""

    def __init__(self, name: str, key: str, *, scopes: Collection[str] | None = None) -> None:
        if not (isinstance(key, str) and key.strip()):
            raise StartupError(f"The API key {name!r} is empty.")
        add_secret(key.strip())
        self._key = key.strip().encode()
        self._principal = Principal(name, scopes or (), unrestricted=scopes is None)

    def __repr__(self) -> str:
        return f"APIKey({self._principal.id!r})"

    def _identify(self, token: bytes) -> Principal | None:
        return self._principal if compare_digest(token, self._key) else None


Authenticator: TypeAlias = (
    APIKey | Callable[[Mapping[str, str]], Awaitable[Principal | None] | Principal | None]
)
"""An `APIKey`, an `OAuth`, or a function from the request's headers to a `Principal` (None refuses)."""
