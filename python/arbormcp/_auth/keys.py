"""Ways to authenticate HTTP callers. Pass them as `HTTPConfig(auth=...)`."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import TypeAlias

from arbormcp._log.redaction import add_secret
from arbormcp._wire.errors import StartupError
from arbormcp._wire.principal import Principal


class APIKey:
    """A bearer token whose name becomes the principal's id. Without `scopes` it may use everything."""

    def __init__(
        self, name: str, key: str, *, scopes: Collection[str] | None = None
    ) -> None:
        if (
            not (isinstance(name, str) and name) or "#" in name
        ):  # every OAuth principal's id has one
            raise StartupError(
                "An API key needs a name, without '#': APIKey(name, key)."
            )
        if not (isinstance(key, str) and key.strip()):
            raise StartupError(f"The API key {name!r} is empty.")
        add_secret(key.strip())
        self._key = key.strip().encode()
        self._principal = Principal(name, scopes or (), unrestricted=scopes is None)

    def __repr__(self) -> str:
        return f"APIKey({self._principal.id!r})"


Authenticator: TypeAlias = (
    APIKey
    | Callable[[Mapping[str, str]], Awaitable[Principal | None] | Principal | None]
)
"""An `APIKey`, an `OAuth`, or a function from the request's headers to a `Principal` (None refuses)."""
