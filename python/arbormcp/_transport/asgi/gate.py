"""Decides who an HTTP request is from, and tells those it refuses what to do next."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from arbormcp._auth.bearer import Hosting, Json, ProtectedResource, fingerprint
from arbormcp._auth.environment import oauth_from_environment
from arbormcp._auth.hooks import Hooks
from arbormcp._auth.keys import APIKey, Verifier
from arbormcp._auth.oauth import OAuth
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import touch_secrets
from arbormcp._support.signing import random_id
from arbormcp._transport.config import HTTPConfig
from arbormcp._upstream.headers import secrets_in
from arbormcp._wire.errors import Refusal, StartupError
from arbormcp._wire.principal import Principal

from .exchange import Exchange, Fields, Rejection

SHORTEST_SOUND_KEY = 16

# What may stand between a header's quotation marks.
_QUOTABLE = " !#$%&'()*+,/:;<=>?@[]^`{|}"

log = get_logger("arbormcp.auth")


class Gate:
    """Raises `StartupError` if it has nothing to decide by, unless it is open."""

    _hosting: Hosting

    def __init__(self, config: HTTPConfig) -> None:
        self.open = config.auth_disabled
        given = _authenticators(config)
        if not given and not self.open:
            raise StartupError(
                "HTTP needs authentication. Set MCP_API_KEY to a secret that clients "
                "send as a bearer token, or MCP_OAUTH_ISSUER and MCP_OAUTH_AUDIENCE, "
                "or MCP_LOGIN_PROVIDER, or, behind a gateway, MCP_AUTH_DISABLED=true."
            )
        self._keys = _key_table([one for one in given if isinstance(one, APIKey)])
        self._others = [one for one in given if not isinstance(one, APIKey)]
        resources = [one for one in given if isinstance(one, ProtectedResource)]
        self.oauth = next(iter(resources), None)  # the one that clients are sent to
        # A token may skip the queue only if no function of the user's comes before
        # its authenticator, since that function could answer otherwise.
        self._remembering: list[ProtectedResource] = []
        for one in self._others:
            if not isinstance(one, ProtectedResource) or not one._remembers():
                break
            self._remembering.append(one)

    def start(self, hosting: Hosting) -> None:
        """Serve one run of a server, from now on."""
        self._hosting = hosting

    def by_key(self, exchange: Exchange) -> Principal | None:
        """Without waiting: the holder of an API key, or of a token seen before."""
        authorization = exchange.raw_headers.get(b"authorization", b"")
        if authorization[:7].lower() != b"bearer ":
            return None
        digest = fingerprint(authorization[7:].strip())
        principal = self._keys.get(digest)
        if principal is not None:
            return principal
        for resource in self._remembering:
            principal = resource._recall(digest)
            if principal is not None:
                return principal
        return None

    async def by_authenticator(self, exchange: Exchange, threads: Any) -> Principal:
        """Ask each authenticator in turn. Raises `Rejection` if all pass."""
        if getattr(self, "_threads", None) is not threads:
            self._threads, self._hooks = threads, Hooks(threads)
        headers = exchange.headers
        for authenticator in self._others:
            try:
                principal = await self._ask(authenticator, headers)
            except Refusal as refusal:
                advice = self.advice(refusal)
                raise Rejection(refusal.code, refusal.message, *advice) from None
            except Exception:
                raise _incident(headers) from None
            if principal is not None:
                return principal
        raise self._refusal(exchange)

    def metadata(self, root_path: str) -> Json | None:
        """The protected-resource metadata, if there is an issuer to name."""
        if self.oauth is None:
            return None
        return self.oauth._metadata(root_path, self._declared())

    def advice(self, refusal: Refusal, root_path: str = "") -> Fields:
        """The headers that tell a refused client what to do next."""
        details = refusal.data or {}
        if "requiredScopes" in details:
            needed = details["requiredScopes"]
            return [self._challenge(root_path, "insufficient_scope", needed)]
        if "retryAfter" in details:
            return [(b"retry-after", b"%d" % details["retryAfter"])]
        return []

    def _declared(self) -> Collection[str]:
        return ()

    async def _ask(
        self, authenticator: Verifier, headers: Mapping[str, str]
    ) -> Principal | None:
        call = self._hooks.call
        if isinstance(authenticator, ProtectedResource) and authenticator._is_stock():
            return await authenticator._authenticate(headers, call)
        principal = await call(authenticator, headers)
        if not isinstance(principal, Principal | None):
            kind = type(principal).__name__
            raise TypeError(f"An authenticator returned a {kind}, not a Principal")
        return principal

    def _refusal(self, exchange: Exchange) -> Rejection:
        root_path = ""
        scopes: Collection[str] = ()
        hint = "Send the credentials that this server's operator gave you."
        if self.oauth is not None:
            scopes = self.oauth._advertised(self._declared())
            issuer = self.oauth._authorization_server(root_path)
            hint = f"Send an access token from {issuer} in the Authorization header."
        elif self._keys:
            hint = (
                "Send the server's key (MCP_API_KEY) in the Authorization header, "
                "as a bearer token."
            )
        words = exchange.raw_headers.get(b"authorization", b"").split()
        if not words or words[0].lower() != b"bearer":
            status, error, problem = 401, "", "Authentication is required."
        elif len(words) != 2 and self.oauth is not None:
            status, error = 400, "invalid_request"
            problem = "The Authorization header is malformed."
        else:
            status, error, problem = 401, "invalid_token", "The token is not valid."
        challenge = self._challenge(root_path, error, scopes)
        return Rejection(status, f"{problem} {hint}", challenge)

    def _challenge(
        self, root_path: str, error: str, scopes: Collection[str]
    ) -> tuple[bytes, bytes]:
        """A `WWW-Authenticate` header, by RFC 6750 and RFC 9728."""
        details = {"realm": "mcp", "error": error, "scope": " ".join(sorted(scopes))}
        if self.oauth is not None:
            details["scope"] = " ".join(self.oauth._scopes_to_request(scopes))
            details["resource_metadata"] = self.oauth._metadata_url(root_path)
        text = ", ".join(
            f'{name}="{quote(value, _QUOTABLE)}"'
            for name, value in details.items()
            if value
        )
        return b"www-authenticate", f"Bearer {text}".encode()


def _authenticators(config: HTTPConfig) -> list[Any]:
    """Those given in code, and then those that the environment adds."""
    given: list[Any] = [config.auth]
    if isinstance(config.auth, Sequence):
        given = [*config.auth]
    if not all(isinstance(one, APIKey) or callable(one) for one in given):
        raise StartupError(
            "auth= takes APIKey, OAuth and Login objects, and functions from headers "
            "to a Principal."
        )
    if config.api_key is not None:
        given.append(APIKey("api-key", config.api_key))
    if config.auth_disabled:
        return given
    if not any(isinstance(one, OAuth) for one in given):
        given.append(oauth_from_environment())
    return [one for one in given if one is not None]


def _key_table(keys: Sequence[APIKey]) -> dict[bytes, Principal]:
    holders: dict[bytes, Principal] = {}
    for key in keys:
        principal = key._principal
        holder = holders.setdefault(fingerprint(key._key), principal)
        if holder != principal:
            raise StartupError(
                f"The API keys {holder.id!r} and {principal.id!r} have the same value."
            )
        if len(key._key) < SHORTEST_SOUND_KEY:
            log.warning(
                "The API key %r is short enough to guess. Give it %d random characters "
                "or more, as `openssl rand -hex 32` does",
                principal.id,
                SHORTEST_SOUND_KEY,
            )
    return holders


def _incident(headers: Mapping[str, str]) -> Rejection:
    """Log the exception being handled, and give the caller only its id."""
    touch_secrets(secrets_in(headers.items()))  # the exception may quote them
    incident = random_id(6)
    log.exception("Incident %s", incident)
    return Rejection(
        500, f"Authentication failed with an internal error (incident {incident})."
    )
