"""Keeps sign-in records in the store, each encrypted and tied to its name."""

import os
from collections.abc import Sequence
from hashlib import sha256
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from arbormcp._store.store import FORMAT, Store, read_record

T = TypeVar("T")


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
