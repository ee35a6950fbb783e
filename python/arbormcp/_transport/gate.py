"""Decides who an HTTP request is from. With nothing to decide by, the server does not start."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._declare.definitions import is_async
from .._engine.signing import random_id
from .._protocol.errors import Refusal, StartupError
from .._protocol.principal import Principal
from .._settings import setting
from .._threads import Threads
from ..auth import APIKey, OAuth
from ..logging import get_logger
from .config import HTTPConfig
from .exchange import Exchange, Rejection

log = get_logger("arbormcp.auth")


class Gate:
    def __init__(self, config: HTTPConfig) -> None:
        given: list[Any] = [*config.auth] if isinstance(config.auth, Sequence) else [config.auth]
        if not all(isinstance(one, APIKey) or callable(one) for one in given):
            raise StartupError(
                "auth= takes APIKey and OAuth objects, and functions from headers to a Principal."
            )
        if config.api_key is not None:
            given.append(APIKey("api-key", config.api_key))
        self.open = config.auth_disabled
        self.oauth = next((one for one in given if isinstance(one, OAuth)), None)
        if self.oauth is None and not self.open and (from_environment := _oauth_from_environment()):
            self.oauth = from_environment
            given.append(from_environment)
        if not given and not self.open:
            raise StartupError(
                "HTTP needs authentication. Set MCP_API_KEY to a secret that clients send as a bearer token, "
                "or MCP_OAUTH_ISSUER and MCP_OAUTH_AUDIENCE, or, behind a gateway, MCP_AUTH_DISABLED=true."
            )
        self._keys = [one for one in given if isinstance(one, APIKey)]
        self._others = [one for one in given if not isinstance(one, APIKey)]

    def by_key(self, exchange: Exchange) -> Principal | None:
        scheme, _, token = exchange.raw_headers.get(b"authorization", b"").strip().partition(b" ")
        found = None
        if scheme.lower() == b"bearer":
            for key in self._keys:  # all of them, so that the time tells nothing
                found = key._identify(token.strip()) or found
        return found

    async def by_authenticator(self, exchange: Exchange, threads: Threads) -> Principal:
        for authenticate in self._others:
            ask = partial(authenticate, exchange.headers)
            try:
                principal = await (ask() if is_async(authenticate) else threads.run(ask))
                if not isinstance(principal, Principal | None):
                    raise TypeError(
                        f"An authenticator returned a {type(principal).__name__}, not a Principal"
                    )
            except Refusal:
                raise
            except Exception:
                incident = random_id(6)
                log.exception("Incident %s", incident)
                raise Rejection(
                    500, f"Authentication failed with an internal error (incident {incident})."
                ) from None
            if principal is not None:
                return principal
        raise self._refusal(exchange.raw_headers.get(b"authorization", b"").split())

    def challenge(self, error: str | None = None, scopes: Sequence[str] = ()) -> tuple[bytes, bytes]:
        """A `WWW-Authenticate` header, by RFC 6750 and RFC 9728."""
        if self.oauth is not None:
            scopes = sorted({*scopes, *self.oauth.scopes})
        details = {
            "realm": "mcp",
            "error": error,
            "scope": " ".join(scopes),
            "resource_metadata": self.oauth and self.oauth._metadata_url,
        }
        text = ", ".join(f'{name}="{value}"' for name, value in details.items() if value)
        return b"www-authenticate", f"Bearer {text}".encode()

    def check_scopes(self, principal: Principal) -> None:
        """The scopes that OAuth requires of every token."""
        if self.oauth is not None and (missing := self.oauth._missing_scopes(principal)):
            message = f"The token lacks the scopes: {' '.join(missing)} (MCP_OAUTH_SCOPES)."
            raise Rejection(403, message, self.challenge("insufficient_scope"))

    def _refusal(self, authorization: list[bytes]) -> Rejection:
        wanted = "an access token from MCP_OAUTH_ISSUER" if self.oauth else "the server's key (MCP_API_KEY)"
        hint = f"Send 'Authorization: Bearer' with {wanted}."
        if not authorization or authorization[0].lower() != b"bearer":
            return Rejection(401, f"Authentication is required. {hint}", self.challenge())
        if len(authorization) != 2 and self.oauth is not None:
            return Rejection(
                400, f"The Authorization header is malformed. {hint}", self.challenge("invalid_request")
            )
        return Rejection(401, f"The token is not valid. {hint}", self.challenge("invalid_token"))


def _oauth_from_environment() -> OAuth | None:
    issuer, audience, scopes = (
        setting(f"MCP_OAUTH_{name}", str, "") for name in ("ISSUER", "AUDIENCE", "SCOPES")
    )
    if not (issuer or audience or scopes):
        return None
    if not (issuer and audience):
        raise StartupError(
            "OAuth needs both MCP_OAUTH_ISSUER and MCP_OAUTH_AUDIENCE, the URL of this server."
        )
    return OAuth(issuer, audience, scopes=scopes.replace(",", " ").split())
