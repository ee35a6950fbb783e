"""A `Login` at work in one run of a server: its parts, put together."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct

from arbormcp._auth.bearer import (
    RETRY_AFTER,
    Endpoint,
    Hosting,
    TokenCache,
    fingerprint,
)
from arbormcp._auth.issuer import Issuer
from arbormcp._auth.urls import application_url
from arbormcp._log.logger import get_logger
from arbormcp._pages.layout import notice
from arbormcp._pages.messages import (
    BadRequest,
    Message,
    PageRequest,
    Receive,
    Response,
    Send,
)
from arbormcp._support.signing import Signer
from arbormcp._support.tracebacks import log_incident
from arbormcp._support.urls import OAUTH_PATH, OPENID_PATH
from arbormcp._wire.errors import Refusal
from arbormcp._wire.outcomes import outcome_of_failure
from arbormcp._wire.principal import Principal, SignedIn, scope_set

from . import web
from .assertions import Assertions
from .backchannel import Backchannel
from .browser import BrowserFlow
from .clients import Clients, Redirects
from .documents import Documents
from .grants import Grants
from .pages import error_page
from .providers import Provider
from .records import Identity, TokenSigner, Vault
from .round_trip import RoundTrips
from .visitors import Visitors
from .web import OAuthError, json_response

Handler = Callable[[PageRequest], Awaitable[Response]]

log = get_logger("arbormcp.auth")


class LoginOptions(Struct, frozen=True, kw_only=True):
    """The arguments of a `Login` that are not about its provider, once checked."""

    resource: str
    allow: Callable[..., Any]
    redirects: Redirects
    client_documents: bool
    documents_proxy: str | None
    assertion_issuers: Sequence[Issuer]
    assertion_clients: Mapping[str, str] | None


class Service:
    """`advertised` gives the scopes to publish."""

    def __init__(
        self,
        hosting: Hosting,
        provider: Provider,
        options: LoginOptions,
        advertised: Callable[[], list[str]],
    ) -> None:
        keys, resource = hosting.state_keys, options.resource
        store, signer = hosting.broadcasts.store, partial(Signer, keys, resource)
        self.seen = TokenCache()
        self._forgettings = 0
        self._hosting = hosting
        self._options = options
        self._tokens = TokenSigner(keys, resource)
        # Tied to the provider, so that its tokens are never sent to a later one.
        vault = Vault(store, keys, [resource, provider.url, provider.app.client_id])
        self.grants = Grants(
            vault,
            self._tokens,
            provider,
            self._admit,
            self._announce_end,
            hosting.record,
        )
        hosting.broadcasts.handlers["revoked"] = self._forget
        hosting.broadcasts.resyncs.append(self._forget_all)

        trips = RoundTrips(provider, vault, resource)
        base_url = application_url(resource, "")
        hosting.pages.host = self.visitors = Visitors(
            hosting.pages, provider, trips, vault, signer("login link"), base_url
        )
        documents = (
            Documents(options.documents_proxy) if options.client_documents else None
        )
        clients = Clients(signer("login client"), options.redirects, documents)
        front = BrowserFlow(
            resource=resource,
            server_name=hosting.server_name,
            clients=clients,
            provider=provider,
            trips=trips,
            visitors=self.visitors,
            grants=self.grants,
            admit=self._admit,
            vault=vault,
            signer=signer("login consent"),
            record=hosting.record,
        )
        back = Backchannel(
            resource=resource,
            advertised=advertised,
            clients=clients,
            assertions=Assertions(store, resource, options.assertion_issuers),
            assertion_clients=options.assertion_clients,
            tokens=self._tokens,
            grants=self.grants,
        )
        page = partial(self._serve, error_page)
        api = partial(self._serve, _error_document)
        self._endpoints = {
            OAUTH_PATH: partial(api, ["GET"], back.metadata),
            OPENID_PATH: partial(api, ["GET"], back.metadata),
            web.KEYS_PATH: partial(api, ["GET"], back.keys),
            web.REGISTER_PATH: partial(api, ["POST"], back.register),
            web.TOKEN_PATH: partial(api, ["POST"], back.token),
            web.REVOKE_PATH: partial(api, ["POST"], back.revoke),
            web.AUTHORIZE_PATH: partial(page, ["GET"], front.authorize),
            web.CONSENT_PATH: partial(page, ["POST"], front.consent),
            web.CALLBACK_PATH: partial(page, ["GET"], front.callback),
            web.FAILURE_PATH: partial(page, ["GET"], front.failure),
        }

    def endpoint(self, path: str) -> Endpoint | None:
        """The ASGI application for a path, if that is one of ours."""
        if path.startswith(web.PAGES_PATH):
            serve = partial(self.visitors.serve, path.removeprefix(web.PAGES_PATH))
            return partial(self._serve, _error_notice, ["GET", "POST"], serve)
        return self._endpoints.get(path)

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
        # A revocation that came while the store was answering found nothing to forget.
        if forgettings == self._forgettings:
            self.seen.remember(digest, principal, expires)
        return principal

    async def _admit(self, identity: Identity) -> Collection[str] | None:
        """The scopes that `allow=` gives a person, or None if it refuses them."""
        try:
            allow, claims = self._options.allow, dict(identity.claims)
            scopes = _scopes_in(await self._hosting.hooks.call(allow, claims))
        except Exception as error:
            incident = log_incident(log, error)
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
        def holds_it(principal: Principal) -> bool:
            return isinstance(principal, SignedIn) and principal.grant == grant_id

        self._forgettings += 1
        self.seen.forget(holds_it)
        self._hosting.end_streams(holds_it)

    async def _forget_all(self) -> None:
        """Any grant may have ended while the store was out of reach."""
        self._forgettings += 1
        self.seen = TokenCache()

    async def _serve(
        self,
        show: Callable[[OAuthError], Response],
        methods: list[str],
        handler: Handler,
        scope: Message,
        receive: Receive,
        send: Send,
    ) -> None:
        root_path = scope.get("root_path", "").rstrip("/")
        base_url = application_url(self._options.resource, root_path)
        try:
            if scope["method"] not in methods:
                raise BadRequest(f"Use {' or '.join(methods)} here.", 405)
            response = await handler(
                await PageRequest.from_asgi(base_url, scope, receive)
            )
        except BadRequest as error:
            response = show(self._recorded(OAuthError.of(error)))
        except Refusal as refusal:
            outage = OAuthError("temporarily_unavailable", refusal.message, 503)
            response = show(self._recorded(outage))
        if response.status == 405:
            response.headers["allow"] = ", ".join(methods)
        elif response.status == 503:
            response.headers["retry-after"] = str(RETRY_AFTER)
        await response.send(send)

    def _recorded(self, error: OAuthError) -> OAuthError:
        outcome = outcome_of_failure(error.status)
        self._hosting.record("sign-in", outcome, detail=str(error), by_stranger=True)
        return error


def _error_document(error: OAuthError) -> Response:
    return json_response(error.fields(), error.status)


def _error_notice(error: OAuthError) -> Response:
    return notice("This cannot be shown", str(error), status=error.status)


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
