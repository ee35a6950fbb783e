"""What any worker knows of a task: one record of a call and its outcome.

A task has one *holder*, the worker that runs it. Only the holder writes the record, and
only while the record still begins with its `fence`. The one exception is a task with no
holder, whose `lease` is empty or has lapsed: any worker may then replace the record, if
it is still as that worker read it. So of all who try, one succeeds.

    state        event                                    next state
    -----------  ---------------------------------------  ----------------------------
    working      the handler asks a question              asking
                 the handler ends                         completed, or failed
                 a cancellation, before any commit        cancelled
                 the grace period ends                    failed; durable: handed back
                 the holder cannot renew its lease        durable: handed back
                 the lease lapses                         orphaned
    asking       the last answer arrives                  working
                 anything else                            as from working
    handed back  a worker takes it over                   working
    orphaned     a worker finds it                        failed; durable: working, or
                                                          failed at the third crash

"Asking" is the status `input_required`, or a `notice`. "Handed back" is an empty
`lease`. "Orphaned" is written nowhere: the key `lease:<lease>` has gone. A final status
never changes: its record has no fence, so not even the holder's late write can undo it.
"""

import math
import time
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from arbormcp._wire.errors import INTERNAL_ERROR
from arbormcp._wire.messages import present, timestamp
from arbormcp._wire.params import Capabilities, Feature
from arbormcp._wire.principal import Principal

POLL_INTERVAL_MS = 500
SHORTEST_POLL_MS = 10

Status = Literal["working", "input_required", "completed", "failed", "cancelled"]


class Progress(Struct, array_like=True):
    """The handler's last report."""

    done: float
    total: float | None
    message: str | None

    def __str__(self) -> str:
        amount = f"{self.done:.15g}"
        if self.total is not None and math.isfinite(self.total):
            amount += f" of {self.total:.15g}"
        return f"{self.message} ({amount})" if self.message else amount


class Job(Struct, kw_only=True, omit_defaults=True):
    """What another process needs to run a durable task. It holds no credential."""

    arguments: Raw
    principal: Principal | None = None
    grant: str | None = None  # Of a `SignedIn`, so that `Login.token` still works.
    remote: bool = False
    on_desktop: bool = False
    capabilities: Capabilities | None = None  # Of a stateless request.
    features: frozenset[Feature] = frozenset()  # Of a session.
    answers: dict[str, Any] = {}
    # Of a task that only follows work elsewhere: where. See `Detacher.keep`.
    carried: dict[str, Any] = {}
    checkpoint: Raw = Raw(b"null")
    crashes: int = 0
    # A kill is no crash: its holder is shutting down, or has yet to give it its turn.
    is_leaving: bool = False


class Record(Struct, kw_only=True, omit_defaults=True):
    """A task as the store holds it. The order of the first three fields matters."""

    format: int
    id: str
    fence: str = ""  # New for each run.
    owner: str
    lease: str
    status: Status
    created: float
    updated: float
    ttl: float
    input_requests: dict[str, Any] = {}
    result: Raw = Raw()
    error: dict[str, Any] | None = None
    tool: str = ""
    scopes: frozenset[str] = frozenset()  # Those of its tool.
    revision: str = ""  # The one that its result is written for.
    set_up: str = ""  # In the default file, the one it belongs to. See `set_up.py`.
    call_id: str = ""  # Shared by the log lines and audit records of the call.
    progress: Progress | None = None
    notice: str = ""  # What the user must do before it can go on.
    is_notice_urgent: bool = False  # The user cannot know of it in another way.
    asks_in_place: bool = False  # It asks in the middle of its work, without unwinding.
    job: Job | None = None  # While a durable task is unfinished.
    was_resumed: bool = False  # The process that took its request has let go of it.
    key: str = ""  # Where a call with the same arguments finds it.
    once: float = 0  # How long such a call gets its outcome.
    may_retry: bool = False  # It ended without success, and did nothing in doubt.

    @property
    def unfinished(self) -> bool:
        return self.status in ("working", "input_required")

    @property
    def is_idle(self) -> bool:
        """Its handler has unwound to ask, and will run again from the top."""
        is_asking = self.status == "input_required" or bool(self.notice)
        return is_asking and not self.asks_in_place

    def move(self, status: Status, error: dict[str, Any] | None = None) -> None:
        """A final status stays."""
        if not self.unfinished:
            return
        was_idle = self.is_idle
        self.status, self.error, self.updated = status, error, time.time()
        if not self.unfinished:
            self.may_retry = was_idle
            self.fence, self.job, self.notice, self.input_requests = "", None, "", {}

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

    def head(self) -> bytes:
        """How the encoded record begins for as long as this run of it lasts."""
        fields = {"format": self.format, "id": self.id, "fence": self.fence}
        return msgspec.json.encode(fields)[:-1]

    def summary(self) -> dict[str, Any]:
        return present(
            taskId=self.id,
            status=self.status,
            statusMessage=self._status_message(),
            createdAt=timestamp(self.created),
            lastUpdatedAt=timestamp(self.updated),
            ttlMs=int(self.ttl * 1000),
            pollIntervalMs=POLL_INTERVAL_MS,
        )

    def details(self) -> dict[str, Any]:
        """The result of `tasks/get`."""
        details = self.summary()
        if self.status == "working":
            # Polls begin close together, so a short task is not waited for long.
            age = int((time.time() - self.created) * 1000)
            details["pollIntervalMs"] = min(
                max(age, SHORTEST_POLL_MS), POLL_INTERVAL_MS
            )
        if self.status == "input_required":
            details["inputRequests"] = self.input_requests
        return details | present(result=self.result or None, error=self.error)

    def _status_message(self) -> str | None:
        if self.error is not None:
            return str(self.error["message"])
        if self.unfinished and (self.notice or self.progress):
            return self.notice or str(self.progress)
        return None
