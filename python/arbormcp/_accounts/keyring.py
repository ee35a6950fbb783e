"""Keeps each person's accounts in one sealed record, and tells the workers of changes.

It outlives a release, so a field may be added with a default, and never changed.
"""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from msgspec import Struct, field

from arbormcp._auth.bearer import unavailable
from arbormcp._auth.login.records import Vault, hashed
from arbormcp._client.oauth.grants import Grant
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._store.lock import locked
from arbormcp._support.accounts import Term
from arbormcp._support.signing import random_id
from arbormcp._support.tables import BoundedDict
from arbormcp._wire.errors import Refusal
from arbormcp._wire.listings import LIST_CAPABILITIES

DAY = 86_400.0
# From a record's last use, which also seals it under the newest state key.
RECORD_LIFETIME = 400 * DAY
# A worker that has missed a broadcast without knowing it is wrong for this long.
CACHE_SECONDS = 60.0
MAX_CACHED_PEOPLE = 10_000


class Account(Struct, frozen=True, kw_only=True):
    """One secret, or one sign-in."""

    title: str
    version: str = field(default_factory=random_id)  # A renewal keeps it.
    connected_at: float = field(default_factory=time.time)
    secret: str = ""
    grant: Grant | None = None
    server: str = ""  # The URL that the grant is for.
    has_ended: bool = False  # Its issuer or its server has refused it.
    lacks: tuple[str, ...] = ()  # The scopes that the server has since asked for.

    def __repr__(self) -> str:
        return f"<Account {self.title}>"


class _Record(Struct, frozen=True):
    accounts: dict[str, Account]
    sealed_at: float


class Keyring:
    """Its async methods raise a `Refusal` if the store is out of reach."""

    def __init__(self, run: ServerRun, page: str) -> None:
        self._run = run
        self.page = page  # Its address.
        self.vault = Vault(run.store, run.keys, ["accounts"])
        self.changed = RepeatingEvent()
        self._cache: BoundedDict[str, tuple[dict[str, Account], float]]
        self._cache = BoundedDict(MAX_CACHED_PEOPLE)
        self._forgettings = 0
        # By owner and key, for as long as a connection has one.
        self._terms: WeakValueDictionary[tuple[str, str], Term] = WeakValueDictionary()

    async def find(self, owner: str, key: str) -> tuple[Account, Term] | None:
        """That account, if it can be used."""
        accounts, until = self._cache.get(owner, ({}, 0.0))
        if time.monotonic() >= until:
            accounts = await self.read(owner)
        account, term = accounts.get(key), self._terms.get((owner, key))
        if term is not None and term.version != _version_of(account):
            self._end(owner, key)
            term = None
        if account is None or account.has_ended:
            return None
        if term is None:
            term = self._terms[owner, key] = Term(account.version, self.page)
        return account, term

    async def read(self, owner: str) -> dict[str, Account]:
        """All of one person's accounts, by their keys, as the store has them."""
        while True:
            forgettings = self._forgettings
            record = await self.vault.get(_name(owner), _Record)
            if record is not None and _is_old(record):
                async with self.editing(owner) as accounts:
                    record = _Record(accounts, time.time())
            # A change that came while the store was answering found nothing to forget.
            if forgettings == self._forgettings:
                break
        accounts = {} if record is None else record.accounts
        self._cache[owner] = accounts, time.monotonic() + CACHE_SECONDS
        return accounts

    @asynccontextmanager
    async def editing(self, owner: str) -> AsyncIterator[dict[str, Account]]:
        """Gives the person's accounts to one worker at a time, and saves changes."""
        store, name = self._run.store, _name(owner)
        too_slow = unavailable("The person's accounts are being changed.")
        async with locked(store, f"accounts:lock:{hashed(owner)}", too_slow):
            record = await self.vault.get(name, _Record) or _Record({}, time.time())
            before, after = record.accounts, dict(record.accounts)
            yield after
            if before and not after:
                await store.take(name)
            elif after != before or _is_old(record):
                await self.vault.put(name, _Record(after, time.time()), RECORD_LIFETIME)
            self._cache.pop(owner, None)
            for key in before | after:
                if _version_of(before.get(key)) != _version_of(after.get(key)):
                    await self._announce(owner, key, before.get(key), after.get(key))

    def forget(self, owner: str, key: str) -> None:
        """Some worker has changed that account."""
        self._forgettings += 1
        self._cache.pop(owner, None)
        self._end(owner, key)
        self.changed.fire()

    async def resync(self) -> None:
        """Any account may have changed while the store was out of reach."""
        self._forgettings += 1
        self._cache.clear()
        self.changed.fire()
        for owner, key in list(self._terms):
            await self.find(owner, key)

    def _end(self, owner: str, key: str) -> None:
        if term := self._terms.pop((owner, key), None):
            term.end()

    async def _announce(
        self, owner: str, key: str, old: Account | None, new: Account | None
    ) -> None:
        account, run = new or old, self._run
        assert account is not None
        run.services.observer.record(
            "account",
            "ok",
            name=account.title,
            principal=owner,
            detail=_event(old, new),
        )
        # A worker that is cut off reads the store again when it is back.
        with suppress(Refusal):
            await run.broadcast("account_changed", owner, key)
        for name in LIST_CAPABILITIES:
            await run.subscriptions.announce("changed_for", name, owner)


def _name(owner: str) -> str:
    return f"accounts:person:{hashed(owner)}"


def _is_old(record: _Record) -> bool:
    return time.time() - record.sealed_at > DAY


def _version_of(account: Account | None) -> str | None:
    if account is None:
        return None
    return "ended" if account.has_ended else account.version


def _event(old: Account | None, new: Account | None) -> str:
    if new is None:
        return "Removed."
    if new.has_ended:
        return "Its sign-in has ended."
    return "Connected." if old is None else "Replaced."
