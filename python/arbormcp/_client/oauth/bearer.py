"""Puts a token on each request, and gets a better one when the server refuses it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Iterable
from weakref import WeakKeyDictionary

import anyio
import httpx
from anyio.lowlevel import RunVar

from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.pending_request import PendingRequest

from .discovery import Challenge, challenge_of
from .grants import Grant

# For one request: a renewal, a new sign-in, and one for more scopes.
MAX_NEW_TOKENS = 3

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
        for tokens_left in range(MAX_NEW_TOKENS, -1, -1):
            if grant is not None:
                request.headers["authorization"] = f"Bearer {grant.access_token}"
            response = yield request
            if response.status_code not in (401, 403) or not tokens_left:
                return
            challenge = challenge_of(response)
            if response.status_code == 403:
                if not _needs_more(challenge, grant):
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
            signed_in = True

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
        if grant is not None and grant.is_stale:
            return await self._renewed(server, grant) or self._grants[server]
        return grant

    async def _renewed(self, server: httpx.URL, grant: Grant) -> Grant | None:
        earlier_failure = self._failure
        async with self._lock():
            self._raise_if_failed_since(earlier_failure)
            latest = self._grants[server]
            if latest is not None and latest.access_token != grant.access_token:
                return latest
            try:
                return await self._renew(server, latest or grant)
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
                if latest is not None and _is_better(latest, refused, challenge):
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


def _needs_more(challenge: Challenge, grant: Grant | None) -> bool:
    """Asking again for what was refused would go round for ever."""
    if challenge.error != "insufficient_scope":
        return False
    return grant is None or not set(challenge.scopes) <= set(grant.scopes)


def _is_better(latest: Grant, refused: Grant | None, challenge: Challenge) -> bool:
    """Whether another request has meanwhile got what this one needs."""
    if refused is not None and latest.access_token == refused.access_token:
        return False
    return not _needs_more(challenge, latest)
