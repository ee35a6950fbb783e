"""The calls that nobody waits for any more, and that the server may still be running.

A server need neither obey a cancellation nor answer it. So a later question or log
message that names no call may come from a cancelled one, and be another client's.
"""

from .pending_request import Caller

MAX_REMEMBERED = 1_000


class CancelledCalls:
    """Who made those calls. Only a late reply shows that one has ended."""

    def __init__(self) -> None:
        self._callers: dict[int, Caller] = {}
        # The callers of the calls that no longer fit above. We only ask whether some
        # other caller has a call, so two distinct ones are enough.
        self._forgotten: set[Caller] = set()

    def add(self, id: int, caller: Caller) -> None:
        self._callers[id] = caller
        if len(self._callers) > MAX_REMEMBERED:
            oldest = self._callers.pop(next(iter(self._callers)))
            if len(self._forgotten) < 2:
                self._forgotten.add(oldest)

    def discard(self, id: int) -> None:
        self._callers.pop(id, None)

    def are_all_of(self, caller: Caller) -> bool:
        """Whether no other client can have made one."""
        return all(map(caller.is_surely, [*self._forgotten, *self._callers.values()]))
