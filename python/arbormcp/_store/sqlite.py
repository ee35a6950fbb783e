"""The store in an SQLite file, which the processes of one machine can share.

One thread does all the work on the file. Operations that arrive while it is busy share
its next transaction, and so one flush of the disk. Nothing polls: a process that has
written something that others wait for rings their doorbells.
"""

import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import anyio

from arbormcp._log.logger import get_logger
from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._threads.pool import Threads
from arbormcp._wire.errors import Refusal

from . import doorbell
from .sqlite_file import cause_of, open_database, reported_at_start
from .store import TIMEOUT, Receive, Resync, unavailable
from .work_queue import Entry, WorkQueue

T = TypeVar("T")
# Runs in the thread, within a transaction. It is given the time.
Work = Callable[[sqlite3.Connection, float], T]

# A process that was stopped for longer than this has missed some, and resyncs.
BROADCAST_TTL = 60.0
MAX_BATCH = 256  # operations in one transaction, during which other processes wait
MAX_READ_BROADCASTS = 1000
# More than a batch can add, so that expired rows go faster than they come.
MAX_SWEPT = 4 * MAX_BATCH
RETRY_AFTER = 0.5
# An entry that nobody has taken for this long is of a server that is no longer run.
ABANDONED = 400 * 86_400

_LIVE = "server = :server AND key = :key AND expires > :now"
_GET = f"SELECT value, expires FROM records WHERE {_LIVE}"
_PUT = "INSERT OR REPLACE INTO records VALUES (:server, :key, :expires, :value)"
_DELETE = f"DELETE FROM records WHERE {_LIVE}"
_LAST_BROADCAST = (
    "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'broadcasts'"
)

log = get_logger("arbormcp.store")


class _Operation(Generic[T]):
    result: T

    def __init__(self, work: Work[T], writes: bool) -> None:
        self.work = work
        self.writes = writes
        self.done = anyio.Event()
        self.failure: str | None = None


class SQLiteStore:
    """A `Store` whose rows carry the server's name, or in the queue, `queue`."""

    shared = True

    def __init__(self, path: Path, server_name: str, queue: str = "") -> None:
        self.name = server_name
        self._queue = queue or server_name
        self.rung = RepeatingEvent()
        self.rings = 0
        self._path = path
        self._doorbells = path.with_name(f"{path.name}-doorbells")
        self._is_open = False
        self._waiting: dict[_Operation[Any], None] = {}  # oldest first
        self._arrived = RepeatingEvent()
        self._failure: str | None = None

    @asynccontextmanager
    async def connected(self, receive: Receive, resync: Resync) -> AsyncIterator[None]:
        """A file that cannot be used stops start-up."""
        with ExitStack() as stack:
            thread = Threads(1)
            stack.callback(thread.close)
            database = await thread.run(partial(open_database, self._path))
            try:
                with reported_at_start(self._path):
                    wait = stack.enter_context(doorbell.listening(self._doorbells))
                async with anyio.create_task_group() as group:
                    group.start_soon(self._serve, thread, database)
                    self._is_open = True
                    group.start_soon(self._sweep_at_start)
                    listening = anyio.Event()
                    group.start_soon(self._relay, wait, receive, resync, listening)
                    await listening.wait()
                    yield
                    group.cancel_scope.cancel()
            finally:
                self._is_open = False
                with anyio.move_on_after(TIMEOUT, shield=True):
                    await thread.run(database.close)

    def check(self) -> None:
        if not self._is_open:
            raise unavailable("is not open")

    def check_room(self) -> None:
        """A full disk refuses the task's first record."""

    def check_lasting(self) -> None:
        """Each write is flushed to the disk."""

    def allow_eviction(self, key: str) -> None:
        """Records stay until they expire."""

    async def publish(self, message: bytes) -> None:
        def work(database: sqlite3.Connection, now: float) -> None:
            database.execute(
                "INSERT INTO broadcasts (server, expires, message) VALUES (?, ?, ?)",
                (self.name, now + BROADCAST_TTL, message),
            )
            self.ring()

        await self.run(work)

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        await self._write_if(None, key, value, ttl)

    async def add(self, key: str, value: bytes, ttl: float) -> bool:
        return await self._write_if(lambda old: old is None, key, value, ttl)

    async def replace(self, key: str, value: bytes, ttl: float) -> bool:
        return await self.replace_if(key, b"", value, ttl)

    async def replace_if(
        self, key: str, prefix: bytes, value: bytes | None, ttl: float
    ) -> bool:
        return await self._write_if(
            lambda old: old is not None and old.startswith(prefix), key, value, ttl
        )

    async def get(self, key: str) -> bytes | None:
        def work(database: sqlite3.Connection, now: float) -> bytes | None:
            return _value(database, self._row(key, now))

        return await self.run(work, writes=False)

    async def take(self, key: str) -> bytes | None:
        def work(database: sqlite3.Connection, now: float) -> bytes | None:
            row = self._row(key, now)
            value = _value(database, row)
            database.execute(_DELETE, row)
            return value

        return await self.run(work)

    async def scan(self, prefix: str) -> list[bytes]:
        def work(database: sqlite3.Connection, now: float) -> list[bytes]:
            # UTF-8 never has the byte FF.
            first = self._row(prefix, now)
            rows = database.execute(
                "SELECT value FROM records WHERE server = :server AND key >= :key "
                "AND key < :end AND expires > :now",
                first | {"end": first["key"] + b"\xff"},
            )
            return [value for (value,) in rows]

        return await self.run(work, writes=False)

    async def count(self, key: str, window: float) -> tuple[int, float]:
        def work(database: sqlite3.Connection, now: float) -> tuple[int, float]:
            row = self._row(key, now)
            old, expires = database.execute(_GET, row).fetchone() or (0, now + window)
            count = int(old) + 1
            database.execute(_PUT, row | {"expires": expires, "value": b"%d" % count})
            return count, min(window, expires - now)

        return await self.run(work)

    def work_queue(self, lease: float) -> WorkQueue:
        return SQLiteQueue(self, self._queue, lease)

    def ring(self) -> None:
        """Wake every process. Call it within the transaction that they are to see.

        They take the write lock to look, and so wait for the commit. A ring after the
        commit would be lost if this process were killed between the two.
        """
        doorbell.ring(self._doorbells)

    async def run(self, work: Work[T], *, writes: bool = True) -> T:
        """Gives the result of `work` once it is committed, or raises a `Refusal`."""
        self.check()
        operation = _Operation(work, writes)
        self._waiting[operation] = None
        self._arrived.fire()
        try:
            with anyio.move_on_after(TIMEOUT + RETRY_AFTER):  # After SQLite's own.
                await operation.done.wait()
        finally:
            self._waiting.pop(operation, None)
        if not operation.done.is_set():
            raise unavailable(f"did not answer within {TIMEOUT:g} s")
        if operation.failure is not None:
            raise unavailable(f"failed ({operation.failure})")
        return operation.result

    def _row(self, key: str, now: float) -> dict[str, Any]:
        # As bytes, which any text has, and which sort in a known order.
        name = key.encode(errors="surrogatepass")
        return {"server": self.name, "key": name, "now": now}

    async def _write_if(
        self,
        condition: Callable[[bytes | None], bool] | None,
        key: str,
        value: bytes | None,
        ttl: float,
    ) -> bool:
        def work(database: sqlite3.Connection, now: float) -> bool:
            row = self._row(key, now)
            if condition is not None and not condition(_value(database, row)):
                return False
            row |= {"expires": now + ttl, "value": value}
            database.execute(_DELETE if value is None else _PUT, row)
            return True

        return await self.run(work)

    async def _serve(self, thread: Threads, database: sqlite3.Connection) -> None:
        while True:
            await self._arrived.until(lambda: self._waiting)
            batch = [*islice(self._waiting, MAX_BATCH)]
            for operation in batch:
                del self._waiting[operation]
            # Apart, so that a full disk or another's lock does not fail the reads.
            for writes in False, True:
                if some := [each for each in batch if each.writes is writes]:
                    await thread.run(partial(_transact, database, some, writes))
                    for operation in some:
                        operation.done.set()
                    self._note(some[0].failure, writes)

    async def _sweep_at_start(self) -> None:
        """Later, each transaction that writes does some of this."""
        with suppress(Refusal):
            await self.run(partial(_sweep_other_queues, self._queue))
            while await self.run(_sweep):
                pass

    def _note(self, failure: str | None, writes: bool) -> None:
        if failure is not None and failure != self._failure:
            log.error("The store at %s (MCP_STORE_URL) failed: %s", self._path, failure)
        if failure is not None or writes:
            self._failure = failure

    async def _relay(
        self,
        wait: doorbell.Wait,
        receive: Receive,
        resync: Resync,
        listening: anyio.Event,
    ) -> None:
        """Pass on each broadcast in order, and resync wherever some may be missing."""
        heard: int | None = None
        while True:
            try:
                if heard is None:
                    last = await self.run(_last_broadcast, writes=False)
                    await resync()
                    heard = last
                    listening.set()
                await wait()
                self.rings += 1
                self.rung.fire()
                heard = await self._hear(heard, receive)
            except Refusal:
                heard = None
                listening.set()
                await anyio.sleep(RETRY_AFTER)

    async def _hear(self, heard: int, receive: Receive) -> int | None:
        """Gives the number of the last broadcast, or None if some have expired."""
        while True:
            last, rows = await self.run(partial(_broadcasts_after, heard))
            if last == heard:
                return heard
            if not rows or rows[0][0] != heard + 1:
                return None
            for _, server, message in rows:
                if server == self.name:
                    receive(message)
            heard = rows[-1][0]
            if heard == last:
                return heard


class SQLiteQueue:
    """A `WorkQueue`. `take` sleeps until the first lease would lapse, or a ring."""

    def __init__(self, store: SQLiteStore, name: str, lease: float) -> None:
        self._store = store
        self._name = name
        self._lease = lease

    async def offer(self, item: str) -> str:
        def work(database: sqlite3.Connection, now: float) -> str:
            until = now + self._lease
            first = self._first_time(database)
            if first is None or until < first:  # Otherwise all will wake in time.
                self._store.ring()
            added = database.execute(
                "INSERT INTO queue (server, hidden_until, item) VALUES (?, ?, ?)",
                (self._name, until, item),
            )
            return str(added.lastrowid)

        return await self._store.run(work)

    async def take(self, limit: int) -> list[Entry]:
        def work(
            database: sqlite3.Connection, now: float
        ) -> tuple[list[Entry], float | None]:
            rows = database.execute(
                "SELECT receipt, item FROM queue WHERE server = ? "
                "AND hidden_until <= ? ORDER BY hidden_until LIMIT ?",
                (self._name, now, limit),
            )
            entries = [Entry(str(receipt), item) for receipt, item in rows]
            self._hide(
                database, [entry.receipt for entry in entries], now + self._lease
            )
            first = self._first_time(database)
            return entries, None if first is None else first - now

        pause: float | None
        while True:
            rings, pause = self._store.rings, RETRY_AFTER
            with suppress(Refusal):
                entries, pause = await self._store.run(work)
                if entries:
                    return entries
            if self._store.rings == rings:  # or one came while the thread was looking
                with anyio.move_on_after(pause):
                    await self._store.rung.wait()

    async def renew(self, receipts: Collection[str]) -> list[str]:
        listed = list(receipts)  # The caller's may change while the thread reads it.
        return await self._store.run(
            lambda database, now: self._hide(database, listed, now + self._lease)
        )

    async def hand_back(self, receipts: Collection[str]) -> None:
        listed = list(receipts)

        def work(database: sqlite3.Connection, now: float) -> None:
            self._hide(database, listed, now - self._lease)
            self._store.ring()

        await self._store.run(work)

    async def finish(self, receipts: Collection[str]) -> None:
        rows = [(receipt, self._name) for receipt in receipts]

        def work(database: sqlite3.Connection, now: float) -> None:
            database.executemany(
                "DELETE FROM queue WHERE receipt = ? AND server = ?", rows
            )

        await self._store.run(work)

    def _hide(
        self, database: sqlite3.Connection, receipts: list[str], until: float
    ) -> list[str]:
        """Gives the receipts that have no entry."""
        update = "UPDATE queue SET hidden_until = ? WHERE receipt = ? AND server = ?"
        return [
            receipt
            for receipt in receipts
            if not database.execute(update, (until, receipt, self._name)).rowcount
        ]

    def _first_time(self, database: sqlite3.Connection) -> float | None:
        first: float | None = database.execute(
            "SELECT min(hidden_until) FROM queue WHERE server = ?", [self._name]
        ).fetchone()[0]
        return first


def _transact(
    database: sqlite3.Connection, batch: list[_Operation[Any]], writes: bool
) -> None:
    """All of the batch is committed, or all of it fails."""
    try:
        with database:
            database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            now, changes = time.time(), database.total_changes
            for operation in batch:
                operation.result = operation.work(database, now)
            if database.total_changes != changes:
                _sweep(database, now)
    except (sqlite3.Error, OverflowError) as error:
        for operation in batch:
            operation.failure = cause_of(error)


def _sweep(database: sqlite3.Connection, now: float) -> bool:
    """Remove some expired rows. Gives whether there were any."""
    changes = database.total_changes
    for table in "records", "broadcasts":
        expired = f"SELECT rowid FROM {table} WHERE expires <= ? LIMIT {MAX_SWEPT}"
        database.execute(f"DELETE FROM {table} WHERE rowid IN ({expired})", [now])
    return database.total_changes != changes


def _sweep_other_queues(own: str, database: sqlite3.Connection, now: float) -> None:
    database.execute(
        "DELETE FROM queue WHERE server != ? AND hidden_until < ?",
        (own, now - ABANDONED),
    )


def _value(database: sqlite3.Connection, row: dict[str, Any]) -> bytes | None:
    found = database.execute(_GET, row).fetchone()
    return None if found is None else found[0]


def _last_broadcast(database: sqlite3.Connection, now: float) -> int:
    last: int = database.execute(_LAST_BROADCAST).fetchone()[0]
    return last


def _broadcasts_after(
    heard: int, database: sqlite3.Connection, now: float
) -> tuple[int, list[tuple[int, str, bytes]]]:
    """The number of the last broadcast of all, and the next few after `heard`."""
    rows = database.execute(
        "SELECT number, server, message FROM broadcasts WHERE number > ? "
        f"ORDER BY number LIMIT {MAX_READ_BROADCASTS}",
        [heard],
    )
    return _last_broadcast(database, now), rows.fetchall()
