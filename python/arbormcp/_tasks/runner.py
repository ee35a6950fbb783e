"""Runs this worker's tasks, and answers for those of any worker."""

import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import cached_property, partial
from typing import Any

import anyio
import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import is_accepted
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.definitions import Tool
from arbormcp._log.logger import get_logger
from arbormcp._store.store import FORMAT, MARKER, Store, read_record
from arbormcp._store.work_queue import Entry
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import Refusal, ToolError
from arbormcp._wire.messages import is_tool_error

from .durable import MAX_CRASHES, HeldEntries, job_for, request_for
from .joining import Keys
from .ledger import Ledger, for_each
from .record import Job, Record
from .set_up import GO_ON, NOT_RESUMED, SetUp, asking_to_go_on
from .task import SAVE_AGAIN_AFTER, Task

# An answer may be private, so the store keeps it only until a worker can be back.
ANSWER_TTL = 60.0
UNWINDING_LOOKS = 10  # Few, since a shutdown may stop thousands of tasks at once.
# For a task on its last try, since the one before it may be long, or wait for it.
LONGEST_WAIT_FOR_TURN = 60.0

Broadcast = Callable[..., Awaitable[None]]
Outcome = Callable[[], Awaitable[bytes | None]]  # Waits for a call's reply.

log = get_logger("arbormcp.tasks")


class _Answer(msgspec.Struct):
    """A client's answer to one question, stored for a worker that misses broadcasts."""

    format: int
    response: Any


class Runner:
    """Any worker can report on a task. The one that took its request runs it first."""

    def __init__(
        self,
        run: ServerRun,
        store: Store,
        broadcast: Broadcast,
        set_up: SetUp | None = None,
    ) -> None:
        self.run = run
        self.store = store
        self.ledger = Ledger(run, store)
        self.set_up = set_up
        self.keys = Keys(store, set_up.digest if set_up else "")
        self.live = self.ledger.live
        self._broadcast = broadcast
        self._is_taking = False
        self._last_try = anyio.Lock()
        run.spawn(self._prepare_to_leave)

    @cached_property
    def _entries(self) -> HeldEntries:
        return HeldEntries(self.run, self.store)

    # Starting.

    def new_task(self, call: Call, tool: Tool, key: str) -> Task:
        """A task for this request. It is not yet recorded, and does not yet run."""
        now, limits = time.time(), self.run.limits
        record = Record(
            format=FORMAT,
            id=random_id(),
            fence=random_id(8),
            owner=call.peer.owner,
            lease=self.ledger.lease,
            status="working",
            created=now,
            updated=now,
            ttl=limits.task_ttl,
            tool=tool.name,
            scopes=tool.scopes,
            revision=call.revision.version,
            set_up=self.set_up.digest if self.set_up else "",
            job=job_for(call) if tool.durable else None,
            key=key,
            once=tool.once,
        )
        call.open_questions().next_round()
        return Task(call, record, self.ledger)

    async def start(self, task: Task) -> bool:
        """False if the same `once` call got there first. Raises a `Refusal`.

        Either way, the task has then not run.
        """
        if not task.is_recorded:
            self._enter(task)
            self.run.spawn(self._live_out, task, None)
            return True
        self.store.check()
        self.store.check_room()  # Now, and not when there is a result to lose.
        return await self._launch(task, partial(self._record_new, task))

    def follow(self, task: Task, outcome: Outcome) -> None:
        """As `start`, for a task whose call is running. `outcome` gives its reply."""
        self._enter(task)
        self.run.spawn(self._live_out, task, None, outcome)

    async def keep(self, task: Task, carried: dict[str, Any]) -> None:
        """Make a running task durable. With the store down, it may stay as it was."""
        record = task.record
        if task.defers_cancel:  # It runs again, and is durable already.
            task.defers_cancel = False
            if task.is_cancel_due:
                self.on_cancel(record.id)
            return
        with suppress(Refusal):
            if not task.is_recorded:  # First, so that it cannot undo a hand-over's.
                await self.keys.point_to(record, is_handed_over=False)
            self.take_durable_tasks()
            if not task.is_durable:
                await self._entries.hold(record.id)
            if record.unfinished:
                record.job = job_for(task.call)
                record.job.carried = carried
                record.job.is_leaving = self.run.in_flight.draining
            task.is_durable = task.is_recorded = True
            task.changed.fire()  # Whoever waits for it may have less time.
            await self.ledger.save(task)

    async def _record_new(self, task: Task) -> bool:
        """In this order, whatever finds the task finds all that it needs."""
        record = task.record
        if task.is_durable:
            self.take_durable_tasks()
            await self._entries.hold(record.id)
        await self.ledger.write(task)
        if record.once:
            return await self.keys.claim(record)
        if record.key:
            await self.keys.point_to(record, is_handed_over=False)
        return True

    async def _launch(
        self,
        task: Task,
        claim: Callable[[], Awaitable[bool]],
        serve: Outcome | None = None,
    ) -> bool:
        """`claim` runs in the task's own life, which a request's end cannot cut off."""
        outcome: list[bool | Exception] = []

        async def claimed() -> bool:
            try:
                outcome.append(await claim())
            except Exception as error:  # It is the request's, and not the server's.
                outcome.append(error)
            task.changed.fire()
            return outcome[0] is True

        self._enter(task)
        self.run.spawn(self._live_out, task, claimed, serve)
        await task.changed.until(lambda: outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def _enter(self, task: Task) -> None:
        self.live[task.record.id] = task
        # From now, so that a shutdown cannot miss it, until its outcome is saved.
        self.run.in_flight.hold(task.call)

    # Running.

    async def _live_out(
        self,
        task: Task,
        claimed: Callable[[], Awaitable[bool]] | None,
        outcome: Outcome | None = None,
    ) -> None:
        record = task.record
        try:
            try:
                if claimed is None or await claimed():
                    await self._serve(
                        task, outcome or partial(self.run.respond, task.call)
                    )
                elif record.was_resumed:
                    # Its write may have been made, so it is undone by a fenced one.
                    task.is_handed_back = True
                    await self._until_stored(partial(self.ledger.write, task))
                else:
                    task.is_given_up = True
                    await self._until_stored(partial(self._erase, task))
            finally:
                del self.live[record.id]
                task.is_given_up = not task.is_settled
                task.changed.fire()
            if task.is_durable and task.is_settled:
                self._entries.finish(record.id)
            elif task.is_durable:
                await self._entries.hand_back(record.id)
        finally:
            self.run.in_flight.release(task.call)

    async def _serve(self, task: Task, outcome: Outcome) -> None:
        record, call, reply = task.record, task.call, None
        with anyio.move_on_after(record.created + record.ttl - time.time()):
            reply = await outcome()
        if task.will_run_again and not call.has_begun_commit:
            # Two runs should not overlap, and its cleanup may save a checkpoint.
            patience = self.run.limits.cleanup_timeout / 2
            for _ in range(UNWINDING_LOOKS):
                if call.task is not None:
                    await anyio.sleep(patience / UNWINDING_LOOKS)
            task.is_handed_back = record.unfinished
            if not (task.is_handed_back or task.is_given_up):  # It has been cancelled.
                self._audit_end(record)
        else:
            _take_outcome(task, reply)
        if not await self.ledger.save(task):
            if not task.is_durable:  # Nobody else will run it, so this is its outcome.
                task.settle()
            await self._until_stored(partial(self.ledger.write, task))
        elif not (task.is_given_up or record.unfinished):
            task.settle()
        if record.once and task.is_settled:  # Else another worker may be running it.
            self.keys.remember(record)
            keep = partial(self.keys.keep_for, record.once, record.key, record.id)
            await self._until_stored(keep)

    async def _erase(self, task: Task) -> None:
        if task.record.key:
            await self.keys.remove(task.record.key, task.record.id)
        await self.ledger.erase(task)

    async def _until_stored(self, write: Callable[[], Awaitable[None]]) -> None:
        while True:
            with suppress(Refusal):
                return await write()
            if not self.store.shared or anyio.current_time() >= self.run.deadline:
                return
            await anyio.sleep(SAVE_AGAIN_AFTER)

    async def _prepare_to_leave(self) -> None:
        """A platform may kill the process before the grace period is over."""
        await self.run.stopping.wait()
        durable = []
        for task in self.live.values():
            task.changed.fire()  # Whoever waits for it has less time.
            if task.record.job is not None:
                task.record.job.is_leaving = True
                durable.append(task)
        await for_each(self.ledger.save, durable)

    # Any worker's tasks.

    async def peek(self, id: str) -> Record | None:
        """A task as it was last written."""
        if task := self.held(id):
            return task.view()
        found = await self.ledger.load(id)
        return found and found[0]

    async def look(
        self, record: Record, receipt: str | None = None, *, is_agreed: bool = False
    ) -> Record:
        """The same task, after seeing to it if it has no holder.

        One of another set-up runs again only if the user has agreed to that.
        """
        if not record.unfinished or record.id in self.live:
            return record
        if await self.ledger.has_holder(record):
            return record
        # Its holder may have finished it, or taken a new lease, since the first read.
        newer, stored = await self.ledger.load(record.id) or (record, b"")
        if stored and newer.unfinished and newer.lease == record.lease:
            if self.set_up and newer.job and self.is_of_another_set_up(newer):
                if is_agreed:
                    newer.set_up = self.set_up.digest
                elif not await self.store.get(f"cancel:{record.id}"):
                    return asking_to_go_on(newer)
            await self._take_over(newer, stored, receipt)
        return await self.peek(record.id) or record

    def is_of_another_set_up(self, record: Record) -> bool:
        return self.set_up is not None and record.set_up != self.set_up.digest

    def asks_to_go_on(self, record: Record) -> bool:
        """Not by the key alone: a task may relay that question of a mounted server."""
        return GO_ON in record.input_requests and self.is_of_another_set_up(record)

    def held(self, id: str) -> Task | None:
        """The task, if this worker is its holder."""
        task = self.live.get(id)
        return None if task is None or task.is_given_up else task

    async def _take_over(
        self, record: Record, stored: bytes, entry: str | None
    ) -> None:
        job = record.job
        record.was_resumed = True
        if job is None:
            record.fail(
                "The process that ran this task has died. Its work may have been done."
            )
        elif not job.carried and await self.store.get(f"cancel:{record.id}"):
            record.move("cancelled")
        else:
            job.crashes += bool(record.lease and not job.is_leaving)
            if job.crashes < MAX_CRASHES:
                return await self._resume(record, stored, entry)
            record.fail(
                f"The process that ran this task has crashed {MAX_CRASHES} times, so "
                "it was not run again. Part of its work may have been done."
            )
        if not await self.ledger.take_over(stored, record):
            return
        self._audit_end(record)
        if record.error:
            log.error("Task %s failed. %s", record.id, record.error["message"])
            await self._broadcast("task_cancel", record.id, record.error)

    def _audit_end(self, record: Record) -> None:
        """Of a task that has failed or been cancelled while no call of it ran."""
        self.run.services.observer.record(
            "tools/call",
            "error" if record.error else "cancelled",
            name=record.tool,
            principal=record.owner or None,
            id=record.call_id,
            task="ended",
            detail=record.error["message"] if record.error else None,
        )

    async def _resume(self, record: Record, stored: bytes, entry: str | None) -> None:
        in_flight, job = self.run.in_flight, record.job
        assert job is not None
        if in_flight.draining or in_flight.room <= 0 or record.id in self.live:
            return
        is_last_try = job.crashes == MAX_CRASHES - 1
        job.is_leaving, record.fence = is_last_try, random_id(8)
        record.input_requests, record.notice = {}, ""
        record.move("working")
        task = Task(request_for(record, self.run.services), record, self.ledger)
        task.has_been_written = task.is_known_by_id = True
        task.defers_cancel = bool(job.carried)

        async def claim() -> bool:
            await self._entries.hold(record.id, entry)
            task.is_recorded = True
            async with task.saving:  # No other write may come before this one.
                if not await self.ledger.take_over(stored, record):
                    return False
            # Only now, when a cancellation that is stored later finds the task here.
            if await self.store.get(f"cancel:{record.id}"):
                self.on_cancel(record.id)
            return True

        outcome = partial(self._run_in_turn, task, job) if is_last_try else None
        if await self._launch(task, claim, outcome):
            log.info("Task %s of %s runs again", record.id, record.tool)

    async def _run_in_turn(self, task: Task, job: Job) -> bytes | None:
        """Tasks on their last try run one at a time, so a crash fails only its own."""
        async with AsyncExitStack() as turn:
            with anyio.move_on_after(LONGEST_WAIT_FOR_TURN):
                await turn.enter_async_context(self._last_try)
            if not (task.call.stopped or self.run.in_flight.draining):
                job.is_leaving = False
                await self.ledger.save(task)
            return await self.run.respond(task.call)

    def take_durable_tasks(self) -> None:
        """From now on, run those that were handed back or whose holder has died."""
        if self.store.shared and not self._is_taking:
            self._is_taking = True
            self.run.spawn(self._entries.take_until_stopped, self._look_at_entry)

    async def _look_at_entry(self, entry: Entry) -> None:
        record = await self.peek(entry.item)
        if record is not None:
            record = await self.look(record, entry.receipt)
        is_spare = entry.item in self.live and not self._entries.holds(entry)
        if record is None or not record.unfinished or is_spare:
            self._entries.discard(entry.receipt)

    # A worker that is reconnecting to the store misses broadcasts. So an answer or a
    # cancellation for another worker's task is stored first. That worker subscribes
    # before it reads the store, and thus gets it one way or the other.

    async def answer(self, record: Record, responses: dict[str, Any]) -> None:
        if GO_ON in responses and self.asks_to_go_on(record):
            if not is_accepted(responses[GO_ON]):
                raise ToolError(f"{NOT_RESUMED} The user did not agree to go on here.")
            await self.look(record, is_agreed=True)
            return
        if not record.unfinished or self.on_answers(record.id, responses):
            return
        for key in responses.keys() & record.input_requests.keys():
            answer = msgspec.json.encode(_Answer(FORMAT, responses[key]))
            await self.store.put(f"answer:{record.id}:{key}", answer, ANSWER_TTL)
        await self._broadcast("task_answers", record.id, responses)

    async def cancel(self, id: str) -> None:
        task = self.held(id)
        # A durable task may be on its way to another worker.
        if task is None or task.is_durable:
            await self.store.put(f"cancel:{id}", MARKER, self.run.limits.task_ttl)
        await self._broadcast("task_cancel", id)
        if task is not None and task.is_durable:
            await self.ledger.save(task)

    def on_answers(self, id: str, responses: dict[str, Any]) -> bool:
        task = self.held(id)
        if task is not None:
            task.answer(responses)
        return task is not None

    def on_cancel(self, id: str, error: dict[str, Any] | None = None) -> bool:
        """Cancel it here. False if other workers must be told as well."""
        task = self.held(id)
        if task is None:
            return False
        if task.defers_cancel and error is None:
            task.is_cancel_due = True
            return False
        # Once the commit has begun, "cancelled" would deny work that is saved. Before
        # that, `stop` keeps it from beginning: nothing is awaited between the two.
        if task.record.unfinished and not task.call.has_begun_commit:
            task.record.move("failed" if error else "cancelled", error)
            if not task.is_durable:
                task.settle()
            self.ledger.save_soon(task)  # The handler may be slow to stop.
            self.run.in_flight.stop(task.call)
        # Another worker may have taken a durable task over, unknown to this one.
        return not task.is_durable

    async def resync(self) -> None:
        await self.ledger.resync()
        # After the saves, which have to be made before others give up on this worker.
        recorded = [task.record for task in self.live.values() if task.is_recorded]
        await for_each(self._make_up_for_outage, recorded)
        await self.keys.restore()

    async def _make_up_for_outage(self, record: Record) -> None:
        if record.once:
            await self.keys.claim(record)
        if await self.store.get(f"cancel:{record.id}") is not None:
            self.on_cancel(record.id)
            return
        for key in tuple(record.input_requests):
            stored = await self.store.get(f"answer:{record.id}:{key}")
            if stored is not None:
                self.on_answers(record.id, {key: read_record(stored, _Answer).response})


def _take_outcome(task: Task, reply: bytes | None) -> None:
    record, call = task.record, task.call
    if not record.unfinished:
        return
    has_failed = call.error is not None or is_tool_error(call.result)
    if record.was_resumed and has_failed and call.arguments is None:
        record.fail(
            "The server has changed since this task began, and cannot run it again. "
            f"Part of its work may have been done. {_failure_text(call)}"
        )
        return
    record.finish(reply)
    if has_failed and not (call.stopped or call.has_begun_commit or task.is_in_doubt):
        record.may_retry = True
    if record.once and not task.is_known_by_id:
        record.ttl = 0  # It is kept for `once` seconds, and no longer.


def _failure_text(call: Call) -> str:
    if call.error is not None:
        return call.error.message
    result: Any = call.result
    if isinstance(result, bytes):
        result = msgspec.json.decode(result)
    return str(result["content"][0]["text"])
