"""The keys by which a call finds the task that the same call began earlier.

    key          written                         removed
    -----------  ------------------------------  -------------------------------------
    once:<call>  by `add`, before the task runs  `once` seconds after the task ends, or
                                                 by a call that may try it again
    call:<call>  when the task is handed over    when its result is collected

A durable task has its `call:` key from the start, since a crash hands it over too.
A `once` call gets one as well if it is handed over while it waits for the user.

A Redis that restarts may come back without its latest writes. So a worker remembers the
`once:` keys of the calls that it has ended, and writes them again after an outage. A
repeat then hears that the call may have run.
"""

import time

import msgspec
from msgspec import Struct

from arbormcp._core.call.call import Call
from arbormcp._declare.definitions import Tool
from arbormcp._store.store import FORMAT, Store, read_record
from arbormcp._support.signing import digest
from arbormcp._support.tables import BoundedDict
from arbormcp._wire.params import Named, canonical_arguments, unquoted_arguments

from .ledger import for_each
from .record import Record

# Few enough to be written again while the other workers wait for a recovery.
MAX_REMEMBERED = 20_000


class Pointer(Struct, omit_defaults=True):
    """What a key holds."""

    format: int
    id: str
    is_handed_over: bool = False
    is_lost: bool = False  # The store has lost the task's record.


def call_key(record: Record) -> str:
    """Its `call:` key, even if it is a `once` call."""
    return "call:" + record.key.partition(":")[2]


class Keys:
    """Each coroutine raises a `Refusal` if the store is out of reach."""

    def __init__(self, store: Store, set_up: str) -> None:
        self._store = store
        self._set_up = set_up
        self._ended = BoundedDict[str, tuple[str, float]](MAX_REMEMBERED)

    def of(self, call: Call, tool: Tool, former_name: str | None = None) -> str:
        """The same for one principal's calls with equal arguments, in any order."""
        assert isinstance(call.params, Named)
        arguments = canonical_arguments(unquoted_arguments(call.params.arguments)) or {}
        names = arguments if isinstance(arguments, dict) else ()
        for name in call.services.options.ignored_arguments.intersection(names):
            if name not in tool.arguments.schema.get("properties", ()):
                del arguments[name]
        kind = "once" if tool.once else "call"
        same = [call.peer.owner, former_name or tool.name, arguments]
        # It only divides one principal's calls, so it needs no proof.
        if call.meta.caller is not None:
            same.append(call.meta.caller)
        if self._set_up:
            same.append({"set-up": self._set_up})
        return f"{kind}:{digest(same)}"

    async def read(self, key: str) -> Pointer | None:
        stored = await self._store.get(key)
        return None if stored is None else read_record(stored, Pointer)

    async def claim(self, record: Record) -> bool:
        """Of the calls that try at once, one may run."""
        ttl = record.created + record.ttl + record.once - time.time()
        return await self._store.add(record.key, _encoded(record.id), ttl)

    async def point_to(self, record: Record, *, is_handed_over: bool) -> None:
        ttl = record.created + record.ttl - time.time()
        if ttl > 0:
            value = _encoded(record.id, is_handed_over=is_handed_over)
            await self._store.put(call_key(record), value, ttl)

    def remember(self, record: Record) -> None:
        """A `once` call has ended in this worker."""
        if not record.may_retry:
            self._ended[record.key] = record.id, record.updated + record.once

    async def restore(self) -> None:
        """Over any key of an earlier try, which an old snapshot may bring back."""

        async def write(entry: tuple[str, tuple[str, float]]) -> None:
            key, (id, until) = entry
            if (ttl := until - time.time()) > 0:
                await self._store.put(key, _encoded(id), ttl)

        await for_each(write, self._ended.items())

    async def keep_for(
        self, seconds: float, key: str, id: str, *, is_lost: bool = False
    ) -> None:
        """Let a key expire, unless it points to another task by now."""
        value = _encoded(id, is_lost=is_lost)
        await self._store.replace_if(key, _encoded(id)[:-1], value, seconds)

    async def remove(self, key: str, id: str) -> None:
        """Remove a key, unless it points to another task by now."""
        await self._store.replace_if(key, _encoded(id)[:-1], None, 0)


def _encoded(id: str, **flags: bool) -> bytes:
    return msgspec.json.encode(Pointer(FORMAT, id, **flags))
