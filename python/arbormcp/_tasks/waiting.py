"""Answers a request with a task: by its id, by its result, or by handing it over."""

import copy
import math
import time
from contextlib import suppress
from typing import Any

import anyio
import msgspec
from msgspec import Raw

from arbormcp._core.call.call import Call
from arbormcp._core.call.notifications import log_threshold, send_progress
from arbormcp._core.call.peer import Peer
from arbormcp._core.call.questions import InterimResult
from arbormcp._core.call.replies import may_write
from arbormcp._declare.definitions import Tool
from arbormcp._wire.errors import (
    FORBIDDEN,
    INTERNAL_ERROR,
    RATE_LIMITED,
    UNAVAILABLE,
    Refusal,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import Json, Result
from arbormcp._wire.params import PREFIX, REPEAT_META, TASK_META, Resumable
from arbormcp._wire.principal import is_one_person
from arbormcp._wire.revisions import REVISIONS

from .joining import call_key
from .middleware import pass_middleware
from .record import Record
from .runner import Runner
from .set_up import GO_ON, cannot_ask_to_go_on
from .task import Task
from .waiters import Waiter

# Between looks at another worker's task. The pause doubles.
FIRST_POLL = 0.02
LONGEST_POLL = 0.5
LONGEST_OUTAGE = 60.0
# How long before the end of the grace period a request is handed over.
LAST_MOMENT = 0.5
# The wait of a gateway that stores the id, and until then would lose it in a crash.
WAIT_FOR_ID = 1.0
# A call that comes later than this after an outcome is probably meant as a new one.
FRESH_SECONDS = 900.0

# Its name in the request state, which is a stored format.
_AWAITED = "awaited-task"
_REFUSALS = FORBIDDEN, RATE_LIMITED, UNAVAILABLE
_STRUCTURED = "structuredContent"

_IN_DOUBT = (
    "An earlier call with the same arguments may have run, so this one was not "
    "started. Check whether it took effect."
)


async def start_or_join(
    runner: Runner, call: Call, tool: Tool, wait_tool: str | None
) -> Result:
    """The answer to a call that is to run as a task.

    `wait_tool` is the name of `wait_for_task`, if the server lists it.
    """
    # `once` alone makes no task that a client can see.
    is_long = bool(tool.task or tool.durable)
    is_polled = call.supports("tasks") and (is_long or not tool.once)
    key = "" if is_polled and not tool.once else runner.keys.of(call, tool)
    wait = Wait(runner, call, wait_tool if is_long else None)
    if record := await wait.resumed():
        return await wait.result(record)
    # The deploy that renames a tool is also what makes clients send calls again.
    former = [runner.keys.of(call, tool, name) for name in tool.aliases if tool.once]
    while True:
        for one in filter(None, (key, *former)):
            if record := await _earlier(runner, one, tool):
                await pass_middleware(call, tool)
                wait.is_repeat = bool(tool.once) or _is_shared_write(call)
                if is_polled and record.unfinished:
                    note = _repeat_note(call, record)
                    return {
                        "resultType": "task",
                        **record.summary(),
                        "statusMessage": note,
                    }
                return await wait.result(record)
        task = runner.new_task(call, tool, key)
        task.is_recorded = is_polled or tool.durable or bool(tool.once)
        task.is_known_by_id = is_polled or is_long
        if not task.is_known_by_id:
            task.timeout = call.services.limits.call_timeout
        if not is_polled:
            if (result := await wait.result_of_new(task)) is not None:
                return result
        elif await runner.start(task):
            summary = task.record.summary()
            return {"resultType": "task", **summary, "status": "working"}
        call.questions = task.call.questions


async def join(runner: Runner, call: Call, tool: Tool) -> None:
    """Raise `InterimResult` if the same call was handed over, and is uncollected."""
    try:
        key = runner.keys.of(call, tool)
    except RPCError:  # Its arguments are malformed, which the tool will say.
        return
    wait = Wait(runner, call, None)
    resumed = await wait.resumed()
    record = resumed or await _earlier(runner, key, tool)
    if record is None:
        return
    if not record.unfinished and time.time() > record.updated + FRESH_SECONDS:
        if record.may_retry:  # Such as a no, which must not stand for a new one.
            return
        wait.is_repeat = True
    if resumed is None:
        await pass_middleware(call, tool)
    raise InterimResult(await wait.result(record))


async def _earlier(runner: Runner, key: str, tool: Tool) -> Record | None:
    """The task that this call joins, if there is one."""
    try:
        pointer = await runner.keys.read(key)
    except Refusal:
        if tool.once or tool.durable:
            raise
        return None  # Any other call is served without the store.
    if pointer is None:
        if tool.once:  # Another worker may be about to write the key again.
            runner.ledger.check_recovered()
        return None
    record = await runner.peek(pointer.id)
    if record is None:
        if not tool.once:
            return None
        runner.ledger.check_recovered()
        if not pointer.is_lost:
            await runner.keys.keep_for(tool.once, key, pointer.id, is_lost=True)
        raise ToolError(_IN_DOUBT)
    record = await runner.look(record)
    if not tool.once:
        has_no_request = record.was_resumed or not record.lease
        is_open = pointer.is_handed_over or has_no_request
        return record if is_open and record.status != "cancelled" else None
    if record.unfinished:
        return record
    if record.may_retry:
        # Its caller was told to call again, and must hear of the user's no.
        uncollected = await runner.keys.read(call_key(record))
        if uncollected is not None and uncollected.id == record.id:
            return record
    if record.may_retry or time.time() >= record.updated + record.once:
        await runner.keys.remove(key, record.id)
        return None
    return record


def _is_shared(peer: Peer) -> bool:
    """Whether several people may be behind this principal."""
    return peer.remote and not is_one_person(peer.owner)


def _is_shared_write(call: Call) -> bool:
    """If it joins a task, it may be a second person's write that never runs."""
    return _is_shared(call.peer) and may_write(call.definition)


def _repeat_note(call: Call, record: Record) -> str:
    """Nothing tells a retry from another person's call under the same credentials.

    A retry has a new request id, and may have a new address and session, or none. To
    part calls by any of those would run a retry twice, so the model is told instead.
    """
    age = max(0, time.time() - record.created)
    note = (
        "This call did not run again. The result is that of an earlier call with the "
        f"same arguments, made {age:,.0f} s ago."
    )
    if _is_shared(call.peer):
        note += (
            " That may have been another person's, since this server cannot tell its "
            "callers apart. Unless this was a retry, tell the user that nothing new "
            "was done."
        )
    return note


class Wait:
    """One request that stays open for a task, and puts its questions to the client."""

    is_repeat = False  # It joined the task of an earlier `once` call.

    def __init__(self, runner: Runner, call: Call, wait_tool: str | None) -> None:
        self._runner = runner
        self._call = call
        self._wait_tool = wait_tool
        self._longest = runner.run.limits.task_wait
        # Such a caller neither sends the call again, nor cancels by leaving a wait.
        self._keeps_id = call.meta.keeps_id and wait_tool is not None
        if self._keeps_id and call.name != wait_tool:
            self._longest = min(self._longest, WAIT_FOR_ID)
        self._began = anyio.current_time()
        self._task: Task | None = None  # If this worker holds it.
        self._own: Task | None = None  # If this request began it.
        # The fence and key of each: another run of the handler has to ask anew.
        self._answered: set[tuple[str, str]] = set()
        self._known_notice = ""
        self._waiter: Waiter | None = None  # Once other workers are told of it.
        self._gives_up_at = math.inf  # During an outage of the store.

    async def resumed(self) -> Record | None:
        """The task whose questions this request answers, unless it must begin anew."""
        questions = self._call.questions
        if questions is None or _AWAITED not in questions.carried:
            return None
        id, self.is_repeat = questions.carried.pop(_AWAITED)
        responses = questions.take_relayed()
        record = await self._runner.peek(id)
        record = record and await self._runner.look(record)
        if record is None or (record.status == "failed" and record.may_retry):
            self.is_repeat = False
            return None
        await self._deliver(record, responses)
        return record

    async def result_of_new(self, task: Task) -> Result | None:
        """Start it, and wait. None if the same `once` call got there first."""
        self._hold(task)
        try:
            if await self._runner.start(task):
                self._own = task
        except anyio.get_cancelled_exc_class():
            self._cancel_work(task.record)
            raise
        finally:
            if self._own is None:
                self._hold(None)
        return None if self._own is None else await self.result(task.record)

    async def result_of_own(self, task: Task) -> Result:
        """Wait for the task that this request's own call has become."""
        self._hold(task)
        self._own = task
        return await self.result(task.record)

    async def result(self, record: Record) -> Result:
        """The task's own result, or the one that hands it over."""
        self._known_notice = "" if self._own else record.notice
        # A retry that joins the call is one more of its rounds. Not so a `once` repeat.
        call = self._call
        if record.call_id and record.tool == call.name and not self.is_repeat:
            call.log_id, call.ends_as_its_task = record.call_id, True
        pause = FIRST_POLL
        try:
            while True:
                record = await self._newest(record)
                if not record.unfinished:
                    return await self._collect(record)
                renew_in = await self._make_known(record)
                if await self._pass_on(record):
                    continue
                time_left = self._deadline(record) - anyio.current_time()
                if time_left <= 0:
                    with suppress(Refusal):  # With no store, it can only wait on.
                        return await self._hand_over(record)
                    time_left = LONGEST_POLL
                await self._sleep(min(time_left, renew_in), pause)
                pause = min(2 * pause, LONGEST_POLL)
        except InterimResult:
            raise
        except BaseException as error:
            # A stream that breaks during a question is no cancellation. The next wait
            # asks again.
            is_cut_off = call.peer.departed and call.peer.remote
            if not (is_cut_off and isinstance(error, ToolError)):
                self._cancel_work(record)
            raise
        finally:
            self._hold(None)

    def _hold(self, task: Task | None) -> None:
        call, old, self._task = self._call, self._task, task
        if old is not None:
            old.waiters -= 1
            if old.listener is call:
                old.listener = None
        if task is not None:
            task.waiters += 1
            # The handler logs at the level that the first request asked for.
            if task.listener is None and task.log_level == log_threshold(call):
                task.listener = call

    async def _make_known(self, record: Record) -> float:
        """Tell other workers that this request waits. Gives when to do so again."""
        store = self._runner.store
        # Nobody can join a task that its first request still waits for, unless it is
        # a `once` call, and that is cancelled only while it waits for the user.
        is_alone = self._task is not None and self._task is self._own
        if not store.shared or (is_alone and not (record.once and record.is_idle)):
            return math.inf
        self._waiter = self._waiter or Waiter(store, record.id)
        try:
            return await self._waiter.stay()
        except Refusal:
            return LONGEST_POLL

    async def _withdraw(self) -> None:
        """Before the reply, or the client's next request would find this one there."""
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            with suppress(Refusal):
                await waiter.leave()

    async def _newest(self, record: Record) -> Record:
        runner = self._runner
        if self._task is not None and self._task.is_given_up:
            record = self._task.view()  # Whatever it came to here does not count.
            self._hold(None)
        if self._task is None:
            self._hold(runner.held(record.id))
        if self._task is not None:
            return self._task.view()
        if not record.unfinished:
            return record
        try:
            found = await runner.peek(record.id)
            if found is not None:
                self._gives_up_at = math.inf
                return await runner.look(found)
            runner.ledger.check_recovered()
        except Refusal:  # The task goes on, and the store may be back in time.
            now = anyio.current_time()
            self._gives_up_at = min(self._gives_up_at, now + LONGEST_OUTAGE)
            if now < self._gives_up_at:
                return record
        self._call.ends_as_its_task = False
        raise ToolError(
            "The call may have run. Its task has expired, or the store has lost it or "
            "is out of reach."
        )

    async def _sleep(self, time_left: float, pause: float) -> None:
        task = self._task
        if task is None:
            await anyio.sleep(min(time_left, pause))
        elif not (task.is_settled or task.is_given_up or self._unasked(task.record)):
            # Nothing is awaited between that test and the wait, so no change is missed.
            with anyio.move_on_after(time_left):
                await task.changed.wait()

    def _deadline(self, record: Record) -> float:
        """When to hand the task over."""
        task, run = self._task, self._runner.run
        if record.is_notice_urgent and record.notice not in ("", self._known_notice):
            return -math.inf
        can_hand_over = self._wait_tool is not None or record.notice
        if not can_hand_over or (task is not None and task.ends_with_questions):
            return math.inf
        deadline = self._began + self._longest
        if task is None or task.is_durable:  # It outlasts this process.
            deadline = min(deadline, run.deadline - LAST_MOMENT)
        return deadline

    def _cancel_work(self, record: Record) -> None:
        """The client has cancelled. A shutdown has not, and `once` never does."""
        runner, task = self._runner, self._task
        has_others = task is not None and task.waiters > 1
        has_id = self._keeps_id and self._call.name == self._wait_tool
        goes_on = has_id or (record.once and not record.is_idle)
        peer = self._call.peer
        # A host that quits closes the pipes, a moment before the shutdown begins.
        is_leaving = runner.run.in_flight.draining or (
            peer.departed and not peer.remote
        )
        if is_leaving and (task is None or task.is_durable):
            return
        if goes_on or not record.unfinished or runner.is_of_another_set_up(record):
            return
        if self._waiter is None and (has_others or runner.on_cancel(record.id)):
            return
        if runner.run.is_serving:
            runner.run.spawn(_cancel_if_last, runner, record.id, self._waiter)

    # Progress and questions.

    def _unasked(self, record: Record) -> dict[str, Any]:
        if not record.input_requests or not self._call.features():
            return {}
        return {
            key: request
            for key, request in record.input_requests.items()
            if (record.fence, key) not in self._answered
        }

    async def _pass_on(self, record: Record) -> bool:
        """Send the client what it has not seen. True if it answered questions."""
        call, progress = self._call, record.progress
        if progress is not None:  # One that the client has had is dropped.
            await send_progress(call, progress.done, progress.total, progress.message)
        if self._runner.asks_to_go_on(record) and "elicitation" not in call.features():
            return await self._ask_on_a_page(record)
        requests = self._unasked(record)
        if not requests:
            return False
        if not call.can_ask_in_place:
            if self._own is not None:
                await self._open_to_retries(record)
            await self._withdraw()
            questions = call.open_questions()
            questions.relay(requests)
            questions.carried[_AWAITED] = [record.id, self.is_repeat]
            assert isinstance(call.params, Resumable)
            await call.services.stateless_asker.ask(call, call.params)
        await self._deliver(record, await call.ask_in_place(requests))
        self._began = anyio.current_time()
        return True

    async def _ask_on_a_page(self, record: Record) -> bool:
        """Whether the task is to go on. It has no run that could open the page."""
        if (record.fence, GO_ON) in self._answered:  # There was no room to run it.
            return False
        if not self._call.supports("elicitation"):
            raise cannot_ask_to_go_on(self._call)
        stand_in = copy.copy(self._call)
        stand_in.detached = True  # So that the page makes no task of this wait.
        await self._deliver(record, await stand_in.ask_in_place(record.input_requests))
        self._began = anyio.current_time()
        return True

    async def _deliver(self, record: Record, responses: dict[str, Any]) -> None:
        # Another worker's record goes on showing these until that worker has saved it.
        taken = responses.keys() & record.input_requests.keys()
        self._answered.update((record.fence, key) for key in taken)
        await self._runner.answer(record, responses)

    # Ending the request.

    async def _open_to_retries(self, record: Record) -> None:
        """Let any worker, and the same call, find the task. Raises a `Refusal`."""
        task = self._task
        if task is not None and not task.is_stored:
            self._runner.store.check()
            self._runner.store.check_room()
            task.is_recorded = True
            await self._runner.ledger.write(task)
        if record.key and not record.once and (record.notice or not self._keeps_id):
            await self._runner.keys.point_to(record, is_handed_over=True)

    async def _hand_over(self, record: Record) -> Result:
        notice = record.notice  # The user may answer during the writes.
        if self._own is not None:  # Any other request found it open to retries.
            await self._open_to_retries(record)
        if notice and record.once:
            await self._runner.keys.point_to(record, is_handed_over=True)
        await self._withdraw()
        about: Json = {"id": record.id}
        if notice:
            about["waitsForUser"] = True
            undone = "finished" if record.asks_in_place else "been carried out"
            text = (
                f"{notice}\nThe call is waiting, and has not {undone}. "
                "Once the user has answered, call again with the same arguments."
            )
        else:
            if self._wait_tool != "wait_for_task":
                about["tool"] = self._wait_tool
            progress = f" Progress: {record.progress}." if record.progress else ""
            text = (
                f"The call is still running, and has not failed.{progress} Do not "
                f'start it again. To get its result, call {self._wait_tool}(id="'
                f'{record.id}").'
            )
        if self.is_repeat:  # The wait that collects the result will not know.
            text += f"\n{_repeat_note(self._call, record)}"
        content = [{"type": "text", "text": text}]
        # An error, so that no program takes it for success and no schema is broken.
        return {"content": content, "isError": True, "_meta": {TASK_META: about}}

    async def _collect(self, record: Record) -> Result:
        runner, task, peer = self._runner, self._task, self._call.peer
        is_own = task is not None and task is self._own
        if task is not None and task.masked_error is not None and not self.is_repeat:
            peer.on_masked_error(task.masked_error)
        with suppress(Refusal):
            if peer.remote and peer.departed:  # Nobody will read this reply.
                if task is not None and is_own and not task.ends_with_questions:
                    await self._open_to_retries(record)
            elif not record.once and (task is None or task.has_been_written):
                runner.store.allow_eviction(f"task:{record.id}")
                if record.key:
                    await runner.keys.remove(record.key, record.id)
            elif record.once and record.may_retry:
                await runner.keys.remove(call_key(record), record.id)
        if record.status == "completed":
            if task is not None and is_own and task.call.result is not None:
                return task.call.result
            return self._stored_result(record)
        error = record.error or {"code": INTERNAL_ERROR, "message": "It was cancelled."}
        if self.is_repeat and not record.may_retry:
            raise ToolError(f"{_IN_DOUBT}\n{error['message']}")
        if record.error is None:
            raise ToolError(
                "The task was cancelled. It may have done part of its work."
            )
        if error["code"] == INTERNAL_ERROR and not is_own:
            raise ToolError(error["message"])  # A model never sees a JSON-RPC error.
        kind = Refusal if error["code"] in _REFUSALS else RPCError
        raise kind(error["code"], error["message"], error.get("data"))

    def _stored_result(self, record: Record) -> Json:
        decode = msgspec.json.decode
        result: Json = decode(record.result, type=dict[str, Raw])
        result.pop("resultType", None)
        meta: Json = decode(result.pop("_meta", b"{}"), type=dict[str, Raw])
        meta.pop(PREFIX + "serverInfo", None)
        has_failed = decode(result.pop("isError", b"false"))
        if self.is_repeat and not record.may_retry:
            text = _IN_DOUBT if has_failed else _repeat_note(self._call, record)
            note = {"type": "text", "text": text}
            result["content"] = [*decode(result["content"], type=list[Raw]), note]
            meta[REPEAT_META] = True
        if _STRUCTURED in result:
            self._fit_structure(result, record.revision)
        if has_failed:
            result["isError"] = True
        if meta:
            result["_meta"] = meta
        return result

    def _fit_structure(self, result: Json, version: str) -> None:
        """Before 2026-07-28, a value that is no object travels as {"result": value}."""
        tool, ours = self._call.definition, self._call.revision
        theirs = REVISIONS.get(version, ours)
        if not ours.structured:
            del result[_STRUCTURED]
        elif ours.structured_any != theirs.structured_any:
            assert isinstance(tool, Tool)
            data = result[_STRUCTURED]
            differs = tool.output.schema(ours) != tool.output.schema(theirs)
            if theirs.structured_any and (differs or bytes(data)[:1] != b"{"):
                result[_STRUCTURED] = {"result": data}
            elif differs:
                members = msgspec.json.decode(data, type=dict[str, Raw])
                result[_STRUCTURED] = members.get("result", data)


async def _cancel_if_last(runner: Runner, id: str, waiter: Waiter | None) -> None:
    """Cancel the task of a cancelled request, unless another request waits for it."""
    with suppress(Refusal):
        if waiter is not None and await waiter.leave():
            return
    task = runner.held(id)
    if task is None or not (task.waiters and task.record.unfinished):
        with suppress(Refusal):
            await runner.cancel(id)
