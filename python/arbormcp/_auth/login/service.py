"""A `Login` at work in one run of a server: its parts, put together."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from arbormcp._auth.bearer import Hosting, TokenCache, fingerprint
from arbormcp._auth.issuer import OAUTH_PATH, OPENID_PATH
from arbormcp._auth.urls import application_url
from arbormcp._log.logger import get_logger
from arbormcp._support.signing import Signer, random_id
from arbormcp._wire.errors import Refusal
from arbormcp._wire.principal import Principal, scope_set

from . import web
from .backchannel import Backchannel
from .browser import BrowserFlow
from .clients import Clients
from .grants import Grants
from .pages import error_page
from .providers import Provider
from .records import Identity, Tokens, Vault
from .web import Message, OAuthError, Receive, Request, Response, Send, json_response

Handler = Callable[[Request], Awaitable[Response]]

log = get_logger("arbormcp.auth")


class SignedIn(Principal, frozen=True):
    """A principal who came in through a `Login`."""

    grant: str = ""

    __hash__ = Principal.__hash__


class Service:
    """`allow` is the user's function, and `advertised` gives the scopes to publish."""

    def __init__(
        self,
        hosting: Hosting,
        provider: Provider,
        *,
        resource: str,
        allow: Callable[..., Any],
        advertised: Callable[[], list[str]],
        redirect_schemes: Collection[str],
    ) -> None:
        keys = hosting.state_keys
        self.seen = TokenCache()
        self._forgettings = 0
        self._hosting = hosting
        self._resource = resource
        self._allow = allow
        self._tokens = Tokens(keys, resource)
        # Tied to the provider, so that its tokens are never sent to a later one.
        setting = [resource, provider.url, provider.app.client_id]
        vault = Vault(hosting.broadcasts.store, keys, setting)
        self.grants = Grants(
            vault, self._tokens, provider, self._admit, self._announce_end
        )
        hosting.broadcasts.handlers["revoked"] = self._forget
        hosting.broadcasts.resyncs.append(self._forget_all)

        clients = Clients(Signer(keys, resource, "login client"), redirect_schemes)
        front = BrowserFlow(
            resource=resource,
            server_name=hosting.server_name,
            clients=clients,
            provider=provider,
            grants=self.grants,
            vault=vault,
            signer=Signer(keys, resource, "login consent"),
        )
        back = Backchannel(
            resource=resource,
            advertised=advertised,
            clients=clients,
            tokens=self._tokens,
            grants=self.grants,
        )
        page = partial(self._serve, error_page)
        api = partial(self._serve, _error_document)
        self.endpoints = {
            OAUTH_PATH: partial(api, "GET", back.metadata),
            OPENID_PATH: partial(api, "GET", back.metadata),
            web.KEYS_PATH: partial(api, "GET", back.keys),
            web.REGISTER_PATH: partial(api, "POST", back.register),
            web.TOKEN_PATH: partial(api, "POST", back.token),
            web.REVOKE_PATH: partial(api, "POST", back.revoke),
            web.AUTHORIZE_PATH: partial(page, "GET", front.authorize),
            web.CONSENT_PATH: partial(page, "POST", front.consent),
            web.CALLBACK_PATH: partial(page, "GET", front.callback),
        }

    async def principal_of(self, token: str) -> Principal | None:
        """Whose access token it is. Raises a `Refusal` if the store is down."""
        digest = fingerprint(token.encode())
        principal = self.seen.recall(digest)
        if principal is not None:
            return principal
        opened = self._tokens.open_access(token)
        if opened is None:
            return None
        access, expires = opened
        forgettings = self._forgettings
        grant = await self.grants.find(access.grant)
        if grant is None:
            return None
        principal = SignedIn(
            grant.identity.id,
            set(access.scopes).intersection(grant.scopes),
            grant.identity.claims,
            expires=expires,
            grant=access.grant,
        )
        if forgettings == self._forgettings:  # or else the grant may have just ended
            self.seen.remember(digest, principal, expires)
        return principal

    async def _admit(self, identity: Identity) -> Collection[str] | None:
        try:
            answer = await self._hosting.hooks.call(self._allow, dict(identity.claims))
            scopes = _scopes_in(answer)
        except Exception:
            incident = random_id(6)
            log.exception("Incident %s in allow=", incident)
            problem = f"Sign-in failed with an internal error (incident {incident})."
            raise OAuthError("server_error", problem, 500) from None
        if scopes is None:
            log.info("allow= refused someone", id=identity.id)
        return scopes

    async def _announce_end(self, grant_id: str) -> None:
        # Workers that are cut off go on until they are back, or the token expires.
        with suppress(Refusal):
            await self._hosting.broadcasts.emit("revoked", grant_id, resend=True)

    def _forget(self, grant_id: str) -> None:
        self._forgettings += 1
        self.seen.forget(lambda one: getattr(one, "grant", None) == grant_id)

    async def _forget_all(self) -> None:
        """Any grant may have ended while the store was out of reach."""
        self._forgettings += 1
        self.seen = TokenCache()

    async def _serve(
        self,
        show: Callable[[OAuthError], Response],
        method: str,
        handler: Handler,
        scope: Message,
        receive: Receive,
        send: Send,
    ) -> None:
        issuer = application_url(self._resource, scope.get("root_path", "").rstrip("/"))
        try:
            if scope["method"] != method:
                raise OAuthError("invalid_request", f"Use {method} here.", 405)
            response = await handler(Request(scope, receive, issuer))
        except OAuthError as error:
            response = show(error)
        except Refusal as refusal:
            response = show(OAuthError("temporarily_unavailable", refusal.message, 503))
        if response.status == 405:
            response.headers["allow"] = method
        elif response.status == 503:
            response.headers["retry-after"] = "5"
        await response.send(send)


def _error_document(error: OAuthError) -> Response:
    return json_response(error.fields(), error.status)


def _scopes_in(answer: Any) -> frozenset[str] | None:
    """A plain yes or no is taken at its word, and gives no scopes."""
    if answer is None or answer is False:
        return None
    if answer is True:
        return frozenset()
    scopes = scope_set(answer)
    if not all(isinstance(scope, str) for scope in scopes):
        raise TypeError("allow= must return the names of scopes, or None")
    return scopes
