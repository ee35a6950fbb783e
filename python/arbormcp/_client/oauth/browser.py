"""The authorization-code flow, in which a person signs in through a browser."""

import hashlib
import os
import secrets
import sys
import webbrowser
from base64 import urlsafe_b64encode
from collections.abc import Callable, Iterable
from inspect import isawaitable
from pathlib import Path

import anyio
import httpx
import msgspec

from arbormcp._client.errors import SignInFailed
from arbormcp._loops.tasks import background
from arbormcp._support.callables import is_async

from .bearer import Bearer
from .callback import Callback, listening
from .discovery import Challenge, Issuer, discover, shown
from .grants import Grant, Identity, identity_at, redeem, refusal, register
from .token_file import TokenFile, default_path

_OFFLINE = "offline_access"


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
        client_name: What the consent page calls a client that registers.
        issuer: The only authorization server to use.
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
        client_name: str = "arbormcp",
        issuer: str | None = None,
        port: int = 0,
        open_browser: Callable[[str], object] | None = None,
        timeout: float = 300.0,
    ) -> None:
        super().__init__(scopes)
        if client_secret is not None and client_id is None:
            raise ValueError("client_secret= needs client_id=.")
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
        self._secret = client_secret and client_secret.strip()
        self._metadata_url = client_metadata_url
        self._name = client_name
        self._issuer = issuer
        self._port = port
        self._open_browser = open_browser or _open_browser
        self._timeout = timeout

    async def _load(self, server: httpx.URL) -> Grant | None:
        grant = await anyio.to_thread.run_sync(self._file.load, str(server))
        if grant is None or not self._is_ours(grant):
            return None
        if self._client_id:
            identity = msgspec.structs.replace(
                grant.identity, client_secret=self._secret
            )
            grant = msgspec.structs.replace(grant, identity=identity)
        grant.hide_secrets()
        return grant

    def _is_ours(self, grant: Grant) -> bool:
        """Whether a stored grant was made with the options that are given now."""
        if self._client_id and grant.identity.client_id != self._client_id:
            return False
        if self._issuer and grant.issuer != self._issuer:
            return False
        if self._scopes is None:
            return True
        return set(self._scopes) <= set(grant.scopes)

    async def _keep(self, server: httpx.URL, grant: Grant) -> Grant:
        self._grants[server] = grant
        stored = grant
        if self._client_id:  # The user keeps this secret, and may change it.
            identity = msgspec.structs.replace(grant.identity, client_secret=None)
            stored = msgspec.structs.replace(grant, identity=identity)
        await anyio.to_thread.run_sync(self._file.save, str(server), stored)
        return grant

    async def _renew(self, server: httpx.URL, grant: Grant) -> Grant | None:
        # Another process may have used the refresh token, which often works only once.
        stored = await self._load(server)
        if stored is not None and stored.access_token != grant.access_token:
            grant = self._grants[server] = stored
            if not stored.is_stale:
                return stored
        if grant.refresh_token is None:
            return None
        form = {"grant_type": "refresh_token", "refresh_token": grant.refresh_token}
        # Once the old one is spent, the new one must not be lost.
        with anyio.CancelScope(shield=True):
            try:
                renewed = await redeem(grant, form)
            except SignInFailed:
                spent = msgspec.structs.replace(grant, refresh_token=None)
                self._grants[server] = spent
                return None
            await self._keep(server, renewed)
        return renewed

    async def _sign_in(
        self, server: httpx.URL, challenge: Challenge, previous: Grant | None
    ) -> Grant:
        trusted = self._issuer
        if trusted is None and self._secret and previous is not None:
            trusted = previous.issuer  # The secret goes to no other.
        protection = await discover(server, challenge, trusted)
        issuer = protection.issuer
        _check_supports_flow(issuer)
        if previous is not None and previous.issuer != issuer.issuer:
            previous = None
        scopes = self._scopes_for(challenge, previous, protection.scopes)
        scopes = _with_offline_access(scopes, issuer)
        state = secrets.token_urlsafe(32)
        verifier = secrets.token_urlsafe(64)
        async with listening(self._port, state) as callback:
            wanted = Grant(
                issuer.issuer,
                issuer.token_endpoint,
                protection.resource,
                await self._identity(issuer, callback.uri, scopes),
                scopes,
            )
            url = _authorization_url(issuer, wanted, callback.uri, state, verifier)
            fields = await self._visit(url, callback)
        form = {
            "grant_type": "authorization_code",
            "code": _code(fields, issuer),
            "code_verifier": verifier,
            "redirect_uri": callback.uri,
        }
        return await self._keep(server, await redeem(wanted, form))

    async def _identity(
        self, issuer: Issuer, redirect_uri: str, scopes: tuple[str, ...]
    ) -> Identity:
        if self._client_id:
            return identity_at(issuer, self._client_id, self._secret)
        if self._metadata_url and issuer.client_id_metadata_document_supported:
            return identity_at(issuer, self._metadata_url, None)
        # Anew at each sign-in: an earlier registration names another port and fewer
        # scopes, and if it has been forgotten, only the browser would be told.
        return await register(issuer, self._name, redirect_uri, scopes)

    async def _visit(self, url: str, callback: Callback) -> dict[str, str]:
        shown_to_user = anyio.Event()

        async def show() -> None:
            if is_async(self._open_browser):
                outcome = self._open_browser(url)
            else:  # It may wait for the browser, which waits for us.
                outcome = await anyio.to_thread.run_sync(
                    self._open_browser, url, abandon_on_cancel=True
                )
            if isawaitable(outcome):
                await outcome
            shown_to_user.set()

        async with background() as group:
            group.start_soon(show)
            with anyio.move_on_after(self._timeout):
                fields = await callback.wait()
                with anyio.move_on_after(1):  # Let the function finish tidily.
                    await shown_to_user.wait()
                return fields
        raise SignInFailed(f"Nobody had signed in after {self._timeout:g} s.")


def _open_browser(url: str) -> None:
    print(f"To sign in, open {url}", file=sys.stderr, flush=True)
    webbrowser.open(url)


def _check_supports_flow(issuer: Issuer) -> None:
    name = shown(issuer.issuer)
    if issuer.authorization_endpoint is None:
        raise SignInFailed(f"{name} has no page for signing in.")
    if "S256" not in (issuer.code_challenge_methods_supported or ()):
        raise SignInFailed(f"{name} does not declare PKCE with S256, which MCP needs.")


def _with_offline_access(scopes: tuple[str, ...], issuer: Issuer) -> tuple[str, ...]:
    """OpenID providers give a refresh token only for this scope."""
    others = tuple(scope for scope in scopes if scope != _OFFLINE)
    if others and _OFFLINE in (issuer.scopes_supported or ()):
        return (*others, _OFFLINE)
    return scopes


def _authorization_url(
    issuer: Issuer, wanted: Grant, redirect_uri: str, state: str, verifier: str
) -> str:
    digest = hashlib.sha256(verifier.encode()).digest()
    query = {
        "response_type": "code",
        "client_id": wanted.identity.client_id,
        "redirect_uri": redirect_uri,
        "state": state,
        "code_challenge": urlsafe_b64encode(digest).decode().rstrip("="),
        "code_challenge_method": "S256",
        "resource": wanted.resource,
    }
    if wanted.scopes:
        query["scope"] = " ".join(wanted.scopes)
    if _OFFLINE in wanted.scopes:
        query["prompt"] = "consent"  # OpenID Connect ignores the scope without it.
    assert issuer.authorization_endpoint is not None
    return str(httpx.URL(issuer.authorization_endpoint).copy_merge_params(query))


def _code(fields: dict[str, str], issuer: Issuer) -> str:
    """Another issuer's code must not reach this one's token endpoint (RFC 9207)."""
    if "iss" in fields and fields["iss"] != issuer.issuer:
        raise SignInFailed(
            f"The browser came back from {shown(fields['iss'])}, "
            f"and not from {shown(issuer.issuer)}."
        )
    if "iss" not in fields and issuer.authorization_response_iss_parameter_supported:
        raise SignInFailed("The browser came back without the name of its issuer.")
    if "error" in fields:
        raise refusal("the sign-in", fields["error"], fields.get("error_description"))
    if not fields.get("code"):
        raise SignInFailed("The browser came back without a code.")
    return fields["code"]
