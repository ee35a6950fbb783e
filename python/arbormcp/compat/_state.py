"""FastMCP's state for each session: in the store if there is one, else in memory."""

import copy
import time
import uuid
from collections import OrderedDict
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec
from pydantic_core import to_jsonable_python

import arbormcp
from arbormcp._support.signing import digest
from arbormcp._support.tables import ExpiringFilter

# Past this many values, the one that has gone unused the longest is dropped, and
# reading it is an error.
MAX_VALUES = 100_000
DAY = 86_400.0


class _Record(msgspec.Struct):
    format: Literal[1]
    value: Any


class _Key(NamedTuple):
    name: str  # Of the session and the value.
    expires: float  # With the session. It is 0 for stdio's, which never does.


class StoredState:
    """One session's values, as JSON in the store, where every worker finds them."""

    def __init__(self, native: arbormcp.Context, session: str) -> None:
        self._store = native._call.services.store
        self._expires = native._call.require_session().expires
        self._session = session
        self.is_missing = not self._store.shared
        """Whether there are several workers and no store, so that each use raises."""

    async def get(self, key: str) -> Any:
        record = await self._store.get(self._key(key))
        if record is None:
            return None
        return msgspec.json.decode(record, type=_Record).value

    async def set(self, key: str, value: Any) -> None:
        record = msgspec.json.encode(_Record(1, to_jsonable_python(value)))
        ttl = max(1, self._expires - time.time())
        await self._store.put(self._key(key), record, ttl)

    async def delete(self, key: str) -> None:
        await self._store.take(self._key(key))

    def _key(self, key: str) -> str:
        return f"state:{digest([self._session, key])}"


class SessionStates:
    """Values are copied in and out, as they would be by a store."""

    def __init__(self) -> None:
        self._values: OrderedDict[_Key, Any] = OrderedDict()  # Longest unused first.
        self._dropped = ExpiringFilter(DAY)
        self._local_session = uuid.uuid4()

    def has_session(self, native: arbormcp.Context) -> bool:
        """Whether any later request can read what this one sets."""
        return not native.headers or "mcp-session-id" in native.headers

    def session_id(self, native: arbormcp.Context) -> str:
        """stdio has one session. Over HTTP, a request without one stands alone."""
        if not native.headers:
            return str(self._local_session)
        claimed = native.headers.get("mcp-session-id")
        if claimed is None:
            return str(uuid.uuid4())
        # Tied to the caller, so that knowing a session's id gives nobody its state.
        caller = native.principal.id if native.principal else ""
        return str(uuid.uuid5(uuid.NAMESPACE_URL, repr((caller, claimed))))

    def stored(self, native: arbormcp.Context) -> StoredState | None:
        """None if only this process can get the session's requests."""
        call = native._call
        if not call.peer.remote or call.peer.session is None:
            return None
        if not call.services.store.shared:
            with suppress(arbormcp.RPCError):
                call.services.store.check()  # It raises where there are other workers.
                return None
        return StoredState(native, self.session_id(native))

    def get(self, native: arbormcp.Context, name: str) -> Any:
        """Raises `ToolError` for a value that was dropped, since `None` would lie."""
        key = self._key(native, name)
        if key in self._values:
            self._values.move_to_end(key)
            return copy.deepcopy(self._values[key])
        if self._dropped.holds(*key):
            raise arbormcp.ToolError(
                f"This session's {name!r} was dropped, since the server keeps only "
                f"{MAX_VALUES:,} values in memory. Start again. Its operator can set "
                "MCP_STORE_URL."
            )
        return None

    def set(self, native: arbormcp.Context, name: str, value: Any) -> None:
        key = self._key(native, name)
        self._values[key] = copy.deepcopy(value)
        self._values.move_to_end(key)
        if len(self._values) > MAX_VALUES:
            oldest, _ = self._values.popitem(last=False)
            if key.expires:
                self._dropped.drop_expired(time.time())
            self._dropped.add(*oldest)

    def delete(self, native: arbormcp.Context, name: str) -> None:
        key = self._key(native, name)
        self._values.pop(key, None)
        if self._dropped.holds(*key):  # A filter cannot forget.
            self.set(native, name, None)

    def _key(self, native: arbormcp.Context, name: str) -> _Key:
        peer = native._call.peer
        expires = peer.session.expires if peer.remote and peer.session else 0
        return _Key(f"{self.session_id(native)} {name}", expires)
