"""Who is calling."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec import Struct, field
from msgspec.structs import force_setattr


class Principal(Struct, frozen=True):
    """An authenticated caller. Sessions, input rounds, tasks and rate limits are tied to `id`."""

    id: str
    scopes: Collection[str] = frozenset()
    claims: Mapping[str, Any] = field(default_factory=dict)
    unrestricted: bool = False
    """Passes every `scopes=` check. A flag, so that no scope in a token can claim it."""

    def __post_init__(self) -> None:
        if not (
            isinstance(self.id, str) and self.id
        ):  # an empty one is the anonymous caller's
            raise ValueError("A principal's id must be a non-empty string.")
        force_setattr(self, "scopes", scope_set(self.scopes))

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"Principal({self.id!r}, scopes={sorted(self.scopes)})"


def scope_set(scopes: Collection[str]) -> frozenset[str]:
    """A string is a space-separated list, as in OAuth, and never a collection of letters."""
    return frozenset(scopes.split() if isinstance(scopes, str) else scopes)
