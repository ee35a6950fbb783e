"""The calls that nobody waits for any more, and that the server may still be running.

A server need neither obey a cancellation nor answer it. On a connection that several
users share, what it says without naming a call may then be about another user's.
"""

MAX_REMEMBERED = 1_000


class Abandoned:
    """Whose calls those are. Only a late reply shows that one has ended."""

    def __init__(self) -> None:
        self._users: dict[int, str] = {}
        # Of the calls that were pushed out. Two are enough to include a stranger.
        self._for_good: set[str] = set()

    def add(self, id: int, user: str) -> None:
        self._users[id] = user
        if len(self._users) > MAX_REMEMBERED:
            oldest = self._users.pop(next(iter(self._users)))
            if len(self._for_good) < 2:
                self._for_good.add(oldest)

    def discard(self, id: int) -> None:
        self._users.pop(id, None)

    def any_but_of(self, user: str | None) -> bool:
        return not {*self._users.values(), *self._for_good} <= {user}
