"""FastMCP's state for each session: in the store if there is one, else in memory."""

import copy
import time
import uuid
from contextlib import suppress
from typing import Any, Literal

import msgspec
from pydantic_core import to_jsonable_python

import arbormcp
from arbormcp._support.signing import digest
from arbormcp._support.tables import BoundedDict

# Past this many values, the one that has gone unused the longest is forgotten.
MAX_VALUES = 100_000


class _Record(msgspec.Struct):
    format: Literal[1]
    value: Any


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
        self._values: BoundedDict[tuple[str, str], Any] = BoundedDict(MAX_VALUES)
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

    def get(self, session: str, key: str) -> Any:
        if (session, key) not in self._values:
            return None
        self._values.move_to_end((session, key))
        return copy.deepcopy(self._values[session, key])

    def set(self, session: str, key: str, value: Any) -> None:
        self._values[session, key] = copy.deepcopy(value)

    def delete(self, session: str, key: str) -> None:
        self._values.pop((session, key), None)
