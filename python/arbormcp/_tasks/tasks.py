"""Starts tasks, keeps their records in the store, and serves the task methods."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import anyio
import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.methods.extension import Extension, Serve, method_handler
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.definitions import Tool
from arbormcp._store.store import FORMAT, read_record
from arbormcp._support.signing import random_id
from arbormcp._wire import params as wire
from arbormcp._wire.errors import INVALID_PARAMS, UNAVAILABLE, Refusal, RPCError
from arbormcp._wire.messages import Result
from arbormcp._wire.revisions import Revision

from .record import Record
from .task import Task

# A worker with tasks renews its lease. When that runs out, the others fail its tasks.
LEASE = 10.0
RENEWAL = 2.0
SAVE_AGAIN_AFTER = 0.25
# After an outage, the time that other workers get to save their tasks again.
RECOVERY = 5.0
MAX_ID_LENGTH = 100
# An answer may be private, so the store keeps it only until a worker can be back.
ANSWER_TTL = 60.0

_MARKER = msgspec.json.encode({"format": FORMAT})  # a record that only has to exist


class _Answer(msgspec.Struct):
    """A client's answer to one question, stored for a worker that misses broadcasts."""

    format: int
    response: Any


class _TaskInterests(msgspec.Struct, rename="camel"):
    task_ids: Any = None


class _Listen(msgspec.Struct):
    notifications: _TaskInterests


class Tasks(Extension):
    """Any worker can report on a task. The one that started it runs it."""

    def __init__(self, run: ServerRun) -> None:
        self._run = run
        self._store = run.store
        self._live: dict[str, Task] = {}
        self._renewing = False
        self._lease = random_id()
        self._recovered_at = 0.0
        self.topics = {"task_answers": self._answered, "task_cancel": self._cancelled}
        self.detacher = self
        self.methods = {
            "tasks/get": method_handler(
                self._get, wire.Task, legacy=False, any_size=True
            ),
            "tasks/update": method_handler(self._update, wire.Task, legacy=False),
            "tasks/cancel": method_handler(self._cancel, wire.Task, legacy=False),
        }
        self.wrappers = {"subscriptions/listen": self._listen}

    def capabilities(self, revision: Revision) -> Mapping[str, Any]:
        if revision.stateless:
            return {wire.TASKS_EXTENSION: {}}
        return {}

    def can_start(self, call: Call) -> bool:
        if call.detached or call.method != "tools/call" or not self._run.is_serving:
            return False
        return call.supports("tasks")

    def wants(self, call: Call, tool: Tool) -> bool:
        if tool.task == "required":
            call.require("tasks")
        return self.can_start(call)

    async def start(self, call: Call) -> dict[str, Any]:
        assert call.definition is not None
        self._store.check_room()  # Now, and not when there is a result to lose.
        now = time.time()
        record = Record(
            format=FORMAT,
            id=random_id(),
            owner=call.peer.owner,
            lease=self._lease,
            status="working",
            created=now,
            updated=now,
            ttl=self._run.limits.task_ttl,
            scopes=call.definition.scopes,
        )
        call.open_questions().next_round()
        if self._store.shared and not self._renewing:
            await self._renew()
        await self._put(record)
        task = self._live[record.id] = Task(call, record, self._save)
        # From now, so that a shutdown cannot miss it, until its outcome is saved.
        self._run.in_flight.hold(task.call)
        self._run.spawn(self._run_task, task)
        if self._store.shared and not self._renewing:
            self._renewing = True
            self._run.spawn(self._keep_lease)
        return {"resultType": "task", **record.summary()}

    async def _get(self, call: Call, params: wire.Task) -> Result:
        record = await self._find(call, params.task_id)
        if not record.unfinished:  # Its outcome has been collected.
            self._store.allow_eviction(f"task:{record.id}")
        return record.details()

    # A worker that is reconnecting to the store misses broadcasts. So an answer or a
    # cancellation for another worker's task is stored first. That worker subscribes
    # before it reads the store, and thus gets it one way or the other.

    async def _update(self, call: Call, params: wire.Task) -> Result:
        record = await self._find(call, params.task_id)
        if not record.unfinished:
            return {}
        responses = params.input_responses or {}
        if record.id not in self._live:
            for key in responses.keys() & record.input_requests.keys():
                answer = msgspec.json.encode(_Answer(FORMAT, responses[key]))
                await self._store.put(f"answer:{record.id}:{key}", answer, ANSWER_TTL)
        await self._run.broadcast("task_answers", record.id, responses)
        return {}

    async def _cancel(self, call: Call, params: wire.Task) -> Result:
        record = await self._find(call, params.task_id)
        if not record.unfinished:
            return {}
        if record.id not in self._live:
            await self._store.put(f"cancel:{record.id}", _MARKER, record.ttl)
        await self._run.broadcast("task_cancel", record.id)
        return {}

    async def _listen(self, proceed: Serve, call: Call, params: wire.Listen) -> Result:
        """Task ids are never acknowledged, but asking for them takes the capability."""
        if msgspec.json.decode(call.body, type=_Listen).notifications.task_ids:
            call.require("tasks")
        return await proceed(call, params)

    async def _run_task(self, task: Task) -> None:
        try:
            reply = None
            with anyio.move_on_after(task.record.ttl):
                reply = await self._run.respond(task.call)
            task.record.finish(reply)
            await self._save_outcome(task)
        finally:
            del self._live[task.record.id]
            self._run.in_flight.release(task.call)

    async def _save_outcome(self, task: Task) -> None:
        while not await self._save(task):
            if not self._store.shared or anyio.current_time() >= self._run.deadline:
                return
            await anyio.sleep(SAVE_AGAIN_AFTER)

    async def _save(self, task: Task) -> bool:
        """With the store out of reach the task goes on, and `_keep_lease` saves it."""
        try:
            async with task.saving:
                task.unsaved, task.record.lease = False, self._lease
                await self._put(task.record)
        except Refusal:
            task.unsaved = True
            return False
        return True

    async def _put(self, record: Record) -> None:
        ttl = record.created + record.ttl - time.time()
        if ttl > 0:
            await self._store.put(f"task:{record.id}", msgspec.json.encode(record), ttl)

    async def _load(self, id: str) -> Record | None:
        stored = await self._store.get(f"task:{id[:MAX_ID_LENGTH]}")
        if stored is None:
            return None
        return read_record(stored, Record)

    async def _find(self, call: Call, id: str) -> Record:
        call.require("tasks")
        task = self._live.get(id)
        record = task.record if task else await self._load(id)
        if record is None or record.owner != call.peer.owner:
            self._check_recovered()
            raise RPCError(INVALID_PARAMS, "Unknown task. It may have expired.")
        call.peer.authorize(record.scopes)
        runs_elsewhere = record.unfinished and id not in self._live
        if runs_elsewhere and self._store.shared:
            return await self._failed_if_orphaned(record)
        return record

    async def _failed_if_orphaned(self, record: Record) -> Record:
        lease = record.lease
        if await self._store.get(f"lease:{lease}") is not None:
            return record
        self._check_recovered()
        # Its worker may have finished it, or taken a new lease, since the first read.
        record = await self._load(record.id) or record
        if record.unfinished and record.lease == lease:
            record.fail(
                "The process that ran this task has died. Its work may have been done."
            )
            await self._put(record)
            await self._run.broadcast("task_cancel", record.id, record.error)
        return record

    def _check_recovered(self) -> None:
        if time.monotonic() < self._recovered_at:
            message = "The store (MCP_STORE_URL) is recovering. Retry shortly."
            raise Refusal(UNAVAILABLE, message, {"retryAfter": 1})

    def _answered(self, id: str, responses: dict[str, Any]) -> bool:
        task = self._live.get(id)
        if task is not None:
            task.answer(responses)
        return task is not None

    def _cancelled(self, id: str, error: dict[str, Any] | None = None) -> bool:
        task = self._live.get(id)
        if task is None:
            return False
        # Once the commit has begun, "cancelled" would deny work that is saved. Before
        # that, `stop` keeps it from beginning: nothing is awaited between the two.
        if task.record.unfinished and not task.call.has_begun_commit:
            task.record.move("failed" if error else "cancelled", error)
            task.unsaved = True  # The handler may be slow to stop.
            self._run.in_flight.stop(task.call)
        return True

    async def _renew(self) -> None:
        await self._store.put(f"lease:{self._lease}", _MARKER, LEASE)

    async def _keep_lease(self) -> None:
        while self._live:
            await anyio.sleep(RENEWAL)
            with suppress(Refusal):
                await self._renew()
                for task in [task for task in self._live.values() if task.unsaved]:
                    if not await self._save(task):
                        break
        self._renewing = False

    async def resync(self) -> None:
        """After an outage, leases may have lapsed and records may have been lost."""
        if self._run.is_serving:
            self._recovered_at = time.monotonic() + RECOVERY
        # A new one, or a finished task that an old snapshot brings back would be
        # working for ever.
        self._lease = random_id()
        if self._renewing:
            await self._renew()
        for task in tuple(self._live.values()):
            stored = await self._load(task.record.id)
            if stored is not None and stored.status == "failed":
                self._cancelled(stored.id, stored.error)
            await self._save(task)
        # After the saves, which have to fit in RECOVERY.
        for task in tuple(self._live.values()):
            await self._take_missed_requests(task.record)

    async def _take_missed_requests(self, record: Record) -> None:
        if await self._store.get(f"cancel:{record.id}") is not None:
            self._cancelled(record.id)
            return
        for key in tuple(record.input_requests):
            stored = await self._store.get(f"answer:{record.id}:{key}")
            if stored is not None:
                self._answered(record.id, {key: read_record(stored, _Answer).response})
