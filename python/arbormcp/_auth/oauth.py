"""An OAuth 2.1 resource server: accepts the access tokens of one issuer."""

import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, final

from msgspec.structs import replace

from arbormcp._log.logger import get_logger
from arbormcp._oauth.requests import tls_context
from arbormcp._wire.errors import FORBIDDEN, Refusal, StartupError
from arbormcp._wire.messages import Json
from arbormcp._wire.principal import Principal, scope_set

from .bearer import (
    CallHook,
    ProtectedResource,
    TokenCache,
    bearer_token,
    fingerprint,
    require_oauth_extra,
)
from .claims import (
    CLOCK_SKEW,
    SCOPE_CLAIMS,
    Claims,
    Invalid,
    check_audience,
    check_kind,
    check_type,
    lacks_groups,
    listed_in,
    with_implied,
)
from .introspection import REMEMBER_FOR, Introspection
from .issuer import Issuer, JWTVerifier, parse_jwt
from .keys import Verifier
from .urls import is_secure, web_address

# For a stream opened with an opaque token whose issuer gives it no end.
ASSUMED_LIFETIME = 600.0

Scopes = Collection[str] | None
Grants = Callable[[Mapping[str, Any]], Awaitable[Scopes] | Scopes]

log = get_logger("arbormcp.auth")


@final
class OAuth(ProtectedResource):
    """Accepts the access tokens that `issuer` grants for `audience`.

    The principal's id is `<issuer>#<sub>`, and its `claims` are the token's. Raises
    `StartupError` for unsafe or conflicting options, or without the `oauth` extra.

    Args:
        issuer: The authorization server, spelled exactly as in its tokens' `iss`.
        audience: What a token's `aud` must name: normally this server's public URL.
        scopes: What every token must have.
        implies: The scopes that a scope includes, as in `{"write": ["read"]}`.
        resource: This server's public URL, if `audience` is something else.
        advertise: The scopes that clients are told to ask for at first, besides
            `scopes`. By default, all that the server's definitions declare, or none
            with `grants`.
        grants: Where a caller's scopes come from, in place of `scope` and `scp`: the
            names of claims that list them, such as `roles`, or a function from the
            claims to them. `implies` applies after.
        scope_prefix: What the issuer puts before a scope's name. It is added for
            clients, and taken off the scopes in tokens.
        tenants: The ids of the tenants that may come in, for an issuer of many.
        client_ids: For Cognito, the clients whose tokens are accepted with no `aud`.
        jwks_uri: Where the issuer's keys are, if it has no metadata that says so.
        introspect: The id and secret with which to ask the issuer about opaque tokens.
        verify: An authenticator of your own, from a request's headers to a `Principal`
            or None, to use in place of the checks on tokens.
    """

    def __init__(
        self,
        issuer: str,
        audience: str,
        *,
        scopes: Collection[str] = (),
        implies: Mapping[str, Collection[str]] | None = None,
        resource: str | None = None,
        advertise: Collection[str] | None = None,
        grants: Grants | Collection[str] = (),
        scope_prefix: str = "",
        tenants: Collection[str] = (),
        client_ids: Collection[str] = (),
        jwks_uri: str | None = None,
        introspect: tuple[str, str] | None = None,
        verify: Verifier | None = None,
    ) -> None:
        self._issuer = Issuer(
            issuer.strip(), tenants, "MCP_OAUTH_ISSUER", "MCP_OAUTH_TENANTS"
        )
        self._audience = audience.strip()
        resource = (resource or audience).strip()
        if not self._audience or web_address(resource) is None:
            raise StartupError(
                "The OAuth audience (MCP_OAUTH_AUDIENCE) must be this server's URL, "
                "such as https://mcp.example.com/mcp. For any other audience, give "
                "the URL as resource= (MCP_OAUTH_RESOURCE)."
            )
        super().__init__(
            resource,
            scopes=scopes,
            advertise=advertise,
            scope_prefix=_separated(scope_prefix.strip()),
        )
        self._implies = {
            scope: scope_set(included) for scope, included in (implies or {}).items()
        }
        self._grants = grants if callable(grants) else scope_set(grants)
        # Whether what the client asked for counts. Some issuers put any scope that is
        # asked for in the token, so where roles decide, it must not.
        self._goes_by_scopes = verify is not None or not grants
        if not callable(self._grants) and self._grants & SCOPE_CLAIMS:
            self._goes_by_scopes = True
        self._warned_of_groups = False
        self._client_ids = scope_set(client_ids)
        self._verify = verify
        if verify is None:
            self._prepare_checks(jwks_uri, introspect)
        elif not callable(verify):
            raise StartupError("verify= takes a function from headers to a Principal.")
        elif tenants or client_ids or jwks_uri or introspect:
            raise StartupError(
                "verify= replaces the checks that tenants=, client_ids=, jwks_uri= "
                "and introspect= belong to. Give one or the other."
            )

    def __repr__(self) -> str:
        return f"OAuth({self._issuer.url!r}, {self._audience!r})"

    def _prepare_checks(
        self, jwks_uri: str | None, introspect: tuple[str, str] | None
    ) -> None:
        require_oauth_extra("OAuth")
        tls_context()
        if jwks_uri is not None:
            jwks_uri = jwks_uri.strip()
            if not is_secure(jwks_uri):
                raise StartupError(
                    "jwks_uri= (MCP_OAUTH_JWKS_URI) must be an https:// URL."
                )
        self._jwts = JWTVerifier(self._issuer, jwks_uri)
        self._introspected = TokenCache()
        self._introspection: Introspection | None = None
        if introspect is not None:
            self._introspection = Introspection(self._issuer, introspect)

    def _authorization_server(self, root_path: str) -> str:
        return self._issuer.url

    def _scopes_to_request(self, scopes: Collection[str]) -> list[str]:
        if self._goes_by_scopes:
            return super()._scopes_to_request(scopes)
        # Asking would gain nothing, and an issuer refuses scopes that it does not know.
        return sorted(map(self._prefixed, self._advertise or ()))

    def _remembers(self) -> bool:
        return self._verify is None

    def _recall(self, digest: bytes) -> Principal | None:
        principal = self._remembered(digest)
        if principal is not None and self._scopes.issubset(principal.scopes):
            return principal
        return None

    def _remembered(self, digest: bytes) -> Principal | None:
        keys = self._jwts.keys
        principal = keys.verified.recall(digest)
        if principal is not None and keys.fresh:
            return principal
        return self._introspected.recall(digest)

    async def _authenticate(
        self, headers: Mapping[str, str], call: CallHook
    ) -> Principal | None:
        if self._verify is None:
            principal = await self._by_token(headers, call)
        else:
            principal = await self._by_function(self._verify, headers, call)
        if principal is None or principal.unrestricted:
            return principal
        missing = " ".join(sorted(self._scopes.difference(principal.scopes)))
        if missing:
            details = {"requiredScopes": sorted(self._scopes)}
            raise Refusal(FORBIDDEN, f"The token lacks the scopes: {missing}.", details)
        return principal

    async def _by_function(
        self, verify: Verifier, headers: Mapping[str, str], call: CallHook
    ) -> Principal | None:
        principal = await call(verify, headers)
        if principal is None:
            return None
        if not isinstance(principal, Principal):
            kind = type(principal).__name__
            raise TypeError(f"verify= returned a {kind}, not a Principal")
        scopes = await self._granted(principal.scopes, principal.claims, call)
        return replace(principal, scopes=frozenset(scopes))

    async def _by_token(
        self, headers: Mapping[str, str], call: CallHook
    ) -> Principal | None:
        token = bearer_token(headers)
        if token is None:
            return None
        digest = fingerprint(token.encode())
        principal = self._remembered(digest)
        if principal is not None:
            return principal
        try:
            claims, cache, until = await self._checked(token)
            check_kind(claims)
            check_audience(claims, self._audience, self._client_ids)
        except Invalid as error:
            log.debug("Refused a token", reason=str(error))
            return None
        stated = []
        if self._goes_by_scopes:
            stated = [one for name in SCOPE_CLAIMS for one in listed_in(claims, name)]
        principal = Principal(
            self._issuer.subject_id(claims),
            await self._granted(stated, claims, call),
            claims,
            expires=float(claims.get("exp", time.time() + ASSUMED_LIFETIME)),
        )
        cache.remember(digest, principal, until)
        return principal

    async def _checked(self, token: str) -> tuple[Json, TokenCache, float]:
        """The claims that the issuer stands by, and where and how long to keep them."""
        parsed = parse_jwt(token)
        if parsed is not None:
            check_type(parsed.header)
            await self._jwts.verify(parsed)
            until = float(parsed.claims["exp"]) + CLOCK_SKEW
            return parsed.claims, self._jwts.keys.verified, until
        if self._introspection is None:
            raise Invalid("it is no JWT, and introspect= is not set")
        claims = await self._introspection.claims(token)
        until = time.time() + REMEMBER_FOR
        return claims, self._introspected, min(until, claims.get("exp", until))

    async def _granted(
        self, stated: Collection[str], claims: Claims, call: CallHook
    ) -> set[str]:
        if callable(self._grants):
            given = await call(self._grants, claims) or ()
            # A string is one role, as in a claim.
            added = {given} if isinstance(given, str) else set(given)
        else:
            names = self._grants - SCOPE_CLAIMS
            added = {one for name in names for one in listed_in(claims, name)}
        if self._grants and lacks_groups(claims) and not self._warned_of_groups:
            self._warned_of_groups = True
            log.warning(
                "Entra left the groups out of a token, since there are over 200. Have "
                "it list only the groups assigned to the application, or use app roles"
            )
        bare = {scope.removeprefix(self._scope_prefix) for scope in stated}
        return with_implied(bare | added, self._implies)


def _separated(prefix: str) -> str:
    """Entra shows an Application ID URI without the slash that ends it in a scope."""
    if "://" in prefix and prefix[-1].isalnum():
        return prefix + "/"
    return prefix
