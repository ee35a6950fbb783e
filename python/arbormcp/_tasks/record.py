"""What any worker knows of a task."""

import time
from typing import Any, Literal

import msgspec
from msgspec import Raw

from arbormcp._wire.errors import INTERNAL_ERROR
from arbormcp._wire.messages import present

POLL_INTERVAL_MS = 500

Status = Literal["working", "input_required", "completed", "failed", "cancelled"]


class Record(msgspec.Struct, omit_defaults=True):
    """A task as the store holds it."""

    format: int
    id: str
    owner: str
    lease: str
    status: Status
    created: float
    updated: float
    ttl: float
    input_requests: dict[str, Any] = {}
    result: Raw = Raw()
    error: dict[str, Any] | None = None
    scopes: frozenset[str] = frozenset()  # Those of its tool.

    @property
    def unfinished(self) -> bool:
        return self.status in ("working", "input_required")

    def move(self, status: Status, error: dict[str, Any] | None = None) -> None:
        """A final status stays."""
        if self.unfinished:
            self.status, self.error, self.updated = status, error, time.time()

    def fail(self, message: str) -> None:
        self.move("failed", {"code": INTERNAL_ERROR, "message": message})

    def finish(self, reply: bytes | None) -> None:
        """Take the outcome from the reply that the call would have sent."""
        if not self.unfinished:
            return
        outcome = msgspec.json.decode(reply or b"{}", type=dict[str, Raw])
        if "result" in outcome:
            self.result = outcome["result"].copy()
            self.move("completed")
        elif "error" in outcome:
            self.move("failed", msgspec.json.decode(outcome["error"]))
        else:
            self.fail("The task was stopped before it finished.")

    def summary(self) -> dict[str, Any]:
        return present(
            taskId=self.id,
            status=self.status,
            statusMessage=self.error and self.error["message"],
            createdAt=_timestamp(self.created),
            lastUpdatedAt=_timestamp(self.updated),
            ttlMs=int(self.ttl * 1000),
            pollIntervalMs=POLL_INTERVAL_MS,
        )

    def details(self) -> dict[str, Any]:
        """The result of `tasks/get`."""
        details = self.summary()
        if self.status == "input_required":
            details["inputRequests"] = self.input_requests
        return details | present(result=self.result or None, error=self.error)


def _timestamp(seconds: float) -> str:
    whole = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
    return f"{whole}.{int(seconds % 1 * 1000):03}Z"
