"""The endpoints that a person's browser visits: authorize, consent and callback."""

import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from arbormcp._auth.claims import Invalid
from arbormcp._log.logger import get_logger
from arbormcp._pages.messages import (
    BadRequest,
    PageRequest,
    Parameters,
    Response,
    redirect,
    with_query,
)
from arbormcp._support.signing import Signer
from arbormcp._wire.errors import Refusal
from arbormcp._wire.outcomes import Outcome

from .clients import Clients, is_on_this_device
from .grants import Admit, Grants
from .pages import Consent, account_name, consent_page, error_page, failure_page
from .providers import Misconfigured, OfflineRefused, Provider
from .records import AuthorizationRequest, Failure, Identity, PendingSignIn, Vault
from .round_trip import (
    RANDOM_256_BITS,
    SIGN_IN_LIFETIME,
    RoundTrips,
    SignInCancelled,
    start_again,
)
from .visitors import Visitors
from .web import (
    CONSENT_PATH,
    FAILURE_PATH,
    OAuthError,
    check_resource,
    requested_scopes,
)

MAX_STATE_LENGTH = 4096

log = get_logger("arbormcp.auth")


class BrowserFlow(msgspec.Struct, frozen=True, kw_only=True):
    """A `BadRequest` that its endpoints raise is shown, and never redirected."""

    resource: str
    server_name: str
    clients: Clients
    provider: Provider
    trips: RoundTrips
    visitors: Visitors
    grants: Grants
    admit: Admit
    vault: Vault
    signer: Signer
    record: Callable[..., None]

    async def authorize(self, request: PageRequest) -> Response:
        """Ask for consent, every time.

        The provider knows only this server, and remembers having said yes to it. So
        without this page, any client could ride on that answer.
        """
        query = request.query()
        client_id = query.require("client_id")
        client = await self.clients.find(client_id)
        redirect_uri = self.clients.redirect_for(client, query.get("redirect_uri"))
        state = query.get("state")
        if len(state.encode()) > MAX_STATE_LENGTH:
            raise OAuthError("invalid_request", "The state is too long.")
        try:
            check_resource(query, self.resource)
            scopes, challenge = requested_scopes(query), _challenge(query)
        except BadRequest as refused:
            error = OAuthError.of(refused)
            way_back = _way_back(request, redirect_uri, state, error.fields())
            if is_on_this_device(redirect_uri):
                return redirect(way_back)
            # Anyone can register a site, so a redirect with no question asked would
            # let this server's name lead people to it.
            return error_page(error, way_back)

        asked = AuthorizationRequest(
            client_id, redirect_uri, challenge, scopes, state, client.must_sign
        )
        browser = self.trips.browser_id(request)
        ticket = self.signer.seal(asked, time.time() + SIGN_IN_LIFETIME, browser)
        consent = Consent(
            client,
            redirect_uri,
            self.server_name,
            scopes,
            self.provider.label,
            await self.provider.scopes(offline=True),
        )
        page = consent_page(consent, request.base_url + CONSENT_PATH, ticket)
        return self.trips.cookie.set(page, browser)

    async def consent(self, request: PageRequest) -> Response:
        """Take the person's answer, and on a yes send them to the provider."""
        form = request.form()
        opened = self.signer.open(form.get("request"), self.trips.cookie.read(request))
        if opened is None:
            raise start_again()
        payload, expires = opened
        asked = msgspec.convert(payload, AuthorizationRequest)
        if form.get("decision") != "allow":
            denial = OAuthError("access_denied", "Deny was chosen on the consent page.")
            self._audit(asked, "declined", detail=str(denial))
            return redirect(_return_url(request, asked, denial.fields()))
        return await self.trips.begin(request, PendingSignIn(asked, expires=expires))

    async def callback(self, request: PageRequest) -> Response:
        """Take the provider's answer, and send the person on to the client or page."""
        pending = await self.trips.returning(request)
        label = self.provider.label
        try:
            identity = await self.trips.identity(request, pending)
        except SignInCancelled:
            text = f"Signing in was cancelled or denied at {label}."
            failure = Failure(pending, "You did not sign in", "access_denied", text)
            self._audit(pending.asked, "declined", detail=text)
        except Invalid as error:
            if isinstance(error, OfflineRefused) and pending.offline:
                # An issuer lists what some clients and people may have, not all.
                return await self.trips.begin(request, replace(pending, offline=False))
            log.warning("Refused a sign-in", reason=str(error))
            self._audit(pending.asked, "unauthenticated", detail=str(error))
            text = f"{label} did not sign you in. The server's log says why."
            failure = Failure(pending, "You were not signed in", "access_denied", text)
        except Refusal as refusal:
            failure = _failure_of(pending, refusal)
            self._audit(pending.asked, "error", detail=refusal.message)
        else:
            return await self._admitted(request, pending, identity)
        return self._failed(request, failure)

    async def failure(self, request: PageRequest) -> Response:
        """Say why a sign-in failed or, with `retry`, go to the provider again."""
        query = request.query()
        name = _failure_name(self.trips.cookie.read(request))
        failure = self.vault.open_text(name, query.get("of"), Failure)
        if failure is None or failure.pending.has_expired:
            raise start_again()
        if query.get("retry"):
            return await self.trips.begin(
                request, failure.pending, other_account=failure.is_of_the_account
            )
        retry = with_query(
            request.base_url + FAILURE_PATH, {"of": query.get("of"), "retry": "1"}
        )
        return failure_page(failure, retry, _way_back_from(request, failure))

    async def _admitted(
        self, request: PageRequest, pending: PendingSignIn, identity: Identity
    ) -> Response:
        """Go on as `allow=` says."""
        try:
            allowed = await self.admit(identity)
            if allowed is not None and pending.asked is not None:
                code = await self.grants.begin(pending.asked, identity, allowed)
                self._audit(pending.asked, "ok", identity)
                return redirect(_return_url(request, pending.asked, {"code": code}))
        except OAuthError as error:
            self._audit(pending.asked, "error", identity, str(error))
            title = "The server has a fault"
            return self._failed(
                request, Failure(pending, title, error.code, str(error))
            )
        except Refusal as refusal:
            self._audit(pending.asked, "error", identity, refusal.message)
            return self._failed(request, _failure_of(pending, refusal))
        self._audit(pending.asked, "denied" if allowed is None else "ok", identity)
        if allowed is not None:
            return self.visitors.welcome(request, pending.page, identity)
        text = f"The account {account_name(identity)} may not use this server."
        title = "This account is not allowed"
        return self._failed(
            request, Failure(pending, title, "access_denied", text, True)
        )

    def _audit(
        self,
        asked: AuthorizationRequest | None,
        outcome: Outcome,
        identity: Identity | None = None,
        detail: str | None = None,
    ) -> None:
        """Of a client, only the address that it is returned to is proven."""
        self.record(
            "sign-in",
            outcome,
            name=asked and asked.redirect_uri,
            principal=identity and identity.id,
            detail=detail,
            by_stranger=identity is None,
        )

    def _failed(self, request: PageRequest, failure: Failure) -> Response:
        way_back = _way_back_from(request, failure)
        # What reads no pages could not follow their links, and its client would wait.
        if way_back and "text/html" not in "".join(request.headers(b"accept")):
            return redirect(way_back)
        # At an address of its own, since a reload here would use the code again.
        name = _failure_name(self.trips.cookie.read(request))
        sealed = self.vault.seal_text(name, failure)
        return redirect(with_query(request.base_url + FAILURE_PATH, {"of": sealed}))


def _challenge(query: Parameters) -> str:
    """The client's PKCE challenge, if it asks for the one flow that there is."""
    if query.require("response_type") != "code":
        raise OAuthError("unsupported_response_type", "The response_type must be code.")
    challenge = query.get("code_challenge")
    is_s256 = query.get("code_challenge_method") == "S256"
    if not (is_s256 and RANDOM_256_BITS.fullmatch(challenge)):
        raise OAuthError("invalid_request", "PKCE is required, with the method S256.")
    return challenge


def _failure_of(pending: PendingSignIn, refusal: Refusal) -> Failure:
    if isinstance(refusal, Misconfigured):
        title, code = "This server is not set up right", "server_error"
    else:
        title, code = "Signing in is not possible just now", "temporarily_unavailable"
    return Failure(pending, title, code, refusal.message)


def _failure_name(browser: str) -> str:
    return f"login:failure:{browser}"


def _way_back_from(request: PageRequest, failure: Failure) -> str:
    """The client's URL that tells it of a failure. A page's visitor has none."""
    if failure.pending.asked is None:
        return ""
    error = OAuthError(failure.code, failure.description)
    return _return_url(request, failure.pending.asked, error.fields())


def _return_url(
    request: PageRequest, asked: AuthorizationRequest, answer: dict[str, str]
) -> str:
    return _way_back(request, asked.redirect_uri, asked.state, answer)


def _way_back(
    request: PageRequest, redirect_uri: str, state: str, answer: dict[str, str]
) -> str:
    return with_query(redirect_uri, answer | {"state": state, "iss": request.base_url})
