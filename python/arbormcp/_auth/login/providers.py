"""The identity providers: GitHub, and any that speaks OpenID Connect."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from arbormcp._auth.bearer import OFFLINE_ACCESS, Json
from arbormcp._auth.claims import Invalid, names_audience
from arbormcp._auth.issuer import Issuer, JWTVerifier, Metadata, parse_jwt
from arbormcp._auth.outbound import basic_authorization, fetch, unavailable
from arbormcp._http.reply import UpstreamError
from arbormcp._log.logger import get_logger
from arbormcp._wire.errors import Error, Refusal

from .records import Identity

GITHUB = "https://github.com"
GOOGLE = "https://accounts.google.com"

RENEW_BEFORE = 60.0  # so that a handler is not given a token about to end
KEEP_METADATA_FOR = 3_600.0

# How providers say that a code or a refresh token is no good. Any other error is
# theirs or the operator's, and must not end everyone's sign-in.
_REFUSALS = (
    *("invalid_grant", "access_denied"),
    *("interaction_required", "login_required", "consent_required"),
    *("bad_verification_code", "bad_refresh_token"),  # GitHub's
)
_ABOUT_THE_TOKEN = ("nonce", "at_hash", "c_hash")

log = get_logger("arbormcp.auth")


class App(Struct, frozen=True):
    """This server, as it is registered at the provider."""

    client_id: str
    client_secret: str
    scopes: Collection[str]

    def __repr__(self) -> str:
        return f"App({self.client_id!r})"


class _Tokens(Struct):
    """A token endpoint's answer."""

    access_token: str = ""
    refresh_token: str | None = None
    id_token: str = ""
    expires_in: float | str | None = None  # some send the number as text
    error: str | None = None


class Provider(ABC):
    """Its methods raise `Invalid` if it says no, and a 503 `Refusal` if it is down."""

    url: str
    label: str  # for people to read

    def __init__(self, app: App) -> None:
        self.app = app

    @abstractmethod
    async def scopes(self) -> list[str]:
        """What the person is asked for there."""

    @abstractmethod
    async def authorization_endpoint(self, nonce: str) -> tuple[str, dict[str, str]]:
        """Its authorization endpoint, and the parameters that are particular to it."""

    @abstractmethod
    async def redeem(self, form: dict[str, str], nonce: str) -> Identity:
        """Trade a code for the identity of the person who signed in."""

    @abstractmethod
    async def renew(self, identity: Identity) -> Identity:
        """With new tokens, if they are due. The old refresh token may then be spent."""

    async def confirm(self, identity: Identity) -> Identity:
        """With the person's present claims, where renewing did not bring them."""
        return identity

    async def _tokens(
        self, endpoint: str, form: dict[str, str], *, basic: bool
    ) -> _Tokens:
        app, authorization = self.app, None
        if basic:
            authorization = basic_authorization(app.client_id, app.client_secret)
        else:
            form = form | {"client_id": app.client_id}
            form["client_secret"] = app.client_secret
        try:
            tokens = await fetch(
                endpoint, _Tokens, form=form, authorization=authorization
            )
        except UpstreamError as error:
            tokens = _Tokens(error=_error_code(error))
        if tokens.error in _REFUSALS:
            raise Invalid(f"the provider answered {tokens.error}")
        if tokens.error is not None or not tokens.access_token:
            raise self._outage(f"it gave no token ({tokens.error})")
        return tokens

    def _outage(self, reason: object) -> Refusal:
        log.warning("Cannot sign in at %s: %s", self.url, reason)
        return unavailable(f"{self.label} cannot be reached, or refuses this server.")


class GitHub(Provider):
    """It gives no ID token, so the person is read from its API."""

    def __init__(self, app: App, url: str) -> None:
        super().__init__(app)
        self.url, self.label = url, "GitHub"
        host = urlsplit(url).netloc
        self._api = f"{url}/api/v3"
        if url == GITHUB or host.endswith(".ghe.com"):
            self._api = f"https://api.{host}"

    async def scopes(self) -> list[str]:
        return sorted(self.app.scopes)

    async def authorization_endpoint(self, nonce: str) -> tuple[str, dict[str, str]]:
        return f"{self.url}/login/oauth/authorize", {}

    async def redeem(self, form: dict[str, str], nonce: str) -> Identity:
        tokens = await self._github_tokens(form)
        claims = await self._user(tokens.access_token)
        return _identity(f"{self.url}#{claims['sub']}", claims, tokens)

    async def renew(self, identity: Identity) -> Identity:
        # Renewing ends the old access token, which a handler may be using.
        if not is_due(identity):
            return identity
        tokens = await self._github_tokens(_refresh_form(identity))
        return _identity(identity.id, identity.claims, tokens, identity.refresh_token)

    async def confirm(self, identity: Identity) -> Identity:
        claims = await self._user(identity.access_token)
        return msgspec.structs.replace(identity, claims=claims)

    async def _github_tokens(self, form: dict[str, str]) -> _Tokens:
        endpoint = f"{self.url}/login/oauth/access_token"
        return await self._tokens(endpoint, form, basic=False)

    async def _user(self, access_token: str) -> Json:
        authorization = f"Bearer {access_token}"
        try:
            user = await fetch(f"{self._api}/user", Json, authorization=authorization)
        except UpstreamError as error:
            if error.status == 401:
                raise Invalid("GitHub no longer takes the token") from None
            raise self._outage(error) from None
        # A login can be given up, and then taken by someone else. The id cannot.
        if not isinstance(user.get("id"), int):
            raise Invalid("GitHub named no user")
        claims = {name: user[name] for name in user if not name.endswith("url")}
        return claims | {"iss": self.url, "sub": str(user["id"])}


class OpenID(Provider):
    """Found through its metadata. The person is read from the ID token."""

    def __init__(self, app: App, issuer: Issuer) -> None:
        super().__init__(app)
        self.url, self.label = issuer.url, urlsplit(issuer.url).netloc
        self._is_google = issuer.url == GOOGLE
        if self._is_google:
            self.label = "Google"
            issuer.aliases = [urlsplit(GOOGLE).netloc]  # it writes `iss` both ways
        self._issuer = issuer
        self._jwts = JWTVerifier(issuer)
        self._found: Metadata | None = None
        self._found_until = 0.0

    async def scopes(self) -> list[str]:
        supported = (await self._metadata()).scopes_supported or ()
        usual = {"email", "profile", OFFLINE_ACCESS}.intersection(supported)
        return ["openid", *sorted(usual.union(self.app.scopes) - {"openid"})]

    async def authorization_endpoint(self, nonce: str) -> tuple[str, dict[str, str]]:
        metadata = await self._metadata()
        parameters = {"nonce": nonce}
        # A refresh token comes only with a prompt. Entra needs none, and with one
        # turns away those whose administrator consents for them.
        is_entra = metadata.cloud_instance_name is not None
        if self._is_google:
            parameters |= {"access_type": "offline", "prompt": "consent"}
        elif OFFLINE_ACCESS in await self.scopes() and not is_entra:
            parameters["prompt"] = "consent"
        return str(metadata.authorization_endpoint), parameters

    async def redeem(self, form: dict[str, str], nonce: str) -> Identity:
        tokens = await self._openid_tokens(form)
        claims = await self._id_claims(tokens.id_token)
        if claims.get("nonce") != nonce:
            raise Invalid("the ID token is from another sign-in")
        return _identity(self._issuer.subject_id(claims), claims, tokens)

    async def renew(self, identity: Identity) -> Identity:
        if identity.refresh_token is None and not is_due(identity):
            return identity
        form = _refresh_form(identity)
        # First, or the refresh token would be spent on an answer that we cannot check.
        await self._jwts.keys.refresh_if_due()
        if not self._jwts.keys.trusted:
            raise self._outage("its keys cannot be had")
        tokens = await self._openid_tokens(form)
        claims = identity.claims
        if tokens.id_token:
            claims = await self._id_claims(tokens.id_token)
        if self._issuer.subject_id(claims) != identity.id:
            raise Invalid("the new ID token names someone else")
        return _identity(identity.id, claims, tokens, identity.refresh_token)

    async def _openid_tokens(self, form: dict[str, str]) -> _Tokens:
        metadata = await self._metadata()
        # Basic is the default, and the one method that a provider must offer. Google
        # and Entra document only the form.
        methods = metadata.token_endpoint_auth_methods_supported
        basic = not methods or "client_secret_basic" in methods
        if self._is_google or metadata.cloud_instance_name is not None:
            basic = False
        return await self._tokens(str(metadata.token_endpoint), form, basic=basic)

    async def _id_claims(self, id_token: str) -> Json:
        parsed = parse_jwt(id_token)
        if parsed is None:
            raise Invalid("the provider gave no ID token")
        await self._jwts.verify(parsed)
        claims, client_id = parsed.claims, self.app.client_id
        if not names_audience(claims, client_id):
            raise Invalid("the ID token is for another client")
        if claims.get("azp", client_id) != client_id:
            raise Invalid("the ID token was given to another client")
        return claims

    async def _metadata(self) -> Metadata:
        if self._found is None or time.monotonic() >= self._found_until:
            try:
                self._found = await self._issuer.discover(
                    "authorization_endpoint", "token_endpoint", "jwks_uri"
                )
            except Error as error:
                raise self._outage(error) from None
            self._found_until = time.monotonic() + KEEP_METADATA_FOR
        return self._found


def is_due(identity: Identity) -> bool:
    """Whether its access token has ended, or is about to and can be renewed."""
    if identity.expires is None:
        return False
    if identity.refresh_token is None:
        return time.time() >= identity.expires
    return time.time() >= identity.expires - RENEW_BEFORE


def _refresh_form(identity: Identity) -> dict[str, str]:
    if identity.refresh_token is None:
        raise Invalid("the provider's token has ended, and cannot be renewed")
    return {"grant_type": "refresh_token", "refresh_token": identity.refresh_token}


def _identity(
    id: str, claims: Json, tokens: _Tokens, old_refresh_token: str | None = None
) -> Identity:
    expires = None
    with suppress(ValueError):
        if tokens.expires_in:
            expires = time.time() + float(tokens.expires_in)
    kept = {name: claims[name] for name in claims if name not in _ABOUT_THE_TOKEN}
    refresh_token = tokens.refresh_token or old_refresh_token
    return Identity(id, kept, tokens.access_token, refresh_token, expires)


def _error_code(error: UpstreamError) -> str:
    """Only the code, since a provider's description can quote what it was sent."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        code = msgspec.json.decode(error.body, type=_Tokens).error
        if code is not None:
            return code[:100]
    return str(error)
