"""The queue through which workers find the durable tasks that nobody runs."""

import math
from collections.abc import Collection
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple, Protocol

import anyio

from arbormcp._loops.waiting import RepeatingEvent


class Entry(NamedTuple):
    """An item, and the receipt by which the queue knows it."""

    receipt: str
    item: str


class WorkQueue(Protocol):
    """Items that stay hidden while they are renewed, and come back if they are not.

    Offering, taking or renewing an entry hides it for one lease. It is handed out at
    least once, and has no owner: any process may renew or finish it. Who may do the
    work is settled in the task's record, by `Store.replace_if`.

    As with a `Store`, each operation but `take` ends within a few seconds, or raises a
    `Refusal`, after which it may yet have been done.
    """

    async def offer(self, item: str) -> str:
        """Add an entry, hidden since its caller begins on it. Gives its receipt."""

    async def take(self, limit: int) -> list[Entry]:
        """Wait for entries that were handed back or whose lease has lapsed.

        Gives from one to `limit`, and hides them. It may be cancelled at any time.
        """

    async def renew(self, receipts: Collection[str]) -> list[str]:
        """Hide these for another lease. Gives the receipts that the queue has not."""

    async def hand_back(self, receipts: Collection[str]) -> None:
        """Let `take` have these at once."""

    async def finish(self, receipts: Collection[str]) -> None:
        """Remove these, if they are there."""


class LocalQueue:
    """The queue of a lone process, in its memory."""

    def __init__(self, lease: float) -> None:
        self._lease = lease
        self._receipts = map(str, count())
        self._entries: dict[str, tuple[str, float]] = {}  # With when each shows.
        self._times: list[tuple[float, str]] = []  # A heap; some are out of date.
        self._changed = RepeatingEvent()

    async def offer(self, item: str) -> str:
        receipt = next(self._receipts)
        self._entries[receipt] = item, math.inf
        self._hide([receipt], self._lease)
        return receipt

    async def take(self, limit: int) -> list[Entry]:
        taken: list[Entry] = []
        while True:
            now = anyio.current_time()
            while self._times and self._times[0][0] <= now and len(taken) < limit:
                time, receipt = heappop(self._times)
                item, shows = self._entries.get(receipt, ("", None))
                if shows == time:
                    taken.append(Entry(receipt, item))
                    self._hide([receipt], self._lease)
            if taken:
                return taken
            with anyio.move_on_after(self._times[0][0] - now if self._times else None):
                await self._changed.wait()

    async def renew(self, receipts: Collection[str]) -> list[str]:
        self._hide(receipts, self._lease)
        return [receipt for receipt in receipts if receipt not in self._entries]

    async def hand_back(self, receipts: Collection[str]) -> None:
        self._hide(receipts, 0)

    async def finish(self, receipts: Collection[str]) -> None:
        for receipt in receipts:
            self._entries.pop(receipt, None)

    def _hide(self, receipts: Collection[str], seconds: float) -> None:
        shows = anyio.current_time() + seconds
        if not self._times or shows < self._times[0][0]:
            self._changed.fire()
        for receipt in receipts:
            if receipt in self._entries:
                self._entries[receipt] = self._entries[receipt][0], shows
                heappush(self._times, (shows, receipt))
