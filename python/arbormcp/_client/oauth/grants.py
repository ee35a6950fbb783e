"""Grants, and the requests to an authorization server that yield and end them."""

import secrets
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Self, TypeVar

import httpx
from msgspec import Struct
from msgspec.structs import replace

from arbormcp._client.errors import SignInFailed
from arbormcp._log.redaction import touch_secrets
from arbormcp._oauth.metadata import ServerMetadata
from arbormcp._oauth.requests import fetch
from arbormcp._oauth.token_endpoint import (
    CLIENT_ASSERTION_TYPE,
    PRIVATE_KEY_JWT,
    PUBLIC,
    SECRET_BASIC,
    SECRET_POST,
    ClientIdentity,
    Tokens,
    pkce_challenge,
    post_as,
    revocation_form,
)
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import missing_extra
from arbormcp._wire.principal import OFFLINE_ACCESS

from .discovery import (
    FETCH_SECONDS,
    Protection,
    RefusedByIssuer,
    check_url,
    explained,
    issuer_metadata,
    refusal,
    shown,
)

T = TypeVar("T")

# A token is renewed this long before its end, or at half of its life if that is later.
EARLY_SECONDS = 30.0
CLIENT_ASSERTION_SECONDS = 60

# How issuers that list `offline_access` refuse it to one client or person.
_OFFLINE_REFUSALS = ("invalid_scope", "not_allowed")


class Grant(Struct, frozen=True, omit_defaults=True):
    """The tokens for one server, and all that is needed to renew them.

    The token file stores it, so a field may be added with a default, and never changed.
    """

    issuer: str
    token_endpoint: str
    resource: str
    identity: ClientIdentity
    scopes: tuple[str, ...] = ()  # that were asked for
    access_token: str = ""
    refresh_token: str | None = None
    renew_at: float | None = None  # a Unix time
    granted: tuple[str, ...] | None = None  # the token's scopes, if the issuer said
    # Set if the client registered itself, for this redirect URI and for `scopes`.
    registered_redirect: str | None = None

    @classmethod
    def wanted(
        cls, protection: Protection, identity: ClientIdentity, scopes: tuple[str, ...]
    ) -> Self:
        """One that has no tokens yet."""
        issuer = protection.issuer
        endpoint = str(issuer.token_endpoint)
        return cls(issuer.issuer, endpoint, protection.resource, identity, scopes)

    def __repr__(self) -> str:
        return f"<Grant for {self.resource}>"

    @property
    def is_stale(self) -> bool:
        return self.renew_at is not None and time.time() >= self.renew_at

    @property
    def granted_scopes(self) -> tuple[str, ...]:
        return self.scopes if self.granted is None else self.granted

    def with_secret(self, secret: str | None) -> Self:
        """The same, with another secret for its client."""
        return replace(self, identity=replace(self.identity, client_secret=secret))

    def hide_secrets(self) -> None:
        values = (self.access_token, self.refresh_token, self.identity.client_secret)
        touch_secrets([secret for secret in values if secret])


class PrivateKey:
    """A client's key for `private_key_jwt` (RFC 7523). Raises `ValueError` if unfit."""

    def __init__(self, pem: str | bytes, key_id: str | None) -> None:
        try:
            import jwt
            from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
            from cryptography.hazmat.primitives.serialization import (
                load_pem_private_key,
            )
        except ImportError:
            raise ValueError(missing_extra("private_key=", "oauth")) from None
        try:
            key = load_pem_private_key(
                pem.encode() if isinstance(pem, str) else pem, password=None
            )
        except (ValueError, TypeError):
            raise ValueError(
                "`private_key=` takes the text of a PEM private key with no password."
            ) from None
        if isinstance(key, rsa.RSAPrivateKey):
            algorithm = "RS256"
        elif isinstance(key, ec.EllipticCurvePrivateKey):
            algorithm = f"ES{min(key.key_size, 512)}"
        elif isinstance(key, ed25519.Ed25519PrivateKey):
            algorithm = "EdDSA"
        else:
            raise ValueError("`private_key=` must be an RSA, ECDSA or Ed25519 key.")
        header = {"kid": key_id} if key_id else None
        self._sign = partial(
            jwt.encode, key=jwt.Key.load(key, algorithm), headers=header
        )

    def assertion(self, client_id: str, issuer: str) -> dict[str, str]:
        """The fields that authenticate one request.

        The audience is the issuer, which was checked, and not an endpoint that its
        metadata names, which could be another authorization server's.
        """
        now = int(time.time())
        claims = {"iss": client_id, "sub": client_id, "aud": issuer, "jti": random_id()}
        claims_with_dates = claims | {"iat": now, "exp": now + CLIENT_ASSERTION_SECONDS}
        return {
            "client_assertion_type": CLIENT_ASSERTION_TYPE,
            "client_assertion": self._sign(claims_with_dates),
        }


class CodeFlow(Struct, frozen=True):
    """One run of the authorization-code flow, with its PKCE verifier."""

    issuer: ServerMetadata
    wanted: Grant
    redirect_uri: str
    verifier: str

    @classmethod
    def begin(cls, issuer: ServerMetadata, wanted: Grant, redirect_uri: str) -> Self:
        return cls(issuer, wanted, redirect_uri, secrets.token_urlsafe(64))

    def __repr__(self) -> str:
        return f"<CodeFlow at {self.issuer.issuer}>"

    def authorization_url(self, state: str) -> str:
        """Where to send the person's browser."""
        query = {
            "response_type": "code",
            "client_id": self.wanted.identity.client_id,
            "redirect_uri": self.redirect_uri,
            "state": state,
            "code_challenge": pkce_challenge(self.verifier),
            "code_challenge_method": "S256",
            "resource": self.wanted.resource,
        }
        if self.wanted.scopes:
            query["scope"] = " ".join(self.wanted.scopes)
        if OFFLINE_ACCESS in self.wanted.scopes:
            query["prompt"] = "consent"  # OpenID Connect ignores the scope without it.
        endpoint = httpx.URL(str(self.issuer.authorization_endpoint))
        return str(endpoint.copy_merge_params(query))

    async def finish(
        self, fields: Mapping[str, str], key: PrivateKey | None = None
    ) -> Grant:
        """Trade the query that the browser came back with for tokens."""
        form = {
            "grant_type": "authorization_code",
            "code": self._code(fields),
            "code_verifier": self.verifier,
            "redirect_uri": self.redirect_uri,
        }
        return await redeem(self.wanted, form, key)

    def _code(self, fields: Mapping[str, str]) -> str:
        """Another issuer's code must not reach this one's token endpoint (RFC 9207)."""
        issuer = self.issuer
        if "iss" in fields and fields["iss"] != issuer.issuer:
            raise SignInFailed(
                f"The browser came back from {shown(fields['iss'])}, "
                f"and not from {shown(issuer.issuer)}."
            )
        if (
            "iss" not in fields
            and issuer.authorization_response_iss_parameter_supported
        ):
            raise SignInFailed("The browser came back without the name of its issuer.")
        if "error" in fields:
            description = fields.get("error_description")
            raise refusal("the sign-in", fields["error"], description)
        if not fields.get("code"):
            raise SignInFailed("The browser came back without a code.")
        return fields["code"]


def check_supports_code_flow(issuer: ServerMetadata) -> None:
    """Raises `SignInFailed` unless a person can sign in there as MCP requires."""
    name = shown(issuer.issuer)
    if issuer.authorization_endpoint is None:
        raise SignInFailed(f"{name} has no page for signing in.")
    if "S256" not in (issuer.code_challenge_methods_supported or ()):
        raise SignInFailed(f"{name} does not declare PKCE with S256, which MCP needs.")


def with_offline_access(
    scopes: tuple[str, ...], issuer: ServerMetadata
) -> tuple[str, ...]:
    """OpenID providers give a refresh token only for this scope."""
    others = tuple(scope for scope in scopes if scope != OFFLINE_ACCESS)
    if others and OFFLINE_ACCESS in (issuer.scopes_supported or ()):
        return (*others, OFFLINE_ACCESS)
    return scopes


def refuses_offline_access(
    error: RefusedByIssuer, asked: Sequence[str], chosen: Sequence[str] | None
) -> bool:
    """Whether to ask again without that scope, which the user had not `chosen`."""
    added = set(asked).difference(chosen or ())
    return OFFLINE_ACCESS in added and error.code in _OFFLINE_REFUSALS


def identity_at(
    issuer: ServerMetadata,
    client_id: str,
    secret: str | None,
    key: PrivateKey | None = None,
) -> ClientIdentity:
    """With a way to authenticate that the issuer takes."""
    if secret is None:
        return ClientIdentity(client_id, None, PRIVATE_KEY_JWT if key else PUBLIC)
    supported = issuer.token_endpoint_auth_methods_supported or [SECRET_BASIC]
    for method in (SECRET_BASIC, SECRET_POST, PUBLIC):
        if method in supported:
            return ClientIdentity(client_id, secret, method)
    raise SignInFailed(f"{shown(issuer.issuer)} takes no client secret.")


async def register(
    issuer: ServerMetadata,
    name: str,
    redirect_uri: str,
    scopes: Sequence[str],
    application_type: str = "native",
) -> ClientIdentity:
    """Dynamic client registration (RFC 7591)."""
    if issuer.registration_endpoint is None:
        raise SignInFailed(
            f"{shown(issuer.issuer)} does not register clients by itself. "
            "Register one there, and pass client_id=."
        )
    supported = issuer.token_endpoint_auth_methods_supported or [PUBLIC]
    methods = [one for one in (PUBLIC, SECRET_BASIC, SECRET_POST) if one in supported]
    description = {
        "client_name": name,
        "application_type": application_type,
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": next(iter(methods), PUBLIC),
    }
    if scopes:
        description["scope"] = " ".join(scopes)
    with explained("the registration"):
        given = await fetch(
            issuer.registration_endpoint,
            ClientIdentity,
            method="POST",
            json=description,
            timeout=FETCH_SECONDS,
        )
    if given.token_endpoint_auth_method is not None:
        return given
    return identity_at(issuer, given.client_id, given.client_secret)


async def redeem(
    grant: Grant, form: Mapping[str, str], key: PrivateKey | None = None
) -> Grant:
    """`grant` with new tokens. A refusal is `SignInFailed`; an outage is not."""
    form = {**form, "resource": grant.resource}
    with explained("the token request"):
        tokens = await _post(grant, key, grant.token_endpoint, form, Tokens)
    token = tokens.access_token
    if (tokens.token_type or "bearer").lower() != "bearer":
        raise SignInFailed(f"The token is of the type {shown(tokens.token_type)}.")
    if not (token and token.isascii() and token.isprintable()):
        raise SignInFailed("The token is not printable ASCII.")
    renew_at = tokens.expiry()
    if renew_at is not None:
        renew_at -= min(EARLY_SECONDS, (renew_at - time.time()) / 2)
    granted = tokens.scope.split() if isinstance(tokens.scope, str) else tokens.scope
    renewed = replace(
        grant,
        access_token=token,
        refresh_token=tokens.refresh_token or grant.refresh_token,
        renew_at=renew_at,
        granted=grant.granted if granted is None else tuple(granted),
    )
    renewed.hide_secrets()
    return renewed


async def refresh(grant: Grant, key: PrivateKey | None = None) -> Grant:
    """`grant` with new tokens, for its refresh token. That may then be spent."""
    form = {"grant_type": "refresh_token", "refresh_token": str(grant.refresh_token)}
    return await redeem(grant, form, key)


async def revoke(
    grant: Grant, server: httpx.URL, key: PrivateKey | None = None
) -> bool:
    """End a grant at its issuer (RFC 7009). False if the issuer offers no way to."""
    with explained("the revocation"):
        issuer = await issuer_metadata(grant.issuer, server)
        if issuer is None or issuer.revocation_endpoint is None:
            return False
        check_url(issuer.revocation_endpoint, server)
        form = revocation_form(grant.access_token, grant.refresh_token)
        await _post(grant, key, issuer.revocation_endpoint, form, bytes)
    return True


async def _post(
    grant: Grant,
    key: PrivateKey | None,
    endpoint: str,
    form: Mapping[str, str],
    shape: type[T],
) -> T:
    grant.hide_secrets()
    client = grant.identity
    if key is not None and client.token_endpoint_auth_method == PRIVATE_KEY_JWT:
        form = {**form, **key.assertion(client.client_id, grant.issuer)}
    return await post_as(client, endpoint, form, shape, timeout=FETCH_SECONDS)
