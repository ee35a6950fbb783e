"""Serves the pages of other features, each to the person whom it is for.

A link grants nothing. Whoever opens it signs in at the provider, and gets a cookie that
says who they are. The link is signed together with its owner's id, so it opens only
with that person's cookie.
"""

import math
import time

from arbormcp._pages.messages import (
    BadRequest,
    PageRequest,
    Response,
    redirect,
    with_query,
)
from arbormcp._pages.signed_in import SignedInPages
from arbormcp._support.signing import Signer
from arbormcp._support.urls import origin_of
from arbormcp._wire.principal import Principal

from .pages import account_name, wrong_account_page
from .providers import Provider
from .records import NEVER, Identity, PendingSignIn, Vault, Visitor
from .round_trip import SIGN_IN_LIFETIME, RoundTrips
from .web import PAGES_PATH, Cookie

# As long as an access token, since `allow=` is not asked again meanwhile.
VISIT_LIFETIME = 600

_COOKIE = "arbormcp-visitor"


class Visitors:
    """The `PageHost` of a `Login`. `base_url` is where its endpoints are."""

    def __init__(
        self,
        pages: SignedInPages,
        provider: Provider,
        trips: RoundTrips,
        vault: Vault,
        signer: Signer,
        base_url: str,
    ) -> None:
        self.base_url = base_url
        self._pages = pages
        self._provider = provider
        self._trips = trips
        self._vault = vault
        self._signer = signer
        longest_form = math.ceil(max(pages.form_seconds.values(), default=0))
        self._cookie = Cookie(_COOKIE, base_url, VISIT_LIFETIME + longest_form)

    def url(self, name: str) -> str:
        return self.base_url + PAGES_PATH + name

    def can_identify(self, principal: Principal) -> bool:
        return self._provider.is_issuer_of(principal.id)

    def link(self, principal: Principal, name: str, subject: str) -> str:
        link = self._signer.seal(subject, NEVER, name, principal.id)
        return with_query(self.url(name), {"link": link})

    async def serve(self, name: str, request: PageRequest) -> Response:
        """Hand a request to its page, once it is known who has sent it."""
        handler = self._pages.handlers.get(name.partition("/")[0])
        if handler is None:
            raise BadRequest("There is no such page.", 404)
        request.check_same_origin(origin_of(request.base_url))
        query = request.query()
        link = query.get("link")
        here = with_query(PAGES_PATH + name, {"link": link})
        if query.get("switch"):
            return await self._sign_in(request, here, other_account=True)
        visitor = self._vault.open_text(_COOKIE, self._cookie.read(request), Visitor)
        # A form that was shown in time must not lose what the person has typed.
        is_form = request.method == "POST"
        grace = self._pages.form_seconds.get(name, 0) if is_form else 0
        if visitor is None or time.time() >= visitor.expires + grace:
            if is_form:
                raise BadRequest(
                    "This page was open for too long, and nothing was done. Go back, "
                    "reload it, and answer again."
                )
            here = f"{PAGES_PATH}{name}?{request.query_string.decode()}"
            return await self._sign_in(request, here, other_account=False)
        subject = ""
        if link:
            opened = self._signer.open(link, name, visitor.id)
            if opened is None:
                switch = with_query(request.base_url + here, {"switch": "1"})
                return wrong_account_page(visitor.account, switch)
            subject, _ = opened
        return await handler(request, Principal(visitor.id), subject)

    def welcome(self, request: PageRequest, page: str, identity: Identity) -> Response:
        """Send someone who has signed in back to their page."""
        expires = time.time() + VISIT_LIFETIME
        visitor = Visitor(identity.id, account_name(identity), expires)
        onward = redirect(request.base_url + page)
        return self._cookie.set(onward, self._vault.seal_text(_COOKIE, visitor))

    async def _sign_in(
        self, request: PageRequest, page: str, *, other_account: bool
    ) -> Response:
        expires = time.time() + SIGN_IN_LIFETIME
        pending = PendingSignIn(None, page=page, offline=False, expires=expires)
        return await self._trips.begin(request, pending, other_account=other_account)
