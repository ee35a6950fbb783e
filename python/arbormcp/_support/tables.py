"""Tables in memory that cannot outgrow their limits."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(OrderedDict[K, V]):
    """A dict of at most `limit` entries, which drops the one written longest ago.

    Reading is as fast as a dict's, and changes nothing. For a least-recently-used
    table, call `move_to_end(key)` after a read.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self.limit:
            self.popitem(last=False)


class ExpiringFilter:
    """A Bloom filter of keys that expire: it forgets none early, and may hold others.

    Keys are grouped by expiry, into periods of `period` seconds that take 2 MiB each.
    With a million keys in a period, about one stranger in 500 passes for one of them.
    """

    _BITS = 1 << 24
    _PROBES = 4

    def __init__(self, period: float) -> None:
        self.latest = 0.0  # No key that expires later is in it.
        self._period = period
        self._periods: dict[float, bytearray] = {}

    def add(self, key: str, expires: float) -> None:
        number = expires // self._period
        if number not in self._periods:
            self._periods[number] = bytearray(self._BITS // 8)
        for byte, bit in self._places(key):
            self._periods[number][byte] |= 1 << bit
        self.latest = max(self.latest, expires)

    def holds(self, key: str, expires: float) -> bool:
        bits = self._periods.get(expires // self._period)
        if bits is None:
            return False
        return all(bits[byte] >> bit & 1 for byte, bit in self._places(key))

    def drop_expired(self, now: float) -> None:
        for number in [one for one in self._periods if one < now // self._period]:
            del self._periods[number]

    def _places(self, key: str) -> list[tuple[int, int]]:
        probes = (hash(f"{probe}{key}") for probe in range(self._PROBES))
        return [divmod(probe % self._BITS, 8) for probe in probes]
