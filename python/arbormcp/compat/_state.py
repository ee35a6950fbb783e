"""FastMCP's state for each session, kept in this process."""

import copy
import uuid
from typing import Any

import arbormcp
from arbormcp._support.tables import BoundedDict

# Past this many values, the one that has gone unused the longest is forgotten.
MAX_VALUES = 100_000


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

    def get(self, session: str, key: str) -> Any:
        if (session, key) not in self._values:
            return None
        self._values.move_to_end((session, key))
        return copy.deepcopy(self._values[session, key])

    def set(self, session: str, key: str, value: Any) -> None:
        self._values[session, key] = copy.deepcopy(value)

    def delete(self, session: str, key: str) -> None:
        self._values.pop((session, key), None)
