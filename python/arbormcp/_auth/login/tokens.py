"""The tokens that clients get. They are signed, and never stored."""

import time
from collections.abc import Sequence

import msgspec

from arbormcp._auth.bearer import Json
from arbormcp._support.signing import Signer, random_id

ACCESS_LIFETIME = 600


class Access(msgspec.Struct, frozen=True):
    """What an access token says. Who the person is stays in the grant."""

    aud: str
    grant: str
    scopes: list[str]
    id: str


class Tokens:
    """Each kind has a key of its own, derived for this one resource."""

    def __init__(self, keys: Sequence[str], resource: str) -> None:
        self._resource = resource
        self._access = Signer(keys, resource, "login access token")
        self._refresh = Signer(keys, resource, "login refresh token")

    def issue(
        self,
        grant_id: str,
        client_id: str,
        scopes: list[str],
        generation: int,
        grant_expires: float,
    ) -> Json:
        """The token endpoint's answer. A retry gets the same refresh token again."""
        now = time.time()
        lifetime = min(ACCESS_LIFETIME, int(grant_expires - now))
        access = Access(self._resource, grant_id, scopes, random_id(8))
        return {
            "token_type": "Bearer",
            "access_token": self._access.seal(access, now + lifetime),
            "expires_in": lifetime,
            "refresh_token": self._refresh.seal(
                [grant_id, generation], grant_expires, client_id
            ),
            "scope": " ".join(scopes),
        }

    def open_access(self, token: str) -> tuple[Access, float] | None:
        """What it says and when it ends, if it is ours and in date."""
        opened = self._access.open(token)
        if opened is None:
            return None
        payload, expires = opened
        return msgspec.convert(payload, Access), expires

    def open_refresh(self, token: str, client_id: str) -> tuple[str, int] | None:
        """Its grant and generation, if it is ours, in date, and this client's."""
        opened = self._refresh.open(token, client_id)
        if opened is None:
            return None
        (grant_id, generation), _ = opened
        return grant_id, generation
