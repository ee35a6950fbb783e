"""The one seam through which workers share what cannot be stateless."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from heapq import heapify, heappop, heappush
from typing import Protocol, TypeVar

import msgspec

from arbormcp._wire.errors import UNAVAILABLE, Refusal

T = TypeVar("T")

FORMAT = 1  # of every record and broadcast
MAX_RECORDS = 200_000
MAX_STORED_BYTES = 256 * 1024 * 1024


class _Versioned(msgspec.Struct):
    format: int


def read_record(data: bytes, shape: type[T]) -> T:
    try:
        if (found := msgspec.json.decode(data, type=_Versioned).format) == FORMAT:
            return msgspec.json.decode(data, type=shape)
        problem = (
            f"has format {found}, and this release of arbormcp reads format {FORMAT}"
        )
    except msgspec.DecodeError:
        problem = "is damaged"
    raise Refusal(UNAVAILABLE, f"A record in the store (MCP_STORE_URL) {problem}.")


class Store(Protocol):
    """Every operation ends within a few seconds, raising a `Refusal` if it could not be done."""

    shared: bool  # other processes use it too

    def connected(
        self, receive: Callable[[bytes], None], resync: Callable[[], Awaitable[None]]
    ) -> AbstractAsyncContextManager[None]:
        """While entered, pass every broadcast to `receive`.

        `resync` is awaited on each connection, since broadcasts or records may have been lost before it.
        Entry completes after the first attempt to connect.
        """

    def check(self) -> None:
        """Raise at once if the store is known to be out of reach."""

    async def publish(self, message: bytes) -> None: ...

    async def put(self, key: str, value: bytes, ttl: float) -> None: ...

    async def get(self, key: str) -> bytes | None: ...

    async def scan(self, prefix: str) -> list[bytes]:
        """The values of all keys that begin with `prefix`."""

    async def count(self, key: str, window: float) -> tuple[int, float]:
        """Add one to a counter that lasts `window` seconds. Gives the count and the seconds left."""


class LocalStore:
    shared = False

    def __init__(self) -> None:
        self._records: dict[str, tuple[bytes, float]] = {}
        self._expiries: list[tuple[float, str]] = []
        self._bytes = 0

    @asynccontextmanager
    async def connected(
        self, receive: Callable[[bytes], None], resync: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[None]:
        yield

    def check(self) -> None:
        pass

    async def publish(self, message: bytes) -> None:
        self.check()

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        self._write(key, value, self._expire() + ttl)

    async def get(self, key: str) -> bytes | None:
        self._expire()
        return self._records[key][0] if key in self._records else None

    async def scan(self, prefix: str) -> list[bytes]:
        self._expire()
        return [
            value for key, (value, _) in self._records.items() if key.startswith(prefix)
        ]

    async def count(self, key: str, window: float) -> tuple[int, float]:
        now = self._expire()
        value, expires = self._records.get(key, (b"0", now + window))
        self._write(key, b"%d" % (int(value) + 1), expires)
        return int(value) + 1, expires - now

    def _write(self, key: str, value: bytes, expires: float) -> None:
        old, old_expiry = self._records.get(key, (b"", None))
        too_many = old_expiry is None and len(self._records) >= MAX_RECORDS
        if too_many or (
            len(value) > len(old) + 4096 and self._bytes + len(value) > MAX_STORED_BYTES
        ):
            raise Refusal(
                UNAVAILABLE,
                "The in-process store is full. Set MCP_STORE_URL, or lower MCP_TASK_TTL.",
            )
        self._records[key] = value, expires
        self._bytes += len(value) - len(old)
        if expires != old_expiry:
            heappush(self._expiries, (expires, key))
        if len(self._expiries) > 2 * len(self._records) + 100:
            self._expiries = [
                (expiry, name) for name, (_, expiry) in self._records.items()
            ]
            heapify(self._expiries)

    def _expire(self) -> float:
        self.check()
        now = time.monotonic()
        while self._expiries and self._expiries[0][0] <= now:
            key = heappop(self._expiries)[1]
            if key in self._records and self._records[key][1] <= now:
                self._bytes -= len(self._records.pop(key)[0])
        return now


class MissingStore(LocalStore):
    """Several workers and nothing between them."""

    def check(self) -> None:
        raise Refusal(
            UNAVAILABLE,
            "With several workers this needs a shared store. Set MCP_STORE_URL.",
        )
