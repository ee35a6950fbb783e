"""What a token's claims say: whether it is an access token for us, and its scopes."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

CLOCK_SKEW = 30

# The claims that hold what the client asked for, as words in one string or a list.
SCOPE_CLAIMS = frozenset({"scope", "scp"})

_ACCESS_TOKEN_TYPES = ("jwt", "at+jwt")
_MARKS_OF_OTHER_TOKENS = {
    "events": "it is a logout or security-event token",
    "cnf": "it is bound to its sender, whom this server cannot check",
    "at_hash": "it is an ID token",
    "c_hash": "it is an ID token",
}
# Cognito states a token's kind in `token_use`, Keycloak in `typ`, and introspection
# in `token_type`. `nonce` is no mark: Keycloak's access tokens have carried it.
_KIND_CLAIMS = ("token_use", "typ", "token_type")
_OTHER_KINDS = ("id", "refresh", "offline", "logout", "dpop")

Claims = Mapping[str, Any]


class Invalid(Exception):
    """The token is refused. The text says why, and quotes nothing of the token."""


def type_in(header: Claims) -> str:
    """The kind of token that a JWT's header says it is, in its shortest spelling."""
    return str(header.get("typ", "jwt")).lower().removeprefix("application/")


def check_type(header: Claims) -> None:
    """Raise `Invalid` if a JWT's header calls it anything but an access token."""
    if type_in(header) not in _ACCESS_TOKEN_TYPES:
        raise Invalid("its header's typ is not that of an access token")


def check_kind(claims: Claims) -> None:
    """Raise `Invalid` unless the claims could be those of a bearer access token."""
    for mark, reason in _MARKS_OF_OTHER_TOKENS.items():
        if mark in claims:
            raise Invalid(reason)
    for name in _KIND_CLAIMS:
        if str(claims.get(name)).lower().removesuffix("_token") in _OTHER_KINDS:
            raise Invalid(f"its {name} is not that of a bearer access token")


def check_audience(claims: Claims, audience: str, client_ids: Collection[str]) -> None:
    """Raise `Invalid` unless the token was granted for use at this server."""
    if client_ids:
        if claims.get("token_use") != "access":
            raise Invalid("its token_use is not 'access'")
        if str(claims.get("client_id")) not in client_ids:
            raise Invalid("it was granted to another client")
        if "aud" not in claims:
            return
    if not names_audience(claims, audience):
        raise Invalid("it is for another audience")
    # ID tokens are addressed to a client id too, and may differ in nothing else.
    is_client_id = ":" not in audience
    if is_client_id and not _grants_access(claims):
        raise Invalid("it has no scope, scp, or roles with azp, as in an ID token")


def names_audience(claims: Claims, audience: str) -> bool:
    """Whether `aud` is or lists it. URL libraries add a slash to a bare host."""
    named = claims.get("aud")
    if not isinstance(named, list):
        named = [named]
    bare = audience.removesuffix("/")
    return bare in named or bare + "/" in named


def listed_in(claims: Claims, name: str) -> list[str]:
    """The names that a claim holds. Only a string of scopes is split into words.

    Providers write a lone group or role as a string, and its name may have spaces.
    """
    stated = look_up(claims, name)
    if isinstance(stated, str):
        return stated.split() if name in SCOPE_CLAIMS else [stated]
    if isinstance(stated, list):
        return [one for one in stated if isinstance(one, str)]
    return []


def lacks_groups(claims: Claims) -> bool:
    """Whether Entra has left `groups` out, as it does for someone in over 200."""
    return look_up(claims, "_claim_names.groups") is not None


def look_up(claims: Claims, name: str) -> Any:
    """The claim of this name, or else at this dotted path: `realm_access.roles`."""
    if name in claims:
        return claims[name]
    outer, dot, inner = name.partition(".")
    if dot and isinstance(claims.get(outer), Mapping):
        return look_up(claims[outer], inner)
    return None


def with_implied(
    scopes: Iterable[str], implies: Mapping[str, Collection[str]]
) -> set[str]:
    """The scopes, and all that they include at any depth."""
    pending = list(scopes)
    granted: set[str] = set()
    while pending:
        scope = pending.pop()
        if scope not in granted:
            granted.add(scope)
            pending += implies.get(scope, ())
    return granted


def _grants_access(claims: Claims) -> bool:
    if "scp" in claims or "scope" in claims:
        return True
    # Entra's ID tokens can have roles, but do not name the party that asked.
    return "roles" in claims and "azp" in claims
