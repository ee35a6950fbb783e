"""Puts a token on each request, and gets a better one when the server refuses it."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from inspect import isawaitable
from typing import Any
from weakref import WeakKeyDictionary

import anyio
import httpx
from anyio.lowlevel import RunVar
from msgspec.structs import replace

from arbormcp._client.errors import ConnectionFailed, SignInFailed
from arbormcp._client.pending_request import PendingRequest
from arbormcp._support.callables import is_async

from .discovery import Challenge, challenge_of
from .grants import Grant

# For one request: a renewal, a new sign-in, and one for more scopes.
MAX_NEW_TOKENS = 3
# After a renewal has met an outage, while the old token still serves.
RENEWAL_PAUSE = 5.0

_locks: RunVar[WeakKeyDictionary["Bearer", anyio.Lock]] = RunVar("arbormcp.oauth")


class Bearer(httpx.Auth, ABC):
    """One grant for each server URL. Requests that need a new one share the work."""

    def __init__(self, scopes: Iterable[str] | None) -> None:
        if isinstance(scopes, str):
            scopes = scopes.split()
        self._scopes = None
        if scopes is not None:
            self._scopes = tuple(scopes)
        self._grants: dict[httpx.URL, Grant | None] = {}
        self._failure: ConnectionFailed | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    @abstractmethod
    async def _load(self, server: httpx.URL) -> Grant | None:
        """The grant from an earlier run."""

    @abstractmethod
    async def _renew(self, server: httpx.URL, grant: Grant) -> Grant | None:
        """New tokens with no person's help, if they can be had."""

    @abstractmethod
    async def _sign_in(
        self, server: httpx.URL, challenge: Challenge, previous: Grant | None
    ) -> Grant:
        """A new grant, for the scopes of `previous` and of `challenge`."""

    def sync_auth_flow(
        self, request: httpx.Request
    ) -> Generator[httpx.Request, httpx.Response, None]:
        """Raises `TypeError`: this works with async clients only."""
        raise TypeError(f"{type(self).__name__} needs an async client.")

    async def async_auth_flow(
        self, request: httpx.Request
    ) -> AsyncGenerator[httpx.Request, httpx.Response]:
        """Sends the request again only after a refusal, when it has not run."""
        server = request.extensions.get("mcp_resource", request.url)
        # A notification, a stream or a goodbye is no reason to open a browser.
        may_sign_in = request.extensions.get("mcp_exchange", True) is not None
        await request.aread()
        grant = await self._current(server)
        may_renew = True
        signed_in = False
        just_asked: tuple[str, ...] = ()
        for tokens_left in range(MAX_NEW_TOKENS, -1, -1):
            if grant is not None:
                request.headers["authorization"] = f"Bearer {grant.access_token}"
            response = yield request
            if response.status_code not in (401, 403) or not tokens_left:
                return
            challenge = challenge_of(response)
            if response.status_code == 403:
                # Asking again for what was just refused would go round for ever.
                was_refused = set(challenge.scopes) <= set(just_asked)
                if (signed_in and was_refused) or not _needs_more(challenge, grant):
                    return
            elif signed_in:
                return
            elif grant is not None and may_renew:
                may_renew = False
                renewed = await self._renewed(server, grant)
                if renewed is not None:
                    grant = renewed
                    continue
            if not may_sign_in:
                return
            exchange = request.extensions.get("mcp_exchange")
            grant = await self._signed_in(server, challenge, grant, exchange)
            signed_in, just_asked = True, grant.scopes

    def _scopes_for(
        self, challenge: Challenge, previous: Grant | None, published: list[str]
    ) -> tuple[str, ...]:
        """The user's choice, else the server's. More are added to the earlier ones."""
        scopes = self._scopes
        if scopes is None:
            scopes = challenge.scopes or tuple(published)
        if challenge.error == "insufficient_scope":
            scopes += challenge.scopes
        if previous is not None:
            scopes = previous.scopes + scopes
        return tuple(dict.fromkeys(scopes))

    async def _current(self, server: httpx.URL) -> Grant | None:
        if server not in self._grants:
            async with self._lock():
                if server not in self._grants:
                    self._grants[server] = await self._load(server)
        grant = self._grants[server]
        if grant is None or not grant.is_stale:
            return grant
        try:
            return await self._renewed(server, grant) or self._grants[server]
        except SignInFailed:
            raise
        except ConnectionFailed:
            # Renewal is early, so the token may yet be good. If the server refuses
            # it, the next renewal reports the outage.
            if self._grants[server] is grant:
                later = time.time() + RENEWAL_PAUSE
                self._grants[server] = replace(grant, renew_at=later)
            return self._grants[server]

    async def _renewed(self, server: httpx.URL, grant: Grant) -> Grant | None:
        earlier_failure = self._failure
        async with self._lock():
            self._raise_if_failed_since(earlier_failure)
            latest = self._grants[server]
            # Another request may have renewed it, or found the user signed out, while
            # this one waited for the lock.
            if latest is None or latest.access_token != grant.access_token:
                return latest
            try:
                return await self._renew(server, latest)
            except ConnectionFailed as error:
                self._failure = error
                raise

    async def _signed_in(
        self,
        server: httpx.URL,
        challenge: Challenge,
        refused: Grant | None,
        exchange: PendingRequest | None,
    ) -> Grant:
        earlier_failure = self._failure
        if exchange is not None:
            exchange.pause_clock()
        try:
            async with self._lock():
                self._raise_if_failed_since(earlier_failure)
                latest = self._grants[server]
                if latest is not None and is_better(latest, refused, challenge):
                    return latest
                try:
                    return await self._sign_in(server, challenge, latest)
                except ConnectionFailed as error:
                    self._failure = error
                    raise
        finally:
            if exchange is not None:
                exchange.resume_clock()

    def _raise_if_failed_since(self, earlier: ConnectionFailed | None) -> None:
        """Those who waited for an attempt share its failure, and make no other."""
        if self._failure is not None and self._failure is not earlier:
            raise type(self._failure)(str(self._failure))

    def _lock(self) -> anyio.Lock:
        """One for each event loop, since this object may outlive a loop."""
        locks = _locks.get(None)
        if locks is None:
            locks = WeakKeyDictionary()
            _locks.set(locks)
        return locks.setdefault(self, anyio.Lock())


async def call_users_function(function: Callable[..., Any], *arguments: str) -> Any:
    """A plain one runs in a thread, since it may wait for a browser or a network."""
    if is_async(function):
        return await function(*arguments)
    result = await anyio.to_thread.run_sync(
        function, *arguments, abandon_on_cancel=True
    )
    return await result if isawaitable(result) else result


def _needs_more(challenge: Challenge, grant: Grant | None) -> bool:
    """Whether a 403 names scopes that the token lacks. They may since be allowed."""
    if challenge.error != "insufficient_scope":
        return False
    return grant is None or not set(challenge.scopes) <= set(grant.granted_scopes)


def is_better(latest: Grant, refused: Grant | None, challenge: Challenge) -> bool:
    """Whether another request has meanwhile got what this one needs."""
    if refused is not None and latest.access_token == refused.access_token:
        return False
    return not _needs_more(challenge, latest)
