"""Requests in which a client authenticates itself: for tokens, and to revoke them."""

import time
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import TypeVar
from urllib.parse import quote

from msgspec import Struct

from .requests import TIMEOUT, fetch

T = TypeVar("T")

# Ways for a client to authenticate (RFC 7591, 2).
PUBLIC = "none"
SECRET_BASIC = "client_secret_basic"
SECRET_POST = "client_secret_post"
PRIVATE_KEY_JWT = "private_key_jwt"

CLIENT_ASSERTION_TYPE = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
JWT_BEARER_GRANT = "urn:ietf:params:oauth:grant-type:jwt-bearer"


class ClientIdentity(Struct, frozen=True, omit_defaults=True):
    """A client, as one authorization server knows it. The token file stores it."""

    client_id: str
    client_secret: str | None = None
    token_endpoint_auth_method: str | None = None

    def __repr__(self) -> str:
        return f"<ClientIdentity {self.client_id}>"


class Tokens(Struct, frozen=True):
    """A token endpoint's answer (RFC 6749, 5.1)."""

    access_token: str
    token_type: str | None = None
    refresh_token: str | None = None
    id_token: str | None = None
    issued_token_type: str | None = None  # of a token exchange (RFC 8693)
    scope: str | list[str] | None = None
    expires_in: float | str | None = None  # Some send the number as text.

    def __repr__(self) -> str:
        return "<Tokens>"

    def expiry(self) -> float | None:
        """The Unix time at which the access token ends, if the answer says."""
        with suppress(ValueError):
            if lifetime := float(self.expires_in or 0):
                return time.time() + lifetime
        return None


async def post_as(
    client: ClientIdentity,
    endpoint: str,
    form: Mapping[str, str],
    shape: type[T],
    *,
    timeout: float = TIMEOUT,
) -> T:
    """Post a form with the client's credentials. Raises `Unavailable` or `Refused`."""
    form, headers = dict(form), {}
    method, secret = client.token_endpoint_auth_method, client.client_secret
    if method == SECRET_BASIC and secret is not None:
        headers["authorization"] = basic_authorization(client.client_id, secret)
    else:
        form["client_id"] = client.client_id
    if method == SECRET_POST and secret is not None:
        form["client_secret"] = secret
    return await fetch(
        endpoint, shape, method="POST", headers=headers, form=form, timeout=timeout
    )


def revocation_form(access_token: str, refresh_token: str | None) -> dict[str, str]:
    """By RFC 7009. Revoking the refresh token ends its access tokens too."""
    if refresh_token is None:
        return {"token": access_token, "token_type_hint": "access_token"}
    return {"token": refresh_token, "token_type_hint": "refresh_token"}


def basic_authorization(client_id: str, secret: str) -> str:
    """The header value by which an OAuth client names itself (RFC 6749, 2.3.1)."""
    pair = f"{quote(client_id, safe='')}:{quote(secret, safe='')}"
    return "Basic " + b64encode(pair.encode()).decode()


def pkce_challenge(verifier: str) -> str:
    """The `code_challenge` of a `code_verifier`, by the method S256 (RFC 7636)."""
    return urlsafe_b64encode(sha256(verifier.encode()).digest()).rstrip(b"=").decode()
