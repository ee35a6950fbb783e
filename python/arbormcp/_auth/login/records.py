"""What is kept of a sign-in, at each of its stages.

These are stored, so a field may be added with a default, and never changed.
"""

from msgspec import Struct

from arbormcp._auth.bearer import Json


class Asked(Struct, frozen=True):
    """A client's request for access, once it has been checked."""

    client_id: str
    redirect_uri: str
    challenge: str
    scopes: list[str]  # none means all that the person has
    state: str = ""


class Pending(Struct, frozen=True):
    """The person has consented, and is away at the provider."""

    asked: Asked
    verifier: str
    nonce: str


class Identity(Struct, frozen=True):
    """Who the provider says that someone is, and the tokens that it gave for them."""

    id: str
    claims: Json
    access_token: str
    refresh_token: str | None = None
    expires: float | None = None  # of the access token

    def __repr__(self) -> str:
        return f"Identity({self.id!r})"


class Grant(Struct, frozen=True):
    """One person's leave for one client. Its tokens are good while it is stored."""

    identity: Identity
    asked_scopes: list[str]
    scopes: list[str]
    expires: float
    generation: int = 0  # of the refresh token that is now the right one
    rotated_at: float = 0
