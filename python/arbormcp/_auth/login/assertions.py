"""The signed JWTs that a client may bring to the token endpoint (RFC 7523).

A client assertion proves who the client is (`private_key_jwt`). An identity assertion
(ID-JAG) is a company's identity provider saying that a person may use this server
through that client. Each is taken once.
"""

import time
from collections.abc import Sequence

from arbormcp._auth.claims import CLOCK_SKEW, Invalid, names_audience, type_in
from arbormcp._auth.issuer import (
    Issuer,
    JWTVerifier,
    ParsedJWT,
    is_signed,
    keys_for,
    parse_jwt,
)
from arbormcp._store.store import MARKER, Store
from arbormcp._wire.messages import Json

from .records import Identity, hashed
from .web import TOKEN_PATH, is_same_resource

IDENTITY_ASSERTION_PROFILE = "urn:ietf:params:oauth:grant-profile:id-jag"
# An assertion is remembered until it expires, so that cannot be far off.
MAX_LIFETIME = 3600


class Assertions:
    """Its methods raise `Invalid`, or a 503 `Refusal` if keys or store are down."""

    def __init__(self, store: Store, resource: str, issuers: Sequence[Issuer]) -> None:
        self._store = store
        self._resource = resource
        self._trusted = [(issuer, JWTVerifier(issuer)) for issuer in issuers]
        self._started = int(time.time())

    @property
    def takes_identities(self) -> bool:
        return bool(self._trusted)

    async def check_client(
        self, parsed: ParsedJWT, client_id: str, keys: list[Json], base_url: str
    ) -> None:
        """Check that the holder of one of `keys` made it, for this request."""
        claims = parsed.claims
        if claims.get("iss") != client_id or claims.get("sub") != client_id:
            raise Invalid("its iss and sub must be the client's id")
        if not any(
            names_audience(claims, base_url + path) for path in ("", TOKEN_PATH)
        ):
            raise Invalid("it is for another audience")
        if not is_signed(parsed, keys_for(parsed.header, keys)):
            raise Invalid("no key of the client signed it")
        await self._use_up(claims)

    async def identity(self, text: str, client_id: str, base_url: str) -> Identity:
        """The person whom a trusted provider has let this client act for here."""
        parsed = parse_jwt(text)
        if parsed is None or type_in(parsed.header) != "oauth-id-jag+jwt":
            raise Invalid("it is no JWT of the type oauth-id-jag+jwt")
        claims = parsed.claims
        named = [one for one in self._trusted if one[0].is_named_in(claims)]
        if not named:
            raise Invalid("its issuer is not trusted here")
        issuer, verifier = named[0]
        await verifier.verify(parsed)
        # With a second audience, that one could bring it here.
        if not names_audience(claims, base_url) or len(_listed(claims["aud"])) > 1:
            raise Invalid(f"its aud must be {base_url}")
        resources = _listed(claims.get("resource", self._resource))
        if not any(is_same_resource(str(one), self._resource) for one in resources):
            raise Invalid(f"its resource must be {self._resource}")
        if claims.get("client_id") != client_id:
            raise Invalid("it was given to another client")
        if "cnf" in claims:
            raise Invalid("it is bound to its sender, whom this server cannot check")
        if "iat" not in claims:
            raise Invalid("it has no iat")
        await self._use_up(claims)
        return Identity(issuer.subject_id(claims), claims, access_token="")

    async def _use_up(self, claims: Json) -> None:
        """Last, once it is verified, so that nobody can use up another's."""
        if not claims.get("jti"):
            raise Invalid("it has no jti")
        lifetime = float(claims["exp"]) - time.time()
        if lifetime > MAX_LIFETIME + CLOCK_SKEW:
            raise Invalid("it lasts over an hour")
        # A store in memory has forgotten what was used before the restart.
        issued = float(claims.get("iat", self._started))
        if not self._store.shared and issued < self._started:
            raise Invalid("it was issued before this server started")
        name = f"login:used:{hashed(claims['iss'], claims['jti'])}"
        if not await self._store.add(name, MARKER, max(lifetime, 0) + 2 * CLOCK_SKEW):
            raise Invalid("it has been used")


def _listed(claim: object) -> list[object]:
    return claim if isinstance(claim, list) else [claim]
