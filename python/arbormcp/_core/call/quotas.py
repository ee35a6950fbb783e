"""Keeps one caller from filling a table of subscriptions that all callers share."""

from arbormcp._wire.errors import UNAVAILABLE, Refusal


def share_of(limit: int) -> int:
    """Most of a table, since with one API key every client is the same caller."""
    return limit - limit // 10


class SubscriptionQuota:
    """How many entries of a table each holder has."""

    def __init__(self) -> None:
        self._held: dict[str, int] = {}

    def add(self, holder: str, change: int) -> None:
        count = self._held.pop(holder, 0) + change
        if count:
            self._held[holder] = count

    def check(self, holder: str, share: int, wanted: int, noun: str) -> None:
        """Refuse `wanted` more entries if they would take `holder` past `share`."""
        if self._held.get(holder, 0) + wanted > share:
            message = f"One {noun} can hold at most {share:,} subscriptions."
            raise Refusal(UNAVAILABLE, message)
