"""The endpoints that a person's browser visits: authorize, consent and callback."""

import re
import secrets
import time

import msgspec

from arbormcp._auth.claims import Invalid
from arbormcp._log.logger import get_logger
from arbormcp._support.signing import Signer
from arbormcp._wire.errors import Refusal

from .clients import Clients, is_on_this_device
from .grants import Grants, challenge_of
from .pages import Consent, consent_page, error_page
from .providers import Provider
from .records import AuthorizationRequest, PendingSignIn, Vault, hashed
from .web import (
    CALLBACK_PATH,
    CONSENT_PATH,
    OAuthError,
    Parameters,
    Request,
    Response,
    check_resource,
    redirect,
    requested_scopes,
    with_query,
)

STEP_LIFETIME = 600  # for consenting, and again for signing in
MAX_PENDING = 10_000  # begun within one such period
MAX_STATE_LENGTH = 4096

# The prefix keeps other hosts, subdomains included, from planting the cookie.
COOKIE = "__Host-arbormcp-login"
_COOKIE_ATTRIBUTES = f"Path=/; Secure; HttpOnly; SameSite=Lax; Max-Age={STEP_LIFETIME}"
_256_BITS = re.compile(r"[A-Za-z0-9_-]{43}")

log = get_logger("arbormcp.auth")


class BrowserFlow:
    """An `OAuthError` that its endpoints raise is shown, and never redirected."""

    def __init__(
        self,
        *,
        resource: str,
        server_name: str,
        clients: Clients,
        provider: Provider,
        grants: Grants,
        vault: Vault,
        signer: Signer,
    ) -> None:
        self._resource = resource
        self._server_name = server_name
        self._clients = clients
        self._provider = provider
        self._grants = grants
        self._vault = vault
        self._signer = signer

    async def authorize(self, request: Request) -> Response:
        """Ask for consent, every time.

        The provider knows only this server, and remembers having said yes to it. So
        without this page, any client could ride on that answer.
        """
        query = request.query()
        client_id = query.require("client_id")
        client = await self._clients.find(client_id)
        redirect_uri = self._clients.redirect_for(client, query.get("redirect_uri"))
        state = query.get("state")
        if len(state.encode()) > MAX_STATE_LENGTH:
            raise OAuthError("invalid_request", "The state is too long.")
        try:
            check_resource(query, self._resource)
            scopes = requested_scopes(query)
            asked = AuthorizationRequest(
                client_id, redirect_uri, _challenge(query), scopes, state
            )
        except OAuthError as error:
            way_back = _way_back(request, redirect_uri, state, error.fields())
            if is_on_this_device(redirect_uri):
                return redirect(way_back)
            # Anyone can register a site, so a redirect with no question asked would
            # let this server's name lead people to it.
            return error_page(error, way_back)

        browser = request.cookie(COOKIE)  # kept, since another tab may be using it
        if not _256_BITS.fullmatch(browser):
            browser = secrets.token_urlsafe(32)
        ticket = self._signer.seal(asked, time.time() + STEP_LIFETIME, browser)
        consent = Consent(
            client,
            redirect_uri,
            self._server_name,
            scopes,
            self._provider.label,
            await self._provider.scopes(),
        )
        page = consent_page(consent, request.issuer + CONSENT_PATH, ticket)
        return _with_cookie(page, browser)

    async def consent(self, request: Request) -> Response:
        """Take the person's answer, and on a yes send them to the provider."""
        form = await request.form()
        browser = request.cookie(COOKIE)
        opened = self._signer.open(form.get("request"), browser)
        if opened is None:
            raise _start_again()
        asked = msgspec.convert(opened[0], AuthorizationRequest)
        if form.get("decision") != "allow":
            denial = OAuthError("access_denied", "The person said no.")
            return _return(request, asked, denial.fields())

        await self._check_room()
        state = secrets.token_urlsafe(32)
        pending = PendingSignIn(
            asked, secrets.token_urlsafe(32), secrets.token_urlsafe(32)
        )
        endpoint, particular = await self._provider.authorization_endpoint(
            pending.nonce
        )
        await self._vault.put(_pending(state, browser), pending, STEP_LIFETIME)
        # No `resource`: it names this server, and Entra refuses it.
        parameters = {
            "response_type": "code",
            "client_id": self._provider.app.client_id,
            "redirect_uri": request.issuer + CALLBACK_PATH,
            "scope": " ".join(await self._provider.scopes()),
            "state": state,
            "code_challenge": challenge_of(pending.verifier),
            "code_challenge_method": "S256",
        }
        onward = redirect(with_query(endpoint, parameters | particular))
        return _with_cookie(onward, browser)

    async def callback(self, request: Request) -> Response:
        """Take the provider's answer, and send the person back to the client."""
        query = request.query()
        name = _pending(query.get("state"), request.cookie(COOKIE))
        pending = await self._vault.take(name, PendingSignIn)
        if pending is None:
            raise _start_again()
        try:
            answer = {"code": await self._code_for(request, query, pending)}
        except OAuthError as error:
            answer = error.fields()
        except Refusal as refusal:
            answer = OAuthError("temporarily_unavailable", refusal.message).fields()
        return _return(request, pending.asked, answer)

    async def _code_for(
        self, request: Request, query: Parameters, pending: PendingSignIn
    ) -> str:
        refused = OAuthError("access_denied", "The provider did not sign you in.")
        if query.get("error") or not query.get("code"):
            log.info(
                "The provider refused a sign-in",
                error=query.get("error")[:100],
                description=query.get("error_description")[:500],
            )
            raise refused
        form = {
            "grant_type": "authorization_code",
            "code": query.get("code"),
            "redirect_uri": request.issuer + CALLBACK_PATH,
            "code_verifier": pending.verifier,
        }
        try:
            identity = await self._provider.redeem(form, pending.nonce)
        except Invalid as error:
            log.warning("Refused a sign-in", reason=str(error))
            raise refused from None
        return await self._grants.begin(pending.asked, identity)

    async def _check_room(self) -> None:
        begun, _ = await self._vault.store.count("login:begun", STEP_LIFETIME)
        if begun > MAX_PENDING:
            problem = "Too many people are signing in. Try again in a few minutes."
            raise OAuthError("temporarily_unavailable", problem, 503)


def _challenge(query: Parameters) -> str:
    """The client's PKCE challenge, if it asks for the one flow that there is."""
    if query.require("response_type") != "code":
        raise OAuthError("unsupported_response_type", "The response_type must be code.")
    challenge = query.get("code_challenge")
    is_s256 = query.get("code_challenge_method") == "S256"
    if not (is_s256 and _256_BITS.fullmatch(challenge)):
        raise OAuthError("invalid_request", "PKCE is required, with the method S256.")
    return challenge


def _pending(state: str, browser: str) -> str:
    """Named after both, so that another browser can neither use it nor use it up."""
    return f"login:pending:{hashed(state, browser)}"


def _with_cookie(response: Response, browser: str) -> Response:
    response.headers["set-cookie"] = f"{COOKIE}={browser}; {_COOKIE_ATTRIBUTES}"
    return response


def _return(
    request: Request, asked: AuthorizationRequest, answer: dict[str, str]
) -> Response:
    return redirect(_way_back(request, asked.redirect_uri, asked.state, answer))


def _way_back(
    request: Request, redirect_uri: str, state: str, answer: dict[str, str]
) -> str:
    return with_query(redirect_uri, answer | {"state": state, "iss": request.issuer})


def _start_again() -> OAuthError:
    return OAuthError(
        "invalid_request",
        "This sign-in is over, is too old, or began in another browser. Start again "
        "from your app, with cookies allowed.",
    )
