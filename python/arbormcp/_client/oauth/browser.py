"""The authorization-code flow, in which a person signs in through a browser."""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import anyio
import httpx
from msgspec.structs import replace

from arbormcp._client.errors import ConnectionFailed, SignInFailed
from arbormcp._loops.tasks import background
from arbormcp._oauth.metadata import ServerMetadata
from arbormcp._oauth.token_endpoint import PRIVATE_KEY_JWT, ClientIdentity
from arbormcp._pages.browser import find_browsers, open_in_browser
from arbormcp._support.text import for_shell
from arbormcp._wire.principal import OFFLINE_ACCESS

from .bearer import Bearer, call_users_function, is_better
from .callback import Callback, listening
from .discovery import (
    FETCH_SECONDS,
    Challenge,
    Protection,
    RefusedByIssuer,
    discover,
    is_same_issuer,
    may_see_secret,
    server_at,
)
from .grants import (
    CodeFlow,
    Grant,
    PrivateKey,
    check_supports_code_flow,
    identity_at,
    refresh,
    refuses_offline_access,
    register,
    revoke,
    with_offline_access,
)
from .token_file import TokenFile, default_path


class BrowserLogin(Bearer):
    """An `auth=` that has the user sign in through a browser, when the server asks.

    Tokens are kept in a file that only the user can read, and are renewed without the
    user. A call raises `SignInFailed` if no token can be had. The time that signing in
    takes does not count towards the call's time-out; cancelling the call ends it.

    Args:
        token_file: By default `arbormcp/tokens.json` in the user's state directory.
        scopes: What to ask for. With none, what the server says that it needs.
        client_id: For a client that is registered already, with its `client_secret`.
        client_metadata_url: This client's own HTTPS document, which is its id at
            authorization servers that take one. With neither, the client registers.
        private_key: For either of those, a PEM key in place of a secret
            (`private_key_jwt`). It needs the `oauth` extra.
        key_id: The `kid` under which the authorization server knows that key.
        client_name: What the consent page calls a client that registers.
        issuer: The only authorization server to use. A `client_secret` needs it, unless
            that is at the server's own origin.
        port: Of `http://127.0.0.1:PORT/callback`. By default, any that is free.
        open_browser: A function, plain or async, that gets the user to a URL.
        timeout: Seconds that the user has.
    """

    def __init__(
        self,
        *,
        token_file: str | os.PathLike[str] | None = None,
        scopes: Iterable[str] | None = None,
        client_id: str | None = None,
        client_secret: str | None = None,
        client_metadata_url: str | None = None,
        private_key: str | bytes | None = None,
        key_id: str | None = None,
        client_name: str = "arbormcp",
        issuer: str | None = None,
        port: int = 0,
        open_browser: Callable[[str], object] | None = None,
        timeout: float = 300.0,
    ) -> None:
        super().__init__(scopes)
        if client_secret is not None and client_id is None:
            raise ValueError("`client_secret=` needs client_id=.")
        if private_key and (client_secret or not (client_id or client_metadata_url)):
            raise ValueError(
                "`private_key=` needs client_id= or client_metadata_url=, and no "
                "secret."
            )
        if client_metadata_url is not None:
            url = httpx.URL(client_metadata_url)
            if url.scheme != "https" or url.path == "/":
                raise ValueError("client_metadata_url= must be HTTPS, with a path.")
        if not 0 <= port < 2**16:
            raise ValueError("port= must be from 0 to 65535.")
        if not timeout > 0:
            raise ValueError("timeout= must be above 0 seconds.")
        self._file = TokenFile(
            Path(token_file or default_path()).expanduser().absolute()
        )
        self._client_id = client_id and client_id.strip()
        self._secret = (client_secret or "").strip() or None
        self._key = PrivateKey(private_key, key_id) if private_key else None
        self._metadata_url = client_metadata_url
        self._name = client_name
        self._issuer = issuer and issuer.strip()
        self._port = port
        self._open_browser = open_browser or _open_browser
        self._timeout = timeout
        # Whether the latest attempt to sign in has opened a window, and got no token.
        self._has_troubled_user = False

    async def sign_out(self, url: str) -> bool:
        """Forget the sign-in to the server at `url`, and revoke it at its issuer.

        Gives whether there was one. If the issuer refuses or is down, this raises
        `ConnectionFailed`, and the sign-in is forgotten all the same.
        """
        server = server_at(url)
        # In turn, or a renewal could spend the refresh token that is being revoked.
        async with self._file.turn(str(server), "renewing", 2 * FETCH_SECONDS):
            stored = await self._file.load(str(server))
            await self._file.replace(str(server), None)
            self._grants[server] = None
        if stored is not None:
            await revoke(self._if_ours(server, stored) or stored, server, self._key)
        return stored is not None

    async def _load(self, server: httpx.URL) -> Grant | None:
        return self._if_ours(server, await self._file.load(str(server)))

    def _if_ours(self, server: httpx.URL, grant: Grant | None) -> Grant | None:
        """A stored grant, ready for use, if it fits the options that are given now."""
        if grant is None or not set(self._scopes or ()) <= set(grant.scopes):
            return None
        if self._issuer and not is_same_issuer(grant.issuer, self._issuer):
            return None
        if self._secret and not may_see_secret(grant.issuer, server, self._issuer):
            return None
        identity = grant.identity
        if identity.token_endpoint_auth_method == PRIVATE_KEY_JWT and not self._key:
            return None
        if self._client_id:
            if identity.client_id != self._client_id:
                return None
            grant = grant.with_secret(self._secret)
        grant.hide_secrets()
        return grant

    def _as_stored(self, grant: Grant) -> Grant:
        """The secret of a client that the user registered is theirs to keep."""
        return grant.with_secret(None) if self._client_id else grant

    async def _renew(self, server: httpx.URL, grant: Grant) -> Grant | None:
        # A refresh token often works only once, and its second use ends the sign-in.
        # So the file is read, and written again, within one turn.
        async with self._file.turn(str(server), "renewing", 2 * FETCH_SECONDS):
            entry = await self._file.load(str(server))
            if entry is None:  # The user has signed out.
                self._grants[server] = None
                return None
            stored = self._if_ours(server, entry)
            if stored is not None and stored.access_token != grant.access_token:
                grant = self._grants[server] = stored
                if not stored.is_stale:
                    return stored
            if grant.refresh_token is None:
                return None
            # Once the old refresh token is spent, the new one must not be lost.
            with anyio.CancelScope(shield=True):
                grant = self._grants[server] = await self._refreshed(grant)
                if grant.refresh_token is None:
                    return None
                if stored is not None:  # Or else the entry is another program's.
                    await self._file.replace(str(server), self._as_stored(grant))
            return grant

    async def _refreshed(self, grant: Grant) -> Grant:
        """With new tokens, or if the issuer refuses, without what it has refused."""
        try:
            return await refresh(grant, self._key)
        except SignInFailed as error:
            # Any other error may mean that it has forgotten the client.
            code = error.code if isinstance(error, RefusedByIssuer) else ""
            if code != "invalid_grant":
                grant = replace(grant, registered_redirect=None)
            return replace(grant, refresh_token=None)

    async def _sign_in(
        self, server: httpx.URL, challenge: Challenge, previous: Grant | None
    ) -> Grant:
        self._has_troubled_user = False
        protection = await discover(
            server, challenge, self._issuer, has_secret=self._secret is not None
        )
        issuer = protection.issuer
        check_supports_code_flow(issuer)
        # In turn, so that programs which start together open one window between them.
        async with self._file.turn(str(server), "signing in", self._timeout):
            stored = await self._load(server)
            if stored is not None and is_better(stored, previous, challenge):
                self._grants[server] = stored
                return stored
            if previous is not None and previous.issuer != issuer.issuer:
                previous = None
            scopes = self._scopes_for(challenge, previous, protection.scopes)
            if previous is None or not previous.scopes:  # Or else that has been tried.
                scopes = with_offline_access(scopes, issuer)
            try:
                grant = await self._code_flow(server, protection, scopes, previous)
            except RefusedByIssuer as error:
                if not refuses_offline_access(error, scopes, self._scopes):
                    raise
                scopes = tuple(one for one in scopes if one != OFFLINE_ACCESS)
                grant = await self._code_flow(server, protection, scopes, previous)
            self._grants[server] = grant
            with anyio.CancelScope(shield=True):
                await self._file.save(str(server), self._as_stored(grant))
        return grant

    async def _code_flow(
        self,
        server: httpx.URL,
        protection: Protection,
        scopes: tuple[str, ...],
        previous: Grant | None,
    ) -> Grant:
        issuer = protection.issuer
        known = None  # the redirect URI of a registration that will do again
        if previous is not None and set(scopes) <= set(previous.scopes):
            known = previous.registered_redirect
        async with listening(self._port, httpx.URL(known or "").port or 0) as callback:
            identity, registered = self._given_identity(issuer), None
            if identity is None:
                registered = callback.uri
                # Issuers limit how many clients they keep: Keycloak, to 200.
                if previous is not None and known == callback.uri:
                    identity = previous.identity
                else:
                    identity = await register(issuer, self._name, callback.uri, scopes)
            wanted = Grant.wanted(protection, identity, scopes)
            wanted = replace(wanted, registered_redirect=registered)
            flow = CodeFlow.begin(issuer, wanted, callback.uri)
            try:
                return await self._visit(flow, callback)
            finally:
                if previous is not None and known and callback.fields is None:
                    await self._forget_registration(server, previous)

    def _given_identity(self, issuer: ServerMetadata) -> ClientIdentity | None:
        if self._client_id:
            return identity_at(issuer, self._client_id, self._secret, self._key)
        if self._metadata_url and issuer.client_id_metadata_document_supported:
            return identity_at(issuer, self._metadata_url, None, self._key)
        return None

    async def _forget_registration(self, server: httpx.URL, grant: Grant) -> None:
        """An issuer that has forgotten a client tells only the browser."""
        self._grants[server] = replace(grant, registered_redirect=None)
        with anyio.CancelScope(shield=True):
            async with self._file.turn(str(server), "renewing", 2 * FETCH_SECONDS):
                if stored := await self._file.load(str(server)):
                    forgotten = replace(stored, registered_redirect=None)
                    await self._file.replace(str(server), forgotten)

    async def _visit(self, flow: CodeFlow, callback: Callback) -> Grant:
        shown_to_user = anyio.Event()
        self._has_troubled_user = True

        async def show() -> None:
            url = flow.authorization_url(callback.state)
            await call_users_function(self._open_browser, url)
            shown_to_user.set()

        # In a task, since the function may wait for the browser, which waits for us.
        async with background() as group:
            group.start_soon(show)
            with anyio.move_on_after(self._timeout):
                await callback.wait()
            if callback.fields is None:
                raise SignInFailed(f"Nobody had signed in after {self._timeout:g} s.")
            try:
                grant = await flow.finish(callback.fields, self._key)
            except ConnectionFailed as error:
                callback.settle(str(error))
                raise
            else:
                callback.settle(None)
                self._has_troubled_user = False
            finally:
                with anyio.move_on_after(1):  # Let the function finish tidily.
                    await shown_to_user.wait()
        return grant


class FreshLogin(BrowserLogin):
    """For `arbormcp login`: signs in anew, even if the token file has a sign-in."""

    has_signed_in = False

    async def _load(self, server: httpx.URL) -> None:
        return None

    async def _sign_in(
        self, server: httpx.URL, challenge: Challenge, previous: Grant | None
    ) -> Grant:
        # For its scopes and its registration.
        previous = previous or await self._file.load(str(server))
        grant = await super()._sign_in(server, challenge, previous)
        self.has_signed_in = True
        return grant


class StoredLogin(BrowserLogin):
    """For the other commands: uses and renews that sign-in, and opens no browser."""

    async def exists(self, url: str) -> bool:
        return await self._load(server_at(url)) is not None

    async def _sign_in(
        self, server: httpx.URL, challenge: Challenge, previous: Grant | None
    ) -> Grant:
        problem, flags = "has ended", ""
        if challenge.error == "insufficient_scope":
            problem = "lacks a scope"
            flags = " " + for_shell("--scope", " ".join(challenge.scopes))
        raise SignInFailed(f"The sign-in {problem}. Run: arbormcp login URL{flags}")


def _open_browser(url: str) -> None:
    print(f"To sign in, open {url}", file=sys.stderr, flush=True)
    # In a thread that nobody waits for, since a browser may outlast the program.
    arguments = find_browsers(), url
    threading.Thread(target=open_in_browser, args=arguments, daemon=True).start()
