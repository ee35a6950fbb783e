"""Decides who an HTTP request is from. With nothing to decide by, the server does not start."""

from collections.abc import Sequence
from functools import partial
from hmac import compare_digest
from inspect import isawaitable
from typing import Any
from urllib.parse import quote

from arbormcp._auth.keys import APIKey
from arbormcp._auth.oauth import OAuth
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import touch_secrets
from arbormcp._support.callables import is_async
from arbormcp._support.settings import setting
from arbormcp._support.signing import random_id
from arbormcp._threads.pool import Threads
from arbormcp._transport.config import HTTPConfig
from arbormcp._upstream.headers import secrets_in
from arbormcp._wire.errors import Refusal, StartupError
from arbormcp._wire.principal import Principal

from .exchange import Exchange, Fields, Rejection

# What may stand between a header's quotation marks.
_QUOTABLE = " !#$%&'()*+,/:;<=>?@[]^`{|}"

log = get_logger("arbormcp.auth")


class Gate:
    def __init__(self, config: HTTPConfig) -> None:
        given: list[Any] = (
            [*config.auth] if isinstance(config.auth, Sequence) else [config.auth]
        )
        if not all(isinstance(one, APIKey) or callable(one) for one in given):
            raise StartupError(
                "auth= takes APIKey and OAuth objects, and functions from headers to a Principal."
            )
        if config.api_key is not None:
            given.append(APIKey("api-key", config.api_key))
        self.open = config.auth_disabled
        self.oauth = next((one for one in given if isinstance(one, OAuth)), None)
        if (
            self.oauth is None
            and not self.open
            and (from_environment := _oauth_from_environment())
        ):
            self.oauth = from_environment
            given.append(from_environment)
        if not given and not self.open:
            raise StartupError(
                "HTTP needs authentication. Set MCP_API_KEY to a secret that clients send as a bearer token, "
                "or MCP_OAUTH_ISSUER and MCP_OAUTH_AUDIENCE, or, behind a gateway, MCP_AUTH_DISABLED=true."
            )
        self._keys = [
            (one._key, one._principal) for one in given if isinstance(one, APIKey)
        ]
        self._others = [one for one in given if not isinstance(one, APIKey)]
        holders: dict[bytes, Principal] = {}
        for key, principal in self._keys:
            if (other := holders.setdefault(key, principal)) != principal:
                raise StartupError(
                    f"The API keys {other.id!r} and {principal.id!r} have the same value."
                )

    def by_key(self, exchange: Exchange) -> Principal | None:
        authorization = exchange.raw_headers.get(b"authorization", b"")
        if authorization[:7].lower() == b"bearer ":
            token = authorization[7:].strip()
            for key, principal in self._keys:
                if compare_digest(token, key):
                    return principal
        return None

    async def by_authenticator(self, exchange: Exchange, threads: Threads) -> Principal:
        headers = exchange.headers
        for authenticate in self._others:
            try:
                ask = partial(authenticate, headers)
                answer = ask() if is_async(authenticate) else await threads.run(ask)
                principal = await answer if isawaitable(answer) else answer
                if not isinstance(principal, Principal | None):
                    raise TypeError(
                        f"An authenticator returned a {type(principal).__name__}, not a Principal"
                    )
            except Refusal as refusal:
                raise Rejection(
                    refusal.code, refusal.message, *self.advice(refusal)
                ) from None
            except Exception:
                touch_secrets(
                    secrets_in(headers.items())
                )  # the exception may quote them
                incident = random_id(6)
                log.exception("Incident %s", incident)
                message = f"Authentication failed with an internal error (incident {incident})."
                raise Rejection(500, message) from None
            if principal is not None:
                return principal
        raise self._refusal(exchange.raw_headers.get(b"authorization", b"").split())

    def advice(self, refusal: Refusal) -> Fields:
        """The headers that tell a refused client what to do next."""
        details = refusal.data or {}
        if "requiredScopes" in details:
            return [self.challenge("insufficient_scope", details["requiredScopes"])]
        return (
            [(b"retry-after", b"%d" % details["retryAfter"])]
            if "retryAfter" in details
            else []
        )

    def challenge(
        self, error: str | None = None, scopes: Sequence[str] = ()
    ) -> tuple[bytes, bytes]:
        """A `WWW-Authenticate` header, by RFC 6750 and RFC 9728."""
        details = {
            "realm": "mcp",
            "error": error,
            "scope": " ".join(
                sorted({*scopes, *(self.oauth._scopes if self.oauth else ())})
            ),
            "resource_metadata": self.oauth._metadata_url if self.oauth else None,
        }
        text = ", ".join(
            f'{name}="{quote(value, _QUOTABLE)}"'
            for name, value in details.items()
            if value
        )
        return b"www-authenticate", f"Bearer {text}".encode()

    def _refusal(self, authorization: list[bytes]) -> Rejection:
        hint = "Send the credentials that this server's operator gave you."
        if self.oauth is not None:
            hint = f"Send an access token from {self.oauth._issuer} in the Authorization header."
        elif self._keys:
            hint = "Send the server's key (MCP_API_KEY) in the Authorization header, as a bearer token."
        if not authorization or authorization[0].lower() != b"bearer":
            return Rejection(
                401, f"Authentication is required. {hint}", self.challenge()
            )
        if len(authorization) != 2 and self.oauth is not None:
            return Rejection(
                400,
                f"The Authorization header is malformed. {hint}",
                self.challenge("invalid_request"),
            )
        return Rejection(
            401, f"The token is not valid. {hint}", self.challenge("invalid_token")
        )


def _oauth_from_environment() -> OAuth | None:
    issuer, audience, scopes = (
        setting(f"MCP_OAUTH_{name}", str, "")
        for name in ("ISSUER", "AUDIENCE", "SCOPES")
    )
    if not (issuer or audience or scopes):
        return None
    if not (issuer and audience):
        raise StartupError(
            "OAuth needs both MCP_OAUTH_ISSUER and MCP_OAUTH_AUDIENCE, the URL of this server."
        )
    return OAuth(issuer, audience, scopes=scopes.replace(",", " ").split())
