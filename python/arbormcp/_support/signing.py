"""Tamper-proof tokens, which let any worker continue what another began."""

import os
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from typing import Any

import msgspec

FORMAT = 1


class Signer:
    """The first key signs, and all verify.

    `bound` values are signed, but travel outside the token.
    """

    def __init__(self, keys: Sequence[str], server_name: str, purpose: str) -> None:
        self._keys = keys
        self._purpose = msgspec.json.encode([FORMAT, purpose, server_name])
        self._derived: list[bytes] = []

    def seal(self, payload: Any, expires: float, *bound: Any) -> str:
        body = _text(msgspec.json.encode([expires, payload]))
        return (body + b"." + self._signatures(body, bound)[0]).decode()

    def open(self, token: str, *bound: Any) -> tuple[Any, float] | None:
        """The payload and its expiry. None if altered, expired or bound otherwise."""
        from hmac import compare_digest

        body, _, signature = token.encode(errors="replace").partition(b".")
        valid = self._signatures(body, bound)
        if not any(compare_digest(signature, one) for one in valid):
            return None
        expires, payload = msgspec.json.decode(urlsafe_b64decode(body + b"=="))
        if time.time() >= expires:
            return None
        return payload, expires

    def _signatures(self, body: bytes, bound: tuple[Any, ...]) -> list[bytes]:
        import hmac  # here, because most stdio servers never sign anything

        if not self._derived:
            self._derived = [
                hmac.digest(key.encode(), self._purpose, "sha256") for key in self._keys
            ]
        signed = msgspec.json.encode(bound) + body
        return [_text(hmac.digest(key, signed, "sha256")) for key in self._derived]


def digest(value: Any) -> str:
    """The same for equal JSON values, whatever the order of their keys."""
    from hashlib import sha256

    return sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


def random_id(size: int = 16) -> str:
    return os.urandom(size).hex()


def _text(raw: bytes) -> bytes:
    return urlsafe_b64encode(raw).rstrip(b"=")
