"""The records of tasks in the store, and the lease under which this worker writes."""

import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import anyio
import msgspec

from arbormcp._core.methods.server_run import ServerRun
from arbormcp._store.store import MARKER, Store, read_record
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import UNAVAILABLE, Refusal

from .record import Record
from .task import SAVE_AGAIN_AFTER, Task

T = TypeVar("T")

# A worker with tasks renews its lease. When that runs out, the others take its tasks.
LEASE = 10.0
RENEWAL = 2.0
# After an outage, the time that other workers get to save their tasks again.
RECOVERY = 5.0
SAVE_SOON = 0.5
MAX_ID_LENGTH = 100
AT_A_TIME = 32


class Ledger:
    """Every write of a task's record goes through here, and is fenced."""

    def __init__(self, run: ServerRun, store: Store) -> None:
        self.store = store
        self.live: dict[str, Task] = {}
        """This worker's tasks, until their outcomes are saved."""
        self.lease = random_id()
        self._run = run
        self._lease_ends = 0.0
        self._is_renewing = False
        self._unsaved: set[Task] = set()
        self._is_flushing = False
        self._recovered_at = 0.0

    async def load(self, id: str) -> tuple[Record, bytes] | None:
        """A record, and the bytes that `take_over` needs."""
        stored = await self.store.get(f"task:{id[:MAX_ID_LENGTH]}")
        if stored is None:
            return None
        return read_record(stored, Record), stored

    async def write(self, task: Task) -> None:
        """Write its record, or find that it is another worker's. Raises a `Refusal`."""
        async with task.saving:
            self._unsaved.discard(task)
            record = task.record
            if task.is_given_up or task.is_closed or _time_left(record) <= 0:
                return
            await self._hold_lease()
            record.lease = "" if task.is_handed_back else self.lease
            key, value = f"task:{record.id}", msgspec.json.encode(record)
            is_final, ttl = not record.unfinished, _time_left(record)
            is_written = task.has_been_written and await self.store.replace_if(
                key, task.head, value, ttl
            )
            # Even if this write fails, since it may have been made all the same.
            task.has_been_written = True
            # It is the first write, or the store has lost its data.
            if not (is_written or await self.store.add(key, value, ttl)):
                return self.give_up(task)
            task.is_stored = True
            if is_final:
                task.is_closed = True
                task.settle()

    async def save(self, task: Task) -> bool:
        """With the store out of reach the task goes on, and is saved later."""
        try:
            if task.is_recorded:
                await self.write(task)
        except Refusal:
            self.save_soon(task)
            return False
        return True

    def save_soon(self, task: Task) -> None:
        if not task.is_recorded:
            return
        self._unsaved.add(task)
        if not self._is_flushing and self._run.is_serving:
            self._is_flushing = True
            self._run.spawn(self._flush)

    async def erase(self, task: Task) -> None:
        """Remove the record of a task that never ran. Raises a `Refusal`."""
        await self.store.replace_if(f"task:{task.record.id}", task.head, None, 0)

    async def take_over(self, stored: bytes, record: Record) -> bool:
        """Write a record that has no holder, unless it has changed since `stored`."""
        if record.unfinished:
            await self._hold_lease()
            record.lease = self.lease
        value, ttl = msgspec.json.encode(record), max(_time_left(record), 1)
        return await self.store.replace_if(f"task:{record.id}", stored, value, ttl)

    async def has_holder(self, record: Record) -> bool:
        """Whether a worker runs this unfinished task. 503 while that is in doubt."""
        if not record.lease:
            return False
        if not self.store.shared or await self.store.get(f"lease:{record.lease}"):
            return True
        self.check_recovered()
        return False

    def check_recovered(self) -> None:
        if time.monotonic() < self._recovered_at:
            message = "The store (MCP_STORE_URL) is recovering. Retry shortly."
            raise Refusal(UNAVAILABLE, message, {"retryAfter": 1})

    def give_up(self, task: Task) -> None:
        """Stop a task whose record this worker may not write."""
        task.is_given_up = True
        self._run.in_flight.stop(task.call)
        task.changed.fire()

    def hand_back(self, task: Task) -> None:
        """Stop a durable task for another run, unless its work is being committed."""
        if task.record.unfinished and not task.call.has_begun_commit:
            task.is_stopped_for_now = True
            self._run.in_flight.stop(task.call)

    async def resync(self) -> None:
        """After an outage, leases may have lapsed and records may have been lost."""
        self._recovered_at = time.monotonic() + RECOVERY
        await self._begin_new_lease()

    async def _hold_lease(self) -> None:
        if self._is_renewing or not self.store.shared:
            return
        await self._put_lease()
        if not self._is_renewing:  # Another task may have got here meanwhile.
            self._is_renewing = True
            self._run.spawn(self._keep_lease)

    async def _put_lease(self) -> None:
        now = anyio.current_time()
        await self.store.put(f"lease:{self.lease}", MARKER, LEASE)
        self._lease_ends = now + LEASE

    async def _keep_lease(self) -> None:
        pause = RENEWAL
        while self.live:
            await anyio.sleep(pause)
            pause, now = SAVE_AGAIN_AFTER, anyio.current_time()
            patience = max(self._lease_ends - now - 1, 1)
            with suppress(Refusal), anyio.move_on_after(patience):
                if await self.store.replace(f"lease:{self.lease}", MARKER, LEASE):
                    self._lease_ends = now + LEASE
                else:  # It lapsed, so any of the tasks may be another worker's by now.
                    await self._put_lease()
                    self._run.spawn(self._save_all)
                pause = RENEWAL
            if anyio.current_time() > self._lease_ends - 1:
                for task in tuple(self.live.values()):
                    if task.is_durable:
                        self.hand_back(task)
        self._is_renewing = False

    async def _begin_new_lease(self) -> None:
        """Else a finished task that an old snapshot brings back would work for ever."""
        self.lease = random_id()
        if self._is_renewing:
            await self._put_lease()
        await self._save_all()

    async def _save_all(self) -> None:
        await for_each(self.save, self.live.values())

    async def _flush(self) -> None:
        while self._unsaved:
            await anyio.sleep(SAVE_SOON)
            unsaved, self._unsaved = self._unsaved, set()
            await for_each(self.save, unsaved)
        self._is_flushing = False


async def for_each(step: Callable[[T], Awaitable[object]], items: Iterable[T]) -> None:
    """Several at a time, so that round trips overlap. A `Refusal` skips its item."""
    waiting = list(items)

    async def work() -> None:
        while waiting:
            with suppress(Refusal):
                await step(waiting.pop())

    async with anyio.create_task_group() as group:
        for _ in range(min(len(waiting), AT_A_TIME)):
            group.start_soon(work)


def _time_left(record: Record) -> float:
    ends = record.created + record.ttl
    if record.once:  # It must outlast the key by which a repeated call finds it.
        ends = max(ends, record.updated) + record.once + LEASE
    return ends - time.time()
