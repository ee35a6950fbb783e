"""The formats of a sign-in: the records in the store, and the tokens that clients get.

They outlive a release, so a field may be added with a default, and never changed.
"""

import os
import time
from collections.abc import Sequence
from hashlib import sha256
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec import Struct

from arbormcp._auth.bearer import Json
from arbormcp._store.store import FORMAT, Store, read_record
from arbormcp._support.signing import Signer, random_id

ACCESS_LIFETIME = 600

T = TypeVar("T")


class AuthorizationRequest(Struct, frozen=True):
    """A client's request for access, once it has been checked."""

    client_id: str
    redirect_uri: str
    challenge: str
    scopes: list[str]  # none means all that the person has
    state: str = ""


class PendingSignIn(Struct, frozen=True):
    """The person has consented, and is away at the provider."""

    asked: AuthorizationRequest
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


class _Sealed(msgspec.Struct):
    """A record as it is stored. The format covers what is inside too."""

    format: int
    nonce: bytes
    data: bytes


class Vault:
    """The first key encrypts, and all decrypt.

    A record made under other keys, another `setting` or another name is as good as
    missing. Every method raises a `Refusal` if the store fails.
    """

    def __init__(self, store: Store, keys: Sequence[str], setting: list[str]) -> None:
        self.store = store
        purpose = msgspec.json.encode([FORMAT, "login records", *setting])
        self._ciphers = [
            AESGCM(HKDF(SHA256(), 32, None, purpose).derive(key.encode()))
            for key in keys
        ]

    async def put(self, name: str, record: object, ttl: float) -> None:
        await self.store.put(name, self._seal(name, record), ttl)

    async def replace(self, name: str, record: object, ttl: float) -> bool:
        return await self.store.replace(name, self._seal(name, record), ttl)

    async def get(self, name: str, shape: type[T]) -> T | None:
        return self._open(name, await self.store.get(name), shape)

    async def take(self, name: str, shape: type[T]) -> T | None:
        return self._open(name, await self.store.take(name), shape)

    def _seal(self, name: str, record: object) -> bytes:
        nonce = os.urandom(12)
        plain = msgspec.json.encode(record)
        data = self._ciphers[0].encrypt(nonce, plain, name.encode())
        return msgspec.json.encode(_Sealed(FORMAT, nonce, data))

    def _open(self, name: str, stored: bytes | None, shape: type[T]) -> T | None:
        if stored is None:
            return None
        sealed = read_record(stored, _Sealed)
        for cipher in self._ciphers:
            try:
                plain = cipher.decrypt(sealed.nonce, sealed.data, name.encode())
            except InvalidTag:
                continue
            return msgspec.json.decode(plain, type=shape)
        return None


def hashed(*secrets: str) -> str:
    """What stands for a secret in a record's name."""
    return sha256(msgspec.json.encode(secrets)).hexdigest()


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
