"""A token issuer that the operator has named: its metadata, its keys and its JWTs.

PyJWT belongs to the oauth extra, so it is imported only where a JWT is read.
"""

import math
import re
import time
from collections.abc import Collection, Iterable
from typing import Annotated

import anyio
from msgspec import Meta, Struct

from arbormcp._log.logger import get_logger
from arbormcp._oauth.metadata import ServerMetadata, first_document, metadata_urls
from arbormcp._oauth.requests import fetch
from arbormcp._wire.errors import Error, StartupError
from arbormcp._wire.messages import Json, quoted
from arbormcp._wire.principal import scope_set

from .bearer import TokenCache, unavailable
from .claims import CLOCK_SKEW, Invalid
from .urls import is_secure

# Entra has one address for all tenants, and writes this in place of a tenant's id.
TENANT = "{tenantid}"
_ALL_TENANTS = re.compile(r"(?<=[^/]/)(common|organizations|\{tenantid\})(?=/|$)")

REFRESH_AFTER = 300.0
TRUST_FOR = 3_600.0  # while the issuer cannot be reached
# After a fetch that failed or that a token provoked, since anyone can send a token.
FETCH_PAUSE = 5.0
FETCH_TIMEOUT = 5.0
MAX_WAITING = 10_000

# Never HMAC: whoever has the public key could sign with it.
ALGORITHMS = (
    *("RS256", "RS384", "RS512"),
    *("PS256", "PS384", "PS512"),
    *("ES256", "ES384", "ES512"),
    "EdDSA",
)

log = get_logger("arbormcp.auth")


class Issuer:
    """An issuer's URL and tenants. The two variables name its settings in messages.

    Raises `StartupError` for a URL that is unsafe, or does not go with `tenants`.
    """

    def __init__(
        self, url: str, tenants: Collection[str], variable: str, tenants_variable: str
    ) -> None:
        self.variable = variable
        self._tenants = {tenant.strip().lower() for tenant in scope_set(tenants)}
        if not is_secure(url) or "?" in url:
            raise StartupError(
                f"The issuer ({variable}) must be an https:// URL with no query, "
                "fragment or password. http:// is only for loopback."
            )
        template = _ALL_TENANTS.sub(TENANT, url, count=1)
        if self._tenants and TENANT not in template:
            raise StartupError(
                f"tenants= ({tenants_variable}) is for an issuer of many tenants, such "
                "as https://login.microsoftonline.com/organizations/v2.0."
            )
        is_entra = "//login.microsoftonline." in url
        if is_entra and TENANT in template and not self._tenants:
            raise StartupError(
                f"The issuer ({variable}) serves every Entra tenant. List the ids of "
                f"those that may come in with tenants= ({tenants_variable})."
            )
        self.url = url.replace(TENANT, "common")
        self.name = url  # as its metadata has it
        if self._tenants:
            self.name = template
        self.aliases: Collection[str] = ()

    def is_named_in(self, claims: Json) -> bool:
        """Whether the claims say that they come from this issuer."""
        named = claims.get("iss")
        if not isinstance(named, str):
            return False
        if not self._tenants:
            return named == self.name or named in self.aliases
        tenant = claims.get("tid")
        if not isinstance(tenant, str) or tenant.lower() not in self._tenants:
            return False
        return named == self.name.replace(TENANT, tenant)

    def may_sign(self, key: Json, claims: Json) -> bool:
        """Among the keys of many tenants, some are for one tenant alone."""
        if not self._tenants or "issuer" not in key:
            return True
        owner = str(key["issuer"]).replace(TENANT, claims["tid"])
        return bool(owner == claims["iss"])

    def subject_id(self, claims: Json) -> str:
        """The id of the principal. A `sub` is unique only within its tenant."""
        name = self.name
        if self._tenants:
            name = name.replace(TENANT, claims["tid"])
        # In Okta's access tokens `sub` is the user name, which can change hands.
        is_okta = str(claims.get("jti")).startswith("AT.")
        return f"{name}#{(is_okta and claims.get('uid')) or claims['sub']}"

    def is_issuer_of(self, principal_id: str) -> bool:
        """Whether `subject_id` could have given this id."""
        names = [self.name.replace(TENANT, tenant) for tenant in self._tenants or [""]]
        return principal_id.partition("#")[0].lower() in map(str.lower, names)

    async def discover(self, *needed: str) -> ServerMetadata:
        """Its metadata, with a secure URL in each `needed` field. Raises `Error`."""
        faults = ["It has no metadata that can be read."]

        def is_sound(metadata: ServerMetadata) -> bool:
            fault = self._fault_in(metadata, needed)
            if fault is not None:
                faults.append(fault)
            return fault is None

        urls = metadata_urls(self.url, openid_first=True)
        found = await first_document(urls, ServerMetadata, accept=is_sound)
        if found is None:
            raise Error(faults[-1])
        return found

    def _fault_in(
        self, metadata: ServerMetadata, needed: Collection[str]
    ) -> str | None:
        if metadata.issuer != self.name:
            return (
                f"It calls itself {quoted(metadata.issuer)}, which {self.variable} "
                "must match exactly."
            )
        for field in needed:
            address = getattr(metadata, field)
            if address is None:
                return f"It has no metadata that gives its {field}."
            if not is_secure(address):
                return f"Its {field} is not an https:// URL."
        return None


class KeySet(Struct):
    """A JSON Web Key Set (RFC 7517)."""

    keys: Annotated[list[Json], Meta(max_length=100)]


class IssuerKeys:
    """An issuer's public keys. One fetch runs at a time, in a caller's own task."""

    def __init__(self, issuer: Issuer, jwks_uri: str | None = None) -> None:
        self.reachable = False
        self.fetches_begun = 0
        self.verified = TokenCache()  # replaced whenever the keys change
        self._issuer = issuer
        self._given_url = self._url = jwks_uri
        self._keys: list[Json] = []
        self._fetched_at = self._paused_until = -math.inf
        self._last_finished = 0  # the number of that fetch
        self._fetching: anyio.Event | None = None
        self._waiting = 0

    @property
    def fresh(self) -> bool:
        return self._age() < REFRESH_AFTER

    @property
    def trusted(self) -> bool:
        return self._age() < TRUST_FOR

    def matching(self, header: Json) -> list[Json]:
        """The keys that might have signed a token with this header."""
        return keys_for(header, self._keys) if self.trusted else []

    async def refresh_if_due(self) -> None:
        """Only one caller waits, while there are keys for the others to go on with."""
        if self.fresh:
            return
        if self._fetching is None:
            if self._pause_left() <= 0:
                await self._fetch()
        elif not self.trusted:
            await self._fetching.wait()

    async def catch_up(self, fetches_seen: int, *, patient: bool) -> None:
        """Have the keys come from a later fetch than the first `fetches_seen`.

        Only a patient caller sits out a pause, and none does while the issuer is down.
        """
        if self._waiting >= MAX_WAITING:
            raise unavailable("Too many tokens are waiting for their issuer's keys.")
        self._waiting += 1
        try:
            # A fetch that began before the token arrived may have missed its key, and
            # one that was cancelled brought none. So this counts finished fetches.
            while self._last_finished <= fetches_seen:
                if self._fetching is not None:
                    await self._fetching.wait()
                elif self._pause_left() <= 0:
                    try:
                        await self._fetch()
                    finally:
                        self._pause()
                elif patient and self.reachable:
                    await anyio.sleep(self._pause_left())
                else:
                    return
        finally:
            self._waiting -= 1

    async def _fetch(self) -> None:
        self._fetching = anyio.Event()
        self.fetches_begun += 1
        try:
            with anyio.fail_after(FETCH_TIMEOUT):
                self._accept(await self._download())
        except (Error, TimeoutError) as error:
            reason = str(error) or "It timed out."
            log.warning("Cannot get the keys of %s: %s", self._issuer.url, reason)
            self._url = self._given_url  # the keys may have moved
            self.reachable = False
            self._pause()
        finally:
            self._fetching.set()
            self._fetching = None
        self._last_finished = self.fetches_begun

    async def _download(self) -> list[Json]:
        if self._url is None:
            metadata = await self._issuer.discover("jwks_uri")
            self._url = str(metadata.jwks_uri)
        key_set = await fetch(self._url, KeySet)
        return key_set.keys

    def _accept(self, keys: list[Json]) -> None:
        if keys != self._keys:
            self.verified = TokenCache()
        self._keys = keys
        self._fetched_at = time.monotonic()
        self.reachable = True

    def _pause(self) -> None:
        self._paused_until = time.monotonic() + FETCH_PAUSE

    def _pause_left(self) -> float:
        return max(self._paused_until - time.monotonic(), 0)

    def _age(self) -> float:
        return time.monotonic() - self._fetched_at


class ParsedJWT(Struct, frozen=True):
    """A JWT, and what it says of itself."""

    token: str
    header: Json
    claims: Json


def parse_jwt(token: str) -> ParsedJWT | None:
    """None if it is no JWT. Nothing is verified."""
    import jwt

    try:
        parts = jwt.decode_complete(token, options={"verify_signature": False})
    except jwt.PyJWTError:
        return None
    return ParsedJWT(token, parts["header"], parts["payload"])


def keys_for(header: Json, keys: Iterable[Json]) -> list[Json]:
    """Those of the keys that might have signed a JWT with this header."""
    return [
        key
        for key in keys
        if header.get("kid") in (None, key.get("kid"))
        and header.get("alg") in ALGORITHMS
        and key.get("alg") in (None, header["alg"])
        and key.get("use") in (None, "sig")
    ]


def is_signed(parsed: ParsedJWT, keys: Iterable[Json]) -> bool:
    """Whether one of the keys signed it. Raises `Invalid` if it is out of date."""
    import jwt

    for key in keys:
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


class JWTVerifier:
    """The verifier of one issuer's JWTs. Whom they are for is its caller's concern."""

    def __init__(self, issuer: Issuer, jwks_uri: str | None = None) -> None:
        self.keys = IssuerKeys(issuer, jwks_uri)
        self._issuer = issuer
        self._warned = False

    async def verify(self, parsed: ParsedJWT) -> None:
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

    def _is_signed(self, parsed: ParsedJWT) -> bool:
        keys = self.keys.matching(parsed.header)
        may_sign = self._issuer.may_sign
        return is_signed(parsed, [key for key in keys if may_sign(key, parsed.claims)])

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
