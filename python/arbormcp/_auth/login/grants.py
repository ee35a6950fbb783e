"""The life of a grant: its code, its tokens, their renewal, and its end."""

import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager
from hmac import compare_digest

import anyio
import msgspec
from msgspec.structs import replace

from arbormcp._auth.bearer import unavailable
from arbormcp._auth.claims import Invalid
from arbormcp._log.logger import get_logger
from arbormcp._oauth.token_endpoint import pkce_challenge
from arbormcp._store.lock import locked
from arbormcp._wire.messages import Json

from .providers import Provider, is_due
from .records import (
    ACCESS_LIFETIME,
    AuthorizationRequest,
    Grant,
    Identity,
    TokenSigner,
    Vault,
    hashed,
)
from .web import OAuthError

CODE_LIFETIME = 60.0
GRANT_LIFETIME = 30 * 86_400.0
# For a client that lost our answer, or that refreshed from two windows at once.
RETRY_WINDOW = 10.0

Admit = Callable[[Identity], Awaitable[Collection[str] | None]]

log = get_logger("arbormcp.auth")


class RequestingClient(msgspec.Struct, frozen=True):
    """The client at the token endpoint, and whether it has proved so with its key."""

    id: str
    has_signed: bool

    def check_signed(self, must_sign: bool) -> None:
        if must_sign and not self.has_signed:
            problem = "This client must authenticate with private_key_jwt."
            raise OAuthError("invalid_client", problem)


class Grants:
    """Begins, renews and ends grants.

    Its methods raise `OAuthError`, or a `Refusal` if store or provider is down. `admit`
    gives the scopes that a person may have, or None. `announce_end` tells the
    workers to forget a grant's tokens. `record` writes to the audit log.
    """

    def __init__(
        self,
        vault: Vault,
        tokens: TokenSigner,
        provider: Provider,
        admit: Admit,
        announce_end: Callable[[str], Awaitable[None]],
        record: Callable[..., None],
    ) -> None:
        self._vault = vault
        self._tokens = tokens
        self._provider = provider
        self._admit = admit
        self._announce_end = announce_end
        self._record = record

    async def begin(
        self, asked: AuthorizationRequest, identity: Identity, allowed: Collection[str]
    ) -> str:
        """A code for the client. The grant ends with it, unless it is redeemed."""
        scopes, expires = _narrowed(allowed, asked.scopes), time.time() + GRANT_LIFETIME
        grant = Grant(
            identity, asked.scopes, scopes, expires, must_sign=asked.must_sign
        )
        code = secrets.token_urlsafe(32)
        # Named after its code, so that a spent code still leads to what it gave.
        grant_id = hashed(code)
        await self._vault.put(_grant(grant_id), grant, CODE_LIFETIME)
        await self._vault.put(_code(grant_id), (asked, scopes), CODE_LIFETIME)
        return code

    async def begin_asserted(
        self, identity: Identity, asserted: Collection[str], wanted: list[str]
    ) -> Json:
        """One access token. For the next, the client asks its provider again."""
        allowed = await self._admit(identity)
        outcome = "denied" if allowed is None else "ok"
        self._record("sign-in", outcome, principal=identity.id, detail="By assertion.")
        if allowed is None:
            raise _invalid_grant("This account may not use this server.")
        scopes = _narrowed(set(allowed).intersection(asserted), wanted)
        grant = Grant(identity, wanted, scopes, time.time() + ACCESS_LIFETIME)
        grant_id = secrets.token_hex(32)
        await self._vault.put(_grant(grant_id), grant, ACCESS_LIFETIME)
        return self._tokens.issue_access(grant_id, scopes, grant.expires)

    async def redeem(
        self, code: str, client: RequestingClient, redirect_uri: str, verifier: str
    ) -> Json:
        """The first tokens of a grant."""
        grant_id = hashed(code)
        # Taken, not read, so that of two who bring the code at once only one has it.
        found = await self._vault.take(
            _code(grant_id), tuple[AuthorizationRequest, list[str]]
        )
        if found is None:
            await self.end(grant_id, "its code was used twice")
            raise _invalid_grant("The code is unknown, used or too old.")
        asked, scopes = found
        if client.id != asked.client_id:
            raise _invalid_grant("The code is another client's.")
        client.check_signed(asked.must_sign)
        # OAuth 2.1 lets a client leave it out, since the verifier does its work.
        if redirect_uri not in ("", asked.redirect_uri):
            raise _invalid_grant("The code was sent to another redirect_uri.")
        if not compare_digest(pkce_challenge(verifier), asked.challenge):
            raise _invalid_grant("The code_verifier does not match the challenge.")
        # If a second use of the code has ended the grant already, so it stays.
        grant = await self.find(grant_id)
        if grant is not None:
            await self._save(grant_id, grant)
        expires = time.time() + GRANT_LIFETIME
        return self._tokens.issue(grant_id, client.id, scopes, 0, expires)

    async def refresh(
        self, token: str, client: RequestingClient, wanted: list[str]
    ) -> Json:
        """New tokens, if the provider and `admit` still agree."""
        opened = self._tokens.open_refresh(token, client.id)
        if opened is None:
            raise _invalid_grant("The refresh token is not valid for this client.")
        grant_id, generation = opened
        async with self._locked(grant_id):
            grant = await self._existing(grant_id)
            client.check_signed(grant.must_sign)
            if grant.asked_scopes and not set(wanted).issubset(grant.asked_scopes):
                raise OAuthError("invalid_scope", "More scopes need a new sign-in.")
            if generation == grant.generation:
                grant = await self._rotated(grant_id, grant)
            elif not _is_retry(grant, generation):
                raise await self._ended(grant_id, "an old refresh token was used")
        scopes = _narrowed(grant.scopes, wanted)
        return self._tokens.issue(
            grant_id, client.id, scopes, grant.generation, grant.expires
        )

    async def upstream_token(self, grant_id: str) -> str:
        """The provider's access token, renewed if it is due."""
        grant = await self._existing(grant_id)
        if is_due(grant.identity):
            async with self._locked(grant_id):
                grant = await self._existing(grant_id)
                if is_due(grant.identity):  # or else another caller got there first
                    grant = await self._renewed(grant_id, grant)
        if not grant.identity.access_token:
            raise _invalid_grant(
                "This needs a sign-in through the browser. An identity assertion "
                "brings no token of the provider's."
            )
        return grant.identity.access_token

    async def find(self, grant_id: str) -> Grant | None:
        return await self._vault.get(_grant(grant_id), Grant)

    async def end(self, grant_id: str, reason: str) -> None:
        """Revoke it, here and at the provider, if there is such a grant."""
        # Once it is gone, nobody else will tell the workers or the provider.
        with anyio.CancelScope(shield=True):
            grant = await self._vault.take(_grant(grant_id), Grant)
            if grant is not None:
                log.info("Ended a sign-in", reason=reason)
                self._record(
                    "sign-out", "ok", principal=grant.identity.id, detail=reason
                )
                await self._announce_end(grant_id)
                await self._provider.revoke(grant.identity)

    async def _existing(self, grant_id: str) -> Grant:
        grant = await self.find(grant_id)
        if grant is None:
            raise _sign_in_again()
        return grant

    async def _rotated(self, grant_id: str, grant: Grant) -> Grant:
        grant = await self._renewed(grant_id, grant)
        try:
            identity = await self._provider.confirm(grant.identity)
        except Invalid as error:
            raise await self._ended(grant_id, str(error)) from None
        allowed = await self._admit(identity)
        if allowed is None:
            raise await self._ended(grant_id, "allow= refuses the person")
        grant = replace(
            grant,
            identity=identity,
            scopes=sorted(set(allowed).intersection(grant.scopes)),
            generation=grant.generation + 1,
            rotated_at=time.time(),
        )
        if not await self._save(grant_id, grant):
            raise _sign_in_again()
        return grant

    async def _renewed(self, grant_id: str, grant: Grant) -> Grant:
        """Saved at once, whatever follows: the provider's old token may be spent."""
        try:
            identity = await self._provider.renew(grant.identity)
        except Invalid as error:
            raise await self._ended(grant_id, str(error)) from None
        if identity is not grant.identity:
            grant = replace(grant, identity=identity)
            if not await self._save(grant_id, grant):
                # It was revoked meanwhile, by someone who had only the old tokens.
                await self._provider.revoke(identity)
                raise _sign_in_again()
        return grant

    async def _save(self, grant_id: str, grant: Grant) -> bool:
        """Never brings back a grant that was ended meanwhile."""
        ttl = max(grant.expires - time.time(), 0.001)
        return await self._vault.replace(_grant(grant_id), grant, ttl)

    async def _ended(self, grant_id: str, reason: str) -> OAuthError:
        await self.end(grant_id, reason)
        return _sign_in_again()

    def _locked(self, grant_id: str) -> AbstractAsyncContextManager[None]:
        too_slow = unavailable("Renewing the sign-in took too long.")
        return locked(self._vault.store, f"login:lock:{grant_id}", too_slow)


def _narrowed(scopes: Collection[str], asked: Collection[str]) -> list[str]:
    """To ask for no scope is to ask for all."""
    if not asked:
        return sorted(scopes)
    return sorted(set(scopes).intersection(asked))


def _is_retry(grant: Grant, generation: int) -> bool:
    just_rotated = time.time() - grant.rotated_at <= RETRY_WINDOW
    return just_rotated and generation == grant.generation - 1


def _grant(grant_id: str) -> str:
    return f"login:grant:{grant_id}"


def _code(grant_id: str) -> str:
    return f"login:code:{grant_id}"


def _invalid_grant(description: str) -> OAuthError:
    return OAuthError("invalid_grant", description)


def _sign_in_again() -> OAuthError:
    return _invalid_grant("The sign-in has ended. Sign in again.")
