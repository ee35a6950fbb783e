"""Who is calling."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec import Struct, field
from msgspec.structs import force_setattr

SHARED_KEY_NAME = "api-key"
"""The id of whoever has `MCP_API_KEY`, which may be any number of people."""

OFFLINE_ACCESS = "offline_access"
"""The scope for which OpenID providers give a refresh token."""


def is_one_person(id: str) -> bool:
    """False with no authentication or the one `MCP_API_KEY`, which clients share."""
    return id not in ("", SHARED_KEY_NAME)


class Principal(Struct, frozen=True):
    """An authenticated caller.

    Sessions, rounds of questions, tasks and rate limits are tied to `id`. Raises
    `ValueError` if `id` is not a non-empty string.
    """

    id: str
    scopes: Collection[str] = frozenset()
    claims: Mapping[str, Any] = field(default_factory=dict)
    unrestricted: bool = False
    """Passes every `scopes=` check. A flag, so that no token's scope can claim it."""
    expires: float | None = None
    """When the credentials end, in seconds since the epoch. Streams end with them."""

    def __post_init__(self) -> None:
        # The empty id is the anonymous caller's.
        if not (isinstance(self.id, str) and self.id):
            raise ValueError("A principal's id must be a non-empty string.")
        force_setattr(self, "scopes", scope_set(self.scopes))

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"Principal({self.id!r}, scopes={sorted(self.scopes)})"


class SignedIn(Principal, frozen=True):
    """A principal who came in through a `Login`."""

    grant: str = ""
    """Names the sign-in's record in the store. It is no credential."""

    __hash__ = Principal.__hash__


def scope_set(scopes: Collection[str]) -> frozenset[str]:
    """A string is a space-separated list, as in OAuth, not a collection of letters."""
    if isinstance(scopes, str):
        return frozenset(scopes.split())
    return frozenset(scopes)
