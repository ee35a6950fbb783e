"""An issuer's public keys, and when to fetch them again."""

import math
import time
from typing import Annotated

import anyio
from msgspec import Meta, Struct

from arbormcp._log.logger import get_logger
from arbormcp._wire.errors import Error

from .bearer import Json, TokenCache
from .issuer import Issuer
from .outbound import fetch, unavailable

REFRESH_AFTER = 300.0
TRUST_FOR = 3_600.0  # while the issuer cannot be reached
# After a fetch that failed or that a token provoked, since anyone can send a token.
FETCH_PAUSE = 5.0
FETCH_TIMEOUT = 5.0
MAX_WAITING = 10_000

log = get_logger("arbormcp.auth")


class _KeySet(Struct):
    keys: Annotated[list[Json], Meta(max_length=100)]


class IssuerKeys:
    """One fetch runs at a time, in the task of a caller that needs it."""

    def __init__(self, issuer: Issuer, jwks_uri: str | None = None) -> None:
        self.reachable = False
        self.fetches_begun = 0
        self.verified = TokenCache()  # replaced whenever the keys change
        self._issuer = issuer
        self._given_url = self._url = jwks_uri
        self._keys: list[Json] = []
        self._fetched_at = self._paused_until = -math.inf
        self._last_finished = 0  # the number of that fetch
        self._fetching: anyio.Event | None = None
        self._waiting = 0

    @property
    def fresh(self) -> bool:
        return self._age() < REFRESH_AFTER

    @property
    def trusted(self) -> bool:
        return self._age() < TRUST_FOR

    def matching(self, header: Json) -> list[Json]:
        """The keys that might have signed a token with this header."""
        if not self.trusted:
            return []
        return [
            key
            for key in self._keys
            if header.get("kid") in (None, key.get("kid"))
            and key.get("alg") in (None, header["alg"])
            and key.get("use") in (None, "sig")
        ]

    async def refresh_if_due(self) -> None:
        """Only one caller waits, while there are keys for the others to go on with."""
        if self.fresh:
            return
        if self._fetching is None:
            if self._pause_left() <= 0:
                await self._fetch()
        elif not self.trusted:
            await self._fetching.wait()

    async def catch_up(self, fetches_seen: int, *, patient: bool) -> None:
        """Have the keys come from a later fetch than the first `fetches_seen`.

        Only a patient caller sits out a pause, and none does while the issuer is down.
        """
        if self._waiting >= MAX_WAITING:
            raise unavailable("Too many tokens are waiting for their issuer's keys.")
        self._waiting += 1
        try:
            while self._last_finished <= fetches_seen:
                if self._fetching is not None:
                    await self._fetching.wait()
                elif self._pause_left() <= 0:
                    try:
                        await self._fetch()
                    finally:
                        self._pause()
                elif patient and self.reachable:
                    await anyio.sleep(self._pause_left())
                else:
                    return
        finally:
            self._waiting -= 1

    async def _fetch(self) -> None:
        self._fetching = anyio.Event()
        self.fetches_begun += 1
        try:
            with anyio.fail_after(FETCH_TIMEOUT):
                self._accept(await self._download())
        except (Error, TimeoutError) as error:
            reason = str(error) or "It timed out."
            log.warning("Cannot get the keys of %s: %s", self._issuer.url, reason)
            self._url = self._given_url  # the keys may have moved
            self.reachable = False
            self._pause()
        finally:
            self._fetching.set()
            self._fetching = None
        self._last_finished = self.fetches_begun

    async def _download(self) -> list[Json]:
        if self._url is None:
            metadata = await self._issuer.discover("jwks_uri")
            self._url = str(metadata.jwks_uri)
        key_set = await fetch(self._url, _KeySet)
        return key_set.keys

    def _accept(self, keys: list[Json]) -> None:
        if keys != self._keys:
            self.verified = TokenCache()
        self._keys = keys
        self._fetched_at = time.monotonic()
        self.reachable = True

    def _pause(self) -> None:
        self._paused_until = time.monotonic() + FETCH_PAUSE

    def _pause_left(self) -> float:
        return max(self._paused_until - time.monotonic(), 0)

    def _age(self) -> float:
        return time.monotonic() - self._fetched_at
