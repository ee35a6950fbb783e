"""The work queue on Redis: a stream, and a consumer group's list of pending entries.

An entry is pending from its offer until it is finished, and hidden while Redis counts
it idle for less than the lease. So leases are timed by Redis's clock alone. Entries
have no owner, so all workers act as one consumer.
"""

import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any

import anyio

from arbormcp._wire.errors import Refusal

from .store import FORMAT
from .work_queue import Entry

# Redis tells nobody when an entry has been idle for a time, so `take` asks.
LOOK_EVERY = 0.5
MAX_BATCH = 1000  # Lua can unpack 8,000 values.

_OFFER = f"""
if redis.call('EXISTS', KEYS[1]) == 0 then
    redis.call('XGROUP', 'CREATE', KEYS[1], 'workers', '0', 'MKSTREAM')
end
local id = redis.call('XADD', KEYS[1], '*', 'item', ARGV[1], 'format', {FORMAT})
redis.call('XCLAIM', KEYS[1], 'workers', 'worker', 0, id, 'FORCE', 'JUSTID')
return id
"""
# XAUTOCLAIM would do the same, but passes over only ten hidden entries for each one
# that is asked for, and nearly all are hidden.
_TAKE = """
if redis.call('EXISTS', KEYS[1]) == 0 then return {} end
local lease, limit, from = unpack(ARGV)
local idle = redis.call('XPENDING', KEYS[1], 'workers', 'IDLE', lease, from, '+', limit)
if #idle == 0 then return {} end
for index, entry in ipairs(idle) do idle[index] = entry[1] end
return redis.call('XCLAIM', KEYS[1], 'workers', 'worker', 0, unpack(idle))
"""
_CLAIM = """
if redis.call('EXISTS', KEYS[1]) == 0 then return {} end
return redis.call('XCLAIM', KEYS[1], 'workers', 'worker', 0, unpack(ARGV))
"""
_FINISH = """
redis.call('XACK', KEYS[1], 'workers', unpack(ARGV))
redis.call('XDEL', KEYS[1], unpack(ARGV))
"""


class RedisQueue:
    """A `WorkQueue`. `evaluate` runs a script on the stream's key."""

    def __init__(self, evaluate: Callable[..., Awaitable[Any]], lease: float) -> None:
        self._evaluate = evaluate
        self._lease = lease
        # Where the next search begins, so that emptying a long queue reads it once.
        self._start = "-"

    async def offer(self, item: str) -> str:
        receipt: bytes = await self._evaluate(_OFFER, item)
        return receipt.decode()

    async def take(self, limit: int) -> list[Entry]:
        lease, limit = math.ceil(self._lease * 1000), min(limit, MAX_BATCH)
        while True:
            start, self._start = self._start, "-"
            with suppress(Refusal):
                claimed = await self._evaluate(_TAKE, lease, limit, start)
                if entries := [
                    Entry(receipt.decode(), fields[1].decode())
                    for receipt, fields in filter(None, claimed)
                ]:
                    self._start = f"({entries[-1].receipt}"
                    return entries
            if start == "-":
                await anyio.sleep(min(LOOK_EVERY, self._lease / 4))

    async def renew(self, receipts: Collection[str]) -> list[str]:
        found: set[bytes] = set()
        for batch in _batches(receipts):
            found.update(await self._evaluate(_CLAIM, *batch, "JUSTID"))
        return [receipt for receipt in receipts if receipt.encode() not in found]

    async def hand_back(self, receipts: Collection[str]) -> None:
        for batch in _batches(receipts):  # As if last delivered in 1970.
            await self._evaluate(_CLAIM, *batch, "TIME", 1, "JUSTID")

    async def finish(self, receipts: Collection[str]) -> None:
        for batch in _batches(receipts):
            await self._evaluate(_FINISH, *batch)


def _batches(receipts: Collection[str]) -> list[list[str]]:
    listed = list(receipts)
    return [listed[at : at + MAX_BATCH] for at in range(0, len(listed), MAX_BATCH)]
