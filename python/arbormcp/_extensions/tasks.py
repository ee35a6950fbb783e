"""The tasks extension: calls that outlive their request, and that any worker can report on."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import anyio
import msgspec
from msgspec import Raw

from arbormcp._core.call.call import Call, Peer
from arbormcp._core.call.questions import Questions, inputs_of, require
from arbormcp._core.call.replies import derailed
from arbormcp._native import REQUEST
from arbormcp._store.store import FORMAT, read_record
from arbormcp._support.signing import random_id
from arbormcp._wire import params as wire
from arbormcp._wire.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    UNAVAILABLE,
    Refusal,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import present

if TYPE_CHECKING:
    from arbormcp._core.engine.engine import Engine

POLL_INTERVAL_MS = 500
# A worker with tasks renews its lease; when that runs out, the others report its tasks as failed.
LEASE = 10.0
RENEWAL = 2.0
# After an outage, the time that the other workers get to reconnect and save their tasks again.
RECOVERY = 5.0

Status = Literal["working", "input_required", "completed", "failed", "cancelled"]
_UNFINISHED = ("working", "input_required")


class Record(msgspec.Struct, omit_defaults=True):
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

    def move(self, status: Status, error: dict[str, Any] | None = None) -> None:
        """A final status stays."""
        if self.status in _UNFINISHED:
            self.status, self.error, self.updated = status, error, time.time()

    def fail(self, message: str) -> None:
        self.move("failed", {"code": INTERNAL_ERROR, "message": message})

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


class Task(Peer):
    """Stands in for the client while the call runs on without it."""

    def __init__(self, origin: Call, record: Record) -> None:
        self.principal = origin.peer.principal
        self.remote = origin.peer.remote
        self.on_masked_error = origin.peer.on_masked_error  # type: ignore[method-assign]
        self._headers = origin.peer.headers
        self.record = record
        self.call = Call(
            origin.engine, self, (REQUEST, origin.id, origin.method, origin.body)
        )
        self.call.task, self.call.inputs = self, origin.inputs
        self.responses: dict[str, Any] = {}
        self.used_keys: set[str] = set()
        self.woken = anyio.Event()
        self.unsaved = False
        self.saving = anyio.Lock(fast_acquire=True)

    @property
    def headers(self) -> Mapping[str, str]:
        return self._headers


class Tasks:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._broadcasts = engine.broadcasts
        self._live: dict[str, Task] = {}
        self._renewing = False
        self._lease = random_id()
        self._recovered_at = 0.0
        self._broadcasts.handlers.update(
            task_answers=self._answered, task_cancel=self._cancelled
        )
        self._broadcasts.resyncs.insert(
            0, self._resync
        )  # first, since it has to fit in RECOVERY

    def can_start(self, call: Call) -> bool:
        startable = (
            call.task is None
            and call.method == "tools/call"
            and self._engine.group is not None
        )
        return startable and call.supports("tasks")

    async def start(self, call: Call) -> dict[str, Any]:
        now = time.time()
        ttl = self._engine.limits.task_ttl
        record = Record(
            FORMAT, random_id(), call.peer.owner, self._lease, "working", now, now, ttl
        )
        inputs_of(call).next_round()
        if self._broadcasts.store.shared and not self._renewing:
            await self._renew()
        await self._put(record)
        task = self._live[record.id] = Task(call, record)
        self._engine.in_flight.enlist(
            task.call
        )  # now, so that a shutdown cannot miss it
        self._engine.spawn(self._run, task)
        if self._broadcasts.store.shared and not self._renewing:
            self._renewing = True
            self._engine.spawn(self._keep_lease)
        return {"resultType": "task", **record.summary()}

    async def ask(self, task: Task, inputs: Questions) -> None:
        questions = inputs.next_round()
        # A key is never reused within a task, so a late answer cannot fit a later question.
        keys = {
            f"{key}-{random_id(4)}" if key in task.used_keys else key: key
            for key in questions
        }
        task.used_keys.update(keys)
        record, timeout = task.record, self._engine.limits.answer_timeout
        record.input_requests = {
            public: questions[key].request for public, key in keys.items()
        }
        try:
            with anyio.move_on_after(timeout):
                while record.input_requests:
                    record.move("input_required")
                    task.woken = anyio.Event()
                    await self._save(task)
                    await task.woken.wait()
            if record.input_requests:
                raise ToolError(
                    f"The client gave no answer within {timeout:g} s (MCP_ANSWER_TIMEOUT)."
                )
        finally:
            record.input_requests = {}
        for public, key in keys.items():
            inputs.record(key, questions[key].digest, task.responses.pop(public))
        await self._save(task)

    async def get(self, call: Call, params: wire.Task) -> dict[str, Any]:
        record = await self._find(call, params.task_id)
        asking = record.status == "input_required"
        details = present(
            inputRequests=record.input_requests if asking else None,
            result=record.result or None,
        )
        return {**record.summary(), **details, **present(error=record.error)}

    async def update(self, call: Call, params: wire.Task) -> dict[str, Any]:
        if (await self._find(call, params.task_id)).status in _UNFINISHED:
            await self._broadcasts.emit(
                "task_answers", params.task_id, params.input_responses or {}
            )
        return {}

    async def cancel(self, call: Call, params: wire.Task) -> dict[str, Any]:
        if (await self._find(call, params.task_id)).status in _UNFINISHED:
            await self._broadcasts.emit("task_cancel", params.task_id)
        return {}

    async def _run(self, task: Task) -> None:
        record = task.record
        try:
            reply = None
            try:
                with anyio.move_on_after(record.ttl):
                    if not (task.call.muted or task.call.interruption):
                        reply = await self._engine.respond(task.call)
            except anyio.get_cancelled_exc_class() as error:
                reply = derailed(task.call, error, reply)
            if record.status in _UNFINISHED:
                outcome = msgspec.json.decode(reply or b"{}", type=dict[str, Raw])
                if "result" in outcome:
                    record.result = outcome["result"].copy()
                    record.move("completed")
                elif "error" in outcome:
                    record.move("failed", msgspec.json.decode(outcome["error"]))
                else:
                    record.fail("The task was stopped before it finished.")
            await self._save_outcome(task)
        finally:
            del self._live[record.id]
            self._engine.in_flight.land(task.call)

    async def _save_outcome(self, task: Task) -> None:
        while not await self._save(task) and not self._engine.draining:
            if self._broadcasts.store.shared:
                await anyio.sleep(RENEWAL)
            elif task.record.result:
                task.record.status, task.record.result = "working", Raw()
                task.record.fail(
                    "The result did not fit in the in-process store. Set MCP_STORE_URL."
                )
            else:
                return

    async def _save(self, task: Task) -> bool:
        """While the store is out of reach the task goes on, and `_keep_lease` saves it later."""
        try:
            async with task.saving:
                task.unsaved, task.record.lease = False, self._lease
                await self._put(task.record)
        except Refusal:
            task.unsaved = True
            return False
        return True

    async def _put(self, record: Record) -> None:
        if (ttl := record.created + record.ttl - time.time()) > 0:
            await self._broadcasts.store.put(
                f"task:{record.id}", msgspec.json.encode(record), ttl
            )

    async def _load(self, id: str) -> Record | None:
        stored = await self._broadcasts.store.get(f"task:{id}")
        return None if stored is None else read_record(stored, Record)

    async def _find(self, call: Call, id: str) -> Record:
        require(call, "tasks")
        record = (
            self._live[id].record if id in self._live else await self._load(id[:100])
        )
        if record is None or record.owner != call.peer.owner:
            self._check_recovered()
            raise RPCError(INVALID_PARAMS, "Unknown task. It may have expired.")
        elsewhere = (
            record.status in _UNFINISHED
            and id not in self._live
            and self._broadcasts.store.shared
        )
        if (
            elsewhere
            and await self._broadcasts.store.get(f"lease:{record.lease}") is None
        ):
            self._check_recovered()
            lapsed, record = record.lease, await self._load(id) or record
            if record.status in _UNFINISHED and record.lease == lapsed:
                record.fail("The process that ran this task has died.")
                await self._put(record)
                await self._broadcasts.emit("task_cancel", id, record.error)
        return record

    def _check_recovered(self) -> None:
        if time.monotonic() < self._recovered_at:
            raise Refusal(
                UNAVAILABLE,
                "The store (MCP_STORE_URL) is recovering. Retry shortly.",
                {"retryAfter": 1},
            )

    def _answered(self, id: str, responses: dict[str, Any]) -> bool:
        if (
            task := self._live.get(id)
        ) is not None and task.record.status == "input_required":
            for key in responses.keys() & task.record.input_requests.keys():
                task.responses[key] = responses[key]
                del task.record.input_requests[key]
            if not task.record.input_requests:
                task.record.move("working")
            task.woken.set()
        return task is not None

    def _cancelled(self, id: str, error: dict[str, Any] | None = None) -> bool:
        if (
            task := self._live.get(id)
        ) is not None and task.record.status in _UNFINISHED:
            task.record.move("failed" if error else "cancelled", error)
            task.unsaved = True  # the handler may be slow to stop
            task.call.cancel()
        return task is not None

    async def _renew(self) -> None:
        await self._broadcasts.store.put(
            f"lease:{self._lease}", msgspec.json.encode({"format": FORMAT}), LEASE
        )

    async def _keep_lease(self) -> None:
        while self._live:
            await anyio.sleep(RENEWAL)
            with suppress(Refusal):
                await self._renew()
                for task in [task for task in self._live.values() if task.unsaved]:
                    if not await self._save(task):
                        break
        self._renewing = False

    async def _resync(self) -> None:
        """After an outage every lease may have lapsed, and a restarted store may have lost the records."""
        self._recovered_at = time.monotonic() + RECOVERY if self._engine.group else 0
        # A new lease, so that a finished task that an old snapshot brings back is not working for ever.
        self._lease = random_id()
        if self._renewing:
            await self._renew()
        for task in tuple(self._live.values()):
            stored = await self._load(task.record.id)
            if stored is not None and stored.status == "failed":
                self._cancelled(stored.id, stored.error)
            await self._save(task)


def _timestamp(seconds: float) -> str:
    return (
        time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
        + f".{int(seconds % 1 * 1000):03}Z"
    )
