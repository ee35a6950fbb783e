"""Keeps one caller from filling a table of subscriptions that all callers share."""

from arbormcp._wire.errors import UNAVAILABLE, Refusal


def share_of(limit: int) -> int:
    """One caller may fill 90% of a table.

    It is this high because clients that share an API key count as one caller.
    """
    return limit - limit // 10


class SubscriptionQuota:
    """How many entries of a table each caller holds."""

    def __init__(self) -> None:
        self.total = 0
        self._held: dict[str, int] = {}

    def add(self, holder: str, change: int) -> None:
        self.total += change
        count = self._held.pop(holder, 0) + change
        if count:
            self._held[holder] = count

    def held_by(self, holder: str) -> int:
        return self._held.get(holder, 0)

    def check(self, holder: str, share: int, wanted: int) -> None:
        """Refuse `wanted` more entries if they would take `holder` past `share`."""
        if self.held_by(holder) + wanted > share:
            message = f"One caller can hold at most {share:,} subscriptions."
            raise Refusal(UNAVAILABLE, message)
