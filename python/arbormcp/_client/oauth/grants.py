"""Tokens, and the requests to an authorization server that yield them."""

import time
from base64 import b64encode
from collections.abc import Sequence
from typing import TypeVar
from urllib.parse import quote

import httpx
import msgspec
from msgspec import Struct

from arbormcp._client.errors import ConnectionFailed, SignInFailed
from arbormcp._log.redaction import redact, touch_secrets

from .discovery import Issuer, send, shown

T = TypeVar("T")

# A token is renewed this long before its end, or at half of its life if that is later.
EARLY_SECONDS = 30.0

_BASIC = "client_secret_basic"
_POST = "client_secret_post"


class Identity(Struct, frozen=True, omit_defaults=True):
    """This program, as one authorization server knows it."""

    client_id: str
    client_secret: str | None = None
    token_endpoint_auth_method: str | None = None

    def __repr__(self) -> str:
        return f"<Identity {self.client_id}>"


class Grant(Struct, frozen=True, omit_defaults=True):
    """The tokens for one server, and all that is needed to renew them.

    `scopes` are those that were asked for. `renew_at` is a Unix time.
    """

    issuer: str
    token_endpoint: str
    resource: str
    identity: Identity
    scopes: tuple[str, ...] = ()
    access_token: str = ""
    refresh_token: str | None = None
    renew_at: float | None = None

    def __repr__(self) -> str:
        return f"<Grant for {self.resource}>"

    @property
    def is_stale(self) -> bool:
        return self.renew_at is not None and time.time() >= self.renew_at

    def hide_secrets(self) -> None:
        secrets = (self.access_token, self.refresh_token, self.identity.client_secret)
        touch_secrets([secret for secret in secrets if secret])


class _Tokens(Struct):
    access_token: str
    token_type: str = "bearer"
    refresh_token: str | None = None
    expires_in: float | None = None


class _Refusal(Struct):
    error: str = ""
    error_description: str | None = None


def identity_at(
    issuer: Issuer, client_id: str, secret: str | None, method: str | None = None
) -> Identity:
    """With a way to present the secret that the issuer takes."""
    if secret is None or method is not None:
        return Identity(client_id, secret, method or "none")
    supported = issuer.token_endpoint_auth_methods_supported or [_BASIC]
    for method in (_BASIC, _POST, "none"):
        if method in supported:
            return Identity(client_id, secret, method)
    raise SignInFailed(f"{shown(issuer.issuer)} takes no client secret.")


async def register(
    issuer: Issuer, name: str, redirect_uri: str, scopes: Sequence[str]
) -> Identity:
    """Dynamic registration (RFC 7591)."""
    if issuer.registration_endpoint is None:
        raise SignInFailed(
            f"{shown(issuer.issuer)} does not register clients by itself. "
            "Register one there, and pass client_id=."
        )
    supported = issuer.token_endpoint_auth_methods_supported or ["none"]
    methods = [method for method in ("none", _BASIC, _POST) if method in supported]
    description = {
        "client_name": name,
        "application_type": "native",
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": next(iter(methods), "none"),
    }
    if scopes:
        description["scope"] = " ".join(scopes)
    request = httpx.Request("POST", issuer.registration_endpoint, json=description)
    given = _read(await send(request), Identity, "the registration")
    method = given.token_endpoint_auth_method
    return identity_at(issuer, given.client_id, given.client_secret, method)


async def redeem(grant: Grant, form: dict[str, str]) -> Grant:
    """`grant` with new tokens. A refusal is `SignInFailed`; an outage is not."""
    identity = grant.identity
    form = {**form, "resource": grant.resource}
    headers = {}
    method = identity.token_endpoint_auth_method
    if method == _BASIC and identity.client_secret is not None:
        user = quote(identity.client_id, safe="")
        password = quote(identity.client_secret, safe="")
        login = b64encode(f"{user}:{password}".encode()).decode()
        headers["authorization"] = f"Basic {login}"
    else:
        form["client_id"] = identity.client_id
    if method == _POST and identity.client_secret is not None:
        form["client_secret"] = identity.client_secret
    grant.hide_secrets()
    request = httpx.Request("POST", grant.token_endpoint, data=form, headers=headers)
    tokens = _read(await send(request), _Tokens, "the request for a token")
    token = tokens.access_token
    if tokens.token_type.lower() != "bearer":
        raise SignInFailed(f"The token is of the type {shown(tokens.token_type)}.")
    if not (token and token.isascii() and token.isprintable()):
        raise SignInFailed("The token is not printable ASCII.")
    renew_at = None
    if tokens.expires_in:
        early = min(EARLY_SECONDS, tokens.expires_in / 2)
        renew_at = time.time() + tokens.expires_in - early
    renewed = msgspec.structs.replace(
        grant,
        access_token=token,
        refresh_token=tokens.refresh_token or grant.refresh_token,
        renew_at=renew_at,
    )
    renewed.hide_secrets()
    return renewed


def refusal(what: str, error: str, description: str | None) -> SignInFailed:
    reason = ": ".join(filter(None, (error, description)))
    return SignInFailed(
        f"The authorization server refused {what}: {shown(redact(reason))}."
    )


def _read(response: httpx.Response, shape: type[T], what: str) -> T:
    status = response.status_code
    if status >= 500 or status == 429:
        raise ConnectionFailed(f"The authorization server answered {status} to {what}.")
    try:
        refused = msgspec.json.decode(response.content, type=_Refusal)
        if refused.error:  # Some send these with 200.
            raise refusal(what, refused.error, refused.error_description)
        if response.is_success:
            # Not strict, since some send `expires_in` as text.
            return msgspec.json.decode(response.content, type=shape, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    raise SignInFailed(
        f"The authorization server answered {what} with {status}, and not in OAuth."
    )
