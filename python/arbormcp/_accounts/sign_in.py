"""A person's own sign-in to a mounted server: getting, renewing and ending it."""

import secrets
from collections.abc import Generator
from contextlib import suppress
from hmac import compare_digest

import httpx
from msgspec import Struct
from msgspec.structs import replace

from arbormcp._auth.login.records import Vault, hashed
from arbormcp._client.connection import connect
from arbormcp._client.errors import ConnectionFailed, SignInFailed, TimedOut
from arbormcp._client.oauth import grants
from arbormcp._client.oauth.bearer import Bearer
from arbormcp._client.oauth.discovery import (
    FETCH_SECONDS,
    Challenge,
    RefusedByIssuer,
    challenge_of,
    discover,
    server_at,
)
from arbormcp._client.oauth.grants import CodeFlow, Grant
from arbormcp._client.remote import Remote
from arbormcp._oauth.metadata import ServerMetadata
from arbormcp._oauth.token_endpoint import ClientIdentity
from arbormcp._pages.messages import BadRequest, Parameters
from arbormcp._wire.errors import Refusal, RPCError, ToolError
from arbormcp._wire.principal import OFFLINE_ACCESS

from .declared import Declared, SignInOptions
from .keyring import DAY, Account, Keyring

PENDING_LIFETIME = 900.0
REGISTRATION_LIFETIME = 30 * DAY

_RESPONSE_FIELDS = ("code", "iss", "error", "error_description")


class _Pending(Struct, frozen=True):
    """A person who is away at the server's issuer."""

    state: str
    flow: CodeFlow


class SignIn:
    """One person's way to a server's issuer and back, which any worker can finish.

    Its methods raise `ConnectionFailed`. Each server has a `redirect_uri` of its own,
    so that one cannot have another's code sent to it (RFC 9700, 4.4.2).
    """

    def __init__(
        self, vault: Vault, owner: str, login: Declared, remote: Remote, redirect: str
    ) -> None:
        assert login._sign_in is not None
        self._vault = vault
        self._options = login._sign_in
        self._remote = remote
        self._redirect_uri = redirect
        self._pending = f"accounts:pending:{hashed(owner, login._key)}"

    async def begin(self, client_name: str, previous: Account | None) -> str:
        """Where to send the browser."""
        options, challenge = self._options, await self._challenge()
        protection = await discover(
            server_at(options.url),
            challenge,
            options.issuer,
            has_secret=options.client_secret is not None,
        )
        issuer = protection.issuer
        grants.check_supports_code_flow(issuer)
        scopes = options.scopes
        if scopes is None:
            scopes = challenge.scopes or tuple(protection.scopes)
        if previous is not None and previous.grant is not None:
            scopes += previous.grant.scopes + previous.lacks
        scopes = grants.with_offline_access(tuple(dict.fromkeys(scopes)), issuer)
        if options.client_id:
            client = grants.identity_at(
                issuer, options.client_id, options.client_secret
            )
        else:
            client = await self._registered(issuer, client_name, scopes)
        return await self._leave(issuer, Grant.wanted(protection, client, scopes))

    async def finish(self, query: Parameters) -> Grant | str:
        """The grant, or where to send the browser again. May raise `BadRequest`."""
        pending = await self._vault.get(self._pending, _Pending)
        state = query.get("state").encode(errors="replace")
        is_ours = pending is not None and compare_digest(pending.state.encode(), state)
        # Taken, so that of two requests with one code only one redeems it.
        if not (pending and is_ours and await self._vault.store.take(self._pending)):
            raise BadRequest(
                "This sign-in is too old, or was not begun with this account. Open the "
                "link again."
            )
        flow, wanted = pending.flow, pending.flow.wanted
        fields = {name: query.get(name) for name in _RESPONSE_FIELDS if query.get(name)}
        try:
            return await flow.finish(fields)
        except RefusedByIssuer as error:
            if error.code == "invalid_client":
                await self._vault.store.take(self._client(flow.issuer, wanted.scopes))
            if not grants.refuses_offline_access(
                error, wanted.scopes, self._options.scopes
            ):
                raise
        scopes = tuple(one for one in wanted.scopes if one != OFFLINE_ACCESS)
        return await self._leave(flow.issuer, replace(wanted, scopes=scopes))

    async def _leave(self, issuer: ServerMetadata, wanted: Grant) -> str:
        flow = CodeFlow.begin(issuer, wanted, self._redirect_uri)
        pending = _Pending(secrets.token_urlsafe(32), flow)
        await self._vault.put(self._pending, pending, PENDING_LIFETIME)
        return flow.authorization_url(pending.state)

    async def _challenge(self) -> Challenge:
        """What the server asks of a client that has no token."""
        probe = _Probe()
        remote = Remote(self._options.url, headers=self._remote.headers, auth=probe)
        # If the server is down, discovery says so.
        with suppress(ConnectionFailed, RPCError, TimedOut):
            async with connect(remote, timeout=FETCH_SECONDS):
                pass
        return probe.challenge

    async def _registered(
        self, issuer: ServerMetadata, name: str, scopes: tuple[str, ...]
    ) -> ClientIdentity:
        """One client serves everyone, since issuers limit how many they keep."""
        record = self._client(issuer, scopes)
        client = await self._vault.get(record, ClientIdentity)
        # An issuer that has forgotten a client tells only the browser. So a client
        # from which this person has not come back is not used again.
        earlier = await self._vault.get(self._pending, _Pending)
        if client is None or (earlier and earlier.flow.wanted.identity == client):
            client = await grants.register(
                issuer, name, self._redirect_uri, scopes, "web"
            )
            await self._vault.put(record, client, REGISTRATION_LIFETIME)
        return client

    def _client(self, issuer: ServerMetadata, scopes: tuple[str, ...]) -> str:
        return f"accounts:client:{hashed(issuer.issuer, self._redirect_uri, *scopes)}"


class _Probe(httpx.Auth):
    challenge = Challenge()

    def auth_flow(
        self, request: httpx.Request
    ) -> Generator[httpx.Request, httpx.Response, None]:
        response = yield request
        if response.status_code == 401:
            self.challenge = challenge_of(response)


class PersonsBearer(Bearer):
    """Signs one person's requests, for one version of their account.

    It can open no browser, so its errors name the page on which to sign in again.
    """

    def __init__(
        self, keyring: Keyring, owner: str, login: Declared, account: Account
    ) -> None:
        super().__init__(None)
        assert login._sign_in is not None
        self._keyring = keyring
        self._owner = owner
        self._key = login._key
        self._options = login._sign_in
        self._server = server_at(self._options.url)
        self._account = account
        self._page = keyring.page

    async def is_usable(self) -> bool:
        """Renews the token if that is due."""
        try:
            grant = await self._current(self._server)
        except SignInFailed as error:
            raise ToolError(
                f"The sign-in to {self._account.title} cannot be renewed. {error} The "
                f"call did not run. The user can open {self._page} to sign in again."
            ) from None
        if grant is not None:
            grant.hide_secrets()
        return grant is not None

    async def _load(self, server: httpx.URL) -> Grant | None:
        return self._account.grant

    async def _renew(self, server: httpx.URL, grant: Grant) -> Grant | None:
        try:
            # A refresh token often works only once, and its second use ends the
            # sign-in. So the record is read, and written again, under one lock.
            async with self._keyring.editing(self._owner) as accounts:
                renewed = await self._renew_in(accounts, grant)
        except Refusal as outage:
            raise ConnectionFailed(outage.message) from None
        self._grants[server] = renewed
        return renewed

    async def _renew_in(self, accounts: dict[str, Account], old: Grant) -> Grant | None:
        account = self._own(accounts)
        if account is None or (stored := account.grant) is None:
            return None
        if stored.access_token != old.access_token and not stored.is_stale:
            stored.hide_secrets()
            return stored  # Another worker has renewed it.
        try:
            if stored.refresh_token is not None:
                renewed = await grants.refresh(as_configured(stored, self._options))
                accounts[self._key] = replace(account, grant=renewed)
                return renewed
        except RefusedByIssuer as error:
            # The operator's wrong client secret must not end everyone's sign-in.
            if error.code != "invalid_grant" and self._options.client_id:
                raise
        accounts[self._key] = replace(account, has_ended=True)
        return None

    async def _sign_in(
        self, server: httpx.URL, challenge: Challenge, previous: Grant | None
    ) -> Grant:
        needs_more = challenge.error == "insufficient_scope"
        with suppress(Refusal):  # The next request comes here again.
            async with self._keyring.editing(self._owner) as accounts:
                if (account := self._own(accounts)) and needs_more:
                    lacks = tuple(dict.fromkeys(account.lacks + challenge.scopes))
                    accounts[self._key] = replace(account, lacks=lacks)
                elif account:
                    accounts[self._key] = replace(account, has_ended=True)
        problem = "lacks a permission" if needs_more else "has ended"
        raise SignInFailed(
            f"The user's sign-in to it {problem}. Ask them to open {self._page} and "
            "sign in again."
        )

    def _own(self, accounts: dict[str, Account]) -> Account | None:
        """None if the person has since replaced or removed it."""
        account = accounts.get(self._key)
        if account is None or account.version != self._account.version:
            return None
        return None if account.has_ended else account


def as_configured(grant: Grant, options: SignInOptions | None) -> Grant:
    """With the client's secret as it is today, since an operator may change that."""
    if options is None or not options.client_id:
        return grant
    return grant.with_secret(options.client_secret)


async def revoke(account: Account, options: SignInOptions | None) -> bool:
    """Gives whether the issuer has ended the sign-in too."""
    assert account.grant is not None
    with suppress(ConnectionFailed):
        grant = as_configured(account.grant, options)
        return await grants.revoke(grant, server_at(account.server))
    return False
