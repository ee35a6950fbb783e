"""The client-credentials grant, for a program that acts for no person."""

from collections.abc import Iterable

import httpx

from arbormcp._log.redaction import touch_secrets

from .bearer import Bearer
from .discovery import Challenge, discover
from .grants import Grant, identity_at, redeem


class ClientCredentials(Bearer):
    """An `auth=` that trades a client's id and secret for tokens, kept in memory.

    A call raises `SignInFailed` if no token can be had.

    Args:
        scopes: What to ask for. With none, what the server says that it needs.
        issuer: The only authorization server that may see the secret. With none, it is
            the first that the server names.
    """

    def __init__(
        self,
        client_id: str,
        client_secret: str,
        *,
        scopes: Iterable[str] | None = None,
        issuer: str | None = None,
    ) -> None:
        super().__init__(scopes)
        self._client_id = client_id.strip()
        self._secret = client_secret.strip()
        if not (self._client_id and self._secret):
            raise ValueError("client_id and client_secret must not be empty.")
        self._issuer = issuer
        touch_secrets([self._secret])

    async def _load(self, server: httpx.URL) -> None:
        return None

    async def _renew(self, server: httpx.URL, grant: Grant) -> Grant:
        form = {"grant_type": "client_credentials"}
        if grant.scopes:
            form["scope"] = " ".join(grant.scopes)
        renewed = await redeem(grant, form)
        self._grants[server] = renewed
        return renewed

    async def _sign_in(
        self, server: httpx.URL, challenge: Challenge, previous: Grant | None
    ) -> Grant:
        protection = await discover(server, challenge, self._issuer)
        issuer = protection.issuer
        wanted = Grant(
            issuer.issuer,
            issuer.token_endpoint,
            protection.resource,
            identity_at(issuer, self._client_id, self._secret),
            self._scopes_for(challenge, previous, protection.scopes),
        )
        grant = await self._renew(server, wanted)
        self._issuer = issuer.issuer
        return grant
