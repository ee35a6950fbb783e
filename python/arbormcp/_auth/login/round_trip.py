"""A browser's trip to the identity provider and back, for a client or for a page.

Anyone can begin a trip, so beginning one stores nothing: what we need on the way back
travels encrypted in `state`, tied to the browser's cookie. Only a request too large
for a URL is stored, and only those share a limit.
"""

import re
import secrets

import anyio
from msgspec.structs import replace

from arbormcp._auth.claims import Invalid
from arbormcp._log.logger import get_logger
from arbormcp._oauth.token_endpoint import pkce_challenge
from arbormcp._pages.messages import PageRequest, Response, redirect, with_query
from arbormcp._store.store import MARKER

from .providers import OfflineRefused, Provider
from .records import Identity, PendingSignIn, Vault, hashed
from .web import CALLBACK_PATH, Cookie, OAuthError

# For the whole sign-in, from the consent page on. `BrowserLogin` waits as long.
SIGN_IN_LIFETIME = 300
MAX_SEALED_STATE = 2000  # characters
MAX_STORED_TRIPS = 10_000  # begun within one such lifetime

RANDOM_256_BITS = re.compile(r"[A-Za-z0-9_-]{43}")

log = get_logger("arbormcp.auth")


class SignInCancelled(Exception):
    """The provider sent the person back without a code."""


class RoundTrips:
    """Its methods raise a 503 `Refusal` if the store or the provider is down."""

    def __init__(self, provider: Provider, vault: Vault, resource: str) -> None:
        self.cookie = Cookie("arbormcp-login", resource, SIGN_IN_LIFETIME)
        self._provider = provider
        self._vault = vault

    def browser_id(self, request: PageRequest) -> str:
        """The value for its cookie. One that it has is kept, for its other tabs."""
        browser = self.cookie.read(request)
        if RANDOM_256_BITS.fullmatch(browser):
            return browser
        return secrets.token_urlsafe(32)

    async def begin(
        self,
        request: PageRequest,
        pending: PendingSignIn,
        *,
        other_account: bool = False,
    ) -> Response:
        """Send the browser to the provider."""
        browser = self.browser_id(request)
        pending = replace(
            pending, verifier=secrets.token_urlsafe(32), nonce=secrets.token_urlsafe(16)
        )
        endpoint, particular = await self._provider.authorization_endpoint(
            pending.nonce, offline=pending.offline, other_account=other_account
        )
        # No `resource`: it names this server, and Entra refuses it.
        parameters = {
            "response_type": "code",
            "client_id": self._provider.app.client_id,
            "redirect_uri": request.base_url + CALLBACK_PATH,
            "scope": " ".join(await self._provider.scopes(offline=pending.offline)),
            "state": await self._state_for(pending, browser),
            "code_challenge": pkce_challenge(pending.verifier),
            "code_challenge_method": "S256",
        }
        onward = redirect(with_query(endpoint, parameters | particular))
        return self.cookie.set(onward, browser)

    async def returning(self, request: PageRequest) -> PendingSignIn:
        """The trip that a browser comes back from. Raises `OAuthError` if none."""
        state, browser = request.query().get("state"), self.cookie.read(request)
        pending = self._vault.open_text(_sealed_for(browser), state, PendingSignIn)
        if pending is None:
            pending = await self._vault.take(_stored(state, browser), PendingSignIn)
        if pending is None or pending.has_expired:
            raise start_again()
        return pending

    async def identity(self, request: PageRequest, pending: PendingSignIn) -> Identity:
        """Who signed in. Raises `SignInCancelled` or `Invalid` if nobody did.

        Raises `OAuthError` if this trip has given an identity before.
        """
        query = request.query()
        if query.get("error") or not query.get("code"):
            code = query.get("error")[:100]
            description = query.get("error_description")[:500]
            log.info("The provider refused a sign-in", error=code, reason=description)
            if code == "invalid_scope":
                raise OfflineRefused("the provider answered invalid_scope")
            if code == "access_denied":
                raise SignInCancelled
            raise Invalid(f"the provider answered {code or 'with no code'}")
        form = {
            "grant_type": "authorization_code",
            "code": query.get("code"),
            "redirect_uri": request.base_url + CALLBACK_PATH,
            "code_verifier": pending.verifier,
        }
        # Marked first, since a provider that sees a code twice revokes what it gave.
        store, mark = self._vault.store, f"login:used:{hashed(pending.verifier)}"
        if not await store.add(mark, MARKER, SIGN_IN_LIFETIME):
            raise start_again()
        try:
            return await self._provider.redeem(form, pending.nonce)
        except BaseException:
            # Or strangers could fill the store, by coming back with made-up codes.
            with anyio.CancelScope(shield=True):
                await store.take(mark)
            raise

    async def _state_for(self, pending: PendingSignIn, browser: str) -> str:
        state = self._vault.seal_text(_sealed_for(browser), pending)
        if len(state) <= MAX_SEALED_STATE:
            return state
        begun, _ = await self._vault.store.count("login:begun", SIGN_IN_LIFETIME)
        if begun > MAX_STORED_TRIPS:
            problem = "Too many people are signing in. Try again in a few minutes."
            raise OAuthError("temporarily_unavailable", problem, 503)
        state = secrets.token_urlsafe(32)
        await self._vault.put(_stored(state, browser), pending, SIGN_IN_LIFETIME)
        return state


def start_again() -> OAuthError:
    return OAuthError(
        "invalid_request",
        "This sign-in is over, is too old, or began in another browser. Start again "
        "from your app, with cookies allowed.",
    )


def _sealed_for(browser: str) -> str:
    return f"login:state:{browser}"


def _stored(state: str, browser: str) -> str:
    """Named after both, so that another browser can neither use it nor use it up."""
    return f"login:pending:{hashed(state, browser)}"
