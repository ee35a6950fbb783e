"""Says which requests, in any worker, wait for a task: the key `waiters:<task id>`.

A cancelled request cancels the work only if it was the last of them.
"""

import math
import time

import msgspec

from arbormcp._store.store import FORMAT, Store, read_record
from arbormcp._support.signing import random_id

from .ledger import LEASE


class _Waiters(msgspec.Struct):
    format: int
    until: dict[str, float]  # When each lapses, in case its worker has died.


class Waiter:
    """One request's entry. Its methods raise a `Refusal` if the store fails."""

    def __init__(self, store: Store, task_id: str) -> None:
        self._store = store
        self._key = f"waiters:{task_id}"
        self._name = random_id(8)
        self._renew_at = -math.inf

    async def stay(self) -> float:
        """Write or renew the entry, if that is due. Gives the seconds until it is."""
        now = time.time()
        if now >= self._renew_at:
            await self._write({self._name: now + LEASE})
            self._renew_at = now + LEASE / 2
        return self._renew_at - now

    async def leave(self) -> bool:
        """Gives whether another request still waits."""
        return bool(await self._write({}))

    async def _write(self, own: dict[str, float]) -> dict[str, float]:
        """Only over what was read, so that of two who leave at once, one is last."""
        store, key = self._store, self._key
        while True:
            stored, now = await store.get(key), time.time()
            others = {} if stored is None else read_record(stored, _Waiters).until
            others.pop(self._name, None)
            until = {name: ends for name, ends in others.items() if ends > now} | own
            value = msgspec.json.encode(_Waiters(FORMAT, until)) if until else None
            if stored is not None:
                is_written = await store.replace_if(key, stored, value, LEASE)
            else:
                is_written = value is None or await store.add(key, value, LEASE)
            if is_written:
                return until
