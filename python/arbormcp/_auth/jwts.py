"""Checks that a JWT was signed by its issuer and is in date. Needs the oauth extra."""

import jwt
from msgspec import Struct

from arbormcp._log.logger import get_logger

from .bearer import Json
from .claims import CLOCK_SKEW, Invalid
from .issuer import Issuer
from .issuer_keys import IssuerKeys
from .outbound import unavailable

# Never HMAC: whoever has the public key could sign with it.
ALGORITHMS = (
    *("RS256", "RS384", "RS512"),
    *("PS256", "PS384", "PS512"),
    *("ES256", "ES384", "ES512"),
    "EdDSA",
)

log = get_logger("arbormcp.auth")


class Parsed(Struct, frozen=True):
    """A JWT, and what it says of itself."""

    token: str
    header: Json
    claims: Json


def parse(token: str) -> Parsed | None:
    """None if it is no JWT. Nothing is verified."""
    try:
        parts = jwt.decode_complete(token, options={"verify_signature": False})
    except jwt.PyJWTError:
        return None
    return Parsed(token, parts["header"], parts["payload"])


class JWTs:
    """The verifier of one issuer's JWTs. Whom they are for is its caller's concern."""

    def __init__(self, issuer: Issuer, jwks_uri: str | None = None) -> None:
        self.keys = IssuerKeys(issuer, jwks_uri)
        self._issuer = issuer
        self._warned = False

    async def verify(self, parsed: Parsed) -> None:
        """Raises `Invalid`, or a 503 `Refusal` if the keys cannot be had."""
        # Before any fetch, so that other issuers' tokens do not depend on this one.
        if not self._issuer.is_named_in(parsed.claims):
            self._warn_of_a_slash(str(parsed.claims.get("iss")))
            raise Invalid("it is from another issuer or tenant")
        if not parsed.claims.get("sub"):
            raise Invalid("it has no subject")
        if parsed.header.get("alg") not in ALGORITHMS:
            raise Invalid("its algorithm is not allowed")

        fetches_seen = self.keys.fetches_begun
        await self.keys.refresh_if_due()
        if self._is_signed(parsed):
            return
        # A token that names a known key and fails is far likelier forged than early.
        names_known_key = "kid" in parsed.header and self.keys.matching(parsed.header)
        await self.keys.catch_up(fetches_seen, patient=not names_known_key)
        if self._is_signed(parsed):
            return
        if not self.keys.reachable and not self.keys.matching(parsed.header):
            raise unavailable(
                "The token cannot be checked: its issuer's keys are unavailable."
            )
        raise Invalid("no key of its issuer signed it")

    def _is_signed(self, parsed: Parsed) -> bool:
        """Whether a known key signed it. Raises `Invalid` if it is out of date."""
        for key in self.keys.matching(parsed.header):
            if not self._issuer.may_sign(key, parsed.claims):
                continue
            try:
                jwt.decode(
                    parsed.token,
                    jwt.PyJWK(key, parsed.header["alg"]),
                    ALGORITHMS,
                    {
                        "require": ["exp"],
                        "verify_aud": False,
                        "enforce_minimum_key_length": True,
                    },
                    leeway=CLOCK_SKEW,
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError):
                continue
            except jwt.PyJWTError as error:  # its text can quote the token
                raise Invalid(type(error).__name__) from None
            return True
        return False

    def _warn_of_a_slash(self, named: str) -> None:
        """Once, since anyone can send such a token."""
        if self._warned or named == self._issuer.name:
            return
        if named.rstrip("/") == self._issuer.name.rstrip("/"):
            self._warned = True
            log.warning(
                "A token's issuer differs from %s by a trailing slash",
                self._issuer.variable,
            )
