"""An OAuth 2.1 resource server: verifies JWT access tokens with the keys that their issuer publishes."""

import math
import time
from collections.abc import Collection, Mapping
from hashlib import sha256
from ipaddress import ip_address
from typing import Annotated, Any, TypeVar
from urllib.parse import SplitResult, urlsplit

import anyio
from msgspec import Meta, Struct

from arbormcp._log.logger import get_logger
from arbormcp._wire.errors import (
    FORBIDDEN,
    UNAVAILABLE,
    Error,
    Refusal,
    StartupError,
    missing_extra,
)
from arbormcp._wire.messages import quoted
from arbormcp._wire.principal import Principal, scope_set

# Never HMAC: whoever has the public key could sign with it.
ALGORITHMS = (
    *(family + bits for family in ("RS", "PS", "ES") for bits in ("256", "384", "512")),
    "EdDSA",
)
CLOCK_SKEW = 30
MAX_TOKEN_LENGTH = 16_384
MAX_CACHED_TOKENS = 4_096

REFRESH_AFTER = 300.0
TRUST_FOR = 3_600.0  # while the issuer cannot be reached
FETCH_PAUSE = 5.0  # between fetches, whatever callers send
FETCH_TIMEOUT = 5.0
MAX_DOCUMENT_BYTES = 1024 * 1024

T = TypeVar("T")
Json = dict[str, Any]

log = get_logger("arbormcp.auth")


class OAuth:
    """Accepts the JWT access tokens that `issuer` grants for `audience`.

    The principal's id is `<issuer>#<sub>`, and its `claims` are the token's.

    Args:
        issuer: The authorization server, spelled exactly as in its tokens' `iss`.
        audience: What a token's `aud` must name: normally this server's public URL.
        scopes: What every token must have.
        implies: The scopes that a scope includes, as in `{"admin": ["write"], "write": ["read"]}`.
        resource: This server's public URL, if `audience` is something else.
    """

    def __init__(
        self,
        issuer: str,
        audience: str,
        *,
        scopes: Collection[str] = (),
        implies: Mapping[str, Collection[str]] | None = None,
        resource: str | None = None,
    ) -> None:
        try:
            import jwt
        except ImportError:
            raise StartupError(missing_extra("OAuth", "oauth")) from None
        if not jwt.algorithms.has_crypto:
            raise StartupError(missing_extra("OAuth", "oauth"))
        self._issuer, self._audience = issuer.strip(), audience.strip()
        self._resource = (resource or audience).strip()
        if not _is_secure(self._issuer) or "?" in self._issuer:
            raise StartupError(
                "The OAuth issuer (MCP_OAUTH_ISSUER) must be an https:// URL with no query, fragment or "
                "password. http:// is only for loopback."
            )
        if not self._audience or (url := _web_address(self._resource)) is None:
            raise StartupError(
                "The OAuth audience (MCP_OAUTH_AUDIENCE) must be this server's URL, such as "
                "https://mcp.example.com/mcp. For any other audience, give the URL as OAuth(resource=...)."
            )
        path = "/.well-known/oauth-protected-resource" + url.path.rstrip("/")
        self._metadata_url = url._replace(path=path).geturl()
        self._scopes = scope_set(scopes) - {
            "offline_access"
        }  # a matter between client and issuer
        self._implies = {
            scope: scope_set(included) for scope, included in (implies or {}).items()
        }
        self._keys = _Keys(self._issuer)
        self._warned = False

    def __repr__(self) -> str:
        return f"OAuth({self._issuer!r}, {self._audience!r})"

    async def __call__(self, headers: Mapping[str, str]) -> Principal | None:
        scheme, _, token = headers.get("authorization", "").strip().partition(" ")
        if (
            scheme.lower() != "bearer"
            or len(token) > MAX_TOKEN_LENGTH
            or not token.isascii()
        ):
            return None
        digest = sha256(token.encode()).digest()
        principal = self._keys.recall(digest)
        if principal is None:
            if (claims := await self._verified_claims(token.strip())) is None:
                return None
            principal = Principal(
                f"{self._issuer}#{claims['sub']}", self._granted(claims), claims
            )
            self._keys.remember(digest, principal, int(claims["exp"]) + CLOCK_SKEW)
        if missing := sorted(self._scopes.difference(principal.scopes)):
            message = f"The token lacks the scopes: {' '.join(missing)}."
            raise Refusal(FORBIDDEN, message, {"requiredScopes": sorted(self._scopes)})
        return principal

    def _metadata(self) -> Json:
        """By RFC 9728."""
        return {
            "resource": self._resource,
            "authorization_servers": [self._issuer],
            "bearer_methods_supported": ["header"],
            **({"scopes_supported": sorted(self._scopes)} if self._scopes else {}),
        }

    async def _verified_claims(self, token: str) -> Json | None:
        import jwt

        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
            header = unverified["header"]
            # Before any fetch, so that another issuer's tokens do not depend on this one being up.
            if (named := unverified["payload"].get("iss")) != self._issuer:
                if (
                    str(named).rstrip("/") == self._issuer.rstrip("/")
                    and not self._warned
                ):
                    self._warned = True  # once, since anyone can send such a token
                    log.warning(
                        "A token's issuer differs from MCP_OAUTH_ISSUER by a trailing slash"
                    )
                raise jwt.InvalidIssuerError
            if not unverified["payload"].get("sub"):
                raise jwt.exceptions.InvalidSubjectError
            if header.get("alg") not in ALGORITHMS:
                raise jwt.InvalidAlgorithmError
            await self._keys.refresh_if_due()
            if (claims := self._decode(token, header)) is None:
                await self._keys.refresh()
                claims = self._decode(token, header)
            if claims is not None:
                return claims
            if not self._keys.reachable and not self._keys.matching(header):
                message = "The token cannot be checked: its issuer's keys are unavailable. Retry shortly."
                raise Refusal(
                    UNAVAILABLE, message, {"retryAfter": math.ceil(FETCH_PAUSE)}
                )
            raise jwt.InvalidSignatureError
        except jwt.PyJWTError as error:
            log.debug(
                "Refused a token", reason=type(error).__name__
            )  # its text can quote the token
            return None

    def _decode(self, token: str, header: Json) -> Json | None:
        """None if no known key signed it."""
        import jwt

        bare = self._audience.removesuffix(
            "/"
        )  # URL libraries add a slash to a bare host
        for key in self._keys.matching(header):
            try:
                return jwt.decode(
                    token,
                    jwt.PyJWK(key, header["alg"]),
                    ALGORITHMS,
                    {"require": ["exp"], "enforce_minimum_key_length": True},
                    audience=(bare, bare + "/"),
                    issuer=self._issuer,
                    leeway=CLOCK_SKEW,
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError):
                continue
        return None

    def _granted(self, claims: Json) -> set[str]:
        pending: list[object] = []
        for stated in claims.get("scope"), claims.get("scp"):
            pending += (
                stated.split()
                if isinstance(stated, str)
                else stated
                if type(stated) is list
                else ()
            )
        granted: set[str] = set()
        while pending:
            if isinstance(scope := pending.pop(), str) and scope not in granted:
                granted.add(scope)
                pending += self._implies.get(scope, ())
        return granted


class _IssuerMetadata(Struct):
    issuer: str
    jwks_uri: str


class _KeySet(Struct):
    keys: Annotated[list[Json], Meta(max_length=100)]


class _Keys:
    """An issuer's public keys, and the tokens that they have verified."""

    def __init__(self, issuer: str) -> None:
        self.reachable = False
        self._issuer = issuer
        self._url: str | None = None
        self._keys: list[Json] = []
        self._verified: dict[bytes, tuple[Principal, int]] = {}  # oldest first
        self._fetched_at = self._tried_at = -math.inf
        self._fetching: anyio.Event | None = None

    def recall(self, digest: bytes) -> Principal | None:
        principal, expiry = self._verified.get(digest, (None, 0))
        return (
            principal if time.time() < expiry and self._age() < REFRESH_AFTER else None
        )

    def remember(self, digest: bytes, principal: Principal, expiry: int) -> None:
        self._verified[digest] = principal, expiry
        if len(self._verified) > MAX_CACHED_TOKENS:
            del self._verified[next(iter(self._verified))]

    def matching(self, header: Json) -> list[Json]:
        return [
            key
            for key in (self._keys if self._age() < TRUST_FOR else ())
            if header.get("kid") in (None, key.get("kid"))
            and key.get("alg") in (None, header["alg"])
            and key.get("use") in (None, "sig")
        ]

    async def refresh_if_due(self) -> None:
        """Only one caller waits. The others go on with the keys at hand."""
        if self._age() >= REFRESH_AFTER and self._fetching is None:
            await self.refresh()

    async def refresh(self) -> None:
        if self._fetching is not None:
            return await self._fetching.wait()
        if time.monotonic() - self._tried_at < FETCH_PAUSE:
            return
        self._fetching, self.reachable = anyio.Event(), False
        try:
            with anyio.fail_after(FETCH_TIMEOUT):
                self._url = self._url or await self._discover()
                keys = (await _fetch(self._url, _KeySet)).keys
            if keys != self._keys:
                self._verified.clear()
            self._keys, self._fetched_at, self.reachable = keys, time.monotonic(), True
        except (Error, TimeoutError) as error:
            self._url = None  # the keys may have moved
            log.warning(
                "Cannot get the keys of %s: %s",
                self._issuer,
                str(error) or "It timed out.",
            )
        finally:
            self._tried_at = time.monotonic()
            self._fetching.set()
            self._fetching = None

    def _age(self) -> float:
        return time.monotonic() - self._fetched_at

    async def _discover(self) -> str:
        """Where OpenID Connect and RFC 8414 put the metadata, the commonest first."""
        url = urlsplit(self._issuer)
        path = url.path.rstrip("/")
        openid, oauth = (
            "/.well-known/openid-configuration",
            "/.well-known/oauth-authorization-server",
        )
        problem = "It has no metadata with a jwks_uri."
        for place in dict.fromkeys((path + openid, oauth + path, openid + path)):
            try:
                found = await _fetch(url._replace(path=place).geturl(), _IssuerMetadata)
            except Error:  # the client has logged why
                continue
            if found.issuer != self._issuer:
                problem = f"It calls itself {quoted(found.issuer)}, which MCP_OAUTH_ISSUER must match exactly."
            elif not _is_secure(found.jwks_uri):
                problem = "Its jwks_uri is not an https:// URL."
            else:
                return found.jwks_uri
        raise Error(problem)


async def _fetch(address: str, shape: type[T]) -> T:
    from arbormcp._upstream.client import Client

    url = urlsplit(address)
    origin = f"{url.scheme}://{url.netloc}"
    async with Client(
        origin, retries=0, max_response_bytes=MAX_DOCUMENT_BYTES, context="auth"
    ) as client:
        return await client.get(f"{url.path}?{url.query}", type=shape)


def _web_address(text: str) -> SplitResult | None:
    try:
        url = urlsplit(text)
        usable = (
            url.scheme in ("http", "https")
            and url.hostname
            and url.port != 0
            and "@" not in url.netloc
        )
    except ValueError:
        return None
    return (
        url
        if usable and text.isprintable() and " " not in text and "#" not in text
        else None
    )


def _is_secure(text: str) -> bool:
    if (url := _web_address(text)) is None:
        return False
    try:
        return (
            url.scheme == "https"
            or url.hostname == "localhost"
            or ip_address(url.hostname or "").is_loopback
        )
    except ValueError:
        return False
