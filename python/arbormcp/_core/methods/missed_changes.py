"""Tells what has changed while a session had no stream to be told on.

Nothing is queued for a session, whose next stream may reach any worker. Each worker
notes when things last changed. In doubt a change counts as missed, since a notification
too many costs a client only one more read.
"""

import time
from collections.abc import Callable, Hashable

from arbormcp._core.call.peer import Session
from arbormcp._support.tables import BoundedDict

MAX_CHANGES = 100_000
MAX_STREAMS = 20_000


class MissedChanges:
    def __init__(self, session_ttl: float) -> None:
        self._session_ttl = session_ttl
        # By hash, so that a long URI takes no more room than a short one.
        self._changed_at = BoundedDict[int, float](MAX_CHANGES)
        self._opened_at = BoundedDict[str, float](MAX_STREAMS)
        self._known_since = time.time()

    def note(self, subject: Hashable) -> None:
        """It has just changed."""
        if len(self._changed_at) == MAX_CHANGES:
            _, forgotten = self._changed_at.popitem(last=False)
            self._known_since = max(self._known_since, forgotten)
        self._changed_at[hash(subject)] = time.time()

    def note_gap(self) -> None:
        """Anything may have changed until now."""
        self._known_since = time.time()

    def on_stream(self, session: Session) -> Callable[[Hashable], bool]:
        """As a stream opens. Gives the test of whether a change may have been missed.

        It goes back to when the last stream opened, not to when that closed: a broken
        connection takes messages for some time before it is noticed.
        """
        began = session.expires - self._session_ttl
        since = self._opened_at.get(session.key, began)
        now = self._opened_at[session.key] = time.time()
        if not self._known_since <= since <= now:
            return lambda subject: True
        return lambda subject: self._changed_at.get(hash(subject), 0) >= since
