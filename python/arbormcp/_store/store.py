"""The one seam through which workers share what cannot be stateless."""

import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from heapq import heapify, heappop, heappush
from typing import TYPE_CHECKING, Protocol, TypeVar

import msgspec

from arbormcp._wire.errors import UNAVAILABLE, Refusal

if TYPE_CHECKING:
    from .work_queue import WorkQueue

T = TypeVar("T")

FORMAT = 1  # of every record and broadcast
MARKER = msgspec.json.encode({"format": FORMAT})  # a record that only has to exist
TIMEOUT = 3.0  # for each operation on a shared store
MAX_RECORDS = 200_000
MAX_STORED_BYTES = 256 * 1024 * 1024
# A store that is full of results still takes a record this small, such as a sign-in.
SMALL_RECORD_BYTES = 4096

Receive = Callable[[bytes], None]
Resync = Callable[[], Awaitable[None]]


class _Versioned(msgspec.Struct):
    format: int


def read_record(data: bytes, shape: type[T]) -> T:
    """Raises a 503 `Refusal` if the record is damaged, or of another format."""
    try:
        found = msgspec.json.decode(data, type=_Versioned).format
        if found == FORMAT:
            return msgspec.json.decode(data, type=shape)
        problem = (
            f"has format {found}, and this release of arbormcp reads format {FORMAT}"
        )
    except msgspec.DecodeError:
        problem = "is damaged"
    raise Refusal(UNAVAILABLE, f"A record in the store (MCP_STORE_URL) {problem}.")


def unavailable(what: str) -> Refusal:
    """The 503 of a shared store that has failed, for now."""
    message = f"The store (MCP_STORE_URL) {what}. Retry shortly."
    return Refusal(UNAVAILABLE, message, {"retryAfter": 1})


class Store(Protocol):
    """Records that expire, counters and broadcasts.

    Every operation is atomic and ends within a few seconds, raising a `Refusal` if it
    could not be done or confirmed: a refused write may have taken effect. `ttl` is in
    seconds.
    """

    shared: bool  # other processes use it too

    def connected(
        self, receive: Receive, resync: Resync
    ) -> AbstractAsyncContextManager[None]:
        """While entered, pass every broadcast to `receive`.

        `resync` is awaited on each connection, since broadcasts or records may have
        been lost before it. Entry completes after the first attempt to connect.
        """

    def check(self) -> None:
        """Raise at once if the store is known to be out of reach."""

    def check_room(self) -> None:
        """Raise if the store is known to be too full for another task."""

    def check_lasting(self) -> None:
        """Raise if the store is known to drop records in the usual course of things."""

    def allow_eviction(self, key: str) -> None:
        """The record has served its purpose, and may go early to make room."""

    async def publish(self, message: bytes) -> None:
        """Send a broadcast to the other processes."""

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        """Write a record, whether or not there is one."""

    async def add(self, key: str, value: bytes, ttl: float) -> bool:
        """Write a record unless there is one. Gives whether it was written."""

    async def replace(self, key: str, value: bytes, ttl: float) -> bool:
        """Write a record only if there is one. Gives whether it was written."""

    async def replace_if(
        self, key: str, prefix: bytes, value: bytes | None, ttl: float
    ) -> bool:
        """Write a record, or with None remove it, if it begins with `prefix`.

        Gives whether it did. A record that opens with the name of whoever may write
        it is thus fenced against everyone else.
        """

    def work_queue(self, lease: float) -> "WorkQueue":
        """The server's one queue, whose entries are hidden for `lease` at a time."""

    async def get(self, key: str) -> bytes | None:
        """The record, if there is one."""

    async def take(self, key: str) -> bytes | None:
        """Remove a record and give it. Of all who try at once, one gets it."""

    async def scan(self, prefix: str) -> list[bytes]:
        """The values of all keys that begin with `prefix`."""

    async def count(self, key: str, window: float) -> tuple[int, float]:
        """Add one to a counter that lasts `window`. Gives it, and the seconds left."""


class LocalStore:
    """The store of a lone process, in its memory.

    A record that exists may always grow, so that a task which was let in never loses
    its result. The limit on bytes can thus be passed, by the tasks that are running.
    """

    shared = False

    def __init__(self) -> None:
        self._records: dict[str, tuple[bytes, float]] = {}  # with their expiries
        self._expiries: list[tuple[float, str]] = []  # a heap; some are out of date
        self._evictable: OrderedDict[str, None] = OrderedDict()  # oldest first
        self._bytes = 0

    @asynccontextmanager
    async def connected(self, receive: Receive, resync: Resync) -> AsyncIterator[None]:
        yield

    def check(self) -> None:
        pass

    def check_room(self) -> None:
        self._expire()
        if not self._make_room(0):
            raise _full()

    def check_lasting(self) -> None:
        pass

    def allow_eviction(self, key: str) -> None:
        if key in self._records:
            self._evictable[key] = None

    async def publish(self, message: bytes) -> None:
        self.check()

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        now = self._expire()
        self._write(key, value, now + ttl)

    async def add(self, key: str, value: bytes, ttl: float) -> bool:
        now = self._expire()
        if key in self._records:
            return False
        self._write(key, value, now + ttl)
        return True

    async def replace(self, key: str, value: bytes, ttl: float) -> bool:
        now = self._expire()
        if key not in self._records:
            return False
        self._write(key, value, now + ttl)
        return True

    async def replace_if(
        self, key: str, prefix: bytes, value: bytes | None, ttl: float
    ) -> bool:
        now = self._expire()
        if key not in self._records or not self._records[key][0].startswith(prefix):
            return False
        if value is None:
            self._remove(key)
        else:
            self._write(key, value, now + ttl)
        return True

    def work_queue(self, lease: float) -> "WorkQueue":
        from .work_queue import LocalQueue

        return LocalQueue(lease)

    async def get(self, key: str) -> bytes | None:
        self._expire()
        if key not in self._records:
            return None
        value, _ = self._records[key]
        return value

    async def take(self, key: str) -> bytes | None:
        self._expire()
        if key not in self._records:
            return None
        return self._remove(key)

    async def scan(self, prefix: str) -> list[bytes]:
        self._expire()
        return [
            value for key, (value, _) in self._records.items() if key.startswith(prefix)
        ]

    async def count(self, key: str, window: float) -> tuple[int, float]:
        now = self._expire()
        value, expires = self._records.get(key, (b"0", now + window))
        count = int(value) + 1
        self._write(key, b"%d" % count, expires)
        return count, expires - now

    def _write(self, key: str, value: bytes, expires: float) -> None:
        fits = self._make_room(len(value))
        old, old_expiry = self._records.get(key, (b"", None))
        if not fits and old_expiry is None:
            is_small = len(value) <= SMALL_RECORD_BYTES
            if not is_small or len(self._records) >= MAX_RECORDS:
                raise _full()
        self._records[key] = value, expires
        self._bytes += len(value) - len(old)
        if expires != old_expiry:
            heappush(self._expiries, (expires, key))
        mostly_out_of_date = len(self._expiries) > 2 * len(self._records) + 100
        if mostly_out_of_date:
            self._expiries = [
                (expiry, name) for name, (_, expiry) in self._records.items()
            ]
            heapify(self._expiries)

    def _make_room(self, size: int) -> bool:
        """Evict until one more record of this size would fit. False if it will not."""
        while (
            len(self._records) >= MAX_RECORDS or self._bytes + size > MAX_STORED_BYTES
        ):
            if not self._evictable:
                return False
            self._remove(next(iter(self._evictable)))
        return True

    def _remove(self, key: str) -> bytes:
        self._evictable.pop(key, None)
        value, _ = self._records.pop(key)
        self._bytes -= len(value)
        return value

    def _expire(self) -> float:
        """Drop the records whose time is up, and give the time."""
        self.check()
        now = time.monotonic()
        while self._expiries and self._expiries[0][0] <= now:
            _, key = heappop(self._expiries)
            if key in self._records and self._records[key][1] <= now:
                self._remove(key)
        return now


def _full() -> Refusal:
    return Refusal(
        UNAVAILABLE,
        "The in-process store is full. Set MCP_STORE_URL, or lower MCP_TASK_TTL.",
    )


class MissingStore(LocalStore):
    """For workers or Lambda instances that share nothing: it refuses everything."""

    def check(self) -> None:
        raise Refusal(
            UNAVAILABLE,
            "With several workers, or on AWS Lambda, this needs a shared store. "
            "Set MCP_STORE_URL.",
        )
