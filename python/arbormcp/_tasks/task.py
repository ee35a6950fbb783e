"""One task that runs in this worker."""

import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Protocol

import anyio
import msgspec
from msgspec import Raw
from msgspec.structs import replace

from arbormcp._core.call.call import Call
from arbormcp._core.call.notifications import log_threshold, send_progress
from arbormcp._core.call.peer import Peer
from arbormcp._core.call.questions import InterimResult, RerunHandler
from arbormcp._core.call.replies import leaves
from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._native import REQUEST
from arbormcp._schema.encoding import encode
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import Declined, Error, NotFound, RPCError, ToolError
from arbormcp._wire.messages import encodable
from arbormcp._wire.params import Resumable

from .record import Progress, Record

MAX_PROGRESS_CHARACTERS = 1000
SAVE_AGAIN_AFTER = 0.25

_REPORTED = ToolError, RPCError, NotFound, Declined, RerunHandler, InterimResult


class Saver(Protocol):
    """What a task needs of the `Ledger`."""

    async def save(self, task: "Task") -> bool: ...

    def save_soon(self, task: "Task") -> None: ...


class Task(Peer):
    """Stands in for the client while the call runs on without it, and asks for it.

    `request` is the call that began it, or a stand-in for one that a process began
    before this one.
    """

    timeout = math.inf
    listener: Call | None = None  # The waiting request that hears its notifications.
    masked_error: BaseException | None = None  # For a test client that waits.
    waiters = 0  # How many requests wait for it in this worker.

    # A call that ends within its request's wait never touches the store.
    is_recorded = False
    has_been_written = False  # Or a write has failed, which may have been made.
    is_stored = False  # A write has been made for certain.
    is_closed = False  # Its outcome is in the store, so nothing more is written.
    is_settled = False  # Its outcome may be reported.
    is_given_up = False  # Another worker has it, or may take it. It is never settled.
    is_stopped_for_now = False  # Once its handler has unwound, it is handed back.
    is_handed_back = False
    is_known_by_id = False  # A client may ask for it until MCP_TASK_TTL has passed.
    is_in_doubt = False  # It failed, and not in a way that the tool itself reported.
    # It follows work elsewhere, and this run could not yet pass a cancellation on.
    defers_cancel = False
    is_cancel_due = False
    ends_with_questions = False  # Its reply asks them, and it must not be handed over.

    def __init__(self, request: Call, record: Record, saver: Saver) -> None:
        peer = request.peer
        self.principal, self.remote = peer.principal, peer.remote
        self.on_desktop = peer.on_desktop
        self.session, self.presumed = peer.session, peer.presumed
        self.streams, self.overrides = peer.streams, peer.overrides
        self.record = record
        self.head = record.head()
        self.saving = anyio.Lock(fast_acquire=True)
        self.changed = RepeatingEvent()
        self.is_durable = record.job is not None
        self.log_level = log_threshold(request)
        self._headers = peer.headers
        self._saver = saver
        self._asking: anyio.Lock | None = None
        self._responses: dict[str, Any] = {}

        frame = REQUEST, request.id, request.method, request.body
        self.call = Call(request.services, self, frame)
        self.call.detached, self.call.log_id = True, request.log_id
        record.call_id = request.log_id
        self.call.name = record.tool  # For the log, until it has been dispatched.
        self.call.asker = self.call.background = self
        self.call.questions, request.questions = request.open_questions(), None
        self._used_keys = set(self.call.questions.answered_keys())

    @property
    def headers(self) -> Mapping[str, str]:
        return self._headers

    def view(self) -> Record:
        """The record as a client may see it.

        An outcome that is not yet in the store could be overtaken by another worker's.
        """
        if self.record.unfinished or self.is_settled:
            return self.record
        return replace(self.record, status="working", result=Raw(), error=None)

    def settle(self) -> None:
        self.is_settled = True
        self.changed.fire()

    def on_masked_error(self, error: BaseException) -> None:
        self.masked_error = error

    async def send(self, message: bytes) -> None:
        if self.listener is not None:
            await self.listener.send(message)

    # As its call's `Background`.

    @property
    def will_run_again(self) -> bool:
        is_cut_short = self.is_stopped_for_now or self.call.final_error is not None
        is_left = self.is_given_up or (is_cut_short and self.record.unfinished)
        return self.is_durable and is_left

    def note_failure(self, error: BaseException) -> None:
        for leaf in leaves(error):
            is_reported = isinstance(leaf, _REPORTED + self.call.deliberate)
            if not is_reported or (isinstance(leaf, ToolError) and leaf._may_have_run):
                self.is_in_doubt = True

    async def report_progress(
        self, progress: float, total: float | None, message: str | None
    ) -> None:
        if not (self.record.unfinished and math.isfinite(progress)):
            return
        self.record.progress = Progress(
            float(progress),
            None if total is None else float(total),
            message and encodable(message[:MAX_PROGRESS_CHARACTERS]),
        )
        self.record.updated = time.time()
        self._saver.save_soon(self)
        self.changed.fire()
        if self.listener is not None:
            await send_progress(self.listener, progress, total, message)

    @property
    def checkpoint(self) -> Any:
        job = self.record.job
        return job and msgspec.json.decode(job.checkpoint)

    async def save_checkpoint(self, value: Any) -> None:
        encoded, limit = encode(value), self.call.services.limits.max_body_bytes
        if len(encoded) > limit:
            raise Error(
                f"The checkpoint is {len(encoded):,} bytes, past the limit of "
                f"{limit:,} (MCP_MAX_BODY_BYTES). Save where the data is, not the data."
            )
        if self.record.job is not None:
            self.record.job.checkpoint = Raw(encoded)
            while not await self._saver.save(self) and not self.call.stopped:
                await anyio.sleep(SAVE_AGAIN_AFTER)
        if self.call.stopped:
            await anyio.lowlevel.checkpoint()  # This raises the cancellation, if any.
            raise ToolError("The task has been stopped.")

    @asynccontextmanager
    async def waiting_for_user(
        self, notice: str, *, at_once: bool = False
    ) -> AsyncIterator[None]:
        record = self.record
        record.notice, record.is_notice_urgent = notice, at_once
        record.asks_in_place = self.call.pauses > 0
        try:
            await self._publish()
            yield
        finally:
            record.notice = ""
        await self._go_on()

    # Questions.

    async def ask(self, call: Call, params: Resumable) -> None:
        """Put the questions in the record, and wait for their answers."""
        if call is self.call and call.revision.stateless and not self.is_recorded:
            # Its request still waits, and the next one can begin afresh, anywhere.
            self.ends_with_questions = True
            return await call.services.stateless_asker.ask(call, params)
        self._asking = self._asking or anyio.Lock()
        async with self._asking:
            questions = call.open_questions()
            asked = questions.next_round()
            keys = {self._public_key(key): key for key in asked}
            await self._await_answers(
                {public: asked[key].request for public, key in keys.items()}
            )
            for public, key in keys.items():
                questions.record(key, asked[key].digest, self._responses.pop(public))
            await self._go_on()

    def answer(self, responses: dict[str, Any]) -> None:
        record = self.record
        if record.status != "input_required":
            return
        for key in responses.keys() & record.input_requests.keys():
            self._responses[key] = responses[key]
            del record.input_requests[key]
        if not record.input_requests:
            record.move("working")
        self._saver.save_soon(self)
        self.changed.fire()

    async def _await_answers(self, requests: dict[str, Any]) -> None:
        record, timeout = self.record, self.call.services.limits.answer_timeout
        record.input_requests = unanswered = requests
        record.asks_in_place = self.call.pauses > 0
        record.move("input_required")
        try:
            with anyio.move_on_after(timeout):
                await self._publish()
                await self.changed.until(lambda: not unanswered)
        finally:
            record.input_requests = {}
        if unanswered:
            raise ToolError(
                f"The client gave no answer within {timeout:g} s (MCP_ANSWER_TIMEOUT)."
            )

    async def _go_on(self) -> None:
        """After a crash, a record that shows a wait is taken to have done nothing."""
        self.record.move("working")
        while not await self._publish() and self.record.once:
            await anyio.sleep(SAVE_AGAIN_AFTER)

    async def _publish(self) -> bool:
        is_saved = await self._saver.save(self)
        self.changed.fire()
        return is_saved

    def _public_key(self, key: str) -> str:
        """Never reused within a task, so a late answer cannot fit a later question."""
        if key in self._used_keys:
            key = f"{key}-{random_id(4)}"
        self._used_keys.add(key)
        return key
