"""The identity providers: GitHub, and any that speaks OpenID Connect.

One that speaks neither is a subclass of `Provider`, chosen in `Login._new_provider`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import TypeVar
from urllib.parse import quote, urlsplit

from msgspec import Struct, field
from msgspec.structs import replace

from arbormcp._auth.bearer import RETRY_AFTER, unavailable
from arbormcp._auth.claims import Invalid, lacks_groups, names_audience
from arbormcp._auth.issuer import Issuer, JWTVerifier, parse_jwt
from arbormcp._auth.urls import is_secure
from arbormcp._log.logger import get_logger
from arbormcp._oauth.metadata import ServerMetadata
from arbormcp._oauth.requests import Refused, Unavailable, fetch
from arbormcp._oauth.token_endpoint import (
    SECRET_BASIC,
    SECRET_POST,
    ClientIdentity,
    Tokens,
    basic_authorization,
    post_as,
    revocation_form,
)
from arbormcp._wire.errors import UNAVAILABLE, Error, Refusal
from arbormcp._wire.messages import Json
from arbormcp._wire.principal import OFFLINE_ACCESS

from .records import Identity

GITHUB = "https://github.com"
GOOGLE = "https://accounts.google.com"

RENEW_BEFORE = 60.0  # so that a handler is not given a token about to end
KEEP_METADATA_FOR = 3_600.0
# Of a person's organisations, teams or groups. Those past the last page admit nobody.
MAX_PAGES = 20

# The claims that take a further request to GitHub, and the scope that allows it.
MEMBERSHIP_CLAIMS = frozenset({"orgs", "org_ids", "teams", "team_ids"})
READ_ORG = "read:org"

# How providers say that a code or a refresh token is no good. Any other error is
# theirs or the operator's, and must not end everyone's sign-in.
_REFUSALS = (
    *("invalid_grant", "access_denied"),
    *("interaction_required", "login_required", "consent_required"),
    *("bad_verification_code", "bad_refresh_token"),  # GitHub's
)
_OFFLINE_REFUSALS = ("not_allowed", "invalid_scope")  # The first is Keycloak's.
_ABOUT_THE_TOKEN = ("nonce", "at_hash", "c_hash")
_GITHUB_PAGE = 100

T = TypeVar("T")

log = get_logger("arbormcp.auth")


class OfflineRefused(Invalid):
    """The provider refuses a scope, which may be the `offline_access` that we added."""


class Misconfigured(Refusal):
    """The provider refuses this server itself. It is a 503, so no sign-in ends."""


class App(Struct, frozen=True):
    """This server, as it is registered at the provider."""

    client_id: str
    client_secret: str
    scopes: Collection[str]
    parameters: Mapping[str, str]  # the operator's, for the authorization request

    def __repr__(self) -> str:
        return f"App({self.client_id!r})"

    def presented_by(self, method: str) -> ClientIdentity:
        return ClientIdentity(self.client_id, self.client_secret, method)


class Provider(ABC):
    """An identity provider, as `Login` uses it.

    Its methods raise `Invalid` if it says no, and a 503 `Refusal` if it is down.
    """

    url: str
    label: str  # for people to read

    def __init__(self, app: App) -> None:
        self.app = app
        self._auth_method: str | None = None  # once one has worked

    @abstractmethod
    def is_issuer_of(self, principal_id: str) -> bool:
        """Whether the principal is someone who signs in here."""

    @abstractmethod
    async def scopes(self, *, offline: bool) -> list[str]:
        """What the person is asked for there."""

    @abstractmethod
    async def authorization_endpoint(
        self, nonce: str, *, offline: bool, other_account: bool
    ) -> tuple[str, dict[str, str]]:
        """Its URL, and the parameters that are particular to this provider."""

    @abstractmethod
    async def redeem(self, form: dict[str, str], nonce: str) -> Identity:
        """Trade a code for the identity of the person who signed in."""

    @abstractmethod
    async def renew(self, identity: Identity) -> Identity:
        """With new tokens, if they are due. The old refresh token may then be spent."""

    @abstractmethod
    async def confirm(self, identity: Identity) -> Identity:
        """With the present values of the claims that take a request of their own."""

    @abstractmethod
    async def _revoke(self, identity: Identity) -> None:
        """Raises `Error`."""

    async def revoke(self, identity: Identity) -> None:
        """End the person's tokens there. A failure is only logged."""
        try:
            if identity.access_token:
                await self._revoke(identity)
        except Error as error:
            log.warning("Cannot revoke a token at %s: %s", self.url, error)

    async def _tokens(
        self, endpoint: str, form: dict[str, str], methods: list[str]
    ) -> Tokens:
        """Presents the secret in each of the ways in turn, until one has worked."""
        for method in [self._auth_method] if self._auth_method else methods:
            try:
                tokens = await post_as(
                    self.app.presented_by(method), endpoint, form, Tokens
                )
            except Unavailable as error:
                raise self._outage(error) from None
            except Refused as error:
                if error.code in _REFUSALS:
                    raise Invalid(f"the provider answered {error.code}") from None
                if error.code in _OFFLINE_REFUSALS and "code" in form:
                    raise OfflineRefused(
                        f"the provider answered {error.code}"
                    ) from None
                reason = str(error)
            else:
                self._auth_method = method
                return tokens
        log.error(
            "%s refuses this server: %s Check MCP_LOGIN_CLIENT_ID, "
            "MCP_LOGIN_CLIENT_SECRET and the callback that is registered there",
            self.url,
            reason,
        )
        raise Misconfigured(
            UNAVAILABLE,
            f"{self.label} refuses this server's client id or secret. The server's "
            "operator has to mend that, and finds the details in its log.",
            {"retryAfter": RETRY_AFTER},
        )

    def _outage(self, reason: object) -> Refusal:
        log.warning("Cannot sign in at %s: %s", self.url, reason)
        return unavailable(f"{self.label} cannot be reached.")


class _Organisation(Struct):
    id: int
    login: str


class _Team(Struct):
    id: int
    slug: str
    organization: _Organisation


class GitHub(Provider):
    """GitHub gives no ID token, so the person is read from its API."""

    def __init__(self, app: App, url: str) -> None:
        super().__init__(app)
        self.url, self.label = url, "GitHub"
        host = urlsplit(url).netloc
        self._api = f"{url}/api/v3"
        if url == GITHUB or host.endswith(".ghe.com"):
            self._api = f"https://api.{host}"

    def is_issuer_of(self, principal_id: str) -> bool:
        return principal_id.startswith(f"{self.url}#")

    async def scopes(self, *, offline: bool) -> list[str]:
        return sorted(self.app.scopes)

    async def authorization_endpoint(
        self, nonce: str, *, offline: bool, other_account: bool
    ) -> tuple[str, dict[str, str]]:
        parameters = dict(self.app.parameters)
        if other_account:
            parameters["prompt"] = "select_account"
        return f"{self.url}/login/oauth/authorize", parameters

    async def redeem(self, form: dict[str, str], nonce: str) -> Identity:
        tokens = await self._github_tokens(form)
        claims = await self._claims(tokens.access_token)
        return _identity(f"{self.url}#{claims['sub']}", claims, tokens)

    async def renew(self, identity: Identity) -> Identity:
        # Renewing ends the old access token, which a handler may be using.
        if not is_due(identity):
            return identity
        tokens = await self._github_tokens(_refresh_form(identity))
        return _identity(identity.id, identity.claims, tokens, identity.refresh_token)

    async def confirm(self, identity: Identity) -> Identity:
        return replace(identity, claims=await self._claims(identity.access_token))

    async def _revoke(self, identity: Identity) -> None:
        app = self.app
        await fetch(
            f"{self._api}/applications/{quote(app.client_id, safe='')}/token",
            bytes,
            method="DELETE",
            headers={
                "authorization": basic_authorization(app.client_id, app.client_secret)
            },
            json={"access_token": identity.access_token},
        )

    async def _github_tokens(self, form: dict[str, str]) -> Tokens:
        endpoint = f"{self.url}/login/oauth/access_token"
        return await self._tokens(endpoint, form, [SECRET_POST])

    async def _claims(self, access_token: str) -> Json:
        try:
            user = await fetch(f"{self._api}/user", Json, headers=_bearer(access_token))
        except (Refused, Unavailable) as error:
            if error.status == 401:
                raise Invalid("GitHub does not take the token") from None
            raise self._outage(error) from None
        # A login can be given up, and then taken by someone else. The id cannot.
        if not isinstance(user.get("id"), int):
            raise Invalid("GitHub named no user")
        claims = {name: user[name] for name in user if not name.endswith("url")}
        if READ_ORG in self.app.scopes:
            orgs = await self._all("/user/orgs", list[_Organisation], access_token)
            teams = await self._all("/user/teams", list[_Team], access_token)
            claims |= {
                "orgs": [org.login.lower() for org in orgs],
                "org_ids": [org.id for org in orgs],
                "teams": [
                    f"{one.organization.login}/{one.slug}".lower() for one in teams
                ],
                "team_ids": [team.id for team in teams],
            }
        return claims | {"iss": self.url, "sub": str(user["id"])}

    async def _all(self, path: str, shape: type[list[T]], access_token: str) -> list[T]:
        found: list[T] = []
        for number in range(1, MAX_PAGES + 1):
            url = f"{self._api}{path}?per_page={_GITHUB_PAGE}&page={number}"
            try:
                page = await fetch(url, shape, headers=_bearer(access_token))
            except Unavailable as error:
                raise self._outage(error) from None
            except Refused as error:  # A missing membership admits nobody.
                log.warning("Cannot read %s at GitHub: %s", path, error)
                break
            found += page
            if len(page) < _GITHUB_PAGE:
                break
        return found


class _Group(Struct):
    id: str


class _GroupPage(Struct):
    """A page of Microsoft Graph."""

    value: list[_Group]
    next_link: str = field(default="", name="@odata.nextLink")


class OpenID(Provider):
    """An OpenID provider. The person is read from the ID token, and from userinfo."""

    def __init__(self, app: App, issuer: Issuer) -> None:
        super().__init__(app)
        self.url, self.label = issuer.url, urlsplit(issuer.url).netloc
        self._is_google = issuer.url == GOOGLE
        if self._is_google:
            self.label = "Google"
            issuer.aliases = [urlsplit(GOOGLE).netloc]  # it writes `iss` both ways
        self._issuer = issuer
        self._jwts = JWTVerifier(issuer)
        self._found: ServerMetadata | None = None
        self._found_until = 0.0

    def is_issuer_of(self, principal_id: str) -> bool:
        return self._issuer.is_issuer_of(principal_id)

    async def scopes(self, *, offline: bool) -> list[str]:
        usual = (
            {"email", "profile", OFFLINE_ACCESS} if offline else {"email", "profile"}
        )
        usual.intersection_update((await self._metadata()).scopes_supported or ())
        return ["openid", *sorted(usual.union(self.app.scopes) - {"openid"})]

    async def authorization_endpoint(
        self, nonce: str, *, offline: bool, other_account: bool
    ) -> tuple[str, dict[str, str]]:
        metadata = await self._metadata()
        parameters = {"nonce": nonce}
        # A refresh token comes only with a prompt. Entra needs none, and with one
        # turns away those whose administrator consents for them.
        if self._is_google and offline:
            parameters |= {"access_type": "offline", "prompt": "consent"}
        elif (
            OFFLINE_ACCESS in await self.scopes(offline=offline)
            and not metadata.is_entra
        ):
            parameters["prompt"] = "consent"
        parameters |= self.app.parameters
        if other_account:
            # Few others have an account chooser, and some refuse to be asked for one.
            has_chooser = self._is_google or metadata.is_entra
            prompts = ["select_account" if has_chooser else "login"]
            prompts += parameters.get("prompt", "").split()
            parameters["prompt"] = " ".join(dict.fromkeys(prompts))
        return str(metadata.authorization_endpoint), parameters

    async def redeem(self, form: dict[str, str], nonce: str) -> Identity:
        tokens = await self._openid_tokens(form)
        claims = await self._id_claims(tokens.id_token)
        if claims.get("nonce") != nonce:
            raise Invalid("the ID token is from another sign-in")
        identity = _identity(self._issuer.subject_id(claims), claims, tokens)
        return await self.confirm(identity)

    async def renew(self, identity: Identity) -> Identity:
        if identity.refresh_token is None and not is_due(identity):
            return identity
        form = _refresh_form(identity)
        # First, or the refresh token would be spent on an answer that we cannot check.
        await self._jwts.keys.refresh_if_due()
        if not self._jwts.keys.trusted:
            raise self._outage("its keys cannot be had")
        tokens = await self._openid_tokens(form)
        claims, looked_up = identity.claims, identity.looked_up
        if tokens.id_token:
            fresh = await self._id_claims(tokens.id_token)
            looked_up = [name for name in looked_up if name not in fresh]
            claims = {name: claims[name] for name in looked_up} | fresh
        if self._issuer.subject_id(claims) != identity.id:
            raise Invalid("the new ID token names someone else")
        renewed = _identity(identity.id, claims, tokens, identity.refresh_token)
        return replace(renewed, looked_up=looked_up)

    async def confirm(self, identity: Identity) -> Identity:
        """An ID token may be thin: Okta's can lack the groups, and so can Entra's."""
        signed = {
            name: value
            for name, value in identity.claims.items()
            if name not in identity.looked_up
        }
        try:
            more = await self._further_claims(signed, identity.access_token)
        except Unavailable as error:
            raise self._outage(error) from None
        except Refused as error:
            # The access token may be for another API. A missing claim admits nobody.
            log.warning("Cannot get more claims than the ID token has: %s", error)
            more = {}
        looked_up = sorted(more.keys() - signed.keys())
        return replace(identity, claims=more | signed, looked_up=looked_up)

    async def _further_claims(self, signed: Json, access_token: str) -> Json:
        metadata, headers = await self._metadata(), _bearer(access_token)
        if metadata.msgraph_host is not None and lacks_groups(signed):
            return {"groups": await self._entra_groups(metadata.msgraph_host, headers)}
        endpoint = metadata.userinfo_endpoint or ""
        # The userinfo of these two has nothing that their ID tokens lack.
        if self._is_google or metadata.is_entra or not is_secure(endpoint):
            return {}
        userinfo = await fetch(endpoint, Json, headers=headers)
        if userinfo.get("sub") != signed["sub"]:
            raise Invalid("userinfo names someone other than the ID token does")
        return userinfo

    async def _entra_groups(self, host: str, headers: dict[str, str]) -> list[str]:
        """It takes the scope `User.Read`."""
        api = f"{urlsplit(self.url).scheme}://{host}/"
        url = (
            f"{api}v1.0/me/transitiveMemberOf/microsoft.graph.group?$select=id&$top=999"
        )
        groups: list[str] = []
        for _ in range(MAX_PAGES):
            page = await fetch(url, _GroupPage, headers=headers)
            groups += [group.id for group in page.value]
            url = page.next_link
            if not url.startswith(api):
                break
        return groups

    async def _revoke(self, identity: Identity) -> None:
        metadata = await self._metadata()
        endpoint = metadata.revocation_endpoint
        if endpoint is not None and is_secure(endpoint):
            method = self._auth_method or self._auth_methods(metadata)[0]
            form = revocation_form(identity.access_token, identity.refresh_token)
            await post_as(self.app.presented_by(method), endpoint, form, bytes)

    async def _openid_tokens(self, form: dict[str, str]) -> Tokens:
        metadata = await self._metadata()
        methods = self._auth_methods(metadata)
        return await self._tokens(str(metadata.token_endpoint), form, methods)

    def _auth_methods(self, metadata: ServerMetadata) -> list[str]:
        """Basic is the default, but a provider may hold each client to one way."""
        if self._is_google or metadata.is_entra:  # They document only the form.
            return [SECRET_POST]
        both = [SECRET_BASIC, SECRET_POST]
        listed = metadata.token_endpoint_auth_methods_supported or ()
        return [method for method in both if method in listed] or both

    async def _id_claims(self, id_token: str | None) -> Json:
        parsed = parse_jwt(id_token or "")
        if parsed is None:
            raise Invalid("the provider gave no ID token")
        await self._jwts.verify(parsed)
        claims, client_id = parsed.claims, self.app.client_id
        if not names_audience(claims, client_id):
            raise Invalid("the ID token is for another client")
        if claims.get("azp", client_id) != client_id:
            raise Invalid("the ID token was given to another client")
        return claims

    async def _metadata(self) -> ServerMetadata:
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
    id: str, claims: Json, tokens: Tokens, old_refresh_token: str | None = None
) -> Identity:
    kept = {name: claims[name] for name in claims if name not in _ABOUT_THE_TOKEN}
    refresh_token = tokens.refresh_token or old_refresh_token
    return Identity(id, kept, tokens.access_token, refresh_token, tokens.expiry())


def _bearer(access_token: str) -> dict[str, str]:
    return {"authorization": f"Bearer {access_token}"}
