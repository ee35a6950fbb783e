"""The formats of a sign-in: the records in the store, and the tokens that clients get.

They outlive a release, so a field may be added with a default, and never changed.
"""

import os
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec import Struct

from arbormcp._store.store import FORMAT, Store, read_record
from arbormcp._support.signing import Signer, random_id
from arbormcp._wire.messages import Json

ACCESS_LIFETIME = 600
NEVER = 2**53  # the expiry of what is signed for good

_NONCE_BYTES = 12

T = TypeVar("T")


class AuthorizationRequest(Struct, frozen=True):
    """A client's request for access, once it has been checked."""

    client_id: str
    redirect_uri: str
    challenge: str
    scopes: list[str]  # none means all that the person has
    state: str = ""
    must_sign: bool = False  # The client authenticates with `private_key_jwt`.


class PendingSignIn(Struct, frozen=True, omit_defaults=True):
    """A person who is away at the provider, for a client's request or for a page."""

    asked: AuthorizationRequest | None
    verifier: str = ""
    nonce: str = ""
    page: str = ""  # the path and query to return to, if no client has asked
    offline: bool = True  # whether to ask for a refresh token that outlasts the session
    expires: float = NEVER

    @property
    def has_expired(self) -> bool:
        return time.time() >= self.expires


class Failure(Struct, frozen=True, omit_defaults=True):
    """Why a sign-in failed, on its way to the page that says so."""

    pending: PendingSignIn
    title: str
    code: str
    description: str
    is_of_the_account: bool = False  # so that another might do


class Visitor(Struct, frozen=True):
    """Who has signed in at a browser, in the cookie that opens their pages."""

    id: str
    account: str  # for people to read
    expires: float


class Identity(Struct, frozen=True):
    """Who the provider says that someone is, and the tokens that it gave for them."""

    id: str
    claims: Json
    access_token: str  # empty after an identity assertion
    refresh_token: str | None = None
    expires: float | None = None  # of the access token
    looked_up: list[str] = []  # the claims that were not in the ID token

    def __repr__(self) -> str:
        return f"Identity({self.id!r})"


class Grant(Struct, frozen=True):
    """A person's authorization of one client. Its tokens work while it is stored."""

    identity: Identity
    asked_scopes: list[str]
    scopes: list[str]
    expires: float
    generation: int = 0  # of the refresh token that is the current one
    rotated_at: float = 0
    must_sign: bool = False


class _Sealed(msgspec.Struct):
    """A record as it is stored. The format covers what is inside too."""

    format: int
    nonce: bytes
    data: bytes


class Vault:
    """Encrypts records, for the store or for a browser to carry.

    The first key encrypts, and all decrypt. A record made under other keys, another
    `setting` or another name is as good as missing. Every async method raises a
    `Refusal` if the store fails.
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

    def seal_text(self, name: str, record: object) -> str:
        """A record for a URL or a cookie. It opens only under the same `name`."""
        nonce, data = self._encrypt(name, record)
        return urlsafe_b64encode(nonce + data).rstrip(b"=").decode()

    def open_text(self, name: str, text: str, shape: type[T]) -> T | None:
        with suppress(ValueError):  # It may be anything.
            raw = urlsafe_b64decode(text + "==")
            return self._decrypt(name, raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], shape)
        return None

    def _seal(self, name: str, record: object) -> bytes:
        return msgspec.json.encode(_Sealed(FORMAT, *self._encrypt(name, record)))

    def _open(self, name: str, stored: bytes | None, shape: type[T]) -> T | None:
        if stored is None:
            return None
        sealed = read_record(stored, _Sealed)
        return self._decrypt(name, sealed.nonce, sealed.data, shape)

    def _encrypt(self, name: str, record: object) -> tuple[bytes, bytes]:
        nonce, plain = os.urandom(_NONCE_BYTES), msgspec.json.encode(record)
        return nonce, self._ciphers[0].encrypt(nonce, plain, name.encode())

    def _decrypt(
        self, name: str, nonce: bytes, data: bytes, shape: type[T]
    ) -> T | None:
        for cipher in self._ciphers:
            with suppress(InvalidTag):
                plain = cipher.decrypt(nonce, data, name.encode())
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


class TokenSigner:
    """Signs and opens the tokens that clients get, which are never stored.

    Each kind has a key of its own, derived for this one resource.
    """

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
        refresh = self._refresh.seal([grant_id, generation], grant_expires, client_id)
        answer = self.issue_access(grant_id, scopes, grant_expires)
        return answer | {"refresh_token": refresh}

    def issue_access(
        self, grant_id: str, scopes: list[str], grant_expires: float
    ) -> Json:
        """The same without a refresh token."""
        now = time.time()
        lifetime = min(ACCESS_LIFETIME, int(grant_expires - now))
        access = Access(self._resource, grant_id, scopes, random_id(8))
        return {
            "token_type": "Bearer",
            "access_token": self._access.seal(access, now + lifetime),
            "expires_in": lifetime,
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
